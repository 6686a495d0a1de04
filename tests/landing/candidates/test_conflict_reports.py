"""What `land` says about conflicts: in a dry run, at submission, and in a refusal."""

import json

import pytest

from batten_invoke.commands.land import run_land
from batten_invoke.landing.client.options import LandOptions

PATH = "a [b].txt"


@pytest.fixture
def branches(project):
    """The worktrees of `first` and `second`, which change the same line."""
    repo = project.create_repository({PATH: "base\n", "docs/index": ""})
    return [repo.add_worktree(name, {PATH: f"{name}\n"}) for name in ("first", "second")]


def test_a_dry_run_compares_each_branch_with_those_before_it(
    project, branches, monkeypatch, capsys
):
    branches[1].write_files({PATH: "uncommitted\n"})
    monkeypatch.chdir(project.repo.path)
    assert run_land(LandOptions(dry_run=True), ["first", "second"], as_json=True) == 0
    first, second = map(json.loads, capsys.readouterr().out.splitlines())
    assert (first["code"], first["conflicts"]) == ("no-conflict", [])
    assert (second["code"], len(second["notes"])) == ("queued-conflict", 1)
    (conflict,) = second["conflicts"]
    assert (conflict["path"], conflict["branch"], conflict["queued"]) == (PATH, "first", True)
    assert not list(project.repo.path.glob(".git/batten/**/queue/*"))


@pytest.mark.parametrize("location", ["own worktree", "other worktree", "no worktree"])
def test_the_printed_commands_resolve_a_conflict_with_trunk(
    project, branches, monkeypatch, capsys, location
):
    project.push_directly({PATH: "trunk\n"})
    worktree = branches[0]
    if location == "no worktree":
        project.repo.run_git("worktree", "remove", worktree.path)
        worktree = project.repo
    caller = worktree if location == "own worktree" else project.repo
    monkeypatch.chdir(caller.path / "docs")
    assert run_land(LandOptions(dry_run=True), ["first"], as_json=True) == 2
    output = capsys.readouterr()
    (conflict,) = json.loads(output.out)["conflicts"]
    assert conflict["sha"] == project.tip
    assert "\n  trunk\n" in output.err

    rebase, _, add, resume, _ = output.err.splitlines()[-5:]
    caller.start_process("sh", "-c", f"cd docs && {rebase}").expect_exit(1)
    worktree.write_files({PATH: "both\n"})
    caller.start_process("sh", "-c", f"cd docs && {add} && {resume}").expect_exit(0)
    assert run_land(LandOptions(dry_run=True), ["first"], as_json=True) == 0


@pytest.mark.slow
def test_a_conflict_with_a_queued_change_is_a_warning_and_then_a_refusal(project, branches):
    project.gate.block_runs()
    command = ("python", "-m", "batten_invoke", "land", "--json")
    options = ("--branch=first", "--branch=second", "--no-wait")
    queueing = project.repo.start_process(*command, *options).expect_exit(0)
    outcomes = map(json.loads, queueing.stdout.splitlines())
    assert [[c["branch"] for c in each["conflicts"]] for each in outcomes] == [[], ["first"]]
    landing = branches[1].start_process(*command).wait_for_stderr(f"{PATH} conflicts with")
    project.gate.unblock_runs()
    (conflict,) = landing.expect_exit(2).json["conflicts"]
    assert (conflict["branch"], conflict["queued"]) == ("first", False)
