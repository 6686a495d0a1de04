"""Moves a branch and the worktree that has it checked out, without losing a local change.

The worktree is updated before the ref. If the process dies between the two, the next commit
repeats changes that trunk has. In the other order it would silently revert them.

Git does not record who holds `index.lock`, so one that a killed git leaves cannot be told from a
live one. This module therefore takes that lock itself, as a symbolic link that git never creates,
and has git work on a copy of the index. Its files are in the worktree's git directory.
"""

import fcntl
import os
import shutil
import time
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from batten_invoke.errors import UnavailableError
from batten_invoke.filesystem import is_disk_full
from batten_invoke.git.cli import Git, GitTimeoutError
from batten_invoke.git.trunk import Trunk
from batten_invoke.messages import format_list

_OPERATION_REFS = ("MERGE_HEAD", "CHERRY_PICK_HEAD", "REVERT_HEAD")
# A rebase or a bisection detaches HEAD, and keeps the branch's name in one of these files.
_BRANCH_NAME_FILES = ("rebase-merge/head-name", "rebase-apply/head-name", "BISECT_START")
_MUTEX_FILENAME = "batten-update.lock"
_MUTEX_TIMEOUT = 60
_INDEX_LOCK_TIMEOUT = 1
_READ_TREE = ("read-tree", "-m", "-u", "--no-recurse-submodules")
_GITLINK_MODE = "160000"


class UpdateBlockedError(UnavailableError):
    """The update would overwrite local work, or git cannot make it. The message is a clause."""

    code = "update-blocked"


class DiskFullError(UnavailableError):
    code = "disk-full"


class BranchUpdater:
    """Updates the worktree, if any, that has a branch of `trunk`'s clone checked out."""

    def __init__(self, trunk: Trunk) -> None:
        self._trunk = trunk

    def update_worktree(self, branch: str, old_sha: str, new_sha: str) -> None:
        """Update the files and index of `branch` from `old_sha` to `new_sha`, but not its ref.

        It is idempotent. Raises UpdateBlockedError or DiskFullError.
        """
        if branch in list_detached_branches(self._trunk.clone.common_directory):
            raise UpdateBlockedError("a rebase or bisection of it is in progress")
        for directory in self._find_worktrees(branch):
            with lock_worktree(directory) as worktree, worktree.lock_index():
                worktree.switch_files(branch, old_sha, new_sha)

    def restore_worktree(self, branch: str, old_sha: str, new_sha: str) -> None:
        """Undo `update_worktree`, even an interrupted one, if `branch` is still at `old_sha`.

        Raises DiskFullError.
        """
        for directory in self._find_worktrees(branch):
            with suppress(UpdateBlockedError), lock_worktree(directory) as worktree:
                if worktree.git.resolve_commit("HEAD") == old_sha:
                    with worktree.lock_index():
                        worktree.switch_files(branch, new_sha, old_sha)

    def _find_worktrees(self, branch: str) -> list[Path]:
        worktrees = self._trunk.git.list_worktrees()
        return [each.path for each in worktrees if each.branch == branch and each.path.is_dir()]


@contextmanager
def lock_worktree(directory: Path) -> Iterator["LockedWorktree"]:
    """Exclude other updates of the worktree at `directory`, and roll back an interrupted one."""
    git = Git(directory)
    git_directory = Path(git("rev-parse", "--absolute-git-dir"))
    with (git_directory / _MUTEX_FILENAME).open("a+b") as mutex:
        _acquire_lock(
            lambda: fcntl.flock(mutex, fcntl.LOCK_EX | fcntl.LOCK_NB),
            _MUTEX_TIMEOUT,
            f"another landing is still updating {directory}",
        )
        try:
            worktree = LockedWorktree(git, git_directory, mutex.fileno())
            worktree.recover_update()
            yield worktree
        finally:
            fcntl.flock(mutex, fcntl.LOCK_UN)  # A daemon that git started may have inherited it.


class LockedWorktree:
    """A worktree whose mutex this process holds. See `lock_worktree`."""

    def __init__(self, git: Git, git_directory: Path, mutex_descriptor: int) -> None:
        self.git = git
        self._git_directory = git_directory
        self._mutex_descriptor = mutex_descriptor
        self._index_lock = git_directory / "index.lock"
        self._index_copy = git_directory / "batten-index"
        # A symbolic link to "OLD..NEW", which exists while git may be writing files.
        self._pending_update = git_directory / "batten-update"

    def update_branch(self, branch: str, old_sha: str, new_sha: str) -> None:
        """Move `branch`, which must be checked out here, from `old_sha` to `new_sha`.

        It is idempotent. Raises UpdateBlockedError or DiskFullError.
        """
        ref = f"refs/heads/{branch}"
        if self.git.resolve_commit(ref) == new_sha:
            return
        with self.lock_index():
            if self.git.resolve_commit(ref) != old_sha:
                raise UpdateBlockedError("it has changed since it was submitted")
            self.switch_files(branch, old_sha, new_sha)
            result = self.git.run_command(
                "update-ref", "-m", "batten: landed", ref, new_sha, old_sha
            )
            if result.exit_status and self.git.resolve_commit(ref) != new_sha:
                self.switch_files(branch, new_sha, old_sha)
                raise UpdateBlockedError(result.stderr)

    @contextmanager
    def lock_index(self) -> Iterator[None]:
        """Hold `index.lock`, so that no git command commits or switches branch meanwhile."""
        try:
            _acquire_lock(
                lambda: self._index_lock.symlink_to(_MUTEX_FILENAME),
                _INDEX_LOCK_TIMEOUT,
                f"another git process holds {self._index_lock}",
            )
            yield
        finally:
            self._unlock_index()

    def switch_files(self, branch: str, old_sha: str, new_sha: str) -> None:
        """Update the files and the index from `old_sha` to `new_sha`, under `lock_index`."""
        directory = self.git.directory
        if self.git.get_current_branch() != branch:
            raise UpdateBlockedError(f"it is no longer checked out in {directory}")
        is_applying_patches = (self._git_directory / "rebase-apply").exists()
        if is_applying_patches or self.git.read_objects(_OPERATION_REFS):
            raise UpdateBlockedError(f"a merge or cherry-pick is in progress in {directory}")
        self._raise_if_disk_full()
        # A copy that keeps the index's mtime lets git detect edits made in that same instant.
        shutil.copy2(self._git_directory / "index", self._index_copy)
        Path(f"{self._index_copy}.lock").unlink(missing_ok=True)
        self._run_git("update-index", "-q", "--refresh")
        self._raise_if_overwriting(old_sha, new_sha)
        self._pending_update.symlink_to(f"{old_sha}..{new_sha}")
        try:
            if error := self._run_git(*_READ_TREE, old_sha, new_sha):
                self._raise_if_disk_full(error)
                raise UpdateBlockedError(error)
            self._index_copy.replace(self._git_directory / "index")
            self._pending_update.unlink()
        finally:
            self._roll_back_files()

    def recover_update(self) -> None:
        """Remove the lock and undo the writes of an update whose process was killed."""
        if self._pending_update.is_symlink():
            self._unlock_index()
            with self.lock_index():
                self._roll_back_files()
        self._unlock_index()

    def _unlock_index(self) -> None:
        # The link is created only under the mutex, so no other live process can own it.
        if self._index_lock.is_symlink() and os.readlink(self._index_lock) == _MUTEX_FILENAME:
            self._index_copy.unlink(missing_ok=True)
            self._index_lock.unlink()

    def _raise_if_disk_full(self, git_error: str = "") -> None:
        if is_disk_full([self.git.directory], git_error):
            raise DiskFullError(f"The disk that holds {self.git.directory} is full.")

    def _raise_if_overwriting(self, old_sha: str, new_sha: str) -> None:
        modes = self._read_changed_modes(old_sha, new_sha)
        paths = _find_untracked_collisions(self.git, modes)
        error = "" if paths else self._run_git(*_READ_TREE, "--dry-run", old_sha, new_sha)
        if error:
            paths = [path for path in self.git.list_modified_files() if path in modes]
        if paths:
            error = f"local changes in {self.git.directory} would be overwritten: "
        if error:
            raise UpdateBlockedError(error + format_list(paths))

    def _read_changed_modes(self, old_sha: str, new_sha: str) -> dict[str, str]:
        """Map each path that differs between the commits to its mode in `new_sha`."""
        fields = self.git("diff-tree", "-r", "-z", "--raw", old_sha, new_sha).split("\0")
        changes = zip(fields[1::2], fields[::2], strict=False)
        return {path: header.split()[1] for path, header in changes}

    def _roll_back_files(self) -> None:
        """Restore from the index each file that the pending update, if any, removed or wrote."""
        if not self._pending_update.is_symlink():
            return
        old_sha, _, new_sha = os.readlink(self._pending_update).partition("..")
        if self.git.resolve_commit("HEAD") in (old_sha, new_sha):
            differing = self.git("diff-index", "--cached", "-z", "--name-only", new_sha, "--")
            paths = self._read_changed_modes(old_sha, new_sha).keys() & differing.split("\0")
            for path in paths:
                _remove_if_written(self.git, new_sha, path)
            # Without --force this creates the missing files and overwrites none.
            stdin = "".join(f"{path}\0" for path in paths)
            result = self.git.run_command("checkout-index", "-q", "-z", "--stdin", stdin=stdin)
            self._raise_if_disk_full(result.stderr)
        self._pending_update.unlink()

    def _run_git(self, *arguments: str) -> str:
        """Run git on the copy of the index. Return its error, or "" if it succeeded."""
        env = {"GIT_INDEX_FILE": str(self._index_copy)}
        try:
            # Git holds the mutex as its stdin, so that no recovery starts while it outlives us.
            result = self.git.run_command(*arguments, stdin=self._mutex_descriptor, env=env)
        except GitTimeoutError as error:
            return str(error)
        message = f"git {arguments[0]} failed with status {result.exit_status}. {result.stderr}"
        return message.strip() if result.exit_status else ""


def _acquire_lock(try_acquire: Callable[[], None], timeout: float, error: str) -> None:
    deadline = time.monotonic() + timeout
    while True:
        with suppress(BlockingIOError, FileExistsError):
            return try_acquire()
        if time.monotonic() >= deadline:
            raise UpdateBlockedError(error)
        time.sleep(0.02)


def _find_untracked_collisions(git: Git, modes: dict[str, str]) -> list[str]:
    """Return the untracked files that writing the paths in `modes` would replace.

    `git read-tree` overwrites such a file without an error if it is ignored, as `.env` often is.
    """
    root = git.directory
    tracked_paths = set(git("ls-files", "-z").split("\0"))
    colliding_files: set[Path] = set()
    for path, mode in modes.items():
        if int(mode):
            colliding_files.update(_list_replaced_files(root, path, mode == _GITLINK_MODE))
    untracked = {file for file in colliding_files if str(file) not in tracked_paths}
    # On a case-insensitive file system, a tracked file also exists under its new spelling.
    renamed = {path.lower(): root / path for path in modes.keys() & tracked_paths}
    return sorted(
        str(file)
        for file in untracked
        if not _is_same_file(root / file, renamed.get(str(file).lower()))
    )


def _list_replaced_files(root: Path, path: str, is_submodule: bool) -> Collection[Path]:
    """Return the files at, above or below `path`, which like the result is relative to `root`."""
    for ancestor in [*reversed(Path(path).parents[:-1]), Path(path)]:
        if (root / ancestor).is_symlink() or not (root / ancestor).is_dir():
            return [ancestor] if os.path.lexists(root / ancestor) else []
    entries = [] if is_submodule else (root / path).rglob("*")
    return [each.relative_to(root) for each in entries if each.is_symlink() or not each.is_dir()]


def _is_same_file(path: Path, other_path: Path | None) -> bool:
    with suppress(OSError):
        return other_path is not None and os.path.samestat(path.lstat(), other_path.lstat())
    return False


def _remove_if_written(git: Git, sha: str, path: str) -> None:
    """Remove `path` if it holds all or the start of its content in `sha`. An edit is kept."""
    file = git.directory.resolve() / path
    if file.parent.resolve() != file.parent:
        return
    if file.is_symlink() or file.is_file():
        content = os.readlink(file) if file.is_symlink() else file.read_bytes()
        result = git.run_command("cat-file", "--filters", f"{sha}:{path}")
        if result.exit_status or not os.fsencode(result.stdout).startswith(os.fsencode(content)):
            return
        file.unlink()
    for parent in Path(path).parents[:-1]:
        with suppress(OSError):
            (git.directory / parent).rmdir()


def list_detached_branches(common_directory: Path) -> set[str]:
    """Return the branches that a rebase or a bisection in any worktree will return to."""
    git_directories = [common_directory, *common_directory.glob("worktrees/*")]
    files = [directory / name for directory in git_directories for name in _BRANCH_NAME_FILES]
    names = (os.fsdecode(file.read_bytes()).strip() for file in files if file.exists())
    return {name.removeprefix("refs/heads/") for name in names}
