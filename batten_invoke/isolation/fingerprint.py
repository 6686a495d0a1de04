"""Deciding which environments are equivalent, by describing each without its incidental paths.

Every `inv land` runs this, so it lists directories and reads a few small files, and no more.
"""

import os
import re
from contextlib import suppress
from itertools import islice
from pathlib import Path

from batten_invoke.clone import compute_digest
from batten_invoke.isolation.environment import (
    TEMPORARY_DIRECTORY_VARIABLES,
    USER_DIRECTORY_VARIABLES,
    SubmitterEnvironment,
    matches_any,
)
from batten_invoke.isolation.python_installs import (
    LocalInstall,
    PythonEnvironment,
    find_shared_sites,
    list_directory,
)
from batten_invoke.isolation.worktree_paths import get_relative_path, list_worktrees, read_text

# These differ between two terminals of one user, and do not decide a test's result.
_SESSION_VARIABLES = (
    *TEMPORARY_DIRECTORY_VARIABLES,
    *("XDG_SESSION_*", "XDG_SEAT*", "XDG_VTNR", "XDG_ACTIVATION_TOKEN", "XDG_CURRENT_DESKTOP"),
    *("XDG_MENU_PREFIX", "LC_TERMINAL*"),
)
_INSTALLERS = ("pip", "setuptools", "wheel", "uv")
# These depend on the tool that created the environment, or contain the project's version.
_INCIDENTAL_SITE_ENTRY = re.compile(r"__pycache__|__editable__.*|_virtualenv\..*|pip(-.*)?|.*\.pth")
_INCIDENTAL_PROGRAM = re.compile(r"(?i)(de)?activate.*|(python|pip)[\d.]*t?|pydoc.*|__pycache__")
_NODE_INSTALL_RECORDS = (".package-lock.json", ".pnpm/lock.yaml", ".yarn-integrity")
_SHELL_SHEBANG = re.compile(r"#!.*\b(ba|da|z)?sh\b")
_SELF_REFERENCE = re.compile(r"\$\{?0|BASH_SOURCE")
_MAX_SHIM_COUNT = 32
_MAX_SHIM_BYTES = 4096
_MAX_HASHED_BYTES = 1024 * 1024


class EnvironmentInspector:
    """Reads the current state of everything that `environment` refers to."""

    def __init__(self, environment: SubmitterEnvironment) -> None:
        self._environment = environment
        self._worktrees = {*environment.worktrees, *list_worktrees(environment.git_directory)}
        path = environment.variables.get("PATH", os.defpath).split(os.pathsep)
        self._path = list(dict.fromkeys(path))
        self._pythons = {
            directory: python
            for directory in (*self._path, *environment.named_pythons)
            if (python := PythonEnvironment.from_bin_directory(directory))
        }

    def compute_fingerprint(self) -> str:
        """Return a digest that is equal for environments in which a gate behaves the same."""
        environment = self._environment
        path = (repr(item) for entry in self._path if (item := self._describe_path_entry(entry)))
        variables = [
            (name, self._describe_variable(name, value))
            for name, value in sorted(environment.variables.items())
            if name != "PATH" and not matches_any(name, _SESSION_VARIABLES)
        ]
        off_path = [*self._list_named_pythons(), *find_shared_sites(environment.variables)]
        pythons = sorted({repr(self._describe_python(python)) for python in off_path})
        return compute_digest(
            repr((list(dict.fromkeys(path)), variables, pythons, environment.python_path))
        )

    def compute_packages_digest(self) -> str:
        """Return a digest of the installed packages, except installers and the project itself."""
        on_path = [self._pythons[entry] for entry in self._path if entry in self._pythons]
        packages = set()
        for python in (*on_path[:1], *self._list_named_pythons()):
            project = {
                install.metadata_directory.name
                for install in python.list_local_installs()
                if self._is_in_worktree(install)
                or install.is_declared_in(Path(self._environment.worktree))
            }
            for entry in set(python.site_entries) - project:
                if entry.endswith((".dist-info", ".egg-info")):
                    name, _, version = entry.rpartition(".")[0].lower().partition("-")
                    if name not in _INSTALLERS:
                        packages.add(f"{name.replace('.', '_')} {version.partition('-')[0]}")
        packages.update(filter(None, map(self._digest_node_packages, self._path)))
        return compute_digest(repr(sorted(packages)))

    def _list_named_pythons(self) -> list[PythonEnvironment]:
        return list(filter(None, map(self._pythons.get, self._environment.named_pythons)))

    def _describe_path_entry(self, entry: str) -> object:
        """Describe the programs that `entry` of PATH provides. The result is false for none."""
        if not os.path.isabs(entry):
            return ("checkout", entry)
        relative_path = get_relative_path(entry, self._worktrees)
        if python := self._pythons.get(entry):
            # `setup` may create an environment at the same path in the checkout, which goes first.
            location = relative_path if self._environment.has_setup else None
            return (location, self._describe_python(python))
        if relative_path:
            return ("checkout", relative_path, self._digest_node_packages(entry))
        return self._describe_programs(os.path.realpath(entry))

    def _describe_programs(self, directory: str) -> object:
        """Describe a directory of shims by its content, and any other `directory` by its path."""
        entries = []
        with suppress(OSError), os.scandir(directory) as iterator:
            entries = list(islice(iterator, _MAX_SHIM_COUNT + 1))
        if len(entries) > _MAX_SHIM_COUNT:
            return directory
        shims = []
        for entry in entries:
            if entry.is_symlink():
                shims.append((entry.name, self._normalize_path(os.path.realpath(entry))))
                continue
            script = read_text(entry.path, _MAX_SHIM_BYTES)
            is_shim = _SHELL_SHEBANG.match(script) and not _SELF_REFERENCE.search(script)
            if not is_shim or len(os.fsencode(script)) == _MAX_SHIM_BYTES:
                return directory
            shims.append((entry.name, script.replace(directory, "")))
        return sorted(shims)

    def _describe_variable(self, name: str, value: str) -> object:
        if matches_any(name, USER_DIRECTORY_VARIABLES):
            return value
        files = self._environment.untracked_files.get(name, ())
        return [*map(self._describe_value, value.split(os.pathsep)), *map(_digest_file, files)]

    def _describe_value(self, value: str) -> object:
        """Describe `value`, which may be a Python environment's prefix, or a program in one."""
        if not os.path.isabs(value):
            return value
        python = PythonEnvironment.from_path(value)
        if python and python.is_virtual:
            return (self._describe_python(python), re.findall(r"/bin(?:/[^/]*)?$", value))
        return self._normalize_path(value)

    def _describe_python(self, python: PythonEnvironment) -> object:
        installs = {
            install.metadata_directory.name: install
            for install in python.list_local_installs()
            if self._is_in_worktree(install)
        }
        packages = [
            (entry, python.direct_urls.get(entry))
            for entry in python.site_entries
            if entry not in installs and not _INCIDENTAL_SITE_ENTRY.fullmatch(entry)
        ]
        # The project's version is omitted, because it may be derived from the commit.
        project = [
            (install.name, install.is_editable, install.read_entry_points())
            for install in installs.values()
        ]
        pth_entries = [self._normalize_path(entry) for entry in python.list_pth_entries()]
        return (self._describe_interpreter(python), packages, project, pth_entries)

    def _describe_interpreter(self, python: PythonEnvironment) -> object:
        """Describe the interpreter of `python`, and the programs that are installed beside it."""
        conda_packages = list_directory(python.prefix / "conda-meta")
        if not python.is_virtual:
            return [name for name in conda_packages if name.endswith(".json")] or str(python.prefix)
        settings = dict(re.findall(r"(?m)^(\S+) *= *(.*)", read_text(python.prefix / "pyvenv.cfg")))
        home = os.path.realpath(python.prefix / settings.get("home", ""))
        executable = os.path.realpath(python.bin_directory / "python3")
        if os.path.dirname(executable) == str(python.bin_directory):  # Created with --copies.
            executable = os.path.realpath(f"{home}/{python.site_directory.parent.name}")
        system_packages = None
        if settings.get("include-system-site-packages", "").lower() == "true":
            base = PythonEnvironment.from_bin_directory(home)
            system_packages = base.site_entries if base else []
        programs = list_directory(python.bin_directory)
        return (
            executable,
            system_packages,
            [name for name in programs if not _INCIDENTAL_PROGRAM.fullmatch(name)],
        )

    def _digest_node_packages(self, entry: str) -> str | None:
        """Digest the packages behind `entry` of PATH, if it is a node_modules/.bin that is used."""
        if self._environment.has_setup or not entry.rstrip("/").endswith("/node_modules/.bin"):
            return None
        if not (os.path.isabs(entry) and (programs := list_directory(entry))):
            return None
        records = (read_text(f"{entry}/../{name}") for name in _NODE_INSTALL_RECORDS)
        # npm's record starts with the project's version and name, which may be the directory's.
        packages = [record.split('"packages":', 1)[-1] for record in records]
        return compute_digest("\0".join([*programs, *packages]))

    def _is_in_worktree(self, install: LocalInstall) -> bool:
        return get_relative_path(str(install.source_directory), self._worktrees) is not None

    def _normalize_path(self, path: str) -> str:
        """Return a form of `path` that is the same for every worktree."""
        relative_path = get_relative_path(path, self._worktrees)
        return path if relative_path is None else f"\0checkout/{relative_path}"


def _digest_file(path: str) -> object:
    """Identify the content of the file at `path`. A large one is identified by its metadata."""
    try:
        status = os.stat(path)
        if status.st_size > _MAX_HASHED_BYTES:
            return (status.st_ino, status.st_size, status.st_mtime_ns)
    except OSError:
        return None
    return compute_digest(read_text(path))
