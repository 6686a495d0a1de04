"""One execution of a step's command: instrumenting it, and reading which tests failed."""

import json
import os
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import msgspec

from batten_invoke.filesystem import read_tail, remove_path
from batten_invoke.gate.output_tail import format_excerpt, strip_escape_codes
from batten_invoke.gate.test_runners.adapter import Adapter, Execution, Instrumentation, Record
from batten_invoke.gate.test_runners.cargo import CargoAdapter
from batten_invoke.gate.test_runners.go import GoAdapter
from batten_invoke.gate.test_runners.hooks.channel import RECORDS_FILENAME, SETTINGS_FILENAME
from batten_invoke.gate.test_runners.junit import JunitAdapter
from batten_invoke.gate.test_runners.node import NodeAdapter, NodeTestAdapter
from batten_invoke.gate.test_runners.python import PytestAdapter, UnittestAdapter
from batten_invoke.gate.test_runners.rerun import format_rerun_command
from batten_invoke.isolation.worktree_paths import read_text

MAX_FAILURES = 1000
_MAX_FAILURE_FILE_BYTES = 256 * 1024
_MAX_PARSED_BYTES = 2 * 1024 * 1024  # Of the records, and of the end of the output.
_ADAPTERS = (
    UnittestAdapter(),
    NodeAdapter("jest"),
    NodeAdapter("vitest"),
    NodeTestAdapter("node"),
    GoAdapter(),
    CargoAdapter(),
    PytestAdapter(),
)


@dataclass(frozen=True)
class TestReport:
    __test__ = False  # Stops pytest from collecting the class.

    failures: tuple[str, ...] = ()  # Test ids, as shown to users; stable across checkouts.
    excerpt: str = ""  # Their assertion output, if the adapter has it.
    rerun_command: str = ""  # Reproduces those failures in a worktree, if known.
    is_conclusive: bool = True  # False for a probe that may have skipped a test that exists.
    # The probe's tests passed, even if the command then failed, as on a coverage threshold.
    has_passed_selection: bool = False
    is_selectable: bool = True  # False if only a `probe` command could run just those failures.


class TestSession:
    """Prepares `command` to run in `directory`, as a probe if there are `selected_test_ids`.

    Run `self.command` with `self.env`, and then call `read_report`. The session's files are created
    in `support_directory`. `junit`, a glob of reports in `directory`, replaces the adapters.
    """

    __test__ = False

    def __init__(
        self,
        directory: Path,
        support_directory: Path,
        command: str,
        env: Mapping[str, str],
        selected_test_ids: Sequence[str] = (),
        junit: str | None = None,
    ) -> None:
        self._directory = directory = directory.resolve()
        self._session_directory = session_directory = support_directory.resolve() / "test-session"
        self._uses_junit = bool(junit)
        self._adapters = (JunitAdapter(directory, junit),) if junit else _ADAPTERS
        self._selections = _group_by_adapter(selected_test_ids, self._adapters, directory)

        remove_path(session_directory)
        instrumentation = Instrumentation(
            directory, session_directory, command, env, is_probe=bool(self._selections)
        )
        for adapter in self._adapters:
            adapter.instrument_runner(instrumentation)
        selections = {adapter.runner: tests for adapter, tests in self._selections.items()}
        settings = {"root": str(directory), "selections": selections}
        (session_directory / SETTINGS_FILENAME).write_text(json.dumps(settings))

        self._failure_file = session_directory / "failures"
        self._failure_file.touch()
        self.command = command
        self.env = {**instrumentation.env, "BATTEN_FAILURES": str(self._failure_file)}
        if selected_test_ids:
            selection_file = session_directory / "focus"
            selection_file.write_bytes(os.fsencode("\n".join(selected_test_ids) + "\n"))
            self.env["BATTEN_FOCUS"] = str(selection_file)

    def read_report(self, output_path: Path, output_offset: int, exit_status: int) -> TestReport:
        """Return what failed. The command's output starts at `output_offset` in `output_path`."""
        report = TestReport(self._read_scripted_ids())
        if exit_status == 0 and not self._selections:
            return report
        execution = self._read_execution(output_path, output_offset)
        report = self._describe_failures(execution) if exit_status else report
        selected = [(a, test) for a, tests in self._selections.items() for test in tests]
        if report.failures or not selected:
            return report
        is_covered = all(adapter.is_covered(test, execution) for adapter, test in selected)
        has_finished = all(execution.list_records(a.runner, "finished") for a, _ in selected)
        return TestReport(
            is_conclusive=exit_status != 0 or is_covered,
            has_passed_selection=is_covered and has_finished,
        )

    def read_failures(self, output_path: Path, output_offset: int) -> TestReport:
        """Return what has failed so far, while the command is still running."""
        return self._describe_failures(self._read_execution(output_path, output_offset))

    def read_durations(self, command_seconds: float) -> dict[str, float]:
        """Return the share of `command_seconds` that each test file took, by its id.

        Time that a runner does not attribute, such as that of imports, is divided equally.
        """
        records = list(self._read_records())
        adapters = {adapter.runner: adapter for adapter in self._adapters}
        durations: dict[str, float] = defaultdict(float)
        for record in records:
            if record.event == "timed" and (adapter := adapters.get(record.runner)):
                test_id = self._normalize_id(adapter.format_id(record.test))
                if adapter.parse_id(test_id, self._directory):
                    durations[test_id] += record.seconds
        total = min(command_seconds, sum(r.seconds for r in records if r.event == "finished"))
        attributed = sum(durations.values())
        if attributed > total:  # Files ran concurrently.
            return {id: seconds * total / attributed for id, seconds in durations.items()}
        return {id: s + (total - attributed) / len(durations) for id, s in durations.items()}

    def _describe_failures(self, execution: Execution) -> TestReport:
        scripted_ids = self._read_scripted_ids()
        failures = {
            self._normalize_id(adapter.format_id(failure.test)): failure
            for adapter in self._adapters
            for failure in adapter.find_failures(execution)
            if failure.test.strip()
        }
        test_ids = scripted_ids or tuple(failures)[:MAX_FAILURES]
        details = {test_id: failures[test_id] for test_id in test_ids if test_id in failures}
        outputs = {id: self._make_relative(failure.excerpt) for id, failure in details.items()}
        return TestReport(
            test_ids,
            format_excerpt(outputs),
            format_rerun_command(self.command, details.values()),
            is_selectable=bool(scripted_ids) or not self._uses_junit,
        )

    def _read_execution(self, output_path: Path, output_offset: int) -> Execution:
        output_size = output_path.stat().st_size - output_offset if output_path.exists() else 0
        data = read_tail(output_path, max(0, min(output_size, _MAX_PARSED_BYTES)))
        output = strip_escape_codes(data.decode(errors="replace"))
        return Execution(self._directory, self.command, output, list(self._read_records()))

    def _read_records(self) -> Iterator[Record]:
        for line in _read_lines(self._session_directory / RECORDS_FILENAME, _MAX_PARSED_BYTES):
            # msgspec's own parser rejects the lone surrogates that a test's name may have.
            with suppress(ValueError, msgspec.ValidationError):
                yield msgspec.convert(json.loads(line), Record)

    def _read_scripted_ids(self) -> tuple[str, ...]:
        """Return the first ids in BATTEN_FAILURES. A subset suffices: a probe clears no change."""
        test_ids = map(str.strip, _read_lines(self._failure_file, _MAX_FAILURE_FILE_BYTES))
        return tuple(dict.fromkeys(filter(None, test_ids)))[:MAX_FAILURES]

    def _normalize_id(self, test_id: str) -> str:
        """Return `test_id` as one line of valid text, which is the same in every checkout."""
        line = self._make_relative(test_id).replace("\n", r"\n").replace("\r", r"\r")
        return line.strip().encode(errors="backslashreplace").decode()

    def _make_relative(self, text: str) -> str:
        return text.replace(f"file://{self._directory}/", "").replace(f"{self._directory}/", "")


def _group_by_adapter(
    test_ids: Sequence[str], adapters: Sequence[Adapter], directory: Path
) -> dict[Adapter, list[str]]:
    """Return the tests that each adapter should run. An omitted adapter runs all of its tests."""
    selections: dict[Adapter, list[str]] = {adapter: [] for adapter in adapters}
    for test_id in test_ids:
        for adapter in adapters:
            if test := adapter.parse_id(test_id, directory):
                selections[adapter].append(test)
                break
        else:
            return {}  # A script wrote these ids, so that script does the selecting.
    if all("::" not in test_id and not test_id.startswith("[") for test_id in test_ids):
        # A script may have written these paths too, and may pass them to another runner.
        return {adapter: tests for adapter, tests in selections.items() if tests}
    return selections


def _read_lines(path: Path, max_bytes: int) -> list[str]:
    """Return the whole lines in the first `max_bytes` of `path`."""
    text = read_text(path, max_bytes + 1)
    lines = text.split("\n")
    return lines[:-1] if len(os.fsencode(text)) > max_bytes else lines
