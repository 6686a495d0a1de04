"""End to end: an error affects only what it concerns, and landing survives transient ones."""

import pytest

from tests.sandbox import render_toml, wait_until, write_script

pytestmark = pytest.mark.slow


def test_a_commit_that_the_remote_rejects_does_not_stop_its_batch(project):
    project.create_repository()
    hook = """while read old new ref; do
        [ "$ref" = refs/heads/main ] && git log --format=%s "$old..$new" | grep -q forbidden &&
            { echo "this subject is not allowed" >&2; exit 1; }
    done; exit 0"""
    write_script(project.upstream.path / "hooks/pre-receive", hook)
    outcomes = project.land_as_batch(*map(project.create_branch, ["a", "b", "forbidden", "c"]))
    assert [outcome["status"] for outcome in outcomes] == [0, 0, 3, 0]
    assert "this subject is not allowed" in outcomes[2]["reason"]
    assert project.files == {"a", "b", "c"}


def test_a_run_that_is_refused_ends_only_its_own_submission(project):
    """The new gate discards PYTHONPATH, so it would import the worktree's code."""
    repo = project.create_repository()
    site_packages = project.sandbox.home / ".local/lib/python3.11/site-packages"
    site_packages.mkdir(parents=True)
    (site_packages / "project.pth").write_text(f"{repo.path}\n")
    policy = render_toml(land={"gate": "PYTHONPATH=src python3 -c pass"})
    tree = repo.add_worktree("edit/gate", {"batten.toml": policy})
    outcomes = project.land_as_batch(tree, project.create_branch("a"), project.create_branch("b"))
    assert [outcome["status"] for outcome in outcomes] == [2, 0, 0]


def test_a_pass_survives_an_outage_of_the_remote(project):
    repo = project.create_repository()
    attempts = project.sandbox.make_unique_path("attempts")
    for service in ("upload", "receive"):
        wrapper = f'[ -e {attempts} ] || exec git {service}-pack "$@"; echo >>{attempts}; exit 1'
        script = write_script(project.sandbox.make_unique_path(service), wrapper)
        repo.run_git("config", f"remote.origin.{service}pack", script)
    project.gate.block_runs()
    landing = project.create_branch("a").start_inv("land")
    project.gate.wait_for_runs(1)
    attempts.touch()
    project.gate.unblock_runs()
    wait_until(lambda: attempts.stat().st_size >= 12 or landing.popen.poll() is not None)
    attempts.unlink()
    landing.expect_exit(0)
    assert len(project.gate.started) == 1


def test_garbage_collection_during_the_gate_does_not_remove_the_candidate(project):
    repo = project.create_repository()
    tree = project.create_branch("a")
    project.push_directly({"direct": ""})
    project.gate.block_runs()
    landing = tree.start_inv("land")
    project.gate.wait_for_runs(1)
    repo.run_git("gc", "-q", "--prune=now")
    project.gate.unblock_runs()
    landing.expect_exit(0)
    assert project.files == {"a", "direct"}
