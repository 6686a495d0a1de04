"""Printing a report to stdout: in colour on a terminal, as plain text elsewhere, or as JSON."""

import json
import os
import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, NamedTuple

from msgspec import to_builtins

from batten_invoke.messages import escape_control_characters

if TYPE_CHECKING:
    from rich.console import Group

_HEADING_WIDTH = 11


class Line(NamedTuple):
    text: str = ""
    style: str = ""
    heading: str = ""
    truncate: bool = True  # False for a path or a command, which must stay pasteable.


def format_section(heading: str, lines: Iterable[Line]) -> list[Line]:
    """Return `lines` indented, with `heading` beside the first."""
    return [
        line._replace(heading=("" if index else heading).ljust(_HEADING_WIDTH))
        for index, line in enumerate(lines)
    ]


def print_lines(lines: Sequence[Line]) -> None:
    if sys.stdout.isatty():
        from rich.console import Console

        console = Console()
        console.print(_render_lines(lines, console.width), soft_wrap=True)
    else:
        text = "".join(f"{line.heading}{_escape_line(line)}".rstrip() + "\n" for line in lines)
        sys.stdout.buffer.write(text.encode(sys.stdout.encoding, "replace"))
        sys.stdout.flush()


def print_json(value: object) -> None:
    """Print `value`, which may contain Structs and dataclasses, as one line."""
    print(json.dumps(to_builtins(value)), flush=True)


def print_frames(frames: Iterable[Sequence[Line]]) -> None:
    """Print each of `frames` over the previous one on a terminal, and after it elsewhere."""
    if not sys.stdout.isatty():
        for lines in frames:
            print_lines([*lines, Line()])
        return
    from rich.live import Live

    with Live(screen=True, auto_refresh=False) as live:
        for lines in frames:
            live.update(_render_lines(lines, live.console.width), refresh=True)


@contextmanager
def ignore_broken_pipe() -> Iterator[None]:
    """End the block without an error if the reader of stdout, such as `head`, exits."""
    try:
        yield
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


def _render_lines(lines: Sequence[Line], width: int) -> "Group":
    from rich.console import Group
    from rich.text import Text

    texts = []
    for line in lines:
        texts.append(Text.assemble((line.heading, "bold"), (_escape_line(line), line.style)))
        if line.truncate:
            texts[-1].truncate(width, overflow="ellipsis")
    return Group(*texts)


def _escape_line(line: Line) -> str:
    return escape_control_characters(line.text.replace("\n", " "))
