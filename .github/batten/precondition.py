"""Cancels a CI run while another branch holds the landing lease.

Written by batten-invoke's `inv init`, which also updates it. CI runs trunk's copy.
"""

from __future__ import annotations

import os
import re
import subprocess
import time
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


CANCEL_TIMEOUT = 120


def main() -> None:
    branch, trunk = os.environ["GITHUB_HEAD_REF"], os.environ["GITHUB_BASE_REF"]
    is_default = trunk == os.environ["BATTEN_DEFAULT_BRANCH"]
    lease_branch = select_lease_branch(trunk, is_default, _read_lease)
    authorisation = authorise_ci(_read_lease(lease_branch), branch, time.time())
    summary = f"Read {lease_branch}: {authorisation.reason}."
    if authorisation.status != STOP:
        _print_annotation("warning" if authorisation.warning else "", f"{summary} {branch} runs.")
        return
    _print_annotation(
        "notice", f"{summary} Cancelling this run of {branch}. To test it, run: inv land"
    )
    error = _cancel_run()
    if not error:
        # Cancellation is asynchronous. Failing would report a false failure, and returning would
        # start the job's other steps.
        time.sleep(float(os.environ.get("BATTEN_CANCEL_SECONDS") or CANCEL_TIMEOUT))
    _print_annotation("warning", f"{branch} runs anyway: {error or 'the cancellation timed out'}.")


def _read_lease(lease_branch: str) -> LeaseRecord | MalformedLease | None:
    def run_git(*arguments: str) -> bytes:
        return subprocess.run(["git", *arguments], check=True, stdout=subprocess.PIPE).stdout

    ref = f"refs/heads/{lease_branch}"
    sha = run_git("for-each-ref", "--format=%(objectname)", ref).decode().strip()
    return parse_lease(run_git("cat-file", "commit", sha).split(b"\n\n", 1)[-1]) if sha else None


def _cancel_run() -> str | None:
    """Request the cancellation of the current run. Return the reason if the request fails."""
    import urllib.error
    import urllib.request

    url = "{GITHUB_API_URL}/repos/{GITHUB_REPOSITORY}/actions/runs/{GITHUB_RUN_ID}/cancel"
    request = urllib.request.Request(url.format(**os.environ), b"", method="POST")
    request.add_unredirected_header("Authorization", f"Bearer {os.environ['BATTEN_TOKEN']}")
    try:
        with urllib.request.urlopen(request, timeout=20) as response:
            status = response.status
    except urllib.error.HTTPError as error:
        status = error.code
    except OSError as error:
        return f"the forge is unreachable ({error})"
    if status in (202, 409):  # 409: another job of this run requested it first.
        return None
    return f"cancelling needs `actions: write`, which a fork's token never has (HTTP {status})"


def _print_annotation(level: str, text: str) -> None:
    """Print `text` at `level`, escaped: the runner executes `::...` and `##[...]` in output."""
    text = ascii(text)[1:-1].replace("##[", "## [")
    print(f"::{level}::{text.replace('%', '%25')}" if level else text, flush=True)


if __name__ == "__main__":
    main()
