"""`inv queue`: run a command in a slot, transparently in every other respect."""

import os
import resource
import select
import signal
import socket
import subprocess
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import NoReturn

from batten_invoke.messages import print_message
from batten_invoke.slots.context import acquire_worktree_slot, find_worktree_root
from batten_invoke.slots.process_tree import create_job, signal_job, terminate_job
from batten_invoke.slots.semaphore import Slot
from batten_invoke.slots.usage import get_command_label

_FORWARDED_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT)
# A command may survive SIGINT, as pdb does. After one of these, it has the grace period to exit.
_TERMINATING_SIGNALS = (signal.SIGTERM, signal.SIGHUP)
_GRACE_PERIOD = 5

# Runs in our process group, and exits with 0 unless a signal was sent to the whole group.
_GROUP_MONITOR_SCRIPT = "trap 'exit 1' INT TERM HUP QUIT; read input; exit 0"


class _SignalReceived(BaseException):
    pass


def run_in_slot(argv: Sequence[str], env: Mapping[str, str]) -> int:
    """Run `argv` with `env` and return its exit status, or raise the signal that killed it."""
    try:
        with _handle_signals(_FORWARDED_SIGNALS, _raise_signal_received), ExitStack() as cleanup:
            command = _WrappedCommand(argv, env, cleanup)
            worktree, label = find_worktree_root(Path.cwd()), get_command_label(argv)
            with acquire_worktree_slot(worktree, label, command.start_process) as slot:
                if not slot.descriptors:
                    command.start_process(slot)
                exit_status = command.wait_for_exit()
    except _SignalReceived as received:
        exit_status = -received.args[0]
    return exit_status if exit_status >= 0 else _exit_with_signal(-exit_status)


class _WrappedCommand:
    """The child process for `argv`.

    To keep the handoff of a slot short, it is prepared before the wait for the slot, and
    `cleanup` is closed only after the release.
    """

    def __init__(self, argv: Sequence[str], env: Mapping[str, str], cleanup: ExitStack) -> None:
        self._argv = argv
        self._cleanup = cleanup
        self._job = cleanup.enter_context(create_job())
        self._environment = {**env, **self._job.variables}
        self._process: subprocess.Popen[bytes] | None = None
        # Each signal arrives as a byte, so that none interrupts the handling of another.
        self._signal_reader, self._signal_writer = map(cleanup.enter_context, socket.socketpair())
        self._signal_writer.setblocking(False)

    def start_process(self, slot: Slot) -> None:
        previous_descriptor = signal.set_wakeup_fd(self._signal_writer.fileno())
        self._cleanup.callback(signal.set_wakeup_fd, previous_descriptor)
        signal_numbers = (*_FORWARDED_SIGNALS, signal.SIGCHLD)
        self._cleanup.enter_context(_handle_signals(signal_numbers, lambda *_: None))
        self._job.retain_descriptors(slot.descriptors)
        try:
            self._process = subprocess.Popen(self._argv, env=self._environment, close_fds=False)
        except OSError as error:
            print_message(
                f"Cannot start {self._argv[0]!r}: {error.strerror}. Check its name and your PATH."
            )
        else:
            self._job.set_command_pid(self._process.pid)
            slot.register_process(self._process.pid)

    def wait_for_exit(self) -> int:
        if not (process := self._process):
            return 127
        try:
            was_interrupted = self._forward_signals(process) or process.returncode < 0
        except OSError as error:
            print_message(f"Terminating {self._argv[0]!r}, which cannot be monitored: {error}")
            was_interrupted = True
        if was_interrupted:
            command_pid = process.pid if process.returncode is None else 0
            terminate_job(self._job.token, os.getsid(0), command_pid)
        return process.wait()

    def _forward_signals(self, process: "subprocess.Popen[bytes]") -> bool:
        """Forward signals until `process` exits or times out. Return whether any arrived."""
        monitor = self._start_group_monitor()
        was_signalled, deadline = False, None
        while process.poll() is None:
            timeout = None if deadline is None else max(0, deadline - time.monotonic())
            if not select.select([self._signal_reader], [], [], timeout)[0]:
                break
            if (signal_number := self._signal_reader.recv(1)[0]) in _FORWARDED_SIGNALS:
                was_signalled = True
                if signal_number in _TERMINATING_SIGNALS:
                    deadline = deadline or time.monotonic() + _GRACE_PERIOD
                # A duplicate SIGINT would interrupt the command's cleanup.
                monitor.communicate()
                was_sent_to_group, monitor = monitor.returncode, self._start_group_monitor()
                with suppress(ProcessLookupError):
                    if not was_sent_to_group or os.getpgid(process.pid) != os.getpgrp():
                        signal_job(self._job.token, process.pid, signal_number)
        with suppress(BlockingIOError):
            pending = self._signal_reader.recv(4096, socket.MSG_DONTWAIT)
            was_signalled |= any(number in _FORWARDED_SIGNALS for number in pending)
        return was_signalled

    def _start_group_monitor(self) -> "subprocess.Popen[bytes]":
        monitor = subprocess.Popen(
            ["/bin/sh", "-c", _GROUP_MONITOR_SCRIPT, "batten-queue"],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
        )
        self._cleanup.enter_context(monitor)
        self._cleanup.callback(monitor.kill)
        return monitor


@contextmanager
def _handle_signals(
    signal_numbers: Sequence[int], handler: Callable[[int, object], None]
) -> Iterator[None]:
    with ExitStack() as stack:
        for number in signal_numbers:
            # A signal that the caller ignores, as nohup does, must stay ignored in the command.
            if number == signal.SIGCHLD or signal.getsignal(number) != signal.SIG_IGN:
                stack.callback(signal.signal, number, signal.signal(number, handler))
        yield


def _raise_signal_received(signal_number: int, frame: object) -> NoReturn:
    raise _SignalReceived(signal_number)


def _exit_with_signal(signal_number: int) -> int:
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # Our core dump would replace the command's.
    with suppress(OSError):  # SIGKILL has no handler to reset.
        signal.signal(signal_number, signal.SIG_DFL)
    os.kill(os.getpid(), signal_number)
    return 128 + signal_number  # A container's PID 1 cannot signal itself.
