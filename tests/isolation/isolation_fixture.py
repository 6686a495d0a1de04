"""Python projects, virtual environments, and running a command under PythonIsolation."""

import os
import subprocess
import sys
import sysconfig
import venv
from contextlib import contextmanager
from pathlib import Path

import pytest

from batten_invoke.clone import Clone
from batten_invoke.config import CheckoutConfig, Config, LandConfig
from batten_invoke.errors import InvalidRequestError
from batten_invoke.isolation.environment import capture_environment, select_variables
from batten_invoke.isolation.python_isolation import PythonIsolation

PIP_INSTALL = "python -m pip install -q --no-build-isolation --no-deps --no-index --no-compile"
RUN_MAIN = "import shop; shop.main()"
PYPROJECT = """
[build-system]
requires = []
build-backend = "{backend}"
[project]
name = "shop"
version = "{version}"
description = ""
scripts = {{ shop = "shop:main" }}
{extra}
"""


def render_module(output):
    """Return the source of a module whose `main` prints `output`."""
    return f"def main():\n    print({output!r})\n"


def render_pyproject(backend="flit_core.buildapi", extra="", version="1"):
    return PYPROJECT.format(backend=backend, extra=extra, version=version)


def create_python_project(sandbox, files=None, *, layout="src/", gate="true", **pyproject):
    """Return a clone of the project `shop`, whose `main` prints "worktree"."""
    return sandbox.create_project(
        {
            ".gitignore": ".venv\n__pycache__\n",
            "pyproject.toml": render_pyproject(**pyproject),
            f"{layout}shop/__init__.py": render_module("worktree"),
            f"{layout}shop/old.py": "",
            **(files or {}),
        },
        land={"gate": gate},
    )


def commit_change(repo, files):
    """Commit `files` on a branch that has no worktree, and return the commit's SHA."""
    worktree = repo.add_worktree(repo.sandbox.make_unique_path("change").name, files)
    sha = worktree.get_sha()
    repo.run_git("worktree", "remove", worktree.path)
    return sha


def create_virtualenv(prefix, *packages, symlinks=True):
    """Create a virtual environment that has each of `packages`, given as "NAME-VERSION"."""
    venv.create(prefix, symlinks=symlinks)
    # pip and the build backends come from the environment that runs the tests.
    tools = [entry for entry in sys.path if entry.endswith("site-packages")]
    (get_site_directory(prefix) / "0-tools.pth").write_text("\n".join(tools))
    for package in packages:
        install_package(prefix, package)
    return prefix


def install_package(prefix, package):
    name, version = package.split("-")
    site = get_site_directory(prefix)
    (site / f"{name}.py").write_text(f"VERSION = {version!r}\n")
    (site / f"{package}.dist-info").mkdir()
    (site / f"{package}.dist-info/METADATA").write_text(f"Name: {name}\nVersion: {version}\n")


def get_site_directory(prefix):
    return Path(sysconfig.get_path("purelib", "venv", {"base": str(prefix)}))


def prepend_to_path(*directories):
    """Return the current value of PATH with `directories` in front."""
    return os.pathsep.join([*map(str, directories), os.environ["PATH"]])


def run_pip_install(repo, *arguments, env=None):
    repo.start_process(*PIP_INSTALL.split(), *arguments, env=env).expect_exit(0)


def create_policy(gate="true", **checkout):
    return Config(land=LandConfig(gate), checkout=CheckoutConfig(**checkout))


class IsolatedCheckout:
    """A checkout of `sha`, prepared to run `gate` in the environment of `repo`'s submitter."""

    def __init__(self, repo, gate, *, sha=None, environment=None, **checkout):
        self.policy = create_policy(gate, **checkout)
        self.environment = environment or capture_environment(repo.path, [self.policy])
        self.path = repo.sandbox.make_unique_path("checkout")
        repo.run_git("clone", "-q", "--shared", "--no-checkout", ".", self.path)
        repo.run_git("-C", self.path, "checkout", "-q", sha or repo.get_sha())
        self.isolation = PythonIsolation(
            Clone.from_directory(repo.path),
            self.path,
            repo.sandbox.make_unique_path("support"),
            self.environment,
            installing=bool(self.policy.checkout.setup),
            commands=[gate],
        )

    def run_commands(self):
        """Run `setup` and the gate, which must pass, and return the gate's lines of output."""
        variables = select_variables(self.environment, [self.policy])
        variables = self.isolation.apply_to_variables(variables)
        for command in filter(None, (self.policy.checkout.setup, self.policy.land.gate)):
            result = subprocess.run(
                command, shell=True, cwd=self.path, env=variables, capture_output=True, text=True
            )
            self.isolation.raise_if_bypassed()
            assert result.returncode == 0, result
        return result.stdout.splitlines()


def run_gate(repo, gate, **options):
    """Return the output of `gate` in a new IsolatedCheckout."""
    return IsolatedCheckout(repo, gate, **options).run_commands()


@contextmanager
def expect_error(code):
    """Assert that the block raises InvalidRequestError with `code`."""
    with pytest.raises(InvalidRequestError) as error:
        yield error
    assert error.value.code == code
