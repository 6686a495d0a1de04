"""The landing push, against remotes that reject it, stall, or have changed."""

import os
import shutil
import signal

import pytest

from tests.landing.driver_fixture import DriverFixture
from tests.lease.lease_fixture import Host, record_pushes
from tests.sandbox import wait_until, write_script

pytestmark = pytest.mark.slow

SHORT_LEASE = {"ttl": 3, "heartbeat": 0.5}


def create_barrier(sandbox):
    """Return a shell command, a file that it creates, and a file that it then waits for."""
    reached, resume = map(sandbox.make_unique_path, ("reached", "resume"))
    return f"touch {reached}; while [ ! -e {resume} ]; do sleep 0.02; done", reached, resume


def test_a_rejected_push_reports_the_remotes_reason_and_is_not_retried(project):
    project.create_repository()
    log = project.sandbox.make_unique_path("log")
    reject = f"echo rejected >> {log}; echo 'main is protected' >&2; exit 1"
    write_script(
        project.upstream.path / "hooks/pre-receive", f"if grep -q heads/main; then {reject}; fi"
    )
    outcome = project.create_branch("a").run_inv("land", "--json", status=3).json
    assert "main is protected" in outcome["reason"]
    project.wait_for_drivers()
    assert (log.read_text(), project.is_released) == ("rejected\n", True)


def test_a_slow_upload_does_not_lose_the_lease(project):
    project.create_repository(lock=SHORT_LEASE)
    worktree = project.create_branch("a")
    barrier, reached, resume = create_barrier(project.sandbox)
    # Stall any push that brings the commit, which is in quarantine while this hook runs.
    has_commit = f"git cat-file -e {worktree.get_sha()}"
    is_quarantined = f"{has_commit} && ! env -u GIT_OBJECT_DIRECTORY {has_commit}"
    write_script(
        project.upstream.path / "hooks/pre-receive",
        f"if {is_quarantined}; then {barrier}; fi 2>/dev/null",
    )
    landing = worktree.start_inv("land")
    wait_until(reached.exists)
    project.sandbox.create_clone().run_inv("lock", "acquire", "--wait", "6", status=1)
    resume.touch()
    landing.expect_exit(0)
    project.wait_for_drivers()
    assert len(project.gate.started) == 1
    assert project.upstream.run_git("for-each-ref", "refs/heads/batten-host") == ""


def test_a_push_that_was_delayed_until_the_lease_expired_moves_nothing(project):
    project.create_repository(lock=SHORT_LEASE)
    barrier, reached, resume = create_barrier(project.sandbox)
    finished = project.sandbox.make_unique_path("finished")
    wrapper = write_script(
        project.sandbox.make_unique_path("bin") / "git",
        f"""case " $* " in *" push "*":refs/heads/main "*)
            {barrier}; trap 'touch {finished}' EXIT
        esac
        {shutil.which("git")} "$@" """,
    )
    variables = {"PATH": f"{wrapper.parent}{os.pathsep}{os.environ['PATH']}"}
    landing = project.create_branch("a").start_inv("land", env=variables)
    wait_until(reached.exists)
    (driver,) = project.list_drivers()
    driver.suspend()
    holder_line = project.lease.split("\n")[1]
    new_holder = project.sandbox.create_clone().start_inv("lock", "hold", "--wait", "60")
    wait_until(lambda: holder_line not in project.lease)
    resume.touch()
    wait_until(finished.exists)
    driver.resume()
    landing.wait_for_stderr("waiting for the lease")
    assert (project.files, project.is_released) == (set(), False)
    new_holder.send_signal(signal.SIGINT)
    landing.expect_exit(0)


def test_a_remote_without_atomic_pushes_works(project):
    project.create_repository()
    project.upstream.run_git("config", "receive.advertiseAtomic", "false")
    outcomes = project.land_as_batch(project.create_branch("a"), project.create_branch("bad-x"))
    assert [outcome["status"] for outcome in outcomes] == [0, 1]


def test_an_unreachable_remote_gives_no_verdict_and_leaks_no_token(project):
    repo = project.create_repository(lock=SHORT_LEASE)
    repo.run_git("remote", "set-url", "origin", f"file://me:s3cret@{project.sandbox.path}/missing")
    process = project.create_branch("a").run_inv("land", "--json", status=3)
    assert "Cannot reach origin" in process.json["reason"]
    project.wait_for_drivers()
    stored = [path.read_text() for path in (repo.path / ".git/batten").rglob("*") if path.is_file()]
    assert "s3cret" not in "".join([process.stdout, process.stderr, *stored])


def test_an_authentication_failure_gives_no_verdict_and_the_remediation(project):
    repo = project.create_repository()
    ssh = write_script(
        project.sandbox.make_unique_path("ssh"),
        "echo 'Permission denied (publickey).' >&2; exit 255",
    )
    repo.run_git("remote", "set-url", "origin", "git@forge.invalid:x")
    variables = {"GIT_SSH_COMMAND": str(ssh)}
    assert "SSH agent" in project.create_branch("a").run_inv("land", status=3, env=variables).stderr


def test_a_host_with_a_continuous_queue_yields_the_lease_to_another(project):
    project.create_repository()
    project.gate.block_runs()
    project.create_branch("first").run_inv("land", "--no-wait")
    project.gate.wait_for_runs(1)
    other = project.create_branch("other", project.sandbox.create_clone()).start_inv("land")
    other.wait_for_stderr("waiting for the lease")
    late = project.create_branch("late")
    # Block the landing push, so that more work arrives before the queue is empty.
    barrier, reached, resume = create_barrier(project.sandbox)
    write_script(
        project.upstream.path / "hooks/pre-receive", f"if grep -q heads/main; then {barrier}; fi"
    )
    project.gate.unblock_runs()
    wait_until(reached.exists)
    late.run_inv("land", "--no-wait")
    resume.touch()
    other.expect_exit(0)
    late.run_inv("land")
    assert project.subjects.index("Change other") < project.subjects.index("Change late")


@pytest.mark.parametrize(
    "message", ["not json", '{"format":1,"outcomes":7}', "x" * 2_000_000], ids=len
)
def test_corrupt_shared_state_blocks_nothing_and_reuses_no_checkout_name(project, message):
    project.create_repository()
    project.create_branch("a").run_inv("land")
    project.wait_for_drivers()
    corrupt_sha = project.upstream.run_git("commit-tree", "main^{tree}", stdin=message)
    project.upstream.run_git("update-ref", "refs/heads/batten-state/main", corrupt_sha)
    assert "batten-state/main" in project.create_branch("b").run_inv("land").stderr
    assert len({run.detail for run in project.gate.started}) == 2


def test_shared_state_from_a_later_release_is_refused_and_kept(project):
    project.create_repository()
    newer_sha = project.upstream.run_git("commit-tree", "main^{tree}", stdin='{"format":3}')
    project.upstream.run_git("update-ref", "refs/heads/batten-state/main", newer_sha)
    assert "Upgrade batten-invoke" in project.create_branch("a").run_inv("land", status=2).stderr
    assert project.upstream.get_sha("batten-state/main") == newer_sha


@pytest.mark.parametrize("deny_deletes", [False, True])
def test_three_hosts_land_one_change_each_in_eight_pushes(project, deny_deletes):
    """Each acquires, then lands and releases at once. Two of them publish a ticket first."""
    project.create_repository()
    project.upstream.run_git("config", "receive.denyDeletes", str(deny_deletes))
    pushes = project.sandbox.make_unique_path("pushes")
    write_script(project.upstream.path / "hooks/pre-receive", f"cat >/dev/null; echo >>{pushes}")
    trees = [project.create_branch(name, project.sandbox.create_clone()) for name in "abc"]
    project.gate.block_runs()
    landings = [trees[0].start_inv("land")]
    project.gate.wait_for_runs(1)
    landings += [t.start_inv("land").wait_for_stderr("waiting for the lease") for t in trees[1:]]
    project.gate.unblock_runs()
    assert [landing.status for landing in landings] == [0, 0, 0]
    project.wait_for_drivers()
    assert project.is_released
    assert deny_deletes or len(pushes.read_text()) == 8


def test_the_last_landing_push_of_a_term_releases_the_lease(sandbox):
    driver = DriverFixture(sandbox, batch=1)
    driver.submit_branch("a")
    driver.submit_branch("b")
    list_pushes = record_pushes(sandbox)
    assert driver.run_driver() == {"a": "landed", "b": "landed"}
    assert ["main" in branches for branches in list_pushes()] == [False, True, True]
    assert Host(driver.repo).fetch_lease().expires == 0
