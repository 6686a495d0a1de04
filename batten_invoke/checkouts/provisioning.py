"""Creating a checkout: its record first, then its files, scratch directory, ports and variables."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from threading import Event

from msgspec.structs import replace

from batten_invoke.checkouts.allocation import (
    WorkingCopyPool,
    create_storage_directory,
    get_port_variable,
    get_storage_directory,
    reserve_port,
)
from batten_invoke.checkouts.execution import CommandContext
from batten_invoke.checkouts.registry import RegistryEntry
from batten_invoke.checkouts.run_logs import create_log
from batten_invoke.checkouts.state_machine import Checkout, CheckoutKind, CheckoutState, Teardown
from batten_invoke.config import Config, list_gate_commands
from batten_invoke.errors import InvalidRequestError, UnavailableError
from batten_invoke.git.trunk import Trunk
from batten_invoke.isolation.environment import SubmitterEnvironment, select_variables
from batten_invoke.isolation.python_isolation import PythonIsolation
from batten_invoke.slots.context import SLOT_MARKERS
from batten_invoke.slots.semaphore import Slot

# A socket path is limited to 104 bytes, and gates create sockets in their scratch directory.
_MAX_TMPDIR_BYTES = 50


@dataclass(frozen=True)
class PreparedCheckout:
    """A checkout that is ready to run commands."""

    entry: RegistryEntry
    directory: Path
    log: Path
    isolation: PythonIsolation
    environment: SubmitterEnvironment

    def build_variables(self, *policies: Config) -> dict[str, str]:
        """Return the environment of a command that runs under `policies`."""
        checkout = self.entry.checkout
        return {
            **self.isolation.apply_to_variables(select_variables(self.environment, policies)),
            "BATTEN_CHECKOUT": checkout.name,
            "BATTEN_SCRATCH": checkout.scratch_directory,
            **{get_port_variable(name): str(port) for name, port in checkout.ports.items()},
        }

    def build_context(
        self, policy: Config, slot: Slot | None = None, stop: Event | None = None
    ) -> CommandContext:
        """Return a context whose commands hold the checkout's lock, and `slot` if it is given."""
        env = self.build_variables(policy) | (SLOT_MARKERS if slot else {})
        descriptors = (self.entry.lock_descriptor, *(slot.descriptors if slot else ()))
        on_start = slot.register_process if slot else None
        return CommandContext(self.directory, env, self.log, stop, descriptors, on_start)


def register_checkout(
    entry: RegistryEntry,
    name: str,
    kind: CheckoutKind,
    trunk: Trunk,
    environment: SubmitterEnvironment,
) -> None:
    """Write the first record to `entry`, so that a teardown finds whatever is allocated next."""
    storage_directory = get_storage_directory(trunk.clone)
    is_inside = storage_directory.resolve().is_relative_to(trunk.clone.main_directory)
    if is_inside and kind is not CheckoutKind.WORKTREE:
        raise InvalidRequestError(
            f"Working copies would be created in {storage_directory}, inside this repository. "
            "Set XDG_STATE_HOME to a directory outside it.",
            code="state-directory-in-repository",
        )
    create_storage_directory(trunk.clone)
    parent = environment.variables.get("TMPDIR", "")
    is_usable = os.path.isabs(parent) and os.access(parent, os.W_OK)
    if not is_usable or len(os.fsencode(parent)) > _MAX_TMPDIR_BYTES:
        parent = "/tmp"
    scratch_directory = Path(parent, f"batten-{os.urandom(5).hex()}")
    entry.save_record(Checkout(name, kind, str(scratch_directory), trunk.name))


def prepare_checkout(
    entry: RegistryEntry,
    directory: Path,
    policies: Sequence[Config],
    environment: SubmitterEnvironment,
    log: Path | None = None,
) -> PreparedCheckout:
    """Allocate what `policies` need to run in the populated `directory`, and store the teardown.

    Its commands append to `log`, by default a new one.
    """
    create_scratch_directory(entry.checkout)
    ports = dict(entry.checkout.ports)
    for name in (name for policy in policies for name in policy.checkout.ports):
        if get_port_variable(name) not in map(get_port_variable, ports):
            ports[name] = reserve_port(entry.path)
    log = log or create_log(entry.clone, entry.checkout.name)
    entry.checkout = replace(entry.checkout, path=str(directory), ports=ports, log=str(log))

    isolation = _create_isolation(entry, directory, policies, environment)
    prepared = PreparedCheckout(entry, directory, log, isolation, environment)
    commands = tuple(dict.fromkeys(filter(None, (policy.checkout.release for policy in policies))))
    teardown = Teardown(
        commands,
        env=prepared.build_variables(*policies) if commands else {},
        timeout=max(policy.land.timeout for policy in policies),
    )
    is_held = entry.checkout.state is CheckoutState.HELD
    entry.update_record(
        is_provisioned=True,
        teardown=teardown,
        state=CheckoutState.HELD if is_held else CheckoutState.ACTIVE,
        gone_teardown_started=False,
    )
    return prepared


def get_support_directory(entry: RegistryEntry) -> Path:
    """Return the directory for our own files. It is stable, so caches that name it stay valid."""
    checkout = entry.checkout
    if checkout.path and checkout.kind is not CheckoutKind.WORKTREE:
        return Path(checkout.path).with_name("workshop")
    return get_storage_directory(entry.clone) / "workshops" / entry.path.stem


def create_scratch_directory(checkout: Checkout) -> None:
    """Create the scratch directory if it is missing, as it is after a cleanup of /tmp."""
    directory = Path(checkout.scratch_directory)
    directory.mkdir(mode=0o700, parents=True, exist_ok=True)
    if directory.lstat().st_uid != os.getuid():
        raise UnavailableError(f"{directory} belongs to another user. Ask them to remove it.")


def _create_isolation(
    entry: RegistryEntry,
    directory: Path,
    policies: Sequence[Config],
    environment: SubmitterEnvironment,
) -> PythonIsolation:
    commands = [command for policy in policies for command in list_gate_commands(policy)]
    return PythonIsolation(
        entry.clone,
        directory,
        get_support_directory(entry),
        environment,
        other_copies=WorkingCopyPool(entry.clone).list_copies(),
        installing=any(policy.checkout.setup for policy in policies),
        commands=commands,
    )
