"""How long the commands take, and how that grows with the size of the repository."""

import json
import subprocess
import time
from collections.abc import Iterator
from functools import partial

from benchmarks.measurement import (
    Row,
    Trial,
    create_sandbox,
    format_ratio,
    measure_medians,
    queue_branches,
    time_call,
)
from benchmarks.strategies import CONSOLE_SCRIPT
from tests.sandbox import TASKS, Repository

# The product's retention limits, from docs/reference.md.
MAX_LOCAL_OUTCOMES, MAX_SHARED_OUTCOMES, MAX_JOURNAL_BYTES = 1000, 50, 4 * 1024 * 1024
EMPTY_TASK = "from invoke import task\n\n@task\ndef empty(c):\n    pass\n"


def create_trial(clone: Repository, *argv: str) -> Trial:
    return partial(time_call, lambda: clone.start_process(*argv).expect_exit(0))


def time_landing(clone: Repository) -> float:
    """Time the landing of one new commit, then wait for its driver to exit."""
    clone.commit_files({"file": str(time.time())})
    seconds = create_trial(clone, *CONSOLE_SCRIPT, "land")()
    clone.sandbox.wait_for_exit()
    return seconds


def replicate_commits(clone: Repository, count: int) -> None:
    header = "commit refs/heads/work\ncommitter T <t@example.invalid> 1 +0000\ndata 0\n"
    stream = "".join(f"{header}M 644 inline file\ndata {len(str(n))}\n{n}\n" for n in range(count))
    stream = stream.replace("M ", f"from {clone.get_sha()}\nM ", 1)
    clone.run_git("fast-import", "--quiet", stdin=stream)
    clone.run_git("reset", "-q", "--hard")
    clone.run_git("push", "-q", "origin", "work:main")


def replicate_records(clone: Repository, count: int) -> None:
    """Copy the stored records of the one landing in `clone`, as if there had been `count`."""
    journal = clone.path / ".git/batten/journal.jsonl"
    events = journal.read_text()
    landings_per_file = MAX_JOURNAL_BYTES // len(events) + 1
    if count >= landings_per_file:
        journal.with_name("journal.1.jsonl").write_text(events * landings_per_file)
    journal.write_text(events * (count % landings_per_file))

    (path,) = clone.path.glob(".git/batten/*/trunks/*/outcomes/*.json")
    outcome = json.loads(path.read_text())
    outcomes = [outcome | {"id": f"{n:020}-{n:016}"} for n in range(min(count, MAX_LOCAL_OUTCOMES))]
    for each in outcomes:
        path.with_stem(each["id"]).write_text(json.dumps(each))

    rewrites, sha = path.parent.with_name("landed"), clone.get_sha()
    rewrites.mkdir(exist_ok=True)
    for index in range(count):
        (rewrites / f"{index:040}").symlink_to(sha)

    state = {"format": 1, "next_checkout": count, "outcomes": outcomes[:MAX_SHARED_OUTCOMES]}
    empty_tree = clone.run_git("mktree", stdin="")
    commit = clone.run_git("commit-tree", empty_tree, stdin=json.dumps(state))
    clone.run_git("push", "-q", "origin", f"+{commit}:refs/heads/batten-state/main")


def measure_repository_size(
    round_count: int = 7,
    landed_count: int = 10_000,
    worktree_count: int = 50,
    queued_count: int = 200,
) -> Iterator[Row]:
    with create_sandbox() as sandbox:
        large, small = clones = [sandbox.create_project(land={"gate": "true"}) for _ in range(2)]
        for clone in clones:
            clone.run_git("switch", "-qc", "work")
            time_landing(clone)
        replicate_commits(large, landed_count)
        replicate_records(large, landed_count)
        trials = [partial(time_landing, clone) for clone in clones]
        yield "`land`", "at most 1.2x", format_ratio(*measure_medians(round_count, *trials))

        # `prune` lists only branches that have had a commit of their own.
        for clone, count in (large, worktree_count), (small, 1):
            for index in range(count):
                clone.add_worktree(f"landed-{index}", {f"landed-{index}": ""})
                clone.run_git("merge", "-q", "--ff-only", f"landed-{index}")
            clone.run_git("push", "-q", "origin", "work:main")
        queue_branches(large, [f"queued-{index}" for index in range(queued_count)])
        for command in ("status", "logs", "prune", "stats"):
            large.run_inv("lock", "renew")
            trials = [create_trial(clone, *CONSOLE_SCRIPT, command) for clone in clones]
            yield f"`{command}`", "", format_ratio(*measure_medians(round_count, *trials))
        assert len(large.run_inv("status", "--json").json["queue"]) == queued_count
        assert large.run_inv("prune").stdout.count("landed-") >= worktree_count


def measure_import(round_count: int = 30) -> Iterator[Row]:
    with create_sandbox() as sandbox:
        files = {"tasks.py": TASKS + EMPTY_TASK, "baseline.py": EMPTY_TASK}
        clone = sandbox.create_project(files)
        trials = [create_trial(clone, "inv", "-c", name, "empty") for name in ("tasks", "baseline")]
        result = format_ratio(*measure_medians(round_count, *trials))
    yield "a user's own Invoke task, with ours imported against without", "at most 1.1x", result


def measure_ready_guard(round_count: int = 30) -> Iterator[Row]:
    tool_call = b'{"tool_name": "Bash", "tool_input": {"command": "git status && ls -l"}}'
    trials = [
        partial(time_call, subprocess.run, ["python", *arguments], input=tool_call, check=True)
        for arguments in (["-m", "batten_invoke", "ready-guard"], ["-c", ""])
    ]
    with create_sandbox():
        result = format_ratio(*measure_medians(round_count, *trials))
    yield "the agent hook on an unrelated command", "at most 3x bare Python", result


BENCHMARKS = {
    "import": measure_import,
    "ready_guard": measure_ready_guard,
    "repository_size": measure_repository_size,
}
