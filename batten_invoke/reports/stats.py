"""Statistics of landing on this host, computed from its journal."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from typing import get_args

from msgspec import Struct, field

from batten_invoke.events import Journal
from batten_invoke.landing.journal_events import (
    FlakeDetected,
    OutcomeRecorded,
    PushFinished,
    RunFinished,
    RunSkipped,
    RunStarted,
)

LandingEvent = (
    RunStarted | RunFinished | RunSkipped | PushFinished | OutcomeRecorded | FlakeDetected
)

_MAX_FLAKY_TESTS = 10
_MAX_PERIODS = 8
_MAX_TIMESTAMP = 1e10
_PERIOD_SECONDS = {"minute": 60, "hour": 3600, "day": 86400, "week": 7 * 86400}


class Percentiles(Struct, frozen=True):
    median: float | None = field(name="median")
    p95: float | None = field(name="p95")


class Period(Struct, frozen=True):
    start_time: float = field(name="start")
    landed_count: int = field(name="landed")
    full_run_count: int = field(name="gate_runs")


class FlakyTest(Struct, frozen=True):
    test_id: str = field(name="test")
    flake_count: int = field(name="count")


class StepStats(Struct, frozen=True):
    name: str = field(name="name")
    full_run_count: int = field(name="runs")
    probe_count: int = field(name="probes")
    seconds: float = field(name="seconds")  # Of both.
    failure_count: int = field(name="failures")  # Of both.
    cache_hit_count: int = field(name="cache_hits")


class Stats(Struct, frozen=True):
    """The fields of `stats --json`."""

    start_time: float | None = field(name="since")
    landed_count: int = field(name="landed")
    blamed_count: int = field(name="blamed")
    refused_count: int = field(name="refused")
    no_verdict_count: int = field(name="no_verdict")
    withdrawn_count: int = field(name="withdrawn")
    decided_remotely_count: int = field(name="carried")  # These count on the other host.
    full_run_count: int = field(name="gate_runs")
    probe_count: int = field(name="probe_runs")
    cancelled_run_count: int = field(name="cancelled_runs")  # Included in the two above.
    cached_run_count: int = field(name="cached_runs")  # These executed nothing, so are not above.
    runs_per_landing: float | None = field(name="runs_per_landing")
    saved_run_count: int = field(name="runs_saved")  # Against one per landed or blamed change.
    full_run_seconds: float = field(name="gate_seconds")
    probe_seconds: float = field(name="probe_seconds")
    accepted_push_count: int = field(name="pushes")
    refused_push_count: int = field(name="refused_pushes")
    # A change's time in the queue, outside and inside the runs that included it.
    wait_seconds: Percentiles = field(name="wait_seconds")
    run_seconds: Percentiles = field(name="run_seconds")
    flaky_run_count: int = field(name="flaky_runs")
    flaky_tests: list[FlakyTest] = field(name="flaky")
    steps: list[StepStats] = field(name="steps")
    period_name: str = field(name="period")
    trend: list[Period] = field(name="trend")


def read_landing_events(journal: Journal, trunk_name: str | None) -> list[LandingEvent]:
    """Return the valid events of the trunk `trunk_name`, or of every trunk, oldest first."""
    return [
        event
        for event in journal.decode_events(*get_args(LandingEvent))
        if trunk_name in (None, event.trunk) and 0 <= event.timestamp <= _MAX_TIMESTAMP
    ]


def compute_stats(events: Sequence[LandingEvent], utc_offset: float) -> Stats:
    """Summarize `events`. The trend's periods are aligned to the local time at `utc_offset`."""
    outcomes = [event for event in events if isinstance(event, OutcomeRecorded)]
    started = [event for event in events if isinstance(event, RunStarted)]
    finished = [event for event in events if isinstance(event, RunFinished)]
    skipped = [event for event in events if isinstance(event, RunSkipped)]
    flakes = [event for event in events if isinstance(event, FlakeDetected)]
    push_counts = Counter(e.was_accepted for e in events if isinstance(e, PushFinished))
    decided = [o for o in outcomes if not (o.was_already_on_trunk or o.was_decided_remotely)]
    outcome_counts = Counter(outcome.kind for outcome in decided)
    tested = [outcome for outcome in decided if outcome.kind in ("landed", "blamed")]
    landing_times = [outcome.timestamp for outcome in tested if outcome.kind == "landed"]
    run_times = [run.timestamp for run in started if not run.is_probe]
    flake_counts = Counter(test_id for flake in flakes for test_id in flake.test_ids)
    period_name, trend = _compute_trend(landing_times, run_times, utc_offset)
    return Stats(
        start_time=events[0].timestamp if events else None,
        landed_count=outcome_counts["landed"],
        blamed_count=outcome_counts["blamed"],
        refused_count=outcome_counts["refused"],
        no_verdict_count=outcome_counts["no-verdict"],
        withdrawn_count=outcome_counts["withdrawn"],
        decided_remotely_count=sum(outcome.was_decided_remotely for outcome in outcomes),
        full_run_count=len(run_times),
        probe_count=len(started) - len(run_times),
        cancelled_run_count=sum(run.verdict == "cancelled" for run in finished),
        cached_run_count=len(skipped),
        runs_per_landing=round(len(run_times) / len(landing_times), 3) if landing_times else None,
        saved_run_count=len(tested) - len(run_times),
        full_run_seconds=round(sum(run.seconds for run in finished if not run.is_probe), 3),
        probe_seconds=round(sum(run.seconds for run in finished if run.is_probe), 3),
        accepted_push_count=push_counts[True],
        refused_push_count=push_counts[False],
        # Overlapping runs can add up to more than the time that a change spent in the queue.
        wait_seconds=_compute_percentiles(max(0, o.queued_seconds - o.run_seconds) for o in tested),
        run_seconds=_compute_percentiles(min(o.queued_seconds, o.run_seconds) for o in tested),
        flaky_run_count=len(flakes),
        flaky_tests=[FlakyTest(*pair) for pair in flake_counts.most_common(_MAX_FLAKY_TESTS)],
        steps=_compute_step_stats(finished, skipped),
        period_name=period_name,
        trend=trend,
    )


def _compute_step_stats(
    finished: Sequence[RunFinished], skipped: Sequence[RunSkipped]
) -> list[StepStats]:
    seconds: defaultdict[str, float] = defaultdict(float)
    for run in finished:
        for name, duration in run.step_seconds.items():
            seconds[name] += duration
    run_counts = Counter((name, run.is_probe) for run in finished for name in run.step_seconds)
    failure_counts = Counter(run.failed_step for run in finished if run.verdict == "red")
    hit_counts = Counter(name for run in finished for name in run.cached_steps)
    hit_counts.update(name for run in skipped for name in run.cached_steps)
    return [
        StepStats(
            name=name,
            full_run_count=run_counts[name, False],
            probe_count=run_counts[name, True],
            seconds=round(seconds[name], 3),
            failure_count=failure_counts[name],
            cache_hit_count=hit_counts[name],
        )
        for name in dict.fromkeys([*seconds, *hit_counts])
    ]


def _compute_percentiles(values: Iterable[float]) -> Percentiles:
    """Use the nearest-rank method, so that each percentile is one of `values`."""
    if not (ordered := sorted(values)):
        return Percentiles(None, None)
    return Percentiles(*(round(ordered[math.ceil(len(ordered) * p) - 1], 3) for p in (0.5, 0.95)))


def _compute_trend(
    landing_times: Sequence[float], run_times: Sequence[float], utc_offset: float
) -> tuple[str, list[Period]]:
    """Return a period length that suits the events' span, and the latest non-empty periods."""
    times = [*landing_times, *run_times]
    min_seconds = (max(times, default=0) - min(times, default=0)) / (3 * _MAX_PERIODS)
    name = next((name for name, each in _PERIOD_SECONDS.items() if each > min_seconds), "week")
    seconds = _PERIOD_SECONDS[name]
    landings = Counter((time + utc_offset) // seconds for time in landing_times)
    runs = Counter((time + utc_offset) // seconds for time in run_times)
    indexes = sorted({*landings, *runs})[-_MAX_PERIODS:]
    return name, [Period(i * seconds - utc_offset, landings[i], runs[i]) for i in indexes]
