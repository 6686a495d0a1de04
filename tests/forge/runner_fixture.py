"""Calls a CI runner as the driver does, in process, so that a test can stop at any step."""

import itertools
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from threading import Event

from batten_invoke.clone import Clone
from batten_invoke.forge.diagnostics import diagnose_forge
from batten_invoke.forge.preflight import validate_pull_request
from batten_invoke.forge.pull_request_runner import PullRequestRunner
from batten_invoke.forge.try_branch_runner import TryBranchRunner
from batten_invoke.gate.runner import CandidateMember, RunRequest
from batten_invoke.git.trunk import Trunk


class RunnerFixture:
    def __init__(self, repo):
        self.repo = repo
        self.trunk = Trunk.from_clone(Clone.from_directory(repo.path))
        self.policy = self.trunk.read_policy(self.trunk.fetch_tip())
        checks = self.policy.checks
        runner_type = PullRequestRunner if checks.via == "pull-request" else TryBranchRunner
        self.runner = runner_type(self.trunk, checks, self.policy.land.timeout)
        self.started_urls = []
        self._run_numbers = itertools.count(1)

    def validate_branch(self, branch):
        return validate_pull_request(self.trunk, self.policy, branch, self.repo.get_sha(branch))

    def list_problems(self):
        return [each.problem for each in diagnose_forge(self.trunk, self.policy.checks)]

    def create_request(self, *branches, published=None):
        """Validate `branches`, and rebase each onto trunk as one commit."""
        tip, members = self.trunk.fetch_tip(), []
        for branch in branches:
            head = self.repo.get_sha(branch)
            if self.repo.get_sha(f"{head}^") == tip:
                tip = head
            else:
                tree = self.repo.run_git("merge-tree", "--write-tree", tip, head)
                message = self.repo.run_git("log", "-1", "--format=%B", head)
                tip = self.repo.run_git("commit-tree", tree, "-p", tip, "-m", message)
            remote_sha = published or self.validate_branch(branch)
            members.append(CandidateMember(branch, head, tip, remote_sha))
        name = f"sluice/try/main/{next(self._run_numbers)}"
        return RunRequest(name, tip, tuple(members), (self.policy,), environment=None)

    def run_gate(self, request, stop=None):
        return self.runner.run_gate(request, stop or Event(), self.started_urls.append)

    @contextmanager
    def start_gate(self, request):
        """Yield a future for the run of `request`, which is stopped on exit."""
        stop = Event()
        with ThreadPoolExecutor() as pool:
            try:
                yield pool.submit(self.run_gate, request, stop)
            finally:
                stop.set()

    def land_request(self, request):
        self.runner.prepare_landing(request)
        if not self.runner.delegate_fast_forward(request, Event()):
            self.repo.run_git("push", "-q", "origin", f"{request.sha}:refs/heads/main")
        self.runner.clean_up_forge([])
