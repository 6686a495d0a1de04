import json
import os
from contextlib import redirect_stdout

import pytest

from batten_invoke.clone import Clone
from batten_invoke.commands.land import run_land
from batten_invoke.git.trunk import Trunk
from batten_invoke.landing.client.options import LandOptions
from batten_invoke.landing.queue_store import QueueStore


@pytest.mark.parametrize(
    ("options", "names"),
    [
        (LandOptions(withdraw=True, no_wait=True), []),
        (LandOptions(withdraw=True, squash=True), []),
        (LandOptions(withdraw=True, dry_run=True), []),
        (LandOptions(dry_run=True, no_wait=True), []),
        (LandOptions(message="Fix it"), []),
        (LandOptions(squash=True, message=" \n"), []),
        (LandOptions(squash=True, message="Fix it"), ["a", "b"]),
    ],
)
def test_contradictory_options_are_refused_for_each_branch(capsys, options, names):
    assert run_land(options, names, as_json=True) == 2
    outcomes = map(json.loads, capsys.readouterr().out.splitlines())
    expected = [(name, "invalid-options") for name in names or [None]]
    assert [(outcome["branch"], outcome["code"]) for outcome in outcomes] == expected


def test_a_closed_stdout_changes_neither_the_outcomes_nor_the_exit_status(capsys):
    read_end, write_end = os.pipe()
    os.close(read_end)
    with open(write_end, "w") as pipe, redirect_stdout(pipe):
        assert run_land(LandOptions(message="Fix it"), ["a", "b"], as_json=True) == 2
    assert len(capsys.readouterr().err.splitlines()) == 2


@pytest.mark.slow
def test_the_options_of_the_command_line_reach_the_submission(project):
    repo = project.create_repository()
    project.gate.block_runs()
    options = ("--wait-for-trunk", "--priority", "--squash", "--message=Fix it")
    project.create_branch("a").run_inv("land", "--no-wait", *options)
    (queued,) = QueueStore(Trunk.from_clone(Clone.from_directory(repo.path))).list_submissions()
    assert (queued.wait_for_trunk, queued.priority, queued.squash) == (True, True, True)
    assert (queued.message, queued.own_policy) == ("Fix it", False)


def test_the_next_command_repeats_the_options_that_decide_what_lands():
    options = LandOptions(to="v1", no_wait=True, squash=True, message="It's $x")
    expected = """land --branch a --to v1 --squash --message 'It'"'"'s $x'"""
    assert options.format_land_command("a").endswith(expected)
