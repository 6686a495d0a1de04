"""Returning a checkout to its state after the setup, so that no step depends on an earlier one.

A probe or a repeat runs one step alone. If that step needed another's output, it would then fail
for a reason that no change caused.
"""

import os
from collections.abc import Iterable, Sequence
from contextlib import suppress

import psutil

from batten_invoke.checkouts.provisioning import PreparedCheckout
from batten_invoke.checkouts.teardown import find_orphaned_processes
from batten_invoke.checkouts.working_copy import anchor_patterns, walk_tracked_directories
from batten_invoke.filesystem import remove_path
from batten_invoke.gate.steps import match_paths
from batten_invoke.process import terminate_matching


class SetupSnapshot:
    """The processes of `prepared`, the `tracked_paths` of `sha`, and their directories' entries."""

    def __init__(
        self,
        prepared: PreparedCheckout,
        sha: str,
        tracked_paths: Iterable[str],
        keep: Sequence[str],
    ) -> None:
        self._entry = prepared.entry
        self._root = prepared.directory
        self._sha = sha
        self._kept_patterns = anchor_patterns(keep)
        self._tracked_paths = list(tracked_paths)
        self._signatures = self._read_signatures()
        self._entries = self._list_entries()
        self._processes = find_orphaned_processes(self._entry.checkout)
        self.removed_paths: set[str] = set()

    def restore_checkout(self) -> bool:
        """Remove the files and processes that are new. Return False if that does not suffice."""
        terminate_matching(self._find_new_processes)
        entries = self._list_entries()
        if self._read_signatures() != self._signatures or not self._entries <= entries:
            return False
        for path in entries - self._entries:
            if not self._is_kept(path):
                self.removed_paths.add(path)
                with suppress(OSError):
                    remove_path(self._root / path)
        return not any(os.path.lexists(f"{self._root}/{path}") for path in self.removed_paths)

    def _read_signatures(self) -> dict[str, tuple[int, int, int]]:
        signatures = {}
        for path in self._tracked_paths:
            with suppress(OSError):
                status = os.lstat(f"{self._root}/{path}")
                signatures[path] = (status.st_ino, status.st_size, status.st_ctime_ns)
        return signatures

    def _list_entries(self) -> set[str]:
        entries: set[str] = set()
        for directory, _ in walk_tracked_directories(self._entry.clone, self._root, self._sha):
            prefix = f"{directory}/".removeprefix(f"{self._root}/")
            with suppress(OSError):
                entries.update(prefix + name for name in os.listdir(directory))
        return entries

    def _is_kept(self, path: str) -> bool:
        is_parent = any(pattern.startswith(f"/{path}/") for pattern in self._kept_patterns)
        return is_parent or bool(match_paths(self._kept_patterns, [f"{path}/"]))

    def _find_new_processes(self) -> list[psutil.Process]:
        processes = set(find_orphaned_processes(self._entry.checkout))
        for process in self._processes:  # A server that the setup started may fork at any time.
            with suppress(psutil.Error):
                processes -= {process, *process.children(recursive=True)}
        return list(processes)
