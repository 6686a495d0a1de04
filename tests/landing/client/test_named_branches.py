"""`land --branch`: landing and withdrawing from another worktree."""

import json
import signal

import pytest

from tests.sandbox import write_script

pytestmark = pytest.mark.slow


def start_land(repo, names, *options, env=None):
    arguments = [f"--branch={name}" for name in names]
    command = ("python", "-m", "batten_invoke", "land", "--json")
    return repo.start_process(*command, *arguments, *options, env=env)


def parse_codes(process):
    return [(each["branch"], each["code"]) for each in map(json.loads, process.stdout.splitlines())]


def test_branches_share_one_run_and_only_those_with_no_worktree_move(project):
    repo = project.create_repository()
    occupied, removed, dirty = map(project.create_branch, "abc")
    repo.run_git("worktree", "remove", removed.path)
    dirty.write_files({"c": "edited"})
    repo.write_files({"tasks.py": "# The caller's own edits do not concern other branches.\n"})
    project.push_directly({"direct": ""})
    submitted_sha = occupied.get_sha()

    process = start_land(repo, ["add/a", "add/c", "add/a~1", "add/b", "add/a"]).expect_exit(2)

    assert parse_codes(process) == [
        ("add/a", "landed"),
        ("add/c", "uncommitted-changes"),
        ("add/a~1", "unknown-branch"),
        ("add/b", "landed"),
    ]
    assert "land --branch add/c" in process.stderr
    assert (project.files, len(project.gate.started)) == ({"direct", "a", "b"}, 1)
    assert (occupied.get_sha(), repo.get_sha("add/b")) == (submitted_sha, project.tip)
    assert not (occupied.path / "direct").exists()
    start_land(occupied, []).expect_exit(0)
    assert (occupied.get_sha(), len(project.gate.started)) == (repo.get_sha("add/b~"), 1)


def test_ctrl_c_withdraws_only_what_its_own_command_submitted(project):
    repo = project.create_repository()
    project.gate.block_runs()
    author = start_land(project.create_branch("a"), [], env={"TZ": "Asia/Tokyo"})
    project.gate.wait_for_runs(1)
    project.create_branch("b")
    amended = project.create_branch("c")
    lead = start_land(repo, ["add/a", "add/b", "add/c", "nope"]).wait_for_stderr("in the queue")
    amended.commit_files({"c": "amended"})
    start_land(amended, [], "--no-wait").expect_exit(0)

    lead.send_signal(signal.SIGINT).expect_exit(130)

    codes = [code for _, code in parse_codes(lead)]
    assert codes == ["queued", "withdrawn", "superseded", "unknown-branch"]
    project.gate.unblock_runs()
    assert author.expect_exit(0).json["code"] == "landed"
    project.wait_for_drivers()
    assert project.files == {"a", "c"}


def test_ctrl_c_in_the_authors_worktree_withdraws_an_earlier_submission(project):
    repo = project.create_repository()
    project.gate.block_runs()
    worktree = project.create_branch("a")
    queued_sha = start_land(worktree, [], "--no-wait").expect_exit(0).json["head"]
    worktree.commit_files({"newer": ""})
    write_script(repo.path / ".git/hooks/pre-push", "echo blocked; exec sleep 600")
    landing = start_land(worktree, []).wait_for_stderr("blocked")

    outcome = landing.send_signal(signal.SIGINT).expect_exit(130).json

    assert (outcome["code"], outcome["head"]) == ("withdrawn", queued_sha)


def test_a_deleted_branch_can_be_withdrawn(project):
    repo = project.create_repository()
    project.gate.block_runs()
    repo.run_git("worktree", "remove", project.create_branch("a").path)
    assert start_land(repo, ["add/a"], "--no-wait").expect_exit(0).json["code"] == "queued"
    repo.run_git("branch", "-D", "add/a")
    process = start_land(repo, ["add/a", "main"], "--withdraw").expect_exit(4)
    assert parse_codes(process) == [("add/a", "withdrawn"), ("main", "not-queued")]
