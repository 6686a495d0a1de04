"""Chooses what to test next in a failed candidate: its likeliest culprits, and then prefixes."""

from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from itertools import groupby

from batten_invoke.gate.steps import get_file_selector
from batten_invoke.planner.batching import OrderedQueue
from batten_invoke.planner.blame import Suspect
from batten_invoke.planner.evidence import Evidence, FailureRange, sample_tests
from batten_invoke.planner.model import ProbeKind, Run, RunSpec, SubmissionIds

# From this batch size, the chance that a second change breaks the same test justifies a probe.
MIN_RECHECK_BATCH_SIZE = 16
MAX_WRONG_GUESSES = 2  # Each right one allows another.


def find_open_ranges(
    evidence: Evidence, queue: OrderedQueue, suspects: dict[str, Suspect]
) -> list[FailureRange]:
    """Return the narrowest range of each failure that none of `suspects` explains.

    A range that needs full runs is returned only if there is none that probes can bisect.
    """
    narrowest: dict[str | None, FailureRange] = {}
    for failure_range in sorted(
        evidence.ranges, key=lambda r: (len(r.changes), not r.run.spec.selected_test_ids)
    ):
        if failure_range.test_id not in narrowest and _is_open(failure_range, queue, suspects):
            narrowest[failure_range.test_id] = failure_range
    gate_range = narrowest.pop(None, None)
    return list(narrowest.values()) or ([gate_range] if gate_range else [])


def _is_open(
    failure_range: FailureRange, queue: OrderedQueue, suspects: dict[str, Suspect]
) -> bool:
    ids, run_ids = failure_range.changes, failure_range.run.spec.changes
    if failure_range.is_superseded:
        return False
    if failure_range.test_id is None:
        is_explained = any(id in suspects for id in run_ids)
    else:
        suspects_in_range = (suspects[id] for id in suspects.keys() & ids)
        is_explained = any(failure_range.test_id in s.failures for s in suspects_in_range)
    return not is_explained and set(queue.filter_buildable(run_ids)) >= set(ids)


def select_tests(ranges: Sequence[FailureRange]) -> tuple[str, ...]:
    return sample_tests(r.test_id for r in ranges if r.test_id is not None)


def plan_guesses(
    ranges: list[FailureRange], queue: OrderedQueue, runs: Sequence[Run]
) -> Iterator[RunSpec]:
    """Yield a probe of each change that is related to the tests of `ranges`, likeliest first."""
    origins = (run for run in reversed(runs) if run.verdict and run.culprit_scores)
    if not (origin := next(origins, None)):
        return
    guesses = [r for r in runs if r.spec.kind is ProbeKind.GUESS and r.started_after(origin)]
    totals: dict[str, float] = defaultdict(float)
    for file, failure_range in {get_file_selector(r.test_id or ""): r for r in ranges}.items():
        for id, score in origin.culprit_scores.get(file, {}).items():
            if len(failure_range.changes) > 1 and id in failure_range.changes:
                totals[id] += score
    guessed_ids = {id for run in guesses for id in run.spec.changes}
    ids = [id for id in totals if id not in guessed_ids and queue.is_buildable((id,))]
    count = MAX_WRONG_GUESSES + sum(1 if run.failed else -1 for run in guesses)
    for id in sorted(ids, key=lambda id: -totals[id])[: max(count, 0)]:
        yield RunSpec((id,), select_tests(ranges), kind=ProbeKind.GUESS)


def plan_bisection(
    ranges: list[FailureRange], queue: OrderedQueue, active_specs: Sequence[RunSpec]
) -> Iterator[RunSpec]:
    """Yield runs that narrow `ranges`, most informative first.

    Each splits the longest segment that `active_specs` and the runs before it leave unsplit.
    """
    if _is_probably_flaky(ranges):
        yield RunSpec(queue.filter_buildable(ranges[0].run.spec.changes), select_tests(ranges))
        return
    pending = [spec for spec in active_specs if not spec.kind]
    while segments := [(segment, r) for r in ranges for segment in _list_segments(r, pending)]:
        segment, failure_range = max(segments, key=lambda pair: len(pair[0]))
        run_ids = failure_range.run.spec.changes
        last_id = segment[_compute_bisection_point(len(segment)) - 1]
        prefix = queue.filter_buildable(run_ids[: run_ids.index(last_id) + 1])
        prefix_ids = set(prefix)
        split_ranges = [failure_range, *(r for r in ranges if _splits_range(prefix_ids, r))]
        pending.append(RunSpec(prefix, select_tests(split_ranges)))
        yield pending[-1]


def _is_probably_flaky(ranges: list[FailureRange]) -> bool:
    """Return whether the only failing test has failed once, and since only passed."""
    first = ranges[0]
    was_narrowed = first.test_id is not None and first.changes != first.run.spec.changes
    return len(ranges) == 1 and not first.run.spec.selected_test_ids and was_narrowed


def _list_segments(failure_range: FailureRange, pending: Sequence[RunSpec]) -> list[SubmissionIds]:
    """Return the segments of `failure_range` whose changes the `pending` runs do not separate."""
    test_id, ids = failure_range.test_id, failure_range.changes
    prefixes = [
        set(spec.changes)
        for spec in pending
        if (test_id in spec.selected_test_ids if test_id else not spec.selected_test_ids)
    ]
    if len(ids) == 1:
        return [] if any(ids[0] in prefix for prefix in prefixes) else [ids]
    groups = groupby(ids, key=lambda id: [id in prefix for prefix in prefixes])
    return [segment for segment in (tuple(group) for _, group in groups) if len(segment) > 1]


def _compute_bisection_point(length: int) -> int:
    """Return how many of `length` changes to test. The first bad one is more likely to be early."""
    power_of_two = 1 << (length.bit_length() - 1)
    return max(power_of_two // 2, length - power_of_two, 1)


def _splits_range(prefix_ids: Collection[str], failure_range: FailureRange) -> bool:
    return failure_range.changes[0] in prefix_ids and failure_range.changes[-1] not in prefix_ids


def plan_recheck(batch: SubmissionIds, evidence: Evidence) -> RunSpec | None:
    """Return a probe of `batch`, because a bad change masks later ones that break the same test."""
    ranges = [r for r in evidence.ranges if r.test_id and not r.run.spec.selected_test_ids]
    if len(batch) < MIN_RECHECK_BATCH_SIZE:
        recurring_test_ids = {r.test_id for r in ranges if r.is_superseded}
        ranges = [r for r in ranges if r.test_id in recurring_test_ids]
    ids = set(batch)
    ranges = [r for r in ranges if not r.is_superseded and ids.intersection(r.changes)]
    return RunSpec(batch, select_tests(ranges)) if ranges else None
