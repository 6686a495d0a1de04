"""The one place where the driver ends a submission."""

import logging
from collections.abc import Collection, Iterable, Iterator

from msgspec.structs import replace

from batten_invoke.gate.runner import SubmissionError
from batten_invoke.git.rewrites import RewrittenCommitMap
from batten_invoke.git.trunk import Trunk
from batten_invoke.landing.driver.queue_state import QueueState
from batten_invoke.landing.driver.run_executor import RunnerRegistry
from batten_invoke.landing.outcomes import build_blamed_outcome, build_undecided_outcome
from batten_invoke.landing.queue_store import QueueStore
from batten_invoke.landing.shared_state import SharedStateRef
from batten_invoke.landing.submission import Outcome, attach_resolutions, build_dependent_outcomes
from batten_invoke.planner.model import Plan

logger = logging.getLogger(__name__)


class OutcomeRecorder:
    def __init__(
        self,
        trunk: Trunk,
        store: QueueStore,
        state: QueueState,
        shared_state: SharedStateRef,
        runners: RunnerRegistry,
    ) -> None:
        self.unpublished: dict[str, Outcome] = {}  # By id: those not yet in the shared state.
        self._trunk_name, self._host = trunk.name, trunk.clone.host
        self._store = store
        self._state = state
        self._shared_state = shared_state
        self._runners = runners
        self._rewrites = RewrittenCommitMap(trunk)

    def record_outcomes(self, outcomes: Collection[Outcome]) -> None:
        """End the submissions of `outcomes`, and the dependents of any that did not land."""
        if not outcomes:
            return
        entries = self._state.entries
        outcomes = [
            replace(o, run_seconds=entries[o.id].run_seconds) if o.id in entries else o
            for o in outcomes
        ]
        self.record_rewrites(outcomes)
        # A stack may span hosts. The store finds the dependents of local outcomes by itself.
        foreign = [o for o in outcomes if o.host != self._host and o.id in entries]
        queued = self._state.get_submissions(entries)
        dependents = build_dependent_outcomes([s for s in queued if s.host == self._host], foreign)
        local = self._store.record_outcomes([o for o in outcomes if o.host == self._host])
        local += self._store.record_outcomes(dependents) if dependents else []
        foreign += build_dependent_outcomes(
            [s for s in queued if s.host != self._host], local + foreign
        )
        for outcome in foreign:
            self._store.append_outcome_event(entries[outcome.id].submission, outcome)
        published_ids = {outcome.id for outcome in self._shared_state.state.outcomes}
        for outcome in local + foreign:
            logger.info("%s (%s): %s, %s", outcome.branch, outcome.id, outcome.kind, outcome.code)
            if outcome.id not in published_ids:
                self.unpublished[outcome.id] = outcome
        self._state.remove_entries(outcome.id for outcome in [*outcomes, *local, *foreign])
        self._runners.clean_up_forges(self._state.get_submissions(entries))

    def record_rejections(self, plan: Plan, trunk_sha: str) -> None:
        """End what `plan` blames or leaves with no verdict, unless it asked to wait for trunk."""
        outcomes = list(self._build_rejections(plan, f"{self._trunk_name} ({trunk_sha[:7]})"))
        blocked = self._state.get_submissions(o.id for o in outcomes if o.code == "trunk-failing")
        suspended_ids = [submission.id for submission in blocked if submission.wait_for_trunk]
        self._state.suspend_entries(suspended_ids)
        self.record_outcomes([o for o in outcomes if o.id not in suspended_ids])

    def record_veto(self, error: SubmissionError) -> None:
        """Refuse the tested submission of the branch that `error` names."""
        tested = (entry.submission for entry in self._state.entries.values() if entry.was_tested)
        vetoed = (submission for submission in tested if submission.branch == error.branch)
        self.record_outcomes(
            [s.create_outcome("refused", str(error), code=error.code) for s in vetoed]
        )

    def record_rewrites(self, outcomes: Iterable[Outcome]) -> None:
        """Remember which commits landed under new SHAs, so that no dependent lands them again."""
        for outcome in outcomes:
            if outcome.was_rebased:
                entry = self._state.entries.get(outcome.id)
                commits = entry.submission.commits if entry else [outcome.head]
                self._rewrites.record_rewrite(commits, outcome.sha)

    def _build_rejections(self, plan: Plan, trunk_label: str) -> Iterator[Outcome]:
        for attribution in (*plan.blame, *plan.no_verdict):
            if not (entry := self._state.entries.get(attribution.change)):
                continue  # It was withdrawn after the plan was computed.
            record = self._state.runs[attribution.run]
            submission, result = entry.submission, record.result
            assert result
            if attribution in plan.blame:
                outcome = build_blamed_outcome(
                    submission, trunk_label, result, adds_flaky_test=attribution.adds_flaky_test
                )
            else:
                outcome = build_undecided_outcome(
                    submission, trunk_label, result, is_baseline=not record.run.spec.changes
                )
            members = (each for each in record.request.members if each.head == submission.head)
            yield attach_resolutions(outcome, [pair for m in members for pair in m.resolved])
