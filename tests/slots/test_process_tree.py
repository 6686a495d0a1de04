"""Which processes a slot covers when the environment does not say."""

import os
import shlex
import subprocess

import pytest

from batten_invoke.slots.process_tree import get_pid_namespace, is_covered_by
from batten_invoke.slots.wait_queue import WaiterMetadata
from tests.sandbox import wait_until
from tests.slots.slot_fixture import WAIT_MESSAGE, WITHOUT_MARKERS, create_semaphore

# HOME and PYTHONPATH keep pytest inside the sandbox. Every other variable is filtered.
TOX_FILES = {
    "tox.ini": "[tox]\nno_package = true\n[testenv]\npass_env = HOME, PYTHONPATH\n"
    "list_dependencies_command = python --version\n"  # In CI, tox would run pip for that.
    "allowlist_externals = pytest\ncommands = pytest -q\nset_env = VIRTUALENV_NO_SEED = 1\n",
    "test_a.py": "import os\ndef test_a(): assert 'FILTERED' not in os.environ\n",
    ".gitignore": ".tox\n__pycache__\n",
}
MACHINE_QUEUE = {"cap": 1, "scope": "machine"}


@pytest.mark.slow
def test_tox_runs_in_the_slot_of_the_wrapper(sandbox):
    repo = sandbox.create_project(TOX_FILES, remote=False, queue=MACHINE_QUEUE)
    wrapper = repo.start_inv("queue", "tox", env={"FILTERED": "1"})
    wait_until(lambda: WAIT_MESSAGE in wrapper.stderr or wrapper.popen.poll() is not None)
    assert WAIT_MESSAGE not in wrapper.stderr
    assert "1 passed" in wrapper.expect_exit(0).stdout


@pytest.mark.slow
def test_tox_runs_in_the_slot_of_the_gate(sandbox):
    land = {"gate": "tox", "timeout": 60}
    repo = sandbox.create_project(TOX_FILES, land=land, queue=MACHINE_QUEUE)
    branch = repo.add_worktree("feature", {"new": ""})
    client = branch.start_inv("land")

    def is_pytest_waiting():
        return any(WAIT_MESSAGE in log.read_text() for log in repo.path.glob(".git/**/logs/*.log"))

    wait_until(lambda: is_pytest_waiting() or client.popen.poll() is not None)
    assert not is_pytest_waiting()
    client.expect_exit(0)
    assert sandbox.origin.get_sha("main") == branch.get_sha()


@pytest.mark.slow
@pytest.mark.parametrize(
    "holder",
    [
        ["inv", "queue"],
        ["python", "gate.py"],
        [
            "python",
            "-c",
            "import batten_invoke, subprocess, sys\n"
            "with batten_invoke.slot(): subprocess.run(sys.argv[1:], start_new_session=True)",
        ],
    ],
    ids=["wrapper", "gate", "slot"],
)
def test_a_descendant_without_the_marker_is_covered_and_other_runs_wait(repo, runs, holder):
    nested = [*WITHOUT_MARKERS, "inv", "queue", *runs.create_blocking_command("nested")]
    outer = repo.start_process(*holder, *nested)
    runs.wait_for_start("nested")
    unrelated = runs.start_waiter(repo, "unrelated")
    runs.unblock_command("nested")
    outer.expect_exit(0)
    unrelated.expect_exit(0)


@pytest.mark.slow
def test_a_run_in_the_same_session_as_the_holder_waits(repo, runs):
    holder, trigger = map(runs.create_blocking_script, ("holder", "trigger"))
    sibling = shlex.join(runs.create_recording_command("sibling"))
    shell = repo.start_process("sh", "-c", f"inv queue {holder} & {trigger}; inv queue {sibling}")
    runs.wait_for_start("holder")
    runs.unblock_command("trigger")
    runs.assert_waiting(shell, "sibling")


@pytest.mark.slow
def test_a_child_that_started_before_the_slot_was_acquired_waits(repo, runs):
    trigger, holder = map(runs.create_blocking_script, ("trigger", "holder"))
    earlier = f"{trigger}; inv queue {shlex.join(runs.create_recording_command('earlier'))}"
    code = (
        f"import batten_invoke, subprocess\nsubprocess.Popen({earlier!r}, shell=True)\n"
        f"with batten_invoke.slot(): subprocess.run({holder!r}, shell=True)"
    )
    parent = repo.start_process("python", "-c", code)
    runs.wait_for_start("holder")
    runs.unblock_command("trigger")
    runs.assert_waiting(parent, "earlier")


@pytest.mark.slow
def test_a_child_of_the_driver_other_than_the_gate_waits(repo, runs):
    with (
        create_semaphore(repo).acquire_slot("gate", gate=True) as slot,
        subprocess.Popen(["cat"], stdin=subprocess.PIPE, start_new_session=True) as gate,
    ):
        slot.register_process(gate.pid)
        runs.start_waiter(repo, "teardown")


def test_the_same_pid_in_another_namespace_covers_nothing():
    holder = WaiterMetadata(root_pid=os.getppid(), pid_namespace=get_pid_namespace())
    assert is_covered_by(holder)
    assert not is_covered_by(holder._replace(pid_namespace=holder.pid_namespace + 1))
