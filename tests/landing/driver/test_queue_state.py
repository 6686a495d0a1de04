import pytest

from batten_invoke.config import Config
from batten_invoke.gate.runner import RunRequest, RunResult, Verdict
from batten_invoke.isolation.environment import SubmitterEnvironment
from batten_invoke.landing.driver.queue_state import EntryState, IllegalTransitionError, QueueState
from batten_invoke.landing.submission import Submission
from batten_invoke.planner.model import RunSpec


def add_ready_entries(state, *ids):
    """The first letter of each id names its environment."""
    for id in ids:
        environment = SubmitterEnvironment("", {}, (), id[0], "")
        state.add_entries([(Submission(id, id, id, "host", 0), environment)], now=0)
        state.mark_ready(id, changes_policy=False)
    state.set_admitted(True)
    return state


def start_run(state, number, *ids):
    request = RunRequest("run", "sha", (), (Config(),), state.entries[ids[0]].environment)
    state.start_run(number, RunSpec(ids), request, now=0)


def list_plannable_ids(state):
    return [entry.id for entry in state.list_plannable_entries()]


def test_an_illegal_transition_raises():
    state = add_ready_entries(QueueState(), "a1")
    state.set_state(["a1"], EntryState.DEFERRED)
    with pytest.raises(IllegalTransitionError):
        state.set_state(["a1"], EntryState.LANDING)


def test_a_run_finishes_only_once():
    state = add_ready_entries(QueueState(), "a1")
    start_run(state, 1, "a1")
    state.finish_run(1, RunResult(Verdict.FAILED), now=1)
    with pytest.raises(IllegalTransitionError):
        state.finish_run(1, RunResult(Verdict.PASSED), now=2)


def test_a_deferred_entry_is_validated_again_when_a_neighbour_leaves():
    state = add_ready_entries(QueueState(), "a1", "a2", "a3")
    state.set_state(["a2"], EntryState.DEFERRED)
    state.remove_entries(["a1"])
    assert [entry.state for entry in state.entries.values()] == [EntryState.NEW, EntryState.READY]


def test_a_busy_environment_does_not_starve_another():
    state = add_ready_entries(QueueState(), "a1", "b1", "a2")
    assert list_plannable_ids(state) == ["a1", "a2"]
    start_run(state, 1, "a1", "a2")
    state.remove_entries(["a1"])
    assert list_plannable_ids(add_ready_entries(state, "a3")) == ["a2"]
    state.remove_entries(["a2"])
    assert list_plannable_ids(state) == ["b1"]


def test_a_pass_is_obsolete_after_a_push_by_someone_else():
    state = add_ready_entries(QueueState(), "a1")
    start_run(state, 1, "a1")
    state.finish_run(1, RunResult(Verdict.PASSED), now=1)
    assert state.find_passed_run(("a1",))
    state.advance_trunk(None)
    assert state.find_passed_run(("a1",)) is None
    assert state.entries["a1"].restart_count == 1
