"""Turning run results into outcomes and messages for authors. Pure."""

from msgspec.structs import replace

from batten_invoke.errors import BattenError, InvalidRequestError
from batten_invoke.gate.runner import RunResult, Verdict
from batten_invoke.gate.steps import GATE_STEP_NAME
from batten_invoke.landing.submission import Outcome, Submission
from batten_invoke.messages import format_count, format_list, truncate_text

MAX_REPORTED_FAILURES = 50


def build_landed_outcome(
    submission: Submission, trunk: str, sha: str, *, is_empty: bool
) -> Outcome:
    """Return the outcome of landing at `sha`. `is_empty` means that trunk had all of it already."""
    verb, code = ("is already", "already-landed") if is_empty else ("landed", "landed")
    reason = f"{submission.branch} {verb} on {trunk} ({sha[:7]})."
    outcome = submission.create_outcome("landed", reason, code=code)
    return replace(outcome, sha=sha, was_already_on_trunk=is_empty)


def build_retry_outcome(submission: Submission, cause: str, code: str) -> Outcome:
    reason = f"No verdict on {submission.branch}. {cause}"
    return submission.create_outcome("no-verdict", reason, "retry", code=code)


def build_error_outcome(submission: Submission, error: BattenError | OSError) -> Outcome:
    if isinstance(error, InvalidRequestError):
        return submission.create_outcome("refused", str(error), error.remediation, code=error.code)
    return build_retry_outcome(submission, str(error), getattr(error, "code", "os-error"))


def build_blamed_outcome(
    submission: Submission, trunk: str, result: RunResult, *, adds_flaky_test: bool
) -> Outcome:
    cause = "adds a flaky test, which failed and then passed" if adds_flaky_test else "fails"
    reason = f"{submission.branch} {cause} on {trunk}: {_format_failure(result)}."
    return _attach_evidence(
        submission.create_outcome("blamed", reason, "fix", code="blamed"), result
    )


def build_refused_outcome(submission: Submission, result: RunResult) -> Outcome:
    """Return the outcome for a `result` that has a `refusal_code`."""
    outcome = submission.create_outcome("refused", result.reason, code=result.refusal_code)
    return _attach_evidence(outcome, result)


def build_undecided_outcome(
    submission: Submission, trunk: str, result: RunResult, *, is_baseline: bool
) -> Outcome:
    """Return the outcome for a `result` that neither lands nor blames `submission`."""
    if result.refusal_code:
        return build_refused_outcome(submission, result)
    if result.verdict is not Verdict.FAILED:
        cause, code = "the gate gave none", "gate-inconclusive"
    elif is_baseline:
        cause, code = f"{trunk} fails without it", "trunk-failing"
    else:
        cause, code = "a run failed, but nothing shows that it is to blame", "unconfirmed-failure"
    reason = f"No verdict on {submission.branch}, because {cause}: {_format_failure(result)}."
    return _attach_evidence(
        submission.create_outcome("no-verdict", reason, "retry", code=code), result
    )


def build_unverified_outcome(submission: Submission, result: RunResult) -> Outcome:
    """Return the outcome for a local gate that did not pass. It had no baseline, so no blame."""
    reason = f"{submission.branch} did not pass the local gate: {_format_failure(result)}."
    if result.verdict is Verdict.FAILED:
        outcome = submission.create_outcome("refused", reason, "fix", code="verification-failed")
    else:
        outcome = submission.create_outcome("no-verdict", reason, "retry", code="gate-inconclusive")
    return _attach_evidence(outcome, result)


def format_unconfirmed_failure(result: RunResult, change_count: int) -> str:
    others = f"with {format_count(change_count - 1, 'other')}" if change_count > 1 else "alone"
    failure = f"{_format_failure(result)}.{_format_log(result)}"
    return f"Unconfirmed: a run of this change {others} failed: {failure}"


def format_flake(result: RunResult) -> str:
    return f"Flaky: {_format_failure(result)}, in a run that then passed.{_format_log(result)}"


def _format_failure(result: RunResult) -> str:
    test_ids = format_list([truncate_text(id, 200) for id in result.failures])
    step = f"step {result.step}: " if result.step not in ("", GATE_STEP_NAME) else ""
    return step + (test_ids or truncate_text(result.reason.rstrip("."), 2000))


def _format_log(result: RunResult) -> str:
    return f" Log: {result.log}" if result.log else ""


def _attach_evidence(outcome: Outcome, result: RunResult) -> Outcome:
    return replace(
        outcome,
        log=result.log,
        failures=result.failures[:MAX_REPORTED_FAILURES],
        tail=result.tail,
        step=result.step,
        rerun_command=result.rerun_command,
        notes=(result.hint,) if result.hint else (),
    )
