"""Choosing which batten.toml applies: trunk's, or the caller's own while trunk has none."""

from collections.abc import Callable
from contextlib import suppress

from batten_invoke.clone import Clone
from batten_invoke.config import (
    CONFIG_FILENAME,
    Config,
    parse_config,
    parse_policy,
    read_config_file,
)
from batten_invoke.errors import BattenError, InvalidRequestError
from batten_invoke.git.remote import RemoteUnreachableError
from batten_invoke.git.trunk import Trunk
from batten_invoke.messages import format_command, print_message

Warn = Callable[[str], None]


def find_applicable_config(
    trunk: Trunk,
    trunk_sha: str,
    *,
    own_sha: str | None = None,
    own_policy: bool = False,
    table: str | None = None,
) -> Config | None:
    """Return the config at `trunk_sha`, or else the caller's own, or None if neither exists.

    The caller's own is that of commit `own_sha`, by default of the worktree, and `own_policy`
    gives it precedence. With `table`, only that table is validated and no gate is required.
    """
    for sha in (own_sha, trunk_sha) if own_policy else (trunk_sha, own_sha):
        if sha is None:
            data = read_config_file(trunk.clone.worktree)
            source = str(trunk.clone.worktree / CONFIG_FILENAME)
        else:
            data = trunk.read_config_file(sha)
            source = f"{CONFIG_FILENAME} on {trunk.name if sha == trunk_sha else sha[:7]}"
        if data is not None:
            return parse_config(data, source, table) if table else parse_policy(data, source)
    return None


def load_trunk_policy(trunk: Trunk, sha: str, warn: Warn = print_message) -> Config:
    """Return the policy at trunk's commit `sha`, or `warn` and return the worktree's."""
    if policy := trunk.read_policy(sha):
        return policy
    policy = load_worktree_policy(trunk)
    warn(f"{trunk.name} has no {CONFIG_FILENAME} yet, so this worktree's is used.")
    return policy


def load_worktree_policy(trunk: Trunk) -> Config:
    """Return the policy in the caller's worktree. Raises InvalidRequestError if it has none."""
    data = read_config_file(trunk.clone.worktree)
    if data is None:
        raise InvalidRequestError(
            f"This worktree has no {CONFIG_FILENAME}. To write one, run: {format_command('init')}",
            code="no-policy",
        )
    return parse_policy(data, str(trunk.clone.worktree / CONFIG_FILENAME))


def read_last_fetched_policy(trunk: Trunk) -> Config:
    """Return the policy on the remote-tracking branch, or the defaults. Fetches nothing."""
    return trunk.read_policy(trunk.tracking_ref) or Config()


def resolve_trunk_sha(trunk: Trunk, warn: Warn = print_message) -> str:
    """Fetch and return trunk's tip, or `warn` and return the last fetched SHA when offline."""
    try:
        return trunk.fetch_tip()
    except RemoteUnreachableError as error:
        if not (sha := trunk.get_tracking_sha()):
            raise
        warn(f"{error}\nUsing {trunk.name} as last fetched ({sha[:7]}).")
        return sha


def get_release_retries(clone: Clone, trunk_name: str) -> int:
    """Return checkout.release_retries as last fetched, or its default on any error."""
    with suppress(BattenError):
        trunk = Trunk.from_clone_offline(clone, trunk_name)
        return read_last_fetched_policy(trunk).checkout.release_retries
    return Config().checkout.release_retries
