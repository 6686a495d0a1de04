"""Replay the conflicts in projects' histories: python -m benchmarks.conflict_replay CLONE ...

Each merge commit whose parents conflict is merged again by the landing engine, under the rules that
`init` would have written for trunk's side. The project's own merge is the reference. The rules'
commands run in a temporary clone, and may contact the project's package registry.
"""

import re
import subprocess
import sys
from collections import Counter
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

from batten_invoke.clone import Clone
from batten_invoke.config import ConflictConfig
from batten_invoke.git.cli import Git
from batten_invoke.git.commits import Commit, CommitStore, MergeConflictError
from batten_invoke.git.keep_both import UnresolvableError
from batten_invoke.landing.candidates.resolution import ConflictResolver
from batten_invoke.onboarding.conflict_rules import detect_conflict_rules
from batten_invoke.onboarding.project_files import TrackedFiles

COLUMNS = ("merges", "conflicting", "in rules' paths", "resolved")
SIMILARITIES = ("identical", "reordered", "other headings", "different")  # From best to worst.
_HEADING = re.compile(r"(?m)^(#+ .*|.+\n[-=]{3,})$")


def count_results(source: Path) -> Counter[str]:
    """Return how many merges in the history of `source` belong in each column."""
    counts: Counter[str] = Counter()
    with TemporaryDirectory() as directory:
        root = Path(directory).resolve() / source.name
        Git(source)("clone", "--quiet", "--shared", str(source), str(root))
        git, commits = Git(root), CommitStore(Clone.from_directory(root), can_sign=False)
        for merge, trunk, branch in [*list_merges(git)]:
            counts["merges"] += 1
            if git.run_command("merge-tree", "--write-tree", trunk, branch).exit_status == 1:
                counts.update(replay_merge(git, commits, merge, trunk, branch))
    return counts


def list_merges(git: Git) -> Iterator[tuple[str, str, str]]:
    """Yield each merge, its trunk side and its other side. Off the mainline, trunk is second."""
    mainline = set(git("rev-list", "--first-parent", "HEAD").split())
    listing = git("rev-list", "--min-parents=2", "--max-parents=2", "--parents", "HEAD")
    for merge, first, second in map(str.split, listing.splitlines()):
        yield (merge, first, second) if merge in mainline else (merge, second, first)


def replay_merge(
    git: Git, commits: CommitStore, merge: str, trunk: str, branch: str
) -> Iterator[str]:
    """Yield the columns in which the conflicting `merge` counts, and log each resolution."""
    yield "conflicting"
    git("checkout", "--quiet", "--force", "--detach", trunk)
    rules = [*detect_conflict_rules(TrackedFiles(git.directory))]
    resolver = ConflictResolver(commits, rules, partial(regenerate_files, git))
    bases = git("merge-base", "--all", trunk, branch).split()
    try:
        tree = resolver.merge_trees(commits[trunk], branch, bases)
    except MergeConflictError:
        if resolver.files.keys() == {*resolver.strategies, *resolver.errors}:
            errors = {path: str(error) for path, error in resolver.errors.items()}
            print(merge[:10], "unresolved", errors, file=sys.stderr)
            yield "in rules' paths"
        return
    results = [compare_files(git, f"{tree}:{path}", f"{merge}:{path}") for path in resolver.files]
    similarity = max(results, key=SIMILARITIES.index)
    print(merge[:10], similarity, resolver.strategies, file=sys.stderr)
    yield from ("in rules' paths", "resolved", similarity)


def regenerate_files(git: Git, rule: ConflictConfig, commit: Commit) -> str:
    git("checkout", "--quiet", "--force", "--detach", commit.sha)
    argv = ["sh", "-c", rule.regenerate or ""]
    result = subprocess.run(argv, cwd=git.directory, input="", capture_output=True, text=True)
    if result.returncode:
        raise UnresolvableError(f"`{rule.regenerate}` failed: {result.stderr[-300:]}")
    git("add", "--update")
    return git("write-tree")


def compare_files(git: Git, actual_name: str, expected_name: str) -> str:
    """Return one of SIMILARITIES for the blobs `actual_name` and `expected_name`."""
    actual, expected = (git.query_output("show", n) or "" for n in (actual_name, expected_name))
    if actual == expected:
        return "identical"
    if count_lines(actual) == count_lines(expected):
        return "reordered"
    if count_lines(_HEADING.sub("", actual)) == count_lines(_HEADING.sub("", expected)):
        return "other headings"
    return "different"


def count_lines(text: str) -> Counter[str]:
    return Counter(filter(str.strip, text.splitlines()))


def main(paths: list[str]) -> None:
    columns = (*COLUMNS, *SIMILARITIES)
    print("| project |", " | ".join(columns), "|\n" + "|---" * (len(columns) + 1) + "|")
    for path in (Path(each).resolve() for each in paths):
        counts = count_results(path)
        print(
            f"| {path.name} |", " | ".join(str(counts[name]) for name in columns), "|", flush=True
        )


if __name__ == "__main__":
    main(sys.argv[1:] or sys.exit(__doc__))
