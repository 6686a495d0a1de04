import os
import signal

import pytest

import batten_invoke
from tests.slots.slot_fixture import create_semaphore, has_exited

TASKS = """
import batten_invoke, invoke
@invoke.task
def test(c):
    with batten_invoke.slot():
        c.run("inv -c wrapper_tasks queue {}")
"""
NOXFILE = """
import batten_invoke, nox
@nox.session(venv_backend="none")
def test(session):
    with batten_invoke.slot():
        session.run("sh", "-c", "inv -c wrapper_tasks queue {}")
"""


@pytest.mark.slow
@pytest.mark.parametrize(
    ("command", "file", "text"), [("inv test", "tasks.py", TASKS), ("nox", "noxfile.py", NOXFILE)]
)
def test_a_users_task_waits_for_a_slot_that_covers_its_commands(repo, runs, command, file, text):
    runs.start_holder(repo)
    inner = runs.create_blocking_script("inner")
    repo.write_files(
        {"wrapper_tasks.py": "from batten_invoke.tasks import queue", file: text.format(inner)}
    )
    run = runs.assert_waiting(repo.start_process(*command.split()), "inner")
    runs.unblock_command("holder")
    runs.wait_for_start("inner")
    assert [run.label for run in create_semaphore(repo).read_usage().holders] == command.split()[:1]
    runs.unblock_command("inner")
    run.expect_exit(0)


def test_an_error_in_the_block_releases_the_slot_and_unsets_the_variables(repo, monkeypatch):
    monkeypatch.chdir(repo.path)
    with pytest.raises(OSError, match="from the block"), batten_invoke.slot(), batten_invoke.slot():
        assert len(create_semaphore(repo).read_usage().holders) == 1
        raise OSError("from the block")
    assert not [name for name in os.environ if "TEST_SLOT" in name or name == "BATTEN_JOBS"]
    assert repo.run_inv("queue", "true").stderr == ""


def test_importing_the_package_imports_nothing_else(repo):
    code = "import sys; old = set(sys.modules); import batten_invoke; print(set(sys.modules) - old)"
    assert repo.start_process("python", "-c", code).expect_exit(0).stdout == "{'batten_invoke'}\n"


@pytest.mark.slow
def test_after_sigkill_the_children_are_terminated_before_the_slot_is_released(repo, runs):
    code = "import batten_invoke, subprocess, sys\n"
    code += "with batten_invoke.slot(): subprocess.run(sys.argv[1:])"
    holder = repo.start_process("python", "-c", code, *runs.create_blocking_command("child"))
    child_pid = runs.wait_for_start("child")
    holder.send_signal(signal.SIGKILL).expect_exit(-signal.SIGKILL)
    with create_semaphore(repo).acquire_slot("next", timeout=60):
        assert has_exited(child_pid)


@pytest.mark.slow
def test_a_holder_that_calls_exec_keeps_its_slot(repo, runs):
    code = "import batten_invoke, os, sys\n"
    code += "with batten_invoke.slot(): os.execv(sys.argv[1], sys.argv[1:])"
    holder = repo.start_process("python", "-c", code, *runs.create_blocking_command("holder"))
    runs.wait_for_start("holder")
    waiter = runs.start_waiter(repo, "waiter")
    runs.unblock_command("holder")
    holder.expect_exit(0)
    waiter.expect_exit(0)


def test_the_holder_gains_no_child_process(repo):
    code = "import batten_invoke, psutil\n"
    code += "with batten_invoke.slot(): print(psutil.Process().children())"
    assert repo.start_process("python", "-c", code).expect_exit(0).stdout == "[]\n"
