"""What `inv land` checks on the forge before it submits a branch."""

import re

import pytest

from batten_invoke.errors import InvalidRequestError
from batten_invoke.forge.connection import connect_to_forge
from tests.forge.runner_fixture import RunnerFixture

pytestmark = pytest.mark.slow


def get_refusal(ci, branch, expected_code):
    """Return the message with which `branch` is refused."""
    with pytest.raises(InvalidRequestError) as error:
        ci.validate_branch(branch)
    assert error.value.code == expected_code
    return str(error.value)


def run_suggested_command(worktree, message):
    command = re.search(r"[Rr]un: (git .*)", message)[1]
    worktree.start_process("sh", "-c", command).expect_exit(0)


def test_an_unpushed_branch_gets_the_commands_that_open_a_pull_request(github):
    ci = RunnerFixture(github.create_project())
    worktree = ci.repo.add_worktree("fix/it's", {"a": ""})

    message = get_refusal(ci, "fix/it's", "pull-request-missing")

    assert "gh pr create --draft" in message
    run_suggested_command(worktree, message)
    github.open_pull_request("fix/it's")
    assert ci.validate_branch("fix/it's") == worktree.get_sha()


def test_only_the_open_pull_request_of_a_branch_counts(forge):
    ci = RunnerFixture(forge.create_project())
    worktree, closed_number = forge.propose_branch("fix/a#1", {"a": ""})
    forge.require_review()
    forge.submit_review(closed_number)
    forge.close_pull_request(closed_number)
    get_refusal(ci, "fix/a#1", "pull-request-missing")

    number = forge.open_pull_request("fix/a#1")
    assert f"/{number}\n" in get_refusal(ci, "fix/a#1", "review-required")
    forge.submit_review(number)
    assert ci.validate_branch("fix/a#1") == worktree.get_sha()


def test_a_branch_whose_changes_are_on_trunk_needs_no_pull_request(github):
    ci = RunnerFixture(github.create_project())
    ci.repo.add_worktree("fix/a", {"a": "same"})
    github.advance_trunk({"a": "same", "b": ""})

    assert ci.validate_branch("fix/a") is None


def test_an_admin_reads_giteas_review_rules_and_a_writer_assumes_them(gitea, monkeypatch):
    ci = RunnerFixture(gitea.create_project())
    worktree, number = gitea.propose_branch("fix/a", {"a": ""})
    gitea.submit_review(number, approve=False)
    get_refusal(ci, "fix/a", "review-required")

    monkeypatch.setenv("GITEA_TOKEN", gitea.server.tokens["owner"])
    assert ci.validate_branch("fix/a") == worktree.get_sha()
    gitea.update_protection(block_on_rejected_reviews=True)
    get_refusal(ci, "fix/a", "review-required")


@pytest.fixture
def ci(github):
    return RunnerFixture(github.create_project())


@pytest.fixture
def worktree(github, ci):
    """The worktree of fix/a, which has pull request 1."""
    return github.propose_branch("fix/a", {"a": "1"})[0]


def test_a_forks_pull_request_from_a_branch_of_the_same_name_is_ignored(github, ci, worktree):
    github.pull_requests[1].is_from_fork = True
    get_refusal(ci, "fix/a", "pull-request-missing")


def test_nothing_is_accepted_while_no_check_is_required(github, ci, worktree):
    github.protection.required_checks = {}
    get_refusal(ci, "fix/a", "no-required-checks")


class TestReviewsWithNoDecision:
    def test_approvals_are_counted_against_the_ruleset(self, github, ci, worktree):
        github.protection.add_review_rule(required_approving_review_count=2)
        github.submit_review(1)
        assert "needs 2 approvals and has 1" in get_refusal(ci, "fix/a", "review-required")

    def test_a_request_for_changes_blocks(self, github, ci, worktree):
        github.protection.add_review_rule(required_approving_review_count=0)
        github.submit_review(1, approve=False)
        assert "changes requested" in get_refusal(ci, "fix/a", "review-required")

    def test_an_unresolved_conversation_blocks_if_a_rule_says_so(self, github, ci, worktree):
        github.pull_requests[1].has_unresolved_thread = True
        assert ci.validate_branch("fix/a")
        github.protection.add_review_rule(
            required_approving_review_count=0, required_review_thread_resolution=True
        )
        assert "unresolved" in get_refusal(ci, "fix/a", "review-required")


class TestRules:
    @pytest.mark.parametrize(
        ("rule_type", "branch", "label"),
        [
            ("update", "main", "Restrict updates"),
            ("merge_queue", "main", "Require merge queue"),
            ("required_signatures", "main", "Require signed commits"),
            ("non_fast_forward", "batten-*", "Block force pushes"),
            ("creation", "batten-state/*", "Restrict creations"),
        ],
    )
    def test_a_blocking_rule_is_named_unless_it_can_be_bypassed(
        self, github, ci, worktree, rule_type, branch, label
    ):
        github.protection.add_rule(rule_type, branch)

        assert label in get_refusal(ci, "fix/a", "blocked-by-forge")
        assert label in ci.list_problems()[0]
        github.protection.rulesets[0].can_bypass = True
        assert ci.validate_branch("fix/a") == worktree.get_sha()

    @pytest.mark.parametrize("setting", ["restricts_pushes", "is_locked", "requires_signatures"])
    def test_classic_protection_blocks_unless_admins_are_exempt(
        self, github, ci, worktree, setting
    ):
        github.protection.is_admin = True
        setattr(github.protection, setting, True)

        get_refusal(ci, "fix/a", "blocked-by-forge")
        github.protection.enforces_admins = False
        assert ci.validate_branch("fix/a") == worktree.get_sha()

    def test_a_rule_on_the_try_branches_of_a_trunk_with_a_slash_is_found(self, github):
        ci = RunnerFixture(github.create_project(via="try-branch"))
        github.protection.add_rule("creation", "sluice/try/release/*")

        with connect_to_forge(ci.trunk._replace(name="release/1.x"), ci.policy.checks) as forge:
            (blocker,) = forge.find_blockers()

        assert "sluice/try/release/1.x/1" in blocker.problem

    def test_the_bot_may_push_where_the_user_may_not(self, github):
        ci = RunnerFixture(github.create_project(fast_forward="comment"))
        github.propose_branch("fix/a", {"a": ""})
        github.protection.add_rule("update")

        assert ci.validate_branch("fix/a")

    def test_unsigned_commits_that_need_no_rebase_are_refused(self, github, ci, worktree, sandbox):
        key = sandbox.make_unique_path("key")
        worktree.start_process("ssh-keygen", "-qN", "", "-t", "ed25519", "-f", key).expect_exit(0)
        settings = {"commit.gpgSign": "true", "gpg.format": "ssh", "user.signingKey": key}
        for name, value in settings.items():
            worktree.run_git("config", name, value)
        github.protection.add_rule("required_signatures")

        run_suggested_command(worktree, get_refusal(ci, "fix/a", "unsigned-commits"))

        request = ci.create_request("fix/a")
        ci.run_gate(request)
        ci.land_request(request)
        assert github.list_trunk_files() == {"a"}

    def test_a_token_that_cannot_write_is_refused(self, github, ci, worktree):
        github.can_write = False
        assert "Set GH_TOKEN" in get_refusal(ci, "fix/a", "blocked-by-forge")

    def test_a_fine_grained_token_is_named_as_the_cause(self, github, ci, worktree, monkeypatch):
        github.token = "github_pat_standin"
        monkeypatch.setenv("GH_TOKEN", github.token)

        assert "classic token" in get_refusal(ci, "fix/a", "blocked-by-forge")
        assert "fine-grained" in ci.list_problems()[0]

    def test_giteas_blocking_settings_are_named(self, gitea, monkeypatch):
        ci = RunnerFixture(gitea.create_project(via="try-branch"))
        gitea.propose_branch("fix/a", {"a": ""})
        gitea.update_protection(
            enable_push=False,
            require_signed_commits=True,
            status_check_contexts=["gate / gate (pull_request)"],
        )
        monkeypatch.setenv("GITEA_TOKEN", gitea.server.tokens["owner"])

        message = get_refusal(ci, "fix/a", "blocked-by-forge")

        assert "may not push" in message
        assert "Require signed commits" in message
        assert 'required = ["gate"]' in message


class TestRemoteBranch:
    def test_may_not_have_a_colleagues_commit(self, ci, worktree, sandbox):
        colleague = sandbox.create_clone("--branch", "fix/a")
        colleague_sha = colleague.commit_files({"theirs": ""})
        colleague.run_git("push", "-q")
        worktree.commit_files({"b": ""})
        worktree.run_git("fetch", "-q")

        run_suggested_command(worktree, get_refusal(ci, "fix/a", "remote-branch-ahead"))

        assert ci.validate_branch("fix/a") == colleague_sha

    def test_may_have_a_commit_that_the_author_amended(self, ci, worktree):
        pushed_sha = worktree.get_sha()
        worktree.write_files({"a": "2"})
        worktree.run_git("commit", "-qa", "--amend", "--no-edit")

        assert ci.validate_branch("fix/a") == pushed_sha

    def test_may_have_another_hosts_rebase(self, ci, worktree, github, sandbox):
        github.advance_trunk({"moved": ""})
        other = sandbox.create_clone("--branch", "fix/a")
        other.run_git("rebase", "-q", "origin/main")
        other.run_git("push", "-qf")
        worktree.commit_files({"fix": ""})

        assert ci.validate_branch("fix/a") == other.get_sha()

    def test_may_have_our_own_squash_but_nothing_on_top(self, ci, worktree, github, sandbox):
        worktree.commit_files({"bad": ""})
        github.advance_trunk({"moved": ""})
        request = ci.create_request("fix/a")
        ci.run_gate(request)
        worktree.commit_files({"bad": None})
        assert ci.validate_branch("fix/a") == request.sha

        colleague = sandbox.create_clone("--branch", "fix/a")
        colleague.commit_files({"theirs": ""})
        colleague.run_git("push", "-q")
        get_refusal(ci, "fix/a", "remote-branch-ahead")


class TestStack:
    def test_needs_the_review_of_every_pull_request(self, github, ci, worktree):
        child, _ = github.propose_branch("fix/b", {"b": ""}, start="fix/a", base="fix/a")
        github.protection.requires_approval = True

        assert "fix/a needs an approving review" in get_refusal(ci, "fix/b", "review-required")
        github.submit_review(1)
        assert ci.validate_branch("fix/b") == child.get_sha()

    def test_is_retargeted_to_trunk_once_its_parent_has_landed(self, forge):
        ci = RunnerFixture(forge.create_project())
        forge.propose_branch("fix/a", {"a": ""})
        _, child = forge.propose_branch("fix/b", {"b": ""}, start="fix/a", base="fix/a")
        for branch in ("fix/a", "fix/b"):
            request = ci.create_request(branch)
            assert ci.run_gate(request).verdict == "green"
            ci.land_request(request)

        assert forge.get_pull_request(child) == ("merged", request.sha, "main")

    def test_does_not_land_a_parent_that_was_closed(self, github, ci, worktree):
        github.propose_branch("fix/b", {"b": ""}, start="fix/a", base="fix/a")
        github.close_pull_request(1)

        get_refusal(ci, "fix/b", "wrong-base")

    def test_excludes_a_pull_request_into_another_trunk(self, github, ci):
        ci.repo.run_git("push", "-q", "origin", "main:release/1.x")
        github.propose_branch("fix/a", {"a": ""}, base="release/1.x")

        assert "--to release/1.x" in get_refusal(ci, "fix/a", "wrong-base")


class TestTryBranchMode:
    def test_a_pull_request_is_needed_only_if_trunk_may_require_review(self, github):
        ci = RunnerFixture(github.create_project(via="try-branch", required=["gate"]))
        ci.repo.add_worktree("fix/a", {"a": ""})
        get_refusal(ci, "fix/a", "pull-request-missing")

        github.protection.required_checks = {}
        assert ci.validate_branch("fix/a") is None

    def test_commits_that_were_not_pushed_for_review_are_refused(self, github):
        ci = RunnerFixture(github.create_project(via="try-branch"))
        worktree, number = github.propose_branch("fix/a", {"a": ""})
        github.require_review()
        github.submit_review(number)
        worktree.commit_files({"unreviewed": ""})

        run_suggested_command(worktree, get_refusal(ci, "fix/a", "head-not-pushed"))

        assert ci.validate_branch("fix/a") == worktree.get_sha()
