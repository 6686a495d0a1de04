"""Commands that hold a slot until they are unblocked, and the order in which they started."""

import os
import shlex

import psutil

from batten_invoke.clone import Clone
from batten_invoke.process import is_running
from batten_invoke.slots.semaphore import SlotSemaphore, load_queue_config
from tests.sandbox import wait_until, write_script

WAIT_MESSAGE = "Waiting for a test slot"
# A command prefix that filters the markers, as tox does.
WITHOUT_MARKERS = ["env", "-u", "BATTEN_TEST_SLOT", "-u", "DISCERN_TEST_SLOT"]

# Replaces the driver: `gate.py COMMAND...` runs the command as a gate.
GATE_SCRIPT = """
import os, sys
from batten_invoke.clone import Clone
from batten_invoke.process import run_process
from batten_invoke.slots.context import SLOT_MARKERS
from batten_invoke.slots.semaphore import SlotSemaphore, load_queue_config
clone = Clone.from_directory()
semaphore = SlotSemaphore(clone, load_queue_config(clone.worktree))
with semaphore.acquire_slot("gate", gate=True) as slot:
    result = run_process(
        sys.argv[1:], cwd=clone.worktree, env={**os.environ, **SLOT_MARKERS}, timeout=100,
        log=clone.data_directory / "log", guarding=slot.descriptors, on_start=slot.register_process,
    )
sys.exit(result.exit_status)
"""

# Replaces `inv land`: `delegate.py COMMAND...` delegates its slot while the command runs.
DELEGATE_SCRIPT = """
import subprocess, sys
from batten_invoke.clone import Clone
from batten_invoke.slots.semaphore import SlotSemaphore, load_queue_config
clone = Clone.from_directory()
with SlotSemaphore(clone, load_queue_config(clone.worktree)).delegate_slot():
    subprocess.run(sys.argv[1:], check=True)
"""


def create_semaphore(repo):
    return SlotSemaphore(Clone.from_directory(repo.path), load_queue_config(repo.path))


def has_exited(pid):
    try:
        return not is_running(psutil.Process(pid))
    except psutil.NoSuchProcess:
        return True


class SlotFixture:
    def __init__(self, sandbox):
        self.directory = sandbox.make_unique_path("runs")
        self._blocking_script = write_script(
            self.directory / "block",
            f'cd {self.directory}; echo $$ >"$1.pid"; echo "$1" >>started\n'
            'read line <"$1.fifo"; exit 0',
        )
        (self.directory / "started").touch()

    @property
    def started(self):
        """The names of the commands that have started, in order."""
        return (self.directory / "started").read_text().split()

    def create_blocking_command(self, name):
        """Return the argv of a command that runs until `unblock_command(name)`."""
        os.mkfifo(self.directory / f"{name}.fifo")
        return [str(self._blocking_script), name]

    def create_blocking_script(self, name):
        return shlex.join(self.create_blocking_command(name))

    def create_recording_command(self, name):
        """Return the argv of a command that only records that it started."""
        return ["sh", "-c", f"echo {name} >>{self.directory}/started"]

    def wait_for_start(self, name):
        """Wait until the blocking command `name` has started, and return its pid."""
        wait_until(lambda: name in self.started, f"{name} to start")
        return int((self.directory / f"{name}.pid").read_text())

    def unblock_command(self, name):
        self.wait_for_start(name)
        (self.directory / f"{name}.fifo").write_text("\n")

    def start_holder(self, repo, name="holder"):
        wrapper = repo.start_inv("queue", *self.create_blocking_command(name))
        self.wait_for_start(name)
        return wrapper

    def start_waiter(self, repo, name):
        wrapper = repo.start_inv("queue", *self.create_recording_command(name))
        return self.assert_waiting(wrapper, name)

    def assert_waiting(self, process, name):
        """Assert that `process` waits for a slot instead of starting the command `name`."""
        wait_until(lambda: WAIT_MESSAGE in process.stderr or name in self.started, f"{name} to run")
        assert name not in self.started, f"{name} did not wait"
        return process
