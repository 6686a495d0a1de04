import json
import os
import sys

import pytest

from batten_invoke.guards.agent_hook import check_tool_call
from batten_invoke.guards.uncapped_commands import find_uncapped_commands
from tests.sandbox import write_script

SCRIPTS = {
    "test": "node check.js",
    "coverage": "npm run unit -- --coverage",
    "unit": "cross-env TZ=UTC c8 vitest run",
    "test:types": "tsc --noEmit",
    "python": "pytest",
    "loop": "npm run loop",
    "ci": "jest",
}
UNCAPPED_COMMANDS = [
    *("npx vitest run", "npx -y vitest@3", "pnpm exec jest", "yarn jest -t a", "pnpm vitest"),
    *("./node_modules/.bin/mocha", "npm exec -- jest", "node --import tsx --test", "bun test"),
    *("npm test", "npm t", "npm run coverage", "yarn unit", "npm -w a test", "pnpm -r test"),
    *("pnpm --filter a run test", "go test ./...", "cargo +nightly test", "cargo nextest run"),
    *("python3 -m unittest", "python web/manage.py test", "make -j4 test", "npx playwright test"),
    *("uv run --with x pytest", "poetry run python -m pytest", "uvx tox -e py312", "nox"),
    *("cd src && CI=1 timeout -k 1 5m go test 2>&1 | tail", "bash -lc 'time cargo test'"),
    *("make clean test", "uv run tox run -- -x", "nox -s tests", "npm run ci"),
]
OTHER_COMMANDS = [
    *("pytest -q", "python -m pytest", "uv run --with batten-invoke pytest", "npm run python"),
    *("inv queue npm test", "batten-invoke queue sh -c 'cd src && go test'", "nox -s land"),
    *("uv run inv queue jest", "python -m batten_invoke queue cargo test", "tox -e lint", "tox -l"),
    *("npm install -D vitest", "yarn add jest", "npm view jest", "npm help test", "npm run loop"),
    *("npm run test:types", "npx jest --version", "npx vitest list", "cargo test --no-run"),
    *("go help test", "go test -c", "go vet ./test", "cargo add test", "make -n test", "make"),
    *("echo npm test", "git commit -m 'Fix go test'", "grep -r vitest .", "command -v jest"),
    *("cat jest.config.js", "pip install pytest", "uv add pytest", "node test/generate.js"),
    *("docker run image sh -c 'npm test'", "ssh host go test", "cd ~ && npm test", "npx -p jest a"),
    *("cat <<'E' > notes\nnpm test\nE", "pkill -f vitest", "node build.js --test-data x"),
    *("make html -C tests", "tox -e lint -- tests", "tox -e test-docs", "tox list"),
    *("npm ci", "pnpm -w add vitest", "tox --devenv .venv -e py", "nox -s tests --install-only"),
]


@pytest.fixture
def project_directory(tmp_path):
    (tmp_path / "src").mkdir()
    (tmp_path / "batten.toml").write_text("[queue]\ncap = 2\n")
    (tmp_path / "package.json").write_text(json.dumps({"scripts": SCRIPTS}))
    return tmp_path


def get_denial(directory, command):
    call = {"tool_input": {"command": command}, "cwd": str(directory)}
    return check_tool_call(json.dumps(call).encode())


def list_remediations(directory, command):
    return [remediation for _, remediation in find_uncapped_commands(command, directory)]


@pytest.mark.parametrize("command", UNCAPPED_COMMANDS)
def test_a_test_command_that_takes_no_slot_is_denied(project_directory, command):
    assert get_denial(project_directory, command)


@pytest.mark.parametrize("command", OTHER_COMMANDS)
def test_any_other_command_is_permitted(project_directory, command):
    assert get_denial(project_directory, command) is None


def test_the_replacement_keeps_the_arguments_as_written(project_directory):
    denial = get_denial(project_directory, "A=1 npx jest -t 'a b' \"$FILE\" *.js > log")
    assert denial.endswith("invoke queue npx jest -t 'a b' \"$FILE\" *.js")


@pytest.mark.parametrize("variable", [("BATTEN_TEST_CAP", "0"), ("BATTEN_TEST_SLOT", "1")])
def test_nothing_is_denied_without_a_cap_or_inside_a_slot(project_directory, monkeypatch, variable):
    monkeypatch.setenv(*variable)
    assert get_denial(project_directory, "npm test") is None


@pytest.mark.parametrize(
    ("command", "name", "text"),
    [
        ("uv run python -m pytest", "pyproject.toml", "dev = ['batten-invoke']"),
        ("tox -e py", "tox.ini", "deps = batten-invoke"),
        ("CI=true npm test", "package.json", '{"scripts": {"test": "batten-invoke queue jest"}}'),
        ("pnpm -r test", "src/package.json", '{"scripts": {"test": "batten-invoke queue jest"}}'),
        ("make test", "Makefile", "test:\n\tinv queue ./run\n"),
    ],
)
def test_a_command_is_reported_until_the_project_caps_it(project_directory, command, name, text):
    assert len(list_remediations(project_directory, command)) == 1
    (project_directory / name).write_text(text)
    assert list_remediations(project_directory, command) == []


@pytest.mark.parametrize("command", ["pytest -q", "python3 -m pytest"])
def test_pytest_is_capped_only_beside_our_package(project_directory, monkeypatch, command):
    directory = project_directory / "bin"
    write_script(directory / "python3", f'exec {sys.executable} -IS "$@"')
    write_script(directory / "pytest", "true")
    monkeypatch.setenv("PATH", str(directory), prepend=os.pathsep)
    (remediation,) = list_remediations(project_directory, command)
    assert remediation.endswith(f"{directory}/python3 -m pip install batten-invoke")
    assert list_remediations(project_directory, f". .venv/bin/activate && {command}") == []


def test_the_hook_does_not_run_a_program_that_the_command_names_by_path(project_directory):
    write_script(project_directory / "src/python3", "touch ran; exit 1")
    assert get_denial(project_directory, "src/python3 -m pytest") is None
    assert not (project_directory / "ran").exists()
