"""Building merge candidates: submissions rebased onto trunk in order, with the policies to pass."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

from msgspec.structs import replace

from batten_invoke.config import CONFIG_FILENAME, Config, ConflictConfig
from batten_invoke.errors import InvalidRequestError, Remediation
from batten_invoke.gate.runner import CandidateMember
from batten_invoke.gate.steps import find_affected_steps, list_steps
from batten_invoke.git.cli import MAX_PRUNE_ATTEMPTS, GitError, GitTimeoutError
from batten_invoke.git.commits import CommitStore, MergeConflictError
from batten_invoke.git.rebase import Rebaser
from batten_invoke.git.trunk import Trunk
from batten_invoke.landing.candidates.conflicts import OtherSide, describe_conflicts
from batten_invoke.landing.candidates.regeneration import (
    CommandFailedError,
    RegenerationAbortedError,
    Regenerator,
)
from batten_invoke.landing.candidates.resolution import ConflictResolver
from batten_invoke.landing.outcomes import build_error_outcome, build_landed_outcome
from batten_invoke.landing.queue_store import pin_commit
from batten_invoke.landing.remote_snapshot import PolicyCache
from batten_invoke.landing.submission import Outcome, Submission
from batten_invoke.messages import format_list

_MemberKey = tuple[str, str, tuple[ConflictConfig, ...]]  # Base SHA, submission id, trunk's rules.


@dataclass(frozen=True)
class Candidate:
    sha: str
    members: tuple[CandidateMember, ...]
    changes_policy: bool  # Whether its last submission does.


@dataclass(frozen=True)
class BuildFailure:
    """A submission cannot be tested in this candidate."""

    outcome: Outcome
    is_final: bool = True  # False if a neighbour may be the cause, or another host may succeed.


class CandidateBuilder:
    """`list_outcomes` returns recent outcomes, which name the branch of a conflicting commit."""

    def __init__(
        self,
        trunk: Trunk,
        policies: PolicyCache,
        regenerator: Regenerator,
        list_outcomes: Callable[[], Sequence[Outcome]],
    ) -> None:
        self._trunk = trunk
        self._policies = policies
        self._regenerator = regenerator
        self._list_outcomes = list_outcomes
        self.clear_caches()

    def clear_caches(self) -> None:
        self._members: dict[_MemberKey, CandidateMember] = {}
        self._pinned_shas: set[str] = set()
        self._drop_unpinned_objects()

    def build_candidate(
        self, trunk_sha: str, submissions: Sequence[Submission], *, is_draft: bool = False
    ) -> Candidate | BuildFailure:
        """Rebase `submissions` onto `trunk_sha`. Each member is cached, so it keeps its SHA.

        A draft runs no `regenerate` command, and so must not be tested. Otherwise this raises
        RegenerationPendingError until every command that it needs has finished.
        """
        for _ in range(MAX_PRUNE_ATTEMPTS - 1):
            try:
                return self._attempt_build(trunk_sha, submissions, is_draft)
            except GitTimeoutError:
                raise
            except GitError:  # `git gc` may have pruned trunk, or an object before it was pinned.
                self._drop_unpinned_objects()
                self._trunk.remote.fetch_commits(trunk_sha)
        return self._attempt_build(trunk_sha, submissions, is_draft)

    def select_policies(
        self, trunk_sha: str, sha: str, submissions: Sequence[Submission]
    ) -> tuple[Config, ...] | BuildFailure:
        """Return the policies that `sha`, the candidate of `submissions`, must pass."""
        last = submissions[-1]
        try:
            own_policy = last.own_policy and len(submissions) == 1
            policies = self._read_policies(trunk_sha, sha, last.branch, own_policy)
        except InvalidRequestError as error:
            return _refuse_submission(last, str(error), error.remediation or "fix", error.code)
        if policies[0].checks and not last.is_validated_for_forge:
            reason = f"{self._trunk.name} has begun to land through the forge's checks."
            return _refuse_submission(last, reason, "retry", "policy-changed")
        return policies

    def list_changed_paths(self, trunk_sha: str, sha: str) -> tuple[str, ...]:
        return self._commits.list_changed_paths(trunk_sha, sha)

    def find_affected_steps(self, trunk_sha: str, sha: str) -> frozenset[str] | None:
        """Return the steps that `sha` affects, or None if trunk's policy has no use for them."""
        policy = self._policies.get_policy_or_defaults(trunk_sha)
        has_paths = all(step.paths is not None for step in list_steps(policy))
        if not (policy.step and has_paths and policy.land.parallel > 1) or policy.checks:
            return None
        if self._policies.changes_policy(trunk_sha, sha):
            return None
        return find_affected_steps(policy, self.list_changed_paths(trunk_sha, sha))

    def _drop_unpinned_objects(self) -> None:
        self._commits = CommitStore(self._trunk.clone)
        self._rebaser = Rebaser(self._trunk, self._commits)
        self._members = {k: m for k, m in self._members.items() if m.sha in self._pinned_shas}

    def _attempt_build(
        self, trunk_sha: str, submissions: Sequence[Submission], is_draft: bool
    ) -> Candidate | BuildFailure:
        rules = self._policies.get_policy_or_defaults(trunk_sha).conflict
        members: list[CandidateMember] = []
        base_sha = sha = trunk_sha
        for index, submission in enumerate(submissions):
            base_sha, key = sha, (sha, submission.id, rules)
            member = self._members.get(key) or self._build_member(
                trunk_sha, base_sha, submission, submissions[:index], is_draft
            )
            if isinstance(member, BuildFailure):
                return member
            if not (is_draft and "regenerate" in dict(member.resolved).values()):
                self._members[key] = member
            if (sha := member.sha) == trunk_sha:
                landed = build_landed_outcome(submission, self._trunk.name, sha, is_empty=True)
                return BuildFailure(landed)
            members.append(member)
        if members and sha not in self._pinned_shas:
            self._pin_candidate(trunk_sha, sha, submissions[-1])
            self._pinned_shas.update(member.sha for member in members)
        return Candidate(sha, tuple(members), self._policies.changes_policy(base_sha, sha))

    def _build_member(
        self,
        trunk_sha: str,
        base_sha: str,
        submission: Submission,
        preceding: Sequence[Submission],
        is_draft: bool,
    ) -> CandidateMember | BuildFailure:
        policy, host = self._policies.get_policy_or_defaults(trunk_sha), self._trunk.clone.host
        # A command would execute another host's code, even where the gate runs only on a forge.
        is_local = all(each.host == host for each in (*preceding, submission))
        resolver = ConflictResolver(self._commits, policy.conflict)
        if not is_draft:
            environment = submission.environment if is_local else None
            resolver.regenerate = partial(
                self._regenerator.get_generated_tree, submission.id, environment, policy
            )
        below = {sha for each in preceding for sha in each.commits}
        is_final = (is_draft or is_local) and below.issubset(submission.commits)
        try:
            sha = self._rebaser.rebase_branch(
                submission, trunk_sha, base_sha, below, resolver.merge_trees
            )
        except MergeConflictError as error:
            if is_final:
                return self._explain_conflict(submission, trunk_sha, resolver, error)
            return BuildFailure(submission.create_outcome("refused", "", code="conflict"), False)
        except RegenerationAbortedError as error:
            return BuildFailure(build_error_outcome(submission, error))
        except InvalidRequestError as error:
            reason = f"{submission.branch} cannot land. {error}"
            outcome = submission.create_outcome(
                "refused", reason, error.remediation, code=error.code
            )
            return BuildFailure(outcome, is_final)
        identity = (submission.branch, submission.head, sha, submission.published_sha)
        return CandidateMember(*identity, resolved=tuple(resolver.strategies.items()))

    def _pin_candidate(self, trunk_sha: str, sha: str, last: Submission) -> None:
        """Protect `sha` from `git gc`. Raises GitError if any of it has already been pruned."""
        if sha != last.head or last.host != self._trunk.clone.host:
            pin_commit(self._trunk, last.id, sha)
            self._trunk.git("rev-list", "--objects", "--quiet", sha, f"^{trunk_sha}", "--")

    def _explain_conflict(
        self,
        submission: Submission,
        trunk_sha: str,
        resolver: ConflictResolver,
        error: MergeConflictError,
    ) -> BuildFailure:
        name, paths = self._trunk.name, list(error.files) or ["a renamed directory"]
        resolver.files = error.files
        other = OtherSide(name, trunk_sha, landed=self._list_outcomes())
        reason = (
            f"{submission.branch} conflicts with {name} ({trunk_sha[:7]}) "
            f"in: {format_list(paths, 20)}."
        )
        outcome = submission.create_outcome("refused", reason, "rebase", code="conflict")
        outcome = replace(outcome, conflicts=tuple(describe_conflicts(resolver, submission, other)))
        for failure in resolver.errors.values():
            if isinstance(failure, CommandFailedError):
                outcome = replace(outcome, log=failure.log, tail=failure.tail)
        return BuildFailure(outcome)

    def _read_policies(
        self, trunk_sha: str, sha: str, branch: str, own_policy: bool
    ) -> tuple[Config, ...]:
        is_changed = self._policies.changes_policy(trunk_sha, sha)
        new = self._policies.get_policy(sha, branch) if is_changed else None
        if new and own_policy:
            return (new,)
        try:
            old = self._policies.get_policy(trunk_sha)
        except InvalidRequestError as error:
            raise InvalidRequestError(
                str(error), code="invalid-trunk-policy", remediation="own-policy"
            ) from None
        if not (policies := tuple(filter(None, (old, new)))):
            raise InvalidRequestError(
                f"Neither {self._trunk.name} nor {branch} has a {CONFIG_FILENAME} committed.",
                code="missing-policy",
                remediation="init",
            )
        return policies


def _refuse_submission(
    submission: Submission, reason: str, remediation: Remediation, code: str
) -> BuildFailure:
    return BuildFailure(submission.create_outcome("refused", reason, remediation, code=code))
