"""`inv verify`, its receipts, and the teardown of a worktree's checkout."""

import shutil

import pytest

from batten_invoke.clone import Clone
from batten_invoke.commands.release import run_release
from batten_invoke.commands.verify import run_verify
from batten_invoke.gate import receipts
from tests.checkouts.checkout_fixture import (
    START_SERVER,
    CheckoutFixture,
    build_policy,
    build_wait_command,
    call_command,
    get_error_code,
    is_listening,
    read_checkouts,
    read_events,
    read_lines,
)
from tests.sandbox import render_toml, wait_until


def has_receipt(repo, gate, sha=None):
    clone = Clone.from_directory(repo.path)
    return receipts.is_verified(clone, sha or repo.get_sha(), build_policy(gate))


def test_a_passed_run_records_a_receipt_and_leaves_no_checkout(sandbox):
    gate = 'test -e added -a "$BATTEN_TEST_SLOT"'
    repo = sandbox.create_project(land={"gate": gate})
    worktree = repo.add_worktree("add/file", {"added": ""})

    assert call_command(worktree, run_verify) == 0
    assert call_command(repo, run_verify) == 1

    assert has_receipt(repo, gate, worktree.get_sha())
    assert not has_receipt(repo, gate)
    assert read_checkouts(repo) == []


@pytest.mark.parametrize(
    ("edits", "gate"),
    [
        ({"a": "edited"}, "git checkout -q a"),
        ({}, "echo edited > a"),
        ({}, "git commit -q --allow-empty -m moved"),
    ],
)
def test_there_is_no_receipt_unless_one_unmodified_commit_was_tested(sandbox, edits, gate):
    repo = sandbox.create_project({"a": ""}, land={"gate": gate})
    original_sha = repo.get_sha()
    repo.write_files(edits)

    assert call_command(repo, run_verify) == 0

    assert not has_receipt(repo, gate, original_sha)
    assert not has_receipt(repo, gate)


def test_the_gate_is_trunks_and_own_policy_records_no_receipt(sandbox, capsys):
    repo = sandbox.create_project(land={"gate": "echo 'the cause'; false"})
    worktree = repo.add_worktree("weaken", {"batten.toml": render_toml(land={"gate": "true"})})

    assert call_command(worktree, run_verify) == 1
    assert "  the cause\n" in capsys.readouterr().err
    assert call_command(worktree, run_verify, own_policy=True) == 0

    assert not has_receipt(worktree, "true")


def test_a_receipt_from_another_trunks_weaker_gate_does_not_count(sandbox):
    repo = sandbox.create_project(land={"gate": "false"})
    other = repo.add_worktree("other", {"batten.toml": render_toml(land={"gate": "true"})})
    other.run_git("push", "-q", "origin", "other")

    assert call_command(repo, run_verify, to="other") == 0

    assert has_receipt(repo, "true")
    assert not has_receipt(repo, "false")


def test_verify_works_offline_and_is_refused_without_a_policy(sandbox):
    repo = sandbox.create_project(land={"gate": "true"})
    shutil.rmtree(sandbox.origin.path)

    assert call_command(repo, run_verify) == 0
    assert get_error_code(sandbox.create_project(), run_verify) == "no-policy"


def test_receipts_are_bounded(host, monkeypatch):
    monkeypatch.setattr(receipts, "MAX_RECEIPTS", 3)
    policy, shas = build_policy(), "0123456789"

    for sha in shas:
        receipts.record_receipt(host.clone, sha, policy)

    assert sum(receipts.is_verified(host.clone, sha, policy) for sha in shas) == 3


@pytest.mark.slow
def test_two_runs_in_one_worktree_are_serialized_and_get_the_same_ports(sandbox):
    ports, unblock = sandbox.path / "ports", sandbox.path / "unblock"
    gate = f'echo "$BATTEN_PORT_WEB" >> {ports}; {build_wait_command(unblock)}'
    repo = sandbox.create_project(land={"gate": gate}, checkout={"ports": ["web"]})
    first = repo.start_inv("verify")
    wait_until(lambda: read_lines(ports))

    second = repo.start_inv("verify").wait_for_stderr("Waiting")
    assert len(read_lines(ports)) == 1
    unblock.touch()
    first.expect_exit(0)
    second.expect_exit(0)
    repo.add_worktree("other").run_inv("verify")

    first_port, second_port, other_worktree_port = read_lines(ports)
    assert first_port == second_port != other_worktree_port


def test_a_worktrees_failing_teardown_is_neither_published_nor_retried(sandbox):
    attempts = sandbox.path / "attempts"
    checkout = {"ports": ["web"], "release": f"pwd >> {attempts}; false"}
    repo = sandbox.create_project(land={"gate": START_SERVER}, checkout=checkout)
    worktree = repo.add_worktree("add/a", {"a": ""})
    assert call_command(worktree, run_verify) == 0
    port = read_checkouts(repo)[0].ports["web"]
    wait_until(lambda: is_listening(port))

    assert call_command(worktree, run_release) == 1
    CheckoutFixture(repo).run_cleanup_pass()
    assert call_command(repo, run_release) == 0  # This worktree has no checkout.
    assert read_lines(attempts) == [str(worktree.path)]
    assert "batten-host" not in sandbox.origin.run_git("for-each-ref")

    assert call_command(worktree, run_release, accept_failure=True) == 0
    assert (read_checkouts(repo), is_listening(port), len(read_lines(attempts))) == ([], False, 1)
    assert (worktree.path / "a").exists()


def test_a_deleted_worktree_can_be_torn_down_without_a_landing_or_a_policy(sandbox):
    repo = sandbox.create_project(land={"gate": START_SERVER}, checkout={"ports": ["web"]})
    worktree = repo.add_worktree("add/a")
    assert call_command(worktree, run_verify) == 0
    [checkout] = read_checkouts(repo)
    wait_until(lambda: is_listening(checkout.ports["web"]))
    shutil.rmtree(worktree.path)
    repo.write_files({"batten.toml": "broken ["})

    assert get_error_code(repo, run_release, checkout.name) == "checkout-gone"
    assert get_error_code(repo, run_release, checkout.name, gone=True) == "conflicting-options"
    assert call_command(repo, run_release, gone=True) == 0

    assert (read_checkouts(repo), is_listening(checkout.ports["web"])) == ([], False)
    assert read_events(repo, "gone")[0]["ran"] is False
