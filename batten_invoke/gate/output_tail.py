"""Condensing a failed command's output to one screen of plain text, its outcome's `tail`. Pure."""

import re
from collections.abc import Mapping

from batten_invoke.gate.test_runners.hooks.channel import MAX_EXCERPT_TESTS
from batten_invoke.messages import escape_control_characters, truncate_text

MAX_LINES = 30
_MAX_LINE_LENGTH = 400
_MAX_EXCERPT_LINE_LENGTH = 240
_LINES_AFTER_ERROR = 10
_ESCAPE_SEQUENCE = re.compile(r"\x1b(\[[0-?]*[ -/]*[@-~]|\][^\x07\x1b\n]*(\x07|\x1b\\)|\([B0])")
_CONTROL_CHARACTER = re.compile(r"[\x00-\x08\x0b\x0c\x0e-\x1f\x7f-\x9f]")
_ERROR_LINE = re.compile(r"(?i)(error|\bfail(ed|ures?)?|\bpanic(ked)?|\bnot ok)(:| |$)")
_LIBRARY_FRAME = re.compile(r"\s*at .*(node_modules/|<anonymous>\)$)|.*[ (]node:[\w/]+:\d+")


def strip_escape_codes(text: str) -> str:
    return _ESCAPE_SEQUENCE.sub("", text).replace("\r\n", "\n")


def format_excerpt(outputs: Mapping[str, str]) -> str:
    """Return the first few assertion `outputs`, each indented under the test id that is its key."""
    shown = [item for item in outputs.items() if item[1].strip()][:MAX_EXCERPT_TESTS]
    result = []
    for test_id, output in shown:
        lines = [line.rstrip() for line in strip_escape_codes(output).splitlines()]
        lines = [line for line in lines if line and not _LIBRARY_FRAME.match(line)]
        max_count = MAX_LINES // len(shown) - 1
        if len(lines) > max_count:  # The message comes first in some runners, and last in others.
            half = (max_count - 1) // 2
            lines = [*lines[:half], "...", *lines[-half:]]
        result += [test_id, *(f"  {line}" for line in lines)]
    text = "\n".join(truncate_text(line, _MAX_EXCERPT_LINE_LENGTH) for line in result)
    return escape_control_characters(text)


def format_output_tail(output: str, directory: str, *, find_error: bool) -> str:
    """Return the last lines of `output`, with paths relative to the checkout `directory`.

    With `find_error`, a long report after the last error, such as a coverage table, is skipped.
    """
    text = _CONTROL_CHARACTER.sub("", strip_escape_codes(output)).replace(f"{directory}/", "")
    # A terminal shows only what follows the last carriage return of a line.
    visible = (line.rstrip().rpartition("\r")[2] for line in text.split("\n"))
    lines = [truncate_text(line, _MAX_LINE_LENGTH) for line in visible if line]
    error_indexes = [index for index, line in enumerate(lines) if _ERROR_LINE.search(line)]
    if find_error and error_indexes and error_indexes[-1] < len(lines) - MAX_LINES:
        del lines[error_indexes[-1] + 1 + _LINES_AFTER_ERROR :]
    return "\n".join(lines[-MAX_LINES:])
