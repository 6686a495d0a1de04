import pytest

from batten_invoke.gate.steps import get_file_selector

pytestmark = pytest.mark.slow

COLLECTING_CONFTEST = """\
import pytest
class Item(pytest.Item):
    def runtest(self): assert self.path.read_text() == "good"
class File(pytest.File):
    def collect(self): yield Item.from_parent(self, name="")
def pytest_collect_file(file_path, parent):
    return File.from_parent(parent, path=file_path) if not file_path.suffix else None
"""


def test_a_data_file_that_pytest_collects_is_timed_and_selected(runner):
    runner.load_project("pytest")
    runner.write_files({"tests/data/conftest.py": COLLECTING_CONFTEST, "tests/data/a/b": "good"})
    assert "tests/data/a/b" in runner.run_session("pytest").durations
    runner.write_files({"tests/data/a/b": "bad"})
    for test_id in ("tests/data/a/b", "tests/data/a/b::"):
        probe = runner.run_session("pytest", [test_id])
        assert (probe.report.failures, probe.whole_suite_runs) == (("tests/data/a/b::",), 0)


@pytest.mark.parametrize("name", ["pytest", "unittest", "django", "jest", "vitest", "node"])
def test_each_file_is_timed_under_an_id_that_a_probe_can_select(runner, name):
    project = runner.load_project(name)
    durations, file = (
        runner.run_session(project.command).durations,
        get_file_selector(project.failing_id),
    )
    assert len(durations) == 2 and durations[file] > 0
    runner.write_files(project.failing_files)
    probe = runner.run_session(project.command, [file])
    assert (probe.report.failures, probe.whole_suite_runs) == ((project.failing_id,), 0)
