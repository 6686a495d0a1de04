"""`inv release`: tear a checkout down on request."""

from contextlib import suppress

from batten_invoke.checkouts.inventory import list_checkouts, publish_report
from batten_invoke.checkouts.registry import (
    CheckoutLockedError,
    RegistryEntry,
    get_fallback_name,
    get_record_path,
    is_gone_from_disk,
    read_registry,
)
from batten_invoke.checkouts.run_logs import format_log_tail, prune_logs
from batten_invoke.checkouts.state_machine import Checkout, CheckoutKind, CheckoutState
from batten_invoke.checkouts.teardown import (
    format_recovery_commands,
    free_claims,
    skip_teardown,
    tear_down_checkout,
    tear_down_gone_checkout,
)
from batten_invoke.checkouts.verification import get_worktree_checkout_name
from batten_invoke.clone import Clone
from batten_invoke.errors import BattenError, CorruptRecordError, InvalidRequestError
from batten_invoke.git.trunk import Trunk
from batten_invoke.messages import format_command, format_count, format_list, print_message
from batten_invoke.policy import get_release_retries


def run_release(
    name: str | None = None, *, accept_failure: bool = False, gone: bool = False
) -> int:
    """Tear down the checkout `name`, or the caller's worktree's. Return 1 if the teardown failed.

    `accept_failure` skips the teardown commands. `gone` selects every deleted working copy.
    """
    if gone and (name is not None or accept_failure):
        raise InvalidRequestError(
            f"--gone takes no name and no other option. Run: {format_command('release', '--gone')}",
            code="conflicting-options",
        )
    clone, exit_status = Clone.from_directory(), 0
    if gone:
        _tear_down_gone_checkouts(clone)
    else:
        checkout_name = get_worktree_checkout_name(clone.worktree) if name is None else name
        with _lock_entry(clone, checkout_name) as entry:
            if not entry.path.exists():
                _report_unknown_name(clone, name)
                return 0
            exit_status = _tear_down_entry(entry, checkout_name, accept_failure)
    prune_logs(clone)
    try:
        publish_report(Trunk.from_clone(clone))
    except (BattenError, OSError) as error:
        print_message(f"The next landing will publish this change to the other hosts. {error}")
    return exit_status


def _tear_down_gone_checkouts(clone: Clone) -> None:
    messages = []
    for checkout in filter(is_gone_from_disk, read_registry(clone).checkouts):
        with suppress(CheckoutLockedError), RegistryEntry.from_name(clone, checkout.name) as entry:
            if entry.load_record() and is_gone_from_disk(entry.checkout):
                failure = tear_down_gone_checkout(entry)
                detail = f", although checkout.release failed ({failure})" if failure else ""
                messages.append(f"Freed {checkout.name}{detail}.")
    print_message("\n".join(messages) or "Nothing to release: no working copy has been deleted.")


def _lock_entry(clone: Clone, name: str) -> RegistryEntry:
    registry = read_registry(clone)
    corrupt_paths = {get_fallback_name(path): path for path in registry.unreadable}
    try:
        return RegistryEntry(clone, corrupt_paths.get(name) or get_record_path(clone, name))
    except CheckoutLockedError:
        checkout = next((each for each in registry.checkouts if each.name == name), None)
        activity = "being torn down"
        if checkout and checkout.state is CheckoutState.ACTIVE and not checkout.is_persistent:
            activity = "starting" if checkout.kind is CheckoutKind.PREVIEW else "running the gate"
        raise InvalidRequestError(
            f"{name} is {activity}. Wait for that to finish. See: {format_command('status')}",
            code="checkout-in-use",
        ) from None


def _tear_down_entry(entry: RegistryEntry, name: str, accept_failure: bool) -> int:
    try:
        entry.load_record()
    except CorruptRecordError as error:
        if not accept_failure:
            raise InvalidRequestError(str(error), code=error.code) from None
        free_claims(entry)
        print_message(f"Freed {name}. Its record was corrupt, so its processes were not found.")
        return 0
    if accept_failure:
        skip_teardown(entry)
        print_message(f"Freed {name} without running checkout.release.")
    elif tear_down_checkout(entry, get_release_retries(entry.clone, entry.checkout.trunk)):
        print_message(f"Released {name}.")
    else:
        print_message(_format_failure(entry.checkout))
        return 1
    return 0


def _format_failure(checkout: Checkout) -> str:
    held = ", and the checkout is held" if checkout.state is CheckoutState.HELD else ""
    return (
        f"{format_log_tail(checkout.log)}checkout.release failed for {checkout.name} "
        f"({checkout.failure}). It has failed {format_count(checkout.failure_count, 'time')}"
        f"{held}. Log: {checkout.log}\n{format_recovery_commands(checkout.name)}"
    )


def _report_unknown_name(clone: Clone, name: str | None) -> None:
    """Print the names that exist. Raises InvalidRequestError if `name` is on another host."""
    heads = remote = None
    if name is not None:
        try:
            trunk = Trunk.from_clone(clone)
            remote, heads = trunk.remote, trunk.remote.fetch_heads(trunk.name)
        except BattenError as error:
            print_message(f"Cannot list the other hosts' checkouts. {error}")
    names = []
    for row in list_checkouts(clone, remote, heads).rows:
        if row.name == name and row.host != clone.host:
            raise InvalidRequestError(
                f"{name} is on the host {row.host}, and only that clone can release it. "
                f"There, run: {format_command('release', name)}",
                code="checkout-on-other-host",
            )
        names.append(row.name if row.host == clone.host else f"{row.name} (on {row.host})")
    subject = "for this worktree" if name is None else f"named {name}"
    existing = f"These exist: {format_list(names, 20)}" if names else "This host has no checkouts."
    print_message(f"There is nothing to release {subject}. {existing}")
