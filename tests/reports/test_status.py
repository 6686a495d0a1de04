"""`inv status`, on a queue in each of the states that people ask about."""

import json
import re
import shlex
import signal

import pytest

from batten_invoke.cli.script import run_tasks
from tests.sandbox import wait_until, write_script
from tests.terminal import open_shell

pytestmark = pytest.mark.slow


def snapshot_files(directory):
    """Return the modification time of each file, except in the object store that a fetch fills."""
    paths = set(directory.rglob("*")) - set(directory.glob(".git/objects/**/*"))
    return {path: path.stat().st_mtime_ns for path in paths if path.is_file()}


def test_status_shows_this_branchs_position_and_the_active_run(project):
    repo = project.create_repository(queue={"cap": 1}, land={"batch": 1})
    project.gate.block_runs()
    first, second = project.create_branch("a"), project.create_branch("b")
    project.enqueue_while_frozen(first, second)
    project.gate.wait_for_runs(1)
    repo.start_inv("queue", "true").wait_for_stderr("Waiting for a test slot")

    status = second.run_inv("status", "--json").json
    assert [(e["branch"], e["state"]) for e in status["queue"]] == [
        ("add/a", "grading"),
        ("add/b", "waiting"),
    ]
    assert status["lease"]["holder"] == status["queue"][0]["host"] == status["host"]
    assert [(c["name"], c["state"]) for c in status["checkouts"]] == [
        ("sluice/try/main/1", "active")
    ]
    assert [run["label"] for run in status["slots"]["waiters"]] == ["true"]

    output = second.run_inv("status").stdout
    assert output.startswith("add/b is at queue position 2: waiting")
    assert "held by this host for add/a" in output
    assert "sluice/try/main/1: 1 change" in output
    assert status["runs"][0]["log"] in output
    assert "1 of 1 in use, 1 waiting" in output


def test_status_gives_this_branchs_outcome_until_the_branch_changes(project):
    project.create_repository()
    worktree = project.create_branch("bad-x")
    assert "is not queued. To land it, run: inv land" in worktree.run_inv("status").stdout
    log = worktree.run_inv("land", "--json", status=1).json["log"]
    output = worktree.run_inv("status").stdout
    assert output.startswith("add/bad-x fails on main")
    assert f"Log: {log}" in output
    worktree.commit_files({"bad-x": None})
    assert "is not queued" in worktree.run_inv("status").stdout
    project.wait_for_drivers()
    assert re.search(
        r"blamed .* ago  add/bad-x \(", project.sandbox.create_clone().run_inv("status").stdout
    )


def test_status_shows_the_running_step_and_a_failing_trunk_until_trunk_moves(project):
    step = '[[step]]\nname = "{}"\ncommand = "{}"\n'.format
    config = step("lint", "test -e batten.toml") + step("unit", project.gate.command)
    repo = project.sandbox.create_project({"batten.toml": config, "bad-x": ""})
    project.gate.report_failures()
    project.gate.block_runs()
    landing = repo.add_worktree("add/a", {"a": ""}).start_inv("land").wait_for_stderr("step unit")
    assert "1 change, step unit" in repo.run_inv("status").stdout
    project.gate.unblock_runs()
    landing.expect_exit(3)

    (failure,) = repo.run_inv("status", "--json").json["trunk_failures"]
    assert (failure["step"], failure["failures"]) == ("unit", ["x"])
    assert re.search(r"failed step unit .* ago: x\n +/.*\.log\n", repo.run_inv("status").stdout)
    steps = {step["name"]: step for step in repo.run_inv("stats", "--json").json["steps"]}
    assert steps["unit"]["runs"] + steps["unit"]["probes"] == len(project.gate.started)
    assert (steps["lint"]["failures"], steps["unit"]["failures"]) == (0, len(project.gate.ended))
    repo.commit_files({"bad-x": None})
    repo.run_git("push", "-q")
    assert repo.run_inv("status", "--json").json["trunk_failures"] == []


def test_status_changes_nothing_and_starts_no_driver(project):
    repo = project.create_repository(queue={"cap": 1})
    before = snapshot_files(repo.path)
    assert "Queue      empty" in repo.run_inv("status").stdout
    assert snapshot_files(repo.path) == before

    repo.run_inv("lock", "acquire")
    worktree = project.create_branch("a")
    worktree.start_inv("land").wait_for_stderr("waiting for the lease").send_signal(signal.SIGKILL)
    project.list_drivers()[0].kill()
    project.wait_for_drivers()
    before = snapshot_files(repo.path), snapshot_files(project.upstream.path)
    assert "waiting for a driver.\nTo start one, run: inv land" in worktree.run_inv("status").stdout
    assert (snapshot_files(repo.path), snapshot_files(project.upstream.path)) == before
    assert project.list_drivers() == []


@pytest.mark.parametrize("trunk_is_known", [True, False])
def test_with_the_remote_unreachable_the_local_part_is_still_shown(project, trunk_is_known):
    repo = project.create_repository(trunk="master")
    project.create_branch("a").run_inv("land")
    project.wait_for_drivers()
    if not trunk_is_known:
        repo.run_git("remote", "set-head", "origin", "--delete")
    repo.run_git("remote", "set-url", "origin", project.sandbox.path / "nowhere")
    output = repo.run_inv("status").stdout
    assert "Lease      unknown. Cannot reach origin" in output
    assert re.search(r"Recent +landed .* add/a", output)
    assert repo.run_inv("status", "--json").json["lease"] is None


def test_a_remote_that_hangs_times_out(project):
    repo = project.create_repository()
    repo.run_git(
        "config",
        "remote.origin.uploadPack",
        write_script(project.sandbox.make_unique_path("hang"), "sleep 600"),
    )
    assert "timed out after 1 s" in repo.run_inv("status", env={"BATTEN_GIT_TIMEOUT": "1"}).stdout


def test_the_suggested_command_clears_a_held_checkout(project):
    repo = project.create_repository(checkout={"release": "false", "release_retries": 0})
    project.create_branch("a").run_inv("land")
    project.wait_for_drivers()
    host = repo.run_inv("status", "--json").json["host"]
    assert (
        f"--accept-failure  # on {host}" in project.sandbox.create_clone().run_inv("status").stdout
    )
    output = repo.run_inv("status").stdout
    assert "sluice/try/main/1 is held after 1 failed teardown (exit status 1)" in output
    repo.start_process(
        *shlex.split(re.search("inv release .* --accept-failure", output)[0])
    ).expect_exit(0)
    assert "Checkouts" not in repo.run_inv("status").stdout


def test_a_corrupt_record_is_named_and_hides_nothing_else(project):
    repo = project.create_repository()
    project.create_branch("a").run_inv("land")
    project.create_branch("b").run_inv("land")
    project.wait_for_drivers()
    corrupt = min((repo.path / ".git/batten").glob("**/outcomes/*.json"))
    corrupt.write_text("{")
    output = repo.run_inv("status").stdout
    assert f"Problems   {corrupt} is corrupt" in output
    assert "add/b" in output


@pytest.mark.parametrize("has_color", [True, False])
def test_a_long_queue_fits_one_screen_and_names_stay_text(project, has_color):
    repo = project.create_repository()
    project.create_branch("landed").run_inv("land")
    project.wait_for_drivers()
    repo.run_inv("lock", "acquire", "x")
    names = [f"a/{n}\x9b<b>" + "long" * 30 for n in range(7)]
    worktrees = [repo.add_worktree(name, {name[2]: ""}) for name in names]
    for worktree in worktrees:
        worktree.run_inv("land", "--no-wait")
    with open_shell(repo.path, **({} if has_color else {"NO_COLOR": "1"})) as terminal:
        screen = terminal.send_keys("inv status\n").wait_for_text("ready> ")
    assert bool(re.search(r"\x1b\[3\dm", screen)) == has_color
    assert "a/0\\x9b<b>long" in screen
    lines = re.sub(r"\x1b\[\d+m", "", screen).splitlines()
    assert "and 2 more" in screen
    assert len(lines) < 24
    assert max(map(len, lines)) == 80


def test_watch_follows_a_landing_until_ctrl_c(project):
    repo = project.create_repository()
    project.gate.block_runs()
    with open_shell(repo.path) as terminal:
        terminal.send_keys("inv status --watch; echo ended $?\n").wait_for_text("empty")
        project.create_branch("a").run_inv("land", "--no-wait")
        terminal.wait_for_text("testing")
        project.gate.unblock_runs()
        terminal.wait_for_text("Recent")
        terminal.send_keys("\x03").wait_for_text("ended 0")


def test_ctrl_c_without_watch_exits_130(monkeypatch):
    def raise_interrupt():
        raise KeyboardInterrupt

    monkeypatch.setattr("batten_invoke.clone.Clone.from_directory", raise_interrupt)
    assert run_tasks(["status"]) == 130


def test_watch_as_json_is_one_line_per_poll_and_ends_with_its_reader(project):
    watch = (
        project.create_repository()
        .start_process("sh", "-c", "inv status --watch --json | head -n 2")
        .expect_exit(0)
    )
    first, second = map(json.loads, watch.stdout.splitlines())
    assert first["at"] < second["at"]
    assert watch.stderr == ""


def test_another_hosts_offer_is_listed_in_the_queue(project):
    repo = project.create_repository(land={"share": True})
    repo.run_inv("lock", "acquire")
    project.create_branch("a", project.sandbox.create_clone()).run_inv("land", "--no-wait")
    (entry,) = wait_until(lambda: repo.run_inv("status", "--json").json["queue"])
    assert (entry["branch"], entry["step"]) == ("add/a", "offered to the lease holder")
