"""Makes a Python process import the checkout's code wherever it would import a worktree's.

A copy of this file runs at the start of every Python under a gate (see startup_hook.py), so it
may use only the standard library of Python 3.8, and must load quickly.
"""

from __future__ import annotations

import os
import sys
from importlib.machinery import EXTENSION_SUFFIXES, BuiltinImporter, FrozenImporter, ModuleSpec
from types import MethodType

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Collection, Iterator, Mapping
    from typing import Any

# The strict editable mode of setuptools fills this directory with a link to each source file.
_LINK_TREE = "/build/__editable__."


def find_containing_root(path: str, roots: Collection[str]) -> tuple[str, list[str]] | None:
    """Return the innermost of `roots` that contains the real `path`, and the components below."""
    containing = [root for root in roots if path == root or path.startswith(root + "/")]
    if not containing:
        return None
    root = max(containing, key=len)
    return root, path[len(root) :].split("/")[1:]


def list_linked_worktrees(git_directory: str) -> Iterator[str]:
    """Yield the path of each linked worktree that is registered in `git_directory`."""
    registry = f"{git_directory}/worktrees"
    for name in os.listdir(registry) if os.path.isdir(registry) else ():
        try:
            with open(f"{registry}/{name}/gitdir", "rb") as file:
                dot_git = os.fsdecode(file.read()).rstrip("\n")
        except OSError:
            continue
        if dot_git:
            yield os.path.dirname(os.path.normpath(os.path.join(registry, name, dot_git)))


def _is_environment(directory: str) -> bool:
    return directory.endswith("/site-packages") or any(
        os.path.exists(f"{directory}/{marker}") for marker in ("pyvenv.cfg", "conda-meta")
    )


class PathRedirector:
    """Maps paths in `worktrees` to the same paths in `checkout`."""

    def __init__(self, checkout: str, worktrees: Collection[str]) -> None:
        self.checkout = checkout
        # The checkout may be inside a worktree, and so may the interpreter's standard library.
        self._exempt_roots = {checkout, os.path.dirname(os.path.realpath(os.__file__))}
        self._roots = {*worktrees, *self._exempt_roots}
        self._cache: dict[str, str | None] = {}

    def find_counterpart(self, path: str) -> str | None:
        """Return the same path in the checkout if `path` is in a worktree, or else None."""
        match = find_containing_root(os.path.realpath(path), self._roots)
        if match is None or match[0] in self._exempt_roots:
            return None
        return os.path.join(self.checkout, *match[1])

    def redirect_path(self, path: str) -> str | None:
        """Return the counterpart of `path`, or None if it is part of a Python environment."""
        if path not in self._cache:
            real_path = os.path.realpath(path)
            root, names = find_containing_root(real_path, self._roots) or ("", [])
            ancestors = (os.path.join(root, *names[: index + 1]) for index in range(len(names)))
            is_exempt = _LINK_TREE in real_path or any(map(_is_environment, ancestors))
            self._cache[path] = None if is_exempt else self.find_counterpart(real_path)
        return self._cache[path]

    def redirect_file(self, path: str) -> str | None:
        """Like `redirect_path`, but resolve each directory once for all the files in it."""
        directory, name = os.path.split(os.path.realpath(path) if os.path.islink(path) else path)
        redirected = self.redirect_path(os.path.abspath(directory))
        return redirected and os.path.join(redirected, name)


class _SpecRedirector:
    """Corrects the result of every finder, whichever style of editable install registered it."""

    def __init__(self, paths: PathRedirector, copied_files: Collection[str], report: str) -> None:
        self._paths = paths
        self._copied_files = frozenset(copied_files)
        self._report = report

    def wrap_finder(self, finder: Any) -> None:
        # pytest's finder calls PathFinder directly, so it would bypass a finder of our own.
        find_spec = finder.find_spec
        # Bound already, because pytest copies it onto a class, where a function would gain a self.
        finder.find_spec = MethodType(
            lambda self, *args, **kwargs: self._redirect_spec(find_spec(*args, **kwargs)), self
        )

    def _redirect_spec(self, spec: ModuleSpec | None) -> ModuleSpec | None:
        if spec is None:
            return None
        if not (spec.has_location and spec.origin):
            return self._redirect_namespace(spec)
        if redirected := self._paths.redirect_file(spec.origin):
            return self._create_spec(spec.name, redirected, spec.origin)
        if self._copied_files and os.path.realpath(spec.origin) in self._copied_files:
            raise self._report_copy(spec.origin)
        if _LINK_TREE in spec.origin and not os.path.islink(spec.origin):
            raise self._report_copy(spec.origin)
        return spec

    def _create_spec(self, name: str, path: str, origin: str) -> ModuleSpec | None:
        """Return a spec for `path`, which the change may have made a package or a plain module."""
        from importlib.util import spec_from_file_location

        stem = path.rpartition("/__init__.")[0] or os.path.splitext(path)[0]
        for candidate in (path, f"{stem}/__init__.py", f"{stem}.py"):
            if os.path.isfile(candidate):
                return spec_from_file_location(name, candidate)
        if origin.endswith(tuple(EXTENSION_SUFFIXES)):
            raise self._report_copy(origin)
        return None

    def _redirect_namespace(self, spec: ModuleSpec) -> ModuleSpec | None:
        # A namespace package's dynamic path cannot be iterated before its parent is imported.
        search_path = spec.submodule_search_locations
        entries = getattr(search_path, "_path", search_path) or ()
        targets = {entry: self._paths.redirect_path(entry) for entry in entries}
        if not any(targets.values()):
            return spec
        spec.submodule_search_locations = [
            target or entry
            for entry, target in targets.items()
            if not target or os.path.isdir(target)
        ]
        return spec if spec.submodule_search_locations else None

    def _report_copy(self, origin: str) -> ImportError:
        """Append `origin` to the report file, because the importer may catch the returned error."""
        with open(self._report, "ab") as file:
            file.write(os.fsencode(origin) + b"\n")
        return ImportError(f"{origin} was not built from the code under test")


def install_hook(
    checkout: str, worktrees: list[str], git_directory: str, copied_files: list[str], report: str
) -> None:
    """Redirect imports from `worktrees` to `checkout`, and log uses of `copied_files`."""
    # The project may have been reinstalled from a worktree that was added after the run started.
    paths = PathRedirector(checkout, {*worktrees, *list_linked_worktrees(git_directory)})
    _redirect_sys_path(paths)
    for name, module in list(sys.modules.items()):
        if name.startswith("__editable__"):
            _redirect_editable_finder(paths, vars(module))
        elif (file := getattr(module, "__file__", None)) and paths.redirect_file(file):
            del sys.modules[name]  # A .pth file has already imported it from the worktree.
            _remove_bytecode(module)
    specs = _SpecRedirector(paths, copied_files, report)
    for finder in sys.meta_path:
        if finder not in (BuiltinImporter, FrozenImporter) and hasattr(finder, "find_spec"):
            specs.wrap_finder(finder)


def _remove_bytecode(module: Any) -> None:
    """Remove the bytecode of `module`, which startup_hook.py would take as proof of a bypass."""
    from contextlib import suppress

    if sys.pycache_prefix:
        with suppress(OSError, AttributeError, TypeError):
            os.unlink(module.__spec__.cached)


def _redirect_sys_path(paths: PathRedirector) -> None:
    original = list(sys.path)
    sys.path[:] = dict.fromkeys(paths.redirect_path(entry) or entry for entry in original)
    # `setup.py develop` keeps a project's metadata in the worktree, where it must still be found.
    if any(os.path.exists(f"{entry}/easy-install.pth") for entry in original):
        sys.path += [entry for entry in original if paths.redirect_path(entry)]


def _redirect_editable_finder(paths: PathRedirector, finder: Mapping[str, Any]) -> None:
    """Rewrite the tables of a setuptools `finder`, which finds nothing that the worktree lacks."""
    packages, namespaces = finder.get("MAPPING", {}), finder.get("NAMESPACES", {})
    for name, path in packages.items():
        packages[name] = paths.redirect_path(path) or path
    for name, entries in namespaces.items():
        namespaces[name] = [paths.redirect_path(entry) or entry for entry in entries]
