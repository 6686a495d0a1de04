"""Redirecting a run's variables, programs and imports from the worktrees to its checkout."""

import os
import shutil
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from batten_invoke.clone import Clone, compute_digest
from batten_invoke.isolation.environment import (
    TEMPORARY_DIRECTORY_VARIABLES,
    USER_DIRECTORY_VARIABLES,
    SubmitterEnvironment,
    matches_any,
)
from batten_invoke.isolation.import_hook import PathRedirector, find_containing_root
from batten_invoke.isolation.python_installs import (
    LocalInstall,
    PythonEnvironment,
    find_named_pythons,
    find_shared_sites,
)
from batten_invoke.isolation.startup_hook import StartupHook, create_overlay, raise_if_hook_dropped
from batten_invoke.isolation.symlinks import (
    create_launcher,
    find_linked_packages,
    raise_if_packages_linked,
    read_link_targets,
    redirect_links,
    write_node_hook,
)
from batten_invoke.isolation.worktree_paths import is_tracked, list_worktrees, read_scripts


class PythonIsolation:
    """Makes commands that run in `environment` use `checkout` wherever they would use a worktree.

    `other_copies` count as worktrees. The generated files replace what `support_directory` holds.
    `installing` says that a `setup` command will run, so every virtual environment gets an
    overlay. Raises InvalidRequestError if one of `commands` would bypass the redirection.
    """

    def __init__(
        self,
        clone: Clone,
        checkout: Path,
        support_directory: Path,
        environment: SubmitterEnvironment,
        *,
        other_copies: Iterable[Path] = (),
        installing: bool = False,
        commands: Sequence[str] = (),
    ) -> None:
        self._checkout = checkout.resolve()
        self._support_directory = support_directory
        self._environment = environment
        self._installing = installing
        user_worktrees = {*environment.worktrees, *list_worktrees(str(clone.common_directory))}
        self._worktrees = set(map(os.path.realpath, user_worktrees))
        self._is_user_worktree = str(self._checkout) in self._worktrees
        self._worktrees.update(map(os.path.realpath, other_copies))

        variables = environment.variables
        path = variables.get("PATH", os.defpath).split(os.pathsep)
        on_path = {entry: PythonEnvironment.from_bin_directory(entry) for entry in path}
        scripts = read_scripts(self._checkout, commands)
        off_path = find_shared_sites(variables) | find_named_pythons(
            [*commands, *scripts], variables
        )
        targets = {entry: read_link_targets(entry) for entry in path if os.path.isabs(entry)}
        tools = _find_tool_environments(targets.values())
        pythons = {*filter(None, on_path.values()), *off_path, *tools.values()}
        installs = {python: list(self._find_project_installs(python)) for python in pythons}
        self._hook = self._create_hook([item for items in installs.values() for item in items])
        self._paths = self._hook.paths
        affected = {python for python in pythons if installs[python] or self._is_linked(python)}
        for python in affected & off_path:
            raise_if_hook_dropped(python.site_directory, commands, scripts, variables)

        self._hook.remove_previous_files()
        self._hook.write_modules(self._worktrees, clone.common_directory)
        affected_tools = {path: python for path, python in tools.items() if python in affected}
        # By entry of PATH, the generated directories of programs that go in front of it.
        self._front_directories: dict[str, list[Path]] = {}
        node_programs: dict[str, str] = {}
        for entry, entry_targets in targets.items():
            if self._paths.redirect_path(entry):
                continue
            programs = redirect_links(entry_targets, self._paths)
            node_programs |= {entry_targets[link]: program for link, program in programs.items()}
            for link, target in entry_targets.items():
                directory, name = os.path.split(target)
                if directory in affected_tools:
                    programs[link] = str(self._create_overlay(affected_tools[directory]) / name)
            front = [self._create_launchers(entry, programs)] if programs else []
            candidate = on_path[entry]
            if candidate and (candidate in affected or self._may_install_into(candidate)):
                front.append(self._create_overlay(candidate))
            self._front_directories[entry] = front
        node_hook = support_directory / "redirect.cjs"
        self._node_option = write_node_hook(node_hook, node_programs) if node_programs else None

    def apply_to_variables(self, variables: Mapping[str, str]) -> dict[str, str]:
        """Return `variables` redirected to the checkout, and copy the untracked files they name."""
        result = {
            name: self._redirect_variable(name, value)
            for name, value in variables.items()
            if name not in TEMPORARY_DIRECTORY_VARIABLES or os.path.isdir(self._checkout / value)
        }
        result["PATH"] = _join_paths(self._redirect_search_path(variables.get("PATH", os.defpath)))
        # The entries of PYTHONPATH that are inside the project apply even if it is not passed.
        python_path = result.get("PYTHONPATH") or _join_paths(
            str(self._checkout / entry) for entry in self._environment.python_path
        )
        result["PYTHONPATH"] = _join_paths([str(self._hook.module_directory), python_path])
        result["PYTHONPYCACHEPREFIX"] = str(self._hook.bytecode_directory)
        if self._node_option:
            result["NODE_OPTIONS"] = f"{self._node_option} {result.get('NODE_OPTIONS', '')}"
        if os.path.isabs(prefix := variables.get("VIRTUAL_ENV", "")):
            overlay = self._get_generated_directory(f"{prefix}/bin")
            if (overlay / "pyvenv.cfg").exists():
                result["VIRTUAL_ENV"] = str(overlay)
        return result

    def raise_if_bypassed(self) -> None:
        """Raise InvalidRequestError if the run used a worktree's code, so has no valid verdict."""
        self._hook.raise_if_bypassed()
        node_path = self._redirect_paths(self._environment.variables.get("NODE_PATH", ""))
        raise_if_packages_linked(self._paths, node_path)

    def _find_project_installs(self, python: PythonEnvironment) -> Iterator[LocalInstall]:
        """Yield the project's installs in `python`, except editable ones from the checkout."""
        for install in python.list_local_installs():
            root = self._find_root(install.source_directory)
            if install.is_editable and root == str(self._checkout):
                continue
            # A step's `paths` may omit the manifest from the checkout.
            projects = (self._checkout, Path(self._environment.worktree))
            if root or any(map(install.is_declared_in, projects)):
                yield install

    def _create_hook(self, installs: Sequence[LocalInstall]) -> StartupHook:
        for install in installs:
            if install.is_editable and not self._find_root(install.source_directory):
                self._worktrees.add(str(install.find_repository()))  # Another clone.
        copied_files = {str(file) for install in installs for file in install.list_copied_files()}
        paths = PathRedirector(str(self._checkout), self._worktrees)
        return StartupHook(self._support_directory, paths, copied_files)

    def _find_root(self, path: Path) -> str | None:
        match = find_containing_root(str(path), {*self._worktrees, str(self._checkout)})
        return match[0] if match else None

    def _is_linked(self, python: PythonEnvironment) -> bool:
        """Return whether a .pth file or a symbolic link in `python` leads to a worktree."""
        paths = (*python.list_pth_entries(), *python.list_symlinks())
        return any(map(self._paths.redirect_path, paths))

    def _may_install_into(self, python: PythonEnvironment) -> bool:
        is_external = self._find_root(python.prefix) != str(self._checkout)
        return self._installing and python.is_virtual and is_external

    def _get_generated_directory(self, entry: str) -> Path:
        return self._support_directory / compute_digest(os.path.realpath(entry))

    def _create_overlay(self, python: PythonEnvironment) -> Path:
        """Create the overlay of `python` unless it exists, and return its `bin` directory."""
        prefix = self._get_generated_directory(str(python.bin_directory))
        if not prefix.exists():
            create_overlay(python, prefix, self._hook)
        return prefix / "bin"

    def _create_launchers(self, entry: str, programs: Mapping[str, str]) -> Path:
        """Return a directory that shadows each link in `entry` of PATH by its one of `programs`."""
        directory = self._get_generated_directory(entry).with_suffix(".links")
        if not directory.exists():
            directory.mkdir()
            for link, program in programs.items():
                create_launcher(directory / os.path.basename(link), program)
        return directory

    def _redirect_search_path(self, path: str) -> Iterator[str]:
        for entry in path.split(os.pathsep):
            # A .venv or node_modules that `setup` creates precedes the worktree's own.
            if os.path.isabs(entry) and (counterpart := self._paths.find_counterpart(entry)):
                yield counterpart
            yield from map(str, self._front_directories.get(entry, ()))
            yield entry if self._is_usable_node_bin(entry) else self._redirect_paths(entry)

    def _is_usable_node_bin(self, entry: str) -> bool:
        """Return whether `entry` is a node_modules/.bin that has only dependencies and no setup."""
        node_modules, name = os.path.split(entry.rstrip("/"))
        if self._installing or name != ".bin" or not node_modules.endswith("/node_modules"):
            return False
        return os.path.isabs(entry) and not any(find_linked_packages(node_modules, self._paths))

    def _redirect_variable(self, name: str, value: str) -> str:
        if matches_any(name, USER_DIRECTORY_VARIABLES):
            return value
        files = self._environment.untracked_files.get(name, ())
        entries = []
        for entry in value.split(os.pathsep):
            source = os.path.join(os.path.realpath(self._environment.worktree), entry)
            entries.append(
                self._provide_file(entry, source)
                if source in files
                else self._redirect_paths(entry)
            )
        return os.pathsep.join(entries)

    def _provide_file(self, entry: str, source: str) -> str:
        """Copy the untracked file `source` into the checkout, and return the new form of `entry`.

        With a copy, the gate cannot modify the submitter's file, and can rebuild a build product.
        """
        directory, name = os.path.split(source)
        target_directory = self._paths.redirect_path(directory)
        if self._is_user_worktree or not target_directory:
            return entry
        target = Path(target_directory, name)
        # A link that the change adds must not lead the copy out of the checkout.
        if target.parent.resolve().is_relative_to(self._checkout):
            with suppress(OSError):  # The gate reports a missing file better than we could.
                target.parent.mkdir(parents=True, exist_ok=True)
                if not is_tracked(str(target)):
                    target.unlink(missing_ok=True)
                    shutil.copy(source, target)
                    os.utime(target, (0, 0))  # So that `make` treats it as out of date.
        return str(target) if os.path.isabs(entry) else entry

    def _redirect_paths(self, value: str) -> str:
        return os.pathsep.join(
            (os.path.isabs(entry) and self._paths.redirect_path(entry)) or entry
            for entry in value.split(os.pathsep)
        )


def _find_tool_environments(
    link_targets: Iterable[Mapping[str, str]],
) -> dict[str, PythonEnvironment]:
    """Return the virtual environments that `link_targets` lead to, by their `bin` directory.

    pipx and `uv tool` link a program onto PATH, without the rest of its environment.
    """
    directories = {os.path.dirname(path) for targets in link_targets for path in targets.values()}
    return {
        directory: python
        for directory in directories
        if (python := PythonEnvironment.from_bin_directory(directory)) and python.is_virtual
    }


def _join_paths(entries: Iterable[str]) -> str:
    return os.pathsep.join(dict.fromkeys(filter(None, entries)))
