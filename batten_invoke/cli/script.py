"""The `batten-invoke` program: every task, with no tasks.py and without importing Invoke."""

import os
import shlex
import sys

from batten_invoke.cli.command import ERROR_STATUS, HELP_FLAGS, Command, UsageError
from batten_invoke.cli.declarations import COMMANDS
from batten_invoke.messages import format_command, print_message, task_invocations

_HELP_WIDTH = 100


def run_script() -> int:
    """Run the tasks in `sys.argv`, and return the exit status."""
    program = _format_program()
    task_invocations.update({name: f"{program} {name}" for name in COMMANDS})
    match sys.argv[1:]:
        case ["--version" | "-V"]:
            from importlib.metadata import version

            print("batten-invoke", version("batten-invoke"))
        case [] | ["--help" | "-h" | "--list" | "-l" | "help"]:
            summaries = {name: _get_description(each)[0] for name, each in COMMANDS.items()}
            print(f"Usage: {program} TASK [OPTION ...]\n\nTasks:\n{_format_table(summaries)}")
            print(f"\nFor a task's options and exit statuses, run: {program} TASK --help")
        case ["--help" | "-h" | "help", name] if name in COMMANDS:
            print(_format_help(COMMANDS[name]))
        case [name, *_] as tokens if name in COMMANDS:
            return run_tasks(tokens)
        case tokens:
            print_message(f"There is no task {tokens[0]!r}. For a list, run: {program} --help")
            return ERROR_STATUS
    return 0


def run_tasks(tokens: list[str]) -> int:
    """Run the chain of tasks in `tokens` until one fails, and return the last exit status."""
    calls = []
    while tokens:
        command = COMMANDS[tokens[0]]
        try:
            arguments, tokens = command.parse_arguments(
                tokens[1:], COMMANDS, dict.fromkeys(HELP_FLAGS, False)
            )
        except UsageError as error:
            print_message(f"{error}. For the usage, run: {format_command(command.name, '--help')}")
            return ERROR_STATUS
        if arguments.requests_help:
            print(_format_help(command))
            return 0
        calls.append((command, arguments))
    for command, arguments in calls:
        if exit_status := command.run_body(*arguments.positionals, **arguments.options):
            return exit_status
    return 0


def _format_program() -> str:
    """Return a shell command that starts this program again."""
    is_module = os.path.basename(sys.argv[0]) == "__main__.py"
    path = sys.orig_argv[0] if is_module else sys.argv[0]
    directory, name = os.path.split(path)
    program = name if directory in ("", *os.get_exec_path()) else os.path.abspath(path)
    return shlex.quote(program) + " -m batten_invoke" * is_module


def _get_description(command: Command) -> list[str]:
    return [line.removeprefix("    ") for line in (command.body.__doc__ or "").strip().split("\n")]


def _format_help(command: Command) -> str:
    rows = {
        flag + "=VALUE" * (command.defaults[name] is not False): command.option_help[name]
        for flag, name in command.flags.items()
    }
    usage = f"Usage: {format_command(command.name)}{' [OPTION ...]' if rows else ' ...'}"
    options = ["", "Options:", _format_table(rows)] if rows else []
    return "\n".join([usage, "", *_get_description(command), *options])


def _format_table(rows: dict[str, str]) -> str:
    from textwrap import fill

    width = max(map(len, rows)) + 4
    return "\n".join(
        fill(
            text,
            _HELP_WIDTH,
            initial_indent=f"  {key}".ljust(width),
            subsequent_indent=" " * width,
        )
        for key, text in rows.items()
    )
