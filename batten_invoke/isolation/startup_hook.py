"""Making every Python load import_hook.py as it starts, and detecting those that do not.

A Python that is started without our PYTHONPATH still obeys PYTHONPYCACHEPREFIX, under which it
writes a bytecode file for each module that it imports. Those files show whose code it ran.

An overlay is a thin virtual environment in front of the submitter's, with the same packages and
scripts. Its Python loads the hook even under `-I`, or when a gate replaces PYTHONPATH. It also
receives whatever `setup` installs, so the submitter's environment never points at a checkout.
"""

import os
import re
import shlex
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path

from batten_invoke.config import CONFIG_FILENAME
from batten_invoke.errors import InvalidRequestError
from batten_invoke.filesystem import remove_path
from batten_invoke.isolation import import_hook
from batten_invoke.isolation.import_hook import PathRedirector
from batten_invoke.isolation.python_installs import PythonEnvironment
from batten_invoke.isolation.symlinks import (
    create_launcher,
    read_link_targets,
    redirect_links,
    write_executable,
)
from batten_invoke.isolation.worktree_paths import read_text

# Read at import time, because a driver can outlive the virtual environment that has the file.
_IMPORT_HOOK_SOURCE = Path(import_hook.__file__).read_text()

# The end of each generated sitecustomize module: it runs the one that it shadows.
RUN_SHADOWED_SITECUSTOMIZE = """\
sys.path[:] = [entry for entry in sys.path if entry != os.path.dirname(__file__)]
this_module = sys.modules.pop("sitecustomize")
try:
    import sitecustomize
except ImportError as error:
    if getattr(error, "name", "sitecustomize") != "sitecustomize":
        raise
finally:
    sys.modules.setdefault("sitecustomize", this_module)
"""
# Any version of Python may run this. One that cannot be redirected must report that in a file,
# because Python continues after an error here.
_SITECUSTOMIZE_TEMPLATE = """\
import os, sys
try:
    import _batten_redirect
    del sys.modules["_batten_redirect"]
    _batten_redirect.install_hook(
        {checkout!a}, {worktrees!a}, {git_directory!a}, {copied_files!a}, {copy_report!a}
    )
    if sys.pycache_prefix == {bytecode_directory!a}:
        sys.pycache_prefix = None
except Exception:
    roots = tuple(worktree + "/" for worktree in {worktrees!a} if worktree != {checkout!a})
    entries = [entry + "/" for entry in sys.path if not entry.endswith("site-packages")]
    if any(name.startswith("__editable__") for name in sys.modules) or any(
        entry.startswith(roots) and not entry.startswith({checkout!a} + "/") for entry in entries
    ):
        with open({failure_report!a}, "w") as file:
            file.write(sys.executable)
"""
_PYTHON_OPTION = r"""(?i:python)[\d.]*[)}]?['"]? -[A-Za-z]*"""
_IGNORES_VARIABLES = re.compile(_PYTHON_OPTION + "[IE]")
_DROPS_HOOK = re.compile(_PYTHON_OPTION + r"[IE]|\bPYTHONPATH *:?=(?! *\S*\$[{(]?PYTHONPATH)")
_DISABLES_BYTECODE = re.compile(_PYTHON_OPTION + "B|PYTHONDONTWRITEBYTECODE|PYTHONPYCACHEPREFIX")
_BYPASS_REMEDIATION = (
    "Keep $PYTHONPATH (PYTHONPATH=src:$PYTHONPATH, and no -I or -E), or put the virtual "
    "environment on PATH and run its programs by name."
)
_INTERPRETER_NAME = re.compile(r"python[\d.]*t?")
# The two headers that pip and uv give a script. The second is for a path that #! cannot express.
_DIRECT_SHEBANG = re.compile(rb"#!(\S+)/python[\d.]*t?( \S+)?\n")
_SHELL_SHEBANG = re.compile(rb"#!/bin/sh\n'''exec' .*python.*\n' '''\n")
_MAX_SHEBANG_BYTES = 120


class StartupHook:
    """The files in `support_directory` that redirect a run's Pythons and collect their reports."""

    def __init__(
        self, support_directory: Path, paths: PathRedirector, copied_files: Collection[str]
    ) -> None:
        self.module_directory = support_directory / "python"
        self.bytecode_directory = support_directory / "bytecode"
        self.copy_report = support_directory / "used-copies"
        self.copied_files = copied_files
        self.paths = paths
        self._failure_report = support_directory / "failed-interpreter"
        self._support_directory = support_directory

    def remove_previous_files(self) -> None:
        """Empty the support directory, except for the bytecode of installed modules.

        Each Python would otherwise compile every module that its .pth files import.
        """
        for path in self._support_directory.glob("*"):
            if path != self.bytecode_directory or path.is_symlink():
                remove_path(path)
        own_roots = (f"{self.paths.checkout}/", f"{self._support_directory}/")
        for bytecode, source in self._list_unhooked_imports():
            is_project = self.paths.redirect_file(source) or self._is_copied(source)
            if is_project or source.startswith(own_roots) or not os.path.exists(source):
                with suppress(OSError):
                    os.unlink(bytecode)
                    os.removedirs(os.path.dirname(bytecode))

    def write_modules(self, worktrees: Collection[str], git_directory: Path) -> None:
        """Write the modules that redirect imports from `worktrees` and those in `git_directory`."""
        self.module_directory.mkdir(mode=0o700, parents=True)
        (self.module_directory / "_batten_redirect.py").write_text(_IMPORT_HOOK_SOURCE)
        source = _SITECUSTOMIZE_TEMPLATE.format(
            checkout=self.paths.checkout,
            worktrees=sorted(worktrees),
            git_directory=str(git_directory),
            copied_files=sorted(self.copied_files),
            copy_report=str(self.copy_report),
            failure_report=str(self._failure_report),
            bytecode_directory=str(self.bytecode_directory),
        )
        (self.module_directory / "sitecustomize.py").write_text(source + RUN_SHADOWED_SITECUSTOMIZE)

    def raise_if_bypassed(self) -> None:
        """Raise InvalidRequestError if a Python used the project's code from another directory."""
        if copied_file := read_text(self.copy_report, 4096).partition("\n")[0]:
            raise _create_copy_error(copied_file)
        if interpreter := read_text(self._failure_report, 4096):
            raise InvalidRequestError(
                f"{interpreter} would test a worktree's code and cannot be redirected, which "
                "requires Python 3.8 or later. Create a virtual environment in checkout.setup.",
                code="unsupported-python",
            )
        for _, source in self._list_unhooked_imports():
            if self.paths.redirect_file(source):
                raise InvalidRequestError(
                    f"The gate imported {source} instead of the checkout's copy, because it "
                    f"started a Python with a different PYTHONPATH. {_BYPASS_REMEDIATION}",
                    code="redirection-bypassed",
                )
            if self._is_copied(source):
                raise _create_copy_error(source)

    def _is_copied(self, source: str) -> bool:
        return bool(self.copied_files) and os.path.realpath(source) in self.copied_files

    def _list_unhooked_imports(self) -> Iterator[tuple[str, str]]:
        """Yield the bytecode and source files of each module imported without the hook."""
        for directory, _, names in os.walk(self.bytecode_directory):
            source_directory = directory.removeprefix(str(self.bytecode_directory))
            for name in names:
                yield f"{directory}/{name}", f"{source_directory}/{name.partition('.')[0]}.py"


def raise_if_hook_dropped(
    site: Path, commands: Sequence[str], scripts: Sequence[str], variable_names: Iterable[str]
) -> None:
    """Raise InvalidRequestError if the project's install in `site` would not be redirected.

    Only part of each of `scripts` may run, so one is rejected only if a bypass would leave no
    bytecode to detect afterwards.
    """
    is_undetectable = any(map(_DISABLES_BYTECODE.search, (*commands, *scripts, *variable_names)))
    script_pattern = _DROPS_HOOK if is_undetectable else _IGNORES_VARIABLES
    suspects = [
        *filter(_DROPS_HOOK.search, commands),
        *filter(script_pattern.search, "\n".join(scripts).splitlines()),
    ]
    if suspects:
        raise InvalidRequestError(
            f"The project is installed in {site} from a worktree, and this command would test "
            f"that worktree's code: {suspects[0].strip()}\n{_BYPASS_REMEDIATION}",
            code="redirection-bypassed",
        )


def _create_copy_error(path: str) -> InvalidRequestError:
    return InvalidRequestError(
        f"The gate uses {path}, which was copied or built from a worktree, so it does not test "
        "the checkout's code. Install the project with `pip install -e`, or build it for each "
        f'run: under [checkout] in {CONFIG_FILENAME}, add setup = "pip install ."',
        code="copied-install",
    )


def create_overlay(python: PythonEnvironment, prefix: Path, hook: StartupHook) -> None:
    """Create at `prefix` an overlay of `python` whose interpreter always loads `hook`."""
    _create_library(python, prefix, hook)
    (prefix / "bin").mkdir()
    links = redirect_links(read_link_targets(str(python.bin_directory)), hook.paths)
    for program in python.bin_directory.iterdir():
        path = prefix / "bin" / program.name
        if str(program) in hook.copied_files:
            arguments = map(shlex.quote, (str(program), str(hook.copy_report)))
            reporter = "#!/bin/sh\necho {} >>{}\nexit 1\n".format(*arguments)
            write_executable(path, os.fsencode(reporter))
        elif _INTERPRETER_NAME.fullmatch(program.name):
            path.symlink_to(program)
        elif str(program) in links:
            create_launcher(path, links[str(program)])
        elif script := _replace_shebang(program, str(prefix / "bin/python3")):
            write_executable(path, script)
        elif python.is_virtual and not program.name.lower().startswith("activate"):
            path.symlink_to(program)  # `python -m ruff` expects its binary beside the interpreter.


def _create_library(python: PythonEnvironment, prefix: Path, hook: StartupHook) -> None:
    site = prefix / "lib" / python.site_directory.parent.name / "site-packages"
    site.mkdir(parents=True)
    (prefix / "lib64").symlink_to("lib")
    # Python skips a .pth entry in a worktree that has been deleted, so add its counterpart.
    counterparts = list(filter(None, map(hook.paths.redirect_path, python.list_pth_entries())))
    # This file is read last, so that whatever `setup` installs here takes precedence.
    (site / "zz-batten.pth").write_text(
        f"import site, sys; site.addsitedir({str(python.site_directory)!a}); "
        f"sys.path += {counterparts!a}; sys.path.insert(0, {str(hook.module_directory)!a})\n"
    )
    if python.is_virtual:
        settings = (python.prefix / "pyvenv.cfg").read_bytes()
    else:
        home = os.fsencode(python.bin_directory)
        settings = b"home = %s\ninclude-system-site-packages = true\n" % home
    (prefix / "pyvenv.cfg").write_bytes(settings)
    for name in ("etc", "include", "share"):
        if (python.prefix / name).is_dir():
            (prefix / name).symlink_to(python.prefix / name)


def _replace_shebang(program: Path, interpreter: str) -> bytes | None:
    """Return `program` changed to run `interpreter`, or None unless it runs the adjacent Python."""
    if not (program.is_file() and os.access(program, os.R_OK | os.X_OK)):
        return None
    with program.open("rb") as file:
        head = file.read(4096)
        match = _DIRECT_SHEBANG.match(head)
        if match and Path(os.fsdecode(match[1])).resolve() == program.parent:
            option = os.fsdecode(match[2] or b"")
        elif match := _SHELL_SHEBANG.match(head):
            option = ""
        else:
            return None
        return os.fsencode(_format_shebang(interpreter, option)) + head[match.end() :] + file.read()


def _format_shebang(interpreter: str, option: str) -> str:
    if len(os.fsencode(interpreter)) < _MAX_SHEBANG_BYTES and not re.search(r"\s", interpreter):
        return f"#!{interpreter}{option}\n"
    return f"#!/bin/sh\n'''exec' {shlex.quote(interpreter)}{option} \"$0\" \"$@\"\n' '''\n"
