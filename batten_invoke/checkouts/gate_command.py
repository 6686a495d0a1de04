"""Running a policy's setup and steps in a prepared checkout, and deriving each verdict."""

import math
import signal
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from threading import Event, Thread

from batten_invoke.checkouts.execution import CommandContext
from batten_invoke.checkouts.provisioning import PreparedCheckout, get_support_directory
from batten_invoke.checkouts.run_logs import (
    append_log_note,
    get_log_size,
    mark_log_failed,
    read_command_output,
    read_log_tail,
)
from batten_invoke.config import Config
from batten_invoke.filesystem import is_disk_full
from batten_invoke.gate.output_tail import format_output_tail
from batten_invoke.gate.runner import RunResult, StartCallback, Verdict
from batten_invoke.gate.steps import SelectedStep, build_selectors
from batten_invoke.gate.suite_history import TestHistory
from batten_invoke.gate.test_runners.concurrency import limit_workers
from batten_invoke.gate.test_runners.session import TestReport, TestSession
from batten_invoke.process import ProcessResult

NO_VERDICT_EXIT_STATUS = 75
_MIN_POLL_SECONDS = 0.25  # How often a running step is checked for failed tests.
_POLL_COST_RATIO = 50  # The interval is at least this multiple of the time that a check takes.
# As subprocess reports these signals, and as sh does.
_KILLED_EXIT_STATUSES = {
    status for number in (signal.SIGKILL, signal.SIGTERM) for status in (-number, 128 + number)
}


@dataclass(frozen=True)
class GateCommands:
    """Runs the commands of `policy` in `context`, with `variables` added to its environment."""

    prepared: PreparedCheckout
    policy: Config
    context: CommandContext
    variables: Mapping[str, str]
    cap: int  # How many runs share the machine's cores. 0 for no limit.
    provisional_deadline: float = math.inf  # In monotonic seconds.
    on_progress: StartCallback | None = None  # Receives the failures of a step that is running.

    def run_setup(self) -> RunResult:
        if not (setup := self.policy.checkout.setup):
            return RunResult(Verdict.PASSED)
        offset = get_log_size(self.prepared.log)
        process = replace(self._run_command(setup, self._build_environment()), in_setup=True)
        return self._build_result(process, offset, TestReport(), setup)

    def run_step(self, step: SelectedStep) -> RunResult:
        """Run `step`. Raises InvalidRequestError if it used a worktree's code."""
        log, name = self.prepared.log, step.config.name
        if self.policy.step:
            append_log_note(log, f"step {name}")
        session = TestSession(
            self.prepared.directory,
            get_support_directory(self.prepared.entry),
            step.command,
            self._build_environment(),
            step.test_ids,
            step.config.junit,
        )
        offset, start_time = get_log_size(log), time.monotonic()
        with self._watch_failures(step, session, offset):
            process = self._run_command(session.command, session.env)
        seconds = time.monotonic() - start_time
        report = TestReport()
        if process.exit_status is not None:
            report = session.read_report(log, offset, process.exit_status)
        self.prepared.isolation.raise_if_bypassed()
        result = self._build_result(process, offset, report, step.config.command)
        result = replace(result, step_seconds={name: seconds})
        if result.verdict is Verdict.FAILED:
            selectors = build_selectors(self.policy, name, _list_selectable_tests(step, report))
            return replace(result, step=name, step_selectors=selectors)
        if result.verdict is Verdict.NONE:
            return replace(result, step=name)
        if not step.test_ids:
            self._record_durations(name, session.read_durations(seconds), seconds)
        elif not report.is_conclusive:
            reason = "the probe may have skipped a selected test"
            return replace(result, verdict=Verdict.NONE, reason=reason, step=name)
        return result

    @contextmanager
    def _watch_failures(
        self, step: SelectedStep, session: TestSession, offset: int
    ) -> Iterator[None]:
        """During the block, report the failed tests of `session` whenever there are more."""
        has_ended = Event()

        def poll_failures() -> None:
            interval, reported_count = _MIN_POLL_SECONDS, 0
            while self.on_progress and not has_ended.wait(interval):
                start_time = time.thread_time()
                with suppress(OSError):
                    report = session.read_failures(self.prepared.log, offset)
                    if len(_list_selectable_tests(step, report)) > reported_count:
                        reported_count = len(report.failures)
                        mark_log_failed(self.prepared.log)
                        failure = self._build_partial_result(step, report)
                        self.on_progress(failure.log, step.config.name, failure)
                cost = time.thread_time() - start_time
                interval = max(_MIN_POLL_SECONDS, _POLL_COST_RATIO * cost)

        thread = Thread(target=poll_failures, daemon=True)
        thread.start()
        try:
            yield
        finally:
            has_ended.set()
            thread.join()

    def _build_partial_result(self, step: SelectedStep, report: TestReport) -> RunResult:
        return RunResult(
            Verdict.FAILED,
            "stopped at a failed test",
            report.failures,
            str(self.prepared.log),
            tail=report.excerpt,
            step=step.config.name,
            step_selectors=build_selectors(self.policy, step.config.name, report.failures),
        )

    def _record_durations(self, name: str, durations: Mapping[str, float], seconds: float) -> None:
        if durations:
            selectors = build_selectors(self.policy, name, list(durations))
            TestHistory(self.prepared.entry.clone.state_directory).record_durations(
                name,
                dict(zip(selectors, durations.values(), strict=True)),
                overhead_seconds=seconds - sum(durations.values()),
            )

    def _build_environment(self) -> dict[str, str]:
        env = {**self.context.env, **self.variables}
        return limit_workers(env, self.cap, self.prepared.directory)

    def _run_command(self, command: str, env: Mapping[str, str]) -> ProcessResult:
        remaining = max(0, round(self.provisional_deadline - time.monotonic(), 1))
        timeout = min(self.policy.land.timeout, remaining)
        return replace(self.context, env=env).run_command(command, timeout)

    def _build_result(
        self, process: ProcessResult, offset: int, report: TestReport, command: str
    ) -> RunResult:
        """Derive the verdict of `command`, whose output starts at `offset` in the log."""
        log, directory, reason = self.prepared.log, self.prepared.directory, process.format_reason()
        if process.exit_status == 0:
            return RunResult(Verdict.PASSED, log=str(log))
        if report.has_passed_selection and process.exit_status != NO_VERDICT_EXIT_STATUS:
            return RunResult(Verdict.PASSED, log=str(log))
        if process.stopped:
            return RunResult(Verdict.NONE, reason, log=str(log))
        mark_log_failed(log)
        tail = report.excerpt or format_output_tail(
            read_command_output(log, offset), str(directory), find_error=not process.timed_out
        )
        result = RunResult(Verdict.NONE, reason, log=str(log), tail=tail)
        scratch_directory = Path(self.prepared.entry.checkout.scratch_directory)
        if is_disk_full([log, directory, scratch_directory], read_log_tail(log)):
            return replace(result, reason=f"{reason}, and the disk is full")
        append_log_note(log, reason)
        if process.exit_status == NO_VERDICT_EXIT_STATUS:
            return result
        rerun_command = report.rerun_command or command
        is_provisional = process.timed_out and process.timeout < self.policy.land.timeout
        return replace(
            result,
            verdict=Verdict.FAILED,
            failures=report.failures,
            killed=process.exit_status in _KILLED_EXIT_STATUSES,
            # Only `inv verify` provides our variables in a worktree.
            rerun_command="" if "BATTEN_" in rerun_command else rerun_command,
            timed_out=process.timed_out and not is_provisional,
            is_provisional=is_provisional,
        )


def _list_selectable_tests(step: SelectedStep, report: TestReport) -> tuple[str, ...]:
    """Return the failed tests of `report`, if a probe of `step` can run just those."""
    return report.failures if report.is_selectable or step.config.probe else ()
