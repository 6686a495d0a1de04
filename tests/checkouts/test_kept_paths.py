"""Kept paths make a run faster, and never decide its verdict."""

import os
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import pytest

from batten_invoke.config import StepConfig
from batten_invoke.gate.runner import Verdict
from tests.checkouts.checkout_fixture import build_policy, read_lines, read_output
from tests.sandbox import wait_until, write_script

pytestmark = pytest.mark.slow

KEEP = ("cache",)
PRINT_STATE = "test -e cache && echo warm || echo cold; touch cache"
FAIL_IF_WARM = "test ! -e cache && touch cache"
FILL_CACHE = (
    "mkdir -p cache/d cache/empty; echo original | tee cache/a cache/b cache/d/c; "
    "ln -s a cache/link; touch -t 200001010000 cache/a"
)
# The edit of cache/a keeps its size and its modification time.
DAMAGE_CACHE = (
    "echo modified > cache/a; touch -t 200001010000 cache/a; rm -r cache/b cache/d; "
    "ln -s .. cache/d; ln -sf b cache/link; touch cache/empty/new out"
)
DESCRIBE_CACHE = "ls; find cache | sort; cat cache/a cache/link cache/d/c; date -r cache/a"
PACKAGE_JSON = '{\n"main": "index.js",\n"scripts": {\n"postinstall": "node tools/patch.js"\n}}\n'


@pytest.fixture
def install_npm(monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", f"{tmp_path}/bin:{os.environ['PATH']}")
    return partial(write_script, tmp_path / "bin/npm")


def get_cache_state(host, sha=None, **checkout):
    return host.run_passing_gate(PRINT_STATE, sha=sha, keep=KEEP, **checkout)[-1]


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({"index.js": "edited", "src/new.rs": "", "README.md": ""}, "warm"),
        ({"crates/a/Cargo.toml": ""}, "cold"),
        ({"uv.lock": ""}, "cold"),
        ({"build.rs": ""}, "cold"),
        ({"requirements/dev.txt": ""}, "cold"),
        ({"index.js": None}, "cold"),
        ({"tools/patch.js": "edited"}, "cold"),
        ({"tools/setup.sh": "true"}, "cold"),
    ],
)
def test_kept_paths_are_discarded_when_a_build_input_changes(host, changes, expected):
    files = {"index.js": "", "tools/patch.js": "", "tools/setup.sh": ""}
    host.repo.commit_files({"package.json": PACKAGE_JSON, **files})
    assert get_cache_state(host, setup="sh tools/setup.sh") == "cold"

    host.repo.commit_files(changes)

    assert get_cache_state(host, setup="sh tools/setup.sh") == expected


def test_kept_paths_are_discarded_when_setup_or_the_environment_changes(host, monkeypatch):
    assert [get_cache_state(host) for _ in range(2)] == ["cold", "warm"]
    assert get_cache_state(host, setup="true") == "cold"
    monkeypatch.setenv("TZ", "Asia/Tokyo")
    assert [get_cache_state(host, setup="true") for _ in range(2)] == ["cold", "warm"]


def test_a_failed_run_leaves_no_kept_paths(host):
    host.run_gate(build_policy("touch cache; false", keep=KEEP))
    host.repo.commit_files({"fix": ""})

    assert get_cache_state(host) == "cold"


@pytest.mark.parametrize("ending", ["false", "touch $BATTEN_SCRATCH/../done; sleep 60"])
def test_the_writes_of_a_failed_or_stopped_run_are_undone(host, ending):
    keep, stop, trunk_sha = ("cache", "**/out"), threading.Event(), host.repo.get_sha()
    host.run_passing_gate(FILL_CACHE, keep=keep)
    describe = build_policy(DESCRIBE_CACHE, keep=keep)
    expected = read_output(host.run_gate(describe))
    host.repo.commit_files({"bug": ""})
    policy = build_policy(f"{DAMAGE_CACHE}; {ending}", keep=keep)
    with ThreadPoolExecutor() as pool:
        run = pool.submit(host.run_gate, policy, stop=stop, base_sha=trunk_sha)
        wait_until(lambda: run.done() or Path(os.environ["TMPDIR"], "done").exists())
        stop.set()
    assert run.result().verdict is not Verdict.PASSED

    assert read_output(host.run_gate(describe, sha=trunk_sha)) == expected
    assert "original" in expected


def test_a_backup_does_not_replace_a_tracked_file(host):
    for gate in ("mkdir cache; echo built > cache/a", "false"):
        host.run_gate(build_policy(gate, keep=KEEP))
    host.repo.commit_files({"cache/a": "tracked"})

    assert host.run_passing_gate("cat cache/a", keep=KEEP) == ["tracked"]


def test_a_backup_is_not_restored_for_a_commit_without_its_producer(host):
    trunk_sha = host.repo.commit_files({"a": ""})
    host.repo.commit_files({"a": "edited"})
    assert [get_cache_state(host) for _ in range(2)] == ["cold", "warm"]

    assert get_cache_state(host, trunk_sha) == "cold"


@pytest.mark.parametrize(("output", "expected"), [("node_modules", 1), ("node_modules dist", 4)])
def test_probes_skip_an_install_whose_output_is_kept(host, install_npm, tmp_path, output, expected):
    installs = tmp_path / "installs"
    script = f"echo >> {installs}; for d in {output}; do mkdir -p $d; touch $d/a; done"
    install_npm(script)
    probe = "cat node_modules/a && exit 7"
    policy = build_policy(probe=probe, setup="npm ci --no-audit", keep=("node_modules",))
    host.run_gate(policy)

    for _ in range(3):
        result = host.run_gate(policy, test_ids=("a",), may_decide_blame=False)
        assert result.reason == "exit status 7"
    assert len(read_lines(installs)) == expected

    host.repo.commit_files({"a": ""})
    host.run_gate(policy)
    assert len(read_lines(installs)) == expected + 1


def test_a_probe_of_a_whole_step_runs_the_install_because_its_pass_is_cached(host, install_npm):
    install_npm("mkdir -p node_modules; cp schema node_modules/generated")
    steps = (StepConfig("types", "grep -x valid node_modules/generated"), StepConfig("b", "true"))
    policy = build_policy(None, setup="npm ci", keep=("node_modules",))._replace(step=steps)
    host.repo.commit_files({"schema": "valid"})
    assert host.run_gate(policy).verdict is Verdict.PASSED
    host.repo.commit_files({"schema": "invalid"})

    host.run_gate(policy, test_ids=("types:",), may_decide_blame=False)

    assert host.run_gate(policy).verdict is Verdict.FAILED


def test_a_probe_runs_the_install_in_a_recreated_working_copy(host, install_npm):
    install_npm("mkdir -p node_modules; touch node_modules/a")
    policy = build_policy(
        "pwd", probe="cat node_modules/a && exit 7", setup="npm ci", keep=("node_modules",)
    )
    shutil.rmtree(read_output(host.run_gate(policy))[-1])

    result = host.run_gate(policy, test_ids=("a",), may_decide_blame=False)

    assert result.reason == "exit status 7"


def test_a_change_that_passed_but_did_not_land_leaves_no_kept_paths(host):
    host.repo.commit_files({"a": ""})
    get_cache_state(host, host.repo.add_worktree("withdrawn", {"a": "edited"}).get_sha())

    assert get_cache_state(host) == "cold"


@pytest.mark.parametrize(("baseline", "retries"), [(True, 1), (False, 0)])
def test_a_decisive_failure_with_kept_paths_is_retried_in_a_clean_checkout(host, baseline, retries):
    policy, logs = build_policy(FAIL_IF_WARM, retries=retries, keep=KEEP), []
    host.run_gate(policy)

    result = host.run_gate(policy, baseline=baseline, on_start=logs.append)

    assert (result.verdict, len(logs)) == (Verdict.PASSED, 2)


def test_a_baseline_run_that_fails_in_a_clean_checkout_is_not_retried(host):
    logs = []

    result = host.run_gate(build_policy("false", keep=KEEP), baseline=True, on_start=logs.append)

    assert (result.verdict, len(logs)) == (Verdict.FAILED, 1)


def test_the_run_that_would_confirm_blame_starts_clean(host):
    policy = build_policy(f"echo ran; {FAIL_IF_WARM}", keep=KEEP)
    change = host.repo.add_worktree("add/a", {"a": ""}).get_sha()
    host.run_gate(policy, baseline=True)
    assert host.run_gate(policy, sha=change).verdict is Verdict.FAILED
    assert host.run_gate(policy, baseline=True).verdict is Verdict.PASSED

    result = host.run_gate(policy, sha=change)

    assert (result.verdict, read_output(result)) == (Verdict.PASSED, ["ran"])
