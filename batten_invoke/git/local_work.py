"""Finding what removing a worktree would lose. `git worktree remove` detects only some of it."""

import os
import re
from collections.abc import Iterator
from pathlib import Path, PurePath
from typing import NamedTuple

from batten_invoke.git.cli import Git
from batten_invoke.messages import format_list

# Files and directories that tools recreate. Build output is absent, since `dist` can be anything.
_CACHE_PATH = re.compile(
    r"(.*/)?(__pycache__|node_modules|htmlcov|\.husky/_|\.DS_Store|.*\.(egg-info|pyc|tsbuildinfo)"
    r"|\.(venv|tox|nox|(mypy|pytest|ruff)_cache|hypothesis|coverage|eslintcache|nyc_output"
    r"|gradle|next|nuxt|parcel-cache|svelte-kit|turbo))"
)
_CACHE_MARKERS = ("CACHEDIR.TAG", "pyvenv.cfg")
_COVERAGE_MARKERS = ("coverage-final.json", "lcov.info")  # Only in a directory named coverage.
_OPERATIONS = {
    "rebase-merge": "a rebase",
    "rebase-apply": "a rebase or `git am`",
    "BISECT_START": "a bisection",
    "MERGE_HEAD": "a merge",
    "CHERRY_PICK_HEAD": "a cherry-pick",
    "REVERT_HEAD": "a revert",
    "sequencer": "a cherry-pick or revert",
    "index.lock": "a git command",
}
_STATUS_OPTIONS = ("--untracked-files=normal", "--ignored=matching", "--ignore-submodules=none")
# A file system monitor or an untracked cache that is out of date would hide a change.
_STATUS_CONFIG = ("-c", "core.fsmonitor=false", "-c", "core.untrackedCache=false")


class KeepReason(NamedTuple):
    code: str
    description: str


def find_local_work(worktree: Path) -> Iterator[KeepReason]:
    """Yield each reason not to remove the linked `worktree`, cheapest first. Raises GitError."""
    if not (worktree / ".git").is_file():
        yield KeepReason(
            "missing-directory",
            "its worktree is missing. If it was deleted, run `git worktree prune`. "
            "If it was moved, run `git worktree repair` there",
        )
        return
    git = Git(worktree)
    git_directory = Path(git("rev-parse", "--absolute-git-dir"))
    if (git_directory / "locked").exists():
        yield KeepReason("locked", "its worktree is locked")
    for name, operation in _OPERATIONS.items():
        if os.path.lexists(git_directory / name):
            yield KeepReason("operation-in-progress", f"{operation} is in progress")
    for code, label, items in _list_unsaved_items(git, git_directory):
        if items:
            yield KeepReason(code, f"{label}: {format_list(items, 3)}")


def _list_unsaved_items(git: Git, git_directory: Path) -> Iterator[tuple[str, str, list[str]]]:
    root = git.directory
    status = git(*_STATUS_CONFIG, "status", "--porcelain", "-z", "--no-renames", *_STATUS_OPTIONS)
    entries = [(entry[0], entry[3:]) for entry in status.split("\0")[:-1]]
    edited = [path for state, path in entries if state not in "?!"]
    yield "uncommitted-changes", "uncommitted edits", edited
    yield "untracked-files", "untracked files", [path for state, path in entries if state == "?"]
    index = "\0" + git("ls-files", "-z", "-v", "--stage")  # A NUL precedes every entry.
    ignored = [path for state, path in entries if state == "!"]
    ignored = [path for path in ignored if not _is_in_cache(root, PurePath(path), index)]
    yield "ignored-files", "ignored files that are not known caches", ignored

    # `git status` looks at neither a flagged file nor the directory of an uninitialized submodule.
    flagged = re.findall(r"\0[a-zS] [^\t]*\t([^\0]*)", index)
    existing = [path for path in flagged if os.path.lexists(root / path)]
    yield "hidden-changes", "skip-worktree or assume-unchanged may hide edits", existing
    submodules = re.findall(r"\0. 160000 [^\t]*\t([^\0]*)", index)
    nested = [path for path in submodules if any((root / path).glob("*"))]
    nested += [path.name for path in git_directory.glob("modules/*")]
    nested = sorted(set(nested)) or _find_nested_repositories(root)
    yield "nested-repository", "submodules or nested repositories", nested
    yield "unreferenced-commits", "commits that no branch has", _list_unreferenced_commits(git)


def _is_in_cache(root: Path, path: PurePath, index: str) -> bool:
    """Return whether `path` is a cache or is inside one. A cache has no file in `index`."""
    for each in (path, *path.parents[:-1]):
        markers = _COVERAGE_MARKERS if each.name == "coverage" else _CACHE_MARKERS
        if _CACHE_PATH.fullmatch(str(each)) or any((root / each / m).is_file() for m in markers):
            return f"\t{each}/" not in index
    return False


def _find_nested_repositories(root: Path) -> list[str]:
    """Return the repositories below `root`, such as one that `pip install -e git+URL` made."""
    return [
        os.path.relpath(directory, root)
        for directory, subdirectories, files in os.walk(root)
        if ".git" in subdirectories + files and directory != str(root)
    ]


def _list_unreferenced_commits(git: Git) -> list[str]:
    """Return the commits that were left on a detached HEAD, or that only a per-worktree ref has."""
    reflog = git("log", "-g", "--no-show-signature", "--format=%gs", "HEAD", "--")
    shas = re.findall(r"^checkout: moving from ([0-9a-f]{40,64}) ", reflog, re.MULTILINE)
    shas += git("for-each-ref", "--format=%(objectname)", "refs/worktree").split()
    options = ("--abbrev-commit", "--ignore-missing", "--stdin")
    shared_refs = ("--not", "--branches", "--tags", "--remotes")
    stdin = "".join(f"{sha}\n" for sha in shas)
    return git("rev-list", *options, *shared_refs, stdin=stdin).split() if shas else []
