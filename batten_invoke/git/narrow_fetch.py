"""Fetching trunk and the bookkeeping branches in one connection, without writing a ref.

`git ls-remote PATTERN` filters on the client, while a fetch sends its refspecs to the server.
FETCH_HEAD is shared by every process in a worktree, so each fetch has a temporary git directory.
"""

import os
import re
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import cached_property, partial
from pathlib import Path
from tempfile import TemporaryDirectory

from batten_invoke.clone import compute_digest
from batten_invoke.git.cli import Git

BOOKKEEPING_PATTERN = "batten-*"
FETCH_ARGUMENTS = (
    *("fetch", "--no-write-fetch-head"),
    *("--no-tags", "--no-auto-gc", "--no-recurse-submodules"),
)
# Without these, a fetch would also update the clone's tracking refs and its commit graph.
_LISTING_OPTIONS = ("--write-fetch-head", "--refmap=", "--no-prune", "--no-write-commit-graph")


class NarrowFetcher:
    """Fetches from `remote_name`. `read_remote` runs git with the given arguments and `env`."""

    def __init__(self, git: Git, remote_name: str, read_remote: Callable[..., str]) -> None:
        self._git = git
        self._remote_name = remote_name
        self._read_remote = read_remote

    @cached_property
    def is_usable(self) -> bool:
        """Whether a temporary git directory has the clone's config. `includeIf` can prevent it."""
        list_config = partial(self._git.query_output, "config", "--list", "-z")
        with self._create_git_directory() as directory:
            return list_config(env={"GIT_DIR": str(directory)}) == list_config()

    def fetch_heads(self, trunk_name: str) -> dict[str, str]:
        """Fetch `trunk_name`, which must exist, and the bookkeeping branches. Return their SHAs."""
        digest = compute_digest(f"{self._remote_name} {trunk_name}")
        last_listing = self._git.object_directory / "info" / f"batten-heads-{digest}"
        options = [*_LISTING_OPTIONS, *self._format_negotiation_tips(trunk_name, last_listing)]
        branches = (trunk_name, BOOKKEEPING_PATTERN)
        refspecs = [f"refs/heads/{branch}:refs/worktree/{branch}" for branch in branches]
        arguments = (*FETCH_ARGUMENTS, *options, "--", self._remote_name, *refspecs)
        with self._create_git_directory() as directory:
            self._read_remote(*arguments, env={"GIT_DIR": str(directory)})
            if not (directory / "FETCH_HEAD").read_bytes().endswith(b"\n"):
                raise OSError("FETCH_HEAD is truncated.")  # Git exits with 0 if the disk is full.
            heads = _read_fetch_head(directory / "FETCH_HEAD")
            last_listing.parent.mkdir(exist_ok=True)
            os.replace(directory / "FETCH_HEAD", last_listing)
        return heads

    def _format_negotiation_tips(self, trunk_name: str, last_listing: Path) -> list[str]:
        """Return the options that tell the server which commits it need not send.

        By default git would offer every ref of the clone, and no commit of `last_listing`, which
        no ref reaches.
        """
        shas = _read_fetch_head(last_listing).values() if last_listing.exists() else ()
        tracking_ref = f"refs/remotes/{self._remote_name}/{trunk_name}"
        tips = self._git.read_object_sizes({tracking_ref, *shas})
        return [f"--negotiation-tip={tip}" for tip in tips]

    @contextmanager
    def _create_git_directory(self) -> Iterator[Path]:
        """Yield a temporary git directory, which has its own FETCH_HEAD and refs/worktree/.

        It is inside the clone, so that most `includeIf` rules apply, and it is named so that
        `git gc` removes it if this process is killed.
        """
        object_directory = self._git.object_directory
        with TemporaryDirectory(prefix="tmp_batten_", dir=object_directory) as name:
            directory = Path(name)
            (directory / "reftable").mkdir()
            (directory / "HEAD").write_text("ref: refs/heads/batten-unborn\n")
            (directory / "commondir").write_text("../..\n")
            with suppress(FileNotFoundError):
                shutil.copy(object_directory.with_name("config.worktree"), directory)
            yield directory


def _read_fetch_head(path: Path) -> dict[str, str]:
    text = os.fsdecode(path.read_bytes())
    rows = re.findall(r"^([0-9a-f]+)\t.*\tbranch '([^ ]+)' of ", text, re.MULTILINE)
    return {branch: sha for sha, branch in rows}
