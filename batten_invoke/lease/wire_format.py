"""The lease's text format, the branch that stores it, and which branch it authorises to run CI.

CI runs a vendored copy of this file on the runner's own Python, so it must stay compatible with
Python 3.8 and import only the standard library.
"""

from __future__ import annotations

import re
from collections.abc import Callable
from dataclasses import dataclass
from urllib.parse import quote

LEASE_BRANCH = "batten-land-lock"
TRY_PREFIX = "sluice/try/"
HEADER = "land-lock"
MAX_BYTES = 16 * 1024
RELEASED = 0  # The expiry time of a released lease.

# The exit statuses of `lock authorises`.
RUN = 0
STOP = 3

_KEYS = ("holder", "expires", "branch", "owner", "since", "turn", "nonce", "trunk")


@dataclass(frozen=True)
class LeaseRecord:
    """A well-formed lease. Times are in epoch seconds."""

    holder: str  # The host.
    expires: int
    branch: str = ""  # The branch that may run CI.
    owner: str = ""  # The host's driver, or one of its worktrees.
    acquired_at: int = 0
    served_ticket: str = ""
    nonce: str = ""
    trunk: str = ""  # Empty in a lease written by an earlier release.


@dataclass(frozen=True)
class MalformedLease:
    """A lease that cannot be parsed. It counts as held."""

    reason: str  # Never contains text from the lease.


@dataclass(frozen=True)
class Authorisation:
    """Whether a branch may run CI: `status` is RUN or STOP."""

    status: int
    reason: str
    warning: bool = False


def render_lease(lease: LeaseRecord) -> str:
    """Return `lease` as a commit message, with one line for each non-empty field."""
    fields = {
        "holder": lease.holder,
        "expires": lease.expires,
        "branch": lease.branch,
        "owner": lease.owner,
        "since": lease.acquired_at,
        "turn": lease.served_ticket,
        "trunk": lease.trunk,
        "nonce": lease.nonce,
    }
    lines = [f"{key}: {value}" for key, value in fields.items() if value != ""]
    if any("\n" in line for line in lines):
        raise ValueError("A lease field cannot contain a newline.")
    return "\n".join([HEADER, *lines, ""])


def parse_lease(data: bytes) -> LeaseRecord | MalformedLease:
    """Parse the commit message `data`, ignoring unknown keys."""
    if len(data) > MAX_BYTES:
        return MalformedLease(f"it exceeds the limit of {MAX_BYTES // 1024} KiB")
    header, *lines = data.decode(errors="surrogateescape").split("\n")
    if header.rstrip("\r") != HEADER:
        return MalformedLease(f"its first line is not {HEADER}")
    fields: dict[str, str] = {}
    for line in lines:
        key, _, value = line.partition(":")
        if key in fields:
            return MalformedLease(f"it has two {key}: lines")
        if key in _KEYS:
            fields[key] = value.strip(" \t\r")
    expires = _parse_timestamp(fields.get("expires", ""))
    if expires is None:
        return MalformedLease("it has no expires: line in epoch seconds")
    if not fields.get("holder"):
        return MalformedLease("it has no holder: line")
    return LeaseRecord(
        holder=fields["holder"],
        expires=expires,
        branch=fields.get("branch", ""),
        owner=fields.get("owner", ""),
        acquired_at=_parse_timestamp(fields.get("since", "")) or 0,
        served_ticket=fields.get("turn", ""),
        nonce=fields.get("nonce", ""),
        trunk=fields.get("trunk", ""),
    )


def _parse_timestamp(text: str) -> int | None:
    match = re.fullmatch(r"([0-9]{1,18})(\.[0-9]+)?", text)
    return int(match[1]) if match else None


def format_suffixed_branch(trunk: str) -> str:
    """Return the lease branch that only `trunk` can use."""
    return f"{LEASE_BRANCH}-{quote(trunk, safe='', errors='surrogateescape')}"


def select_lease_branch(
    trunk: str, is_default: bool, read_lease: Callable[[str], LeaseRecord | MalformedLease | None]
) -> str:
    """Return the branch that stores the lease of `trunk`, given `read_lease` for any branch.

    LEASE_BRANCH belongs to the trunk that its lease names, so a change of default branch moves
    no lease. `is_default` decides only while it names none. If an earlier release left `trunk`
    with a lease on both branches, the one that expires later counts.
    """
    suffixed_branch = format_suffixed_branch(trunk)
    unsuffixed, suffixed = read_lease(LEASE_BRANCH), read_lease(suffixed_branch)
    named_trunk = unsuffixed.trunk if isinstance(unsuffixed, LeaseRecord) else ""
    applies = named_trunk == trunk if named_trunk else is_default
    if applies and (suffixed is None or _get_expiry(unsuffixed) > _get_expiry(suffixed)):
        return LEASE_BRANCH
    return suffixed_branch


def _get_expiry(lease: LeaseRecord | MalformedLease | None) -> float:
    if isinstance(lease, LeaseRecord):
        return lease.expires
    return RELEASED if lease is None else float("inf")


def authorise_ci(
    lease: LeaseRecord | MalformedLease | None, branch: str, now: float
) -> Authorisation:
    """Decide whether `branch` may run CI. Only an unexpired `lease` for another branch stops it."""
    if lease is None:
        return Authorisation(RUN, "there is no lease")
    if isinstance(lease, MalformedLease):
        return Authorisation(RUN, f"the lease is malformed: {lease.reason}", warning=True)
    if lease.expires == RELEASED:
        return Authorisation(RUN, "the lease is released")
    if lease.expires <= now:
        return Authorisation(RUN, f"the lease of {lease.holder} has expired")
    if not lease.branch:
        return Authorisation(RUN, f"the lease of {lease.holder} names no branch", warning=True)
    reason = f"{lease.holder} holds the lease for {lease.branch}"
    if branch == lease.branch:
        return Authorisation(RUN, reason)
    if branch.startswith(TRY_PREFIX):
        return Authorisation(RUN, f"{reason}, and try branches are never stopped")
    return Authorisation(STOP, reason)
