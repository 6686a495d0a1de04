"""The operations that a test can perform on either forge."""

from typing import NamedTuple

BAD_FILE_MESSAGE = "FAILED: a bad file exists"  # The last line that a failing CI job prints.


class PullRequestState(NamedTuple):
    state: str  # draft, ready, merged or closed
    head: str
    base: str


class ForgeFixture:
    """Its CI reports the check `gate`, which fails if a file's name starts with `bad`."""

    def __init__(self, sandbox):
        self.sandbox = sandbox
        self.tested_shas = []  # The SHA of each CI run that was not skipped.
        self.is_ci_paused = False  # While set, no run finishes.

    def create_project(
        self, files=None, *, trunk_conclusion="success", land=None, lock=None, **checks
    ):
        """Return a clone of a new repository whose trunk requires the check `gate`."""
        land = {"gate": "true", **(land or {})}
        checks = {"forge": self.kind, "patience": self.start_timeout, **checks}
        files = self.initial_files | (files or {})
        self.repo = self.sandbox.create_project(files, land=land, lock=lock or {}, checks=checks)
        self.host_repository(self.repo)
        if trunk_conclusion:
            self.report_check(self.repo.get_sha(), "gate", trunk_conclusion)
        return self.repo

    def propose_branch(self, branch, files, start="HEAD", **options):
        """Return a worktree whose `branch` is pushed, and the number of its pull request."""
        worktree = self.repo.add_worktree(branch, files, start)
        worktree.run_git("push", "-q", "origin", branch)
        return worktree, self.open_pull_request(branch, **options)

    def propose_files(self, *names, **options):
        """Return the worktrees and pull request numbers of one branch `add/NAME` for each name."""
        proposals = [self.propose_branch(f"add/{name}", {name: ""}, **options) for name in names]
        return zip(*proposals, strict=True)

    def list_states(self, numbers):
        return [self.get_pull_request(number).state for number in numbers]

    def list_heads(self):
        lines = self.repo.run_git("ls-remote", "--heads", "origin").splitlines()
        return {ref.removeprefix("refs/heads/"): sha for sha, ref in map(str.split, lines)}

    def list_try_branches(self):
        return [branch for branch in self.list_heads() if branch.startswith("sluice/")]

    def advance_trunk(self, files, message=None):
        """Commit `files` directly to trunk, as someone who bypasses the queue."""
        self.repo.run_git("pull", "-q", "--ff-only", "origin", "main")
        sha = self.repo.commit_files(files, message)
        self.repo.run_git("push", "-q", "origin", "main")
        return sha

    def list_trunk_files(self):
        self.repo.run_git("fetch", "-q", "origin", "main")
        return self.repo.list_files("FETCH_HEAD") - {"tasks.py", "batten.toml", *self.initial_files}
