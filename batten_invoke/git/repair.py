"""Repairing what a power failure or a killed git leaves: empty objects and refs, and ref locks.

Git never replaces an empty object file, and one ref to it makes `git fetch` fail.
"""

import re
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

from batten_invoke.errors import UnavailableError

if TYPE_CHECKING:
    from batten_invoke.git.cli import GitResult

_CORRUPTION_MESSAGE = (
    "object file .* is empty|broken ref|reference broken|bad object refs/"
    r"|^(error|fatal): .*cannot lock ref .*\.lock': File exists"
)
_MAX_REF_LOCK_SECONDS = 120  # A live git holds the lock of a ref for milliseconds.
# Refs that only this package writes, and that it recreates when they are absent.
_BOOKKEEPING_REF = (
    r"refs/(batten/|(heads|remotes/.+)/(batten-(land-lock|state/|host/)|sluice/try/))"
)

# Runs git with the given arguments and optional `stdin`, and attempts no repair.
_GitRunner = Callable[..., "GitResult"]


def reports_corruption(stderr: str) -> bool:
    """Return whether git's `stderr` reports an empty object, or a broken or locked ref."""
    return re.search(_CORRUPTION_MESSAGE, stderr, re.MULTILINE) is not None


def repair_repository(run_git: _GitRunner) -> bool:
    """Remove empty objects, and the broken refs and stale locks of bookkeeping.

    Returns whether anything was removed. A branch or tag of the user's is never changed. Raises
    UnavailableError if an object must be fetched again and that fails.
    """
    result = run_git("rev-parse", "--path-format=absolute", "--git-common-dir")
    if result.exit_status:
        return False
    git_directory = Path(result.stdout.removesuffix("\n"))
    empty_objects = _remove_files(git_directory.glob("objects/??/[0-9a-f][0-9a-f]*"), _is_empty)
    ref_files = [
        path
        for path in git_directory.glob("refs/**/*")
        if re.match(f"{_BOOKKEEPING_REF}|refs/remotes/", str(path.relative_to(git_directory)))
    ]
    removed_ref_files = _remove_files(ref_files, _is_empty_ref_or_stale_lock)
    broken_refs = _delete_broken_refs(run_git)
    if empty_objects and not _refetch_objects(run_git):
        # Without these files git would report no corruption, so no repair would be retried.
        for path in empty_objects:
            path.touch()
        raise UnavailableError(
            f"{empty_objects[0]} is empty, and fetching it again failed. "
            "Check that the remote is reachable, then try again.",
            code="corrupt-object",
        )
    return bool(empty_objects or removed_ref_files or broken_refs)


def _is_empty(path: Path) -> bool:
    return path.stat().st_size == 0


def _is_empty_ref_or_stale_lock(path: Path) -> bool:
    if path.suffix == ".lock":
        return time.time() - path.stat().st_mtime > _MAX_REF_LOCK_SECONDS
    return _is_empty(path)


def _remove_files(paths: Iterable[Path], is_damaged: Callable[[Path], bool]) -> list[Path]:
    removed_paths = []
    for path in paths:
        with suppress(OSError):
            if is_damaged(path):
                path.unlink()
                removed_paths.append(path)
    return removed_paths


def _delete_broken_refs(run_git: _GitRunner) -> list[str]:
    """Delete and return the bookkeeping refs whose commit is missing."""
    listing = run_git("for-each-ref", "--format=%(objectname) %(refname)").stdout
    refs = re.findall(rf"^(\w+) ({_BOOKKEEPING_REF}.*)$", listing, re.MULTILINE)
    shas = "".join(f"{sha}\n" for sha, *_ in refs)
    types = run_git("cat-file", "--batch-check=%(objecttype)", stdin=shas).stdout
    missing_shas = set(re.findall(r"(\w+) missing", types))
    return [
        ref
        for sha, ref, *_ in refs
        if sha in missing_shas and not run_git("update-ref", "-d", ref, sha).exit_status
    ]


def _refetch_objects(run_git: _GitRunner) -> bool:
    """Fetch in full each remote whose tracking branches lack objects. Return whether all worked."""
    options = ("--refetch", "--no-write-fetch-head", "--no-auto-gc", "--no-recurse-submodules")
    for remote in run_git("remote").stdout.split():
        check = ("--objects", "--quiet", "--exclude-promisor-objects", f"--remotes={remote}")
        is_incomplete = run_git("rev-list", *check).exit_status
        if is_incomplete and run_git("fetch", *options, "--no-tags", "--", remote).exit_status:
            return False
    return True
