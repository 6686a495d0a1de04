"""The `checkout.keep` paths of a working copy: when a run may reuse them, and their backup.

They are a cache, with a record of the run that produced them. Only a passed run writes that record
and every run deletes it first, so the output of a failed or interrupted run is never reused. The
run after such a run restores the backup, which is a copy of what an earlier passed run left.
"""

import os
import re
import shutil
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from fnmatch import fnmatchcase
from functools import lru_cache
from pathlib import Path, PurePosixPath

from msgspec import Struct, field
from msgspec.structs import replace

from batten_invoke.checkouts.bytecode import BYTECODE_DIRECTORY
from batten_invoke.checkouts.working_copy import format_exclusions
from batten_invoke.clone import Clone, compute_digest
from batten_invoke.config import Config
from batten_invoke.filesystem import measure_tree_size, mirror_path, remove_completely, remove_path
from batten_invoke.git.cli import Git
from batten_invoke.isolation.environment import SubmitterEnvironment
from batten_invoke.serialization import read_cached_record, write_record

# Manifests, lock files, build scripts and toolchain pins. Each matches at any depth.
_BUILD_INPUTS = """
    *.lock *.lockb *.lockfile *.locked *-lock.* *.lock.* *.patch .tool-versions mise.toml
    pyproject.toml setup.py setup.cfg tox.ini tox.toml noxfile.py Pipfile hatch_build.py uv.toml
    *requirements*.txt *requirements*.in requirements/*.txt *constraints*.txt pylock*.toml
    environment.y*ml pixi.toml .python-version
    package.json npm-shrinkwrap.json pnpm-workspace.yaml .pnpmfile.cjs .npmrc .yarnrc* .nvmrc
    .node-version deno.json* tsconfig*.json binding.gyp
    Cargo.toml build.rs rust-toolchain* .cargo/config* go.mod go.sum go.work
    pom.xml *.gradle *.gradle.kts gradle*.properties *.versions.toml *.sbt
    Gemfile *.gemspec composer.json mix.exs pubspec.yaml Package.swift Package.resolved
    *.csproj *.fsproj *.props *.cabal stack.yaml build.zig* *.nix
    Makefile GNUmakefile makefile *.mk CMakeLists.txt *.cmake meson.build configure.ac
    conanfile.* vcpkg.json *.bazel *.bzl
""".split()  # noqa: SIM905
# The lines of these files that can name a further build script or its input.
_REFERRING_FILES = [f":(glob)**/{name}" for name in ("package.json", "Cargo.toml", "build.rs")]
_REFERENCE_PATTERN = r'"((pre|post)?install|prepare)" *:|^build *=|rerun-if-changed|include(_str)?!'
_SUBMODULE_MODE = "160000"
# A setup that only installs Node dependencies, which takes a second or more even if none changed.
_NODE_INSTALL = re.compile(r"(\w+=\w+ +)*(npm|pnpm|yarn|bun) +(install|ci)( +-[\w=-]+)* *")
_FREE_SPACE_RATIO = 4  # A backup needs this multiple of its size to be free.


class _Producer(Struct, frozen=True):
    """The passed run that left the kept paths."""

    sha: str = field(name="sha")
    cache_key: str = field(name="key")
    has_setup_output: bool = field(name="has_setup_output", default=False)
    paths: tuple[str, ...] = field(name="paths", default=())  # Only for a backup.


class KeptPaths:
    """The kept paths of the working copy `directory`, for one run of `sha` under `policy`."""

    def __init__(
        self,
        clone: Clone,
        directory: Path,
        sha: str,
        policy: Config,
        environment: SubmitterEnvironment,
    ) -> None:
        self.is_reused = False
        self.has_setup_output = False  # Whether they have everything that the setup would create.
        self._repository = clone.main_directory
        self._directory = directory
        self._sha = sha
        self._config = config = policy.checkout
        self._cache_key = compute_digest(
            repr((config.setup, config.keep, config.pass_env, environment.fingerprint))
        )
        self._record_path = directory.with_name("kept-paths.json")
        self._backup_directory = directory.with_name("backup")
        self._backup_record_path = directory.with_name("backup.json")
        self._is_reuse_allowed = True

    def populate_copy(
        self, populate: Callable[[Sequence[str]], bool], base_sha: str = "", *, reuse: bool = True
    ) -> None:
        """Call `populate` with the patterns to keep, and leave only paths that this run may reuse.

        `populate` returns whether it could keep them.
        The backup is replaced unless it is valid for `base_sha`, and so for the probes of a search.
        """
        self._is_reuse_allowed = reuse
        producer = read_cached_record(_Producer, self._record_path)
        self._record_path.unlink(missing_ok=True)
        backup = read_cached_record(_Producer, self._backup_record_path)
        is_kept = False
        if producer and self._is_valid(producer, self._sha):
            needs_backup = not (backup and self._is_valid(backup, base_sha or self._sha))
            is_kept = (reuse or needs_backup) and populate(self._config.keep)
            if is_kept and needs_backup:
                self._save_backup(producer)
        elif reuse and backup and self._is_valid(backup, self._sha):
            producer = backup
            is_kept = populate(self._config.keep) and self._restore_backup(backup)
        if reuse and is_kept and producer:
            self.is_reused, self.has_setup_output = True, producer.has_setup_output
        else:
            populate(())

    def inspect_setup_output(self) -> None:
        """After the setup, find out whether it only installed into a kept node_modules."""
        self.has_setup_output = False
        keep = [path for path in self._config.keep if "node_modules" in path]
        if keep and _NODE_INSTALL.fullmatch(self._config.setup or ""):
            exclusions = format_exclusions([*keep, f"**/{BYTECODE_DIRECTORY}"])
            self.has_setup_output = not self._list_untracked("--modified", *exclusions)

    def record_pass(self) -> None:
        """Record that the run passed, so that later runs may reuse what it left."""
        if not self._is_reuse_allowed:  # The backup may be what made the previous runs fail.
            self._backup_record_path.unlink(missing_ok=True)
        if self._config.keep:
            producer = _Producer(self._sha, self._cache_key, self.has_setup_output)
            with suppress(OSError):  # The next run is then cold.
                write_record(self._record_path, producer, sync=False)

    def _is_valid(self, producer: _Producer, sha: str) -> bool:
        return producer.cache_key == self._cache_key and _is_output_reusable(
            self._repository, producer.sha, sha, self._config.setup
        )

    def _save_backup(self, producer: _Producer) -> None:
        self._backup_record_path.unlink(missing_ok=True)
        remove_path(self._backup_directory)
        paths = self._list_untracked()
        try:
            size = sum(measure_tree_size(self._directory / path) for path in paths)
            if shutil.disk_usage(self._directory).free > _FREE_SPACE_RATIO * size:
                _mirror_paths(paths, self._directory, self._backup_directory)
                write_record(self._backup_record_path, replace(producer, paths=paths), sync=False)
        except OSError:
            remove_path(self._backup_directory)

    def _restore_backup(self, backup: _Producer) -> bool:
        """Undo what later runs did to the kept paths, and return whether that succeeded."""
        root, paths = self._directory.resolve(), set(self._list_untracked())
        try:
            for path in paths.difference(backup.paths):
                remove_completely(root / path)
            for target in (root / path for path in set(backup.paths) - paths):
                if os.path.lexists(target) or target.parent.resolve() != target.parent:
                    return False  # This commit tracks something there.
            synced_at = self._backup_record_path.stat().st_ctime_ns
            _mirror_paths(backup.paths, self._backup_directory, root, synced_at)
            self._backup_record_path.touch()
        except OSError:
            return False
        return True

    def _list_untracked(self, *options: str) -> tuple[str, ...]:
        """Return the untracked paths. A directory with no tracked file is one path."""
        output = Git(self._directory)("ls-files", "-z", "--others", "--directory", *options)
        return tuple(path.rstrip("/") for path in output.split("\0")[:-1])


def _mirror_paths(paths: Iterable[str], source: Path, target: Path, synced_at: int = 0) -> None:
    for path in paths:
        (target / path).parent.mkdir(parents=True, exist_ok=True)
        mirror_path(f"{source}/{path}", f"{target}/{path}", synced_at)


@lru_cache(maxsize=64)  # Each probe of a search compares the backup with the same base.
def _is_output_reusable(repository: Path, old_sha: str, new_sha: str, setup: str | None) -> bool:
    """Return whether a run of `new_sha` may reuse what `setup` and a gate built from `old_sha`."""
    git = Git(repository)
    # A change can pass and still not land. Its output must not reach a commit without it.
    return old_sha == new_sha or (
        git.contains_commit(new_sha, old_sha)
        and not _have_build_inputs_changed(git, old_sha, new_sha, setup)
    )


def _have_build_inputs_changed(git: Git, old_sha: str, new_sha: str, setup: str | None) -> bool:
    fields = git("diff-tree", "-r", "-z", "--no-renames", old_sha, new_sha).split("\0")[:-1]
    paths = [PurePosixPath(path) for path in fields[1::2]]
    # Build tools rarely remove the output of a deleted source, and a submodule's files are unknown.
    if any(change.endswith("D") or _SUBMODULE_MODE in change.split() for change in fields[::2]):
        return True
    if any(_is_build_input(path) for path in paths):
        return True
    references = git.query_output(
        "grep", "--no-color", "-hE", _REFERENCE_PATTERN, new_sha, "--", *_REFERRING_FILES
    )
    referenced_names = set(re.findall(r"[\w.+@-]+", f"{setup or ''} {references or ''}"))
    return any(path.name in referenced_names for path in paths)


def _is_build_input(path: PurePosixPath) -> bool:
    with_parent = f"{path.parent.name}/{path.name}"
    return any(
        fnmatchcase(with_parent if "/" in pattern else path.name, pattern)
        for pattern in _BUILD_INPUTS
    )
