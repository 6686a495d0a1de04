"""The driver's loop while it holds the lease: apply inputs, plan, execute, publish, wait."""

from collections.abc import Callable
from dataclasses import dataclass, replace

from batten_invoke.config import Config
from batten_invoke.gate.steps import list_steps
from batten_invoke.git.cli import get_operation_timeout
from batten_invoke.landing.driver.advisor import TestAdvisor
from batten_invoke.landing.driver.coordinator import LandingCoordinator
from batten_invoke.landing.driver.outcome_recorder import OutcomeRecorder
from batten_invoke.landing.driver.progress_publisher import ProgressPublisher
from batten_invoke.landing.driver.queue_state import QueueState
from batten_invoke.landing.driver.run_launcher import RunLauncher
from batten_invoke.landing.driver.state_writer import SharedStateWriter
from batten_invoke.landing.driver.synchronizer import QueueSynchronizer
from batten_invoke.landing.driver.validation import SubmissionValidator
from batten_invoke.landing.ipc import IpcServer
from batten_invoke.landing.remote_snapshot import RemoteReader
from batten_invoke.lease.held_lease import HeldLease
from batten_invoke.planner.model import Plan
from batten_invoke.planner.scheduling import compute_plan

_POLL_SECONDS = 5  # How soon someone else's push to trunk is noticed.
_MAX_SNAPSHOT_AGE = 1  # After the first run of a term, no full run starts from an older snapshot.


@dataclass
class QueueProcessor:
    """One lease term. It ends when every admitted submission has an outcome."""

    lease: HeldLease
    server: IpcServer
    state: QueueState
    reader: RemoteReader
    synchronizer: QueueSynchronizer
    validator: SubmissionValidator
    advisor: TestAdvisor
    launcher: RunLauncher
    coordinator: LandingCoordinator
    recorder: OutcomeRecorder
    writer: SharedStateWriter
    publisher: ProgressPublisher
    clock: Callable[[], float]
    _is_admitting: bool = True
    _admitted_count: int = 0

    def process_queue(self) -> None:
        """Raises LeaseLostError, or SlotTimeoutError to pass the lease on."""
        while (timeout := self._run_iteration()) is not None:
            self.server.wait_for_activity(timeout)

    def _run_iteration(self) -> float | None:
        """Return how long to wait before the next iteration, or None if the term is over."""
        if self.lease.is_released:
            return None
        with self.lease.extend_liveness(get_operation_timeout()):
            self._apply_inputs()
            if not (entries := self.state.list_plannable_entries()):
                return None
            policy = self._select_policy()
            plan = self._compute_plan(policy, entries[0].environment.fingerprint)
            is_waiting = self._execute_plan(plan, policy)
            self.publisher.publish_progress(
                "regenerating files that conflict" if self.validator.is_waiting else "",
                is_batching=is_waiting and plan.wake_time is not None,
            )
            return self._compute_timeout(plan) if is_waiting else 0

    def _apply_inputs(self) -> None:
        if self.reader.snapshot_age >= self._poll_interval:
            self.synchronizer.try_sync_remote()
        self.writer.check_lease()
        if self.launcher.apply_reports():
            self.synchronizer.sync_history()
        self.synchronizer.sync_queue()
        self._admit_arrivals()
        self.validator.validate_new_entries()
        self.writer.push_foreign_outcomes()

    def _admit_arrivals(self) -> None:
        """Admit new entries, unless this term has decided some and another host is waiting."""
        new_count = sum(not entry.is_admitted for entry in self.state.entries.values())
        if not (self._is_admitting and new_count):
            return
        if self._admitted_count > len(self.state.entries) - new_count:
            self.synchronizer.try_sync_remote()
            self._is_admitting = not self.lease.has_waiters(self.reader.snapshot.heads)
        if self._is_admitting:
            self._admitted_count += self.state.set_admitted(True)

    def _select_policy(self) -> Config:
        """Return trunk's policy or, while it has no valid one, that of the first submission."""
        policy = self.reader.snapshot.policy
        if list_steps(policy):
            return policy
        return self.validator.find_policy(self.state.list_plannable_entries()[0].id) or policy

    def _compute_plan(self, policy: Config, fingerprint: str) -> Plan:
        limits, trunk_sha = self.launcher.load_limits(policy), self.reader.snapshot.trunk_sha
        defaults = replace(
            self.state.history,
            batch=limits.batch,
            parallel=limits.parallel,
            retries=limits.retries,
            incoming_count=self.server.incoming_count if self._is_admitting else 0,
            timeout=None if policy.checks else limits.timeout,
            known_trunk_failure=self.advisor.find_trunk_failure(trunk_sha, fingerprint),
        )
        defaults = self.advisor.add_test_durations(defaults, policy)
        planner_input = self.state.build_planner_input(defaults, self.clock())
        plan = compute_plan(planner_input)
        # The planner does not see the runs of other environments, which are all obsolete.
        active = {record.run.number for record in self.state.list_active_runs()}
        hidden = active - {run.number for run in planner_input.runs}
        return replace(plan, cancel=(*plan.cancel, *hidden))

    def _execute_plan(self, plan: Plan, policy: Config) -> bool:
        """Carry out `plan`. Return False if the planner must be consulted again at once."""
        self.launcher.cancel_runs(plan.cancel)
        if plan.interrupt or plan.stop:
            self.launcher.interrupt_runs(plan.interrupt)
            self.launcher.stop_runs(plan.stop)
            return False
        if plan.blame or plan.no_verdict:
            self._reject_submissions(plan)
            return False
        if plan.land:
            self.coordinator.land_candidate(plan.land)
            return False
        if not plan.start or self.launcher.is_cancelling or self.validator.is_waiting:
            return True
        has_full_run = any(spec.is_full for spec in plan.start)
        if has_full_run and self.state.runs and self.reader.snapshot_age > _MAX_SNAPSHOT_AGE:
            ids = list(self.state.entries)
            if self.synchronizer.try_sync_remote() or ids != list(self.state.entries):
                return False
        return all(self.launcher.start_run(spec, policy) for spec in plan.start)

    def _reject_submissions(self, plan: Plan) -> None:
        if self.synchronizer.sync_remote():  # The evidence holds only for the trunk it ran on.
            return
        self.advisor.record_rejections(plan)
        self.recorder.record_rejections(plan, self.reader.snapshot.trunk_sha)
        self.synchronizer.sync_history()

    def _compute_timeout(self, plan: Plan) -> float:
        timeout = self._poll_interval - self.reader.snapshot_age
        return max(0.01, min(timeout, plan.wake_time - self.clock()) if plan.wake_time else timeout)

    @property
    def _poll_interval(self) -> float:
        return min(_POLL_SECONDS, self.lease.timing.heartbeat)
