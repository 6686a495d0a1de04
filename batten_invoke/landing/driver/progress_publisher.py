"""Rendering the QueueState for waiting clients and for `inv status`."""

import os
from collections import defaultdict
from collections.abc import Iterable, Mapping
from contextlib import suppress
from functools import lru_cache

from msgspec.structs import replace

from batten_invoke.checkouts.teardown_worker import TeardownWorker
from batten_invoke.clone import compute_digest
from batten_invoke.events import Journal
from batten_invoke.git.trunk import Trunk
from batten_invoke.landing.driver.queue_state import EntryState, QueueEntry, QueueState, RunRecord
from batten_invoke.landing.ipc import IpcServer
from batten_invoke.landing.journal_events import WaitStarted
from batten_invoke.landing.outcomes import format_unconfirmed_failure
from batten_invoke.landing.progress import (
    DisplayState,
    DriverProgress,
    RunStatus,
    SubmissionStatus,
    get_notification_directory,
    get_progress_path,
)
from batten_invoke.landing.queue_store import MAX_QUEUED, QueueStore
from batten_invoke.messages import format_count
from batten_invoke.serialization import encode_record, write_record


class ProgressPublisher:
    def __init__(
        self,
        trunk: Trunk,
        store: QueueStore,
        state: QueueState,
        server: IpcServer,
        teardown_worker: TeardownWorker,
    ) -> None:
        self._trunk = trunk
        self._store = store
        self._state = state
        self._server = server
        self._teardown_worker = teardown_worker
        self._written: DriverProgress | None = None
        self._encode_status = lru_cache(2 * MAX_QUEUED)(encode_record)
        self._journal = Journal.in_directory(trunk.clone.data_directory)
        self._wait_reasons: dict[str, str] = {}  # The last one in the journal, by submission id.

    def publish_progress(self, waiting_step: str = "", *, is_batching: bool = False) -> None:
        """Publish every status. `waiting_step` describes the entries that are in no run."""
        runs = self._state.list_active_runs()
        idle_step = "waiting for others to join" if is_batching else "waiting"
        waiting_step = waiting_step or ("waiting for the run ahead" if runs else idle_step)
        # The probes of a search are too brief to be worth a status line each.
        shown = (record for record in runs if not record.run.spec.selected_test_ids)
        shown_runs = {id: record for record in shown for id in record.run.spec.changes}
        statuses = {}
        for position, entry in enumerate(self._state.list_in_queue_order(), 1):
            state, step = _describe_entry(entry, shown_runs.get(entry.id), waiting_step)
            submission = entry.submission
            statuses[entry.id] = SubmissionStatus(
                submission.branch, submission.host, position, state, step
            )
        self._record_waits(statuses, idle_step)
        # A full disk must not stop a landing that can still finish.
        with suppress(OSError):
            self.publish_held_checkouts()
        self._send_statuses(statuses)
        gate_seconds = self._state.history.gate_seconds
        progress = DriverProgress(os.getpid(), statuses, tuple(_describe_runs(runs)), gate_seconds)
        if progress != self._written:
            with suppress(OSError):
                write_record(get_progress_path(self._trunk), progress, sync=False)
                self._written = progress

    def _send_statuses(self, statuses: Mapping[str, SubmissionStatus]) -> None:
        """Send each status, with a warning of its first failure."""
        warnings: dict[int, str] = {}  # By run number.
        messages = {}
        for id, status in statuses.items():
            if record := self._state.entries[id].first_failure:
                if (number := record.run.number) not in warnings:
                    warnings[number] = _format_warning(record)
                status = replace(status, warning=warnings[number])
            messages[id] = self._encode_status(status)
        self._server.send_statuses(messages, self._store.is_queued)

    def _record_waits(self, statuses: Mapping[str, SubmissionStatus], idle_step: str) -> None:
        """Append an event for the submissions whose cause of waiting has changed."""
        ids_by_reason = defaultdict(list)
        for id, status in statuses.items():
            is_waiting = status.state in ("waiting", "deferred") and status.step != idle_step
            if is_waiting and self._wait_reasons.get(id) != status.step:
                self._wait_reasons[id] = status.step
                ids_by_reason[status.step].append(id)
        for reason, ids in ids_by_reason.items():
            self._journal.append_event(WaitStarted(self._trunk.name, reason, tuple(ids)))

    def publish_held_checkouts(self) -> None:
        directory = get_notification_directory(self._trunk)
        for checkout in self._teardown_worker.take_held_checkouts():
            write_record(directory / f"{compute_digest(checkout.name)}.json", checkout)

    def publish_stall(self, cause: str) -> None:
        """Disconnect the waiting clients with `cause`. Their submissions stay queued."""
        statuses = {
            s.id: encode_record(
                SubmissionStatus(s.branch, s.host, 0, "waiting", cause, stalled=True)
            )
            for s in self._store.list_submissions()
        }
        self._server.disconnect_clients(statuses)


def _describe_entry(
    entry: QueueEntry, run: RunRecord | None, waiting_step: str
) -> tuple[DisplayState, str]:
    if entry.state is EntryState.LANDING:
        return "landing", "landing"
    if run and run.start_time is None:
        return "grading", "waiting for its run to start"
    if run and run.run.is_early:
        files = format_count(len(run.run.spec.test_files), "related test file")
        return "grading", f"running {files}"
    if run:
        changes = format_count(len(run.request.members), "change")
        step = f", step {run.step}" if run.step else ""
        return "grading", f"testing {changes} as {run.request.name}{step}"
    if entry.state is EntryState.DEFERRED:
        return "deferred", "waiting for a change ahead, with which it conflicts"
    if entry.state is EntryState.SUSPENDED:
        return "waiting", "waiting for trunk to move, because it fails the gate"
    if entry.first_failure:
        return "suspect", "searching for the cause of a failure"
    return "waiting", waiting_step


def _describe_runs(records: Iterable[RunRecord]) -> Iterable[RunStatus]:
    for record in records:
        request, is_probe = record.request, not record.run.is_full
        yield RunStatus(
            request.name,
            request.sha,
            len(request.members),
            is_probe,
            record.start_time,
            record.log,
            record.step,
        )


def _format_warning(record: RunRecord) -> str:
    result = record.partial_result or record.result
    return format_unconfirmed_failure(result, len(record.request.members)) if result else ""
