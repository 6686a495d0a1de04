"""Giving each parallel test runner its share of the cores."""

import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path

from batten_invoke.gate.test_runners.adapter import HOOK_DIRECTORY, list_node_manifests
from batten_invoke.gate.test_runners.node import can_preload_hook, format_preload_option
from batten_invoke.isolation.worktree_paths import read_text

# By variable, the pattern with which a project sets the count itself in one of _PROJECT_FILES.
_WORKER_VARIABLES = {
    "BATTEN_MAX_WORKERS": "BATTEN_MAX_WORKERS",  # For jest and vitest, through node_hook.cjs.
    "CARGO_BUILD_JOBS": r"(?m)^\s*(build\.)?jobs\b|CARGO_BUILD_JOBS",
    "GOMAXPROCS": "GOMAXPROCS",
    "PYTEST_XDIST_AUTO_NUM_WORKERS": "PYTEST_XDIST_AUTO_NUM_WORKERS",
    "RUST_TEST_THREADS": "RUST_TEST_THREADS",
}
_PROJECT_FILES = (".cargo/config.toml", ".cargo/config", "Makefile")


def limit_workers(
    env: Mapping[str, str], cap: int, directory: Path | None = None
) -> dict[str, str]:
    """Return `env` with default worker counts that let `cap` concurrent runs share the cores.

    A count that `env` or the project in `directory` sets is kept: its tests may have to be serial.
    """
    if cap <= 1:
        return dict(env)
    worker_count = str(max(1, _count_cores() // cap))
    directories = [directory, *directory.parents, *directory.glob("*/")] if directory else []
    paths = (parent / name for parent in directories for name in _PROJECT_FILES)
    settings = "\n".join(map(read_text, paths))
    names = (name for name, regex in _WORKER_VARIABLES.items() if not re.search(regex, settings))
    return {**dict.fromkeys(names, worker_count), **env}


def limit_command_workers(argv: Sequence[str], env: Mapping[str, str], cap: int) -> dict[str, str]:
    """Call `limit_workers` for `argv`, which runs in the current directory with no test session."""
    directory = Path.cwd()
    result = limit_workers(env, cap, directory)
    if cap > 1 and "node_hook.cjs" not in (options := result.get("NODE_OPTIONS", "")):
        scripts = "\n".join([*argv, *map(read_text, list_node_manifests(directory))])
        if can_preload_hook(directory, scripts):
            result["NODE_OPTIONS"] = f"{format_preload_option(HOOK_DIRECTORY)} {options}".strip()
    return result


def _count_cores() -> int:
    get_affinity = getattr(os, "sched_getaffinity", None)  # macOS has none.
    return len(get_affinity(0)) if get_affinity else os.cpu_count() or 1
