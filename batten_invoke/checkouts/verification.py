"""Running the gate in the caller's own worktree, under a slot and with its own ports."""

import re
import time
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from batten_invoke.checkouts.allocation import create_storage_directory
from batten_invoke.checkouts.change_variables import write_change_variables
from batten_invoke.checkouts.gate_command import GateCommands
from batten_invoke.checkouts.provisioning import prepare_checkout, register_checkout
from batten_invoke.checkouts.registry import CheckoutLockedError, RegistryEntry
from batten_invoke.checkouts.run_logs import prune_logs
from batten_invoke.checkouts.state_machine import Checkout, CheckoutKind
from batten_invoke.checkouts.teardown import find_orphaned_processes, free_checkout
from batten_invoke.clone import Clone, compute_digest
from batten_invoke.config import Config
from batten_invoke.gate.receipts import record_receipt, remove_receipt
from batten_invoke.gate.runner import RunResult, Verdict
from batten_invoke.gate.steps import select_steps
from batten_invoke.git.cli import Git
from batten_invoke.git.trunk import Trunk
from batten_invoke.isolation.environment import capture_environment
from batten_invoke.messages import print_message
from batten_invoke.slots.semaphore import SlotSemaphore, load_queue_config


def verify_worktree(
    trunk: Trunk,
    policy: Config,
    *,
    update_receipt: bool = True,
    on_message: Callable[[str], None] = print_message,
) -> RunResult:
    """Run the setup and every step of `policy` in the caller's worktree, without the cache.

    With `update_receipt`, the verdict on an unmodified commit records or removes its receipt.
    The ports, and the processes that the gate started, remain until the worktree's teardown.
    """
    clone = trunk.clone
    name = get_worktree_checkout_name(clone.worktree)
    environment = capture_environment(clone.worktree, [policy])
    semaphore = SlotSemaphore(clone, load_queue_config(clone.worktree))
    # The slot is acquired first, or a second verify under `inv queue` could deadlock with this one.
    with semaphore.acquire_slot("verify") as slot, _lock_entry(clone, name, on_message) as entry:
        if entry.load_record():
            create_storage_directory(clone)
        else:
            register_checkout(entry, name, CheckoutKind.WORKTREE, trunk, environment)
        try:
            prepared = prepare_checkout(entry, clone.worktree, [policy], environment)
            variables = write_change_variables(prepared, *_read_change(trunk))
            context = prepared.build_context(policy, slot)
            commands = GateCommands(prepared, policy, context, variables, semaphore.cap)
            on_message(f"Log: {prepared.log}")
            sha, start_time = find_unmodified_head(clone), time.monotonic()
            result = _run_all_steps(commands, on_message)
            if update_receipt and sha and find_unmodified_head(clone) == sha:
                if result.verdict is Verdict.PASSED:
                    record_receipt(clone, sha, policy)
                elif result.verdict is Verdict.FAILED:
                    remove_receipt(clone, sha, policy)
            return replace(result, seconds=time.monotonic() - start_time)
        finally:
            if not _needs_teardown(entry.checkout):
                free_checkout(entry)
            prune_logs(clone)


def _run_all_steps(commands: GateCommands, on_message: Callable[[str], None]) -> RunResult:
    result = commands.run_setup()
    for step in select_steps([commands.policy]):
        if result.verdict is Verdict.PASSED:
            label = f" step {step.config.name}" if commands.policy.step else ""
            on_message(f"Running{label}: {step.command}")
            result = commands.run_step(step)
    return result


def _read_change(trunk: Trunk) -> tuple[str, list[str]]:
    """Return the trunk commit that the worktree is based on, and the paths that differ from it."""
    git = Git(trunk.clone.worktree)
    base_sha = git.query_output("merge-base", "HEAD", trunk.tracking_ref)
    # With no commit in common, every file is new.
    base_sha = base_sha or git("hash-object", "-t", "tree", "--stdin")
    changed = git("diff", "--name-only", "--no-renames", "-z", base_sha, "--")
    untracked = git("ls-files", "-z", "--others", "--exclude-standard")
    return base_sha, sorted(set((changed + untracked).split("\0")[:-1]))


def get_worktree_checkout_name(worktree: Path) -> str:
    slug = re.sub(r"[^A-Za-z0-9._]+", "-", worktree.name)[:40]
    return f"worktree/{slug}-{compute_digest(str(worktree))[:6]}"


def find_unmodified_head(clone: Clone) -> str | None:
    """Return the SHA of HEAD in the caller's worktree, or None if a tracked file is modified."""
    git = Git(clone.worktree)
    return None if git.list_modified_files() else git.resolve_commit("HEAD")


def _lock_entry(clone: Clone, name: str, on_message: Callable[[str], None]) -> RegistryEntry:
    try:
        return RegistryEntry.from_name(clone, name)
    except CheckoutLockedError:
        on_message("Waiting for another verify or release in this worktree to finish.")
        return RegistryEntry.from_name(clone, name, wait=True)


def _needs_teardown(checkout: Checkout) -> bool:
    has_resources = checkout.ports or checkout.teardown.commands or checkout.failure_count
    return bool(has_resources or find_orphaned_processes(checkout))
