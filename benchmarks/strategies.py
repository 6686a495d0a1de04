"""Strategies that land the branches of `worktrees`, each through its own command line."""

import json
import sys
from collections.abc import Callable, Sequence
from pathlib import Path

from tests.sandbox import Process, Repository, write_script

# Takes the clone, the worktrees and the gate's command. Returns when each branch has an outcome.
Strategy = Callable[[Repository, Sequence[Repository], str], None]

# Absolute, because a real project's environment comes first on PATH.
INV, MERGETRAIN = (Path(sys.executable).with_name(name) for name in ("inv", "mergetrain"))
CONSOLE_SCRIPT = (sys.executable, "-m", "batten_invoke")
NPM_QUEUE = "claude-code-merge-queue"
NPM_QUEUE_CONFIG = {f"{NPM_QUEUE}.config.mjs": "export default {checkCommand: process.env.GATE};\n"}

FLOCK_SCRIPT = (
    "git fetch -q origin && git rebase -q origin/main && $GATE && git push -q origin HEAD:main"
)


def wait_for_all(processes: Sequence[Process]) -> None:
    for process in processes:
        process.popen.wait()


def land_with_batten(clone: Repository, worktrees: Sequence[Repository], gate: str) -> None:
    wait_for_all([worktree.start_process(*CONSOLE_SCRIPT, "land") for worktree in worktrees])


def land_with_inv(clone: Repository, worktrees: Sequence[Repository], gate: str) -> None:
    wait_for_all([worktree.start_process(INV, "land") for worktree in worktrees])


def land_with_mergetrain(clone: Repository, worktrees: Sequence[Repository], gate: str) -> None:
    """Use mergetrain's best case: approve every branch in advance, then run its daemon once."""
    config = clone.sandbox.make_unique_path("mergetrain")
    config.write_text(json.dumps({"version": 2, "gates": [{"name": "gate", "run": gate}]}))
    command = [MERGETRAIN, "--config", config, "--repo", clone.path]
    for worktree in worktrees:
        branch = worktree.run_git("branch", "--show-current")
        options = ["--task", branch, "--branch", branch, "--worktree", worktree.path]
        clone.start_process(*command, "enqueue", *options, "--auto").expect_exit(0)
    wait_for_all([clone.start_process(*command, "daemon", "--once")])


def land_with_npm_queue(clone: Repository, worktrees: Sequence[Repository], gate: str) -> None:
    """Use claude-code-merge-queue, with NPM_QUEUE_CONFIG on trunk. Its hook here skips `npx`."""
    write_script(clone.path / ".git/hooks/pre-push", f"exec {NPM_QUEUE} check-push")
    wait_for_all([each.start_process(NPM_QUEUE, "land", env={"GATE": gate}) for each in worktrees])


def land_with_flock(clone: Repository, worktrees: Sequence[Repository], gate: str) -> None:
    argv = ["flock", clone.sandbox.make_unique_path("lock"), "sh", "-c", FLOCK_SCRIPT]
    wait_for_all([each.start_process(*argv, env={"GATE": gate}) for each in worktrees])
