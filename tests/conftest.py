import os
from tempfile import TemporaryDirectory

import pytest

from tests.landing.landing_fixture import LandingFixture
from tests.sandbox import Sandbox, create_sealed_environment, find_ram_disk


def pytest_configure():
    if ram_disk := find_ram_disk():
        os.environ.setdefault("PYTEST_DEBUG_TEMPROOT", ram_disk)


def pytest_pycollect_makemodule(module_path):
    """Seed Hypothesis on demand. Importing it would add a quarter to each mutant's test run."""
    if "hypothesis" in module_path.read_text():
        from hypothesis import settings

        settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
        settings.load_profile("seeded")


@pytest.fixture(scope="session")
def short_tmpdir():
    """A TMPDIR that is short enough to hold sockets, so that scratch directories go there too."""
    with TemporaryDirectory(dir=find_ram_disk() or "/tmp", ignore_cleanup_errors=True) as path:
        yield path


@pytest.fixture(autouse=True)
def home_directory(tmp_path_factory, short_tmpdir, monkeypatch):
    """Isolate every test from the user's git config, tokens, slots, ports and working copies."""
    home = tmp_path_factory.mktemp("home")
    environment = create_sealed_environment(home)
    for name in list(os.environ):
        if name not in ("CI", "PYTEST_CURRENT_TEST"):
            monkeypatch.delenv(name)
    for name, value in environment.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setenv("TMPDIR", short_tmpdir)
    monkeypatch.chdir(home)
    return home


@pytest.fixture
def sandbox(tmp_path, home_directory):
    sandbox = Sandbox(tmp_path, home_directory)
    yield sandbox
    sandbox.kill_processes()


@pytest.fixture
def project(sandbox):
    project = LandingFixture(sandbox)
    yield project
    if project.repo:
        project.assert_invariants()
