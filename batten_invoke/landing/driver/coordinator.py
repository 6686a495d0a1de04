"""Landing a passed candidate: building its outcomes, and applying the result of its push."""

import dataclasses
import logging
from collections.abc import Iterator
from dataclasses import dataclass

from msgspec.structs import replace

from batten_invoke.errors import UnavailableError
from batten_invoke.events import Journal
from batten_invoke.gate.runner import RunRequest, SubmissionError
from batten_invoke.git.remote import PushError, PushUnconfirmedError
from batten_invoke.landing.driver.outcome_recorder import OutcomeRecorder
from batten_invoke.landing.driver.progress_publisher import ProgressPublisher
from batten_invoke.landing.driver.queue_state import QueueState
from batten_invoke.landing.driver.run_executor import RunnerRegistry
from batten_invoke.landing.driver.state_writer import SharedStateWriter
from batten_invoke.landing.driver.synchronizer import QueueSynchronizer
from batten_invoke.landing.driver.trunk_updater import TrunkUpdater
from batten_invoke.landing.journal_events import FlakeDetected, OwnPolicyUsed, PushFinished
from batten_invoke.landing.outcomes import MAX_REPORTED_FAILURES, build_landed_outcome, format_flake
from batten_invoke.landing.queue_store import PendingPush
from batten_invoke.landing.remote_snapshot import PolicyCache, RemoteReader
from batten_invoke.landing.shared_state import SharedStateRef
from batten_invoke.landing.submission import Outcome, attach_resolutions
from batten_invoke.planner.model import SubmissionIds

logger = logging.getLogger(__name__)


@dataclass
class LandingCoordinator:
    trunk_name: str
    state: QueueState
    reader: RemoteReader
    shared_state: SharedStateRef
    policies: PolicyCache
    synchronizer: QueueSynchronizer
    runners: RunnerRegistry
    writer: SharedStateWriter
    updater: TrunkUpdater
    recorder: OutcomeRecorder
    publisher: ProgressPublisher
    journal: Journal

    def land_candidate(self, ids: SubmissionIds) -> None:
        # Another host's withdrawal counts if it was published before this fetch.
        if self.synchronizer.accepted_offer.submissions and self.synchronizer.sync_remote():
            return
        self.writer.check_lease()
        if any(id not in self.state.entries for id in ids):
            return
        # The plan is not trusted: the passed run is looked up again.
        if not (record := self.state.find_passed_run(ids)):
            raise UnavailableError(f"No passed run is based on the tip of {self.trunk_name}.")
        # The first members of a run may have landed since it started.
        request = dataclasses.replace(record.request, members=record.request.members[-len(ids) :])
        outcomes = tuple(self._build_outcomes(ids, request))
        push = PendingPush(self.reader.snapshot.trunk_sha, request.sha, outcomes)
        runner = self.runners.load_runner(request.policies[0])
        logger.info("landing %s at %s", ids, push.sha)
        try:
            with self.state.mark_landing(ids):
                self.publisher.publish_progress()
                has_more_runs = len(self.state.entries) > len(ids)
                is_pushed = self.updater.push_trunk(
                    runner, request, push, has_more_runs=has_more_runs
                )
        except SubmissionError as error:
            self.synchronizer.abandon_pending_push()
            self.recorder.record_veto(error)
        except PushError as error:
            self._handle_push_error(ids, error)
        else:
            if is_pushed:
                self._complete_landing(ids, push)

    def _complete_landing(self, ids: SubmissionIds, push: PendingPush) -> None:
        for record in self.state.find_flaky_runs(ids):
            test_ids = record.run.failures[:MAX_REPORTED_FAILURES]
            self.journal.append_event(FlakeDetected(self.trunk_name, test_ids))
        if self._used_own_policy(ids[0], push.sha):
            self.journal.append_event(OwnPolicyUsed(push.outcomes[0].branch, push.sha))
        self.reader.record_push(push.sha)
        self.state.advance_trunk(ids)
        self.synchronizer.complete_push(push)

    def _handle_push_error(self, ids: SubmissionIds, error: PushError) -> None:
        logger.info("the push failed: %s", error.code)
        has_moved = self.synchronizer.sync_remote()  # This completes a push that went through.
        if self.synchronizer.abandon_pending_push():
            self.journal.append_event(PushFinished(self.trunk_name, was_accepted=False))
        self.writer.check_lease()
        if has_moved:
            return
        if isinstance(error, PushUnconfirmedError):
            raise error  # The driver retries, and the passed run stays valid.
        self.state.record_rejected_push(ids)
        for submission in self.state.get_submissions(ids) if len(ids) == 1 else ():
            reason = f"{submission.branch} passed, but did not land. {error}"
            outcome = submission.create_outcome("no-verdict", reason, "retry", code=error.code)
            self.recorder.record_outcomes([outcome])

    def _build_outcomes(self, ids: SubmissionIds, request: RunRequest) -> Iterator[Outcome]:
        base_sha = self.reader.snapshot.trunk_sha
        flaky_results = filter(None, (record.result for record in self.state.find_flaky_runs(ids)))
        notes = [*map(format_flake, flaky_results)][:1]
        notes += filter(None, [self.shared_state.problem])
        if not self.policies.get_blob_id(base_sha):
            notes += [f"{self.trunk_name} had no batten.toml, so this branch's own was used."]
        elif self._used_own_policy(ids[0], request.sha):
            notes += ["It was tested under its own batten.toml alone."]
        for submission, member in zip(
            self.state.get_submissions(ids), request.members, strict=True
        ):
            outcome = build_landed_outcome(
                submission, self.trunk_name, member.sha, is_empty=member.sha == base_sha
            )
            outcome = replace(outcome, notes=tuple(notes), base_sha=base_sha)
            yield attach_resolutions(outcome, member.resolved)
            base_sha = member.sha

    def _used_own_policy(self, id: str, sha: str) -> bool:
        is_requested = self.state.entries[id].submission.own_policy
        return is_requested and self.policies.changes_policy(self.reader.snapshot.trunk_sha, sha)
