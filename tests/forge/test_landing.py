"""`inv land` from end to end, with the stand-in's CI as the gate.

test_check_forge.py and test_faults.py do the same through the real Gitea.
"""

import json
import signal

import pytest

from tests.forge.forge_fixture import BAD_FILE_MESSAGE
from tests.forge.http_server import Response
from tests.landing.landing_fixture import LandingFixture
from tests.sandbox import render_toml, wait_until, write_script

pytestmark = pytest.mark.slow


@pytest.fixture
def project(sandbox):
    return LandingFixture(sandbox)


def land_together(forge, project, *worktrees):
    """Return the exit status of each of `worktrees`, which are queued as one batch."""
    project.repo = forge.repo
    return [outcome["status"] for outcome in project.land_as_batch(*worktrees)]


def kill_driver_during_run(github, project, worktree, env=None):
    github.is_ci_paused = True
    worktree.run_inv("land", "--no-wait", env=env)
    wait_until(lambda: github.tested_shas)
    for driver in project.list_drivers():
        driver.kill()
    project.wait_for_drivers()


def test_three_pull_requests_with_one_failure_cost_three_runs(github, project):
    github.create_project(required=["gate"])
    worktrees, numbers = github.propose_files("a", "bad", "c")

    assert land_together(github, project, *worktrees) == [0, 1, 0]

    assert len(github.tested_shas) == 3
    assert github.list_heads()["main"] == github.tested_shas[-1]
    assert github.list_trunk_files() == {"a", "c"}
    assert github.list_states(numbers) == ["merged", "draft", "merged"]


def test_six_passing_branches_cost_one_run_of_a_try_branch(github, project):
    github.create_project(via="try-branch", required=["gate"])
    worktrees, numbers = github.propose_files(*"abcdef")

    assert land_together(github, project, *worktrees) == [0] * 6

    assert github.tested_shas == [github.list_heads()["main"]]
    assert github.list_states(numbers) == ["merged"] * 6
    assert github.list_try_branches() == []


def test_a_failing_branch_is_found_with_parallel_try_branches(github, project):
    github.create_project(via="try-branch", land={"parallel": 2})
    worktrees, numbers = github.propose_files("a", "b", "bad", "d")

    assert land_together(github, project, *worktrees) == [0, 0, 1, 0]

    assert github.list_trunk_files() == {"a", "b", "d"}
    assert github.list_states(numbers) == ["merged", "merged", "draft", "merged"]


@pytest.mark.parametrize("name", ["hang", "error"])
def test_a_hanging_or_erroring_branch_among_three_is_blamed_within_six_runs(github, project, name):
    github.create_project(via="try-branch", required=["gate", "jenkins"], patience=3)
    worktrees, _ = github.propose_files("a", name, "c")
    reported_ids = set()

    def report_jenkins_status(request):
        for run in [run for run in github.runs if run.event == "push"]:
            if run.id not in reported_ids:
                reported_ids.add(run.id)
                state = "error" if "error" in github.origin.list_files(run.sha) else "success"
                github.post_status(run.sha, "jenkins", state)

    github.interceptors.append(report_jenkins_status)

    statuses = land_together(github, project, *worktrees)

    print("CI runs:", len(github.tested_shas))
    assert statuses == [0, 1, 0]
    assert len(github.tested_shas) <= 6


def test_under_approval_dismissal_only_the_branch_that_needs_a_rebase_is_refused(github, project):
    github.create_project(via="try-branch")
    worktrees, numbers = github.propose_files("a", "b", is_draft=False)
    github.require_review(dismiss_stale=True)
    for number in numbers:
        github.submit_review(number)

    assert land_together(github, project, *worktrees) == [0, 2]

    assert github.list_states(numbers) == ["merged", "ready"]
    assert github.is_approved(numbers[1])


def test_a_branch_lands_under_a_push_policy_of_two_refs(github):
    github.create_project()
    (worktree,), _ = github.propose_files("a")
    github.protection.max_refs_per_push = 2

    worktree.run_inv("land")

    assert (github.list_trunk_files(), len(github.tested_shas)) == ({"a"}, 1)


def test_the_lease_holder_lands_another_hosts_pull_request_in_the_same_run(
    github, project, sandbox
):
    project.repo = github.create_project(via="try-branch", land={"share": True}, required=["gate"])
    (worktree, _), numbers = github.propose_files("a", "b")
    other_host = sandbox.create_clone("--branch", "add/b")
    other_host.run_git("remote", "set-url", "origin", github.clone_url)
    project.repo.run_inv("lock", "acquire")
    other_landing = other_host.start_inv("land").wait_for_stderr("waiting for the lease")
    worktree.run_inv("land", "--no-wait")
    project.repo.run_inv("lock", "release")

    other_landing.expect_exit(0)
    project.wait_for_drivers()
    assert len(github.tested_shas) == 1
    assert github.list_states(numbers) == ["merged"] * 2


@pytest.mark.parametrize("via", ["pull-request", "try-branch"])
def test_a_failing_trunk_blames_nobody_and_its_fix_lands(github, via):
    github.create_project({"bad": ""}, trunk_conclusion="failure", via=via)
    unrelated, _ = github.propose_branch("add/a", {"a": ""})
    fix, _ = github.propose_branch("fix/trunk", {"bad": None})

    unrelated.run_inv("land", status=3)
    fix.run_inv("land")
    unrelated.run_inv("land")


def test_a_blamed_branch_shows_its_log_and_lands_after_an_unpushed_fix(github):
    github.create_project()
    worktree, number = github.propose_branch("add/a", {"a": "", "bad": ""})
    github.advance_trunk({"moved": ""})
    outcome = worktree.run_inv("land", "--json", status=1).json
    assert "test: failure" in outcome["reason"]
    assert "CI has not tested main itself" in outcome["reason"]
    assert outcome["log"].startswith(f"{github.url}/runs/")
    assert BAD_FILE_MESSAGE in outcome["tail"]
    worktree.commit_files({"bad": None})

    worktree.run_inv("land")

    assert github.list_trunk_files() == {"a", "moved"}
    assert (len(github.tested_shas), github.get_pull_request(number).state) == (2, "merged")
    assert "already on main" in worktree.run_inv("land").stderr


def test_a_local_failure_a_missing_review_and_a_blocking_rule_change_nothing(github):
    github.create_project(land={"gate": "test ! -e typo"})
    (failing, passing), numbers = github.propose_files("typo", "a")
    heads = github.list_heads()

    failing.run_inv("land", status=2)
    github.require_review()
    assert passing.run_inv("land", "--json", status=2).json["code"] == "review-required"
    github.protection.add_rule("update")
    assert passing.run_inv("land", "--json", status=2).json["code"] == "blocked-by-forge"

    assert (github.tested_shas, github.list_heads()) == ([], heads)
    assert github.list_states(numbers) == ["draft"] * 2


def test_verified_branches_land_by_name_and_a_refusal_repeats_the_options(github):
    repo = github.create_project()
    (checked_out, removed, _), numbers = github.propose_files("a", "b", "c")
    repo.run_git("push", "-q", "origin", "main:release")
    github.propose_branch("add/d", {"d": ""}, base="release")
    github.advance_trunk({"moved": ""})
    original_sha = checked_out.get_sha()
    checked_out.run_inv("verify")
    removed.run_inv("verify")
    repo.run_git("worktree", "remove", "--force", removed.path)
    options = [f"--branch=add/{name}" for name in "abcd"]

    landing = repo.run_inv("land", *options, "--wait-for-trunk", "--json", status=2)

    codes = [json.loads(line)["code"] for line in landing.stdout.splitlines()]
    assert codes == ["landed", "landed", "not-verified", "wrong-base"]
    assert github.list_states(numbers) == ["merged", "merged", "draft"]
    assert github.tested_shas[1:] == [github.list_heads()["main"]] == [repo.get_sha("add/b")]
    assert checked_out.get_sha() == original_sha
    checked_out.run_inv("land")
    assert checked_out.get_sha() == github.tested_shas[0]
    assert "land --branch add/c --wait-for-trunk" in landing.stderr
    assert "land --branch add/d --wait-for-trunk" in landing.stderr


def test_a_skipped_job_ends_the_submission_after_one_run(github):
    github.create_project(via="try-branch", patience=3)
    (worktree,), _ = github.propose_files("a")
    github.forced_conclusions = ["skipped"] * 20

    assert worktree.run_inv("land", "--json", status=2).json["code"] == "check-skipped"
    assert len(github.tested_shas) == 1


def test_the_lease_names_the_branch_and_a_move_of_trunk_cancels_its_run(github):
    repo = github.create_project()
    (worktree,), _ = github.propose_files("a")
    github.is_ci_paused = True
    landing = worktree.start_inv("land")
    wait_until(lambda: github.tested_shas)
    first_run = github.runs[-1]
    repo.run_inv("lock", "authorises", "add/a")
    repo.run_inv("lock", "authorises", "add/b", status=3)

    github.advance_trunk({"moved": ""})
    wait_until(lambda: first_run.conclusion == "cancelled")
    github.is_ci_paused = False

    landing.expect_exit(0)
    assert github.tested_shas == [first_run.sha, github.list_heads()["main"]]


def test_an_interrupt_cancels_the_run_and_drafts_the_pull_request(github, project):
    github.create_project()
    (worktree,), _ = github.propose_files("a")
    github.is_ci_paused = True
    landing = worktree.start_inv("land")
    wait_until(lambda: github.tested_shas)

    landing.send_signal(signal.SIGINT).expect_exit(130)

    project.wait_for_drivers()
    assert (github.runs[-1].conclusion, github.get_pull_request(1).state) == ("cancelled", "draft")


def test_the_next_driver_drafts_what_a_killed_one_left_ready(github, project):
    github.create_project()
    (worktree,), _ = github.propose_files("a")
    kill_driver_during_run(github, project, worktree)

    worktree.run_inv("land", "--withdraw", status=4)

    project.wait_for_drivers()
    assert (github.runs[-1].conclusion, github.get_pull_request(1).state) == ("cancelled", "draft")


def test_a_killed_drivers_run_is_reused(github, project):
    github.create_project()
    (worktree,), _ = github.propose_files("a")
    github.advance_trunk({"moved": ""})
    # A second rebase would create a commit with another date, and so need another run.
    kill_driver_during_run(github, project, worktree, {"GIT_COMMITTER_DATE": "2001-01-01T00:00Z"})
    github.is_ci_paused = False

    worktree.run_inv("land")

    assert github.tested_shas == [github.list_heads()["main"]]


def test_a_rebase_that_was_approved_again_is_the_one_that_lands(github, project):
    github.create_project(push_keeps_approvals=True)
    (worktree,), _ = github.propose_files("a")
    github.advance_trunk({"moved": ""})
    github.protection.requires_approval = github.protection.dismisses_stale_reviews = True
    github.submit_review(1)
    worktree.run_inv("land", status=2, env={"GIT_COMMITTER_DATE": "2001-01-01T00:00:00Z"})
    project.wait_for_drivers()
    github.submit_review(1)

    worktree.run_inv("land")


def test_a_rejected_push_to_trunk_leaves_the_passed_head_ready(github):
    github.create_project()
    (worktree,), _ = github.propose_files("a")
    script = "test $1 != refs/heads/main || { echo GH013: rule violations; exit 1; }"
    hook = write_script(github.origin.path / "hooks/update", script)
    assert "GH013" in worktree.run_inv("land", status=3).stderr
    assert github.get_pull_request(1).state == "ready"
    hook.unlink()

    worktree.run_inv("land")

    assert len(github.tested_shas) == 1


def test_three_cancelled_runs_end_with_no_verdict(github):
    github.create_project(patience=3)
    (worktree,), _ = github.propose_files("a")
    github.forced_conclusions = ["cancelled"] * 20

    worktree.run_inv("land", status=3)

    assert len(github.tested_shas) == 3


def test_a_token_that_expires_during_the_run_gives_no_verdict(github):
    github.create_project()
    (worktree,), _ = github.propose_files("a")
    github.interceptors.append(lambda request: github.tested_shas and Response(401))

    assert "Set GH_TOKEN" in worktree.run_inv("land", status=3).stderr
    assert github.list_trunk_files() == set()


def test_each_pull_request_of_a_stack_shows_as_merged_into_trunk(github, project):
    github.create_project(via="try-branch")
    parent, _ = github.propose_branch("add/a", {"a": ""})
    child, _ = github.propose_branch("add/b", {"b": ""}, start="add/a", base="add/a")
    github.advance_trunk({"moved": ""})

    assert land_together(github, project, parent, child) == [0, 0]
    assert [github.get_pull_request(number)[::2] for number in (1, 2)] == [("merged", "main")] * 2


def test_the_bot_lands_a_branch_or_its_failure_is_reported(github):
    github.create_project(fast_forward="comment", patience=2)
    (worktree,), _ = github.propose_files("a")
    assert "See the bot's reply" in worktree.run_inv("land", status=3).stderr
    github.has_bot = True

    worktree.run_inv("land")

    assert github.list_heads()["main"] == worktree.get_sha()
    assert (len(github.tested_shas), github.get_pull_request(1).state) == (1, "merged")


def test_a_branch_cannot_remove_the_checks_that_it_fails(github):
    github.create_project()
    files = {"batten.toml": render_toml(land={"gate": "true"}), "bad": ""}
    worktree, _ = github.propose_branch("drop/checks", files)

    worktree.run_inv("land", status=1)
