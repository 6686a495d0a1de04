"""Every field that the release printed with `--json`, or logged, is still there."""

import json

import pytest

from tests.formats import scenarios
from tests.formats.released import list_field_paths, read_json_lines
from tests.landing.landing_fixture import LandingFixture

pytestmark = pytest.mark.slow


def assert_no_output_field_is_missing(outputs):
    """Compare `outputs`, which are (task name, JSON object) pairs, with the release's."""
    for task in dict(outputs):
        actual = list_field_paths([output for name, output in outputs if name == task])
        assert list_field_paths(read_json_lines(f"output/{task}.jsonl")) - actual == set(), task


def list_event_fields(path):
    """Return "EVENT.FIELD" for each field of each event in the JSON Lines file `path`."""
    return {f"{event['event']}.{field}" for event in read_json_lines(path) for field in event}


def test_landing_outputs_events_and_slot_metadata_keep_their_fields(sandbox):
    project = LandingFixture(sandbox)
    slot_metadata = []

    def read_slot_metadata():
        paths = project.repo.path.glob(".git/batten/slots/line/*.json")
        slot_metadata.extend(json.loads(path.read_text()) for path in paths)

    outputs = scenarios.run_landing_scenario(project, read_slot_metadata)
    outputs += scenarios.run_error_scenario(project)

    assert dict(outputs).keys() == {"land", "status", "stats", "preview", "doctor"}
    assert_no_output_field_is_missing(outputs)
    for name in ("journal.jsonl", "logbook.jsonl"):
        actual = list_event_fields(project.repo.path / ".git/batten" / name)
        assert list_event_fields(name) - actual == set()
    released_metadata = read_json_lines("records/slot_metadata.jsonl")
    assert list_field_paths(released_metadata) - list_field_paths(slot_metadata) == set()


def test_checks_output_keeps_its_fields(sandbox):
    assert_no_output_field_is_missing(scenarios.run_forge_scenario(LandingFixture(sandbox)))
