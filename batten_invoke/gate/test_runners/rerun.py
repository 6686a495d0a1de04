"""Building the command that reproduces failures, in the style of the user's own command."""

import os
import re
import shlex
from collections.abc import Iterable
from dataclasses import dataclass

from batten_invoke.gate.test_runners.adapter import Record

_MAX_RERUN_TESTS = 5
# Their tests run in an environment that only they can create.
_ENVIRONMENT_MANAGER = re.compile(r"\b[nt]ox\b")


@dataclass(frozen=True)
class Invocation:
    """Where a shell command runs a program."""

    directory: str
    launcher: str  # The shell text up to the program's name, such as `uv run python -m pytest`.
    arguments: tuple[str, ...]


def find_invocation(command: str, program: str, subcommand: str | None = None) -> Invocation | None:
    """Return the first invocation of `program` in `command` that needs no shell expansion."""
    directory = "."
    for segment in re.split(r"&&|\|\|?|;|\n", command):
        segment = re.sub(r"\s\d?>.*", "", segment).strip()
        if re.search(r"[$`(){}\\]", segment):
            continue
        try:
            words = shlex.split(segment)
        except ValueError:
            continue
        if len(words) == 2 and words[0] == "cd":
            directory = os.path.normpath(os.path.join(directory, words[1]))
        indexes = [
            index
            for index, word in enumerate(words)
            if (word == program or word.endswith(f"bin/{program}") or word == f"./{program}")
            and words[index - 1 : index] != ["--with"]
        ]
        if indexes and "install" not in words:
            launcher, arguments = words[: indexes[0] + 1], tuple(words[indexes[0] + 1 :])
            if subcommand is None or subcommand in arguments:
                return Invocation(directory, " ".join(map(_quote_word, launcher)), arguments)
    return None


def format_rerun_command(command: str, failures: Iterable[Record]) -> str:
    """Return a command that runs the first `failures` of `command` again, or "" if unknown."""
    groups: dict[tuple[str, tuple[str, ...], tuple[str, ...]], dict[str, None]] = {}
    for failure in [failure for failure in failures if failure.program][:_MAX_RERUN_TESTS]:
        key = (failure.directory, failure.program, failure.options)
        groups.setdefault(key, {})[failure.argument] = None
    if _ENVIRONMENT_MANAGER.search(command):
        return ""
    commands = []
    for (directory, program, options), arguments in groups.items():
        # A hook that sets variables knows more than the command shows.
        invocation = None if program[0] == "env" else find_invocation(command, program[-1])
        launcher = invocation.launcher if invocation else shlex.join(program)
        text = f"{launcher} {shlex.join([*options, *filter(None, arguments)])}"
        commands.append(text if directory == "." else f"(cd {shlex.quote(directory)} && {text})")
    return " && ".join(commands)


def _quote_word(word: str) -> str:
    """Quote `word` for the shell, such that `NAME=value` remains an assignment."""
    assignment = re.fullmatch(r"(\w+=)(.*)", word, re.DOTALL)
    return assignment[1] + shlex.quote(assignment[2]) if assignment else shlex.quote(word)
