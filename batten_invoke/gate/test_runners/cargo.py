"""The adapter of `cargo test`. A test is libtest's name for it, in whichever binaries have it."""

import re
from collections.abc import Iterator
from itertools import takewhile

from batten_invoke.gate.test_runners.adapter import Adapter, Execution, Instrumentation, Record
from batten_invoke.gate.test_runners.rerun import find_invocation
from batten_invoke.isolation.worktree_paths import read_text

_BUILD = "(build)"  # Stands for a compilation error. As a filter, it matches no test.
_FAILURE_LIST = re.compile(r"^failures:\n((?:    .+\n)+)\ntest result: FAILED", re.MULTILINE)
_TEST_OUTPUT = re.compile(r"(?ms)^---- ([^\n]+) stdout ----\n(.*?)(?=^---- |^failures:$|\Z)")
_BACKTRACE = re.compile(r"(?ms)^(note: run with |stack backtrace:).*")
_COMPILER_ERROR = re.compile(r"^error(?:\[E\d+\])?: .*\n +--> (?:.+\n)+", re.MULTILINE)
# A doctest's line number differs between commits.
_NAME_SUFFIX = r"(?: \(line \d+\))?(?: - should panic| - compile(?: fail)?)?"


class CargoAdapter(Adapter):
    runner = "cargo"

    def instrument_runner(self, instrumentation: Instrumentation) -> None:
        instrumentation.narrow_program("cargo")

    def find_failures(self, execution: Execution) -> Iterator[Record]:
        output = execution.output
        invocation = find_invocation(execution.command, "cargo", "test")
        arguments = invocation.arguments if invocation else ("test", "--workspace")
        options = (*takewhile("--".__ne__, arguments), "--")
        has_manifest = invocation or (execution.directory / "Cargo.toml").exists()
        test_outputs = dict(_TEST_OUTPUT.findall(output))
        for name in re.findall(r"(?m)^    (.+)", "".join(_FAILURE_LIST.findall(output))):
            yield Record(
                self.runner,
                "failed",
                re.sub(rf"{_NAME_SUFFIX}$", "", name, count=1),
                _BACKTRACE.sub("", test_outputs.get(name, "")),
                directory=invocation.directory if invocation else ".",
                program=("cargo",) if has_manifest else (),
                options=options,
                argument=name.partition(" - ")[0],
            )
        if re.search(r"(?m)^error: could not compile `", output):
            yield Record(self.runner, "failed", _BUILD, "".join(_COMPILER_ERROR.findall(output)))

    def is_covered(self, test: str, execution: Execution) -> bool:
        if re.search(rf"(?m)^test {re.escape(test)}{_NAME_SUFFIX} \.\.\. ", execution.output):
            return True
        if not re.search(r"(?m)^test result: ", execution.output):
            return False
        # The filter matched nothing, so the test is absent unless the command skips its target.
        function = re.escape(test.rpartition("::")[2])
        definition = re.compile(rf"test\b[^\n]*\]\s*(#\[.*\]\s*)*(pub |async )*fn {function}\b")
        sources = map(read_text, execution.list_source_files(".rs"))
        return not any(map(definition.search, sources))
