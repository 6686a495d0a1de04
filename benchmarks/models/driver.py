"""Executes a planner's plans on the real QueueState, with a simulated clock and gate."""

from collections import defaultdict, deque
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from typing import Self

from batten_invoke.config import Config
from batten_invoke.gate.runner import RunRequest, RunResult, Verdict
from batten_invoke.isolation.environment import SubmitterEnvironment
from batten_invoke.landing.driver.queue_state import EntryState, QueueState
from batten_invoke.landing.submission import OutcomeKind, Submission, build_dependent_outcomes
from batten_invoke.planner.model import Change, Plan, PlannerInput, RunSpec, SubmissionIds
from batten_invoke.planner.scheduling import compute_plan

MAX_RECENT_OUTCOMES = 100
ENVIRONMENT = SubmitterEnvironment("", {}, (), "", "")
REQUEST = RunRequest("", "", (), (Config(),), ENVIRONMENT)

# Takes the ids of the changes in the tree, the selected test ids, and the start time.
Gate = Callable[[frozenset[str], tuple[str, ...], float], RunResult]
Planner = Callable[[PlannerInput], Plan]


@dataclass
class SimulatedRun:
    """A run as it was executed. Unlike the planner's view, it is not restated when trunk moves."""

    spec: RunSpec
    trunk: SubmissionIds
    result: RunResult
    start_time: float
    end_time: float
    is_cancelled: bool = False
    is_interrupted: bool = False  # It was cancelled, and recorded as a failure.
    report_time: float | None = None  # When it will report `partial_result`, before its end.
    partial_result: RunResult | None = None

    @property
    def is_full(self) -> bool:
        return self.spec.is_full

    @property
    def tree(self) -> SubmissionIds:
        return self.trunk + self.spec.changes


@dataclass(frozen=True)
class SimulatedOutcome:
    kind: OutcomeKind
    time: float
    run: SimulatedRun | None  # The evidence for a blame, or for no verdict.


class DeadlockError(Exception):
    """Changes are queued, but no run, arrival or timer is pending."""


class SimulatedDriver:
    def __init__(
        self,
        changes: Iterable[Change],
        gate: Gate,
        planner: Planner = compute_plan,
        *,
        lookahead_seconds: float = 0,
        **settings: object,
    ) -> None:
        """Each of `changes` counts as incoming for `lookahead_seconds` before it arrives.

        `settings` are the initial values of PlannerInput's optional fields.
        """
        self.future_changes = deque(sorted(changes, key=lambda change: change.arrival_time))
        self.changes = {change.id: change for change in self.future_changes}
        self.gate, self.planner, self.lookahead_seconds = gate, planner, lookahead_seconds
        self.settings = PlannerInput(0, (), (), **settings)
        self.state = QueueState()
        self.now = 0.0
        self.wake_time: float | None = None
        self.trunk: SubmissionIds = ()
        self.runs: list[SimulatedRun] = []  # Indexed by run number.
        self.outcomes: dict[str, SimulatedOutcome] = {}

    @property
    def is_finished(self) -> bool:
        return not self.future_changes and not self.state.entries

    @property
    def full_run_count(self) -> int:
        return sum(run.is_full for run in self.runs)

    @property
    def probe_count(self) -> int:
        return len(self.runs) - self.full_run_count

    def get_ids(self, kind: OutcomeKind) -> set[str]:
        return {id for id, outcome in self.outcomes.items() if outcome.kind == kind}

    def run_to_completion(self) -> Self:
        while not self.is_finished:
            self.process_next_event()
        return self

    def process_next_event(self) -> None:
        runs = [self.runs[number] for number in self._list_active_numbers()]
        times = [run.report_time or run.end_time for run in runs]
        times += [self.future_changes[0].arrival_time] if self.future_changes else []
        times += [] if self.wake_time is None else [self.wake_time]
        if not times:
            raise DeadlockError(self.state.build_planner_input(self.settings, self.now))
        self.now = min(times)
        self._finish_runs()
        self._add_arrivals()
        self.execute_plans()

    def execute_plans(self) -> None:
        """Apply outcomes until the planner has no more, then cancel and start its runs."""
        while (plan := self._request_plan()).changes_evidence:
            for number in (*plan.interrupt, *plan.stop):
                run = self.runs[number]
                run.end_time, run.is_cancelled, run.is_interrupted = self.now, True, True
                (self.state.stop_run if plan.stop else self.state.interrupt_run)(number, self.now)
            self.record_outcomes("blamed", {a.change: self.runs[a.run] for a in plan.blame})
            self.record_outcomes(
                "no-verdict", {a.change: self.runs[a.run] for a in plan.no_verdict}
            )
            if plan.land:
                self._land_changes(plan.land)
        self._cancel_runs(plan.cancel)
        for spec in plan.start:
            self._start_run(spec)
        self.wake_time = plan.wake_time
        if plan.cancel or plan.start:  # The real driver plans again when the workers report.
            self.execute_plans()
        if not self.state.entries:
            self._cancel_runs(self._list_active_numbers())
            self.state.discard_runs(self.state.runs)

    def record_outcomes(self, kind: OutcomeKind, runs: dict[str, SimulatedRun | None]) -> None:
        """Give the outcome `kind` to each id in `runs`, and reject dependents unless it landed."""
        outcomes = [each.create_outcome(kind, "") for each in self.state.get_submissions(runs)]
        if kind in ("landed", "blamed"):
            recent = (*self.settings.recent_blames, *[kind == "blamed"] * len(outcomes))
            self._update_settings(recent_blames=recent[-MAX_RECENT_OUTCOMES:])
        queued = (entry.submission for entry in self.state.entries.values())
        outcomes += build_dependent_outcomes(queued, outcomes)
        for outcome in outcomes:
            run = runs.get(outcome.id)
            self.outcomes[outcome.id] = SimulatedOutcome(outcome.kind, self.now, run)
        self.state.remove_entries(outcome.id for outcome in outcomes)

    def find_added_tests(self, run: SimulatedRun) -> dict[str, str]:
        """Return `Run.added_tests` for `run`. By default no change adds a test."""
        return {}

    def schedule_report(self, run: SimulatedRun) -> None:
        """Set the partial result of `run`. By default failures are reported only at the end."""

    def _request_plan(self) -> Plan:
        for entry in [e for e in self.state.entries.values() if e.state is EntryState.NEW]:
            change = self.changes[entry.id]
            self.state.mark_ready(
                entry.id, changes_policy=change.changes_policy, steps=change.steps
            )
            if change.related_tests:
                self.state.set_related_tests(entry.id, change.related_tests)
        return self.planner(self.state.build_planner_input(self.settings, self.now))

    def _add_arrivals(self) -> None:
        arrivals = []
        while self.future_changes and self.future_changes[0].arrival_time <= self.now:
            arrivals.append((self._create_submission(self.future_changes.popleft()), ENVIRONMENT))
        if arrivals:
            self.state.add_entries(arrivals, self.now)
            self.state.set_admitted(True)
        horizon = self.now + self.lookahead_seconds
        incoming_count = sum(change.arrival_time <= horizon for change in self.future_changes)
        self._update_settings(incoming_count=incoming_count)

    def _create_submission(self, change: Change) -> Submission:
        """Return a submission whose id also serves as its branch and as the SHA of its head."""
        commits = [change.id]
        while parent_id := self.changes[commits[-1]].parent:
            commits.append(parent_id)
        id = change.id
        return Submission(id, id, id, "host", self.now, tuple(commits), priority=change.priority)

    def _land_changes(self, ids: SubmissionIds) -> None:
        flakes = (record.run.failures for record in self.state.find_flaky_runs(ids))
        self._update_settings(flakes=(*self.settings.flakes, *flakes))
        self.trunk += ids
        self.state.advance_trunk(ids)
        self.record_outcomes("landed", dict.fromkeys(ids))

    def _start_run(self, spec: RunSpec) -> None:
        test_ids = spec.selected_test_ids or spec.test_files
        result = self.gate(frozenset(self.trunk + spec.changes), test_ids, self.now)
        if spec.provisional_timeout and result.seconds > spec.provisional_timeout:
            result = RunResult(
                Verdict.FAILED, seconds=spec.provisional_timeout, is_provisional=True
            )
        self.state.start_run(len(self.runs), spec, REQUEST, self.now)
        self.state.record_run_start(len(self.runs), self.now, None, now=self.now)
        end_time = self.now + result.seconds
        self.runs.append(SimulatedRun(spec, self.trunk, result, self.now, end_time))
        self.schedule_report(self.runs[-1])

    def _finish_runs(self) -> None:
        for number in self._list_active_numbers():
            run = self.runs[number]
            if run.partial_result and run.report_time == self.now:
                run.report_time = None
                self.state.record_partial_result(number, run.partial_result, self.now)
                self._annotate_run(number, run.partial_result)
            if run.end_time > self.now:
                continue
            self.state.finish_run(number, run.result, self.now)
            self._annotate_run(number, run.result)
            if run.is_full and not run.result.is_provisional:
                if run.result.verdict is Verdict.PASSED:
                    self._update_settings(gate_seconds=run.result.seconds)
                elif run.result.verdict is Verdict.FAILED:
                    self._update_settings(gate_names_failures=bool(run.result.failures))

    def _annotate_run(self, number: int, result: RunResult) -> None:
        run, scores = self.runs[number], defaultdict(dict)
        for id in () if run.spec.selected_test_ids else run.spec.changes:
            related_tests = self.changes[id].related_tests or {}
            for file in related_tests.keys() & result.failures:
                scores[file][id] = related_tests[file]
        added_tests = self.find_added_tests(run)
        self.state.annotate_run(number, added_tests=added_tests, culprit_scores=scores)

    def _cancel_runs(self, numbers: Iterable[int]) -> None:
        for number in numbers:
            self.runs[number].end_time, self.runs[number].is_cancelled = self.now, True
            self.state.discard_runs([number])

    def _list_active_numbers(self) -> list[int]:
        return [record.run.number for record in self.state.list_active_runs()]

    def _update_settings(self, **fields: object) -> None:
        self.settings = replace(self.settings, **fields)
