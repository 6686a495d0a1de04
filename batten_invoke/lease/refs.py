"""Storing the lease: its ref, its local receipt, and the refs with its waiters' tickets."""

import os
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

from msgspec import Struct, field

from batten_invoke.clone import Clone, compute_digest
from batten_invoke.git.host_records import HostRecordStore
from batten_invoke.git.remote import (
    AtomicPushUnsupportedError,
    Heads,
    PushError,
    PushUnconfirmedError,
    RefUpdate,
    RemoteUnreachableError,
)
from batten_invoke.git.trunk import Trunk
from batten_invoke.lease.arbitration import (
    Lease,
    Ticket,
    get_next_number,
    get_served_ticket,
    get_unreleased_record,
    is_free,
    sort_pending_tickets,
)
from batten_invoke.lease.wire_format import (
    LEASE_BRANCH,
    LeaseRecord,
    format_suffixed_branch,
    parse_lease,
    render_lease,
    select_lease_branch,
)
from batten_invoke.serialization import read_cached_record, write_record


@dataclass(frozen=True)
class LeaseVersion:
    """The `lease` stored in commit `sha` on the remote's branch `lease_branch`."""

    lease_branch: str
    sha: str | None
    lease: Lease


class LeaseChangedError(Exception):
    """A compare-and-swap failed because the lease is now `version`, as listed in `heads`."""

    def __init__(self, heads: Heads, version: LeaseVersion) -> None:
        self.heads = heads
        self.version = version


class LeaseRef:
    """Reads and writes the lease of `trunk`. `latest` is the last version read or written."""

    def __init__(self, trunk: Trunk) -> None:
        self.trunk = trunk
        self.latest = LeaseVersion(LEASE_BRANCH, None, None)
        self._remote = trunk.remote
        self._suffixed_branch = format_suffixed_branch(trunk.name)
        self._leases_by_sha: dict[str | None, Lease] = {}
        self._trunk_sha: str | None = None

    def read_version(self, heads: Heads, *, for_write: bool = False) -> LeaseVersion:
        """Return the lease as of `heads`. Pass `for_write` if the result may be replaced."""
        leases = self._read_leases(heads)
        is_default = self._may_use_unsuffixed_branch(leases, for_write)
        branch = select_lease_branch(self.trunk.name, is_default, leases.get)
        version = self.latest = LeaseVersion(branch, heads.get(branch), leases.get(branch))
        self._trunk_sha = heads.get(self.trunk.name)
        return version

    def fetch_version(self) -> tuple[Heads, LeaseVersion]:
        """Fetch trunk and the bookkeeping branches, and return them with the current lease."""
        heads = self._remote.fetch_heads(self.trunk.name)
        return heads, self.read_version(heads)

    def create_version(self, previous: LeaseVersion, record: LeaseRecord) -> LeaseVersion:
        """Commit `record` locally as the successor of `previous`."""
        # Without a nonce the SHA could repeat, and git accepts such a push without comparing.
        record = replace(record, trunk=self.trunk.name, nonce=os.urandom(16).hex())
        return replace(previous, sha=self._remote.create_commit(render_lease(record)), lease=record)

    def swap_version(
        self,
        old: LeaseVersion,
        new: LeaseVersion,
        updates: Sequence[RefUpdate] = (),
        timeout: float | None = None,
    ) -> None:
        """Replace `old` with `new`, in one atomic push with `updates`.

        Raises LeaseChangedError if another write came first, PushError if the lease is still
        `old`, and RemoteUnreachableError if the result is unknown.
        """
        lease_update = RefUpdate(old.lease_branch, old.sha, new.sha or "")
        try:
            self._remote.push_updates(lease_update, *updates, timeout=timeout)
        except AtomicPushUnsupportedError:
            raise
        except PushError:
            heads, current = self.fetch_version()
            if current.sha == old.sha:
                raise
            if current.sha != new.sha:
                raise LeaseChangedError(heads, current) from None
        self.latest = new
        trunk_shas = (update.new for update in updates if update.branch == self.trunk.name)
        self._trunk_sha = next(trunk_shas, self._trunk_sha)
        self._update_receipt(new.lease)

    def push_in_order(self, updates: Sequence[RefUpdate], timeout: float | None = None) -> None:
        """Push `updates` one by one, for a remote without atomic pushes. Nothing is rolled back."""
        for update in updates:
            try:
                self._remote.push_updates(update, timeout=timeout)
            except PushError as error:
                sha = self._remote.fetch_heads(self.trunk.name).get(update.branch)
                if sha == update.old and isinstance(error, PushUnconfirmedError):
                    raise RemoteUnreachableError(f"{error} It may still complete.") from None
                if sha != update.new:
                    raise

    def _read_leases(self, heads: Heads) -> dict[str, Lease]:
        branches = [self._suffixed_branch]
        # Once a secondary trunk has its own branch, it need not fetch the default trunk's lease.
        if self.trunk.is_default or self._suffixed_branch not in heads:
            branches.append(LEASE_BRANCH)
        shas = {branch: heads[branch] for branch in branches if branch in heads}
        known = {**self._leases_by_sha, self.latest.sha: self.latest.lease}
        messages = self._remote.read_messages(sha for sha in shas.values() if sha not in known)
        known.update((sha, parse_lease(message)) for sha, message in messages.items())
        self._leases_by_sha = {sha: known[sha] for sha in shas.values()}
        return {branch: known[sha] for branch, sha in shas.items()}

    def _may_use_unsuffixed_branch(self, leases: dict[str, Lease], for_write: bool) -> bool:
        """Return whether LEASE_BRANCH applies to this trunk while its lease names no trunk."""
        lease = leases.get(LEASE_BRANCH)
        if isinstance(lease, LeaseRecord) and lease.trunk:
            return False
        if not is_free(lease):
            # An earlier release wrote it, for whichever branch its clone had cached as default.
            return self.trunk.is_default or self._is_remote_default
        # The first write fixes the branch, so clones that race for it must all choose the same.
        is_first_write = for_write and self._suffixed_branch not in leases
        return self._is_remote_default if is_first_write else self.trunk.is_default

    @cached_property
    def _is_remote_default(self) -> bool:
        default_branch = self._remote.fetch_default_branch()
        return default_branch == self.trunk.name if default_branch else self.trunk.is_default

    def _update_receipt(self, lease: Lease) -> None:
        """Replace every receipt with that of `lease`, if it is held. Ignores a disk error."""
        directory = self.trunk.state_directory
        if not (record := get_unreleased_record(lease)):
            remove_receipts(directory)
            return
        path = directory / _get_receipt_filename(record.branch)
        receipt = LeaseReceipt(record.expires, self.trunk.name, self._trunk_sha)
        with suppress(OSError):
            remove_receipts(directory, except_path=path)
            write_record(path, receipt, sync=False)


class LeaseReceipt(Struct, frozen=True):
    """The lease as of its holder's last write, for the ready guard, which has no network."""

    expires: int = field(name="expires")
    trunk: str = field(name="trunk")
    tip: str | None = field(name="tip")  # Trunk's SHA.


def find_lease_receipt(clone: Clone, branch: str) -> LeaseReceipt | None:
    """Return the receipt of `branch` that expires last, for any trunk."""
    paths = clone.state_directory.glob(f"trunks/*/{_get_receipt_filename(branch)}")
    receipts = filter(None, (read_cached_record(LeaseReceipt, path) for path in paths))
    return max(receipts, key=lambda receipt: receipt.expires, default=None)


def remove_receipts(directory: Path, except_path: Path | None = None) -> None:
    """Delete the receipts in `directory`, other than `except_path`."""
    for path in directory.glob("lease-*.json"):
        if path != except_path:
            with suppress(OSError):
                path.unlink()


def _get_receipt_filename(branch: str) -> str:
    return f"lease-{compute_digest(branch)}.json"


class HostTickets(Struct, frozen=True):
    """One host's ticket numbers: one for its driver, and one for each waiting worktree."""

    numbers_by_owner: dict[str, int] = field(default_factory=dict, name="numbers")


class LeaseWaiters:
    """The queue for the lease of `trunk`. Each host publishes its tickets on its own `branch`."""

    def __init__(self, trunk: Trunk) -> None:
        self._trunk_name, self._host = trunk.name, trunk.clone.host
        self._store = HostRecordStore(trunk.remote, self._host, f"line/{trunk.slug}", HostTickets)
        self.branch = self._store.branch

    def list_tickets(self, heads: Heads, lease: Lease) -> list[Ticket]:
        """Return the tickets in `heads` that `lease` has not served, in queue order."""
        tickets = [
            Ticket(number, host, owner)
            for host, record in self._store.read_records(heads).by_host.items()
            for owner, number in record.numbers_by_owner.items()
            if owner.isascii() and owner.isalnum() and len(owner) <= 64
        ]
        return sort_pending_tickets(tickets, get_served_ticket(lease))

    def list_problems(self, heads: Heads) -> list[str]:
        """Return a message for each host whose tickets cannot be decoded."""
        return self._store.read_records(heads).problems

    def add_ticket(self, heads: Heads, lease: Lease, owner: str) -> None:
        """Publish a ticket for `owner` at the end of the queue."""
        number = get_next_number(self.list_tickets(heads, lease), get_served_ticket(lease))
        numbers = self._get_other_numbers(heads, lease, owner) | {owner: number}
        try:
            self._store.publish_record(heads, HostTickets(numbers))
        except PushError:
            # A changed ref means a lost reply or another owner's write. The next poll shows which.
            new_heads = self._store.remote.fetch_heads(self._trunk_name)
            if new_heads.get(self.branch) == heads.get(self.branch):
                raise

    def remove_ticket(self, heads: Heads, lease: Lease, owner: str) -> None:
        """Withdraw the ticket of `owner`, keeping those of this host's other owners."""
        if numbers := self._get_other_numbers(heads, lease, owner):
            self._store.publish_record(heads, HostTickets(numbers))
        else:
            self._store.remove_record(heads, HostTickets())

    def _get_other_numbers(self, heads: Heads, lease: Lease, owner: str) -> dict[str, int]:
        tickets = self.list_tickets(heads, lease)
        return {t.owner: t.number for t in tickets if t.host == self._host and t.owner != owner}
