"""Render the files that install the CI precondition in a project, and detect stale copies."""

import ast
import json
import shlex
import textwrap
from importlib.resources import files
from pathlib import Path

from batten_invoke.checkouts.execution import build_shell_argv
from batten_invoke.lease.wire_format import TRY_PREFIX

PRECONDITION_PATH = ".github/batten/precondition.py"
WORKFLOW_PATH = ".github/workflows/gate.yml"

_VENDORED_MODULES = ("lease/wire_format.py", "guards/precondition.py")
_VENDORED_DOCSTRING = '''"""Cancels a CI run while another branch holds the landing lease.

Written by batten-invoke's `inv init`, which also updates it. CI runs trunk's copy.
"""
'''
_WORKFLOW_TEMPLATE = """\
name: gate

on:
  pull_request:
    types: [opened, synchronize, reopened, ready_for_review]
  push:
    branches: ["{try_prefix}**"]

permissions: {{}}

jobs:
  gate:
    if: ${{{{ !github.event.pull_request.draft }}}}
    runs-on: ubuntu-latest
    permissions:
      contents: read
      actions: write # The first step cancels its own run.
    steps:
{step}\
      - uses: actions/checkout@v5
        with:
          ref: ${{{{ github.event.pull_request.head.sha || github.sha }}}}
          persist-credentials: false
"""


def render_precondition() -> dict[str, str]:
    """Return the vendored files that `inv init` writes and updates, by path."""
    sources = [_read_package_file(path) for path in _VENDORED_MODULES]
    return {PRECONDITION_PATH: _concatenate_modules(sources)}


def render_sample_workflow(*commands: str, setup: str | None = None) -> dict[str, str]:
    """Return, by path, a workflow whose job `gate` runs `setup`, and then each of `commands`."""
    step = textwrap.indent(read_workflow_step(), " " * 6)
    text = _WORKFLOW_TEMPLATE.format(try_prefix=TRY_PREFIX, step=step)
    for command in filter(None, (setup, *commands)):
        # The runner's default shell has no pipefail, so `pytest | tee log` would always pass.
        if (argv := build_shell_argv(command)) != ["/bin/sh", "-c", command]:
            command = shlex.join(argv)
        escaped = command.replace("${{", "${{ '${{' }}")
        text += f"      - run: {json.dumps(escaped, ensure_ascii=False)}\n"
    return {WORKFLOW_PATH: text}


def read_workflow_step() -> str:
    """Return the precondition step, as an item of a YAML list.

    Users' workflows are compared with its `if`, `env` and `run`, so those must not change.
    """
    return _read_package_file("guards/step.yml")


def find_stale_precondition(root: Path) -> list[str]:
    """Return the path of each vendored file in `root` that is missing or out of date."""
    return [
        path
        for path, expected in render_precondition().items()
        if not (root / path).is_file()
        or _normalize_source((root / path).read_bytes()) != _normalize_source(expected.encode())
    ]


def _read_package_file(path: str) -> str:
    return files("batten_invoke").joinpath(path).read_text(encoding="utf-8")


def _concatenate_modules(sources: list[str]) -> str:
    """Return `sources` as one module, which CI can fetch in a single request."""
    imports, bodies = set(), []
    for source in sources:
        nodes = [n for n in ast.parse(source).body if isinstance(n, ast.Import | ast.ImportFrom)]
        imports |= {line for line in map(ast.unparse, nodes) if "batten_invoke" not in line}
        bodies.append("\n".join(source.split("\n")[nodes[-1].end_lineno :]))
    future_imports = {line for line in imports if "__future__" in line}
    others = sorted(imports - future_imports, key=lambda line: (line.startswith("from"), line))
    return "\n".join([_VENDORED_DOCSTRING, *future_imports, "", *others, "\n".join(bodies)])


def _normalize_source(source: bytes) -> list[str] | None:
    """Return the statements of `source` in a form that a formatter or import sorter preserves."""
    try:
        statements = ast.parse(source).body
    except (SyntaxError, ValueError, RecursionError):
        return None
    return sorted(" ".join(ast.unparse(statement).split()) for statement in statements)
