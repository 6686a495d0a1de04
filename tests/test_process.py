import os
import signal
import subprocess
import threading

import psutil
import pytest

from batten_invoke import process
from batten_invoke.process import run_process, terminate_processes
from tests.sandbox import wait_until
from tests.slots.slot_fixture import GATE_SCRIPT, SlotFixture, create_semaphore, has_exited

IN_NEW_GROUP = "python -c 'import os, sys; os.setpgrp(); os.execv(sys.argv[1], sys.argv[1:])'"


@pytest.fixture
def slots(sandbox):
    return SlotFixture(sandbox)


@pytest.fixture
def log(tmp_path):
    return tmp_path / "log"


@pytest.fixture
def run_shell(tmp_path, log):
    def run_shell(command, **options):
        options = {"cwd": tmp_path, "env": os.environ, "timeout": 60, **options}
        return run_process(["sh", "-c", command], log=log, **options)

    return run_shell


def create_blocking_command(slots, name):
    return " ".join(map(str, slots.create_blocking_command(name)))


def test_output_is_appended_to_a_private_log_and_stdin_is_empty(run_shell, log):
    assert run_shell("cat; printf 'out\\377'").exit_status == 0
    assert run_shell("echo err >&2; exit 3").format_reason() == "exit status 3"
    assert log.read_bytes() == b"out\xfferr\n"
    assert log.stat().st_mode & 0o777 == 0o600


def test_the_log_is_readable_while_the_command_runs(run_shell, log):
    assert run_shell("printf partial; until [ -s log ]; do sleep 0.02; done").exit_status == 0
    assert log.read_text() == "partial"


def test_an_oversized_log_keeps_its_start_and_end(run_shell, log, monkeypatch):
    monkeypatch.setattr(process, "MAX_LOG_BYTES", 400_000)

    run_shell("seq 1000000")

    output = "".join(f"{number}\n" for number in range(1, 1_000_001)).encode()
    start, end = log.read_bytes().split(process.TRUNCATION_MARKER)
    assert log.stat().st_size <= 400_000
    assert start == output[:100_000]
    assert len(end) >= 100_000 and output.endswith(end)


def test_a_fatal_signal_is_distinguished_from_an_exit(run_shell):
    assert run_shell("kill -9 $$").format_reason() == "killed by signal 9"


def test_a_missing_working_directory_raises(run_shell, tmp_path):
    with pytest.raises(FileNotFoundError):
        run_shell("true", cwd=tmp_path / "missing")


def test_a_command_is_terminated_at_its_timeout(run_shell):
    result = run_shell("sleep 60", timeout=0.2)

    assert (result.exit_status, result.timed_out) == (None, True)
    assert result.format_reason() == "timed out after 0.2s"


@pytest.mark.slow
def test_a_stop_terminates_children_that_ignore_sigterm_or_have_their_own_group(run_shell, slots):
    stop = threading.Event()
    first, second = (create_blocking_command(slots, name) for name in "ab")
    threading.Thread(target=lambda: ([*map(slots.wait_for_start, "ab")], stop.set())).start()

    result = run_shell(f"(trap '' TERM; {first}) & {IN_NEW_GROUP} {second} & wait", stop=stop)

    assert result.stopped
    assert all(has_exited(slots.wait_for_start(name)) for name in "ab")


def test_a_daemon_keeps_running_and_holds_no_guarded_descriptor(run_shell, slots):
    reader, writer = os.pipe()
    command = create_blocking_command(slots, "daemon")

    assert run_shell(f"{command} &", guarding=[writer]).exit_status == 0

    os.close(writer)
    os.set_blocking(reader, False)
    assert os.read(reader, 1) == b""
    assert not has_exited(slots.wait_for_start("daemon"))


def test_a_daemons_later_output_is_logged_up_to_a_limit(run_shell, log, tmp_path):
    wait = "until [ -e unblock ]; do sleep 0.02; done"
    run_shell(f"({wait}; echo late && head -c 30000000 /dev/zero && touch survived) &")

    (tmp_path / "unblock").touch()

    wait_until((tmp_path / "survived").exists)
    assert log.read_bytes().startswith(b"late\n")
    assert log.stat().st_size <= 8 * 1024 * 1024


@pytest.mark.slow
@pytest.mark.parametrize("prefix", ["", "trap '' TERM;", IN_NEW_GROUP])
def test_a_killed_callers_command_exits_before_its_slot_is_freed(sandbox, slots, prefix):
    repo = sandbox.create_project({"gate.py": GATE_SCRIPT}, remote=False, queue={"cap": 1})
    command = f"{prefix} {create_blocking_command(slots, 'child')} & wait"
    driver = repo.start_process("python", "gate.py", "sh", "-c", command)
    child_pid = slots.wait_for_start("child")

    os.killpg(driver.popen.pid, signal.SIGKILL)

    with create_semaphore(repo).acquire_slot("next", timeout=20):
        assert has_exited(child_pid)


def test_terminating_a_child_leaves_its_exit_status_for_its_parent():
    with subprocess.Popen(["sleep", "100"]) as child:
        terminate_processes([psutil.Process(child.pid)])
        assert child.poll() == -signal.SIGTERM
