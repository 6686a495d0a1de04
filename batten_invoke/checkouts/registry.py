"""This host's checkout records. A process must hold a record's file lock to modify it."""

import fcntl
import os
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from msgspec.structs import replace

from batten_invoke.checkouts.state_machine import Checkout, is_gone
from batten_invoke.clone import Clone, compute_digest
from batten_invoke.errors import CorruptRecordError, UnavailableError, UnsupportedFormatError
from batten_invoke.messages import format_command
from batten_invoke.serialization import read_record, write_record

_NOTIFICATION_SUFFIX = ".news"


class CheckoutLockedError(UnavailableError):
    """A live process is using the checkout, or tearing it down."""


@dataclass(frozen=True)
class RegistryContents:
    checkouts: list[Checkout]
    unreadable: dict[Path, CorruptRecordError | UnsupportedFormatError]


class RegistryEntry:
    """The record at `path`, locked until `close`, or until this process and its commands exit.

    Raises CheckoutLockedError if another process has the lock, unless `wait` is set.
    """

    checkout: Checkout  # Set by `load_record` or `save_record`.

    def __init__(self, clone: Clone, path: Path, *, wait: bool = False) -> None:
        self.clone = clone
        self.path = path
        self._lock_path = path.with_suffix(".lock")
        self.lock_descriptor = _acquire_lock(self._lock_path, wait)

    @classmethod
    def from_name(cls, clone: Clone, name: str, *, wait: bool = False) -> Self:
        return cls(clone, get_record_path(clone, name), wait=wait)

    def load_record(self) -> bool:
        """Read the record into `checkout`, and return whether it exists."""
        if checkout := _read_checkout(self.path):
            self.checkout = checkout
        return checkout is not None

    def save_record(self, checkout: Checkout) -> None:
        write_record(self.path, checkout)
        self.checkout = checkout

    def update_record(self, **fields: Any) -> None:
        self.save_record(replace(self.checkout, **fields))

    def delete_record(self) -> None:
        self.path.with_suffix(_NOTIFICATION_SUFFIX).unlink(missing_ok=True)
        self.path.unlink(missing_ok=True)

    def post_held_notification(self) -> None:
        """Have the next `take_held_notifications` call return this checkout."""
        self.path.with_suffix(_NOTIFICATION_SUFFIX).touch()

    def close(self) -> None:
        if not self.path.exists():
            self._lock_path.unlink(missing_ok=True)
        # Closing is not enough: another thread's child may be between its fork and its exec.
        fcntl.flock(self.lock_descriptor, fcntl.LOCK_UN)
        os.close(self.lock_descriptor)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def get_registry_directory(clone: Clone) -> Path:
    return clone.state_directory / "checkouts"


def get_record_path(clone: Clone, name: str) -> Path:
    return get_registry_directory(clone) / f"{compute_digest(name)}.json"


def get_fallback_name(record_path: Path) -> str:
    """Return the name by which `inv release` addresses the corrupt record at `record_path`."""
    return f"damaged/{record_path.stem}"


def read_registry(clone: Clone) -> RegistryContents:
    """Read every record of `clone`, without locking."""
    contents = RegistryContents([], {})
    for path in get_registry_directory(clone).glob("*.json"):
        try:
            if checkout := _read_checkout(path):
                contents.checkouts.append(checkout)
        except (CorruptRecordError, UnsupportedFormatError) as error:
            contents.unreadable[path] = error
    contents.checkouts.sort(key=lambda checkout: (checkout.kind, len(checkout.name), checkout.name))
    return contents


def has_directory(checkout: Checkout) -> bool:
    return checkout.path is not None and os.path.isdir(checkout.path)


def is_gone_from_disk(checkout: Checkout) -> bool:
    return is_gone(checkout, directory_exists=has_directory(checkout))


def take_held_notifications(clone: Clone) -> list[Checkout]:
    """Return the newly held checkouts. Each one is returned to exactly one caller."""
    checkouts = []
    for path in sorted(get_registry_directory(clone).glob(f"*{_NOTIFICATION_SUFFIX}")):
        with suppress(OSError, CorruptRecordError, UnsupportedFormatError):
            path.unlink()
            if checkout := _read_checkout(path.with_suffix(".json")):
                checkouts.append(checkout)
    return checkouts


def _read_checkout(path: Path) -> Checkout | None:
    try:
        return read_record(Checkout, path)
    except CorruptRecordError as error:
        command = format_command("release", get_fallback_name(path), "--accept-failure")
        raise CorruptRecordError(
            f"{error} To free its checkout without running checkout.release, run: {command}"
        ) from None


def _acquire_lock(path: Path, wait: bool) -> int:
    path.parent.mkdir(exist_ok=True)
    while True:
        with open(os.open(path, os.O_RDWR | os.O_CREAT, 0o600), "rb") as file:
            try:
                fcntl.flock(file, fcntl.LOCK_EX if wait else fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise CheckoutLockedError(f"another process has locked {path}") from None
            # The previous owner may have unlinked the file, and a lock on that excludes nobody.
            if os.fstat(file.fileno()).st_nlink:
                return os.dup(file.fileno())
