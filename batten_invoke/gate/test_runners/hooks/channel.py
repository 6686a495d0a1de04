"""A hook's end of the session: it reads the selection, and appends records."""

from __future__ import annotations

import json
import os
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any

SESSION_VARIABLE = "BATTEN_TEST_SESSION"
SETTINGS_FILENAME = "settings.json"
RECORDS_FILENAME = "records.jsonl"
MAX_EXCERPT_TESTS = 3  # How many failed tests an excerpt shows.
# Both exceed what `format_excerpt` shows, so a secret that is truncated here is never displayed.
_MAX_LINES = 60
_MAX_LINE_LENGTH = 1000


class Channel:
    """The files in `session_directory`, as the test runner named `runner` uses them."""

    def __init__(self, session_directory: str, runner: str) -> None:
        with open(os.path.join(session_directory, SETTINGS_FILENAME)) as file:
            settings = json.load(file)
        self.root: str = settings["root"]
        # None if every test should run. Empty in a probe of another runner's tests.
        self.selected_tests: list[str] | None = settings["selections"].get(runner)
        self._runner = runner
        self._records_path = os.path.join(session_directory, RECORDS_FILENAME)
        self._start_time = time.monotonic()

    @classmethod
    def from_environment(cls, runner: str) -> Channel | None:
        with suppress(KeyError, OSError, ValueError):
            return cls(os.environ[SESSION_VARIABLE], runner)
        return None

    def get_relative_path(self, path: str) -> str:
        return os.path.relpath(os.path.realpath(path), self.root)

    def write_summary(self, file_seconds: Mapping[str, float]) -> None:
        """Record that the runner has finished, and how long each test file took."""
        for path, seconds in file_seconds.items():
            self.write_record("timed", path, seconds=seconds)
        self.write_record("finished", seconds=time.monotonic() - self._start_time)

    def write_record(self, event: str, test: str = "", excerpt: str = "", **fields: Any) -> None:
        """Append a record with the fields of `adapter.Record`."""
        fields.update(runner=self._runner, event=event, test=test)
        lines = [line[:_MAX_LINE_LENGTH] for line in excerpt.splitlines()]
        if len(lines) > _MAX_LINES:
            lines[_MAX_LINES // 2 : -_MAX_LINES // 2] = ["..."]
        line = json.dumps({**fields, "excerpt": "\n".join(lines)})
        # Without the records, bisection is slower but reaches the same verdict.
        with suppress(OSError), open(self._records_path, "ab", buffering=0) as file:
            file.write(f"{line}\n".encode())


@contextmanager
def hide_variable(name: str) -> Iterator[str | None]:
    """Yield the variable `name`, and unset it for the block so that no nested run sees it."""
    value = os.environ.pop(name, None)
    try:
        yield value
    finally:
        if value is not None:
            os.environ[name] = value
