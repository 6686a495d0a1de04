"""`prune`: remove the worktrees and branches whose work has landed."""

import sys
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

from batten_invoke.checkouts.registry import get_record_path
from batten_invoke.checkouts.verification import get_worktree_checkout_name
from batten_invoke.clone import Clone
from batten_invoke.commands.release import run_release
from batten_invoke.commands.terminal import Line, ignore_broken_pipe, print_json, print_lines
from batten_invoke.errors import BattenError
from batten_invoke.git.cli import Git
from batten_invoke.git.local_work import KeepReason
from batten_invoke.git.trunk import Trunk
from batten_invoke.messages import format_count, print_message
from batten_invoke.reports.prunable import PruneEntry, check_entries, list_prune_entries

_FAILURE_CODES = ("release-failed", "removal-failed")


def run_prune(*, yes: bool = False, as_json: bool = False, to: str | None = None) -> int:
    """List what has landed on the trunk `to`, and remove it if confirmed. Return the exit status.

    The status is 1 if a release or a removal failed.
    """
    trunk = Trunk.from_clone(Clone.from_directory(), to)
    entries = list_prune_entries(trunk)
    if not yes:  # Otherwise each is checked just before its removal.
        entries = check_entries(trunk, entries)
    landed = [entry for entry in entries if not entry.keep_reason]
    kept = [entry for entry in entries if entry.keep_reason]
    _print_entries(kept if yes else [*kept, *landed], "landed", as_json)
    if not landed:
        print_message("Nothing to remove.")
        return 0
    if not yes:
        if as_json or not (sys.stdin.isatty() and sys.stdout.isatty()):
            command = trunk.format_command("prune", "--yes")
            print_message(f"To remove {_format_counts(landed)}, run: {command}")
            return 0
        if not _confirm_removal(landed):
            return 0
        # The prompt may have been open for hours, in which trunk may have been rewound.
        current = {entry.branch: entry.keep_reason for entry in list_prune_entries(trunk)}
        landed = [replace(entry, keep_reason=current.get(entry.branch)) for entry in landed]
    results = []
    for group in remove_entries(trunk, landed):
        _print_entries(group, "removed", as_json)
        results += group
    if removed := [entry for entry in results if not entry.keep_reason]:
        _remove_branch_config(trunk.git, removed)
        print_message(f"Removed {_format_counts(removed)}. To restore one: git branch NAME SHA")
    return int(any(e.keep_reason.code in _FAILURE_CODES for e in results if e.keep_reason))


def remove_entries(trunk: Trunk, entries: Sequence[PruneEntry]) -> Iterator[list[PruneEntry]]:
    """Check `entries` again and remove them. Yield the results in groups, as they are known."""
    branches = check_entries(trunk, [entry for entry in entries if not entry.worktree])
    yield _delete_branches(trunk.git, branches)
    for entry in entries:
        if entry.worktree:
            yield _delete_branches(trunk.git, [_remove_worktree(trunk, entry)])


def _remove_worktree(trunk: Trunk, entry: PruneEntry) -> PruneEntry:
    """Release and remove the worktree of `entry`, or return `entry` with a `keep_reason`."""
    assert entry.worktree
    name = get_worktree_checkout_name(entry.worktree)
    [checked] = check_entries(trunk, [entry])
    if not checked.keep_reason and get_record_path(trunk.clone, name).exists():
        try:
            failure = f"checkout.release failed for {name}" if run_release(name) else ""
        except (BattenError, OSError) as error:
            failure = str(error)
        if failure:
            return replace(entry, keep_reason=KeepReason("release-failed", failure))
        [checked] = check_entries(trunk, [entry])  # A release can take minutes, and write files.
    if checked.keep_reason:
        return checked
    return _attempt_removal(entry, trunk.git, "worktree", "remove", "--", str(entry.worktree))


def _delete_branches(git: Git, entries: list[PruneEntry]) -> list[PruneEntry]:
    """Delete the branch of each of `entries` that is not kept, if it still has the listed SHA."""
    landed = [entry for entry in entries if not entry.keep_reason]
    commands = "".join(f"delete refs/heads/{entry.branch} {entry.sha}\n" for entry in landed)
    # One transaction rewrites packed-refs once. If any ref has moved, it deletes none.
    if not (landed and git.run_command("update-ref", "--stdin", stdin=commands).exit_status):
        return entries
    return [
        entry
        if entry.keep_reason
        else _attempt_removal(
            entry, git, "update-ref", "-d", f"refs/heads/{entry.branch}", f"{entry.sha}"
        )
        for entry in entries
    ]


def _attempt_removal(entry: PruneEntry, git: Git, *arguments: str) -> PruneEntry:
    """Run git with `arguments`. Return `entry`, with a `keep_reason` if that failed."""
    result = git.run_command(*arguments)
    reason = KeepReason("removal-failed", f"git {arguments[0]} failed: {result.stderr}")
    return replace(entry, keep_reason=reason) if result.exit_status else entry


def _remove_branch_config(git: Git, removed: Iterable[PruneEntry]) -> None:
    """Remove the settings of the `removed` branches, which a new one of that name would inherit."""
    keys = git("config", "--local", "--name-only", "--list").split("\n")
    sections = {key.rpartition(".")[0] for key in keys}
    for section in sections & {f"branch.{entry.branch}" for entry in removed}:
        git.run_command("config", "--local", "--remove-section", section)


def _confirm_removal(entries: Sequence[PruneEntry]) -> bool:
    print(f"Remove {_format_counts(entries)}? [y/N] ", end="", flush=True)
    return sys.stdin.readline().strip().lower() in ("y", "yes")


def _format_counts(entries: Sequence[PruneEntry]) -> str:
    worktrees = format_count(sum(bool(entry.worktree) for entry in entries), "worktree")
    return f"{format_count(len(entries), 'branch', 'branches')} and {worktrees}"


def _print_entries(entries: Sequence[PruneEntry], state: str, as_json: bool) -> None:
    """Print a line for each of `entries`. `state` is that of those with no `keep_reason`."""
    with ignore_broken_pipe():
        if as_json:
            for entry in entries:
                print_json(_build_entry_json(entry, state))
        elif entries:
            print_lines([_format_entry(entry, state) for entry in entries])


def _format_entry(entry: PruneEntry, state: str) -> Line:
    name = " in ".join(map(str, filter(None, [entry.branch, entry.worktree])))
    if entry.keep_reason:
        return Line(f"{name}: {entry.keep_reason.description}", "dim", "kept     ", truncate=False)
    return Line(f"{name} ({entry.sha})", heading=state.ljust(9), truncate=False)


def _build_entry_json(entry: PruneEntry, state: str) -> dict[str, str | None]:
    code, reason = entry.keep_reason or (None, None)
    return {
        "state": "kept" if code else state,
        "branch": entry.branch,
        "sha": entry.sha,
        "worktree": str(entry.worktree) if entry.worktree else None,
        "code": code,
        "reason": reason,
    }
