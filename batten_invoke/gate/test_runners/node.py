"""The adapters of jest, vitest and node:test. Their hook is preloaded through NODE_OPTIONS."""

import re
import textwrap
from collections.abc import Iterator
from pathlib import Path
from urllib.parse import unquote

from msgspec.structs import replace

from batten_invoke.gate.test_runners.adapter import (
    HOOK_PACKAGE,
    Adapter,
    Execution,
    Instrumentation,
    Record,
    list_node_manifests,
)

_NODE_PROGRAM = re.compile(r"\b(node|np[mx]|pnpm|yarn|jest|vitest)\b")
# Under Node's permission model, a process that preloads a file outside its allowlist fails.
_PERMISSION_OPTION = re.compile(r"--(experimental-)?permission\b")
_TAP_FAILURE = re.compile(
    r"^(?P<indent> *)not ok \d+ - (?P<name>.*)\n(?P=indent)  ---\n"
    r"(?P<details>(?:(?!(?P=indent)  \.\.\.$)(?: .*)?\n)*)",
    re.MULTILINE,
)
_SPEC_FAILURE = re.compile(
    r"^test at (?P<path>.+):\d+:\d+\n✖ (?P<name>.*?)(?: \([\d.]+ms\))?\n"
    r"(?P<details>(?:(?: .*)?\n)*)",
    re.MULTILINE,
)


class NodeAdapter(Adapter):
    def __init__(self, runner: str) -> None:
        self.runner = runner

    def instrument_runner(self, instrumentation: Instrumentation) -> None:
        if can_preload_hook(instrumentation.directory, instrumentation.scripts):
            option = format_preload_option(instrumentation.session_directory / HOOK_PACKAGE)
            instrumentation.prepend_variable("NODE_OPTIONS", option, " ", ["node"])


class NodeTestAdapter(NodeAdapter):
    """The hook reports which files failed, and the TAP or spec output names their tests."""

    def find_failures(self, execution: Execution) -> Iterator[Record]:
        failed_tests = list(_parse_failed_tests(execution.output))
        for record in execution.list_records(self.runner, "failed"):
            named_records = [
                replace(record, test=f"{record.test} > {name}", excerpt=textwrap.dedent(details))
                for path, name, details in failed_tests
                if path == record.argument or path.endswith(f"/{record.test}")
                if not name.endswith(record.argument)  # The file failed outside any test.
            ]
            yield from named_records or [record]

    def is_covered(self, test: str, execution: Execution) -> bool:
        # A file can fail with exit status 0, as it does when a test is still pending at exit.
        has_failure = any(_parse_failed_tests(execution.output))
        return not has_failure and super().is_covered(test, execution)


def can_preload_hook(directory: Path, scripts: str) -> bool:
    """Return whether `scripts`, run in `directory`, may start Node and would tolerate the hook."""
    may_start_node = _NODE_PROGRAM.search(scripts) or list_node_manifests(directory)
    return bool(may_start_node) and not _PERMISSION_OPTION.search(scripts)


def format_preload_option(hook_directory: Path) -> str:
    path = re.sub(r'["\\]', r"\\\g<0>", str(hook_directory / "node_hook.cjs"))
    return f'--require "{path}"'


def _parse_failed_tests(output: str) -> Iterator[tuple[str, str, str]]:
    """Yield the path, name and error of each failed test in node:test's `output`."""
    for match in _TAP_FAILURE.finditer(output):
        location = re.search(r"location: ['\"`](file://)?(.+):\d+:\d+", match["details"])
        is_own_failure = not re.search("subtestsFailed|cancelledByParent", match["details"])
        if location and is_own_failure and not re.search(r" # TODO\b", match["name"]):
            details = re.sub(r"(?m)^ *(duration_ms|type|failureType): .*\n", "", match["details"])
            path = unquote(location[2]) if location[1] else location[2]
            yield path, re.sub(r"\\([#\\])", r"\1", match["name"]), details
    for match in _SPEC_FAILURE.finditer(output):
        yield match["path"], match["name"], match["details"]
