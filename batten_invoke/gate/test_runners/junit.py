"""The adapter of any other runner: it reads JUnit XML reports, and cannot select tests."""

import glob
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from xml.etree import ElementTree

from batten_invoke.gate.test_runners.adapter import Adapter, Execution, Record


class JunitAdapter(Adapter):
    """Reads the reports that match `pattern` in `directory` and are written after its creation."""

    runner = "junit"

    def __init__(self, directory: Path, pattern: str) -> None:
        self._directory = directory
        self._pattern = pattern
        self._stale_versions = set(self._list_versions())

    def format_id(self, test: str) -> str:
        return test

    def parse_id(self, test_id: str, directory: Path) -> None:
        return None

    def find_failures(self, execution: Execution) -> Iterator[Record]:
        """Yield each failure, with the test name `CLASSNAME#NAME`."""
        for path, *_ in sorted(set(self._list_versions()) - self._stale_versions):
            # A runner that was terminated leaves a truncated report.
            with suppress(OSError, ElementTree.ParseError, LookupError, ValueError):
                for case in ElementTree.parse(path).iter("testcase"):
                    for problem in (child for child in case if child.tag in ("failure", "error")):
                        test = "#".join(filter(None, [case.get("classname"), case.get("name")]))
                        excerpt = (problem.text or "").strip() or problem.get("message", "")
                        yield Record(self.runner, "failed", test, excerpt)

    def _list_versions(self) -> Iterator[tuple[Path, int, int]]:
        names = glob.glob(self._pattern, root_dir=self._directory, recursive=True)
        for path in (self._directory / name for name in names):
            with suppress(OSError):
                if path.is_file():
                    yield path, path.stat().st_ino, path.stat().st_ctime_ns
