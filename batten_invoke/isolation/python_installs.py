"""Python environments: finding them, and reading what they have installed and from where."""

import csv
import json
import os
import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import NamedTuple
from urllib.parse import unquote, urlsplit

from batten_invoke.isolation.worktree_paths import find_repository, read_text

_PROJECT_FILES = ("pyproject.toml", "setup.cfg", "setup.py")
_HOME_REFERENCE = re.compile(r"(?<![\w/])~(?=/)|\$+(HOME\b|[({]HOME[)}])")
_ABSOLUTE_PATH = re.compile(
    r"""(?<=')/[^'\n]+(?=')|(?<=")/[^"\n]+(?=")|(?<![^\s='"@(])/[^\s'";:)]+"""
)


class LocalInstall(NamedTuple):
    """A distribution that was installed from a local directory."""

    metadata_directory: Path
    source_directory: Path
    is_editable: bool

    @property
    def name(self) -> str:
        return self.metadata_directory.name.partition("-")[0]

    def find_repository(self) -> Path:
        """Return the root of the worktree that contains the source directory, or else itself."""
        return find_repository(self.source_directory) or self.source_directory

    def is_declared_in(self, root: Path) -> bool:
        """Return whether `root` has the same project, as a second clone of its repository does."""
        name = "[-_.]+".join(map(re.escape, re.split(r"[-_.]+", self.name)))
        declaration = re.compile(rf"""(?im)(^|\()\s*name\s*=\s*["']?{name}(["']|\s*$)""")
        project = root / self.source_directory.relative_to(self.find_repository())
        return any(declaration.search(read_text(project / file)) for file in _PROJECT_FILES)

    def read_entry_points(self) -> str:
        return read_text(self.metadata_directory / "entry_points.txt")

    def list_copied_files(self) -> Iterator[Path]:
        """Yield the code that was copied or compiled at install time, so cannot be redirected."""
        generated_scripts = re.findall(r"(?m)^([^\s=]+)\s*=", self.read_entry_points())
        for row in csv.reader(read_text(self.metadata_directory / "RECORD").splitlines()):
            file = Path(row[0] if row else "")
            if file.parts[:1] == ("..",) and file.parent.name == "bin":
                is_copy = file.name not in generated_scripts
            else:
                # An editable install keeps its finder module at the top of site-packages.
                is_finder = self.is_editable and len(file.parts) == 1
                is_copy = file.suffix == ".so" or (file.suffix == ".py" and not is_finder)
            if is_copy:
                yield (self.metadata_directory.parent / file).resolve()


@dataclass(frozen=True)
class PythonEnvironment:
    """A virtual environment, a conda environment, or an interpreter with its own prefix."""

    bin_directory: Path
    site_directory: Path

    @classmethod
    def from_bin_directory(cls, path: str) -> "PythonEnvironment | None":
        """Return the environment whose `bin` directory is the absolute `path`, if there is one."""
        if not (os.path.isabs(path) and os.path.exists(f"{path}/python3")):
            return None
        directory = Path(os.path.realpath(path))
        sites = {site.resolve() for site in directory.parent.glob("lib/python3*/site-packages")}
        # An environment that was upgraded in place still has the older version's directory.
        current_sites = [site for site in sites if (directory / site.parent.name).exists()]
        return cls(directory, max(current_sites or sites)) if sites else None

    @classmethod
    def from_path(cls, path: str) -> "PythonEnvironment | None":
        """Return the environment whose prefix, `bin` directory or program is `path`, if any."""
        return cls.from_bin_directory(re.sub(r"/bin(/[^/]*)?$", "", path) + "/bin")

    @property
    def prefix(self) -> Path:
        return self.bin_directory.parent

    @property
    def is_virtual(self) -> bool:
        return os.path.isfile(self.prefix / "pyvenv.cfg")

    @cached_property
    def site_entries(self) -> list[str]:
        """The sorted names in site-packages."""
        return list_directory(self.site_directory)

    @cached_property
    def direct_urls(self) -> dict[str, str]:
        """The text of each direct_url.json (PEP 610), by the name of its metadata directory."""
        site = str(self.site_directory)
        return {
            name: text
            for name in self.site_entries
            if name.endswith(".dist-info") and (text := read_text(f"{site}/{name}/direct_url.json"))
        }

    def list_local_installs(self) -> Iterator[LocalInstall]:
        for name, text in self.direct_urls.items():
            with suppress(ValueError, LookupError, TypeError, AttributeError):
                origin = json.loads(text)
                source = Path(os.path.realpath(unquote(urlsplit(origin["url"]).path)))
                is_editable = bool(origin["dir_info"].get("editable"))
                yield LocalInstall(self.site_directory / name, source, is_editable)

    def list_pth_entries(self) -> Iterator[str]:
        """Yield the directories that the .pth files add to `sys.path`."""
        for name in self.site_entries:
            if name.endswith(".pth"):
                for line in read_text(self.site_directory / name).splitlines():
                    if line.strip() and not line.startswith(("#", "import ", "import\t")):
                        yield os.path.join(self.site_directory, line.rstrip())

    def list_symlinks(self) -> Iterator[str]:
        """Yield the symbolic links in site-packages, such as `flit install --symlink` creates."""
        paths = (f"{self.site_directory}/{name}" for name in self.site_entries)
        return filter(os.path.islink, paths)


def find_named_pythons(
    texts: Iterable[str], variables: Mapping[str, str]
) -> set[PythonEnvironment]:
    """Return the environments that the shell or make `texts` name by absolute path.

    `~` and `$HOME` are expanded from `variables` first.
    """
    text = _HOME_REFERENCE.sub(lambda _: variables.get("HOME", ""), "\n".join(texts))
    return set(filter(None, map(PythonEnvironment.from_path, set(_ABSOLUTE_PATH.findall(text)))))


def find_shared_sites(variables: Mapping[str, str]) -> set[PythonEnvironment]:
    """Return the site directories that PATH does not reveal: the user's own, and Debian's."""
    patterns = {Path("/usr/local"): "lib/python3*/dist-packages"}
    if home := variables.get("HOME"):
        patterns[Path(home, ".local")] = "lib/python3*/site-packages"
    sites = set()
    for prefix, pattern in patterns.items():
        with suppress(OSError):
            sites |= {PythonEnvironment(prefix / "bin", site) for site in prefix.glob(pattern)}
    return sites


def list_directory(path: str | Path) -> list[str]:
    """Return the sorted names in the directory `path`, or none if it cannot be read."""
    try:
        return sorted(os.listdir(path))
    except OSError:
        return []
