import os
import shutil
import tempfile
from contextlib import contextmanager
from pathlib import Path

import pytest

from batten_invoke.clone import Clone, compute_digest, create_machine_directory
from batten_invoke.errors import InvalidRequestError
from tests.sandbox import Repository, wait_until

OTHER_UID = 65534


def open_clone(worktree):
    return Clone(worktree, worktree / ".git")


@pytest.fixture
def clone(tmp_path):
    """A clone that has a file named submission in its state directory."""
    clone = open_clone(tmp_path / "original")
    (clone.state_directory / "submission").touch()
    assert clone.host
    return clone


@pytest.fixture
def public_directory():
    """A directory that another user can reach, unlike tmp_path."""
    with tempfile.TemporaryDirectory() as path:
        os.chmod(path, 0o755)
        yield Path(path)


@contextmanager
def drop_privileges():
    """Run the block as another user if this is root, for which everything is writable."""
    if os.geteuid():
        yield
        return
    os.setreuid(OTHER_UID, 0)
    os.seteuid(OTHER_UID)
    try:
        yield
    finally:
        os.seteuid(0)
        os.setreuid(0, 0)


def test_a_renamed_clone_keeps_its_state_and_host_name(clone, tmp_path):
    worktree = clone.worktree
    for name in ("second", "third"):
        worktree = worktree.rename(tmp_path / name)
        renamed = open_clone(worktree)
        assert (renamed.find_state_directory() / "submission").exists()
        assert (renamed.state_directory / "submission").exists()
        assert renamed.host == clone.host
        assert clone.has_moved() and not renamed.has_moved()


def test_a_new_clone_at_the_previous_path_is_a_different_host(clone, tmp_path):
    renamed = open_clone(clone.worktree.rename(tmp_path / "renamed"))
    replacement = open_clone(clone.worktree)
    assert replacement.host != clone.host == renamed.host
    assert replacement.key != renamed.key


@pytest.mark.parametrize("is_original_deleted", [False, True])
def test_a_copied_clone_starts_without_state(clone, tmp_path, is_original_deleted):
    copy = open_clone(shutil.copytree(clone.worktree, tmp_path / "copy", symlinks=True))
    if is_original_deleted:
        shutil.rmtree(clone.worktree)
    assert not (copy.state_directory / "submission").exists()
    assert copy.host != clone.host


def test_a_second_path_to_the_same_files_does_not_move_the_state(clone, tmp_path):
    (tmp_path / "mount").symlink_to(clone.worktree)  # As a bind mount would appear.
    assert open_clone(tmp_path / "mount").host != clone.host
    assert (clone.state_directory / "submission").exists()


def test_state_from_an_earlier_release_is_found_and_then_follows_a_rename(tmp_path):
    common_directory = tmp_path / "original/.git"
    state_directory = common_directory / "batten" / compute_digest(str(common_directory))
    state_directory.mkdir(parents=True)
    (state_directory / "host").symlink_to("0123456789abcdef")
    assert open_clone(tmp_path / "original").state_directory == state_directory
    renamed = open_clone((tmp_path / "original").rename(tmp_path / "renamed"))
    assert os.readlink(renamed.state_directory / "host") == "0123456789abcdef"


def test_a_read_only_home_is_named_with_the_variable_to_set(public_directory, monkeypatch):
    monkeypatch.setenv("HOME", str(public_directory))
    create_machine_directory().chmod(0o500)
    with pytest.raises(InvalidRequestError, match="XDG_STATE_HOME") as caught, drop_privileges():
        create_machine_directory()
    assert caught.value.code == "directory-not-writable"
    assert str(public_directory) in str(caught.value)


@pytest.mark.slow
def test_landing_with_an_unusable_home_names_the_variable_to_set(sandbox):
    worktree = sandbox.create_project(land={"gate": "true"}).add_worktree("a", {"a.txt": "1"})
    (sandbox.home / ".local").touch()  # Unlike a file mode, this also stops root.
    assert "XDG_STATE_HOME" in worktree.run_inv("land", status=2).stderr
    worktree.run_inv("land", env={"XDG_STATE_HOME": str(sandbox.make_unique_path("state"))})


@pytest.mark.skipif(os.geteuid() != 0, reason="Only root can act as a second user.")
def test_the_error_for_a_second_user_names_the_owner(public_directory):
    assert open_clone(public_directory).host
    with pytest.raises(InvalidRequestError, match=r"\(uid 0\)") as caught, drop_privileges():
        _ = open_clone(public_directory).host
    assert caught.value.code == "directory-not-writable"


@pytest.mark.slow
def test_a_clone_renamed_during_a_gate_lands_its_queue_without_waiting_for_the_ttl(sandbox):
    started, unblocked = sandbox.make_unique_path("started"), sandbox.make_unique_path("unblocked")
    gate = f"touch '{started}'; until [ -e '{unblocked}' ]; do sleep 0.05; done"
    repository = sandbox.create_project(land={"gate": gate}, lock={"ttl": 3600, "heartbeat": 600})
    repository.run_git("switch", "-qc", "first")
    repository.commit_files({"first.txt": "1"})
    repository.start_inv("land", "--no-wait").popen.wait()
    wait_until(started.exists, "the gate to start")

    renamed = Repository(sandbox, repository.path.rename(sandbox.make_unique_path("renamed")))
    started.unlink()
    renamed.run_git("switch", "-qc", "second", "main")
    renamed.commit_files({"second.txt": "2"})
    landing = renamed.start_inv("land")
    wait_until(started.exists, "a gate to start in the renamed clone")
    unblocked.touch()
    landing.expect_exit(0)
    assert {"first.txt", "second.txt"} <= sandbox.origin.list_files()
