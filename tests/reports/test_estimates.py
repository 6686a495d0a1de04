import pytest

from batten_invoke.landing.progress import DriverProgress, RunStatus
from batten_invoke.reports.status import QueueRow, add_estimates


@pytest.mark.parametrize(
    ("start_time", "expected"),
    [(90, [20, None, 50, 50, 80]), (None, [35, None, 65, 65, 95]), (0, [None] * 5)],
    ids=["running", "waiting for a slot", "overdue"],
)
def test_estimates_add_a_typical_run_for_each_batch_ahead(start_time, expected):
    states = ["grading", "suspect", "waiting", "waiting", "waiting"]
    rows = [QueueRow("a/b", "host", state, "", 1, "", 0, False) for state in states]
    run = RunStatus("", "", 1, False, start_time, None)
    progress = DriverProgress(1, runs=(run,), gate_seconds=30)
    rows = add_estimates(rows, progress, now=100, batch_size=2, slot_wait=5)
    assert [row.remaining_seconds for row in rows] == expected
