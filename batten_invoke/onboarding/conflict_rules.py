"""The [[conflict]] rules that a project's changelog and lock files call for."""

import posixpath
import re
import shlex
from collections.abc import Iterator

from batten_invoke.config import ConflictConfig
from batten_invoke.onboarding.project_files import TrackedFiles, escape_pattern

_CHANGELOG = re.compile(
    r"(?i)(docs?/)?(change[-_]?log|changes|history|news|release[-_]?notes|authors|contributors)"
    r"(\.(md|rst|txt|adoc))?"
)
_NPM_COMMAND = "npm install --package-lock-only --ignore-scripts --no-audit --no-fund"
# For each lock file: its manifest, and a command that updates it without upgrading or installing.
_LOCK_FILES = {
    "uv.lock": ("pyproject.toml", "uv lock"),
    "poetry.lock": ("pyproject.toml", "poetry lock"),
    "package-lock.json": ("package.json", _NPM_COMMAND),
    "npm-shrinkwrap.json": ("package.json", _NPM_COMMAND),
    "pnpm-lock.yaml": ("package.json", "pnpm install --lockfile-only --ignore-scripts"),
    "Cargo.lock": ("Cargo.toml", "cargo update --workspace"),
}
# Both are sets of lines. `go mod tidy` cannot regenerate go.sum without rewriting go.mod.
_GO_FILES = ("go.mod", "go.sum")


def detect_conflict_rules(files: TrackedFiles) -> Iterator[ConflictConfig]:
    """Yield rules for the changelogs, and for lock files in the root or directly below it.

    A manifest gets keep-both only with a lock file, whose tool rejects two incompatible additions.
    """
    lock_paths = [
        path
        for name, (manifest, _) in _LOCK_FILES.items()
        for path in files.list_paths(name, f"*/{name}")
        if path.removesuffix(name) + manifest in files.paths
    ]
    changelogs = [f"/{path}" for path in sorted(files.paths) if _CHANGELOG.fullmatch(path)]
    # With no leading slash, a manifest's pattern also matches the members of a workspace.
    manifests = {_LOCK_FILES[posixpath.basename(path)][0] for path in lock_paths}
    manifests.update(_GO_FILES if files.list_paths("**/go.mod") else ())
    if paths := (*changelogs, *sorted(manifests)):
        yield ConflictConfig(paths, strategy="keep-both")
    for path in lock_paths:
        directory, name = posixpath.split(path)
        command = _LOCK_FILES[name][1]
        if name == "poetry.lock" and not re.match(r".* Poetry [2-9]", files.read_text(path)):
            command += " --no-update"  # Poetry 1 upgrades by default, and 2 has no such option.
        prefix = f"cd {shlex.quote(f'./{directory}')} && " if directory else ""
        yield ConflictConfig((f"/{escape_pattern(path)}",), regenerate=prefix + command)
