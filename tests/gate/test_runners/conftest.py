import pytest

from tests.gate.test_runners.runner_fixture import RunnerFixture, create_bare_python


@pytest.fixture(scope="session")
def bare_python_directory(tmp_path_factory):
    return create_bare_python(tmp_path_factory.mktemp("bare-python"))


@pytest.fixture
def runner(tmp_path, monkeypatch, home_directory, bare_python_directory):
    return RunnerFixture(tmp_path, monkeypatch, bare_python_directory)
