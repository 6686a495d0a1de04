"""The adapter of `go test`. A test is `PACKAGE NAME`, or `PACKAGE` if it failed as a whole.

A full run is only parsed. `-trimpath` is never added, because it breaks tests that locate files
with `runtime.Caller`.
"""

import re
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

from batten_invoke.gate.test_runners.adapter import Adapter, Execution, Instrumentation, Record
from batten_invoke.gate.test_runners.hooks.probe_arguments import (
    format_go_filter,
    split_go_arguments,
)
from batten_invoke.gate.test_runners.rerun import find_invocation
from batten_invoke.isolation.worktree_paths import read_text

_PACKAGE_RESULT = re.compile(r"^(ok  |FAIL|\?   )\t(\S+)(.*)$", re.MULTILINE)
_TEST_RESULT = re.compile(r"^--- (FAIL|PASS|SKIP): (\w+) \(", re.MULTILINE)
_PROGRESS_LINE = re.compile(r"^(=== .*|FAIL|exit status .*| *--- PASS.*)\n", re.MULTILINE)
_TEST_START = re.compile(r"^(?:=== \w+ +|--- \w+: )(\w+)", re.MULTILINE)


class GoAdapter(Adapter):
    runner = "go"

    def instrument_runner(self, instrumentation: Instrumentation) -> None:
        instrumentation.narrow_program("go")

    def find_failures(self, execution: Execution) -> Iterator[Record]:
        failed = [result for result in _split_packages(execution.output) if result[0] == "FAIL"]
        modules = _find_modules(execution) if failed else {}
        invocation = find_invocation(execution.command, "go", "test")
        flags, _, rest = split_go_arguments(invocation.arguments[1:] if invocation else ())
        for _, package, output in failed:
            names = [name for status, name in _TEST_RESULT.findall(output) if status == "FAIL"]
            module_directory = _locate_package(package, modules)[0] or execution.directory
            run_flag = format_go_filter(names or [""])
            test_outputs = _split_tests(output)
            for name in names or [""]:
                yield Record(
                    self.runner,
                    "failed",
                    f"{package} {name}".strip(),
                    test_outputs.get(name, output),
                    directory=str(module_directory.relative_to(execution.directory)),
                    program=("go",),
                    options=("test", *flags, package, *run_flag, *rest),
                )

    def is_covered(self, test: str, execution: Execution) -> bool:
        package, _, name = test.partition(" ")
        for _, reported_package, output in _split_packages(execution.output):
            names = (reported_name for _, reported_name in _TEST_RESULT.findall(output))
            if reported_package == package and (not name or name in names):
                return True
        if package == "command-line-arguments":
            return False
        directory = _locate_package(package, _find_modules(execution))[1]
        sources = map(read_text, directory.glob("*.go")) if directory else ()
        return not any(re.search(rf"func\s+{re.escape(name)}\b", text) for text in sources)


def _split_packages(output: str) -> Iterator[tuple[str, str, str]]:
    """Yield the status, import path and output of each package in the `output` of `go test`."""
    start = 0
    for match in _PACKAGE_RESULT.finditer(output):
        text, start = output[start : match.start()], match.end()
        if match[3].endswith("failed]"):  # The compiler's errors are printed before any result.
            text = "".join(re.findall(r"(?m)^# \S+.*\n(?:(?:\S+\.go:|\t).*\n)+", output)) or text
        yield match[1].strip(), match[2], text


def _split_tests(output: str) -> dict[str, str]:
    """Return the parts of a package's `output` by top-level test, without progress lines."""
    outputs: dict[str, str] = defaultdict(str)
    for part in re.split(r"(?m)^(?==== |--- )", output):
        if match := _TEST_START.match(part):
            outputs[match[1]] += _PROGRESS_LINE.sub("", part)
    return outputs


def _find_modules(execution: Execution) -> dict[str, Path]:
    """Return the directory of each module in the tree of `execution`, by module path."""
    manifests = execution.list_source_files("go.mod")
    matches = ((re.search(r'(?m)^module\s+"?([^\s"]+)', read_text(p)), p) for p in manifests)
    return {match[1]: path.parent for match, path in matches if match}


def _locate_package(package: str, modules: dict[str, Path]) -> tuple[Path | None, Path | None]:
    """Return the directories of the module that contains `package`, and of `package` itself."""
    for module in sorted(modules, key=len, reverse=True):
        if f"{package}/".startswith(f"{module}/"):
            return modules[module], modules[module] / package[len(module) + 1 :]
    return None, None
