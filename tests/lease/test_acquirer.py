import shutil

import pytest

from batten_invoke.config import LockConfig
from batten_invoke.git.remote import PushError, RefUpdate, RemoteUnreachableError
from batten_invoke.lease.refs import find_lease_receipt
from tests.lease.lease_fixture import (
    LEASE_BRANCH,
    STATE_BRANCH,
    Host,
    drop_push_replies,
    install_hook,
    record_pushes,
    write_foreign_lease,
)
from tests.sandbox import Repository


def test_an_uncontended_acquisition_is_one_push_that_includes_the_updates(sandbox, host):
    list_pushes = record_pushes(sandbox)
    host.expect_acquired(updates=[host.create_state_update("one")])
    host.acquirer.leave_queue()
    assert list_pushes() == [[LEASE_BRANCH, STATE_BRANCH]]
    log = sandbox.origin.run_git("log", "--format=%P|%an|%s", LEASE_BRANCH)
    assert log.startswith("|batten|land-lock ")
    assert sandbox.origin.list_files(LEASE_BRANCH) == set()


def test_the_loser_of_a_race_updates_no_ref_and_gets_no_receipt(sandbox, host):
    loser = Host(sandbox.create_clone())
    stale_heads = loser.fetch_heads()
    host.expect_acquired("a/first")
    status = loser.expect_waiting(heads=stale_heads, updates=[loser.create_state_update("lost")])
    assert (status.holder, status.branch, status.is_manual) == (host.name, "a/first", False)
    assert STATE_BRANCH not in host.fetch_heads()
    assert find_lease_receipt(loser.clone, "fix/it") is None


def test_a_stale_state_ref_is_a_lost_race_and_not_a_rejection(host):
    host.trunk.remote.push_updates(host.create_state_update("one"))
    host.expect_waiting(updates=[host.create_state_update("two")])
    assert host.fetch_lease() is None


def test_a_rejection_includes_the_remotes_reason_and_leaves_no_receipt(sandbox, host):
    install_hook(sandbox.origin, "pre-receive", "echo only signed commits; exit 1")
    with pytest.raises(PushError, match="only signed commits"):
        host.try_acquire()
    assert find_lease_receipt(host.clone, "fix/it") is None


def test_a_limit_on_refs_that_rejects_the_lease_alone_is_a_rejection(sandbox, host):
    log = sandbox.make_unique_path("pushes")
    # The limit ends after 10 pushes, so that an unbounded retry fails this test quickly.
    script = f"""printf . >> '{log}'; [ $(wc -c < '{log}') -le 10 ] || exit 0
        echo Pushes can not update more than 0 branches or tags; exit 1"""
    install_hook(sandbox.origin, "pre-receive", script)
    with pytest.raises(PushError) as caught:
        host.try_acquire()
    assert caught.value.code == "push-rejected"


def test_a_successful_push_whose_reply_is_lost_acquires_the_lease(sandbox, host):
    drop_push_replies(sandbox)
    host.expect_acquired()
    assert host.fetch_lease().holder == host.name
    assert find_lease_receipt(host.clone, "fix/it")


def test_an_unreachable_remote_is_not_a_free_lease(sandbox, host):
    heads = host.fetch_heads()
    sandbox.origin.path.rename(sandbox.make_unique_path("moved"))
    with pytest.raises(RemoteUnreachableError):
        host.try_acquire(heads=heads)


def test_only_a_dead_drivers_own_host_reacquires_immediately(sandbox, host):
    host.expect_acquired()
    Host(sandbox.create_clone()).expect_waiting()
    assert Host(host.repository).expect_acquired("a/next").branch == "a/next"


def test_a_manual_lease_belongs_to_one_worktree(host):
    Host(host.repository, owner="/one").expect_acquired()
    assert host.expect_waiting().is_manual
    Host(host.repository, owner="/two").expect_waiting()
    Host(host.repository, owner="/one").expect_acquired()


def test_a_copied_clone_does_not_own_the_originals_lease(sandbox, host):
    host.expect_acquired()
    copy = shutil.copytree(host.repository.path, sandbox.make_unique_path("copy"), symlinks=True)
    assert Host(Repository(sandbox, copy)).expect_waiting().holder == host.name


def test_a_renamed_clone_reacquires_immediately(sandbox, host):
    host.expect_acquired()
    new_path = host.repository.path.rename(sandbox.make_unique_path("renamed"))
    Host(Repository(sandbox, new_path)).expect_acquired()


def test_an_expired_lease_that_keeps_changing_is_not_acquired(sandbox, host):
    host.acquirer.timing = LockConfig(ttl=600, heartbeat=0.3)
    for ttl in range(-100, -90):
        write_foreign_lease(sandbox.origin, ttl=ttl)
        host.expect_waiting()
    host.wait_for_lease()


def test_hosts_are_served_in_order_of_arrival_and_poll_without_pushing(sandbox, host):
    # In reverse order of name, so that only their ticket numbers can order them correctly.
    waiters = (Host(sandbox.create_clone()) for _ in range(2))
    second, third = sorted(waiters, key=lambda waiter: waiter.name, reverse=True)
    lease = host.expect_acquired()
    assert not lease.has_waiters(host.fetch_heads())
    assert [second.expect_waiting().position, third.expect_waiting().position] == [1, 2]
    assert lease.has_waiters(host.fetch_heads())
    assert host.read_status().line == (second.name, third.name)
    list_pushes = record_pushes(sandbox)
    assert [second.expect_waiting().position, third.expect_waiting().position] == [1, 2]
    assert list_pushes() == []

    lease.release()
    assert host.expect_waiting().position == 3
    queue = [second, third, host]
    while queue:
        for waiter in queue[1:]:
            assert waiter.expect_waiting().overtaken_count == 0
        queue.pop(0).expect_acquired().release()


@pytest.mark.slow
def test_a_dead_waiter_delays_the_queue_only_once(sandbox, host):
    dead = Host(sandbox.create_clone())
    live = Host(sandbox.create_clone(), LockConfig(ttl=600, heartbeat=1))
    lease = host.expect_acquired()
    dead.expect_waiting()
    lease.release()
    assert live.expect_waiting().position == 2
    live.wait_for_lease().release()
    host.expect_acquired()


def test_a_worktree_queues_separately_from_its_hosts_driver(host):
    worktree, lease = Host(host.repository, owner="/one"), host.expect_acquired()
    worktree.expect_waiting()
    assert lease.has_waiters(host.fetch_heads())
    lease.release()
    assert host.expect_waiting().position == 2
    worktree.expect_acquired()
    worktree.acquirer.leave_queue()
    assert host.read_status().line == (host.name,)


def test_acquisitions_by_hosts_that_never_queued_are_counted(sandbox, host):
    counts = []
    for holder in ("one", "one", "two", "three"):
        write_foreign_lease(sandbox.origin, holder=holder)
        counts.append(host.expect_waiting().overtaken_count)
    assert counts == [0, 0, 1, 2]


@pytest.mark.parametrize("denies_deletes", [False, True])
def test_a_withdrawn_ticket_delays_nobody(sandbox, host, denies_deletes):
    sandbox.origin.run_git("config", "receive.denyDeletes", denies_deletes)
    waiter, lease = Host(sandbox.create_clone()), host.expect_acquired()
    waiter.expect_waiting()
    waiter.acquirer.leave_queue()
    assert not lease.has_waiters(host.fetch_heads())
    assert any(name.startswith("batten-host/") for name in host.fetch_heads()) == denies_deletes


def test_a_corrupt_ticket_record_is_reported_and_blocks_nobody(host):
    remote, branch = host.trunk.remote, "batten-host/other/line/main"
    remote.push_updates(RefUpdate(branch, None, remote.create_commit('{"format":1,"numbers":3}')))
    host.expect_acquired()
    assert branch in host.read_status().findings[0]


def test_local_records_emptied_by_a_power_cut_are_ignored(host):
    host.expect_acquired()
    records = list(host.trunk.state_directory.glob("*.json"))
    assert len(records) == 2
    for path in records:
        path.write_bytes(b"")
    assert find_lease_receipt(host.clone, "fix/it") is None
    Host(host.repository, owner="/one").expect_waiting()
    Host(host.repository).expect_acquired()
    assert find_lease_receipt(host.clone, "fix/it")


def test_a_remote_without_atomic_pushes_gets_the_lease_first(sandbox, host):
    sandbox.origin.run_git("config", "receive.advertiseAtomic", "false")
    list_pushes = record_pushes(sandbox)
    host.expect_acquired(updates=[host.create_state_update("one")]).release()
    assert list_pushes() == [[LEASE_BRANCH], [STATE_BRANCH], [LEASE_BRANCH]]
    host.expect_waiting(updates=[host.create_state_update("stale")])
    assert host.fetch_lease().expires == 0


def test_without_a_remote_the_same_rules_apply_to_local_refs(sandbox):
    repository = sandbox.create_project(remote=False)
    driver, worktree = Host(repository), Host(repository, owner="/one")
    with driver.expect_acquired() as lease:
        worktree.expect_waiting()
        lease.push_fenced(update := driver.create_trunk_update())
    assert repository.get_sha("main") == update.new
    worktree.expect_acquired()
