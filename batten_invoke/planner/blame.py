"""Decides whether a failure is a change's or trunk's.

Blame requires three runs in sequence: the change fails, trunk passes, and the change fails again
on that trunk. A machine that becomes unhealthy, or one that recovers, cannot produce all three.
"""

from collections import defaultdict
from collections.abc import Collection
from dataclasses import dataclass
from itertools import takewhile

from batten_invoke.gate.runner import Verdict
from batten_invoke.planner.evidence import (
    MAX_PROBE_TESTS,
    Evidence,
    infer_passed_tests,
    list_baseline_runs,
)
from batten_invoke.planner.model import Attribution, PlannerInput, Run, RunSpec

# A bisection step fails half of the time, so this many consecutive failures point to trunk.
MAX_CONSECUTIVE_FAILURES = 7
# A test that fails 30% of the time fails this often in a row once in 1,372 attempts. Probes and
# full runs each give it one attempt, so it is blamed less than once in 686.
FLAKE_PROOF_FAILURE_COUNT = 6
# A probe is repeated that often only if it is within either of these limits.
CHEAP_PROBE_SECONDS, CHEAP_PROBE_GATE_RATIO = 30, 0.25

# The failed runs by test id, or all under None if probes cannot reproduce the failure.
FailuresByTest = dict[str | None, list[Run]]


@dataclass(frozen=True)
class Suspect:
    """A change that is the only one in a failure range. Batches exclude it until it is decided."""

    id: str
    failures: FailuresByTest
    timeout_time: float | None = None  # When its latest failed run ended, if that timed out.

    @property
    def test_ids(self) -> tuple[str, ...]:
        return tuple(test_id for test_id in self.failures if test_id is not None)

    @property
    def first_failure(self) -> tuple[str | None, list[Run]]:
        """The entry of `failures` that confirmation runs pursue."""
        return next(iter(self.failures.items()))

    @property
    def preceding_ids(self) -> set[str]:
        """The changes before it in its failed runs. The failure may depend on one of them."""
        runs = (run for runs in self.failures.values() for run in runs)
        return {id for run in runs for id in takewhile(self.id.__ne__, run.spec.changes)}


def find_suspects(evidence: Evidence, queued_ids: Collection[str]) -> dict[str, Suspect]:
    failures_by_change: dict[str, FailuresByTest] = defaultdict(lambda: defaultdict(list))
    for failure_range in evidence.ranges:
        if len(failure_range.changes) == 1 and (id := failure_range.changes[0]) in queued_ids:
            failures_by_change[id][failure_range.test_id].append(failure_range.run)
    suspects = {}
    for id, failures in failures_by_change.items():
        test_ids = [t for t, runs in failures.items() if t and any(map(_singles_out_change, runs))]
        if test_ids := sorted(test_ids, key=lambda test_id: needs_full_run(id, test_id, evidence)):
            suspects[id] = Suspect(id, {t: failures[t] for t in test_ids[:MAX_PROBE_TESTS]})
        elif None in failures:
            suspects[id] = _create_gate_suspect(id, failures[None])
    return suspects


def _singles_out_change(run: Run) -> bool:
    """The failure of a batch or of a stopped run means nothing until a probe has reproduced it."""
    return bool(run.spec.selected_test_ids) or (_has_one_change(run) and not run.was_stopped)


def _create_gate_suspect(id: str, runs: list[Run]) -> Suspect:
    """Return the suspect of the failed `runs`. A provisional timeout supports only a real one."""
    final_runs = [run for run in runs if not run.is_provisional]
    counted_runs = runs if all(run.timed_out for run in final_runs) else final_runs
    latest = max(runs, key=lambda run: run.started)
    return Suspect(id, {None: counted_runs}, latest.ended if latest.timed_out else None)


def find_added_flaky_tests(evidence: Evidence, queued_ids: Collection[str]) -> list[Attribution]:
    """Attribute to each change a run that failed a test which it adds, if that test then passed.

    This needs no baseline run, because trunk does not have the test.
    """
    attributions = {
        id: Attribution(id, run.number, adds_flaky_test=True)
        for run in evidence.runs
        for test_id, id in run.added_tests.items()
        if id in queued_ids
        and any(_contradicts_failure(other, run, test_id) for other in evidence.runs)
    }
    return list(attributions.values())


def _contradicts_failure(run: Run, failure: Run, test_id: str) -> bool:
    """Return whether `run` later passed `test_id` with every change that `failure` had."""
    # Only a full run shows that a neighbour does not break the test through the order of tests.
    is_comparable = run.is_full or (_has_one_change(run) and test_id in run.spec.selected_test_ids)
    is_later_pass = is_comparable and run.passed and run.started_after(failure)
    return is_later_pass and set(failure.spec.changes).issubset(run.spec.changes)


def plan_added_test_probes(suspect: Suspect, evidence: Evidence) -> list[RunSpec]:
    """Return the probes that repeat each failure of `suspect` in a test that another change adds.

    They must precede that change's landing, which a pass would prevent.
    """
    adding_ids = {test: id for run in evidence.runs for test, id in run.added_tests.items()}
    return [
        RunSpec(runs[0].spec.changes, (test_id,))
        for test_id, runs in suspect.failures.items()
        if test_id and test_id in adding_ids and adding_ids[test_id] in suspect.preceding_ids
        if len(runs) < FLAKE_PROOF_FAILURE_COUNT - 1
    ]


def find_deciding_run(suspect: Suspect, evidence: Evidence, inputs: PlannerInput) -> Run | None:
    """Return the run that confirms the failure of `suspect`, or that it gets no verdict."""
    for test_id, runs in suspect.failures.items():
        if needs_full_run(suspect.id, test_id, evidence):
            continue
        retries = _count_retries(test_id, runs, evidence, inputs) if inputs.retries else 0
        failed_runs = [run for run in runs if run.verdict is Verdict.FAILED]
        if confirmation := find_confirmation(test_id, failed_runs, evidence, retries):
            return confirmation
        confirmation = find_confirmation(test_id, runs, evidence, retries)
        if confirmation and confirmation.verdict is Verdict.NONE:
            return confirmation
    return None


def needs_full_run(id: str, test_id: str | None, evidence: Evidence) -> bool:
    """Return whether only probes have failed `test_id`, and the change `id` edits its file.

    A pass of trunk's version does not show that the edited test can pass without the other files.
    """
    origins = evidence.origins.get(test_id or "", ())
    is_early_only = all(run.is_early for run in origins)
    return is_early_only and any(id in run.list_editing_ids(test_id or "") for run in origins)


def _count_retries(
    test_id: str | None, runs: list[Run], evidence: Evidence, inputs: PlannerInput
) -> int:
    """Return how many times the first failure in `runs` must repeat, since it may be flaky."""
    if test_id is not None:
        extra_count = 2 * any(test_id in test_ids for test_ids in inputs.flakes)
        durations = [inputs.gate_seconds or 0, *(r.seconds for r in evidence.runs if r.is_full)]
        max_seconds = max(CHEAP_PROBE_SECONDS, CHEAP_PROBE_GATE_RATIO * max(durations))
        needs_proof = any(not run.is_full and run.seconds <= max_seconds for run in runs)
    else:
        baselines = (run for run in evidence.runs if run.spec == RunSpec(()))
        trunk_failed = any(run.verdict is Verdict.FAILED for run in baselines)
        may_be_flaky = bool(inputs.flakes) and not all(run.timed_out for run in runs)
        extra_count = trunk_failed or may_be_flaky or any(run.killed for run in runs)
        inconsistent = evidence.inconsistent_tests
        needs_proof = any(run.failures and inconsistent.issuperset(run.failures) for run in runs)
    # Bisection finds a suspect for any flaky failures of a batch, so together they count as one.
    proof_count = FLAKE_PROOF_FAILURE_COUNT - 2 + max(sum(run.was_search for run in runs), 1)
    return max(inputs.retries + extra_count, proof_count if needs_proof else 0)


def find_confirmation(
    test_id: str | None, runs: list[Run], evidence: Evidence, retries: int
) -> Run | None:
    """Return the latest of `runs` that tested the suspect alone, after a passing baseline run."""
    baseline = find_passing_baseline(test_id, runs, evidence)
    if baseline is None or len(runs) < 1 + retries:
        return None
    # A failure that only a full run shows may be trunk's, even if trunk passes a probe.
    comparable = (run for run in runs if run.is_full == (test_id is None) and not run.stale)
    alone = (run for run in comparable if _has_one_change(run) and not run.is_provisional)
    confirmations = (
        r for r in alone if not r.spec.kind and (r.started_after(baseline) or not retries)
    )
    return max(confirmations, key=lambda run: run.started, default=None)


def find_passing_baseline(test_id: str | None, runs: list[Run], evidence: Evidence) -> Run | None:
    """Return the first baseline run that passed `test_id` after one of `runs` had failed it."""
    if test_id is not None and test_id not in evidence.isolated_passes:
        return None
    passes = (run for run in evidence.baselines if run.passed)
    covering = (run for run in passes if _covers_failure(run, test_id))
    failures = [run for run in runs if not run.was_stopped]  # The gate might have tolerated it.
    return next((run for run in covering if any(map(run.started_after, failures))), None)


def _covers_failure(baseline: Run, test_id: str | None) -> bool:
    """Return whether `baseline` would have failed if trunk had the failure of `test_id`."""
    if not baseline.has_landed:
        return baseline.is_full or test_id in baseline.spec.selected_test_ids
    # Nothing shows that the run of a landing executed one test, and a probe of trunk is cheap.
    is_whole_gate = baseline.is_full and not (baseline.is_partial or baseline.needs_rebase)
    return is_whole_gate and test_id is None


def has_dedicated_baseline(evidence: Evidence) -> bool:
    """Return whether a baseline run has passed that a landing would make necessary again."""
    return any(run.passed and not run.has_landed for run in evidence.baselines)


def _has_one_change(run: Run) -> bool:
    return len(run.spec.changes) == 1


def find_trunk_failure(inputs: PlannerInput) -> Run | None:
    """Return the latest baseline run that is full or repeats the known failure, if it failed."""
    baselines = list_baseline_runs(inputs.runs)
    baselines = [run for run in baselines if run.is_full or _repeats_known_failure(run, inputs)]
    return baselines[-1] if baselines and baselines[-1].failed else None


def _repeats_known_failure(baseline: Run, inputs: PlannerInput) -> bool:
    known = inputs.known_trunk_failure
    if known is None or baseline.verdict is not Verdict.FAILED:
        return False
    is_same_opaque_failure = baseline.is_full and not (known or baseline.failures)
    return is_same_opaque_failure or not set(known).isdisjoint(baseline.failures)


def list_inherited_failures(trunk_failure: Run, evidence: Evidence) -> list[Run]:
    """Return the failed runs that `trunk_failure` explains. Any other contains a fix for trunk."""
    test_ids = set(trunk_failure.failures)
    failed_runs = (run for run in evidence.runs if run.is_full and run.failed and run.spec.changes)
    return [r for r in failed_runs if r in evidence.opaque_runs or test_ids & set(r.failures)]


def is_trunk_failure_confirmed(
    trunk_failure: Run, evidence: Evidence, inputs: PlannerInput
) -> bool:
    """Return whether `trunk_failure` repeated. If trunk never passed, a candidate's run counts."""
    if not inputs.retries or _repeats_known_failure(trunk_failure, inputs):
        return True
    baselines = evidence.baselines
    passes = [run for run in baselines if run.is_full and run.passed]
    failures = [run for run in baselines if run.failed and all(map(run.started_after, passes))]
    inherited = list_inherited_failures(trunk_failure, evidence)
    repeated_in_candidate = any(run.started_after(trunk_failure) for run in inherited)
    return len(failures) > 1 or (repeated_in_candidate and not passes)


def has_any_pass(evidence: Evidence) -> bool:
    """Return whether any run or selected test has passed on the current trunk."""
    return any(run.passed or infer_passed_tests(run) for run in evidence.runs if not run.stale)


def plan_baseline_run(
    evidence: Evidence, test_ids: tuple[str, ...], trunk_failure: Run | None
) -> RunSpec | None:
    """Return a run of trunk if the failures point to it. If that is a probe, it runs `test_ids`."""
    current_runs = [run for run in evidence.runs if not run.stale]
    baselines = evidence.baselines
    if baselines and baselines[-1].failed and baselines[-1] is not trunk_failure:
        return RunSpec(())
    if trunk_failure:
        return None
    if len(current_runs) > 1 and not has_any_pass(evidence):
        return RunSpec((), test_ids)
    complete_runs = [run for run in current_runs if run.is_full and not run.was_stopped]
    recent_runs = complete_runs[-MAX_CONSECUTIVE_FAILURES:]
    if len(recent_runs) == MAX_CONSECUTIVE_FAILURES and all(run.failed for run in recent_runs):
        return RunSpec(())
    return None
