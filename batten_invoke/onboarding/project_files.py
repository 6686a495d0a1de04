"""Reading a project's files, and edits to them that are planned first and applied later."""

import json
import os
import re
import shutil
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import tomli
import yaml

from batten_invoke.errors import InvalidRequestError
from batten_invoke.git.cli import Git


class TrackedFiles:
    """The files under `root` that git tracks, which are all that a checkout has."""

    def __init__(self, root: Path) -> None:
        self.root = root
        self._git = Git(root)
        self.paths = set(self.list_paths())

    def list_paths(self, *globs: str) -> list[str]:
        """Return the paths that match `globs`, or all. A glob that starts with ! excludes."""
        output = self._git("ls-files", "-z", "--", *map(_format_pathspec, globs))
        return [path for path in output.split("\0") if path]

    def search_paths(self, pattern: str, *globs: str) -> list[str]:
        """Return the paths that match `globs` and contain the extended regex `pattern`."""
        output = self._git.query_output(
            "grep", "-lzE", pattern, "--", *map(_format_pathspec, globs)
        )
        return [path for path in (output or "").split("\0") if path]

    def read_text(self, path: str) -> str:
        """Return the contents of `path`, or "" if it is untracked or unreadable."""
        with suppress(OSError):
            if path in self.paths:
                return (self.root / path).read_text("utf-8-sig", "replace")
        return ""

    def read_value(self, path: str, *keys: str) -> Any:
        """Return the value at `keys` in the JSON, YAML or TOML file `path`, or None."""
        parsers: dict[str, Any] = {".json": json.loads, ".yaml": yaml.safe_load}
        with suppress(ValueError, LookupError, TypeError, RecursionError, yaml.YAMLError):
            value = parsers.get(Path(path).suffix, tomli.loads)(self.read_text(path))
            for key in keys:
                value = value[key]
            return value
        return None

    def read_table(self, path: str, *keys: str) -> dict[str, Any]:
        """Like `read_value`, but return an empty table unless the value is a table."""
        value = self.read_value(path, *keys)
        return value if isinstance(value, dict) else {}


@dataclass(frozen=True)
class FileEdit:
    path: Path  # With symbolic links resolved, because AGENTS.md often links to CLAUDE.md.
    old_data: bytes | None
    new_data: bytes
    description: str

    def apply_edit(self) -> None:
        _replace_file(self.path, self.new_data)

    def revert_edit(self) -> None:
        if self.old_data is None:
            self.path.unlink()
        else:
            _replace_file(self.path, self.old_data)


@dataclass(frozen=True)
class ProjectFile:
    """The current contents of `name` in the worktree `root`. `data` is None if it is missing."""

    root: Path
    name: str
    data: bytes | None

    @classmethod
    def from_worktree(cls, root: Path, name: str) -> "ProjectFile":
        try:
            return cls(root, name, (root / name).read_bytes())
        except FileNotFoundError:
            return cls(root, name, None)
        except OSError as error:
            raise InvalidRequestError(
                f"Cannot read {name}: {error.strerror}. Correct that first.", code="unreadable-file"
            ) from None

    def plan_write(self, text: str, description: str) -> FileEdit:
        return self._create_edit(self._encode_text(text), description)

    def plan_append(self, text: str, description: str, blank_line_count: int = 1) -> FileEdit:
        data = self.data or b""
        if b"\0" in data:  # Appending UTF-8 would corrupt UTF-16, which PowerShell writes.
            raise InvalidRequestError(
                f"{self.name} is not UTF-8 text. Convert it first.", code="unreadable-file"
            )
        newline_count = data[len(data.rstrip()) :].count(b"\n")
        padding = "\n" * (blank_line_count + 1 - newline_count) if data.strip() else ""
        return self._create_edit(data + self._encode_text(padding + text), description)

    def plan_insert(self, text: str, description: str, after_line: int) -> FileEdit:
        lines = (self.data or b"").splitlines(keepends=True)
        head, tail = b"".join(lines[:after_line]), b"".join(lines[after_line:])
        padding = "" if head.endswith(b"\n") else "\n"
        return self._create_edit(head + self._encode_text(padding + text) + tail, description)

    def _encode_text(self, text: str) -> bytes:
        """Encode `text` with the line endings that the file already has."""
        newline = "\r\n" if b"\r\n" in (self.data or b"") else "\n"
        return text.replace("\n", newline).encode(errors="surrogateescape")

    def _create_edit(self, new_data: bytes, description: str) -> FileEdit:
        path = (self.root / self.name).resolve()
        if not path.is_relative_to(self.root):
            raise InvalidRequestError(
                f"{self.name} resolves to {path}, outside this worktree. Remove that link.",
                code="link-outside-worktree",
            )
        return FileEdit(path, self.data, new_data, description)


def escape_pattern(path: str) -> str:
    """Return a gitignore pattern that matches `path` literally."""
    return re.sub(r"[*?\[{]", r"\\\g<0>", path)


def _format_pathspec(glob: str) -> str:
    return f":(glob,exclude){glob[1:]}" if glob.startswith("!") else f":(glob){glob}"


def _replace_file(path: Path, data: bytes) -> None:
    """Atomically replace the contents of `path` with `data`, keeping its permissions."""
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary_path = path.with_name(f".{path.name}.{os.getpid()}.tmp")
    try:
        temporary_path.write_bytes(data)
        if path.exists():
            shutil.copymode(path, temporary_path)
        temporary_path.replace(path)
    finally:
        temporary_path.unlink(missing_ok=True)
