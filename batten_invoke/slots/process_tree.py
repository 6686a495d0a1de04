"""The processes that run in a slot: identifying, signalling and terminating them.

A job is a slot holder's command with all that it starts. The command shares its caller's process
group, which keeps the terminal working, and an orphaned process has lost its ancestry. So a job
is also identified by a token in the environment. Run as a module, this terminates a job.

Every `inv queue` imports this module, so psutil is imported only where it is used.
"""

import os
import socket
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import lru_cache
from typing import TYPE_CHECKING

from batten_invoke.slots.context import SLOT_MARKERS
from batten_invoke.slots.wait_queue import WaiterMetadata

if TYPE_CHECKING:
    import psutil

_JOBS_VARIABLE = "BATTEN_JOBS"  # The token of each job that this process belongs to.
_GRACE_PERIOD = 0.7

# Its input closes without a second line only if the holder was killed. It runs in the background
# so that it is not a child of the holder, whose own code may wait for all of its children.
_WATCHDOG_SCRIPT = 'exec 3<&0; { read pid; read second_line || exec "$@" $pid; } <&3 &'


def get_pid_namespace() -> int:
    """Return this process's PID namespace, or 0 if the system has none."""
    try:
        return os.stat("/proc/self/ns/pid").st_ino
    except OSError:
        return 0


@lru_cache(maxsize=64)  # A waiter asks about the same holders at every poll.
def is_covered_by(holder: WaiterMetadata) -> bool:
    """Return whether the slot of `holder` covers this process, by ancestry or by session."""
    # Containers may share the slots, and the same pid means another process in each.
    if not holder.root_pid or holder.pid_namespace != get_pid_namespace():
        return False
    import psutil

    ancestor_ids, pid = set(), os.getpid()
    with suppress(psutil.Error, OSError):
        while pid:
            ancestor_ids |= {pid, os.getsid(pid)}
            pid = psutil.Process(pid).ppid()
    return holder.root_pid in ancestor_ids and ancestor_ids.isdisjoint(holder.excluded_pids)


def list_child_pids() -> list[int]:
    import psutil

    return [child.pid for child in psutil.Process().children()]


class Job:
    """A new job. The processes that are given `variables` belong to it."""

    def __init__(self, control_socket: socket.socket, storage_socket: socket.socket) -> None:
        self._control_socket = control_socket
        self._storage_socket = storage_socket
        self.token = os.urandom(8).hex()
        tokens = f"{os.environ.get(_JOBS_VARIABLE, '')} {self.token}".lstrip()
        self.variables = {**SLOT_MARKERS, _JOBS_VARIABLE: tokens}

    def retain_descriptors(self, descriptors: Sequence[int]) -> None:
        """Keep `descriptors` open until the watchdog exits: they stay unread in its socket."""
        if descriptors:
            socket.send_fds(self._storage_socket, [b"!"], descriptors)

    def set_command_pid(self, pid: int) -> None:
        with suppress(OSError):
            self._control_socket.sendall(b"%d\n" % pid)


@contextmanager
def create_job() -> Iterator[Job]:
    """Yield a job, with a watchdog that terminates it if this process is killed in the block."""
    control_socket, watchdog_input = socket.socketpair()
    storage_socket, watchdog_output = socket.socketpair()
    with control_socket, storage_socket:
        job = Job(control_socket, storage_socket)
        argv = [sys.executable, "-P", "-m", __name__, job.token, os.getpid(), os.getsid(0)]
        with watchdog_input, watchdog_output:
            subprocess.run(
                ["/bin/sh", "-c", _WATCHDOG_SCRIPT, "batten-watchdog", *map(str, argv)],
                stdin=watchdog_input.fileno(),
                stdout=watchdog_output.fileno(),
                stderr=subprocess.DEVNULL,
                start_new_session=True,
            )
        try:
            yield job
        finally:
            with suppress(OSError):
                control_socket.sendall(b"\n\n")


def signal_job(token: str, command_pid: int, signal_number: int) -> None:
    """Signal a job as a terminal would: its processes in the process group of `command_pid`."""
    import psutil

    group_id = os.getpgid(command_pid)
    for process in _list_job_processes(token, os.getsid(0), command_pid):
        with suppress(psutil.Error, OSError):
            if os.getpgid(process.pid) == group_id:
                process.send_signal(signal_number)


def terminate_job(token: str, session_id: int, command_pid: int = 0) -> None:
    from batten_invoke.process import terminate_matching

    command_pids = iter([command_pid])  # Only for the first scan, after which it may be reused.
    terminate_matching(
        lambda: _list_job_processes(token, session_id, next(command_pids, 0)), _GRACE_PERIOD
    )


def _list_job_processes(token: str, session_id: int, command_pid: int) -> "list[psutil.Process]":
    """Return the running processes of the job `token`, parents first.

    A process that has both dropped the marker and left the session, as the landing driver does,
    has left the job.
    """
    import psutil

    from batten_invoke.process import is_running

    processes = list(psutil.process_iter(["ppid", "create_time"]))
    processes.sort(key=lambda process: (process.info["create_time"] or 0, process.pid))
    members: dict[int, psutil.Process] = {}
    for process in processes:
        with suppress(psutil.Error, OSError):
            is_descendant = process.info["ppid"] in members and os.getsid(process.pid) == session_id
            if process.pid == command_pid or is_descendant or _has_token(process.environ(), token):
                members[process.pid] = process
    return list(filter(is_running, members.values()))


def _has_token(environ: dict[str, str], token: str) -> bool:
    return token in environ.get(_JOBS_VARIABLE, "").split() and any(map(environ.get, SLOT_MARKERS))


def _clean_up_after_holder(
    token: str, holder_pid: int, session_id: int, command_pid: int = 0
) -> None:
    import psutil

    from batten_invoke.process import is_running

    # A holder that calls exec closes the watchdog's input too, but is still using the slot.
    with suppress(psutil.NoSuchProcess):
        holder = psutil.Process(holder_pid)
        while is_running(holder):
            time.sleep(0.1)
    terminate_job(token, session_id, command_pid)


if __name__ == "__main__":
    _clean_up_after_holder(sys.argv[1], *map(int, sys.argv[2:]))
