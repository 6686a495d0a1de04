"""The console script and the nox sessions. tests/tasks has the same parser under Invoke."""

import os
import sys

import pytest

from batten_invoke import messages
from batten_invoke.cli import script
from batten_invoke.cli.declarations import COMMANDS

SCRIPT = f"#!{sys.executable}\nfrom batten_invoke.__main__ import main\nmain()\n"
NOXFILE = """
import nox

@nox.session(venv_backend="none")
def release(session):
    print("the project's own")

import batten_invoke.sessions
"""


@pytest.fixture
def run_script(monkeypatch):
    """A function that runs the script in this process, with bodies that only record their calls."""
    calls = []
    monkeypatch.setattr(script, "task_invocations", {})
    monkeypatch.setattr(messages, "task_invocations", script.task_invocations)

    def run_with_tokens(*tokens, program="batten-invoke"):
        monkeypatch.setattr(sys, "argv", [program, *tokens])
        return script.run_script(), calls

    for name, command in COMMANDS.items():

        def record_call(*positionals, name=name, **options):
            calls.append((name, positionals, options))
            return 4 if options.get("withdraw") else 0

        record_call.__doc__ = command.body.__doc__
        monkeypatch.setattr(command, "body", record_call)
    return run_with_tokens


@pytest.mark.parametrize(
    ("tokens", "expected_calls"),
    [
        ("land --branch a --branch=status", [("land", (), {"branch": ("a", "status")})]),
        ("land --message -x status", [("land", (), {"message": "-x"}), ("status", (), {})]),
        ("logs status --json", [("logs", ("status",), {"json": True})]),
        ("logs -- --json", [("logs", ("--json",), {})]),
        ("queue -- a -- --help land", [("queue", ("a", "--", "--help", "land"), {})]),
    ],
)
def test_tokens_become_calls(run_script, tokens, expected_calls):
    assert run_script(*tokens.split()) == (0, expected_calls)


def test_a_chain_stops_with_the_first_failure(run_script):
    assert run_script("land", "--withdraw", "status") == (4, [("land", (), {"withdraw": True})])


@pytest.mark.parametrize(
    "tokens",
    [
        "nope",
        "--nope",
        "status land x",
        "logs a b",
        "land --branch",
        "land --to a --to b",
        "land --json=1",
    ],
)
def test_a_usage_error_exits_2_before_anything_runs(run_script, capsys, tokens):
    assert run_script(*tokens.split()) == (2, [])
    assert capsys.readouterr().err.endswith(" --help\n")


@pytest.mark.parametrize("name", COMMANDS)
def test_help_has_every_option_and_runs_nothing(run_script, capsys, name):
    assert run_script(name, "--help") == (0, [])
    help_text = capsys.readouterr().out
    assert help_text.startswith(f"Usage: batten-invoke {name} ")
    assert all(f"\n  {flag}" in help_text for flag in COMMANDS[name].flags)


@pytest.mark.parametrize(
    ("program", "expected"),
    [("/tools/batten-invoke", "batten-invoke"), ("/a b/batten-invoke", "'/a b/batten-invoke'")],
)
def test_hints_name_the_script_as_a_shell_finds_it(run_script, monkeypatch, program, expected):
    monkeypatch.setenv("PATH", "/tools")
    run_script("status", program=program)
    driver_text = f"Run: {messages.MODULE_COMMAND} release x"
    assert messages.localize_commands(driver_text) == f"Run: {expected} release x"


@pytest.mark.slow
def test_the_script_lands_a_branch_with_no_tasks_module_and_never_imports_invoke(project, tmp_path):
    repo = project.create_repository()
    (tmp_path / "invoke.py").write_text("raise ImportError")
    (tmp_path / "batten-invoke").write_text(SCRIPT)
    (tmp_path / "batten-invoke").chmod(0o755)
    variables = {name: f"{tmp_path}:{os.environ[name]}" for name in ("PATH", "PYTHONPATH")}
    worktree = repo.add_worktree("remove-tasks", {"tasks.py": None})
    worktree.start_process("batten-invoke", "land", "status", env=variables).expect_exit(0)
    assert "tasks.py" not in project.upstream.list_files()


@pytest.mark.slow
def test_nox_runs_a_task_only_on_request_and_keeps_its_exit_status(sandbox):
    repo = sandbox.create_project({"noxfile.py": NOXFILE}, remote=False)
    assert repo.start_process("nox").expect_exit(0).stdout == "the project's own\n"
    repo.start_process("nox", "-s", "queue", "--", "sh", "-c", "exit 7").expect_exit(7)
    process = repo.start_process("nox", "-s", "batten-release", "--", "--nope").expect_exit(2)
    assert "run: nox -s batten-release -- --help" in process.stderr
