"""`logs`: why a branch has or has not landed, as text or as a stream of JSON events."""

import os
import time
from collections import Counter
from collections.abc import Iterable, Iterator
from itertools import groupby
from typing import Any

from msgspec import to_builtins

from batten_invoke.clone import ReadOnlyClone
from batten_invoke.commands.outcome_format import EXIT_STATUSES, build_outcome_json, format_outcome
from batten_invoke.commands.terminal import Line, ignore_broken_pipe, print_json, print_lines
from batten_invoke.gate.steps import GATE_STEP_NAME
from batten_invoke.git.cli import Git
from batten_invoke.git.trunk import Trunk
from batten_invoke.landing.client.options import LandOptions
from batten_invoke.messages import format_count, format_duration, format_list
from batten_invoke.reports.event_stream import EventStream
from batten_invoke.reports.timeline import (
    Decided,
    Note,
    Output,
    RunEnd,
    RunStart,
    Submitted,
    TimelineEvent,
    Waiting,
)

_INDENT = " " * 10
_VERDICT_STYLES = {"passed": "green", "landed": "green", "failed": "red", "blamed": "red"}


def run_logs(
    branch: str | None = None, *, follow: bool = False, as_json: bool = False, to: str | None = None
) -> int:
    """Print the last submission of `branch`, or of the current branch.

    With `follow`, wait for its outcome, and return the exit status that `land` would.
    """
    trunk = Trunk.from_clone_offline(ReadOnlyClone.from_directory(), to)
    branch = branch or Git(trunk.clone.worktree).get_current_branch() or "HEAD"
    stream = EventStream(trunk, branch.removeprefix("refs/heads/"))
    events = stream.follow_events() if follow else stream.read_events()
    with ignore_broken_pipe():
        if as_json:
            for event in events:
                print_json(_build_event_json(event, stream))
        else:
            for lines in _format_events(events, stream):
                print_lines([line._replace(truncate=False) for line in lines])
    if not follow:
        return 0
    return EXIT_STATUSES[stream.outcome.kind if stream.outcome else "no-verdict"]


def _build_event_json(event: TimelineEvent, stream: EventStream) -> dict[str, Any]:
    fields: dict[str, Any] = to_builtins(event)
    if isinstance(event, Decided):
        fields |= build_outcome_json(event.outcome, _get_land_options(stream.trunk))
    return fields | {"branch": stream.branch, "submission": stream.submission_id or None}


def _format_events(events: Iterable[TimelineEvent], stream: EventStream) -> Iterator[list[Line]]:
    """Yield the lines of `events` as they arrive. Each series of probes is summarized."""
    for is_probe, group in groupby(events, lambda event: getattr(event, "kind", "") == "probe"):
        if not is_probe:
            yield from (_format_event(event, stream) for event in group)
            continue
        if isinstance(first := next(group), RunStart):
            yield [_format_line(first, "searching for the cause, with only the failed tests")]
        if ends := [event for event in (first, *group) if isinstance(event, RunEnd)]:
            yield [_format_line(ends[-1], _summarize_probes(ends, stream.trunk.name))]


def _format_event(event: TimelineEvent, stream: EventStream) -> list[Line]:
    match event:
        case Submitted():
            date = time.strftime("%Y-%m-%d", time.localtime(event.timestamp))
            head = f" at {event.head[:7]}" if event.head else ""
            text = f"{stream.branch}{head} was submitted to {stream.trunk.name} on {date}"
            return [_format_line(event, text, "bold")]
        case Waiting() | Note():
            return [_format_line(event, event.reason, "yellow")]
        case RunStart():
            return [_format_line(event, _describe_start(event, stream.trunk.name))]
        case RunEnd():
            style = _VERDICT_STYLES.get(event.verdict, "")
            return [_format_line(event, _describe_end(event), style)]
        case Output():
            prefix = f"{event.run_name.rpartition('/')[2]} | "
            return [Line(prefix + line, "dim", _INDENT) for line in event.text.split("\n")]
    assert isinstance(event, Decided)
    trunk, options = stream.trunk, _get_land_options(stream.trunk)
    is_current = Git(trunk.clone.worktree).get_current_branch() == stream.branch
    first, *rest = format_outcome(event.outcome, trunk, options, is_current=is_current).split("\n")
    style = _VERDICT_STYLES.get(event.outcome.kind, "yellow")
    return [_format_line(event, first, style), *(Line(text, heading=_INDENT) for text in rest)]


def _format_line(event: TimelineEvent, text: str, style: str = "") -> Line:
    return Line(text, style, time.strftime("%H:%M:%S  ", time.localtime(event.timestamp)))


def _get_land_options(trunk: Trunk) -> LandOptions:
    return LandOptions(to=None if trunk.is_default else trunk.name)


def _format_run_name(run_name: str) -> str:
    return f"run {run_name.rpartition('/')[2]}"


def _describe_start(start: RunStart, trunk_name: str) -> str:
    changes = format_count(start.change_count, "change")
    subjects = {"baseline": f"{trunk_name} alone", "early-probe": f"the tests related to {changes}"}
    text = f"{_format_run_name(start.run_name)} started: {subjects.get(start.kind, changes)}"
    url = f" {start.log}" if start.log and not os.path.isabs(start.log) else ""
    return f"{text} ({start.sha[:7]}){url}"


def _describe_end(end: RunEnd) -> str:
    verdict = {"no-verdict": "gave no verdict", "cancelled": "was cancelled"}.get(end.verdict)
    text = f"{_format_run_name(end.run_name)} {verdict or end.verdict}"
    text += f" after {format_duration(end.seconds)}" if end.seconds else ""
    text += f" in step {end.failed_step}" if end.failed_step not in (None, GATE_STEP_NAME) else ""
    text += f" (cached: {format_list(end.cached_steps)})" if end.cached_steps else ""
    cause = f"{end.failures[0]}, ..." if len(end.failures) > 1 else "".join(end.failures)
    return f"{text}: {cause or end.reason}".removesuffix(": ")


def _summarize_probes(ends: list[RunEnd], trunk_name: str) -> str:
    counts = Counter((end.verdict, not end.change_count) for end in ends)
    verdicts = ", ".join(
        f"{count} {verdict}" + (f" on {trunk_name} alone" if is_baseline else "")
        for (verdict, is_baseline), count in counts.items()
    )
    duration = format_duration(sum(end.seconds for end in ends))
    return f"{format_count(len(ends), 'probe')} in {duration}: {verdicts}"
