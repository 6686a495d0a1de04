"""What the planner learns about the gate from the journal's recent events."""

from collections.abc import Iterable

from batten_invoke.events import Journal
from batten_invoke.gate.runner import Verdict
from batten_invoke.landing.journal_events import FlakeDetected, OutcomeRecorded, RunFinished
from batten_invoke.planner.model import PlannerInput

_HISTORY_BYTES = 128 * 1024
_DURATION_SAMPLE_SIZE = 9


def read_history(journal: Journal, trunk_name: str) -> PlannerInput:
    """Return a PlannerInput with only the blame rate, flakes and gate statistics filled in."""
    events = journal.decode_events(RunFinished, OutcomeRecorded, FlakeDetected, tail=_HISTORY_BYTES)
    events = [event for event in events if event.trunk == trunk_name]
    kinds = [event.kind for event in events if isinstance(event, OutcomeRecorded)]
    full_runs = [event for event in events if isinstance(event, RunFinished) and not event.is_probe]
    failed_runs = [
        run for run in full_runs if run.verdict == Verdict.FAILED and not run.is_provisional
    ]
    passed_runs = [run for run in full_runs if run.verdict == Verdict.PASSED]
    durations = sorted(_compute_gate_durations(passed_runs)[-_DURATION_SAMPLE_SIZE:])
    setups = (
        r.seconds - sum(r.step_seconds.values()) for r in passed_runs[-_DURATION_SAMPLE_SIZE:]
    )
    return PlannerInput(
        now=0,
        queue=(),
        runs=(),
        recent_blames=tuple(kind == "blamed" for kind in kinds if kind in ("landed", "blamed")),
        flakes=tuple(event.test_ids for event in events if isinstance(event, FlakeDetected)),
        gate_names_failures=failed_runs[-1].has_failure_ids if failed_runs else None,
        gate_seconds=durations[len(durations) // 2] if durations else None,
        probe_overhead=max(0, min(setups, default=0)),
    )


def _compute_gate_durations(runs: Iterable[RunFinished]) -> list[float]:
    """Return how long each of `runs` would have taken with no step cached."""
    durations = []
    step_seconds: dict[str, float] = {}
    for run in runs:
        step_seconds |= run.step_seconds
        durations.append(run.seconds + sum(step_seconds.get(name, 0) for name in run.cached_steps))
    return durations
