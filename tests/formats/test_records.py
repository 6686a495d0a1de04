"""Every record that the release stored still decodes, with no field or value lost."""

import ast
import inspect
import json
import shutil

import msgspec
import pytest

from batten_invoke.errors import UnsupportedFormatError
from batten_invoke.events import Journal
from batten_invoke.lease.wire_format import parse_lease, render_lease
from batten_invoke.serialization import decode_record, encode_record
from tests.formats.released import FIXTURES, RECORD_PACKAGES, find_record_class, read_json_lines

for_each_record_kind = pytest.mark.parametrize("kind", RECORD_PACKAGES)


def remove_new_fields(actual, released):
    """Return the JSON value `actual` without the fields that `released` lacks, at any depth."""
    if isinstance(actual, dict) and isinstance(released, dict):
        return {k: remove_new_fields(actual[k], released[k]) for k in released if k in actual}
    if isinstance(actual, list) and isinstance(released, list):
        return [remove_new_fields(*pair) for pair in zip(actual, released, strict=True)]
    return actual


def list_nested_classes(type_info):
    """Return the record classes in the msgspec type description `type_info`, at any depth."""
    if isinstance(type_info, tuple):
        return {cls for item in type_info for cls in list_nested_classes(item)}
    if not isinstance(type_info, msgspec.inspect.Type | msgspec.inspect.Field):
        return set()
    nested = list_nested_classes(msgspec.structs.astuple(type_info))
    return nested | {type_info.cls} if hasattr(type_info, "fields") else nested


def list_implicitly_named_fields(cls):
    """Return the fields of `cls` that are declared without `field(name=...)`."""
    (definition,) = ast.parse(inspect.getsource(cls)).body
    return [
        f"{cls.__name__}.{statement.target.id}"
        for statement in definition.body
        if isinstance(statement, ast.AnnAssign)
        if "name" not in [keyword.arg for keyword in getattr(statement.value, "keywords", ())]
    ]


def test_every_record_fixture_is_tested():
    kinds = {path.stem for path in FIXTURES.glob("records/*")}
    assert kinds == {*RECORD_PACKAGES, "slot_metadata", "host_upload"}


@for_each_record_kind
def test_round_trip_preserves_every_field_and_value(kind):
    for released in read_json_lines(f"records/{kind}.jsonl"):
        record = decode_record(find_record_class(kind), json.dumps(released).encode(), kind)
        assert remove_new_fields(json.loads(encode_record(record)), released) == released


@for_each_record_kind
def test_later_format_is_rejected(kind):
    record = read_json_lines(f"records/{kind}.jsonl")[0] | {"format": 2}
    with pytest.raises(UnsupportedFormatError):
        decode_record(find_record_class(kind), json.dumps(record).encode(), kind)


@for_each_record_kind
def test_every_stored_field_has_an_explicit_name(kind):
    classes = list_nested_classes(msgspec.inspect.type_info(find_record_class(kind)))
    assert classes
    assert [name for cls in classes for name in list_implicitly_named_fields(cls)] == []


def test_lease_round_trip_preserves_every_line():
    for text in (FIXTURES / "leases.txt").read_text().strip().split("\n\n"):
        rendered = render_lease(parse_lease(f"{text}\n".encode()))
        assert set(text.splitlines()) <= set(rendered.splitlines())


@pytest.mark.parametrize("name", ["journal.jsonl", "logbook.jsonl"])
def test_every_event_is_read_and_a_later_format_is_skipped(name, tmp_path):
    released = read_json_lines(name)
    with shutil.copyfile(FIXTURES / name, tmp_path / name).open("a") as file:
        print(json.dumps(released[0] | {"format": 2}, separators=(",", ":")), file=file)

    assert Journal(tmp_path / name).read_events(*{e["event"] for e in released}) == released
