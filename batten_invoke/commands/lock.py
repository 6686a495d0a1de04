"""`inv lock`: inspect the lease, hold it manually from one worktree, or freeze landing."""

import math
import signal
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from queue import SimpleQueue

from batten_invoke.clone import Clone
from batten_invoke.errors import InvalidRequestError
from batten_invoke.git.trunk import Trunk
from batten_invoke.landing.manual_lease import ManualLease
from batten_invoke.lease.acquirer import WaitStatus
from batten_invoke.lease.arbitration import LeaseState, get_lease_state, is_free
from batten_invoke.lease.lease_status import MAX_REASON_LENGTH, describe_lease
from batten_invoke.lease.refs import LeaseRef
from batten_invoke.lease.wire_format import STOP, authorise_ci
from batten_invoke.messages import format_command, format_duration, print_message

_ACQUIRING_ACTIONS = ("acquire", "hold")
_ACTIONS = (
    *("status", "freeze", "unfreeze", *_ACQUIRING_ACTIONS),
    *("renew", "held", "release", "check", "authorises"),
)

_Result = tuple[int, str]  # The exit status and message of one action.


def run_lock(*arguments: str, wait: str = "", to: str = "", reason: str = "") -> int:
    """Run `lock [ACTION [BRANCH]]` on the trunk `to`, and return the exit status."""
    action = arguments[0] if arguments else "status"
    branch = arguments[1] if arguments[1:] else None
    _check_usage(action, branch, wait, reason)
    timeout = _parse_timeout(wait)
    trunk = Trunk.from_clone(Clone.from_directory(), to or None)
    if action == "authorises":
        exit_status, message = _check_authorisation(trunk, arguments[1])
    else:
        actions = _LockActions(ManualLease(trunk, print_message))
        exit_status, message = {
            "status": actions.report_status,
            "freeze": lambda: actions.freeze_landing(reason),
            "unfreeze": actions.unfreeze_landing,
            "check": actions.report_findings,
            "held": actions.check_ownership,
            "acquire": lambda: actions.acquire_lease(branch, timeout),
            "hold": lambda: actions.hold_lease(branch, timeout),
            "renew": actions.renew_lease,
            "release": actions.release_lease,
        }[action]()
    print_message(message)
    return exit_status


def _check_usage(action: str, branch: str | None, wait: str, reason: str) -> None:
    command = format_command("lock", action)
    if action not in _ACTIONS:
        raise InvalidRequestError(f"There is no {command}. Use one of: {', '.join(_ACTIONS)}")
    if action == "authorises" and not branch:
        raise InvalidRequestError(f"The branch is missing. Run: {command} BRANCH")
    if branch is not None and action not in (*_ACQUIRING_ACTIONS, "authorises"):
        options = ("--reason", branch) if action == "freeze" else ()
        command = format_command("lock", action, *options)
        raise InvalidRequestError(f"Unexpected argument {branch!r}. Run: {command}")
    if wait and action not in _ACQUIRING_ACTIONS:
        raise InvalidRequestError(f"Only acquire and hold accept --wait. Run: {command}")
    if reason and action != "freeze":
        raise InvalidRequestError(f"Only freeze accepts --reason. Run: {command}")
    if len(reason) > MAX_REASON_LENGTH:
        raise InvalidRequestError(
            f"--reason has {len(reason)} characters. Shorten it to {MAX_REASON_LENGTH} or fewer."
        )


def _parse_timeout(wait: str) -> float:
    with suppress(ValueError):
        if (seconds := float(wait or 0)) >= 0:
            return seconds
    raise InvalidRequestError(f"--wait must be a number of seconds, such as 600, not {wait!r}.")


def _check_authorisation(trunk: Trunk, branch: str) -> _Result:
    # CI runs this in a shallow clone, where `fetch_heads` would download the history of trunk.
    version = LeaseRef(trunk).read_version(trunk.remote.list_heads())
    decision = authorise_ci(version.lease, branch, time.time())
    verb = "must not" if decision.status == STOP else "may"
    prefix = "Warning: " if decision.warning else ""
    return decision.status, f"{prefix}{branch} {verb} run CI: {decision.reason}."


class _LockActions:
    """Runs each action on `lease`, and renders its result."""

    def __init__(self, lease: ManualLease) -> None:
        self._lease = lease

    def report_status(self) -> _Result:
        """Describe the holder and the waiters. Fails if another owner holds it, or a freeze."""
        status, is_owner = self._lease.read_status(), self._lease.is_owned
        message = self._describe_lease() + (" This worktree owns it." if is_owner else "")
        if status.line:
            message += f"\nWaiting: {', '.join(status.line)}"
        is_unavailable = self._lease.freeze or (status.state is LeaseState.HELD and not is_owner)
        return 1 if is_unavailable else 0, message

    def freeze_landing(self, reason: str) -> _Result:
        with _intercept_signals():
            self._lease.freeze_landing(reason)
        return 0, self._describe_lease()

    def unfreeze_landing(self) -> _Result:
        if not (freeze := self._lease.freeze):
            return 0, f"Landing is not frozen. {self._describe_lease()}"
        with _intercept_signals():
            self._lease.unfreeze_landing()
        return 0, f"Landing has resumed. It was {freeze}"

    def report_findings(self) -> _Result:
        if findings := self._lease.read_status().findings:
            return 1, "\n".join(findings)
        return 0, f"No findings. {self._describe_lease()}"

    def check_ownership(self) -> _Result:
        if not self._lease.is_owned:
            return self._report_not_owner()
        if self._lease.has_margin():
            return 0, self._describe_lease()
        return 1, self._suggest_action("Less than a heartbeat remains. Run", "renew")

    def acquire_lease(self, branch: str | None, timeout: float) -> _Result:
        with _intercept_signals() as wakeups:
            if not self._lease.acquire_lease(branch, timeout, wakeups, self._print_wait):
                return self._report_unavailable("acquire")
        return 0, self._suggest_action("When you are done, run", "release")

    def hold_lease(self, branch: str | None, timeout: float) -> _Result:
        with _intercept_signals() as wakeups:
            held = self._lease.acquire_lease(branch, timeout, wakeups, self._print_wait)
            if held is None:
                return self._report_unavailable("hold")
            message = f"Holding the lease for {held.branch}. Nothing lands until you press Ctrl-C."
            self._lease.hold_until_wakeup(held, wakeups, lambda: print_message(message))
        if held.loss:
            return 1, f"{held.loss} This worktree no longer holds it."
        if self._lease.is_owned:
            return 2, self._suggest_action("Releasing it failed. Run", "release")
        return 0, "Released the lease."

    def renew_lease(self) -> _Result:
        is_renewed = self._lease.renew_lease()
        return (0, self._describe_lease()) if is_renewed else self._report_not_owner()

    def release_lease(self) -> _Result:
        if self._lease.release_lease():
            return 0, "Released the lease."
        if self._lease.freeze:
            return 1, self._describe_lease()
        if is_free(self._lease.latest):
            return 0, "The lease is already free."
        return 1, f"{self._describe_lease()} Only its owner can release it."

    def _describe_lease(self) -> str:
        lease = self._lease
        if lease.freeze:
            unfreeze = lease.trunk.format_command("lock", "unfreeze")
            return f"Landing is {lease.freeze}\nTo resume it, run: {unfreeze}"
        return f"The lease is {describe_lease(lease.latest, time.time(), lease.timing)}."

    def _suggest_action(self, text: str, *arguments: str) -> str:
        """Describe the lease, then suggest `lock ARGUMENTS` after `text`, unless it is frozen."""
        command = self._lease.trunk.format_command("lock", *arguments)
        return self._describe_lease() + ("" if self._lease.freeze else f" {text}: {command}")

    def _print_wait(self, status: WaitStatus) -> None:
        print_message(f"Waiting at queue position {status.position}. {self._describe_lease()}")

    def _report_not_owner(self) -> _Result:
        return 1, self._suggest_action("This worktree does not own it. Run", "acquire")

    def _report_unavailable(self, action: str) -> _Result:
        heartbeat = format_duration(self._lease.timing.heartbeat)
        reason = {
            LeaseState.HELD: "",
            LeaseState.EXPIRED: f"It is available once it is seen unchanged for {heartbeat}. ",
        }.get(get_lease_state(self._lease.latest, time.time()), "An earlier waiter is next. ")
        timeout = str(math.ceil(5 * self._lease.timing.ttl))
        return 1, self._suggest_action(f"{reason}To wait for it, run", action, "--wait", timeout)


@contextmanager
def _intercept_signals() -> Iterator[SimpleQueue[None]]:
    """Queue the first termination signal, so that no push is interrupted. A second one kills."""
    wakeups: SimpleQueue[None] = SimpleQueue()
    numbers = [signal.SIGINT, signal.SIGTERM]
    if signal.getsignal(signal.SIGHUP) is not signal.SIG_IGN:  # nohup ignores it.
        numbers.append(signal.SIGHUP)

    def handle_signal(number: int, _: object) -> None:
        # A closing terminal sends SIGHUP twice: directly, and through the shell.
        signal.signal(number, signal.SIG_IGN if number == signal.SIGHUP else signal.SIG_DFL)
        wakeups.put(None)

    previous_handlers = {number: signal.signal(number, handle_signal) for number in numbers}
    try:
        yield wakeups
    finally:
        for number, handler in previous_handlers.items():
            signal.signal(number, handler)
