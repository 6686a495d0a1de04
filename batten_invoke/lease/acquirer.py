"""Acquiring the lease: one non-blocking attempt at a time, in order of arrival."""

import random
import time
from collections.abc import Container, Sequence
from contextlib import suppress
from dataclasses import dataclass

from msgspec import Struct, field

from batten_invoke.clone import compute_digest
from batten_invoke.config import LockConfig
from batten_invoke.errors import BattenError
from batten_invoke.git.remote import (
    AtomicPushUnsupportedError,
    Heads,
    PushError,
    PushTimeoutError,
    RefDeletion,
    RefUpdate,
)
from batten_invoke.git.trunk import Trunk
from batten_invoke.lease.arbitration import (
    DRIVER_OWNER,
    FREEZE_OWNER,
    MAX_HANDOVER_SECONDS,
    POLL_JITTER,
    Lease,
    Ticket,
    compute_poll_interval,
    extend_expiry,
    get_max_poll_interval,
    get_owned_record,
    get_served_ticket,
    get_unreleased_record,
    may_acquire,
)
from batten_invoke.lease.held_lease import HeldLease
from batten_invoke.lease.lease_status import Freeze
from batten_invoke.lease.refs import LeaseChangedError, LeaseRef, LeaseVersion, LeaseWaiters
from batten_invoke.lease.wire_format import RELEASED, LeaseRecord
from batten_invoke.messages import format_count
from batten_invoke.serialization import read_record, write_record

_MIN_POLL_SECONDS = 0.1


@dataclass(frozen=True)
class WaitStatus:
    """The result of an attempt that did not acquire the lease."""

    poll_interval: float  # Seconds until the next attempt.
    holder: str | None = None  # None if the lease is malformed, or free with another waiter next.
    branch: str | None = None
    position: int = 1  # In the queue, from 1.
    overtaken_count: int = 0  # Consecutive acquisitions by owners that were not ahead in the queue.
    is_manual: bool = False  # Whether a worktree of this host holds the lease.
    freeze: Freeze | None = None

    def __str__(self) -> str:
        """Return the step that a waiting client shows. It omits times, so it rarely changes."""
        if self.freeze:
            return f"waiting, because landing is {self.freeze}"
        step = "waiting for the lease"
        if self.holder:
            step += f", which {self.holder} holds" + (" manually" if self.is_manual else "")
            step += f" for {self.branch}" if self.branch else ""
        if self.position > 1:
            step += f", behind {format_count(self.position - 1, 'other host')}"
        return step


class LeaseObservation(Struct, frozen=True):
    """When this host first saw the lease at `sha`, by its own monotonic clock."""

    sha: str | None = field(name="sha")
    first_seen_at: float = field(name="at")


class LeaseAcquirer:
    """Acquires the lease of `trunk` for `owner`, which is DRIVER_OWNER or a worktree's path."""

    def __init__(self, trunk: Trunk, timing: LockConfig, owner: str) -> None:
        self.trunk = trunk
        self.timing = timing
        self.gate_seconds: float | None = None  # Predicts a term until one has been observed.
        self.is_sharing = False  # Whether the next holder may land this owner's submissions.
        self.ref = LeaseRef(trunk)
        self._host = trunk.clone.host
        # The digest keeps local paths off the remote.
        self._owner = owner if owner == DRIVER_OWNER else compute_digest(owner)
        self._waiters = LeaseWaiters(trunk)
        self._may_have_ticket = False
        self._round_trip_seconds = 0.25
        self._observation: LeaseObservation | None = None
        self._reset_wait()

    def try_acquire(
        self,
        heads: Heads,
        branch: str,
        updates: Sequence[RefUpdate] = (),
        *,
        queue: bool = True,
        freeze: Freeze | None = None,
    ) -> HeldLease | WaitStatus:
        """Acquire the lease for `branch` if this owner is next, or else, with `queue`, enqueue.

        `updates` are pushed with the lease. During a `freeze` nothing is pushed, not even a ticket.
        Raises RemoteUnreachableError, or PushError if the remote rejects the refs.
        """
        self._may_have_ticket |= self._waiters.branch in heads
        if freeze:
            self._reset_wait()
            interval = min(MAX_HANDOVER_SECONDS, get_max_poll_interval(self.timing))
            return WaitStatus(_add_jitter(interval), freeze=freeze)
        current = self.ref.read_version(heads, for_write=True)
        tickets = self._waiters.list_tickets(heads, current.lease)
        ticket = next((t for t in tickets if (t.host, t.owner) == (self._host, self._owner)), None)
        tickets_ahead = tickets[: tickets.index(ticket)] if ticket else tickets
        self._count_overtaking(current.lease, tickets_ahead)
        if record := self._build_record(current, branch, ticket, tickets_ahead):
            # Deleting this host's only ticket in the same push saves a push later.
            host_tickets = [each for each in tickets if each.host == self._host]
            ticket_ref = self._waiters.branch
            is_deletable = host_tickets == [ticket] and not self.trunk.is_local
            deletions = [RefDeletion(ticket_ref, heads[ticket_ref])] if is_deletable else []
            held_lease = self._acquire_version(current, record, updates, deletions)
            return held_lease or self._record_wait(self.ref.latest.lease, 0)
        if queue and not ticket:
            started_at, self._may_have_ticket = time.monotonic(), True
            self._waiters.add_ticket(heads, current.lease, self._owner)
            self._round_trip_seconds = time.monotonic() - started_at
        return self._record_wait(current.lease, len(tickets_ahead))

    def get_owned_lease(self, lease: Lease) -> LeaseRecord | None:
        """Return `lease` if this owner has it."""
        return get_owned_record(lease, self._host, self._owner)

    def leave_queue(self, branches: Container[str] = ()) -> None:
        """Withdraw this owner's ticket. If that fails, other waiters skip the ticket once.

        `branches`, a recent listing of the remote, reveals a ticket left by an earlier process.
        """
        self._reset_wait()
        if self._may_have_ticket or self._waiters.branch in branches:
            with suppress(BattenError, OSError):
                heads, current = self.ref.fetch_version()
                self._waiters.remove_ticket(heads, current.lease, self._owner)
                self._may_have_ticket = False

    def _reset_wait(self) -> None:
        self._wait_started_at: float | None = None
        self._max_waiters_ahead = 0
        self._overtaken_count = 0
        self._last_acquisition: tuple[str, str, int] | None = None
        self._owners_ahead: set[tuple[str, str]] = set()

    def _build_record(
        self, current: LeaseVersion, branch: str, ticket: Ticket | None, ahead: Sequence[Ticket]
    ) -> LeaseRecord | None:
        """Return the record to write over `current`, or None if this owner must wait."""
        now, served = time.time(), get_served_ticket(current.lease)
        if owned := self.get_owned_lease(current.lease):
            acquired_at = owned.acquired_at
        elif may_acquire(current.lease, now, self._observe_sha(current), len(ahead), self.timing):
            acquired_at, served = int(now), ticket or max([served, *ahead])
        else:
            return None
        record = LeaseRecord(self._host, RELEASED, branch, self._owner, acquired_at, str(served))
        return extend_expiry(record, now, self.timing)

    def _acquire_version(
        self,
        current: LeaseVersion,
        record: LeaseRecord,
        updates: Sequence[RefUpdate],
        deletions: Sequence[RefDeletion] = (),
        may_retry: bool = True,
    ) -> HeldLease | None:
        """Replace `current` with `record` and push `updates`. Returns None after a lost race.

        `deletions` are optional, so only the first attempt includes them.
        """
        version = self.ref.create_version(current, record)
        try:
            self.ref.swap_version(current, version, [*updates, *deletions])
        except LeaseChangedError:
            return None
        except AtomicPushUnsupportedError:
            held_lease = self._acquire_version(current, record, ())
            return held_lease and self._push_or_release(held_lease, updates)
        except PushError as error:
            if self._is_any_stale(updates):
                return None
            if not may_retry or isinstance(error, PushTimeoutError):
                raise
            # A competing push that was still in progress is indistinguishable from a rejection.
            return self._acquire_version(current, record, updates, may_retry=False)
        self._reset_wait()
        return HeldLease(self.ref, version, self.timing)

    def _push_or_release(self, lease: HeldLease, updates: Sequence[RefUpdate]) -> HeldLease | None:
        try:
            self.ref.push_in_order(updates)
        except BaseException as error:
            lease.release()
            if isinstance(error, PushError) and self._is_any_stale(updates):
                return None
            raise
        return lease

    def _is_any_stale(self, updates: Sequence[RefUpdate]) -> bool:
        heads = self.trunk.remote.fetch_heads(self.trunk.name) if updates else {}
        return any(heads.get(update.branch) not in (update.old, update.new) for update in updates)

    def _observe_sha(self, version: LeaseVersion) -> float:
        """Return the seconds since this host first saw `version`, across processes."""
        now, path = time.monotonic(), self.trunk.state_directory / "sighting.json"
        observation = self._observation
        if not observation or observation.sha != version.sha:
            with suppress(BattenError, OSError):
                observation = read_record(LeaseObservation, path)
        # The clock restarts at boot, which can only shorten the result.
        if not observation or observation.sha != version.sha or observation.first_seen_at > now:
            observation = LeaseObservation(version.sha, now)
            with suppress(OSError):
                write_record(path, observation, sync=False)
        self._observation = observation
        return now - observation.first_seen_at

    def _count_overtaking(self, lease: Lease, tickets_ahead: Sequence[Ticket]) -> None:
        if isinstance(lease, LeaseRecord) and lease.owner != FREEZE_OWNER:
            acquisition = (lease.holder, lease.owner, lease.acquired_at)
            if self._last_acquisition not in (None, acquisition):
                was_ahead = (lease.holder, lease.owner) in self._owners_ahead
                self._overtaken_count = 0 if was_ahead else self._overtaken_count + 1
            self._last_acquisition = acquisition
        self._owners_ahead = {(ticket.host, ticket.owner) for ticket in tickets_ahead}

    def _record_wait(self, lease: Lease, waiters_ahead: int) -> WaitStatus:
        record = get_unreleased_record(lease)
        return WaitStatus(
            holder=record.holder if record else None,
            branch=(record.branch or None) if record else None,
            position=waiters_ahead + 1,
            poll_interval=_add_jitter(self._choose_poll_interval(record, waiters_ahead)),
            overtaken_count=self._overtaken_count,
            is_manual=bool(record and record.holder == self._host and record.owner != DRIVER_OWNER),
        )

    def _choose_poll_interval(self, record: LeaseRecord | None, waiters_ahead: int) -> float:
        self._wait_started_at = self._wait_started_at or time.monotonic()
        waited_seconds = time.monotonic() - self._wait_started_at
        self._max_waiters_ahead = max(self._max_waiters_ahead, waiters_ahead)
        if served_count := self._max_waiters_ahead - waiters_ahead:
            term_seconds = waited_seconds / (served_count + 1)
        else:  # A term includes at least two pushes.
            term_seconds = (self.gate_seconds or 0) + 2 * self._round_trip_seconds
        # The holder's clock may be wrong, so it is overdue by no more than this wait has lasted.
        held_seconds = max(0, time.time() - record.acquired_at) if record else term_seconds
        held_seconds = min(held_seconds, term_seconds + waited_seconds)
        terms_ahead = 0 if self.is_sharing else waiters_ahead
        interval = compute_poll_interval(terms_ahead, term_seconds, held_seconds, self.timing)
        min_interval = (waiters_ahead + 1) * max(self._round_trip_seconds, _MIN_POLL_SECONDS)
        return max(interval, min(min_interval, get_max_poll_interval(self.timing)))


def _add_jitter(seconds: float) -> float:
    return seconds * random.uniform(1 - POLL_JITTER, 1 + POLL_JITTER)
