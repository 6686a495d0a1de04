"""Allocating working copies and ports to checkouts.

A resource is claimed by a symlink to its checkout's record. Creating a symlink is atomic, so no
lock is needed, and after a crash the record's path finds everything that it claimed.
"""

import os
import random
import socket
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path

from batten_invoke.clone import (
    Clone,
    compute_digest,
    create_machine_directory,
    get_machine_directory,
)
from batten_invoke.errors import UnavailableError
from batten_invoke.filesystem import remove_path
from batten_invoke.serialization import create_mutex

CLAIM_SUFFIX = ".claim"
CLONE_LINK_NAME = "clone"
MAX_IDLE_COPIES = 4
MAX_IDLE_PARTIAL_COPIES = 12
# Below the ephemeral port ranges of Linux and macOS.
PORT_RANGE = range(20000, 30000)
_MAX_PORT_ATTEMPTS = 1000
_NAME_LENGTH = 8
_DRAFT_NAME = "spare.draft"
_TRASH_SUFFIX = ".trash"


def read_claims(directory: Path) -> dict[str, Path]:
    """Return the record path of each claimed resource in `directory`, by resource name."""
    claims = {}
    for link in directory.glob(f"*{CLAIM_SUFFIX}"):
        with suppress(OSError):
            claims[link.stem] = link.readlink()
    return claims


def _try_claim(directory: Path, name: str, record_path: Path) -> bool:
    directory.mkdir(mode=0o700, parents=True, exist_ok=True)
    try:
        (directory / f"{name}{CLAIM_SUFFIX}").symlink_to(record_path)
    except FileExistsError:
        return False
    return True


def _remove_claim(directory: Path, name: str) -> None:
    (directory / f"{name}{CLAIM_SUFFIX}").unlink(missing_ok=True)


def get_storage_directory(clone: Clone) -> Path:
    """Return the directory, outside the repository, that holds the working copies of `clone`."""
    return get_machine_directory() / clone.key


def create_storage_directory(clone: Clone) -> None:
    """Create the storage directory, with a symlink that identifies `clone` after its deletion."""
    directory = create_machine_directory() / clone.key
    directory.mkdir(mode=0o700, exist_ok=True)
    with suppress(FileExistsError):
        (directory / CLONE_LINK_NAME).symlink_to(clone.common_directory)


class WorkingCopyPool:
    """The working copies of `clone`. One that no checkout has claimed is idle, and can be reused.

    Each has a container directory, which also holds our own files for it. Its path never changes,
    because a kept virtual environment cannot be moved. A partial copy serves one value of a step's
    `paths` for life, so nothing that was built from other files is ever in it.
    """

    def __init__(self, clone: Clone) -> None:
        self.directory = get_storage_directory(clone) / "copies"

    def claim_copy(self, record_path: Path, patterns: tuple[str, ...] | None = None) -> Path:
        """Claim the most recently used idle copy for `patterns`, or a new one. Return its path."""
        suffix = "" if patterns is None else f"-{compute_digest(repr(patterns))}"
        for name in self.list_idle_names(suffix):
            if _try_claim(self.directory, name, record_path):
                return _get_copy_path(self.directory / name)
        while not _try_claim(self.directory, name := _generate_name() + suffix, record_path):
            pass
        return _get_copy_path(self.directory / name)

    def return_copies(self, record_path: Path, *, reuse: bool) -> None:
        """Remove the claims of `record_path`. Delete its working copies unless `reuse` is set."""
        for name, owner in read_claims(self.directory).items():
            if owner == record_path:
                if not reuse:
                    delete_container(self.directory / name)
                _remove_claim(self.directory, name)
        # Trimming comes last, so that concurrent callers cannot each see room for one more.
        surplus = self.list_idle_names()[MAX_IDLE_COPIES:]
        for name in surplus + self.list_idle_names("-*")[MAX_IDLE_PARTIAL_COPIES:]:
            if _try_claim(self.directory, name, record_path):
                delete_container(self.directory / name)
                _remove_claim(self.directory, name)

    @contextmanager
    def add_copy(self) -> Iterator[Path]:
        """Yield a path to populate, then add it atomically. Raises TimeoutError if concurrent."""
        draft = self.directory / _DRAFT_NAME
        with self._lock_draft():
            yield _get_copy_path(draft)
            container = draft.with_name(_generate_name())
            _get_copy_path(draft).rename(draft / _get_copy_path(container).name)
            draft.rename(container)

    def delete_draft(self) -> None:
        """Delete what an interrupted `add_copy` left."""
        if (draft := self.directory / _DRAFT_NAME).exists():
            with suppress(TimeoutError), self._lock_draft():
                delete_container(draft)

    def list_copies(self) -> list[Path]:
        return [_get_copy_path(path) for path in self.directory.glob("*") if not path.suffix]

    def list_idle_names(self, suffix: str = "") -> list[str]:
        """Return the unclaimed containers with the glob `suffix`, most recently used first."""
        claims = read_claims(self.directory)
        modified_times = {}
        for container in self.directory.glob("?" * _NAME_LENGTH + suffix):
            if not container.suffix and container.name not in claims:
                with suppress(FileNotFoundError):
                    modified_times[container.name] = container.stat().st_mtime
        return sorted(modified_times, key=modified_times.__getitem__, reverse=True)

    def _lock_draft(self) -> AbstractContextManager[object]:
        return create_mutex(self.directory.with_name("spare.lock"), timeout=0)


def delete_container(container: Path) -> None:
    """Delete a working copy's `container`. It is renamed first, since root may own some files."""
    with suppress(FileNotFoundError):
        container.rename(container.with_name(f"{container.name}-{_generate_name()}{_TRASH_SUFFIX}"))
    for path in list_trash(container.parent):
        remove_path(path)


def list_trash(pool_directory: Path) -> list[Path]:
    return list(pool_directory.glob(f"*{_TRASH_SUFFIX}"))


def _generate_name() -> str:
    return os.urandom(_NAME_LENGTH // 2).hex()


def _get_copy_path(container: Path) -> Path:
    # Docker Compose names a project after its directory, so that name is unique too.
    return container / f"batten-{container.name}"


def get_port_directory() -> Path:
    return get_machine_directory() / "ports"


def get_port_variable(port_name: str) -> str:
    return f"BATTEN_PORT_{port_name.upper().replace('-', '_')}"


def reserve_port(record_path: Path) -> int:
    """Claim an unused port for `record_path`, among all of this user's clones."""
    for port in random.sample(PORT_RANGE, min(len(PORT_RANGE), _MAX_PORT_ATTEMPTS)):
        if _can_bind(port) and _try_claim(get_port_directory(), str(port), record_path):
            return port
    raise UnavailableError(
        f"There is no free port from {PORT_RANGE[0]} to {PORT_RANGE[-1]}. "
        "Release some checkouts, and try again.",
        code="no-free-port",
    )


def free_ports(record_path: Path) -> None:
    """Free the ports of `record_path`, and those of records that no longer exist."""
    for port, owner in read_claims(get_port_directory()).items():
        if owner == record_path or not owner.exists():
            _remove_claim(get_port_directory(), port)


def _can_bind(port: int) -> bool:
    with socket.socket() as server, suppress(OSError):
        server.bind(("", port))
        return True
    return False
