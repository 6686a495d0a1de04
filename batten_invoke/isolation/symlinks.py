"""Links into a worktree, such as `npm link` and `pnpm link` create on PATH and in node_modules."""

import json
import os
import re
import shlex
from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import lru_cache
from glob import escape, glob
from pathlib import Path

from batten_invoke.errors import InvalidRequestError
from batten_invoke.isolation.import_hook import PathRedirector
from batten_invoke.isolation.worktree_paths import find_repository, read_text

_MAX_LINK_DEPTH = 40
_PNPM_SHIM = re.compile(r'exec .*"\$basedir/([^"]+)" +"\$@"')
_MAX_SHIM_BYTES = 8192
# These have thousands of entries, nearly all of which belong to the operating system.
_SYSTEM_DIRECTORIES = ("/bin", "/sbin", "/usr/bin", "/usr/sbin")
_SYSTEM_PROGRAM = re.compile(r"(/usr)?/s?bin/[^/]+")
# `npm link` sets the executable bit in the worktree, so the committed file may lack it.
_LAUNCHER_TEMPLATE = """\
#!/bin/sh
program={program}
[ -x "$program" ] && exec "$program" "$@"
read -r shebang <"$program" || exit 127
exec ${{shebang#??}} "$program" "$@"
"""
# `npx` puts npm's global directory first on PATH, so it bypasses the launchers.
_NODE_HOOK_TEMPLATE = """\
let program;
try {{
  program = new Map({programs}).get(require("fs").realpathSync(process.argv[1]));
}} catch (error) {{}}
if (program && require("worker_threads").isMainThread) {{
  const argv = [...process.execArgv, program, ...process.argv.slice(2)];
  const result = require("child_process").spawnSync(process.execPath, argv, {{ stdio: "inherit" }});
  process.exit(result.status === null ? 1 : result.status);
}}
"""


def read_link_targets(directory: str) -> Mapping[str, str]:
    """Map each symbolic link and pnpm shim in `directory` to the path that it leads to."""
    with suppress(OSError):
        if directory in _SYSTEM_DIRECTORIES:
            return _read_system_links(directory, os.stat(directory).st_ctime_ns)
        targets = {}
        for entry in list(os.scandir(directory)):
            if entry.is_symlink():
                targets[entry.path] = _follow_link(entry.path)
            elif match := _PNPM_SHIM.search(read_text(entry.path, _MAX_SHIM_BYTES)):
                targets[entry.path] = os.path.join(directory, match[1])
        return targets
    return {}


@lru_cache(len(_SYSTEM_DIRECTORIES))
def _read_system_links(directory: str, _change_time: int) -> dict[str, str]:
    """Like `read_link_targets`, but omit shims, and links that end in a system directory."""
    links = [entry.path for entry in os.scandir(directory) if entry.is_symlink()]
    targets = zip(links, map(_follow_link, links), strict=True)
    return {link: path for link, path in targets if not _SYSTEM_PROGRAM.fullmatch(path)}


def _follow_link(path: str) -> str:
    """Like `os.path.realpath` for the last component only, which is much faster."""
    with suppress(OSError):
        for _ in range(_MAX_LINK_DEPTH):
            target = os.readlink(path)
            path = target if target.startswith("/") else f"{path.rpartition('/')[0]}/{target}"
    return path


def redirect_links(targets: Mapping[str, str], paths: PathRedirector) -> dict[str, str]:
    """Map each link in `targets` that leads to the project's code to its path in the checkout."""
    links, directories = {}, {}
    for link, target in targets.items():
        directory, name = (target, "") if os.path.isdir(target) else os.path.split(target)
        if directory not in directories:
            directories[directory] = _redirect_directory(directory, paths)
        if redirected := directories[directory]:
            links[link] = str(Path(redirected, name))
    return links


def _redirect_directory(directory: str, paths: PathRedirector) -> str | None:
    """Like `paths.redirect_path`, but also from another clone that has the same npm package."""
    redirected = paths.redirect_path(directory)
    path = os.path.realpath(directory)
    is_foreign = not (redirected or f"{path}/".startswith(f"{paths.checkout}/"))
    if is_foreign and (root := find_repository(path)):
        for package in ((relative_path := Path(path).relative_to(root)), *relative_path.parents):
            name = _read_package_name(root / package)
            if name and name == _read_package_name(paths.checkout / package):
                redirected = PathRedirector(paths.checkout, [str(root)]).redirect_path(directory)
    # A package in a worktree's node_modules is a dependency, not the project's code.
    is_dependency = "/node_modules/" in f"{redirected}/".removeprefix(paths.checkout)
    return None if is_dependency else redirected


def _read_package_name(package_directory: Path) -> object:
    with suppress(ValueError, AttributeError):
        return json.loads(read_text(package_directory / "package.json")).get("name")
    return None


def find_linked_packages(node_modules: str, paths: PathRedirector) -> Iterator[str]:
    """Yield the packages and programs in `node_modules` that are links to the project's code."""
    for directory in (node_modules, f"{node_modules}/.bin", *glob(f"{escape(node_modules)}/@*")):
        yield from redirect_links(read_link_targets(directory), paths)


def raise_if_packages_linked(paths: PathRedirector, node_path: str) -> None:
    """Raise InvalidRequestError if the checkout or `node_path` has a package from a worktree."""
    directories = [entry for entry in node_path.split(os.pathsep) if os.path.isabs(entry)]
    for pattern in ("node_modules", "*/node_modules", "*/*/node_modules"):
        directories += glob(f"{escape(paths.checkout)}/{pattern}")
    for directory in directories:
        for link in find_linked_packages(directory, paths):
            raise InvalidRequestError(
                f"{link} is a link to {os.path.realpath(link)}, so the gate would test that "
                "worktree's code instead of the checkout's. Replace `npm link` with a workspace "
                "or a relative `file:` dependency, and install it in checkout.setup.",
                code="linked-package",
            )


def create_launcher(path: Path, program: str) -> None:
    """Create an executable at `path` that runs `program`, which need not exist yet."""
    if os.access(program, os.X_OK):
        path.symlink_to(program)
    else:
        # A PATH search would skip a dangling link, and find the worktree's program behind it.
        write_executable(path, os.fsencode(_LAUNCHER_TEMPLATE.format(program=shlex.quote(program))))


def write_node_hook(path: Path, programs: Mapping[str, str]) -> str:
    """Write at `path` a module that runs each value of `programs` in place of its key.

    Return the option of NODE_OPTIONS that loads it.
    """
    pairs = [(os.path.realpath(original), program) for original, program in programs.items()]
    path.write_text(_NODE_HOOK_TEMPLATE.format(programs=json.dumps(pairs)))
    return f"--require {json.dumps(str(path), ensure_ascii=False)}"


def write_executable(path: Path, content: bytes) -> None:
    path.write_bytes(content)
    path.chmod(0o755)
