"""This project's own tasks, beside the product's."""

import os
import subprocess
import sys

from invoke import Exit, task

import batten_invoke
from batten_invoke.tasks import *  # noqa: F403


def _run_command(*argv: str) -> None:
    if status := subprocess.run(argv).returncode:
        raise Exit(code=status)


@task(
    help={
        "only": "Run only the tests whose names match, as pytest's -k does.",
        "quick": "Skip the tests that are marked slow.",
    }
)
def test(c, only="", quick=False):
    """Run the tests, under the cap."""
    worker_count = (os.cpu_count() or 1) + 2  # The tests spend part of their time waiting.
    selection = ("-k", only, "-m", "not slow" if quick else "")
    with batten_invoke.slot():
        # With larger chunks, one worker is still running a file of slow tests when the rest end.
        _run_command("pytest", "-q", f"-n{worker_count}", "--maxschedchunk=1", *selection)


@task
def lint(c):
    """Check the style, the types, and which way the imports point."""
    _run_command("ruff", "check", ".")
    _run_command("ruff", "format", "--check", ".")
    _run_command("mypy")
    _run_command("lint-imports")


@task
def demo(c):
    """Land eight branches of a small project at once."""
    _run_command(sys.executable, "scripts/demo.py")


@task(help={"only": "Run just this one, such as mixed_burst."})
def bench(c, only=""):
    """Run every benchmark, and print the tables of docs/benchmarks.md."""
    _run_command(sys.executable, "-m", "pip", "install", "--quiet", "-e", ".[bench]")
    _run_command(sys.executable, "-m", "benchmarks", *only.split())
