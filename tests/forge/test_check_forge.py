"""scripts/check_forge.py, against the real Gitea and the stand-in for GitHub."""

import sys
from pathlib import Path

import pytest

from tests.forge.gitea_fixture import long_test
from tests.forge.http_server import Response

pytestmark = pytest.mark.slow

SCRIPT = Path(__file__).parents[2] / "scripts/check_forge.py"


def start_script(forge, sandbox, files=None):
    """Run the script on a new repository that has a README and `files`."""
    forge.repo = sandbox.create_project({"README.md": "", **(files or {})})
    forge.repo.commit_files({"tasks.py": None})
    forge.repo.run_git("push", "-q")
    forge.host_repository(forge.repo)
    options = ["--forge", forge.kind, "--patience", forge.start_timeout / 2]
    return forge.repo.start_process(sys.executable, SCRIPT, forge.clone_url, *options)


def list_results(process, prefix):
    process.popen.wait()
    return [line for line in process.stdout.splitlines() if line.startswith(f"  {prefix}")]


@long_test
@pytest.mark.timeout(1200)  # It waits for real job timeouts, and CI runs the mutants beside it.
def test_every_assumption_holds_on_gitea(gitea, sandbox, monkeypatch):
    monkeypatch.setenv("GITEA_TOKEN", gitea.server.tokens["owner"])

    process = start_script(gitea, sandbox)

    assert len(list_results(process, "held")) == 18, process.stdout + process.stderr
    process.expect_exit(0)


def test_only_the_assumption_that_fails_is_reported_as_failed(github, sandbox):
    github.protection.required_checks = {}
    github.interceptors.append(lambda r: r.path.endswith("/logs") and Response(403))

    process = start_script(github, sandbox)

    assert list_results(process, "FAILED") == ["  FAILED  the failed job's log is readable"] * 2
    assert len(list_results(process, "held")) == 16
    process.expect_exit(1)


def test_a_repository_with_other_files_is_left_unchanged(github, sandbox):
    process = start_script(github, sandbox, {"main.py": ""}).expect_exit(2)

    assert "main.py" in process.stderr
    assert github.list_heads() == {"main": github.repo.get_sha()}
