"""Resolving the remote and the trunk, and reading trunk's tip and policy."""

from collections.abc import Container
from pathlib import Path
from typing import NamedTuple
from urllib.parse import quote

from batten_invoke.clone import Clone, compute_digest
from batten_invoke.config import (
    CONFIG_FILENAME,
    MAX_CONFIG_BYTES,
    Config,
    load_config,
    parse_policy,
)
from batten_invoke.errors import InvalidRequestError
from batten_invoke.git.cli import Git
from batten_invoke.git.remote import Heads, LocalRefs, Remote
from batten_invoke.messages import format_command, format_list, redact_credentials

COMMON_TRUNK_NAMES = ("main", "master", "trunk", "develop")


class Trunk(NamedTuple):
    """The branch `name` on `remote`, on which `clone` lands."""

    clone: Clone
    remote: Remote
    name: str
    is_default: bool  # Whether commands select this trunk without --to.

    @classmethod
    def from_clone(cls, clone: Clone, name: str | None = None) -> "Trunk":
        """Resolve the trunk `name`, by default the one that the worktree's [land] selects."""
        land = load_config(clone.worktree, "land").land
        remote = resolve_remote(Git(clone.main_directory), land.remote, land.trunk)
        default_name = land.trunk or detect_trunk_name(remote) or name
        if default_name is None:
            raise InvalidRequestError(
                f"Cannot determine which branch is trunk. Set land.trunk in {CONFIG_FILENAME}.",
                code="unknown-trunk",
            )
        name = name or default_name
        return cls(clone, remote, name, name == default_name)

    @classmethod
    def from_clone_offline(cls, clone: Clone, name: str | None = None) -> "Trunk":
        """Like `from_clone`, from local refs alone. Use the result only for reading."""
        land = load_config(clone.worktree, "land").land
        remote = resolve_remote(Git(clone.main_directory), land.remote, land.trunk)
        default_name = land.trunk or detect_trunk_name_offline(remote) or COMMON_TRUNK_NAMES[0]
        name = name or default_name
        return cls(clone, remote, name, name == default_name)

    @property
    def git(self) -> Git:
        return self.remote.git

    @property
    def is_local(self) -> bool:
        return isinstance(self.remote, LocalRefs)

    @property
    def slug(self) -> str:
        """The trunk's name, encoded as one component of a ref."""
        return quote(self.name, safe="", errors="surrogateescape")

    @property
    def state_directory(self) -> Path:
        """The directory of this host's work in progress for this trunk."""
        digest = compute_digest(f"{self.remote.name} {self.name}")
        return self.clone.state_directory / "trunks" / digest

    @property
    def tracking_ref(self) -> str:
        return self.remote.tracking_prefix + self.name

    def format_command(self, task: str, *arguments: str) -> str:
        """Return the shell command that runs `task` with `arguments` on this trunk."""
        return format_command(task, *arguments, *(() if self.is_default else ("--to", self.name)))

    def fetch_tip(self, heads: Heads | None = None) -> str:
        """Fetch and return trunk's SHA according to `heads`, by default a new listing."""
        sha = (self.remote.fetch_heads(self.name) if heads is None else heads).get(self.name)
        if sha is None:
            raise InvalidRequestError(
                f"There is no branch {self.name} in {self.remote.name}. "
                f"Create it there, or set land.trunk in {CONFIG_FILENAME}.",
                code="missing-trunk",
            )
        self.remote.fetch_commits(sha)
        return sha

    def get_tracking_sha(self) -> str | None:
        """Return trunk's SHA as last fetched, without contacting the remote."""
        return self.git.resolve_commit(self.tracking_ref)

    def update_tracking_ref(self, sha: str) -> None:
        """Move the remote-tracking branch to `sha`. Losing a race for the ref is harmless."""
        if not self.is_local and self.get_tracking_sha() != sha:
            # `find_fork_sha` needs the reflog, which git does not keep in a bare clone.
            self.git.run_command("update-ref", "--create-reflog", self.tracking_ref, sha)

    def read_config_file(self, sha: str) -> bytes | None:
        """Return the contents of batten.toml in commit `sha`, or None if it has none."""
        object_name = f"{sha}:{CONFIG_FILENAME}"
        return self.git.read_objects([object_name], MAX_CONFIG_BYTES).get(object_name)

    def read_policy(self, sha: str, label: str = "") -> Config | None:
        """Return the policy in commit `sha`, or None. Errors name `label`, by default trunk."""
        data, source = self.read_config_file(sha), f"{CONFIG_FILENAME} on {label or self.name}"
        return None if data is None else parse_policy(data, source)


def resolve_remote(git: Git, requested_name: str | None, branch: str | None = None) -> Remote:
    """Return the remote to land on, or the clone's own refs if it has no remote.

    In order: `requested_name`, the only remote, origin, then the upstream remote of `branch` or
    of a branch with a common trunk name.
    """
    names = git("remote").split()
    if not names:
        return LocalRefs(git)
    name = requested_name or (names[0] if len(names) == 1 else "origin")
    if not requested_name and name not in names:
        branches = filter(None, (branch, *COMMON_TRUNK_NAMES))
        upstreams = (git.query_output("config", f"branch.{each}.remote") for each in branches)
        name = next((each for each in upstreams if each and each in names), name)
    if name not in names:
        raise InvalidRequestError(
            f"This clone has no remote {redact_credentials(name)}. "
            f"Set land.remote in {CONFIG_FILENAME} to one of: {format_list(names)}",
            code="unknown-remote",
        )
    return Remote(git, name)


def detect_trunk_name(remote: Remote) -> str | None:
    """Return the default branch of `remote`, or else its branch with a common trunk name."""
    return remote.get_default_branch() or _find_common_name(remote.git, remote.list_heads())


def detect_trunk_name_offline(remote: Remote) -> str | None:
    """Like `detect_trunk_name`, from remote-tracking branches and then from local branches."""
    if recorded_name := remote.get_recorded_default_branch():
        return recorded_name
    git, prefix = remote.git, remote.tracking_prefix
    refs = git("for-each-ref", "--format=%(refname)", prefix).split("\n")
    tracked = [ref.removeprefix(prefix) for ref in refs]
    local = [*LocalRefs(git).list_heads()] or [git.get_current_branch() or ""]
    only_branch = local[0] if len(local) == 1 else ""
    return _find_common_name(git, tracked) or _find_common_name(git, local) or only_branch or None


def _find_common_name(git: Git, branches: Container[str]) -> str | None:
    names = (git.query_output("config", "init.defaultBranch"), *COMMON_TRUNK_NAMES)
    return next((name for name in names if name and name in branches), None)
