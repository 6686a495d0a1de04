"""Wait for a commit's checks, and trigger CI again when a run ends without a verdict."""

import re
import time
from collections.abc import Callable
from contextlib import suppress
from threading import Event

from batten_invoke.errors import InvalidRequestError, UnavailableError
from batten_invoke.forge.check_status import (
    Check,
    CheckReport,
    CheckState,
    CheckSummary,
    evaluate_checks,
    find_skipped_checks,
)
from batten_invoke.forge.interface import Forge
from batten_invoke.forge.transport import schedule_polls
from batten_invoke.gate.runner import RunRequest, RunResult, SubmissionError, Verdict
from batten_invoke.git.trunk import Trunk
from batten_invoke.messages import format_count, format_duration, format_list

_MAX_ATTEMPTS = 3
_TAIL_LINE_COUNT = 40
_MAX_TAIL_LENGTH = 4000
_LOG_TIMESTAMP = re.compile(r"^\d{4}-\d\d-\d\dT[\d:.]+Z ?", re.MULTILINE)
_SKIP_INSTRUCTION = re.compile(
    r"\[(skip ci|ci skip|no ci|skip actions|actions skip)\]|^skip-checks: ?true$",
    re.IGNORECASE | re.MULTILINE,
)
_ANSI_COLOR = re.compile(r"\x1b\[[0-9;]*m")


def _extract_log_tail(log: str) -> str:
    """Return the last lines of a job's `log` up to its last error, without timestamps."""
    lines = _ANSI_COLOR.sub("", _LOG_TIMESTAMP.sub("", log)).rstrip().splitlines()
    error_ends = [index + 1 for index, line in enumerate(lines) if line.startswith("##[error]")]
    end = max(error_ends, default=len(lines))
    return "\n".join(lines[:end][-_TAIL_LINE_COUNT:])[-_MAX_TAIL_LENGTH:]


def find_skip_instruction(trunk: Trunk, sha: str) -> str | None:
    """Return the text in the message of `sha` that tells CI to start no run."""
    match = _SKIP_INSTRUCTION.search(trunk.git("cat-file", "commit", sha))
    return match[0] if match else None


class CheckPoller:
    """Polls the required checks of `request` for `timeout` seconds, or until `stop` is set."""

    def __init__(self, forge: Forge, request: RunRequest, stop: Event, timeout: float) -> None:
        configs = [policy.checks for policy in request.policies if policy.checks]
        self.forge = forge
        self.request = request
        self.sha = request.sha
        self.required = forge.get_required_checks(*configs or [forge.config])
        self.stop = stop
        self.timeout = timeout
        self.attempt_count = 0
        self.ignored = CheckReport()  # The checks and runs that must not count.
        self._before_trigger = CheckReport()
        self._started_at = time.monotonic()
        self._execution_starts: dict[Check, float] = {}
        self.fetch_summary()

    def fetch_summary(self) -> CheckSummary:
        """Update `report` and `summary` from the forge."""
        self.report = self.forge.fetch_check_report(self.sha) - self.ignored
        self.summary = evaluate_checks(self.report, self.required)
        self._execution_starts = {
            check: self._execution_starts.get(check, time.monotonic())
            for check in self.report.filter_checks(self.required)
            if check.is_executing
        }
        return self.summary

    def start_attempt(self, trigger: Callable[[], None]) -> None:
        """Call `trigger`. Any check that is not in `report` by then counts as its result."""
        trigger()
        self.attempt_count += 1
        self._before_trigger = self.report

    def wait_for_result(self, trigger: Callable[[], None]) -> RunResult:
        """Wait for a verdict, calling `trigger` whenever no run is in progress.

        Raises InvalidRequestError or SubmissionError if another attempt would change nothing.
        """
        delay, changed_at = None, time.monotonic()
        deadline = changed_at + self.timeout
        # A job that is executing gets the whole timeout, whatever time it spent in CI's queue.
        for _ in schedule_polls(self.stop, 2 * self.timeout):
            if self.fetch_summary().verdict is not Verdict.NONE:
                return self.build_result()
            now = time.monotonic()
            for check, started_at in self._execution_starts.items():
                if now - started_at >= self.timeout:
                    reason = f"{check.name}: {self._describe_timeout()}"
                    return self._build_failure(reason, check.url, check)
            if now >= deadline and not self._execution_starts:
                break
            previous_delay, delay = delay, self._compute_retry_delay()
            if delay != previous_delay:
                changed_at = now
            if now - changed_at >= delay:
                self._raise_if_permanent()
                if self.attempt_count == _MAX_ATTEMPTS:
                    attempts = format_count(self.attempt_count, "attempt")
                    return self.build_result(f"CI gave no verdict in {attempts}")
                self.start_attempt(trigger)
                delay = None
        return self.build_result(
            "stopped" if self.stop.is_set() else f"CI {self._describe_timeout()}"
        )

    def wait_until(self, condition: Callable[[], object], timeout: float) -> bool:
        """Poll until `condition` is true, triggering nothing. Return False after `timeout`."""
        return any(self.fetch_summary() and condition() for _ in schedule_polls(self.stop, timeout))

    def wait_while_running(self, timeout: float) -> None:
        self.wait_until(lambda: self.summary.state is not CheckState.RUNNING, timeout)

    def build_result(self, problem: str = "") -> RunResult:
        """Return the result of the last poll, or no verdict if there is a `problem`."""
        summary, seconds = self.summary, time.monotonic() - self._started_at
        if summary.verdict is Verdict.FAILED:
            return self._build_failure(summary.reason, summary.url, summary.checks[0].failed_job)
        if summary.verdict is Verdict.PASSED and not problem:
            return RunResult(Verdict.PASSED, log=summary.url, seconds=seconds)
        reason = f"{problem}; {summary.reason}" if problem else summary.reason
        return RunResult(Verdict.NONE, reason, log=summary.url, seconds=seconds)

    def _build_failure(self, reason: str, url: str | None, job: Check | None) -> RunResult:
        seconds, log = time.monotonic() - self._started_at, ""
        if job:
            with suppress(UnavailableError):  # The verdict does not depend on the log.
                log = self.forge.read_job_log(self.sha, job)
        tail = _extract_log_tail(log or (job.description if job else ""))
        return RunResult(Verdict.FAILED, reason, log=url, seconds=seconds, tail=tail)

    def _describe_timeout(self) -> str:
        return f"timed out after {format_duration(self.timeout)} (land.timeout)"

    def _compute_retry_delay(self) -> float:
        """Return how long the checks may stay in their current state before we trigger a run."""
        state, start_timeout = self.summary.state, self.forge.config.patience
        if state is CheckState.RUNNING:
            return float("inf")
        if not self.attempt_count:
            # A run for the author's own push may be about to appear.
            return 0 if state is CheckState.INCONCLUSIVE else start_timeout / 10
        # A skipped check may be the draft's, so the real run gets the whole timeout to appear.
        created = evaluate_checks(self.report - self._before_trigger, self.required).checks
        has_run_ended = state is CheckState.INCONCLUSIVE and any(
            check.state is CheckState.INCONCLUSIVE and not check.is_skipped for check in created
        )
        return start_timeout / 10 if has_run_ended else start_timeout

    def _raise_if_permanent(self) -> None:
        """Raise if the last attempt gave no verdict for a reason that the next would share."""
        if not self.attempt_count:
            return
        created = self.report - self._before_trigger
        if names := find_skipped_checks(created, self.required):
            raise InvalidRequestError(
                f"CI skipped the required check {format_list(names)} on {self.sha[:7]}, and a "
                "skipped check is not a pass. Make the job's `if:` true for this event, or "
                "require a job that always runs.",
                code="check-skipped",
            )
        if created.runs or created.filter_checks(self.required):
            return
        members = self.request.members
        if members and (instruction := find_skip_instruction(self.forge.trunk, self.sha)):
            raise SubmissionError(
                members[-1].branch,
                f"CI did not run, because the last commit message of {members[-1].branch} "
                f"contains {instruction}. In a worktree of that branch, run: git commit --amend",
            )
        if cause := self.forge.explain_missing_run():
            message = f"CI started no run for {self.sha[:7]}. {cause}"
            raise InvalidRequestError(message, code="ci-not-triggered")
