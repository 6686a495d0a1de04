"""A task's parser, help and exit statuses, which the console script, Invoke and nox all use."""

import gc
from collections.abc import Callable, Container, Mapping
from typing import Any, NamedTuple

from batten_invoke.errors import BattenError, InvalidRequestError
from batten_invoke.messages import print_message

VERBATIM = -1  # As `max_positionals`: every token after the task's name, options included.
HELP_FLAGS = ("--help", "-h")
ERROR_STATUS = 2
INTERRUPTED_STATUS = 130


class UsageError(Exception):
    """The tokens after a task's name are invalid."""


class Arguments(NamedTuple):
    positionals: list[str]
    options: dict[str, Any]
    program_flags: list[str]  # Those of the program that runs the task, such as --help.

    @property
    def requests_help(self) -> bool:
        return any(flag in self.program_flags for flag in HELP_FLAGS)


class Command:
    """A task whose `body` returns an exit status, and has a keyword-only parameter per option.

    An option whose default is False is a flag, and one whose default is a tuple is repeatable.
    """

    def __init__(
        self,
        body: Callable[..., int],
        max_positionals: int,
        unavailable_status: int,
        option_help: dict[str, str],
    ) -> None:
        self.body = body
        self.name = body.__name__
        self.option_help = option_help
        self.defaults: dict[str, Any] = body.__kwdefaults__ or {}
        self.flags = {f"--{name.replace('_', '-')}": name for name in self.defaults}
        self._max_positionals = max_positionals
        self._unavailable_status = unavailable_status

    def parse_arguments(
        self, tokens: list[str], task_names: Container[str], program_flags: Mapping[str, bool]
    ) -> tuple[Arguments, list[str]]:
        """Parse `tokens` up to the next of `task_names`, and also return the tokens from there on.

        `program_flags` maps each of the program's own flags to whether it takes a value.
        Raises UsageError.
        """
        if self._max_positionals == VERBATIM:
            if tokens and tokens[0] in HELP_FLAGS:  # No command has that name.
                return Arguments([], {}, tokens[:1]), []
            return Arguments(tokens[1:] if tokens[:1] == ["--"] else tokens, {}, []), []
        arguments, pending = Arguments([], {}, []), list(tokens)
        while pending:
            token = pending.pop(0)
            flag, equals, _ = token.partition("=")
            if flag in self.flags:
                self._parse_option(token, pending, arguments.options)
            elif flag in program_flags:
                arguments.program_flags.append(token)
                if program_flags[flag] and not equals:
                    arguments.program_flags.append(self._pop_value(flag, pending))
            elif token == "--":
                arguments.positionals.extend(pending)
                pending = []
            elif not token.startswith("-") and len(arguments.positionals) < self._max_positionals:
                arguments.positionals.append(token)
            elif token in task_names:
                return arguments, [token, *pending]
            else:
                raise UsageError(f"Unexpected {token!r}")
        if extra := arguments.positionals[self._max_positionals :]:
            raise UsageError(f"Unexpected {extra[0]!r}")
        return arguments, []

    def run_body(self, *positionals: str, **options: Any) -> int:
        """Call `body`, and return its exit status or that of the error which it raises."""
        try:
            return self.body(*positionals, **options)
        except (BattenError, OSError) as error:
            print_message(str(error))
            is_invalid = isinstance(error, InvalidRequestError)
            return ERROR_STATUS if is_invalid else self._unavailable_status
        except Exception:  # Uncaught, it would exit with 1, which means "blamed" or "no".
            import traceback

            print_message(f"{traceback.format_exc()}This is a bug in batten-invoke.")
            return max(ERROR_STATUS, self._unavailable_status)
        except KeyboardInterrupt:
            return INTERRUPTED_STATUS
        finally:
            gc.freeze()  # Skips the garbage collection of every loaded object at exit.

    def _parse_option(self, token: str, pending: list[str], options: dict[str, Any]) -> None:
        flag, equals, value = token.partition("=")
        name = self.flags[flag]
        if self.defaults[name] is False:
            if equals:
                raise UsageError(f"{flag} takes no value")
            options[name] = True
            return
        value = value if equals else self._pop_value(flag, pending)
        if self.defaults[name] == ():
            options[name] = (*options.get(name, ()), value)
        elif options.setdefault(name, value) != value:
            raise UsageError(f"{flag} is given twice")

    def _pop_value(self, flag: str, pending: list[str]) -> str:
        if not pending or pending[0] in (*self.flags, *HELP_FLAGS, "--"):
            raise UsageError(f"{flag} needs a value")
        return pending.pop(0)


def declare_task(
    *, max_positionals: int = 0, unavailable_status: int = ERROR_STATUS, **option_help: str
) -> Callable[[Callable[..., int]], Command]:
    """Declare a task that takes up to `max_positionals` arguments, with help for each option.

    It exits with `unavailable_status` if the machine or the remote fails, and with 2 if the
    request is invalid.
    """
    return lambda body: Command(body, max_positionals, unavailable_status, option_help)
