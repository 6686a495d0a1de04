"""Running `init` as a new user does."""

from batten_invoke.config import load_config

PYTEST_PROJECT = {"tests/test_a.py": "def test_a():\n    assert 1\n"}


def run_init(repo, *options, status=0):
    return repo.start_process("python", "-m", "batten_invoke", "init", *options).expect_exit(status)


def run_next_commands(repo, init_process):
    """Run the commands that `init_process` printed last, which commit its files and land them."""
    repo.start_process("sh", "-ec", init_process.stderr.partition("Next:\n")[2]).expect_exit(0)


def read_steps(repo):
    return {step.name: step.command for step in load_config(repo.path).step}


def snapshot_files(repo):
    paths = (path for path in repo.path.rglob("*") if path.is_file() and ".git" not in path.parts)
    return {path: (path.read_bytes(), path.stat().st_mtime_ns) for path in paths}
