"""The events that `logs` prints: a timeline, with its runs' output and its present state."""

import os
import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from msgspec.structs import replace

from batten_invoke.checkouts.run_logs import read_command_output
from batten_invoke.config import load_config
from batten_invoke.gate.output_tail import format_output_tail, strip_escape_codes
from batten_invoke.git.trunk import Trunk
from batten_invoke.isolation.environment import (
    SubmitterEnvironment,
    find_secret_values,
    select_variables,
)
from batten_invoke.isolation.masking import mask_secrets
from batten_invoke.landing.progress import read_live_progress
from batten_invoke.landing.submission import Outcome, Submission
from batten_invoke.messages import localize_commands
from batten_invoke.reports.timeline import (
    Decided,
    Note,
    Output,
    RunEnd,
    RunStart,
    Timeline,
    TimelineEvent,
    Waiting,
    read_timeline,
)

DRIVER_TIMEOUT = 15  # How long to follow without a driver. A waiting client would restart one.
_POLL_SECONDS = 0.25
_BACKLOG_BYTES = 4096  # How much of a log's earlier output precedes what is followed.
_BRIEF_LINE_COUNT = 10  # Of a run that has not failed.
_MAX_CHUNK_BYTES = 1024 * 1024
_UNKNOWN_CHECKOUT = "\0"  # A directory that is the prefix of no path, so that none is shortened.


class EventStream:
    """Reads the last submission of `branch`. Raises InvalidRequestError if there is none."""

    def __init__(self, trunk: Trunk, branch: str) -> None:
        self.trunk = trunk
        self.branch = branch
        self._secrets = _find_caller_secrets(trunk.clone.worktree)
        self._timeline = self._read_timeline()
        self._offsets: dict[str, int] = {}  # How far each followed log has been read.

    @property
    def submission_id(self) -> str:
        return self._timeline.record.id

    @property
    def outcome(self) -> Outcome | None:
        return record if isinstance(record := self._timeline.record, Outcome) else None

    def read_events(self) -> Iterator[TimelineEvent]:
        """Yield the events so far, and then the outcome or the present state."""
        yield from map(self._mask_event, self._timeline.events)
        if self.outcome:
            yield from self._read_outcome_events(self.outcome)
            return
        progress = read_live_progress(self.trunk)
        live_names = {run.name for run in progress.runs} if progress else set()
        for run in self._list_unfinished_runs():
            if run.run_name in live_names:
                yield from self._read_output_tail(run)
        yield self._read_state()

    def follow_events(self) -> Iterator[TimelineEvent]:
        """Yield events until the branch has an outcome, or until no driver can give it one."""
        seen: set[TimelineEvent] = set()  # Empty only in the first iteration.
        deadline = time.monotonic() + DRIVER_TIMEOUT
        while True:
            for event in (each for each in self._timeline.events if each not in seen):
                if isinstance(event, RunStart) and event.kind != "probe" and seen and event.log:
                    self._offsets[event.log] = 0  # It has just started, so show all its output.
                elif isinstance(event, RunEnd) and event.log in self._offsets:
                    yield from self._read_new_output(event)
                yield self._mask_event(event)
            if self.outcome:
                yield from self._read_outcome_events(self.outcome)
                return
            if read_live_progress(self.trunk):
                deadline = time.monotonic() + DRIVER_TIMEOUT
            if not seen or time.monotonic() > deadline:
                yield self._read_state()
            if time.monotonic() > deadline:
                return
            for run in self._list_unfinished_runs():
                if run.kind != "probe":
                    yield from self._read_new_output(run)
            seen.update(self._timeline.events)
            time.sleep(_POLL_SECONDS)
            self._timeline = self._read_timeline()

    def _read_timeline(self) -> Timeline:
        timeline = read_timeline(self.trunk, self.branch)
        if isinstance(timeline.record, Submission) and timeline.record.environment:
            self._secrets.update(find_secret_values(timeline.record.environment))
        return timeline

    def _list_unfinished_runs(self) -> list[RunStart]:
        runs = {e.run_name: e for e in self._timeline.events if isinstance(e, RunStart | RunEnd)}
        return [run for run in runs.values() if isinstance(run, RunStart)]

    def _read_state(self) -> Note:
        if not (progress := read_live_progress(self.trunk)):
            land = self.trunk.format_command("land", "--branch", self.branch)
            reason = f"It is queued, but no driver is running. To start one, run: {land}"
            return Note(time.time(), "no-driver", reason)
        status = progress.statuses.get(self.submission_id)
        state = f"number {status.position} in the queue: {status.step}" if status else "queued."
        return Note(time.time(), "queued", localize_commands(f"It is {state}"))

    def _read_outcome_events(self, outcome: Outcome) -> Iterator[TimelineEvent]:
        """Yield `outcome`, after the output that decided it unless it quotes that itself."""
        ends = [event for event in self._timeline.events if isinstance(event, RunEnd) and event.log]
        if outcome.kind == "landed":
            deciding = [end for end in ends if (end.kind, end.verdict) == ("full", "passed")]
        else:
            deciding = [end for end in ends if end.log == outcome.log and not outcome.tail]
        if deciding and deciding[-1].log not in self._offsets:
            yield from self._read_output_tail(deciding[-1])
        log = outcome.log or (deciding[-1].log if deciding else None)
        if log and os.path.isabs(log) and not os.path.isfile(log):
            yield Note(outcome.decision_time, "log-pruned", f"The log has been deleted: {log}")
            log = None
        head = self.trunk.git.resolve_commit(f"refs/heads/{self.branch}")
        if head and outcome.head and head not in (outcome.head, outcome.sha):
            reason = f"{self.branch} is now at {head[:7]}, which has not been submitted."
            yield Note(outcome.decision_time, "branch-moved", reason)
        masked = replace(
            outcome,
            log=log,
            reason=self._mask_text(outcome.reason),
            notes=tuple(map(self._mask_text, outcome.notes)),
            failures=tuple(map(self._mask_text, outcome.failures)),
            tail=self._mask_text(outcome.tail),
            rerun_command=self._mask_text(outcome.rerun_command),
        )
        yield Decided(outcome.decision_time, masked)

    def _read_output_tail(self, run: RunStart | RunEnd) -> Iterator[Output]:
        if run.log and os.path.isabs(run.log):
            is_failed = isinstance(run, RunEnd) and run.verdict != "passed"
            output = read_command_output(Path(run.log), 0)
            if text := format_output_tail(output, _UNKNOWN_CHECKOUT, find_error=is_failed):
                text = text if is_failed else "\n".join(text.split("\n")[-_BRIEF_LINE_COUNT:])
                timestamp = run.timestamp if isinstance(run, RunEnd) else time.time()
                yield Output(timestamp, run.run_name, run.log, self._mask_text(text))

    def _read_new_output(self, run: RunStart | RunEnd) -> Iterator[Output]:
        """Yield the new lines in the log of `run`. Only whole lines can be masked."""
        if not (run.log and os.path.isabs(run.log)):
            return
        data = b""
        with suppress(OSError), open(run.log, "rb") as file:
            size, offset = file.seek(0, os.SEEK_END), self._offsets.get(run.log)
            # A log that reaches its limit is truncated, and so may have shrunk.
            if offset is None or not 0 <= size - offset <= _MAX_CHUNK_BYTES:
                offset = file.seek(max(0, size - _BACKLOG_BYTES))
                offset += len(file.readline()) if offset else 0
            file.seek(offset)
            data = file.read(_MAX_CHUNK_BYTES)
            data = data if isinstance(run, RunEnd) else data[: data.rfind(b"\n") + 1]
            self._offsets[run.log] = offset + len(data)
        if data:
            lines = strip_escape_codes(data.decode(errors="replace")).removesuffix("\n").split("\n")
            text = "\n".join(line.rpartition("\r")[2] for line in lines)
            yield Output(time.time(), run.run_name, run.log, self._mask_text(text))

    def _mask_event(self, event: TimelineEvent) -> TimelineEvent:
        if isinstance(event, RunEnd):
            failures = tuple(map(self._mask_text, event.failures))
            return replace(event, reason=self._mask_text(event.reason), failures=failures)
        if isinstance(event, Waiting):
            return replace(event, reason=localize_commands(event.reason))
        return event

    def _mask_text(self, text: str) -> str:
        return mask_secrets(text, self._secrets)


def _find_caller_secrets(worktree: Path) -> set[str]:
    """Return this process's secrets that a gate would get. An outcome has no environment."""
    caller = SubmitterEnvironment(str(worktree), dict(os.environ), (), "", "")
    variables = select_variables(caller, [load_config(worktree, "checkout")])
    return set(find_secret_values(replace(caller, variables=variables)))
