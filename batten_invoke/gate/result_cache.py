"""The keys of the steps that passed. Any error is a cache miss, which is always safe."""

import time
from collections.abc import Sequence
from pathlib import Path

from batten_invoke.gate.database import CacheDatabase

# Part of the file name. Increment it when the schema or the meaning of a key changes.
VERSION = 1
MAX_ENTRIES = 10_000
# No key covers the system's programs or a network service, so a pass expires.
MAX_AGE_SECONDS = 7 * 24 * 3600

_SCHEMA = "CREATE TABLE IF NOT EXISTS passes (key TEXT PRIMARY KEY, time REAL NOT NULL)"
_TRIM = "DELETE FROM passes WHERE rowid <= (SELECT max(rowid) FROM passes) - ?"


class ResultCache(CacheDatabase):
    def __init__(self, directory: Path) -> None:
        super().__init__(directory / f"step-results-{VERSION}.sqlite3", [_SCHEMA])

    def has_pass(self, keys: Sequence[str]) -> bool:
        """Return whether one of `keys` has a pass that has not expired."""
        query = "SELECT 1 FROM passes WHERE key = ? AND abs(time - ?) < ?"
        return bool(
            self.execute_all([(query, (key, time.time(), MAX_AGE_SECONDS)) for key in keys])
        )

    def record_pass(self, key: str) -> None:
        """Record a pass for `key`, and delete the oldest entries beyond MAX_ENTRIES."""
        insertion = ("REPLACE INTO passes VALUES (?, ?)", (key, time.time()))
        self.execute_all([insertion, (_TRIM, (MAX_ENTRIES,))])

    def remove_passes(self, keys: Sequence[str]) -> None:
        self.execute_all([("DELETE FROM passes WHERE key = ?", (key,)) for key in keys])
