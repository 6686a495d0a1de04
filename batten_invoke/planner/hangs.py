"""Keeps a change that may hang from delaying the others for the policy's whole timeout.

A batch gets a provisional timeout, and is bisected if it exceeds that. A run of one change gets
the full timeout, but is interrupted if it is overdue while other changes wait.
"""

from collections.abc import Iterator, Mapping, Sequence

from batten_invoke.planner.batching import OrderedQueue
from batten_invoke.planner.blame import Suspect
from batten_invoke.planner.model import PlannerInput, Run, SubmissionIds

OVERDUE_RATIO = 3  # A run is overdue after this multiple of the gate's usual duration.
MIN_PROVISIONAL_TIMEOUT = 20
# A first run is far more likely to be slow than to hang, so it gets this much of the timeout.
FIRST_RUN_TIMEOUT_RATIO = 1 / 6


def find_usual_seconds(inputs: PlannerInput) -> float | None:
    """Return the gate's typical duration, or that of a longer pass. None if it never passed."""
    durations = [run.seconds for run in inputs.runs if run.is_full and run.passed]
    durations += [] if inputs.gate_seconds is None else [inputs.gate_seconds]
    return max(durations, default=None)


def compute_provisional_timeout(inputs: PlannerInput) -> float | None:
    """Return the seconds after which a run is overdue, or None to wait for the full timeout."""
    if inputs.timeout is None:
        return None
    usual = find_usual_seconds(inputs)
    seconds = FIRST_RUN_TIMEOUT_RATIO * inputs.timeout if usual is None else OVERDUE_RATIO * usual
    seconds = max(seconds, MIN_PROVISIONAL_TIMEOUT)
    return seconds if seconds < inputs.timeout else None


def drop_premature_timeouts(inputs: PlannerInput) -> tuple[Run, ...]:
    """Return the runs without the provisional timeouts that a later pass shows to be too short."""
    min_seconds = OVERDUE_RATIO / 2 * (find_usual_seconds(inputs) or 0)
    return tuple(run for run in inputs.runs if not run.is_provisional or run.seconds >= min_seconds)


def list_waiting_ids(
    queue: OrderedQueue, suspects: Mapping[str, Suspect], running_id: str
) -> SubmissionIds:
    """Return the changes that depend neither on `running_id` nor on a suspect that timed out."""
    slow_ids = (id for id, suspect in suspects.items() if suspect.timeout_time is not None)
    return queue.list_ids_except({running_id, *slow_ids})


def must_yield(suspect: Suspect, queue: OrderedQueue, suspects: Mapping[str, Suspect]) -> bool:
    """Return whether a change that was queued when `suspect` last timed out is still waiting."""
    if suspect.timeout_time is None:
        return False
    waiting_ids = list_waiting_ids(queue, suspects, suspect.id)
    return any(queue[id].arrival_time <= suspect.timeout_time for id in waiting_ids)


def list_interruptions(
    inputs: PlannerInput,
    active_runs: Sequence[Run],
    queue: OrderedQueue,
    suspects: Mapping[str, Suspect],
    provisional_timeout: float,
) -> Iterator[tuple[float, int]]:
    """Yield the deadline and number of each run of one change for which other changes wait.

    Each interruption doubles the change's next deadline, so a busy queue cannot starve it.
    """
    for run in active_runs:
        if run.execution_start is None or len(run.spec.changes) != 1:
            continue
        if inputs.has_other_waiters or list_waiting_ids(queue, suspects, run.spec.changes[0]):
            timeouts = (r for r in inputs.runs if r.is_provisional and r.spec == run.spec)
            count = sum(timeout.spec.provisional_timeout is None for timeout in timeouts)
            yield run.execution_start + provisional_timeout * 2**count, run.number
