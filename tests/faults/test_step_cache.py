"""Promise 1 with cached steps, as the independent checker sees it."""

import pytest

from tests.faults.checker import find_violations, read_runs
from tests.faults.fleet_fixture import FleetFixture

pytestmark = pytest.mark.slow


def test_a_crash_in_a_cache_commit_loses_only_that_pass_and_the_checker_needs_each_step(sandbox):
    fleet = FleetFixture(sandbox).create_repositories(
        lock={"ttl": 6, "heartbeat": 1}, with_steps=True
    )
    (host,) = fleet.hosts
    host.arm_fault("crash", "before 2 commit *")

    outcomes = [host.land_change(host.create_change(name)) for name in ("c0", "c1")]
    fleet.wait_for_drivers()

    assert outcomes == ["landed", "landed"]
    assert len(host.read_lines("triggered")) == 1
    assert [run.step for run in read_runs(fleet)] == ["singles", "pairs", "pairs"]
    assert find_violations(fleet) == []
    # If c1 had been an input of a step, its landing would have needed another run.
    fleet.step_paths = {**fleet.step_paths, "pairs": ["second", "good-*"]}
    assert f"check_trunk: {fleet.trunk_sha} had no passed full run of pairs" in find_violations(
        fleet
    )
