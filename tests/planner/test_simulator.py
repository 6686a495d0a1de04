"""The simulator's peer models behave as documented, and the planner meets its targets."""

import pytest

from benchmarks.models.driver import SimulatedDriver
from benchmarks.models.peers import HalvingPlanner, WindowPlanner
from benchmarks.models.workload import Workload, simulate_batten, simulate_window
from benchmarks.simulator import compute_entropy
from tests.planner.checked_driver import create_changes, create_failing_gate


def list_tested_trees(planner, **settings):
    """Return the tree of each run that `planner` starts for four changes, of which b is bad."""
    driver = SimulatedDriver(create_changes("abcd"), create_failing_gate("b"), planner, **settings)
    driver.run_to_completion()
    assert driver.trunk == tuple("acd") and driver.get_ids("blamed") == {"b"}
    return ["".join(run.tree) for run in driver.runs]


def test_halving_splits_a_failed_batch_down_to_one_change():
    assert list_tested_trees(HalvingPlanner()) == ["abcd", "ab", "a", "ab", "acd"]


def test_window_tests_every_change_and_retests_those_after_a_failure():
    expected = ["a", "ab", "abc", "abcd", "ac", "acd"]
    assert list_tested_trees(WindowPlanner(), parallel=4) == expected


@pytest.mark.slow
def test_backlog_without_test_ids_costs_close_to_the_entropy_bound():
    metrics = simulate_batten(Workload(0.05), seed_count=1)
    assert metrics.runs_per_change <= 1.3 * compute_entropy(0.05)


def test_probes_give_twice_the_throughput_of_a_window_in_half_the_test_time():
    workload = Workload(0.05, change_count=200, probe_cost=0.05, slot_count=4)
    batten, window = simulate_batten(workload, 1), simulate_window(workload, 1)
    assert batten.throughput >= 2 * window.throughput
    assert batten.test_time_per_change <= window.test_time_per_change / 2
