"""The pure rules for who may acquire the lease, and when. Time is always an argument."""

import math
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from enum import StrEnum

from batten_invoke.config import LockConfig
from batten_invoke.lease.wire_format import RELEASED, LeaseRecord, MalformedLease
from batten_invoke.messages import format_duration

Lease = LeaseRecord | MalformedLease | None

DRIVER_OWNER = "driver"
FREEZE_OWNER = "freeze"  # Preempts any other owner, for as long as it takes to freeze or unfreeze.
# A ticket further than this beyond the served one is ignored, so it cannot inflate later numbers.
MAX_QUEUE_LENGTH = 10_000
MAX_GRACE_PERIODS = 8  # Bounds the delay that a queue of dead hosts can cause.
MAX_HANDOVER_SECONDS = 4  # The longest poll interval of the waiter that is next.
POLL_JITTER = 0.25  # The fraction by which a poll interval varies.
_ACQUISITION_SECONDS = 5  # Enough for a fetch and a push.


class LeaseState(StrEnum):
    """The state of a lease. The values appear in `status --json`."""

    ABSENT = "absent"
    RELEASED = "released"
    HELD = "held"
    EXPIRED = "lapsed"


@dataclass(frozen=True, order=True)
class Ticket:
    """A position in the queue for the lease. `host` and `owner` order equal numbers."""

    number: int
    host: str = ""
    owner: str = ""

    def __str__(self) -> str:
        return f"{self.number} {self.host} {self.owner}" if self.number else ""


def is_free(lease: Lease) -> bool:
    """Return whether `lease` is absent or released."""
    return lease is None or (isinstance(lease, LeaseRecord) and lease.expires == RELEASED)


def get_unreleased_record(lease: Lease) -> LeaseRecord | None:
    """Return `lease` if it is well-formed and not released, even if it has expired."""
    return lease if isinstance(lease, LeaseRecord) and lease.expires != RELEASED else None


def get_owned_record(lease: Lease, host: str, owner: str) -> LeaseRecord | None:
    """Return `lease` if `owner` on `host` has it. Expiry alone does not end ownership."""
    record = get_unreleased_record(lease)
    return record if record and (record.holder, record.owner) == (host, owner) else None


def get_lease_state(lease: Lease, now: float) -> LeaseState:
    """Return the state of `lease` at time `now`. A malformed lease counts as held."""
    if is_free(lease):
        return LeaseState.ABSENT if lease is None else LeaseState.RELEASED
    has_expired = isinstance(lease, LeaseRecord) and lease.expires <= now
    return LeaseState.EXPIRED if has_expired else LeaseState.HELD


def extend_expiry(record: LeaseRecord, now: float, timing: LockConfig) -> LeaseRecord:
    """Return `record` with its expiry set to one TTL after `now`."""
    return replace(record, expires=math.ceil(now + timing.ttl))


def has_margin(record: LeaseRecord, now: float, timing: LockConfig) -> bool:
    """Return whether at least one heartbeat remains before `record` expires."""
    return record.expires - now >= timing.heartbeat


def may_acquire(
    lease: Lease, now: float, unchanged_seconds: float, waiters_ahead: int, timing: LockConfig
) -> bool:
    """Return whether a waiter that has seen `lease` for `unchanged_seconds` may acquire it.

    Once the lease is available, each of `waiters_ahead` gets a grace period and is then skipped.
    The expiry comes from another host's clock, so it is never trusted alone: a live holder
    changes the SHA within a heartbeat, and within a TTL whatever expiry it wrote.
    """
    available_seconds = unchanged_seconds if is_free(lease) else unchanged_seconds - timing.ttl
    if record := get_unreleased_record(lease):
        expired_seconds = min(now - record.expires, unchanged_seconds - timing.heartbeat)
        available_seconds = max(available_seconds, expired_seconds)
    return available_seconds >= min(waiters_ahead, MAX_GRACE_PERIODS) * get_grace_period(timing)


def get_grace_period(timing: LockConfig) -> float:
    """Return the seconds that a waiter has to acquire an available lease before it is skipped."""
    return max(timing.heartbeat, 2)


def get_renewal_interval(timing: LockConfig) -> float:
    """Return the seconds between renewals, leaving time for a slow push within a heartbeat."""
    return timing.heartbeat * 0.75


def compute_poll_interval(
    terms_ahead: int, term_seconds: float, held_seconds: float, timing: LockConfig
) -> float:
    """Return the seconds until a waiter polls again, before jitter.

    A term usually lasts `term_seconds`, the current one has lasted `held_seconds`, and
    `terms_ahead` more precede the waiter's. It sleeps for half of the expected time left, so its
    polls grow with the logarithm of that time, and it backs off while the holder is overdue.
    """
    seconds_left = term_seconds - held_seconds
    current_delay = min(max(seconds_left / 2, -seconds_left / 5), MAX_HANDOVER_SECONDS)
    queue_delay = terms_ahead * min(term_seconds / 2, MAX_HANDOVER_SECONDS)
    return min(current_delay + queue_delay, get_max_poll_interval(timing))


def get_max_poll_interval(timing: LockConfig) -> float:
    """Return the longest interval that leaves a waiter time to acquire within its grace period."""
    grace_period = get_grace_period(timing)
    return max(grace_period / 3, (grace_period - _ACQUISITION_SECONDS) / (1 + POLL_JITTER))


def get_served_ticket(lease: Lease) -> Ticket:
    """Return the last ticket served. It and all earlier ones are void without being deleted."""
    text = lease.served_ticket if isinstance(lease, LeaseRecord) else ""
    match = re.fullmatch(r"([0-9]{1,18}) (\S{1,255}) (\S{1,64})", text)
    return Ticket(int(match[1]), match[2], match[3]) if match else Ticket(0)


def sort_pending_tickets(tickets: Iterable[Ticket], served: Ticket) -> list[Ticket]:
    """Return the `tickets` that come after `served`, in queue order."""
    max_number = served.number + MAX_QUEUE_LENGTH
    return sorted(each for each in tickets if served < each and 0 < each.number <= max_number)


def get_next_number(pending: Sequence[Ticket], served: Ticket) -> int:
    """Return the ticket number that follows `pending` and `served`."""
    return max([served, *pending]).number + 1


def find_anomalies(lease: Lease, now: float, timing: LockConfig) -> list[str]:
    """Return a message for each property of `lease` that a correct holder never writes."""
    effect = f"It counts as held until it is unchanged for {format_duration(timing.ttl)}."
    if isinstance(lease, MalformedLease):
        return [f"The lease is malformed: {lease.reason}. {effect}"]
    record, anomalies = get_unreleased_record(lease), []
    if record and not record.branch:
        anomalies.append(f"The lease of {record.holder} has no branch: line, so it stops no CI.")
    if record and record.expires > extend_expiry(record, now, timing).expires:
        anomalies.append(
            f"The lease of {record.holder} expires in {format_duration(record.expires - now)}, "
            f"which is beyond one TTL. {effect} Check that host's clock."
        )
    return anomalies
