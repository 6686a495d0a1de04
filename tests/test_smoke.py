"""One use of every dependency. scripts/test-minimum-versions runs it at their lowest versions."""

import json
import sys
from contextlib import closing
from threading import Event

import pytest

from batten_invoke.forge.transport import ApiClient, ForgeAddress
from tests.forge.http_server import Response, serve_http
from tests.sandbox import render_toml

pytestmark = pytest.mark.slow


def test_a_batch_is_searched_and_reported(project):
    steps = f'[[step]]\nname = "all"\ncommand = {json.dumps(project.gate.command)}\npaths = ["*"]\n'
    project.repo = project.sandbox.create_project(
        {"batten.toml": render_toml(queue={"cap": 1}) + steps}
    )
    outcomes = project.land_as_batch(*map(project.create_branch, ["a", "bad-x", "b"]))
    assert [outcome["outcome"] for outcome in outcomes] == ["landed", "blamed", "landed"]
    assert "add/b" in project.repo.run_inv("status").stdout
    assert project.repo.run_inv("stats", "--json").json["landed"] == 2
    project.repo.run_inv("queue", "true")


def test_the_generated_workflow_and_agent_hook_work(sandbox):
    repo = sandbox.create_project()
    repo.run_inv("init", "--gate", "test -e tasks.py", "--github")
    repo.run_inv("parity")
    call = json.dumps({"tool_name": "Bash", "tool_input": {"command": "true && gh pr ready"}})
    script = 'echo "$1" | "$2" -m batten_invoke ready-guard'
    hook = repo.start_process("sh", "-c", script, "sh", call, sys.executable).expect_exit(0)
    assert hook.json["hookSpecificOutput"]["permissionDecision"] == "deny"


def test_the_forge_client_makes_a_request():
    with serve_http(lambda request: Response(200, [1])) as url:
        address = ForgeAddress(url, "owner", "repository", "token", "Log in.")
        with closing(ApiClient(address, Event(), 0)) as client:
            assert client.get_object(list[int], "/numbers") == [1]
