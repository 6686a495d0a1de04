"""What `inv lock` does to the lease and the freeze, with the caller's worktree as the owner."""

import time
from collections.abc import Callable
from contextlib import suppress
from queue import Empty, SimpleQueue

from batten_invoke.config import Config, LockConfig
from batten_invoke.errors import BattenError, InvalidRequestError
from batten_invoke.git.cli import Git
from batten_invoke.git.trunk import Trunk
from batten_invoke.landing.freezing import write_freeze
from batten_invoke.landing.ipc import connect_to_driver
from batten_invoke.landing.queue_store import QueueStore
from batten_invoke.landing.shared_state import SharedStateRef
from batten_invoke.lease.acquirer import LeaseAcquirer, WaitStatus
from batten_invoke.lease.arbitration import Lease, has_margin
from batten_invoke.lease.held_lease import HeldLease, LeaseLostError
from batten_invoke.lease.lease_status import Freeze, LeaseStatus, read_lease_status
from batten_invoke.policy import Warn, find_applicable_config


class ManualLease:
    """The lease of `trunk` and its `freeze`, as last fetched or written."""

    def __init__(self, trunk: Trunk, warn: Warn) -> None:
        self.freeze: Freeze | None = None
        self.trunk = trunk
        self._acquirer = LeaseAcquirer(trunk, LockConfig(), str(trunk.clone.worktree))
        self._ref = self._acquirer.ref
        self._shared_state = SharedStateRef(trunk)
        self._fetch_heads()
        self.timing = _load_timing(trunk, trunk.fetch_tip(self._heads), warn)
        self._acquirer.timing = self.timing

    @property
    def latest(self) -> Lease:
        return self._ref.latest.lease

    @property
    def is_owned(self) -> bool:
        """Whether this worktree has the lease, even if it has expired."""
        return self._acquirer.get_owned_lease(self.latest) is not None

    def has_margin(self) -> bool:
        """Return whether this worktree holds the lease for at least one more heartbeat."""
        record = self._acquirer.get_owned_lease(self.latest)
        return record is not None and has_margin(record, time.time(), self.timing)

    def read_status(self) -> LeaseStatus:
        return read_lease_status(self.trunk, self._heads, self.timing)

    def acquire_lease(
        self,
        branch: str | None,
        timeout: float,
        wakeups: SimpleQueue[None],
        on_wait: Callable[[WaitStatus], None],
    ) -> HeldLease | None:
        """Acquire the lease for `branch` for one TTL, or return None after `timeout` seconds.

        `on_wait` receives each new status. An item in `wakeups` raises KeyboardInterrupt.
        """
        branch = _resolve_branch(Git(self.trunk.clone.worktree), branch)
        deadline, last_reported = time.monotonic() + timeout, None
        try:
            while True:
                result = self._acquirer.try_acquire(
                    self._heads, branch, queue=timeout > 0, freeze=self.freeze
                )
                if isinstance(result, HeldLease):
                    return result
                remaining = deadline - time.monotonic()
                # After losing a race to another process in this worktree, a retry succeeds.
                if remaining <= 0 and not self.is_owned:
                    return None
                if remaining > 0 and last_reported != str(result):
                    last_reported = str(result)
                    on_wait(result)
                if _wait_for_wakeup(wakeups, max(0, min(result.poll_interval, remaining))):
                    raise KeyboardInterrupt
                self._fetch_heads()
        finally:
            if timeout:
                self._acquirer.leave_queue()

    def hold_until_wakeup(
        self, lease: HeldLease, wakeups: SimpleQueue[None], on_start: Callable[[], None]
    ) -> None:
        """Send heartbeats until `wakeups` has an item or `lease` is lost, and then release it."""
        lease.on_lost = lambda: wakeups.put(None)
        with lease:
            on_start()
            while not _wait_for_wakeup(wakeups, self.timing.heartbeat):
                lease.record_progress()
        self._wake_driver()

    def renew_lease(self) -> bool:
        """Extend the lease to one TTL from now. Return whether this worktree had it."""
        return self._push_if_owned(HeldLease.push_fenced)

    def release_lease(self) -> bool:
        """Release the lease. Return whether this worktree had it."""
        if is_released := self._push_if_owned(HeldLease.push_release):
            self._wake_driver()
        return is_released

    def freeze_landing(self, reason: str) -> None:
        """Stop all landing for `reason`. A freeze that exists is replaced only by a new reason."""
        if reason or not self.freeze:
            user = self.trunk.git.query_output("config", "user.name") or ""
            self.freeze = Freeze(self.trunk.clone.host, user, int(time.time()), reason)
            write_freeze(self.trunk, self.freeze, self.timing)

    def unfreeze_landing(self) -> None:
        """End the freeze, whoever started it."""
        write_freeze(self.trunk, None, self.timing)
        self.freeze = None
        self._wake_driver()

    def _fetch_heads(self) -> None:
        self._heads, _ = self._ref.fetch_version()
        self._shared_state.load_state(self._heads)
        self.freeze = self._shared_state.state.freeze

    def _push_if_owned(self, push: Callable[[HeldLease], None]) -> bool:
        if self.is_owned:
            with suppress(LeaseLostError):
                push(HeldLease(self._ref, self._ref.latest, self.timing))
                return True
        return False

    def _wake_driver(self) -> None:
        """End the poll interval of this clone's driver, if it has queued submissions."""
        with suppress(BattenError, OSError):
            if QueueStore(self.trunk).list_submissions():
                connect_to_driver(self.trunk).close()


def _load_timing(trunk: Trunk, trunk_sha: str, warn: Warn) -> LockConfig:
    """Return the applicable [lock], or `warn` and return the defaults if it is invalid.

    The change that corrects trunk's config cannot land until `unfreeze` or `release` has worked.
    """
    try:
        return (find_applicable_config(trunk, trunk_sha, table="lock") or Config()).lock
    except InvalidRequestError as error:
        warn(f"{error}\nUsing the default lock.ttl and lock.heartbeat.")
        return LockConfig()


def _resolve_branch(git: Git, branch: str | None) -> str:
    if branch is None:
        return git.get_current_branch() or "HEAD"  # No branch is named HEAD, so all CI stops.
    if len(branch) > 1024 or git.query_output("check-ref-format", f"refs/heads/{branch}") is None:
        raise InvalidRequestError(
            f"{branch[:80]!r} is not a valid branch name. Omit it to use this worktree's branch."
        )
    return branch


def _wait_for_wakeup(wakeups: SimpleQueue[None], timeout: float) -> bool:
    with suppress(Empty):
        wakeups.get(timeout=timeout)
        return True
    return False
