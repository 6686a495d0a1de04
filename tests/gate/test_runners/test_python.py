import glob
import os
import re
import shutil
import sys

import pytest

from tests.gate.test_runners.runner_fixture import PROJECTS
from tests.tools import require_tool

pytestmark = pytest.mark.slow

NOXFILE = """
import nox
@nox.session(venv_backend="none")
def tests(session): session.run("pytest")
"""
TOX_INI = """
[tox]
no_package = true
[testenv]
list_dependencies_command = python --version
allowlist_externals = *
set_env = PYTHONPATH = kept
pass_env = RAN, PYTEST_*
commands = {} -m pytest
"""
UNITTEST_SUITE = """
import doctest, unittest
class Broken(unittest.TestCase):
    @classmethod
    def setUpClass(cls): raise OSError
    def test_a(self): pass
class Cases(unittest.TestCase):
    def test_sub(self):
        for value in ("a b", "c"):
            with self.subTest(value): self.fail()
    def test_sub_passes(self): print("unselected")
    @unittest.expectedFailure
    def test_unexpected(self): pass
def load_tests(loader, tests, pattern):
    tests.addTests(doctest.DocTestSuite("library"))
    return tests
"""


@pytest.mark.parametrize(
    ("command", "launcher"),
    [
        ("uv run --no-project python -m pytest -x tests", "uv run --no-project python -m pytest "),
        ("nox -s tests", ""),
        ("tox -e py", ""),
        ("PYTHONPATH=src pytest", "PYTHONPATH=src pytest "),
        ("cd tests && pytest -p xdist -n 2", "(cd tests && pytest "),
    ],
)
def test_pytest_is_probed_without_our_package(runner, command, launcher):
    project = runner.load_project("pytest")
    tox_ini = TOX_INI.format(shutil.which("python"))
    runner.write_files({**project.failing_files, "noxfile.py": NOXFILE, "tox.ini": tox_ini})
    variables = {"VIRTUALENV_NO_SEED": "1", "VIRTUALENV_PIP": "none"}
    full = runner.run_session(command, **variables)
    assert full.report.failures == (project.failing_id,)
    assert full.report.rerun_command.startswith(launcher)
    runner.write_files({"tests/test_a.py": project.files["tests/test_a.py"]})
    probe = runner.run_session(command, full.report.failures, **variables)
    assert (probe.exit_status, probe.whole_suite_runs, probe.report.is_conclusive) == (0, 0, True)


def test_the_installed_plugin_and_the_hook_work_together(runner):
    project = runner.load_project("pytest")
    runner.write_files(project.failing_files)
    command = f"{sys.executable} -m pytest -p batten_invoke.pytest_plugin -p xdist -n 1"
    source = os.path.dirname(sys.modules["batten_invoke"].__path__[0])
    probe = runner.run_session(command, [project.failing_id], PYTHONPATH=source)
    assert (probe.report.failures, probe.whole_suite_runs) == ((project.failing_id,), 0)
    assert "4711" in probe.report.excerpt


def test_pytest_7_names_and_sets_up_the_tests_of_a_package(runner):
    runner.write_files(
        {
            "tests/__init__.py": "",
            "tests/sub/__init__.py": "import os\ndef setup_module(): os.environ['READY'] = '1'",
            "tests/sub/test_a.py": "import os\ndef test_bad(): assert not os.getenv('READY')",
        }
    )
    path, failures = str(require_tool("pytest7")), ("tests/sub/test_a.py::test_bad",)
    for selected_ids in ((), failures):
        result = runner.run_session("python -m pytest", selected_ids, PYTHONPATH=path)
        assert "pytest-7." in result.output
        assert result.report.failures == failures


def test_a_probe_formats_only_the_tracebacks_that_its_excerpt_shows(runner):
    suite = "import pytest\n@pytest.mark.parametrize('n', range(5))\ndef test_n(n): assert n < 0"
    runner.write_files({"test_a.py": suite})
    full, probe = runner.run_session("pytest"), runner.run_session("pytest", ["test_a.py"])
    assert probe.report == full.report
    native_header = "Traceback (most recent call last)"
    assert (full.output.count(native_header), probe.output.count(native_header)) == (0, 2)


def test_a_test_that_its_file_lacks_is_absent_but_a_deselected_one_is_not(runner):
    project = runner.load_project("pytest")
    assert runner.run_session("pytest", ["tests/test_a.py::test_new"]).report.is_conclusive
    command = "pytest --ignore tests/test_a.py"
    assert not runner.run_session(command, [project.failing_id]).report.is_conclusive


@pytest.mark.parametrize("name", ["pytest", "unittest"])
def test_a_run_that_a_test_starts_is_neither_filtered_nor_recorded(runner, name):
    project = runner.load_project(name)
    outer = (
        "import subprocess, unittest\nclass Outer(unittest.TestCase):\n    def test_it(self):\n"
        f"        assert subprocess.run({project.command!r}, shell=True, cwd='inner').returncode"
    )
    inner = {
        f"inner/{path}": text for path, text in (project.files | project.failing_files).items()
    }
    runner.write_files({**inner, "tests/test_outer.py": outer})
    test_id = {
        "pytest": "tests/test_outer.py::Outer::test_it",
        "unittest": "[unittest] tests/test_outer.py > Outer.test_it",
    }[name]
    probe = runner.run_session(f"{project.command}; false", [test_id])
    assert (probe.report.failures, probe.report.has_passed_selection) == ((), True)


def test_every_kind_of_unittest_failure_is_named_and_probed(runner):
    runner.write_files(
        {
            "tests/test_a.py": UNITTEST_SUITE,
            "tests/test_b.py": "import missing",
            "library.py": "def add():\n    '''\n    >>> 1\n    2\n    '''",
        }
    )
    command = "python3 -m unittest discover -s tests"
    failures = runner.run_session(command).report.failures
    assert sorted(failures) == [
        "[unittest] tests/test_a.py > Broken",
        "[unittest] tests/test_a.py > Cases.test_sub",
        "[unittest] tests/test_a.py > Cases.test_unexpected",
        "[unittest] tests/test_a.py > library.add",
        "[unittest] tests/test_b.py",
    ]
    probe = runner.run_session(f"{command} --failfast", failures)
    assert probe.report.failures == failures
    assert "unselected" not in probe.output
    rerun = runner.run_session(command, ["[unittest] tests/test_a.py > Cases.test_sub"])
    assert "failures=2" in runner.run_command(rerun.report.rerun_command)[1]


def test_django_is_probed_with_parallel_workers(runner):
    project = runner.load_project("django")
    runner.write_files({**project.failing_files, **project.new_files})
    # Without tblib, Django's workers cannot report a traceback.
    unexpected = "from django.test import TestCase\nimport unittest\nclass Values(TestCase):\n"
    unexpected += "    @unittest.expectedFailure\n    def test_value(self): pass"
    runner.write_files({"tests/test_a.py": unexpected, "tests/test_new.py": unexpected})
    test_ids = [project.failing_id, project.new_id]
    probe = runner.run_session(f"{project.command} --parallel 2", test_ids)
    assert (sorted(probe.report.failures), probe.whole_suite_runs) == (test_ids, 0)


def test_the_projects_own_sitecustomize_still_runs(runner):
    runner.write_files({"site/sitecustomize.py": "print('customized')"})
    code = "import sys; print([entry for entry in sys.path if 'test-session' in entry])"
    result = runner.run_session(f'python3 -c "{code}"', PYTHONPATH="site")
    assert result.output == "customized\n[]\n"


# Those that pyenv has installed, if any.
@pytest.mark.parametrize(
    "python", sorted(glob.glob(os.path.expanduser("~/.pyenv/versions/*/bin/python")))
)
def test_every_python_keeps_its_exit_status(runner, python):
    project = PROJECTS["unittest"]
    runner.write_files(project.files)
    command = f"{python} -m unittest discover"
    assert runner.run_session(command, [project.new_id]).exit_status == 0
    runner.write_files(project.failing_files)
    full = runner.run_session(command)
    assert full.exit_status == 1
    is_supported = not re.search(r"versions/(2|3\.[0-7])\.", python)
    assert full.report.failures == ((project.failing_id,) if is_supported else ())
    assert "sitecustomize" not in full.output
