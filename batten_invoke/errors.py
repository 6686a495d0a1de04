"""Errors that a user can act on. The class gives the scope, and `code` names the exact cause."""

from typing import Literal, NamedTuple

# Stored as a keyword, because only the client knows how its user invokes the tasks.
Remediation = Literal["", "fix", "rebase", "squash", "own-policy", "init", "retry"]


class Diagnostic(NamedTuple):
    """A problem that a check has found, and how to fix it."""

    problem: str
    remediation: str


class BattenError(Exception):
    """An error whose message names the cause and the next step. It is shown with no traceback.

    Callers and tests branch on the class or on `code`, never on the message.
    """

    code = "error"
    remediation: Remediation = ""

    def __init__(self, message: str, *, code: str = "", remediation: Remediation = "") -> None:
        super().__init__(message)
        self.code = code or self.code
        self.remediation = remediation or self.remediation


class InvalidRequestError(BattenError):
    """The request or the config is invalid, so an unchanged retry fails too."""

    code = "invalid-request"


class UnavailableError(BattenError):
    """The machine, the remote or the forge failed, so the same request may succeed later."""

    code = "unavailable"


class CorruptRecordError(BattenError):
    """A stored record cannot be decoded."""

    code = "corrupt-record"


class UnsupportedFormatError(InvalidRequestError):
    """A stored record has the format of a later release. It must not be modified."""

    code = "unsupported-format"
