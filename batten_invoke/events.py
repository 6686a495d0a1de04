"""The journal: a size-bounded event log with one JSON object per line.

`inv queue` imports this module on every test run, so msgspec is imported only for typed events.
Each package defines its own event types as subclasses of `serialization.Event`.
"""

import fcntl
import json
import os
import time
from collections.abc import Iterable
from contextlib import suppress
from functools import reduce
from operator import or_
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

if TYPE_CHECKING:
    from batten_invoke.serialization import Event

FORMAT = 1

EventT = TypeVar("EventT", bound="Event")


class Journal:
    """An append-only log at `path`, rotated to one backup file when it exceeds `limit` bytes."""

    def __init__(self, path: Path, limit: int = 4 * 1024 * 1024) -> None:
        self.path = path
        self.backup_path = path.with_suffix(f".1{path.suffix}")
        self._max_bytes = limit

    @classmethod
    def in_directory(cls, data_directory: Path) -> "Journal":
        """Return the journal of landings and teardowns in a clone's `data_directory`."""
        return cls(data_directory / "journal.jsonl")

    def append_event(self, event: "Event | str", **fields: object) -> None:
        """Append a typed `event`, or the tag `event` with `fields`. Never blocks or raises."""
        if not isinstance(event, str):
            import msgspec

            fields = msgspec.to_builtins(event)
        entry = {"format": FORMAT, "event": event, "at": None, **fields}
        entry["at"] = round(time.time(), 3)
        with suppress(OSError):
            self._append_line(json.dumps(entry, separators=(",", ":")).encode() + b"\n")

    def decode_events(self, *event_types: type[EventT], tail: int | None = None) -> list[EventT]:
        """Return the valid events of `event_types` in the last `tail` bytes, oldest first."""
        import msgspec

        union = reduce(or_, event_types)
        decoder, events = msgspec.json.Decoder(union), []
        for line in self._read_lines([str(t.__struct_config__.tag) for t in event_types], tail):
            try:
                events.append(decoder.decode(line))
            except (ValueError, RecursionError):
                # The slower parser accepts the lone surrogates of a name that is not UTF-8.
                with suppress(ValueError, RecursionError):
                    events.append(msgspec.convert(json.loads(line), union))
        return events

    def read_events(self, *tags: str, tail: int | None = None) -> list[dict[str, Any]]:
        """Return the events with `tags` in the last `tail` bytes as dicts, oldest first."""
        entries = []
        for line in self._read_lines(tags, tail):
            with suppress(ValueError, RecursionError):
                entries.append(json.loads(line))
        return entries

    def _read_lines(self, tags: Iterable[str], tail: int | None) -> list[bytes]:
        """Return the lines with `tags` in the last `tail` bytes. A line may be truncated."""
        from batten_invoke.filesystem import read_tail

        byte_count, data = tail or 4 * self._max_bytes, b""
        for path in filter(os.path.isfile, (self.path, self.backup_path)):  # A FIFO would block.
            data = read_tail(path, byte_count - len(data)) + data
        prefixes = tuple(f'{{"format":{FORMAT},"event":"{tag}"'.encode() for tag in tags)
        return [line for line in data.split(b"\n") if line.startswith(prefixes)]

    def _append_line(self, line: bytes) -> None:
        self.path.parent.mkdir(parents=True, exist_ok=True)
        flags = os.O_RDWR | os.O_APPEND | os.O_CREAT | os.O_NONBLOCK
        with open(os.open(self.path, flags, 0o600), "wb", buffering=0) as file:
            size = file.seek(0, os.SEEK_END)
            # A power cut can leave the last line unterminated, which would corrupt this one too.
            is_terminated = not size or os.pread(file.fileno(), 1, size - 1) == b"\n"
            file.write(line if is_terminated else b"\n" + line)
            if file.tell() > self._max_bytes:
                # The lock and the inode check stop a second writer from rotating the new file.
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                if os.path.samestat(os.fstat(file.fileno()), self.path.stat()):
                    self.path.replace(self.backup_path)
