"""`inv checks`, and the forge's part of `inv doctor`."""

import pytest

from batten_invoke.commands.checks import read_checks
from tests.forge.github_protection import ACTIONS_APP_ID
from tests.forge.http_server import Response, serve_http
from tests.forge.runner_fixture import RunnerFixture
from tests.sandbox import render_toml

pytestmark = pytest.mark.slow


def get_state(repo):
    """Return the state of the required checks on HEAD."""
    return read_checks(RunnerFixture(repo).trunk, "HEAD")[1].state


def test_the_exit_status_of_checks_is_the_verdict(forge):
    repo = forge.create_project(trunk_conclusion=None)
    forge.report_check(repo.get_sha(), "preview", "success")
    assert "not reported" in repo.run_inv("checks", status=3).stderr
    forge.report_check(repo.get_sha(), "gate", "failure")
    repo.run_inv("checks", "main", status=1)
    forge.report_check(repo.get_sha(), "gate", "success")

    output = repo.run_inv("checks", repo.get_sha(), "--json").json

    assert (output["sha"], output["verdict"]) == (repo.get_sha(), "green")
    (check,) = output["checks"]
    assert (check.keys(), check["state"]) == ({"name", "state", "detail", "url"}, "passed")


def test_a_commit_that_the_forge_does_not_have_has_no_verdict(forge):
    repo = forge.create_project()
    repo.commit_files({"unpushed": ""})

    assert get_state(repo) == "missing"


def test_a_failure_on_a_later_page_counts(forge):
    repo = forge.create_project()
    for number in range({"github": 120, "gitea": 25}[forge.kind]):
        forge.report_check(repo.get_sha(), f"other {number}", "success")
    forge.report_check(repo.get_sha(), "gate", "failure")

    assert get_state(repo) == "failed"


def test_github_requires_the_checks_of_both_rulesets_and_classic_protection(github):
    repo = github.create_project()
    checks = [{"context": "audit"}]
    github.protection.add_rule("required_status_checks", required_status_checks=checks)
    assert get_state(repo) == "missing"
    github.post_status(repo.get_sha(), "audit", "pending")
    github.post_status(repo.get_sha(), "audit", "success")
    assert get_state(repo) == "passed"

    github.protection.has_rulesets_feature = False
    assert get_state(repo) == "passed"
    github.protection.required_checks = {}
    assert "No check is required" in repo.run_inv("checks", status=2).stderr


@pytest.mark.parametrize("can_list_runs", [True, False])
def test_a_failure_is_not_hidden_by_another_workflows_job_of_the_same_name(github, can_list_runs):
    repo = github.create_project(trunk_conclusion=None)
    for workflow_id, conclusion in enumerate(["failure", "success"]):
        github.finish_run(github.start_run(repo.get_sha(), "main", "push", workflow_id), conclusion)
    if not can_list_runs:
        github.interceptors.append(lambda r: r.path.endswith("/actions/runs") and Response(403))

    repo.run_inv("checks", status=1)


@pytest.mark.parametrize("checks", [{}, {"required": ["gate"]}])
def test_a_pinned_check_accepts_only_that_apps_status(github, checks):
    repo = github.create_project(trunk_conclusion=None, **checks)
    for login in ("someone", "app-7[bot]"):
        github.post_status(repo.get_sha(), "gate", "success", login)
    repo.run_inv("checks", status=3)

    github.post_status(repo.get_sha(), "gate", "success", f"app-{ACTIONS_APP_ID}[bot]")
    assert get_state(repo) == "passed"


@pytest.mark.parametrize("description", ["Has been cancelled", "Canceled after 12s"])
def test_a_cancellation_that_gitea_reports_as_a_failure_is_no_verdict(gitea, description):
    repo = gitea.create_project(trunk_conclusion=None)
    url = "/owner/widgets/actions/runs/7/jobs/0"
    for name, text in {"test": description, "gate": "Failing after 1s"}.items():
        gitea.report_check(repo.get_sha(), name, "failure", description=text, target_url=url)

    repo.run_inv("checks", status=3)


@pytest.mark.parametrize("path", ["/check-runs", "/statuses", "/branches/main", "/actions/runs"])
def test_an_api_error_is_never_a_verdict(github, path):
    repo = github.create_project()
    rate_limit = Response(403, {}, {"Retry-After": 3600})
    github.interceptors.append(lambda request: request.path.endswith(path) and rate_limit)

    assert "rate limit" in repo.run_inv("checks", status=2).stderr


def test_an_invalid_token_gets_a_remediation_and_is_not_shown(forge):
    env = {forge.token_variable: "expired-secret"}

    stderr = forge.create_project().run_inv("checks", status=2, env=env).stderr

    assert f"Set {forge.token_variable}" in stderr
    assert "expired-secret" not in stderr


def test_an_api_on_another_host_is_sent_no_token(github):
    requests = []
    with serve_http(lambda request: requests.append(request) or Response(404)) as url:
        repo = github.create_project(api=url.replace("127.0.0.1", "localhost"))
        assert "No token was sent" in repo.run_inv("checks", status=2).stderr
    assert ["authorization" in request.headers for request in requests] == [False]


def test_control_characters_in_check_names_are_escaped(github):
    repo = github.create_project()
    github.protection.required_checks = {"\x1b[2Jgate": -1}

    assert "\\x1b[2Jgate" in repo.run_inv("checks", status=3).stderr


def test_checks_names_what_is_missing(sandbox):
    repo = sandbox.create_project(remote=False, land={"gate": "true"})
    assert "not a commit" in repo.run_inv("checks", "no/such", status=2).stderr
    assert "no [checks] table" in repo.run_inv("checks", status=2).stderr
    repo.write_files({"batten.toml": render_toml(checks={})})
    assert "needs a remote" in repo.run_inv("checks", status=2).stderr


def test_the_documented_config_has_no_problems_and_a_missing_token_is_one(forge, monkeypatch):
    ci = RunnerFixture(forge.create_project(required=["gate"], via="try-branch"))
    assert ci.list_problems() == []
    assert list(forge.list_heads()) == ["main"]

    monkeypatch.delenv(forge.token_variable)
    assert "There is no token" in ci.list_problems()[0]


def test_misnamed_checks_and_a_read_only_token_are_problems(github):
    ci = RunnerFixture(github.create_project(required=["gates"]))
    github.can_write = False

    assert ci.list_problems() == [
        "The forge also requires gate, which landing does not wait for.",
        "gates is required, but was never reported on the tip of main.",
        "The token cannot write to the repository.",
    ]


def test_approval_dismissal_and_a_push_policy_are_problems(github):
    ci = RunnerFixture(github.create_project())
    github.require_review(dismiss_stale=True)
    github.protection.max_refs_per_push = 2

    dismissal, push_policy = ci.list_problems()

    assert 'the ruleset "rules 0"' in dismissal
    assert "more than 2 branches" in push_policy


def test_giteas_unsuitable_settings_are_problems(gitea):
    ci = RunnerFixture(gitea.create_project())
    gitea.update_settings(allow_manual_merge=False)
    gitea.update_protection(enable_push=False, enable_status_check=False)

    assert ci.list_problems() == [
        "No check is required on main.",
        "The token's user may not push to main.",
        "Landed pull requests will show as closed, not as merged.",
    ]
