import pytest

from batten_invoke.slots.usage import (
    SlotUsage,
    SlotUser,
    UsageLog,
    estimate_wait,
    get_command_label,
)


def test_an_estimate_is_the_median_time_in_a_slot_for_that_command(tmp_path):
    usage_log = UsageLog(tmp_path)
    for command, fields in [
        ("a", {"duration_ms": 61_000, "waited_ms": 60_000}),
        ("a", {"duration_ms": 2000}),
        ("a", {"duration_ms": 900_000, "waited_ms": 0}),
        ("never ran", {"duration_ms": 5000, "waited_ms": 5000}),
        ("corrupt", {"duration_ms": "long"}),
        ([], {"duration_ms": 1}),
    ]:
        usage_log.journal.append_event("complete", command=command, **fields)
    assert usage_log.estimate_durations() == {"a": 2}


def test_the_usage_log_is_bounded(tmp_path):
    usage_log = UsageLog(tmp_path)
    for _ in range(300):
        with usage_log.record_run("x" * 5000):
            pass
    assert sum(path.stat().st_size for path in tmp_path.iterdir()) < 1.1 * 1024 * 1024


@pytest.mark.parametrize(
    ("program", "label"),
    [
        (".venv/bin/pytest", "pytest"),
        ("/my project/run", "run"),
        ("TOKEN=se/cret", "TOKEN"),
        ("curl -u me:se/cret", "curl"),
        ("deploy secret", "deploy"),
    ],
)
def test_a_label_is_only_the_program_name(program, label):
    assert get_command_label([program, "secret"]) == label


@pytest.mark.parametrize(
    ("cap", "holders", "waiters", "wait"),
    [
        (1, [30], [], 20),
        (1, [5], [7], 7),
        (2, [30, 60], [100], 50),
        (2, [30, 60], [5, 5], 30),
        (2, [30], [5], 5),
        (1, [30], [None], None),
    ],
)
def test_a_wait_is_estimated_by_simulating_the_queue(cap, holders, waiters, wait):
    def create_users(estimates):
        return tuple(SlotUser("x", "", 1, 0, estimate) for estimate in estimates)

    assert (
        estimate_wait(SlotUsage(cap, create_users(holders), create_users(waiters)), now=10) == wait
    )
