"""The `keep-both` strategy: where both sides only inserted lines, keep trunk's and then theirs."""

import json
import math
import re
from collections.abc import Iterator
from pathlib import PurePosixPath

import tomli

from batten_invoke.git.cli import Git
from batten_invoke.git.line_merge import Hunk, Lines, Versions, merge_lines

_DOCUMENT_SUFFIXES = ("", ".md", ".markdown", ".rst", ".txt", ".adoc")
_UNDERLINE_CHARACTERS = "=-~^"  # By the usual order of heading levels.

# Adding a list entry can also edit a neighbouring line. Each pair of substitutions rewrites a file
# so that it does not, and then reverses that.
_Substitution = tuple[str, str]
_EMPTY_LIST = (
    (r"(?m)^([ \t]*)(.*[\[{])([\]}],?(\r?)\n)", r"\1\2\4\n\1\3"),
    (r"([\[{])\r?\n[ \t]*([\]}])", r"\1\2"),
)
_LAST_COMMA = ((r"([^\s,\[{])(?=\r?\n\s*[\]}])", r"\1,"), (r",(?=\r?\n\s*[\]}])", ""))
_NORMALIZATIONS = {".json": (_EMPTY_LIST, _LAST_COMMA), ".toml": (_EMPTY_LIST,)}


class UnresolvableError(Exception):
    """A rule cannot resolve a conflict, for the reason in the message."""


def keep_both(git: Git, path: str, versions: Versions) -> str:
    """Return the merge of `versions` of the text file `path`. Raises UnresolvableError."""
    suffix = PurePosixPath(path).suffix.lower()
    newline = "\r\n" if "\r\n" in versions.ours else "\n"
    ours, base, theirs = is_terminated = [text[-1:] in ("", "\n") for text in versions]
    has_final_newline = ours if theirs == base else theirs
    texts = [t if flag else t + newline for t, flag in zip(versions, is_terminated, strict=True)]
    reversals: list[_Substitution] = []
    for substitution, reversal in _NORMALIZATIONS.get(suffix, ()):
        normalized = [re.sub(*substitution, text) for text in texts]
        if [re.sub(*reversal, text) for text in normalized] == texts:
            texts, reversals = normalized, [reversal, *reversals]
    hunks = merge_lines(git, Versions(*texts))
    is_document = suffix in _DOCUMENT_SUFFIXES
    merged = "".join(line for h in hunks for line in h.common + _join_insertions(h, is_document))
    for reversal in reversals:
        merged = re.sub(*reversal, merged)
    if suffix in _NORMALIZATIONS:
        _check_entries(suffix, versions, merged)
    return merged if has_final_newline else re.sub(r"\r?\n\Z", "", merged)


def _join_insertions(hunk: Hunk, is_document: bool) -> Lines:
    ours, theirs = hunk.ours, hunk.theirs
    if hunk.base:
        raise UnresolvableError("one side changed or deleted lines, instead of only inserting")
    for outer, inner in ((ours, theirs), (theirs, ours)):
        if "\n" + "".join(inner) in "\n" + "".join(outer):
            return outer
    return _join_sections(ours, theirs) if is_document else ours + theirs


def _join_sections(ours: Lines, theirs: Lines) -> Lines:
    """Join two insertions, with the headings that both start with written once.

    Raises UnresolvableError if a heading in `ours` would capture lines of `theirs`.
    """
    our_levels, their_levels = _find_heading_levels(ours), _find_heading_levels(theirs)
    boundaries = [0]  # The lengths of the shared prefixes that end a heading and its blank lines.
    for index, (our_line, their_line) in enumerate(zip(ours, theirs, strict=False)):
        if our_line != their_line or (their_line.strip() and index not in their_levels):
            break
        has_heading = min(their_levels, default=math.inf) <= index
        following = "".join(theirs[index + 1 : index + 2])
        if has_heading and following.strip() and not _is_underline(following):
            boundaries.append(index + 1)
    for start in reversed(boundaries):
        first = next((i for i in range(start, len(theirs)) if theirs[i].strip()), start)
        level = their_levels.get(first, math.inf)
        if all(level <= each for index, each in our_levels.items() if index >= start):
            # The blank line that ended our section would split a list.
            is_list = start and theirs[start].startswith(("- ", "* "))
            is_split = is_list and not ours[-1].strip() and not theirs[-1].strip()
            return (ours[:-1] if is_split else ours) + theirs[start:]
    raise UnresolvableError("the branch's lines would move under a heading of the other side")


def _find_heading_levels(lines: Lines) -> dict[int, int]:
    """Return, by index, the level of each of `lines` that is a heading or its underline."""
    levels = {}
    for index, line in enumerate(lines):
        if match := re.match(r"(#{1,6}|={1,6}) ", line):
            levels[index] = len(match[1])
        elif index and _is_underline(line) and lines[index - 1].strip():
            levels[index - 1] = levels[index] = _UNDERLINE_CHARACTERS.index(line[0]) + 1
    return levels


def _is_underline(line: str) -> bool:
    return bool(re.fullmatch(rf"([{re.escape(_UNDERLINE_CHARACTERS)}])\1{{2,}}\s*", line))


def _check_entries(suffix: str, versions: Versions, merged: str) -> None:
    """Raise UnresolvableError unless the JSON or TOML `merged` has exactly both sides' changes.

    A table that one side inserts can capture the lines that the other side inserts after it.
    """
    try:
        ours = _parse_entries(suffix, versions.ours)
    except (ValueError, RecursionError):  # It may be a dialect, such as JSON with comments.
        return
    try:
        base, theirs, actual = (_parse_entries(suffix, text) for text in (*versions[1:], merged))
    except (ValueError, RecursionError) as error:
        raise UnresolvableError(
            f"keeping both sides would make it invalid: {error!s:.200}"
        ) from None
    if actual != (ours & theirs) | ((ours | theirs) - base):
        raise UnresolvableError("one side's entries would move to another table")


def _parse_entries(suffix: str, text: str) -> set[tuple[str, ...]]:
    decoder = json.JSONDecoder(object_pairs_hook=_reject_duplicate_keys)
    parse = decoder.decode if suffix == ".json" else tomli.loads
    return set(_flatten_value(parse(text.removeprefix("\ufeff"))))


def _flatten_value(value: object, *keys: str) -> Iterator[tuple[str, ...]]:
    """Yield each scalar and each whole list item in `value`, after the keys that lead to it."""
    if isinstance(value, dict):
        for key, child in value.items():
            yield from _flatten_value(child, *keys, key)
    else:
        yield from ((*keys, repr(item)) for item in (value if isinstance(value, list) else [value]))


def _reject_duplicate_keys(pairs: list[tuple[str, object]]) -> dict[str, object]:
    table = {}
    for key, value in pairs:
        if key in table:
            raise ValueError(f"duplicate key {key!r}")
        table[key] = value
    return table
