import json

import pytest

from batten_invoke.onboarding.detection import detect_recipe
from batten_invoke.onboarding.gate_environment import GateEnvironment
from batten_invoke.onboarding.project_files import TrackedFiles
from tests.onboarding.init_fixture import PYTEST_PROJECT, read_steps, run_init, run_next_commands

TEST_CASE = (
    "import unittest\nclass A(unittest.TestCase):\n    def test_a(self):\n        assert 1\n"
)
MANAGE = """import os, sys
from django.core.management import execute_from_command_line
os.environ["DJANGO_SETTINGS_MODULE"] = "settings"
execute_from_command_line(sys.argv)
"""
DJANGO = {"manage.py": MANAGE, "app/__init__.py": "", "app/tests.py": TEST_CASE, "settings.py": ""}
UV = {**PYTEST_PROJECT, "uv.lock": ""}
NPM_INSTALL = "npm install --no-save --no-audit --no-fund"
NOX = "import nox\n@nox.session\ndef lint(s): ...\n@nox.session(python='3')\ndef tests(s): ...\n"


def create_package(test="jest", **fields):
    return {"package.json": json.dumps({"scripts": {"test": test}, **fields})}


def detect_in(repo):
    return detect_recipe(TrackedFiles(repo.path), GateEnvironment(repo.path))


def join_commands(recipe):
    return "; ".join(step.command for step in recipe.steps)


@pytest.fixture
def detect(create_project, sandbox, monkeypatch):
    """Return a function that detects the recipe of `files`, as if every tool were installed."""
    bin_directory = sandbox.make_unique_path("bin")
    bin_directory.mkdir()
    for name in ("uv", "tox", "npm", "pnpm", "yarn", "cargo", "go", "make"):
        (bin_directory / name).symlink_to("/bin/sh")
    monkeypatch.setenv("PATH", str(bin_directory), prepend=":")
    return lambda files: detect_in(create_project(files, remote=False))


@pytest.mark.parametrize(
    ("files", "gate"),
    [
        (PYTEST_PROJECT, "python3 -m pytest"),
        ({**PYTEST_PROJECT, "Makefile": "test:\n\tpytest\n"}, "python3 -m pytest"),
        (UV, "uv run --locked --with pytest python -m pytest"),
        (
            {**UV, "pyproject.toml": "[dependency-groups]\ndev = ['pytest>=8']"},
            "uv run --locked python -m pytest",
        ),
        (
            {**UV, "pyproject.toml": "[dependency-groups]\ntests = ['pytest']"},
            "uv run --locked --group tests python -m pytest",
        ),
        (
            {
                **PYTEST_PROJECT,
                "pyproject.toml": "[tool.uv]\na=1\n[project.optional-dependencies]\nt=['pytest']",
            },
            "uv run --extra t python -m pytest",
        ),
        ({"test_a.py": TEST_CASE}, "python3 -m unittest discover"),
        ({"tests/test_a.py": TEST_CASE}, "python3 -m unittest discover -s tests"),
        ({"tests/test_a.py": TEST_CASE, "tests/unit/test_b.py": TEST_CASE}, "python3 -m pytest"),
        ({**PYTEST_PROJECT, "tests/test_b.py": TEST_CASE}, "python3 -m pytest"),
        ({"test_a.py": TEST_CASE, "requirements-dev.txt": "pytest"}, "python3 -m pytest"),
        (DJANGO, "python3 manage.py test"),
        ({f"web/{k}": v for k, v in DJANGO.items()}, "cd web && python3 manage.py test"),
        (
            {**DJANGO, "pytest.ini": "[pytest]\npython_files = tests.py\n"},
            "python3 -m pytest",
        ),
        ({"noxfile.py": NOX}, "nox --error-on-missing-interpreters -s tests"),
        (
            {"noxfile.py": NOX.replace("lint", "update_latest")},
            "nox --error-on-missing-interpreters -s tests",
        ),
        ({"tox.ini": "[testenv]\ncommands = python run.py\n"}, "tox -e py"),
        ({"Cargo.toml": "", "src/lib.rs": "#[tokio::test]\nfn a() {}"}, "cargo test --workspace"),
        ({"go.mod": "", "a/a_test.go": "func TestA(t *testing.T) {}"}, "go test ./..."),
        ({"Makefile": "all:\n\tcc a.c\ntest: # Run them\n\t@echo go\n\t./run\n"}, "make test"),
        ({"Makefile": "check: unit\n"}, "make check"),
        ({"Makefile": "test:\n\t./run\n", "test/a.c": ""}, "make -B test"),
        ({"Makefile": ".PHONY: a test\ntest:\n\t./run\n", "test/a.c": ""}, "make test"),
        ({**create_package(), **PYTEST_PROJECT}, "CI=true npm test"),
        (
            {**create_package(), **PYTEST_PROJECT, "setup.py": ""},
            "python3 -m pytest; CI=true npm test",
        ),
    ],
)
def test_the_test_command_is_found(detect, files, gate):
    assert join_commands(detect(files)) == gate


@pytest.mark.parametrize(
    ("files", "gate", "setup"),
    [
        (create_package(), "npm test", NPM_INSTALL),
        ({**create_package(), "pnpm-lock.yaml": ""}, "pnpm test", "pnpm install --frozen-lockfile"),
        ({**create_package(), "yarn.lock": ""}, "yarn test", "yarn install --frozen-lockfile"),
        ({**create_package(), "yarn.lock": "__metadata:"}, "yarn test", "yarn install --immutable"),
        (create_package(packageManager="pnpm@9.1.0"), "pnpm test", "pnpm install"),
    ],
)
def test_a_node_project_installs_with_its_own_client(detect, files, gate, setup):
    recipe = detect(files)
    assert (join_commands(recipe), recipe.keep) == (f"CI=true {gate}", ("node_modules",))
    assert recipe.setup.removeprefix("CI=true ") == setup


def create_scripts(test, **scripts):
    dependencies = dict.fromkeys(["eslint", "jest", "vitest", "c8"], "*")
    package = create_package(scripts={"test": test, **scripts}, devDependencies=dependencies)
    return {**package, "a.test.js": ""}


@pytest.mark.parametrize(
    ("files", "steps"),
    [
        (
            create_scripts("eslint . && TZ=UTC vitest run"),
            {"eslint": "npx --no-install eslint .", "vitest": "TZ=UTC npx --no-install vitest run"},
        ),
        (
            create_scripts("jest", pretest="npm run style", style="eslint . && prettier -c ."),
            {"style": "npm run style", "jest": "npx --no-install jest"},
        ),
        (
            create_scripts("node --test && npm run check:types", **{"check:types": "tsd && tsc"}),
            {"node": "node --test", "check-types": "npm run check:types"},
        ),
        (
            {**create_scripts("pnpm lint && tsc && jest", lint="xo"), "pnpm-lock.yaml": ""},
            {"pnpm lint": "pnpm lint", "test": "pnpm exec tsc && pnpm exec jest"},
        ),
    ],
)
def test_a_test_script_with_independent_commands_becomes_steps(detect, files, steps):
    assert {s.name: s.command.replace("CI=true ", "") for s in detect(files).steps} == steps


@pytest.mark.parametrize(
    "files",
    [
        create_scripts("jest", pretest="tsc"),
        create_scripts("c8 jest", posttest="c8 report"),
        create_scripts("eslint . && cd web && jest"),
        create_scripts("eslint . && jest $npm_package_config_flags"),
        create_scripts("npm run lint && jest", lint="eslint --fix ."),
        create_scripts("npm run lint && jest", lint="eslint .", prelint="node generate.js"),
        create_scripts("npm run a && jest", a="npm run a"),
        {**create_scripts("eslint . && jest", posttest="jest e2e"), "yarn.lock": ""},
    ],
)
def test_any_other_test_script_stays_one_step(detect, files):
    (step,) = detect(files).steps
    assert step.command in ("CI=true npm test", "CI=true yarn test")


@pytest.mark.parametrize(
    "files",
    [
        create_package('echo "Error: no test specified" && exit 1'),
        create_package("exit 0"),
        create_package("node --test"),
        {"package.json": "[not json"},
        {"pyproject.toml": "[tool.pytest.ini_options]\n", "tests/test_a.py": "", "uv.lock": ""},
        {"tox.ini": "[flake8]\nmax-line-length = 100\n"},
        {"noxfile.py": "import nox\n@nox.session\ndef lint(s): ...\ndef test_helper(): ...\n"},
        {"Makefile": ".PHONY: test\ntest := 1\ntest-data:\n\t./fetch\n"},
        {"Makefile": "test:\n\t@echo to do\n\nall:\n\tcc a.c\n"},
        {"Makefile": "test:\n\t@-./run\n"},
        {"Cargo.toml": "", "src/main.rs": "fn main() {}"},
        {"go.mod": "", "a.go": "package a"},
    ],
)
def test_a_tool_with_no_tests_to_run_is_no_gate(detect, files):
    assert detect(files) is None


def test_a_command_that_can_run_here_is_preferred(create_project, monkeypatch):
    repo = create_project({**PYTEST_PROJECT, "Makefile": "test:\n\t./run\n"}, remote=False)
    bin_directory = repo.sandbox.make_unique_path("bin")
    bin_directory.mkdir()
    (bin_directory / "python3").symlink_to("/usr/bin/false")
    (bin_directory / "make").symlink_to("/bin/sh")
    monkeypatch.setenv("PATH", str(bin_directory), prepend=":")
    recipe = detect_in(repo)
    assert (join_commands(recipe), recipe.alternatives) == ("make test", ("python3 -m pytest",))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("files", "step", "module"),
    [
        ({"tests/test_a.py": TEST_CASE}, "unittest", "tests/test_a.py"),
        (DJANGO, "django", "app/tests.py"),
    ],
)
def test_the_detected_runner_finds_the_tests(create_project, files, step, module):
    repo = create_project(files)
    run_next_commands(repo, run_init(repo))
    assert [*read_steps(repo)] == [step]
    repo.commit_files({module: TEST_CASE.replace("assert 1", "assert 0")})
    repo.run_inv("land", status=1)
