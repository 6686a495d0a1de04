"""Verdicts, probes, the gate's environment and its log."""

import shlex
import sys
import threading
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import pytest

from batten_invoke import filesystem
from batten_invoke.checkouts import run_logs, teardown_worker
from batten_invoke.checkouts.allocation import MAX_IDLE_COPIES, WorkingCopyPool
from batten_invoke.config import LockConfig
from batten_invoke.gate.runner import SlotTimeoutError, Verdict
from batten_invoke.gate.test_runners.session import MAX_FAILURES
from batten_invoke.isolation.environment import capture_environment
from batten_invoke.process import MAX_LOG_BYTES
from tests.checkouts.checkout_fixture import (
    CheckoutFixture,
    build_policy,
    build_wait_command,
    read_checkouts,
    read_lines,
    read_output,
)
from tests.sandbox import wait_until

pytestmark = pytest.mark.slow

REPORT_FAILURE = 'echo a::one > "$BATTEN_FAILURES"'
REPLACE_WITH_FIFO = 'rm "$BATTEN_FAILURES"; mkfifo "$BATTEN_FAILURES"'


@pytest.mark.parametrize(
    ("gate", "options", "verdict", "reason", "failures"),
    [
        (REPORT_FAILURE, {}, Verdict.PASSED, "", ()),
        (f"{REPORT_FAILURE}; exit 3", {}, Verdict.FAILED, "exit status 3", ("a::one",)),
        ("kill -9 $$", {}, Verdict.FAILED, "killed by signal 9", ()),
        (f"{REPORT_FAILURE}; exit 75", {}, Verdict.NONE, "exit status 75", ()),
        (f"{REPORT_FAILURE}; sleep 60", {"timeout": 1}, Verdict.FAILED, "timed out after 1s", ()),
        ("true", {"setup": "exit 2"}, Verdict.FAILED, "setup: exit status 2", ()),
        ("true", {"setup": "exit 75"}, Verdict.NONE, "setup: exit status 75", ()),
        (f"{REPLACE_WITH_FIFO}; false", {}, Verdict.FAILED, "exit status 1", ()),
        ('rm -rf "$PWD"', {}, Verdict.PASSED, "", ()),
    ],
)
def test_the_verdict_follows_the_exit_status(host, gate, options, verdict, reason, failures):
    result = host.run_gate(build_policy(gate, **options))

    assert (result.verdict, result.reason, result.failures) == (verdict, reason, failures)
    assert read_checkouts(host.repo) == []


def test_an_oversized_failure_file_is_truncated_to_whole_test_ids(host):
    result = host.run_gate(build_policy('seq -f "t%0400g" 5000 > "$BATTEN_FAILURES"; false'))

    assert 0 < len(result.failures) <= MAX_FAILURES
    assert {len(test_id) for test_id in result.failures} == {401}


def test_only_a_probe_gets_selected_test_ids(host, monkeypatch):
    monkeypatch.setenv("BATTEN_FOCUS", "/the/callers")
    test_ids = ("a::one[$x]", "b::two words")
    print_ids = 'cat "${BATTEN_FOCUS:-/dev/null}"'
    policy = build_policy(
        f"echo gate; {print_ids}", probe=f"echo probe; {print_ids}", pass_env=("BATTEN_*",)
    )

    assert read_output(host.run_gate(policy, test_ids=test_ids)) == ["probe", *test_ids]
    assert read_output(host.run_gate(build_policy(print_ids), test_ids=test_ids)) == [*test_ids]
    assert read_output(host.run_gate(policy)) == ["gate"]


def test_a_policy_change_must_pass_both_gates_each_in_a_clean_working_copy(host):
    old = build_policy("echo old; touch artifact")
    new = build_policy("echo new; test -e artifact")

    result = host.run_gate(old, new)

    assert (result.verdict, read_output(result)) == (Verdict.FAILED, ["old", "new"])
    assert read_output(host.run_gate(old, build_policy(old.land.gate, timeout=9))) == ["old"]


def test_the_gate_gets_only_allowed_and_passed_variables(host, monkeypatch):
    variables = {"PYTEST_ADDOPTS": "-k one", "TOKEN": "t", "AWS_KEY": "k", "LC_TIME": "C"}
    for name, value in variables.items():
        monkeypatch.setenv(name, value)

    output = host.run_passing_gate("env", pass_env=("AWS_*",), ports=("a-b",))

    env = dict(line.split("=", 1) for line in output)
    assert env.keys() & variables.keys() == {"AWS_KEY", "LC_TIME"}
    assert env["BATTEN_CHECKOUT"] == "sluice/try/main/1"
    assert env["BATTEN_TEST_SLOT"] == env["DISCERN_TEST_SLOT"] == "1"
    assert env["BATTEN_PORT_A_B"].isdigit()
    assert len(env["BATTEN_SCRATCH"]) < 70


def test_the_environment_is_the_requests_and_not_the_drivers(host, monkeypatch):
    policy = build_policy(
        'echo "$MODE"; test "${BATTEN_SCRATCH%/*}" = "$TMPDIR"', pass_env=("MODE",)
    )
    monkeypatch.setenv("MODE", "submitter")
    environment = capture_environment(host.repo.path, [policy])
    monkeypatch.setenv("MODE", "driver")
    monkeypatch.setenv("TMPDIR", "/tmp")

    result = host.run_gate(policy, environment=environment)

    assert (result.verdict, read_output(result)) == (Verdict.PASSED, ["submitter"])


def test_a_gate_that_reads_stdin_and_floods_stdout_uses_bounded_memory(host):
    gate = r"cat; printf '\377\376\n'; head -c 100000000 /dev/zero; false"
    tracemalloc.start()
    try:
        result = host.run_gate(build_policy(gate))
        peak_bytes = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()

    assert result.verdict is Verdict.FAILED
    assert peak_bytes < MAX_LOG_BYTES
    Path(result.log).unlink()


@pytest.mark.parametrize("prefix", ["", "env -i"])
def test_a_daemon_does_not_block_the_run_and_is_terminated_by_the_teardown(host, prefix):
    unrelated = host.repo.start_process("env", "-i", "sleep", "60")
    daemon = "import os, time; os.setsid(); print(os.getpid(), flush=True); time.sleep(60)"
    start = f"{prefix} {shlex.quote(sys.executable)} -c '{daemon}' > pid &"

    [pid] = host.run_passing_gate(f"{start} until [ -s pid ]; do sleep 0.02; done; cat pid")

    assert unrelated.popen.poll() is None
    unrelated.popen.kill()
    assert not psutil.pid_exists(int(pid)) or psutil.Process(int(pid)).status() == "zombie"


def test_a_failure_on_a_full_disk_has_no_verdict(host, monkeypatch):
    reports_enospc = build_policy("echo 'write: No space left on device'; false")
    monkeypatch.setattr(filesystem, "_MIN_FREE_BYTES_AFTER_ERROR", 0)
    assert host.run_gate(reports_enospc).verdict is Verdict.FAILED

    monkeypatch.setattr(filesystem, "_MIN_FREE_BYTES_AFTER_ERROR", 2**62)
    assert host.run_gate(reports_enospc).verdict is Verdict.NONE
    assert host.run_gate(build_policy("false")).verdict is Verdict.FAILED

    monkeypatch.setattr(filesystem, "_MIN_FREE_BYTES", 2**62)
    assert host.run_gate(build_policy("false")).verdict is Verdict.NONE


def test_a_stopped_run_has_no_verdict(host):
    stop = threading.Event()

    result = host.run_gate(build_policy("sleep 60"), stop=stop, on_start=lambda log: stop.set())

    assert result.verdict is Verdict.NONE


def test_a_run_without_a_slot_times_out_after_one_ttl(host):
    capped = CheckoutFixture(host.repo, cap=1)

    with capped.semaphore.acquire_slot("another run"), pytest.raises(SlotTimeoutError):
        capped.run_gate(build_policy()._replace(lock=LockConfig(ttl=0.2)))


def test_concurrent_runs_share_nothing_and_the_pool_is_bounded(host, sandbox):
    resources, unblock = sandbox.path / "resources", sandbox.path / "unblock"
    run_count = MAX_IDLE_COPIES + 2
    record = f'echo "$PWD $BATTEN_SCRATCH $BATTEN_PORT_A $BATTEN_PORT_B" >> {resources}'
    policy = build_policy(f"{record}; {build_wait_command(unblock)}", ports=("a", "b"))
    with ThreadPoolExecutor(run_count) as executor:
        for _ in range(run_count):
            executor.submit(host.run_gate, policy)
        wait_until(lambda: len(read_lines(resources)) == run_count)
        unblock.touch()

    assert len(set(resources.read_text().split())) == 4 * run_count
    assert len(list(WorkingCopyPool(host.clone).directory.iterdir())) == MAX_IDLE_COPIES


def test_consecutive_runs_use_one_working_copy(host, monkeypatch):
    monkeypatch.setattr(teardown_worker, "_RETURNING_COPY_TIMEOUT", 60)

    results = [host.run_gate(build_policy("pwd"), wait=False) for _ in range(5)]
    host.wait_for_teardowns()

    assert len({read_output(result)[0] for result in results}) == 1


def test_old_logs_are_pruned_except_recent_failures(host, monkeypatch):
    monkeypatch.setattr(run_logs, "MAX_PASSED_LOGS", 2)
    monkeypatch.setattr(run_logs, "MAX_TOTAL_BYTES", 10_000)
    monkeypatch.setattr(run_logs, "PROTECTED_LOG_COUNT", 2)
    failed = [host.run_gate(build_policy("head -c 20000 /dev/zero; false")).log for _ in range(3)]
    passed = [host.run_gate(build_policy()).log for _ in range(4)]

    remaining = run_logs.get_log_directory(host.clone).glob("*.log")
    assert set(map(str, remaining)) == {*failed[1:], *passed[2:]}
