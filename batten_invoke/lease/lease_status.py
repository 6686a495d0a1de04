"""A read-only description of the lease and of a freeze, for `lock`, `status` and `doctor`."""

import time
from dataclasses import dataclass
from typing import Annotated

from msgspec import Meta, Struct, field

from batten_invoke.config import LockConfig
from batten_invoke.git.remote import Heads
from batten_invoke.git.trunk import Trunk
from batten_invoke.lease.arbitration import (
    DRIVER_OWNER,
    Lease,
    LeaseState,
    find_anomalies,
    get_lease_state,
    get_unreleased_record,
)
from batten_invoke.lease.refs import LeaseRef, LeaseWaiters
from batten_invoke.messages import escape_control_characters, format_duration, truncate_text

MAX_REASON_LENGTH = 200
_MAX_NAME_LENGTH = 80


class Freeze(Struct, frozen=True):
    """Who stopped all landing on a trunk, when and why. Every field is text from the remote."""

    host: str = field(name="host")
    user: str = field(name="user")  # Git's user.name, if it is set.
    timestamp: Annotated[int, Meta(ge=0, le=2**35)] = field(name="at")
    reason: str = field(name="reason")

    def truncate_fields(self) -> "Freeze":
        host, user = (truncate_text(name, _MAX_NAME_LENGTH) for name in (self.host, self.user))
        return Freeze(host, user, self.timestamp, truncate_text(self.reason, MAX_REASON_LENGTH))

    def __str__(self) -> str:
        """Return the phrase that completes "Landing is", as one line."""
        text = f"frozen by {self.user} on {self.host}" if self.user else f"frozen by {self.host}"
        text += time.strftime(" since %Y-%m-%d %H:%M UTC", time.gmtime(self.timestamp))
        text += f": {self.reason}" if self.reason else ""
        return escape_control_characters(" ".join(text.split()))


@dataclass(frozen=True)
class LeaseStatus:
    """The lease at one moment. The fields are named as in `status --json`."""

    state: LeaseState  # A malformed lease is HELD, with no `holder`.
    holder: str | None = None
    branch: str | None = None
    age: float | None = None  # Seconds since it was acquired.
    seconds_left: float | None = None
    by_hand: bool = False  # Whether `inv lock` acquired it.
    line: tuple[str, ...] = ()  # The waiting hosts, in queue order.
    findings: tuple[str, ...] = ()  # What `lock check` reports.

    def __str__(self) -> str:
        """Return the phrase that completes "The lease is"."""
        if self.state in (LeaseState.ABSENT, LeaseState.RELEASED):
            return "free"
        if self.holder is None:
            return "malformed, which counts as held"
        verb = "acquired manually" if self.by_hand else "acquired"
        description = (
            f"held by {self.holder} for {self.branch or 'no branch'}, "
            f"{verb} {format_duration(self.age or 0)} ago"
        )
        if self.state is LeaseState.EXPIRED:
            return f"expired: it was {description}"
        return f"{description}, with {format_duration(self.seconds_left or 0)} left"


def read_lease_status(trunk: Trunk, heads: Heads, timing: LockConfig) -> LeaseStatus:
    """Return the status of the lease of `trunk` and of its waiters, as of `heads`."""
    lease, waiters = LeaseRef(trunk).read_version(heads).lease, LeaseWaiters(trunk)
    hosts = tuple(dict.fromkeys(ticket.host for ticket in waiters.list_tickets(heads, lease)))
    return describe_lease(lease, time.time(), timing, hosts, tuple(waiters.list_problems(heads)))


def describe_lease(
    lease: Lease,
    now: float,
    timing: LockConfig,
    waiting_hosts: tuple[str, ...] = (),
    problems: tuple[str, ...] = (),
) -> LeaseStatus:
    """Return the status of `lease` at time `now`, with `problems` added to its findings."""
    state, findings = get_lease_state(lease, now), (*find_anomalies(lease, now, timing), *problems)
    record = get_unreleased_record(lease)
    if record is None:
        return LeaseStatus(state, line=waiting_hosts, findings=findings)
    return LeaseStatus(
        state,
        record.holder,
        record.branch or None,
        age=round(max(0, now - (record.acquired_at or record.expires - timing.ttl)), 1),
        seconds_left=round(max(0, record.expires - now), 1),
        by_hand=record.owner not in ("", DRIVER_OWNER),
        line=waiting_hosts,
        findings=findings,
    )
