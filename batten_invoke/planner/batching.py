"""Queue order, batch size, and how long to delay a run for further submissions."""

from collections.abc import Collection, Iterable
from math import log, sqrt

from batten_invoke.planner.model import Change, PlannerInput, SubmissionIds

# The prior for the blame rate: this many blamed changes in this many outcomes.
PRIOR_BLAME_COUNT, PRIOR_OUTCOME_COUNT = 0.5, 25
DEFAULT_GATE_SECONDS = 10
# These two are fractions of the gate's typical duration.
BATCHING_DELAY_RATIO = 0.25  # How long a change may be delayed or restarted to batch it.
DEBOUNCE_RATIO = 0.05  # The interval between arrivals that ends a burst.
# A client's start-up time does not depend on the gate's duration.
MIN_BATCHING_DELAY, MAX_BATCHING_DELAY = 3, 15


def sort_queue(queue: tuple[Change, ...]) -> tuple[Change, ...]:
    """Sort `queue` by priority, then by arrival, with each parent before its children.

    A change with priority therefore moves its ancestors to the front too.
    """
    if not any(change.priority or change.parent for change in queue):
        return queue
    remaining = {change.id: change for change in queue}
    ordered: list[Change] = []
    for top in sorted(queue, key=lambda change: not change.priority):
        stack, id = [], top.id
        while change := remaining.pop(id, None):
            stack.append(change)
            id = change.parent or id
        ordered += reversed(stack)
    return tuple(ordered)


class OrderedQueue(dict[str, Change]):
    """The queued changes by id, in the order of `sort_queue`."""

    def __init__(self, queue: tuple[Change, ...]) -> None:
        super().__init__((change.id, change) for change in sort_queue(queue))
        self._has_stacks = any(change.parent for change in queue)

    def filter_buildable(self, ids: Iterable[str]) -> SubmissionIds:
        """Return those of `ids` that are queued, and come after their parent if that is queued."""
        if not self._has_stacks:
            return tuple(filter(self.__contains__, ids))
        kept: dict[str, None] = {}
        for id in ids:
            if id in self and (self[id].parent in kept or self[id].parent not in self):
                kept[id] = None
        return tuple(kept)

    def is_buildable(self, ids: SubmissionIds) -> bool:
        return self.filter_buildable(ids) == ids

    def list_ids_except(self, excluded_ids: Collection[str]) -> SubmissionIds:
        """Return the queued ids without `excluded_ids` and their descendants."""
        return self.filter_buildable(id for id in self if id not in excluded_ids)

    def extend_batch(self, base: SubmissionIds, ready: SubmissionIds, size: int) -> SubmissionIds:
        """Return `base` plus up to `size` more of `ready`, stopping at a change of policy."""
        batch, base_ids = list(base), set(base)
        for id in [id for id in ready if id not in base_ids][:size]:
            if batch and (self[id].changes_policy or self[batch[0]].changes_policy):
                break
            batch.append(id)
        return tuple(batch)


def compute_batch_size(inputs: PlannerInput, ready_count: int, suspect_count: int) -> int:
    """Return the maximum if probes can bisect, or else a size that fails half of the time."""
    if inputs.gate_names_failures is not False:
        return inputs.batch
    prior = PRIOR_BLAME_COUNT + suspect_count, PRIOR_OUTCOME_COUNT + suspect_count
    blame_rate = estimate_blame_rate(inputs, *prior)
    # Speculative batches fail together with the one below, so more slots mean smaller batches.
    size = max(1, round(log(0.5) / log(1 - blame_rate) / sqrt(inputs.parallel)))
    # Including a small remainder is cheaper than giving it a run of its own.
    return min(inputs.batch, ready_count if ready_count < size * 1.5 else size)


def estimate_blame_rate(inputs: PlannerInput, blame_count: float, outcome_count: float) -> float:
    """Return the recent share of blames, with a prior of `blame_count` in `outcome_count`."""
    return (blame_count + sum(inputs.recent_blames)) / (outcome_count + len(inputs.recent_blames))


def compute_batching_deadline(inputs: PlannerInput, changes: Iterable[Change]) -> float | None:
    """Return until when `changes` wait for incoming submissions, or None to start them now."""
    delay = BATCHING_DELAY_RATIO * get_gate_seconds(inputs)
    delay = min(max(delay, MIN_BATCHING_DELAY), MAX_BATCHING_DELAY)
    deadline = min(change.arrival_time for change in changes) + delay
    return deadline if inputs.incoming_count and inputs.now < deadline else None


def compute_restart_time(inputs: PlannerInput, changes: Iterable[Change]) -> float | None:
    """Return when to replace a run that just started with one of `changes`, or None for never.

    The deadline is relative to the first arrival, not to the run, so restarts are bounded.
    """
    gate_seconds = get_gate_seconds(inputs)
    debounce_seconds = DEBOUNCE_RATIO * gate_seconds
    arrival_times = [change.arrival_time for change in changes]
    deadline = min(arrival_times) + (BATCHING_DELAY_RATIO - DEBOUNCE_RATIO) * gate_seconds
    if inputs.now > deadline + debounce_seconds:
        return None
    if inputs.incoming_count:
        return deadline
    return min(max(arrival_times) + debounce_seconds, deadline)


def get_gate_seconds(inputs: PlannerInput) -> float:
    return DEFAULT_GATE_SECONDS if inputs.gate_seconds is None else inputs.gate_seconds
