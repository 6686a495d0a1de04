"""A shell process that terminates a session if this process is killed first."""

import subprocess
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

# The pipe closes before its second line only if the parent was killed. This is sh because a driver
# can outlive its Python installation. The waits are bounded because `kill -s 0` accepts a zombie.
# Where pkill is not installed, only the leader's process group is covered.
_SCRIPT = """
trap '' HUP INT TERM
read session_id && [ "$session_id" ] || exit
read cancelled && exit
for signal in TERM KILL; do
    pkill -$signal -s "$session_id" || kill -s $signal -- "-$session_id"
    for attempt in 1 2 3 4 5 6 7; do
        kill -s 0 -- "-$session_id" || pgrep -s "$session_id" || exit
        sleep 0.1
    done
done
"""


@contextmanager
def start_watchdog(descriptors: Sequence[int] = ()) -> Iterator[int]:
    """Yield a pipe that takes the pid of the session leader to watch, as one line.

    If this process is killed, `descriptors` stay open until that session has exited.
    """
    with subprocess.Popen(
        ["/bin/sh", "-c", _SCRIPT, "batten-watchdog"],
        cwd="/",
        stdin=subprocess.PIPE,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        pass_fds=descriptors,
        start_new_session=True,
    ) as watchdog:
        assert watchdog.stdin
        try:
            yield watchdog.stdin.fileno()
        finally:
            watchdog.communicate(b"\n")
