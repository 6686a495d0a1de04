"""What a shell command's text shows: whether it can fail, and where it can be split."""

import os
import re
from collections.abc import Iterable, Mapping, Sequence

from batten_invoke.config import StepConfig
from batten_invoke.guards.shell import list_status_sources

_INERT_PROGRAMS = {
    *("true", ":", "false", "exit", "echo", "printf", "sleep", "cd", "pwd", "ls", "cat", "set"),
}

_LAUNCHER = (
    r"(?:cross-env )?(?:\w+=\S* )*"
    r"(?:(?:(?:uv|poetry) run|npx|c8|nyc|pnpm(?: exec)?|yarn) (?:--\S+ )*)?(?:python[\d.]* -m )?"
)
_NODE_CLIENT = r"(?:npm|pnpm|yarn|bun)(?: run)?"
_LINTER = re.compile(
    rf"{_LAUNCHER}(ruff check|mypy|pyright|flake8|pylint|pre-commit|cargo clippy|go vet|shellcheck"
    r"|eslint|oxlint|standard|stylelint|xo|biome (?:check|ci|lint)|tsd|tstyche"
    r"|(?:ruff format|black|isort|oxfmt|cargo fmt)(?=.* --check)|prettier(?=.* (?:--check|-c)\b)"
    rf"|(?:tsc|tsgo)(?=.* --noEmit)|(?:make|{_NODE_CLIENT}) (?:lint|typecheck))(?= |$)"
)
_TEST_RUNNER = re.compile(
    rf"{_LAUNCHER}(pytest|unittest|jest|vitest|mocha|ava|node(?= --test\b)"
    rf"|(?:cargo|go|make|{_NODE_CLIENT}) test)(?= |$)"
)
# These options write files that a later command may read.
_WRITES_FILES = re.compile(r" --?(fix|write|w\b|cov|install-types|output|o\b|\S*report)")
_SHELL_TOKEN = re.compile(r"""\\.|'[^']*'|"(?:\\.|[^"\\`$])*"|&&|.""", re.DOTALL)


def is_vacuous(command: str) -> bool:
    """Return whether the exit status of `command` is independent of the project's code."""
    return all(map(_is_inert, list_status_sources(command)))


def is_test_runner(command: str) -> bool:
    return bool(_TEST_RUNNER.match(command))


def split_into_steps(gate: str, scripts: Mapping[str, str] | None = None) -> list[StepConfig]:
    """Return `gate` as steps, split at each `&&` that no later command can depend on.

    Steps share no shell state and no files. So only a linter is split from what follows it, and a
    test runner if only linters, tsc and test runners follow. A call of one of package.json's
    `scripts` counts as the commands that it runs.
    """
    commands = split_and_list(gate)
    steps: list[StepConfig] = []
    while commands:
        first, *later = (_expand_scripts(command, scripts or {}) for command in commands)
        is_linter = all(map(_LINTER.match, first))
        are_checks = all(map(_match_check, first)) and all(
            _match_check(each) or re.match(r"tsc\b", each) for group in later for each in group
        )
        is_independent = (is_linter or are_checks) and not any(map(_WRITES_FILES.search, first))
        count = 1 if is_independent and not is_vacuous(" && ".join(commands[1:])) else len(commands)
        match = _match_check(commands[0]) or _match_script_call(commands[0])
        name = re.sub(r"[^\w -]", "-", match[1]) if match and count == 1 else "test"
        steps.append(StepConfig(name, " && ".join(commands[:count])))
        del commands[:count]
    return rename_duplicate_steps(steps)


def rename_duplicate_steps(steps: Iterable[StepConfig]) -> list[StepConfig]:
    """Return `steps`, with the step's number appended to each name that an earlier step has."""
    renamed: dict[str, StepConfig] = {}
    for number, step in enumerate(steps, 1):
        name = f"{step.name} {number}" if step.name in renamed else step.name
        renamed[name] = step._replace(name=name)
    return [*renamed.values()]


def split_and_list(script: str) -> list[str]:
    """Split `script` at its unquoted `&&`, unless it has other control flow or a substitution."""
    commands = [""]
    for token in _SHELL_TOKEN.findall(script):
        if token in {*";&|(){}<>`$#'\"\n", "\\\n"}:
            return [script]
        if token == "&&":
            commands.append("")
        else:
            commands[-1] += token
    commands = [command.strip() for command in commands]
    return commands if all(commands) else [script]


def _is_inert(arguments: Sequence[str]) -> bool:
    program = os.path.basename(arguments[0])
    if program in ("sh", "bash") and len(arguments) > 2 and arguments[1] == "-c":
        return is_vacuous(arguments[2])
    return program in _INERT_PROGRAMS


def _match_check(command: str) -> re.Match[str] | None:
    return _LINTER.match(command) or _TEST_RUNNER.match(command)


def _match_script_call(command: str) -> re.Match[str] | None:
    return re.fullmatch(rf"{_NODE_CLIENT} (\w\S{{0,49}})", command)


def _expand_scripts(command: str, scripts: Mapping[str, str]) -> list[str]:
    """Return the commands that `command` runs through `scripts`, or else `command` itself."""
    if not (call := _match_script_call(command)) or call[1] not in scripts:
        return [command]
    names = [name for name in (f"pre{call[1]}", call[1], f"post{call[1]}") if name in scripts]
    others = {name: script for name, script in scripts.items() if name not in names}
    commands = (each for name in names for each in split_and_list(scripts[name]))
    return [each for command in commands for each in _expand_scripts(command, others)]
