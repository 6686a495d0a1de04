"""The test cap: a semaphore whose slots are file locks.

Slot N is the file `N.lock`. A gate to which it is delegated locks `N+.lock`, and the slot is free
only when both are unlocked, so a gate that outlives the delegating process still counts. Lock
files are never deleted, because a recreated file would be a different lock.
"""

import os
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from threading import Event
from typing import IO, NamedTuple

from batten_invoke.clone import Clone, get_machine_directory
from batten_invoke.config import MAX_NUMBER, QueueConfig, load_config
from batten_invoke.errors import InvalidRequestError, UnavailableError
from batten_invoke.messages import format_duration, print_message
from batten_invoke.slots.context import has_slot_marker
from batten_invoke.slots.process_tree import get_pid_namespace, is_covered_by
from batten_invoke.slots.usage import SlotUsage, SlotUser, UsageLog, format_wait_message
from batten_invoke.slots.wait_queue import (
    HOLDING,
    OFFERING,
    WAITING_GATE,
    WAITING_RUN,
    WaiterMetadata,
    WaitQueue,
    WaitQueueEntry,
)

# A waiter is notified when it is next. It polls only in case the notifier was killed or
# suspended, and the interval grows with its queue position.
_POLL_INTERVAL_PER_POSITION = 0.25
_MAX_POLL_INTERVAL = 3
_MIN_POLL_INTERVAL = 0.1


class SlotUnavailableError(UnavailableError):
    """The wait for a slot timed out or was cancelled."""


class Slot(NamedTuple):
    """An acquired slot. `Slot()` stands for none: there is no cap, or an outer run holds it."""

    # If the holder is killed, the slot stays held while another process has these open.
    descriptors: tuple[int, ...] = ()
    entry: WaitQueueEntry | None = None

    def register_process(self, pid: int, excluded_pids: Sequence[int] = ()) -> None:
        """Let `pid`, its session and its descendants use this slot even without the marker.

        The subtrees of `excluded_pids` are not covered. Each call replaces the previous one.
        """
        if self.entry:
            metadata = self.entry.metadata._replace(
                root_pid=pid, excluded_pids=tuple(excluded_pids), pid_namespace=get_pid_namespace()
            )
            with suppress(OSError):
                self.entry.write_metadata(metadata)


class _Lock(NamedTuple):
    name: str
    file: IO[bytes]


def load_queue_config(worktree: Path) -> QueueConfig:
    """Return the [queue] table of `worktree`, with BATTEN_TEST_CAP applied."""
    config = load_config(worktree, "queue").queue
    override = os.environ.get("BATTEN_TEST_CAP", "").strip()
    if not override:
        return config
    if not (override.isdecimal() and len(override) < 10 and int(override) <= MAX_NUMBER):
        raise InvalidRequestError(
            f"BATTEN_TEST_CAP must be an integer from 0 to {MAX_NUMBER}, "
            f"not {override[:80]!r}. Correct it, or unset it."
        )
    return QueueConfig(int(override), config.scope)


def print_notice(message: str) -> None:
    """Print `message` if possible. A closed stderr must not be taken for unusable slots."""
    with suppress(OSError):
        print_message(message)


class SlotSemaphore:
    def __init__(self, clone: Clone, config: QueueConfig) -> None:
        self.clone = clone
        self.cap = config.cap
        is_machine_wide = config.scope == "machine" and config.cap
        parent_directory = get_machine_directory() if is_machine_wide else clone.data_directory
        self.directory = parent_directory / "slots"
        self.wait_queue = WaitQueue(self.directory)
        self.usage_log = UsageLog(parent_directory)

    @contextmanager
    def acquire_slot(
        self,
        label: str,
        *,
        gate: bool = False,
        timeout: float | None = None,
        stop: Event | None = None,
        on_acquire: Callable[[Slot], None] | None = None,
    ) -> Iterator[Slot]:
        """Wait for a slot, and hold it for the block. A nested or uncapped run gets `Slot()`.

        `on_acquire` is called as soon as a slot is locked, before any bookkeeping.
        Raises SlotUnavailableError after `timeout` seconds, or when `stop` is set.
        """
        if has_slot_marker() or (not gate and self._find_enclosing_holder()):
            if not gate:
                self._wait_for_delegated_slot()
            yield Slot()
            return
        with self.usage_log.record_run(label) as record_wait_end, ExitStack() as stack:
            slot = Slot()
            try:
                if self.cap:
                    slot = stack.enter_context(
                        self._lock_slot(label, gate, timeout, stop, on_acquire)
                    )
            except OSError as error:
                print_notice(
                    f"Warning: running uncapped, because the test slots in {self.directory} "
                    f"cannot be used: {error}"
                )
            record_wait_end()
            yield slot

    @contextmanager
    def delegate_slot(self) -> Iterator[None]:
        """Offer the slot that covers this process, if there is one, to this clone's gates."""
        with ExitStack() as stack:
            holder = self._find_enclosing_holder()
            if self.cap and (holder or has_slot_marker()):
                # A marker with no holder was set by another tool, which has its own slots.
                lock_name = self.wait_queue.read_metadata(holder).lock_name if holder else "foreign"
                offer = WaiterMetadata(
                    pid=os.getpid(),
                    lock_name=f"{lock_name}+",
                    clone_key=self.clone.key,
                    holder_entry=holder or "",
                )
                with suppress(OSError):  # If the slots are unusable, gates run uncapped anyway.
                    stack.enter_context(self.wait_queue.add_entry(OFFERING, offer))
                    self.wait_queue.notify_waiters()
            yield

    def read_usage(self, before_entry: str = "") -> SlotUsage:
        """Return the holders, and the waiters ahead of `before_entry`, with no write or lock."""
        queue, estimates = self.wait_queue, self.usage_log.estimate_durations()
        names = queue.order_waiters(filter(queue.is_alive, queue.list_names()))
        if before_entry in names:
            names = names[: names.index(before_entry)]

        def create_user(metadata: WaiterMetadata) -> SlotUser:
            return SlotUser(
                metadata.label,
                metadata.worktree,
                metadata.pid,
                metadata.start_time,
                estimates.get(metadata.label),
                metadata.is_delegated,
            )

        holders = tuple(map(create_user, queue.read_live_entries(HOLDING).values()))
        waiters = tuple(create_user(queue.read_metadata(name)) for name in names)
        return SlotUsage(self.cap, holders, waiters)

    @contextmanager
    def _lock_slot(
        self,
        label: str,
        gate: bool,
        timeout: float | None,
        stop: Event | None,
        on_acquire: Callable[[Slot], None] | None,
    ) -> Iterator[Slot]:
        queue, lock = self.wait_queue, None
        metadata = WaiterMetadata(label, str(self.clone.worktree), os.getpid(), time.time())
        try:
            with queue.add_entry(WAITING_GATE if gate else WAITING_RUN, metadata) as entry:
                if lock := self._wait_for_lock(entry, gate, timeout, stop):
                    slot = Slot((lock.file.fileno(), entry.descriptor), entry)
                    if on_acquire:
                        on_acquire(slot)
                    metadata = entry.metadata._replace(start_time=time.time(), lock_name=lock.name)
                    if not metadata.is_delegated:
                        queue.record_acquisition(gate)
                    with suppress(OSError):
                        entry.set_state(HOLDING, metadata)
                    queue.notify_waiters()
                    yield slot
        finally:
            if lock:
                _release_lock(lock)
            queue.notify_waiters()
        if not lock:
            yield Slot()

    def _wait_for_lock(
        self, entry: WaitQueueEntry, gate: bool, timeout: float | None, stop: Event | None
    ) -> _Lock | None:
        """Return a slot's lock, or None if this process turns out to be covered by a holder."""
        deadline = time.monotonic() + (float("inf") if timeout is None else timeout)
        is_first_poll = True
        while not (stop and stop.is_set()):
            position = entry.get_position()
            if lock := (gate and self._accept_offer()) or (position == 0 and self._try_slots()):
                return lock
            # A holder registers its command after starting it, so this can change.
            if not gate and self._find_enclosing_holder():
                return None
            remaining = deadline - time.monotonic()
            if remaining <= 0:
                raise SlotUnavailableError(
                    f"Timed out after {format_duration(timeout or 0)} waiting for a test slot.",
                    code="slot-timeout",
                )
            if is_first_poll:
                import portalocker  # noqa: F401  Imported now, so that the handoff is not delayed.

                print_notice(format_wait_message(self.read_usage(entry.name), time.time()))
                is_first_poll = False
            interval = min(_POLL_INTERVAL_PER_POSITION * (position + 1), _MAX_POLL_INTERVAL)
            entry.wait_for_notification(min(_MIN_POLL_INTERVAL if stop else interval, remaining))
        raise SlotUnavailableError("The wait for a test slot was cancelled.", code="slot-cancelled")

    def _find_enclosing_holder(self) -> str | None:
        """Return the entry of the holder whose slot covers this process."""
        holders = self.wait_queue.read_live_entries(HOLDING) if self.cap else {}
        return next((name for name, holder in holders.items() if is_covered_by(holder)), None)

    def _wait_for_delegated_slot(self) -> None:
        """Wait until no gate is using the slot that covers this process."""
        holders = self.wait_queue.read_live_entries(HOLDING)
        by_lock_name = {holder.lock_name: name for name, holder in holders.items()}
        for holder in holders.values():
            if (gate_entry := by_lock_name.get(f"{holder.lock_name}+")) and is_covered_by(holder):
                print_notice("Waiting for a test slot: this run's slot is delegated to a gate.")
                while self.wait_queue.is_alive(gate_entry):
                    time.sleep(_MIN_POLL_INTERVAL)

    def _try_slots(self) -> _Lock | None:
        for index in range(self.cap):
            if lock := self._try_lock(str(index)):
                if not self._is_locked(f"{index}+"):
                    return lock
                _release_lock(lock)
        return None

    def _accept_offer(self) -> _Lock | None:
        for name, offer in self.wait_queue.read_live_entries(OFFERING).items():
            if offer.clone_key == self.clone.key and (lock := self._try_lock(offer.lock_name)):
                # Checked after locking, or another run could acquire the slot in between.
                if self.wait_queue.is_alive(offer.holder_entry or name):
                    return lock
                _release_lock(lock)
        return None

    def _is_locked(self, name: str) -> bool:
        if not os.path.exists(f"{self.directory}/{name}.lock"):
            return False
        if lock := self._try_lock(name):
            _release_lock(lock)
        return lock is None

    def _try_lock(self, name: str) -> _Lock | None:
        import portalocker

        file = open(f"{self.directory}/{name}.lock", "a+b", buffering=0)  # noqa: SIM115
        try:
            portalocker.lock(file, portalocker.LOCK_EX | portalocker.LOCK_NB)
        except portalocker.LockException as error:
            file.close()
            if isinstance(error, portalocker.AlreadyLocked):
                return None
            raise OSError(f"cannot lock {file.name}: {error}") from error
        return _Lock(name, file)


def _release_lock(lock: _Lock) -> None:
    import portalocker

    # Closing is not enough, because a forked child may have the file open too.
    with lock.file:
        portalocker.unlock(lock.file)
