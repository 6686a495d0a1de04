"""A crash sweep and a short soak through the real Gitea.

`CRASH_POINTS` and `CRASH_SEED` select the crash points, as in tests/faults/test_crash.py.
"""

import os
import random
import re
from fnmatch import fnmatchcase

import pytest

from tests.faults.soak import TrunkSoak
from tests.faults.test_crash import list_points
from tests.forge.gitea_fixture import long_test
from tests.forge.gitea_fleet import GiteaFleet
from tests.sandbox import Sandbox, wait_until

pytestmark = pytest.mark.slow

POINTS = os.environ.get("CRASH_POINTS", "1")
SEED = os.environ.get("CRASH_SEED", "0")
# The effects on the forge and on its cleanup records. tests/faults covers the local ones.
FORGE_POINT = re.compile(r"(before|late) \d+ (api |git push |\w+ forge/)")


@pytest.fixture(autouse=True)
def token(gitea_server, monkeypatch):
    monkeypatch.setenv("GITEA_TOKEN", gitea_server.tokens["lander"])


def land_with_crash(parent_sandbox, server, via, point):
    """Land a change, killing the driver at `point`. Return the effects and the violations."""
    sandbox = Sandbox(parent_sandbox.make_unique_path("point"), parent_sandbox.home)
    sandbox.path.mkdir()
    fleet = GiteaFleet(sandbox, server)
    with fleet.gitea.resources:
        (host,) = fleet.create_repositories(via).hosts
        change = host.create_change("x", start=fleet.root_sha, empty_commit=True)
        if point:
            host.arm_fault("crash", point)
        outcome = host.land_change(change)
        fleet.wait_for_drivers()
        effects, is_missed = host.read_lines("effects"), host.disarm_fault("crash")
        host.arm_fault("deliver")
        wait_until(lambda: not host.list_processes("push"), "a late push to arrive")
        if point:  # A driver that died after its last outcome has had no successor yet.
            host.land_nothing()
            fleet.wait_for_drivers()
        violations = fleet.find_violations()
        if outcome != "landed":
            violations.append(change.reports[-1].stderr)
    print(f"{via}, {point}: {'missed' if is_missed else violations}", flush=True)
    return effects, violations


@pytest.mark.timeout(300 if POINTS == "1" else 0)
@pytest.mark.parametrize("via", ["pull-request", "try-branch"])
def test_a_landing_recovers_from_a_crash_at_any_effect(sandbox, gitea_server, via):
    effects, violations = land_with_crash(sandbox, gitea_server, via, None)
    assert violations == []
    points = [point for point in list_points(effects, "kill") if FORGE_POINT.match(point)]
    print(f"{via}: {len(points)} points", flush=True)
    assert any(" api " in point for point in points)
    if POINTS.isdigit():
        points = random.Random(f"{SEED} {via}").sample(points, int(POINTS))
    elif POINTS != "all":
        points = [point for point in points if fnmatchcase(point, POINTS)]

    results = {point: land_with_crash(sandbox, gitea_server, via, point)[1] for point in points}

    assert {point: violations for point, violations in results.items() if violations} == {}


@long_test
@pytest.mark.timeout(1500)
def test_the_promises_hold_during_a_soak_through_try_branches(sandbox, gitea_server):
    fleet = GiteaFleet(sandbox, gitea_server, host_count=2)
    with fleet.gitea.resources:
        fleet.create_repositories("try-branch", {"ttl": 20, "heartbeat": 5}, share=True, parallel=2)
        soak = TrunkSoak(fleet, f"gitea {SEED}")
        # These need [[conflict]] rules, or a branch that was verified beforehand.
        soak.scenarios = [name for name in soak.scenarios if name not in ("resolved", "by_name")]
        soak.injector.kinds = (
            *("kill_driver", "kill_driver_at_effect", "kill_client"),
            *("make_unreachable", "lose_reply", "drop_connection"),
        )

        soak.run_authors(changes=6, faults=6)

        print(f"{len(fleet.changes)} changes, {len(fleet.gitea.tested_shas)} CI runs")
        assert fleet.find_violations() == []
        assert soak.injector.injected_counts.total() == 6
        assert fleet.trunk_sha != fleet.initial_sha
