"""The checkouts as `inv status` and `inv doctor` list them.

Each host publishes a report of its failed teardowns on the remote, so those are listed everywhere.
"""

import shlex
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from msgspec import Struct, field

from batten_invoke.checkouts.allocation import (
    CLAIM_SUFFIX,
    CLONE_LINK_NAME,
    WorkingCopyPool,
    list_trash,
    read_claims,
)
from batten_invoke.checkouts.registry import is_gone_from_disk, read_registry
from batten_invoke.checkouts.state_machine import Checkout, CheckoutKind, CheckoutState
from batten_invoke.clone import Clone, compute_digest, get_machine_directory
from batten_invoke.errors import UnavailableError
from batten_invoke.git.cli import get_network_timeout
from batten_invoke.git.host_records import HostRecordStore
from batten_invoke.git.remote import Heads, Remote
from batten_invoke.git.trunk import Trunk
from batten_invoke.messages import format_command
from batten_invoke.serialization import create_mutex, encode_record, write_record

MAX_REPORTED_FAILURES = 200


class TeardownFailure(Struct, frozen=True):
    name: str = field(name="name")
    failure_count: int = field(default=0, name="tries")
    reason: str | None = field(default=None, name="failure")
    failed_at: float | None = field(default=None, name="failed_at")
    is_held: bool = field(default=False, name="held")


class TeardownFailureReport(Struct, frozen=True):
    failures: tuple[TeardownFailure, ...] = field(default=(), name="failing")


class CheckoutSummary(Struct, frozen=True):
    """One checkout, with the fields of `inv status --json`."""

    name: str = field(name="name")
    kind: CheckoutKind = field(name="kind")
    state: CheckoutState = field(name="state")
    tries: int = field(name="tries")
    host: str = field(name="host")
    failure: str | None = field(name="failure")
    failed_at: float | None = field(name="failed_at")
    # The remaining fields are known only on the checkout's own host.
    path: str | None = field(default=None, name="path")
    log: str | None = field(default=None, name="log")
    ports: dict[str, int] | None = field(default=None, name="ports")
    gone: bool = field(default=False, name="gone")


@dataclass(frozen=True)
class CheckoutListing:
    rows: list[CheckoutSummary]
    problems: list[str]  # One for each local or remote record that could not be read.


@dataclass(frozen=True)
class Leftover:
    path: Path
    problem: str
    remediation: str  # A shell command.


def list_checkouts(
    clone: Clone, remote: Remote | None = None, heads: Heads | None = None
) -> CheckoutListing:
    """List this host's checkouts and, given `remote` and `heads`, other hosts' failing ones."""
    registry = read_registry(clone)
    rows = [_summarize_checkout(checkout, clone.host) for checkout in registry.checkouts]
    problems = [str(error) for error in registry.unreadable.values()]
    if remote is None or heads is None:
        return CheckoutListing(rows, problems)
    try:
        reports = create_report_store(remote, clone.host).read_records(heads)
    except UnavailableError as error:
        return CheckoutListing(rows, [*problems, str(error)])
    rows += [
        _summarize_failure(failure, host)
        for host, report in sorted(reports.by_host.items())
        if host != clone.host
        for failure in report.failures[:MAX_REPORTED_FAILURES]
    ]
    return CheckoutListing(rows, [*problems, *reports.problems])


def find_leftovers(clone: Clone) -> list[Leftover]:
    """Return what deleted clones, and the checkouts of `clone`, have left on this machine."""
    return [*_find_deleted_clones(), *_find_clone_leftovers(clone)]


def create_report_store(remote: Remote, host: str) -> HostRecordStore[TeardownFailureReport]:
    return HostRecordStore(remote, host, "releases", TeardownFailureReport)


def is_report_outdated(trunk: Trunk) -> bool:
    """Return whether the report changed since it was published. This makes no network call."""
    if trunk.is_local:
        return False
    path = _get_published_path(trunk)
    empty = encode_record(TeardownFailureReport()).encode()
    published = path.read_bytes() if path.exists() else empty
    return published != encode_record(_build_report(trunk)).encode()


def publish_report(trunk: Trunk) -> None:
    """Publish this host's report on the remote of `trunk`, if it is outdated."""
    if not is_report_outdated(trunk):
        return
    path, store = _get_published_path(trunk), create_report_store(trunk.remote, trunk.clone.host)
    with create_mutex(path.with_suffix(".lock"), timeout=3 * get_network_timeout()):
        while is_report_outdated(trunk):
            path.write_bytes(b"")  # After a crash, the next caller finds the report outdated.
            report, heads = _build_report(trunk), trunk.remote.fetch_heads(trunk.name)
            if report.failures:
                store.publish_record(heads, report)
            else:
                store.remove_record(heads, report)
            write_record(path, report)


def _get_published_path(trunk: Trunk) -> Path:
    return trunk.clone.state_directory / f"releases-{compute_digest(trunk.remote.name)}.json"


def _build_report(trunk: Trunk) -> TeardownFailureReport:
    failures = [
        TeardownFailure(
            checkout.name,
            checkout.failure_count,
            checkout.failure,
            checkout.failed_at,
            is_held=checkout.state is CheckoutState.HELD,
        )
        for checkout in read_registry(trunk.clone).checkouts
        if checkout.kind is CheckoutKind.CANDIDATE and checkout.failure_count
    ]
    return TeardownFailureReport(tuple(failures[-MAX_REPORTED_FAILURES:]))


def _summarize_checkout(checkout: Checkout, host: str) -> CheckoutSummary:
    return CheckoutSummary(
        name=checkout.name,
        kind=checkout.kind,
        state=checkout.state,
        tries=checkout.failure_count,
        host=host,
        failure=checkout.failure,
        failed_at=checkout.failed_at,
        path=checkout.path,
        log=checkout.log,
        ports=checkout.ports,
        gone=is_gone_from_disk(checkout),
    )


def _summarize_failure(failure: TeardownFailure, host: str) -> CheckoutSummary:
    return CheckoutSummary(
        name=failure.name[:300],
        kind=CheckoutKind.CANDIDATE,
        state=CheckoutState.HELD if failure.is_held else CheckoutState.TEARING_DOWN,
        tries=failure.failure_count,
        host=host,
        failure=failure.reason and failure.reason[:100],
        failed_at=failure.failed_at,
    )


def _find_deleted_clones() -> Iterator[Leftover]:
    for directory in sorted(get_machine_directory().glob("*")):
        link = directory / CLONE_LINK_NAME
        if link.is_symlink() and not link.exists():
            problem = f"working copies of {link.readlink()}, which has been moved or deleted"
            yield Leftover(directory, problem, _format_removal(directory))


def _find_clone_leftovers(clone: Clone) -> Iterator[Leftover]:
    pool_directory = WorkingCopyPool(clone).directory
    for path in list_trash(pool_directory):
        problem = "files of a freed checkout that this user has no permission to delete"
        yield Leftover(path, problem, f"sudo {_format_removal(path)}")
    for name, record_path in read_claims(pool_directory).items():
        if not record_path.exists():
            path = pool_directory / name
            remediation = _format_removal(path, path.with_suffix(CLAIM_SUFFIX))
            yield Leftover(path, "a working copy whose record has been deleted", remediation)
    for checkout in read_registry(clone).checkouts:
        if checkout.path and is_gone_from_disk(checkout):
            problem = f"the working copy of {checkout.name} was deleted before its teardown"
            yield Leftover(Path(checkout.path), problem, format_command("release", "--gone"))


def _format_removal(*paths: Path) -> str:
    return shlex.join(["rm", "-rf", *map(str, paths)])
