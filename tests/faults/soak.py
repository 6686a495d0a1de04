"""Authors on several hosts land changes while everything fails. Then the checker runs.

    python -m tests.faults.soak --changes 1000 --faults 500 --seed 1

The seed fixes the changes and the faults that are tried. How they interleave is up to the machine.
"""

import argparse
import os
import random
import shutil
import signal
import sys
import tempfile
import time
import traceback
from collections import Counter
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from subprocess import TimeoutExpired

from tests.faults.checker import Checker, find_violations
from tests.faults.fleet_fixture import FleetFixture
from tests.faults.injector import GIT_TIMEOUT, HEARTBEAT, TTL, FaultInjector, mount_small_disk
from tests.sandbox import Sandbox, create_sealed_environment, wait_until

MAX_CHANGES_PER_TRUNK = 100
AUTHORS_PER_HOST = 4
MAX_ATTEMPTS = 40
# A submission that no other host can test waits for its own host's turn, which a fault can cost.
CLIENT_TIMEOUT = 280
# Each scenario with its weight, and the number of changes that it makes.
SCENARIOS = {
    "good": (12, 1),
    "bad": (2, 1),
    "flaky": (2, 1),
    "resolved": (3, 1),
    "by_name": (3, 1),
    "withdrawn": (2, 1),
    "interrupted": (1, 1),
    "conflict": (1, 2),
    "bad_together": (1, 2),
    "stack": (2, 2),
}


@dataclass(frozen=True)
class Configuration:
    host_count: int
    share: bool
    reports_failures: bool
    cap: int
    remote: bool = True
    with_steps: bool = False

    def __str__(self):
        mode = "local" if not self.remote else "share" if self.share else "turns"
        return (
            f"{mode}-{'named' if self.reports_failures else 'unnamed'}" + "-steps" * self.with_steps
        )


CONFIGURATIONS = [
    Configuration(3, share=True, reports_failures=True, cap=2),
    Configuration(3, share=False, reports_failures=False, cap=2),
    Configuration(3, share=True, reports_failures=False, cap=1),
    Configuration(3, share=False, reports_failures=True, cap=1),
    Configuration(1, share=False, reports_failures=True, cap=2, remote=False),
    Configuration(2, share=True, reports_failures=True, cap=2, with_steps=True),
]


class TrunkSoak:
    """One trunk, from its first change to the final check."""

    def __init__(self, fleet, seed):
        self.fleet = fleet
        self.seed = seed
        self.injector = FaultInjector(fleet)
        self.scenarios = list(SCENARIOS)
        self._started_count = 0

    def run_authors(self, changes, faults):
        """Spread `faults` over `changes`, adding good changes until every fault is injected."""
        rng = random.Random(self.seed)
        with ThreadPoolExecutor(AUTHORS_PER_HOST * len(self.fleet.hosts)) as authors:
            start_scenario = partial(authors.submit, self._run_scenario)
            chosen = _choose_scenarios(self.scenarios, changes, rng)
            scenarios = [start_scenario(*scenario) for scenario in enumerate(chosen)]
            kinds = [*rng.sample(self.injector.kinds, len(self.injector.kinds))] * faults
            with ThreadPoolExecutor(2) as injectors:
                start_indexes = [len(scenarios) * number / faults for number in range(faults)]
                injections = [
                    injectors.submit(self._inject_fault, n, kinds[n], start_indexes[n])
                    for n in range(faults)
                ]
                while not all(injection.done() for injection in injections):
                    if sum(not scenario.done() for scenario in scenarios) < AUTHORS_PER_HOST:
                        scenarios.append(start_scenario(len(scenarios), "good"))
                    time.sleep(0.1)
        for future in [*scenarios, *injections]:
            future.result()
        for host in self.fleet.hosts:
            wait_until(
                lambda host=host: not host.list_processes("push"), "late pushes", self.fleet.timeout
            )
        self.fleet.wait_for_drivers()
        for host in self.fleet.hosts:
            host.land_nothing()
            self.fleet.wait_for_drivers()

    def _inject_fault(self, number, kind, start_index):
        rng = random.Random(f"{self.seed} fault {number}")
        wait_until(
            lambda: self._started_count > start_index,
            "the authors",
            timeout=10 * self.fleet.timeout,
        )
        time.sleep(rng.random())
        while not self.injector.inject_fault(kind, self._choose_host(rng), rng):
            kind = rng.choice([kind, rng.choice(self.injector.kinds)])
            time.sleep(0.1)

    def _choose_host(self, rng):
        return rng.choice(
            [host for host in self.fleet.hosts if host.list_drivers()] or self.fleet.hosts
        )

    def _run_scenario(self, number, scenario):
        self._started_count = max(self._started_count, number + 1)
        rng = random.Random(f"{self.seed} scenario {number}")
        getattr(self, f"_land_{scenario}")(f"c{number}", rng)

    def _create_change(self, name, rng, file=None, *, host=None, **options):
        host = host or rng.choice(self.fleet.hosts)
        latest = "origin/main" if self.fleet.has_remote else "main"
        options = {"start": rng.choice([self.fleet.root_sha, latest]), **options}
        options["library_version"] = rng.choice("11112")
        with self.injector.disk_locks[host.name]:
            return host.create_change(name, file, empty_commit=rng.random() < 0.5, **options)

    def _land_until_decided(self, change, *options, retry_on=(None, "no-verdict"), **arguments):
        """Repeat `inv land` until the outcome is not in `retry_on`, as an agent would."""
        for _ in range(MAX_ATTEMPTS):
            if (outcome := change.host.land_change(change, *options, **arguments)) not in retry_on:
                return outcome
            time.sleep(0.5)
        raise AssertionError(f"{change.name} got no outcome: {change.reports[-1].stderr}")

    def _land_good(self, name, rng):
        change = self._create_change(name, rng)
        if rng.random() < 0.2:
            change.host.land_change(change, "--no-wait")
            with change.host.start_inv(change.tree, "queue", self.fleet.gate) as run:
                run.communicate(timeout=self.fleet.timeout)
        self._land_until_decided(change, *(["--priority"] if rng.random() < 0.1 else []))

    def _land_bad(self, name, rng):
        self._land_until_decided(self._create_change(name, rng, f"bad-{name}"))

    def _land_flaky(self, name, rng):
        self._land_until_decided(self._create_change(name, rng, f"flaky-{name}"))

    def _land_resolved(self, name, rng):
        self._land_until_decided(self._create_change(name, rng, f"dep-{name}"))

    def _land_by_name(self, name, rng):
        change = self._create_change(name, rng, f"{rng.choice(['good', 'bad', 'dep'])}-{name}")
        change.lands_by_name = True
        self._land_until_decided(change)

    def _land_withdrawn(self, name, rng):
        change = self._create_change(name, rng)
        for _ in range(MAX_ATTEMPTS):
            if self._land_until_decided(change, "--no-wait") != "queued":
                return
            time.sleep(rng.uniform(0, 2))
            if self._land_until_decided(change, "--withdraw", retry_on=[None]) != "no-verdict":
                return

    def _land_interrupted(self, name, rng):
        def send_interrupt(client):
            with suppress(TimeoutExpired):
                client.wait(rng.uniform(1, 3))
            client.send_signal(signal.SIGINT)

        change = self._create_change(name, rng)
        if change.host.land_change(change, on_start=send_interrupt) in (None, "no-verdict"):
            self._land_until_decided(change)

    def _land_conflict(self, name, rng):
        self._land_concurrently(name, rng, f"same-{name}", f"same-{name}")

    def _land_bad_together(self, name, rng):
        self._land_concurrently(name, rng, f"left-{name}", f"right-{name}")

    def _land_concurrently(self, name, rng, *files):
        pair = [self._create_change(f"{name}-{n}", rng, file) for n, file in enumerate(files)]
        with ThreadPoolExecutor(2) as pool:
            list(pool.map(self._land_until_decided, pair))

    def _land_stack(self, name, rng):
        parent = self._create_change(name, rng, f"{rng.choice(['good', 'good', 'bad'])}-{name}")
        child = self._create_change(f"{name}-child", rng, host=parent.host, parent=parent)
        parent.host.land_change(parent, "--no-wait")
        self._land_until_decided(child)
        self._land_until_decided(parent)


def _choose_scenarios(names, changes, rng):
    while changes > 0:
        scenario = rng.choices(names, [SCENARIOS[name][0] for name in names])[0]
        changes -= SCENARIOS[scenario][1]
        yield scenario


def run_soak(sandbox, configuration, changes, faults, seed, *, tmpfs=False):
    """Return the violations, and the counts of what happened."""
    fleet = FleetFixture(
        sandbox,
        configuration.host_count,
        remote=configuration.remote,
        reports_failures=configuration.reports_failures,
        ticks=2,
        timeout=CLIENT_TIMEOUT,
    )
    with ExitStack() as mounts:
        for host in fleet.hosts:
            host.env["BATTEN_GIT_TIMEOUT"] = str(GIT_TIMEOUT)
            if tmpfs:
                mounts.enter_context(mount_small_disk(host.disk))
        mounts.callback(sandbox.kill_processes)
        lock = {"ttl": TTL, "heartbeat": HEARTBEAT}
        fleet.create_repositories(
            configuration.cap,
            lock,
            with_steps=configuration.with_steps,
            share=configuration.share,
            parallel=3,
        )
        soak, violations = TrunkSoak(fleet, seed), []
        try:
            soak.run_authors(changes, faults)
        except Exception:
            violations.append(f"stuck: {traceback.format_exc()}")
        violations += find_violations(fleet)
        if violations:
            _save_evidence(fleet)
        return violations, _count_events(fleet) + Counter(
            {f"fault {k}": n for k, n in soak.injector.injected_counts.items()}
        )


def _save_evidence(fleet):
    """Copy what explains a violation, since a tmpfs is about to be unmounted."""
    (fleet.directory / "reports").write_text(
        "".join(
            f"{change.name} {change.host.name} {report}\n"
            for change in fleet.changes
            for report in change.reports
        )
    )
    for host in fleet.hosts:
        with suppress(OSError):
            shutil.copytree(host.repo.path / ".git", host.fault_directory / "git", symlinks=True)


def _count_events(fleet):
    checker = Checker(fleet)
    counts = Counter({"changes": len(fleet.changes), "moves of trunk": len(checker.trunk_moves)})
    counts.update(f"runs {run.kind}" for run in checker.runs)
    for change in fleet.changes:
        outcomes = [report.json["outcome"] for report in change.reports if report.json]
        counts.update(f"reported {outcome}" for outcome in outcomes)
    return counts


def _soak_trunk(directory, args, number, trunk_count):
    """Runs in its own process, because it replaces os.environ with a sealed environment."""
    path, configuration = (
        directory / str(number),
        CONFIGURATIONS[(args.seed + number) % len(CONFIGURATIONS)],
    )
    (home := path / "home").mkdir(parents=True)
    environment = create_sealed_environment(home)
    os.environ.clear()
    os.environ.update(environment)
    changes, faults = (
        len(range(number, total, trunk_count)) for total in (args.changes, args.faults)
    )
    seed = f"{args.seed} {number}"
    violations, counts = run_soak(
        Sandbox(path, home), configuration, changes, faults, seed, tmpfs=args.tmpfs
    )
    print(
        f"{number} {configuration}: {counts['changes']} changes, {len(violations)} violations",
        flush=True,
    )
    print("".join(f"  {violation}\n" for violation in violations), end="", flush=True)
    if not violations:
        shutil.rmtree(path)
    counts["violations"] = len(violations)
    return counts


def main():
    parser = argparse.ArgumentParser(description=__doc__.split("\n")[0])
    parser.add_argument("--changes", type=int, default=1000)
    parser.add_argument("--faults", type=int, default=500)
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--jobs", type=int, default=2, help="trunks that are soaked at once")
    parser.add_argument("--tmpfs", action="store_true", help="fill real disks; needs root")
    args = parser.parse_args()
    directory, start_time = Path(tempfile.mkdtemp(prefix="soak-")), time.monotonic()
    print(f"What is left of a trunk with violations is kept in {directory}", flush=True)
    trunk_count = -(-args.changes // MAX_CHANGES_PER_TRUNK)
    with ProcessPoolExecutor(args.jobs) as pool:
        soak_trunk = partial(_soak_trunk, directory, args, trunk_count=trunk_count)
        counts = sum(pool.map(soak_trunk, range(trunk_count)), Counter())
    for name in sorted(counts):
        print(f"{counts[name]:6} {name}")
    faults = sum(counts[name] for name in counts if name.startswith("fault "))
    print(
        f"{counts['changes']} changes, {faults} faults, {counts['violations']} violations, "
        f"in {time.monotonic() - start_time:.0f} s"
    )
    with suppress(OSError):
        directory.rmdir()
    return bool(counts["violations"])


if __name__ == "__main__":
    sys.exit(main())
