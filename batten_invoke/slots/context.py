"""Holding a slot for the current process, in the worktree that contains it.

Every pytest run on the machine imports this module, so it imports the semaphore only on demand.
"""

import os
import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from batten_invoke.slots.semaphore import Slot

# A run sets these variables to tell its descendants that they are already counted.
SLOT_MARKERS = {"BATTEN_TEST_SLOT": "1", "DISCERN_TEST_SLOT": "1"}


def has_slot_marker() -> bool:
    return any(os.environ.get(name) for name in SLOT_MARKERS)


def find_worktree_root(directory: Path) -> Path:
    """Return the root of the worktree that contains `directory`, even if git is broken."""
    candidates = (directory, *directory.parents)
    names = (".git", "batten.toml")
    roots = (path for name in names for path in candidates if os.path.lexists(f"{path}/{name}"))
    return next(roots, directory)


@contextmanager
def slot(label: str | None = None) -> Iterator[None]:
    """Wait for a test slot, and hold it for the block.

    Waiters see `label`, and estimates are stored under it. It defaults to this program's name.
    The slot covers the whole process and all that it starts in the block, so a nested `slot()`,
    `pytest` or `inv queue` acquires no other.
    """
    from batten_invoke.slots.usage import get_command_label

    with hold_slot(find_worktree_root(Path.cwd()), label or get_command_label(sys.argv)):
        yield


@contextmanager
def hold_slot(worktree: Path, label: str) -> Iterator[None]:
    """Hold a slot of `worktree` for this process if there is a cap, and set the markers."""
    from batten_invoke.slots.process_tree import create_job, list_child_pids

    with acquire_worktree_slot(worktree, label) as held_slot, ExitStack() as stack:
        variables = SLOT_MARKERS
        if held_slot.descriptors:
            job = stack.enter_context(create_job())
            job.retain_descriptors(held_slot.descriptors)
            held_slot.register_process(os.getpid(), excluded_pids=list_child_pids())
            variables = job.variables
        for name, value in variables.items():
            if os.environ.get(name) == value:
                continue  # Whoever set it will unset it, possibly in another thread.
            if name in os.environ:
                stack.callback(os.environ.update, {name: os.environ[name]})
            else:
                stack.callback(os.environ.pop, name, None)
            os.environ[name] = value
        yield


def acquire_worktree_slot(
    worktree: Path, label: str, on_acquire: "Callable[[Slot], None] | None" = None
) -> "AbstractContextManager[Slot]":
    """Call `SlotSemaphore.acquire_slot` for `worktree`, or run uncapped if git cannot use it."""
    from batten_invoke.clone import Clone
    from batten_invoke.errors import BattenError
    from batten_invoke.slots.semaphore import Slot, SlotSemaphore, load_queue_config, print_notice

    try:
        config = load_queue_config(worktree)
    except BattenError:
        if has_slot_marker():  # The outer run has already applied its cap.
            return nullcontext(Slot())
        raise
    try:
        clone = Clone.from_directory(worktree)
    except BattenError as error:
        if config.cap and not has_slot_marker():
            print_notice(f"Warning: running uncapped, because git cannot use {worktree}. {error}")
        return nullcontext(Slot())
    return SlotSemaphore(clone, config).acquire_slot(label, on_acquire=on_acquire)
