import json
import os
import pty
import re
import shutil
import subprocess
import sys

import pytest
import yaml

from batten_invoke.config import Config, StepConfig, load_config
from batten_invoke.errors import InvalidRequestError
from batten_invoke.guards.vendoring import PRECONDITION_PATH, WORKFLOW_PATH
from batten_invoke.onboarding.integrations import (
    SETTINGS_PATH,
    plan_agent_instructions,
    plan_ci_files,
)
from tests.onboarding.init_fixture import (
    PYTEST_PROJECT,
    read_steps,
    run_init,
    run_next_commands,
    snapshot_files,
)
from tests.sandbox import write_script

pytestmark = pytest.mark.slow

READY_HOOK_INPUT = json.dumps({"tool_name": "Bash", "tool_input": {"command": "gh pr ready"}})


def test_init_and_the_commands_that_it_prints_land_a_branch(create_project, sandbox):
    repo = create_project(PYTEST_PROJECT, trunk="release/1.x").add_worktree("add/batten")
    run_next_commands(repo, run_init(repo))
    assert {"batten.toml", "tasks.py"} <= sandbox.origin.list_files("release/1.x")
    repo.commit_files({"tests/test_b.py": "def test_b():\n    assert 0\n"})
    assert "test_b" in repo.run_inv("land", status=1).stderr


@pytest.mark.skipif(not shutil.which("npm"), reason="needs npm")
def test_a_node_project_lands_with_its_dependencies_installed(create_project, sandbox):
    manifest = {"scripts": {"test": "node test.js"}, "dependencies": {"dep": "file:dep"}}
    repo = create_project(
        {
            "package.json": json.dumps(manifest),
            ".npmrc": "offline=true\nupdate-notifier=false\n",
            "dep/package.json": '{"name": "dep", "version": "1.0.0"}',
            "dep/index.js": "",
            "test.js": "require('dep')",
        }
    )
    run_next_commands(repo, run_init(repo))
    assert "batten.toml" in sandbox.origin.list_files()


def test_a_second_run_changes_nothing(create_project):
    repo = create_project(PYTEST_PROJECT)
    run_init(repo, "--github", "--agents")
    before = snapshot_files(repo)
    assert "Nothing to change" in run_init(repo, "--github", "--agents").stderr
    assert "--gate was ignored" in run_init(repo, "--gate", "make").stderr
    assert snapshot_files(repo) == before
    repo.run_inv("doctor")


@pytest.mark.parametrize(
    ("files", "options", "message"),
    [
        ({}, [], "init --gate"),
        (PYTEST_PROJECT, ["--gate", "true"], "tests nothing"),
        (PYTEST_PROJECT, ["--gate", " "], "tests nothing"),
        (PYTEST_PROJECT, ["--gate", ""], "tests nothing"),
        (PYTEST_PROJECT, ["--remote", "upstream"], "one of: origin"),
        (PYTEST_PROJECT, ["--trunk", "a..b"], "--trunk"),
        (
            {**PYTEST_PROJECT, "batten.toml": "version = 1\n[[rule]]\n"},
            [],
            "unrelated `batten` policy",
        ),
        ({**PYTEST_PROJECT, SETTINGS_PATH: "{,}"}, ["--agents"], "not valid JSON"),
        ({**PYTEST_PROJECT, SETTINGS_PATH: '{"hooks": []}'}, ["--agents"], "must have the form"),
        ({**PYTEST_PROJECT, PRECONDITION_PATH: "mine = 1"}, ["--github"], "needs that path"),
    ],
)
def test_a_refusal_writes_nothing(create_project, files, options, message):
    repo = create_project(files)
    before = snapshot_files(repo)
    assert message in run_init(repo, *options, status=2).stderr
    assert snapshot_files(repo) == before


@pytest.mark.parametrize(
    ("gate", "steps"),
    [
        ("set -e; pytest; echo done", {"test": "set -e; pytest; echo done"}),
        ("ruff check . && pytest -q", {"ruff check": "ruff check .", "pytest": "pytest -q"}),
    ],
)
def test_an_explicit_gate_becomes_steps_with_no_linter_added(create_project, gate, steps):
    repo = create_project({**PYTEST_PROJECT, "mypy.ini": "[mypy]\n"})
    run_init(repo, "--gate", gate)
    assert read_steps(repo) == steps


def test_on_a_terminal_it_prompts_for_the_gate(create_project):
    repo, gate = create_project({}), "./run \"a b\" 'é\\'"
    controller, terminal = pty.openpty()
    os.write(controller, f"{gate}\n".encode())
    argv = [sys.executable, "-m", "batten_invoke", "init"]
    result = subprocess.run(argv, cwd=repo.path, stdin=terminal, capture_output=True, text=True)
    os.close(controller), os.close(terminal)
    assert read_steps(repo) == {"test": gate}
    assert "run is not tracked" in result.stderr


def test_the_remote_that_trunk_follows_is_chosen_among_several(create_project):
    repo = create_project(PYTEST_PROJECT, trunk="stable")
    repo.run_git("remote", "rename", "origin", "work")
    repo.run_git("remote", "add", "fork", "/updatedhere")
    run_init(repo)
    assert load_config(repo.path).land[2:4] == ("work", "stable")


def test_trunk_is_found_while_the_remote_is_unreachable(create_project):
    repo = create_project(PYTEST_PROJECT, trunk="master", remote=False)
    repo.run_git("remote", "add", "origin", "/updatedhere")
    run_init(repo.add_worktree("add/batten"))
    run_init(repo)
    assert load_config(repo.path).land[2:4] == (None, "master")


def test_github_keeps_an_edited_workflow_and_init_updates_the_precondition(create_project):
    repo = create_project({**PYTEST_PROJECT, WORKFLOW_PATH: "on: push\n"})
    run_init(repo, "--github")
    current_text = (repo.path / PRECONDITION_PATH).read_text()
    repo.write_files({PRECONDITION_PATH: current_text + "older = 1\n"})
    run_init(repo)
    assert (repo.path / PRECONDITION_PATH).read_text() == current_text
    assert (repo.path / WORKFLOW_PATH).read_text() == "on: push\n"


@pytest.mark.parametrize("command", ["false | tee log", "set -e; false; echo done"])
def test_the_sample_workflow_fails_if_a_step_does(tmp_path, command):
    policy = Config(step=(StepConfig("first", command), StepConfig("second", "true")))
    *_, workflow = plan_ci_files(tmp_path, policy, True)
    steps = yaml.safe_load(workflow.new_data)["jobs"]["gate"]["steps"]
    # GitHub's default shell is `bash -e`.
    results = (subprocess.run(["bash", "-ec", step["run"]], cwd=tmp_path) for step in steps[2:])
    assert any(result.returncode for result in results)


def test_instructions_are_not_appended_to_a_utf_16_file(tmp_path):
    (tmp_path / "AGENTS.md").write_text("# Ours\n", "utf-16")
    with pytest.raises(InvalidRequestError) as error:
        plan_agent_instructions(tmp_path, Config())
    assert error.value.code == "unreadable-file"


def test_agents_keeps_other_settings_instructions_and_links(create_project):
    existing_group = {"matcher": "Bash", "hooks": [{"type": "command", "command": "é.sh"}]}
    settings = {"model": "x", "hooks": {"PreToolUse": [existing_group], "Stop": []}}
    repo = create_project(
        {**PYTEST_PROJECT, SETTINGS_PATH: json.dumps(settings, indent=4), "CLAUDE.md": "# Ours\r\n"}
    )
    (repo.path / "AGENTS.md").symlink_to("CLAUDE.md")
    run_init(repo, "--agents")

    text = (repo.path / SETTINGS_PATH).read_text()
    updated = json.loads(text)
    assert "ready-guard" in str(updated["hooks"]["PreToolUse"].pop())
    assert updated == settings
    assert text.startswith('{\n    "model"')
    assert sys.prefix not in text and str(repo.path) not in text
    instructions = (repo.path / "CLAUDE.md").read_bytes()
    assert instructions.startswith(b"# Ours\r\n\r\n## Testing") and b"`inv land`" in instructions
    assert (repo.path / "AGENTS.md").is_symlink()


@pytest.mark.parametrize(
    ("files", "updated_paths"),
    [
        ({}, {"AGENTS.md"}),
        ({"CLAUDE.md": "Unlike `@AGENTS.md`\n"}, {"AGENTS.md", "CLAUDE.md"}),
        ({".claude/CLAUDE.md": ""}, {"AGENTS.md", ".claude/CLAUDE.md"}),
        ({"CLAUDE.md": "", ".claude/CLAUDE.md": "See @../AGENTS.md\n"}, {"AGENTS.md"}),
    ],
)
def test_the_instructions_reach_claude_code_once(create_project, files, updated_paths):
    repo = create_project(files, remote=False)
    edits = plan_agent_instructions(repo.path, Config())
    assert {edit.path for edit in edits} == {repo.path / path for path in updated_paths}
    for edit in edits:
        edit.apply_edit()
    assert plan_agent_instructions(repo.path, Config()) == []


def write_console_script(path, prefix=sys.prefix):
    """Write our console script at `path`, as if it were installed in the environment `prefix`."""
    code = f"import sys; sys.prefix = {str(prefix)!r}; from batten_invoke.__main__ import main"
    write_script(path, "").write_text(f"#!{sys.executable}\n{code}\nmain()\n")
    return path


def test_a_tool_install_writes_no_tasks_module_and_never_names_inv(
    create_project, sandbox, monkeypatch
):
    repo, prefix = create_project(PYTEST_PROJECT), sandbox.make_unique_path("tool")
    script = write_console_script(prefix / "bin/batten-invoke", prefix)
    (prefix / "uv-receipt.toml").touch()
    monkeypatch.setenv("PATH", str(script.parent), prepend=os.pathsep)
    process = repo.start_process(script, "init", "--agents").expect_exit(0)
    run_next_commands(repo, process)
    assert {"tasks.py", "batten.toml"} & sandbox.origin.list_files() == {"batten.toml"}
    text = process.stderr + (repo.path / "AGENTS.md").read_text()
    text += repo.start_process(script, "doctor").expect_exit(0).stderr
    assert "`batten-invoke logs`" in text and not re.search(r"\binv |batten_invoke ", text)


def test_the_hook_finds_the_package_from_any_worktree_and_never_blocks_without_it(
    create_project, sandbox
):
    repo = create_project(PYTEST_PROJECT)
    run_init(repo, "--agents")
    (group,) = json.loads((repo.path / SETTINGS_PATH).read_text())["hooks"]["PreToolUse"]
    worktree, bin_directory = repo.add_worktree("fix/a", {"a": ""}), sandbox.make_unique_path("bin")
    bin_directory.mkdir()
    for name in ("git", "dirname", "readlink"):
        (bin_directory / name).symlink_to(shutil.which(name))

    def run_hook():
        argv = ["/bin/sh", "-c", group["hooks"][0]["command"]]
        env = {**os.environ, "PATH": str(bin_directory)}
        result = subprocess.run(
            argv, cwd=worktree.path, env=env, input=READY_HOOK_INPUT.encode(), capture_output=True
        )
        return result.returncode, result.stdout.count(b"deny"), result.stderr

    assert run_hook() == (0, 0, b"")
    for directory in (bin_directory, repo.path / ".venv/bin", sandbox.home / ".local/bin"):
        script = write_console_script(directory / "batten-invoke")
        assert run_hook() == (0, 1, b"")
        script.unlink()
