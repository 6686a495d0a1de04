"""The pytest plugin. Every pytest run loads it, so it imports the rest only on demand."""

import os
from collections.abc import Generator
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import pytest

from batten_invoke.slots.context import find_worktree_root, has_slot_marker, hold_slot

_OPTIONS_THAT_RUN_NO_TESTS = (
    "cacheshow",
    "collectonly",
    "help",
    "markers",
    "setupplan",
    "show_fixtures_per_test",
    "showfixtures",
    "version",
)


@pytest.hookimpl(tryfirst=True)
def pytest_configure(config: pytest.Config) -> None:
    worker_input = getattr(config, "workerinput", None)
    if worker_input is None:
        if os.environ.get("BATTEN_FAILURES") or os.environ.get("BATTEN_FOCUS"):
            from batten_invoke.gate.test_runners.hooks.pytest_hook import configure_from_protocol

            configure_from_protocol(config, find_worktree_root(config.invocation_params.dir))
    elif "batten_probe" in worker_input:
        from batten_invoke.gate.test_runners.hooks.pytest_hook import configure_worker

        configure_worker(config)

    runs_tests = not any(config.getoption(name, None) for name in _OPTIONS_THAT_RUN_NO_TESTS)
    if worker_input is None and runs_tests and _load_cap(config):
        stack = ExitStack()
        config.add_cleanup(stack.close)
        stack.enter_context(hold_slot(_find_worktree(config), "pytest"))


@pytest.hookimpl(hookwrapper=True, optionalhook=True)
def pytest_xdist_auto_num_workers(config: pytest.Config) -> Generator[None, Any, None]:
    cap = _load_cap(config)
    outcome = yield
    if cap and not os.environ.get("PYTEST_XDIST_AUTO_NUM_WORKERS"):
        outcome.force_result(max(1, outcome.get_result() // cap))


def _find_worktree(config: pytest.Config) -> Path:
    """Return the tests' worktree, or the caller's if `-c` or `--rootdir` is outside any."""
    worktree = find_worktree_root(config.rootpath)
    if os.path.lexists(worktree / ".git"):
        return worktree
    return find_worktree_root(config.invocation_params.dir)


def _load_cap(config: pytest.Config) -> int:
    worktree = _find_worktree(config)
    if not (os.environ.get("BATTEN_TEST_CAP") or _may_have_queue_table(worktree / "batten.toml")):
        return 0
    from batten_invoke.errors import InvalidRequestError
    from batten_invoke.slots.semaphore import load_queue_config

    try:
        return load_queue_config(worktree).cap
    except InvalidRequestError as error:
        if has_slot_marker():
            return 0  # The outer run has already applied its cap.
        raise pytest.UsageError(str(error)) from None


def _may_have_queue_table(config_path: Path) -> bool:
    try:
        with config_path.open("rb") as file:
            return b"queue" in file.read(1024 * 1024).lower()
    except OSError:
        return False
