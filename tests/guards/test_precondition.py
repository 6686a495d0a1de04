"""The step's script, run as a CI runner would, against real git and a stand-in for the API."""

import ast
import base64
import subprocess
import time
from types import SimpleNamespace

import pytest
import yaml

from batten_invoke.guards.vendoring import (
    PRECONDITION_PATH,
    WORKFLOW_PATH,
    find_stale_precondition,
    read_workflow_step,
    render_precondition,
    render_sample_workflow,
)
from batten_invoke.guards.workflow_lint import lint_workflows
from tests.forge.http_server import Response, serve_http
from tests.sandbox import Repository, wait_until
from tests.tools import require_tool

TOKEN = "ghs_" + "secret" * 12


@pytest.fixture
def api():
    """An API that responds with `cancel_status` to a POST, and with 403 to git."""
    api = SimpleNamespace(calls=[], cancel_status=202)

    def handle_request(request):
        api.calls.append((request.path, request.headers["authorization"]))
        return Response(api.cancel_status if request.method == "POST" else 403)

    with serve_http(handle_request) as api.url:
        yield api


@pytest.fixture
def repo(sandbox):
    repo = sandbox.create_project(render_precondition())
    sandbox.origin.run_git("config", "uploadpack.allowFilter", "true")
    return repo


@pytest.fixture
def start_step(sandbox, repo, api):
    def start_for_branch(branch="our/branch", **variables):
        (step,) = yaml.safe_load(read_workflow_step())
        runner = Repository(sandbox, sandbox.make_unique_path("runner"))
        runner.write_files({"step.sh": step["run"]})
        context = {"github.token": TOKEN, "github.event.repository.default_branch": "main"}
        env = {name: context[value.strip("${ }")] for name, value in step["env"].items()} | {
            "GITHUB_SERVER_URL": f"file://{sandbox.path}",
            "GITHUB_REPOSITORY": sandbox.origin.path.name,
            "GITHUB_API_URL": api.url,
            "GITHUB_RUN_ID": "42",
            "GITHUB_HEAD_REF": branch,
            "GITHUB_BASE_REF": "main",
            "RUNNER_TEMP": str(runner.path),
            "BATTEN_CANCEL_SECONDS": "0",
        }
        return runner.start_process(
            "bash", "--noprofile", "-eo", "pipefail", "step.sh", env=env | variables
        )

    return start_for_branch


def write_lease(sandbox, text=None, ttl=300, holder="elsewhere-1234", branch="their/branch"):
    branch_line = f"branch: {branch}\n" if branch else ""
    text = text or f"land-lock\nholder: {holder}\nexpires: {int(time.time() + ttl)}\n{branch_line}"
    origin = sandbox.origin
    sha = origin.run_git("commit-tree", origin.run_git("mktree", stdin=""), stdin=text)
    origin.run_git("update-ref", "refs/heads/batten-land-lock", sha)


@pytest.mark.parametrize(
    ("lease", "branch", "expected_text", "is_warning"),
    [
        (None, "our/branch", "there is no lease", False),
        ({"text": "land-lock\nholder: h\nexpires: 0\n"}, "our/branch", "released", False),
        ({"ttl": -5}, "our/branch", "expired", False),
        ({"branch": "a/$(x)'%"}, "a/$(x)'%", "holds the lease for a/$(x)'%", False),
        ({}, "sluice/try/main/7", "try branch", False),
        ({"text": "garbage"}, "our/branch", "malformed", True),
        ({"branch": None}, "our/branch", "names no branch", True),
    ],
)
def test_an_authorised_run_continues_and_prints_the_lease(
    sandbox, start_step, api, lease, branch, expected_text, is_warning
):
    if lease is not None:
        write_lease(sandbox, **lease)
    output = start_step(branch).expect_exit(0).stdout
    assert "Read batten-land-lock: " in output and expected_text in output
    assert output.startswith("::warning::") == is_warning
    assert api.calls == []


@pytest.mark.parametrize("status", [202, 409])
def test_another_branchs_lease_cancels_the_run_and_waits(sandbox, start_step, api, status):
    api.cancel_status = status
    write_lease(sandbox)
    step = start_step(BATTEN_CANCEL_SECONDS="")
    wait_until(lambda: api.calls or step.popen.poll() is not None)
    with pytest.raises(subprocess.TimeoutExpired):
        step.popen.wait(0.5)
    cancel_path = f"/repos/{sandbox.origin.path.name}/actions/runs/42/cancel"
    assert api.calls == [(cancel_path, f"Bearer {TOKEN}")]
    assert "their/branch" in step.stdout and "inv land" in step.stdout
    assert TOKEN not in step.stdout + step.stderr


@pytest.mark.parametrize(("status", "reason"), [(403, "actions: write"), (202, "timed out")])
def test_a_run_that_cannot_be_cancelled_continues(sandbox, start_step, api, status, reason):
    api.cancel_status = status
    write_lease(sandbox)
    last_line = start_step().expect_exit(0).stdout.splitlines()[-1]
    assert last_line.startswith("::warning::") and reason in last_line


def test_a_rejected_fetch_is_a_warning_and_used_basic_authentication(start_step, api):
    step = start_step(GITHUB_SERVER_URL=api.url).expect_exit(0)
    assert step.stdout.startswith("::warning::Could not look")
    credentials = base64.b64encode(f"x-access-token:{TOKEN}".encode()).decode()
    assert {header for _, header in api.calls} == {f"Basic {credentials}"}


def test_the_step_runs_trunks_copy_and_never_the_heads(sandbox, repo, start_step, api):
    worktree = repo.add_worktree("our/branch", {PRECONDITION_PATH: "print('mine')"})
    worktree.run_git("push", "origin", "HEAD")
    write_lease(sandbox)
    assert "mine" not in start_step().expect_exit(0).stdout
    assert len(api.calls) == 1
    repo.commit_files({PRECONDITION_PATH: None})
    repo.run_git("push", "-q")
    assert start_step().expect_exit(0).stdout.startswith("::warning::Could not look")


@pytest.mark.slow
def test_a_pull_request_into_another_trunk_uses_that_trunks_lease(sandbox, repo, start_step):
    repo.run_git("push", "-q", "origin", "main:release/1.x")
    write_lease(sandbox)
    assert "no lease" in start_step(GITHUB_BASE_REF="release/1.x").expect_exit(0).stdout
    repo.run_inv("lock", "acquire", "a/backport", "--to", "release/1.x")
    output = start_step(GITHUB_BASE_REF="release/1.x").expect_exit(0).stdout
    assert "a/backport. Cancelling" in output


def test_a_lease_cannot_inject_workflow_commands(sandbox, start_step):
    write_lease(sandbox, holder="x\r::error::y %0A ##[error]z", branch=None)
    output = start_step().expect_exit(0).stdout
    assert len(output.splitlines()) == 1 and "##[" not in output and "%0A" not in output


def test_the_vendored_file_is_standalone_python_3_8():
    (text,) = render_precondition().values()
    assert ast.parse(text, feature_version=(3, 8)) and "batten_invoke" not in text


def test_a_changed_copy_is_stale_and_a_reformatted_one_is_not(repo):
    path = repo.path / PRECONDITION_PATH
    text = path.read_text()
    path.write_text("# Reformatted.\r\n" + ast.unparse(ast.parse(text)))
    assert find_stale_precondition(repo.path) == []
    path.write_text(text.replace("STOP = 3", "STOP = 0"))
    assert find_stale_precondition(repo.path) == [PRECONDITION_PATH]
    path.unlink()
    assert find_stale_precondition(repo.path) == [PRECONDITION_PATH]


def test_the_sample_workflow_passes_parity_and_actionlint(repo):
    gate = "pytest -k 'a: b' # ${{ c }}\necho \"é\""
    repo.write_files(render_sample_workflow(gate, "mypy | tee log", setup="uv sync"))
    assert lint_workflows(repo.path) == []
    repo.start_process(require_tool("bin/actionlint"), "-shellcheck=", WORKFLOW_PATH).expect_exit(0)
