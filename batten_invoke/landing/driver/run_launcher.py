"""Starting the runs that the planner asks for, and applying their reports to the QueueState."""

import logging
from collections.abc import Callable, Collection
from dataclasses import dataclass, replace

from batten_invoke.checkouts.teardown_worker import TeardownWorker
from batten_invoke.config import Config, LandConfig, QueueConfig
from batten_invoke.gate.runner import (
    RunResult,
    SlotTimeoutError,
    SubmissionError,
)
from batten_invoke.git.trunk import Trunk
from batten_invoke.landing.driver.advisor import TestAdvisor
from batten_invoke.landing.driver.outcome_recorder import OutcomeRecorder
from batten_invoke.landing.driver.queue_state import QueueState, RunRecord
from batten_invoke.landing.driver.run_executor import (
    ExitReport,
    ProgressReport,
    RunExecutor,
    RunnerRegistry,
)
from batten_invoke.landing.driver.state_writer import SharedStateWriter
from batten_invoke.landing.driver.validation import SubmissionValidator
from batten_invoke.landing.outcomes import build_refused_outcome
from batten_invoke.lease.held_lease import HeldLease
from batten_invoke.lease.wire_format import TRY_PREFIX
from batten_invoke.planner.model import RunSpec

logger = logging.getLogger(__name__)


@dataclass
class RunLauncher:
    trunk: Trunk
    lease: HeldLease
    state: QueueState
    validator: SubmissionValidator
    advisor: TestAdvisor
    writer: SharedStateWriter
    runners: RunnerRegistry
    executor: RunExecutor
    teardown_worker: TeardownWorker
    recorder: OutcomeRecorder
    clock: Callable[[], float]

    @property
    def is_cancelling(self) -> bool:
        return self.executor.is_cancelling

    def start_run(self, spec: RunSpec, baseline_policy: Config) -> bool:
        """Start the run `spec`. Return False if validation changed the queue instead."""
        if not (request := self.validator.validate_request(spec, baseline_policy)):
            return False
        number, policy = self.writer.allocate_run_number(), request.policies[0]
        request = replace(request, name=f"{TRY_PREFIX}{self.trunk.name}/{number}")
        if request.members and policy.checks and self.lease.branch != request.members[0].branch:
            self.lease.push_fenced(branch=request.members[0].branch)
        if not all(self.state.entries[id].was_tested for id in spec.changes):
            self.teardown_worker.start_cleanup_pass(policy)
        kind = spec.kind.name.lower() if spec.kind else ""
        selection = f"{len(request.selected_test_ids)} selectors {kind}"
        logger.info("starting run %d at %s: %s, %s", number, request.sha, spec.changes, selection)
        self.executor.start_run(number, self.runners.load_runner(policy), request, spec.changes)
        self.state.start_run(number, spec, request, self.clock())
        return True

    def cancel_runs(self, numbers: Collection[int]) -> None:
        if numbers:
            logger.info("cancelling runs %s", numbers)
            self.executor.cancel_runs(numbers)
            self.state.discard_runs(numbers)

    def interrupt_runs(self, numbers: Collection[int]) -> None:
        for number in numbers:
            logger.info("interrupting run %d, which is overdue", number)
            self.executor.cancel_runs([number])
            self.state.interrupt_run(number, self.clock())

    def stop_runs(self, numbers: Collection[int]) -> None:
        for number in numbers:
            logger.info("stopping run %d, which has failed a test", number)
            self.executor.cancel_runs([number])
            self.state.stop_run(number, self.clock())

    def cancel_all_runs(self) -> None:
        self.cancel_runs([record.run.number for record in self.state.list_active_runs()])
        self.executor.wait_for_exit()

    def apply_reports(self) -> bool:
        """Apply what the workers have reported. Return whether a run has finished."""
        reports = self.executor.take_reports()
        errors = []
        for report in reports:
            if isinstance(report, ProgressReport):
                self._apply_progress(report)
            elif isinstance(report.result, RunResult):
                self._finish_run(self.state.runs[report.number], report.result)
            else:
                errors.append(report.result)
                self.state.discard_runs([report.number])
        # The state is complete before anything that can raise.
        for error in errors:
            self._handle_error(error)
        self._refuse_untestable_submissions()
        return any(isinstance(report, ExitReport) for report in reports)

    def load_limits(self, policy: Config) -> LandConfig:
        """Return `policy.land` within the runner's limits, under this host's newest cap."""
        submissions = self.state.get_submissions(self.state.entries)
        if local := [s for s in submissions if s.host == self.trunk.clone.host]:
            self.runners.queue_config = QueueConfig(local[-1].cap, local[-1].scope)
        return self.runners.load_runner(policy).apply_limits(policy.land)

    def _apply_progress(self, report: ProgressReport) -> None:
        if report.failure:
            self.state.record_partial_result(report.number, report.failure, self.clock())
            self.advisor.analyze_result(self.state.runs[report.number], report.failure)
        else:
            self.state.record_run_start(
                report.number, report.start_time, report.log, report.step, now=self.clock()
            )

    def _finish_run(self, record: RunRecord, result: RunResult) -> None:
        logger.info("run %d: %s %s", record.run.number, result.verdict.name, result.reason)
        self.state.finish_run(record.run.number, result, self.clock())
        self.advisor.analyze_result(record, result)

    def _handle_error(self, error: Exception) -> None:
        is_lease_in_use = any(record.start_time for record in self.state.list_active_runs())
        if isinstance(error, SubmissionError):
            self.recorder.record_veto(error)
        elif not (isinstance(error, SlotTimeoutError) and is_lease_in_use):
            raise error

    def _refuse_untestable_submissions(self) -> None:
        """End each submission whose own run was refused. A refused batch is searched instead."""
        for record in list(self.state.runs.values()):
            if record.result and record.result.refusal_code and len(record.request.members) == 1:
                for submission in self.state.get_submissions(record.run.spec.changes):
                    self.recorder.record_outcomes(
                        [build_refused_outcome(submission, record.result)]
                    )
