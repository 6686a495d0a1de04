"""Starts a driver, which loads its code and then receives its trunk and its listening socket.

A client can therefore start one before it loads its own code, so that the two loads overlap.
That is why this module imports so little.
"""

import fcntl
import json
import os
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from batten_invoke.clone import Clone, remove_repository_variables
from batten_invoke.errors import BattenError
from batten_invoke.slots.context import SLOT_MARKERS

DRIVER_LOCK = "driver.lock"
_PRESTART_LOCK = "early.lock"
_PRESTART_TIMEOUT = 2
_ACKNOWLEDGEMENT_TIMEOUT = 30
_MAX_LOG_BYTES = 256 * 1024

# The startup channel of the driver that this process prestarted, and the lock on doing so.
_prestarted_channels: list[socket.socket] = []
_prestart_lock = ExitStack()


@contextmanager
def prestart_driver() -> Iterator[Clone | None]:
    """Start loading a driver, unless this clone has one or another client is prestarting one.

    Yields the caller's clone, if there is one.
    """
    clone = None
    # The client is about to meet the same error, and reports it then.
    with suppress(BattenError, OSError), ExitStack() as stack:
        clone = Clone.from_directory()
        lock_file = stack.enter_context((clone.state_directory / _PRESTART_LOCK).open("ab"))
        fcntl.flock(lock_file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        if not any(map(is_lock_held, clone.state_directory.glob(f"trunks/*/{DRIVER_LOCK}"))):
            _prestarted_channels.append(_spawn_driver(clone))
            _prestart_lock.push(stack.pop_all())
    try:
        yield clone
    finally:
        _end_prestart()


@contextmanager
def wait_for_prestart(clone: Clone) -> Iterator[None]:
    """Let the client that prestarted a driver connect first, so that a burst loads only one."""
    lock_path = clone.state_directory / _PRESTART_LOCK
    deadline = time.monotonic() + _PRESTART_TIMEOUT
    while not _prestarted_channels and is_lock_held(lock_path) and time.monotonic() < deadline:
        time.sleep(0.02)
    yield
    _end_prestart()


def start_driver(
    clone: Clone, startup_parameters: tuple[str, str, bool], listener: socket.socket
) -> None:
    """Send `startup_parameters` and `listener` to a new driver, without waiting for it to load.

    The caller may close `listener` at once. If the driver dies, connections to it are reset.
    """
    channel = _prestarted_channels.pop() if _prestarted_channels else _spawn_driver(clone)
    with suppress(ConnectionError):
        socket.send_fds(channel, [json.dumps(startup_parameters).encode()], [listener.fileno()])
    # It is not a daemon thread, so a client that exits early waits for it.
    threading.Thread(target=_close_when_acknowledged, args=(channel, listener.dup())).start()


def get_driver_log(clone: Clone) -> Path:
    return clone.state_directory / "driver.log"


def is_lock_held(path: Path) -> bool:
    try:
        with path.open("rb") as lock_file:
            fcntl.flock(lock_file, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except (BlockingIOError, FileNotFoundError) as error:
        return isinstance(error, BlockingIOError)
    return False


def _close_when_acknowledged(channel: socket.socket, listener: socket.socket) -> None:
    """Keep `listener` open until the driver has received it, and so closes its end of `channel`.

    macOS may discard a socket whose only remaining reference is a message in transit.
    """
    with channel, listener, suppress(OSError):
        channel.settimeout(_ACKNOWLEDGEMENT_TIMEOUT)
        channel.recv(1)


def _end_prestart() -> None:
    """Release the prestart lock. A driver whose channel closes with no message exits."""
    while _prestarted_channels:
        _prestarted_channels.pop().close()
    _prestart_lock.close()


def _spawn_driver(clone: Clone) -> socket.socket:
    """Start a detached driver for `clone`, and return the channel that is its stdin."""
    environment = {
        name: value
        for name, value in remove_repository_variables(os.environ).items()
        if name not in SLOT_MARKERS
    }
    if environment.get("PYTHONPATH"):
        entries = environment["PYTHONPATH"].split(os.pathsep)
        environment["PYTHONPATH"] = os.pathsep.join(str(clone.worktree / each) for each in entries)
    arguments = [sys.executable, "-m", "batten_invoke.landing", str(clone.common_directory)]
    log_path = get_driver_log(clone)
    is_log_full = log_path.exists() and log_path.stat().st_size > _MAX_LOG_BYTES
    channel, driver_end = socket.socketpair()
    with driver_end, log_path.open("wb" if is_log_full else "ab") as log:
        # The shell exits at once, so killing the client's process tree spares the driver.
        subprocess.run(
            ["/bin/sh", "-c", 'exec 3<&0; "$@" <&3 3<&- &', "sh", *arguments],
            cwd=Path(__file__).parents[2],
            env=environment,
            stdin=driver_end.fileno(),
            stdout=log,
            stderr=log,
            start_new_session=True,
        )
    return channel
