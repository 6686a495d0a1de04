import pytest

from tests.isolation.isolation_fixture import create_virtualenv, prepend_to_path


@pytest.fixture
def virtualenv(sandbox, monkeypatch):
    """An empty virtual environment that is first on PATH, and outside every worktree."""
    prefix = create_virtualenv(sandbox.path / "a venv")
    monkeypatch.setenv("PATH", prepend_to_path(prefix / "bin"))
    return prefix
