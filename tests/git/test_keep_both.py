"""The keep-both strategy, on texts."""

import json
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from batten_invoke.git.cli import Git
from batten_invoke.git.keep_both import UnresolvableError, keep_both
from batten_invoke.git.line_merge import Versions


def merge_texts(base, ours, theirs, path="CHANGELOG.md"):
    return keep_both(Git(Path.cwd()), path, Versions(ours, base, theirs))


# Lines that every version may repeat, so that a diff can align them in several ways.
SHARED_LINES = st.lists(st.sampled_from(["", "}", "=======", "<<<<<<< x", "\f\udcff"]), max_size=3)


@st.composite
def draw_block(draw, label, min_size=1):
    lines = draw(SHARED_LINES)
    for number in range(draw(st.integers(min_size, 3))):
        lines += [f"{label} {number}", *draw(SHARED_LINES)]
    return lines


@st.composite
def draw_renderer(draw):
    newline, is_terminated = draw(st.sampled_from(["\n", "\r\n"])), draw(st.booleans())
    ending = newline if is_terminated else ""
    return lambda lines: newline.join([*lines, "end"]) + ending


@settings(max_examples=100)
@given(
    draw_block("before", 0),
    draw_block("after", 0),
    draw_block("ours"),
    draw_block("theirs"),
    draw_renderer(),
)
def test_no_line_is_lost_or_duplicated(before, after, ours, theirs, render):
    texts = [render(before + inserted + after) for inserted in ([], ours, theirs)]

    merged = merge_texts(*texts, path="list.cfg")

    # Where an insertion repeats its context, its position is ambiguous, and so is the order.
    assert merged in (render(before + both + after) for both in (ours + theirs, theirs + ours))


@settings(max_examples=50)
@given(
    draw_block("before", 0),
    draw_block("after", 0),
    draw_block("ours"),
    draw_block("theirs") | st.just([]),
    draw_renderer(),
    st.sampled_from(["a.md", "a.toml", "a.json", "a.cfg"]),
)
def test_an_edit_is_never_resolved_against_an_edit(before, after, ours, theirs, render, path):
    texts = [render(before + lines + after) for lines in (["original"], ours, theirs)]

    with pytest.raises(UnresolvableError):
        merge_texts(*texts, path=path)


@pytest.mark.parametrize(
    ("base", "ours", "theirs", "expected"),
    [
        ("x\n", "x\na\n", "x\nb\n", "x\na\nb\n"),
        ("x", "x\na", "x\nb", "x\na\nb"),
        ("x", "x\na\n", "x\nb", "x\na\nb\n"),
        ("x\r\n", "x\r\na", "x\r\nb\r\n", "x\r\na\r\nb"),
        ("", "# Log\n\n- a\n", "# Log\n\n- b\n", "# Log\n\n- a\n- b\n"),
        ("x\n", "a\nb\nx\n", "b\nx\n", "a\nb\nx\n"),
        ("x\n", "ab\nx\n", "b\nx\n", "ab\nb\nx\n"),
        ("x\n\ny\n", "a\nx\n\nedited\n", "b\nx\n\ny\n", "a\nb\nx\n\nedited\n"),
        ("## 1\n", "## 2\n\n- a\n\n## 1\n", "## 2\n\n- b\n\n## 1\n", "## 2\n\n- a\n- b\n\n## 1\n"),
        ("x\n", "New\n---\n* a\nx\n", "New\n---\n* b\nx\n", "New\n---\n* a\n* b\nx\n"),
        ("x\n", "A\n---\na\nx\n", "B\n---\nb\nx\n", "A\n---\na\nB\n---\nb\nx\n"),
        (
            "",
            "# 2\n## Added\na\n## Fixed\nf\n",
            "# 2\n## Added\nb\n",
            "# 2\n## Added\na\n## Fixed\nf\n## Added\nb\n",
        ),
    ],
)
def test_a_changelog_keeps_both_entries_with_trunks_first(base, ours, theirs, expected):
    assert merge_texts(base, ours, theirs) == expected


@pytest.mark.parametrize(
    ("path", "heading"), [("a.md", "## 1.1"), ("a.txt", "1.1\n---"), ("a.adoc", "== 1.1")]
)
def test_an_entry_does_not_move_under_a_release_that_trunk_made(path, heading):
    with pytest.raises(UnresolvableError):
        merge_texts("Next\n- a\n", f"Next\n{heading}\n- a\n", "Next\n- b\n- a\n", path)


def render_package(*names, **versions):
    dependencies = dict.fromkeys(names, "1") | versions
    return json.dumps({"dependencies": dependencies, "scripts": {}}, indent=2) + "\n"


@pytest.mark.parametrize(
    ("base", "ours", "theirs", "expected"),
    [("m", "my", "mz", "myz"), ("m", "am", "mz", "amz"), ("", "a", "b", "ab")],
)
def test_a_json_comma_is_part_of_the_insertion(base, ours, theirs, expected):
    texts = [render_package(*names) for names in (base, ours, theirs)]
    assert merge_texts(*texts, path="package.json") == render_package(*expected)


def test_two_sides_may_fill_an_empty_toml_list():
    texts = ["d = []\ne = []\n", 'd = [\n  "a",\n]\ne = []\n', 'd = [\n  "b",\n]\ne = []\n']
    assert merge_texts(*texts, path="pyproject.toml") == 'd = [\n  "a",\n  "b",\n]\ne = []\n'


@pytest.mark.parametrize(
    ("path", "texts"),
    [
        ("a.json", [render_package("m"), render_package("m", z="1"), render_package("m", z="2")]),
        ("a.toml", ["[d]\n", '[d]\nz = "1"\n', '[d]\nz = "2"\n']),
    ],
)
def test_a_duplicate_key_is_a_conflict(path, texts):
    with pytest.raises(UnresolvableError):
        merge_texts(*texts, path=path)


@pytest.mark.parametrize(
    "texts",
    [
        ["[d]\na = 1\n", "[d]\na = 1\n\n[dev]\nx = 1\n", "[d]\na = 1\nb = 1\n"],
        ["[d]\na = 1\n", "[d]\na = 1\nb = 1\n", "[d]\na = 1\n\n[dev]\nb = 1\n"],
        ["[[d]]\n", "[[d]]\n[[d]]\nx = 1\n", "[[d]]\nb = 1\n"],
    ],
)
def test_an_entry_is_neither_moved_to_another_table_nor_dropped(texts):
    with pytest.raises(UnresolvableError):
        merge_texts(*texts, path="Cargo.toml")


def test_a_new_table_follows_trunks_new_entry():
    merged = merge_texts("[d]\n", "[d]\nb = 1\n", "[d]\n[dev]\nx = 1\n", path="Cargo.toml")
    assert merged == "[d]\nb = 1\n[dev]\nx = 1\n"
