"""A burst of 12 branches on a real project's suite: python -m benchmarks.real_suite --help

CLONE has the files that `init` writes committed, with trunk `main` and a cap of 1. The gate finds
its programs in CLONE/.venv/bin, then on PATH. CLONE is only read, and each command appends to
DIRECTORY/results.jsonl.
"""

import argparse
import json
import os
import random
import shutil
import statistics
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import islice
from pathlib import Path

from filelock import FileLock

from batten_invoke.config import list_gate_commands, load_config
from batten_invoke.events import Journal
from benchmarks import strategies
from benchmarks.measurement import create_sandbox, enter_sandbox, time_call
from benchmarks.real_changes import Bug, commit_harmless_edit, find_bugs, load_bugs
from tests.sandbox import Repository, Sandbox, write_script

BRANCH_COUNT = 12
OUR_TOOLS = {"batten-invoke": strategies.land_with_batten, "inv": strategies.land_with_inv}
TOOLS = OUR_TOOLS | {
    "mergetrain": strategies.land_with_mergetrain,
    strategies.NPM_QUEUE: strategies.land_with_npm_queue,
}


class RealProject:
    """A clone of `source` and its bare remote in `sandbox`, created unless they exist."""

    def __init__(self, sandbox: Sandbox, source: Path) -> None:
        os.environ["PATH"] = f"{source}/.venv/bin:{os.environ['PATH']}"
        self.origin = Repository(sandbox, sandbox.path / "origin.git")
        self.clone = Repository(sandbox, sandbox.path / "clone")
        self.journal = Journal.in_directory(self.clone.path / ".git/batten")
        self.exit_log = sandbox.path / "gate-exits"
        self.exit_log.write_text("")
        command = " && ".join(f"({each})" for each in list_gate_commands(load_config(source)))
        # mergetrain puts its own interpreter first on PATH.
        script = f"PATH={source}/.venv/bin:$PATH\n{command}\n"
        script += f"status=$?; echo $status >> {self.exit_log}; exit $status"
        self.gate = str(write_script(sandbox.path / "gate", script))
        if not self.clone.path.exists():
            run_git = Repository(sandbox, sandbox.path).run_git
            run_git("clone", "--bare", "--single-branch", "--no-tags", source, self.origin.path)
            run_git("clone", self.origin.path, self.clone.path)
            (self.clone.path / ".git/info/exclude").write_text(".mergetrain/\n")
            self.clone.commit_files(strategies.NPM_QUEUE_CONFIG)
            self.clone.run_git("push")

    def create_branches(
        self, names: list[str], bugs: dict[str, Bug], rng: random.Random
    ) -> list[Repository]:
        """Return a worktree for each of `names`, with its entry in `bugs` or a harmless edit."""
        worktrees: dict[str, Repository] = {}
        for name in sorted(names, key=lambda name: name not in bugs):
            worktree = Repository(self.clone.sandbox, self.clone.sandbox.path / name)
            self.clone.run_git("worktree", "add", "-b", name, worktree.path, "origin/main")
            if name in bugs:
                worktree.run_git("apply", stdin=bugs[name].patch)
                worktree.run_git("commit", "-am", name)
            else:
                commit_harmless_edit(worktree, name, list(worktrees), rng)
            worktrees[name] = worktree
        return [worktrees[name] for name in names]

    def list_landed_branches(self) -> set[str]:
        subjects = self.origin.run_git("log", "-100", "--format=%s", "main").splitlines()
        return {subject for subject in subjects if subject.startswith("change-")}

    def summarize_journal(self, start_time: float, bugs: dict[str, Bug]) -> dict:
        """Describe our runs since `start_time`, and the outcome of each branch in `bugs`."""
        events = self.journal.read_events("run", "outcome")
        events = [event for event in events if event["at"] >= start_time]
        runs = [event for event in events if event["event"] == "run"]
        full_runs = [run for run in runs if not run["probe"]]
        outcomes = {event["branch"]: event for event in events if event["event"] == "outcome"}
        first_batch = full_runs[0]["submissions"] if full_runs else []
        bug_results = [
            {
                "name": bug.name,
                "kind": bug.kind,
                "outcome": outcomes[branch]["outcome"],
                "seconds": round(outcomes[branch]["at"] - start_time, 1),
                "reached_full_run": any(
                    outcomes[branch]["submission"] in run["submissions"] for run in full_runs
                ),
            }
            for branch, bug in bugs.items()
        ]
        return {
            "full_run_count": len(full_runs),
            "probe_count": len(runs) - len(full_runs),
            "first_full_run_failed": any(outcomes[b]["submission"] in first_batch for b in bugs),
            "bugs": bug_results,
        }


def read_results(directory: Path) -> list[dict]:
    return [json.loads(line) for line in (directory / "results.jsonl").read_text().splitlines()]


def append_result(directory: Path, **fields: object) -> None:
    line = json.dumps({"at": round(time.time()), "load": round(os.getloadavg()[0], 1), **fields})
    with (directory / "results.jsonl").open("a") as file:
        print(line, file=file)
    print(line)


@contextmanager
def open_project(options: argparse.Namespace, snapshot: Path | None) -> Iterator[RealProject]:
    """Yield the project for `options.tool`, restored from `snapshot` if there is one.

    Its path is constant, because our state is valid only there. It is left for inspection.
    """
    path = options.directory / ("ours" if options.tool in OUR_TOOLS else options.tool)
    with FileLock(f"{path}.lock"):
        shutil.rmtree(path, ignore_errors=True)
        if snapshot:
            shutil.copytree(snapshot, path, symlinks=True)
        with enter_sandbox(path) as sandbox:
            yield RealProject(sandbox, options.clone)


def save_bugs(options: argparse.Namespace) -> None:
    """Add bugs that the suite detects to DIRECTORY/bugs."""
    directory = options.directory / "bugs"
    directory.mkdir(exist_ok=True)
    last_name = max((path.stem for path in directory.glob(f"{options.kind}-*")), default="")
    with create_sandbox() as sandbox:
        clone = RealProject(sandbox, options.clone).clone
        bugs = find_bugs(clone, options.kind, options.command, options.timeout, last_name)
        for bug in islice(bugs, options.count):
            bug.write_file(directory)


def time_gate(options: argparse.Namespace) -> None:
    """Time the gate alone, in a new clone. Bursts are compared with the median of these."""
    with create_sandbox() as sandbox:
        project = RealProject(sandbox, options.clone)
        process = project.clone.start_process(project.gate)
        seconds = time_call(process.popen.wait)
        process.expect_exit(0)
    append_result(options.directory, gate_seconds=round(seconds, 1))


def warm_up(options: argparse.Namespace) -> None:
    """Land one harmless edit with our tool, and store the resulting clone for later bursts."""
    snapshot = options.directory / "warm"
    with open_project(options, None) as project:
        (worktree,) = project.create_branches(["warm-up"], {}, random.Random("warm-up"))
        process = worktree.start_process(*strategies.CONSOLE_SCRIPT, "land")
        process.popen.wait()
        process.expect_exit(0)
        worktree.sandbox.wait_for_exit()
        shutil.rmtree(snapshot, ignore_errors=True)
        shutil.copytree(worktree.sandbox.path, snapshot, symlinks=True)


def run_burst(options: argparse.Namespace) -> None:
    """Land 12 branches at once. Consecutive seeds use different bugs, until all are used."""
    rng, all_bugs = random.Random(options.seed), load_bugs(options.directory / "bugs")
    random.Random(0).shuffle(all_bugs)
    names = [f"change-{index}" for index in range(BRANCH_COUNT)]
    bugs = {
        name: all_bugs[(options.seed * options.bad + offset) % len(all_bugs)]
        for offset, name in enumerate(rng.sample(names, options.bad))
    }
    is_warm = options.tool in OUR_TOOLS and not options.cold
    with open_project(options, options.directory / "warm" if is_warm else None) as project:
        worktrees = project.create_branches(names, bugs, rng)
        os.sync()  # Otherwise the timing includes the writeback of the worktrees.
        start_time = time.time()
        seconds = time_call(TOOLS[options.tool], project.clone, worktrees, project.gate)
        if options.tool in OUR_TOOLS:
            details = project.summarize_journal(start_time, bugs)
        else:
            details = {"full_run_count": len(project.exit_log.read_text().split())}
        incorrect_branches = sorted(project.list_landed_branches() ^ (set(names) - set(bugs)))
    append_result(
        options.directory,
        tool=options.tool + " (cold)" * (options.tool in OUR_TOOLS and options.cold),
        seed=options.seed,
        bad_count=options.bad,
        seconds=round(seconds, 1),
        incorrect_branches=incorrect_branches,
        **details,
    )
    if incorrect_branches:
        raise SystemExit(f"Good branches did not land, or bad ones did: {incorrect_branches}")


def print_report(options: argparse.Namespace) -> None:
    """Print a table row for each burst, then the medians and the early probe's misses."""
    results = read_results(options.directory)
    gate_seconds = [result["gate_seconds"] for result in results if "gate_seconds" in result]
    lengths, misses = defaultdict(list), defaultdict(list)
    print("| tool | seed | bad | seconds | gate lengths | full runs | probes | first run failed |")
    for burst in (result for result in results if "tool" in result):
        length = burst["seconds"] / statistics.median(gate_seconds)
        cells = [burst[key] for key in ("tool", "seed", "bad_count", "seconds")]
        cells += [f"{length:.2f}", burst["full_run_count"]]
        cells += [burst.get(key, "") for key in ("probe_count", "first_full_run_failed")]
        print("|", " | ".join(map(str, cells)), "|", *burst["incorrect_branches"])
        lengths[f"{burst['tool']}, {burst['bad_count']} bad"].append(length)
        for bug in burst.get("bugs", ()):
            misses[f"{burst['tool']}, {bug['kind']}"].append(bug["reached_full_run"])
    print("The gate alone, in seconds:", *gate_seconds)
    for label, values in lengths.items():
        print(f"{label}: a median of {statistics.median(values):.2f} gate lengths")
    for label, values in misses.items():
        print(f"{label}: {sum(values)} of {len(values)} bugs reached a full run")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("clone", metavar="CLONE", type=lambda text: Path(text).resolve())
    parser.add_argument("directory", metavar="DIRECTORY", type=lambda text: Path(text).resolve())
    subparsers = parser.add_subparsers(required=True)

    def add_command(name: str, function, **defaults: object) -> argparse.ArgumentParser:
        subparser = subparsers.add_parser(name, help=function.__doc__)
        subparser.set_defaults(function=function, **defaults)
        return subparser

    bugs = add_command("find-bugs", save_bugs)
    bugs.add_argument("kind", choices=["revert", "mutation"])
    bugs.add_argument("command", help="runs the test files in its arguments, or else all")
    bugs.add_argument("--count", type=int, default=5)
    bugs.add_argument("--timeout", type=float, default=600)
    add_command("time-gate", time_gate)
    add_command("warm-up", warm_up, tool="batten-invoke")
    burst = add_command("burst", run_burst)
    burst.add_argument("--tool", choices=TOOLS, default="batten-invoke")
    burst.add_argument("--seed", type=int, default=0)
    burst.add_argument("--bad", type=int, default=2, help="the number of branches with a bug")
    burst.add_argument("--cold", action="store_true", help="do not use the result of warm-up")
    add_command("report", print_report)
    options = parser.parse_args()
    options.directory.mkdir(parents=True, exist_ok=True)
    options.function(options)


if __name__ == "__main__":
    main()
