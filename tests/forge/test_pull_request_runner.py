from dataclasses import replace
from threading import Event

import pytest

from batten_invoke.errors import InvalidRequestError, UnavailableError
from batten_invoke.forge.cleanup import ForgeCleaner
from batten_invoke.forge.pull_requests import (
    ApprovalDismissalError,
    BranchChangedError,
    PullRequestClosedError,
)
from batten_invoke.gate.runner import SubmissionError, Verdict
from batten_invoke.guards.vendoring import WORKFLOW_PATH
from tests.forge.forge_fixture import BAD_FILE_MESSAGE
from tests.forge.http_server import Response
from tests.forge.runner_fixture import RunnerFixture
from tests.sandbox import wait_until

pytestmark = pytest.mark.slow


def propose_behind_trunk(forge, files=None, is_draft=True, **checks):
    """Return a RunnerFixture, and the worktree of fix/a, whose pull request 1 needs a rebase."""
    ci = RunnerFixture(forge.create_project(**checks))
    worktree, _ = forge.propose_branch("fix/a", files or {"a": ""}, is_draft=is_draft)
    forge.advance_trunk({"moved": ""})
    return ci, worktree


def run_branch(ci):
    return ci.run_gate(ci.create_request("fix/a"))


def test_a_draft_is_rebased_then_marked_ready_for_one_run_and_shows_as_merged(forge):
    ci, _ = propose_behind_trunk(forge, required=["gate"])
    request = ci.create_request("fix/a")

    assert ci.run_gate(request).verdict is Verdict.PASSED
    ci.land_request(request)

    assert (forge.tested_shas, len(ci.started_urls)) == ([request.sha], 1)
    assert forge.get_pull_request(1) == ("merged", request.sha, "main")


def test_a_failure_names_the_job_shows_its_log_and_drafts_the_pull_request(forge, monkeypatch):
    if forge.kind == "gitea":  # Gitea 1.25 lists runs only for a repository's owner.
        monkeypatch.setenv("GITEA_TOKEN", forge.server.tokens["owner"])
    ci, _ = propose_behind_trunk(forge, {"bad": ""})

    result = run_branch(ci)

    assert result.verdict is Verdict.FAILED
    assert {"github": "test: failure", "gitea": "gate (pull_request)"}[forge.kind] in result.reason
    assert BAD_FILE_MESSAGE in result.tail.split("\n")
    assert "cleanup" not in result.tail
    assert "/runs/" in result.log
    assert (len(forge.tested_shas), forge.get_pull_request(1).state) == (1, "draft")


def test_an_external_cis_error_is_a_failure_with_its_description(github):
    ci, _ = propose_behind_trunk(github, required=["jenkins"])
    request = ci.create_request("fix/a")
    github.post_status(request.sha, "jenkins", "error", description="This commit cannot be built")

    result = ci.run_gate(request)

    assert (result.verdict, result.tail) == (Verdict.FAILED, "This commit cannot be built")


def test_a_job_that_github_timed_out_is_a_failure(github):
    ci, _ = propose_behind_trunk(github, {"hang": ""})

    result = run_branch(ci)

    assert (result.verdict, len(github.tested_shas)) == (Verdict.FAILED, 1)
    assert "test: timed out" in result.reason


def test_a_job_that_executes_for_the_whole_timeout_is_a_failure(github):
    ci = RunnerFixture(github.create_project(land={"timeout": 1}))
    worktree, _ = github.propose_branch("fix/a", {"a": ""}, is_draft=False)
    github.is_ci_paused = True
    github.report_check(worktree.get_sha(), "gate", None, github.runs[-1])

    assert run_branch(ci).verdict is Verdict.FAILED


def test_a_run_that_is_queued_for_the_whole_timeout_is_cancelled_with_no_verdict(github):
    ci, _ = propose_behind_trunk(github, land={"timeout": 1})
    github.is_ci_paused = True

    assert run_branch(ci).verdict is Verdict.NONE
    assert (github.runs[-1].conclusion, github.get_pull_request(1).state) == ("cancelled", "draft")


def test_the_push_alone_triggers_the_run_of_a_ready_pull_request(github):
    ci, worktree = propose_behind_trunk(github, is_draft=False)
    request = ci.create_request("fix/a")

    assert ci.run_gate(request).verdict is Verdict.PASSED
    assert github.tested_shas == [worktree.get_sha(), request.sha]


def test_the_authors_run_of_the_same_commit_is_reused(github):
    ci = RunnerFixture(github.create_project())
    worktree, _ = github.propose_branch("fix/a", {"a": ""}, is_draft=False)

    assert run_branch(ci).verdict is Verdict.PASSED
    assert (github.tested_shas, ci.started_urls) == ([worktree.get_sha()], [])


def test_unpushed_commits_are_pushed_and_tested(github):
    ci = RunnerFixture(github.create_project())
    worktree, _ = github.propose_branch("fix/a", {"a": ""})
    worktree.commit_files({"b": ""})
    request = ci.create_request("fix/a")

    assert ci.run_gate(request).verdict is Verdict.PASSED
    assert github.list_heads()["fix/a"] == request.sha


def test_a_cancelled_run_is_triggered_again_with_no_new_commit(github):
    ci, _ = propose_behind_trunk(github)
    github.forced_conclusions = ["cancelled"]
    request = ci.create_request("fix/a")

    assert ci.run_gate(request).verdict is Verdict.PASSED
    assert github.tested_shas == [request.sha] * 2


def test_three_cancelled_runs_give_no_verdict(github):
    ci, _ = propose_behind_trunk(github, patience=3)
    github.forced_conclusions = ["cancelled"] * 10

    assert run_branch(ci).verdict is Verdict.NONE
    assert (len(github.tested_shas), github.get_pull_request(1).state) == (3, "draft")


def test_a_job_that_its_condition_skips_is_refused_after_one_attempt(github):
    ci, _ = propose_behind_trunk(github, patience=3)
    github.forced_conclusions = ["skipped"] * 10

    with pytest.raises(InvalidRequestError) as error:
        run_branch(ci)
    assert (error.value.code, len(ci.started_urls)) == ("check-skipped", 1)


def test_a_skip_instruction_is_named_after_one_attempt(github):
    ci, worktree = propose_behind_trunk(github, patience=1)
    worktree.commit_files({"b": ""}, "Add b [skip ci]")

    with pytest.raises(SubmissionError, match=r"\[skip ci\].*--amend"):
        run_branch(ci)
    assert len(ci.started_urls) == 1


def test_a_workflows_own_token_is_named_after_one_attempt(github, monkeypatch):
    ci, _ = propose_behind_trunk(github, patience=1)
    github.token = "ghs_standin"
    monkeypatch.setenv("GH_TOKEN", github.token)

    with pytest.raises(InvalidRequestError, match="GITHUB_TOKEN") as error:
        run_branch(ci)
    assert (error.value.code, len(ci.started_urls)) == ("ci-not-triggered", 1)


def test_a_head_that_the_precondition_cancelled_gets_a_new_run(github):
    ci = RunnerFixture(github.create_project())
    github.propose_branch("fix/a", {"a": ""}, is_draft=False)
    github.finish_run(github.runs[-1], "cancelled")

    assert run_branch(ci).verdict is Verdict.PASSED
    assert len(github.tested_shas) == 2


def test_a_required_check_that_is_never_reported_gives_no_verdict(github):
    ci, _ = propose_behind_trunk(github, required=["gate", "misspelt"], patience=1)

    result = run_branch(ci)

    assert result.verdict is Verdict.NONE
    assert "misspelt: not reported" in result.reason


def test_stopping_cancels_only_our_own_run(github):
    ci = RunnerFixture(github.create_project())
    sha = github.propose_branch("fix/a", {"a": ""})[0].get_sha()
    github.is_ci_paused = True
    other_runs = [github.start_run(sha, "fix/a", "pull_request")]
    with ci.start_gate(ci.create_request("fix/a")) as future:
        wait_until(lambda: ci.started_urls)
        own_run = github.runs[-1]
        other_runs += [github.start_run(sha, "fix/a", "workflow_dispatch")]
        other_runs += [github.start_run(sha, "copy/of-a", "pull_request")]

    assert future.result().verdict is Verdict.NONE
    assert own_run.conclusion == "cancelled"
    assert [run.conclusion for run in other_runs] == [None] * 3


def test_a_restart_replaces_our_own_push_and_costs_one_more_run(forge):
    ci, _ = propose_behind_trunk(forge)
    first = ci.create_request("fix/a")
    forge.is_ci_paused = True
    with ci.start_gate(first):
        wait_until(lambda: forge.tested_shas)
    forge.advance_trunk({"again": ""})
    forge.is_ci_paused = False
    second = ci.create_request("fix/a", published=first.members[0].published)

    assert ci.run_gate(second).verdict is Verdict.PASSED
    assert forge.tested_shas == [first.sha, second.sha]


def test_commits_pushed_after_the_submission_are_never_overwritten(github):
    ci, worktree = propose_behind_trunk(github)
    request = ci.create_request("fix/a")
    newer_sha = worktree.commit_files({"newer": ""})
    worktree.run_git("push", "-q", "origin", "fix/a")

    with pytest.raises(BranchChangedError):
        ci.run_gate(request)
    assert (github.list_heads()["fix/a"], github.tested_shas) == (newer_sha, [])


def test_a_pull_request_that_was_closed_while_queued_is_rejected(github):
    ci, _ = propose_behind_trunk(github)
    request = ci.create_request("fix/a")
    github.close_pull_request(1)

    with pytest.raises(PullRequestClosedError):
        ci.run_gate(request)


def test_changes_requested_during_the_run_block_a_passed_head(forge):
    ci, _ = propose_behind_trunk(forge)
    forge.require_review()
    forge.submit_review(1)
    request = ci.create_request("fix/a")
    assert ci.run_gate(request).verdict is Verdict.PASSED
    forge.submit_review(1, approve=False)

    with pytest.raises(SubmissionError, match="has changes requested"):
        ci.runner.prepare_landing(request)


def test_a_rejected_mutation_gives_githubs_reason_and_the_remediation(github):
    ci, _ = propose_behind_trunk(github)
    request = ci.create_request("fix/a")
    github.can_write = False

    with pytest.raises(UnavailableError, match=r"not accessible .* Set GH_TOKEN"):
        ci.run_gate(request)


def test_a_run_survives_an_outage(github):
    ci, _ = propose_behind_trunk(github)
    outage = [Response(502, b"<html>"), Response(403, {"message": "slow"}, {"Retry-After": 1})]
    github.interceptors.append(lambda request: github.tested_shas and outage and outage.pop())

    assert run_branch(ci).verdict is Verdict.PASSED
    assert (outage, len(github.tested_shas)) == ([], 1)


def test_a_change_of_policy_must_pass_the_old_checks_and_the_new(github):
    ci, _ = propose_behind_trunk(github)
    request = ci.create_request("fix/a")
    stricter = ci.policy._replace(checks=ci.policy.checks._replace(required=("audit",)))
    github.post_status(request.sha, "audit", "failure")

    result = ci.run_gate(replace(request, policies=(ci.policy, stricter)))

    assert (result.verdict, result.reason[:14]) == (Verdict.FAILED, "audit: failure")


@pytest.mark.parametrize(
    ("conclusion", "expected"),
    [("success", Verdict.PASSED), ("failure", Verdict.FAILED), (None, Verdict.PASSED)],
)
def test_a_baseline_run_reads_trunks_existing_checks(github, conclusion, expected):
    ci = RunnerFixture(github.create_project(trunk_conclusion=conclusion))

    assert ci.run_gate(ci.create_request()).verdict is expected
    assert github.tested_shas == ci.started_urls == []


def test_a_baseline_run_waits_for_a_run_in_progress(github):
    ci = RunnerFixture(github.create_project({"bad": ""}))
    github.start_run(ci.repo.get_sha(), "main", "push")

    assert ci.run_gate(ci.create_request()).verdict is Verdict.FAILED


class TestApprovalDismissal:
    def assert_refused_unchanged(self, forge, ci, worktree):
        forge.submit_review(1)
        with pytest.raises(ApprovalDismissalError):
            run_branch(ci)
        assert forge.get_pull_request(1) == ("draft", worktree.get_sha(), "main")
        assert forge.is_approved(1)
        assert forge.tested_shas == []

    @pytest.mark.parametrize(
        "option", ["dismiss_stale_reviews_on_push", "require_last_push_approval"]
    )
    def test_a_ruleset_refuses_a_rebase_before_any_change(self, github, option):
        ci, worktree = propose_behind_trunk(github, push_keeps_approvals=True)
        github.protection.add_review_rule(**{option: True})

        self.assert_refused_unchanged(github, ci, worktree)

    @pytest.mark.parametrize("is_admin", [False, True])
    def test_classic_protection_refuses_a_rebase_before_any_change(self, github, is_admin):
        ci, worktree = propose_behind_trunk(github)
        github.protection.requires_approval = github.protection.dismisses_stale_reviews = True
        github.protection.is_admin = is_admin

        self.assert_refused_unchanged(github, ci, worktree)

    @pytest.mark.parametrize("is_admin", [False, True])
    def test_classic_protection_that_keeps_approvals_allows_a_rebase(self, github, is_admin):
        ci, _ = propose_behind_trunk(github, push_keeps_approvals=not is_admin)
        github.protection.requires_approval, github.protection.is_admin = True, is_admin
        github.submit_review(1)

        assert run_branch(ci).verdict is Verdict.PASSED

    def test_an_unexpected_dismissal_is_reported_before_any_run(self, github):
        ci, _ = propose_behind_trunk(github, push_keeps_approvals=True)
        github.protection.requires_approval = github.protection.dismisses_stale_reviews = True
        github.submit_review(1)

        with pytest.raises(SubmissionError, match="needs an approving review"):
            run_branch(ci)
        assert github.tested_shas == []

    def test_an_approved_head_on_trunks_tip_lands(self, github):
        ci = RunnerFixture(github.create_project())
        github.propose_branch("fix/a", {"a": ""})
        github.require_review(dismiss_stale=True)
        github.submit_review(1)
        request = ci.create_request("fix/a")

        ci.run_gate(request)
        ci.land_request(request)

        assert github.get_pull_request(1).state == "merged"

    def test_gitea_refuses_only_a_rebase_over_the_same_file(self, gitea):
        ci = RunnerFixture(gitea.create_project({"shared": "1\n2\n3\n4\n"}))
        worktree, _ = gitea.propose_branch("fix/a", {"shared": "one\n2\n3\n4\n"})
        _, disjoint_number = gitea.propose_branch("fix/b", {"b": ""})
        gitea.advance_trunk({"shared": "1\n2\n3\nfour\n"})
        gitea.require_review(dismiss_stale=True)

        self.assert_refused_unchanged(gitea, ci, worktree)
        gitea.submit_review(disjoint_number)
        assert ci.run_gate(ci.create_request("fix/b")).verdict is Verdict.PASSED
        assert gitea.is_approved(disjoint_number)


class TestGiteaTrigger:
    def test_a_workflow_that_listens_for_edits_needs_no_reopening(self, gitea):
        workflow = gitea.initial_files[WORKFLOW_PATH].replace("ready_for_review", "edited")
        ci = RunnerFixture(gitea.create_project({WORKFLOW_PATH: workflow}))
        gitea.propose_branch("fix/a", {"a": ""})

        assert run_branch(ci).verdict is Verdict.PASSED
        timeline = gitea.call_api("GET", "/issues/1/timeline")
        assert "close" not in [event["type"] for event in timeline]
        assert len(gitea.tested_shas) == 1

    def test_a_draft_run_that_is_delivered_late_is_not_taken_for_the_real_one(self, gitea):
        ci = RunnerFixture(gitea.create_project())
        worktree, _ = gitea.propose_branch("fix/a", {"a": ""})
        status = {"context": "gate / gate (pull_request)", "state": "skipped"}

        def post_skipped_status(url):
            gitea.call_api("POST", f"/statuses/{worktree.get_sha()}", status)

        result = ci.runner.run_gate(ci.create_request("fix/a"), Event(), post_skipped_status)

        assert (result.verdict, len(gitea.tested_shas)) == (Verdict.PASSED, 1)

    @pytest.mark.parametrize("is_queued", [True, False])
    def test_the_next_driver_reopens_what_a_crash_left_closed(self, gitea, monkeypatch, is_queued):
        ci, _ = propose_behind_trunk(gitea)
        request = ci.create_request("fix/a")

        def crash_if_closed(cleaner, forge, branch):
            if gitea.get_pull_request(1).state == "closed":
                raise SystemExit

        with monkeypatch.context() as patch, pytest.raises(SystemExit):
            patch.setattr(ForgeCleaner, "reopen_pull_request", crash_if_closed)
            ci.run_gate(request)

        if is_queued:
            assert ci.run_gate(request).verdict is Verdict.PASSED
        else:
            ci.runner.clean_up_forge([])
            assert gitea.get_pull_request(1).state != "closed"


class TestCleanup:
    def interrupt_run(self, forge):
        """Return a new runner, after a run that left pull request 1 ready."""
        ci, _ = propose_behind_trunk(forge)
        forge.is_ci_paused = True
        with ci.start_gate(ci.create_request("fix/a")):
            wait_until(lambda: forge.tested_shas)
        assert forge.get_pull_request(1).state == "ready"
        return RunnerFixture(ci.repo)

    def test_the_next_driver_drafts_what_is_no_longer_queued(self, forge):
        runner = self.interrupt_run(forge).runner

        runner.clean_up_forge(["fix/a"])
        assert forge.get_pull_request(1).state == "ready"
        runner.clean_up_forge([])
        assert forge.get_pull_request(1).state == "draft"

    def test_a_passed_head_stays_ready(self, github):
        ci, _ = propose_behind_trunk(github)
        run_branch(ci)

        ci.runner.clean_up_forge([])

        assert github.get_pull_request(1).state == "ready"

    def test_an_outage_postpones_it_and_it_is_done_once(self, github):
        runner = self.interrupt_run(github).runner
        github.interceptors.append(lambda request: Response(503))
        runner.clean_up_forge([])
        github.interceptors.clear()
        runner.clean_up_forge([])
        assert github.get_pull_request(1).state == "draft"

        github.requests.clear()
        runner.clean_up_forge([])
        assert github.requests == []

    def test_a_corrupt_record_is_logged_once_and_blocks_nothing(self, github, caplog):
        ci = self.interrupt_run(github)
        (path,) = (ci.trunk.state_directory / "forge").iterdir()
        path.write_text("{")

        ci.runner.clean_up_forge([])
        ci.runner.clean_up_forge([])

        assert caplog.text.count(str(path)) == 1


class TestFastForwardBot:
    def pass_gate(self, github, **checks):
        ci, worktree = propose_behind_trunk(github, fast_forward="comment", **checks)
        github.has_bot = True
        request = ci.create_request("fix/a")
        assert ci.run_gate(request).verdict is Verdict.PASSED
        return ci, request, worktree

    @pytest.mark.parametrize("is_accepted", [True, False])
    def test_the_comment_is_posted_once_despite_a_502(self, github, is_accepted):
        ci, request, _ = self.pass_gate(github)

        def fail_first_comment(http_request):
            if not http_request.path.endswith("/comments"):
                return None
            github.interceptors.clear()
            if is_accepted:
                github.route_request(http_request)
            return Response(502)

        github.interceptors.append(fail_first_comment)

        assert ci.runner.delegate_fast_forward(request, Event())
        assert github.list_heads()["main"] == request.sha
        assert github.pull_requests[1].comments == ["/fast-forward"]

    def test_no_comment_is_posted_once_the_head_has_changed(self, github):
        ci, request, worktree = self.pass_gate(github)
        worktree.run_git("reset", "-q", "--hard", request.sha)
        worktree.commit_files({"bad": ""})
        worktree.run_git("push", "-q", "origin", "fix/a")

        with pytest.raises(BranchChangedError):
            ci.runner.delegate_fast_forward(request, Event())
        assert github.pull_requests[1].comments == []

    def test_an_unresponsive_bot_is_reported(self, github):
        ci, request, _ = self.pass_gate(github, patience=2)
        github.has_bot = False

        with pytest.raises(UnavailableError, match="main has not moved"):
            ci.runner.delegate_fast_forward(request, Event())
