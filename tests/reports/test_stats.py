"""`inv stats` must agree with what the gate and the remote recorded."""

import signal

import pytest

from batten_invoke.commands.stats import format_stats
from batten_invoke.landing.journal_events import (
    OutcomeRecorded,
    RunFinished,
    RunSkipped,
    RunStarted,
)
from batten_invoke.reports.stats import Percentiles, Period, StepStats, compute_stats
from tests.landing.test_sharing import SHARE, SHORT_HEARTBEAT, submit_while_frozen
from tests.sandbox import wait_until, write_script

HOUR = 3600


def create_landing(timestamp=0, queued_seconds=0, run_seconds=0):
    fields = ("main", "a", "landed", False, False, queued_seconds, run_seconds)
    return OutcomeRecorded(*fields, timestamp=timestamp)


@pytest.mark.slow
def test_the_counts_are_those_of_the_gates_own_log(project):
    repo = project.create_repository()
    project.gate.report_failures()
    project.land_as_batch(*map(project.create_branch, ["a", "bad-x", "b", "c"]))
    project.gate.flake_once()
    worktree = project.create_branch("d")
    worktree.run_inv("land")
    assert "already" in worktree.run_inv("land").stderr
    project.wait_for_drivers()

    stats = repo.run_inv("stats", "--json").json
    full_run_count = project.gate.full_runs
    assert (stats["landed"], stats["blamed"], stats["pushes"]) == (4, 1, 2)
    assert (stats["gate_runs"], stats["probe_runs"]) == (
        full_run_count,
        len(project.gate.started) - full_run_count,
    )
    assert (stats["runs_per_landing"], stats["runs_saved"]) == (
        full_run_count / 4,
        5 - full_run_count,
    )
    assert stats["flaky"] == [{"test": "flaky", "count": 1}]
    output = repo.run_inv("stats").stdout
    assert "4 landed, 1 blamed" in output
    assert "1x flaky" in output
    assert "█" in output
    assert repo.run_inv("stats", "--json", "--to", "other").json["landed"] == 0


@pytest.mark.slow
def test_cancelled_runs_a_killed_drivers_run_and_refused_pushes_all_count(project):
    repo = project.create_repository()
    project.gate.block_runs()
    worktree = project.create_branch("a")
    landing = worktree.start_inv("land")
    project.gate.wait_for_runs(1)
    project.list_drivers()[0].kill()
    project.gate.wait_for_runs(2)
    landing.send_signal(signal.SIGINT).expect_exit(130)
    project.wait_for_drivers()
    project.gate.unblock_runs()
    write_script(project.upstream.path / "hooks/pre-receive", "! grep -q heads/main")
    worktree.run_inv("land", status=3)

    stats = repo.run_inv("stats", "--json").json
    assert (stats["gate_runs"], stats["cancelled_runs"], stats["withdrawn"]) == (3, 1, 1)
    assert (stats["pushes"], stats["refused_pushes"], stats["runs_per_landing"]) == (0, 1, None)


@pytest.mark.slow
def test_a_change_that_another_host_landed_counts_there_alone(project):
    repo = project.create_repository(land=SHARE, lock=SHORT_HEARTBEAT)
    other, landing, driver = submit_while_frozen(project, "a")
    driver.suspend()
    repo.run_inv("lock", "release")
    project.create_branch("b").run_inv("land")
    wait_until(lambda: "a" in project.files)
    driver.resume()
    landing.expect_exit(0)
    project.wait_for_drivers()
    local, remote = (host.run_inv("stats", "--json").json for host in (repo, other))
    assert (local["landed"], remote["landed"], remote["carried"], remote["runs_saved"]) == (
        2,
        0,
        1,
        0,
    )


@pytest.mark.slow
def test_a_new_clone_and_a_corrupt_journal_give_no_error(project):
    repo = project.create_repository()
    assert "Nothing has been submitted" in repo.run_inv("stats").stdout
    project.create_branch("a").run_inv("land")
    project.wait_for_drivers()
    with (repo.path / ".git/batten/journal.jsonl").open("ab") as journal:
        start = (
            b'{"format":1,"event":"run","trunk":"main","name":"","probe":false,"sha":"","size":1,'
        )
        journal.write(b"\n".join([start, start + b'"at":1e300}', start + b'"at":"\xff"}', b""]))
    assert "1 full run " in repo.run_inv("stats").stdout


def test_waiting_is_counted_apart_from_running():
    stats = compute_stats([create_landing(0, wait + 10, 10) for wait in range(1, 101)], 0)
    assert (stats.wait_seconds, stats.run_seconds) == (Percentiles(50, 95), Percentiles(10, 10))
    stats = compute_stats([create_landing(queued_seconds=10, run_seconds=25)], 0)
    assert (stats.wait_seconds, stats.run_seconds) == (Percentiles(0, 0), Percentiles(10, 10))


def test_the_trend_uses_local_days_and_its_bars_are_to_scale():
    hours = (1, 23, 30, 31, 32, 100)
    runs = [RunStarted("main", "", False, "", 1, timestamp=hour * HOUR) for hour in hours]
    stats = compute_stats([*runs, create_landing(2 * HOUR), create_landing(33 * HOUR)], 2 * HOUR)
    assert (stats.period_name, stats.trend) == (
        "day",
        [Period(-2 * HOUR, 1, 1), Period(22 * HOUR, 1, 4), Period(94 * HOUR, 0, 1)],
    )
    assert [line.text.count("█") for line in format_stats(stats)[-3:]] == [6, 24, 0]


def test_steps_count_runs_probes_failures_and_cache_hits():
    def create_run(is_probe, verdict, **fields):
        return RunFinished("main", "", is_probe, verdict, 0, False, **fields)

    events = [
        create_run(False, "red", failed_step="api", step_seconds={"lint": 1, "api": 5}),
        create_run(True, "red", failed_step="api", step_seconds={"api": 2}),
        create_run(False, "no-verdict", failed_step="api", step_seconds={"api": 1}),
        create_run(False, "green", step_seconds={"api": 6}, cached_steps=("lint",)),
        RunSkipped("main", "", False, "", ("lint", "api", "web"), ()),
    ]
    stats = compute_stats(events, 0)
    assert stats.cached_run_count == 1
    assert stats.steps == [
        StepStats("lint", 1, 0, 1, 0, 2),
        StepStats("api", 3, 1, 14, 2, 1),
        StepStats("web", 0, 0, 0, 0, 1),
    ]
    assert ["api", "3", "1", "14s", "2", "1"] in [line.text.split() for line in format_stats(stats)]
