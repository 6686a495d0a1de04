"""Deciding, before any run, which submissions can be tested at all."""

import logging
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass

from batten_invoke.config import Config
from batten_invoke.gate.runner import RunRequest
from batten_invoke.git.cli import GitError
from batten_invoke.isolation.environment import (
    SubmitterEnvironment,
    find_withheld_names,
    is_environment_intact,
)
from batten_invoke.landing.candidates.builder import BuildFailure, Candidate, CandidateBuilder
from batten_invoke.landing.candidates.regeneration import RegenerationPendingError, Regenerator
from batten_invoke.landing.driver.outcome_recorder import OutcomeRecorder
from batten_invoke.landing.driver.queue_state import EntryState, QueueEntry, QueueState
from batten_invoke.landing.outcomes import build_retry_outcome
from batten_invoke.landing.queue_store import QueueStore
from batten_invoke.landing.remote_snapshot import RemoteReader
from batten_invoke.messages import format_list
from batten_invoke.planner.model import RunSpec

logger = logging.getLogger(__name__)


@dataclass
class SubmissionValidator:
    """Validation ends or defers each submission that fails it, and then returns None."""

    store: QueueStore
    state: QueueState
    reader: RemoteReader
    builder: CandidateBuilder
    regenerator: Regenerator
    recorder: OutcomeRecorder
    _policy: Config | None = None  # Trunk's, when the ready entries were validated.
    _waiting_sha: str = ""  # Trunk's, at the last `validate_waiting_entries`.

    @property
    def is_waiting(self) -> bool:
        """Whether a candidate waits for a `regenerate` command, so that no run can start."""
        return self.regenerator.is_busy

    def validate_new_entries(self) -> None:
        """End the entries that need no run: conflicts, invalid policies, and what trunk has."""
        self.regenerator.cancel_job(kept_ids=self.state.entries)
        if self._policy != self.reader.snapshot.policy:
            self._policy = self.reader.snapshot.policy
            self.state.invalidate_entries()
        in_flight_ids = self.store.get_in_flight_ids()
        # An outcome can reset other entries to NEW, so this repeats until none is left.
        while ids := [id for id in self.state.entries if self._needs_validation(id, in_flight_ids)]:
            for id in ids:
                if self._needs_validation(id, in_flight_ids):
                    self._validate_entry(id)

    def validate_waiting_entries(self) -> None:
        """Validate again the entries in whose paths another host has landed a change."""
        old_sha, self._waiting_sha = self._waiting_sha, self.reader.snapshot.trunk_sha
        if old_sha in ("", self._waiting_sha):
            return
        list_paths = self.builder.list_changed_paths
        with suppress(GitError):  # Building the candidate finds the same conflicts later.
            landed_paths = set(list_paths(old_sha, self._waiting_sha))
            for entry in list(self.state.entries.values()):
                paths = list_paths(entry.submission.fork_sha or old_sha, entry.submission.head)
                if entry.state is EntryState.READY and not landed_paths.isdisjoint(paths):
                    self.state.set_state([entry.id], EntryState.NEW)
        self.validate_new_entries()

    def validate_request(self, spec: RunSpec, baseline_policy: Config) -> RunRequest | None:
        """Return the request for `spec`, without a name. None may also mean `is_waiting`."""
        entries = [self.state.entries[id] for id in spec.changes]
        if not (candidate := self._validate_candidate(spec.changes)):
            return None
        policies = (
            self._validate_policies(spec.changes, candidate.sha) if entries else (baseline_policy,)
        )
        subjects = entries or self.state.list_plannable_entries()
        if not (policies and (environment := self._validate_environment(subjects, policies))):
            return None
        base_sha = self.reader.snapshot.trunk_sha
        if entries:
            changed_paths = self.builder.list_changed_paths(base_sha, candidate.sha)
        else:  # With no changed paths, a gate that selects its own tests would pass vacuously.
            failed = self.state.list_failed_requests(environment)
            base_sha = failed[-1].base_sha if failed else base_sha
            changed_paths = tuple(sorted({path for each in failed for path in each.changed_paths}))
        return RunRequest(
            "",
            candidate.sha,
            candidate.members,
            policies,
            environment,
            spec.selected_test_ids or spec.test_files,
            base_sha,
            changed_paths,
            spec.provisional_timeout,
            is_early=bool(spec.test_files),
            may_decide_blame=spec.kind is None,
        )

    def find_policy(self, id: str) -> Config | None:
        """Return the policy under which `id` alone would be tested, if it is valid."""
        candidate = self._build_candidate([id], is_draft=True)
        if isinstance(candidate, BuildFailure):
            return None
        policies = self._select_policies([id], candidate.sha)
        return None if isinstance(policies, BuildFailure) else policies[0]

    def _validate_candidate(self, ids: Sequence[str]) -> Candidate | None:
        try:
            candidate = self._build_candidate(ids, is_draft=False)
        except RegenerationPendingError:
            return None
        if isinstance(candidate, Candidate):
            return candidate
        if candidate.is_final:
            self.recorder.record_outcomes([candidate.outcome])
            return None
        # If it is valid with only its own stack, then it conflicts with a neighbour.
        id = candidate.outcome.id
        self.state.set_state([id], EntryState.NEW)
        if self._validate_entry(id):
            logger.info("deferring %s: %s", id, candidate.outcome.code)
            self.state.set_state([id], EntryState.DEFERRED)
        return None

    def _validate_policies(self, ids: Sequence[str], sha: str) -> tuple[Config, ...] | None:
        policies = self._select_policies(ids, sha)
        if isinstance(policies, BuildFailure):
            self.recorder.record_outcomes([policies.outcome])
            return None
        return policies

    def _validate_environment(
        self, entries: Sequence[QueueEntry], policies: Sequence[Config]
    ) -> SubmitterEnvironment | None:
        """Return an environment that stands for those of all `entries` under `policies`."""
        outcomes = []
        distinct = {entry.environment.withheld_names: entry.environment for entry in entries}
        missing = {key: find_withheld_names(each, policies) for key, each in distinct.items()}
        for entry in entries:
            if names := missing[entry.environment.withheld_names]:
                cause = f"checkout.pass_env gained {format_list(names)} since trunk was fetched."
                outcomes.append(
                    build_retry_outcome(entry.submission, cause, "environment-incomplete")
                )
        if not outcomes:
            for entry in entries:
                if is_environment_intact(entry.environment):
                    return entry.environment
            cause = "The environment that it was submitted from has changed or been deleted."
            outcomes = [
                build_retry_outcome(e.submission, cause, "environment-changed") for e in entries
            ]
        self.recorder.record_outcomes(outcomes)
        return None

    def _needs_validation(self, id: str, in_flight_ids: set[str]) -> bool:
        entry = self.state.entries.get(id)
        is_new = entry is not None and entry.state is EntryState.NEW
        return is_new and in_flight_ids.isdisjoint(self.state.get_stack(id))

    def _validate_entry(self, id: str) -> bool:
        """Try `id` on trunk with only its own stack. Return whether it is now ready."""
        stack = self.state.get_stack(id)
        candidate = self._build_candidate(stack, is_draft=True)
        if isinstance(candidate, BuildFailure):
            self.recorder.record_outcomes([candidate.outcome])
            return False
        # The policy of a stacked entry depends on its parent's outcome, so it is checked later.
        if len(stack) == 1 and not self._validate_policies(stack, candidate.sha):
            return False
        steps = self.builder.find_affected_steps(self.reader.snapshot.trunk_sha, candidate.sha)
        self.state.mark_ready(id, changes_policy=candidate.changes_policy, steps=steps)
        return True

    def _build_candidate(self, ids: Sequence[str], *, is_draft: bool) -> Candidate | BuildFailure:
        trunk_sha, submissions = self.reader.snapshot.trunk_sha, self.state.get_submissions(ids)
        return self.builder.build_candidate(trunk_sha, submissions, is_draft=is_draft)

    def _select_policies(self, ids: Sequence[str], sha: str) -> tuple[Config, ...] | BuildFailure:
        trunk_sha, submissions = self.reader.snapshot.trunk_sha, self.state.get_submissions(ids)
        return self.builder.select_policies(trunk_sha, sha, submissions)
