"""Chooses the runs that turn suspects into blames.

Each suspect needs a passing baseline run, a failure alone after that, and then enough repeats to
rule out a flaky test. Suspects share the baseline run and, in small groups, the repeats.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain

from batten_invoke.gate.runner import Verdict
from batten_invoke.planner import blame
from batten_invoke.planner.blame import Suspect
from batten_invoke.planner.evidence import MAX_PROBE_TESTS, Evidence
from batten_invoke.planner.model import ProbeKind, RunSpec

MAX_GROUP_SIZE = 4  # Each member runs a test of every other, so a larger group would cost more.


def plan_confirmations(
    suspects: Sequence[Suspect], evidence: Evidence, *, is_landing_expected: bool
) -> Iterator[RunSpec]:
    """Yield the next runs that `suspects` need."""
    for group in _group_suspects(suspects, evidence):
        shared_ids = _list_first_tests(group)
        unconfirmed = [suspect for suspect in group if not _has_failed_alone(suspect, evidence)]
        if not unconfirmed:
            yield RunSpec(tuple(each.id for each in group), shared_ids, kind=ProbeKind.REPEAT)
        for suspect in unconfirmed:
            test_ids = suspect.test_ids
            may_wait = is_landing_expected and not _has_seen_landing(suspect, evidence)
            if test_ids and blame.needs_full_run(suspect.id, test_ids[0], evidence):
                yield from [] if may_wait else [RunSpec((suspect.id,))]
            elif _has_baseline(suspect, evidence):
                # Passing the others' tests shows that a shared repeat fails them for their cause.
                yield RunSpec((suspect.id,), _limit_tests(shared_ids, test_ids))
            elif not (may_wait and evidence.isolated_passes.issuperset(test_ids)):
                yield RunSpec((), test_ids and _select_baseline_tests(suspects, evidence))


def _group_suspects(suspects: Sequence[Suspect], evidence: Evidence) -> Iterator[list[Suspect]]:
    """Yield groups whose first tests have failed in one run, so that none masks another's."""
    groups: dict[int | str, list[Suspect]] = defaultdict(list)
    repeats = [run for run in evidence.runs if run.spec.kind is ProbeKind.REPEAT]
    for suspect in suspects:
        test_id, counted_runs = suspect.first_failure
        origins = (
            r for r in evidence.origins.get(test_id or "", ()) if suspect.id in r.spec.changes
        )
        # A shared repeat does not count for a test that two of its members break.
        can_share = all(run in counted_runs for run in repeats if suspect.id in run.spec.changes)
        if not can_share or blame.needs_full_run(suspect.id, test_id, evidence):
            groups[suspect.id].append(suspect)
        else:
            groups[next((run.number for run in origins), suspect.id)].append(suspect)
    for group in groups.values():
        for start in range(0, len(group), MAX_GROUP_SIZE):
            yield group[start : start + MAX_GROUP_SIZE]


def _has_failed_alone(suspect: Suspect, evidence: Evidence) -> bool:
    """Return whether the first test of `suspect` lacks nothing but repeats."""
    test_id, runs = suspect.first_failure
    if test_id is None or blame.needs_full_run(suspect.id, test_id, evidence):
        return False
    return blame.find_confirmation(test_id, runs, evidence, retries=1) is not None


def _has_baseline(suspect: Suspect, evidence: Evidence) -> bool:
    test_id, runs = suspect.first_failure
    if max(runs, key=lambda run: run.started).verdict is Verdict.FAILED:
        runs = [run for run in runs if run.verdict is Verdict.FAILED]
    return blame.find_passing_baseline(test_id, runs, evidence) is not None


def _has_seen_landing(suspect: Suspect, evidence: Evidence) -> bool:
    """A suspect waits for one landing at most, whose run may then serve as its baseline run."""
    failures = list(chain(*suspect.failures.values()))
    landings = (run for run in evidence.runs if run.has_landed and run.is_full)
    return any(any(map(landing.started_after, failures)) for landing in landings)


def _select_baseline_tests(suspects: Sequence[Suspect], evidence: Evidence) -> tuple[str, ...]:
    waiting = [suspect for suspect in suspects if not _has_baseline(suspect, evidence)]
    return _limit_tests(_list_first_tests(waiting), *(suspect.test_ids for suspect in waiting))


def _list_first_tests(suspects: Iterable[Suspect]) -> tuple[str, ...]:
    return tuple(dict.fromkeys(id for suspect in suspects for id in suspect.test_ids[:1]))


def _limit_tests(*test_ids: Iterable[str]) -> tuple[str, ...]:
    return tuple(dict.fromkeys(chain(*test_ids)))[:MAX_PROBE_TESTS]
