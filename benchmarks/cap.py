"""The overhead and fairness of the test cap, compared with flock and GNU sem."""

import os
import statistics
import subprocess
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import accumulate, pairwise
from pathlib import Path

import psutil

from benchmarks.measurement import Row, create_sandbox, format_ratio, measure_medians
from benchmarks.startup import create_trial
from benchmarks.strategies import CONSOLE_SCRIPT
from tests.sandbox import Sandbox

BATTEN = (*CONSOLE_SCRIPT, "queue")
FLOCK = ("flock", "flock.lock")
SEM = ("sem", "--will-cite", "--id", "bench", "--fg", "--quote")

# bash reads the clock without starting a process, which would add to the hand-off latency.
LOGGING_SCRIPT = 'echo "$1 1 $EPOCHREALTIME" >>events; $2; echo "$1 -1 $EPOCHREALTIME" >>events'


@dataclass(frozen=True)
class RunEvent:
    run_index: int
    delta: int  # The change in the number of active runs: 1 at the start, and -1 at the end.
    time: float


class CappedProject:
    """A project with a cap of 1, whose runs log when they start and end."""

    def __init__(self, sandbox: Sandbox) -> None:
        self.path = sandbox.create_project(queue={"cap": 1}).path

    @contextmanager
    def queue_waiters(self, wrapper: Sequence[str], count: int) -> Iterator[list[psutil.Popen]]:
        """Start a slot holder, then `count` waiters in sequence. They run when the block exits."""
        (self.path / "events").touch()
        os.mkfifo(self.path / "unblock")
        holder, waiters = self._start_run(wrapper, 0, "cat unblock"), []
        while not self.read_events():
            if holder.poll() is not None:
                raise RuntimeError(f"{wrapper[0]} failed: {holder.stderr.read().decode()}")
            time.sleep(0.01)
        try:
            waiters += (self._start_run(wrapper, n + 1, "sleep 0.05") for n in range(count))
            yield waiters
        finally:
            (self.path / "unblock").write_text("")
            for process in (holder, *waiters):
                process.communicate()

    def read_events(self) -> list[RunEvent]:
        rows = map(str.split, (self.path / "events").read_text().splitlines())
        return [RunEvent(int(index), int(delta), float(seconds)) for index, delta, seconds in rows]

    def _start_run(self, wrapper: Sequence[str], index: int, command: str) -> psutil.Popen:
        argv = [*wrapper, "bash", "-c", LOGGING_SCRIPT, "run", str(index), command]
        process = psutil.Popen(argv, cwd=self.path, stderr=subprocess.PIPE)
        if index and wrapper == BATTEN:
            process.stderr.readline()  # It prints a line once it is queued.
        else:
            time.sleep(0.3 if wrapper == SEM else 0.05)
        return process


def measure_wrapper(round_count: int = 30) -> Iterator[Row]:
    with create_sandbox() as sandbox:
        clone = sandbox.create_project(queue={"cap": 1})
        trials = (create_trial(clone, *each, "true") for each in (BATTEN, ("inv", "queue"), SEM))
        console_script, inv, sem = measure_medians(round_count, *trials)
    yield "`batten-invoke queue true` against GNU `sem`", "", format_ratio(console_script, sem)
    yield "`inv queue true` against GNU `sem`", "", format_ratio(inv, sem)


def measure_hand_off(round_count: int = 3, waiter_count: int = 10) -> Iterator[Row]:
    names = {BATTEN: "ours", FLOCK: "flock", SEM: "GNU sem"}
    latencies: dict[Sequence[str], list[float]] = {wrapper: [] for wrapper in names}
    is_fifo = dict.fromkeys(names, True)
    for wrapper in [*names] * round_count:
        with create_sandbox() as sandbox:
            project = CappedProject(sandbox)
            with project.queue_waiters(wrapper, waiter_count):
                pass
            events = project.read_events()
        latencies[wrapper] += [b.time - a.time for a, b in pairwise(events) if b.delta > a.delta]
        is_fifo[wrapper] &= _is_in_arrival_order(events)
    medians = {wrapper: statistics.median(samples) for wrapper, samples in latencies.items()}
    details = "; ".join(
        f"{name} {medians[wrapper] * 1000:.1f} ms, {'in' if is_fifo[wrapper] else 'out of'} order"
        for wrapper, name in names.items()
    )
    workload = f"latency from one run's end to the next one's start, {waiter_count} waiters"
    yield workload, "at most 2x `flock`", f"{medians[BATTEN] / medians[FLOCK]:.2f}x ({details})"


def measure_contention(waiter_count: int = 64, sample_seconds: float = 15) -> Iterator[Row]:
    with create_sandbox() as sandbox:
        project = CappedProject(sandbox)
        with project.queue_waiters(BATTEN, waiter_count) as waiters:
            initial_cpu_seconds = _read_cpu_seconds(waiters)
            time.sleep(sample_seconds)
            cpu_usage = (_read_cpu_seconds(waiters) - initial_cpu_seconds) / sample_seconds
        events = project.read_events()
    max_concurrency = max(accumulate(event.delta for event in events))
    order = "strict order" if _is_in_arrival_order(events) else "out of order"
    yield (
        f"{waiter_count} waiters, cap 1",
        "strict order, the cap never exceeded, under 2% of a core in total",
        f"{order}, at most {max_concurrency} at once, {cpu_usage:.1%} of a core",
    )


def _is_in_arrival_order(events: Sequence[RunEvent]) -> bool:
    start_order = [event.run_index for event in events if event.delta > 0]
    return start_order == list(range(len(start_order)))


def _read_cpu_seconds(processes: Sequence[psutil.Popen]) -> float:
    """Read the scheduler's nanosecond counter: clock ticks are too coarse for idle processes."""
    paths = (Path(f"/proc/{process.pid}/schedstat") for process in processes)
    return sum(int(path.read_text().split()[0]) for path in paths) / 1e9


BENCHMARKS = {
    "wrapper": measure_wrapper,
    "hand_off": measure_hand_off,
    "contention": measure_contention,
}
