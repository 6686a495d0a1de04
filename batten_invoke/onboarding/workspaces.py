"""The members of a uv, npm, pnpm or cargo workspace, and the paths that each depends on."""

import posixpath
import re
from dataclasses import dataclass

from batten_invoke.config import CONFIG_FILENAME
from batten_invoke.onboarding.project_files import TrackedFiles, escape_pattern

_DOCUMENTATION = re.compile(r"(?i).*\.(md|rst)|(readme|license|copying|notice|authors|changelog).*")


@dataclass(frozen=True)
class Member:
    name: str
    manifest: str

    @property
    def directory(self) -> str:
        """Empty for the package at the workspace's root."""
        return posixpath.dirname(self.manifest)


def list_uv_members(files: TrackedFiles) -> list[Member]:
    table = files.read_table("pyproject.toml", "tool", "uv", "workspace")
    globs = table.get("members"), table.get("exclude")
    return _list_members(files, "pyproject.toml", ("project", "name"), *globs)


def list_cargo_members(files: TrackedFiles) -> list[Member]:
    table = files.read_table("Cargo.toml", "workspace")
    globs = table.get("members"), table.get("exclude")
    return _list_members(files, "Cargo.toml", ("package", "name"), *globs)


def list_node_members(files: TrackedFiles) -> list[Member]:
    globs = files.read_value("pnpm-workspace.yaml", "packages")
    globs = globs or files.read_value("package.json", "workspaces", "packages")
    globs = globs or files.read_value("package.json", "workspaces")
    return [m for m in _list_members(files, "package.json", ("name",), globs) if m.directory]


def find_dependencies(files: TrackedFiles, member: Member, members: list[Member]) -> list[Member]:
    """Return `member`, and the `members` that its manifest names directly or transitively.

    Any key or string counts as a dependency: one too many only makes a step run more often.
    """
    dependencies = [member]
    for dependency in dependencies:
        text = files.read_text(dependency.manifest)
        for other in members:
            name = "[-_.]".join(map(re.escape, re.split("[-_.]", other.name)))
            pattern = rf"""(?im)(^\s*|["']|dependencies\.){name}(?![\w-])"""
            if other not in dependencies and re.search(pattern, text):
                dependencies.append(other)
    return dependencies


def suggest_paths(
    files: TrackedFiles, member: Member, members: list[Member], *shared_patterns: str
) -> tuple[str, ...] | None:
    """Return the `paths` of the step that tests `member`, or None if it needs the root package.

    They include the root's configuration and every manifest, which the package manager reads.
    """
    directories = [each.directory for each in find_dependencies(files, member, members)]
    if not all(directories):
        return None
    manifest_name = posixpath.basename(member.manifest)
    root_names = set(files.list_paths("*")) - {manifest_name, CONFIG_FILENAME}
    return (
        *(f"/{escape_pattern(directory)}/" for directory in directories),
        manifest_name,
        *shared_patterns,
        *(f"/{escape_pattern(n)}" for n in sorted(root_names) if not _DOCUMENTATION.fullmatch(n)),
    )


def _list_members(
    files: TrackedFiles,
    manifest_name: str,
    name_keys: tuple[str, ...],
    included: object,
    excluded: object = None,
) -> list[Member]:
    """Return the root package and those in the `included` globs, or none without such globs."""
    if not isinstance(included, list):
        return []
    exclusions = [f"!{each}" for each in excluded] if isinstance(excluded, list) else []
    # Git rejects a pathspec outside the repository.
    globs = [
        re.sub(r"^(!?)\./", r"\1", f"{directory.rstrip('/')}/{manifest_name}")
        for directory in [*map(str, included), *exclusions]
        if ".." not in directory and not directory.lstrip("!").startswith("/")
    ]
    names = {
        path: files.read_value(path, *name_keys) for path in files.list_paths(manifest_name, *globs)
    }
    return [Member(name, path) for path, name in names.items() if isinstance(name, str)]
