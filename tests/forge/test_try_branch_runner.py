from dataclasses import replace

import pytest

from batten_invoke.errors import InvalidRequestError
from batten_invoke.forge.pull_requests import ApprovalDismissalError
from batten_invoke.gate.runner import SubmissionError, Verdict
from batten_invoke.guards.vendoring import WORKFLOW_PATH
from tests.forge.runner_fixture import RunnerFixture
from tests.sandbox import wait_until, write_script

pytestmark = pytest.mark.slow

NUMBERS = (1, 2)


def propose_two_branches(forge, is_draft=True, **checks):
    """Return a RunnerFixture, and the worktrees of add/a and add/b."""
    ci = RunnerFixture(forge.create_project(via="try-branch", **checks))
    worktrees, _ = forge.propose_files("a", "b", is_draft=is_draft)
    return ci, worktrees


def approve_both(forge, dismiss_stale=False):
    forge.require_review(dismiss_stale)
    for number in NUMBERS:
        forge.submit_review(number)


def land_both(ci):
    request = ci.create_request("add/a", "add/b")
    assert ci.run_gate(request).verdict is Verdict.PASSED
    ci.land_request(request)
    return request


def test_approved_pull_requests_are_moved_without_runs_and_show_as_merged(github):
    ci, _ = propose_two_branches(github, is_draft=False)
    approve_both(github)
    github.tested_shas.clear()

    request = land_both(ci)

    assert github.list_states(NUMBERS) == ["merged"] * 2
    assert (github.tested_shas, github.list_try_branches()) == ([request.sha], [])


@pytest.mark.parametrize(
    ("settings", "expected_state"),
    [
        ({"allow_manual_merge": False, "autodetect_manual_merge": True}, "merged"),
        ({"allow_manual_merge": False}, "closed"),
    ],
)
def test_gitea_shows_a_landing_as_its_settings_allow(gitea, settings, expected_state):
    ci, _ = propose_two_branches(gitea, required=["gate"])
    gitea.update_settings(**settings)

    request = land_both(ci)

    wait_until(lambda: gitea.list_states(NUMBERS) == [expected_state] * 2)
    assert gitea.call_api("GET", "/pulls/2")["title"] == "Land add/b"
    assert gitea.tested_shas == [request.sha]


class TestApprovalDismissal:
    def test_github_refuses_a_member_that_needs_a_rebase_before_any_change(self, github):
        ci, worktrees = propose_two_branches(github, is_draft=False)
        approve_both(github, dismiss_stale=True)
        github.tested_shas.clear()

        with pytest.raises(ApprovalDismissalError, match='ruleset "rules 0"') as error:
            ci.run_gate(ci.create_request("add/a", "add/b"))

        assert (error.value.branch, github.tested_shas) == ("add/b", [])
        assert github.get_pull_request(2) == ("ready", worktrees[1].get_sha(), "main")
        assert github.is_approved(2)

    def test_the_stand_in_rejects_the_landing_that_is_refused(self, github):
        ci, _ = propose_two_branches(github)
        approve_both(github, dismiss_stale=True)
        sha = ci.create_request("add/a", "add/b").sha
        ci.repo.run_git("push", "-qf", "origin", f"{sha}:refs/heads/add/b")
        assert not github.is_approved(2)

        push = ci.repo.start_process("git", "push", "origin", f"{sha}:main").expect_exit(1)

        assert "GH013" in push.stderr

    def test_with_a_bypass_the_batch_lands_and_no_head_moves(self, github):
        ci, worktrees = propose_two_branches(github)
        approve_both(github, dismiss_stale=True)
        github.protection.rulesets[0].can_bypass = True

        request = land_both(ci)

        assert github.get_pull_request(1).state == "merged"
        assert github.get_pull_request(2) == ("closed", worktrees[1].get_sha(), "main")
        assert github.is_approved(2)
        assert request.sha in github.pull_requests[2].comments[0]

    @pytest.mark.parametrize("allow_manual_merge", [True, False])
    def test_on_gitea_the_batch_lands_and_keeps_its_approvals(self, gitea, allow_manual_merge):
        ci, _ = propose_two_branches(gitea)
        gitea.update_settings(allow_manual_merge=allow_manual_merge, autodetect_manual_merge=True)
        approve_both(gitea, dismiss_stale=True)

        land_both(ci)

        assert gitea.get_pull_request(2).state == ("merged" if allow_manual_merge else "closed")
        assert all(map(gitea.is_approved, NUMBERS))


def test_a_batch_that_did_not_land_restores_each_branch(github):
    ci, worktrees = propose_two_branches(github)
    for name in ("first", "second"):
        github.advance_trunk({name: ""})
        request = ci.create_request("add/a", "add/b")
        ci.runner.prepare_landing(request)
        assert github.list_heads()["add/b"] == request.sha

    ci.runner.clean_up_forge([])

    assert github.list_heads()["add/b"] == worktrees[1].get_sha()


@pytest.mark.parametrize("has_landed", [False, True])
def test_a_branch_left_at_an_earlier_candidate_is_restored_or_closed(github, has_landed):
    ci, worktrees = propose_two_branches(github)
    ci.runner.prepare_landing(ci.create_request("add/a", "add/b"))
    github.advance_trunk({"moved": ""})
    hook = write_script(github.origin.path / "hooks/update", 'test "$1" != refs/heads/add/b')
    request = ci.create_request("add/a", "add/b")

    if has_landed:
        ci.run_gate(request)
        ci.land_request(request)
        assert github.list_states(NUMBERS) == ["merged", "closed"]
    else:
        ci.runner.prepare_landing(request)
        ci.runner.prepare_landing(request)
        hook.unlink()
        ci.runner.clean_up_forge([])
        assert github.list_heads()["add/b"] == worktrees[1].get_sha()


@pytest.mark.parametrize("max_refs_per_push", [None, 1])
def test_a_retry_is_a_new_run_and_all_try_branches_are_deleted(github, max_refs_per_push):
    ci, _ = propose_two_branches(github)
    github.forced_conclusions = ["failure"]
    github.protection.max_refs_per_push = max_refs_per_push
    request = ci.create_request("add/a", "add/b")

    assert ci.run_gate(request).verdict is Verdict.FAILED
    assert ci.run_gate(replace(request, name="sluice/try/main/9")).verdict is Verdict.PASSED
    assert github.tested_shas == [request.sha] * 2

    pushes = github.origin.path / "pushes"
    write_script(github.origin.path / "hooks/post-update", f"echo >> '{pushes}'")
    ci.runner.clean_up_forge([])
    assert github.list_try_branches() == []
    assert len(pushes.read_text()) == (2 if max_refs_per_push else 1)


@pytest.mark.parametrize("message", ["Release", "Release [skip ci]"])
def test_a_baseline_run_tests_trunk_again(github, message):
    ci = RunnerFixture(github.create_project(via="try-branch", patience=3))
    github.report_check(github.advance_trunk({"bad": ""}, message), "gate", "success")

    assert ci.run_gate(ci.create_request()).verdict is Verdict.FAILED


def test_a_commit_that_has_passed_costs_no_run(github):
    ci, worktrees = propose_two_branches(github)
    github.finish_run(github.start_run(worktrees[0].get_sha(), "add/a", "push"), "success")

    assert ci.run_gate(ci.create_request("add/a")).verdict is Verdict.PASSED
    assert github.tested_shas == ci.started_urls == []


def test_a_skipped_job_is_charged_to_the_member_that_edits_a_workflow(github):
    ci, _ = propose_two_branches(github)
    github.propose_branch("edit/ci", {WORKFLOW_PATH: "if: false"})
    github.forced_conclusions = ["skipped"] * 2

    with pytest.raises(SubmissionError) as error:
        ci.run_gate(ci.create_request("add/a", "edit/ci", "add/b"))
    assert error.value.branch == "edit/ci"
    with pytest.raises(InvalidRequestError):
        ci.run_gate(ci.create_request("add/a", "add/b"))
    assert len(github.tested_shas) == 2


def test_a_cancelled_run_is_triggered_again_where_deletes_are_rejected(github):
    ci, _ = propose_two_branches(github)
    github.origin.run_git("config", "receive.denyDeletes", "true")
    github.forced_conclusions = ["cancelled"]

    assert ci.run_gate(ci.create_request("add/a", "add/b")).verdict is Verdict.PASSED
    ci.runner.clean_up_forge([])
    assert github.list_try_branches() == ["sluice/try/main/1", "sluice/try/main/1-2"]

    github.requests.clear()
    ci.runner.clean_up_forge([])
    assert github.requests == []


def test_a_try_branch_is_kept_during_its_run_which_stopping_cancels(github):
    ci, _ = propose_two_branches(github)
    github.is_ci_paused = True
    with ci.start_gate(ci.create_request("add/a", "add/b")):
        wait_until(lambda: github.tested_shas)
        RunnerFixture(ci.repo).runner.clean_up_forge([])
        assert github.list_try_branches() == ["sluice/try/main/1"]

    assert github.runs[-1].conclusion == "cancelled"
    ci.runner.clean_up_forge([])
    assert github.list_try_branches() == []


def test_the_submitted_head_lands_and_newer_commits_stay_on_the_pull_request(github):
    ci, worktrees = propose_two_branches(github)
    request = ci.create_request("add/a", "add/b")
    newer_sha = worktrees[1].commit_files({"newer": ""})
    worktrees[1].run_git("push", "-q", "origin", "add/b")
    ci.run_gate(request)

    ci.land_request(request)

    assert github.list_trunk_files() == {"a", "b"}
    assert github.get_pull_request(2) == ("draft", newer_sha, "main")


def test_a_branch_that_cannot_be_moved_lands_and_is_closed(github):
    ci, _ = propose_two_branches(github)
    github.advance_trunk({"moved": ""})
    write_script(github.origin.path / "hooks/update", 'test "$1" != refs/heads/add/a')

    request = land_both(ci)

    assert github.list_heads()["main"] == request.sha
    assert github.list_states(NUMBERS) == ["closed", "merged"]


@pytest.mark.parametrize("is_closed", [True, False])
def test_a_member_that_may_no_longer_land_is_rejected_before_any_branch_moves(github, is_closed):
    ci, worktrees = propose_two_branches(github)
    approve_both(github)
    request = ci.create_request("add/a", "add/b")
    ci.run_gate(request)
    github.close_pull_request(2) if is_closed else github.submit_review(2, approve=False)

    with pytest.raises(SubmissionError) as error:
        ci.runner.prepare_landing(request)
    assert error.value.branch == "add/b"
    assert github.list_heads()["add/b"] == worktrees[1].get_sha()
