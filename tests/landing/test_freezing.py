"""`lock freeze`: nothing lands until `lock unfreeze`, and nothing that waits is lost."""

import json
import time
from unittest.mock import patch

import pytest

from batten_invoke.commands.lock import run_lock
from batten_invoke.commands.status import run_status
from batten_invoke.errors import InvalidRequestError, UnsupportedFormatError
from batten_invoke.git.remote import PushError
from batten_invoke.landing.freezing import write_freeze
from batten_invoke.landing.shared_state import SharedState
from batten_invoke.lease.held_lease import LeasePreemptedError
from batten_invoke.lease.lease_status import Freeze
from batten_invoke.serialization import decode_record
from tests.landing.driver_fixture import DriverFixture
from tests.lease.lease_fixture import LONG_TIMING, STATE_BRANCH, Host, install_hook, record_pushes
from tests.sandbox import wait_until

FREEZE = Freeze("elsewhere-1234", "Test", 1_800_000_000, "release day")


@pytest.fixture
def lock_in(monkeypatch):
    """A function that runs `lock` in this process, and returns its exit status."""

    def run_action(repository, *arguments, **options):
        monkeypatch.chdir(repository.path)
        return run_lock(*arguments, **options)

    return run_action


def read_state(sandbox):
    return json.loads(sandbox.origin.run_git("log", "--format=%B", STATE_BRANCH))


def block_first_push(sandbox, pattern):
    """Stop the first push whose commands match `pattern`, just before it locks its refs.

    Returns a file that exists while the push is stopped. Deleting the file resumes the push.
    """
    once, blocked = sandbox.make_unique_path("once"), sandbox.make_unique_path("blocked")
    script = f"""
        grep -q '{pattern}' && mkdir '{once}' 2>/dev/null && touch '{blocked}' || exit 0
        while [ -e '{blocked}' ]; do sleep 0.02; done"""
    install_hook(sandbox.origin, "pre-receive", script)
    return blocked


@pytest.mark.slow
def test_a_landing_push_that_the_server_has_received_loses_to_a_freeze(project, sandbox):
    project.create_repository(land={"max_laps": 0, "max_waits": 0}, lock={"heartbeat": 3})
    other_clone, old_tip = sandbox.create_clone(), project.tip
    blocked = block_first_push(sandbox, "refs/heads/main$")
    landing = project.create_branch("a").start_inv("land")
    wait_until(blocked.exists, "the landing push")
    other_clone.run_inv("lock", "freeze", "--reason", "release day")
    blocked.unlink()
    wait_until(lambda: "release day" in landing.stderr or landing.popen.poll() is not None)
    assert (project.tip, landing.popen.poll()) == (old_tip, None)

    other_clone.run_inv("lock", "unfreeze")
    landing.expect_exit(0)
    assert (project.files, project.gate.full_runs) == ({"a"}, 1)
    project.assert_invariants()


@pytest.mark.slow
def test_a_freeze_that_loses_to_a_landing_push_is_retried(project, sandbox):
    project.create_repository()
    project.gate.block_runs()
    landing = project.create_branch("a").start_inv("land")
    project.gate.wait_for_runs(1)
    blocked = block_first_push(sandbox, "batten-land-lock")
    freezing = sandbox.create_clone().start_inv("lock", "freeze")
    wait_until(blocked.exists, "the freeze's push")
    project.gate.unblock_runs()
    landing.expect_exit(0)
    blocked.unlink()
    freezing.expect_exit(0)
    state = read_state(sandbox)
    assert (state["landed"], state["freeze"]["user"]) == (1, "Test")


@pytest.mark.slow
def test_without_a_remote_a_preempted_landing_is_undone_and_can_be_withdrawn(project):
    repo = project.create_repository(remote=False)
    project.gate.block_runs()
    worktree = project.create_branch("a")
    landing = worktree.start_inv("land")
    project.gate.wait_for_runs(1)
    repo.run_inv("lock", "freeze")
    project.gate.unblock_runs()
    landing.wait_for_stderr("frozen by")
    assert (project.files, repo.run_git("status", "--porcelain", "-uno")) == (set(), "")
    worktree.run_inv("land", "--withdraw", status=4)


def test_submissions_outlast_a_freeze_and_conflicts_are_reported_during_it(sandbox):
    driver = DriverFixture(sandbox, {"shared": "old"}, max_laps=0, max_waits=0)
    other = Host(sandbox.create_clone())
    driver.submit_branch("waiting")
    driver.submit_branch("conflicting", files={"shared": "ours"})
    other.repository.commit_files({"shared": "theirs"})
    other.repository.run_git("push", "-q")
    write_freeze(other.trunk, FREEZE, LONG_TIMING)
    list_pushes, poll_times = record_pushes(sandbox), []

    def unfreeze_after_polls():
        poll_times.append(driver.now)
        if len(poll_times) == 4:
            assert [submission.branch for submission in driver.store.list_submissions()] == [
                "waiting"
            ]
            assert (list_pushes(), driver.requests) == ([], [])
            write_freeze(other.trunk, None, LONG_TIMING)

    driver.on_wait = unfreeze_after_polls
    assert driver.run_driver() == {"waiting": "landed", "conflicting": "conflict"}
    assert 4 * 3 <= poll_times[3] <= 4 * 5


def test_an_offered_submission_can_be_withdrawn_during_a_freeze(sandbox):
    driver = DriverFixture(sandbox, share=True)
    other = Host(sandbox.create_clone())
    other.expect_acquired()
    driver.submit_branch("offered")

    def freeze_and_withdraw():
        assert driver.now < 30, "the withdrawal was not granted"
        if not driver.store.list_withdrawal_requests():
            assert driver.store.get_offered_ids()
            write_freeze(other.trunk, FREEZE, LONG_TIMING)
            driver.store.request_withdrawal("offered")

    driver.on_wait = freeze_and_withdraw
    assert driver.run_driver() == {"offered": "withdrawn"}
    assert "/queue/" not in sandbox.origin.run_git("branch")


@pytest.mark.parametrize("is_atomic", [True, False])
def test_a_freeze_fences_off_the_holder_and_deletes_no_ref(sandbox, is_atomic):
    holder, other = Host(sandbox.create_project()), Host(sandbox.create_clone())
    sandbox.origin.run_git("config", "receive.advertiseAtomic", is_atomic)
    sandbox.origin.run_git("config", "receive.denyDeletes", True)
    lease, update = holder.expect_acquired(), holder.create_trunk_update()
    write_freeze(other.trunk, FREEZE, LONG_TIMING)
    with pytest.raises(LeasePreemptedError):
        lease.push_fenced(update)
    assert sandbox.origin.get_sha("main") == update.old
    write_freeze(holder.trunk, None, LONG_TIMING)
    assert read_state(sandbox)["freeze"] is None
    holder.expect_acquired()


def test_a_freeze_never_expires_and_does_not_stop_ci(sandbox, lock_in):
    repository = sandbox.create_project()
    assert lock_in(repository, "freeze", reason="first") == 0
    assert lock_in(other_clone := sandbox.create_clone(), "freeze") == 0
    assert read_state(sandbox)["freeze"]["reason"] == "first"
    assert lock_in(other_clone, "authorises", "any/branch") == 0
    with patch("time.time", return_value=time.time() + 400 * 86400):
        for action in ("status", "acquire", "release"):
            assert lock_in(other_clone, action) == 1
    assert [lock_in(other_clone, action) for action in ("unfreeze", "unfreeze", "acquire")] == [
        0
    ] * 3


def test_a_release_that_reads_only_format_1_refuses_the_state_only_while_frozen(sandbox):
    trunk = Host(sandbox.create_project()).trunk
    write_freeze(trunk, FREEZE, LONG_TIMING)
    with pytest.raises(UnsupportedFormatError):
        decode_record(SharedState, json.dumps(read_state(sandbox)).encode(), "", max_version=1)
    write_freeze(trunk, None, LONG_TIMING)
    assert read_state(sandbox)["format"] == 1


def test_a_freeze_from_the_remote_is_shown_as_one_bounded_line(sandbox, lock_in, capsys):
    repository = sandbox.create_project()
    text = "start\x1b[2J\nend" + "x" * 100_000
    write_freeze(Host(repository).trunk, Freeze(text, text, 0, text), LONG_TIMING)
    lock_in(repository, "status")
    run_status()
    run_status(as_json=True)
    output = capsys.readouterr()
    for page in (output.out, output.err):
        assert "1970-01-01 00:00 UTC: start\\x1b[2J end" in page
        assert "\x1b" not in page and len(page) < 3000
    assert json.loads(output.out.splitlines()[-1])["freeze"]["at"] == 0


def test_a_rejected_freeze_is_an_error_and_leaves_the_lease_free(sandbox, lock_in):
    host = Host(sandbox.create_project())
    install_hook(sandbox.origin, "pre-receive", "! grep -q batten-state")
    with pytest.raises(PushError):
        lock_in(host.repository, "freeze")
    host.expect_acquired()


@pytest.mark.parametrize(
    ("arguments", "reason"), [(["freeze"], "x" * 201), (["hold"], "why"), (["freeze", "why"], "")]
)
def test_an_invalid_reason_is_refused(arguments, reason):
    with pytest.raises(InvalidRequestError, match="--reason"):
        run_lock(*arguments, reason=reason)
