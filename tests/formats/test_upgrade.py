"""Today's commands on a clone and a remote in the state in which the release left them.

The paths are spelled out here, not computed by the product, because they are part of the format.
"""

import hashlib
import json
import os
import re
import shutil

import pytest

from batten_invoke.clone import Clone
from batten_invoke.gate.receipts import is_verified
from batten_invoke.git.trunk import Trunk
from batten_invoke.policy import read_last_fetched_policy
from tests.formats.released import FIXTURES, read_json_lines
from tests.landing.landing_fixture import LandingFixture
from tests.sandbox import Repository


def compute_digest(text):
    return hashlib.sha256(text.encode()).hexdigest()[:16]


def compute_host_name(token):
    """Return the name that the release gives the clone whose `host` symlink is `token`."""
    machine = os.uname().nodename
    label = re.sub(r"[^a-z0-9]", "", machine.partition(".")[0].lower())[:20] or "host"
    return f"{label}-{compute_digest(f'{token.readlink()} {token.lstat().st_ino} {machine}')[:8]}"


@pytest.fixture
def repository(sandbox):
    """A clone in which `add/first` and `add/rebased` landed, and three branches are queued."""
    snapshot = json.loads((FIXTURES / "clone.json").read_text())
    repository = Repository(sandbox, sandbox.make_unique_path("clone"))
    origin = sandbox.origin = Repository(sandbox, sandbox.make_unique_path("origin"))
    for each, options in ((repository, []), (origin, ["--bare"])):
        each.path.mkdir()
        each.run_git("init", "-q", *options)
    repository.run_git("fast-import", "--quiet", stdin=snapshot["history"])
    repository.run_git("reset", "-q", "--hard")
    repository.run_git("remote", "add", "origin", origin.path)
    repository.run_git("push", "-q", "origin", "refs/remotes/origin/*:refs/heads/*")
    repository.run_git("remote", "set-head", "origin", "main")

    git_directory = repository.path.resolve() / ".git"
    state_directory = git_directory / "batten" / compute_digest(str(git_directory))
    for name in (*snapshot["files"], *snapshot["symlinks"]):
        (state_directory / name).parent.mkdir(parents=True, exist_ok=True)
    for name, target in snapshot["symlinks"].items():
        (state_directory / name).symlink_to(target)
    host = compute_host_name(state_directory / "host")
    for name, text in snapshot["files"].items():
        (state_directory / name).write_text(re.sub(r"host-[0-9a-f]{8}", host, text))
    return repository


@pytest.mark.slow
def test_queued_submissions_get_their_outcomes(repository, sandbox):
    status = repository.run_inv("status", "--json").json
    assert [entry["branch"] for entry in status["queue"]] == ["add/a", "add/bad", "add/b"]

    # This branch contains a commit that the release landed under another SHA.
    repository.add_worktree("add/new", {"rebased": "edited"}, "add/rebased").run_inv("land")
    LandingFixture(sandbox).wait_for_drivers()

    landed = sandbox.origin.run_git("log", "--reverse", "--format=%s", "main").splitlines()
    assert landed[1:] == [f"Change {name}" for name in ("first", "rebased", "a", "b", "rebased")]
    status = repository.run_inv("status", "--json").json
    assert (status["queue"], status["problems"]) == ([], [])
    assert status["totals"] == {"landed": 5, "blamed": 1}


def test_verify_receipt_that_names_no_gate_is_ignored(repository):
    clone, sha = Clone.from_directory(repository.path), repository.get_sha("add/b")
    assert (clone.state_directory / "verified" / compute_digest(sha)).is_file()
    assert not is_verified(clone, sha, read_last_fetched_policy(Trunk.from_clone(clone)))


@pytest.mark.slow
def test_stats_of_the_journal_are_unchanged(repository):
    shutil.copy(FIXTURES / "journal.jsonl", repository.path / ".git/batten")
    expected = read_json_lines("output/stats.jsonl")[-1]
    del expected["period"], expected["trend"]  # They depend on the current time.

    actual = repository.run_inv("stats", "--json").json

    assert {name: actual[name] for name in expected} == expected


@pytest.mark.slow
def test_slot_waiter_is_listed(repository):
    metadata = read_json_lines("records/slot_metadata.jsonl")[0]
    ticket = repository.path / ".git/batten/slots/line" / f"{1:020}-00000000.run"
    ticket.parent.mkdir(parents=True)
    ticket.with_suffix(".json").write_text(json.dumps(metadata))
    os.mkfifo(ticket)

    with ticket.open("r+b", buffering=0):  # A waiter is alive while its FIFO is open.
        status = repository.run_inv("status", "--json", env={"BATTEN_TEST_CAP": "1"}).json

    (waiter,) = status["slots"]["waiters"]
    for name in ("label", "worktree", "pid", "since"):
        assert waiter[name] == metadata[name]
