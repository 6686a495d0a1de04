import signal

import pytest

from batten_invoke.commands.lock import run_lock
from batten_invoke.errors import InvalidRequestError
from batten_invoke.git.remote import RemoteUnreachableError
from tests.lease.lease_fixture import LEASE_BRANCH, Host, install_hook, write_foreign_lease
from tests.sandbox import render_toml, wait_until, write_script


@pytest.fixture
def expect_lock(monkeypatch, capsys):
    """A function that runs `lock` in this process, checks its exit status and returns stderr."""

    def run_action(repository, *arguments, status=0, **options):
        monkeypatch.chdir(repository.path)
        actual_status, stderr = run_lock(*arguments, **options), capsys.readouterr().err
        assert actual_status == status, stderr
        return stderr

    return run_action


@pytest.mark.slow
def test_exactly_one_of_eight_concurrent_acquisitions_succeeds(sandbox):
    sandbox.create_project()
    arrivals = sandbox.make_unique_path("arrivals")
    # No push completes until all eight have been sent, so every clone saw a free lease.
    barrier = f"echo >> '{arrivals}'; until [ $(wc -l < '{arrivals}') -ge 8 ]; do sleep 0.1; done"
    install_hook(sandbox.origin, "pre-receive", barrier)
    clones = [sandbox.create_clone() for _ in range(8)]
    processes = [clone.start_inv("lock", "acquire") for clone in clones]
    statuses = [process.status for process in processes]
    assert sorted(statuses) == [0] + [1] * 7
    winner = Host(clones[statuses.index(0)])
    assert all(winner.name in process.stderr for process in processes)


@pytest.mark.parametrize("remote", [True, False])
def test_only_the_owning_worktree_renews_and_releases(sandbox, expect_lock, remote):
    other = sandbox.create_project(remote=remote)
    owner = other.add_worktree("fix/é#$'x")
    expect_lock(owner, "acquire")
    for action in ("acquire", "renew", "held", "status"):
        assert "fix/é#$'x" in expect_lock(owner, action)
    for action in ("acquire", "renew", "held", "status", "release"):
        expect_lock(other, action, status=1)
    expect_lock(owner, "release")
    assert "\nexpires: 0\n" in (sandbox.origin or other).run_git("log", "--format=%B", LEASE_BRANCH)
    assert "lock acquire" in expect_lock(owner, "renew", status=1)
    expect_lock(other, "acquire")


@pytest.mark.slow
def test_an_unreachable_remote_is_not_a_free_lease(sandbox, expect_lock):
    repository = sandbox.create_project()
    repository.run_git("remote", "set-url", "origin", sandbox.make_unique_path("missing"))
    for arguments in (["acquire"], ["release"], ["authorises", "a/b"]):
        with pytest.raises(RemoteUnreachableError):
            expect_lock(repository, *arguments)
    repository.run_inv("lock", "status", status=2)


def test_held_requires_a_heartbeat_of_margin(sandbox, host, expect_lock):
    expect_lock(host.repository, "acquire")
    lease, text = host.fetch_lease(), sandbox.origin.run_git("log", "--format=%B", LEASE_BRANCH)
    text = text.replace(f"expires: {lease.expires}", f"expires: {lease.acquired_at + 25}")
    write_foreign_lease(sandbox.origin, text)
    assert "lock renew" in expect_lock(host.repository, "held", status=1)


@pytest.mark.parametrize(
    ("lease", "finding"),
    [({"text": "\x1b[2Jsecret"}, "malformed"), ({"ttl": 365 * 86400}, "beyond one TTL")],
)
@pytest.mark.slow
def test_an_invalid_lease_is_reported_and_held_for_a_ttl(sandbox, expect_lock, lease, finding):
    repository = sandbox.create_project(lock={"ttl": 1, "heartbeat": 0.5})
    write_foreign_lease(sandbox.origin, **lease)
    assert finding in expect_lock(repository, "check", status=1)
    assert "secret" not in expect_lock(repository, "status", status=1)
    expect_lock(repository, "acquire", status=1)
    expect_lock(repository, "acquire", wait="60")
    expect_lock(repository, "check")
    assert "batten-host" not in sandbox.origin.run_git("branch")


def test_repeated_single_attempts_acquire_an_expired_lease(sandbox, expect_lock):
    repository = sandbox.create_project(lock={"ttl": 600, "heartbeat": 1})
    write_foreign_lease(sandbox.origin, ttl=-1000)
    assert "--wait" in expect_lock(repository, "acquire", status=1)
    wait_until(lambda: run_lock("acquire") == 0)


def test_authorises_does_not_write_the_lease(sandbox, expect_lock):
    repository = sandbox.create_project()
    sha = write_foreign_lease(sandbox.origin)
    expect_lock(repository, "authorises", "their/branch")
    assert "their/branch" in expect_lock(repository, "authorises", "our/branch", status=3)
    assert sandbox.origin.get_sha(LEASE_BRANCH) == sha
    write_foreign_lease(sandbox.origin, branch=None, ttl=60)
    assert "Warning" in expect_lock(repository, "authorises", "our/branch")
    assert "branch:" in expect_lock(repository, "check", status=1)


@pytest.mark.slow
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP])
def test_hold_sends_heartbeats_until_a_signal_and_then_releases(sandbox, number):
    repository = sandbox.create_project(lock={"ttl": 60, "heartbeat": 0.1})
    holder = repository.start_inv("lock", "hold").wait_for_stderr("Holding")
    wait_until(lambda: len(sandbox.origin.run_git("reflog", LEASE_BRANCH).splitlines()) > 2)
    holder.send_signal(number).expect_exit(0)
    assert Host(repository).fetch_lease().expires == 0


@pytest.mark.slow
def test_a_suspended_holder_loses_the_lease_and_does_not_overwrite_it(sandbox, expect_lock):
    repository = sandbox.create_project(lock={"ttl": 1, "heartbeat": 0.5})
    holder = repository.start_inv("lock", "hold").wait_for_stderr("Holding")
    holder.send_signal(signal.SIGSTOP)
    expect_lock(sandbox.create_clone(), "acquire", wait="60")
    sha = sandbox.origin.get_sha(LEASE_BRANCH)
    holder.send_signal(signal.SIGCONT).expect_exit(1)
    assert sandbox.origin.get_sha(LEASE_BRANCH) == sha


@pytest.mark.slow
def test_an_interrupted_waiter_withdraws_its_ticket(sandbox, host, expect_lock):
    write_foreign_lease(sandbox.origin, ttl=100)
    waiter = host.repository.start_inv("lock", "acquire", "--wait", "100")
    waiter.wait_for_stderr("position 1")
    assert host.name in expect_lock(host.repository, status=1)
    waiter.send_signal(signal.SIGINT).expect_exit(130)
    assert "batten-host" not in sandbox.origin.run_git("branch")


def test_the_worktrees_timing_applies_only_while_trunk_has_no_config(host, expect_lock):
    def acquire_and_get_ttl():
        expect_lock(host.repository, "acquire")
        lease = host.fetch_lease()
        return lease.expires - lease.acquired_at

    host.repository.commit_files({"batten.toml": render_toml(lock={"ttl": 1000})})
    assert 1000 <= acquire_and_get_ttl() < 1100
    host.repository.run_git("push", "-q")
    host.repository.write_files({"batten.toml": render_toml(lock={"ttl": 5000})})
    assert 1000 <= acquire_and_get_ttl() < 1100


@pytest.mark.parametrize(("start", "end"), [("freeze", "unfreeze"), ("acquire", "release")])
def test_an_invalid_config_on_trunk_cannot_keep_landing_stopped(sandbox, expect_lock, start, end):
    repository, other = sandbox.create_project(), sandbox.create_clone()
    expect_lock(repository, start)
    other.commit_files({"batten.toml": "[land\n"})
    other.run_git("push", "-q")
    assert "batten.toml on main" in expect_lock(repository, end)
    Host(repository).expect_acquired().release()
    expect_lock(repository, "status")


def test_another_trunk_has_its_own_lease(sandbox, expect_lock):
    repository = sandbox.create_project()
    repository.run_git("push", "-q", "origin", "main:release/1.x")
    write_foreign_lease(sandbox.origin)
    assert "release --to release/1.x" in expect_lock(repository, "acquire", to="release/1.x")
    assert sandbox.origin.get_sha(f"{LEASE_BRANCH}-release%2F1.x")


def test_acquiring_needs_no_git_identity_or_branch_and_runs_no_hook(sandbox, expect_lock):
    repository = sandbox.create_project()
    (sandbox.home / ".gitconfig").write_text("[user]\nuseConfigOnly = true\n")
    write_script(repository.path / ".git/hooks/pre-push", "exit 1")
    repository.run_git("checkout", "-q", "--detach")
    expect_lock(repository, "acquire")
    expect_lock(repository, "authorises", "main", status=3)


@pytest.mark.parametrize(
    ("arguments", "wait"),
    [
        (["grab"], ""),
        (["authorises"], ""),
        (["status", "a/b"], ""),
        (["renew"], "5"),
        (["acquire"], "nan"),
        (["acquire", "a\nexpires: 0"], ""),
    ],
)
def test_invalid_arguments_acquire_nothing(sandbox, expect_lock, arguments, wait):
    with pytest.raises(InvalidRequestError):
        expect_lock(sandbox.create_project(), *arguments, wait=wait)
    assert LEASE_BRANCH not in sandbox.origin.run_git("branch")
