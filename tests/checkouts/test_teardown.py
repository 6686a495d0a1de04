"""Teardowns that fail, hang, are interrupted, or find their working copy deleted."""

import os
import shutil
import signal
from pathlib import Path

import pytest

from batten_invoke.checkouts import allocation
from batten_invoke.checkouts.allocation import WorkingCopyPool, get_port_directory, read_claims
from batten_invoke.checkouts.inventory import CheckoutListing, find_leftovers, list_checkouts
from batten_invoke.checkouts.registry import RegistryEntry, get_record_path, get_registry_directory
from batten_invoke.checkouts.state_machine import CheckoutState
from batten_invoke.checkouts.teardown_worker import format_held_checkout
from batten_invoke.commands.release import run_release
from batten_invoke.gate.runner import Verdict
from tests.checkouts.checkout_fixture import (
    START_SERVER,
    CheckoutFixture,
    build_policy,
    build_wait_command,
    get_error_code,
    is_listening,
    read_checkouts,
    read_events,
    read_lines,
    read_output,
)
from tests.sandbox import wait_until, write_script

pytestmark = pytest.mark.slow

NAME = "sluice/try/main/1"
RUN_GATE_SCRIPT = """
import sys
from tests.checkouts.checkout_fixture import CheckoutFixture, build_policy
from tests.sandbox import Repository
CheckoutFixture(Repository(None, ".")).run_gate(build_policy(sys.argv[1], release=sys.argv[2]))
"""


@pytest.fixture
def attempts(sandbox):
    return sandbox.path / "attempts"


@pytest.fixture
def failing_command(sandbox, attempts):
    """A teardown command that prints a secret, and fails until the file `fixed` exists."""
    return f'echo "$BATTEN_CHECKOUT" >> {attempts}; echo hunter2; test -e {sandbox.path}/fixed'


@pytest.fixture
def held(host, failing_command):
    """A held checkout, with a server on its port."""
    host.run_cleanup_pass(release_retries=0)
    gate = f'touch "$BATTEN_SCRATCH/x"; {START_SERVER}'
    host.run_passing_gate(gate, release=failing_command, ports=("web",))
    [checkout] = read_checkouts(host.repo)
    wait_until(lambda: is_listening(checkout.ports["web"]))
    return checkout


def list_host_refs(sandbox):
    return sandbox.origin.run_git("for-each-ref", "refs/heads/batten-host").splitlines()


def list_visible_checkouts(repo):
    trunk = CheckoutFixture(repo).trunk
    return list_checkouts(trunk.clone, trunk.remote, trunk.remote.list_heads()).rows


def assert_freed(host, checkout):
    assert list(get_registry_directory(host.clone).iterdir()) == []
    assert not os.path.exists(checkout.path)
    assert not os.path.exists(checkout.scratch_directory)
    assert not is_listening(checkout.ports["web"])
    assert read_claims(get_port_directory()) == {}


def start_gate_process(repo, gate, release):
    """Run `gate` in a separate process, which the test can kill."""
    return repo.start_process("python", "-c", RUN_GATE_SCRIPT, gate, release)


def test_a_successful_teardown_frees_everything_and_pushes_nothing(host, sandbox, attempts):
    write_script(sandbox.origin.path / "hooks/pre-receive", f"touch {sandbox.path}/pushed")
    command = 'echo "$PWD $BATTEN_SCRATCH $BATTEN_PORT_WEB"'

    [output] = host.run_passing_gate(command, release=f"{command} > {attempts}", ports=("web",))
    host.run_cleanup_pass()

    directory, scratch_directory, _ = output.split()
    assert read_lines(attempts) == [output]
    assert not os.path.exists(scratch_directory)
    assert host.run_passing_gate("pwd") == [directory]
    assert read_events(host.repo, "released")[0]["name"] == NAME
    assert not (sandbox.path / "pushed").exists()


def test_a_failing_teardown_is_attempted_four_times_then_held(host, failing_command, attempts):
    host.run_passing_gate("true", release=failing_command)
    for expected_count in (2, 3, 4, 4, 4):
        host.run_cleanup_pass(release="the current policy's command never runs")
        assert read_lines(attempts) == [NAME] * expected_count

    [checkout] = read_checkouts(host.repo)
    assert checkout.state is CheckoutState.HELD
    assert (checkout.failure_count, checkout.failure) == (4, "exit status 1")
    assert [event["tries"] for event in read_events(host.repo, "release_failed")] == [1, 2, 3, 4]
    [notification] = CheckoutFixture(host.repo).teardown_worker.take_held_checkouts()
    assert f"release {NAME}\n" in format_held_checkout(notification)
    assert f"release {NAME} --accept-failure" in format_held_checkout(notification)
    assert host.teardown_worker.take_held_checkouts() == []


def test_lowering_the_retry_limit_holds_a_checkout_immediately(host, failing_command, attempts):
    host.run_passing_gate("true", release=failing_command)

    host.run_cleanup_pass(release_retries=0)

    assert len(read_lines(attempts)) == 1
    assert read_checkouts(host.repo)[0].state is CheckoutState.HELD
    assert [held.name for held in host.teardown_worker.take_held_checkouts()] == [NAME]


def test_a_retry_uses_the_stored_environment_and_removes_the_report(host, sandbox, monkeypatch):
    monkeypatch.setenv("MARKER", str(sandbox.path / "marker"))
    host.run_passing_gate("true", release='test -e "$MARKER"', pass_env=("MARKER",))
    assert list_host_refs(sandbox)
    assert get_record_path(host.clone, NAME).stat().st_mode & 0o077 == 0
    monkeypatch.delenv("MARKER")

    (sandbox.path / "marker").touch()
    host.run_cleanup_pass()

    assert (read_checkouts(host.repo), list_host_refs(sandbox)) == ([], [])


def test_another_host_sees_a_held_checkout_but_not_its_output_or_path(host, sandbox, held):
    other = sandbox.create_clone()

    [row] = list_visible_checkouts(other)

    assert (row.name, row.state, row.tries, row.host) == (NAME, "held", 1, host.clone.host)
    assert (row.failure, row.failed_at, row.path) == ("exit status 1", held.failed_at, None)
    assert "hunter2" in Path(held.log).read_text()
    messages = sandbox.origin.run_git("log", "--all", "--format=%B")
    assert "hunter2" not in messages
    assert str(sandbox.home) not in messages
    for accept_failure in (False, True):
        code = get_error_code(other, run_release, NAME, accept_failure=accept_failure)
        assert code == "checkout-on-other-host"


def test_a_rejected_report_is_published_by_a_later_cleanup_pass(host, sandbox, failing_command):
    hook = write_script(sandbox.origin.path / "hooks/pre-receive", "exit 1")
    host.run_cleanup_pass(release_retries=0)
    host.run_passing_gate("true", release=failing_command)
    assert list_host_refs(sandbox) == []

    hook.unlink()
    host.run_cleanup_pass()

    assert [row.name for row in list_visible_checkouts(sandbox.create_clone())] == [NAME]


def test_a_held_checkout_keeps_its_working_copy_and_ports_during_other_runs(host, held):
    assert host.run_passing_gate("pwd") != [held.path]
    assert os.path.exists(f"{held.scratch_directory}/x")
    assert list(read_claims(get_port_directory())) == [str(held.ports["web"])]


def test_release_retries_a_held_checkout(host, sandbox, held, attempts, capsys):
    assert host.run_release(NAME) == 1
    assert "hunter2" in capsys.readouterr().err
    assert [row.tries for row in list_visible_checkouts(sandbox.create_clone())] == [2]

    (sandbox.path / "fixed").touch()
    assert host.run_release(NAME) == 0

    assert len(read_lines(attempts)) == 3
    assert_freed(host, held)
    assert list_host_refs(sandbox) == []


def test_accept_failure_runs_no_command_and_frees_everything(host, sandbox, held, attempts):
    sandbox.origin.run_git("config", "receive.denyDeletes", "true")

    assert host.run_release(NAME, accept_failure=True) == 0

    assert len(read_lines(attempts)) == 1
    assert_freed(host, held)
    assert read_events(host.repo, "released")[-1]["failure"] == "exit status 1"
    assert list_visible_checkouts(sandbox.create_clone()) == []
    assert host.teardown_worker.take_held_checkouts() == []


def test_release_works_while_the_remote_is_unreachable(host, sandbox, held):
    moved = sandbox.origin.path.rename(sandbox.path / "moved")

    assert host.run_release(NAME, accept_failure=True) == 0
    assert_freed(host, held)

    moved.rename(sandbox.origin.path)
    host.run_cleanup_pass()
    assert list_host_refs(sandbox) == []


def test_a_name_is_never_interpreted_as_a_path(host, held, capsys):
    for name in (held.path, "../../..", str(get_record_path(host.clone, NAME)), ""):
        assert host.run_release(name, accept_failure=True) == 0
        assert NAME in capsys.readouterr().err

    assert read_checkouts(host.repo) == [held]


def test_a_hanging_teardown_delays_no_run_and_never_runs_concurrently(host, sandbox, attempts):
    unblock = sandbox.path / "unblock"
    host.run_cleanup_pass()
    release = f"echo >> {attempts}; {build_wait_command(unblock)}"
    host.run_gate(build_policy(release=release), wait=False)
    wait_until(lambda: read_lines(attempts))
    [idle_name] = wait_until(WorkingCopyPool(host.clone).list_idle_names, "an idle working copy")

    host.teardown_worker.start_cleanup_pass(build_policy())
    result = host.run_gate(build_policy("pwd; git status --short"), wait=False)

    assert [Path(line).parent.name for line in read_output(result)] == [idle_name]
    assert get_error_code(host.repo, run_release, NAME, accept_failure=True) == "checkout-in-use"
    assert host.teardown_worker.is_busy
    unblock.touch()
    host.wait_for_teardowns()
    assert (len(read_lines(attempts)), read_checkouts(host.repo)) == (1, [])


def test_a_hanging_teardown_is_terminated_at_the_stored_timeout(host, sandbox):
    host.run_gate(build_policy(release="sleep 60 & sleep 60", timeout=1))

    assert read_checkouts(host.repo)[0].failure == "timed out after 1s"
    assert sandbox.list_processes() == []


def test_a_locked_checkout_is_torn_down_only_after_its_owner_dies(host, sandbox, attempts):
    started = sandbox.path / "started"
    host.run_cleanup_pass()
    gate = f"trap '' TERM; touch {started}; sleep 60"
    owner = start_gate_process(host.repo, gate, f"echo >> {attempts}")
    wait_until(started.exists)

    host.run_cleanup_pass()
    assert get_error_code(host.repo, run_release, NAME) == "checkout-in-use"
    assert read_lines(attempts) == []

    owner.send_signal(signal.SIGKILL).expect_exit(-9)
    CheckoutFixture(host.repo).run_cleanup_pass()  # As the next driver does, while the gate exits.
    assert len(read_lines(attempts)) == 1
    assert (read_checkouts(host.repo), sandbox.list_processes()) == ([], [])


def test_a_gone_checkout_gets_one_teardown_and_is_freed_even_if_that_fails(host, held, attempts):
    shutil.rmtree(held.path)
    shutil.rmtree(held.scratch_directory)

    for accept_failure in (False, True):
        code = get_error_code(host.repo, run_release, NAME, accept_failure=accept_failure)
        assert code == "checkout-gone"
    host.run_cleanup_pass()
    host.run_cleanup_pass()

    assert len(read_lines(attempts)) == 2
    assert_freed(host, held)
    [event] = read_events(host.repo, "gone")
    assert (event["ran"], event["failure"]) == (True, "exit status 1")
    assert "hunter2" in event["output"]


def test_an_interrupted_teardown_of_a_gone_checkout_never_runs_again(host, sandbox, attempts):
    unblock = sandbox.path / "unblock"
    release = f'echo "$PWD $BATTEN_SCRATCH" >> {attempts}; {build_wait_command(unblock)}'
    owner = start_gate_process(host.repo, 'rm -rf "$PWD"', release)
    [line] = wait_until(lambda: read_lines(attempts))
    assert os.path.samefile(*line.split())

    owner.send_signal(signal.SIGKILL).expect_exit(-9)
    RegistryEntry.from_name(host.clone, NAME, wait=True).close()
    unblock.touch()
    host.run_cleanup_pass()

    assert (read_lines(attempts), read_checkouts(host.repo)) == ([line], [])
    assert read_events(host.repo, "gone")[0]["failure"] == "interrupted"


def test_a_corrupt_record_blocks_nothing_and_can_be_freed(host, held):
    get_record_path(host.clone, NAME).write_text("{truncated")

    host.run_cleanup_pass()
    assert host.run_gate(build_policy()).verdict is Verdict.PASSED
    [problem] = list_checkouts(host.clone).problems
    assert get_error_code(host.repo, run_release, NAME) == "corrupt-record"
    host.repo.start_process(*problem.rpartition("run: ")[2].split()).expect_exit(0)

    assert list_checkouts(host.clone) == CheckoutListing([], [])
    assert not os.path.exists(held.path)


def test_a_record_in_a_later_format_is_not_modified(host, held):
    get_record_path(host.clone, NAME).write_text('{"format": 99}')

    host.run_cleanup_pass()

    assert get_error_code(host.repo, run_release, NAME, accept_failure=True) == "unsupported-format"
    assert os.path.isdir(held.path)


def test_a_port_is_reserved_across_clones_until_its_clone_is_deleted(host, sandbox, monkeypatch):
    host.run_passing_gate("true", release="false", ports=("web",))
    port = read_checkouts(host.repo)[0].ports["web"]
    monkeypatch.setattr(allocation, "PORT_RANGE", range(port, port + 1))
    other = CheckoutFixture(sandbox.create_clone())

    assert other.run_gate(build_policy(ports=("web",))).verdict is Verdict.NONE

    shutil.rmtree(host.repo.path)
    [leftover] = find_leftovers(other.clone)
    other.repo.start_process("sh", "-c", leftover.remediation).expect_exit(0)
    other.run_passing_gate("true")
    assert find_leftovers(other.clone) == []
    assert other.run_passing_gate('echo "$BATTEN_PORT_WEB"', ports=("web",)) == [str(port)]
