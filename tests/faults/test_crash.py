"""Kill the driver at each of its effects in turn. The next `inv land` must recover without repair.

A landing first runs with no fault, to list its effects. `CRASH_POINTS=all` then tries every point,
a number tries that many in each scenario, and anything else is a pattern for the points' names.
"""

import os
import random
import shutil
from collections import Counter
from fnmatch import fnmatchcase
from typing import NamedTuple

import pytest

from tests.faults.checker import find_violations
from tests.faults.fleet_fixture import FleetFixture
from tests.sandbox import Sandbox, wait_until

POINTS = os.environ.get("CRASH_POINTS", "3")
pytestmark = pytest.mark.slow
SEED = os.environ.get("CRASH_SEED", "0")
INTERRUPTIBLE_EFFECTS = ("git push", "run gate", "run teardown", "run regenerate")


class Scenario(NamedTuple):
    mode: str
    branch: str  # Good, bad, or "dep", which needs both kinds of [[conflict]] rule.
    author: str  # Waits throughout, returns to land again, to withdraw, or "names" with --branch.
    fault: str = "kill"  # Or "full": the disk fills there, and stays full until the driver exits.


SCENARIOS = [
    Scenario(mode, *rest)
    for mode in ("remote", "local")
    for rest in [
        *((branch, author) for branch in ("good", "bad") for author in ("waits", "returns")),
        ("good", "withdraws"),
        ("good", "waits", "full"),
    ]
] + [
    Scenario("remote", "dep", "waits"),
    Scenario("local", "dep", "names"),
    Scenario("remote", "dep", "waits", "full"),
]


def list_points(effects, fault):
    """Just before one effect is just after the one before it, and the last is the exit.

    A command that outlives the driver adds two: it continues at once, or after the recovery.
    """
    occurrences = Counter()
    for label in effects:
        occurrences[label] += 1
        faults = ["before"]
        faults += ["during"] if label.startswith(INTERRUPTIBLE_EFFECTS) else []
        faults += ["late"] if label.startswith("git push") else []
        for each in faults if fault == "kill" else [fault]:
            yield f"{each} {occurrences[label]} {label}"


def select_points(all_points, scenario):
    if POINTS.isdigit():
        return random.Random(f"{SEED} {scenario}").sample(sorted(all_points), int(POINTS))
    return [point for point in all_points if POINTS == "all" or fnmatchcase(point, POINTS)]


def run_scenario(sandbox, scenario, point):
    fleet = FleetFixture(sandbox, remote=scenario.mode == "remote").create_repositories()
    host = fleet.hosts[0]
    change = host.create_change(
        "x", f"{scenario.branch}-x", start=fleet.root_sha, empty_commit=True
    )
    change.lands_by_name = scenario.author == "names"
    if point:
        host.arm_fault("crash", point)
    host.land_change(change, *([] if scenario.author == "waits" else ["--no-wait"]))
    fleet.wait_for_drivers()
    effects, was_triggered = host.read_lines("effects"), not host.disarm_fault("crash")
    host.disarm_fault("full")

    options = ["--withdraw"] if scenario.author == "withdraws" else []
    is_decided = change.reports[-1].json["outcome"] in ("landed", "blamed")
    if scenario.fault == "kill" and scenario.author == "waits":
        assert is_decided, change.reports[-1].stderr
    if not is_decided:
        host.land_change(change, *options)
        fleet.wait_for_drivers()
    host.arm_fault("deliver")
    wait_until(lambda: not host.list_processes("push"), "a late push to arrive")
    # If the driver died after its last outcome, nothing has started another yet.
    if point and (is_decided or point.startswith("late")):
        host.land_nothing()
        fleet.wait_for_drivers()
    return effects, was_triggered, find_violations(fleet)


@pytest.mark.timeout(0 if POINTS != "3" else 600)
@pytest.mark.parametrize("scenario", SCENARIOS, ids="-".join)
def test_the_next_land_recovers_from_a_fault_at_any_effect(sandbox, scenario):
    effects, _, violations = run_scenario(sandbox, scenario, None)
    assert violations == []
    failures, missed = [], []
    sample = select_points(list(list_points(effects, scenario.fault)), scenario)
    for point in sample:
        point_sandbox = Sandbox(sandbox.make_unique_path("point"), sandbox.home)
        point_sandbox.path.mkdir()
        try:
            _, was_triggered, violations = run_scenario(point_sandbox, scenario, point)
        except AssertionError as error:
            was_triggered, violations = True, [str(error)]
        point_sandbox.kill_processes()
        missed += [] if was_triggered else [point]
        failures += [f"{point} ({point_sandbox.path}): {each}" for each in violations]
        if not violations:
            shutil.rmtree(point_sandbox.path)
    print(f"\n{'-'.join(scenario)}: {len(sample) - len(missed)} points triggered, missed: {missed}")
    assert not failures, "\n".join(failures)
