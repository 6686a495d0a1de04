"""What an adapter works with: `Instrumentation` before a command runs, and `Execution` after it."""

import os
import re
import shlex
import shutil
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Literal

from msgspec import Struct, field

from batten_invoke.gate.test_runners.hooks.channel import SESSION_VARIABLE
from batten_invoke.isolation.worktree_paths import read_scripts, read_text

HOOK_PACKAGE = "_batten_hooks"
HOOK_DIRECTORY = Path(__file__).with_name("hooks")
# Read at import time, because a driver can outlive the virtual environment that has the files.
_HOOK_SOURCES = {p.name: p.read_bytes() for p in HOOK_DIRECTORY.iterdir() if p.is_file()}
_PYTHON = os.path.realpath(sys.executable)

# A shim first removes itself from PATH, or a version manager's shim could call it recursively.
_SHIM_TEMPLATE = """\
#!/bin/sh
entry={directory}:
while [ "${{PATH#*"$entry"}}" != "$PATH" ]; do PATH=${{PATH%%"$entry"*}}${{PATH#*"$entry"}}; done
if [ -n "${variable}" ]; then
    {body}
fi
exec {program} "$@"
"""


class Record(Struct, frozen=True):
    """One fact about a run, which a hook wrote or an adapter parsed from the output."""

    runner: str = field(name="runner")
    # "covered": `test`, which may be a whole file, ran or was seen not to exist.
    # "timed": the file `test` took `seconds`. "finished": the runner took `seconds` in all.
    event: Literal["failed", "covered", "timed", "finished"] = field(name="event")
    test: str = field(name="test", default="")
    excerpt: str = field(name="excerpt", default="")
    seconds: float = field(name="seconds", default=0)
    # A failure is reproduced by `program`, `options` and `argument`, run in `directory`.
    directory: str = field(name="directory", default=".")
    program: tuple[str, ...] = field(name="program", default=())
    options: tuple[str, ...] = field(name="options", default=())
    argument: str = field(name="argument", default="")


@dataclass(frozen=True)
class Execution:
    """A finished run of `command` in `directory`."""

    directory: Path
    command: str
    output: str  # Without escape codes.
    records: Sequence[Record]  # Those that the hooks wrote.

    def list_records(self, runner: str, event: str) -> list[Record]:
        return [r for r in self.records if (r.runner, r.event) == (runner, event)]

    def list_source_files(self, suffix: str) -> Iterator[Path]:
        """Yield the files whose names end with `suffix`, except dependencies and build output."""
        for parent, directories, names in os.walk(self.directory):
            if "CACHEDIR.TAG" in names or os.path.basename(parent) in (".git", "node_modules"):
                directories.clear()
            yield from (Path(parent, name) for name in names if name.endswith(suffix))


class Instrumentation:
    """Builds `env` for `command`, which runs in `directory`. Files go in `session_directory`.

    Variables and shims on PATH reach a runner behind any script, so `command` is never edited.
    """

    def __init__(
        self,
        directory: Path,
        session_directory: Path,
        command: str,
        env: Mapping[str, str],
        *,
        is_probe: bool,
    ) -> None:
        self.directory = directory
        self.session_directory = session_directory
        self._command = command
        self._is_probe = is_probe
        self.env = {**env, SESSION_VARIABLE: str(session_directory)}
        self._search_path = env.get("PATH", os.defpath)
        (session_directory / HOOK_PACKAGE).mkdir(parents=True)
        for name, source in _HOOK_SOURCES.items():
            (session_directory / HOOK_PACKAGE / name).write_bytes(source)

    @cached_property
    def scripts(self) -> str:
        """The command, with the scripts and package manifests that it may run."""
        manifests = map(read_text, list_node_manifests(self.directory))
        scripts = read_scripts(self.directory, [self._command])
        return "\n".join([self._command, *scripts, *manifests])

    def prepend_variable(
        self, name: str, value: str, separator: str, programs: Iterable[str]
    ) -> None:
        """Prepend `value` to the variable `name`, for `programs` even if a script replaces it."""
        if value in self.env.get(name, ""):
            return
        self.env[name] = separator.join(filter(None, [value, self.env.get(name)]))
        if re.search(rf"\b{name} *:?=", self.scripts):
            quoted, rest = shlex.quote(value), f'"${{{name}:+{separator}${name}}}"'
            body = f"case ${name} in *{quoted}*) ;; *) export {name}={quoted}{rest};; esac"
            for program in programs:
                self._write_shim(program, body)

    def narrow_program(self, program: str) -> None:
        """In a probe, run `program` with the arguments from hooks/probe_arguments.py."""
        if not self._is_probe:
            return
        code = (
            f"import sys; sys.path.append({str(self.session_directory)!a}); "
            f"from {HOOK_PACKAGE}.probe_arguments import print_command; print_command()"
        )
        # If this prints nothing, `exec` does nothing and the original arguments apply.
        command = shlex.join([_PYTHON, "-IS", "-c", code, program])
        body = f'narrowed=$({command} "$@"); unset {SESSION_VARIABLE}; eval "exec $narrowed"'
        self._write_shim(program, body)

    def _write_shim(self, program: str, body: str) -> None:
        if not shutil.which(program, path=self._search_path):
            return  # A shim would make a missing program appear to be installed.
        directory = self.session_directory / "bin"
        directory.mkdir(exist_ok=True)
        script = _SHIM_TEMPLATE.format(
            directory=shlex.quote(str(directory)),
            variable=SESSION_VARIABLE,
            body=body,
            program=program,
        )
        (directory / program).write_bytes(os.fsencode(script))
        (directory / program).chmod(0o755)
        self.env["PATH"] = os.pathsep.join([str(directory), self._search_path])


class Adapter:
    """The defaults suit a runner whose hook writes records, and names a test `FILE > NAME`.

    A *test* is the runner's name for it. A *test id* also says which runner that is.
    """

    runner: str
    file_separator = " > "

    def instrument_runner(self, instrumentation: Instrumentation) -> None:
        """Make the runner report its failures and, in a probe, obey the selection."""

    def format_id(self, test: str) -> str:
        return f"[{self.runner}] {test}"

    def parse_id(self, test_id: str, directory: Path) -> str | None:
        """Return the test that `test_id` names, or None if it is not this runner's."""
        prefix = self.format_id("")
        return test_id.removeprefix(prefix) if test_id.startswith(prefix) else None

    def find_failures(self, execution: Execution) -> Iterable[Record]:
        return execution.list_records(self.runner, "failed")

    def is_covered(self, test: str, execution: Execution) -> bool:
        """Return whether `test` either ran in `execution` or does not exist in its directory."""
        path = test.partition(self.file_separator)[0]
        covered = {record.test for record in execution.list_records(self.runner, "covered")}
        return test in covered or path in covered or not os.path.lexists(execution.directory / path)


def list_node_manifests(directory: Path) -> list[Path]:
    """Return the package.json files in `directory` and in the two levels below it."""
    patterns = ("package.json", "[!.]*/package.json", "[!.]*/*/package.json")
    paths = (path for pattern in patterns for path in directory.glob(pattern))
    return [path for path in paths if "node_modules" not in path.relative_to(directory).parts]
