"""Importing this module in a noxfile registers each task as a session: `nox -s land -- --squash`.

If the noxfile already has a session with a task's name, that task becomes `batten-NAME`.
"""

import sys

import nox
import nox.registry

from batten_invoke.cli.declarations import COMMANDS
from batten_invoke.cli.script import run_tasks
from batten_invoke.messages import task_invocations

__all__: list[str] = []


def _register_session(task: str) -> None:
    def run_session(session: nox.Session) -> None:
        # The noxfile may have replaced some of these sessions after the import.
        for name, registered in nox.registry.get().items():
            if registered.func.__module__ == __name__:
                task_invocations[name.removeprefix("batten-")] = f"nox -s {name} --"
        if exit_status := run_tasks([task, *session.posargs]):
            sys.exit(exit_status)  # With `session.error`, nox would exit with 1 for every failure.

    run_session.__doc__ = COMMANDS[task].body.__doc__
    name = f"batten-{task}" if task in nox.registry.get() else task
    nox.session(name=name, venv_backend="none", default=False)(run_session)


for _task in COMMANDS:
    _register_session(_task)
