"""Receipts of `inv verify`: one empty file for each commit and the commands that passed on it."""

from contextlib import suppress
from pathlib import Path

from batten_invoke.clone import Clone, compute_digest
from batten_invoke.config import Config
from batten_invoke.gate.steps import list_steps

MAX_RECEIPTS = 500


def is_verified(clone: Clone, sha: str, policy: Config) -> bool:
    """Return whether the setup and gate of `policy` passed on `sha`."""
    return _get_receipt_path(clone, sha, policy).is_file()


def record_receipt(clone: Clone, sha: str, policy: Config) -> None:
    """Record that the setup and gate of `policy` passed on `sha`, and prune the oldest receipts."""
    path = _get_receipt_path(clone, sha, policy)
    path.parent.mkdir(exist_ok=True)
    path.touch()
    with suppress(FileNotFoundError):  # Another worktree is pruning too.
        oldest_first = sorted(path.parent.iterdir(), key=lambda receipt: receipt.stat().st_mtime)
        for receipt in oldest_first[:-MAX_RECEIPTS]:
            receipt.unlink()


def remove_receipt(clone: Clone, sha: str, policy: Config) -> None:
    """Remove the receipt for `sha` under `policy`, if there is one."""
    _get_receipt_path(clone, sha, policy).unlink(missing_ok=True)


def _get_receipt_path(clone: Clone, sha: str, policy: Config) -> Path:
    # A lone command is digested as a plain string, which keeps the stored receipts valid.
    gate = [step.command for step in list_steps(policy)]
    pass_env = sorted(policy.checkout.pass_env)
    commands = (policy.checkout.setup, gate[0] if len(gate) == 1 else gate, pass_env)
    name = f"{compute_digest(sha)}-{compute_digest(repr(commands))}"
    return clone.state_directory / "verified" / name
