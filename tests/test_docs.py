"""The docs' examples run, and the reference leaves nothing out."""

import json
import re
import shutil
from pathlib import Path

import pytest

from batten_invoke import config
from batten_invoke.config import Config, list_config_keys, parse_config
from batten_invoke.guards.vendoring import find_stale_precondition, read_workflow_step
from batten_invoke.tasks import collection

ROOT = Path(__file__).parent.parent
PAGES = {path.name: path for path in [ROOT / "README.md", *ROOT.glob("docs/*.md")]}
REFERENCE = PAGES["reference.md"].read_text()
CONTRIBUTOR_TASKS = {"test", "lint", "demo", "bench"}


def list_blocks(page, language):
    return re.findall(rf"(?ms)^```{language}\n(.*?)^```", PAGES[page].read_text())


def find_block(page, language, containing):
    (found,) = (text for text in list_blocks(page, language) if containing in text)
    return found


def list_options(task):
    arguments = collection[task].get_arguments()
    return {"--" + argument.names[0].replace("_", "-") for argument in arguments}


@pytest.mark.parametrize("page", sorted(PAGES))
def test_each_config_command_and_link_on_a_page_is_real(page):
    text = PAGES[page].read_text()
    for example in list_blocks(page, "toml"):
        assert parse_config(example.encode(), page) != Config()
    for task, rest in re.findall(r"(?m)(?:^|[`/]|\$ )inv (?:batten\.)?([a-z]+)([^`\n#]*)", text):
        assert task in collection.tasks or task in CONTRIBUTOR_TASKS
        if task in collection.tasks and task != "queue":
            assert set(re.findall(r"--[a-z-]+", rest)) <= list_options(task)
    for target, heading in re.findall(r"\]\((?!http)([^)#]+)(?:#([^)]+))?\)", text):
        linked = (PAGES[page].parent / target).read_text()
        assert not heading or f"# {heading.replace('-', ' ')}\n" in linked.lower()


def test_the_readme_lists_every_page():
    listed = re.findall(r"\| \[.*?\]\(docs/(.*?)\)", PAGES["README.md"].read_text())
    assert {*listed, "README.md"} == PAGES.keys()


@pytest.mark.parametrize("task", sorted(collection.tasks))
@pytest.mark.slow
def test_the_reference_and_the_help_have_each_option_of_a_task(sandbox, task):
    (usage,) = re.findall(rf"(?m)^\| `{task} [^`]*`", REFERENCE)
    assert set(re.findall(r"--[a-z-]+", usage)) == list_options(task)
    documented = sandbox.create_project(remote=False).run_inv("--help", task).stdout
    assert set(re.findall(r"(?m)^  (--[a-z-]+)\S* {2,}\S", documented)) == list_options(task)


def test_the_reference_has_every_key_with_its_default():
    rows = dict(
        re.findall(r"(?m)^\| `(\w+\.\w+)` \| ?(.*?) \|", REFERENCE.partition("## Variables")[0])
    )
    assert list(rows) == list_config_keys()
    for key, documented in rows.items():
        table, name = key.split(".")
        default = getattr(config, f"{table.title()}Config")._field_defaults.get(name)
        assert default in (None, ()) or documented == json.dumps(default)


def test_the_reference_has_every_variable():
    source = "".join(path.read_text() for path in ROOT.glob("batten_invoke/**/*.py"))
    names = set(re.findall(r"\bBATTEN_[A-Z_]+", source))
    unlisted = {name for name in names if f"`{name}" not in REFERENCE}
    assert {name for name in unlisted if name not in read_workflow_step()} == set()


@pytest.mark.slow
def test_the_reference_has_every_field_of_the_json(project):
    project.create_repository()
    tree = project.create_branch("a")
    for task in ("land", "status", "stats"):
        section = REFERENCE.partition(f"### {task}\n")[2].partition("###")[0]
        listed = re.findall(r"`(\w+)`", " ".join(re.findall(r"(?m)^\|[^|]*", section)))
        assert set(listed) == tree.run_inv(task, "--json").json.keys()


def test_the_architecture_names_every_layer_and_no_module_that_is_gone():
    named = set(re.findall(r"`([\w/]+(?:\.py|/))`", PAGES["architecture.md"].read_text()))
    package = ROOT / "batten_invoke"
    assert {name for name in named if not (package / name).exists()} == {"tasks.py"}
    layers = {path.name + "/" * path.is_dir() for path in package.glob("[a-z]*")}
    assert layers - named == {"py.typed"}


@pytest.mark.slow
def test_the_readmes_first_screen_lands_a_branch(sandbox):
    repo = sandbox.create_project({"test_a.py": "def test_a(): pass\n"})
    repo.commit_files({"tasks.py": None})
    repo.run_git("push", "-q")
    repo.run_git("switch", "-qc", "set/up")
    lines = find_block("README.md", "sh", "batten_invoke init").splitlines()
    commands = "\n".join(line for line in lines if not line.startswith("pip install"))
    assert "1 passed" in repo.start_process("sh", "-ec", commands).expect_exit(0).stdout
    assert sandbox.origin.get_sha("main") == repo.get_sha()


@pytest.mark.skipif(not shutil.which("node"), reason="it needs Node.js")
@pytest.mark.slow
def test_the_probe_recipe_finds_a_culprit_in_two_full_runs(project):
    gate = f"{project.gate.command} && sh gate.sh"
    project.create_repository(
        {"gate.sh": find_block("test-runners.md", "sh", "# gate.sh")}, land={"gate": gate}
    )
    tests = {"a": "", "b": "throw 1", "c": ""}
    trees = [project.repo.add_worktree(f"add/{n}", {f"{n}.test.js": tests[n]}) for n in tests]
    outcomes = project.land_as_batch(*trees)
    assert [(o["outcome"], o["failures"]) for o in outcomes] == [
        ("landed", []),
        ("blamed", ["b.test.js"]),
        ("landed", []),
    ]
    assert project.gate.full_runs == 2


@pytest.mark.slow
def test_the_example_task_runs_under_a_slot(sandbox):
    tasks = find_block("test-cap.md", "python", "# tasks.py")
    repo = sandbox.create_project(
        {"tasks.py": tasks, "Makefile": "test:\n\t@echo $$BATTEN_TEST_SLOT\n"}
    )
    assert repo.run_inv("test").stdout == "1\n"


@pytest.mark.slow
def test_the_hook_can_be_tried_manually(sandbox):
    command = find_block("agents.md", "sh", "ready-guard")
    assert (
        '"deny"'
        in sandbox.create_project().start_process("sh", "-c", command).expect_exit(0).stdout
    )


@pytest.mark.slow
def test_the_example_mutant_is_caught(sandbox):
    auth = "def is_valid(token, now):\n    if token.expires <= now:\n        return False\n"
    test = "from src.app.auth import *\nclass Old: expires = 0\n"
    test += "def test_expiry(): assert is_valid(Old, 1) is False\n"
    files = {"src/app/auth.py": auth, "tests/test_auth.py": test, "conftest.py": ""}
    repo = sandbox.create_project(
        {**files, "batten.toml": find_block("mutants.md", "toml", "[[mutant]]")}
    )
    stderr = (
        repo.start_process("sh", "-ec", find_block("mutants.md", "sh", "inv mutants"))
        .expect_exit(0)
        .stderr
    )
    assert stderr.count("Caught 1 of 1") == 2


def test_this_projects_own_copy_of_the_precondition_is_current():
    assert find_stale_precondition(ROOT) == []
