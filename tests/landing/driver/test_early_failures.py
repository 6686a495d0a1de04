"""A real driver whose history says that the gate is slow, mostly with real test runners."""

import json

import pytest

from batten_invoke.events import Journal
from batten_invoke.gate.runner import RunResult, Verdict
from batten_invoke.gate.suite_history import TestHistory
from batten_invoke.git.cli import GitError
from batten_invoke.landing.candidates.builder import CandidateBuilder
from batten_invoke.landing.journal_events import RunFinished, RunStarted
from tests.landing.driver_fixture import DriverFixture
from tests.tools import require_tool

pytestmark = pytest.mark.slow

PYTHON_TEST = """\
import unittest, {0}
class Test(unittest.TestCase):
    def test_value(self): self.assertEqual({0}.VALUE, 1)
"""
# The last file never ends if `alpha` is broken, so only a run that is stopped can go on.
BLOCKING_PYTHON_FILES = {
    "alpha.py": "VALUE = 1",
    "test_a.py": PYTHON_TEST.format("alpha"),
    "test_z.py": "import signal, unittest, alpha\nclass Test(unittest.TestCase):\n"
    "    def test_wait(self): alpha.VALUE == 1 or signal.pause()\n",
}
VITEST_HEADER = "import { expect, it } from 'vitest'; import { VALUE } from './alpha.js';\n"
BLOCKING_VITEST_FILES = {
    "package.json": json.dumps({"type": "module"}),
    "alpha.js": "export const VALUE = 1",
    # vitest starts with the largest file.
    "a.test.js": f"{VITEST_HEADER}it('value', () => expect(VALUE).toBe(1)); //{' ' * 100}",
    "z.test.js": f"{VITEST_HEADER}it('wait', () => VALUE == 1 || new Promise(() => {{}}), 1e9);",
}


def record_slow_gate(repo):
    journal = Journal.in_directory(repo.path / ".git/batten")
    for _ in range(2):
        event = RunFinished("main", "", False, "green", 600, False, step_seconds={"gate": 600})
        journal.append_event(event)
    return journal


@pytest.mark.parametrize("runner", ["pytest", "unittest", "vitest"])
def test_a_run_is_stopped_at_its_first_failure(sandbox, runner):
    files, gate = BLOCKING_PYTHON_FILES, f"python -m {runner}"
    change = {"alpha.py": "VALUE = 22"}
    if runner == "vitest":
        vitest = require_tool("node") / "node_modules/.bin/vitest"
        files, gate = BLOCKING_VITEST_FILES, f"{vitest} run --no-file-parallelism"
        change = {"alpha.js": "export const VALUE = 22"}
    repo = sandbox.create_project(files, land={"gate": gate})
    record_slow_gate(repo)
    client = repo.add_worktree("bad", change).start_inv("land", "--json").expect_exit(1)
    assert "value" in client.json["failures"][0] and "22" in client.json["tail"]


def test_related_tests_find_two_culprits_before_the_only_full_run(sandbox):
    names = ["alpha", "beta", "gamma", "delta"]
    files = {f"{name}.py": "VALUE = 1" for name in names}
    files |= {f"test_{name}.py": PYTHON_TEST.format(name) for name in names}
    repo = sandbox.create_project(files, land={"gate": "python -m unittest"})
    repo.add_worktree("first", {"first": ""}).run_inv("land")
    journal = record_slow_gate(repo)
    for name, value in zip(names, ["22", "1  # good", "22", "1  # good"], strict=True):
        repo.add_worktree(name, {f"{name}.py": f"VALUE = {value}"})

    options = [word for name in names for word in ("--branch", name)]
    lines = repo.start_inv("land", "--json", *options).expect_exit(1).stdout.splitlines()
    outcomes = {each["branch"]: each["outcome"] for each in map(json.loads, lines)}
    assert outcomes == dict(zip(names, ["blamed", "landed"] * 2, strict=True))
    runs = journal.decode_events(RunStarted)[1:]
    assert runs[0].is_early and [run.change_count for run in runs if not run.is_probe] == [2]


def test_a_change_whose_paths_are_unreadable_is_not_blamed_by_probes_alone(sandbox, monkeypatch):
    driver = DriverFixture(sandbox, {"test_x.py": "old"})
    record_slow_gate(driver.repo)
    TestHistory(driver.trunk.clone.state_directory).record_durations("gate", {"test_x.py": 1}, 0)
    driver.submit_branch("a", files={"test_x.py": "passes only after another file"})
    list_changed_paths = CandidateBuilder.list_changed_paths
    errors = []

    def list_paths_or_fail(*arguments):
        if errors:
            raise errors.pop()
        return list_changed_paths(*arguments)

    def run_gate(request):
        errors.extend([GitError("The object is missing.")] * request.is_early)
        if request.selected_test_ids and request.members:
            return RunResult(Verdict.FAILED, failures=("test_x.py::test",))
        return None

    monkeypatch.setattr(CandidateBuilder, "list_changed_paths", list_paths_or_fail)
    driver.on_run = run_gate
    assert driver.run_driver() == {"a": "landed"}
    assert driver.requests[0].is_early and not errors
