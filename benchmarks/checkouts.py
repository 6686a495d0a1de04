"""What the size of the tree adds to a landing's time."""

from collections.abc import Iterator
from functools import partial

from benchmarks.measurement import Row, create_sandbox, format_ratio, measure_medians
from benchmarks.startup import time_landing
from tests.sandbox import Repository, Sandbox

FILES_PER_DIRECTORY = 50


def create_sized_project(sandbox: Sandbox, file_count: int) -> Repository:
    clone = sandbox.create_project(land={"gate": "true"})
    paths = (f"src/{index // FILES_PER_DIRECTORY}/{index}.py" for index in range(file_count))
    clone.write_files({path: f"VALUE = {n}\n" * 40 for n, path in enumerate(paths)})
    clone.run_git("add", ".")
    clone.run_git("-c", "gc.auto=0", "commit", "-qm", "Add the files")
    clone.run_git("gc", "-q")
    clone.run_git("push", "-q")
    clone.run_git("switch", "-qc", "work")
    return clone


def measure_tree_size(round_count: int = 7, file_count: int = 20_000) -> Iterator[Row]:
    with create_sandbox() as sandbox:
        trials = [partial(time_landing, create_sized_project(sandbox, n)) for n in (file_count, 1)]
        cold = format_ratio(*measure_medians(1, *trials))
        warm = format_ratio(*measure_medians(round_count, *trials))
    yield f"a landing, {file_count:,} files against 3", "at most 2x", warm
    yield "the first landing in each, with no working copy to reuse", "", cold


BENCHMARKS = {"tree_size": measure_tree_size}
