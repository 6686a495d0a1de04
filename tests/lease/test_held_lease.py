import shutil
import threading
import time

import pytest

from batten_invoke.config import LockConfig
from batten_invoke.git.cli import GitError
from batten_invoke.git.remote import PushError, PushTimeoutError, RefUpdate, RemoteUnreachableError
from batten_invoke.lease.held_lease import LeaseLostError
from batten_invoke.lease.refs import find_lease_receipt
from tests.lease.lease_fixture import (
    LEASE_BRANCH,
    STATE_BRANCH,
    drop_push_replies,
    install_hook,
    record_pushes,
    write_foreign_lease,
)
from tests.sandbox import wait_until, write_script

FAST_HEARTBEAT = LockConfig(ttl=600, heartbeat=0.1)


def wait_for_heartbeats(host, count=1):
    for _ in range(count):
        sha = host.fetch_heads()[LEASE_BRANCH]
        wait_until(lambda sha=sha: host.fetch_heads()[LEASE_BRANCH] != sha, "a heartbeat")


def stall_trunk_pushes(sandbox, *, completes_on_next_push=False):
    """Make the remote hang on a push of trunk. Returns a function that completes that push."""
    transaction = sandbox.make_unique_path("transaction")
    complete = f"env -u GIT_QUARANTINE_PATH git update-ref --stdin < '{transaction}'"
    install_hook(
        sandbox.origin,
        "pre-receive",
        f"""updates=$(cat)
        case $updates in
            *refs/heads/main*) ;;
            *) {complete if completes_on_next_push else ":"}; exit 0 ;;
        esac
        echo "$updates" | while read old new ref; do
            echo "update $ref $new $old"
        done > '{transaction}'
        cp -R "$GIT_QUARANTINE_PATH"/?? objects/
        sleep 300""",
    )
    return lambda: sandbox.origin.run_git("update-ref", "--stdin", stdin=transaction.read_text())


def test_a_landing_is_one_push_of_trunk_with_a_renewed_lease(sandbox, host):
    lease, update = host.expect_acquired(), host.create_trunk_update()
    previous_sha, list_pushes = host.fetch_heads()[LEASE_BRANCH], record_pushes(sandbox)
    lease.push_fenced(update, branch="a/renamed")
    assert list_pushes() == [[LEASE_BRANCH, "main"]]
    assert sandbox.origin.get_sha("main") == update.new
    assert host.fetch_heads()[LEASE_BRANCH] != previous_sha
    assert host.fetch_lease().branch == lease.branch == "a/renamed"


def test_no_two_writes_share_a_sha_even_within_a_second(host):
    lease, shas = host.expect_acquired(), set()
    for _ in range(6):
        lease.push_fenced()
        shas.add(host.fetch_heads()[LEASE_BRANCH])
    assert len(shas) == 6


def test_a_holder_that_lost_the_lease_updates_no_ref(sandbox, host):
    trunk_sha, notified = sandbox.origin.get_sha("main"), threading.Event()
    with host.expect_acquired() as lease:
        lease.on_lost = notified.set
        foreign_sha = write_foreign_lease(sandbox.origin)
        with pytest.raises(LeaseLostError, match="elsewhere-1234"):
            lease.push_fenced(host.create_trunk_update())
    assert lease.is_lost and notified.is_set()
    assert sandbox.origin.get_sha("main") == trunk_sha
    assert sandbox.origin.get_sha(LEASE_BRANCH) == foreign_sha
    assert find_lease_receipt(host.clone, "fix/it") is None


def test_a_holder_that_has_not_detected_its_loss_releases_nothing(sandbox, host):
    with host.expect_acquired():
        foreign_sha = write_foreign_lease(sandbox.origin)
    assert sandbox.origin.get_sha(LEASE_BRANCH) == foreign_sha


@pytest.mark.parametrize("error", [KeyboardInterrupt, SystemExit, ValueError])
def test_the_lease_is_released_on_any_exception(host, error):
    with pytest.raises(error), host.expect_acquired() as lease:
        raise error
    assert host.fetch_lease().expires == 0
    with pytest.raises(LeaseLostError):
        lease.push_fenced(host.create_trunk_update())


def test_release_does_not_raise_when_the_remote_is_unreachable(sandbox, host):
    with host.expect_acquired():
        sandbox.origin.path.rename(sandbox.make_unique_path("moved"))
    assert find_lease_receipt(host.clone, "fix/it") is None


def test_the_receipt_tracks_the_lease(sandbox, host):
    with host.expect_acquired("a/b") as lease:
        assert find_lease_receipt(host.clone, "a/b").tip == sandbox.origin.get_sha("main")
        assert find_lease_receipt(host.clone, "a-b") is None
        lease.timing = LockConfig(ttl=9000, heartbeat=200)
        lease.push_fenced()
        expires = find_lease_receipt(host.clone, "a/b").expires
        assert expires == host.fetch_lease().expires > time.time() + 8000
        lease.push_fenced(branch="a-b")
        assert find_lease_receipt(host.clone, "a-b") and not find_lease_receipt(host.clone, "a/b")
    assert find_lease_receipt(host.clone, "a-b") is None


def test_a_failure_to_create_the_commit_never_deletes_the_lease(sandbox, host, monkeypatch):
    lease, sha = host.expect_acquired(), sandbox.origin.get_sha(LEASE_BRANCH)
    script = f'case "$*" in *hash-object*) exit 0 ;; esac; exec {shutil.which("git")} "$@"'
    broken_git = write_script(sandbox.path / "bin/git", script)
    monkeypatch.setenv("PATH", str(broken_git.parent), prepend=":")
    with pytest.raises(GitError):
        lease.push_fenced()
    lease.release()
    assert sandbox.origin.get_sha(LEASE_BRANCH) == sha


def test_a_rejected_landing_keeps_the_lease_and_includes_the_reason(sandbox, host):
    lease = host.expect_acquired()
    script = '[ "$1" != refs/heads/main ] || { echo protected; exit 1; }'
    install_hook(sandbox.origin, "update", script)
    with pytest.raises(PushError, match="protected"):
        lease.push_fenced(host.create_trunk_update())
    lease.push_fenced()
    assert not lease.is_lost


def test_a_landing_whose_reply_is_lost_succeeds(sandbox, host):
    lease, update = host.expect_acquired(), host.create_trunk_update()
    drop_push_replies(sandbox)
    lease.push_fenced(update)
    assert sandbox.origin.get_sha("main") == update.new


def test_a_landing_with_an_unknown_result_is_not_reported_as_rejected(sandbox, host):
    lease, update = host.expect_acquired(), host.create_trunk_update()
    script = f"mv HEAD '{sandbox.make_unique_path('HEAD')}'; exit 1"
    install_hook(sandbox.origin, "pre-receive", script)
    with pytest.raises(RemoteUnreachableError):
        lease.push_fenced(update)


@pytest.mark.slow
def test_a_landing_that_timed_out_cannot_complete_later(sandbox, host):
    lease, complete_push = host.expect_acquired(), stall_trunk_pushes(sandbox)
    with pytest.raises(PushTimeoutError):
        lease.push_fenced(host.create_trunk_update(), timeout=2)
    with pytest.raises(AssertionError, match="but expected"):
        complete_push()


@pytest.mark.slow
def test_a_landing_that_timed_out_but_completed_before_the_fence_succeeds(sandbox, host):
    lease, update = host.expect_acquired(), host.create_trunk_update()
    stall_trunk_pushes(sandbox, completes_on_next_push=True)
    lease.push_fenced(update, timeout=2)
    assert sandbox.origin.get_sha("main") == update.new
    assert not lease.is_lost


def test_a_heartbeat_that_completed_late_keeps_the_lease(sandbox, host):
    lease, update = host.expect_acquired(), host.create_trunk_update()
    text = sandbox.origin.run_git("log", "--format=%B", LEASE_BRANCH)
    write_foreign_lease(sandbox.origin, text.replace("nonce: ", "nonce: late"))
    lease.push_fenced(update)
    assert sandbox.origin.get_sha("main") == update.new


def test_a_remote_without_atomic_pushes_is_still_fenced(sandbox, host):
    sandbox.origin.run_git("config", "receive.advertiseAtomic", "false")
    lease, update = host.expect_acquired(), host.create_trunk_update()
    list_pushes = record_pushes(sandbox)
    lease.push_fenced(update, host.create_state_update("one"))
    assert list_pushes() == [[LEASE_BRANCH], ["main"], [STATE_BRANCH]]
    write_foreign_lease(sandbox.origin)
    with pytest.raises(LeaseLostError):
        lease.push_fenced(RefUpdate("main", update.new, update.old))
    assert sandbox.origin.get_sha("main") == update.new


def test_landings_and_heartbeats_do_not_conflict(sandbox, host):
    host.acquirer.timing = LockConfig(ttl=600, heartbeat=0.01)
    with host.expect_acquired() as lease:
        for _ in range(5):
            lease.push_fenced(host.create_trunk_update())
            wait_for_heartbeats(host)
    assert sandbox.origin.run_git("rev-list", "--count", "main") == "6"
    assert host.fetch_lease().expires == 0


def test_only_the_third_consecutive_failed_heartbeat_abandons_the_lease(sandbox, host):
    host.acquirer.timing, log = FAST_HEARTBEAT, sandbox.make_unique_path("heartbeats")
    lease, push_counts = host.expect_acquired(), []
    lease.on_lost = lambda: push_counts.append(len(log.read_text()))
    accept_only_third = f"printf . >> '{log}'; [ $(wc -c < '{log}') -eq 3 ]"
    install_hook(sandbox.origin, "pre-receive", accept_only_third)
    with lease:
        wait_until(lambda: push_counts)
        with pytest.raises(LeaseLostError):
            lease.push_fenced(host.create_trunk_update())
    assert push_counts == [6]


def test_a_heartbeat_detects_that_the_lease_is_lost(sandbox, host):
    host.acquirer.timing = FAST_HEARTBEAT
    lease = host.expect_acquired()
    foreign_sha = write_foreign_lease(sandbox.origin)
    with lease:
        wait_until(lambda: lease.is_lost)
    assert sandbox.origin.get_sha(LEASE_BRANCH) == foreign_sha


@pytest.mark.slow
def test_heartbeats_continue_while_liveness_is_extended_and_stop_without_progress(host):
    host.acquirer.timing = LockConfig(ttl=0.4, heartbeat=0.2)
    with host.expect_acquired() as lease:
        with lease.extend_liveness(600):
            wait_for_heartbeats(host, 6)
        wait_until(lambda: host.fetch_lease().expires < time.time(), "the lease to expire")
        with lease.extend_liveness(600):
            wait_for_heartbeats(host)
