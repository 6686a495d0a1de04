"""Whether a branch may be marked ready: verified, based on trunk's tip, and holding the lease.

It reads only local state, and never uses the network.
"""

import os
import re
import time
from collections.abc import Iterator, Sequence
from itertools import chain
from pathlib import Path

from batten_invoke.clone import Clone
from batten_invoke.config import CONFIG_FILENAME, Config, load_config, parse_config
from batten_invoke.errors import InvalidRequestError
from batten_invoke.gate.receipts import is_verified
from batten_invoke.git.cli import Git
from batten_invoke.git.trunk import Trunk
from batten_invoke.guards.shell import UNKNOWN_PROGRAM, parse_commands
from batten_invoke.lease.refs import find_lease_receipt
from batten_invoke.messages import format_command

_CURRENT_BRANCH = ""


def find_denial_reason(script: str, cwd: Path) -> str | None:
    """Return the reason to deny `script` if it marks a branch ready too early, or else None."""
    for directory, named_branch in dict.fromkeys(find_ready_commands(script)):
        clone = _find_clone(cwd / directory) or _find_clone(cwd)
        branch = clone and (named_branch or Git(clone.worktree).get_current_branch())
        if clone and branch and (conditions := list(_find_unmet_conditions(clone, branch))):
            return (
                f"Marking {branch} ready would start a CI run that cannot land it: "
                f"{'; '.join(conditions)}. Landing verifies the branch, acquires the lease, "
                f"and then marks it ready. Run: {format_command('land')}"
            )
    return None


def find_ready_commands(script: str) -> Iterator[tuple[str, str]]:
    """Yield the directory and the branch of each `gh pr ready` that `script` would run."""
    for command in parse_commands(script):
        for arguments in chain(command.find_calls("gh"), command.find_calls(UNKNOWN_PROGRAM)):
            if (branch := _parse_ready_arguments(arguments)) is not None:
                yield command.directory, branch


def _parse_ready_arguments(arguments: Sequence[str]) -> str | None:
    """Return the branch that gh's `arguments` mark ready, or None if they mark none."""
    remaining, operands, is_disabled = iter(arguments), [], False
    for argument in remaining:
        option, _, value = argument.partition("=")
        if argument in ("-R", "--repo"):
            next(remaining, None)
        elif option in ("--undo", "--help", "-h"):
            is_disabled = value.lower() not in ("false", "f", "0")
        elif not argument.startswith("-"):
            operands.append(argument)
            if operands[0] != "pr":
                return None
    if is_disabled or operands[:2] != ["pr", "ready"]:
        return None
    # Resolving a number or a URL needs the forge, and expanding a variable needs the shell.
    target = "".join(operands[2:3])
    return _CURRENT_BRANCH if re.search(r"^#?\d+$|[:$`{]", target) else target


def _find_unmet_conditions(clone: Clone, branch: str) -> Iterator[str]:
    receipt = find_lease_receipt(clone, branch)
    trunk = Trunk.from_clone_offline(clone, receipt.trunk if receipt else None)
    sha = trunk.git.resolve_commit(f"refs/heads/{branch}")
    if not sha:
        yield "this clone has no such branch"
        return
    trunk_shas = list(filter(None, [receipt.tip if receipt else None, trunk.get_tracking_sha()]))
    if not is_verified(clone, sha, _load_policy(trunk, trunk_shas)):
        yield f"{sha[:7]} has not passed `{format_command('verify')}`"
    if not all(trunk.git.contains_commit(sha, trunk_sha) for trunk_sha in trunk_shas):
        yield "it is not based on trunk's tip"
    if receipt is None:
        yield "it does not hold the landing lease"
    elif receipt.expires <= time.time():
        yield "its landing lease has expired"


def _load_policy(trunk: Trunk, trunk_shas: Sequence[str]) -> Config:
    """Return the config in the last of `trunk_shas`, or the worktree's if that has none."""
    if trunk_shas and (data := trunk.read_config_file(trunk_shas[-1])) is not None:
        return parse_config(data, f"{CONFIG_FILENAME} on {trunk.name}")
    return load_config(trunk.clone.worktree)


def _find_clone(directory: Path) -> Clone | None:
    try:
        return Clone.from_directory(directory) if os.path.isdir(directory) else None
    except InvalidRequestError:
        return None
