import json
import os
import tempfile

import pytest

from batten_invoke.config import StepConfig, load_config
from batten_invoke.onboarding import linters
from batten_invoke.onboarding.detection import Recipe
from batten_invoke.onboarding.gate_environment import GateEnvironment
from batten_invoke.onboarding.project_files import TrackedFiles
from tests.onboarding.init_fixture import (
    PYTEST_PROJECT,
    read_steps,
    run_init,
    run_next_commands,
    snapshot_files,
)
from tests.sandbox import write_script

pytestmark = pytest.mark.slow

RUFF = {"ruff.toml": "fix = true\nlint.select = ['F']\n"}
NOX_LINT = "import nox\n@nox.session(python=False)\ndef lint(session):\n    session.run({})\n"
PRE_COMMIT = (
    "repos:\n- repo: local\n  hooks:\n  - {{id: a, name: a, language: system, entry: '{}'}}\n"
)


def try_linters(repo):
    """Return the commands of the linters that are added, and the omissions."""
    files, environment = TrackedFiles(repo.path), GateEnvironment(repo.path)
    tests = Recipe((StepConfig("test", "./test"),))
    recipe, omissions = linters.add_linters(tests, files, environment, str, str)
    assert recipe.steps[-1:] == tests.steps
    return [step.command for step in recipe.steps[:-1]], omissions


@pytest.fixture
def install_tool(sandbox, monkeypatch):
    directory = sandbox.make_unique_path("bin")
    monkeypatch.setenv("PATH", str(directory), prepend=os.pathsep)
    return lambda name, script: write_script(directory / name, script)


def test_passing_linters_precede_the_tests_and_accept_the_files_of_init(create_project):
    files = {".pre-commit-config.yaml": PRE_COMMIT.format("true"), "mypy.ini": "[mypy]\n"}
    repo = create_project({**PYTEST_PROJECT, **RUFF, **files})
    process = run_init(repo)
    *linter_names, last_name = read_steps(repo)
    assert ({*linter_names}, last_name) == ({"ruff", "pre-commit", "mypy"}, "pytest")
    assert repo.run_git("status", "--porcelain", "--ignored") == "?? batten.toml\n?? tasks.py"
    run_next_commands(repo, process)
    repo.commit_files({"a.py": "import os\n"})
    assert repo.run_inv("land", "--json", status=1).json["step"] == "ruff"


def test_a_linter_that_rejects_a_file_of_init_is_omitted_and_reported(create_project):
    repo = create_project({**PYTEST_PROJECT, "ruff.toml": "lint.select = ['RUF100']\n"})
    assert "Omitted `ruff check --no-fix .`: exit status 1" in run_init(repo).stderr
    assert [*read_steps(repo)] == ["pytest"]


def test_linters_that_rewrite_files_are_omitted_and_change_nothing(
    create_project, sandbox, monkeypatch
):
    files = {
        "a.py": "import os\n",
        ".pre-commit-config.yaml": PRE_COMMIT.format('sh -c "echo >> a.py"'),
        "noxfile.py": NOX_LINT.format("'sh', '-c', 'echo >> README', external=True"),
    }
    repo, temporary_directory = create_project({**RUFF, **files}), sandbox.make_unique_path("tmp")
    temporary_directory.mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(temporary_directory))
    repo.write_files({"a.py": "import sys\n", "untracked.py": "import os\n"})
    expected_files = snapshot_files(repo)
    commands, omissions = try_linters(repo)
    assert (commands, len(omissions)) == ([], 3)
    assert omissions["nox --error-on-missing-interpreters -s lint"] == "it modifies README"
    assert snapshot_files(repo) == expected_files
    assert [*temporary_directory.iterdir()] == []


def test_a_linter_that_hangs_is_omitted(create_project, install_tool, monkeypatch):
    monkeypatch.setattr(linters, "LINTER_TIMEOUT", 0.2)
    install_tool("ruff", "sleep 600")
    commands, omissions = try_linters(create_project(RUFF))
    assert commands == [] and "timed out" in omissions["ruff check --no-fix ."]


def test_the_fastest_linter_runs_first(create_project, install_tool, sandbox, monkeypatch):
    clock = sandbox.make_unique_path("clock")  # Its size is the time.
    clock.touch()
    install_tool("ruff", f"echo slow >> {clock}")
    install_tool("mypy", f"echo >> {clock}")
    monkeypatch.setattr(linters, "monotonic", lambda: clock.stat().st_size)
    repo = create_project({**RUFF, "setup.cfg": "[mypy]\nfiles = a\n"})
    assert try_linters(repo) == (["mypy", "ruff check --no-fix ."], {})


def test_without_a_commit_no_linter_is_added(create_project):
    repo = create_project(RUFF)
    repo.run_git("checkout", "-q", "--orphan", "empty")
    commands, omissions = try_linters(repo)
    assert (commands, len(omissions)) == ([], 1)


def test_node_linters_run_after_the_setup_which_the_config_then_has(create_project):
    manifest = {
        "scripts": {"lint": "eslint --fix src", "typecheck": "tsc -p ."},
        "devDependencies": {"tools": "file:tools"},
    }
    tools = {"name": "tools", "version": "1.0.0", "bin": {"eslint": "run", "tsc": "run"}}
    files = {"package.json": json.dumps(manifest), "tools/package.json": json.dumps(tools)}
    files |= {"eslint.config.js": "", "tsconfig.json": "{}", ".npmrc": "offline=true\n"}
    repo = create_project({**PYTEST_PROJECT, **files})
    write_script(repo.path / "tools/run", "true")
    repo.commit_files({})
    run_init(repo)
    assert read_steps(repo) == {
        "eslint": "npx --no-install eslint .",
        "tsc": "npm run typecheck",
        "pytest": "python3 -m pytest",
    }
    assert load_config(repo.path).checkout.setup.startswith("npm install")
