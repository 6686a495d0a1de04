"""The connections and bytes that landing costs the remote."""

import time
from collections.abc import Iterator
from dataclasses import dataclass

from benchmarks.measurement import Row, create_sandbox
from benchmarks.strategies import CONSOLE_SCRIPT
from tests.sandbox import Process, Repository, Sandbox, write_script

# Each connection copies the server's output to a file of its own.
COUNTING_WRAPPER = 'git {service} "$1" | tee "$(mktemp {directory}/{service}.XXXXXX)"'


@dataclass(frozen=True)
class Traffic:
    read_count: int
    push_count: int
    byte_count: int  # Sent by the remote.

    def __str__(self) -> str:
        counts = f"{self.read_count} to read, {self.push_count} to push"
        return f"{self.read_count + self.push_count} connections ({counts})"


class MeteredProject:
    """A project whose gate sleeps for `gate_seconds`, and whose remote has `branch_count` more."""

    def __init__(self, sandbox: Sandbox, gate_seconds: float = 0, branch_count: int = 0) -> None:
        self._sandbox = sandbox
        self._directory = sandbox.make_unique_path("connections")
        self._directory.mkdir()
        self.operator = sandbox.create_project(land={"gate": f"sleep {gate_seconds}"})
        commit = (
            "commit refs/heads/feature/{0}\ncommitter T <t@example.invalid> {0} +0000\ndata 0\n"
        )
        commits = (commit.format(n) + "from refs/heads/main^0\n" for n in range(branch_count))
        sandbox.origin.run_git("fast-import", "--quiet", stdin="".join(commits))
        sandbox.origin.run_git("pack-refs", "--all")

    def create_host(self) -> Repository:
        """Return a new clone whose connections are counted."""
        clone = self._sandbox.create_clone()
        for service in ("upload-pack", "receive-pack"):
            script = COUNTING_WRAPPER.format(service=service, directory=self._directory)
            wrapper = write_script(self._sandbox.make_unique_path(service), script)
            clone.run_git("config", f"remote.origin.{service.replace('-', '')}", wrapper)
        return clone

    def take_traffic(self) -> Traffic:
        """Return the traffic since the last call."""
        sizes = {path: path.stat().st_size for path in self._directory.iterdir()}
        for path in sizes:
            path.unlink()
        read_count = sum(path.stem == "upload-pack" for path in sizes)
        return Traffic(read_count, len(sizes) - read_count, sum(sizes.values()))

    def land_from_hosts(self, hosts: list[Repository], name: str) -> Traffic:
        """Land a branch from each of `hosts` at once. Return the traffic until the drivers exit."""
        worktrees = [create_branch(host, f"{name}-{n}") for n, host in enumerate(hosts)]
        for landing in [*map(start_landing, worktrees)]:
            landing.popen.wait()
            landing.expect_exit(0)
        self._sandbox.wait_for_exit()
        return self.take_traffic()


def create_branch(host: Repository, name: str) -> Repository:
    return host.add_worktree(name, {name: name}, start="origin/main")


def start_landing(worktree: Repository) -> Process:
    return worktree.start_process(*CONSOLE_SCRIPT, "land")


def measure_connections() -> Iterator[Row]:
    with create_sandbox() as sandbox:
        project = MeteredProject(sandbox)
        host = project.create_host()
        first, second = (project.land_from_hosts([host], name) for name in ("first", "second"))
        after_other_host = project.land_from_hosts([project.create_host()], "third")
    result = f"{second}; from a new clone, {after_other_host}; a remote's first landing, {first}"
    yield "one branch, an instant gate", "at most 3 connections", result


def measure_frozen_wait(branch_count: int = 5000) -> Iterator[Row]:
    with create_sandbox() as sandbox:
        project = MeteredProject(sandbox, branch_count=branch_count)
        worktree = create_branch(project.create_host(), "waiting")
        project.operator.run_inv("lock", "freeze")
        landing = start_landing(worktree)
        time.sleep(60)
        traffic = project.take_traffic()
        project.operator.run_inv("lock", "unfreeze")
        start_time = time.perf_counter()
        landing.expect_exit(0)
        seconds = time.perf_counter() - start_time
    yield (
        f"a host's first minute behind a freeze, {branch_count:,} branches",
        "at most 20 connections and 200 KB",
        f"{traffic}, {traffic.byte_count / 1000:.0f} KB; landed {seconds:.1f} s after `unfreeze`",
    )


def measure_many_hosts(small_count: int = 3, large_count: int = 30) -> Iterator[Row]:
    results = []
    for count in (small_count, large_count):
        with create_sandbox() as sandbox:
            project = MeteredProject(sandbox, gate_seconds=2)
            project.land_from_hosts([project.create_host()], "first")
            hosts = [project.create_host() for _ in range(count)]
            results.append(project.land_from_hosts(hosts, "branch"))
    small, large = results
    yield (
        f"{large_count} hosts at once against {small_count}, a 2 s gate, no `share`",
        "at most 15x the reads",
        f"{large.read_count / small.read_count:.1f}x: {large} against {small}",
    )


BENCHMARKS = {
    "connections": measure_connections,
    "frozen_wait": measure_frozen_wait,
    "many_hosts": measure_many_hosts,
}
