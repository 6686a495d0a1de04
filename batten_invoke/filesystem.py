"""Shared file operations: removal, mirroring, reading a tail, detecting a full disk."""

import os
import shutil
import stat
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

_MIN_FREE_BYTES = 8 * 1024 * 1024
_MIN_FREE_BYTES_AFTER_ERROR = 1024 * 1024 * 1024
_DISK_FULL_MESSAGES = ("no space left on device", "disk is full")


def remove_path(path: Path) -> None:
    """Remove as much of `path` as possible, read-only directories included. Follow no symlink."""
    if path.is_symlink() or not path.is_dir():
        path.unlink(missing_ok=True)
        return
    shutil.rmtree(path, ignore_errors=True)
    if path.exists():
        _make_writable(path)
        shutil.rmtree(path, ignore_errors=True)


def remove_completely(path: Path) -> None:
    """Like `remove_path`, but raise OSError if anything remains, such as another user's files."""
    remove_path(path)
    if os.path.lexists(path):
        raise PermissionError(f"{path} cannot be removed")


def mirror_path(source: str, target: str, synced_at: int = 0) -> None:
    """Make `target` a copy of `source`, with its modification times. Follow no symlink.

    A file is skipped if its metadata is equal and it has not changed since `synced_at`, which is a
    ctime in nanoseconds. Sockets and other special files are omitted.
    """
    status = os.lstat(source)
    with suppress(FileNotFoundError):
        current = os.lstat(target)
        if not (stat.S_ISDIR(status.st_mode) and stat.S_ISDIR(current.st_mode)):
            if _get_metadata(current) == _get_metadata(status) and current.st_ctime_ns < synced_at:
                return
            remove_completely(Path(target))
    if stat.S_ISDIR(status.st_mode):
        os.makedirs(target, exist_ok=True)
        names = os.listdir(source)
        for name in set(os.listdir(target)).difference(names):
            remove_completely(Path(target, name))
        for name in names:
            mirror_path(f"{source}/{name}", f"{target}/{name}", synced_at)
        shutil.copystat(source, target)
    elif stat.S_ISREG(status.st_mode) or stat.S_ISLNK(status.st_mode):
        shutil.copy2(source, target, follow_symlinks=False)


def measure_tree_size(path: "Path | os.DirEntry[str]") -> int:
    """Return the total size in bytes of `path` and everything below it. Follow no symlink."""
    status = os.lstat(path)
    children = list(os.scandir(path)) if stat.S_ISDIR(status.st_mode) else []
    return status.st_size + sum(map(measure_tree_size, children))


def read_tail(path: Path, byte_count: int) -> bytes:
    """Return the last `byte_count` bytes of `path`, or no bytes if it cannot be read."""
    with suppress(OSError), path.open("rb") as file:
        file.seek(max(0, file.seek(0, os.SEEK_END) - byte_count))
        return file.read(byte_count)
    return b""


def is_disk_full(paths: Iterable[Path], output: str) -> bool:
    """Return whether a command that printed `output` probably ran out of space on one of `paths`.

    A failing command often deletes its own files, so an ENOSPC message raises the threshold.
    """
    has_error = any(message in output.lower() for message in _DISK_FULL_MESSAGES)
    threshold = _MIN_FREE_BYTES_AFTER_ERROR if has_error else _MIN_FREE_BYTES
    return any(_get_free_bytes(path) < threshold for path in paths)


def _get_metadata(status: os.stat_result) -> tuple[int, int, int]:
    return status.st_mode, status.st_size, status.st_mtime_ns


def _get_free_bytes(path: Path) -> float:
    try:
        usage = os.statvfs(path)
    except OSError:
        return float("inf")
    # A file system that does not count its blocks or inodes reports a total of 0.
    if usage.f_files and not usage.f_favail:
        return 0
    return usage.f_bavail * usage.f_frsize if usage.f_blocks else float("inf")


def _make_writable(directory: Path) -> None:
    with suppress(OSError):
        directory.chmod(0o700)
        for child in directory.iterdir():
            if child.is_dir() and not child.is_symlink():
                _make_writable(child)
