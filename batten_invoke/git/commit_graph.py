"""The commits that a branch has and trunk lacks, and where the branch forked from trunk."""

from collections.abc import Iterable

from batten_invoke.errors import InvalidRequestError
from batten_invoke.git.remote import LocalRefs
from batten_invoke.git.trunk import Trunk

MAX_SUBMISSION_COMMITS = 10_000
_MAX_REFLOG_ENTRIES = 1000

# Commit SHA to parent SHAs, with every parent before its children.
Graph = dict[str, list[str]]


def read_commit_graph(trunk: Trunk, head: str, tip: str) -> Graph:
    """Return the commits that are reachable from `head` and not from `tip`."""
    options = ("--topo-order", "--reverse", "--parents", f"-{MAX_SUBMISSION_COMMITS + 1}")
    lines = trunk.git("rev-list", *options, head, f"^{tip}", "--").splitlines()
    if len(lines) > MAX_SUBMISSION_COMMITS:
        raise InvalidRequestError(
            f"It has more than {MAX_SUBMISSION_COMMITS} commits that are not on {trunk.name}. "
            "Check that it is meant for this trunk.",
            code="too-many-commits",
        )
    graph = {sha: parents for sha, *parents in map(str.split, lines)}
    if not graph or find_bases(graph) == [tip]:
        return graph
    # rev-list stops early if a commit is older than its parent, and then lists some of trunk.
    merge_bases = trunk.git.query_output("merge-base", "--all", head, tip) or ""
    return exclude_commits(graph, merge_bases.split())


def find_fork_sha(trunk: Trunk, head: str, tip: str) -> str | None:
    """Return the last commit of `head` that came from trunk, whose tip is `tip`.

    Like `git merge-base --fork-point`, this counts the former tips in the tracking ref's reflog.
    """
    git, ref = trunk.git, trunk.tracking_ref
    # The reflog of a local trunk also has commits that the user made there and never landed.
    filters = [f"--grep-reflog=^{LocalRefs.REFLOG_MESSAGE}"] if trunk.is_local else []
    reflog = git.query_output("rev-list", "-g", f"-{_MAX_REFLOG_ENTRIES}", *filters, ref, "--")
    former_tips = (reflog or "").split()
    if former_tips and not trunk.is_local:
        # `git clone` writes no reflog entry, so its tip is only the old value of the first one.
        former_tips += filter(None, [git.resolve_commit(f"{ref}@{{{len(former_tips)}}}")])
    bases = (git.query_output("merge-base", "--all", head, tip, *former_tips) or "").split()
    if len(bases) > 1:
        bases.sort(key=lambda sha: git.contains_commit(tip, sha))
    return bases[0] if bases else None


def exclude_commits(graph: Graph, shas: Iterable[str]) -> Graph:
    """Return `graph` without `shas` and their ancestors."""
    excluded = set(shas)
    for sha in reversed(graph):
        if sha in excluded:
            excluded.update(graph[sha])
    return {sha: parents for sha, parents in graph.items() if sha not in excluded}


def find_bases(graph: Graph) -> list[str]:
    """Return the parents of the commits in `graph` that are not in it."""
    return sorted({parent for parents in graph.values() for parent in parents} - graph.keys())
