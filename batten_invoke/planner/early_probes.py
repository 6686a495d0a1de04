"""Decides how to learn of a failure sooner: by an early probe, or by stopping a run that has one.

An early probe runs the test files that are most related to a batch, before its full run. Neither it
nor a stopped run shows that the gate fails, so both are forgotten unless probes reproduce them.
"""

from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace

from batten_invoke.planner.batching import OrderedQueue, estimate_blame_rate, get_gate_seconds
from batten_invoke.planner.evidence import find_test_ranges, sample_tests
from batten_invoke.planner.model import (
    PlannerInput,
    ProbeKind,
    Run,
    RunSpec,
    SubmissionIds,
)

MAX_GATE_SHARE = 1 / 8  # Of the gate's usual duration, for all the early probes of one batch.
MAX_FILES = 256
MAX_CATCH_PROBABILITY = 0.7  # Even a file that a change edits may not cover what it breaks.
# A prior of one bad change in eight, which a few clean batches outweigh.
PRIOR_BLAME_COUNT, PRIOR_OUTCOME_COUNT = 1, 8
MISS_COST_RATIO = 1 / 2  # On average, a full run reaches a failure halfway.
PROBE_STARTUP_SECONDS = 1  # For the checkout and the test runner.
OVERRUN_RATIO = 2  # An early probe times out after this multiple of its budget.
STOP_DELAY = 0.5  # Tests that fail for one cause are often adjacent.
MIN_SAVED_SECONDS = 1


def compute_budget(inputs: PlannerInput) -> float:
    """Return the seconds of tests that an early probe may have. It is negative for a short gate."""
    gate_share = MAX_GATE_SHARE * (inputs.gate_seconds or 0)
    return gate_share - PROBE_STARTUP_SECONDS - inputs.probe_overhead


def plan_early_probe(
    inputs: PlannerInput, queue: OrderedQueue, batch: SubmissionIds
) -> RunSpec | None:
    """Return a probe of `batch`, if it is expected to save more time than it takes."""
    if not (inputs.test_seconds and _can_probe(inputs)):
        return None
    earlier = [run for run in inputs.runs if not run.spec.selected_test_ids]
    tested_ids = {id for run in earlier if run.is_early or run.verdict for id in run.spec.changes}
    spent = sum(run.seconds for run in earlier if run.is_early and batch[0] in run.spec.changes)
    budget = compute_budget(inputs) - spent
    related = [queue[id].related_tests or {} for id in batch if id not in tested_ids]
    files, net_saving = _select_files(inputs, related, budget)
    fixed_seconds = PROBE_STARTUP_SECONDS + inputs.probe_overhead
    if net_saving <= fixed_seconds:
        return None
    timeout = OVERRUN_RATIO * (budget + fixed_seconds)
    return RunSpec(batch, test_files=files, kind=ProbeKind.EARLY, provisional_timeout=timeout)


def _select_files(
    inputs: PlannerInput, related_tests: Sequence[Mapping[str, float]], budget: float
) -> tuple[tuple[str, ...], float]:
    """Return the files that each save more than they cost, and the expected net saving.

    `related_tests` has, for each change, the probability that a file fails if that change is bad.
    """
    blame_rate = estimate_blame_rate(inputs, PRIOR_BLAME_COUNT, PRIOR_OUTCOME_COUNT)
    # For each change, the expected cost of a failure that the selected files would miss.
    risks = [blame_rate * MISS_COST_RATIO * get_gate_seconds(inputs)] * len(related_tests)
    scores: dict[str, list[tuple[int, float]]] = defaultdict(list)
    for index, related in enumerate(related_tests):
        for file in related.keys() & inputs.test_seconds.keys():
            scores[file].append((index, min(related[file], MAX_CATCH_PROBABILITY)))

    def compute_saving(file: str) -> float:
        return sum(risks[index] * score for index, score in scores[file])

    selected: list[str] = []
    net_saving, costs = 0.0, inputs.test_seconds
    for file in sorted(scores, key=lambda f: (costs[f] / (compute_saving(f) or 1e-9), f)):
        if costs[file] <= min(budget, saving := compute_saving(file)) and len(selected) < MAX_FILES:
            selected.append(file)
            budget, net_saving = budget - costs[file], net_saving + saving - costs[file]
            for index, score in scores[file]:
                risks[index] *= 1 - score
    return tuple(selected), net_saving


def list_stops(
    inputs: PlannerInput, active_runs: Sequence[Run], false_alarms: Collection[str]
) -> Iterator[tuple[float, int]]:
    """Yield the deadline and number of each of `active_runs` to stop at the failures that it has.

    A test that was recently flaky is no reason to stop, since the gate may retry or tolerate it.
    The same candidate is never stopped twice.
    """
    for run in active_runs if _can_probe(inputs) else ():
        if run.failure_time is None or not run.spec.changes:
            continue
        if not set(run.failures).difference(false_alarms, *inputs.flakes):
            continue
        if any(other.was_stopped and other.spec == run.spec for other in inputs.runs):
            continue
        start, stop_time = run.execution_start or run.started, run.failure_time + STOP_DELAY
        if run.is_early:  # It would lose its failures by timing out.
            overdue_time = start + 0.75 * (run.spec.provisional_timeout or 0)
            yield max(overdue_time, run.failure_time), run.number
        elif run.is_full and not run.added_tests and _is_worth_stopping(inputs, run, stop_time):
            yield stop_time, run.number


def _is_worth_stopping(inputs: PlannerInput, run: Run, stop_time: float) -> bool:
    """Compare the rest of `run` with repeating its start, which another bad change would cause."""
    elapsed = run.compute_elapsed(stop_time)
    total = inputs.gate_seconds or max(2 * elapsed, get_gate_seconds(inputs))
    if (remaining := total - elapsed) < MIN_SAVED_SECONDS:
        return False
    blame_rate = estimate_blame_rate(inputs, PRIOR_BLAME_COUNT, PRIOR_OUTCOME_COUNT)
    clean_probability = (1 - blame_rate * remaining / total) ** (len(run.spec.changes) - 1)
    return clean_probability * remaining > (1 - clean_probability) * elapsed


def _can_probe(inputs: PlannerInput) -> bool:
    is_trunk_healthy = inputs.known_trunk_failure is None
    return is_trunk_healthy and inputs.retries > 0 and inputs.gate_names_failures is not False


def find_false_alarms(runs: tuple[Run, ...]) -> set[str]:
    """Return the tests that failed only in incomplete runs, and that probes cannot bisect."""
    finished = tuple(run for run in runs if run.verdict)
    reported_ids = {
        id for run in finished if run.is_incomplete for id in sample_tests(run.failures)
    }
    full_runs = [run for run in finished if run.is_full]
    reported_ids.difference_update(*(run.failures for run in full_runs if not run.was_stopped))
    if not reported_ids:
        return set()
    # A change that edits a test has had its full run, and that did not fail the test.
    alone_ids = {run.spec.changes[0] for run in full_runs if len(run.spec.changes) == 1}
    unconfirmed_ids = {
        test_id
        for run in finished
        for test_id in reported_ids.intersection(run.failures if run.is_early else ())
        if alone_ids.intersection(run.list_editing_ids(test_id))
    }.difference(*(run.failures for run in full_runs))
    bisectable_ids = {failure_range.test_id for failure_range in find_test_ranges(finished)[0]}
    return (reported_ids - bisectable_ids) | unconfirmed_ids


def remove_false_alarms(runs: tuple[Run, ...], test_ids: Collection[str]) -> tuple[Run, ...]:
    """Return `runs` as if `test_ids` had never failed, without the early probes that found none."""
    return tuple(filter(None, (_remove_tests(run, test_ids) for run in runs)))


def _remove_tests(run: Run, test_ids: Collection[str]) -> Run | None:
    """Return `run` without `test_ids`, or None if it then shows nothing."""
    if run.verdict and run.is_incomplete:
        failures = tuple(id for id in sample_tests(run.failures) if id not in test_ids)
        return replace(run, failures=failures) if failures else None
    selected = tuple(id for id in run.spec.selected_test_ids if id not in test_ids)
    if not run.verdict or selected == run.spec.selected_test_ids:
        return run
    if not selected or (run.failed and set(selected).isdisjoint(run.failures)):
        return None
    return replace(run, spec=replace(run.spec, selected_test_ids=selected))
