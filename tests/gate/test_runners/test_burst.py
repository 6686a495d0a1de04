"""Eight branches, one of them failing, through a real driver with the config that `init` writes."""

import re
import socket
import time

import pytest

from batten_invoke.clone import Clone
from batten_invoke.config import load_config
from batten_invoke.git.trunk import Trunk
from batten_invoke.isolation.environment import capture_environment
from batten_invoke.landing.driver.lifecycle import Driver
from batten_invoke.landing.ipc import IpcServer
from batten_invoke.landing.queue_store import QueueStore
from batten_invoke.landing.submission import Submission
from tests.gate.test_runners.runner_fixture import PROJECTS
from tests.sandbox import SOURCE

pytestmark = pytest.mark.slow

# Unmanaged, so that uv installs nothing and needs no network.
UV_PROJECT = """\
[project]
name = "p"
version = "1"
[dependency-groups]
dev = ["pytest"]
[tool.uv]
managed = false
offline = true
"""
RUN_LOG_LOOKUP = re.compile(
    r"""os.environ\['RAN'\]|process.env.RAN|os.Getenv\("RAN"\)|std::env::var\("RAN"\).unwrap\(\)"""
)


def submit_branch(repo, store, name, files, environment):
    repo.run_git("switch", "-qc", name, "main")
    head = repo.commit_files(files)
    host = Clone.from_directory(repo.path).host
    submission = Submission(
        store.generate_id(name), name, head, host, time.time(), (head,), environment=environment
    )
    return store.add_submission(submission).id


@pytest.mark.parametrize("name", [*PROJECTS, "uv"])
def test_a_burst_with_one_failing_branch_costs_two_whole_suite_runs(runner, sandbox, name):
    project = runner.load_project("pytest" if name == "uv" else name)
    # A gate receives only the default variables, so these settings go in the project or in HOME.
    run_log = f'"{runner.run_log}"'
    files = {path: RUN_LOG_LOOKUP.sub(run_log, text) for path, text in project.files.items()}
    if name == "uv":
        files["pyproject.toml"] = UV_PROJECT
    (sandbox.home / ".npmrc").write_text("offline=true\nupdate-notifier=false\n")
    (sandbox.home / ".config/go").mkdir(parents=True)
    # With its test cache, Go would skip `other` in a run of the whole suite.
    go_settings = f"GOCACHE={runner.env['GOCACHE']}\nGOFLAGS=-count=1\n"
    (sandbox.home / ".config/go/env").write_text(go_settings)
    repo = sandbox.create_project(files)
    repo.run_inv("init", env={"PYTHONPATH": SOURCE})
    repo.commit_files({"batten.toml": (repo.path / "batten.toml").read_text()})
    repo.run_git("push", "-q", "--no-verify", "origin", "main")
    assert ("uv run" in (repo.path / "batten.toml").read_text()) == (name == "uv")

    trunk = Trunk.from_clone(Clone.from_directory(repo.path))
    trunk.state_directory.mkdir(parents=True, exist_ok=True)
    store = QueueStore(trunk)
    environment = capture_environment(repo.path, [load_config(repo.path)])
    changes = {f"b{index}": {f"{index}.txt": ""} for index in range(8)}
    changes["b5"] = project.failing_files
    ids = [submit_branch(repo, store, *change, environment) for change in changes.items()]
    runner.run_log.write_text("")
    with socket.socket(socket.AF_UNIX) as listener:
        listener.bind("driver.sock")
        listener.listen()
        Driver(trunk, IpcServer(trunk, listener)).serve_until_idle()

    outcomes = [store.get_outcome(id) for id in ids]
    failed = outcomes.pop(5)
    assert [outcome.code for outcome in outcomes] == ["landed"] * 7
    assert tuple(failed.failures) == (project.failing_id,)
    assert runner.count_whole_suite_runs() == 2
