"""The adapters of pytest, and of unittest and Django. Their hooks load through `sitecustomize`."""

import os
import re
from pathlib import Path

from batten_invoke.gate.test_runners.adapter import (
    HOOK_PACKAGE,
    Adapter,
    Execution,
    Instrumentation,
)
from batten_invoke.isolation.startup_hook import RUN_SHADOWED_SITECUSTOMIZE

# Any version of Python may run this. Its last lines extend the `finally` block before them.
_SITECUSTOMIZE = f"""\
import os, sys
import {HOOK_PACKAGE}
{RUN_SHADOWED_SITECUSTOMIZE}\
    if sys.version_info >= (3, 8):
        from {HOOK_PACKAGE}.startup import install_finder
        install_finder()
"""
_PROGRAMS = ("python", "python3", "pytest", "coverage", "django-admin", "uv", "poetry", "pdm")


class _PythonAdapter(Adapter):
    def instrument_runner(self, instrumentation: Instrumentation) -> None:
        directory = instrumentation.session_directory
        (directory / "sitecustomize.py").write_text(_SITECUSTOMIZE)
        instrumentation.prepend_variable("PYTHONPATH", str(directory), os.pathsep, _PROGRAMS)


class UnittestAdapter(_PythonAdapter):
    runner = "unittest"


class PytestAdapter(_PythonAdapter):
    """Its test ids have no prefix, because the installed plugin writes them to BATTEN_FAILURES."""

    runner = "pytest"
    file_separator = "::"

    def format_id(self, test: str) -> str:
        return test

    def parse_id(self, test_id: str, directory: Path) -> str | None:
        is_node_id = re.match(r"[^[][^:]*[./][^:]*::|[^[].*\.py$", test_id)
        # A conftest.py can fail as its directory, and can collect any file below it.
        paths = [] if test_id.startswith("[") else [Path(test_id), *Path(test_id).parents[:-1]]
        conftests = (directory / path / "conftest.py" for path in paths)
        return test_id if is_node_id or any(map(os.path.isfile, conftests)) else None

    def is_covered(self, test: str, execution: Execution) -> bool:
        # If pytest never ran, the id came from a script, which promises to run it.
        has_run = any(record.runner == self.runner for record in execution.records)
        return not has_run or super().is_covered(test, execution)
