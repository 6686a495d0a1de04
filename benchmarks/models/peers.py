"""Planners that model two other merge queues. Like those, they blame at the first failure."""

from batten_invoke.planner.model import Attribution, Plan, PlannerInput, Run, RunSpec, SubmissionIds


class HalvingPlanner:
    """Models bors-ng: one batch at a time, and a failed batch is split into two that run next."""

    def __init__(self) -> None:
        self.batches: list[SubmissionIds] = []  # The first is being tested.

    def __call__(self, inputs: PlannerInput) -> Plan:
        run = inputs.runs[-1] if inputs.runs else None
        if run and run.verdict is None:
            return Plan()
        if run and self.batches and run.spec == RunSpec(self.batches[0]) and not run.stale:
            batch = self.batches.pop(0)
            if run.passed:
                return Plan(land=batch)
            if len(batch) == 1:
                return Plan(blame=(Attribution(batch[0], run.number),))
            self.batches[:0] = batch[: len(batch) // 2], batch[len(batch) // 2 :]
        if inputs.queue and not self.batches:
            self.batches.append(tuple(change.id for change in inputs.queue[: inputs.batch]))
        return Plan(start=tuple(RunSpec(batch) for batch in self.batches[:1]))


class WindowPlanner:
    """Models Zuul: each change is tested on top of the preceding ones that have not failed."""

    MIN_WINDOW_SIZE = 3

    def __init__(self) -> None:
        self.window_size = 20

    def __call__(self, inputs: PlannerInput) -> Plan:
        runs = {run.spec: run for run in inputs.runs if not run.stale}
        specs = self._list_required_specs(inputs, runs)
        head = runs.get(specs[0]) if specs else None
        if head and head.passed:
            self.window_size += 1
            return Plan(land=head.spec.changes)
        if head and head.failed:
            self.window_size = max(self.MIN_WINDOW_SIZE, self.window_size // 2)
            return Plan(blame=(Attribution(head.spec.changes[0], head.number),))
        active_runs = [run for run in inputs.runs if run.verdict is None]
        cancel = tuple(run.number for run in active_runs if run.stale or run.spec not in specs)
        free_slot_count = inputs.parallel - len(active_runs) + len(cancel)
        unstarted = tuple(spec for spec in specs if spec not in runs)
        return Plan(cancel=cancel, start=unstarted[:free_slot_count])

    def _list_required_specs(self, inputs: PlannerInput, runs: dict[RunSpec, Run]) -> list[RunSpec]:
        specs: list[RunSpec] = []
        base: SubmissionIds = ()
        for index, change in enumerate(inputs.queue):
            spec = RunSpec((*base, change.id))
            # When the window shrinks, the runs outside it continue.
            if index >= self.window_size and spec not in runs:
                break
            specs.append(spec)
            if spec not in runs or not runs[spec].failed:
                base = spec.changes
        return specs
