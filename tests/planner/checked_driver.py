"""A gate with declared faults, and a simulated driver that checks the invariants of every plan."""

from dataclasses import dataclass, field
from random import Random

from batten_invoke.gate.runner import RunResult, Verdict
from batten_invoke.landing.driver.queue_state import EntryState
from batten_invoke.planner.evidence import MAX_PROBE_TESTS
from batten_invoke.planner.model import Change, RunSpec
from batten_invoke.planner.scheduling import compute_plan
from benchmarks.models.driver import SimulatedDriver

PASSED, FAILED, NO_VERDICT = Verdict.PASSED, Verdict.FAILED, Verdict.NONE
MAX_PLANS_PER_CHANGE = 150
TIMEOUT = 3600  # The default of land.timeout.


@dataclass
class FakeGate:
    """Change ids and most test ids are single characters, so a string stands for a set of them."""

    # By test id. The test fails if the tree has every change of one cause. "" fails on trunk.
    causes: dict[str, list[str]] = field(default_factory=dict)
    fixes: dict[str, str] = field(default_factory=dict)  # By test id, the change that fixes it.
    reports: str = "all"  # Which failed test ids it reports: all, first or none.
    fails_only_in_full_runs: str = ""
    fails_only_in_probes: str = ""
    probe_causes: dict[str, list[str]] = field(default_factory=dict)  # They hold only in probes.
    probe_result: RunResult | None = None  # If set, every probe is broken and returns this.
    no_verdict_ids: str = ""
    timeout_ids: str = ""
    slow_ids: str = ""  # A full run with one of these takes `slow_seconds`. "*" is every run.
    slow_seconds: float = 200
    probe_seconds: float | None = None  # By default a tenth of `seconds`.
    added_tests: dict[str, str] = field(default_factory=dict)  # By test id, the adding change.
    outage: tuple[float, float] = (0, 0)  # Runs that start in this interval get `outage_verdict`.
    outage_verdict: Verdict = FAILED
    flaky_calls: tuple[int, ...] = ()  # Counted from 1.
    flake_rate: float = 0
    report_position: float | None = None  # The fraction of a run at which it reports its failures.
    tolerated: str = ""  # Tests that a full run reports as failed, with no effect on its verdict.
    seconds: float = 10
    jitter: float = 0

    def __post_init__(self):
        self.random = Random(0)
        self.call_count = 0

    def __call__(self, tree, test_ids, now):
        self.call_count += 1
        seconds = self.slow_seconds if (tree | {"*"}) & set(self.slow_ids) else self.seconds
        seconds = (self.probe_seconds or self.seconds / 10) if test_ids else seconds
        seconds *= 1 + self.jitter * self.random.random()
        is_in_outage = self.outage[0] <= now < self.outage[1]
        if (is_in_outage and self.outage_verdict is NO_VERDICT) or tree & set(self.no_verdict_ids):
            return RunResult(NO_VERDICT, seconds=seconds)
        if tree & set(self.timeout_ids):
            return RunResult(FAILED, seconds=TIMEOUT, timed_out=True)
        if test_ids and self.probe_result:
            return self.probe_result
        failures = self.find_failures(tree)
        is_flaky = self.call_count in self.flaky_calls or self.random.random() < self.flake_rate
        if is_flaky and self.added_tests.get("flaky") in (None, *tree):
            failures.add("flaky")
        if test_ids:
            failures = failures - set(self.fails_only_in_full_runs) | set(self.fails_only_in_probes)
            failures |= FakeGate(self.probe_causes).find_failures(tree)
            failures &= set(test_ids)
        if is_in_outage:
            failures = set(test_ids or [*self.causes, "any"])
        reported = tuple(sorted(failures))[: {"all": None, "first": 1, "none": 0}[self.reports]]
        return RunResult(FAILED if failures else PASSED, failures=reported, seconds=seconds)

    def find_failures(self, tree):
        return {
            test_id
            for test_id, causes in self.causes.items()
            if any(set(cause) <= tree for cause in causes) and self.fixes.get(test_id) not in tree
        }


def create_failing_gate(bad_ids, **options):
    """Return a gate in which each of `bad_ids` breaks a separate test."""
    return FakeGate({f"test_{id}": [id] for id in bad_ids}, **options)


def create_changes(ids):
    """Return independent changes that all arrive at time 0."""
    return tuple(Change(id, 0) for id in ids)


def simulate_queue(changes, gate, **settings):
    return CheckedDriver(changes, gate, **settings).run_to_completion()


class CheckedDriver(SimulatedDriver):
    def __init__(self, changes, gate, **settings):
        changes = create_changes(changes) if isinstance(changes, str) else changes
        super().__init__(changes, gate, self.compute_checked_plan, **settings)
        self.plan_count = 0

    def compute_checked_plan(self, inputs):
        self.plan_count += 1
        assert self.plan_count < MAX_PLANS_PER_CHANGE * (len(self.changes) + 1), "livelock"
        plan = compute_plan(inputs)
        active = [r.spec for r in inputs.runs if not r.verdict and r.number not in plan.cancel]
        assert len(active) + len(plan.start) <= inputs.parallel
        assert plan.wake_time is None or plan.wake_time > inputs.now
        for spec in plan.start:
            assert spec not in active
            self.assert_valid_spec(spec)
            active.append(spec)
        if plan.land:
            passes = self.list_passed_runs(self.trunk + plan.land)
            assert any(run.is_full for run in passes)
            self.assert_valid_spec(RunSpec(plan.land))
        for attribution in plan.blame:
            run = self.runs[attribution.run]
            assert not (run.result.is_provisional or run.is_cancelled or run.spec.kind)
            if attribution.adds_flaky_test:
                assert attribution.change in self.find_added_tests(run).values()
            else:
                self.assert_blame_is_proven(attribution.change, run)
        for attribution in plan.no_verdict:
            assert self.runs[attribution.run].result.verdict is not PASSED
        return plan

    def find_added_tests(self, run):
        ids = {test_id: self.gate.added_tests.get(test_id) for test_id in run.result.failures}
        is_new = set(ids.values()) <= set(run.spec.changes) - set(self.trunk)
        return ids if is_new and run.is_full else {}

    def schedule_report(self, run):
        failures = (*run.result.failures, *(self.gate.tolerated if run.is_full else ()))
        if self.gate.report_position and failures and run.result.seconds:
            run.report_time = run.start_time + self.gate.report_position * run.result.seconds
            run.partial_result = RunResult(FAILED, failures=failures)

    def list_finished_runs(self):
        return [run for run in self.runs if run.end_time <= self.now and not run.is_cancelled]

    def list_passed_runs(self, tree):
        runs = self.list_finished_runs()
        return [run for run in runs if run.tree == tree and run.result.verdict is PASSED]

    def assert_valid_spec(self, spec):
        queued_ids = self.state.entries.keys()
        assert len(set(spec.changes)) == len(spec.changes) and set(spec.changes) <= queued_ids
        assert len(spec.changes) <= self.settings.batch * self.settings.parallel
        assert len(spec.selected_test_ids) <= MAX_PROBE_TESTS
        for index, id in enumerate(spec.changes):
            change = self.changes[id]
            assert change.parent not in queued_ids or change.parent in spec.changes[:index]
            assert not change.changes_policy or spec.changes == (id,)

    def assert_blame_is_proven(self, id, deciding_run):
        """Assert that `id` failed alone on trunk, repeatedly, and that trunk passed afterwards."""
        assert deciding_run.result.verdict is FAILED
        assert deciding_run.tree[-1] == id and self.is_equivalent_to_trunk(
            deciding_run.tree[:-1], id
        )
        finished_runs = self.list_finished_runs()
        failed_runs = [
            run
            for run in self.runs
            if id in run.spec.changes
            if run.is_interrupted or (run in finished_runs and run.result.verdict is FAILED)
        ]
        passed_runs = [run for run in finished_runs if run.result.verdict is PASSED]

        def is_proven(test_id):
            failures = [r for r in failed_runs if test_id is None or test_id in r.result.failures]
            return len(failures) > self.settings.retries and any(
                baseline.start_time >= failure.end_time
                for baseline in passed_runs
                if self.is_equivalent_to_trunk(baseline.tree, id)
                if baseline.is_full or test_id in baseline.spec.selected_test_ids
                for failure in failures
            )

        is_probe = bool(deciding_run.spec.selected_test_ids)
        assert any(map(is_proven, deciding_run.result.failures if is_probe else [None]))

    def is_equivalent_to_trunk(self, tree, id):
        """Return whether trunk is `tree` plus changes that share no step with `id`."""
        steps = self.changes[id].steps
        later_steps = [
            self.changes[other].steps if other in self.changes else None
            for other in set(self.trunk) - set(tree)
        ]
        return set(tree) <= set(self.trunk) and all(
            None not in (steps, other) and steps.isdisjoint(other) for other in later_steps
        )

    def withdraw_change(self, id):
        self.record_outcomes("withdrawn", {id: None})
        self.execute_plans()

    def defer_change(self, id):
        """Hide `id` from the planner for one plan, as the driver does while it conflicts."""
        if id in self.state.entries:
            self.state.set_state([id], EntryState.DEFERRED)
            self.execute_plans()
        if id in self.state.entries and self.state.entries[id].state is EntryState.DEFERRED:
            self.state.set_state([id], EntryState.NEW)
            self.execute_plans()

    def push_external_commit(self):
        self.trunk += (f"external {self.plan_count}",)
        self.state.advance_trunk(None)
        self.execute_plans()
