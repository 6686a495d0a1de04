"""Derives failure ranges from the finished runs, and restates runs when trunk moves.

A failure range only guides bisection, so it may depend on stale runs and on inferred passes.
The stricter conditions for blaming a change are in blame.py.
"""

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import filterfalse

from batten_invoke.gate.runner import Verdict
from batten_invoke.gate.steps import get_file_selector
from batten_invoke.planner.model import PlannerInput, ProbeKind, Run, RunSpec, SubmissionIds

MAX_PROBE_TESTS = 64
MAX_RUN_HISTORY = 512


@dataclass(frozen=True)
class FailureRange:
    """The changes in `run`, one of which made `test_id` fail."""

    run: Run
    test_id: str | None  # None for the gate as a whole, which only full runs can bisect.
    changes: SubmissionIds  # Those in the run that have not been seen to pass the test.
    is_superseded: bool = False  # A later full run failed the test too, and began a new bisection.


@dataclass(frozen=True)
class Evidence:
    runs: tuple[Run, ...]  # The finished runs.
    baselines: Sequence[Run]  # Those of the current trunk.
    ranges: tuple[FailureRange, ...]
    opaque_runs: tuple[Run, ...]  # Failed full runs that probes cannot bisect.
    retryable_runs: tuple[Run, ...]  # Opaque runs whose failure is probably transient.
    isolated_passes: frozenset[str]  # Tests that passed in a probe, so they work in isolation.
    inconsistent_tests: frozenset[str]  # Tests whose failures no change explains, as if flaky.
    origins: Mapping[str, Sequence[Run]]  # By test id, its failed full runs and early probes.


def collect_evidence(inputs: PlannerInput, *, include_stale: bool) -> Evidence:
    runs = tuple(run for run in inputs.runs if run.verdict and (include_stale or not run.stale))
    # With no batch to bisect and no failure to repeat, a probe would only add a run.
    use_probes = inputs.batch > 1 or inputs.retries > 0
    test_ranges, inconsistent_tests = find_test_ranges(runs if use_probes else ())
    probeable = {failure_range.run.number for failure_range in test_ranges}
    failed_runs = (run for run in runs if run.is_full and run.failed and not run.was_stopped)
    opaque = tuple(run for run in failed_runs if run.number not in probeable)
    retryable = tuple(run for run in opaque if inputs.retries and _is_transient(run, opaque))
    gate_ranges = _find_gate_ranges([run for run in opaque if run not in retryable], runs)
    isolated_passes = frozenset(test_id for run in runs for test_id in infer_passed_tests(run))
    ranges = (*test_ranges, *gate_ranges)
    origins = defaultdict(list)
    for run in runs:
        for test_id in () if run.spec.selected_test_ids else run.failures:
            origins[test_id].append(run)
    baselines = list_baseline_runs(runs)
    return Evidence(
        runs, baselines, ranges, opaque, retryable, isolated_passes, inconsistent_tests, origins
    )


def list_baseline_runs(runs: tuple[Run, ...]) -> list[Run]:
    """Return the finished runs of the current trunk, including the one that landed it."""
    baselines = (run for run in runs if run.verdict and not run.stale and not run.spec.changes)
    # A baseline runs every step, so a change to other steps may have fixed its failure.
    return [run for run in baselines if run.passed or not run.needs_rebase]


def sample_tests(test_ids: Iterable[str]) -> tuple[str, ...]:
    """Return up to MAX_PROBE_TESTS of `test_ids`, evenly spaced: neighbours often share a cause."""
    distinct = tuple(dict.fromkeys(test_ids))
    return distinct[:: len(distinct) // (MAX_PROBE_TESTS + 1) + 1][:MAX_PROBE_TESTS]


def infer_passed_tests(run: Run) -> Sequence[str]:
    """Return the selected tests that `run` did not fail. A failed probe may have skipped some."""
    failed_ids = _list_failed_tests(run)
    if not run.passed and not failed_ids:
        return ()
    return [test_id for test_id in run.spec.selected_test_ids if test_id not in failed_ids]


def _list_failed_tests(run: Run) -> Sequence[str]:
    if run.verdict is not Verdict.FAILED:
        return ()
    if not run.spec.selected_test_ids:
        return sample_tests(run.failures)
    reported_ids = {*run.failures, *map(get_file_selector, run.failures)}  # A file may be selected.
    return [test_id for test_id in run.spec.selected_test_ids if test_id in reported_ids]


def find_test_ranges(runs: tuple[Run, ...]) -> tuple[list[FailureRange], frozenset[str]]:
    """Return the ranges of the tests that probes can bisect, and the inconsistent tests."""
    histories: dict[str, list[tuple[Run, bool]]] = defaultdict(list)
    unprobeable_ids: set[str] = set()
    inconsistent_ids: set[str] = set()
    for run in runs:
        failed_ids = _list_failed_tests(run)
        for test_id in run.spec.selected_test_ids or failed_ids:
            if test_id in failed_ids or run.spec.kind is not ProbeKind.GUESS:
                histories[test_id].append((run, test_id in failed_ids))
        if run.passed and run.is_full and run.spec.changes:
            for history in histories.values():
                history.append((run, False))
        if run.failed and not failed_ids:
            unprobeable_ids.update(run.spec.selected_test_ids)  # The probe itself is broken.
        if not run.spec.changes:
            inconsistent_ids.update(failed_ids)  # They fail on trunk alone.
    all_ranges = []
    for test_id, history in histories.items():
        if test_id in unprobeable_ids or test_id in inconsistent_ids:
            continue
        ranges = list(_narrow_ranges(test_id, history))
        # An empty range means that the test is flaky, or depends on order or on other changes.
        if all(failure_range.changes for failure_range in ranges):
            all_ranges += ranges
        else:
            inconsistent_ids.add(test_id)
    return all_ranges, frozenset(inconsistent_ids)


def _narrow_ranges(test_id: str, history: list[tuple[Run, bool]]) -> Iterator[FailureRange]:
    """Yield a range for each failure in `history`, which pairs runs with whether `test_id` failed.

    A failed full run or early probe begins a new bisection. That ignores earlier passes, which may
    be wrong.
    """
    passed_ids: set[str] = set()
    bisection: list[Run] = []
    is_superseded = False
    for run, has_failed in reversed(history):
        if has_failed:
            bisection.append(run)
        else:
            passed_ids.update(run.spec.changes)
        if (has_failed and not run.spec.selected_test_ids) or run is history[0][0]:
            for failed_run in bisection:
                changes = _subtract_changes(failed_run, passed_ids)
                yield FailureRange(failed_run, test_id, changes, is_superseded)
            bisection, is_superseded = [], True


def _is_transient(run: Run, opaque_runs: tuple[Run, ...]) -> bool:
    """Return whether `run` is its changes' first failure, with no verdict or unrepeatable tests."""
    if run.verdict is Verdict.FAILED and not run.failures:
        return False
    ids = set(run.spec.changes)
    return not any(other is not run and ids.issubset(other.spec.changes) for other in opaque_runs)


def _find_gate_ranges(failed_runs: list[Run], runs: tuple[Run, ...]) -> Iterator[FailureRange]:
    """Yield a range for each of `failed_runs` whose changes have not since passed together."""
    passed_runs = [run for run in runs if run.is_full and run.passed and run.spec.changes]
    for run in failed_runs:
        later_passes = (other.spec.changes for other in passed_runs if other.started >= run.started)
        if run.spec.changes and not any(map(set(run.spec.changes).issubset, later_passes)):
            yield FailureRange(run, None, run.spec.changes)


def _subtract_changes(run: Run, ids: set[str]) -> SubmissionIds:
    return tuple(filterfalse(ids.__contains__, run.spec.changes))


def restate_runs(
    runs: tuple[Run, ...], landed: SubmissionIds | None, independent_numbers: Collection[int] = ()
) -> tuple[Run, ...]:
    """Return `runs` relative to trunk after `landed` landed or, if None, after an outside push.

    The runs with `independent_numbers` share no step with `landed`.
    """
    restated = [
        replace(run, needs_rebase=True)
        if run.number in independent_numbers
        else _restate_run(run, landed)
        for run in runs
    ]
    old, recent = restated[:-MAX_RUN_HISTORY], restated[-MAX_RUN_HISTORY:]
    return (*(run for run in old if run.verdict is None or not run.stale), *recent)


def _restate_run(run: Run, landed: SubmissionIds | None) -> Run:
    if landed is None:  # The push may have added the same tests, or fixed what they found.
        return replace(run, stale=True, added_tests={})
    if run.stale and set(landed).isdisjoint(run.spec.changes):
        return run
    remaining = _subtract_changes(run, set(landed))
    is_valid = run.spec.changes == landed + remaining and (bool(remaining) or run.passed)
    return replace(
        run,
        spec=replace(run.spec, changes=remaining),
        stale=run.stale or not is_valid,
        has_landed=run.has_landed or (is_valid and not remaining),
    )


def find_flaky_runs(runs: tuple[Run, ...], landed: SubmissionIds) -> tuple[Run, ...]:
    """Return the failed full runs of the candidate `landed`. Call this before `restate_runs`."""
    same_candidate = (run for run in runs if run.spec == RunSpec(landed) and not run.stale)
    return tuple(r for r in same_candidate if r.verdict is Verdict.FAILED and not r.is_provisional)
