"""A real Driver in the test's own process, with real git, a scripted gate and a simulated clock."""

import os
import socket
import threading
import time
from contextlib import chdir
from pathlib import Path
from unittest.mock import patch

from batten_invoke.clone import Clone
from batten_invoke.config import load_config
from batten_invoke.gate.runner import GateRunner, RunResult, Verdict
from batten_invoke.git.cli import share_object_reader
from batten_invoke.git.trunk import Trunk
from batten_invoke.isolation.environment import capture_environment
from batten_invoke.landing.driver.lifecycle import Driver
from batten_invoke.landing.ipc import IpcServer
from batten_invoke.landing.queue_store import QueueStore
from batten_invoke.landing.submission import Submission
from tests.sandbox import render_toml


class DriverFixture(GateRunner):
    """By default a run fails if the candidate has a file whose name starts with `bad`."""

    def __init__(self, sandbox, files=None, rules="", **land):
        config = render_toml(land={"gate": "true", **land}, checkout={"pass_env": ["MODE"]})
        self.repo = sandbox.create_project({"batten.toml": config + rules, **(files or {})})
        self.origin = sandbox.origin
        self.trunk = Trunk.from_clone(Clone.from_directory(self.repo.path))
        self.trunk.state_directory.mkdir(parents=True, exist_ok=True)
        self.store = QueueStore(self.trunk)
        self.requests = []
        self.now = 0.0
        self.on_run = lambda request: None  # May raise, or return a RunResult.
        self.on_wait = lambda: None
        self._ids = {}
        self._wake_times = {}  # By worker thread, while it sleeps on the simulated clock.

    def submit_branch(self, name, start="main", mode="default", files=None, **options):
        """Commit `files`, or each of a list of them, on the new branch `name`, and queue it."""
        submission = self.create_submission(name, start, mode, files, **options)
        self._ids[name] = self.store.add_submission(submission).id

    def create_submission(self, name, start="main", mode="default", files=None, **options):
        self.repo.run_git("switch", "-qc", name, start)
        for each in files if isinstance(files, list) else [files or {name: name}]:
            head = self.repo.commit_files(each)
        with patch.dict(os.environ, MODE=mode):
            environment = capture_environment(self.repo.path, [load_config(self.repo.path)])
        return Submission(
            self.store.generate_id(name),
            name,
            head,
            self.trunk.clone.host,
            time.time(),
            tuple(self.repo.run_git("rev-list", "--reverse", "main..").split()),
            fork_sha=self.repo.get_sha("main"),
            environment=environment,
            **options,
        )

    def get_outcome(self, name):
        return self.store.get_outcome(self._ids[name])

    def run_driver(self):
        """Drain the queue, and return each branch's outcome code."""
        with socket.socket(socket.AF_UNIX) as listener, share_object_reader(self.trunk.clone):
            # On any other path, a command that wakes the driver would start a second one.
            with chdir(self.trunk.state_directory):
                Path("driver.sock").unlink(missing_ok=True)
                listener.bind("driver.sock")
            listener.listen()
            self.server = server = _SimulatedServer(self, listener)
            Driver(self.trunk, server, lambda: self.now, self).serve_until_idle()
        outcomes = {name: self.store.get_outcome(id) for name, id in self._ids.items()}
        return {name: outcome and outcome.code for name, outcome in outcomes.items()}

    @property
    def tested_branches(self):
        return [[member.branch for member in request.members] for request in self.requests]

    def run_gate(self, request, stop, on_start):
        on_start(None)
        self.requests.append(request)
        threading.current_thread().stop = stop
        has_failed = any(name.startswith("bad") for name in self.repo.list_files(request.sha))
        return self.on_run(request) or RunResult(Verdict.FAILED if has_failed else Verdict.PASSED)

    def block_run(self, seconds):
        """Block the calling run for `seconds` of simulated time, or until it is cancelled."""
        thread = threading.current_thread()
        self._wake_times[thread] = self.now + seconds
        while self.now < self._wake_times[thread] and not thread.stop.wait(0.002):
            pass
        del self._wake_times[thread]

    def advance_clock(self, timeout, has_report):
        """Advance by up to `timeout`, unless a run has work to do. Return whether it advanced."""
        wake_times = dict(self._wake_times)
        for thread in threading.enumerate():
            is_asleep = wake_times.get(thread, 0) > self.now and not thread.stop.is_set()
            if thread.name.startswith(("sluice/", "regenerate")) and not is_asleep:
                return False
        if has_report():
            return False
        self.now = min([self.now + timeout, *wake_times.values()])
        self.on_wait()
        return True


class _SimulatedServer(IpcServer):
    """A wait advances the clock instead of blocking, once every report has been handled."""

    def __init__(self, fixture, listener):
        super().__init__(fixture.trunk, listener)
        self._fixture = fixture
        self._was_interrupted = False

    def interrupt_wait(self):
        self._was_interrupted = True
        super().interrupt_wait()

    def wait_for_activity(self, timeout):
        while timeout and not self._was_interrupted:
            if self._fixture.advance_clock(timeout, lambda: self._was_interrupted):
                break
            time.sleep(0.002)
        self._was_interrupted = False
        super().wait_for_activity(timeout and 0)
