"""Rebasing one submission's own commits onto a candidate, with no worktree."""

import shlex
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import pairwise, takewhile
from typing import Protocol

from batten_invoke.errors import InvalidRequestError
from batten_invoke.git.commit_graph import Graph, exclude_commits, find_bases, read_commit_graph
from batten_invoke.git.commits import Commit, CommitStore, MergeConflictError
from batten_invoke.git.rewrites import RewrittenCommitMap, find_copies, find_revert
from batten_invoke.git.trunk import Trunk

_MAX_SEARCHED_COMMITS = 50  # How many of a branch's commits are checked for a squash or a revert.

Merge = Callable[[Commit, str, Sequence[str]], str]  # Like `CommitStore.merge_trees`.


class Branch(Protocol):
    """What a rebase needs of a Submission."""

    @property
    def head(self) -> str: ...
    @property
    def commits(self) -> Sequence[str]: ...
    @property
    def fork_sha(self) -> str | None: ...
    @property
    def squash(self) -> bool: ...
    @property
    def message(self) -> str | None: ...


class SquashRequiredError(InvalidRequestError):
    """The branch merges cleanly as a whole, but not commit by commit."""

    code = "squash-required"
    remediation = "squash"

    def __init__(self) -> None:
        super().__init__("It merges with trunk as a whole, but not commit by commit.")


class Rebaser:
    """Rebases branches for `trunk`. It writes objects to `commits`, and changes no ref."""

    def __init__(self, trunk: Trunk, commits: CommitStore) -> None:
        self._trunk = trunk
        self._commits = commits
        self._rewrites = RewrittenCommitMap(trunk)
        self._graphs: dict[tuple[str, str], Graph] = {}

    def rebase_branch(
        self, branch: Branch, tip: str, base: str, below: Collection[str], resolve: Merge
    ) -> str:
        """Return the SHA of `branch` rebased onto `base`, or `base` itself if it adds nothing.

        `base` is trunk's `tip` plus the preceding submissions, and `below` is their original
        commits. `resolve` is the merge to use if there are conflicts. Raises MergeConflictError or
        InvalidRequestError if the branch is at fault, and GitError if the machine is.
        """
        self._commits.clear_merge_cache()
        graph = self._read_graph(branch, tip)
        unlanded = exclude_commits(graph, self._list_landed_commits(graph, tip))
        own = exclude_commits(unlanded, (sha for sha in unlanded if sha in below))
        self._reject_removed_commits(own, branch.fork_sha)
        onto, *_ = self._commits.read_commits([base, *own, *find_bases(own)])
        if not unlanded:
            self._reject_reverted_commits(branch.head, graph, onto)
        with suppress(MergeConflictError, SquashRequiredError):
            return self._apply_commits(branch, own, onto, self._commits.merge_trees).sha
        unapplied = self._commits.list_unapplied_commits(next(reversed(own)), onto.sha)
        remaining = exclude_commits(own, self._find_applied_commits(own, onto, unapplied))
        # A rule would repeat the lines of a branch that trunk has picked and then edited.
        merge = self._commits.merge_trees if unapplied.isdisjoint(own) else resolve
        return self._apply_commits(branch, remaining, onto, merge).sha

    def _read_graph(self, branch: Branch, tip: str) -> Graph:
        """Return the commits in `tip..branch.head`, first deepening a shallow clone if needed."""
        head, trunk = branch.head, self._trunk
        if (head, tip) not in self._graphs:
            graph = self._find_graph_on_tip(branch, tip) or read_commit_graph(trunk, head, tip)
            has_root = not all(graph.values())
            if has_root and trunk.git("rev-parse", "--is-shallow-repository") == "true":
                trunk.remote.fetch_commits(tip, options=["--unshallow"])
                graph = read_commit_graph(trunk, head, tip)
            if graph and not find_bases(graph):
                message = f"It shares no history with {trunk.name}."
                raise InvalidRequestError(message, code="unrelated-history")
            self._graphs[head, tip] = graph
        return self._graphs[head, tip]

    def _find_graph_on_tip(self, branch: Branch, tip: str) -> Graph | None:
        """Return the graph of `branch.commits` if they are a linear history on `tip`."""
        chain = [tip, *branch.commits]
        parents = [commit.parents for commit in self._commits.read_commits(branch.commits)]
        if chain[-1] != branch.head or parents != [(sha,) for sha in chain[:-1]]:
            return None
        return {sha: [parent] for parent, sha in pairwise(chain)}

    def _list_landed_commits(self, graph: Graph, tip: str) -> list[str]:
        """Return the commits of `graph` that landed under other SHAs, which `tip` contains."""
        landed = {sha: copy for sha in graph if (copy := self._rewrites.find_landed_sha(sha))}
        kept = {copy for copy in set(landed.values()) if self._trunk.git.contains_commit(tip, copy)}
        return [sha for sha, copy in landed.items() if copy in kept]

    def _reject_removed_commits(self, own: Graph, fork_sha: str | None) -> None:
        """Raise InvalidRequestError if `own` has commits that were on trunk before it was rewound.

        Landing them could restore a leaked secret, and dropping them could lose the author's work.
        """
        trunk = self._trunk
        former_shas = {sha: copy for sha in own if (copy := self._rewrites.find_landed_sha(sha))}
        if fork_sha in own:
            former_shas[fork_sha] = fork_sha
        if not former_shas:
            return
        sha = next(sha for sha in reversed(own) if sha in former_shas)
        # The submitter may merely have seen a newer tip than the caller has.
        if trunk.git.contains_commit(trunk.fetch_tip(), former_shas[sha]):
            return
        fetch = "" if trunk.is_local else f"git fetch {shlex.quote(trunk.remote.name)} && "
        upstream = shlex.quote(trunk.tracking_ref.split("/", 2)[2])
        raise InvalidRequestError(
            f"It contains {sha[:7]}, which was on {trunk.name} until {trunk.name} was rewound."
            f"\nTo drop the removed commits: {fetch}git rebase --onto {upstream} {sha[:12]}"
            f"\nTo land them again: {fetch}git rebase --force-rebase {upstream}",
            code="trunk-rewound",
        )

    def _reject_reverted_commits(self, head: str, graph: Graph, onto: Commit) -> None:
        """Raise InvalidRequestError if `head` has landed and `onto` reverts one of its commits."""
        git, find_landed_sha = self._trunk.git, self._rewrites.find_landed_sha
        recorded_sha = find_landed_sha(head)
        landed_sha = recorded_sha if graph and recorded_sha else head
        if landed_sha == onto.sha:
            return
        ancestors = git("rev-list", f"-{_MAX_SEARCHED_COMMITS}", head, "--").split()[1:]
        # The commits of one submission are all recorded with the same landed SHA.
        earlier_shas = takewhile(lambda sha: find_landed_sha(sha) == recorded_sha, ancestors)
        originals = [head, *earlier_shas][::-1] if recorded_sha else [head]
        copies = find_copies(self._trunk, self._commits, originals, landed_sha)
        landed = self._commits.read_commits(list(dict.fromkeys(copies.values())))
        texts = {"reverts commit", *(commit.subject[:200].partition("\0")[0] for commit in landed)}
        options = ("--reverse", "--topo-order", "-F", *(f"--grep={text}" for text in texts))
        later_shas = git("rev-list", *options, onto.sha, f"^{landed_sha}", "--").split()
        later_commits = self._commits.read_commits(later_shas)
        for commit in landed:
            revert = find_revert(commit, later_commits)
            if revert and not self._has_changes(onto, commit.sha, [f"{commit.sha}^"]):
                raise InvalidRequestError(
                    f"It landed on {self._trunk.name}, but {revert.sha[:7]} reverted "
                    f"{commit.sha[:7]}. To land it again, update the branch from "
                    f"{self._trunk.name} and run: git revert {revert.sha[:12]}",
                    code="reverted",
                )

    def _apply_commits(self, branch: Branch, own: Graph, onto: Commit, merge: Merge) -> Commit:
        if not own:
            return onto
        merge_branch = partial(merge, onto, next(reversed(own)), find_bases(own))
        if branch.squash and (branch.message or len(own) > 1 or find_bases(own) != [onto.sha]):
            tree = merge_branch()
            return onto if tree == onto.tree else self._squash_commits(branch, own, tree, onto)
        non_merges = {sha: parents[0] for sha, parents in own.items() if len(parents) == 1}
        rebased = onto
        try:
            for sha, parent in non_merges.items():
                rebased = self._cherry_pick(sha, parent, rebased, merge)
        except MergeConflictError:
            merge_branch()  # Raises MergeConflictError if the branch conflicts as a whole too.
            raise SquashRequiredError from None
        # Changes that exist only in a merge commit would be silently dropped.
        if len(non_merges) < len(own) and rebased.tree != merge_branch():
            raise SquashRequiredError
        return rebased

    def _squash_commits(self, branch: Branch, own: Graph, tree: str, onto: Commit) -> Commit:
        shas = [sha for sha in own if len(own[sha]) < 2] or list(own)
        if len(shas) == 1 and not branch.message:
            return self._commits.copy_commit(self._commits[shas[0]], tree, onto)
        squashed = self._commits.combine_messages(shas)
        if branch.message:
            squashed = replace(squashed, message=branch.message.strip() + "\n")
        return self._commits.copy_commit(squashed, tree, onto)

    def _cherry_pick(self, sha: str, parent_sha: str, onto: Commit, merge: Merge) -> Commit:
        commit, parent = self._commits.read_commits([sha, parent_sha])
        if parent.sha == onto.sha:
            return commit
        if commit.tree == parent.tree:  # A commit that started empty is kept, as in `git rebase`.
            return self._commits.copy_commit(commit, onto.tree, onto)
        tree = merge(onto, commit.sha, [parent.sha])
        return onto if tree == onto.tree else self._commits.copy_commit(commit, tree, onto)

    def _has_changes(self, onto: Commit, sha: str, bases: Sequence[str]) -> bool:
        """Return whether `onto` already has the changes from `bases` to `sha`."""
        with suppress(MergeConflictError):
            return self._commits.merge_trees(onto, sha, bases) == onto.tree
        return False

    def _find_applied_commits(self, own: Graph, onto: Commit, unapplied: set[str]) -> list[str]:
        """Return the leading commits of `own` that reached `onto` with no record of a rewrite."""
        shas = list(own)
        applied_count = next((index for index, sha in enumerate(shas) if sha in unapplied), 0)
        # A squash leaves no equal patch, but merging the commits that it covered changes nothing.
        for sha in reversed(shas[applied_count:][:_MAX_SEARCHED_COMMITS]):
            if self._has_changes(onto, sha, find_bases(own)):
                return [sha]
        return [sha for sha in shas[:applied_count] if len(own[sha]) == 1]
