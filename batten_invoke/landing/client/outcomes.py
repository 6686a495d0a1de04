"""The outcomes that a client decides without the driver: still queued, predicted, or an error."""

import errno
from contextlib import suppress

from msgspec.structs import replace

from batten_invoke.errors import BattenError, InvalidRequestError, UnavailableError
from batten_invoke.git.pre_push import PrePushError
from batten_invoke.landing.submission import Conflict, Outcome, OutcomeKind, Submission


def build_queued_outcome(submission: Submission, trunk_name: str) -> Outcome:
    reason = f"{submission.branch} is queued for {trunk_name}."
    return submission.create_outcome("queued", reason, code="queued")


def build_predicted_outcome(
    submission: Submission, trunk_label: str, conflicts: list[Conflict]
) -> Outcome:
    """Return the outcome of a dry run that found `conflicts` with trunk and with the queue."""
    unresolved = [conflict for conflict in conflicts if not conflict.strategy]
    if any(not conflict.is_queued for conflict in unresolved):
        reason = f"{submission.branch} conflicts with {trunk_label}."
        return submission.create_outcome("refused", reason, "rebase", code="conflict")
    prefix = f"{submission.branch} applies to {trunk_label}"
    if unresolved:
        reason = f"{prefix}, but conflicts with a change ahead of it."
        return submission.create_outcome("dry-run", reason, code="queued-conflict")
    reason = f"{prefix}, also after what is queued."
    return submission.create_outcome("dry-run", reason, code="no-conflict")


def build_exception_outcome(exception: Exception, branch: str = "", head: str = "") -> Outcome:
    """Return `exception` as an outcome. Uncaught, it would exit with 1, which means "blamed"."""
    error = _convert_error(exception)
    kind: OutcomeKind = "refused" if isinstance(error, InvalidRequestError) else "no-verdict"
    outcome = Outcome("", branch, head, "", kind, str(error), error.remediation, code=error.code)
    return replace(outcome, tail=error.tail) if isinstance(error, PrePushError) else outcome


def _convert_error(error: Exception) -> BattenError:
    """Return `error` as one that a user can act on. A bug's traceback is written to a log."""
    if isinstance(error, BattenError):
        return error
    if isinstance(error, OSError):
        if error.filename and error.errno in (errno.EACCES, errno.EPERM, errno.EROFS):
            return UnavailableError(
                f"Cannot use {error.filename2 or error.filename}: {error.strerror}. "
                "Landing needs write access to the clone and to the state directory under HOME.",
                code="permission-denied",
            )
        return UnavailableError(str(error), code="os-error")
    import tempfile
    import traceback

    message = f"Internal error in batten-invoke: {error!r}."
    with (
        suppress(OSError),
        tempfile.NamedTemporaryFile(prefix="batten-land-", suffix=".log", delete=False) as log,
    ):
        log.write("".join(traceback.format_exception(error)).encode(errors="replace"))
        message += f" Please report it, with the traceback in {log.name}"
    return UnavailableError(message, code="internal-error")
