"""`inv queue`: run a command in a test slot."""

import os
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from batten_invoke.errors import BattenError, InvalidRequestError
from batten_invoke.messages import format_command
from batten_invoke.slots.context import find_worktree_root
from batten_invoke.slots.semaphore import load_queue_config
from batten_invoke.slots.wrapper import run_in_slot


def run_queue(argv: Sequence[str]) -> int:
    """Run `argv` once a slot is free, and return its exit status."""
    if not argv:
        raise InvalidRequestError(
            f"No command given. Usage: {format_command('queue')} [--] COMMAND ...\n"
            f"For example, run: {format_command('queue', 'pytest', '-x')}"
        )
    return run_in_slot(argv, _build_environment(argv))


def _build_environment(argv: Sequence[str]) -> Mapping[str, str]:
    with suppress(BattenError):  # `run_in_slot` reports an invalid config.
        if (cap := load_queue_config(find_worktree_root(Path.cwd())).cap) > 1:
            from batten_invoke.gate.test_runners.concurrency import limit_command_workers

            return limit_command_workers(argv, os.environ, cap)
    return os.environ
