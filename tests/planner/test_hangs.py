"""A change that hangs, or is merely slow, among changes whose gate usually takes one second."""

import pytest

from batten_invoke.planner.model import Change
from tests.planner.checked_driver import TIMEOUT, FakeGate, create_changes, simulate_queue

serial_and_parallel = pytest.mark.parametrize("parallel", [1, 2])


def simulate_hang(changes, *, gate_seconds=1, parallel=1, **faults):
    gate = FakeGate(seconds=1, **faults)
    settings = {"timeout": TIMEOUT, "gate_seconds": gate_seconds, "parallel": parallel}
    return simulate_queue(changes, gate, **settings)


def get_last_landing_time(driver):
    return max(driver.outcomes[id].time for id in driver.trunk)


@serial_and_parallel
@pytest.mark.parametrize("id", "abcdef")
def test_neighbours_of_a_hang_land_within_two_minutes_and_it_gets_one_timeout(id, parallel):
    driver = simulate_hang("abcdef", timeout_ids=id, parallel=parallel)
    assert len(driver.trunk) == 5 and get_last_landing_time(driver) < 70
    assert driver.get_ids("blamed") == {id} and TIMEOUT < driver.now < TIMEOUT + 70


@serial_and_parallel
@pytest.mark.parametrize("id", "abcdef")
def test_slow_change_lands_and_is_not_reported_as_flaky(id, parallel):
    driver = simulate_hang("abcdef", slow_ids=id, parallel=parallel)
    assert driver.trunk[5:] == (id,) and driver.now < 270 and not driver.settings.flakes


def test_slow_change_is_not_interrupted_while_nothing_waits():
    assert len(simulate_hang("a", slow_ids="a").runs) == 1


@serial_and_parallel
def test_arrivals_interrupt_the_long_run_of_a_suspect(parallel):
    changes = [*create_changes("ab"), Change("c", 600), Change("d", 610), Change("e", 1800)]
    driver = simulate_hang(changes, timeout_ids="a", parallel=parallel)
    assert all(driver.outcomes[c.id].time - c.arrival_time < 120 for c in changes[1:])
    assert driver.get_ids("blamed") == {"a"}


@serial_and_parallel
def test_busy_queue_does_not_starve_a_slow_change(parallel):
    changes = [Change("a", 0), *(Change(str(index), 5 * index) for index in range(200))]
    driver = simulate_hang(changes, slow_ids="a", parallel=parallel)
    assert len(driver.trunk) == 201 and driver.outcomes["a"].time < 700


def test_slow_machine_costs_two_provisional_timeouts_and_one_baseline_run():
    driver = simulate_hang("abcdef", slow_ids="*")
    assert len(driver.trunk) == 6 and driver.now == 2 * 20 + 2 * 200


def test_first_run_of_a_slow_gate_is_not_stopped():
    assert len(simulate_hang("abcdef", slow_ids="*", gate_seconds=None).runs) == 1


def test_hang_with_no_history_delays_the_neighbours_by_a_sixth_of_the_timeout():
    driver = simulate_hang("abcdef", timeout_ids="a", gate_seconds=None)
    assert len(driver.trunk) == 5 and get_last_landing_time(driver) < TIMEOUT / 6 + 50


def test_provisional_timeout_does_not_confirm_another_kind_of_failure():
    for call in range(1, 8):
        driver = simulate_hang("ab", slow_ids="a", reports="none", flaky_calls=(call,))
        assert len(driver.trunk) == 2


def test_slow_change_that_fixes_trunk_lands():
    driver = simulate_hang("ab", causes={"T": [""]}, fixes={"T": "a"}, slow_ids="a")
    assert driver.get_ids("landed") == {"a", "b"}
