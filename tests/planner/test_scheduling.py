"""Example queues and their cost in runs. `simulate_queue` checks the invariants of every plan."""

from dataclasses import replace
from itertools import combinations
from random import Random
from string import ascii_letters

import pytest

from batten_invoke.gate.runner import RunResult
from batten_invoke.planner.batching import sort_queue
from batten_invoke.planner.evidence import MAX_PROBE_TESTS, MAX_RUN_HISTORY, restate_runs
from batten_invoke.planner.model import Change, Plan, PlannerInput, Run, RunSpec
from batten_invoke.planner.scheduling import compute_plan
from benchmarks.models.driver import SimulatedDriver
from tests.planner.checked_driver import (
    FAILED,
    NO_VERDICT,
    PASSED,
    CheckedDriver,
    FakeGate,
    create_changes,
    create_failing_gate,
    simulate_queue,
)

TWELVE_IDS = ascii_letters[:12]
with_and_without_test_ids = pytest.mark.parametrize("reports", ["all", "none"])
serial_and_parallel = pytest.mark.parametrize("parallel", [1, 4])


def format_runs(driver):
    """Return the change ids of each run of `driver`, with a "?" prefix for a probe."""
    specs = [run.spec for run in driver.runs]
    return ["?" * bool(spec.selected_test_ids) + "".join(spec.changes) for spec in specs]


def create_run(number, ids, verdict, test_ids="", failures=""):
    """Return a finished run that took from time `number` to `number` + 1."""
    spec = RunSpec(tuple(ids), tuple(test_ids))
    return Run(number, spec, number, number + 1, verdict, tuple(failures))


def assert_next_run(runs, expected_spec):
    """Assert that after `runs`, the plan for the queued change "a" only starts `expected_spec`."""
    assert compute_plan(PlannerInput(5, create_changes("a"), runs)) == Plan(start=(expected_spec,))


# Cost in runs


@serial_and_parallel
def test_twelve_good_changes_cost_one_run(parallel):
    assert format_runs(simulate_queue(TWELVE_IDS, FakeGate(), parallel=parallel)) == [TWELVE_IDS]


def test_single_change_is_not_delayed():
    driver = simulate_queue("a", FakeGate())
    assert (format_runs(driver), driver.outcomes["a"].time) == (["a"], 10)


@pytest.mark.slow
def test_two_bad_changes_in_twelve_cost_two_full_runs_and_at_most_nineteen_probes():
    for bad_ids in combinations(TWELVE_IDS, 2):
        driver = simulate_queue(TWELVE_IDS, create_failing_gate(bad_ids))
        assert driver.get_ids("blamed") == set(bad_ids)
        assert driver.full_run_count == 2 and driver.probe_count <= 19


@pytest.mark.slow
def test_changes_that_break_the_same_test_cost_a_small_batch_one_more_full_run():
    for bad_ids in combinations(TWELVE_IDS, 3):
        driver = simulate_queue(TWELVE_IDS, FakeGate({"test": list(bad_ids)}))
        assert driver.get_ids("blamed") == set(bad_ids) and driver.full_run_count == 3


@pytest.mark.parametrize("seed", range(20))
def test_three_bad_changes_in_twenty_four_cost_two_full_runs_whichever_tests_they_break(seed):
    bad_ids = Random(seed).sample(ascii_letters[:24], 3)
    for gate in create_failing_gate(bad_ids), FakeGate({"test": bad_ids}):
        driver = simulate_queue(ascii_letters[:24], gate)
        assert driver.get_ids("blamed") == set(bad_ids) and driver.full_run_count == 2


@pytest.mark.slow
def test_two_bad_changes_in_forty_eight_cost_at_most_eighteen_runs_without_test_ids():
    for bad_ids in list(combinations(ascii_letters[:48], 2))[::11]:
        driver = simulate_queue(ascii_letters[:48], create_failing_gate(bad_ids, reports="none"))
        assert driver.get_ids("blamed") == set(bad_ids) and len(driver.runs) <= 18


def test_without_test_ids_a_batch_is_sized_to_fail_half_of_the_time():
    queue, one_in_ten = create_changes(ascii_letters), (True, *[False] * 9) * 50
    inputs = PlannerInput(0, queue, (), recent_blames=one_in_ten, gate_names_failures=False)
    assert len(compute_plan(inputs).start[0].changes) == 7
    inputs = replace(inputs, gate_names_failures=True)
    assert len(compute_plan(inputs).start[0].changes) == len(queue)


@with_and_without_test_ids
def test_without_retries_a_failure_costs_one_run_and_one_baseline_run(reports):
    driver = simulate_queue("ab", create_failing_gate("a", reports=reports), batch=1, retries=0)
    assert format_runs(driver) == ["a", "", "b"] and driver.get_ids("blamed") == {"a"}


def test_probe_size_is_bounded_when_thousands_of_tests_fail():
    driver = simulate_queue("abc", FakeGate({f"test_{index}": ["b"] for index in range(3000)}))
    assert driver.get_ids("blamed") == {"b"} and driver.full_run_count == 2
    assert max(len(run.spec.selected_test_ids) for run in driver.runs) <= MAX_PROBE_TESTS


# Blame


@pytest.mark.parametrize(("retries", "expected"), [(1, ["a", "", "a"]), (2, ["a", "", "a", "a"])])
def test_failure_must_repeat_after_a_passing_baseline_run(retries, expected):
    driver = simulate_queue("a", create_failing_gate("a", reports="none"), retries=retries)
    assert format_runs(driver) == expected


def test_probes_confirm_a_reported_failure():
    assert format_runs(simulate_queue("a", create_failing_gate("a"))) == ["a", "?", *["?a"] * 5]


def test_passed_probe_lands_nothing():
    runs = create_run(0, "a", FAILED, failures="T"), create_run(1, "a", PASSED, test_ids="T")
    assert_next_run(runs, RunSpec(("a",)))


def test_passed_run_on_an_old_trunk_lands_nothing():
    assert_next_run(restate_runs((create_run(0, "a", PASSED),), None), RunSpec(("a",)))


def test_baseline_run_from_before_the_failure_does_not_count():
    runs = create_run(0, "", PASSED), create_run(1, "a", FAILED), create_run(2, "a", FAILED)
    assert_next_run(runs, RunSpec(()))


@pytest.mark.parametrize(
    ("fields", "expected_ids"),
    [({}, ("a",)), ({"is_partial": True}, ()), ({"needs_rebase": True}, ())],
)
def test_run_that_landed_is_a_baseline_only_if_it_ran_the_whole_gate(fields, expected_ids):
    runs = create_run(0, "a", FAILED), replace(create_run(1, "b", PASSED), **fields)
    assert_next_run(restate_runs(runs, ("b",)), RunSpec(expected_ids))


def test_run_that_landed_is_no_baseline_for_one_test():
    runs = create_run(0, "a", FAILED, failures="T"), create_run(1, "b", PASSED, test_ids="T")
    runs += (create_run(2, "b", PASSED),)
    assert_next_run(restate_runs(runs, ("b",)), RunSpec((), ("T",)))


def test_failures_from_before_the_machine_recovered_do_not_blame():
    runs = create_run(0, "a", FAILED), create_run(1, "a", FAILED), create_run(2, "", PASSED)
    assert_next_run(runs, RunSpec(("a",)))


@with_and_without_test_ids
def test_second_of_two_changes_that_fail_only_together_is_blamed(reports):
    for first, second in combinations("abcdef", 2):
        driver = simulate_queue("abcdef", FakeGate({"test": [first + second]}, reports=reports))
        assert driver.get_ids("blamed") == {second} and len(driver.trunk) == 5
        assert reports == "none" or driver.full_run_count == 2


@with_and_without_test_ids
@pytest.mark.slow
def test_outage_at_any_time_gets_no_good_change_blamed(reports):
    for start in range(70):
        for end in start + 12, start + 25, 1e9:
            gate = create_failing_gate("e", reports=reports, outage=(start, end))
            assert simulate_queue("abcdef", gate).get_ids("blamed") <= {"e"}


@pytest.mark.parametrize(
    "fault",
    [
        {"reports": "first"},
        {"fails_only_in_full_runs": "TU"},
        {"fails_only_in_probes": "TU"},
        {"probe_result": RunResult(FAILED, seconds=1)},
        {"probe_result": RunResult(NO_VERDICT, seconds=1)},
        {"probe_result": RunResult(FAILED, failures=("another test",), seconds=1)},
    ],
)
def test_unreliable_probes_cost_runs_but_change_no_outcome(fault):
    driver = simulate_queue(TWELVE_IDS, FakeGate({"T": ["i"], "U": ["d"]}, **fault))
    assert driver.get_ids("blamed") == {"d", "i"} and len(driver.trunk) == 10
    assert driver.full_run_count <= 22


def test_failed_probe_confirms_nothing_until_the_test_has_passed_in_isolation():
    runs = (
        create_run(0, "a", FAILED, failures="T"),
        create_run(1, "", PASSED),
        create_run(2, "a", FAILED, test_ids="T", failures="T"),
    )
    assert_next_run(runs, RunSpec((), ("T",)))


# Flaky runs


@pytest.mark.parametrize(
    ("reports", "max_full_runs", "test_ids"), [("all", 2, ("flaky",)), ("none", 6, ())]
)
def test_flaky_run_is_retried_and_reported(reports, max_full_runs, test_ids):
    driver = simulate_queue(TWELVE_IDS, FakeGate(reports=reports, flaky_calls=(1,)))
    assert len(driver.trunk) == 12
    assert driver.full_run_count <= max_full_runs and driver.probe_count <= 2
    assert driver.settings.flakes == (test_ids,)


def test_failure_that_a_later_change_fixes_is_not_flaky():
    gate = FakeGate({"T": ["a"]}, fixes={"T": "b"}, reports="none")
    assert simulate_queue([Change("a", 0), Change("b", 5)], gate).settings.flakes == ()


def test_flaky_gate_needs_one_more_failure_to_blame():
    gate = FakeGate(reports="none", flaky_calls=(1, 4, 6))
    driver = simulate_queue([Change("a", 0), Change("b", 25)], gate)
    assert format_runs(driver) == ["a", "", "a", "b", "", "b", "b"] and driver.trunk == ("a", "b")


@pytest.mark.parametrize(("reports", "retry_count"), [("all", 3), ("none", 2)])
def test_recently_flaky_test_needs_more_failures_to_blame(reports, retry_count):
    def count_failures(flakes):
        gate = create_failing_gate("a", reports=reports, probe_seconds=100)
        driver = simulate_queue("a", gate, flakes=flakes)
        assert driver.get_ids("blamed") == {"a"}
        return sum(run.spec.changes == ("a",) for run in driver.runs)

    assert (count_failures(()), count_failures((("test_a",),))) == (2, 1 + retry_count)


@pytest.mark.parametrize(
    ("gate_seconds", "probe_seconds", "probe_count"), [(10, 30, 5), (600, 150, 5), (600, 200, 1)]
)
def test_only_a_cheap_probe_is_repeated(gate_seconds, probe_seconds, probe_count):
    gate = create_failing_gate("a", seconds=gate_seconds, probe_seconds=probe_seconds)
    assert format_runs(simulate_queue("a", gate)).count("?a") == probe_count


def compute_blame_probability(ids, flake_rate, flaky_calls=(), call_count=0):
    """Return the exact probability of any blame, given the first `call_count` runs' results.

    A branch that is less likely than 1e-6 counts as a blame, so this is an upper bound.
    """
    weight = flake_rate ** len(flaky_calls) * (1 - flake_rate) ** (call_count - len(flaky_calls))
    if weight < 1e-6:
        return weight
    gate = FakeGate(flaky_calls=flaky_calls)
    driver = SimulatedDriver(create_changes(ids), gate).run_to_completion()
    if gate.call_count <= call_count:
        return weight * bool(driver.get_ids("blamed"))
    branches = flaky_calls, (*flaky_calls, call_count + 1)
    return sum(compute_blame_probability(ids, flake_rate, b, call_count + 1) for b in branches)


@pytest.mark.slow
def test_test_that_fails_three_times_in_ten_is_blamed_less_than_once_in_500():
    assert 0 < compute_blame_probability("a", 0.3) < 1 / 500


def test_failures_of_a_batch_count_once_toward_blame():
    driver = simulate_queue("abcdefgh", create_failing_gate("h"))
    assert format_runs(driver).count("?h") == 5


def test_failure_that_only_full_runs_show_takes_six_of_them_to_blame():
    driver = simulate_queue("a", FakeGate({"T": ["a"]}, fails_only_in_full_runs="T"))
    assert driver.get_ids("blamed") == {"a"} and format_runs(driver).count("a") == 6


@pytest.mark.parametrize("flaky_calls", [(1,), (1, 2), (1, 3), (1, 3, 4)])
@pytest.mark.parametrize(("ids", "adding_id"), [("a", "a"), ("abcd", "d"), ("abcd", "b")])
def test_change_that_adds_a_flaky_test_does_not_land(ids, adding_id, flaky_calls):
    gate = FakeGate(flaky_calls=flaky_calls, added_tests={"flaky": adding_id})
    driver = simulate_queue(ids, gate)
    assert driver.get_ids("blamed") == {adding_id} and len(driver.trunk) == len(ids) - 1


@pytest.mark.parametrize("fault", ["", "T"])
def test_neighbour_that_breaks_an_added_test_is_blamed_instead(fault):
    gate = FakeGate({"T": ["ac"]}, added_tests={"T": "a"}, fails_only_in_full_runs=fault)
    assert simulate_queue("abc", gate).get_ids("blamed") == {"c"}


def test_killed_run_needs_one_more_failure_to_blame():
    runs = create_run(0, "a", FAILED), create_run(1, "", PASSED), create_run(2, "a", FAILED)
    assert compute_plan(PlannerInput(5, create_changes("a"), runs)).blame
    assert_next_run((replace(runs[0], killed=True), *runs[1:]), RunSpec(("a",)))


# A failing trunk, and no verdict


@serial_and_parallel
@pytest.mark.parametrize(
    "gate",
    [
        FakeGate({"T": [""]}),
        FakeGate({"T": [""]}, reports="none"),
        FakeGate(outage=(0, 1e9), outage_verdict=NO_VERDICT),
    ],
)
@pytest.mark.parametrize("ids", ["a", TWELVE_IDS])
def test_failing_trunk_gives_every_change_no_verdict_within_four_runs(ids, gate, parallel):
    driver = simulate_queue(ids, gate, parallel=parallel)
    assert driver.get_ids("no-verdict") == set(ids) and len(driver.runs) <= 4
    assert {outcome.run.spec for outcome in driver.outcomes.values()} == {RunSpec(())}


@pytest.mark.parametrize(("fixes", "kind"), [({}, "no-verdict"), ({"T": "l"}, "landed")])
def test_failing_trunk_is_decided_in_four_runs_despite_a_small_batch_size(fixes, kind):
    gate = FakeGate({"T": [""]}, fixes, reports="none")
    history = {"gate_names_failures": False, "recent_blames": (True, False) * 5}
    driver = simulate_queue(TWELVE_IDS, gate, **history)
    assert driver.get_ids(kind) == set(TWELVE_IDS) and len(driver.runs) == 4


def test_fix_for_trunk_lands_although_its_batch_has_a_bad_change():
    driver = simulate_queue(TWELVE_IDS, FakeGate({"T": [""], "U": ["c"]}, fixes={"T": "h"}))
    assert driver.get_ids("blamed") == {"c"} and len(driver.trunk) == 11


def test_fix_for_trunk_lands_with_a_batch_size_of_one():
    driver = simulate_queue("abcd", FakeGate({"T": [""]}, fixes={"T": "c"}), batch=1, retries=0)
    assert driver.trunk == ("c", "d") and driver.get_ids("no-verdict") == {"a", "b"}


@pytest.mark.parametrize(
    ("reports", "known", "expected"), [("all", ("T",), ["a", "?"]), ("none", (), ["a", ""])]
)
def test_known_failure_of_trunk_is_rechecked_with_one_run(reports, known, expected):
    driver = simulate_queue("a", FakeGate({"T": [""]}, reports=reports), known_trunk_failure=known)
    assert format_runs(driver) == expected and driver.get_ids("no-verdict") == {"a"}


@pytest.mark.parametrize(
    ("gate", "kind"),
    [(FakeGate({"T": [""]}, fixes={"T": "a"}), "landed"), (FakeGate({"T": ["a"]}), "blamed")],
)
def test_known_failure_of_trunk_decides_nothing_by_itself(gate, kind):
    assert simulate_queue("a", gate, known_trunk_failure=("T",)).get_ids(kind) == {"a"}


def test_trunk_is_rerun_when_it_and_the_change_fail_different_tests():
    runs = create_run(0, "a", FAILED, failures="U"), create_run(1, "", FAILED, failures="T")
    assert_next_run(runs, RunSpec(()))


@pytest.mark.parametrize(
    ("fault", "kind"), [("no_verdict_ids", "no-verdict"), ("timeout_ids", "blamed")]
)
def test_change_that_aborts_the_gate_does_not_affect_other_outcomes(fault, kind):
    for id in TWELVE_IDS:
        driver = simulate_queue(TWELVE_IDS, FakeGate(**{fault: id}))
        assert driver.get_ids(kind) == {id} and len(driver.trunk) == 11
        assert driver.outcomes[id].run.spec == RunSpec((id,))


def test_transient_outage_costs_one_more_run():
    driver = simulate_queue(TWELVE_IDS, FakeGate(outage=(0, 1), outage_verdict=NO_VERDICT))
    assert format_runs(driver) == [TWELVE_IDS, TWELVE_IDS]


# Queue order


def test_priority_moves_a_change_and_its_ancestors_to_the_front():
    queue = Change("a", 0), Change("b", 1), Change("c", 2, "b", priority=True), Change("d", 3)
    assert [change.id for change in sort_queue(queue)] == list("bcad")


def test_change_of_policy_is_tested_alone_and_in_queue_order():
    changes = [Change(id, 0, changes_policy=id == "c") for id in "abcde"]
    assert format_runs(simulate_queue(changes, FakeGate(), parallel=4)) == ["ab", "c", "de"]


def test_descendants_of_a_suspect_are_excluded_with_it():
    changes = [Change("a", 0), Change("b", 0, "a"), Change("c", 0)]
    outcomes = simulate_queue(changes, create_failing_gate("a")).outcomes
    assert [outcomes[id].kind for id in "abc"] == ["blamed", "refused", "landed"]


def test_withdrawal_cancels_the_run_that_includes_the_change():
    driver = CheckedDriver("abc", FakeGate())
    driver.process_next_event()
    driver.withdraw_change("b")
    assert format_runs(driver.run_to_completion()) == ["abc", "ac"] and driver.runs[0].is_cancelled


# Batching of arrivals


@serial_and_parallel
@pytest.mark.parametrize("gate_seconds", [None, 10])
@pytest.mark.parametrize(("lookahead_seconds", "max_runs"), [(0.5, 1), (0, 5)])
def test_burst_shares_a_run(gate_seconds, lookahead_seconds, max_runs, parallel):
    changes = [Change(id, index / 10) for index, id in enumerate(TWELVE_IDS)]
    settings = {"lookahead_seconds": lookahead_seconds, "gate_seconds": gate_seconds}
    driver = simulate_queue(changes, FakeGate(), parallel=parallel, **settings)
    assert len(driver.runs) <= min(max_runs, parallel + 1) and driver.now < 12


@pytest.mark.parametrize("lookahead_seconds", [0, 5])
@pytest.mark.parametrize("interval", [0.3, 0.7])
def test_continuous_arrivals_starve_no_change(lookahead_seconds, interval):
    changes = [Change(str(index), index * interval) for index in range(100)]
    outcomes = simulate_queue(changes, FakeGate(), lookahead_seconds=lookahead_seconds).outcomes
    assert outcomes["0"].time <= 13
    assert max(outcomes[change.id].time - change.arrival_time for change in changes) <= 23


def test_run_is_not_restarted_after_the_batching_delay():
    assert format_runs(simulate_queue([Change("a", 0), Change("b", 4)], FakeGate())) == ["a", "b"]


# Parallel runs


def test_next_batch_is_tested_on_top_of_the_active_one():
    driver = simulate_queue("abcd", FakeGate(), batch=2, parallel=2)
    assert format_runs(driver) == ["ab", "abcd"] and driver.now == 10


def test_run_on_top_of_a_failed_one_is_cancelled():
    driver = simulate_queue([Change("a", 0), Change("b", 5)], create_failing_gate("a"), parallel=2)
    assert format_runs(driver)[1] == "ab" and driver.runs[1].is_cancelled
    assert driver.trunk == ("b",)


@with_and_without_test_ids
def test_bisection_uses_several_slots(reports):
    serial, parallel = (
        simulate_queue(ascii_letters, create_failing_gate("Q", reports=reports), parallel=count)
        for count in (1, 4)
    )
    assert parallel.outcomes["Q"].time < serial.outcomes["Q"].time


@with_and_without_test_ids
def test_landings_on_a_busy_queue_do_not_starve_a_confirmation(reports):
    changes = [Change("a", 0), *(Change(str(index), 3 * index + 3) for index in range(100))]
    driver = simulate_queue(changes, create_failing_gate("a", reports=reports), parallel=4)
    assert driver.outcomes["a"].time < 60


# After a landing


def test_runs_are_restated_relative_to_the_new_trunk():
    runs = create_run(0, "abc", FAILED), create_run(1, "ac", FAILED), create_run(2, "ab", PASSED)
    restated = [(run.spec.changes, run.stale) for run in restate_runs(runs, ("a", "b"))]
    assert restated == [(("c",), False), (("c",), True), ((), False)]


def test_history_is_bounded_but_keeps_active_runs():
    finished_runs = (create_run(number, "a", FAILED) for number in range(1, 2000))
    restated = restate_runs((Run(0, RunSpec(("z",)), 0), *finished_runs), ("b",))
    assert len(restated) == MAX_RUN_HISTORY + 1 and restated[0].number == 0
