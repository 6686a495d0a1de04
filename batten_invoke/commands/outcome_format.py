"""An outcome as `land` and `logs` show it: as text with the next command, and as JSON."""

import re
import shlex
from collections.abc import Iterable
from pathlib import Path
from textwrap import indent

from batten_invoke.git.pre_push import PrePushError
from batten_invoke.git.trunk import Trunk
from batten_invoke.landing.client.options import LandOptions
from batten_invoke.landing.submission import Conflict, Outcome, OutcomeKind
from batten_invoke.messages import format_command, localize_commands

EXIT_STATUSES: dict[OutcomeKind, int] = {
    "landed": 0,
    "queued": 0,
    "dry-run": 0,
    "blamed": 1,
    "refused": 2,
    "no-verdict": 3,
    "withdrawn": 4,
}


def format_outcome(
    outcome: Outcome, trunk: Trunk | None, options: LandOptions, *, is_current: bool = True
) -> str:
    """Return the reason, evidence and notes of `outcome`, and the command to run next.

    `is_current` is whether its branch is checked out in the caller's worktree.
    """
    land = options.format_land_command(None if is_current else outcome.branch)
    remediations = {
        "": f"For its outcome, run: {land}" if outcome.kind == "queued" else "",
        "fix": f"Fix it, then run: {land}",
        "retry": f"To try again, run: {land}",
        "squash": f"To land it as one commit, run: {land} --squash",
        "init": f"Run `{format_command('init')}` and commit the result, then run: {land}",
        "own-policy": f"Fix batten.toml on a branch, then run: {land} --own-policy",
    }
    if outcome.remediation == "rebase" and trunk:
        remediations["rebase"] = _format_rebase_steps(outcome, trunk, is_current, land)
    lines = [localize_commands(outcome.reason), format_conflicts(outcome.conflicts)]
    if outcome.tail and outcome.code != PrePushError.code:  # A hook's output is already shown.
        lines.append(indent(outcome.tail.rstrip(), "  "))
    if rerun_command := _get_rerun_command(outcome, options):
        location = "" if is_current else f" in a worktree of {outcome.branch}"
        lines.append(f"To reproduce it{location}, run: {rerun_command}")
    if outcome.log:
        lines.append(f"Log: {outcome.log}")
    lines += map(localize_commands, outcome.notes)
    return "\n".join(filter(None, [*lines, remediations.get(outcome.remediation)]))


def format_conflicts(conflicts: Iterable[Conflict]) -> str:
    return "\n".join(map(_describe_conflict, conflicts))


def build_outcome_json(outcome: Outcome, options: LandOptions) -> dict[str, object]:
    return {
        "outcome": outcome.kind,
        "code": outcome.code or outcome.kind,
        "branch": outcome.branch or None,
        "sha": outcome.sha or None,
        "head": outcome.head or None,
        "reason": localize_commands(outcome.reason),
        "log": outcome.log,
        "step": outcome.step or None,
        "failures": outcome.failures,
        "tail": outcome.tail,
        "rerun_command": _get_rerun_command(outcome, options) or None,
        "conflicts": outcome.conflicts,
        "resolved": outcome.resolved,
        "notes": list(map(localize_commands, outcome.notes)),
    }


def _get_rerun_command(outcome: Outcome, options: LandOptions) -> str:
    if outcome.step and not outcome.rerun_command:
        return format_command("verify", *(("--to", options.to) if options.to else ()))
    return outcome.rerun_command


def _describe_conflict(conflict: Conflict) -> str:
    origin = f" from {conflict.branch}" if conflict.branch else ""
    origin += ", which is not on trunk yet" if conflict.is_queued else ""
    heading = f'{conflict.path} conflicts with {conflict.sha[:7]} "{conflict.subject}"{origin}.'
    if conflict.strategy:
        return f"{heading} A [[conflict]] rule covers it ({conflict.strategy})."
    lines = [f"{heading} {conflict.reason}".rstrip(), indent(conflict.diff.rstrip("\n"), "  ")]
    return "\n".join(filter(None, lines))


def _format_rebase_steps(outcome: Outcome, trunk: Trunk, is_current: bool, land: str) -> str:
    """Return the commands that rebase the branch of `outcome` onto `trunk`, and then `land` it."""
    git = ["git"]
    arguments = [trunk.name if trunk.is_local else f"{trunk.remote.name}/{trunk.name}"]
    if not is_current:
        paths = [each.path for each in trunk.git.list_worktrees() if each.branch == outcome.branch]
        git += ["-C", str(paths[0])] if paths else []
        arguments += [] if paths else [outcome.branch]
    rebase = shlex.join([*git, "rebase", *arguments])
    conflicts = [each for each in outcome.conflicts if not each.is_queued]
    if not conflicts:
        return f"Resolve that with `{rebase}`, then run: {land}"
    # A plain path would be read as a pattern, and as relative to the current directory.
    is_root = "-C" in git or Path.cwd() == trunk.clone.worktree
    pathspecs = [
        path if is_root and not re.search(r"^:|[*?[\\]", path) else f":(top,literal){path}"
        for path in (conflict.path for conflict in conflicts)
    ]
    commands = [
        rebase,
        "# Edit the files. Repeat this and the next two steps whenever the rebase stops.",
        shlex.join([*git, "add", "--", *pathspecs]),
        shlex.join([*git, "-c", "core.editor=true", "rebase", "--continue"]),
        land,
    ]
    return "\n  ".join(["To resolve it, run:", *commands])
