"""Early probes, stopped runs and guided searches. A test file has the name of its one test."""

from dataclasses import replace

import pytest

from batten_invoke.planner.evidence import find_test_ranges
from batten_invoke.planner.model import Change, PlannerInput, ProbeKind, Run, RunSpec
from batten_invoke.planner.scheduling import compute_plan
from tests.planner.checked_driver import FAILED, PASSED, FakeGate, create_changes, simulate_queue

IDS = "abcdefghijkl"
GATE_SECONDS = 100


def simulate_burst(gate, ids=IDS, score=0.6, **settings):
    """Land `ids`, each of which is related to the test that has its name in upper case."""
    changes = [Change(id, 0, related_tests={id.upper(): score}) for id in ids]
    defaults = {"gate_seconds": GATE_SECONDS, "test_seconds": dict.fromkeys(IDS.upper(), 0.5)}
    gate = replace(gate, seconds=GATE_SECONDS, probe_seconds=2)
    return simulate_queue(changes, gate, **defaults | settings)


def list_kinds(driver):
    return [run.spec.kind for run in driver.runs]


def test_burst_with_two_related_failures_takes_one_full_run():
    driver = simulate_burst(FakeGate({"D": ["d"], "J": ["j"]}))
    assert driver.get_ids("blamed") == {"d", "j"} and driver.full_run_count == 1
    assert driver.probe_count == 10 and list_kinds(driver).count(ProbeKind.REPEAT) == 4


def test_good_burst_takes_one_early_probe():
    assert list_kinds(simulate_burst(FakeGate())) == [ProbeKind.EARLY, None]


@pytest.mark.parametrize(
    "settings",
    [
        {"gate_seconds": 7},
        {"gate_seconds": None},
        {"recent_blames": (False,) * 100},
        {"probe_overhead": 12},
        {"ids": "a", "score": 0.1},
    ],
)
def test_no_probe_is_early_unless_it_is_expected_to_pay(settings):
    assert list_kinds(simulate_burst(FakeGate(), **settings)) == [None]


def test_early_probe_stays_within_its_share_of_the_gate():
    seconds = dict.fromkeys(IDS.upper(), 3)
    driver = simulate_burst(FakeGate(), test_seconds=seconds, recent_blames=(True,) * 9)
    assert len(driver.runs[0].spec.test_files) == 3


def test_test_that_fails_alone_on_trunk_costs_no_full_run():
    driver = simulate_burst(FakeGate(fails_only_in_probes="D"))
    assert len(driver.get_ids("landed")) == len(IDS) and driver.full_run_count == 1


@pytest.mark.parametrize(("causes", "kind"), [({}, "landed"), ({"D": ["d"]}, "blamed")])
def test_change_is_blamed_for_a_file_that_it_edits_only_if_a_full_run_fails(causes, kind):
    gate = FakeGate(causes, probe_causes={"D": ["d"]})
    driver = simulate_burst(gate, score=1)
    assert driver.outcomes["d"].kind == kind
    assert any(run.is_full and "d" in run.spec.changes for run in driver.runs)


def test_run_is_stopped_at_a_failure_that_it_reports_early():
    driver = simulate_burst(FakeGate({"X": ["d"]}, report_position=0.1))
    assert driver.get_ids("blamed") == {"d"} and driver.now < 1.5 * GATE_SECONDS


@pytest.mark.parametrize(("position", "blames"), [(0.99, ()), (0.5, (True, False) * 9)])
def test_run_continues_if_it_is_nearly_done_or_will_find_more(position, blames):
    driver = simulate_burst(FakeGate({"X": ["d"]}, report_position=position), recent_blames=blames)
    assert not any(run.is_interrupted for run in driver.runs)


def test_failure_that_the_gate_tolerates_stops_one_run_and_blames_nothing():
    gate = FakeGate(tolerated="X", report_position=0.1)
    driver = simulate_burst(gate)
    assert len(driver.get_ids("landed")) == len(IDS)
    assert sum(run.is_interrupted for run in driver.runs) == 1
    later_driver = simulate_burst(gate, flakes=driver.settings.flakes)
    assert not any(run.is_interrupted for run in later_driver.runs)


@pytest.mark.parametrize("parallel", [1, 2])
@pytest.mark.parametrize("ids", ["a", "ab"])
def test_tolerated_failure_followed_by_an_outage_blames_nothing(ids, parallel):
    for outage_start in range(10, 20):
        gate = FakeGate(tolerated="X", report_position=0.1, outage=(outage_start, 1e9))
        assert not simulate_burst(gate, ids, score=0, parallel=parallel).get_ids("blamed")


def test_baseline_run_must_follow_a_failure_that_was_not_stopped():
    stopped = Run(0, RunSpec(("a",)), 0, 1, FAILED, ("T",), was_stopped=True)
    baseline = Run(1, RunSpec((), ("T",)), 1, 2, PASSED)
    probes = [Run(n, RunSpec(("a",), ("T",)), n, n + 1, FAILED, ("T",)) for n in range(2, 9)]
    plan = compute_plan(PlannerInput(9, create_changes("a"), (stopped, baseline, *probes)))
    assert not plan.blame and plan.start == (baseline.spec,)


def test_wrong_guess_falls_back_to_bisection():
    driver = simulate_burst(FakeGate({"D": ["j"]}))
    assert driver.get_ids("blamed") == {"j"} and driver.full_run_count == 1


def test_guess_that_passes_alone_does_not_clear_a_change_that_fails_with_a_neighbour():
    driver = simulate_burst(FakeGate({"J": ["dj"]}))
    assert driver.get_ids("blamed") == {"j"} and driver.full_run_count == 1


def test_selected_file_has_failed_if_one_of_its_tests_has():
    runs = (
        Run(0, RunSpec(tuple("abcd")), 0, 1, FAILED, ("f.py",)),
        Run(1, RunSpec(tuple("ab"), ("f.py",)), 1, 2, FAILED, ("f.py::test",)),
    )
    [failure_range, _] = find_test_ranges(runs)[0]
    assert (failure_range.test_id, failure_range.changes) == ("f.py", ("a", "b"))


def test_suspects_that_break_the_same_test_do_not_share_its_failures():
    confirmations = [RunSpec((id,), ("T",)) for id in "ab"]
    shared_repeat = RunSpec(("a", "b"), ("T",), kind=ProbeKind.REPEAT)
    specs = [
        RunSpec(("a", "b")),
        *confirmations,
        RunSpec((), ("T",)),
        *confirmations,
        shared_repeat,
    ]
    runs = tuple(
        Run(number, spec, number, number + 1, *((FAILED, ("T",)) if spec.changes else (PASSED,)))
        for number, spec in enumerate(specs)
    )
    plan = compute_plan(PlannerInput(len(runs), create_changes("ab"), runs))
    assert [(len(spec.changes), spec.kind) for spec in plan.start] == [(1, ProbeKind.REPEAT)]
