"""Which local branches and worktrees `prune` may remove, and why it keeps the others."""

import os
import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple
from urllib.parse import unquote

import psutil

from batten_invoke.checkouts.registry import read_registry
from batten_invoke.checkouts.teardown import find_orphaned_processes
from batten_invoke.errors import BattenError
from batten_invoke.git.cli import Git
from batten_invoke.git.fast_forward import list_detached_branches
from batten_invoke.git.landed_commits import find_unlanded_heads
from batten_invoke.git.local_work import KeepReason, find_local_work
from batten_invoke.git.trunk import COMMON_TRUNK_NAMES, Trunk
from batten_invoke.landing.queue_store import MAX_OUTCOMES, QueueStore
from batten_invoke.landing.submission import Submission
from batten_invoke.messages import format_list
from batten_invoke.reports.timeline import get_submission_time
from batten_invoke.serialization import read_record

_LONG_LIVED_NAME = re.compile(
    "|".join(COMMON_TRUNK_NAMES) + "|dev|development|next|staging|prod|production|gh-pages"
    r"|(releases?|stable|maint|maintenance|support|lts)(/.*|[-_]?v?[\d.x]*)|v?\d+(\.(\d+|x))+|v\d+"
)
_BOOKKEEPING_PREFIXES = ("batten-land-lock", "batten-state/", "batten-host/", "sluice/try/")
# Reflog messages: of a branch's start, of a new commit, and of a rewrite of its commits.
_START_MESSAGE = re.compile(r"branch: |Branch: copied")
_COMMIT_MESSAGE = re.compile(r"(commit|cherry-pick|revert|am|batten)( \((amend|initial)\))?:")
_REWRITE_MESSAGE = re.compile(r"(rebase|pull)[^:]* \(finish\):|commit \(merge\):")


@dataclass(frozen=True)
class PruneEntry:
    """A branch with its worktree. It may lack either one."""

    branch: str | None
    sha: str | None
    worktree: Path | None
    keep_reason: KeepReason | None = None


class _ReflogEntry(NamedTuple):
    timestamp: int
    sha: str
    message: str


def list_prune_entries(trunk: Trunk) -> list[PruneEntry]:
    """Return every local branch and worktree, judged by its commits against the remote's trunk.

    An entry with no `keep_reason` must also pass `check_entries`.
    """
    remote_heads = trunk.remote.list_heads()
    tip = trunk.fetch_tip(remote_heads)
    trunk.update_tracking_ref(tip)  # It keeps the removed branches' work reachable in this clone.
    heads, worktrees = _list_branch_heads(trunk.git), trunk.git.list_worktrees()
    paths = {worktree.branch: worktree.path for worktree in worktrees}
    trunk_names = {trunk.name, trunk.remote.get_default_branch()} | {
        unquote(name.removeprefix("batten-state/"))
        for name in remote_heads
        if name.startswith("batten-state/")
    }
    long_lived = {name for name in heads if name in trunk_names or _LONG_LIVED_NAME.fullmatch(name)}
    reasons = dict.fromkeys(long_lived, KeepReason("long-lived", "it is a long-lived branch"))
    others = {name: sha for name, sha in heads.items() if name not in long_lived}
    reasons |= _find_unlanded_work(trunk, tip, others, paths)
    entries = [PruneEntry(b, sha, paths.get(b), reasons.get(b)) for b, sha in heads.items()]
    detached = KeepReason("detached-head", "it is on no branch, or on one with no commit")
    entries += [
        PruneEntry(None, None, w.path, detached) for w in worktrees if w.branch not in heads
    ]
    return entries


def check_entries(trunk: Trunk, entries: Iterable[PruneEntry]) -> list[PruneEntry]:
    """Return `entries`, with a `keep_reason` on each that is in use or has changed by now."""
    with ThreadPoolExecutor(os.cpu_count()) as executor:
        return list(executor.map(_CloneUsage(trunk).check_entry, entries))


def _list_branch_heads(git: Git) -> dict[str, str]:
    """Map each of the user's branches to its SHA. A symbolic ref is an alias, and not a branch."""
    fields = "--format=%(refname:lstrip=2) %(objectname) %(symref)"
    rows = re.findall(r"^([^ \n]+) (\w+) $", git("for-each-ref", fields, "refs/heads"), re.M)
    return {name: sha for name, sha in rows if not name.startswith(_BOOKKEEPING_PREFIXES)}


def _find_unlanded_work(
    trunk: Trunk, tip: str, heads: dict[str, str], checked_out: Collection[str | None]
) -> dict[str, KeepReason]:
    """Return a reason for each branch in `heads` unless it had commits, and all have landed."""
    reflogs = _read_reflogs(trunk.git, heads)
    work_shas = {name: _find_last_commit(reflogs[name]) for name in heads}
    for outcome in QueueStore(trunk).list_outcomes(MAX_OUTCOMES):
        # The outcome may be that of an earlier branch with the same name.
        starts = [e.timestamp for e in reflogs[outcome.branch] if _START_MESSAGE.match(e.message)]
        is_current = max(starts, default=0) <= get_submission_time(outcome.id)
        if outcome.kind == "landed" and not outcome.was_already_on_trunk and is_current:
            work_shas[outcome.branch] = work_shas.get(outcome.branch) or heads.get(outcome.branch)
    # A reflog expires. Without one, only a branch that trunk does not contain had commits.
    if expired := [name for name in heads if not (reflogs[name] or name in checked_out)]:
        options = ("--format=%(objectname)", f"--no-merged={tip}", "refs/heads")
        unmerged = set(trunk.git("for-each-ref", *options).split())
        work_shas |= {name: heads[name] for name in expired if heads[name] in unmerged}
    unlanded = find_unlanded_heads(trunk, tip, {*heads.values(), *filter(None, work_shas.values())})
    reasons = {}
    for name, head in heads.items():
        if head in unlanded:
            later = "later " if unlanded[head] else ""
            reasons[name] = KeepReason(
                "not-landed", f"it has {later}commits that {trunk.name} lacks"
            )
        elif not (work_sha := work_shas[name]):
            reasons[name] = KeepReason("no-commits", "no commit has been made on it here")
        elif work_sha in unlanded:
            description = f"it was reset from {work_sha[:12]}, which {trunk.name} lacks"
            reasons[name] = KeepReason("not-landed", description)
    return reasons


def _read_reflogs(git: Git, branches: Collection[str]) -> defaultdict[str, list[_ReflogEntry]]:
    """Return the reflog of each of `branches`, oldest entry first."""
    options = ("-g", "--no-show-signature", "--date=unix", "--format=%gD %H %gs", "--stdin")
    stdin = "".join(f"refs/heads/{branch}\n" for branch in branches)
    output = git("log", "--ignore-missing", *options, "--", stdin=stdin) if branches else ""
    reflogs = defaultdict(list)
    rows = re.findall(r"^refs/heads/([^ \n]+)@\{(\d+)\} (\w+) (.*)", output, re.MULTILINE)
    for branch, timestamp, sha, message in reversed(rows):
        reflogs[branch].append(_ReflogEntry(int(timestamp), sha, message))
    return reflogs


def _find_last_commit(reflog: Iterable[_ReflogEntry]) -> str | None:
    """Return the last commit that was made on a branch, or None if it has only followed others."""
    last_sha = None
    for _, sha, message in reflog:
        if _START_MESSAGE.match(message):
            last_sha = None
        elif _COMMIT_MESSAGE.match(message) or (last_sha and _REWRITE_MESSAGE.match(message)):
            last_sha = sha
    return last_sha


class _CloneUsage:
    """A snapshot of what uses the branches and worktrees of `trunk`'s clone."""

    def __init__(self, trunk: Trunk) -> None:
        self._clone, git = trunk.clone, trunk.git
        self._heads = _list_branch_heads(git)
        self._paths: defaultdict[str | None, list[Path]] = defaultdict(list)
        for worktree in git.list_worktrees():
            self._paths[worktree.branch].append(worktree.path)
        self._detached_branches = list_detached_branches(self._clone.common_directory)
        stashes = git("stash", "list", "--format=%gs") if git.resolve_commit("refs/stash") else ""
        self._stashed_branches = set(re.findall(r"^(?:WIP on|On) ([^:]+):", stashes, re.MULTILINE))
        records = self._clone.state_directory.glob("trunks/*/queue/*.json")  # For every trunk.
        queued = list(filter(None, (read_record(Submission, path) for path in records)))
        self._queued_branches = {submission.branch for submission in queued}
        self._environment_paths = {Path(s.environment.worktree) for s in queued if s.environment}
        self._processes = list(psutil.process_iter(["cwd", "exe", "name"]))

    def check_entry(self, entry: PruneEntry) -> PruneEntry:
        try:
            reason = entry.keep_reason or next(self._find_keep_reasons(entry), None)
        except (BattenError, OSError) as error:
            reason = KeepReason("unreadable", f"it cannot be inspected: {error}")
        return replace(entry, keep_reason=reason)

    def _find_keep_reasons(self, entry: PruneEntry) -> Iterator[KeepReason]:
        branch, path = entry.branch or "", entry.worktree
        if branch in self._queued_branches:
            yield KeepReason("queued", "it is queued")
        if branch in self._detached_branches:
            yield KeepReason("operation-in-progress", "a rebase or bisection of it is in progress")
        if branch in self._stashed_branches:
            yield KeepReason("stash", "a stash was made on it")
        if len(self._paths[branch]) > 1:
            yield KeepReason("several-worktrees", "it is checked out in several worktrees")
        if (self._heads.get(branch), self._paths[branch]) != (entry.sha, [path] if path else []):
            yield KeepReason("changed", "it has changed since it was listed")
        if path is None:
            return
        if (path / ".git").is_dir() or path.resolve() == self._clone.main_directory:
            yield KeepReason("main-worktree", "it is checked out in the main worktree")
        if path.resolve() == self._clone.worktree.resolve():
            yield KeepReason("current-worktree", "it is checked out in the current worktree")
        if path in self._environment_paths:
            yield KeepReason("queued", "a queued branch is tested in this worktree's environment")
        if processes := self._list_processes(path):
            yield KeepReason("in-use", f"processes are running in it: {format_list(processes, 3)}")
        yield from find_local_work(path)

    def _list_processes(self, worktree: Path) -> list[str]:
        """Describe the processes inside `worktree`, except those that its release terminates."""
        prefix = os.path.join(worktree.resolve(), "")
        inside = {
            process
            for process in self._processes
            if any(f"{process.info[key]}/".startswith(prefix) for key in ("cwd", "exe"))
        }
        for checkout in read_registry(self._clone).checkouts if inside else ():
            if checkout.path == str(worktree):
                inside -= set(find_orphaned_processes(checkout))
        return sorted(f"{process.info['name']} ({process.pid})" for process in inside)
