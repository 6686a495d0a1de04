"""The fault tests' hosts and checker, with a real Gitea as the remote and its CI as the gate."""

import os
from pathlib import Path

from batten_invoke.guards.vendoring import render_sample_workflow
from tests.faults.checker import Checker, Run
from tests.faults.fleet_fixture import FIRST_WORKTREE_FILES, TRUNK_FILES, FleetFixture, Host
from tests.forge.gitea_fixture import CI_COMMAND, GiteaFixture
from tests.sandbox import Repository, write_script

# As in the local gate, `left-X` and `right-X` fail together.
PAIR_TEST = 'for file in left-*; do test ! -e "right-${file#left-}"; done'
# Gitea runs it as another user, so the log is in the repository and the host is a push option.
LOG_PUSH = """line=$GIT_PUSH_OPTION_0
while read -r old new ref; do line="$line $ref $old $new"; done
test -z "$GIT_PUSH_OPTION_0" || echo "$line" >> pushes"""


class GiteaHost(Host):
    def __init__(self, fleet, name):
        super().__init__(fleet, name)
        inject_directory = Path(__file__).with_name("inject")
        self.env["PYTHONPATH"] = f"{inject_directory}:{os.environ['PYTHONPATH']}"

    def create_change(self, name, *arguments, **options):
        change = super().create_change(name, *arguments, **options)
        change.tree.run_git("push", "-q", "origin", f"add/{name}")
        self.fleet.pull_request_numbers[name] = self.fleet.gitea.open_pull_request(f"add/{name}")
        return change


class GiteaFleet(FleetFixture):
    def __init__(self, sandbox, server, host_count=1):
        super().__init__(sandbox, host_count=0, timeout=600)
        self.hosts = [GiteaHost(self, f"host-{number}") for number in range(host_count)]
        self.gitea = GiteaFixture(sandbox, server)
        self.pull_request_numbers = {}

    def create_repositories(self, via, lock=None, **land):
        gitea = self.gitea
        gitea.initial_files = render_sample_workflow(CI_COMMAND, setup=PAIR_TEST)
        repo = gitea.create_project(TRUNK_FILES, land=land, lock=lock, via=via, patience=60)
        self.root_sha, self.initial_sha = repo.get_sha(), gitea.advance_trunk({"second": ""})
        self.upstream = Repository(self.sandbox, gitea.directory)
        repo.run_git("config", "--global", "--add", "safe.directory", gitea.directory)
        write_script(gitea.directory / "hooks/pre-receive.d/log", LOG_PUSH)
        (self.directory / "pushes").symlink_to(gitea.directory / "pushes")
        for host in self.hosts:
            option = f"push.pushOption={host.name}"
            repo.run_git("clone", "-q", "-c", option, gitea.clone_url, host.repo.path)
            host.repo.run_git("worktree", "add", "-q", "-b", "add/idle", host.idle_tree.path)
            host.repo.write_files(FIRST_WORKTREE_FILES)
        return self

    def find_violations(self):
        checker = Checker(self)
        # The leftovers are those of local runs. CI's runs have no checkout of ours.
        violations = [*checker.check_leftovers(), *self._check_pull_requests()]
        checker.runs = [
            Run("ci", "full", sha, "-", "-", "-", version, "gate", "", 0, 0, "passed")
            for sha in self.gitea.passed_shas
            for version in {change.library_version for change in self.changes}
        ]
        return [
            *violations,
            *checker.check_trunk(),
            *checker.check_leases(),
            *checker.check_final_outcomes(),
            *checker.check_reports(),
            *checker.check_worktrees(),
        ]

    def _check_pull_requests(self):
        """A landed pull request is merged. Any other is open, and a draft unless it passed."""
        for change in self.changes:
            state, head, _ = self.gitea.get_pull_request(self.pull_request_numbers[change.name])
            outcome = change.reports and change.reports[-1].json["outcome"]
            expected_states = ["merged"] if outcome == "landed" else ["draft"]
            if outcome != "landed" and head in self.gitea.passed_shas:
                expected_states.append("ready")
            if state not in expected_states:
                yield f"{change.name} was {outcome}, and its pull request is {state}"
        for host in self.hosts:
            yield from map(str, host.repo.path.glob(".git/batten/*/trunks/*/forge/*.json"))
