import json
import subprocess
import sys

import pytest
from msgspec import field

from batten_invoke.events import Journal
from batten_invoke.serialization import Event


class Tick(Event, frozen=True, tag="tick"):
    index: int = field(name="number")


@pytest.fixture
def journal(tmp_path):
    return Journal(tmp_path / "journal.jsonl", 1000)


def list_indexes(journal):
    return [event.index for event in journal.decode_events(Tick)]


def test_typed_and_untyped_events_have_the_same_stored_form(journal):
    journal.append_event(Tick(7))
    journal.append_event("tick", number=7)
    typed, untyped = map(json.loads, journal.path.read_text().splitlines())
    assert list(typed) == list(untyped) == ["format", "event", "at", "number"]
    assert journal.decode_events(Tick) == [
        Tick(7, timestamp=typed["at"]),
        Tick(7, timestamp=untyped["at"]),
    ]
    assert 0 < typed["at"] <= untyped["at"]


def test_the_journal_is_bounded_and_keeps_the_newest_events_in_order(journal, tmp_path):
    for index in range(500):
        journal.append_event(Tick(index))
    indexes = list_indexes(journal)
    assert indexes == list(range(indexes[0], 500))
    assert 1000 < sum(path.stat().st_size for path in tmp_path.iterdir()) < 2200


def test_the_journal_rotates_after_a_writer_was_killed_before_rotating(journal, tmp_path):
    journal.path.write_text('{"format":1,"event":"tick","number":0}\n' * 30)
    for index in range(100):
        journal.append_event(Tick(index))
    assert sum(path.stat().st_size for path in tmp_path.iterdir()) < 2200


@pytest.mark.parametrize("ending", ["", "\n", "\0\0\0", 'ber":"text"}\n'])
def test_an_invalid_line_does_not_affect_the_next_event(journal, ending):
    journal.path.write_text('{"format":1,"event":"tick","num' + ending)
    journal.append_event(Tick(1))
    assert list_indexes(journal) == [1]


def test_untyped_events_do_not_import_msgspec(journal):
    script = (
        "import pathlib, sys; from batten_invoke.events import Journal\n"
        "journal = Journal(pathlib.Path(sys.argv[1])); journal.append_event('tick')\n"
        "assert journal.read_events('tick') and 'msgspec' not in sys.modules"
    )
    assert subprocess.run([sys.executable, "-c", script, journal.path]).returncode == 0
