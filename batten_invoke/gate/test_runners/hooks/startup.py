"""Runs when Python starts, and hooks each test runner when the process imports it."""

from __future__ import annotations

import os
import sys
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from types import ModuleType

TYPE_CHECKING = False  # Importing `typing` would slow down every process.
if TYPE_CHECKING:
    from collections.abc import Sequence
    from typing import Any


def _hook_pytest(module: Any) -> None:
    # PYTEST_PLUGINS would break a pytest whose PYTHONPATH was replaced, and an entry point would
    # show in `pip freeze`.
    original = module.get_config

    def get_config(*args: Any, **kwargs: Any) -> Any:
        config = original(*args, **kwargs)
        if hasattr(config, "stash"):  # pytest 7 or later.
            try:
                from .pytest_hook import SessionPlugin
            except Exception:
                return config
            config.pluginmanager.register(SessionPlugin())
        return config

    module.get_config = get_config


def _hook_unittest(_module: Any) -> None:
    from .unittest_hook import install_hook

    install_hook()


def _hook_tox(module: Any) -> None:
    """Make tox, which filters the environment, pass the session to its commands."""
    session = os.environ["BATTEN_TEST_SESSION"]
    original = module.MANAGER.tox_before_run_commands

    def add_variables(tox_env: Any) -> None:
        original(tox_env)
        try:
            entries = filter(None, [session, tox_env.environment_variables.get("PYTHONPATH")])
            variables = {"BATTEN_TEST_SESSION": session, "PYTHONPATH": os.pathsep.join(entries)}
            tox_env.conf["set_env"].update(variables)
        except Exception:
            return

    # tox unregisters every plugin that it did not discover itself.
    module.MANAGER.tox_before_run_commands = add_variables


_HOOKS = {
    "_pytest.config": _hook_pytest,
    "tox.plugin.manager": _hook_tox,
    "unittest.main": _hook_unittest,
}


class _HookingLoader(SourceFileLoader):
    def exec_module(self, module: ModuleType) -> None:
        super().exec_module(module)
        try:
            _HOOKS[self.name](module)
        except Exception:  # An unknown version of the runner must still run its tests.
            return


class _HookingFinder:
    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        spec = PathFinder.find_spec(name, path) if name in _HOOKS else None
        if spec and type(spec.loader) is SourceFileLoader:
            spec.loader = _HookingLoader(name, spec.loader.path)
        return spec


def install_finder() -> None:
    sys.meta_path.insert(sys.meta_path.index(PathFinder), _HookingFinder())
