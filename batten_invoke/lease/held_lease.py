"""Holding the lease: its heartbeat, the pushes that it fences, and its release."""

import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from typing import Self

from batten_invoke.config import LockConfig
from batten_invoke.errors import UnavailableError
from batten_invoke.git.cli import get_network_timeout
from batten_invoke.git.remote import (
    AtomicPushUnsupportedError,
    Heads,
    PushError,
    PushUnconfirmedError,
    RefUpdate,
    RemoteUnreachableError,
)
from batten_invoke.lease.arbitration import (
    FREEZE_OWNER,
    extend_expiry,
    get_owned_record,
    get_renewal_interval,
    get_unreleased_record,
)
from batten_invoke.lease.refs import (
    LeaseChangedError,
    LeaseRef,
    LeaseVersion,
    LeaseWaiters,
    remove_receipts,
)
from batten_invoke.lease.wire_format import RELEASED, LeaseRecord

MAX_FAILED_HEARTBEATS = 3
_MAX_WRITE_ATTEMPTS = 4


class LeaseLostError(UnavailableError):
    """This owner no longer has the lease, so it must not move trunk or start runs."""

    code = "lease-lost"


class LeasePreemptedError(LeaseLostError):
    """A freeze preempted the lease. The owner waits and retries, and counts no failure."""


class HeldLease:
    """An acquired lease. As a context manager it sends heartbeats, and releases on exit."""

    def __init__(self, ref: LeaseRef, version: LeaseVersion, timing: LockConfig) -> None:
        assert isinstance(version.lease, LeaseRecord)
        self.timing = timing
        self.loss: LeaseLostError | None = None
        self.on_lost: Callable[[], None] = lambda: None
        self._ref = ref
        self._waiters = LeaseWaiters(ref.trunk)
        self._version = version
        self._record = version.lease  # The last record that this owner had.
        self._write_lock = threading.RLock()
        self._released = threading.Event()
        self._written_at = self._progressed_at = time.monotonic()
        self._failed_heartbeats = 0
        self._liveness_deadlines: list[float] = []

    def __enter__(self) -> Self:
        threading.Thread(target=self._run_heartbeats, name="heartbeat", daemon=True).start()
        return self

    def __exit__(self, *_: object) -> None:
        self.release()

    @property
    def branch(self) -> str:
        """The branch that the lease authorises to run CI."""
        return self._record.branch

    @property
    def is_lost(self) -> bool:
        return self.loss is not None

    @property
    def is_released(self) -> bool:
        return self._released.is_set()

    def record_progress(self) -> None:
        """Record that the owner is not stuck. Heartbeats stop one TTL after the last call."""
        self._progressed_at = time.monotonic()

    @contextmanager
    def extend_liveness(self, seconds: float) -> Iterator[None]:
        """Keep heartbeats going for up to `seconds` while the block runs."""
        deadline = time.monotonic() + seconds
        self._liveness_deadlines.append(deadline)
        try:
            yield
        finally:
            self.record_progress()
            self._liveness_deadlines.remove(deadline)

    def raise_if_lost(self) -> None:
        if self.loss:
            raise self.loss

    def has_waiters(self, heads: Heads) -> bool:
        """Return whether `heads` has a pending ticket of another host or owner."""
        tickets = self._waiters.list_tickets(heads, self._record)
        return any((t.host, t.owner) != (self._record.holder, self._record.owner) for t in tickets)

    def push_fenced(
        self,
        *updates: RefUpdate,
        branch: str | None = None,
        timeout: float | None = None,
        release: bool = False,
    ) -> None:
        """Push `updates` atomically with a renewal for `branch`, so that only a holder can.

        Raises LeaseLostError, PushError if the updates were not applied, or
        RemoteUnreachableError if the result is unknown. After PushTimeoutError the push cannot
        complete later. A remote without atomic pushes gets the renewal, then `updates` in order.
        With `release`, an atomic push releases the lease instead of renewing it.
        """
        with self._write_lock:
            self.raise_if_lost()
            if self.is_released:
                raise LeaseLostError("The lease was released.")
            record = replace(self._record, branch=branch or self.branch)
            try:
                self._push_record(record, updates, timeout, release=release)
                if release:
                    self._released.set()
            except AtomicPushUnsupportedError:
                self._push_record(record)
                self._ref.push_in_order(updates, timeout)
            finally:
                self.record_progress()

    def push_release(self) -> None:
        """Stop heartbeats and mark the lease as released. Raises as `push_fenced` does."""
        self._released.set()
        with self._write_lock:
            self._push_record(self._record, release=True)

    def release(self) -> None:
        """Release the lease if this owner still has it. Never raises: at worst it expires."""
        started_at = time.monotonic()
        for _ in range(2):
            with suppress(Exception):
                with suppress(LeaseLostError):
                    self.push_release()
                return
            if time.monotonic() - started_at >= self.timing.heartbeat:
                break  # The remote is hanging, so a retry would only delay the caller.
        remove_receipts(self._ref.trunk.state_directory)

    def _get_renewal_timeout(self) -> float:
        """Return the timeout for a push of the lease alone, which must end before it expires."""
        return min(get_network_timeout(), max(self.timing.heartbeat, 10))

    def _push_record(
        self,
        record: LeaseRecord,
        updates: Sequence[RefUpdate] = (),
        timeout: float | None = None,
        *,
        release: bool = False,
    ) -> None:
        """Push `updates` with `record`, which is renewed or, with `release`, released."""
        timeout = timeout if updates else timeout or self._get_renewal_timeout()
        for _ in range(_MAX_WRITE_ATTEMPTS):
            if not self._get_owned_record():
                raise self.loss or LeaseLostError("The lease was released.")
            started_at = time.monotonic()
            record = extend_expiry(record, time.time(), self.timing)
            record = replace(record, expires=RELEASED) if release else record
            version = self._ref.create_version(self._version, record)
            try:
                self._push_version(version, updates, timeout)
            except LeaseChangedError as error:
                # If this owner still has the lease, an earlier push of its own completed late.
                self._set_version(error.version)
                self._check_ownership()
                if updates and all(error.heads.get(u.branch) == u.new for u in updates):
                    return
            else:
                self._written_at, self._failed_heartbeats = started_at, 0
                return
        raise PushError(f"The lease changed during {_MAX_WRITE_ATTEMPTS} consecutive writes.")

    def _push_version(
        self, version: LeaseVersion, updates: Sequence[RefUpdate], timeout: float | None
    ) -> None:
        try:
            self._ref.swap_version(self._version, version, updates, timeout)
        except AtomicPushUnsupportedError:
            raise
        except PushError as error:
            if not updates or not self._fence_failed_push(version, error):
                raise
        self._set_version(version)

    def _fence_failed_push(self, version: LeaseVersion, error: PushError) -> bool:
        """Race a renewal against the failed push of `version`, which the server may still apply.

        Only one of the two can succeed. Returns whether the push of `version` did.
        """
        renewal = extend_expiry(self._record, time.time(), self.timing)
        fence = self._ref.create_version(self._version, renewal)
        try:
            self._ref.swap_version(self._version, fence, timeout=self._get_renewal_timeout())
        except LeaseChangedError as change:
            if change.version.sha != version.sha:
                raise
            return True
        except PushError:
            if isinstance(error, PushUnconfirmedError):
                raise RemoteUnreachableError(f"{error} It may still complete.") from None
        else:
            self._set_version(fence)
        return False

    def _get_owned_record(self) -> LeaseRecord | None:
        return get_owned_record(self._version.lease, self._record.holder, self._record.owner)

    def _set_version(self, version: LeaseVersion) -> None:
        self._version = version
        self._record = self._get_owned_record() or self._record

    def _check_ownership(self) -> None:
        if self._get_owned_record():
            return
        lease = self._version.lease
        successor = get_unreleased_record(lease)
        # A successor on this host has already replaced the receipt with its own.
        if not successor or successor.holder != self._record.holder:
            remove_receipts(self._ref.trunk.state_directory)
        if isinstance(lease, LeaseRecord) and lease.owner == FREEZE_OWNER:
            self._mark_lost(f"was preempted by a freeze from {lease.holder}.", LeasePreemptedError)
        elif successor:
            self._mark_lost(f"was acquired by {successor.holder}.")
        else:
            self._mark_lost("was released or overwritten by another process.")

    def _mark_lost(self, reason: str, error_type: type[LeaseLostError] = LeaseLostError) -> None:
        if not self.loss:
            self.loss = error_type(f"The lease {reason}")
            self.on_lost()

    def _run_heartbeats(self) -> None:
        attempted_at = self._written_at
        while not self._released.wait(
            attempted_at + get_renewal_interval(self.timing) - time.monotonic()
        ):
            with self._write_lock:
                if self.is_lost or self.is_released:
                    return
                if self._written_at <= attempted_at:  # Otherwise `push_fenced` has renewed it.
                    attempted_at = time.monotonic()
                    self._send_heartbeat(attempted_at)
                attempted_at = max(attempted_at, self._written_at)

    def _send_heartbeat(self, now: float) -> None:
        if now > max([self._progressed_at + self.timing.ttl, *self._liveness_deadlines]):
            return
        try:
            self._push_record(self._record)
        except Exception as error:  # Any persistent error must reach the owner, not end the thread.
            self._failed_heartbeats += 1
            if (count := self._failed_heartbeats) == MAX_FAILED_HEARTBEATS:
                self._mark_lost(f"was abandoned after {count} failed heartbeats. {error}")
