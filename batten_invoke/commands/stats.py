"""`stats`: what landing has cost in this clone, as text with a chart or as JSON."""

import time
from collections.abc import Iterator

from batten_invoke.clone import Clone
from batten_invoke.commands.terminal import (
    Line,
    format_section,
    ignore_broken_pipe,
    print_json,
    print_lines,
)
from batten_invoke.events import Journal
from batten_invoke.gate.steps import GATE_STEP_NAME
from batten_invoke.messages import format_command, format_count, format_duration
from batten_invoke.reports.stats import Percentiles, Stats, compute_stats, read_landing_events

_BAR_WIDTH = 24
_MAX_FLAKY_ROWS = 5


def run_stats(*, to: str | None = None, as_json: bool = False) -> int:
    """Print the statistics of the trunk `to`, or of every trunk."""
    journal = Journal.in_directory(Clone.from_directory().data_directory)
    stats = compute_stats(read_landing_events(journal, to), time.localtime().tm_gmtoff)
    with ignore_broken_pipe():
        if as_json:
            print_json(stats)
        else:
            print_lines(format_stats(stats))
    return 0


def format_stats(stats: Stats) -> list[Line]:
    if stats.start_time is None:
        land_command = format_command("land")
        return [Line(f"Nothing has been submitted from this clone yet. Run: {land_command}")]
    pushes = f"{stats.accepted_push_count} accepted, {stats.refused_push_count} refused"
    return [
        Line(f"This clone, since {_format_time(stats.start_time, 'minute')}", "bold"),
        Line(),
        *format_section("Changes", [Line(_format_outcome_counts(stats), truncate=False)]),
        *format_section("Runs", _format_runs(stats)),
        *format_section("Steps", _format_steps(stats)),
        *format_section("Pushes", [Line(pushes)]),
        *format_section("Waiting", _format_percentiles(stats.wait_seconds, "outside runs")),
        *format_section("Running", _format_percentiles(stats.run_seconds, "in runs")),
        *format_section("Flaky", _format_flakes(stats)),
        *format_section("Trend", _format_trend(stats)),
    ]


def _format_outcome_counts(stats: Stats) -> str:
    counts = {
        "blamed": stats.blamed_count,
        "refused": stats.refused_count,
        "with no verdict": stats.no_verdict_count,
        "withdrawn": stats.withdrawn_count,
        "decided by other hosts": stats.decided_remotely_count,
    }
    others = "".join(f", {count} {label}" for label, count in counts.items() if count)
    return f"{stats.landed_count} landed{others}"


def _format_runs(stats: Stats) -> Iterator[Line]:
    text = format_count(stats.full_run_count, "full run")
    text += f" ({format_duration(stats.full_run_seconds)})"
    if stats.probe_count:
        text += f" and {format_count(stats.probe_count, 'probe')}"
        text += f" ({format_duration(stats.probe_seconds)})"
    if stats.cancelled_run_count:
        text += f", {stats.cancelled_run_count} cancelled"
    yield Line(text)
    if stats.cached_run_count:
        yield Line(f"{format_count(stats.cached_run_count, 'result')} with no step to run")
    if stats.runs_per_landing is not None:
        yield Line(f"{stats.runs_per_landing:.2f} full runs per landed change", "bold")
        label = "extra" if stats.saved_run_count < 0 else "saved"
        yield Line(f"{abs(stats.saved_run_count)} {label}, against one for each change")


def _format_steps(stats: Stats) -> Iterator[Line]:
    if all(step.name == GATE_STEP_NAME for step in stats.steps):
        return
    width = max(len(step.name) for step in stats.steps)
    yield Line(f"{'':{width}}    runs  probes    time  failed  cached", "dim")
    for step in stats.steps:
        counts = step.full_run_count, step.probe_count
        cells = (*counts, format_duration(step.seconds), step.failure_count, step.cache_hit_count)
        yield Line(f"{step.name:{width}}" + "".join(f"{cell:>8}" for cell in cells))


def _format_percentiles(seconds: Percentiles, scope: str) -> Iterator[Line]:
    if seconds.median is not None and seconds.p95 is not None:
        median, p95 = format_duration(seconds.median), format_duration(seconds.p95)
        yield Line(f"median {median}, 95th percentile {p95} (a change's time {scope})")


def _format_flakes(stats: Stats) -> Iterator[Line]:
    if stats.flaky_run_count:
        yield Line(f"{format_count(stats.flaky_run_count, 'run')} failed and then passed", "yellow")
    for test in stats.flaky_tests[:_MAX_FLAKY_ROWS]:
        yield Line(f"{test.flake_count}x {test.test_id}", truncate=False)


def _format_trend(stats: Stats) -> Iterator[Line]:
    ratios = [p.full_run_count / p.landed_count if p.landed_count else None for p in stats.trend]
    max_ratio = max([1, *filter(None, ratios)])
    if stats.trend:
        yield Line(f"full runs per landed change, by {stats.period_name}", "dim")
    for period, ratio in zip(stats.trend, ratios, strict=True):
        start = _format_time(period.start_time, stats.period_name)
        bar = "█" * max(1, round(ratio / max_ratio * _BAR_WIDTH)) if ratio else ""
        label = "   -" if ratio is None else f"{ratio:4.2f}"
        counts = f"{period.full_run_count} for {period.landed_count}"
        yield Line(f"{start}  {bar:{_BAR_WIDTH}} {label}  {counts}", "cyan")


def _format_time(timestamp: float, precision: str) -> str:
    pattern = "%Y-%m-%d %H:%M" if precision in ("minute", "hour") else "%Y-%m-%d"
    return time.strftime(pattern, time.localtime(timestamp))
