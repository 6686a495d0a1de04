"""The options of `land`: which of them may be combined, and the command that repeats them."""

from typing import NamedTuple

from batten_invoke.errors import InvalidRequestError
from batten_invoke.messages import format_command

_MAX_MESSAGE_LENGTH = 16 * 1024
# The options that describe a submission, and so mean nothing when none is made.
_SUBMISSION_OPTIONS = ("no_wait", "priority", "own_policy", "wait_for_trunk", "message")
_EXCLUDED_OPTIONS = {
    "withdraw": ("dry_run", "squash", *_SUBMISSION_OPTIONS),
    "dry_run": ("no_wait",),
}
# The options that affect what lands or where, and so belong in the command for another attempt.
_REPEATED_OPTIONS = ("to", "squash", "message", "own_policy", "wait_for_trunk")


class LandOptions(NamedTuple):
    to: str | None = None
    no_wait: bool = False
    withdraw: bool = False
    dry_run: bool = False
    squash: bool = False
    message: str | None = None
    priority: bool = False
    own_policy: bool = False
    wait_for_trunk: bool = False

    def check_consistency(self, branch_count: int) -> None:
        """Raise InvalidRequestError if these options cannot apply to `branch_count` branches."""
        if problem := self._find_problem(branch_count):
            raise InvalidRequestError(problem, code="invalid-options")

    def format_land_command(self, branch: str | None = None) -> str:
        """Return the command that lands `branch`, by default the current one, in the same way."""
        arguments = ["--branch", branch] if branch else []
        for name in _REPEATED_OPTIONS:
            if value := getattr(self, name):
                arguments += [_format_flag(name)] if value is True else [_format_flag(name), value]
        return format_command("land", *arguments)

    def _find_problem(self, branch_count: int) -> str | None:
        for name, excluded_names in _EXCLUDED_OPTIONS.items():
            for excluded in excluded_names:
                if getattr(self, name) and getattr(self, excluded) not in (False, None):
                    flags = _format_flag(name), _format_flag(excluded)
                    return "{} cannot be combined with {}. Remove one of them.".format(*flags)
        if self.message is None:
            return None
        if not self.squash:
            return "--message is the message of a squashed commit. Add --squash, or remove it."
        if branch_count > 1:
            return "--message describes one commit. Land each branch with its own command."
        if not self.message.strip() or len(self.message) > _MAX_MESSAGE_LENGTH:
            return f"--message must have from 1 to {_MAX_MESSAGE_LENGTH} characters, not all blank."
        return None


def _format_flag(name: str) -> str:
    return f"--{name.replace('_', '-')}"
