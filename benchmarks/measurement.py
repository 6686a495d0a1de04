"""An isolated sandbox for the benchmarks, and functions that time and format their results."""

import compileall
import os
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from unittest.mock import patch

from tests.sandbox import Repository, Sandbox, create_sealed_environment

Row = tuple[str, ...]  # A table row: usually the workload, its target and the measurement.
Trial = Callable[[], float]  # Performs one measurement, and returns its seconds.

ROOT = Path(__file__).parent.parent
QUEUE_BATCH_SIZE = 50  # Few enough to queue before the lease expires.


@contextmanager
def enter_sandbox(directory: Path) -> Iterator[Sandbox]:
    """Yield a sandbox in `directory`, with the tests' sealed environment in `os.environ`."""
    compileall.compile_dir(ROOT / "batten_invoke", quiet=1)  # As pip does at installation.
    sandbox = Sandbox(directory, directory / "home")
    sandbox.home.mkdir(parents=True, exist_ok=True)
    with patch.dict(os.environ, create_sealed_environment(sandbox.home), clear=True):
        try:
            yield sandbox
        finally:
            sandbox.kill_processes()


@contextmanager
def create_sandbox() -> Iterator[Sandbox]:
    """Yield a sandbox in a temporary directory."""
    with (
        tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as directory,
        enter_sandbox(Path(directory)) as sandbox,
    ):
        yield sandbox


def queue_branches(clone: Repository, names: list[str]) -> None:
    """Hold the lease manually, and queue a branch that adds a file for each of `names`."""
    committer = f"T <t@example.invalid> {int(time.time())} +0000"
    header = f"committer {committer}\ndata 4\nAdd\nfrom {clone.get_sha()}"
    commits = (f"commit refs/heads/{n}\n{header}\nM 644 inline {n}\ndata 0\n" for n in names)
    clone.run_git("fast-import", "--quiet", stdin="".join(commits))
    clone.run_inv("lock", "acquire")
    for batch_start in range(0, len(names), QUEUE_BATCH_SIZE):
        batch = names[batch_start : batch_start + QUEUE_BATCH_SIZE]
        clone.run_inv("land", "--no-wait", *(f"--branch={name}" for name in batch))
        clone.run_inv("lock", "renew")


def time_call(function: Callable[..., object], *arguments: object, **options: object) -> float:
    start_time = time.perf_counter()
    function(*arguments, **options)
    return time.perf_counter() - start_time


def measure_medians(round_count: int, *trials: Trial) -> list[float]:
    """Return the median of each of `trials`. They are interleaved, so drift affects all alike."""
    rounds = [[trial() for trial in trials] for _ in range(round_count)]
    return [statistics.median(samples) for samples in zip(*rounds, strict=True)]


def format_ratio(seconds: float, baseline_seconds: float) -> str:
    durations = f"{seconds * 1000:.0f} ms against {baseline_seconds * 1000:.0f} ms"
    return f"{seconds / baseline_seconds:.2f}x ({durations})"
