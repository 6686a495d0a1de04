"""Populating a working copy with exactly one commit.

A working copy is a separate repository that borrows the clone's objects. In a linked worktree, a
gate's `git stash`, `git tag` or `git config` would modify the user's refs and settings.
"""

import os
import re
import shutil
import stat
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from threading import Event

from batten_invoke.checkouts.allocation import delete_container
from batten_invoke.clone import Clone, remove_repository_variables
from batten_invoke.errors import UnavailableError
from batten_invoke.filesystem import read_tail, remove_completely
from batten_invoke.git.cli import NON_INTERACTIVE_VARIABLES, Git, GitError, get_operation_timeout
from batten_invoke.messages import redact_credentials
from batten_invoke.process import run_process

# The clone's settings apply, except those that omit files or hide modifications.
_CONFIG_TEMPLATE = """\
[include]
    path = "{clone_config}"
[core]
    repositoryFormatVersion = {version}
    bare = false
    sparseCheckout = false
    splitIndex = false
    fsmonitor = false
    untrackedCache = false
    ignoreStat = false
    checkStat = default
    trustctime = true
    fileMode = true
    symlinks = true
    useReplaceRefs = true
[index]
    sparse = false
[gc]
    auto = 0
[maintenance]
    auto = false
[submodule]
    recurse = false
"""
_SHA256_CONFIG = "[extensions]\n    objectFormat = sha256\n"
_LFS_CONFIG = '[filter "lfs"]\n    process = git-lfs filter-process\n    required = true\n'
# A change to one of these can alter how git writes files that did not change.
_CHECKOUT_RULE_FILES = (":(glob)**/.gitattributes", ".gitmodules")
_GIT_CRYPT_KEYS = "git-crypt/keys"
_COMMIT_TEMPLATE = """\
tree {tree}
author batten <batten@invalid> 946684800 +0000
committer batten <batten@invalid> 946684800 +0000

The files that this step's paths match
"""


class UnpushedSubmoduleError(UnavailableError):
    """A submodule's remote is reachable, but lacks the pinned commit."""

    code = "unpushed-submodule"


class ProvisioningStoppedError(Exception):
    """The `stop` event was set while a working copy was being populated."""


def populate_working_copy(
    clone: Clone,
    directory: Path,
    sha: str,
    keep: Sequence[str],
    stop: Event | None = None,
    entries: Sequence[str] | None = None,
) -> bool:
    """Make `directory` equal to a fresh clone of `sha`, except for the untracked paths in `keep`.

    With `entries`, which are lines of `git ls-tree`, every other tracked file is absent.
    The parent of `directory` holds its metadata, and may be deleted and created again.
    Returns False if it was, in which case nothing was kept.
    """
    if directory.exists() and not directory.is_symlink():
        with suppress(GitError, OSError):  # The previous gate may have left it in any state.
            _check_out_commit(clone, directory, sha, keep, stop, entries)
            return True
    delete_container(directory.parent)
    _check_out_commit(clone, directory, sha, keep, stop, entries)
    return False


def walk_tracked_directories(clone: Clone, directory: Path, sha: str) -> Iterator[tuple[str, int]]:
    """Yield the path and mode of `directory`, and of each directory in it that `sha` tracks.

    No symlink is followed, because a gate may have created one that leads to the user's files.
    """
    parents, root = {str(directory.parent)}, str(directory)
    for path in (root, *(f"{root}/{name}" for name in _list_trees(clone.main_directory, sha))):
        if os.path.dirname(path) in parents and os.path.lexists(path):
            mode = os.lstat(path).st_mode
            if stat.S_ISDIR(mode):
                parents.add(path)
                yield path, mode


def hide_history(directory: Path, sha: str) -> None:
    """Make HEAD, which is still `sha`, read as a root commit of the index, and remove every ref."""
    git = Git(directory)
    commit = _COMMIT_TEMPLATE.format(tree=git("write-tree", "--missing-ok"))
    replacement = git("hash-object", "-w", "-t", "commit", "--stdin", stdin=commit)
    (directory / ".git/packed-refs").write_text(f"{replacement} refs/replace/{sha}\n")


def mark_absent_paths(directory: Path, sha: str, paths: Iterable[str]) -> None:
    """Make git treat the absent `paths` of `sha` as unmodified, instead of as deleted."""
    git = Git(directory)
    git("read-tree", "--reset", sha)
    stdin = "".join(f"{path}\0" for path in paths)
    git("update-index", "--skip-worktree", "-z", "--stdin", stdin=stdin)


def anchor_patterns(keep: Iterable[str]) -> list[str]:
    """Return the entries of `checkout.keep` as gitignore patterns."""
    return [f"/{path.removeprefix('./').strip('/')}" for path in keep]


def format_exclusions(keep: Iterable[str]) -> list[str]:
    return [f"--exclude={pattern}" for pattern in anchor_patterns(keep)]


def _check_out_commit(
    clone: Clone,
    directory: Path,
    sha: str,
    keep: Sequence[str],
    stop: Event | None,
    entries: Sequence[str] | None,
) -> None:
    git_directory = directory / ".git"
    # The index is saved outside the working copy, so a gate cannot mark its edits as unchanged.
    saved_index, saved_sha = directory.with_name("index"), directory.with_name("commit")
    keys = _find_git_crypt_keys(clone)
    is_incremental = (
        saved_index.exists()
        and _has_same_checkout_rules(clone, saved_sha.read_text(errors="replace"), sha)
        and keys.keys() == {key.name for key in git_directory.glob(f"{_GIT_CRYPT_KEYS}/*")}
    )
    _reset_repository(clone, git_directory, sha, keep_submodules=is_incremental)
    # Each key is linked separately, so that `git-crypt lock` in a gate deletes only the link.
    for name, key in keys.items():
        (git_directory / _GIT_CRYPT_KEYS).mkdir(parents=True, exist_ok=True)
        (git_directory / _GIT_CRYPT_KEYS / name).symlink_to(key)

    tree = sha if entries is None else _write_tree(directory, entries)
    clean_arguments = ("clean", "-qffdx", *format_exclusions(keep))
    if is_incremental:
        saved_index.replace(git_directory / "index")
    elif saved_index.exists():
        saved_index.unlink()
        _run_git(directory, stop, *clean_arguments)  # Without an index, every file is untracked.
    _run_git(directory, stop, "read-tree", "--reset", "-u", tree)
    if is_incremental:
        _reset_tracked_directories(clone, directory, sha)
    _run_git(directory, stop, *clean_arguments)
    if (directory / ".gitmodules").exists():
        _update_submodules(directory, stop)
    saved_sha.write_text(sha)
    shutil.copy2(git_directory / "index", saved_index)  # git detects racy entries by its mtime.


def _write_tree(directory: Path, entries: Sequence[str]) -> str:
    """Write a tree of `entries` to the repository in `directory`, which has no index yet."""
    git = Git(directory)
    git("update-index", "-z", "--index-info", stdin="".join(f"{entry}\0" for entry in entries))
    tree = git("write-tree", "--missing-ok")  # A partial clone fetches the blobs later.
    (directory / ".git/index").unlink(missing_ok=True)
    return tree


def _run_git(directory: Path, stop: Event | None, *arguments: str) -> None:
    """Run git in `directory`, interruptibly: filters, submodules and lazy fetches can hang."""
    log = directory.with_name("git.log")
    log.unlink(missing_ok=True)
    result = run_process(
        ["git", "-c", f"core.hooksPath={os.devnull}", *arguments],
        cwd=directory,
        # Like a fetch, this needs the credentials of this process, which no gate receives.
        env={
            **remove_repository_variables(os.environ),
            **NON_INTERACTIVE_VARIABLES,
            "GIT_DIR": str(directory / ".git"),
            "GIT_WORK_TREE": str(directory),
            "GIT_LFS_SKIP_SMUDGE": "0",
        },
        log=log,
        timeout=get_operation_timeout(),
        stop=stop,
    )
    output = redact_credentials(read_tail(log, 8192).decode(errors="replace")).strip()
    log.unlink(missing_ok=True)  # Its URLs may contain credentials.
    if result.stopped:
        raise ProvisioningStoppedError
    if result.exit_status != 0:
        raise GitError(f"git {arguments[0]} failed ({result.format_reason()}): {output}")


def _update_submodules(directory: Path, stop: Event | None) -> None:
    """Fetch the submodules from their remotes, as everyone will once the commit has landed."""
    options = ("--init", "--recursive", "--force", "--checkout")
    try:
        _run_git(directory, stop, "submodule", "update", *options)
    except GitError as error:
        if match := re.search(r"not our ref ([0-9a-f]+)", str(error)):
            message = f"the submodule commit {match[1]:.7} has not been pushed"
            raise UnpushedSubmoduleError(message) from error
        raise
    _run_git(directory, stop, "submodule", "foreach", "--recursive", "git clean -qffdx")


@lru_cache(maxsize=4)
def _list_trees(repository: Path, sha: str) -> tuple[str, ...]:
    """Return the directories of the commit `sha`, parents first. A submodule is not one."""
    lines = Git(repository)("ls-tree", "-r", "-d", "-z", sha).split("\0")
    entries = (line.partition("\t") for line in lines)
    return tuple(path for metadata, _, path in entries if " tree " in metadata)


def _reset_tracked_directories(clone: Clone, directory: Path, sha: str) -> None:
    """Undo what git does not detect in a tracked directory: a read-only mode, and a `.git`."""
    for path, mode in walk_tracked_directories(clone, directory, sha):
        if mode & stat.S_IRWXU != stat.S_IRWXU:
            os.chmod(path, mode | stat.S_IRWXU)
        if path != str(directory) and os.path.lexists(f"{path}/.git"):
            remove_completely(Path(path, ".git"))


def _has_same_checkout_rules(clone: Clone, old_sha: str, new_sha: str) -> bool:
    arguments = ("-r", "--quiet", "--end-of-options", old_sha, new_sha, "--", *_CHECKOUT_RULE_FILES)
    git = Git(clone.main_directory)
    return old_sha == new_sha or git.query_output("diff-tree", *arguments) is not None


def _find_git_crypt_keys(clone: Clone) -> dict[str, Path]:
    """Return the key files by name. git-crypt stores them in the worktree that was unlocked."""
    patterns = (f"worktrees/*/{_GIT_CRYPT_KEYS}/*", f"{_GIT_CRYPT_KEYS}/*")
    return {key.name: key for pattern in patterns for key in clone.common_directory.glob(pattern)}


def _reset_repository(
    clone: Clone, git_directory: Path, sha: str, *, keep_submodules: bool
) -> None:
    """Rewrite `git_directory`, to drop the previous gate's hooks, settings, stashes and locks."""
    if git_directory.is_symlink() or not git_directory.is_dir():
        remove_completely(git_directory)
    git_directory.mkdir(parents=True, exist_ok=True)
    for child in git_directory.iterdir():
        if not (keep_submodules and child.name == "modules"):
            remove_completely(child)
    for name in ("refs", "hooks", "objects/info"):
        (git_directory / name).mkdir(parents=True)

    # Gates read these, for `git describe` or a diff against origin/main.
    prefixes = ("refs/heads", "refs/remotes", "refs/tags")
    refs = Git(clone.main_directory)("for-each-ref", "--format=%(objectname) %(refname)", *prefixes)
    files = {
        "HEAD": f"{sha}\n",
        "config": _render_config(clone, is_sha256=len(sha) == 64),
        "objects/info/alternates": f"{clone.common_directory / 'objects'}\n",
        "packed-refs": refs and f"{refs}\n",
    }
    for name, text in files.items():
        (git_directory / name).write_bytes(os.fsencode(text))
    with suppress(FileNotFoundError):
        shutil.copyfile(clone.common_directory / "shallow", git_directory / "shallow")


def _render_config(clone: Clone, *, is_sha256: bool) -> str:
    escaped = str(clone.common_directory / "config").replace("\\", "\\\\").replace('"', '\\"')
    return (
        _CONFIG_TEMPLATE.format(clone_config=escaped, version=int(is_sha256))
        + (_SHA256_CONFIG if is_sha256 else "")
        + (_LFS_CONFIG if shutil.which("git-lfs") else "")
    )
