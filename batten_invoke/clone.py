"""The caller's clone: its paths, its state directories and its host name."""

import errno
import os
import subprocess
from collections.abc import Mapping
from contextlib import suppress
from functools import cached_property
from pathlib import Path

from batten_invoke.errors import InvalidRequestError, UnavailableError

# Git sets these for its hooks. If inherited, they would bind every git command to one worktree.
REPOSITORY_VARIABLES = (
    "GIT_ALTERNATE_OBJECT_DIRECTORIES",
    "GIT_COMMON_DIR",
    "GIT_DIR",
    "GIT_INDEX_FILE",
    "GIT_OBJECT_DIRECTORY",
    "GIT_PREFIX",
    "GIT_QUARANTINE_PATH",
    "GIT_WORK_TREE",
)

# Entries of a state directory. Both are symbolic links, which are never left partly written.
_HOST_TOKEN = "host"  # A random value.
_LOCATION = "location"  # The token's fingerprint, then the path at which it was last used.


def remove_repository_variables(environ: Mapping[str, str]) -> dict[str, str]:
    """Return `environ` without the variables that bind git to one repository."""
    return {name: value for name, value in environ.items() if name not in REPOSITORY_VARIABLES}


def compute_digest(text: str) -> str:
    """Return a short hash of `text` that is a valid file name on any file system."""
    import hashlib

    return hashlib.sha256(os.fsencode(text)).hexdigest()[:16]


def get_machine_directory() -> Path:
    """Return the directory that this user's clones share: working copies, ports and slots."""
    # Also on macOS, whose "Application Support" contains a space that breaks many builds.
    from platformdirs.unix import Unix

    return Unix("batten-invoke").user_state_path


def create_machine_directory() -> Path:
    """Create and return the machine directory. Raises InvalidRequestError if it is unwritable."""
    directory = get_machine_directory()
    _create_writable_directory(directory, "Set XDG_STATE_HOME to a writable directory.")
    return directory


class Clone:
    """One clone with all its worktrees (a *host*), as seen from `worktree`."""

    def __init__(self, worktree: Path, common_directory: Path) -> None:
        self.worktree = worktree
        self.common_directory = common_directory
        # Data that stays valid in a copy of the clone: slots, the journal and logs.
        self.data_directory = common_directory / "batten"

    @classmethod
    def from_directory(cls, directory: Path | None = None) -> "Clone":
        """Return the clone that contains `directory`, by default the current directory."""
        argv = ["git", "rev-parse", "--path-format=absolute", "--show-toplevel", "--git-common-dir"]
        environment = remove_repository_variables(os.environ)
        try:
            result = subprocess.run(argv, cwd=directory, env=environment, capture_output=True)
        except OSError as error:
            raise UnavailableError(f"Cannot run git: {error}. Install git 2.38 or later.") from None
        if result.returncode < 0:
            raise UnavailableError(f"git was killed by signal {-result.returncode}. Try again.")
        if result.returncode:
            stderr = os.fsdecode(result.stderr).strip()
            raise InvalidRequestError(
                f"Run this inside a git worktree. git rev-parse failed: {stderr}",
                code="not-a-worktree",
            )
        worktree, common_directory, *extra_lines = os.fsdecode(result.stdout).split("\n")[:-1]
        if extra_lines:
            raise InvalidRequestError("This repository's path contains a newline. Rename it.")
        return cls(Path(worktree), Path(common_directory).resolve())

    @property
    def main_directory(self) -> Path:
        """A directory to run git in that outlives every linked worktree."""
        common = self.common_directory
        return common.parent if common.name == ".git" else common

    @cached_property
    def key(self) -> str:
        """An identifier that differs between the clones on this machine, including copies."""
        return compute_digest(str(self.common_directory))

    @cached_property
    def state_directory(self) -> Path:
        """The private directory of work in progress. It follows a rename, but not a copy."""
        directory = self.data_directory / self.key
        with suppress(OSError):  # A concurrent process may rename it first.
            self.find_state_directory().rename(directory)
        _create_writable_directory(
            directory, "Only one user can land from a clone: run as its owner, or clone it again."
        )
        with suppress(FileExistsError):
            (directory / _HOST_TOKEN).symlink_to(os.urandom(8).hex())
        if _read_location(directory) != (fingerprint := _compute_fingerprint(directory), directory):
            with suppress(OSError):
                (directory / _LOCATION).unlink(missing_ok=True)
                (directory / _LOCATION).symlink_to(f"{fingerprint} {directory}")
        return directory

    def find_state_directory(self) -> Path:
        """Return where the state directory is now, without creating or renaming it."""
        directory = self.data_directory / self.key
        if os.path.exists(directory):
            return directory
        return next(filter(_was_renamed, self.data_directory.glob("*")), directory)

    def has_moved(self) -> bool:
        """Return whether the clone was renamed or deleted since its state was first used."""
        return _compute_fingerprint(self.state_directory) is None

    @cached_property
    def host(self) -> str:
        """This clone's name on the remote: the machine's name and a per-clone suffix."""
        token, machine = self.state_directory / _HOST_TOKEN, os.uname().nodename
        label = "".join(c for c in machine.partition(".")[0] if c.isascii() and c.isalnum())
        # The inode and the machine's name distinguish copies that have the same path.
        suffix = compute_digest(f"{token.readlink()} {token.lstat().st_ino} {machine}")
        return f"{label[:20].lower() or 'host'}-{suffix[:8]}"


class ReadOnlyClone(Clone):
    """A clone whose state directory and host name are never created on access."""

    @property
    def state_directory(self) -> Path:
        return self.find_state_directory()

    @property
    def host(self) -> str:
        """Empty until the clone has landed or acquired the lease."""
        return super().host if (self.state_directory / _HOST_TOKEN).is_symlink() else ""


def _create_writable_directory(directory: Path, remediation: str) -> None:
    try:
        directory.mkdir(mode=0o700, parents=True, exist_ok=True)
        if os.access(directory, os.R_OK | os.W_OK | os.X_OK):
            return
    except OSError as error:
        if error.errno not in (errno.EACCES, errno.EPERM, errno.EROFS, errno.ENOTDIR):
            raise
    existing = next(path for path in (directory, *directory.parents) if os.path.exists(path))
    owner = existing.stat().st_uid
    cause = "is read-only" if owner == os.geteuid() else f"belongs to another user (uid {owner})"
    cause = cause if existing.is_dir() else "is not a directory"
    raise InvalidRequestError(
        f"Cannot write to {directory}, because {existing} {cause}. {remediation}",
        code="directory-not-writable",
    )


def _compute_fingerprint(state_directory: Path) -> str | None:
    """Return a value that survives renaming the clone and that no copy of it can reproduce."""
    with suppress(OSError):
        status = (state_directory / _HOST_TOKEN).lstat()
        return compute_digest(f"{status.st_ino} {status.st_ctime_ns} {os.uname().nodename}")
    return None


def _read_location(state_directory: Path) -> tuple[str, Path]:
    with suppress(OSError):
        fingerprint, _, path = os.readlink(state_directory / _LOCATION).partition(" ")
        return fingerprint, Path(path)
    return "", state_directory


def _was_renamed(state_directory: Path) -> bool:
    fingerprint, previous_path = _read_location(state_directory)
    # A snapshot or a bind mount keeps the fingerprint, but then so does the previous path.
    return (
        _compute_fingerprint(state_directory) == fingerprint != _compute_fingerprint(previous_path)
    )
