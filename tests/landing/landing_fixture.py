"""A project that lands through the test gate, and the checks that hold after any landing."""

from itertools import pairwise

import psutil

from tests.landing.gate_fixture import GateFixture
from tests.sandbox import wait_until

LEASE = "batten-land-lock"


class LandingFixture:
    def __init__(self, sandbox):
        self.sandbox = sandbox
        self.gate = GateFixture(sandbox)
        self.trunk = "main"
        self.repo = None
        self._direct_pushes = set()

    def create_repository(self, files=None, *, trunk="main", remote=True, land=None, **tables):
        land = {"gate": self.gate.command, **(land or {})}
        self.trunk = trunk
        self.repo = self.sandbox.create_project(
            files, trunk=trunk, remote=remote, land=land, **tables
        )
        return self.repo

    @property
    def upstream(self):
        """The repository that has trunk."""
        return self.sandbox.origin or self.repo

    @property
    def tip(self):
        return self.upstream.get_sha(self.trunk)

    @property
    def files(self):
        return self.upstream.list_files(self.trunk) - {"tasks.py", "batten.toml"}

    @property
    def subjects(self):
        return self.upstream.run_git("log", "--reverse", "--format=%s", self.trunk).split("\n")[1:]

    @property
    def lease(self):
        return self.upstream.run_git("log", "-1", "--format=%B", LEASE)

    @property
    def is_released(self):
        return "\nexpires: 0\n" in self.lease

    def create_branch(self, file, repo=None):
        """A worktree on the branch `add/FILE`, which adds that file."""
        return (repo or self.repo).add_worktree(f"add/{file}", {file: file})

    def enqueue_while_frozen(self, *trees, options=()):
        """Queue these in this order while landing is frozen, so that they form one batch."""
        self.repo.run_inv("lock", "acquire")
        for tree in trees:
            tree.run_inv("land", "--no-wait", *options)
        self.repo.run_inv("lock", "release")

    def land_as_batch(self, *trees):
        """Land `trees` as one batch, and return each outcome as JSON."""
        self.enqueue_while_frozen(*trees)
        return [self.get_outcome(tree) for tree in trees]

    def get_outcome(self, tree):
        """Return the outcome of `tree`, without submitting it again after no verdict."""
        self.wait_for_drivers()
        result = tree.start_inv("land", "--withdraw", "--json")
        return {"status": result.status, **result.json}

    def push_directly(self, files):
        """Push a commit to trunk, bypassing the queue."""
        other = self.sandbox.create_clone()
        self._direct_pushes.add(other.commit_files(files))
        other.run_git("push", "-q", "origin", "HEAD")

    def list_drivers(self):
        return [
            p
            for p in self.sandbox.list_processes()
            if "batten_invoke.landing" in _read_command_line(p)
        ]

    def wait_for_drivers(self):
        wait_until(lambda: not self.list_drivers(), "the drivers to exit", timeout=120)

    def assert_invariants(self):
        """Trunk only fast-forwarded, linearly, to SHAs that had a passed full run."""
        upstream = self.upstream
        moves = upstream.run_git("reflog", "--format=%H", f"refs/heads/{self.trunk}").split()[::-1]
        passed = {run.sha for run in self.gate.ended if run[1:] == ("full", "passed")}
        for old, new in pairwise(moves):
            assert new in passed | self._direct_pushes
            assert upstream.run_git("merge-base", old, new) == old
        assert upstream.run_git("rev-list", "--merges", self.trunk) == ""


def _read_command_line(process):
    try:
        return process.cmdline()
    except psutil.Error:
        return []
