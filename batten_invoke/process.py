"""Running unattended commands with a timeout and a bounded log, and terminating processes."""

import os
import selectors
import signal
import subprocess
import threading
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass
from pathlib import Path

import psutil

from batten_invoke.filesystem import read_tail
from batten_invoke.watchdog import start_watchdog

MAX_LOG_BYTES = 16 * 1024 * 1024
TRUNCATION_MARKER = b"\n[batten] Output is omitted here, because the log reached its size limit.\n"
_MAX_PIPE_BYTES = 1024 * 1024
_POLL_INTERVAL = 0.05
_MAX_TERMINATION_PASSES = 5

# The command reports its own session id to the watchdog, so it never runs unwatched.
_REPORT_SESSION_AND_EXEC = 'echo $$ >&0 && exec "$@" </dev/null'
# Logs up to 8 MiB of a daemon's output and discards the rest. Unlike head, dd does not buffer.
_RELAY_DAEMON_OUTPUT = "exec 3<&0; { dd bs=128 count=65536; exec cat >/dev/null; } <&3 &"


@dataclass(frozen=True)
class ProcessResult:
    exit_status: int | None  # Negative for a fatal signal. None after a timeout or a stop.
    timed_out: bool = False
    stopped: bool = False
    timeout: float = 0
    in_setup: bool = False  # The setup command failed, so the main command did not run.

    def format_reason(self) -> str:
        """Describe how the process ended, such as "exit status 1"."""
        if self.exit_status is None:
            reason = f"timed out after {self.timeout:g}s" if self.timed_out else "stopped"
        elif self.exit_status < 0:
            reason = f"killed by signal {-self.exit_status}"
        else:
            reason = f"exit status {self.exit_status}"
        return f"setup: {reason}" if self.in_setup else reason


def run_process(
    argv: Sequence[str],
    *,
    cwd: Path,
    env: Mapping[str, str],
    log: Path,
    timeout: float,
    stop: threading.Event | None = None,
    guarding: Sequence[int] = (),
    on_start: Callable[[int], None] | None = None,
) -> ProcessResult:
    """Run `argv` in a new session and append its output to `log`. This is thread-safe.

    The session is terminated after `timeout` seconds, or when `stop` is set. It is also terminated
    if this process is killed, and the descriptors in `guarding` stay open until then. Daemons of a
    command that exits normally keep running. `on_start` receives the session leader's pid.
    """
    with (
        closing(_OutputRelay(log)) as relay,
        # The watchdog holds the pipe too, so that SIGPIPE cannot cut a SIGTERM handler short.
        start_watchdog((*guarding, relay.reader)) as watchdog_pipe,
    ):
        with relay.writer:
            process = subprocess.Popen(
                ["/bin/sh", "-c", _REPORT_SESSION_AND_EXEC, "sh", *argv],
                cwd=cwd,
                env=env,
                stdin=watchdog_pipe,
                stdout=relay.writer,
                stderr=relay.writer,
                start_new_session=True,
            )
        try:
            if on_start:
                on_start(process.pid)
            return _wait_for_exit(process, relay, timeout, stop or threading.Event())
        finally:
            if process.returncode is None:
                _terminate_session(process)


def terminate_processes(processes: Iterable[psutil.Process], grace_period: float = 2) -> None:
    """Send SIGTERM to `processes`, then SIGKILL after `grace_period` seconds, and await them."""
    remaining = list(processes)
    for signal_number in (signal.SIGTERM, signal.SIGKILL):
        for process in remaining:
            with suppress(psutil.Error):
                process.send_signal(signal_number)
        # psutil.wait_procs would wait for zombies, and consume our children's exit statuses.
        deadline = time.monotonic() + grace_period
        while (remaining := list(filter(is_running, remaining))) and time.monotonic() < deadline:
            time.sleep(0.01)


def terminate_matching(
    find_processes: Callable[[], Sequence[psutil.Process]], grace_period: float = 2
) -> None:
    """Terminate what `find_processes` returns, repeatedly, since a process can fork as it exits."""
    for _ in range(_MAX_TERMINATION_PASSES):
        if not (processes := find_processes()):
            return
        terminate_processes(processes, grace_period)


def _terminate_session(leader: "subprocess.Popen[bytes]") -> None:
    """Terminate every process in the session of `leader`, and reap `leader`."""
    members = []
    for process in psutil.process_iter():
        with suppress(OSError):
            if process.pid and os.getsid(process.pid) == leader.pid:
                members.append(process)
    terminate_processes(members)
    with suppress(ProcessLookupError, PermissionError):
        os.killpg(leader.pid, signal.SIGKILL)  # Processes that were forked after the scan.
    leader.wait()


def is_running(process: psutil.Process) -> bool:
    """Return whether `process` exists and is not a zombie."""
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.Error:
        return False


class _OutputRelay:
    """Copies a pipe to a log. Above MAX_LOG_BYTES, only the log's first and last quarters stay."""

    def __init__(self, log: Path) -> None:
        log.parent.mkdir(parents=True, exist_ok=True)
        self._log = log
        self._log_descriptor = os.open(log, os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o600)
        self.reader, writer = os.pipe()
        self.writer = os.fdopen(writer, "wb")
        self.is_at_eof = False
        self._selector = selectors.PollSelector()
        self._selector.register(self.reader, selectors.EVENT_READ)

    def copy_output(self, timeout: float) -> None:
        """Copy what the pipe holds, waiting up to `timeout` seconds for it."""
        if self._selector.select(timeout):
            data = os.read(self.reader, _MAX_PIPE_BYTES)
            self.is_at_eof = not data
            with suppress(OSError):  # On a full disk, the command must still be able to write.
                self._append_to_log(data)

    def close(self) -> None:
        """Copy the remaining output. If a daemon holds the pipe, hand it to a detached reader."""
        self.writer.close()
        try:
            self.copy_output(0)  # The buffered output,
            self.copy_output(0)  # then the end of file.
            if not self.is_at_eof:
                subprocess.run(
                    ["/bin/sh", "-c", _RELAY_DAEMON_OUTPUT],
                    cwd="/",
                    env={"PATH": os.pathsep.join([os.defpath, *os.get_exec_path()])},
                    stdin=self.reader,
                    stdout=self._log_descriptor,
                    stderr=subprocess.DEVNULL,
                    start_new_session=True,
                )
        finally:
            os.close(self.reader)
            os.close(self._log_descriptor)

    def _append_to_log(self, data: bytes) -> None:
        if os.fstat(self._log_descriptor).st_size + len(data) > MAX_LOG_BYTES:
            data = TRUNCATION_MARKER + read_tail(self._log, MAX_LOG_BYTES // 4) + data
            os.ftruncate(self._log_descriptor, MAX_LOG_BYTES // 4)
        os.write(self._log_descriptor, data)


def _wait_for_exit(
    process: "subprocess.Popen[bytes]", relay: _OutputRelay, timeout: float, stop: threading.Event
) -> ProcessResult:
    # Popen.wait(timeout) polls, so it would notice the exit late.
    waiter = threading.Thread(target=process.wait, daemon=True)
    waiter.start()
    deadline = time.monotonic() + timeout
    while True:
        if relay.is_at_eof:
            waiter.join(_POLL_INTERVAL)
        else:
            relay.copy_output(_POLL_INTERVAL)
        if not waiter.is_alive():
            return ProcessResult(process.returncode)
        if stop.is_set():
            return ProcessResult(None, stopped=True)
        if time.monotonic() >= deadline:
            return ProcessResult(None, timed_out=True, timeout=timeout)
