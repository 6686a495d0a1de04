"""The steps that `init` writes and suggests for a workspace, run with the real tools."""

import json
import os
import re
import sysconfig
import zipfile
from pathlib import Path

import pytest

from batten_invoke.config import parse_policy
from batten_invoke.gate.steps import match_paths
from batten_invoke.onboarding.detection import detect_recipe
from batten_invoke.onboarding.gate_environment import GateEnvironment
from batten_invoke.onboarding.initial_config import Target, render_config
from batten_invoke.onboarding.project_files import TrackedFiles
from tests.onboarding.init_fixture import run_init, run_next_commands

RUSTUP_HOME = os.environ.get("RUSTUP_HOME") or str(Path.home() / ".rustup")
# In each workspace, `api` depends on `core`, and `web` on neither.
DEPENDENCIES = {"core": [], "api": ["core"], "web": []}


def create_uv_files(sandbox):
    """Return a workspace whose index has only a `pytest` that exposes this environment's."""
    wheel = sandbox.make_unique_path("index") / "pytest-9-py3-none-any.whl"
    wheel.parent.mkdir()
    with zipfile.ZipFile(wheel, "w") as archive:
        no_plugins = "import os; os.environ['PYTEST_DISABLE_PLUGIN_AUTOLOAD'] = '1'"
        archive.writestr("pytest.pth", f"{sysconfig.get_path('purelib')}\n{no_plugins}")
        metadata = "Metadata-Version: 2.1\nName: pytest\nVersion: 9"
        archive.writestr("pytest-9.dist-info/METADATA", metadata)
        archive.writestr("pytest-9.dist-info/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true")
        archive.writestr("pytest-9.dist-info/RECORD", "")
    files = {
        "pyproject.toml": f"[tool.uv]\nno-index = true\nfind-links = ['{wheel.parent}']\n"
        "workspace.members = ['packages/*']\nsources.core.workspace = true\n"
        "[dependency-groups]\ndev = ['pytest']\n",
        ".gitignore": ".venv\n",
    }
    for name, dependencies in DEPENDENCIES.items():
        files |= {
            f"packages/{name}/pyproject.toml": f"[project]\nname = '{name}'\nversion = '1'\n"
            f"requires-python = '>=3.11'\ndependencies = {dependencies}\n"
            "[build-system]\nrequires = ['uv_build']\nbuild-backend = 'uv_build'\n",
            f"packages/{name}/src/{name}/__init__.py": "".join(
                f"import {d}\n" for d in dependencies
            ),
            f"packages/{name}/tests/__init__.py": "",
            f"packages/{name}/tests/test_a.py": f"def test_a():\n    import {name}\n",
        }
    return files


def create_node_files(sandbox=None, **root_fields):
    files = {
        "package.json": json.dumps({"name": "root", "workspaces": ["packages/*"], **root_fields}),
        ".npmrc": "offline=true\nupdate-notifier=false\n",
    }
    for name, dependencies in DEPENDENCIES.items():
        manifest = {
            "name": name,
            "version": "1.0.0",
            "main": "built.js",
            "dependencies": dict.fromkeys(dependencies, "*"),
            "scripts": {"build": "cp source.js built.js", "test": "node source.js"},
        }
        files[f"packages/{name}/package.json"] = json.dumps(manifest)
        files[f"packages/{name}/source.js"] = "".join(f"require('{d}')\n" for d in dependencies)
    return files


def create_cargo_files(sandbox):
    members = [f"packages/{name}" for name in DEPENDENCIES]
    files = {"Cargo.toml": f"[workspace]\nresolver = '2'\nmembers = {members}\n"}
    for name, dependencies in DEPENDENCIES.items():
        entries = "".join(f"{each}_lib.path = '../{each}'\n" for each in dependencies)
        files |= {
            f"packages/{name}/Cargo.toml": f"[package]\nname = '{name}_lib'\nversion = '1.0.0'\n"
            f"edition = '2021'\n[lib]\ndoctest = false\n[dependencies]\n{entries}",
            f"packages/{name}/src/lib.rs": "mod tests;\n",
            f"packages/{name}/src/tests.rs": "#[test]\nfn passes() {}\n",
        }
    return files


def apply_suggestions(text):
    """Return the config `text` with each step replaced as the comment after it suggests."""
    text = re.sub(r"(?m)^\[\[step\]\]\n(?:\w.*\n)+\n# To skip .*\n", "", text)
    return re.sub(r"(?m)^# (?=\[\[step|(name|command|paths) = )", "", text)


def detect_steps(repo):
    """Return the steps that `init` writes for `repo`, and those that it suggests."""
    recipe = detect_recipe(TrackedFiles(repo.path), GateEnvironment(repo.path))
    text = render_config(Target("main", None, True), recipe)
    return [parse_policy(each.encode(), "").step for each in (text, apply_suggestions(text))]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("create_files", "source"),
    [
        (create_uv_files, "packages/api/src/api/__init__.py"),
        (create_node_files, "packages/api/source.js"),
        (create_cargo_files, "packages/api/src/tests.rs"),
    ],
    ids=["uv", "npm", "cargo"],
)
def test_the_written_and_the_suggested_steps_work(
    sandbox, create_project, monkeypatch, create_files, source
):
    monkeypatch.setenv("RUSTUP_HOME", RUSTUP_HOME)
    repo = create_project(create_files(sandbox))
    if create_files is create_uv_files:
        repo.start_process("uv", "lock", "--offline").expect_exit(0)
        repo.commit_files({})
        repo.run_git("push", "-q")
    run_next_commands(repo, run_init(repo))
    repo.add_worktree("bad", {source: "a syntax error"}).run_inv("land", status=1)

    suggested = repo.add_worktree("suggested")
    text = apply_suggestions((repo.path / "batten.toml").read_text())
    suggested.commit_files({"batten.toml": text})
    suggested.run_inv("land", "--own-policy")
    steps = parse_policy(text.encode(), "").step
    core_file = source.replace("api", "core")
    affected = {step.name[:3] for step in steps if match_paths(step.paths, [core_file, "README"])}
    assert (len(steps), affected) == (3, {"api", "cor"})


def test_a_pnpm_workspace_uses_its_own_globs_and_filters(create_project):
    globs = "packages:\n  - ./packages/*\n  - '!packages/web'\n  - ../outside\n"
    repo = create_project({**create_node_files(), "pnpm-workspace.yaml": globs}, remote=False)
    (step,), suggested = detect_steps(repo)
    build = "CI=true pnpm --filter=core run build"
    assert step.command == f"{build} && CI=true pnpm --recursive run test"
    assert {step.name: step.command for step in suggested} == {
        "api": f"{build} && CI=true pnpm --filter=api run test",
        "core": "CI=true pnpm --filter=core run test",
    }


def test_a_placeholder_test_script_is_not_run(create_project):
    placeholder = {"name": "core", "scripts": {"test": 'echo "no test specified" && exit 1'}}
    files = {**create_node_files(), "packages/core/package.json": json.dumps(placeholder)}
    (step,), _ = detect_steps(create_project(files, remote=False))
    assert step.command == "CI=true npm --workspace=api --workspace=web run test"


def test_the_roots_own_test_script_is_preferred(create_project):
    files = create_node_files(scripts={"test": "vitest"})
    (step,), suggested = detect_steps(create_project(files, remote=False))
    assert (step.command, len(suggested)) == ("CI=true npm test", 3)
