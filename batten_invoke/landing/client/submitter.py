"""Turning a local branch into a submission: its commits, the environment, and the local checks."""

import threading
from collections.abc import Callable
from contextlib import suppress
from functools import cached_property

from msgspec.structs import replace

from batten_invoke.clone import create_machine_directory
from batten_invoke.config import Config, QueueConfig
from batten_invoke.errors import InvalidRequestError
from batten_invoke.git.pre_push import run_pre_push_hook
from batten_invoke.git.trunk import Trunk
from batten_invoke.isolation.environment import SubmitterEnvironment, capture_environment
from batten_invoke.landing.client.local_branch import LocalBranch
from batten_invoke.landing.client.options import LandOptions
from batten_invoke.landing.progress import SubmissionStatus
from batten_invoke.landing.queue_store import QueueStore
from batten_invoke.landing.submission import Outcome, Submission
from batten_invoke.messages import format_command
from batten_invoke.policy import find_applicable_config
from batten_invoke.slots.semaphore import load_queue_config

# How long a pre-push hook may delay other submissions' batch. Git LFS's hook is often done by then.
_HOOK_BATCHING_DELAY = 1


class Submitter:
    """Prepares submissions, all with the caller's environment and the same tip of trunk.

    It calls `release_batch` before a slow check, so that the driver stops waiting for it.
    """

    def __init__(
        self,
        trunk: Trunk,
        store: QueueStore,
        options: LandOptions,
        show_status: Callable[[SubmissionStatus], None],
        write_hook_output: Callable[[bytes], object],
        release_batch: Callable[[], None],
    ) -> None:
        self._trunk = trunk
        self._store = store
        self._options = options
        self._show_status = show_status
        self._write_hook_output = write_hook_output
        self._release_batch = release_batch
        self._environments: dict[tuple[Config, ...], SubmitterEnvironment] = {}

    def prepare_submission(self, branch: LocalBranch, *, run_hook: bool) -> Submission | Outcome:
        """Return the submission of `branch`, which may be queued already, or its outcome."""
        policies = self._trunk_policies + self._read_policies(branch.head)
        submission = self._build_submission(branch, policies)
        # Another worktree's own submission has the environment that its author intended.
        requested = submission if branch.is_current else replace(submission, environment=None)
        if equivalent := self._store.find_equivalent_submission(requested):
            return equivalent
        last_outcome = self._store.find_outcome(branch.name, branch.head)
        if last_outcome and self._is_reusable(last_outcome):
            return _add_retest_note(last_outcome)
        if not submission.commits:
            self._refuse_new_files(branch)
            return submission
        create_machine_directory()  # If it is unwritable, this names the cause before any wait.
        if run_hook:
            self._run_hook(submission)
        if any(each.checks for each in policies) and (policy := self._find_forge_policy(branch)):
            self._release_batch()
            return self._validate_for_forge(branch, submission, policy)
        return submission

    @cached_property
    def tip(self) -> str:
        return self._trunk.get_tracking_sha() or self._trunk.fetch_tip()

    @cached_property
    def _trunk_policies(self) -> tuple[Config, ...]:
        return self._read_policies(self.tip)

    @cached_property
    def _queue_config(self) -> QueueConfig:
        return load_queue_config(self._trunk.clone.worktree)

    def _read_policies(self, sha: str) -> tuple[Config, ...]:
        with suppress(InvalidRequestError):  # The driver reports an invalid policy.
            if policy := self._trunk.read_policy(sha):
                return (policy,)
        return ()

    def _build_submission(self, branch: LocalBranch, policies: tuple[Config, ...]) -> Submission:
        if policies not in self._environments:
            self._environments[policies] = capture_environment(self._trunk.clone.worktree, policies)
        environment = self._environments[policies]
        return replace(
            branch.create_submission(self._store.generate_id(branch.name), self.tip),
            cap=self._queue_config.cap,
            scope=self._queue_config.scope,
            environment=environment,
            packages_digest=environment.packages_digest,
        )

    def _is_reusable(self, outcome: Outcome) -> bool:
        """Return whether an earlier `outcome` of this head answers this request."""
        if outcome.delivered:
            return False
        if outcome.kind == "landed":
            return is_on_trunk(self._trunk, outcome.sha)
        has_new_options = self._options.squash or self._options.own_policy
        return outcome.kind in ("blamed", "refused") and not has_new_options

    def _refuse_new_files(self, branch: LocalBranch) -> None:
        """Refuse untracked files on a branch with no commit, unless they predate its landing.

        A submitted head can also have landed inside a branch that was stacked on it.
        """
        outcomes = self._store.list_outcomes(1, branch.name)
        relevant = (o for o in outcomes if o.kind == "landed" or o.head == branch.head)
        branch.refuse_files_newer_than(next((outcome.decision_time for outcome in relevant), -1))

    def _run_hook(self, submission: Submission) -> None:
        base_sha = submission.fork_sha or self.tip
        timer = threading.Timer(_HOOK_BATCHING_DELAY, self._release_batch)
        timer.start()
        try:
            run_pre_push_hook(
                self._trunk, submission.branch, submission.head, base_sha, self._write_hook_output
            )
        finally:
            timer.cancel()
            timer.join()

    def _find_forge_policy(self, branch: LocalBranch) -> Config | None:
        """Return the applicable policy if it is valid and has a [checks] table."""
        with suppress(InvalidRequestError):
            policy = find_applicable_config(
                self._trunk, self.tip, own_sha=branch.head, own_policy=self._options.own_policy
            )
            return policy if policy and policy.checks else None
        return None

    def _validate_for_forge(
        self, branch: LocalBranch, submission: Submission, policy: Config
    ) -> Submission | Outcome:
        """Return `submission` if its pull request is valid and it passes the gate locally."""
        from batten_invoke.checkouts.verification import verify_worktree
        from batten_invoke.forge.preflight import validate_pull_request
        from batten_invoke.gate.receipts import is_verified
        from batten_invoke.gate.runner import Verdict
        from batten_invoke.landing.outcomes import build_unverified_outcome

        published_sha = validate_pull_request(self._trunk, policy, branch.name, branch.head)
        if not is_verified(self._trunk.clone, branch.head, policy):
            if not branch.is_current:
                raise InvalidRequestError(
                    f"{branch.name} must pass the gate locally before it uses CI. Run "
                    f"`{format_command('verify')}` in a worktree of it, then run: "
                    f"{branch.land_command}",
                    code="not-verified",
                )
            step = "running the gate locally first"
            self._show_status(SubmissionStatus(branch.name, submission.host, 0, "waiting", step))
            result = verify_worktree(self._trunk, policy)
            if result.verdict is not Verdict.PASSED:
                return build_unverified_outcome(submission, result)
        return replace(submission, is_validated_for_forge=True, published_sha=published_sha)


def is_on_trunk(trunk: Trunk, sha: str) -> bool:
    """Return whether `trunk`, as last fetched, contains `sha`. It may have been rewound."""
    return trunk.git.contains_commit(trunk.tracking_ref, sha)


def _add_retest_note(outcome: Outcome) -> Outcome:
    """Note that the blame in `outcome`, if any, may predate a fix to the environment."""
    if outcome.kind != "blamed":
        return outcome
    note = (
        "This is the outcome of an earlier submission, tested in the environment that it had then. "
        "Landing again retests the same commit."
    )
    return replace(outcome, notes=(*outcome.notes, note))
