"""Moving an author's branch and trunk's worktree loses nothing, and survives being killed."""

import os
import shutil
import signal
import subprocess

import pytest

from batten_invoke.clone import Clone
from batten_invoke.git import fast_forward
from batten_invoke.git.fast_forward import (
    BranchUpdater,
    DiskFullError,
    UpdateBlockedError,
    lock_worktree,
)
from batten_invoke.git.trunk import Trunk
from tests.sandbox import wait_until, write_script
from tests.tools import require_tool


class UpdateFixture:
    """A worktree on `main` at `old_sha`, and a commit `new_sha` that changes `new_files`."""

    def __init__(self, sandbox, old_files, new_files):
        self.repo = sandbox.create_project(old_files, remote=False)
        self.old_sha = self.repo.get_sha()
        other = self.repo.add_worktree("new")
        for name, text in new_files.items():
            other.run_git("rm", "-q", name) if text is None else other.write_files({name: text})
        other.run_git("add", "-Af")
        other.run_git("commit", "-qm", "New")
        self.new_sha = other.get_sha()
        self.index_lock = self.repo.path / ".git/index.lock"

    def update_branch(self):
        with lock_worktree(self.repo.path) as worktree:
            worktree.update_branch("main", self.old_sha, self.new_sha)

    def create_updater(self):
        return BranchUpdater(Trunk.from_clone(Clone.from_directory(self.repo.path)))

    def read_state(self):
        return self.repo.get_sha("main"), self.repo.run_git("status", "--porcelain")

    def assert_blocked(self, match=None):
        state = self.read_state()
        with pytest.raises(UpdateBlockedError, match=match):
            self.update_branch()
        assert self.read_state() == state


@pytest.fixture
def update(sandbox):
    old_files = {"changed": "old\n", "kept": "", "removed": ""}
    new_files = {"added/file": "added\n", "changed": "new\n", "removed": None}
    return UpdateFixture(sandbox, old_files, new_files)


@pytest.fixture
def behind_trunk(project):
    """A worktree whose commit must be rebased, because trunk has moved."""
    project.create_repository({"shared": "old\n"})
    worktree = project.create_branch("a")
    project.push_directly({"direct": "direct\n", "shared": "new\n"})
    return worktree


def intercept_file_update(sandbox, directory, script):
    """Return variables under which git runs `script` once, as it starts to write in `directory`."""
    wrapper = sandbox.make_unique_path("bin") / "git"
    write_script(
        wrapper,
        f"""git={shutil.which("git")}
        case " $* " in
            *" --dry-run "*) ;;
            " -C {directory} "*" read-tree "*) if mkdir "$0.ran" 2>/dev/null; then {script}; fi ;;
        esac
        exec $git "$@" """,
    )
    return {"PATH": f"{wrapper.parent}{os.pathsep}{os.environ['PATH']}"}


def kill_during_update(update):
    """Run an update of trunk's worktree whose git and Python are both killed part of the way."""
    script = (
        'mkdir added; printf ad > added/file; : > changed; rm removed; : > "$GIT_INDEX_FILE.lock";'
        "kill -9 $PPID $$"
    )
    code = f"""if True:
        from batten_invoke.clone import Clone
        from batten_invoke.git.fast_forward import BranchUpdater
        from batten_invoke.git.trunk import Trunk
        updater = BranchUpdater(Trunk.from_clone(Clone.from_directory()))
        updater.update_worktree("main", "{update.old_sha}", "{update.new_sha}")"""
    variables = intercept_file_update(update.repo.sandbox, update.repo.path, script)
    update.repo.start_process("python", "-c", code, env=variables).expect_exit(-signal.SIGKILL)
    assert os.path.lexists(update.index_lock)


def test_an_update_keeps_unrelated_work_and_is_idempotent(update):
    update.repo.write_files({"kept": "edited", "staged": "", "untracked": ""})
    update.repo.run_git("add", "staged")
    os.utime(update.repo.path / "changed", (0, 0))
    for _ in range(2):
        update.update_branch()
        assert update.read_state() == (update.new_sha, "M kept\nA  staged\n?? untracked")
    assert not os.path.lexists(update.index_lock)


@pytest.mark.parametrize("path", ["changed", "removed", "added/file"])
def test_a_local_change_that_would_be_overwritten_is_named_and_kept(update, path):
    update.repo.write_files({path: "n"})
    update.assert_blocked(f"overwritten: {path}$")
    assert (update.repo.path / path).read_text() == "n"


@pytest.mark.parametrize(
    ("old_files", "ignored_path", "new_files"),
    [
        ({}, ".env", {".env": ""}),
        ({}, ".env", {".env/example": ""}),
        ({}, "a/.env", {"a/.env/b/example": ""}),
        ({}, ".env/b/secret", {".env": ""}),
        ({".env/example": ""}, ".env/secret", {".env/example": None, ".env": ""}),
    ],
    ids=["same-path", "parent", "ancestor", "descendant", "beside-a-tracked-file"],
)
def test_an_ignored_file_is_not_replaced(sandbox, old_files, ignored_path, new_files):
    update = UpdateFixture(sandbox, old_files, new_files)
    update.repo.write_files({".git/info/exclude": ".env\n", ignored_path: "precious"})
    update.assert_blocked(f"overwritten: {ignored_path}$")
    assert (update.repo.path / ignored_path).read_text() == "precious"


def test_an_ignored_link_to_a_directory_is_not_replaced(sandbox):
    update = UpdateFixture(sandbox, {}, {"data/example": ""})
    update.repo.write_files({".git/info/exclude": "data\n"})
    (update.repo.path / "data").symlink_to(sandbox.home)
    update.assert_blocked("overwritten: data$")


def test_tracked_files_and_directories_may_replace_each_other(sandbox):
    new_files = {"a": None, "a/file": "", "b/file": None, "b": "", "c/example": ""}
    update = UpdateFixture(sandbox, {"a": "", "b/file": ""}, new_files)
    update.repo.write_files({".git/info/exclude": "secret\n", "c/secret": ""})
    update.update_branch()
    assert update.read_state() == (update.new_sha, "")
    assert (update.repo.path / "c/secret").exists()


@pytest.mark.parametrize(
    "arguments",
    [
        ["commit", "--allow-empty", "-m", "Newer"],
        ["switch", "-c", "other"],
        ["-c", "sequence.editor=echo break >", "rebase", "-i", "HEAD"],
        ["merge", "--no-commit", "--no-ff", "-s", "ours", "new"],
        ["revert", "--no-commit", "new"],
    ],
    ids=["commit", "switch", "rebase", "merge", "revert"],
)
def test_a_branch_that_is_being_worked_on_is_not_moved(update, arguments):
    update.repo.run_git(*arguments)
    update.assert_blocked()


@pytest.mark.parametrize("operation", ["merge", "cherry-pick"])
def test_an_operation_in_progress_is_detected_with_reftable(sandbox, monkeypatch, operation):
    monkeypatch.setenv("PATH", str(require_tool("bin/git-latest").resolve().parent), prepend=":")
    monkeypatch.setenv("GIT_DEFAULT_REF_FORMAT", "reftable")
    update = UpdateFixture(sandbox, {}, {"added": ""})
    assert (update.repo.path / ".git/reftable").exists()
    update.repo.add_worktree("side").run_git("commit", "--allow-empty", "-m", "Side")
    options = ["--no-ff", "--no-commit"] if operation == "merge" else []
    subprocess.run(["git", operation, *options, "side"], cwd=update.repo.path)
    update.assert_blocked("in progress")
    with pytest.raises(UpdateBlockedError):
        update.create_updater().update_worktree("main", update.old_sha, update.new_sha)


def test_the_new_index_is_synced_to_disk(update, sandbox):
    report = sandbox.path / "fsync"
    update.repo.run_git("config", "filter.spy.smudge", f"git config core.fsync >{report}; cat")
    update.repo.write_files({".git/info/attributes": "changed filter=spy\n"})
    update.update_branch()
    assert report.read_text() == "all\n"


def test_trunk_is_not_updated_while_it_is_being_rebased(update):
    update.repo.run_git("-c", "sequence.editor=echo break >", "rebase", "-i", "HEAD")
    with pytest.raises(UpdateBlockedError):
        update.create_updater().update_worktree("main", update.old_sha, update.new_sha)


@pytest.mark.parametrize("lock_name", ["index.lock", "refs/heads/main.lock"])
def test_a_lock_of_another_git_is_kept(update, lock_name):
    lock = update.repo.path / ".git" / lock_name
    lock.touch()
    update.assert_blocked(lock_name)
    assert lock.exists()


def test_a_full_disk_is_reported_before_any_write(update, monkeypatch):
    monkeypatch.setattr(fast_forward, "is_disk_full", lambda *_: True)
    with pytest.raises(DiskFullError):
        update.update_branch()
    assert update.read_state() == (update.old_sha, "")


def test_a_filter_that_fails_part_of_the_way_leaves_no_file_changed(sandbox):
    new_files = {"a": "new", "directory/file": None, "directory": "", "z": "new"}
    update = UpdateFixture(sandbox, {"a": "old", "directory/file": ""}, new_files)
    update.repo.write_files({".git/info/attributes": "z filter=broken\n"})
    update.repo.run_git("config", "filter.broken.smudge", "false")
    update.repo.run_git("config", "filter.broken.required", "true")
    update.assert_blocked("broken")


def test_restoring_undoes_an_update_only_if_the_ref_did_not_move(update):
    updater, arguments = update.create_updater(), ("main", update.old_sha, update.new_sha)
    updater.update_worktree(*arguments)
    updater.restore_worktree(*arguments)
    assert update.read_state() == (update.old_sha, "")
    updater.update_worktree(*arguments)
    update.update_branch()
    updater.restore_worktree(*arguments)
    assert update.read_state() == (update.new_sha, "")


@pytest.mark.parametrize("user_removes_lock", [False, True])
def test_a_killed_update_is_rolled_back(update, user_removes_lock):
    kill_during_update(update)
    if user_removes_lock:
        update.index_lock.unlink()
    update.create_updater().restore_worktree("main", update.old_sha, update.new_sha)
    assert update.read_state() == (update.old_sha, "")
    assert not os.path.lexists(update.index_lock)


def test_recovery_keeps_an_edit_made_since_the_kill(update):
    kill_during_update(update)
    update.repo.write_files({"changed": "precious"})
    update.create_updater().restore_worktree("main", update.old_sha, update.new_sha)
    assert update.read_state() == (update.old_sha, "M changed")
    assert (update.repo.path / "changed").read_text() == "precious"


@pytest.mark.slow
def test_recovery_keeps_a_lock_taken_since_the_kill(update):
    kill_during_update(update)
    update.index_lock.unlink()
    update.index_lock.touch()
    update.assert_blocked("index.lock")
    update.index_lock.unlink()
    update.update_branch()
    assert update.read_state() == (update.new_sha, "")


@pytest.mark.slow
def test_recovery_waits_for_a_git_that_outlived_its_client(project, behind_trunk, monkeypatch):
    resume = project.sandbox.make_unique_path("resume")
    script = f"kill -9 $PPID; while [ ! -e {resume} ]; do sleep 0.02; done"
    variables = intercept_file_update(project.sandbox, behind_trunk.path, script)
    behind_trunk.run_inv("land", env=variables, status=-signal.SIGKILL)
    monkeypatch.setattr(fast_forward, "_MUTEX_TIMEOUT", 0)
    with pytest.raises(UpdateBlockedError), lock_worktree(behind_trunk.path):
        pass
    resume.touch()
    behind_trunk.run_inv("land")
    assert behind_trunk.get_sha() == project.tip
    assert behind_trunk.run_git("status", "--porcelain") == ""


@pytest.mark.slow
def test_a_client_killed_between_the_files_and_the_ref_needs_no_repair(project, behind_trunk):
    head = behind_trunk.get_sha()
    wrapper = project.sandbox.make_unique_path("bin") / "git"
    kill = 'case "$*" in *"batten: landed"*) kill -9 $PPID $$ ;; esac'
    write_script(wrapper, f'{kill}; exec {shutil.which("git")} "$@"')
    variables = {"PATH": f"{wrapper.parent}{os.pathsep}{os.environ['PATH']}"}
    behind_trunk.run_inv("land", env=variables, status=-signal.SIGKILL)
    assert (behind_trunk.get_sha(), (behind_trunk.path / "direct").exists()) == (head, True)
    behind_trunk.run_inv("land")
    assert behind_trunk.get_sha() == project.tip
    behind_trunk.commit_files({"b": ""})


@pytest.mark.slow
def test_an_ignored_file_survives_and_the_next_land_moves_the_branch(project):
    project.create_repository()
    worktree = project.create_branch("a")
    head = worktree.get_sha()
    project.push_directly({".env/example": ""})
    project.repo.write_files({".git/info/exclude": ".env\n"})
    worktree.write_files({".env": "precious"})
    for _ in range(2):
        (note,) = worktree.run_inv("land", "--json").json["notes"]
        assert (".env" in note, worktree.get_sha()) == (True, head)
        assert (worktree.path / ".env").read_text() == "precious"
    worktree.write_files({".env": None})
    worktree.run_inv("land")
    assert worktree.get_sha() == project.tip


@pytest.mark.slow
@pytest.mark.parametrize("options", [[], ["--withdraw"]], ids=["land", "withdraw"])
def test_after_no_wait_only_the_next_client_moves_the_branch(project, behind_trunk, options):
    head = behind_trunk.get_sha()
    behind_trunk.run_inv("land", "--no-wait")
    project.wait_for_drivers()
    assert (behind_trunk.get_sha(), (behind_trunk.path / "direct").exists()) == (head, False)
    assert behind_trunk.run_inv("land", "--json", *options).json["head"] == head
    assert behind_trunk.get_sha() == project.tip
    assert behind_trunk.run_git("status", "--porcelain") == ""


@pytest.mark.slow
def test_a_branch_is_not_moved_to_commits_that_trunk_has_dropped(project, behind_trunk):
    behind_trunk.run_inv("land", "--no-wait")
    project.wait_for_drivers()
    project.upstream.run_git("update-ref", "refs/heads/main", "main~2")
    project.upstream.run_git("reflog", "delete", "main@{0}", "main@{0}", "main@{0}")
    behind_trunk.run_git("fetch", "-q")
    head = behind_trunk.get_sha()
    assert behind_trunk.run_inv("land", "--json", status=2).json["outcome"] == "refused"
    assert behind_trunk.get_sha() == head


@pytest.mark.slow
def test_a_second_client_waits_for_the_update_of_the_first(project, behind_trunk):
    resume = project.sandbox.make_unique_path("resume")
    script = f"echo ne > shared; while [ ! -e {resume} ]; do sleep 0.02; done; echo old > shared"
    script += "; $git update-index -q --refresh"
    variables = intercept_file_update(project.sandbox, behind_trunk.path, script)
    first = behind_trunk.start_inv("land", "--json", env=variables)
    wait_until(lambda: (behind_trunk.path / "shared").read_text() == "ne\n")
    project.wait_for_drivers()
    second = behind_trunk.start_inv("land", "--json")
    wait_until(project.list_drivers)
    resume.touch()
    assert [process.expect_exit(0).json["notes"] for process in (first, second)] == [[], []]
    assert behind_trunk.get_sha() == project.tip
    assert behind_trunk.run_git("status", "--porcelain") == ""


@pytest.mark.slow
def test_with_no_remote_trunks_worktree_is_updated_and_keeps_its_edits(project):
    repo = project.create_repository({"kept": ""}, remote=False)
    repo.write_files({"kept": "edited"})
    project.create_branch("a").run_inv("land")
    assert (repo.path / "a").exists()
    assert repo.run_git("status", "--porcelain") == "M kept"


@pytest.mark.slow
def test_with_no_remote_an_edit_that_would_be_overwritten_stops_the_landing(project):
    repo = project.create_repository({"tracked": ""}, remote=False)
    worktree = repo.add_worktree("edit/x", {"tracked": "theirs"})
    repo.write_files({"tracked": "precious"})
    tip = project.tip
    assert "overwritten: tracked" in worktree.run_inv("land", status=3).stderr
    assert (project.tip, (repo.path / "tracked").read_text()) == (tip, "precious")


@pytest.mark.slow
@pytest.mark.parametrize("victims", ["$PPID", "$PPID $driver"], ids=["git", "git-and-driver"])
def test_with_no_remote_landing_recovers_from_a_git_killed_in_trunks_worktree(project, victims):
    repo = project.create_repository({"a": "old", "z": "old"}, remote=False)
    worktree = repo.add_worktree("edit/x", {"a": "new", "z": "new"})
    marker = project.sandbox.make_unique_path("killed")
    # Git runs this filter for z, after it has written a and while it holds its index lock.
    smudge = write_script(
        project.sandbox.make_unique_path("smudge"),
        f"""driver=$(ps -o ppid= -p $PPID)
        if [ "$(pwd -P)" = {repo.path} ] && mkdir {marker} 2>/dev/null; then kill -9 {victims}; fi
        cat""",
    )
    repo.write_files({".git/info/attributes": "z filter=kill\n"})
    repo.run_git("config", "filter.kill.smudge", smudge)
    assert worktree.start_inv("land").status in (0, 3)
    assert marker.exists()
    worktree.run_inv("land")
    assert (repo.path / "z").read_text() == "new"
    assert repo.run_git("status", "--porcelain") == ""
    repo.run_git("add", "a")
