"""Merging three versions of a text file line by line, and showing the lines that conflict."""

import os
import re
from collections.abc import Iterable, Sequence
from itertools import pairwise
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

from batten_invoke.clone import create_machine_directory
from batten_invoke.git.cli import Git, GitError
from batten_invoke.messages import ELLIPSIS, truncate_text

_MAX_CONFLICT_EXIT_STATUS = 127
_CONTEXT_LINE_COUNT = 2
_MAX_SECTION_LINES = 12
_MAX_LINE_LENGTH = 200

Lines = list[str]  # Each with its line ending.


class Versions(NamedTuple):
    """The text of a file in a merge. `ours` is trunk's side."""

    ours: str
    base: str
    theirs: str


class Hunk(NamedTuple):
    """The `common` lines that merge cleanly, followed by a conflict unless the rest is empty."""

    common: Lines
    ours: Lines
    base: Lines
    theirs: Lines


def merge_lines(git: Git, versions: Versions) -> list[Hunk]:
    """Merge `versions`, which must have no NUL. Only the last hunk has no conflict."""
    runs = (run for text in versions for run in re.findall(r"(?m)^[<|=>]+", text))
    marker_size = max(map(len, runs), default=0) + 1  # No line of the file looks like a marker.
    with TemporaryDirectory(dir=create_machine_directory()) as directory:
        paths = [Path(directory, name) for name in versions._fields]
        for path, text in zip(paths, versions, strict=True):
            path.write_bytes(os.fsencode(text))
        # Any other style moves the lines that both sides share out of the conflict.
        options = ("--stdout", "--diff3", f"--marker-size={marker_size}", *["-L", "x"] * 3)
        result = git.run_command("merge-file", *options, *map(str, paths))
    if not 0 <= result.exit_status <= _MAX_CONFLICT_EXIT_STATUS:
        raise GitError(f"git merge-file failed: {result.stderr}")
    texts = re.split(rf"(?m)^[<|=>]{{{marker_size}}}.*\n", result.stdout)
    sections = [re.findall(r".*\n|.+", text) for text in [*texts, "", "", ""]]
    return [Hunk(*sections[index : index + 4]) for index in range(0, len(sections), 4)]


def format_conflicts(hunks: Sequence[Hunk], our_label: str, their_label: str) -> str:
    """Return each conflict in `hunks` between git's markers, with its context and line number."""
    lines, line_number = [], 1
    for hunk, following in pairwise(hunks):
        line_number += len(hunk.common)
        lines += [f"@@ line {line_number} @@"]
        lines += _abbreviate_lines(hunk.common[-_CONTEXT_LINE_COUNT:])
        lines += [f"<<<<<<< {our_label}", *_abbreviate_lines(hunk.ours)]
        lines += ["||||||| base", *_abbreviate_lines(hunk.base)]
        lines += ["=======", *_abbreviate_lines(hunk.theirs), f">>>>>>> {their_label}"]
        lines += _abbreviate_lines(following.common[:_CONTEXT_LINE_COUNT])
        line_number += len(hunk.ours)
    return "\n".join(lines)


def _abbreviate_lines(lines: Lines) -> Iterable[str]:
    for line in lines[:_MAX_SECTION_LINES]:
        yield truncate_text(line.rstrip("\r\n"), _MAX_LINE_LENGTH)
    if len(lines) > _MAX_SECTION_LINES:
        yield f"{ELLIPSIS} ({len(lines) - _MAX_SECTION_LINES} more)"
