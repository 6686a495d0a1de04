import pytest


@pytest.fixture
def create_project(sandbox):
    """Return a function that creates a project with `files`, and no tasks.py or batten.toml."""

    def create_repository(files, *, trunk="main", remote=True):
        repo = sandbox.create_project({"README": ""}, trunk=trunk, remote=remote)
        repo.commit_files({"tasks.py": None, **files})
        if remote:
            repo.run_git("push", "-q")
        return repo

    return create_repository
