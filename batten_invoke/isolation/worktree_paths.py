"""Finding a clone's worktrees, and the files in them that variables and commands refer to."""

import os
import re
from collections.abc import Collection, Iterable
from pathlib import Path

from batten_invoke.git.cli import Git
from batten_invoke.isolation.import_hook import find_containing_root, list_linked_worktrees

_MAX_SCRIPT_BYTES = 64 * 1024
_TASK_FILES = {
    "make": ("GNUmakefile", "makefile", "Makefile"),
    "just": ("justfile", "Justfile"),
    **dict.fromkeys(("npm", "pnpm", "yarn"), ("package.json",)),
}


def read_text(path: str | Path, max_bytes: int = -1) -> str:
    """Return up to `max_bytes` of the file at `path`, or "" unless it is a readable file."""
    if not os.path.isfile(path):
        return ""
    try:
        with open(path, "rb") as file:
            return os.fsdecode(file.read(max_bytes))
    except OSError:
        return ""


def find_git_directory(worktree: str) -> str:
    """Return the common git directory of `worktree`, without the cost of starting git."""
    link = read_text(f"{worktree}/.git").removeprefix("gitdir: ").rstrip("\n")
    directory = os.path.join(worktree, link or ".git")
    common = read_text(f"{directory}/commondir").rstrip("\n")
    return os.path.realpath(os.path.join(directory, common))


def find_repository(path: str | Path) -> Path | None:
    """Return the root of the worktree, of any clone, that contains the absolute `path`."""
    directory = str(path)
    while not os.path.exists(f"{directory}/.git"):
        if not directory:
            return None
        directory = directory.rpartition("/")[0]
    return Path(directory or "/")


def list_worktrees(git_directory: str) -> set[str]:
    """Return the real paths of the worktrees of the clone whose common directory is given."""
    parent, name = os.path.split(git_directory)
    return {*list_linked_worktrees(git_directory), *([parent] if name == ".git" else [])}


def get_relative_path(path: str, worktrees: Collection[str]) -> str | None:
    """Return `path` relative to the one of `worktrees` that contains it, or None if none does."""
    match = find_containing_root(os.path.realpath(path), worktrees)
    return None if match is None else "/".join(match[1]) or "."


def find_untracked_files(value: str, worktree: str, worktrees: Collection[str]) -> tuple[str, ...]:
    """Return the untracked files in `worktrees` that the path list `value` names.

    Relative entries start at `worktree`. Ignored files count as untracked.
    """
    paths = (os.path.join(worktree, entry) for entry in value.split(os.pathsep))
    return tuple(
        path
        for path in paths
        if os.path.isfile(path)
        and get_relative_path(os.path.dirname(path), worktrees)
        and not is_tracked(path)
    )


def is_tracked(path: str) -> bool:
    """Return whether the repository that contains the file `path` tracks it."""
    directory, name = os.path.split(path)
    result = Git(Path(directory)).run_command("--literal-pathspecs", "ls-files", "--", name)
    return bool(result.stdout)


def read_scripts(root: Path, commands: Iterable[str]) -> list[str]:
    """Return the text of the scripts and task files under `root` that `commands` refer to."""
    words = {word for command in commands for word in re.findall(r"[\w./-]+", command)}
    names = {name for word in words for name in _TASK_FILES.get(word, [word])}
    relative_names = sorted(name for name in names if not os.path.isabs(name))
    return [text for name in relative_names if (text := read_text(root / name, _MAX_SCRIPT_BYTES))]
