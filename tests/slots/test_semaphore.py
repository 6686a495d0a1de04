import shlex
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from batten_invoke.slots import semaphore as semaphore_module
from batten_invoke.slots.semaphore import SlotUnavailableError
from batten_invoke.slots.wait_queue import WAITING_RUN, WaiterMetadata
from tests.sandbox import render_toml, wait_until
from tests.slots.slot_fixture import GATE_SCRIPT, WAIT_MESSAGE, WITHOUT_MARKERS, create_semaphore

pytestmark = pytest.mark.slow


def start_gate(repo, command):
    return repo.start_process("python", "gate.py", *command)


def expect_success(*processes):
    for process in processes:
        process.expect_exit(0)


def test_worktrees_share_the_slots_and_run_in_order_of_arrival(repo, runs):
    other = repo.add_worktree("fix/a")
    holder = runs.start_holder(repo)
    waiters = [runs.start_waiter([repo, other][n % 2], f"w{n}") for n in range(5)]
    runs.unblock_command("holder")
    expect_success(holder, *waiters)
    assert runs.started == ["holder", "w0", "w1", "w2", "w3", "w4"]


def test_a_new_run_does_not_overtake_a_sleeping_waiter(repo):
    semaphore = create_semaphore(repo)
    with semaphore.wait_queue.add_entry(WAITING_RUN, WaiterMetadata()) as entry:
        entry.schedule_poll(50)
        with pytest.raises(SlotUnavailableError), semaphore.acquire_slot("later", timeout=0):
            pass
    with semaphore.acquire_slot("later", timeout=0) as slot:
        assert slot.descriptors


def test_a_cap_of_two_admits_two_and_no_more(repo, runs):
    repo.write_files({"batten.toml": render_toml(queue={"cap": 2})})
    runs.start_holder(repo, "a"), runs.start_holder(repo, "b")
    waiter = runs.start_waiter(repo, "c")
    runs.unblock_command("b")
    waiter.expect_exit(0)


def test_racing_threads_never_exceed_the_cap(repo):
    repo.write_files({"batten.toml": render_toml(queue={"cap": 2})})
    semaphore, running, running_counts = create_semaphore(repo), [], []

    def run_in_slot(number):
        with semaphore.acquire_slot("race", gate=number % 3 == 0, timeout=60):
            running.append(number)
            subprocess.run(["true"])
            running_counts.append(len(running))
            running.remove(number)

    with ThreadPoolExecutor(12) as threads:
        list(threads.map(run_in_slot, range(120)))
    assert (len(running_counts), max(running_counts)) == (120, 2)
    assert [name for name in semaphore.wait_queue.list_names() if name != "gate-went-last"] == []


def test_the_next_waiter_is_notified_without_polling(repo, monkeypatch):
    monkeypatch.setattr(semaphore_module, "_POLL_INTERVAL_PER_POSITION", 50)
    monkeypatch.setattr(semaphore_module, "_MAX_POLL_INTERVAL", 50)
    semaphore, acquired = create_semaphore(repo), threading.Event()

    def is_sleeping():
        entries = semaphore.directory.glob(f"line/*{WAITING_RUN}")
        return any(path.stat().st_mtime > time.time() + 20 for path in entries)

    def wait_for_slot():
        with semaphore.acquire_slot("waiter"):
            acquired.set()

    with semaphore.acquire_slot("holder"):
        threading.Thread(target=wait_for_slot, daemon=True).start()
        wait_until(is_sleeping)
    assert acquired.wait(20)


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGSTOP])
def test_killed_or_suspended_waiters_are_skipped(repo, runs, number):
    runs.start_holder(repo)
    first, second, last = (runs.start_waiter(repo, name) for name in ("first", "second", "last"))
    first.send_signal(number), second.send_signal(number)
    runs.unblock_command("holder")
    wait_until(lambda: "last" in runs.started)
    last.expect_exit(0)
    assert runs.started == ["holder", "last"]


def test_a_resumed_waiter_keeps_its_position(repo, runs):
    runs.start_holder(repo)
    suspended = runs.start_waiter(repo, "suspended").send_signal(signal.SIGSTOP)
    queue = create_semaphore(repo).wait_queue
    [entry] = queue.read_live_entries(WAITING_RUN)
    later = runs.start_waiter(repo, "later")
    wait_until(lambda: not queue.is_responsive(entry))
    suspended.send_signal(signal.SIGCONT)
    wait_until(lambda: queue.is_responsive(entry))
    runs.unblock_command("holder")
    expect_success(suspended, later)
    assert runs.started == ["holder", "suspended", "later"]


def test_gates_go_first_and_alternate_with_waiting_runs(repo, runs):
    runs.start_holder(repo)
    waiters = [runs.start_waiter(repo, name) for name in ("r1", "r2", "r3")]
    gates = [
        runs.assert_waiting(start_gate(repo, runs.create_recording_command(name)), name)
        for name in ("g1", "g2")
    ]
    runs.unblock_command("holder")
    expect_success(*waiters, *gates)
    assert runs.started == ["holder", "g1", "r1", "g2", "r2", "r3"]


def test_a_timeout_or_a_cancellation_removes_the_waiter(repo, runs):
    runs.start_holder(repo)
    semaphore, stop = create_semaphore(repo), threading.Event()
    with (
        pytest.raises(SlotUnavailableError, check=lambda error: error.code == "slot-timeout"),
        semaphore.acquire_slot("gate", gate=True, timeout=0.1),
    ):
        pass
    threading.Thread(
        target=lambda: (wait_until(lambda: semaphore.read_usage().waiters), stop.set())
    ).start()
    with (
        pytest.raises(SlotUnavailableError, check=lambda error: error.code == "slot-cancelled"),
        semaphore.acquire_slot("gate", gate=True, stop=stop),
    ):
        pass
    assert semaphore.read_usage().waiters == ()


@pytest.mark.parametrize(("scope", "shared"), [("clone", False), ("machine", True)])
def test_only_the_machine_scope_spans_repositories(sandbox, runs, scope, shared):
    one, two = (
        sandbox.create_project(remote=False, queue={"cap": 1, "scope": scope}) for _ in range(2)
    )
    runs.start_holder(one)
    second = two.start_inv("queue", *runs.create_recording_command("second"))
    wait_until(lambda: second.stderr or "second" in runs.started)
    assert (WAIT_MESSAGE in second.stderr) == shared


@pytest.mark.parametrize(
    "nesting", ["inv queue inv queue", "inv queue python gate.py", "python gate.py inv queue"]
)
def test_nested_runs_use_one_slot(repo, runs, nesting):
    repo.start_process(*nesting.split(), *runs.create_recording_command("inner")).expect_exit(0)
    assert runs.started == ["inner"]
    assert len(create_semaphore(repo).usage_log.journal.read_events("begin")) == 1


def test_a_waiting_gate_accepts_a_delegated_slot(repo, runs):
    first, second = (runs.create_blocking_script(name) for name in ("before", "delegating"))
    delegator = repo.start_inv("queue", "sh", "-c", f"{first}; python delegate.py {second}")
    runs.wait_for_start("before")
    run = runs.start_waiter(repo, "run")
    driver = runs.assert_waiting(start_gate(repo, runs.create_recording_command("gate")), "gate")
    runs.unblock_command("before")
    wait_until(lambda: "gate" in runs.started)
    assert "run" not in runs.started
    runs.unblock_command("delegating")
    expect_success(driver, delegator, run)


@pytest.mark.parametrize("killed", [False, True])
def test_a_delegated_slot_stays_held_after_its_delegator_exits(repo, runs, killed):
    delegator = repo.start_inv(
        "queue", "python", "delegate.py", *runs.create_blocking_command("delegator")
    )
    runs.wait_for_start("delegator")
    driver = start_gate(repo, runs.create_blocking_command("gate"))
    runs.wait_for_start("gate")
    delegator.send_signal(signal.SIGKILL) if killed else runs.unblock_command("delegator")
    wait_until(
        lambda: [run.label for run in create_semaphore(repo).read_usage().holders] == ["gate"]
    )
    waiter = runs.start_waiter(repo, "run")
    runs.unblock_command("gate")
    expect_success(driver, waiter)


def test_a_slot_that_is_offered_twice_is_delegated_to_one_gate(repo, runs):
    repo.start_inv(
        "queue",
        "python",
        "delegate.py",
        "python",
        "delegate.py",
        *runs.create_blocking_command("delegator"),
    )
    runs.wait_for_start("delegator")
    first = start_gate(repo, runs.create_blocking_command("first"))
    runs.wait_for_start("first")
    second = runs.assert_waiting(
        start_gate(repo, runs.create_recording_command("second")), "second"
    )
    runs.unblock_command("first")
    expect_success(first, second)


def test_an_offer_expires_when_its_slot_is_released(repo, runs):
    delegator, wrapper = (runs.create_blocking_script(name) for name in ("delegator", "wrapper"))
    outer = repo.start_inv("queue", "sh", "-c", f"python delegate.py {delegator} & {wrapper}")
    runs.wait_for_start("delegator")
    runs.unblock_command("wrapper")
    outer.expect_exit(0)
    runs.start_holder(repo)
    runs.assert_waiting(start_gate(repo, runs.create_recording_command("gate")), "gate")


def test_a_slot_is_delegated_only_within_its_clone(sandbox, repo, runs):
    config = {"batten.toml": render_toml(queue={"cap": 1, "scope": "machine"})}
    repo.write_files(config)
    other = sandbox.create_project({"gate.py": GATE_SCRIPT, **config}, remote=False)
    repo.start_inv("queue", "python", "delegate.py", *runs.create_blocking_command("delegator"))
    runs.wait_for_start("delegator")
    runs.assert_waiting(start_gate(other, runs.create_recording_command("gate")), "gate")


def test_a_process_outside_any_slot_delegates_nothing(repo, runs):
    runs.start_holder(repo)
    with create_semaphore(repo).delegate_slot():
        runs.assert_waiting(start_gate(repo, runs.create_recording_command("gate")), "gate")


def test_reading_usage_lists_live_processes_and_creates_nothing(repo, runs):
    semaphore = create_semaphore(repo)
    assert semaphore.read_usage().holders == ()
    assert not semaphore.clone.data_directory.exists()
    holder = runs.start_holder(repo)
    dead, waiter = runs.start_waiter(repo, "dead"), runs.start_waiter(repo, "waiter")
    dead.send_signal(signal.SIGKILL).expect_exit(-9)
    usage = semaphore.read_usage()
    assert [(run.label, run.worktree, run.pid) for run in usage.holders + usage.waiters] == [
        ("block", str(repo.path), holder.popen.pid),
        ("sh", str(repo.path), waiter.popen.pid),
    ]


@pytest.mark.parametrize("text", ["{", "[]", '{"format": 2}', "[" * 100_000])
def test_corrupt_metadata_blocks_no_waiter(repo, runs, text):
    runs.start_holder(repo)
    [path] = (create_semaphore(repo).directory / "line").glob("*.json")
    path.write_text(text)
    waiter = runs.start_waiter(repo, "waiter")
    runs.unblock_command("holder")
    assert "Held by unknown." in waiter.expect_exit(0).stderr


def test_lock_files_persist_and_dead_entries_are_removed(repo, runs):
    directory = create_semaphore(repo).directory
    runs.start_holder(repo).send_signal(signal.SIGKILL)
    with (directory / "0.lock").open():
        before = (directory / "0.lock").stat().st_ino
        repo.run_inv("queue", "true"), repo.run_inv("queue", "true")
        assert (directory / "0.lock").stat().st_ino == before
    assert list((directory / "line").iterdir()) == []


def test_a_forked_child_does_not_keep_the_slot(repo):
    code = (
        "import os, signal, batten_invoke\n"
        "with batten_invoke.slot():\n"
        "    if not os.fork(): signal.pause()"
    )
    repo.start_process(sys.executable, "-c", code).expect_exit(0)
    with create_semaphore(repo).acquire_slot("next", timeout=0) as slot:
        assert slot.descriptors


@pytest.mark.parametrize("prefix", [[], WITHOUT_MARKERS], ids=["marker", "filtered"])
def test_a_nested_run_waits_while_a_gate_still_has_its_delegated_slot(repo, runs, prefix):
    delegate = runs.create_blocking_script("delegator")
    nested = shlex.join([*prefix, "inv", "queue", *runs.create_recording_command("nested")])
    outer = repo.start_inv("queue", "sh", "-c", f"python delegate.py {delegate}; {nested}")
    runs.wait_for_start("delegator")
    driver = start_gate(repo, runs.create_blocking_command("gate"))
    runs.wait_for_start("gate")
    runs.unblock_command("delegator")
    runs.assert_waiting(outer, "nested")
    runs.unblock_command("gate")
    expect_success(driver, outer)


def test_a_process_without_the_marker_delegates_the_slot_that_covers_it(repo, runs):
    command = runs.create_blocking_command("delegator")
    repo.start_inv("queue", *WITHOUT_MARKERS, "python", "delegate.py", *command)
    runs.wait_for_start("delegator")
    start_gate(repo, ["true"]).expect_exit(0)
