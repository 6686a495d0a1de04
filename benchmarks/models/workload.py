"""Seeded workloads, their simulated gate, and the metrics that a planner achieves on them."""

from dataclasses import astuple, dataclass
from itertools import accumulate
from random import Random
from statistics import fmean

from batten_invoke.gate.runner import RunResult, Verdict
from batten_invoke.planner.model import Change
from batten_invoke.planner.scheduling import compute_plan
from benchmarks.models.driver import Planner, SimulatedDriver
from benchmarks.models.peers import HalvingPlanner, WindowPlanner

GATE_SECONDS = 600
JITTER = 0.1  # A run's duration varies by up to this fraction in either direction.
HALVING_BATCH_SIZES = 2, 4, 8, 16, 32, 64, 256


@dataclass(frozen=True)
class Workload:
    bad_rate: float  # The fraction of changes that break a test.
    change_count: int = 1000
    arrival_rate: float | None = None  # Poisson, per gate duration. None queues all at time 0.
    slot_count: int = 1
    probe_cost: float | None = None  # In gate durations. None if the gate reports no test ids.
    test_count: int = 1000  # Each bad change breaks one test, chosen at random.
    flake_rate: float = 0  # The probability that the one flaky test fails in any run.


@dataclass(frozen=True)
class Metrics:
    """Times are in gate durations."""

    runs_per_change: float  # Including probes and cancelled runs.
    test_time_per_change: float
    throughput: float  # Outcomes per gate duration.
    good_latency: float  # The mean time from a good change's arrival to its outcome.
    bad_latency: float
    false_rejections: float  # The number of good changes that did not land.
    false_blames: float  # The number of those that were blamed.


class RandomProject:
    def __init__(self, workload: Workload, seed: int) -> None:
        self.workload, self.random = workload, Random(seed)
        ids = [str(index) for index in range(workload.change_count)]
        bad_ids = self.random.sample(ids, round(workload.bad_rate * len(ids)))
        self.broken_tests = {
            id: f"test_{self.random.randrange(workload.test_count)}" for id in bad_ids
        }
        rate = (workload.arrival_rate or 0) / GATE_SECONDS
        arrival_times = accumulate(self.random.expovariate(rate) if rate else 0 for _ in ids)
        self.changes = list(map(Change, ids, arrival_times))

    def run_gate(self, tree: frozenset[str], test_ids: tuple[str, ...], now: float) -> RunResult:
        failures = {test_id for id, test_id in self.broken_tests.items() if id in tree}
        if self.random.random() < self.workload.flake_rate:
            failures.add("test_flaky")
        seconds = GATE_SECONDS * self.random.uniform(1 - JITTER, 1 + JITTER)
        if test_ids:
            failures.intersection_update(test_ids)
            seconds *= self.workload.probe_cost or 1
        reported = tuple(sorted(failures)) if self.workload.probe_cost else ()
        verdict = Verdict.FAILED if failures else Verdict.PASSED
        return RunResult(verdict, failures=reported, seconds=seconds)


def simulate_batten(workload: Workload, seed_count: int) -> Metrics:
    return _compute_mean([_simulate_seed(workload, n, compute_plan) for n in range(seed_count)])


def simulate_window(workload: Workload, seed_count: int) -> Metrics:
    return _compute_mean([_simulate_seed(workload, n, WindowPlanner()) for n in range(seed_count)])


def simulate_halving(workload: Workload, seed_count: int) -> Metrics:
    """Return the metrics for the batch size that gives good changes the lowest latency."""
    means = (
        _compute_mean(
            [_simulate_seed(workload, n, HalvingPlanner(), size) for n in range(seed_count)]
        )
        for size in HALVING_BATCH_SIZES
    )
    return min(means, key=lambda metrics: metrics.good_latency)


def _simulate_seed(workload: Workload, seed: int, planner: Planner, batch: int = 256) -> Metrics:
    project = RandomProject(workload, seed)
    driver = SimulatedDriver(
        project.changes, project.run_gate, planner, batch=batch, parallel=workload.slot_count
    ).run_to_completion()
    bad_ids = project.broken_tests.keys()
    assert bad_ids.isdisjoint(driver.trunk)
    latencies = {
        change.id: (driver.outcomes[change.id].time - change.arrival_time) / GATE_SECONDS
        for change in project.changes
    }
    good_ids = latencies.keys() - bad_ids
    test_seconds = sum(run.end_time - run.start_time for run in driver.runs)
    return Metrics(
        runs_per_change=len(driver.runs) / workload.change_count,
        test_time_per_change=test_seconds / GATE_SECONDS / workload.change_count,
        throughput=workload.change_count / (driver.now / GATE_SECONDS),
        good_latency=fmean(latencies[id] for id in good_ids),
        bad_latency=fmean(latencies[id] for id in bad_ids) if bad_ids else 0,
        false_rejections=len(good_ids - driver.get_ids("landed")),
        false_blames=len(good_ids & driver.get_ids("blamed")),
    )


def _compute_mean(samples: list[Metrics]) -> Metrics:
    return Metrics(*map(fmean, zip(*map(astuple, samples), strict=True)))
