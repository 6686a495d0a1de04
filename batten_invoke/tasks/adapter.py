"""Presents a Command as an Invoke task.

Invoke's parser has no optional positional arguments, and it would consume the `-x` or `--help` of
a wrapped command. But it calls `get_arguments` on each task just before it parses the rest of the
command line, so that is when our tasks parse their own tokens and pack the result into one hidden
option. As an option it stays with its own call in a chain such as `inv lock acquire … status`.
"""

import inspect
import json
import sys
from collections.abc import Callable
from typing import Any

from invoke.collection import Collection
from invoke.exceptions import Exit, ParseError
from invoke.parser.argument import Argument
from invoke.parser.parser import Parser
from invoke.program import Program
from invoke.tasks import Task

from batten_invoke.cli.command import ERROR_STATUS, Command, UsageError
from batten_invoke.messages import escape_control_characters, task_invocations

_PACKED_OPTION = "packed"
_packed_programs: list[Program] = []


class BattenTask(Task[Callable[..., int]]):
    def __init__(self, command: Command) -> None:
        super().__init__(command.body, positional=(), auto_shortflags=False)
        self.command = command
        self.has_arguments = False  # The hidden option exists only if used, so --help omits it.

    @property
    def name(self) -> str:
        """The command's name, prefixed if a collection being built has another use for it."""
        name = self.command.name
        collection = _find_caller_variable(Collection.add_task, "self") or Collection()
        module = _find_caller_variable(Collection.from_module, "module")
        values = [*collection.tasks.values(), *(vars(module).values() if module else ())]
        own_tasks = [v for v in values if isinstance(v, Task) and not isinstance(v, BattenTask)]
        is_used = (
            any(name in (task.name, *task.aliases) for task in own_tasks)
            or name in collection.collections
            or (name in collection.tasks and collection.tasks[name] is not self)
        )
        return f"batten-{name}" if is_used else name

    def argspec(self, body: Callable[..., int]) -> inspect.Signature:
        # A default of None makes Invoke's help show that the option takes a value.
        return inspect.Signature(
            [
                inspect.Parameter(
                    name, inspect.Parameter.KEYWORD_ONLY, default=False if value is False else None
                )
                for name, value in self.command.defaults.items()
            ]
        )

    def get_arguments(self, ignore_unknown_help: bool | None = None) -> list[Argument]:
        program = _find_caller_variable(Program.parse_tasks, "self")
        if program and program not in _packed_programs:
            _packed_programs.append(program)
            _pack_arguments(program)
        self.help = dict(self.command.option_help)  # Invoke empties it on each call.
        hidden_options = [Argument(_PACKED_OPTION)] if self.has_arguments else []
        return super().get_arguments(ignore_unknown_help) + hidden_options

    def __call__(self, context: Any, *positionals: str, **options: Any) -> Any:
        if packed := options.get(_PACKED_OPTION):
            positionals, options = json.loads(packed)
        options = {name: value for name, value in options.items() if value is not None}
        # Invoke disables bytecode caching, which would recompile our modules on every call.
        previous_setting = sys.dont_write_bytecode
        sys.dont_write_bytecode = bool(sys.flags.dont_write_bytecode)
        try:
            exit_status = self.command.run_body(*positionals, **options)
        finally:
            sys.dont_write_bytecode = previous_setting
        if exit_status:
            raise Exit(code=exit_status)


def _find_caller_variable(function: Callable[..., object], name: str) -> Any:
    """Return the variable `name` of the innermost call of `function` in progress, or None."""
    frame = inspect.currentframe()
    while frame and frame.f_code is not function.__code__:
        frame = frame.f_back
    return frame.f_locals[name] if frame else None


def _pack_arguments(program: Program) -> None:
    """Replace our tasks' arguments in the unparsed tokens of `program` with the hidden option."""
    tasks = program.collection
    names = [name for first, aliases in tasks.task_names.items() for name in (first, *aliases)]
    our_tasks = {name: tasks[name] for name in names if isinstance(tasks[name], BattenTask)}
    binary = program.binary.partition("[")[0]  # Invoke calls itself "inv[oke]".
    for name, task in our_tasks.items():
        task_invocations.setdefault(task.command.name, f"{binary} {name}")
    core_flags = {
        flag: argument.takes_value and not argument.optional
        for argument in program.initial_context.args.values()
        for flag in (f"-{'-' * (len(name) > 1)}{name}" for name in argument.names)
    }

    tokens = program.core.unparsed  # From the first task's name up to any `--`.
    argv = program.argv
    remainder = argv[argv.index("--") :] if "--" in argv else []
    for index, name in enumerate(tokens):
        if name not in our_tasks or not _ends_with_task_name(program, tokens[: index + 1]):
            continue
        try:
            arguments, later_tokens = our_tasks[name].command.parse_arguments(
                tokens[index + 1 :] + remainder, names, core_flags
            )
        except UsageError as error:
            usage = f"{error}. For the usage, run: {binary} --help {name}"
            raise Exit(escape_control_characters(usage), code=ERROR_STATUS) from None
        unparsed = arguments.program_flags + later_tokens[: len(later_tokens) - len(remainder)]
        if (arguments.positionals or arguments.options) and not arguments.requests_help:
            our_tasks[name].has_arguments = True
            packed = json.dumps([arguments.positionals, arguments.options])
            unparsed.insert(0, f"--{_PACKED_OPTION}={packed}")
        tokens[index + 1 :] = unparsed


def _ends_with_task_name(program: Program, tokens: list[str]) -> bool:
    """Return whether the last of `tokens` starts a task, and is not an earlier task's value."""

    def count_calls(tokens: list[str]) -> int:
        contexts = program.collection.to_contexts(ignore_unknown_help=True)
        return len(Parser(contexts, program.initial_context).parse_argv(tokens))

    try:
        return len(tokens) == 1 or count_calls(tokens) > count_calls(tokens[:-1])
    except ParseError:
        return False
