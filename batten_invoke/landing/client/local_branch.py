"""The user's side of a landing: finding a branch, checking its worktree, and moving it afterwards.

Only the caller's own worktree is ever updated, because someone may be working in any other.
"""

import os
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from batten_invoke.errors import BattenError, InvalidRequestError
from batten_invoke.git.cli import Git
from batten_invoke.git.commit_graph import find_fork_sha, read_commit_graph
from batten_invoke.git.fast_forward import UpdateBlockedError, list_detached_branches, lock_worktree
from batten_invoke.git.rewrites import copy_notes
from batten_invoke.git.trunk import Trunk
from batten_invoke.landing.client.options import LandOptions
from batten_invoke.landing.submission import Outcome, Submission
from batten_invoke.messages import format_command, format_list


class LocalBranch:
    """The branch `name` of `trunk`'s clone. `head` is empty if it does not exist or is unborn."""

    def __init__(
        self, trunk: Trunk, options: LandOptions, name: str, head: str, worktree: Path | None
    ) -> None:
        self.trunk = trunk
        self._options = options
        self.name = name
        self.head = head
        self.worktree = worktree
        self.is_current = worktree == trunk.clone.worktree
        self.land_command = options.format_land_command(None if self.is_current else name)
        self._untracked_paths: list[str] | None = None

    def create_submission(self, id: str, tip: str) -> Submission:
        """Return a submission of this branch to a trunk at `tip`, with no environment."""
        options = self._options
        return Submission(
            id=id,
            branch=self.name,
            head=self.head,
            host=self.trunk.clone.host,
            submission_time=time.time(),
            commits=tuple(read_commit_graph(self.trunk, self.head, tip)),
            fork_sha=find_fork_sha(self.trunk, self.head, tip),
            squash=options.squash,
            message=options.message,
            priority=options.priority,
            own_policy=options.own_policy,
            wait_for_trunk=options.wait_for_trunk,
        )

    def refuse_missing_head(self) -> None:
        if self.head:
            return
        if self.worktree:
            raise InvalidRequestError(
                f"{self.name} has no commit yet. Commit, then run: {self.land_command}",
                code="unborn-branch",
            )
        raise InvalidRequestError(
            f"There is no local branch {self.name!r}. For a list, run: git branch",
            code="unknown-branch",
        )

    def refuse_uncommitted_edits(self) -> None:
        if modified_paths := self._read_status():
            raise InvalidRequestError(
                f"{self._describe_branch()} has uncommitted edits: {format_list(modified_paths)}. "
                f"Commit or stash them, then run: {self.land_command}",
                code="uncommitted-changes",
            )

    def refuse_files_newer_than(self, timestamp: float) -> None:
        """Refuse this branch, which has nothing to land, if it has newer untracked files."""
        new_paths = [
            path
            for path in self._untracked_paths or ()
            if self.worktree and os.lstat(self.worktree / path).st_mtime > timestamp
        ]
        if new_paths:
            raise InvalidRequestError(
                f"{self._describe_branch()} has no commit that {self.trunk.name} lacks, but has "
                f"untracked files: {format_list(new_paths)}. "
                f"Add and commit them, then run: {self.land_command}",
                code="untracked-files",
            )

    def describe_edits(self) -> tuple[str, ...]:
        """Return a note on the uncommitted edits in this branch's worktree, if it has any."""
        paths = self._read_status()
        return (f"Uncommitted edits were not checked: {format_list(paths)}.",) if paths else ()

    def describe_untracked_files(self) -> list[str]:
        """Return a note on the untracked files in this branch's worktree, if it has any."""
        if self._untracked_paths is None:
            # The worktree may have been deleted meanwhile, which must not hide the outcome.
            with suppress(BattenError, OSError):
                self._read_status()
        paths = self._untracked_paths
        return [f"Untracked files were not submitted: {format_list(paths)}."] if paths else []

    def move_to_landed_sha(self, outcome: Outcome) -> list[str]:
        """Move this branch from `outcome.head` to `outcome.sha`, or return a note on why not."""
        try:
            if self.is_current:
                with lock_worktree(self.trunk.clone.worktree) as worktree:
                    worktree.update_branch(self.name, outcome.head, outcome.sha)
            else:
                self._update_ref(outcome.head, outcome.sha)
        except (BattenError, OSError) as error:
            return [f"{self.name} was left where it is: {str(error).rstrip('.')}."]
        self.head = outcome.sha
        return []

    def copy_git_notes(self, outcome: Outcome) -> list[str]:
        """Copy the submitted commits' git notes to the landed ones, or return why that failed."""
        try:
            fork_sha = find_fork_sha(self.trunk, outcome.head, outcome.sha)
            copy_notes(self.trunk, outcome.head, fork_sha, outcome.sha)
        except (BattenError, OSError) as error:
            return [f"The git notes of {self.name} were not copied: {error}"]
        return []

    def _describe_branch(self) -> str:
        return self.name if self.is_current else f"{self.name}, in {self.worktree},"

    def _read_status(self) -> list[str]:
        """Return the modified files of this branch's worktree, and store the untracked ones."""
        if not (self.worktree and self.worktree.is_dir()):
            return []
        # While another client updates this worktree, its files differ from HEAD.
        with lock_worktree(self.worktree) as worktree:
            options = ("--porcelain", "-z", "--untracked-files=normal", "--no-renames")
            entries = worktree.git("status", *options).split("\0")[:-1]
        self._untracked_paths = [entry[3:] for entry in entries if entry.startswith("?")]
        return [entry[3:] for entry in entries if not entry.startswith("?")]

    def _update_ref(self, old_sha: str, new_sha: str) -> None:
        git, ref = self.trunk.git, f"refs/heads/{self.name}"
        if git.resolve_commit(ref) in (new_sha, None):
            return
        if path := _map_worktrees(self.trunk).get(self.name):
            raise UpdateBlockedError(
                f"it is checked out in {path}, where `{format_command('land')}` moves it"
            )
        if self.name in list_detached_branches(self.trunk.clone.common_directory):
            raise UpdateBlockedError("a rebase or bisection of it is in progress")
        if git.query_output("update-ref", "-m", "batten: landed", ref, new_sha, old_sha) is None:
            raise UpdateBlockedError("it has changed since it was submitted, or is locked")


def find_branches(trunk: Trunk, options: LandOptions, names: Sequence[str]) -> list[LocalBranch]:
    """Return the branches `names`, or with no names the branch of the caller's worktree."""
    own_worktree = trunk.clone.worktree
    current_name = Git(own_worktree).get_current_branch()
    if not names:
        if current_name is None:
            raise InvalidRequestError(
                "HEAD is detached. Create a branch first: git switch -c NAME", code="detached-head"
            )
        head = trunk.git.resolve_commit(f"refs/heads/{current_name}") or ""
        return [LocalBranch(trunk, options, current_name, head, own_worktree)]
    # A listing, because git would resolve a name such as `fix~1` to a commit.
    listing = trunk.git("for-each-ref", "--format=%(refname:lstrip=2) %(objectname)", "refs/heads/")
    heads = dict(line.partition(" ")[::2] for line in listing.split("\n"))
    worktrees = _map_worktrees(trunk) | ({current_name: own_worktree} if current_name else {})
    return [
        LocalBranch(trunk, options, name, heads.get(name, ""), worktrees.get(name))
        for name in names
    ]


def _map_worktrees(trunk: Trunk) -> dict[str, Path]:
    return {each.branch: each.path for each in trunk.git.list_worktrees() if each.branch}
