import pytest

from tests.sandbox import Repository

pytestmark = pytest.mark.slow

RECORDING_CONFTEST = """
import os
def pytest_runtest_call(item):
    with open(os.environ["RAN"], "a") as ran:
        print(item.name, file=ran)
"""
SUITE = """
import pytest
def test_good(): pass
def test_bad(): assert False
@pytest.fixture
def broken(): raise OSError
def test_setup(broken): pass
class TestIn:
    @pytest.mark.xdist_group("g")
    @pytest.mark.parametrize("x", ["a b::c", "fine"])
    def test_some(self, x): assert x == "fine"
"""
FAILING_IDS = [
    "pkg/tests/test_a.py::TestIn::test_some[a b::c]",
    "pkg/tests/test_a.py::test_bad",
    "pkg/tests/test_a.py::test_setup",
]
WITH_AND_WITHOUT_XDIST = pytest.mark.parametrize(
    "runner", ["pytest", "pytest -n 2 --dist loadgroup"]
)


class GateRun:
    """Runs `command` as a gate or, with `selected_ids`, as a probe."""

    def __init__(self, repo, command, selected_ids=None, exit_status=1):
        failures, ran, selection = (
            repo.sandbox.make_unique_path(kind) for kind in ("failures", "ran", "focus")
        )
        failures.touch(), ran.touch()
        env = {"BATTEN_FAILURES": str(failures), "RAN": str(ran)}
        if selected_ids is not None:
            selection.write_text("".join(f"{name}\n" for name in selected_ids))
            env["BATTEN_FOCUS"] = str(selection)
        self.process = repo.start_process("sh", "-c", command, env=env).expect_exit(exit_status)
        self.failures = sorted(failures.read_text().splitlines())
        self.ran = sorted(ran.read_text().splitlines())


@pytest.fixture
def repo(sandbox):
    files = {"pkg/tests/conftest.py": RECORDING_CONFTEST, "pkg/tests/test_a.py": SUITE}
    return sandbox.create_project(files, remote=False)


@WITH_AND_WITHOUT_XDIST
def test_a_gate_records_its_failures_and_runs_every_test(repo, runner):
    gate = GateRun(repo, runner)
    assert gate.failures == FAILING_IDS
    assert {"test_good", "test_some[fine]"} < set(gate.ran)


def test_with_x_the_first_failure_is_recorded(repo):
    assert GateRun(repo, "pytest -x").failures == ["pkg/tests/test_a.py::test_bad"]


@WITH_AND_WITHOUT_XDIST
def test_a_probe_runs_exactly_the_selected_tests_even_with_x(repo, runner):
    probe = GateRun(repo, f"{runner} -x", FAILING_IDS)
    assert probe.failures == FAILING_IDS
    assert probe.ran == ["test_bad", "test_some[a b::c]"]


@pytest.mark.parametrize(
    "command", ["cd pkg/tests && pytest", "pytest --rootdir=pkg pkg", "pytest -qc /dev/null pkg"]
)
def test_ids_do_not_depend_on_where_pytest_runs(repo, command):
    assert GateRun(repo, command).failures == FAILING_IDS
    assert GateRun(repo, command, FAILING_IDS[:1]).failures == FAILING_IDS[:1]


def test_ids_are_the_same_in_every_checkout_even_with_a_path_in_them(repo):
    # A short name, since pytest replaces an id that is long.
    text = "import os, pytest\n@pytest.mark.parametrize('p', [os.path.abspath('x')])\n"
    text += "def test_p(p): assert 0"
    repo.commit_files({"pkg/tests/test_a.py": text})
    failed_ids = GateRun(repo, "pytest").failures
    assert failed_ids == ["pkg/tests/test_a.py::test_p[./x]"]
    assert GateRun(repo.add_worktree("fix/a"), "pytest", failed_ids).failures == failed_ids


def test_a_gate_may_run_pytest_twice_on_suites_with_the_same_names(repo):
    repo.write_files({"other/tests/test_a.py": "def test_bad(): assert False"})
    command = "(cd pkg && pytest); first=$?; cd other && pytest && exit $first"
    assert GateRun(repo, command).failures == ["other/tests/test_a.py::test_bad", *FAILING_IDS]
    assert GateRun(repo, command, FAILING_IDS[1:2]).failures == FAILING_IDS[1:2]


@WITH_AND_WITHOUT_XDIST
def test_collection_errors_are_recorded_and_can_be_probed(repo, runner):
    broken = {"pkg/tests/test_b.py": "import missing", "pkg/deep/conftest.py": "import missing"}
    repo.write_files({**broken, "pkg/deep/test_c.py": ""})
    failed_ids = GateRun(repo, f"{runner} || exit 1").failures
    assert {"pkg/deep", "pkg/tests/test_b.py"} <= set(failed_ids)
    selected_ids = ["pkg/deep", FAILING_IDS[1], "pkg/tests/test_b.py"]
    assert GateRun(repo, runner, selected_ids).failures == selected_ids
    repo.write_files({"pkg/tests/test_b.py": "def test_b(): pass", "pkg/deep/conftest.py": ""})
    assert GateRun(repo, runner, selected_ids[::2], exit_status=0).ran == ["test_b"]


@pytest.mark.parametrize("command", ["pytest", "pytest -n 2", "pytest pkg/tests/test_new.py pkg"])
@pytest.mark.parametrize("name", ["pkg/tests/test_a.py::test_new", "pkg/tests/test_new.py::test_x"])
def test_a_selected_test_that_does_not_exist_yet_passes(repo, command, name):
    assert GateRun(repo, command, [name], exit_status=0).ran == []


@pytest.mark.parametrize("command", ["pytest", "pytest -n 2", "pytest pkg/tests/test_*.py other"])
def test_a_probe_imports_no_unrelated_file(repo, command):
    spy = f"open({str(repo.path / 'imported')!r}, 'w')"
    repo.write_files(
        {"pkg/tests/test_b.py": spy, "other/sub/conftest.py": spy, "other/test_c.py": spy}
    )
    assert GateRun(repo, command, FAILING_IDS[1:2]).failures == FAILING_IDS[1:2]
    assert not (repo.path / "imported").exists()


def test_a_probe_starts_no_more_workers_than_it_has_tests(repo):
    assert "1 worker [1 item]" in GateRun(repo, "pytest -n 4", FAILING_IDS[:1]).process.stdout


def test_a_coverage_threshold_does_not_fail_a_probe(repo):
    # This is how pytest-cov enforces --cov-fail-under.
    hook = "@pytest.hookimpl(hookwrapper=True)\ndef pytest_runtestloop(session):"
    repo.write_files({"conftest.py": f"import pytest\n{hook} yield; session.testsfailed += 1"})
    assert GateRun(repo, "pytest -k good").failures == []
    assert GateRun(repo, "pytest", ["pkg/tests/test_a.py::test_good"], exit_status=0).ran == [
        "test_good"
    ]


def test_a_test_that_crashes_its_worker_is_recorded(repo):
    repo.write_files({"pkg/tests/test_a.py": "import os\ndef test_crash(): os._exit(1)"})
    assert GateRun(repo, "cd pkg && pytest -n 1").failures == ["pkg/tests/test_a.py::test_crash"]


@WITH_AND_WITHOUT_XDIST
def test_a_nested_pytest_is_neither_filtered_nor_recorded(repo, runner):
    outer = (
        "import subprocess\ndef test_outer():\n"
        "    assert subprocess.run(['pytest', 'pkg/tests/test_a.py']).returncode == 1"
    )
    repo.write_files({"test_outer.py": outer})
    assert GateRun(repo, runner, ["test_outer.py::test_outer"], exit_status=0).failures == []


def test_a_program_that_calls_pytest_twice_is_filtered_both_times(repo):
    probe = GateRun(
        repo, "python -c 'import pytest; pytest.main(); exit(pytest.main())'", FAILING_IDS[1:2]
    )
    assert probe.ran == ["test_bad", "test_bad"]


def test_a_directory_reached_through_a_symlink_gives_the_same_ids(sandbox, repo):
    (sandbox.path / "link").symlink_to(repo.path)
    assert (
        GateRun(Repository(sandbox, sandbox.path / "link"), 'pytest "$PWD/pkg"').failures
        == FAILING_IDS
    )
    assert GateRun(repo, f"pytest {sandbox.path}/link/pkg", FAILING_IDS).failures == FAILING_IDS


def test_an_empty_variable_filters_nothing_and_a_missing_file_is_an_error(repo):
    assert GateRun(repo, "BATTEN_FOCUS= pytest").failures == FAILING_IDS
    assert (
        "Cannot read BATTEN_FOCUS"
        in GateRun(repo, "BATTEN_FOCUS=no pytest", exit_status=4).process.stderr
    )
