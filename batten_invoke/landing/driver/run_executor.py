"""Executing runs, each in a worker thread that reports to the main thread through one queue."""

import time
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass, replace
from queue import SimpleQueue
from threading import Event, Thread

from batten_invoke.checkouts.local_runner import LocalRunner
from batten_invoke.checkouts.teardown_worker import TeardownWorker
from batten_invoke.config import Config, QueueConfig
from batten_invoke.errors import BattenError, InvalidRequestError
from batten_invoke.events import Journal
from batten_invoke.gate.runner import GateRunner, RunRequest, RunResult, Verdict
from batten_invoke.git.trunk import Trunk
from batten_invoke.landing.journal_events import RunFinished, RunSkipped, RunStarted
from batten_invoke.landing.submission import Submission
from batten_invoke.messages import truncate_text
from batten_invoke.planner.model import SubmissionIds
from batten_invoke.slots.semaphore import SlotSemaphore


class RunnerRegistry:
    """The GateRunner for each policy."""

    def __init__(
        self, trunk: Trunk, teardown_worker: TeardownWorker, local_runner: GateRunner | None
    ) -> None:
        self.queue_config = QueueConfig()  # The cap that local runs obey.
        self._trunk = trunk
        self._local = local_runner or LocalRunner(
            trunk, teardown_worker, lambda: SlotSemaphore(trunk.clone, self.queue_config)
        )
        self._ci_runners: dict[Config, GateRunner] = {}

    def load_runner(self, policy: Config) -> GateRunner:
        if policy.checks is None:
            return self._local
        if policy not in self._ci_runners:
            from batten_invoke.forge.pull_request_runner import PullRequestRunner
            from batten_invoke.forge.try_branch_runner import TryBranchRunner

            is_pull_request = policy.checks.via == "pull-request"
            runner_type = PullRequestRunner if is_pull_request else TryBranchRunner
            self._ci_runners[policy] = runner_type(self._trunk, policy.checks, policy.land.timeout)
        return self._ci_runners[policy]

    def clean_up_forges(self, queued: Collection[Submission]) -> None:
        """Revert what the loaded runners changed on the forge for branches not in `queued`."""
        for runner in self._ci_runners.values():
            runner.clean_up_forge({submission.branch for submission in queued})


@dataclass(frozen=True)
class ProgressReport:
    """A run has started, has reached another `step`, or has the `failure` so far."""

    number: int
    start_time: float
    log: str | None
    step: str
    failure: RunResult | None


@dataclass(frozen=True)
class ExitReport:
    number: int
    result: RunResult | Exception  # An exception is no evidence, and the main thread handles it.


class RunExecutor:
    def __init__(self, trunk: Trunk, on_report: Callable[[], None]) -> None:
        self._trunk_name = trunk.name
        self._journal = Journal.in_directory(trunk.clone.data_directory)
        self._on_report = on_report
        self._reports: SimpleQueue[ProgressReport | ExitReport] = SimpleQueue()
        self._stop_events: dict[int, Event] = {}  # By run number, until its ExitReport is taken.

    @property
    def is_cancelling(self) -> bool:
        """Whether a cancelled run still holds its slot, checkout or CI run."""
        return any(stop.is_set() for stop in self._stop_events.values())

    def start_run(
        self, number: int, runner: GateRunner, request: RunRequest, ids: SubmissionIds
    ) -> None:
        stop = self._stop_events[number] = Event()
        arguments = (number, runner, request, ids, stop)
        Thread(target=self._execute_run, args=arguments, name=request.name, daemon=True).start()

    def cancel_runs(self, numbers: Iterable[int]) -> None:
        """Ask the runs `numbers` to stop, without waiting. They produce no more reports."""
        for number in numbers:
            if stop := self._stop_events.get(number):
                stop.set()

    def wait_for_exit(self) -> None:
        """Block until every run has ended. All of them must have been cancelled."""
        while self._stop_events:
            self._take_report()

    def take_reports(self) -> list[ProgressReport | ExitReport]:
        return list(filter(None, [self._take_report() for _ in range(self._reports.qsize())]))

    def _take_report(self) -> ProgressReport | ExitReport | None:
        report = self._reports.get()
        stop = self._stop_events[report.number]
        if isinstance(report, ExitReport):
            del self._stop_events[report.number]
        return None if stop.is_set() else report

    def _execute_run(
        self, number: int, runner: GateRunner, request: RunRequest, ids: SubmissionIds, stop: Event
    ) -> None:
        journal = _RunJournal(self._journal, self._trunk_name, request, ids)

        def report_progress(
            log: str | None, step: str = "", failure: RunResult | None = None
        ) -> None:
            journal.record_progress(log, step, failure)
            self._send_report(ProgressReport(number, journal.start_time, log, step, failure))

        result, error = RunResult(Verdict.NONE), None
        try:
            result = runner.run_gate(request, stop, report_progress)
        except (BattenError, OSError) as failure:
            code = failure.code if isinstance(failure, InvalidRequestError) else ""
            result = RunResult(Verdict.NONE, str(failure), log=journal.log, refusal_code=code)
        except Exception as failure:
            error = failure
        journal.record_exit(result, was_stopped=stop.is_set())
        self._send_report(ExitReport(number, error or result))

    def _send_report(self, report: ProgressReport | ExitReport) -> None:
        self._reports.put(report)
        self._on_report()


class _RunJournal:
    """Appends the events of the run `request`, which tests the submissions `ids`."""

    def __init__(
        self, journal: Journal, trunk_name: str, request: RunRequest, ids: SubmissionIds
    ) -> None:
        self.start_time = 0.0  # Zero until the run has started.
        self.log: str | None = None
        self._journal, self._request = journal, request
        self._identity = (trunk_name, request.name, bool(request.selected_test_ids))
        self._ids = ids[-1:] if request.selected_test_ids and not request.is_early else ids
        self._partial_result: RunResult | None = None

    def record_progress(self, log: str | None, step: str, failure: RunResult | None) -> None:
        self._partial_result = failure or self._partial_result
        if self.start_time and step and log == self.log:
            return
        self.start_time, self.log, request = time.time(), log, self._request
        count = len(request.members)
        event = RunStarted(*self._identity, request.sha, count, self._ids, log, request.is_early)
        self._journal.append_event(event)

    def record_exit(self, result: RunResult, *, was_stopped: bool) -> None:
        if not self.start_time:
            if result.verdict is Verdict.PASSED and result.cached_steps:
                sha, steps = self._request.sha, result.cached_steps
                self._journal.append_event(RunSkipped(*self._identity, sha, steps, self._ids))
            return
        if was_stopped and (failure := self._partial_result):
            result = replace(failure, seconds=result.seconds, step_seconds=result.step_seconds)
        was_cancelled = was_stopped and not self._partial_result
        event = RunFinished(
            *self._identity,
            verdict="cancelled" if was_cancelled else result.verdict.value,
            seconds=round(result.seconds, 3),
            has_failure_ids=bool(result.selectors),
            failed_step="" if was_cancelled else result.step,
            step_seconds={name: round(seconds, 3) for name, seconds in result.step_seconds.items()},
            cached_steps=result.cached_steps,
            is_provisional=result.is_provisional,
            reason="" if was_cancelled else truncate_text(result.reason, 200),
            failures=tuple(truncate_text(id, 200) for id in result.failures[:3]),
        )
        self._journal.append_event(event)
