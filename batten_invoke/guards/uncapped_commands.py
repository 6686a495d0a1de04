"""Finding the test commands that take no slot: neither `queue` nor our pytest plugin caps them.

The agent hook denies them, so a command is reported only if it is known to run tests uncapped.
"""

import json
import os
import re
import shlex
import shutil
import subprocess
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path

from batten_invoke.guards.shell import Command, changes_path, flatten_arguments, list_commands
from batten_invoke.messages import format_command
from batten_invoke.slots.context import find_worktree_root, has_slot_marker

_TAKES_SLOT = re.compile(r"\b(inv|invoke|batten[-_]invoke) (batten\.)?queue\b")
_MENTIONS_PACKAGE = re.compile(r"batten[-_]invoke")
_VALUE_OPTION = (
    r"-[CFpwW]|--(?:with|group|extra|package|python|project|directory|prefix|filter|workspace|dir"
    r"|cwd|import|require|loader)"
)
_OPTION = rf"(?: (?:(?:{_VALUE_OPTION}) [^-\s]\S*|[-+]\S+))"
_OPTIONS = f"{_OPTION}*+"
# The programs that precede a test runner, each with its options, and the next one's directory.
_LAUNCHER = re.compile(
    r"(?:(?:(?P<manager>uv|poetry) run|uvx|python[\d.]*|p?npx|bunx|c8|nyc|cross-env(?: \w+=\S*)*"
    rf"|(?:npm|pnpm|yarn){_OPTIONS} (?:exec|dlx)){_OPTIONS} (?:\S*/)?)*"
)
_UNCAPPED_RUNNER = re.compile(
    rf"(vitest(@\S+)?(?! (init|list)\b)|jest(@\S+)?|mocha|unittest|node{_OPTION}* --test"
    rf"|(manage\.py|playwright|bun|deno|go){_OPTIONS} test"
    rf"|cargo{_OPTIONS} (test|t|nextest run))( |$)"
)
_NODE_SCRIPT = re.compile(
    rf"(?:npm|pnpm|yarn|bun){_OPTIONS}(?: workspace \S+)?(?: run| run-script)?{_OPTIONS} (\S+)"
)
_MAKE_TEST = re.compile(rf"make(?:{_OPTIONS} [^-\s]\S*)*?{_OPTIONS} tests?( |$)")
# Either the default sessions, or a selection that has one with a typical name.
_TEST_SESSIONS = re.compile(
    r"\w+( run| r)?$|.*( -[es] ?|--sessions?[ =]|,)(py[\d.]*|tests?)\b(?!-)"
)
_RUNS_NO_TESTS = re.compile(
    r" (-h|--?help|--version|--?list\S*|--no-run|--co|--collect-only|--fixtures|--markers"
    r"|--init|--show[Cc]onfig|--clearCache|--dry-run|--notest|--devenv|--install-only)( |$)"
    # A built-in subcommand takes precedence over a script of the same name.
    r"|^(p?npm|yarn|bun)( -\S+)* (ci|i|install|add|remove|update|upgrade|version|publish)( |$)"
    r"|^(go test( \S+)* -c|make( \S+)* -n|[nt]ox( \S+)* -[al]v?)( |$)"
)
_FIND_MODULE = "import importlib.util as u, sys; sys.exit(not u.find_spec('batten_invoke'))"
_LOOKUP_TIMEOUT = 10


def find_denial_reason(script: str, cwd: Path) -> str | None:
    """Return the reason to deny `script` if it would run tests outside a configured cap."""
    if has_slot_marker():
        return None
    for command, _ in find_uncapped_commands(script, cwd):
        from batten_invoke.slots.semaphore import load_queue_config

        worktree = find_worktree_root((cwd / command.directory).resolve())
        if cap := load_queue_config(worktree).cap:
            text = " ".join(command.source_arguments)
            return (
                f"`{text}` would bypass this project's cap of {cap} concurrent test runs. "
                f"Replace it with: {format_command('queue')} {text}"
            )
    return None


def find_uncapped_commands(script: str, cwd: Path) -> Iterator[tuple[Command, str]]:
    """Yield each command of `script` that runs tests with no slot, and how to cap it."""
    for command in list_commands(script):
        if (directory := cwd / command.directory).is_dir():
            checker = _CapChecker(directory.resolve(), is_path_known=not changes_path(script))
            if remediation := checker.find_remediation(command.arguments):
                yield command, remediation


class _CapChecker:
    """Each `_check` method returns how to cap a command, or None if it needs nothing."""

    def __init__(self, directory: Path, *, is_path_known: bool) -> None:
        self._directory = directory
        self._root = find_worktree_root(directory)
        self._is_path_known = is_path_known
        self._visited_scripts: set[str] = set()

    def find_remediation(self, arguments: Sequence[str]) -> str | None:
        text = re.sub(r"^\S*/", "", flatten_arguments(arguments))
        launcher = _LAUNCHER.match(text)
        assert launcher  # Every part of it is optional.
        call = text[launcher.end() :]
        program = call.partition(" ")[0]
        if _RUNS_NO_TESTS.search(call):
            return None
        if _UNCAPPED_RUNNER.match(call):
            return f"Run it as: {format_command('queue', *arguments)}"
        if script := _NODE_SCRIPT.match(call):
            return self._check_node_script(script[1], call[script.end() :])
        if _MAKE_TEST.match(call):
            return self._check_makefile()
        if program in ("tox", "nox"):
            return self._check_sessions(program, call)
        if program != "pytest" or _MENTIONS_PACKAGE.search(launcher[0]):
            return None
        if manager := launcher["manager"]:
            return self._check_managed_pytest(manager)
        return self._check_pytest(arguments[0])

    def _check_node_script(self, name: str, options: str) -> str | None:
        name, scripts = "test" if name == "t" else name, {}
        with suppress(ValueError, LookupError, TypeError):
            scripts = dict(json.loads(self._read_nearest("package.json"))["scripts"])
        if name not in scripts and name != "test":  # `yarn jest` runs an installed program.
            return self.find_remediation([name, *options.split()])
        script = str(scripts.get(name, ""))
        if name in self._visited_scripts or _TAKES_SLOT.search(script):
            return None
        self._visited_scripts.add(name)
        is_uncapped = any(self.find_remediation(each.arguments) for each in list_commands(script))
        if name == "test" and not is_uncapped and "pytest" not in script:
            # Its runner is unknown, and may be in another script or in a workspace member.
            paths = (
                p for depth in range(3) for p in self._root.glob("*/" * depth + "package.json")
            )
            manifests = (_read_text(path) for path in paths if "node_modules" not in path.parts)
            is_uncapped = not any(map(_TAKES_SLOT.search, manifests))
        remediation = f'In package.json, start the "{name}" script with: batten-invoke queue'
        return remediation if is_uncapped else None

    def _check_makefile(self) -> str | None:
        makefile = "".join(map(self._read_nearest, ("GNUmakefile", "makefile", "Makefile")))
        if _TAKES_SLOT.search(makefile) or re.search(r"(?i)pytest|\b[nt]ox\b", makefile):
            return None  # Which Python it runs is unknown.
        return "In the Makefile, start the test command with: batten-invoke queue"

    def _check_sessions(self, program: str, call: str) -> str | None:
        runs_tests = _TEST_SESSIONS.match(call.partition(" -- ")[0])
        names = ("tox.ini", "tox.toml") if program == "tox" else ("noxfile.py",)
        configs = map(self._read_nearest, (*names, "pyproject.toml"))
        if not runs_tests or any(map(_MENTIONS_PACKAGE.search, configs)):
            return None
        return f"Install batten-invoke in {program}'s test environment."

    def _check_managed_pytest(self, manager: str) -> str | None:
        manifests = self._read_nearest("pyproject.toml") + _read_text(self._root / "pyproject.toml")
        installed = self._root.glob(".venv/lib/*/site-packages/batten_invoke-*")
        if _MENTIONS_PACKAGE.search(manifests) or any(installed):
            return None
        return f"Run: {manager} add --group dev batten-invoke"

    def _check_pytest(self, program: str) -> str | None:
        """Look for our plugin in the environment of `program`: pytest, or a Python that runs it."""
        if "/" in program:
            program = os.path.normpath(self._directory / program)
            # The hook precedes the user's permission prompt, so it runs no arbitrary path.
            if Path(program).parent not in (self._root / ".venv/bin", self._root / "venv/bin"):
                return None
        elif not self._is_path_known:
            return None
        if not (python := shutil.which(program)):
            return None
        if not os.path.basename(program).startswith("python"):
            # The interpreter is beside the script. pipx puts only a symbolic link on PATH.
            python = os.path.join(os.path.dirname(os.path.realpath(python)), "python3")
        with suppress(OSError, subprocess.TimeoutExpired):
            if subprocess.run(
                [python, "-c", _FIND_MODULE],
                cwd=self._directory,
                env={**os.environ, "PYTHONSAFEPATH": "1"},
                input=b"",
                capture_output=True,
                timeout=_LOOKUP_TIMEOUT,
            ).returncode:
                return f"Install our plugin: {shlex.quote(python)} -m pip install batten-invoke"
        return None

    def _read_nearest(self, name: str) -> str:
        """Return the text of the file `name` in the directory or its nearest ancestor."""
        directories = (self._directory, *self._directory.parents)
        texts = (_read_text(d / name) for d in directories if d.is_relative_to(self._root))
        return next(filter(None, texts), "")


def _read_text(path: Path) -> str:
    return path.read_text("utf-8-sig", "replace") if path.is_file() else ""
