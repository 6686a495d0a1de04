import json
import os
import signal

import pytest

from tests.sandbox import render_toml, wait_until, write_script
from tests.slots.slot_fixture import WAIT_MESSAGE, create_semaphore, has_exited

pytestmark = pytest.mark.slow

PRINT_MARKERS = ["sh", "-c", "echo $BATTEN_TEST_SLOT $DISCERN_TEST_SLOT"]

# Prints each signal that it gets, and exits at SIGUSR1.
SIGNAL_PRINTER = """
import os, signal, sys
signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
print(os.getpid(), file=sys.stderr, flush=True)
while (number := signal.sigwait(signal.valid_signals())) != signal.SIGUSR1:
    print(signal.Signals(number).name, flush=True)
"""


def test_the_command_gets_the_environment_the_streams_and_other_descriptors(repo):
    inner = 'read line; echo "$line $ODD"; echo err >&2; echo three >&3'
    script = f"echo in | inv queue sh -c '{inner}' 3>three"
    result = repo.start_process("sh", "-c", script, env={"ODD": "a  b"}).expect_exit(0)
    assert (result.stdout, result.stderr) == ("in a  b\n", "err\n")
    assert (repo.path / "three").read_text() == "three\n"


def test_there_is_no_shell(repo):
    assert repo.run_inv("queue", "echo", "$HOME", "*", ";", "a").stdout == "$HOME * ; a\n"


@pytest.mark.parametrize(
    ("command", "status"),
    [("exit 7", 7), ("exit 255", 255), *((f"kill -{n} $$", -n) for n in (2, 9, 11, 13, 15))],
)
def test_the_exit_status_or_the_fatal_signal_is_mirrored(repo, command, status):
    assert repo.run_inv("queue", "sh", "-c", command, status=status).stderr == ""


@pytest.mark.parametrize("command", ["no-such-command", "./batten.toml", "/", ""])
def test_a_command_that_cannot_start_gives_127(repo, command):
    failed = repo.run_inv("queue", command, status=127)
    assert failed.stdout == ""
    assert failed.stderr.startswith(f"Cannot start {command!r}")


@pytest.mark.parametrize("arguments", [[], ["--"]])
def test_a_missing_command_prints_the_usage(repo, arguments):
    assert "inv queue pytest -x" in repo.run_inv("queue", *arguments, status=2).stderr


@pytest.mark.parametrize(
    "config", [None, "", render_toml(queue={"cap": 0}), render_toml(land={"typo": 1})]
)
def test_with_no_cap_the_command_runs_immediately_and_silently(repo, config):
    repo.write_files({"batten.toml": config})
    result = repo.run_inv("queue", *PRINT_MARKERS)
    assert (result.stdout, result.stderr) == ("1 1\n", "")
    assert not create_semaphore(repo).directory.exists()


def test_outside_a_repository_the_command_runs_silently(repo):
    repo.write_files({"batten.toml": None})
    (repo.path / ".git").rename(repo.path / "renamed")
    assert repo.run_inv("queue", "true").stderr == ""


@pytest.mark.parametrize("broken", [".git/HEAD", ".git/batten", ".git/batten/slots/0.lock/x"])
def test_an_unusable_git_directory_or_slot_file_warns_once_and_runs_uncapped(repo, broken):
    repo.write_files({broken: "junk"})
    result = repo.run_inv("queue", "inv", "queue", *PRINT_MARKERS)
    assert result.stdout == "1 1\n"
    assert result.stderr.count("running uncapped") == 1


@pytest.mark.parametrize(
    ("config", "env", "expected"),
    [
        (render_toml(queue={"capp": 1}), {}, "Did you mean queue.cap?"),
        (render_toml(queue={"cap": 1}), {"BATTEN_TEST_CAP": "-1"}, "BATTEN_TEST_CAP must be"),
    ],
)
def test_a_bad_cap_is_refused_and_nothing_runs(repo, config, env, expected):
    repo.write_files({"batten.toml": config})
    refused = repo.run_inv("queue", "echo", "ran", status=2, env=env)
    assert expected in refused.stderr
    assert refused.stdout == ""


@pytest.mark.parametrize("cap", ["0", "2"])
def test_the_environment_overrides_the_cap(repo, runs, cap):
    runs.start_holder(repo)
    assert repo.run_inv("queue", "true", env={"BATTEN_TEST_CAP": cap}).stderr == ""


@pytest.mark.parametrize("marker", ["BATTEN_TEST_SLOT", "DISCERN_TEST_SLOT"])
def test_under_either_marker_nothing_is_acquired_or_logged(repo, marker):
    assert len(repo.run_inv("queue", *PRINT_MARKERS, env={marker: "0"}).stdout.split()) == 2
    assert not (repo.path / ".git/batten").exists()


def test_an_empty_marker_is_no_marker(repo, runs):
    runs.start_holder(repo)
    runs.assert_waiting(
        repo.start_inv("queue", *runs.create_recording_command("a"), env={"BATTEN_TEST_SLOT": ""}),
        "a",
    )


def test_a_waiter_prints_the_holders_its_position_and_an_estimate_once(repo, runs):
    for label, seconds in (("block", 3600), ("sh", 1830)):
        create_semaphore(repo).usage_log.journal.append_event(
            "complete", command=label, duration_ms=seconds * 1000
        )
    holder = runs.start_holder(repo)
    runs.start_waiter(repo, "first")
    second = runs.start_waiter(repo, "second")
    runs.unblock_command("holder")
    [output] = second.expect_exit(0).stderr.splitlines()
    assert output.startswith(f"{WAIT_MESSAGE} (cap 1): queue position 2, estimated wait 1h30m. ")
    assert f"Held by block in {repo.path} (pid {holder.popen.pid}, " in output


def test_a_run_is_logged_before_its_wait_and_without_arguments(repo, runs):
    runs.start_holder(repo)
    journal = create_semaphore(repo).usage_log.journal
    waiter = repo.start_inv("queue", "/bin/echo", "--token=hunter2").wait_for_stderr(WAIT_MESSAGE)
    assert [event["command"] for event in journal.read_events("begin", "complete")] == [
        "block",
        "echo",
    ]
    runs.unblock_command("holder")
    waiter.expect_exit(0)
    [completion] = [
        event for event in journal.read_events("complete") if event["command"] == "echo"
    ]
    assert 0 < completion["waited_ms"] <= completion["duration_ms"]
    assert "hunter2" not in journal.path.read_text()


def test_a_usage_log_that_would_block_does_not_block_the_run(repo):
    (repo.path / ".git/batten").mkdir()
    os.mkfifo(create_semaphore(repo).usage_log.journal.path)
    assert repo.run_inv("queue", "true").stderr == ""


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_while_waiting_exits_without_a_traceback(repo, runs, number):
    runs.start_holder(repo)
    waiter = runs.start_waiter(repo, "waiter").send_signal(number).expect_exit(-number)
    assert len(waiter.stderr.splitlines()) == 1
    assert len(create_semaphore(repo).usage_log.journal.read_events("complete")) == 1


def write_process_tree_script(runs, trap=""):
    """Write a script with four children: plain, orphaned, with no environment, in a new session."""
    child, orphan, no_env, detached = (
        runs.create_blocking_script(name) for name in ("child", "orphan", "no_env", "detached")
    )
    setsid = "python -c 'import os, sys; os.setsid(); os.execv(sys.argv[1], sys.argv[1:])'"
    text = f"{trap}\n{child} &\n({orphan} &)\n(env -i {no_env}; :) &\n{setsid} {detached} &\nwait"
    return write_script(runs.directory / "process-tree", text)


def wait_for_pids(runs):
    return [runs.wait_for_start(name) for name in ("child", "orphan", "no_env", "detached")]


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP])
def test_a_signal_is_forwarded_and_then_the_whole_tree_is_terminated(repo, runs, number):
    wrapper = repo.start_inv(
        "queue", write_process_tree_script(runs, f"trap 'exit 42' {number.value}")
    )
    pids = wait_for_pids(runs)
    wrapper.send_signal(number).expect_exit(42)
    assert all(map(has_exited, pids))


def test_a_command_that_ignores_sigterm_is_killed_after_the_grace_period(repo, runs):
    wrapper = repo.start_inv("queue", write_process_tree_script(runs, "trap '' TERM"))
    pids = wait_for_pids(runs)
    wrapper.send_signal(signal.SIGTERM).expect_exit(-signal.SIGKILL)
    assert all(map(has_exited, pids))


def test_a_signal_to_the_whole_group_reaches_the_command_once(repo):
    wrapper = repo.start_inv("queue", "python", "-c", SIGNAL_PRINTER).wait_for_stderr("\n")
    os.killpg(wrapper.popen.pid, signal.SIGINT)
    wait_until(lambda: wrapper.stdout)
    wrapper.send_signal(signal.SIGQUIT)  # Forwarded only after SIGINT has been handled.
    wait_until(lambda: "SIGQUIT" in wrapper.stdout)
    os.kill(int(wrapper.stderr), signal.SIGUSR1)
    assert wrapper.expect_exit(0).stdout.split() == ["SIGINT", "SIGQUIT"]


def test_a_signal_that_the_caller_ignores_stays_ignored(repo):
    command = ["nohup", "inv", "queue", "sh", "-c", "kill -HUP $$ $PPID; echo alive"]
    assert repo.start_process(*command).expect_exit(0).stdout == "alive\n"


@pytest.mark.parametrize("trap", ["", "trap '' TERM"])
def test_after_sigkill_the_command_is_terminated_before_the_slot_is_released(repo, runs, trap):
    wrapper = repo.start_inv("queue", write_process_tree_script(runs, trap))
    pids = wait_for_pids(runs)
    wrapper.send_signal(signal.SIGKILL).expect_exit(-9)
    with create_semaphore(repo).acquire_slot("next", timeout=20):
        assert all(map(has_exited, pids))


def test_a_daemon_keeps_running_and_holds_no_slot(repo, runs):
    daemon = runs.create_blocking_script("daemon")
    repo.run_inv("queue", "sh", "-c", f"{daemon} &")
    assert repo.run_inv("queue", "true").stderr == ""
    assert not has_exited(runs.wait_for_start("daemon"))


def test_a_driver_started_by_the_command_is_not_part_of_its_tree(repo, runs):
    code = (
        "import os, subprocess, sys\n"
        "env = {name: value for name, value in os.environ.items() if 'TEST_SLOT' not in name}\n"
        "subprocess.run(sys.argv[1:], env=env, start_new_session=True)"
    )
    wrapper = repo.start_inv("queue", "python", "-c", code, *runs.create_blocking_command("driver"))
    driver = runs.wait_for_start("driver")
    wrapper.send_signal(signal.SIGTERM).expect_exit(-signal.SIGTERM)
    assert not has_exited(driver)


def test_the_wrapper_loads_no_heavy_library(repo):
    code = (
        "import atexit, json, sys, invoke.main\n"
        "atexit.register(lambda: print(json.dumps(list(sys.modules))))\n"
        "invoke.main.program.run('inv queue true')"
    )
    loaded = set(json.loads(repo.start_process("python", "-c", code).expect_exit(0).stdout))
    assert "portalocker" in loaded
    assert not loaded & {"git", "httpx", "http.client", "psutil", "rich", "msgspec", "filelock"}
