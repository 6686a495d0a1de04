"""A cache in SQLite. An unusable database is rebuilt, so any error reads as no rows."""

import sqlite3
import sys
from collections.abc import Sequence
from contextlib import closing, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from batten_invoke.filesystem import remove_path

# SQLite's writes raise no audit event of their own, and the crash tests find writes by them.
COMMIT_AUDIT_EVENT = "batten_invoke.sqlite.commit"

Statement = tuple[str, Sequence[object]]


@dataclass(frozen=True)
class CacheDatabase:
    """It is safe to use from several threads and processes."""

    path: Path
    schema: Sequence[str]

    def execute_all(self, statements: Sequence[Statement]) -> list[Any]:
        """Run `statements` in one transaction, and return the rows that they produce."""
        for _ in range(2 if statements else 0):
            try:
                return self._run_transaction(statements)
            except (sqlite3.Error, OSError):
                # This also keeps a row from outliving a removal that could not be written.
                with suppress(OSError):
                    remove_path(self.path)
                    remove_path(Path(f"{self.path}-journal"))
        return []

    def _run_transaction(self, statements: Sequence[Statement]) -> list[Any]:
        with closing(sqlite3.connect(self.path)) as connection, connection:
            for definition in ("PRAGMA synchronous = OFF", *self.schema):
                connection.execute(definition)
            rows = [row for statement in statements for row in connection.execute(*statement)]
            if connection.total_changes:
                sys.audit(COMMIT_AUDIT_EVENT, str(self.path))
        return rows
