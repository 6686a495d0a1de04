"""Carrying Python's bytecode over a reset of a working copy, so that a probe need not compile.

A run that can land or blame a change must not use this. A module that is not compiled raises no
compile-time warning, and an import hook of an earlier run may have written its bytecode.
"""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from batten_invoke.checkouts.working_copy import walk_tracked_directories
from batten_invoke.clone import Clone
from batten_invoke.filesystem import remove_completely, remove_path

BYTECODE_DIRECTORY = "__pycache__"


@contextmanager
def preserve_bytecode(clone: Clone, directory: Path, sha: str) -> Iterator[None]:
    """Keep the bytecode of unchanged sources while the block populates `directory` with `sha`."""
    holding_directory = directory.with_name("bytecode")
    remove_path(holding_directory)
    moved: dict[str, Path] = {}
    for parent, _ in walk_tracked_directories(clone, directory, sha):
        cache = f"{parent}/{BYTECODE_DIRECTORY}"
        if os.path.isdir(cache) and not os.path.islink(cache):
            with suppress(OSError):
                holding_directory.mkdir(exist_ok=True)
                moved[parent] = Path(cache).rename(holding_directory / str(len(moved)))
    yield
    for parent, held_cache in moved.items():
        with suppress(OSError):
            for entry in list(os.scandir(held_cache)):
                if not _is_current(entry, parent):
                    remove_completely(Path(entry))
            held_cache.rename(f"{parent}/{BYTECODE_DIRECTORY}")


def _is_current(entry: "os.DirEntry[str]", source_directory: str) -> bool:
    """Return whether `entry` is bytecode that was written after its source last changed.

    Python compares only the size and the second of the mtime, so it can miss an edit.
    """
    source = f"{source_directory}/{entry.name.partition('.')[0]}.py"
    if not (entry.name.endswith(".pyc") and os.path.isfile(source)) or os.path.islink(source):
        return False
    return os.stat(source).st_ctime_ns < entry.stat(follow_symlinks=False).st_ctime_ns
