"""The time and runs that landing takes with real git, compared with other strategies."""

import random
import time
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass

import psutil

from benchmarks.measurement import (
    Row,
    create_sandbox,
    format_ratio,
    measure_medians,
    queue_branches,
    time_call,
)
from benchmarks.strategies import (
    NPM_QUEUE,
    NPM_QUEUE_CONFIG,
    Strategy,
    land_with_batten,
    land_with_flock,
    land_with_inv,
    land_with_mergetrain,
    land_with_npm_queue,
)
from tests.sandbox import Repository, Sandbox, wait_until, write_script

TEST_COUNT = 40  # A full run sleeps for this many tests, and a probe for each selected test.
SLEEPING_GATE = r"""
failures=$(ls | sed -n 's/^bad-//p')
if [ -n "$BATTEN_FOCUS" ]; then
    echo probe >> {run_log}
    while read -r test; do sleep {test_seconds}; done < "$BATTEN_FOCUS"
    failures=$(echo "$failures" | grep -Fxf "$BATTEN_FOCUS")
else
    echo full >> {run_log}
    sleep {gate_seconds}
fi
[ -n "$failures" ] || exit 0
[ -z "$BATTEN_FAILURES" ] || ! {reports_test_ids} || echo "$failures" > "$BATTEN_FAILURES"
exit 1
"""
HANGING_GATE = "sleep {gate_seconds}; [ ! -e hang ] || sleep 100000"
TWO_PACKAGE_CONFIG = """
land.parallel = 2
queue.cap = 2
step = [
    {name = "slow", command = "sleep 20", paths = ["/slow/"]},
    {name = "fast", command = "sleep 1", paths = ["/fast/"]},
]
"""


@dataclass(frozen=True)
class Cost:
    seconds: float
    full_run_count: int
    probe_count: int

    def __str__(self) -> str:
        full_runs = f"{self.full_run_count} full run{'s' * (self.full_run_count != 1)}"
        probes = f" and {self.probe_count} probes" if self.probe_count else ""
        return f"{self.seconds:.1f} s, {full_runs}{probes}"


@dataclass(frozen=True)
class DriverUsage:
    cost: Cost
    cpu_seconds: float
    child_cpu_seconds: float
    peak_rss: int

    def __str__(self) -> str:
        cpu = f"{self.cpu_seconds:.1f} s of CPU and {self.child_cpu_seconds:.1f} s in children"
        return f"{cpu}, {self.peak_rss / 1e6:.0f} MB ({self.cost})"


class BurstProject:
    """A project whose branches each add one file. A file named bad-N fails the test N."""

    def __init__(
        self,
        sandbox: Sandbox,
        gate_seconds: float = 0,
        *,
        reports_test_ids: bool = True,
        gate_template: str = SLEEPING_GATE,
    ) -> None:
        self.sandbox = sandbox
        self.run_log = sandbox.make_unique_path("runs")
        self.run_log.touch()
        script = gate_template.format(
            run_log=self.run_log,
            gate_seconds=gate_seconds,
            test_seconds=gate_seconds / TEST_COUNT,
            reports_test_ids=str(reports_test_ids).lower(),
        )
        self.gate = str(write_script(sandbox.make_unique_path("gate"), script))
        files = {".gitignore": ".mergetrain/\n__pycache__/\n", **NPM_QUEUE_CONFIG}
        self.clone = sandbox.create_project(files, land={"gate": self.gate}, queue={"cap": 1})
        self.expected_files: set[str] = set()

    def choose_names(self, count: int, bad_count: int = 0, seed: int = 0) -> list[str]:
        """Return a name for each branch and its file, and expect the good ones on trunk."""
        bad_indexes = random.Random(seed).sample(range(count), bad_count)
        names = [f"{'bad' if index in bad_indexes else 'good'}-{index}" for index in range(count)]
        self.expected_files |= {name for name in names if name.startswith("good")}
        return names

    def land_concurrently(self, strategy: Strategy, worktrees: list[Repository]) -> Cost:
        return self.read_cost(time_call(strategy, self.clone, worktrees, self.gate))

    def land_as_backlog(self, names: list[str]) -> Cost:
        """Queue a branch for each of `names` while the lease is held, then release it."""
        queue_branches(self.clone, names)
        self.clone.run_inv("lock", "release")
        return self.read_cost(time_call(self.sandbox.wait_for_exit))

    def find_driver(self) -> psutil.Process | None:
        for process in self.sandbox.list_processes():
            with suppress(psutil.Error):
                if "batten_invoke.landing" in process.cmdline():
                    return process
        return None

    def has_landed_all(self) -> bool:
        return self.expected_files <= self.sandbox.origin.list_files()

    def read_cost(self, seconds: float) -> Cost:
        """Count the runs. Raises RuntimeError unless exactly the good branches have landed."""
        landed = {n for n in self.sandbox.origin.list_files() if n.startswith(("good", "bad"))}
        if difference := sorted(landed ^ self.expected_files):
            raise RuntimeError(f"Trunk has unexpected files or lacks expected ones: {difference}")
        runs = self.run_log.read_text().split()
        return Cost(seconds, runs.count("full"), runs.count("probe"))


def run_burst(
    strategy: Strategy, count: int, bad_count: int, gate_seconds: float, seed: int = 0
) -> Cost:
    with create_sandbox() as sandbox:
        project = BurstProject(sandbox, gate_seconds)
        names = project.choose_names(count, bad_count, seed)
        worktrees = [project.clone.add_worktree(name, {name: name}) for name in names]
        return project.land_concurrently(strategy, worktrees)


def select_median(costs: list[Cost]) -> Cost:
    return sorted(costs, key=lambda cost: cost.seconds)[len(costs) // 2]


def measure_mixed_burst(round_count: int = 3) -> Iterator[Row]:
    others = {
        land_with_inv: ("through `inv`", ""),
        land_with_mergetrain: ("mergetrain", "4.5x ours"),
        land_with_npm_queue: (NPM_QUEUE, ""),
    }
    rounds = [
        {strategy: run_burst(strategy, 12, 2, 2, seed) for strategy in (land_with_batten, *others)}
        for seed in range(round_count)
    ]
    ours = select_median([costs[land_with_batten] for costs in rounds])
    yield "12 branches at once, 2 bad, a 2 s gate, one slot", "", str(ours)
    for other, (name, target) in others.items():
        ratios = sorted(costs[other].seconds / costs[land_with_batten].seconds for costs in rounds)
        summary = f"{ratios[round_count // 2]:.1f}x ({ratios[0]:.1f} to {ratios[-1]:.1f})"
        median = select_median([costs[other] for costs in rounds])
        yield f"the same, {name}", target, f"{summary}: {median}"


def measure_single_branch(round_count: int = 9) -> Iterator[Row]:
    strategies = (
        land_with_batten,
        land_with_inv,
        land_with_mergetrain,
        land_with_npm_queue,
        land_with_flock,
    )
    trials = (lambda strategy=s: run_burst(strategy, 1, 0, 0).seconds for s in strategies)
    batten, inv, mergetrain, npm_queue, flock = measure_medians(round_count, *trials)
    workload = "one branch, an instant gate, against mergetrain"
    yield workload, "at most 0.6x", format_ratio(batten, mergetrain)
    yield "the same, through `inv`", "", format_ratio(inv, mergetrain)
    yield f"the same, against {NPM_QUEUE}", "", format_ratio(batten, npm_queue)
    yield "the same, against git under `flock`", "", format_ratio(batten, flock)


def measure_backlog_without_ids(round_count: int = 1) -> Iterator[Row]:
    counts = []
    for seed in range(round_count):
        with create_sandbox() as sandbox:
            project = BurstProject(sandbox, reports_test_ids=False)
            counts.append(project.land_as_backlog(project.choose_names(48, 2, seed)).full_run_count)
    workload = "48 queued, 2 bad, a gate that reports no test ids"
    yield workload, "at most 18 runs", f"{', '.join(map(str, counts))} full runs"


def run_backlog(count: int) -> DriverUsage:
    """Land `count` queued branches, a tenth of them bad, and sample the driver until it exits."""
    with create_sandbox() as sandbox:
        project = BurstProject(sandbox)
        queue_branches(project.clone, project.choose_names(count, count // 10))
        driver = wait_until(project.find_driver)
        start_time, peak_rss = time.perf_counter(), 0
        project.clone.start_inv("lock", "release")
        with suppress(psutil.NoSuchProcess):
            while driver.status() != psutil.STATUS_ZOMBIE:
                times, peak_rss = driver.cpu_times(), max(peak_rss, driver.memory_info().rss)
                time.sleep(0.02)
        return DriverUsage(
            project.read_cost(time.perf_counter() - start_time),
            times.user + times.system,
            times.children_user + times.children_system,
            peak_rss,
        )


def measure_driver_cpu(small_count: int = 50, large_count: int = 500) -> Iterator[Row]:
    small, large = run_backlog(small_count), run_backlog(large_count)
    yield (
        f"the driver's CPU time, {large_count} queued against {small_count}, 10% bad",
        "at most 11x",
        f"{large.cpu_seconds / small.cpu_seconds:.1f}x: {large}, against {small}",
    )


def measure_hang() -> Iterator[Row]:
    with create_sandbox() as sandbox:
        project = BurstProject(sandbox, 1, gate_template=HANGING_GATE)
        project.clone.add_worktree("history", {"history": ""}).run_inv("land")
        # The first position needs the most bisection steps that time out.
        queue_branches(project.clone, ["hang", *project.choose_names(5)])
        project.clone.run_inv("lock", "release")
        seconds = time_call(wait_until, project.has_landed_all, timeout=600)
    workload = "1 hanging change ahead of 5 good ones, a 1 s gate, the default timeout"
    yield workload, "the others land within 2 minutes", f"{seconds:.0f} s"


def measure_independent_step() -> Iterator[Row]:
    with create_sandbox() as sandbox:
        clone = sandbox.create_project({"batten.toml": TWO_PACKAGE_CONFIG})
        clone.add_worktree("history", {"slow/a": "", "fast/a": ""}).run_inv("land")
        slow, fast = (clone.add_worktree(name, {f"{name}/b": ""}) for name in ("slow", "fast"))
        start_time = time.perf_counter()
        slow.run_inv("land", "--no-wait")
        time.sleep(2)
        fast_seconds = time_call(fast.run_inv, "land")
        slow.run_inv("land")
        result = f"{fast_seconds:.1f} s; the 20 s one in {time.perf_counter() - start_time:.1f} s"
    yield "a change to a 1 s package behind a 20 s one, `parallel = 2`", "under 5 s", result


BENCHMARKS = {
    "mixed_burst": measure_mixed_burst,
    "single_branch": measure_single_branch,
    "driver_cpu": measure_driver_cpu,
    "backlog_without_ids": measure_backlog_without_ids,
    "hang": measure_hang,
    "independent_step": measure_independent_step,
}
