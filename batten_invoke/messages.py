"""Formatting and printing messages: escaped text, redacted URLs and pasteable commands."""

import re
import shlex
import sys

MODULE_COMMAND = "python -m batten_invoke"
ELLIPSIS = "..."

# The command that runs each task, by task name, for the way that this process was started.
task_invocations: dict[str, str] = {}


def format_command(task: str, *arguments: str) -> str:
    """Return the shell command that runs `task` with `arguments`, such as `inv release NAME`."""
    invocation = task_invocations.get(task, f"{MODULE_COMMAND} {task}")
    return " ".join([invocation, *map(shlex.quote, arguments)])


def localize_commands(text: str) -> str:
    """Respell the commands in `text`, which the driver wrote, as `format_command` does here."""
    pattern = rf"{MODULE_COMMAND} ([a-z]+)"
    return re.sub(pattern, lambda match: task_invocations.get(match[1], match[0]), text)


def escape_control_characters(text: str) -> str:
    """Escape the characters in `text` that a terminal would interpret or cannot encode."""
    pattern = "[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]"
    return re.sub(pattern, lambda match: ascii(match[0])[1:-1], text)


def redact_credentials(text: str) -> str:
    """Remove the user, password and query of every URL in `text`: each can contain a token."""
    text = re.sub(r"(?<=://)[^/\s]*@", "", text)
    return re.sub(r"(://[^\s?'\"]*)\?[^\s'\"]*", r"\1", text)


def print_message(text: str) -> None:
    """Print `text` to stderr with its control characters escaped."""
    print(escape_control_characters(text), file=sys.stderr, flush=True)


def format_duration(seconds: float) -> str:
    """Return `seconds` in the form 45s, 2m05s, 3h07m or 4d."""
    minutes, remainder = divmod(round(seconds), 60)
    if minutes >= 48 * 60:
        return f"{minutes // (24 * 60)}d"
    if minutes >= 60:
        return f"{minutes // 60}h{minutes % 60:02}m"
    return f"{minutes}m{remainder:02}s" if minutes else f"{remainder}s"


def format_count(count: int, noun: str, plural: str = "") -> str:
    """Return `count` followed by `noun` or its `plural`, which defaults to `noun` plus s."""
    return f"{count} {noun if count == 1 else plural or noun + 's'}"


def format_list(items: list[str] | tuple[str, ...], max_count: int = 5) -> str:
    """Join the first `max_count` of `items` with commas, and count the remainder."""
    suffix = f" and {len(items) - max_count} more" if len(items) > max_count else ""
    return ", ".join(items[:max_count]) + suffix


def truncate_text(text: str, max_length: int) -> str:
    """Return `text`, or its first `max_length` characters followed by ELLIPSIS."""
    return text if len(text) <= max_length else text[:max_length] + ELLIPSIS
