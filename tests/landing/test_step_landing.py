"""`inv land` with [[step]], through a real driver."""

import json
import subprocess

import pytest

from batten_invoke.clone import Clone
from batten_invoke.events import Journal
from batten_invoke.landing.driver.gate_statistics import read_history
from batten_invoke.landing.journal_events import RunFinished
from tests.checkouts.checkout_fixture import read_events, read_lines
from tests.landing.landing_fixture import LandingFixture
from tests.sandbox import wait_until

PASSING_TEST = "def test_passes():\n    pass\n"


@pytest.fixture
def project(sandbox):
    """Unlike the shared fixture, it does not require that one gate ran on each landed SHA."""
    return LandingFixture(sandbox)


def create_repository(project, steps, files):
    tables = (
        "[[step]]\n" + "".join(f"{key} = {json.dumps(value)}\n" for key, value in step.items())
        for step in steps
    )
    project.repo = project.sandbox.create_project({**files, "batten.toml": "".join(tables)})
    return project.repo


@pytest.mark.slow
@pytest.mark.parametrize("lint_index", [0, 1])
def test_a_lint_failure_among_eight_branches_costs_two_runs_of_the_suite(project, lint_index):
    suite_log = project.sandbox.path / "suite"
    steps = [{"name": "test", "command": f"echo >> {suite_log}; pytest -q"}]
    steps.insert(lint_index, {"name": "lint", "command": "FORCE_COLOR=1 ruff check --select F ."})
    repo = create_repository(
        project, steps, {"tasks.py": "from batten_invoke.tasks import *  # noqa\n"}
    )
    sources = [PASSING_TEST] * 8
    sources[5] = f"import os\n{PASSING_TEST}"
    trees = [repo.add_worktree(f"add/{n}", {f"test_{n}.py": s}) for n, s in enumerate(sources)]

    outcomes = project.land_as_batch(*trees)

    blamed = outcomes.pop(5)
    assert [(o["outcome"], o["step"]) for o in outcomes] == [("landed", None)] * 7
    assert (blamed["outcome"], blamed["step"]) == ("blamed", "lint")
    assert "test_5.py:1:8" in blamed["tail"]
    assert "\x1b" not in blamed["tail"]
    rerun = subprocess.run(
        blamed["rerun_command"], shell=True, cwd=trees[5].path, capture_output=True
    )
    assert b"F401" in rerun.stdout
    assert len(read_lines(suite_log)) <= 2
    assert "F401" not in project.upstream.run_git("reflog", "--format=%B", "batten-state/main")


@pytest.mark.slow
def test_a_documentation_change_runs_no_step_and_an_undeclared_input_is_named(project):
    steps = [{"name": n, "command": f"sh {n}/check", "paths": [f"/{n}/"]} for n in ("api", "web")]
    repo = create_repository(project, steps, {"api/check": "", "web/check": "", "shared": ""})
    project.create_branch("first").run_inv("land")

    project.create_branch("readme.md").run_inv("land")

    assert "readme.md" in project.files
    assert [list(event["step_seconds"]) for event in read_events(repo, "verdict")] == [
        ["api", "web"]
    ]
    assert len(read_events(repo, "run")) == 1
    assert [event["cached_steps"] for event in read_events(repo, "cached")] == [["api", "web"]]

    tree = repo.add_worktree("use/shared", {"web/check": "cat shared"})
    landing = tree.run_inv("land", "--json", status=1)

    assert (landing.json["step"], landing.json["rerun_command"]) == ("web", "sh web/check")
    assert "`paths`, which omit shared" in landing.json["notes"][0]
    assert "  cat: shared: No such file" in landing.stderr


@pytest.mark.slow
def test_the_client_shows_the_running_step_and_suggests_verify_if_it_needs_a_checkout(project):
    second = f'{project.gate.command} && test -z "$BATTEN_SCRATCH"'
    steps = [{"name": "first", "command": "true"}, {"name": "second", "command": second}]
    create_repository(project, steps, {})
    project.gate.block_runs()

    landing = project.create_branch("a").start_inv("land", "--json")
    wait_until(lambda: ", step second" in landing.stderr)
    project.gate.unblock_runs()

    assert landing.expect_exit(3).json["code"] == "trunk-failing"
    assert (landing.json["step"], landing.json["rerun_command"]) == ("second", "inv verify")


def test_the_usual_duration_counts_cached_steps_and_ignores_provisional_failures(sandbox):
    clone = Clone.from_directory(sandbox.create_project(remote=False).path)
    journal = Journal.in_directory(clone.data_directory)
    run = ("main", "name", False)
    journal.append_event(RunFinished(*run, "green", 21, False, step_seconds={"a": 1, "b": 20}))
    for _ in range(3):
        journal.append_event(RunFinished(*run, "green", 2, False, "", {"a": 2}, ("b",)))
    journal.append_event(RunFinished(*run, "red", 1, True))
    journal.append_event(RunFinished(*run, "red", 60, False, is_provisional=True))

    history = read_history(journal, "main")

    assert (history.gate_seconds, history.gate_names_failures) == (22, True)
