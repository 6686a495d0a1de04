"""Bringing the QueueState up to date with the store, the remote and other hosts' offers."""

import logging
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property

from batten_invoke.events import Journal
from batten_invoke.git.fast_forward import BranchUpdater
from batten_invoke.git.remote import RemoteUnreachableError, is_sha
from batten_invoke.git.trunk import Trunk
from batten_invoke.isolation.environment import (
    SubmitterEnvironment,
    capture_environment,
    find_withheld_names,
    is_environment_intact,
)
from batten_invoke.landing.driver.gate_statistics import read_history
from batten_invoke.landing.driver.outcome_recorder import OutcomeRecorder
from batten_invoke.landing.driver.queue_state import QueueState
from batten_invoke.landing.journal_events import PushFinished
from batten_invoke.landing.outcomes import build_retry_outcome
from batten_invoke.landing.queue_store import PendingPush, QueueStore
from batten_invoke.landing.remote_snapshot import RemoteReader
from batten_invoke.landing.shared_state import SharedStateRef
from batten_invoke.landing.sharing import Offer, OfferExchange, localize_outcome
from batten_invoke.landing.submission import Outcome, Submission
from batten_invoke.messages import format_count

logger = logging.getLogger(__name__)


@dataclass
class QueueSynchronizer:
    trunk: Trunk
    store: QueueStore
    state: QueueState
    reader: RemoteReader
    shared_state: SharedStateRef
    offers: OfferExchange
    recorder: OutcomeRecorder
    journal: Journal
    clock: Callable[[], float]
    # What the lease holder has accepted from other hosts, and where it tests that.
    accepted_offer: Offer = field(default_factory=Offer)
    _host_environment: SubmitterEnvironment | None = None

    def sync_queue(self) -> None:
        """Apply the arrivals and withdrawals in the store and in the accepted offer."""
        self.store.grant_withdrawals()
        published_ids = {outcome.id for outcome in self.shared_state.state.outcomes}
        decided_ids = published_ids | self.recorder.unpublished.keys()
        queued = {s.id: s for s in self.accepted_offer.submissions if s.id not in decided_ids}
        queued |= {submission.id: submission for submission in self.store.list_submissions()}
        self.state.remove_entries(self.state.entries.keys() - queued.keys())
        if arrivals := [queued[id] for id in sorted(queued.keys() - self.state.entries.keys())]:
            self.state.add_entries([(s, self._get_environment(s)) for s in arrivals], self.clock())

    def sync_remote(self) -> bool:
        """Fetch a snapshot, and apply what happened on the remote. Return whether trunk moved."""
        old_sha = self.reader.snapshot.trunk_sha
        self.reader.fetch_snapshot()
        trunk_sha = self.reader.snapshot.trunk_sha
        if trunk_sha != old_sha:  # First, so that no later error leaves an obsolete run valid.
            logger.info("%s is at %s", self.trunk.name, trunk_sha)
            self.state.advance_trunk(None)
        pending_push = self.store.get_pending_push()
        if pending_push and self.trunk.git.contains_commit(trunk_sha, pending_push.sha):
            self.complete_push(pending_push)
        self._adopt_remote_outcomes()
        if self.shared_state.state.freeze:
            self._recall_in_flight_submissions()
        self._enforce_restart_limit()
        self._sync_offers()
        return trunk_sha != old_sha

    def try_sync_remote(self) -> bool:
        """Like `sync_remote`, but tolerate an outage. A long one makes the heartbeat fail."""
        try:
            return self.sync_remote()
        except RemoteUnreachableError:
            return False

    def complete_push(self, pending_push: PendingPush) -> None:
        """Record the outcomes of `pending_push`, which trunk now contains."""
        self.journal.append_event(PushFinished(self.trunk.name, was_accepted=True))
        self.recorder.record_outcomes(pending_push.outcomes)
        self.store.clear_pending_push()
        self.sync_history()

    def abandon_pending_push(self) -> bool:
        """Drop the pending push, which a newer lease has fenced off. Return False if none."""
        if not (push := self.store.get_pending_push()):
            return False
        if self.trunk.is_local:
            BranchUpdater(self.trunk).restore_worktree(self.trunk.name, push.base_sha, push.sha)
        self.store.clear_pending_push()
        return True

    def sync_history(self) -> None:
        self.state.history = read_history(self.journal, self.trunk.name)

    def accept_offers(self) -> None:
        """Start testing other hosts' submissions, in the environment of our newest one."""
        environments = [entry.environment for entry in self.state.entries.values()]
        self._host_environment = environments[-1] if environments else None
        self._sync_offers()

    def drop_offers(self) -> None:
        """Stop testing other hosts' submissions. The next holder decides the unpublished ones."""
        self._host_environment, self.accepted_offer = None, Offer()
        host, unpublished = self.trunk.clone.host, self.recorder.unpublished
        self.recorder.unpublished = {id: o for id, o in unpublished.items() if o.host == host}
        submissions = self.state.get_submissions(self.state.entries)
        self.state.remove_entries(s.id for s in submissions if s.host != host)

    def _sync_offers(self) -> None:
        snapshot, environment = self.reader.snapshot, self._host_environment
        if (
            snapshot.policy.land.share
            and environment
            and not find_withheld_names(environment, [snapshot.policy])
            and is_environment_intact(environment)
        ):
            self.accepted_offer = self.offers.read_offers(snapshot, environment)
        else:
            self.accepted_offer = Offer()
        self.sync_queue()
        self.recorder.record_outcomes(
            [
                s.create_outcome("withdrawn", f"{s.branch} was withdrawn.", code="withdrawn")
                for s in self.state.get_submissions(self.accepted_offer.withdrawal_ids)
            ]
        )

    def _recall_in_flight_submissions(self) -> None:
        """Let every submission be validated and withdrawn, since nothing lands during a freeze."""
        self.abandon_pending_push()
        if self.store.get_offered_ids():
            self.offers.retract_frozen_offer(self.reader.snapshot.heads, self.shared_state.branch)

    def _adopt_remote_outcomes(self) -> None:
        outcomes = self.shared_state.state.outcomes
        self.recorder.record_rewrites(outcomes)
        if offered_ids := self.store.get_offered_ids():
            offered = {s.id: s for s in self.store.list_submissions() if s.id in offered_ids}
            final = [o for o in outcomes if o.id in offered and self._is_final(o)]
            self.recorder.record_outcomes([localize_outcome(o, offered[o.id]) for o in final])

    def _is_final(self, outcome: Outcome) -> bool:
        """A landing is final only once trunk shows it, because a listing of refs is not atomic."""
        if outcome.kind != "landed":
            return outcome.kind != "queued"
        trunk_sha = self.reader.snapshot.trunk_sha
        return is_sha(outcome.sha) and self.trunk.git.contains_commit(trunk_sha, outcome.sha)

    def _enforce_restart_limit(self) -> None:
        limit = self.reader.snapshot.policy.land.max_laps
        times = format_count(limit + 1, "time")
        cause = f"{self.trunk.name} moved {times} while it was tested (land.max_laps = {limit})."
        exceeded = [e.submission for e in self.state.entries.values() if e.restart_count > limit]
        self.recorder.record_outcomes(
            [build_retry_outcome(s, cause, "restart-limit") for s in exceeded]
        )

    def _get_environment(self, submission: Submission) -> SubmitterEnvironment:
        return submission.environment or self._host_environment or self._driver_environment

    @cached_property
    def _driver_environment(self) -> SubmitterEnvironment:
        """The environment for a submission that was stored without one."""
        return capture_environment(self.trunk.clone.worktree, [self.reader.snapshot.policy])
