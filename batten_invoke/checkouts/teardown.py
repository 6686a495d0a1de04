"""Tearing a checkout down. Each function takes a registry entry that the caller has locked."""

import os
import time
from contextlib import suppress
from functools import partial
from pathlib import Path

import psutil
from msgspec import field
from msgspec.structs import replace

from batten_invoke.checkouts.allocation import WorkingCopyPool, free_ports
from batten_invoke.checkouts.execution import CommandContext
from batten_invoke.checkouts.provisioning import create_scratch_directory, get_support_directory
from batten_invoke.checkouts.registry import RegistryEntry, is_gone_from_disk
from batten_invoke.checkouts.run_logs import (
    append_log_note,
    create_log,
    mark_log_failed,
    read_log_tail,
)
from batten_invoke.checkouts.state_machine import (
    Checkout,
    CheckoutKind,
    CheckoutState,
    apply_failure,
    is_reusable,
)
from batten_invoke.clone import Clone
from batten_invoke.errors import InvalidRequestError, UnavailableError
from batten_invoke.events import Journal
from batten_invoke.filesystem import remove_path
from batten_invoke.messages import format_command
from batten_invoke.process import is_running, terminate_matching
from batten_invoke.serialization import Event


class _CheckoutEvent(Event, frozen=True):
    name: str = field(name="name")
    kind: CheckoutKind = field(name="kind")
    failure_count: int = field(name="tries")


class CheckoutFreed(_CheckoutEvent, frozen=True, tag="released", omit_defaults=True):
    was_skipped: bool = field(name="accepted", default=False)
    failure: str | None = field(name="failure", default=None)


class TeardownFailed(_CheckoutEvent, frozen=True, tag="release_failed"):
    failure: str = field(name="failure")
    is_held: bool = field(name="held")
    log: str = field(name="log")


class GoneCheckoutFreed(_CheckoutEvent, frozen=True, tag="gone"):
    path: str | None = field(name="path")
    has_run_commands: bool = field(name="ran")
    failure: str | None = field(name="failure")
    output: str | None = field(name="output")


class TeardownInterrupted(Event, frozen=True, tag="release_error"):
    """An error of our own ended a background teardown, or the publishing of its failure."""

    error: str = field(name="error")


def record_event(clone: Clone, event: Event) -> None:
    Journal.in_directory(clone.data_directory).append_event(event)


def tear_down_checkout(entry: RegistryEntry, max_retries: int) -> bool:
    """Run the stored teardown once, and return whether the checkout is now freed."""
    checkout = entry.checkout
    _raise_if_gone(checkout)
    if checkout.is_provisioned and checkout.teardown.commands:
        assert checkout.path
        if checkout.state is CheckoutState.ACTIVE:
            entry.update_record(state=CheckoutState.TEARING_DOWN)
        failure, log = _run_teardown_commands(entry, Path(checkout.path))
        if failure:
            failed = apply_failure(checkout, failure, now=time.time(), max_retries=max_retries)
            entry.save_record(replace(failed, log=str(log)))
            is_held = failed.state is CheckoutState.HELD
            event = TeardownFailed(*_get_identity(failed), failure, is_held, str(log))
            record_event(entry.clone, event)
            return False
    free_checkout(entry, reuse=is_reusable(checkout))
    record_event(entry.clone, CheckoutFreed(*_get_identity(checkout)))
    return True


def skip_teardown(entry: RegistryEntry) -> None:
    """Free the checkout without running its teardown commands."""
    checkout = entry.checkout
    _raise_if_gone(checkout)
    free_checkout(entry)
    event = CheckoutFreed(*_get_identity(checkout), was_skipped=True, failure=checkout.failure)
    record_event(entry.clone, event)


def tear_down_gone_checkout(entry: RegistryEntry) -> str | None:
    """Run the stored teardown at most once, free the checkout, and return any failure."""
    has_commands = bool(entry.checkout.teardown.commands)
    failure = output = None
    if entry.checkout.gone_teardown_started:
        failure = "interrupted" if has_commands else None
    else:
        entry.update_record(gone_teardown_started=True)
        if has_commands:
            failure, log = _run_teardown_commands(entry, Path(entry.checkout.scratch_directory))
            output = read_log_tail(log) if failure else None
    free_checkout(entry)
    checkout = entry.checkout
    event = GoneCheckoutFreed(
        *_get_identity(checkout), checkout.path, has_commands, failure, output
    )
    record_event(entry.clone, event)
    return failure


def free_checkout(entry: RegistryEntry, *, reuse: bool = False) -> None:
    """Terminate the checkout's processes, and free its files, ports and record."""
    checkout = entry.checkout
    terminate_matching(partial(find_orphaned_processes, checkout))
    # After a crash from here on, no command runs again and a missing working copy is not "gone".
    with suppress(OSError):  # On a full disk, continuing is what frees space.
        entry.update_record(
            is_provisioned=False, is_persistent=False, state=CheckoutState.TEARING_DOWN
        )
    with suppress(OSError):
        remove_path(Path(checkout.scratch_directory))
    if checkout.kind is CheckoutKind.WORKTREE:
        remove_path(get_support_directory(entry))
    free_claims(entry, reuse=reuse)


def free_claims(entry: RegistryEntry, *, reuse: bool = False) -> None:
    """Free the working copy and ports of `entry`, and delete its record, which may be corrupt."""
    WorkingCopyPool(entry.clone).return_copies(entry.path, reuse=reuse)
    free_ports(entry.path)
    entry.delete_record()


def find_orphaned_processes(checkout: Checkout) -> list[psutil.Process]:
    """Return the running processes that the commands of `checkout` left behind."""
    directories = [os.path.realpath(checkout.scratch_directory)]
    if checkout.path and checkout.kind is not CheckoutKind.WORKTREE:
        directories.append(os.path.realpath(checkout.path))
    orphans = set()
    for pid in psutil.pids():
        with suppress(psutil.Error, OSError):
            process = psutil.Process(pid)
            if _belongs_to_checkout(process, checkout.scratch_directory, directories):
                orphans.update([process, *process.children(recursive=True)])
    if orphans:  # The caller may be in a shell that one of the checkout's commands opened.
        orphans -= {psutil.Process(), *psutil.Process().parents()}
    return list(filter(is_running, orphans))


def format_recovery_commands(name: str) -> str:
    """Return the commands that free the checkout `name` after a failed teardown."""
    return (
        f"To retry, run: {format_command('release', name)}\n"
        f"To free it without a teardown, run: {format_command('release', name, '--accept-failure')}"
    )


def _belongs_to_checkout(
    process: psutil.Process, scratch_directory: str, directories: list[str]
) -> bool:
    variables = process.environ()
    if "HOME" in variables or "BATTEN_SCRATCH" in variables:
        return variables.get("BATTEN_SCRATCH") == scratch_directory
    # Redis, nginx and PostgreSQL overwrite their environment with a title. A user's shell does not.
    return any(map(Path(process.cwd()).is_relative_to, directories)) and process.terminal() is None


def _raise_if_gone(checkout: Checkout) -> None:
    if is_gone_from_disk(checkout):
        raise InvalidRequestError(
            f"The working copy of {checkout.name} was deleted: {checkout.path}. The next landing "
            f"tears it down. To do that now, run: {format_command('release', '--gone')}",
            code="checkout-gone",
        )


def _run_teardown_commands(entry: RegistryEntry, directory: Path) -> tuple[str | None, Path]:
    """Return the first failure and the log. The failure is published, so it contains no output."""
    teardown = entry.checkout.teardown
    log = create_log(entry.clone, f"{entry.checkout.name} release")
    context = CommandContext(directory, teardown.env, log, descriptors=[entry.lock_descriptor])
    failure = None
    for command in teardown.commands:
        try:
            create_scratch_directory(entry.checkout)
            result = context.run_command(command, teardown.timeout, pipefail=False)
            failure = failure or (None if result.exit_status == 0 else result.format_reason())
        except (OSError, UnavailableError) as error:
            append_log_note(log, str(error))
            failure = failure or "could not start"
    if failure:
        mark_log_failed(log)
    return failure, log


def _get_identity(checkout: Checkout) -> tuple[str, CheckoutKind, int]:
    return checkout.name, checkout.kind, checkout.failure_count
