"""Derive a commit's verdict from its checks. Pure, and independent of the checks' order."""

import re
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field
from enum import StrEnum
from fnmatch import fnmatchcase

from batten_invoke.errors import InvalidRequestError
from batten_invoke.gate.runner import Verdict
from batten_invoke.messages import format_list

_PASSING_CONCLUSIONS = ("success", "neutral")
_FAILING_CONCLUSIONS = ("failure", "error", "timed_out")


class CheckState(StrEnum):
    """In order of precedence: a commit has the first state that any required check has."""

    FAILED = "failed"
    RUNNING = "running"
    MISSING = "missing"
    INCONCLUSIVE = "void"  # Finished without passing or failing, so only another run can decide.
    PASSED = "passed"


@dataclass(frozen=True)
class Check:
    """One run of one job, or one commit status. Times are epoch seconds, or 0 if unknown."""

    name: str
    id: int
    conclusion: str | None  # None until it finishes.
    started_at: float = 0
    ended_at: float = 0
    is_status: bool = False
    is_executing: bool = False  # A runner is known to be executing it. False while it is queued.
    suite_id: int | None = None  # Shared by the jobs of one workflow run.
    app_id: int | None = None
    job_name: str = ""  # Set if `name` also contains the workflow and the event, as on Gitea.
    workflow: str = ""
    event: str = ""
    url: str | None = None
    description: str = ""

    @property
    def job_key(self) -> tuple[bool, str, str]:
        """Identifies the job across its runs. A check run and a status are separate jobs."""
        return self.is_status, self.workflow, self.job_name or self.name


@dataclass(frozen=True)
class RequiredCheck:
    name: str
    app_id: int | None = None  # If set, only this app's checks count.
    is_pattern: bool = False

    def matches_name(self, name: str) -> bool:
        return name == self.name or (self.is_pattern and fnmatchcase(name, self.name))

    def matches_check(self, check: Check) -> bool:
        has_name = self.matches_name(check.name) or self.name == check.job_name
        return has_name and self.app_id in (None, check.app_id)


@dataclass(frozen=True)
class WorkflowRun:
    """One run of a workflow. A job appears as a check only once its dependencies finish."""

    id: int
    suite_id: int | None
    workflow: str
    conclusion: str | None  # None until it finishes.
    started_at: float = 0
    branch: str | None = None
    event: str = ""


@dataclass(frozen=True)
class CheckReport:
    """Everything that the forge reports about one commit."""

    checks: frozenset[Check] = frozenset()
    runs: frozenset[WorkflowRun] = frozenset()

    def __sub__(self, earlier: "CheckReport") -> "CheckReport":
        """Return the checks and runs that were created after the report `earlier`."""
        check_ids = {(check.is_status, check.id) for check in earlier.checks}
        run_ids = {run.id for run in earlier.runs}
        return CheckReport(
            frozenset(c for c in self.checks if (c.is_status, c.id) not in check_ids),
            frozenset(run for run in self.runs if run.id not in run_ids),
        )

    def filter_checks(self, required: Collection[RequiredCheck]) -> list[Check]:
        return [c for c in self.checks if any(each.matches_check(c) for each in required)]


@dataclass(frozen=True)
class CheckResult:
    name: str
    state: CheckState
    detail: str
    url: str | None = None
    is_skipped: bool = False  # And not because another job failed.
    failed_job: Check | None = field(default=None, compare=False)  # Its log shows the cause.


@dataclass(frozen=True)
class CheckSummary:
    checks: tuple[CheckResult, ...]  # Sorted by CheckState's precedence, and never empty.

    @property
    def state(self) -> CheckState:
        return self.checks[0].state

    @property
    def verdict(self) -> Verdict:
        verdicts = {CheckState.PASSED: Verdict.PASSED, CheckState.FAILED: Verdict.FAILED}
        return verdicts.get(self.state, Verdict.NONE)

    @property
    def reason(self) -> str:
        return format_list([f"{c.name}: {c.detail}" for c in self.checks if c.state is self.state])

    @property
    def url(self) -> str | None:
        return next((c.url for c in self.checks if c.url and c.state is self.state), None)


def evaluate_checks(report: CheckReport, required: Collection[RequiredCheck]) -> CheckSummary:
    """Return the state of each `required` check in `report`."""
    validate_required_checks(required)
    results = {result for each in required for result in _evaluate_requirement(each, report)}
    states = list(CheckState)
    return CheckSummary(
        tuple(sorted(results, key=lambda r: (states.index(r.state), r.name, r.detail, r.url or "")))
    )


def validate_required_checks(required: Collection[RequiredCheck]) -> None:
    if not required:
        raise InvalidRequestError(
            "No check is required, so no commit could fail. Require one in the forge's "
            'branch protection, or under [checks] in batten.toml add: required = ["NAME"]',
            code="no-required-checks",
        )


def find_skipped_checks(report: CheckReport, required: Collection[RequiredCheck]) -> list[str]:
    """Return the `required` checks that their own `if:` skipped, which a new run would skip too."""
    if "cancelled" in [c.conclusion for c in report.checks] + [r.conclusion for r in report.runs]:
        return []
    results = evaluate_checks(report, required).checks
    return [result.name for result in results if result.is_skipped]


def convert_status_state(state: str, description: str) -> str | None:
    """Return the conclusion of a commit status.

    Statuses have no state for a cancellation, so CI systems report a failure that says so.
    """
    if state in _FAILING_CONCLUSIONS and re.search(r"(?i)\b(cancell?ed|aborted)\b", description):
        return "cancelled"
    return None if state == "pending" else state


def _evaluate_requirement(required: RequiredCheck, report: CheckReport) -> list[CheckResult]:
    if not (latest := _select_latest(report.filter_checks([required]))):
        if None in [c.conclusion for c in report.checks] + [r.conclusion for r in report.runs]:
            return [CheckResult(required.name, CheckState.RUNNING, "not started yet")]
        by_app = f" by app {required.app_id}" if required.app_id else ""
        is_from_other_app = any(required.matches_name(check.name) for check in report.checks)
        detail = "not reported" + by_app * is_from_other_app
        return [CheckResult(required.name, CheckState.MISSING, detail)]
    results = [(check.job_key, _evaluate_check(check, report)) for check in latest]
    # A job that a draft's event skipped is still decided by its run for a push.
    decided = {job for job, result in results if result.state is not CheckState.INCONCLUSIVE}
    return [
        result
        for job, result in results
        if result.state is not CheckState.INCONCLUSIVE or job not in decided
    ]


def _evaluate_check(check: Check, report: CheckReport) -> CheckResult:
    if check.conclusion is None:
        return CheckResult(check.name, CheckState.RUNNING, "running", check.url)
    if _is_being_rerun(check, report.runs):
        return CheckResult(check.name, CheckState.RUNNING, "its workflow is running again")
    detail = _format_conclusion(check)
    if check.conclusion in _PASSING_CONCLUSIONS:
        return CheckResult(check.name, CheckState.PASSED, detail, check.url)
    if job := _find_failed_job(check, report.checks):
        if job is not check:
            detail += f" ({job.name}: {_format_conclusion(job)})"
        return CheckResult(check.name, CheckState.FAILED, detail, job.url, failed_job=job)
    if check.conclusion in _FAILING_CONCLUSIONS:
        detail = "failed because its dependencies were cancelled"
    is_skipped = check.conclusion == "skipped"
    return CheckResult(check.name, CheckState.INCONCLUSIVE, detail, check.url, is_skipped)


def _format_conclusion(check: Check) -> str:
    return str(check.conclusion).replace("_", " ")


def _is_being_rerun(check: Check, runs: Collection[WorkflowRun]) -> bool:
    """Return whether another run of the workflow of `check`, or a new attempt, is in progress."""
    workflows = {run.workflow for run in runs if check.suite_id and run.suite_id == check.suite_id}
    return any(
        run.suite_id != check.suite_id or run.started_at > check.ended_at
        for run in runs
        if run.workflow in workflows and run.conclusion is None
    )


def _find_failed_job(check: Check, checks: Collection[Check]) -> Check | None:
    """Return the job whose failure made `check` fail or be skipped, which may be `check` itself.

    A job that failed but started after a cancellation in its suite is a fan-in job that reports
    the cancellation. When one failure cancels the rest of a matrix, the failed job started first.
    """
    is_failed = check.conclusion in _FAILING_CONCLUSIONS
    if not (is_failed or check.conclusion == "skipped"):
        return None
    suite = [job for job in checks if check.suite_id and job.suite_id == check.suite_id]
    jobs = _select_latest(suite or [check])
    cancellation_times = [job.ended_at for job in jobs if job.conclusion == "cancelled"]
    cancelled_at = min(cancellation_times, default=float("inf"))
    failures = [
        job
        for job in jobs
        if job.conclusion in _FAILING_CONCLUSIONS and job.started_at < cancelled_at
    ]
    # The forge does not report `needs`, so a dependency is a job that ended before this one began.
    began_at = check.started_at if is_failed else check.ended_at
    dependencies = [job for job in failures if job.ended_at <= began_at]
    return min(dependencies, key=_get_recency, default=check if is_failed and failures else None)


def _select_latest(checks: Iterable[Check]) -> Collection[Check]:
    """Return each job's latest check for each event."""
    return {(c.job_key, c.event): c for c in sorted(checks, key=_get_recency)}.values()


def _get_recency(check: Check) -> tuple[bool, float, float, int, bool]:
    # The end time comes first, because a skipped duplicate can start just after the real run.
    return check.conclusion is None, check.ended_at, check.started_at, check.id, check.is_status
