"""Eight worktrees of a small project run `inv land` at once. One fails, one conflicts."""

import argparse
import json
import os
import re
import subprocess
import tempfile
from pathlib import Path

from rich.console import CONSOLE_SVG_FORMAT, Console
from rich.text import Text

OUTCOME_COLOURS = {"landed": "green", "blamed": "red", "refused": "yellow"}
PROJECT_FILES = {
    "tasks.py": "from batten_invoke.tasks import *\n",
    "batten.toml": '[land]\ngate = "python -m pytest -q"\n\n[queue]\ncap = 2\n',
    ".gitignore": "__pycache__/\n",
    "NAME": "units\n",
    "units/__init__.py": "",
    "units/length.py": "def to_metres(feet):\n    return feet * 0.3048\n",
    "tests/test_length.py": (
        "from units.length import to_metres\n\n\n"
        "def test_to_metres():\n    assert round(to_metres(10), 3) == 3.048\n"
    ),
}


def render_converter(name: str, factor: int) -> dict[str, str]:
    """Return the files of a module that multiplies by `factor`, and of its test."""
    return {
        f"units/{name}.py": f"def convert(value):\n    return value * {factor}\n",
        f"tests/test_{name}.py": (
            f"from units.{name} import convert\n\n\n"
            f"def test_{name}():\n    assert convert(2) == {2 * factor}\n"
        ),
    }


BRANCH_FILES = {
    "add/minutes": render_converter("minutes", 60),
    "add/hours": render_converter("hours", 3600),
    "tune/rounding": {"units/length.py": "def to_metres(feet):\n    return feet * 0.3\n"},
    "add/dozens": render_converter("dozens", 12),
    "add/weeks": render_converter("weeks", 7),
    "name/measures": {"NAME": "measures\n"},
    "add/kilos": render_converter("kilos", 1000),
    "add/bytes": render_converter("bytes", 8),
}


def run_command(directory: Path, *argv: str | Path) -> str:
    return subprocess.check_output(argv, cwd=directory, text=True)


def commit_files(worktree: Path, files: dict[str, str], message: str) -> None:
    for name, text in files.items():
        (worktree / name).parent.mkdir(exist_ok=True)
        (worktree / name).write_text(text)
    run_command(worktree, "git", "add", ".")
    run_command(worktree, "git", "commit", "-qm", message)


def create_worktrees(root: Path) -> list[Path]:
    """Create a remote and a clone in the directory `root`, with a worktree for each branch."""
    clone = root / "units"
    run_command(root, "git", "init", "-q", "--bare", "-b", "main", "origin.git")
    run_command(root, "git", "init", "-q", "-b", "main", clone)
    run_command(clone, "git", "remote", "add", "origin", root / "origin.git")
    commit_files(clone, PROJECT_FILES, "Start")
    worktrees = {branch: root / branch.replace("/", "-") for branch in BRANCH_FILES}
    for branch, worktree in worktrees.items():
        run_command(clone, "git", "worktree", "add", "-q", "-b", branch, worktree)
        commit_files(worktree, BRANCH_FILES[branch], branch)
    commit_files(clone, {"NAME": "conversions\n"}, "Rename the project")
    run_command(clone, "git", "push", "-q", "origin", "main")
    return list(worktrees.values())


def land_concurrently(worktrees: list[Path], console: Console) -> None:
    streams = {"stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
    argv = ["inv", "land", "--json"]
    for client in [subprocess.Popen(argv, cwd=worktree, **streams) for worktree in worktrees]:
        result = json.loads(client.communicate()[0])
        label = (f"  {result['outcome']:8} ", OUTCOME_COLOURS.get(result["outcome"], ""))
        console.print(Text.assemble(label, result["reason"]))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--svg", metavar="PATH", help="also render the output to this SVG file")
    svg_path = parser.parse_args().svg
    console = Console(record=True, width=96, markup=False, highlight=False)
    with tempfile.TemporaryDirectory(prefix="batten-demo-", ignore_cleanup_errors=True) as path:
        root = Path(path)
        (root / "gitconfig").write_text("[user]\nname = Demo\nemail = demo@example.invalid\n")
        os.environ["GIT_CONFIG_GLOBAL"] = str(root / "gitconfig")
        os.environ["XDG_STATE_HOME"] = str(root / "state")
        worktrees = create_worktrees(root)
        console.print(f"{len(worktrees)} worktrees run `inv land` at once:\n", style="bold")
        land_concurrently(worktrees, console)
        stats = json.loads(run_command(root / "units", "inv", "stats", "--json"))
        console.print(
            f"\n{stats['landed']} landed, for {stats['gate_runs']} full test "
            f"runs and {stats['probe_runs']} probes of just the failing test.",
            style="bold",
        )
    if svg_path:
        # Rich's default template downloads a font.
        template = re.sub(r"(?s)@font-face \{\{.*?\}\}\s*", "", CONSOLE_SVG_FORMAT)
        console.save_svg(svg_path, title="scripts/inv demo", code_format=template)


if __name__ == "__main__":
    main()
