"""Splits the queue into groups of changes that share no step, and divides the slots among them.

Each group is planned separately, so none waits for another's slow step.
"""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Mapping
from dataclasses import replace

from batten_invoke.planner.batching import sort_queue
from batten_invoke.planner.model import Change, Plan, PlannerInput, Run, SubmissionIds


def plan_groups(inputs: PlannerInput, plan_group: Callable[[PlannerInput], Plan]) -> Plan:
    """Merge the plans of the groups in `inputs`. No group gets two slots while another has none."""
    if stale_numbers := tuple(r.number for r in inputs.runs if r.verdict is None and r.stale):
        return Plan(cancel=stale_numbers)
    groups = _split_input(inputs)
    active_runs = [[run for run in group.runs if run.verdict is None] for group in groups]
    free_count = inputs.parallel - sum(map(len, active_runs))
    idle_count = active_runs.count([])
    is_contended = idle_count > free_count
    surplus_runs = [run for runs in active_runs for run in runs[1:]]
    if is_contended and surplus_runs:
        return Plan(cancel=(surplus_runs[-1].number,))
    plans = []
    specs = [run.spec for runs in active_runs for run in runs]  # Groups can share a baseline run.
    for group, runs in zip(groups, active_runs, strict=True):
        # A slot stays reserved for each group that has none, even if it starts no run now.
        slot_count = (len(runs) or min(free_count, 1)) + max(free_count - idle_count, 0)
        has_other_waiters = inputs.has_other_waiters or is_contended
        plan = plan_group(
            replace(group, parallel=max(slot_count, 1), has_other_waiters=has_other_waiters)
        )
        if plan.changes_evidence:
            return plan
        start = tuple(spec for spec in plan.start if slot_count and spec not in specs)
        plans.append(replace(plan, start=start))
        specs += start
        free_count -= len(start) - len(plan.cancel)
        idle_count -= bool(start and not runs)
    return Plan(
        cancel=tuple(number for plan in plans for number in plan.cancel),
        start=tuple(spec for plan in plans for spec in plan.start),
        wake_time=min((plan.wake_time for plan in plans if plan.wake_time), default=None),
    )


def _split_input(inputs: PlannerInput) -> list[PlannerInput]:
    """Return an input for each group, in queue order, without the active runs of the others."""
    roots = _find_group_roots(inputs)
    queues: dict[Hashable, list[Change]] = defaultdict(list)
    for change in sort_queue(inputs.queue):
        queues[roots[change.id]].append(change)

    def find_root(run: Run) -> Hashable:
        return next((roots[id] for id in run.spec.subject_ids if id in roots), next(iter(queues)))

    return [
        replace(
            inputs,
            queue=tuple(queue),
            runs=tuple(run for run in inputs.runs if run.verdict or find_root(run) == root),
        )
        for root, queue in queues.items()
    ]


def _find_group_roots(inputs: PlannerInput) -> dict[str, Hashable]:
    """Map each change to its set in a union-find over shared steps, stacks and shared runs."""
    parents: dict[Hashable, Hashable] = {}

    def find_root(key: Hashable) -> Hashable:
        while (parent := parents.get(key, key)) != key:
            parents[key] = key = parents.get(parent, parent)
        return key

    def merge_sets(keys: Iterable[Hashable]) -> None:
        roots = list(map(find_root, keys))
        parents.update((root, roots[0]) for root in roots)

    ids = {change.id for change in inputs.queue}
    for change in inputs.queue:
        steps = (("step", name) for name in change.steps or ())
        merge_sets([*steps, change.id, change.parent or change.id])
    for run in inputs.runs:
        merge_sets(ids.intersection(run.spec.changes))
    return {id: find_root(id) for id in ids}


def find_independent_runs(
    runs: Iterable[Run], landed: SubmissionIds, changes: Mapping[str, Change]
) -> set[int]:
    """Return the numbers of the current `runs` for `changes` that share no step with `landed`."""

    def is_independent(change: Change) -> bool:
        return change.id not in landed and all(
            change.steps is not None and steps is not None and change.steps.isdisjoint(steps)
            for steps in landed_steps
        )

    landed_steps = {changes[id].steps for id in landed}
    independent_ids = {id for id, change in changes.items() if is_independent(change)}
    return {
        run.number
        for run in runs
        if not run.stale
        and (ids := changes.keys() & run.spec.subject_ids)
        and ids <= independent_ids
    }
