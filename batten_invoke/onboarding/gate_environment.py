"""Finding the programs and modules that a gate runs and this machine lacks."""

import os
import re
import shlex
import subprocess
import sys
from functools import cached_property
from pathlib import Path

from batten_invoke.errors import Diagnostic
from batten_invoke.git.cli import Git
from batten_invoke.guards.shell import changes_path, list_commands
from batten_invoke.isolation.environment import capture_environment

_FIND_MODULE = "import importlib.util as u, sys; sys.exit(not u.find_spec(sys.argv[1]))"
_LOOKUP_TIMEOUT = 60


def find_activation_command(root: Path, program: str) -> str | None:
    """Return the command that activates a nearby virtual environment that has `program`."""
    for prefix in (root / ".venv", root / "venv", Path(sys.prefix)):
        if (prefix / "bin" / program).exists() and (prefix / "bin/activate").exists():
            return f". {shlex.quote(str(prefix / 'bin/activate'))}"
    return None


class GateEnvironment:
    """The programs and modules that a gate submitted from the worktree `root` would find."""

    def __init__(self, root: Path) -> None:
        self._root = root

    @cached_property
    def variables(self) -> dict[str, str]:
        return capture_environment(self._root, ()).variables

    def find_missing_programs(self, script: str, setup: str | None = None) -> list[Diagnostic]:
        """Report what `script` runs and a checkout would lack, unless `setup` may supply it."""
        if changes_path(script):
            return []
        diagnostics = []
        for index, command in enumerate(list_commands(script)):
            program, *arguments = command.arguments
            if re.search(r"[$`*~]", program):
                continue
            if "/" in program and not os.path.isabs(program):
                if not setup and not index:  # Otherwise, an earlier command may build it.
                    diagnostics.append(self._check_script(f"{command.directory}/{program}"))
            elif not self._run_lookup("/bin/sh", "-c", 'command -v -- "$0"', program):
                if program not in (setup or "").split()[1:]:
                    diagnostics.append(self._describe_missing(program, program))
            elif re.fullmatch(r"python[\d.]*", program) and arguments[:1] == ["-m"] and not setup:
                module = "".join(arguments[1:2]).partition(".")[0]
                if not self._run_lookup(program, "-c", _FIND_MODULE, module, cwd=command.directory):
                    diagnostics.append(self._describe_missing(module, f"{program} -m {module}"))
        return list(dict.fromkeys(filter(None, diagnostics)))

    def _run_lookup(self, *argv: str, cwd: str = ".") -> bool:
        try:
            return not subprocess.run(
                argv,
                cwd=self._root / cwd,
                env=self.variables,
                input=b"",
                capture_output=True,
                timeout=_LOOKUP_TIMEOUT,
            ).returncode
        except (OSError, subprocess.TimeoutExpired):
            return False

    def _check_script(self, path: str) -> Diagnostic | None:
        path, git = os.path.normpath(path), Git(self._root)
        index_entry = git.query_output("--literal-pathspecs", "ls-files", "--stage", "--", path)
        if not index_entry:
            remediation = "Commit it, create it in checkout.setup, or name a program on PATH."
            return Diagnostic(f"{path} is not tracked, so no checkout has it.", remediation)
        if index_entry.startswith("100644"):
            quoted = shlex.quote(str(self._root / path))
            remediation = f"Run: chmod +x {quoted} && git add {quoted}"
            return Diagnostic(f"{path} is not executable.", remediation)
        return None

    def _describe_missing(self, name: str, invocation: str) -> Diagnostic:
        if activation := find_activation_command(self._root, name):
            remediation = f"Run: {activation}"
        elif invocation != name or name in ("pytest", "nox", "tox", "uv"):
            remediation = f"Run: python3 -m pip install {shlex.quote(name)}"
        else:
            remediation = f"Install {name}, or add its directory to PATH."
        return Diagnostic(f"`{invocation}` is not installed on this PATH.", remediation)
