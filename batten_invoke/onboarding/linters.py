"""Detecting the linters and type checkers that a project configures, and trying them on HEAD."""

import re
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from time import monotonic

from batten_invoke.checkouts.execution import CommandContext
from batten_invoke.config import StepConfig
from batten_invoke.errors import BattenError
from batten_invoke.filesystem import read_tail, remove_path
from batten_invoke.gate.output_tail import strip_escape_codes
from batten_invoke.git.cli import Git
from batten_invoke.messages import format_list
from batten_invoke.onboarding.detection import (
    NODE_LAUNCHERS,
    Recipe,
    build_node_recipe,
    find_nox_command,
    find_uv_command,
    get_node_client,
    merge_recipes,
    read_node_scripts,
)
from batten_invoke.onboarding.gate_environment import GateEnvironment
from batten_invoke.onboarding.project_files import TrackedFiles

LINTER_TIMEOUT = 120  # For each linter, and for the setup.
_NO_HOOKS = ("-c", "core.hooksPath=/dev/null")


def add_linters(
    recipe: Recipe,
    files: TrackedFiles,
    environment: GateEnvironment,
    write_new_files: Callable[[Path], object],
    on_message: Callable[[str], None],
) -> tuple[Recipe, dict[str, str]]:
    """Return `recipe` preceded by the configured linters that pass, the fastest first.

    Also return why each other linter was omitted, by command. They run in a temporary clone of
    HEAD, where one that rewrites files does no harm. `write_new_files` receives that clone's root,
    because what `init` writes must pass too.
    """
    if not (linters := [*_detect_python_linters(files), *_detect_node_linters(files)]):
        return recipe, {}
    durations, omissions = {}, {}
    directory = Path(tempfile.mkdtemp(prefix="batten-init-")).resolve()
    try:
        trial = _LinterTrial(directory / files.root.name, environment)
        clone_failure = trial.create_clone(files.root, write_new_files)
        for linter in linters:
            command = linter.steps[0].command
            on_message(f"Trying `{command}` in a temporary clone.")
            failure = clone_failure or trial.prepare_linter(command, linter.setup)
            start_time = monotonic()
            if failure := failure or trial.run_command(command):
                omissions[command] = failure
            else:
                durations[linter] = monotonic() - start_time
    finally:
        remove_path(directory)
    return merge_recipes([*sorted(durations, key=durations.__getitem__), recipe]), omissions


class _LinterTrial:
    """Runs linters in a clone at `root`. Each method returns a description of its failure."""

    def __init__(self, root: Path, environment: GateEnvironment) -> None:
        self._git = Git(root)
        self._environment = environment
        self._context = CommandContext(root, environment.variables, root / ".git/linters.log")
        self._setup_failures: dict[str, str | None] = {}

    def create_clone(self, source: Path, write_new_files: Callable[[Path], object]) -> str | None:
        git, root = Git(source), self._context.directory
        if not (sha := git.resolve_commit("HEAD")):
            return "there is no commit to try it on"
        try:
            git(*_NO_HOOKS, "clone", "--quiet", "--shared", "--no-checkout", str(source), str(root))
            self._git(*_NO_HOOKS, "checkout", "--quiet", "--force", "--detach", sha)
            write_new_files(root)
            self._git(*_NO_HOOKS, "add", "--all")
        except BattenError as error:
            return f"the temporary clone failed: {error}"
        return None

    def prepare_linter(self, command: str, setup: str | None) -> str | None:
        """Restore the tracked files, and run `setup` unless it has already run."""
        if missing := self._environment.find_missing_programs(setup or command):
            return missing[0].problem
        self._git(*_NO_HOOKS, "checkout", "--quiet", "--", ".")
        if command.startswith("uv run "):  # Installing must not count as the first linter's time.
            setup = "uv sync --frozen || true"
        if setup and setup not in self._setup_failures:
            self._setup_failures[setup] = self.run_command(setup)
        failure = self._setup_failures.get(setup or "")
        return failure and f"its setup, `{setup}`, failed: {failure}"

    def run_command(self, command: str) -> str | None:
        result = self._context.run_command(command, LINTER_TIMEOUT)
        if result.timed_out:
            return result.format_reason()
        if result.exit_status:
            output = read_tail(self._context.log, 4096).decode(errors="replace")
            last_line = strip_escape_codes(output).strip().splitlines()[-1].strip()
            return f"{result.format_reason()} ({last_line[:120]})"
        # A linter that fixes what it finds would pass a commit that still has the fault.
        modified_paths = self._git("diff", "--name-only").splitlines()
        return f"it modifies {format_list(modified_paths)}" if modified_paths else None


def _detect_python_linters(files: TrackedFiles) -> Iterator[Recipe]:
    def create_linter(name: str, tool: str, *arguments: str) -> Recipe:
        command = " ".join(filter(None, (find_uv_command(files, tool), tool, *arguments)))
        return Recipe((StepConfig(name, command),))

    tools = files.read_table("pyproject.toml", "tool")
    if "ruff" in tools or files.paths & {"ruff.toml", ".ruff.toml"}:
        yield create_linter("ruff", "ruff", "check --no-fix .")
        if files.search_paths(r"ruff[ .-]format|^\[format\]", "*", ".github/workflows/*"):
            yield create_linter("ruff format", "ruff", "format --check .")
    ini_text = "\n".join(map(files.read_text, ("mypy.ini", ".mypy.ini", "setup.cfg")))
    if "mypy" in tools or "[mypy]" in ini_text:
        keys = {*files.read_table("pyproject.toml", "tool", "mypy")}
        for section in re.findall(r"(?ms)^\[mypy\](.*?)(?=^\[|\Z)", ini_text):
            keys.update(re.findall(r"(?m)^\w+", section))
        target = "src" if files.list_paths("src/**/*.py") else "."
        has_targets = keys & {"files", "packages", "modules"}
        yield create_linter("mypy", "mypy", "" if has_targets else target)
    if ".pre-commit-config.yaml" in files.paths:
        yield create_linter("pre-commit", "pre-commit", "run --all-files")
    if command := find_nox_command(files, "lint"):
        yield Recipe((StepConfig("nox lint", command),))


def _detect_node_linters(files: TrackedFiles) -> Iterator[Recipe]:
    client, scripts = get_node_client(files), read_node_scripts(files)

    def create_linter(tool: str, arguments: str, *script_names: str) -> Iterator[Recipe]:
        """Prefer the project's own script for `tool`. Skip a tool that its test script runs."""
        names = [name for name in script_names if re.search(rf"\b{tool}\b", scripts.get(name, ""))]
        test_script = f"{scripts.get('pretest')} {scripts.get('test')} {scripts.get('posttest')}"
        if re.search(rf"\b({'|'.join([tool, *names])})\b", test_script):
            return
        if names and not re.search("--(fix|write|watch)", scripts[names[0]]):
            command = f"{client} run {names[0]}"
        else:
            command = f"{NODE_LAUNCHERS[client]} {tool} {arguments}"
        yield build_node_recipe(files, StepConfig(tool, command))

    if "package.json" not in files.paths:
        return
    has_config = files.list_paths("eslint.config.*", ".eslintrc*")
    if has_config or files.read_value("package.json", "eslintConfig"):
        yield from create_linter("eslint", ".", "lint")
    if "tsconfig.json" in files.paths:
        # Without --build, a config that only has references checks no file.
        has_references = '"references"' in files.read_text("tsconfig.json")
        arguments = "--build" if has_references else "--noEmit"
        yield from create_linter("tsc", arguments, "typecheck", "type-check")
