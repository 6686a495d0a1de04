"""Submissions, their outcomes, and the dependencies between stacked branches. Pure."""

import re
from collections.abc import Collection, Iterable
from typing import Literal

from msgspec import Struct, field
from msgspec.structs import replace

from batten_invoke.errors import Remediation
from batten_invoke.isolation.environment import SubmitterEnvironment
from batten_invoke.messages import format_list

SUBMISSION_ID = re.compile(r"[0-9a-f]{20}-[0-9a-f]{16}")

OutcomeKind = Literal["landed", "queued", "blamed", "refused", "no-verdict", "withdrawn", "dry-run"]


class Submission(Struct, frozen=True):
    id: str = field(name="id")  # Sorts by arrival, and ends with a digest of the branch.
    branch: str = field(name="branch")
    head: str = field(name="head")
    host: str = field(name="host")
    submission_time: float = field(name="submitted")
    # The commits of `head` that trunk lacked at submission.
    commits: tuple[str, ...] = field(name="commits", default=())
    squash: bool = field(name="squash", default=False)
    priority: bool = field(name="priority", default=False)
    own_policy: bool = field(name="own_policy", default=False)
    # It passed the local gate, and its pull request was validated.
    is_validated_for_forge: bool = field(name="admitted", default=False)
    published_sha: str | None = field(name="published", default=None)
    cap: int = field(name="cap", default=0)
    scope: Literal["clone", "machine"] = field(name="scope", default="clone")
    # The last commit of `head` that came from trunk. Its history is not the submission's to land.
    fork_sha: str | None = field(name="fork_sha", default=None)
    # None in an offer to another host, and in a record that was stored without one.
    environment: SubmitterEnvironment | None = field(name="environment", default=None)
    # The one part of `environment` that an offer carries.
    packages_digest: str | None = field(name="packages_digest", default=None)
    # With `squash`, the message of the squashed commit.
    message: str | None = field(name="message", default=None)
    # It stays queued while trunk fails, instead of getting no verdict.
    wait_for_trunk: bool = field(name="wait_for_trunk", default=False)

    def satisfies_request(self, requested: "Submission") -> bool:
        """Return whether this has the head, environment and options of `requested`."""
        fingerprints = {s.environment.fingerprint for s in (self, requested) if s.environment}
        return (
            self.head == requested.head
            and len(fingerprints) <= 1
            and self.squash >= requested.squash
            and self.priority >= requested.priority
            and self.own_policy >= requested.own_policy
            and self.wait_for_trunk >= requested.wait_for_trunk
            and requested.message in (None, self.message)
        )

    def create_outcome(
        self, kind: OutcomeKind, reason: str, remediation: Remediation = "", *, code: str = ""
    ) -> "Outcome":
        identity = self.id, self.branch, self.head, self.host
        return Outcome(*identity, kind, reason, remediation, self.head, code=code)


class Conflict(Struct, frozen=True):
    """A path that a branch and the other side, trunk or a queued submission, both change."""

    path: str = field(name="path")
    diff: str = field(name="diff")  # The conflicting lines, between git's markers. May be empty.
    sha: str = field(name="sha")  # The other side's last commit that changes `path`.
    subject: str = field(name="subject")
    branch: str | None = field(name="branch", default=None)  # The branch of `sha`, if known.
    reason: str = field(name="reason", default="")  # Why a rule failed, or why `diff` is empty.
    is_queued: bool = field(name="queued", default=False)  # The other side is not on trunk yet.
    strategy: str | None = field(name="strategy", default=None)  # Of a rule that covers it.


class Outcome(Struct, frozen=True):
    id: str = field(name="id")
    branch: str = field(name="branch")
    head: str = field(name="head")
    host: str = field(name="host")
    kind: OutcomeKind = field(name="kind")
    reason: str = field(name="reason")
    remediation: Remediation = field(name="cure", default="")
    sha: str = field(name="sha", default="")  # The commit on trunk if it landed, or else `head`.
    was_already_on_trunk: bool = field(name="already", default=False)
    was_decided_remotely: bool = field(name="carried", default=False)
    log: str | None = field(name="log", default=None)
    failures: tuple[str, ...] = field(name="failures", default=())
    tail: str = field(name="tail", default="")  # The failing assertions, or the end of `log`.
    notes: tuple[str, ...] = field(name="notes", default=())
    run_seconds: float = field(name="ran", default=0)  # The total for the runs that included it.
    decision_time: float = field(name="at", default=0)
    delivered: bool = field(name="told", default=False)
    code: str = field(name="code", default="")  # The cause, where `kind` has several.
    step: str = field(name="step", default="")  # The step that failed.
    rerun_command: str = field(name="rerun_command", default="")
    base_sha: str = field(name="base_sha", default="")  # It landed as `base_sha..sha`.
    conflicts: tuple[Conflict, ...] = field(name="conflicts", default=())
    # By path, the strategy that resolved a conflict in it: "keep-both" or "regenerate".
    resolved: dict[str, str] = field(name="resolved", default_factory=dict)

    @property
    def was_rebased(self) -> bool:
        """Whether the submission landed under new SHAs."""
        return self.kind == "landed" and self.sha != self.head and not self.was_already_on_trunk


def attach_resolutions(outcome: Outcome, resolved: Iterable[tuple[str, str]]) -> Outcome:
    """Return `outcome` with the pairs of path and strategy in `resolved`, and a note on them."""
    if not (strategies := dict(resolved)):
        return outcome
    paths = format_list([f"{path} ({strategy})" for path, strategy in strategies.items()])
    note = f"Conflicts were resolved before the gate ran: {paths}."
    return replace(outcome, resolved=strategies, notes=(*outcome.notes, note))


def find_parent_ids(submissions: Collection[Submission]) -> dict[str, str]:
    """Map the id of each stacked submission to that of the nearest one whose head it contains."""
    rank = {submission.id: (len(submission.commits), submission.id) for submission in submissions}
    ids_by_head: dict[str, list[str]] = {}
    for submission in submissions:
        ids_by_head.setdefault(submission.head, []).append(submission.id)
    parent_ids = {}
    for child in submissions:
        # Of two branches at one commit, the earlier submission is the parent.
        ancestor_ids = [id for id in ids_by_head[child.head] if id < child.id]
        for commit in child.commits:
            ancestor_ids += ids_by_head.get(commit, []) if commit != child.head else []
        if ancestor_ids:
            parent_ids[child.id] = max(ancestor_ids, key=rank.__getitem__)
    return parent_ids


def build_dependent_outcomes(
    submissions: Iterable[Submission], outcomes: Collection[Outcome]
) -> list[Outcome]:
    """Return an outcome for each of `submissions` whose parent in `outcomes` did not land."""
    decided_ids = {outcome.id for outcome in outcomes}
    remaining = [submission for submission in submissions if submission.id not in decided_ids]
    # A branch that was submitted again at the same head is still there to be a parent.
    resubmitted = {(s.host, s.branch, s.head) for s in remaining}
    failed_by_head = {
        o.head: o
        for o in outcomes
        if o.kind != "landed" and (o.host, o.branch, o.head) not in resubmitted
    }
    dependents = []
    for child in remaining if failed_by_head else ():
        parents = [failed_by_head[sha] for sha in child.commits if sha in failed_by_head]
        # A branch's own earlier head is not a parent: a fix-up is tested with what it fixes.
        parents = [p for p in parents if (p.host, p.branch) != (child.host, child.branch)]
        if parents:
            dependents.append(_build_dependent_outcome(child, parents[0]))
    return dependents


def _build_dependent_outcome(child: Submission, parent: Outcome) -> Outcome:
    prefix, code = f"{child.branch} is stacked on {parent.branch}, which", "parent-not-landed"
    if parent.kind == "no-verdict":
        return child.create_outcome("no-verdict", f"{prefix} got no verdict.", "retry", code=code)
    return child.create_outcome("refused", f"{prefix} was {parent.kind}.", "fix", code=code)
