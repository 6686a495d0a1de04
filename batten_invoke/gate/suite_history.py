"""What earlier runs showed about each test file: its duration, and the changes that it caught."""

import time
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping
from pathlib import Path

from batten_invoke.gate.database import CacheDatabase

VERSION = 1  # Part of the file name. Increment it when the schema changes.
MAX_CATCHES = 10_000
EXCLUSION_SECONDS = 7 * 24 * 3600

_SCHEMA = (
    # The row of a step whose `file` is empty has the time that it spends outside its tests.
    "CREATE TABLE IF NOT EXISTS durations (step TEXT, file TEXT, seconds REAL)",
    "CREATE TABLE IF NOT EXISTS catches (path TEXT, file TEXT, PRIMARY KEY (path, file))",
    "CREATE TABLE IF NOT EXISTS exclusions (file TEXT PRIMARY KEY, time REAL)",
)
_TRIM_CATCHES = "DELETE FROM catches WHERE rowid <= (SELECT max(rowid) FROM catches) - ?"
_SELECT_DURATIONS = (
    "SELECT step, file, seconds FROM durations "
    "WHERE file NOT IN (SELECT file FROM exclusions WHERE abs(time - ?) < ?)"
)


class TestHistory(CacheDatabase):
    """The history in `directory`. A test file is identified by the selector that runs it."""

    __test__ = False

    def __init__(self, directory: Path) -> None:
        super().__init__(directory / f"test-history-{VERSION}.sqlite3", _SCHEMA)

    def record_durations(
        self, step: str, file_seconds: Mapping[str, float], overhead_seconds: float
    ) -> None:
        """Replace what is known of `step`, which has just passed as a whole."""
        rows = {"": overhead_seconds, **file_seconds}.items()
        insertions = [("INSERT INTO durations VALUES (?, ?, ?)", (step, *row)) for row in rows]
        self.execute_all([("DELETE FROM durations WHERE step = ?", (step,)), *insertions])

    def read_durations(self, steps: Iterable[str]) -> tuple[dict[str, float], float]:
        """Return the seconds of each file of `steps`, and the total overhead of those steps."""
        rows = self.execute_all([(_SELECT_DURATIONS, (time.time(), EXCLUSION_SECONDS))])
        names = set(steps)
        rows = [(file, seconds) for step, file, seconds in rows if step in names]
        overhead_seconds = sum(seconds for file, seconds in rows if not file)
        return {file: seconds for file, seconds in rows if file}, overhead_seconds

    def record_catches(self, changed_paths: Collection[str], files: Iterable[str]) -> None:
        """Record that a change of `changed_paths` was blamed for failing tests in `files`."""
        pairs = ((path, file) for file in files for path in changed_paths if path.isprintable())
        insertions = [("REPLACE INTO catches VALUES (?, ?)", pair) for pair in pairs]
        self.execute_all([*insertions, (_TRIM_CATCHES, (MAX_CATCHES,))])

    def read_catches(self) -> dict[str, list[str]]:
        """Return the test files that have caught a change, by changed path."""
        catches = defaultdict(list)
        for path, file in self.execute_all([("SELECT path, file FROM catches", ())]):
            catches[path].append(file)
        return catches

    def exclude_files(self, files: Iterable[str]) -> None:
        """Omit `files` from the durations for EXCLUSION_SECONDS."""
        statement = "REPLACE INTO exclusions VALUES (?, ?)"
        self.execute_all([(statement, (file, time.time())) for file in files])
