"""One submission's history, from its record and the journal. The fields of `logs --json`."""

import time
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Literal, get_args

from msgspec import Struct, field
from msgspec.structs import replace

from batten_invoke.errors import InvalidRequestError
from batten_invoke.events import Journal
from batten_invoke.git.trunk import Trunk
from batten_invoke.landing.journal_events import (
    OutcomeRecorded,
    RunFinished,
    RunSkipped,
    RunStarted,
    WaitStarted,
)
from batten_invoke.landing.queue_store import QueueStore
from batten_invoke.landing.submission import Outcome, OutcomeKind, Submission
from batten_invoke.messages import format_list

RunKind = Literal["full", "early-probe", "probe", "baseline"]

_JournalEvent = RunStarted | RunFinished | RunSkipped | WaitStarted | OutcomeRecorded
# How much of the journal to read, until that reaches back to the submission.
_TAIL_BYTES = (64 * 1024, 1024 * 1024, None)
_MAX_SUGGESTED_BRANCHES = 20
_OUTCOME_KINDS: dict[str, OutcomeKind] = {kind: kind for kind in get_args(OutcomeKind)}
_VERDICT_NAMES = {"green": "passed", "red": "failed"}


class TimelineEvent(Struct, frozen=True, tag_field="event"):
    timestamp: float = field(name="at")


class Submitted(TimelineEvent, frozen=True, tag="submitted"):
    head: str | None = field(name="head")


class Waiting(TimelineEvent, frozen=True, tag="waiting"):
    reason: str = field(name="reason")


class Note(TimelineEvent, frozen=True, tag="note"):
    code: str = field(name="code")
    reason: str = field(name="reason")


class Decided(TimelineEvent, frozen=True, tag="outcome"):
    outcome: Outcome = field(name="outcome")  # Replaced by the fields of `land --json`.


class Output(TimelineEvent, frozen=True, tag="output"):
    run_name: str = field(name="run")
    log: str = field(name="log")
    text: str = field(name="text")


class _RunEvent(TimelineEvent, frozen=True):
    run_name: str = field(name="run")
    kind: RunKind = field(name="kind")
    change_count: int = field(name="changes")
    log: str | None = field(name="log")


class RunStart(_RunEvent, frozen=True, tag="run-started"):
    sha: str = field(name="sha")


class RunEnd(_RunEvent, frozen=True, tag="run-finished"):
    verdict: str = field(name="verdict")
    seconds: float = field(name="seconds", default=0)
    failed_step: str | None = field(name="step", default=None)
    reason: str = field(name="reason", default="")
    failures: tuple[str, ...] = field(name="failures", default=())
    cached_steps: tuple[str, ...] = field(name="cached_steps", default=())


@dataclass(frozen=True)
class Timeline:
    events: list[TimelineEvent]
    record: Submission | Outcome  # A Submission while it is queued.


def read_timeline(trunk: Trunk, branch: str) -> Timeline:
    """Return the timeline of the last submission of `branch`, or raise InvalidRequestError."""
    journal = Journal.in_directory(trunk.clone.data_directory)
    # The record is read first, so that the journal has every event that preceded it.
    record, start_time = _find_last_record(trunk, journal, branch)
    events: list[TimelineEvent] = [Submitted(start_time, record.head or None)]
    for tail in _TAIL_BYTES:
        entries: list[_JournalEvent] = journal.decode_events(*get_args(_JournalEvent), tail=tail)
        if entries and entries[0].timestamp < start_time:
            break
    else:
        if journal.backup_path.exists():
            reason = "The journal has rotated since, so events may be missing."
            events.append(Note(start_time, "journal-rotated", reason))
    # The journal rounds its times to milliseconds.
    end_time = record.decision_time + 0.001 if isinstance(record, Outcome) else time.time() + 1
    concurrent = (e for e in entries if start_time <= e.timestamp <= end_time)
    events += select_events((e for e in concurrent if e.trunk == trunk.name), record.id)
    return Timeline(events, record)


def select_events(entries: Iterable[_JournalEvent], submission_id: str) -> Iterator[TimelineEvent]:
    """Yield those of `entries` that concern `submission_id`, which was queued during all of them.

    A probe names only its last change, and concerns that change's batch. A baseline run concerns
    whatever has failed. Release 0.1.0 named no changes, so all its runs are included.
    """
    batch_ids, is_suspect = {submission_id}, False
    started: dict[str, RunStart] = {}
    for entry in entries:
        if isinstance(entry, WaitStarted) and submission_id in entry.submission_ids:
            yield Waiting(entry.timestamp, entry.reason)
        elif isinstance(entry, RunSkipped) and submission_id in entry.submission_ids:
            if not entry.is_probe:
                yield _convert_skip(entry)
        elif isinstance(entry, RunStarted):
            run, ids = _convert_start(entry), set(entry.submission_ids)
            if run.kind != "probe" and submission_id in ids:
                batch_ids = ids
            is_related = bool(ids & batch_ids) if run.kind == "probe" else submission_id in ids
            if is_related or (not ids and (is_suspect or entry.change_count)):
                started[entry.run_name] = run
                yield run
        elif isinstance(entry, RunFinished) and (start := started.pop(entry.run_name, None)):
            end = _convert_finish(entry, start)
            is_suspect = is_suspect or end.verdict not in ("passed", "cancelled")
            yield end


def get_submission_time(submission_id: str) -> float:
    """Return the time that `submission_id` starts with. An outcome has no other record of it."""
    return int(submission_id[:16], 16) / 1e9


def _find_last_record(
    trunk: Trunk, journal: Journal, branch: str
) -> tuple[Submission | Outcome, float]:
    """Return the queued submission of `branch` or its last outcome, and its submission time."""
    store = QueueStore(trunk)
    queued = store.list_submissions()
    if records := [s for s in queued if s.branch == branch] or store.list_outcomes(1, branch):
        return records[-1], get_submission_time(records[-1].id)
    for event in reversed(journal.decode_events(OutcomeRecorded)):
        if (event.trunk, event.branch) == (trunk.name, branch) and event.kind in _OUTCOME_KINDS:
            return _convert_outcome(event), event.timestamp - event.queued_seconds
    hint = f"To submit a branch, run: {trunk.format_command('land')}"
    names = [outcome.branch for outcome in store.list_outcomes(_MAX_SUGGESTED_BRANCHES)]
    if names := list(dict.fromkeys(reversed(names + [s.branch for s in queued]))):
        command = trunk.format_command("logs", names[0])
        hint = f"The last were {format_list(names, _MAX_SUGGESTED_BRANCHES)}. Run: {command}"
    raise InvalidRequestError(
        f"This clone has no record of a submission of {branch} to {trunk.name}. {hint}",
        code="not-submitted",
    )


def _convert_outcome(entry: OutcomeRecorded) -> Outcome:
    cause = f" ({entry.code})" if entry.code not in ("", entry.kind) else ""
    reason = f"{entry.branch}: {entry.kind}{cause}. This clone has no record of the details."
    outcome = Outcome(entry.submission_id, entry.branch, "", "", _OUTCOME_KINDS[entry.kind], reason)
    return replace(outcome, log=entry.log, decision_time=entry.timestamp, code=entry.code)


def _convert_start(entry: RunStarted) -> RunStart:
    kind: RunKind = "full" if entry.change_count else "baseline"
    if entry.is_probe:
        kind = "early-probe" if entry.is_early else "probe"
    return RunStart(entry.timestamp, entry.run_name, kind, entry.change_count, entry.log, entry.sha)


def _convert_skip(entry: RunSkipped) -> RunEnd:
    end = RunEnd(entry.timestamp, entry.run_name, "full", len(entry.submission_ids), None, "passed")
    return replace(end, cached_steps=entry.cached_steps)


def _convert_finish(entry: RunFinished, start: RunStart) -> RunEnd:
    return RunEnd(
        entry.timestamp,
        start.run_name,
        start.kind,
        start.change_count,
        start.log,
        _VERDICT_NAMES.get(entry.verdict, entry.verdict),
        entry.seconds,
        entry.failed_step or None,
        entry.reason,
        entry.failures,
        entry.cached_steps,
    )
