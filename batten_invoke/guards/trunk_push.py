"""Detecting, without the network, that a shell script would push to trunk."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path

from batten_invoke.clone import Clone
from batten_invoke.config import read_config_file
from batten_invoke.git.cli import Git
from batten_invoke.git.trunk import Trunk
from batten_invoke.guards.shell import list_commands
from batten_invoke.messages import format_command
from batten_invoke.slots.context import find_worktree_root

_PUSH_VALUE_OPTIONS = {"-o", "--push-option", "--repo", "--receive-pack", "--exec"}
_PUSHES_NOTHING = re.compile(r"--dry-run|--help|-[dfquv]*[hn][dfquv]*")
_CURRENT_BRANCH = re.compile(
    r"^@(?=:|$)|(\$\(|`)git (branch --show-current|rev-parse --abbrev-ref HEAD)[)`]"
)


@dataclass(frozen=True)
class _Push:
    directory: Path
    arguments: Sequence[str]  # Those after `push`.
    branch: str | None  # What an earlier command of the script checks out, if any does.


def find_denial_reason(script: str, cwd: Path) -> str | None:
    """Return the reason to deny `script` if it pushes to the trunk of a project with a config."""
    for push in _find_pushes(script, cwd):
        if push.directory.is_dir() and read_config_file(find_worktree_root(push.directory)):
            trunk = Trunk.from_clone_offline(Clone.from_directory(push.directory))
            # Only a push can create trunk on a new remote.
            if trunk.get_tracking_sha() and _updates_trunk(push, trunk):
                return (
                    f"This would push to {trunk.name}, which moves only through the merge queue. "
                    f"Commit your changes, and then run: {format_command('land')}"
                )
    return None


def _find_pushes(script: str, cwd: Path) -> Iterator[_Push]:
    branches: dict[Path, str] = {}  # By worktree.
    for command in list_commands(script):
        program, *arguments = command.arguments
        directory = cwd / command.directory
        if Path(program).name not in ("git", "gh"):
            continue
        while arguments and arguments[0].startswith("-") and "--git-dir" not in arguments[0]:
            if (option := arguments.pop(0)) in ("-C", "-c") and arguments:
                value = arguments.pop(0)
                if option == "-C":
                    directory /= Path(value).expanduser()
        worktree = find_worktree_root(directory := directory.resolve())
        match arguments:
            case ["push", *rest]:
                yield _Push(directory, rest, branches.get(worktree))
            case ["checkout" | "switch", *rest] | ["pr", "checkout", *rest] if "--" not in rest:
                operands = [each for each in rest if not each.startswith("-")] or ["-"]
                # `git checkout [COMMIT] PATH` restores files, and stays on the current branch.
                if operands[-1] != "." and not (directory / operands[-1]).is_file():
                    branches[worktree] = operands[0]
            case ["branch", "-m" | "-M", name]:
                branches[worktree] = name


def _updates_trunk(push: _Push, trunk: Trunk) -> bool:
    remaining, options, operands = iter(push.arguments), set(), []
    for argument in remaining:
        if argument in _PUSH_VALUE_OPTIONS:
            next(remaining, None)
        elif argument.startswith("-"):
            options.add(argument)
        else:
            operands.append(argument)
    if any(map(_PUSHES_NOTHING.fullmatch, options)):
        return False

    git = Git(trunk.clone.worktree)
    branch = push.branch or git.get_current_branch() or "HEAD"
    default_remote = _read_branch_field(git, branch, "push:remotename") or trunk.remote.name
    remote, *refspecs = operands or [default_remote]
    url = "." if trunk.is_local else git.query_output("remote", "get-url", trunk.remote.name)
    if remote not in (trunk.remote.name, url):
        return False
    if options & {"--all", "--branches", "--mirror"}:
        refspecs = ["refs/heads/*"]
    elif not refspecs and "--tags" not in options:
        refspecs = [branch]
    return any(_selects_trunk(refspec, branch, trunk) for refspec in refspecs)


def _selects_trunk(refspec: str, current_branch: str, trunk: Trunk) -> bool:
    refspec = _CURRENT_BRANCH.sub("HEAD", refspec.removeprefix("+"))
    if refspec == ":" or "*" in refspec:  # These select among the local branches.
        ref = f"refs/heads/{trunk.name}"
        pattern = refspec.rpartition(":")[2] or "*"
        return fnmatchcase(ref, pattern) and bool(trunk.git.resolve_commit(ref))
    destination = re.sub(r"^(refs/)?heads/", "", refspec.rpartition(":")[2])
    if destination == "HEAD":
        destination = current_branch
    elif ":" not in refspec:  # push.default and remote.NAME.push can map it to another name.
        mapped_ref = _read_branch_field(trunk.git, destination, "push")
        if mapped_ref == trunk.tracking_ref:
            return True
    return destination == trunk.name


def _read_branch_field(git: Git, branch: str, field: str) -> str:
    return git("for-each-ref", f"--format=%({field})", f"refs/heads/{branch}")
