"""The client side of a landing: queue submissions, wait for their outcomes, and deliver them."""

import socket
import time
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from typing import Protocol, TypeVar

from msgspec.structs import replace

from batten_invoke.config import QueueConfig
from batten_invoke.errors import InvalidRequestError, UnavailableError
from batten_invoke.git.trunk import Trunk
from batten_invoke.landing.client.local_branch import LocalBranch
from batten_invoke.landing.client.options import LandOptions
from batten_invoke.landing.client.outcomes import (
    build_exception_outcome,
    build_predicted_outcome,
    build_queued_outcome,
)
from batten_invoke.landing.client.submitter import Submitter, is_on_trunk
from batten_invoke.landing.driver_process import get_driver_log
from batten_invoke.landing.ipc import connect_to_driver, read_status_updates
from batten_invoke.landing.progress import SubmissionStatus
from batten_invoke.landing.queue_store import QueueStore
from batten_invoke.landing.submission import Conflict, Outcome, Submission
from batten_invoke.policy import resolve_trunk_sha
from batten_invoke.serialization import decode_record
from batten_invoke.slots.semaphore import SlotSemaphore

# A driver that exits within _EARLY_EXIT_SECONDS is restarted at most this many times in a row.
_MAX_EARLY_EXITS = 10
_EARLY_EXIT_SECONDS = 5
_MAX_SEARCHED_OUTCOMES = 50
_MAX_COMPARED_SUBMISSIONS = 32  # For the warning on conflicts, which each client computes.

# The state of a branch in the client: its submission, until it has an outcome.
_Result = Submission | Outcome
ResultT = TypeVar("ResultT")


class Reporter(Protocol):
    def show_status(self, status: SubmissionStatus) -> None: ...

    def show_outcome(self, outcome: Outcome, branch: LocalBranch) -> None: ...

    def show_conflicts(self, branch: str, conflicts: Sequence[Conflict]) -> None: ...

    def write_hook_output(self, output: bytes) -> None: ...


class LandingClient:
    """Lands, withdraws or checks branches, and reports one outcome for each, in order.

    An exception becomes the outcome of the branch that it concerns, and the others continue.
    """

    def __init__(self, trunk: Trunk, options: LandOptions, reporter: Reporter) -> None:
        self._trunk = trunk
        self._options = options
        self._reporter = reporter
        self._store = QueueStore(trunk)
        self._connection: socket.socket | None = None
        self._results: dict[LocalBranch, _Result] = {}
        self._own_ids: dict[LocalBranch, str] = {}  # Of the submissions that this client added.

    def land_branches(self, branches: Sequence[LocalBranch]) -> None:
        """Submit `branches` as one batch, and wait for their outcomes unless `no_wait` is set.

        KeyboardInterrupt withdraws the caller's own submissions. It is raised again unless
        every branch was decided regardless.
        """
        pending = list(branches)
        try:
            self._submit_branches(branches)
            while pending:
                outcome = _isolate_errors(self._finish_landing, pending[0])
                self._reporter.show_outcome(outcome, pending.pop(0))
        except KeyboardInterrupt:
            self._close_connection()
            self._update_results(self._withdraw_own_submission, reversed(pending))
            outcomes = self._report_outcomes(self._receive_outcome, pending)
            if any(outcome.kind in ("withdrawn", "queued") for outcome in outcomes):
                raise
        finally:
            self._close_connection()

    def withdraw_branches(self, branches: Sequence[LocalBranch]) -> None:
        """Withdraw each of `branches`. Where that is too late, report the real outcome."""
        # A stacked branch is usually listed after its parent, whose withdrawal would refuse it.
        self._update_results(self._withdraw_branch, reversed(branches))
        self._report_outcomes(self._receive_outcome, branches)

    def predict_outcomes(self, branches: Sequence[LocalBranch]) -> None:
        """Report the conflicts that `branches` would have if they were queued in that order."""
        from batten_invoke.landing.candidates.conflicts import predict_conflicts

        trunk, tip = self._trunk, resolve_trunk_sha(self._trunk)
        trunk.update_tracking_ref(tip)  # The suggested rebase names that ref.
        queued = self._store.list_submissions()

        def predict_outcome(branch: LocalBranch) -> Outcome:
            branch.refuse_missing_head()
            submission = branch.create_submission(self._store.generate_id(branch.name), tip)
            conflicts = predict_conflicts(trunk, submission, tip, queued)
            outcome = build_predicted_outcome(submission, f"{trunk.name} ({tip[:7]})", conflicts)
            if outcome.kind != "refused":
                queued.append(submission)
            return replace(outcome, conflicts=tuple(conflicts), notes=branch.describe_edits())

        self._report_outcomes(predict_outcome, branches)

    def _update_results(
        self, get_result: Callable[[LocalBranch], _Result], branches: Iterable[LocalBranch]
    ) -> None:
        for branch in branches:
            self._results[branch] = _isolate_errors(get_result, branch)

    def _report_outcomes(
        self, get_outcome: Callable[[LocalBranch], Outcome], branches: Iterable[LocalBranch]
    ) -> list[Outcome]:
        outcomes = []
        for branch in branches:
            outcomes.append(_isolate_errors(get_outcome, branch))
            self._reporter.show_outcome(outcomes[-1], branch)
        return outcomes

    # Submitting

    def _submit_branches(self, branches: Sequence[LocalBranch], *, is_retry: bool = False) -> None:
        """Queue each of `branches`, or find the outcome that it has without being queued."""
        submitter = Submitter(
            self._trunk,
            self._store,
            self._options,
            self._reporter.show_status,
            self._reporter.write_hook_output,
            self._close_connection,
        )

        def prepare_submission(branch: LocalBranch) -> _Result:
            branch.refuse_missing_head()
            # Connecting starts the driver, and makes it delay a batch for this client.
            if branch is branches[0]:
                self._ensure_connection()
            if not is_retry:
                if outcome := self._find_rebased_outcome(branch.name, branch.head):
                    branch.move_to_landed_sha(outcome)
                branch.refuse_uncommitted_edits()
            return submitter.prepare_submission(branch, run_hook=not is_retry)

        self._update_results(prepare_submission, branches)
        self._update_results(self._queue_submission, branches)
        for branch in branches:
            if isinstance(submission := self._results[branch], Submission):
                conflicts = self._find_queued_conflicts(submission, submitter.tip)
                if self._options.no_wait:
                    queued = build_queued_outcome(submission, self._trunk.name)
                    self._results[branch] = replace(queued, conflicts=conflicts)
                elif conflicts:
                    self._reporter.show_conflicts(branch.name, conflicts)

    def _queue_submission(self, branch: LocalBranch) -> _Result:
        if isinstance(result := self._results[branch], Outcome):
            return result
        self._ensure_connection()
        if self._store.is_queued(result.id) or self._store.get_outcome(result.id):
            return result  # Another command submitted it.
        self._own_ids[branch] = result.id  # First, because an interrupt may follow the write.
        return self._store.add_submission(result)

    def _find_queued_conflicts(self, submission: Submission, tip: str) -> tuple[Conflict, ...]:
        with suppress(Exception):  # These are only a warning, which must not hide the outcome.
            recent = self._store.list_recent_submissions(_MAX_COMPARED_SUBMISSIONS)
            if earlier := [other for other in recent if other.id < submission.id]:
                self._close_connection()  # The batch does not wait for this.
                from batten_invoke.landing.candidates.conflicts import find_queued_conflicts

                return tuple(find_queued_conflicts(self._trunk, submission, tip, earlier))
        return ()

    def _finish_landing(self, branch: LocalBranch) -> Outcome:
        outcome = self._receive_outcome(branch)
        if outcome.kind == "queued":
            self._wake_driver()
        elif outcome.code in ("environment-incomplete", "environment-changed"):
            # This attempt captures the environment as it is now, under trunk's current policy.
            self._submit_branches([branch], is_retry=True)
            return self._receive_outcome(branch)
        return outcome

    # Withdrawing. The driver is woken to cancel the run and to notify the other clients.

    def _withdraw_branch(self, branch: LocalBranch) -> _Result:
        submission = self._store.request_withdrawal(branch.name)
        if result := submission or self._store.find_outcome(branch.name, branch.head):
            self._wake_driver()  # If it was killed, its successor releases the lease.
            return result
        branch.refuse_missing_head()
        raise InvalidRequestError(
            f"{branch.name} is not queued for {self._trunk.name}: nothing to withdraw.",
            code="not-queued",
        )

    def _withdraw_own_submission(self, branch: LocalBranch) -> _Result:
        """Withdraw `branch`. If it is another worktree's, only what this client queued for it."""
        own_id = None if branch.is_current else self._own_ids.get(branch, "")
        result = self._results.get(branch)
        if submission := self._store.request_withdrawal(branch.name, own_id):
            self._wake_driver()
            return submission
        if result and (isinstance(result, Outcome) or self._store.get_outcome(result.id)):
            return result
        if queued := [s for s in self._store.list_submissions() if s.branch == branch.name]:
            command = self._trunk.format_command("land", "--withdraw", "--branch", branch.name)
            note = f"Another command submitted it. To withdraw it, run: {command}"
            return replace(build_queued_outcome(queued[-1], self._trunk.name), notes=(note,))
        reason = f"{branch.name} was interrupted before it was queued."
        return Outcome("", branch.name, branch.head, "", "withdrawn", reason, code="withdrawn")

    # Waiting

    def _ensure_connection(self) -> socket.socket:
        if self._connection is None or self._connection.fileno() < 0:
            self._connection = connect_to_driver(self._trunk)
        return self._connection

    def _close_connection(self) -> None:
        if self._connection:
            self._connection.close()

    def _wake_driver(self) -> None:
        """Make a driver read the store. The one that this client connected to may have exited."""
        self._close_connection()
        self._ensure_connection().close()

    def _receive_outcome(self, branch: LocalBranch) -> Outcome:
        """Wait for the outcome of `branch`, move it if it landed, and add notes on it."""
        result = self._results[branch]
        outcome = result if isinstance(result, Outcome) else self._wait_for_outcome(branch, result)
        if not outcome.id:  # It was never submitted.
            return outcome
        notes = list(outcome.notes)
        rebased_outcome = outcome if outcome.was_rebased else None
        if outcome.was_already_on_trunk:
            rebased_outcome = self._find_rebased_outcome(branch.name, outcome.head)
        if rebased_outcome:
            notes += branch.move_to_landed_sha(rebased_outcome)
            notes += branch.copy_git_notes(rebased_outcome)
        if outcome.kind != "withdrawn":
            notes += branch.describe_untracked_files()
        # This comes last, so that the next client repeats a delivery that was interrupted.
        with suppress(OSError):
            if outcome.kind != "queued" and (stored := self._store.get_outcome(outcome.id)):
                self._store.mark_delivered(stored)
        return replace(outcome, notes=tuple(notes))

    def _wait_for_outcome(self, branch: LocalBranch, submission: Submission) -> Outcome:
        """Wait until `submission` leaves the queue, restarting the driver whenever it exits."""
        early_exit_count = 0
        semaphore = SlotSemaphore(self._trunk.clone, QueueConfig(submission.cap, submission.scope))
        with semaphore.delegate_slot():
            while self._store.is_queued(submission.id):
                if early_exit_count == _MAX_EARLY_EXITS:
                    raise UnavailableError(
                        f"{branch.name} is still queued, but the driver exited "
                        f"{early_exit_count} times in a row. "
                        f"See {get_driver_log(self._trunk.clone)}, then run: {branch.land_command}",
                        code="driver-failed",
                    )
                start_time = time.monotonic()
                self._show_status_updates(branch, submission)
                is_early_exit = time.monotonic() - start_time < _EARLY_EXIT_SECONDS
                early_exit_count = early_exit_count + 1 if is_early_exit else 0
        if outcome := self._store.get_outcome(submission.id):
            return outcome
        cause = " ".join(self._store.problems.values()) or "Its record is missing."
        reason = f"No verdict on {branch.name}. {cause}"
        return submission.create_outcome("no-verdict", reason, "retry", code="corrupt-record")

    def _show_status_updates(self, branch: LocalBranch, submission: Submission) -> None:
        for message in read_status_updates(self._ensure_connection(), submission.id):
            status = decode_record(SubmissionStatus, message, "The driver's status message")
            if status.stalled:
                self._close_connection()
                raise UnavailableError(
                    f"{branch.name} is still queued, and may yet land. {status.step}\n"
                    f"For its outcome, run: {branch.land_command}",
                    code="driver-stalled",
                )
            self._reporter.show_status(status)

    def _find_rebased_outcome(self, name: str, head: str) -> Outcome | None:
        """Return the outcome that landed `head` under another SHA that is still on trunk."""
        for outcome in reversed(self._store.list_outcomes(_MAX_SEARCHED_OUTCOMES, name)):
            if outcome.was_rebased and outcome.head == head:
                return outcome if is_on_trunk(self._trunk, outcome.sha) else None
        return None


def _isolate_errors(
    function: Callable[[LocalBranch], ResultT], branch: LocalBranch
) -> ResultT | Outcome:
    try:
        return function(branch)
    except Exception as error:
        return build_exception_outcome(error, branch.name, branch.head)
