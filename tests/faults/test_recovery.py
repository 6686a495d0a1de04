"""Faults that need two things to go wrong at once, so that a soak meets them only by luck."""

import re
import signal

import pytest

from batten_invoke.serialization import create_mutex
from tests.faults.checker import Checker, find_violations
from tests.faults.fleet_fixture import FleetFixture
from tests.sandbox import wait_until, write_script

pytestmark = pytest.mark.slow

LANDING_PUSH = "git push * main *"


@pytest.fixture
def fleet(sandbox):
    return FleetFixture(sandbox).create_repositories()


@pytest.fixture
def host(fleet):
    return fleet.hosts[0]


def get_reason(change):
    return change.reports[-1].json["reason"]


def crash_driver(host, change, point):
    host.arm_fault("crash", point)
    host.land_change(change, "--no-wait")
    wait_until(lambda: not (host.fault_directory / "crash").exists(), "the crash")
    host.fleet.wait_for_drivers()


def deliver_late_push(host):
    host.arm_fault("deliver")
    wait_until(lambda: not host.list_processes("push"), "the push")


def drop_connection_in_landing_push(host, change):
    """The connection drops, the remote keeps working on the push, and rejects all that follow."""
    host.arm_fault("crash", f"dropped 1 {LANDING_PUSH}")
    write_script(host.fleet.gate, f'touch "$FAULTS/rejecting"\n{host.fleet.gate.read_text()}')
    assert host.land_change(change) == "no-verdict"
    host.fleet.wait_for_drivers()
    host.disarm_fault("rejecting")


def test_the_checker_passes_a_valid_history(fleet, host):
    """A mutant breaks the product under this test, which leaves only the checker to notice."""
    (
        host.land_change(host.create_change("good")),
        host.land_change(host.create_change("bad", "bad-x")),
    )
    fleet.wait_for_drivers()
    assert find_violations(fleet) == []


def test_a_push_that_may_yet_arrive_is_not_called_a_failure(fleet, host):
    change = host.create_change("x")
    drop_connection_in_landing_push(host, change)
    assert "may yet land" in get_reason(change)
    deliver_late_push(host)
    assert host.land_change(change) == "landed"
    fleet.wait_for_drivers()
    assert find_violations(fleet) == []


@pytest.mark.parametrize(("arrives", "outcome"), [(True, "landed"), (False, "withdrawn")])
def test_withdrawing_after_an_unknown_outcome_reports_the_real_one(fleet, host, arrives, outcome):
    change = host.create_change("x")
    drop_connection_in_landing_push(host, change)
    if arrives:
        deliver_late_push(host)
    assert host.land_change(change, "--withdraw") == outcome
    fleet.wait_for_drivers()
    deliver_late_push(host)
    assert find_violations(fleet) == []


def test_a_git_that_is_killed_is_not_read_as_a_negative_answer(fleet, host):
    change = host.create_change("x")
    crash_driver(host, change, "before 1 rename outcomes/*")
    # While the lock is held, the client starts no driver that could trigger the fault instead.
    with create_mutex(next(host.repo.path.glob(".git/batten/*/trunks/*/driver.lock"))):
        host.arm_fault("git-killed", "*symbolic-ref?-q?HEAD*\n")
        assert host.land_change(change, "--withdraw") == "no-verdict"
    assert re.search(r"signal 9|\(-9\)", get_reason(change))


@pytest.mark.parametrize("point", ["during 1 run gate", f"before 1 {LANDING_PUSH}"])
def test_a_killed_driver_is_recovered_from_by_a_land_that_needs_no_run(fleet, host, point):
    change = host.create_change("x")
    crash_driver(host, change, point)
    fleet.upstream.run_git("fetch", host.repo.path, "add/x:main")
    host.land_nothing()
    fleet.wait_for_drivers()
    assert list(Checker(fleet).check_leftovers()) == []


def test_a_lease_ticket_does_not_outlive_a_killed_drivers_work(sandbox):
    fleet = FleetFixture(sandbox, host_count=2).create_repositories()
    holder, waiter = fleet.hosts
    holder.repo.run_inv("lock", "acquire")
    change = waiter.create_change("x")
    waiter.land_change(change, "--no-wait")
    wait_until(
        lambda: fleet.upstream.run_git("for-each-ref", "refs/heads/batten-host"), "its ticket"
    )
    waiter.list_drivers()[0].kill()
    assert waiter.land_change(change, "--withdraw") == "withdrawn"
    fleet.wait_for_drivers()
    holder.repo.run_inv("lock", "release")
    assert find_violations(fleet) == []


@pytest.mark.parametrize("push", [1, 2])
def test_an_offer_that_arrives_after_its_withdrawal_is_not_landed(sandbox, push):
    fleet = FleetFixture(sandbox, host_count=2).create_repositories(share=True)
    other, host = fleet.hosts
    other.repo.run_inv("lock", "acquire")
    change = host.create_change("x")
    host.arm_fault("crash", f"late {push} git push */queue/main")
    host.land_change(change, "--no-wait")
    wait_until(
        lambda: host.read_lines("triggered") or len(host.read_lines("../pushes")) > 3, "the offer"
    )
    wait_until(lambda: not host.list_drivers(), "the crash")

    def release_lease(_):
        wait_until(host.list_drivers, "a new driver")
        other.repo.run_inv("lock", "release")

    assert host.land_change(change, "--withdraw", on_start=release_lease) == "withdrawn"
    fleet.wait_for_drivers()
    deliver_late_push(host)
    assert other.land_change(other.create_change("y")) == "landed"
    host.land_nothing()
    fleet.wait_for_drivers()
    assert find_violations(fleet) == []


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGTERM])
def test_a_git_that_hangs_on_the_remote_ends_with_its_driver(fleet, host, number):
    host.arm_fault("hang")
    host.land_change(host.create_change("x"), "--no-wait")
    (git,) = wait_until(lambda: host.list_processes("1000"), "git to hang")
    wait_until(lambda: git.parent().status() == "sleeping", "the driver to wait for it")
    git.parent().send_signal(number)
    wait_until(lambda: not host.list_processes("1000"), "git to end", timeout=20)


def test_an_offer_whose_connection_hangs_is_sent_again(sandbox):
    fleet = FleetFixture(sandbox, host_count=2, timeout=30).create_repositories(share=True)
    other, host = fleet.hosts
    host.env["BATTEN_GIT_TIMEOUT"] = "3"
    other.repo.run_inv("lock", "acquire")
    host.arm_fault("crash", "hang 2 git push */queue/main")
    host.land_change(host.create_change("x"), "--no-wait")
    offers = ("for-each-ref", "--format=%(contents)", "refs/heads/batten-host")
    wait_until(lambda: "add/x" in fleet.upstream.run_git(*offers), "the offer", timeout=20)
    assert "hang" in host.read_lines("triggered")


def test_a_clock_that_is_set_back_does_not_bring_an_old_outcome_forward(fleet, host):
    change = host.create_change("x")
    host.arm_fault("clock", "3600"), host.arm_fault("rejecting")
    assert host.land_change(change) == "no-verdict"
    fleet.wait_for_drivers()
    host.disarm_fault("clock"), host.disarm_fault("rejecting")
    assert host.land_change(change) == "landed"
    assert host.land_change(change, "--withdraw") == "landed"


def test_trunks_worktree_is_restored_only_once_the_disk_has_space(sandbox):
    fleet = FleetFixture(sandbox, remote=False).create_repositories()
    host = fleet.hosts[0]
    wrapper = fleet.directory / "bin/git"
    fill = f'[ -e {host.repo.path}/good-x ] && trigger_fault fill && touch "$FAULTS/full"'
    wrapper.write_text(wrapper.read_text().replace('if [ -s "', f'{fill}\nif [ -s "', 1))
    host.arm_fault("fill")
    change = host.create_change("x")
    assert host.land_change(change) == "no-verdict"
    fleet.wait_for_drivers()
    assert "A  good-x" in host.repo.run_git("status", "--porcelain")
    host.disarm_fault("full")
    assert host.land_change(change, "--withdraw") == "withdrawn"
    fleet.wait_for_drivers()
    assert find_violations(fleet) == []


def test_a_full_disk_is_named_and_keeps_the_queue_position(fleet, host):
    change = host.create_change("x")
    host.arm_fault("crash", "full 1 rename */intent.json")
    assert host.land_change(change) == "no-verdict"
    assert "No space left on device" in get_reason(change)
    fleet.wait_for_drivers()
    host.disarm_fault("full")
    assert host.land_change(change) == "landed"
    fleet.wait_for_drivers()
    assert find_violations(fleet) == []


def test_an_author_whose_worktree_cannot_follow_is_still_informed_that_it_landed(fleet, host):
    change = host.create_change("x", start=fleet.root_sha)
    host.arm_fault("git-killed", "*diff-tree*--raw*\n")
    assert host.land_change(change) == "landed"
    assert change.tree.get_sha() == change.head
    assert change.reports[-1].json["notes"]
    fleet.wait_for_drivers()
    assert find_violations(fleet) == []


def test_a_partly_created_idle_copy_is_removed(fleet, host):
    write_script(
        fleet.teardown, f'[ -e "$FAULTS/crashed" ] || sleep 1000\n{fleet.teardown.read_text()}'
    )
    change = host.create_change("x")
    crash_driver(host, change, "before 2 git clean")
    assert list(host.disk.glob("state/*/*/copies/spare.draft"))
    assert host.land_change(change) == "landed"
    fleet.wait_for_drivers()
    assert find_violations(fleet) == []


def test_a_git_that_is_killed_during_regeneration_is_not_reported_as_a_conflict(fleet, host):
    change = host.create_change("x", "dep-x", start=fleet.root_sha)
    host.arm_fault("git-killed", "*update-ref*generated*\n")

    outcomes = [host.land_change(change) for _ in range(2)]

    assert host.read_lines("triggered") == ["git-killed"]
    assert outcomes in (["no-verdict", "landed"], ["landed", "landed"])
