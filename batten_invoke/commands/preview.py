"""`inv preview`: start a revision in its own checkout, which remains until `inv release`."""

import json
import os
from contextlib import ExitStack
from functools import partial

from batten_invoke.checkouts.allocation import WorkingCopyPool
from batten_invoke.checkouts.kept_paths import KeptPaths
from batten_invoke.checkouts.provisioning import prepare_checkout, register_checkout
from batten_invoke.checkouts.registry import RegistryEntry, is_gone_from_disk
from batten_invoke.checkouts.run_logs import format_log_tail, mark_log_failed, prune_logs
from batten_invoke.checkouts.state_machine import Checkout, CheckoutKind
from batten_invoke.checkouts.teardown import (
    format_recovery_commands,
    tear_down_checkout,
    tear_down_gone_checkout,
)
from batten_invoke.checkouts.working_copy import populate_working_copy
from batten_invoke.clone import Clone
from batten_invoke.config import CONFIG_FILENAME, Config
from batten_invoke.errors import InvalidRequestError
from batten_invoke.git.cli import Git
from batten_invoke.git.trunk import Trunk
from batten_invoke.isolation.environment import capture_environment
from batten_invoke.messages import format_command, print_message
from batten_invoke.policy import load_trunk_policy, load_worktree_policy, resolve_trunk_sha


def run_preview(
    revision: str | None = None, *, own_policy: bool = False, as_json: bool = False
) -> int:
    """Run `checkout.preview` on `revision`, or on trunk. Return 0 if it started."""
    trunk = Trunk.from_clone(Clone.from_directory())
    trunk_sha = resolve_trunk_sha(trunk)
    sha = trunk_sha if revision is None else Git(trunk.clone.worktree).resolve_commit(revision)
    if sha is None:
        raise InvalidRequestError(
            f"There is no commit {revision!r} in this clone. Check the name, or fetch it.",
            code="unknown-revision",
        )
    policy = load_worktree_policy(trunk) if own_policy else load_trunk_policy(trunk, trunk_sha)
    if not policy.checkout.preview:
        raise InvalidRequestError(
            f"checkout.preview is not set in {CONFIG_FILENAME} on {trunk.name}. Add a command that "
            'starts in the background, such as: preview = "docker compose up -d"',
            code="no-preview-command",
        )
    checkout, failure = _start_preview(trunk, sha, policy, policy.checkout.preview)
    print_message(_format_result(checkout, failure))
    prune_logs(trunk.clone)
    if as_json:
        fields = {
            "name": checkout.name,
            "path": checkout.path,
            "ports": checkout.ports,
            "log": checkout.log,
            "sha": sha,
            "failure": failure,
        }
        print(json.dumps(fields))
    return 1 if failure else 0


def _start_preview(
    trunk: Trunk, sha: str, policy: Config, command: str
) -> tuple[Checkout, str | None]:
    """Run `command` in a new checkout of `sha`. Return it, and the reason if `command` failed."""
    clone, name = trunk.clone, f"preview/{sha[:7]}-{os.urandom(3).hex()}"
    environment = capture_environment(clone.worktree, [policy])
    with RegistryEntry.from_name(clone, name) as entry, ExitStack() as rollback:
        register_checkout(entry, name, CheckoutKind.PREVIEW, trunk, environment)
        rollback.callback(_tear_down_preview, entry, policy)
        directory = WorkingCopyPool(clone).claim_copy(entry.path)
        populate = partial(populate_working_copy, clone, directory, sha)
        KeptPaths(clone, directory, sha, policy, environment).populate_copy(populate)
        prepared = prepare_checkout(entry, directory, [policy], environment)
        print_message(f"Starting {name}. Log: {prepared.log}")
        context = prepared.build_context(policy)
        result = context.run_with_setup(policy.checkout.setup, command, policy.land.timeout)
        if result.exit_status != 0:
            prepared.isolation.raise_if_bypassed()
            mark_log_failed(prepared.log)
            return entry.checkout, result.format_reason()
        entry.update_record(is_persistent=True)
        rollback.pop_all()
        return entry.checkout, None


def _tear_down_preview(entry: RegistryEntry, policy: Config) -> None:
    if is_gone_from_disk(entry.checkout):
        tear_down_gone_checkout(entry)
    elif not tear_down_checkout(entry, policy.checkout.release_retries):
        name, failure = entry.checkout.name, entry.checkout.failure
        print_message(
            f"checkout.release failed for {name} ({failure}).\n{format_recovery_commands(name)}"
        )


def _format_result(checkout: Checkout, failure: str | None) -> str:
    if failure:
        return f"{format_log_tail(checkout.log)}The preview failed ({failure}). Log: {checkout.log}"
    return "\n".join(
        [
            f"{checkout.name} is running in {checkout.path}",
            *(f"  {name}: {port}" for name, port in checkout.ports.items()),
            f"To stop it, run: {format_command('release', checkout.name)}",
        ]
    )
