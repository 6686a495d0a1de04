"""What an author can do to a submission, and what happens to it when a process is killed."""

import errno
import json
import os
import pty
import shutil
import signal
import socket
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import pytest

from batten_invoke.clone import Clone
from batten_invoke.commands.land import run_land
from batten_invoke.landing import driver_process
from batten_invoke.landing.client.landing_client import LandingClient
from batten_invoke.landing.client.options import LandOptions
from tests.sandbox import render_toml, wait_until, write_script

pytestmark = pytest.mark.slow

QUEUE_STATUS = "in the queue"


@pytest.fixture
def blocked_landing(project):
    """A worktree, and its `inv land` whose gate has started and is blocked."""
    project.create_repository()
    project.gate.block_runs()
    worktree = project.create_branch("a")
    landing = worktree.start_inv("land", "--json")
    project.gate.wait_for_runs(1)
    return worktree, landing.wait_for_stderr(QUEUE_STATUS)


def test_uncommitted_edits_are_refused_and_untracked_files_are_noted(project):
    project.create_repository()
    worktree = project.create_branch("a")
    worktree.write_files({"a": "edited", "draft": "untracked"})
    outcome = worktree.run_inv("land", "--json", status=2).json
    assert (outcome["outcome"], outcome["code"]) == ("refused", "uncommitted-changes")
    assert "edits: a." in outcome["reason"]
    worktree.run_git("stash")
    (note,) = worktree.run_inv("land", "--json").json["notes"]
    assert "draft" in note
    assert (worktree.path / "draft").exists()
    assert worktree.run_git("stash", "list") != ""


def test_a_new_file_with_no_commit_is_refused_unless_it_predates_the_landing(project):
    worktree = project.create_repository().add_worktree("add/a")
    worktree.write_files({"forgotten": "", "draft": ""})
    outcome = worktree.run_inv("land", "--json", status=2).json
    assert outcome["code"] == "untracked-files"
    assert "draft, forgotten" in outcome["reason"]
    worktree.commit_files({"forgotten": ""})
    worktree.run_inv("land")
    worktree.run_inv("land")
    worktree.write_files({"newer": ""})
    assert "files: newer." in worktree.run_inv("land", status=2).stderr


def test_a_detached_head_is_refused(project):
    project.create_repository().run_git("switch", "-q", "--detach")
    assert project.repo.run_inv("land", "--json", status=2).json["code"] == "detached-head"


@pytest.mark.parametrize(
    ("error", "code"),
    [
        (TypeError("a bug"), "internal-error"),
        (OSError(errno.EROFS, "Read-only file system", "/clone/.git"), "permission-denied"),
    ],
    ids=["bug", "read-only"],
)
def test_an_unexpected_error_is_no_verdict(project, monkeypatch, capsys, tmp_path, error, code):
    def raise_error(*_):
        raise error

    monkeypatch.chdir(project.create_repository().path)
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    monkeypatch.setattr(LandingClient, "_ensure_connection", raise_error)
    assert run_land(LandOptions(), [], True) == 3
    output = capsys.readouterr()
    assert json.loads(output.out)["code"] == code
    assert error.args[-1] in output.err
    assert "Traceback" not in output.err
    logs = [log for log in tmp_path.glob("*.log") if str(log) in output.err]
    assert ["Traceback" in log.read_text() for log in logs] == [True] * (code == "internal-error")


def test_a_broken_dependency_does_not_exit_as_blame(project, tmp_path):
    project.create_repository()
    (tmp_path / "platformdirs.py").touch()
    variables = {"PYTHONPATH": f"{tmp_path}:{os.environ['PYTHONPATH']}", "TMPDIR": str(tmp_path)}
    process = project.create_branch("a").run_inv("land", "--json", status=3, env=variables)
    assert process.json["code"] == "internal-error"


def test_an_unwritable_state_directory_is_named(project):
    project.create_repository()
    # File modes do not restrict root, but nobody can create a directory inside a file.
    (project.sandbox.home / ".local").touch()
    outcome = project.create_branch("a").run_inv("land", "--json", status=2).json
    assert outcome["code"] == "directory-not-writable"
    assert str(project.sandbox.home / ".local") in outcome["reason"]


def test_a_variable_that_only_trunks_unfetched_policy_passes_reaches_the_gate(project):
    project.create_repository()
    worktree = project.create_branch("a")
    land = {"gate": f'test "$MODE" = mine && {project.gate.command}'}
    project.push_directly({"batten.toml": render_toml(land=land, checkout={"pass_env": ["MODE"]})})
    hook_log = project.sandbox.make_unique_path("hook-log")
    write_script(project.repo.path / ".git/hooks/pre-push", f"echo ran >> {hook_log}")
    worktree.run_inv("land", env={"MODE": "mine"})
    assert (len(project.gate.started), hook_log.read_text()) == (1, "ran\n")


def test_ctrl_c_withdraws_and_cancels_the_run(project, blocked_landing):
    _, landing = blocked_landing
    assert landing.send_signal(signal.SIGINT).expect_exit(130).json["outcome"] == "withdrawn"
    project.wait_for_drivers()
    assert (project.files, project.gate.ended, project.is_released) == (set(), [], True)
    assert project.sandbox.list_processes() == []


def test_a_withdrawal_from_another_terminal_reaches_the_waiting_client(project, blocked_landing):
    worktree, landing = blocked_landing
    worktree.run_inv("land", "--withdraw", status=4)
    landing.expect_exit(4)
    project.gate.unblock_runs()
    project.wait_for_drivers()
    assert project.files == set()


def test_withdrawing_a_branch_that_is_not_queued_is_refused(project):
    project.create_repository()
    process = project.create_branch("a").run_inv("land", "--withdraw", "--json", status=2)
    assert process.json["code"] == "not-queued"


def test_a_withdrawal_during_the_push_reports_the_landing(project):
    project.create_repository()
    pushing, resume = map(project.sandbox.make_unique_path, ("pushing", "resume"))
    block = f"touch {pushing}; while [ ! -e {resume} ]; do sleep 0.02; done"
    write_script(
        project.upstream.path / "hooks/pre-receive", f"if grep -q heads/main; then {block}; fi"
    )
    worktree = project.create_branch("a")
    worktree.run_inv("land", "--no-wait")
    wait_until(pushing.exists)
    withdrawal = worktree.start_inv("land", "--withdraw", "--json")
    state = project.repo.path / ".git/batten"
    wait_until(lambda: list(state.glob("**/withdrawals/*.json")) or withdrawal.popen.poll())
    resume.touch()
    assert withdrawal.expect_exit(0).json["outcome"] == "landed"


def test_a_withdrawal_after_the_gate_has_passed_stops_the_push(project, blocked_landing):
    worktree, landing = blocked_landing
    (driver,) = project.list_drivers()
    driver.suspend()
    project.gate.unblock_runs()
    wait_until(lambda: project.gate.ended)
    worktree.run_inv("land", "--withdraw", status=4)
    driver.resume()
    landing.expect_exit(4)
    project.wait_for_drivers()
    assert project.files == set()


@pytest.mark.parametrize("signal_number", [signal.SIGTERM, signal.SIGHUP, signal.SIGKILL])
def test_a_killed_client_stays_queued_and_the_next_reports_its_outcome(
    project, blocked_landing, signal_number
):
    worktree, landing = blocked_landing
    landing.send_signal(signal_number).expect_exit(-signal_number)
    project.gate.unblock_runs()
    project.wait_for_drivers()
    assert project.files == {"a"}
    assert "landed on main" in worktree.run_inv("land").stderr
    assert "already on main" in worktree.run_inv("land").stderr
    assert len(project.gate.started) == 1


def test_undelivered_blame_is_reported_once_and_then_retested(project):
    project.create_repository()
    worktree = project.create_branch("bad-x")
    assert worktree.run_inv("land", "--no-wait", "--json").json["outcome"] == "queued"
    project.wait_for_drivers()
    run_count = len(project.gate.started)
    process = worktree.run_inv("land", "--json", status=1)
    assert "Fix it, then run: inv land" in process.stderr
    assert "earlier submission" in process.json["notes"][-1]
    assert len(project.gate.started) == run_count
    assert "Unconfirmed: " in worktree.run_inv("land", status=1).stderr
    assert len(project.gate.started) > run_count


def test_two_clients_in_one_worktree_share_one_submission_and_one_update(project):
    project.create_repository()
    worktree = project.create_branch("a")
    project.push_directly({"direct": ""})
    project.gate.block_runs()
    first = worktree.start_inv("land", "--json")
    project.gate.wait_for_runs(1)
    second = worktree.start_inv("land", "--json").wait_for_stderr(QUEUE_STATUS)
    project.gate.unblock_runs()
    assert first.expect_exit(0).json == second.expect_exit(0).json
    assert (len(project.gate.started), worktree.get_sha()) == (1, project.tip)


def test_the_submitted_head_lands_and_newer_commits_are_untouched(project):
    project.create_repository()
    worktree = project.create_branch("a")
    project.push_directly({"direct": ""})
    project.gate.block_runs()
    landing = worktree.start_inv("land", "--json")
    project.gate.wait_for_runs(1)
    newer_sha = worktree.commit_files({"newer": ""})
    project.gate.unblock_runs()
    assert len(landing.expect_exit(0).json["notes"]) == 1
    assert (project.files, worktree.get_sha()) == ({"direct", "a"}, newer_sha)
    assert worktree.run_git("status", "--porcelain") == ""


def test_a_git_note_follows_a_rebased_commit(project):
    project.create_repository().run_git("config", "notes.rewriteRef", "refs/notes/commits")
    worktree = project.create_branch("a")
    worktree.run_git("notes", "add", "-m", "Reviewed")
    project.push_directly({"direct": ""})
    worktree.run_inv("land")
    assert worktree.run_git("notes", "show", project.tip) == "Reviewed"


def test_a_new_head_supersedes_the_queued_one(project, blocked_landing):
    worktree, first = blocked_landing
    worktree.run_git("commit", "-q", "--amend", "-m", "Better")
    second = worktree.start_inv("land")
    assert "superseded" in first.expect_exit(4).stderr
    project.gate.unblock_runs()
    second.expect_exit(0)
    assert project.subjects == ["Better"]


def test_a_waiting_client_replaces_a_killed_driver(project, blocked_landing):
    _, landing = blocked_landing
    project.list_drivers()[0].kill()
    project.gate.wait_for_runs(2)
    project.gate.unblock_runs()
    landing.expect_exit(0)
    assert len({run.detail for run in project.gate.started}) == 2


def test_a_terminated_driver_releases_the_lease(project):
    project.create_repository()
    project.gate.block_runs()
    project.create_branch("a").run_inv("land", "--no-wait")
    project.gate.wait_for_runs(1)
    project.list_drivers()[0].terminate()
    project.wait_for_drivers()
    assert project.is_released


def test_the_driver_outlives_the_worktree_and_branch_that_started_it(project):
    repo = project.create_repository()
    worktree = project.create_branch("a")
    repo.run_inv("lock", "acquire")
    worktree.run_inv("land", "--no-wait")
    repo.run_git("worktree", "remove", worktree.path)
    repo.run_git("branch", "-D", "add/a")
    repo.run_git("reflog", "expire", "--expire=now", "--all")
    repo.run_git("gc", "-q", "--prune=now")
    repo.run_inv("lock", "release")
    project.wait_for_drivers()
    assert project.files == {"a"}


def test_deleting_the_virtualenv_that_started_the_driver_fails_no_other_landing(project):
    virtualenv = project.sandbox.make_unique_path("venv")
    venv.create(virtualenv, symlinks=True)
    (site_packages,) = virtualenv.glob("lib/*/site-packages")
    site_packages.rmdir()
    site_packages.symlink_to(sysconfig.get_path("purelib"))
    gate = f'{project.gate.command} && test -d "${{VIRTUAL_ENV:-/}}"'
    repo = project.create_repository(land={"gate": gate})
    repo.run_inv("lock", "acquire")
    arguments = [virtualenv / "bin/python", "-m", "batten_invoke", "land", "--no-wait"]
    variables = {"VIRTUAL_ENV": str(virtualenv)}
    project.create_branch("a").start_process(*arguments, env=variables).expect_exit(0)
    landing = project.create_branch("b").start_inv("land").wait_for_stderr(QUEUE_STATUS)
    shutil.rmtree(virtualenv)
    repo.run_inv("lock", "release")
    landing.expect_exit(0)


def test_the_driver_inherits_no_descriptor_of_its_client(project):
    project.create_repository()
    project.gate.block_runs()
    read_end, write_end = os.pipe()
    subprocess.run(
        ["inv", "land", "--no-wait"],
        cwd=project.create_branch("a").path,
        stderr=write_end,
        pass_fds=[write_end],
        check=True,
    )
    os.close(write_end)
    project.gate.wait_for_runs(1)
    with open(read_end) as pipe:
        assert "is queued" in pipe.read()


def test_the_listener_stays_open_until_the_driver_acknowledges_it(monkeypatch):
    def is_listening():
        with socket.socket(socket.AF_UNIX) as connection:
            return connection.connect_ex("driver.sock") == 0

    channel, driver_end = socket.socketpair()
    monkeypatch.setattr(driver_process, "_spawn_driver", lambda _: channel)
    with driver_end:
        with socket.socket(socket.AF_UNIX) as listener:
            listener.bind("driver.sock")
            listener.listen(socket.SOMAXCONN)
            driver_process.start_driver(Clone(Path(), Path()), ("", "main", True), listener)
        driver_end.recv(1024)  # A plain read discards the descriptor in transit, as macOS may.
        assert is_listening()
    wait_until(lambda: not is_listening())


def test_land_under_the_wrapper_works_at_a_cap_of_one(project):
    project.create_repository(queue={"cap": 1})
    project.create_branch("a").run_inv("queue", "inv", "land")
    assert project.files == {"a"}


def test_a_driver_that_gets_no_slot_releases_the_lease(project):
    repo = project.create_repository(queue={"cap": 1}, lock={"ttl": 2, "heartbeat": 0.5})
    acquired = project.sandbox.make_unique_path("acquired")
    slot_holder = repo.start_inv("queue", "sh", "-c", f"touch {acquired}; exec sleep 600")
    wait_until(acquired.exists)
    landing = project.create_branch("a").start_inv("land").wait_for_stderr("its run to start")
    project.create_branch("b", project.sandbox.create_clone()).run_inv("land")
    slot_holder.send_signal(signal.SIGTERM)
    landing.expect_exit(0)
    assert project.subjects == ["Change b", "Change a"]


def test_a_corrupt_submission_blocks_no_landing(project):
    repo = project.create_repository()
    repo.run_inv("lock", "acquire")
    worktree = project.create_branch("a")
    worktree.run_inv("land", "--no-wait")
    project.list_drivers()[0].kill()
    (record,) = (repo.path / ".git/batten").glob("**/queue/*.json")
    record.write_text('{"format": 1, "id"')
    repo.run_inv("lock", "release")
    project.create_branch("b").run_inv("land")
    worktree.run_inv("land")
    assert project.files == {"a", "b"}


def test_on_a_terminal_progress_is_one_live_line_and_names_are_not_markup(project):
    project.create_repository()
    project.gate.block_runs()
    worktree = project.repo.add_worktree("add/<b>{x}", {"a": ""})
    master, slave = pty.openpty()
    landing = subprocess.Popen(
        [sys.executable, "-m", "batten_invoke", "land"],
        cwd=worktree.path,
        env={**os.environ, "TERM": "xterm", "COLUMNS": "200"},
        stderr=slave,
    )
    screen = b""
    while screen.count(b"add/<b>{x} is number 1 in the queue") < 3:
        screen += os.read(master, 4096)
    assert b"\n" not in screen
    project.gate.unblock_runs()
    assert landing.wait() == 0
    os.close(master)
    os.close(slave)
