"""The queue for a semaphore's slots: its waiters in order, its holders, and delegation offers.

Each entry is a FIFO that its owner keeps open, beside a JSON file of metadata.

- Writing to the FIFO notifies the owner.
- A FIFO with no reader cannot be opened for writing. That detects a dead owner without a pid,
  and without touching a slot's lock.
- Its modification time is the time of a waiter's next poll. A waiter that misses it is presumed
  suspended, and is skipped until it polls again.

The queue only determines the order. The slots' locks alone enforce the cap.
"""

import errno
import json
import os
import select
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from itertools import chain, zip_longest
from pathlib import Path
from typing import NamedTuple

# An entry's name is its arrival time, followed by its state.
CREATED, WAITING_RUN, WAITING_GATE, HOLDING, OFFERING = ".new", ".run", ".gate", ".held", ".loan"

_FORMAT = 1
_MAX_METADATA_BYTES = 16 * 1024
_POLL_GRACE_PERIOD = 1.5  # Seconds by which a loaded machine may delay a waiter's poll.
_MAX_POLL_LEAD = 60  # A next poll more seconds ahead than this means that the clock was set back.
_MAX_CREATION_SECONDS = 60  # After this, an entry that is still CREATED has lost its owner.


class WaiterMetadata(NamedTuple):
    label: str = "unknown"
    worktree: str = ""
    pid: int = 0
    start_time: float = 0.0
    lock_name: str = ""  # The lock that a holder has acquired, or that an offer delegates.
    clone_key: str = ""  # The clone whose gates may accept an offer.
    holder_entry: str = ""  # The entry of the holder whose slot an offer delegates.
    # A holder's slot covers `root_pid` and its descendants, except those under `excluded_pids`.
    root_pid: int = 0
    excluded_pids: tuple[int, ...] = ()
    pid_namespace: int = 0

    @property
    def is_delegated(self) -> bool:
        return "+" in self.lock_name


_STORED_NAMES = {
    "label": "label",
    "worktree": "worktree",
    "pid": "pid",
    "start_time": "since",
    "lock_name": "slot",
    "clone_key": "clone",
    "holder_entry": "backer",
    "root_pid": "root_pid",
    "excluded_pids": "excluded_pids",
    "pid_namespace": "pid_namespace",
}


def encode_metadata(metadata: WaiterMetadata) -> bytes:
    fields = {stored: getattr(metadata, name) for name, stored in _STORED_NAMES.items()}
    return json.dumps({"format": _FORMAT, **fields}).encode()


def decode_metadata(data: bytes) -> WaiterMetadata:
    """Decode `data`. If it is corrupt or has another format, return the default metadata."""
    default = WaiterMetadata()
    with suppress(ValueError, RecursionError, KeyError, TypeError):
        record = json.loads(data)
        fields = {name: record[key] for name, key in _STORED_NAMES.items() if key in record}
        fields["excluded_pids"] = tuple(map(int, fields.get("excluded_pids", ())))
        metadata = WaiterMetadata(**fields)
        if record["format"] == _FORMAT and list(map(type, metadata)) == list(map(type, default)):
            return metadata
    return default


def sort_waiters(names: Iterable[str], gate_was_last: bool) -> list[str]:
    """Return the waiters among `names`: gates alternate with runs, each in order of arrival."""
    by_arrival = sorted(names)
    gates = [name for name in by_arrival if name.endswith(WAITING_GATE)]
    runs = [name for name in by_arrival if name.endswith(WAITING_RUN)]
    pairs = zip_longest(runs, gates) if gate_was_last else zip_longest(gates, runs)
    return list(filter(None, chain.from_iterable(pairs)))


class WaitQueue:
    def __init__(self, slot_directory: Path) -> None:
        # Strings rather than Paths, because every poll of every waiter builds paths from them.
        self.directory = f"{slot_directory}/line"
        self._gate_was_last_path = f"{self.directory}/gate-went-last"

    @contextmanager
    def add_entry(self, state: str, metadata: WaiterMetadata) -> Iterator["WaitQueueEntry"]:
        os.makedirs(self.directory, exist_ok=True)
        self._remove_dead_entries()
        name = f"{time.monotonic_ns():020}-{os.urandom(4).hex()}{CREATED}"
        path = f"{self.directory}/{name}"
        os.mkfifo(path)
        entry = WaitQueueEntry(self, name, os.open(path, os.O_RDWR | os.O_NONBLOCK))
        try:
            entry.set_state(state, metadata)
            yield entry
        finally:
            self._remove_entry(entry.name)
            os.close(entry.descriptor)

    def list_names(self) -> list[str]:
        try:
            return os.listdir(self.directory)
        except OSError:
            return []

    def read_live_entries(self, state: str) -> dict[str, WaiterMetadata]:
        """Return the metadata of each live entry in `state`, by name, in order of arrival."""
        names = sorted(name for name in self.list_names() if name.endswith(state))
        return {name: self.read_metadata(name) for name in names if self.is_alive(name)}

    def order_waiters(self, names: Iterable[str]) -> list[str]:
        return sort_waiters(names, os.access(self._gate_was_last_path, os.F_OK))

    def record_acquisition(self, gate: bool) -> None:
        """Record whether a gate acquired the latest slot, so that the other kind goes next."""
        with suppress(OSError):
            if gate:
                Path(self._gate_was_last_path).touch()
            else:
                os.unlink(self._gate_was_last_path)

    def is_alive(self, name: str) -> bool:
        try:
            os.close(self._open_for_writing(name))
        except OSError as error:
            return error.errno not in (errno.ENXIO, errno.ENOENT, errno.EISDIR)
        return True

    def is_responsive(self, name: str) -> bool:
        """Return whether the waiter `name` is alive and has not missed its next poll."""
        delay = self._get_poll_delay(name)
        return -_MAX_POLL_LEAD < delay < _POLL_GRACE_PERIOD and self.is_alive(name)

    def notify_waiters(self) -> None:
        """Notify the first responsive waiter, and every gate, since it may accept an offer."""
        waiters = self.order_waiters(self.list_names())
        first_waiter = next(filter(self.is_responsive, waiters), None)
        for name in waiters:
            if name == first_waiter or name.endswith(WAITING_GATE):
                with suppress(OSError), open(self._open_for_writing(name), "wb", 0) as fifo:
                    fifo.write(b"!")

    def read_metadata(self, name: str) -> WaiterMetadata:
        try:
            with open(self.get_metadata_path(name), "rb") as file:
                return decode_metadata(file.read(_MAX_METADATA_BYTES))
        except OSError:
            return WaiterMetadata()

    def get_metadata_path(self, name: str) -> str:
        return f"{self.directory}/{name.partition('.')[0]}.json"

    def _open_for_writing(self, name: str) -> int:
        return os.open(f"{self.directory}/{name}", os.O_WRONLY | os.O_NONBLOCK)

    def _get_poll_delay(self, name: str) -> float:
        """Return the seconds by which the next poll of `name` is overdue, or a negative number."""
        try:
            return time.time() - os.stat(f"{self.directory}/{name}").st_mtime
        except OSError:
            return float("inf")

    def _remove_dead_entries(self) -> None:
        # No name is ever reused, so this cannot remove a new entry.
        opened_states = (WAITING_RUN, WAITING_GATE, HOLDING, OFFERING)
        for name in self.list_names():
            is_abandoned = (
                name.endswith(CREATED) and self._get_poll_delay(name) > _MAX_CREATION_SECONDS
            )
            if (is_abandoned or name.endswith(opened_states)) and not self.is_alive(name):
                self._remove_entry(name)

    def _remove_entry(self, name: str) -> None:
        for path in (self.get_metadata_path(name), f"{self.directory}/{name}"):
            with suppress(OSError):
                os.unlink(path)


class WaitQueueEntry:
    """An entry that this process owns. `descriptor` keeps its FIFO open."""

    def __init__(self, queue: WaitQueue, name: str, descriptor: int) -> None:
        self._queue = queue
        self.name = name
        self.descriptor = descriptor
        self.metadata = WaiterMetadata()

    def set_state(self, state: str, metadata: WaiterMetadata) -> None:
        self.write_metadata(metadata)
        name = self.name.partition(".")[0] + state
        os.rename(f"{self._queue.directory}/{self.name}", f"{self._queue.directory}/{name}")
        self.name = name

    def write_metadata(self, metadata: WaiterMetadata) -> None:
        self.metadata = metadata
        path = self._queue.get_metadata_path(self.name)
        # Padded and overwritten in place: truncating makes some file systems flush to disk.
        with open(os.open(path, os.O_WRONLY | os.O_CREAT, 0o666), "wb") as file:
            file.write(encode_metadata(metadata) + b" " * 32)

    def get_position(self) -> int:
        """Return the number of waiters ahead of this one, or 0 if none of them is responsive."""
        waiters = self._queue.order_waiters({*self._queue.list_names(), self.name})
        preceding = waiters[: waiters.index(self.name)]
        return len(preceding) if any(map(self._queue.is_responsive, preceding)) else 0

    def schedule_poll(self, delay: float) -> None:
        poll_time = time.time() + delay
        os.utime(self.descriptor, (poll_time, poll_time))

    def wait_for_notification(self, timeout: float) -> None:
        self.schedule_poll(timeout)
        if select.select([self.descriptor], [], [], timeout)[0]:
            os.read(self.descriptor, 65536)
