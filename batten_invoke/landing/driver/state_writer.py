"""The lease holder's updates of the shared state: its run numbers, and the outcomes."""

from collections.abc import Collection
from dataclasses import dataclass

from batten_invoke.git.remote import RefUpdate
from batten_invoke.landing.driver.outcome_recorder import OutcomeRecorder
from batten_invoke.landing.driver.queue_state import QueueState
from batten_invoke.landing.driver.synchronizer import QueueSynchronizer
from batten_invoke.landing.shared_state import RUN_NUMBER_BLOCK, SharedStateRef
from batten_invoke.landing.sharing import redact_outcome
from batten_invoke.landing.submission import Outcome
from batten_invoke.lease.held_lease import HeldLease, LeasePreemptedError


@dataclass
class SharedStateWriter:
    host: str
    lease: HeldLease
    shared_state: SharedStateRef
    state: QueueState
    recorder: OutcomeRecorder
    synchronizer: QueueSynchronizer
    next_run_number: int

    def check_lease(self) -> None:
        """Raise LeaseLostError if a push has shown the lease lost, or a snapshot shows a freeze."""
        if freeze := self.shared_state.state.freeze:
            raise LeasePreemptedError(f"Landing is {freeze}")
        self.lease.raise_if_lost()

    def allocate_run_number(self) -> int:
        """Return a run number, reserved on the remote first so that no host ever reuses it."""
        if self.next_run_number >= self.shared_state.state.next_run_number:
            self.push_state(has_more_runs=True)
        self.next_run_number += 1
        return self.next_run_number - 1

    def push_foreign_outcomes(self) -> None:
        """Push the state if an author on another host is waiting for an outcome."""
        if any(outcome.host != self.host for outcome in self.recorder.unpublished.values()):
            self.push_state(has_more_runs=True)

    def push_state(self, *, has_more_runs: bool) -> None:
        update = self.prepare_update(has_more_runs=has_more_runs)
        self.lease.push_fenced(update)
        self.confirm_update(update)

    def prepare_update(self, landed: Collection[Outcome] = (), *, has_more_runs: bool) -> RefUpdate:
        """Return the update that publishes every outcome, and returns or reserves run numbers."""
        outcomes = [
            outcome if outcome.host == self.host else redact_outcome(outcome, self.state.secrets)
            for outcome in [*self.recorder.unpublished.values(), *landed]
        ]
        awaited_ids = {s.id for s in self.synchronizer.accepted_offer.submissions}
        awaited_ids -= {outcome.id for outcome in outcomes if outcome.host == self.host}
        next_run_number = self.next_run_number + RUN_NUMBER_BLOCK * has_more_runs
        return self.shared_state.prepare_update(next_run_number, outcomes, awaited_ids)

    def confirm_update(self, update: RefUpdate) -> None:
        self.shared_state.confirm_update(update)
        self.recorder.unpublished.clear()
