"""The planner's entry point: which outcomes the results prove, and which runs to start next.

The driver and the simulator call `compute_plan` after every event, and execute the plan.
It keeps no state between calls: each bisection is derived again from the runs.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from itertools import chain, islice

from batten_invoke.gate.runner import Verdict
from batten_invoke.planner import (
    batching,
    bisection,
    blame,
    confirmation,
    early_probes,
    hangs,
    partitioning,
)
from batten_invoke.planner.blame import Suspect
from batten_invoke.planner.evidence import Evidence, FailureRange, collect_evidence
from batten_invoke.planner.model import (
    Attribution,
    Plan,
    PlannerInput,
    ProbeKind,
    Run,
    RunSpec,
    SubmissionIds,
)


@dataclass(frozen=True)
class PlanningContext:
    """The planner's input, and the values that are derived from it."""

    inputs: PlannerInput  # Without the runs that prove nothing.
    unfiltered_inputs: PlannerInput
    false_alarms: set[str]
    queue: batching.OrderedQueue
    evidence: Evidence
    suspects: dict[str, Suspect]
    open_ranges: list[FailureRange]
    ready_ids: SubmissionIds  # The queue without the suspects and their descendants.
    active_runs: list[Run]  # Unfinished runs whose result is still needed.
    trunk_failure: Run | None
    provisional_timeout: float | None

    def build_batch(self, base: SubmissionIds, size: int) -> SubmissionIds:
        """Return `base` plus up to `size` ready changes, but at most one batch for each slot."""
        max_count = self.inputs.batch * self.inputs.parallel - len(base)
        return self.queue.extend_batch(base, self.ready_ids, max(0, min(size, max_count)))


def compute_plan(inputs: PlannerInput) -> Plan:
    """Return either outcomes, after which the caller plans again, or runs to cancel and start."""
    has_steps = bool(inputs.queue) and all(change.steps is not None for change in inputs.queue)
    if has_steps and inputs.parallel > 1:
        return partitioning.plan_groups(inputs, _plan_group)
    return _plan_group(inputs)


def _plan_group(inputs: PlannerInput) -> Plan:
    context = _build_context(inputs)
    plan = (
        _plan_blame(context)
        or _plan_landing(context)
        or _plan_for_trunk_failure(context)
        or _plan_runs(context)
    )
    if plan.changes_evidence:
        return plan
    timeout, group_ids = context.provisional_timeout, tuple(context.queue)
    start = tuple(
        replace(
            spec,
            provisional_timeout=spec.provisional_timeout
            or (timeout if len(spec.changes) > 1 else None),
            group_ids=() if spec.changes else group_ids,
        )
        for spec in plan.start
    )
    return _apply_deadlines(context, replace(plan, start=start))


def _apply_deadlines(context: PlanningContext, plan: Plan) -> Plan:
    """End a failing or overdue run instead of executing `plan`, or else wake when that is due."""
    inputs, runs, deadlines = context.unfiltered_inputs, context.active_runs, []
    if not context.trunk_failure:
        stops = early_probes.list_stops(inputs, runs, context.false_alarms)
        deadlines += [(deadline, Plan(stop=(number,))) for deadline, number in stops]
    if (timeout := context.provisional_timeout) is not None:
        overdue = hangs.list_interruptions(
            context.inputs, runs, context.queue, context.suspects, timeout
        )
        deadlines += [(deadline, Plan(interrupt=(number,))) for deadline, number in overdue]
    if not deadlines:
        return plan
    deadline, due_plan = min(deadlines, key=lambda pair: pair[0])
    if deadline <= inputs.now:
        return due_plan
    return replace(plan, wake_time=min(deadline, plan.wake_time or deadline))


def _build_context(unfiltered: PlannerInput) -> PlanningContext:
    false_alarms = early_probes.find_false_alarms(unfiltered.runs)
    inputs = replace(
        unfiltered, runs=early_probes.remove_false_alarms(unfiltered.runs, false_alarms)
    )
    queue = batching.OrderedQueue(inputs.queue)
    trunk_failure = blame.find_trunk_failure(inputs)
    if trunk_failure:  # A slow change may be the fix, so every run gets the full timeout.
        runs = tuple(run for run in inputs.runs if not run.is_provisional)
        inputs = replace(inputs, runs=runs, timeout=None)
    else:
        inputs = replace(inputs, runs=hangs.drop_premature_timeouts(inputs))
    # While trunk fails, an earlier suspect may be the fix, so stale failures are ignored.
    evidence = collect_evidence(inputs, include_stale=trunk_failure is None)
    suspects = blame.find_suspects(evidence, queue)
    open_ranges = bisection.find_open_ranges(evidence, queue, suspects)
    active_runs = [
        run
        for run in inputs.runs
        if run.verdict is None and not run.stale and queue.is_buildable(run.spec.changes)
        if trunk_failure or not _is_known_to_fail(run.spec, suspects, open_ranges)
    ]
    ready_ids = queue.list_ids_except(suspects)
    timeout = hangs.compute_provisional_timeout(inputs)
    return PlanningContext(
        inputs,
        unfiltered,
        false_alarms,
        queue,
        evidence,
        suspects,
        open_ranges,
        ready_ids,
        active_runs,
        trunk_failure,
        timeout,
    )


def _is_known_to_fail(
    spec: RunSpec, suspects: dict[str, Suspect], open_ranges: list[FailureRange]
) -> bool:
    if spec.selected_test_ids or _is_confirmation(spec, suspects):
        return False
    ids = set(spec.changes)
    return not ids.isdisjoint(suspects) or any(ids.issuperset(r.changes) for r in open_ranges)


def _is_confirmation(spec: RunSpec, suspects: dict[str, Suspect]) -> bool:
    is_repeat = spec.kind is ProbeKind.REPEAT
    return (len(spec.changes) == 1 or is_repeat) and spec.changes[0] in suspects


def _plan_blame(context: PlanningContext) -> Plan | None:
    """Decide each suspect whose failure, or lack of a verdict, is confirmed."""
    if attributions := blame.find_added_flaky_tests(context.evidence, context.queue):
        return Plan(blame=tuple(attributions))
    by_verdict: dict[Verdict | None, list[Attribution]] = {Verdict.FAILED: [], Verdict.NONE: []}
    for id, suspect in context.suspects.items():
        if run := blame.find_deciding_run(suspect, context.evidence, context.inputs):
            by_verdict[run.verdict].append(Attribution(id, run.number))
    blamed, no_verdict = map(tuple, by_verdict.values())
    return Plan(blame=blamed, no_verdict=no_verdict) if blamed or no_verdict else None


def _plan_landing(context: PlanningContext) -> Plan | None:
    """Land the longest candidate whose full run passed on the current trunk."""
    passes = (run for run in context.evidence.runs if run.is_full and run.passed and not run.stale)
    landable = [r for r in passes if r.spec.changes and context.queue.is_buildable(r.spec.changes)]
    landable.sort(key=lambda run: len(run.spec.changes), reverse=True)
    if not (longest := next((run for run in landable if not run.needs_rebase), None)):
        return _plan_rebase(context, landable)
    # Moving trunk invalidates a confirmation, so on a busy queue none would otherwise finish.
    has_baseline = blame.has_dedicated_baseline(context.evidence)
    reruns = [spec for spec in _plan_confirmations(context) if spec.changes and has_baseline]
    specs = [run.spec for run in context.active_runs] if context.suspects else []
    if reruns or any(not s.changes or _is_confirmation(s, context.suspects) for s in specs):
        return _fill_slots(context, reruns)
    return Plan(land=longest.spec.changes)


def _plan_rebase(context: PlanningContext, passes: list[Run]) -> Plan | None:
    """Repeat the first of `passes` on the current trunk, where its steps' results are cached."""
    for run in passes:
        failures = (r for r in context.evidence.runs if r.failed and r.started_after(run))
        has_failed = any(failure.spec == run.spec for failure in failures)
        if not (has_failed or _is_known_to_fail(run.spec, context.suspects, context.open_ranges)):
            return _fill_slots(context, [run.spec])
    return None


def _plan_for_trunk_failure(context: PlanningContext) -> Plan | None:
    """Confirm a failure of trunk, then give no verdict to each change that does not fix it."""
    inputs, queue, failure = context.inputs, context.queue, context.trunk_failure
    if failure is None or not queue:
        return None
    if not blame.is_trunk_failure_confirmed(failure, context.evidence, inputs):
        tested_ids = {id for run in context.evidence.runs if run.is_full for id in run.spec.changes}
        batch = queue.extend_batch((), tuple(queue), inputs.batch)
        retry = RunSpec(() if tested_ids.issuperset(batch) else batch)
        return _fill_slots(context, [] if context.active_runs else [retry])
    inherited = blame.list_inherited_failures(failure, context.evidence)
    failing_ids = {id for run in inherited for id in run.spec.changes}
    if failure.verdict is Verdict.NONE:
        # The cause is the machine or the gate's setup, so only a change of policy can fix it.
        failing_ids.update(id for id, change in queue.items() if not change.changes_policy)
    attributions = tuple(Attribution(id, failure.number) for id in queue if id in failing_ids)
    return Plan(no_verdict=attributions) if attributions else None


def _plan_runs(context: PlanningContext) -> Plan:
    """Start the most urgent of: a baseline run, bisection, a retry, and new batches."""
    if not context.queue:
        return _fill_slots(context, [])
    suspect_test_ids = next((suspect.test_ids for suspect in context.suspects.values()), ())
    test_ids = bisection.select_tests(context.open_ranges) or suspect_test_ids
    if baseline := blame.plan_baseline_run(context.evidence, test_ids, context.trunk_failure):
        return _fill_slots(context, [baseline])
    has_timed_out = any(run.is_provisional for run in context.evidence.runs)
    if has_timed_out and hangs.find_usual_seconds(context.inputs) is None:
        return _fill_slots(context, [RunSpec(())])  # It shows how long the gate should take.
    if context.open_ranges:
        active_specs = [run.spec for run in context.active_runs]
        steps = chain(
            bisection.plan_guesses(context.open_ranges, context.queue, context.inputs.runs),
            bisection.plan_bisection(context.open_ranges, context.queue, active_specs),
        )
        if not blame.has_any_pass(context.evidence) and not context.trunk_failure:
            # If trunk fails, every bisection step is wasted, so run only one until that is known.
            first_step = [] if context.active_runs else list(islice(steps, 1))
            return _fill_slots(context, [*first_step, RunSpec((), test_ids)])
        # A search by probes is brief, and the suspects that it finds can share their repeats.
        order = (steps, _plan_confirmations(context))
        return _fill_slots(
            context, chain(*(order if context.open_ranges[0].test_id else order[::-1]))
        )
    for suspect in context.suspects.values():
        for probe in blame.plan_added_test_probes(suspect, context.evidence):
            if context.queue.is_buildable(probe.changes):
                return _fill_slots(context, [probe])
    confirmations = list(_plan_confirmations(context))
    if retry := _plan_retry(context):
        return _fill_slots(context, [*confirmations, retry])
    return _plan_batches(context, confirmations)


def _plan_confirmations(context: PlanningContext) -> Iterator[RunSpec]:
    # With no retries, a baseline run decides a suspect at once, where a landing would need a rerun.
    is_landing_expected = bool(context.ready_ids) and context.inputs.retries > 0
    ready_ids = set(context.ready_ids)
    unblocked = [
        suspect
        for id, suspect in context.suspects.items()
        if suspect.preceding_ids.isdisjoint(ready_ids) and context.queue.is_buildable((id,))
        if not hangs.must_yield(suspect, context.queue, context.suspects)
    ]
    yield from confirmation.plan_confirmations(
        unblocked, context.evidence, is_landing_expected=is_landing_expected
    )


def _plan_retry(context: PlanningContext) -> RunSpec | None:
    """Return a retryable run's exact candidate, so that a pass proves the failure to be flaky."""
    for run in context.evidence.retryable_runs:
        ids = run.spec.changes
        is_intact = context.queue.is_buildable(ids) and set(ids).isdisjoint(context.suspects)
        if ids and is_intact and not run.stale:
            return run.spec
    return None


def _plan_batches(context: PlanningContext, confirmations: list[RunSpec]) -> Plan:
    """After `confirmations`, give each free slot the next batch, on top of the previous one."""
    inputs, queue = context.inputs, context.queue
    size = batching.compute_batch_size(inputs, len(context.ready_ids), len(context.suspects))
    if context.trunk_failure:
        size = inputs.batch  # The only question is whether any of the changes fixes trunk.
    full_runs = (run for run in context.active_runs if run.is_full and run.spec.changes)
    batch_runs = [run for run in full_runs if not _is_confirmation(run.spec, context.suspects)]
    batch_runs.sort(key=lambda run: len(run.spec.changes))
    if len(context.active_runs) >= inputs.parallel:
        return _plan_restart(context, batch_runs, size)
    base = batch_runs[-1].spec.changes if batch_runs else ()
    if not base and (
        probe := bisection.plan_recheck(context.build_batch((), size), context.evidence)
    ):
        return _fill_slots(context, [*confirmations, probe])
    specs = list(confirmations)
    for _ in range(inputs.parallel - len(context.active_runs)):
        batch = context.build_batch(base, size)
        if not (added := [queue[id] for id in batch[len(base) :]]):
            break
        deadline = batching.compute_batching_deadline(inputs, added)
        if deadline and len(added) < inputs.batch:
            return _fill_slots(context, specs, deadline)
        specs += _plan_batch(context, base, batch)
        base = batch
    return _fill_slots(context, specs)


def _plan_batch(
    context: PlanningContext, base: SubmissionIds, batch: SubmissionIds
) -> list[RunSpec]:
    """Return the full run of `batch`, after an early probe unless it extends the active `base`."""
    if base or context.trunk_failure:
        return [RunSpec(batch)]
    probe = early_probes.plan_early_probe(context.unfiltered_inputs, context.queue, batch)
    return [probe, RunSpec(batch)] if probe else [RunSpec(batch)]


def _plan_restart(context: PlanningContext, batch_runs: list[Run], size: int) -> Plan:
    """With no free slot, restart the last of `batch_runs` if new arrivals can still join it."""
    base = batch_runs[-2].spec.changes if len(batch_runs) > 1 else ()
    batch = context.build_batch(base, size)
    if not batch_runs or not set(batch_runs[-1].spec.changes) < set(batch):
        return _fill_slots(context, [])
    added = [context.queue[id] for id in batch[len(base) :]]
    restart_time = batching.compute_restart_time(context.inputs, added)
    if restart_time is None or restart_time > context.inputs.now:
        return _fill_slots(context, [], restart_time)
    cancel = (*_list_obsolete_runs(context), batch_runs[-1].number)
    return Plan(cancel=cancel, start=(_plan_batch(context, base, batch)[0],))


def _fill_slots(
    context: PlanningContext, requested: Iterable[RunSpec], wake_time: float | None = None
) -> Plan:
    """Cancel the obsolete runs, and start as many of `requested` as there are free slots."""
    specs = [run.spec for run in context.active_runs]
    for spec in requested:
        if len(specs) >= context.inputs.parallel:
            break
        if spec not in specs:
            specs.append(spec)
    start = tuple(specs[len(context.active_runs) :])
    return Plan(cancel=_list_obsolete_runs(context), start=start, wake_time=wake_time)


def _list_obsolete_runs(context: PlanningContext) -> tuple[int, ...]:
    unfinished = (run for run in context.inputs.runs if run.verdict is None)
    return tuple(run.number for run in unfinished if run not in context.active_runs)
