import pytest

from tests.sandbox import render_toml
from tests.slots.slot_fixture import WAIT_MESSAGE, SlotFixture, create_semaphore

pytestmark = pytest.mark.slow

PRINT_MODULES_TEST = """
import sys
def test_loaded():
    print("loaded:", *sorted(name for name in sys.modules if name.startswith("batten_invoke.")))
"""


@pytest.fixture
def runs(sandbox):
    return SlotFixture(sandbox)


@pytest.fixture
def repo(sandbox, runs):
    command = runs.create_recording_command("test")
    test = f"import subprocess\ndef test_a(): subprocess.run({command!r})"
    return sandbox.create_project({"tests/test_a.py": test}, remote=False, queue={"cap": 1})


@pytest.mark.parametrize(
    "command", ["pytest", "cd tests && python -m pytest -n 2", "cd / && pytest $OLDPWD/tests"]
)
def test_a_bare_pytest_waits_for_one_slot(repo, runs, command):
    runs.start_holder(repo)
    run = runs.assert_waiting(repo.start_process("sh", "-c", command), "test")
    runs.unblock_command("holder")
    run.expect_exit(0)
    events = create_semaphore(repo).usage_log.journal.read_events("begin")
    assert [event["command"] for event in events] == ["block", "pytest"]


def test_the_slot_is_held_while_the_tests_run_and_covers_what_they_start(repo, runs):
    inner = ["inv", "queue", *runs.create_blocking_command("inner")]
    repo.write_files(
        {"tests/test_a.py": f"import subprocess\ndef test_a(): subprocess.run({inner!r})"}
    )
    run = repo.start_process("pytest")
    runs.wait_for_start("inner")
    waiter = runs.start_waiter(repo, "waiter")
    runs.unblock_command("inner")
    run.expect_exit(0)
    assert "Held by pytest" in waiter.expect_exit(0).stderr


def test_under_the_wrapper_pytest_acquires_no_second_slot(repo):
    assert WAIT_MESSAGE not in repo.run_inv("queue", "pytest").stderr


@pytest.mark.parametrize("option", ["--help", "--collect-only", "--version", "--fixtures"])
def test_an_option_that_runs_no_test_does_not_wait(repo, runs, option):
    runs.start_holder(repo)
    assert WAIT_MESSAGE not in repo.start_process("pytest", option).expect_exit(0).stderr


@pytest.mark.parametrize(
    ("prefix", "workers"),
    [("", 2), ("BATTEN_TEST_CAP=9", 1), ("PYTEST_XDIST_AUTO_NUM_WORKERS=3", 3)],
)
def test_n_auto_is_divided_by_the_cap(repo, prefix, workers):
    cores = (
        "import os\ndef pytest_xdist_auto_num_workers():\n"
        "    return int(os.environ.get('PYTEST_XDIST_AUTO_NUM_WORKERS', 8))"
    )
    repo.write_files({"batten.toml": render_toml(queue={"cap": 4}), "conftest.py": cores})
    run = repo.start_process("sh", "-c", f"{prefix} pytest -n auto").expect_exit(0)
    assert f"created: {workers}/{workers} worker" in run.stdout


@pytest.mark.parametrize("config", [None, render_toml(land={"gate": "pytest"}), "not [toml"])
def test_with_no_cap_the_plugin_loads_nothing_and_writes_nothing(repo, config):
    repo.write_files({"batten.toml": config, "tests/test_a.py": PRINT_MODULES_TEST})
    run = repo.start_process("pytest", "-s").expect_exit(0)
    expected = "batten_invoke.pytest_plugin batten_invoke.slots batten_invoke.slots.context"
    assert f"loaded: {expected}\n" in run.stdout
    assert not (repo.path / ".git/batten").exists()


def test_a_bad_cap_is_a_usage_error(repo):
    repo.write_files({"batten.toml": render_toml(queue={"cap": "two"})})
    assert "queue.cap must be" in repo.start_process("pytest").expect_exit(4).stderr


def test_pytest_main_in_a_slot_raises_no_warning(repo):
    code = "import batten_invoke, pytest\nwith batten_invoke.slot(): exit(pytest.main(['-Werror']))"
    assert "warning" not in repo.start_process("python", "-c", code).expect_exit(0).stdout
