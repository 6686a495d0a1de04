"""A LocalRunner and its TeardownWorker, driven in this process as the driver drives them."""

import shlex
import socket
import threading
from contextlib import chdir
from itertools import count
from pathlib import Path

import pytest

from batten_invoke.checkouts.local_runner import LocalRunner
from batten_invoke.checkouts.registry import read_registry
from batten_invoke.checkouts.teardown_worker import TeardownWorker
from batten_invoke.clone import Clone
from batten_invoke.commands.release import run_release
from batten_invoke.config import CheckoutConfig, Config, LandConfig, QueueConfig
from batten_invoke.errors import BattenError
from batten_invoke.events import Journal
from batten_invoke.gate.runner import CandidateMember, RunRequest, Verdict
from batten_invoke.git.trunk import Trunk
from batten_invoke.isolation.environment import capture_environment
from batten_invoke.slots.semaphore import SlotSemaphore
from tests.sandbox import wait_until

START_SERVER = 'python -m http.server --bind 127.0.0.1 "$BATTEN_PORT_WEB" >/dev/null 2>&1 &'


def build_policy(gate="true", *, probe=None, timeout=60, retries=1, **checkout):
    land = LandConfig(gate=gate, probe=probe, timeout=timeout, retries=retries)
    return Config(land=land, checkout=CheckoutConfig(**checkout))


def build_wait_command(path):
    """Return a shell command that blocks until `path` exists."""
    return f"until [ -e {shlex.quote(str(path))} ]; do sleep 0.02; done"


def read_lines(path):
    return Path(path).read_text().splitlines() if Path(path).exists() else []


def read_output(result):
    return [line for line in read_lines(result.log) if not line.startswith("[batten] ")]


def is_listening(port):
    with socket.socket() as client:
        return client.connect_ex(("127.0.0.1", port)) == 0


def read_checkouts(repo):
    return read_registry(Clone.from_directory(repo.path)).checkouts


def read_events(repo, *tags):
    return Journal.in_directory(Clone.from_directory(repo.path).data_directory).read_events(*tags)


def call_command(repo, command, *args, **options):
    """Call a `run_<command>` function in `repo`, and return its exit status."""
    with chdir(repo.path):
        return command(*args, **options)


def get_error_code(repo, command, *args, **options):
    """Call a `run_<command>` function that must raise, and return the error's code."""
    with pytest.raises(BattenError) as raised:
        call_command(repo, command, *args, **options)
    return raised.value.code


class CheckoutFixture:
    def __init__(self, repo, cap=0):
        self.repo = repo
        self.clone = Clone.from_directory(repo.path)
        self.trunk = Trunk.from_clone(self.clone)
        self.teardown_worker = TeardownWorker(self.trunk, lambda: None)
        self.semaphore = SlotSemaphore(self.clone, QueueConfig(cap=cap))
        self.runner = LocalRunner(self.trunk, self.teardown_worker, lambda: self.semaphore)
        self._run_numbers = count(1)

    def run_gate(
        self,
        *policies,
        sha=None,
        baseline=False,
        test_ids=(),
        environment=None,
        stop=None,
        on_start=lambda *report: None,
        wait=True,
        **request_fields,
    ):
        """Run `policies` on `sha`, by default HEAD. With `wait`, await the teardown too."""
        sha = sha or self.repo.get_sha()
        request = RunRequest(
            name=f"sluice/try/main/{next(self._run_numbers)}",
            sha=sha,
            members=() if baseline else (CandidateMember("change", sha, sha),),
            policies=policies,
            environment=environment or capture_environment(self.repo.path, policies),
            selected_test_ids=test_ids,
            **request_fields,
        )
        try:
            return self.runner.run_gate(request, stop or threading.Event(), on_start)
        finally:
            if wait:
                self.wait_for_teardowns()

    def run_passing_gate(self, gate, *, sha=None, **checkout):
        """Run `gate`, assert that it passes, and return its output lines."""
        result = self.run_gate(build_policy(gate, **checkout), sha=sha)
        assert result.verdict is Verdict.PASSED, (result, result.log and read_lines(result.log))
        return read_output(result)

    def run_cleanup_pass(self, **checkout):
        self.teardown_worker.start_cleanup_pass(build_policy(**checkout))
        self.wait_for_teardowns()

    def run_release(self, *args, **options):
        return call_command(self.repo, run_release, *args, **options)

    def wait_for_teardowns(self):
        wait_until(lambda: not self.teardown_worker.is_busy, "the teardowns to finish")
