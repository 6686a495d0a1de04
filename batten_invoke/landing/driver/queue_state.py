"""The driver's in-memory state: one entry per queued submission, and the runs. Pure.

The simulator uses this class too, so it performs no I/O and takes the time as an argument.
"""

from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from enum import Enum, auto
from typing import Any

from msgspec import Struct, structs

from batten_invoke.gate.runner import RunRequest, RunResult, Verdict
from batten_invoke.isolation.environment import SubmitterEnvironment, find_secret_values
from batten_invoke.landing.submission import Submission, find_parent_ids
from batten_invoke.planner.batching import sort_queue
from batten_invoke.planner.evidence import find_flaky_runs, restate_runs
from batten_invoke.planner.model import Change, PlannerInput, ProbeKind, Run, RunSpec, SubmissionIds
from batten_invoke.planner.partitioning import find_independent_runs


class EntryState(Enum):
    NEW = auto()  # Not yet validated against the current trunk.
    READY = auto()  # The planner may test it.
    DEFERRED = auto()  # It conflicts with an earlier submission, and waits for that outcome.
    SUSPENDED = auto()  # Trunk fails, and its author asked to wait until trunk moves.
    LANDING = auto()  # It passed, and trunk is being pushed.


# An entry can also leave the queue from any state, when it gets an outcome.
_TRANSITIONS = {
    EntryState.NEW: {EntryState.READY},
    EntryState.READY: {
        EntryState.NEW,
        EntryState.DEFERRED,
        EntryState.SUSPENDED,
        EntryState.LANDING,
    },
    EntryState.SUSPENDED: {EntryState.NEW},
    EntryState.DEFERRED: {EntryState.NEW},
    EntryState.LANDING: {EntryState.READY},
}


class IllegalTransitionError(Exception):
    """A bug in the driver requested a state change that is not allowed."""


@dataclass(frozen=True)
class RunRecord:
    run: Run  # The planner's view, which is restated whenever trunk moves.
    request: RunRequest
    start_time: float | None = None  # Epoch seconds. None while it waits for a slot.
    log: str | None = None
    result: RunResult | None = None  # None while it is active.
    step: str = ""  # The [[step]] that it last started.
    partial_result: RunResult | None = None  # The tests that it failed while it was active.


class QueueEntry(Struct, frozen=True):  # Every run updates its entries, and a Struct copies fast.
    submission: Submission
    environment: SubmitterEnvironment
    change: Change  # The planner's view.
    state: EntryState = EntryState.NEW
    is_admitted: bool = False  # The current lease term will decide it.
    was_tested: bool = False
    run_seconds: float = 0
    restart_count: int = 0  # How often a push by someone else made its runs obsolete.
    first_failure: RunRecord | None = None  # Unconfirmed. A passed full run clears it.

    @property
    def id(self) -> str:
        return self.submission.id


class QueueState:
    def __init__(self) -> None:
        self.entries: dict[str, QueueEntry] = {}  # By submission id, in order of arrival.
        self.runs: dict[int, RunRecord] = {}  # By run number, in order of starting.
        self.history = PlannerInput(0, (), ())  # What earlier landings showed about the gate.
        self.secrets: set[str] = set()  # The values to mask in any run's output.
        self.finished_run_count = 0
        self._push_limit: int | None = None  # The largest batch while pushes are being rejected.

    # Entries

    def add_entries(
        self, arrivals: Iterable[tuple[Submission, SubmitterEnvironment]], now: float
    ) -> None:
        """Append each submission in `arrivals`, with the environment in which it is tested."""
        for submission, environment in arrivals:
            change = Change(submission.id, now, priority=submission.priority)
            self.entries[submission.id] = QueueEntry(submission, environment, change)
        self._link_parents()

    def remove_entries(self, ids: Iterable[str]) -> None:
        if [self.entries.pop(id) for id in ids if id in self.entries]:
            self._link_parents()
            self._invalidate_dependent_entries()
        if not self.entries:
            self._push_limit = None

    def set_state(self, ids: Iterable[str], state: EntryState) -> None:
        """Move each of `ids` to `state`. Raises IllegalTransitionError."""
        for id in ids:
            if state not in _TRANSITIONS[current := self.entries[id].state]:
                raise IllegalTransitionError(f"{id} cannot go from {current.name} to {state.name}.")
            self._update_entry(id, state=state)

    def mark_ready(
        self, id: str, *, changes_policy: bool, steps: frozenset[str] | None = None
    ) -> None:
        self.set_state([id], EntryState.READY)
        self._update_change(id, changes_policy=changes_policy, steps=steps)

    def set_related_tests(self, id: str, related_tests: Mapping[str, float]) -> None:
        self._update_change(id, related_tests=related_tests)

    def suspend_entries(self, ids: Collection[str]) -> None:
        """Keep `ids` out of every run until trunk moves, and forget the runs that had them."""
        self.set_state(ids, EntryState.SUSPENDED)
        finished = (record.run for record in self.runs.values() if record.result)
        self.discard_runs(run.number for run in finished if set(run.spec.changes) & set(ids))
        for id in ids:
            self._update_entry(id, was_tested=False, first_failure=None)
        self._invalidate_dependent_entries()

    def is_waiting_for_trunk(self, id: str) -> bool:
        """Return whether `id`, or a submission that it is stacked on, is suspended."""
        return any(self.entries[each].state is EntryState.SUSPENDED for each in self.get_stack(id))

    def invalidate_entries(self) -> None:
        """Have every entry validated again."""
        ids = [id for id, entry in self.entries.items() if entry.state is not EntryState.NEW]
        self.set_state(ids, EntryState.NEW)

    @contextmanager
    def mark_landing(self, ids: SubmissionIds) -> Iterator[None]:
        self.set_state(ids, EntryState.LANDING)
        try:
            yield
        finally:
            self.set_state(ids, EntryState.READY)

    def set_admitted(self, is_admitted: bool) -> int:
        """Include every entry in the lease term, or exclude them all. Return how many changed."""
        ids = [id for id, entry in self.entries.items() if entry.is_admitted != is_admitted]
        for id in ids:
            self._update_entry(id, is_admitted=is_admitted)
        return len(ids)

    def get_submissions(self, ids: Iterable[str]) -> list[Submission]:
        """Return the submissions among `ids` that are still queued."""
        return [self.entries[id].submission for id in ids if id in self.entries]

    def get_stack(self, id: str) -> list[str]:
        """Return the ids of the queued submissions that `id` is stacked on, followed by `id`."""
        ids = [id]
        while (parent_id := self.entries[ids[-1]].change.parent) and parent_id not in ids:
            ids.append(parent_id)
        return ids[::-1]

    def list_in_queue_order(self) -> list[QueueEntry]:
        changes = tuple(entry.change for entry in self.entries.values())
        return [self.entries[change.id] for change in sort_queue(changes)]

    def list_plannable_entries(self) -> list[QueueEntry]:
        """Return the admitted, ready entries of the environment that is being tested.

        A verdict holds only for the environment that produced it, so environments take turns.
        One that has started finishes its tested entries. It takes on more of them only while it
        is at the head of the queue, so no environment starves.
        """
        ready = self._filter_whole_stacks(
            entry
            for entry in self.list_in_queue_order()
            if entry.is_admitted and entry.state is EntryState.READY
        )
        if not ready:
            return []
        started = (entry for entry in ready if entry.was_tested and not entry.change.parent)
        fingerprint = next(started, ready[0]).environment.fingerprint
        is_at_head = ready[0].environment.fingerprint == fingerprint
        return self._filter_whole_stacks(
            entry
            for entry in ready
            if entry.environment.fingerprint == fingerprint and (is_at_head or entry.was_tested)
        )

    # Runs

    def start_run(self, number: int, spec: RunSpec, request: RunRequest, now: float) -> None:
        is_batch = len(spec.changes) > 1 and spec.kind is not ProbeKind.REPEAT
        run = Run(number, spec, now, was_search=is_batch or spec.kind is ProbeKind.GUESS)
        self.runs[number] = RunRecord(run, request)
        self.secrets.update(find_secret_values(request.environment))
        for id in spec.changes:
            if not self.entries[id].was_tested:
                self._update_entry(id, was_tested=True)

    def record_run_start(
        self, number: int, start_time: float, log: str | None, step: str = "", *, now: float
    ) -> None:
        """Record that run `number` has its slot. A forge may start one run several times."""
        record = self.runs[number]
        if record.start_time is None:
            run = replace(record.run, execution_start=now)
            record = replace(record, run=run, start_time=start_time)
        self.runs[number] = replace(record, log=log, step=step)

    def annotate_run(self, number: int, **fields: Any) -> None:
        """Set the `fields` of Run that relate its failures to its changes."""
        self.runs[number] = replace(self.runs[number], run=replace(self.runs[number].run, **fields))

    def record_partial_result(self, number: int, result: RunResult, now: float) -> None:
        """Record the tests that the active run `number` has failed so far."""
        record = self.runs[number]
        if len(record.request.policies) == 1:
            run = record.run
            run = replace(run, failures=result.selectors, failure_time=run.failure_time or now)
            record = replace(record, run=run)
        self.runs[number] = record = replace(record, partial_result=result)
        for entry in filter(None, map(self.entries.get, record.run.spec.changes)):
            self._update_entry(entry.id, first_failure=entry.first_failure or record)

    def stop_run(self, number: int, now: float) -> None:
        """Record the partial result of run `number` as its result."""
        record = self.runs[number]
        assert record.partial_result
        self.annotate_run(number, was_stopped=True)
        seconds = record.run.compute_elapsed(now)
        self.finish_run(number, replace(record.partial_result, seconds=seconds), now)

    def finish_run(self, number: int, result: RunResult, now: float) -> None:
        record = self.runs[number]
        if record.result:
            raise IllegalTransitionError(f"Run {number} has already finished.")
        # While the policy changes, a selector does not say which of the two gates runs it.
        has_selectors = len(record.request.policies) == 1 and not result.is_provisional
        run = replace(
            record.run,
            ended=now,
            verdict=result.verdict,
            failures=result.selectors if has_selectors else (),
            killed=result.killed,
            seconds=result.seconds,
            timed_out=result.is_provisional or result.timed_out,
            is_provisional=result.is_provisional,
            is_partial=bool(result.cached_steps) or result.may_depend_on_changed_paths,
            added_tests={},  # Those of a partial result may not have failed the gate.
        )
        self.runs[number] = record = replace(record, run=run, result=result)
        self.finished_run_count += 1
        is_failure = result.verdict is Verdict.FAILED and bool(run.failures or not run.is_early)
        for entry in filter(None, map(self.entries.get, run.spec.changes)):
            failure = entry.first_failure or (record if is_failure else None)
            self._update_entry(
                entry.id,
                run_seconds=entry.run_seconds + result.seconds,
                first_failure=None if run.passed and run.is_full else failure,
            )

    def interrupt_run(self, number: int, now: float) -> None:
        """Record a provisional timeout, and move the run's change to the back of the queue.

        The move lets another environment, or another group of steps, have the slot.
        """
        record = self.runs[number]
        seconds = record.run.compute_elapsed(now)
        reason = f"interrupted after {seconds:.0f} s, because other changes were waiting"
        result = RunResult(
            Verdict.FAILED, reason, log=record.log, seconds=seconds, is_provisional=True
        )
        self.finish_run(number, result, now)
        for id in [id for id in self.entries if record.run.spec.changes[0] in self.get_stack(id)]:
            self.entries[id] = structs.replace(self.entries.pop(id), was_tested=False)

    def discard_runs(self, numbers: Iterable[int]) -> None:
        for number in list(numbers):
            self.runs.pop(number, None)

    def list_active_runs(self) -> list[RunRecord]:
        return [record for record in self.runs.values() if record.result is None]

    def find_passed_run(self, ids: SubmissionIds) -> RunRecord | None:
        """Return the latest passed full run of exactly `ids` on the current trunk."""
        records = (r for r in reversed(self.runs.values()) if r.run.spec == RunSpec(ids))
        passes = (record for record in records if record.run.passed)
        return next((r for r in passes if not (r.run.stale or r.run.needs_rebase)), None)

    def list_failed_requests(self, environment: SubmitterEnvironment) -> list[RunRequest]:
        """Return the requests of the failed runs in `environment` that have a queued change."""
        return [
            record.request
            for record in self.runs.values()
            if record.run.failed and not self.entries.keys().isdisjoint(record.run.spec.changes)
            if record.request.environment.fingerprint == environment.fingerprint
        ]

    def find_flaky_runs(self, ids: SubmissionIds) -> list[RunRecord]:
        """Return the failed runs that a pass of the same candidate `ids` shows to be flaky."""
        runs = tuple(record.run for record in self.runs.values())
        return [self.runs[run.number] for run in find_flaky_runs(runs, ids)]

    # Trunk

    def advance_trunk(self, landed_ids: SubmissionIds | None) -> None:
        """Restate the runs after `landed_ids` landed or, if None, after someone else's push.

        The planner cancels the active runs that this makes obsolete.
        """
        runs = tuple(record.run for record in self.runs.values())
        if landed_ids is None:
            tested_ids = {id for run in runs if not run.stale for id in run.spec.changes}
            for id in tested_ids & self.entries.keys():
                self._update_entry(id, restart_count=self.entries[id].restart_count + 1)
        elif self._push_limit:
            doubled = 2 * self._push_limit
            self._push_limit = doubled if doubled < len(self.entries.keys() - landed_ids) else None
        changes = {id: entry.change for id, entry in self.entries.items()}
        independent = find_independent_runs(runs, landed_ids, changes) if landed_ids else ()
        restated = restate_runs(runs, landed_ids, independent)
        self.runs = {run.number: replace(self.runs[run.number], run=run) for run in restated}
        suspended = [id for id, e in self.entries.items() if e.state is EntryState.SUSPENDED]
        self.set_state(suspended, EntryState.NEW)
        self._invalidate_dependent_entries()

    def record_rejected_push(self, ids: SubmissionIds) -> None:
        """Halve the batch size, so that the following pushes bisect the rejected batch `ids`.

        Only a tested SHA may be pushed, so each step costs a run. An accepted push doubles it.
        """
        self._push_limit = limit = max(1, len(ids) // 2)
        oversized = (r.run for r in self.runs.values() if len(r.run.spec.changes) > limit)
        self.discard_runs(run.number for run in oversized if run.is_full and run.passed)

    def build_planner_input(self, defaults: PlannerInput, now: float) -> PlannerInput:
        """Return `defaults` with the plannable entries, and the runs of their environment."""
        entries = self.list_plannable_entries()
        fingerprints = {entry.environment.fingerprint for entry in entries}
        records = (
            r for r in self.runs.values() if r.request.environment.fingerprint in fingerprints
        )
        if self._push_limit:
            defaults = replace(defaults, batch=min(defaults.batch, self._push_limit), parallel=1)
        queue = tuple(entry.change for entry in entries)
        has_other_waiters = any(
            entry.is_admitted and entry.environment.fingerprint not in fingerprints
            for entry in self.entries.values()
            if not entry.change.parent
        )
        runs = tuple(record.run for record in records)
        return replace(
            defaults, now=now, queue=queue, runs=runs, has_other_waiters=has_other_waiters
        )

    def _filter_whole_stacks(self, entries: Iterable[QueueEntry]) -> list[QueueEntry]:
        """Drop each of `entries`, in queue order, whose queued parent is not among them."""
        kept: dict[str | None, QueueEntry] = {}
        for entry in entries:
            if entry.change.parent is None or entry.change.parent in kept:
                kept[entry.id] = entry
        return list(kept.values())

    def _invalidate_dependent_entries(self) -> None:
        """Reset the entries whose validation depended on trunk or on their neighbours."""
        for entry in list(self.entries.values()):
            is_conditional = entry.state is EntryState.READY and entry.change.changes_policy
            if is_conditional or entry.state is EntryState.DEFERRED:
                self.set_state([entry.id], EntryState.NEW)

    def _link_parents(self) -> None:
        parent_ids = find_parent_ids(self.get_submissions(self.entries))
        for id in [id for id, e in self.entries.items() if e.change.parent != parent_ids.get(id)]:
            self._update_change(id, parent=parent_ids.get(id))

    def _update_change(self, id: str, **fields: Any) -> None:
        self._update_entry(id, change=replace(self.entries[id].change, **fields))

    def _update_entry(self, id: str, **fields: Any) -> None:
        self.entries[id] = structs.replace(self.entries[id], **fields)
