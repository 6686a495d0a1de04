import json
import os

import pytest

from batten_invoke.gate.test_runners.concurrency import limit_workers
from tests.sandbox import SOURCE

# Preloaded before our hook, it makes the machine appear to have 16 cores.
SIXTEEN_CORES = "require('os').availableParallelism = () => 16;"
VITEST_CONFIG = (
    "import os from 'os'; console.log('cores', os.availableParallelism()); export default {}"
)


@pytest.fixture
def eight_cores(monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: range(8), raising=False)


@pytest.mark.parametrize(("cap", "expected"), [(0, None), (1, None), (3, "2"), (9, "1")])
def test_the_cores_are_divided_by_the_cap(eight_cores, cap, expected):
    env = limit_workers({}, cap)
    for name in ("GOMAXPROCS", "RUST_TEST_THREADS", "PYTEST_XDIST_AUTO_NUM_WORKERS"):
        assert env.get(name) == expected


def test_a_count_that_the_user_or_the_project_sets_is_kept(eight_cores, tmp_path):
    (tmp_path / ".cargo").mkdir()
    (tmp_path / ".cargo/config.toml").write_text('[env]\nRUST_TEST_THREADS = "1"')
    env = limit_workers({"GOMAXPROCS": "7"}, 2, tmp_path)
    assert (env["GOMAXPROCS"], env["CARGO_BUILD_JOBS"]) == ("7", "4")
    assert "RUST_TEST_THREADS" not in env


@pytest.mark.parametrize("text", ["[build]\njobs = 1", "[build]\n  jobs = 1", "build.jobs = 1"])
def test_cargos_job_count_is_kept_in_every_toml_syntax(tmp_path, text):
    (tmp_path / ".cargo").mkdir()
    (tmp_path / ".cargo/config.toml").write_text(text)
    assert "CARGO_BUILD_JOBS" not in limit_workers({}, 2, tmp_path)


@pytest.mark.slow
def test_jest_and_vitest_get_their_share_in_a_gate(runner, eight_cores):
    runner.load_project("jest")
    runner.write_files({"cores.cjs": SIXTEEN_CORES, "vitest.config.mjs": VITEST_CONFIG})
    prefix = 'NODE_OPTIONS="-r ./cores.cjs $NODE_OPTIONS"'
    env = limit_workers({}, 2)
    output = runner.run_session(f"{prefix} jest --showConfig", **env).output
    assert json.loads(output)["globalConfig"]["maxWorkers"] == 4
    # vitest starts one worker fewer than this count.
    assert "cores 5" in runner.run_session(f"{prefix} vitest run absent", **env).output


@pytest.mark.slow
def test_inv_queue_limits_the_workers(runner, sandbox):
    project = runner.load_project("jest")
    files = {**project.files, "cores.cjs": SIXTEEN_CORES}
    repo = sandbox.create_project(files, remote=False, queue={"cap": 999})
    script = 'echo $GOMAXPROCS >&2; NODE_OPTIONS="-r ./cores.cjs $NODE_OPTIONS" jest --showConfig'
    run = repo.run_inv("queue", "sh", "-c", script, env={"PYTHONPATH": SOURCE})
    assert (run.stderr, run.json["globalConfig"]["maxWorkers"]) == ("1\n", 1)
