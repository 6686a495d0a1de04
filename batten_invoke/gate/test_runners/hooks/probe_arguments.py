"""Narrowing `go test` and `cargo test` to a probe's tests. A shim on PATH runs this as a script.

It takes the program and its arguments, and prints the command that the shim should run.
"""

from __future__ import annotations

import os
import re
import shlex
import subprocess
import sys
from collections.abc import Sequence
from itertools import takewhile

from .channel import Channel

_NO_OPERATION = ["true"]
_GO_BOOLEAN_FLAG = re.compile(
    r"--?([acnvx]|[am]san|benchmem|buildvcs|cover|failfast|fullpath|json|linkshared|modcacherw"
    r"|race|short|trimpath|work)"
)


def narrow_cargo(arguments: Sequence[str], tests: Sequence[str]) -> list[str]:
    """Return the command that runs only `tests` as `cargo` with `arguments` would run them."""
    options = list(takewhile("--".__ne__, arguments))
    subcommand = next((word for word in options if not word.startswith(("+", "-"))), None)
    if subcommand not in ("test", "t") or "--no-run" in options:
        return ["cargo", *arguments]
    if not tests:
        return _NO_OPERATION
    replaced = ("-q", "--quiet", "--no-fail-fast", "--exact")
    harness_options = [word for word in arguments[len(options) + 1 :] if word not in replaced]
    command = ["cargo", *(word for word in options if word not in replaced), "--no-fail-fast"]
    # A doctest's full name has its line number, so only the part before " - " can select it.
    filters = [test.partition(" - ")[0] for test in tests]
    exact = ["--exact"] if filters == list(tests) else []
    return [*command, "--", *harness_options, *exact, *dict.fromkeys(filters)]


def format_go_filter(names: Sequence[str]) -> list[str]:
    """Return the flag that runs the tests `names`, or none if one is "", a whole package."""
    return [] if "" in names else [f"-run=^({'|'.join(dict.fromkeys(names))})$"]


def split_go_arguments(arguments: Sequence[str]) -> tuple[list[str], list[str], list[str]]:
    """Split the `arguments` of `go test` into leading flags, package patterns and the rest."""
    index = 0
    while index < len(arguments) and (flag := arguments[index]).startswith("-"):
        if flag in ("-args", "--args"):
            break
        index += 1 if "=" in flag or _GO_BOOLEAN_FLAG.fullmatch(flag) else 2
    patterns = list(takewhile(lambda word: not word.startswith("-"), arguments[index:]))
    return list(arguments[:index]), patterns, list(arguments[index + len(patterns) :])


def narrow_go(arguments: Sequence[str], tests: Sequence[str]) -> list[str]:
    """Return the command that runs only `tests` as `go` with `arguments` would run them."""
    if list(arguments[:1]) != ["test"] or {"-c", "-C"}.intersection(arguments):
        return ["go", *arguments]
    flags, patterns, rest = split_go_arguments([a for a in arguments[1:] if a != "-failfast"])
    if not any(pattern.endswith(".go") for pattern in patterns):
        selected_packages = {test.partition(" ")[0] for test in tests}
        patterns = sorted(selected_packages & _list_go_packages([*flags, *rest], patterns))
    if not (tests and patterns):
        return _NO_OPERATION
    run_flag = format_go_filter([test.partition(" ")[2] for test in tests])
    # The user's flags come later, and so override these. A cached pass would hide a flake.
    return ["go", "test", "-v", "-count=1", *run_flag, *flags, *patterns, *rest]


def _list_go_packages(flags: Sequence[str], patterns: Sequence[str]) -> set[str]:
    pairs = zip(flags, [*flags[1:], ""])  # noqa: B905
    assignments = (flag if "=" in flag else f"{flag}={value}" for flag, value in pairs)
    build_flags = [flag for flag in assignments if re.match(r"--?(tags|mod|modfile)=", flag)]
    argv = ["go", "list", "-e", "-find", *build_flags, *patterns]
    return set(subprocess.check_output(argv, stdin=subprocess.DEVNULL, text=True).split())


def print_command() -> None:
    program, *arguments = sys.argv[1:]
    channel = Channel.from_environment(program)
    if channel and channel.selected_tests is not None:
        narrow = {"cargo": narrow_cargo, "go": narrow_go}[program]
        sys.stdout.buffer.write(os.fsencode(shlex.join(narrow(arguments, channel.selected_tests))))
