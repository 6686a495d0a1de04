"""Records as versioned JSON, on disk and on the remote."""

import json
import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TypeVar

import msgspec

from batten_invoke.errors import CorruptRecordError, UnsupportedFormatError

FORMAT = 1
MAX_RECORD_BYTES = 1024 * 1024
_MUTEX_POLL_INTERVAL = 0.005  # The clients of a burst each hold a mutex for about this long.

RecordT = TypeVar("RecordT")


class Event(msgspec.Struct, frozen=True, kw_only=True, tag_field="event"):
    """The base of journal events. A subclass sets `tag` to its stored name."""

    timestamp: float = msgspec.field(default=0.0, name="at")  # Set by `Journal.append_event`.


def encode_record(record: object, version: int = FORMAT) -> str:
    """Return `record` as one line of JSON that starts with the format `version`."""
    return json.dumps({"format": version, **msgspec.to_builtins(record)}, separators=(",", ":"))


def decode_record(
    record_type: type[RecordT], data: bytes, source: str, max_version: int = FORMAT
) -> RecordT:
    """Decode `data` as `record_type`, ignoring unknown fields and defaulting missing ones.

    Raises CorruptRecordError or UnsupportedFormatError, whose message names `source`.
    """
    if len(data) > MAX_RECORD_BYTES:
        raise CorruptRecordError(f"{source} exceeds the limit of {MAX_RECORD_BYTES // 1024} KiB.")
    try:
        fields = msgspec.convert(json.loads(data), dict[str, object])
        version = msgspec.convert(fields.get("format"), int)
        if version > max_version:
            raise UnsupportedFormatError(
                f"{source} has format {version}, and this release reads up to {max_version}. "
                "Upgrade batten-invoke."
            )
        return msgspec.convert(fields, record_type)
    except (ValueError, RecursionError, msgspec.ValidationError) as error:
        raise CorruptRecordError(f"{source} is corrupt: {str(error)[:200]}.") from None


def read_record(record_type: type[RecordT], path: Path) -> RecordT | None:
    """Decode the file at `path` as `record_type`, or return None if it does not exist."""
    try:
        with path.open("rb") as file:
            return decode_record(record_type, file.read(MAX_RECORD_BYTES + 1), str(path))
    except FileNotFoundError:
        return None


def read_cached_record(record_type: type[RecordT], path: Path) -> RecordT | None:
    """Like `read_record`, for data that can be rebuilt: a corrupt file counts as missing."""
    with suppress(CorruptRecordError):
        return read_record(record_type, path)
    return None


def write_record(path: Path, record: object, *, sync: bool = True) -> None:
    """Atomically replace `path` with `record`, readable only by this user.

    With `sync`, the record survives a power cut. Without it, read it with `read_cached_record`.
    """
    new_directories = [] if path.parent.exists() else [d for d in path.parents if not d.exists()]
    path.parent.mkdir(parents=True, exist_ok=True)
    descriptor, temporary_path = tempfile.mkstemp(dir=path.parent, prefix=".", suffix=".draft")
    try:
        with open(descriptor, "w") as file:
            file.write(encode_record(record))
            if sync:
                file.flush()
                os.fsync(descriptor)
        os.replace(temporary_path, path)
    except BaseException:
        Path(temporary_path).unlink(missing_ok=True)
        raise
    if sync:
        for entry in (path, *new_directories):
            sync_directory(entry.parent)


def sync_directory(directory: Path) -> None:
    """Flush the entries of `directory` to disk, so that a rename or unlink in it is durable."""
    with suppress(OSError):  # Some network and FUSE file systems cannot sync a directory.
        descriptor = os.open(directory, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


@contextmanager
def create_mutex(path: Path, timeout: float = -1) -> Iterator[None]:
    """Lock `path` between processes and threads, until the block ends or its holder exits.

    Raises TimeoutError after `timeout` seconds, unless that is negative.
    """
    from filelock import FileLock

    with FileLock(path).acquire(timeout, _MUTEX_POLL_INTERVAL):
        yield
