"""Collecting everything that `status` shows, without changing a ref or a worktree."""

import time
from collections.abc import Generator, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

from msgspec import Struct, field
from msgspec.structs import replace

from batten_invoke.checkouts.inventory import CheckoutListing, CheckoutSummary, list_checkouts
from batten_invoke.clone import ReadOnlyClone
from batten_invoke.errors import BattenError, UnavailableError
from batten_invoke.git.cli import Git, share_object_reader
from batten_invoke.git.remote import RemoteUnreachableError
from batten_invoke.git.trunk import Trunk
from batten_invoke.landing.progress import (
    DisplayState,
    DriverProgress,
    RunStatus,
    read_live_progress,
)
from batten_invoke.landing.queue_store import QueueStore
from batten_invoke.landing.remote_snapshot import PolicyCache, RemoteSnapshot, fetch_remote_snapshot
from batten_invoke.landing.shared_state import SharedState, SharedStateRef
from batten_invoke.landing.sharing import create_offer_store, is_valid_submission
from batten_invoke.landing.submission import Outcome, Submission, find_parent_ids
from batten_invoke.landing.trunk_failures import TrunkFailure, read_trunk_failures
from batten_invoke.lease.arbitration import LeaseState
from batten_invoke.lease.lease_status import LeaseStatus, read_lease_status
from batten_invoke.planner.batching import sort_queue
from batten_invoke.planner.model import Change
from batten_invoke.slots.semaphore import SlotSemaphore, load_queue_config
from batten_invoke.slots.usage import SlotUsage, estimate_wait

_MAX_RECENT_OUTCOMES = 10
_POLLS_PER_FETCH = 5
_EMPTY_SNAPSHOT = RemoteSnapshot()


class QueueRow(Struct, frozen=True):
    """One submission, with the fields of `status --json`."""

    branch: str = field(name="branch")
    host: str = field(name="host")
    state: DisplayState = field(name="state")
    description: str = field(name="step")
    position: int = field(name="place")
    head: str = field(name="head")
    submission_time: float = field(name="submitted")
    priority: bool = field(name="priority")
    # Until it lands, if every run passes.
    remaining_seconds: float | None = field(name="estimate", default=None)


@dataclass(frozen=True)
class RemoteStatus:
    """A snapshot of the remote, and the records that it lists."""

    error: str | None = None  # Why the remote cannot be read. If set, the other fields are empty.
    snapshot: RemoteSnapshot = _EMPTY_SNAPSHOT
    lease: LeaseStatus | None = None
    shared_state: SharedState | None = None
    offered: tuple[Submission, ...] = ()  # By other hosts, and not yet decided.
    problems: tuple[str, ...] = ()


@dataclass(frozen=True)
class Status:
    timestamp: float
    trunk: Trunk
    remote: RemoteStatus
    trunk_failures: list[TrunkFailure]  # At trunk's tip, one per environment.
    host: str | None
    branch: str | None  # The caller's.
    last_outcome: Outcome | None  # Of `branch` at its current commit.
    progress: DriverProgress | None  # None unless a driver is running.
    queue: list[QueueRow]
    slots: SlotUsage
    checkouts: list[CheckoutSummary]
    recent_outcomes: list[Outcome]  # Newest first.
    problems: list[str]


def poll_status(trunk_name: str | None) -> Generator[Status, None, None]:
    """Yield the status of the trunk `trunk_name` immediately, and then once per second."""
    clone = ReadOnlyClone.from_directory()
    with share_object_reader(clone):
        try:
            trunk = Trunk.from_clone(clone, trunk_name)
            remote = _fetch_remote_status(trunk)
        except RemoteUnreachableError as error:
            trunk, remote = Trunk.from_clone_offline(clone, trunk_name), RemoteStatus(str(error))
        while True:
            for _ in range(_POLLS_PER_FETCH):
                yield _collect_status(trunk, remote)
                time.sleep(1)
            remote = _fetch_remote_status(trunk)


@contextmanager
def _collect_errors(problems: list[str]) -> Iterator[None]:
    """Append an error in the block to `problems`, so that it does not hide the other sections."""
    try:
        yield
    except (BattenError, OSError) as error:
        problems.append(str(error))


def _fetch_remote_status(trunk: Trunk) -> RemoteStatus:
    policies, shared = PolicyCache(trunk), SharedStateRef(trunk)
    try:
        snapshot = fetch_remote_snapshot(trunk, policies)
        lease = read_lease_status(trunk, snapshot.heads, snapshot.policy.lock)
    except UnavailableError as error:
        return RemoteStatus(str(error))
    heads, problems, offered = snapshot.heads, [*lease.findings], []
    with _collect_errors(problems):
        shared.load_state(heads)
        problems += filter(None, [shared.problem])
    with _collect_errors(problems):
        decided_ids = {outcome.id for outcome in shared.state.outcomes}
        offers = create_offer_store(trunk).read_records(heads)
        problems += offers.problems
        offered = [
            replace(submission, host=host)
            for host, offer in offers.by_host.items()
            if host != trunk.clone.host
            for submission in offer.submissions
            if is_valid_submission(submission) and submission.id not in decided_ids
        ]
    with _collect_errors(problems):
        policies.get_policy(snapshot.trunk_sha)
    return RemoteStatus(None, snapshot, lease, shared.state, tuple(offered), tuple(problems))


def _collect_status(trunk: Trunk, remote: RemoteStatus) -> Status:
    now, clone, store, problems = time.time(), trunk.clone, QueueStore(trunk), [*remote.problems]
    git, snapshot, lease = Git(clone.worktree), remote.snapshot, remote.lease
    branch = git.get_current_branch()
    progress, last_outcome, submissions, outcomes = None, None, [], []
    slots, checkouts, trunk_failures = SlotUsage(0), CheckoutListing([], []), []
    if snapshot.trunk_sha:
        with _collect_errors(problems):
            trunk_failures = read_trunk_failures(trunk, snapshot.trunk_sha)
    with _collect_errors(problems):
        progress = read_live_progress(trunk)
    with _collect_errors(problems):
        submissions, outcomes = store.list_submissions(), store.list_outcomes(_MAX_RECENT_OUTCOMES)
        last_outcome = store.find_outcome(branch, git.resolve_commit("HEAD")) if branch else None
    with _collect_errors(problems):
        slots = SlotSemaphore(clone, load_queue_config(clone.worktree)).read_usage()
    with _collect_errors(problems):
        checkouts = list_checkouts(clone, trunk.remote, snapshot.heads)
    problems += [*store.problems.values(), *checkouts.problems]
    queue = _list_queue(submissions, remote.offered, progress)
    shared_outcomes = remote.shared_state.outcomes if remote.shared_state else ()
    if progress and lease and _is_held_by_driver(lease, clone.host):
        # A gate takes a slot before any waiter, so only the holders delay it.
        slot_wait = estimate_wait(SlotUsage(slots.cap, slots.holders), now) if slots.cap else 0
        queue = add_estimates(queue, progress, now, snapshot.policy.land.batch, slot_wait)
    return Status(
        timestamp=round(now, 3),
        trunk=trunk,
        remote=remote,
        trunk_failures=trunk_failures,
        host=clone.host or None,
        branch=branch,
        last_outcome=last_outcome,
        progress=progress,
        queue=queue,
        slots=slots,
        checkouts=checkouts.rows,
        recent_outcomes=_select_recent([*shared_outcomes, *outcomes]),  # Local ones have details.
        problems=problems,
    )


def _is_held_by_driver(lease: LeaseStatus, host: str) -> bool:
    return lease.state is LeaseState.HELD and lease.holder == host and not lease.by_hand


def _select_recent(outcomes: list[Outcome]) -> list[Outcome]:
    """Return the newest `outcomes`. Of two with one id, the one that is listed last is kept."""
    unique = {outcome.id: outcome for outcome in outcomes}.values()
    newest_first = sorted(unique, key=lambda each: (each.decision_time, each.id), reverse=True)
    return newest_first[:_MAX_RECENT_OUTCOMES]


def _list_queue(
    local: Sequence[Submission], offered: Sequence[Submission], progress: DriverProgress | None
) -> list[QueueRow]:
    """Return the `local` and `offered` submissions in the order in which the driver takes them."""
    submissions = {each.id: each for each in sorted([*offered, *local], key=lambda each: each.id)}
    statuses = progress.statuses if progress else {}
    ordered_ids = [id for id in dict.fromkeys([*statuses, *submissions]) if id in submissions]
    if not submissions.keys() <= statuses.keys():  # The driver has not sorted these yet.
        parent_ids = find_parent_ids(submissions.values())
        changes = (
            Change(id, 0, parent_ids.get(id), submissions[id].priority) for id in ordered_ids
        )
        ordered_ids = [change.id for change in sort_queue(tuple(changes))]
    descriptions = dict.fromkeys(submissions, "offered to the lease holder")
    descriptions |= {s.id: "just submitted" if progress else "waiting for a driver" for s in local}
    descriptions |= {id: status.step for id, status in statuses.items()}
    return [
        QueueRow(
            branch=submission.branch,
            host=submission.host,
            state=statuses[submission.id].state if submission.id in statuses else "waiting",
            description=descriptions[submission.id],
            position=position,
            head=submission.head,
            submission_time=submission.submission_time,
            priority=submission.priority,
        )
        for position, submission in enumerate(map(submissions.__getitem__, ordered_ids), 1)
    ]


def add_estimates(
    rows: Iterable[QueueRow],
    progress: DriverProgress,
    now: float,
    batch_size: int,
    slot_wait: float | None,
) -> list[QueueRow]:
    """Return `rows` with `remaining_seconds`, given the `progress` of the lease holder's driver.

    The active runs finish first, and then each batch takes one typical run. A suspect or deferred
    change gets no estimate, and neither does any change behind an overdue run.
    """
    if (gate_seconds := progress.gate_seconds) is None:
        return list(rows)
    full_runs = [run for run in progress.runs if not run.probe]
    remainders = [_estimate_remainder(run, gate_seconds, now, slot_wait) for run in full_runs]
    if None in remainders:
        return list(rows)
    active_seconds, waiting_count, estimated = max(filter(None, remainders), default=0), 0, []
    for row in rows:
        seconds = {"landing": 0, "grading": active_seconds}.get(row.state)
        if row.state == "waiting":
            seconds = active_seconds + gate_seconds * (waiting_count // batch_size + 1)
            waiting_count += 1
        estimated.append(replace(row, remaining_seconds=seconds and round(seconds, 1)))
    return estimated


def _estimate_remainder(
    run: RunStatus, gate_seconds: float, now: float, slot_wait: float | None
) -> float | None:
    if run.start_time is None:
        return None if slot_wait is None else slot_wait + gate_seconds
    elapsed = now - run.start_time
    return None if elapsed > 2 * gate_seconds else max(0, gate_seconds - elapsed)
