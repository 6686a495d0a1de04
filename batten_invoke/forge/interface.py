"""The operations that landing needs from a forge, and the parts that GitHub and Gitea share."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import ClassVar

from msgspec import Struct, field

from batten_invoke.config import ChecksConfig
from batten_invoke.errors import Diagnostic
from batten_invoke.forge.check_status import Check, CheckReport, RequiredCheck, WorkflowRun
from batten_invoke.forge.transport import ApiClient
from batten_invoke.git.trunk import Trunk
from batten_invoke.messages import format_count

_MAX_LOG_BYTES = 256 * 1024  # Enough to reach back past the output of a job's cleanup steps.


@dataclass(frozen=True)
class DismissalRule:
    """A rule under which a push to a pull request invalidates the approvals that trunk requires."""

    source: str | None  # Where it is set. None if it is assumed, because the token cannot read it.
    can_bypass: bool  # Whether trunk accepts a commit that is no approved pull request's head.
    allows_disjoint_rebase: bool = False  # Whether a rebase over other files keeps approvals.

    def format_problem(self, trunk_name: str) -> str:
        if self.source:
            return f"On {trunk_name}, {self.source} invalidates approvals when a rebase is pushed."
        return (
            f"Only an admin's token can read whether {trunk_name} dismisses approvals when a "
            "rebase is pushed, so that is assumed."
        )

    def format_remediation(self) -> str:
        bypass = "" if self.can_bypass else " with a bypass for the users who land"
        alternative = (
            "turn off the dismissal of stale approvals and the approval of the most recent push"
            if self.source
            else "set checks.push_keeps_approvals = true if approvals do survive a push"
        )
        return f'Use checks.via = "try-branch"{bypass}, or {alternative}.'


class ObjectId(Struct, frozen=True):
    id: int


class _BranchTip(Struct, frozen=True):
    ref: str  # The branch's name.
    sha: str
    repo: ObjectId | None = None


class PullRequest(Struct, frozen=True):
    """A pull request, as both forges return it."""

    number: int
    state: str
    title: str
    head: _BranchTip
    base: _BranchTip
    url: str = field(name="html_url")
    is_draft: bool = field(name="draft", default=False)
    comment_count: int = field(name="comments", default=0)
    node_id: str = ""  # Its id in GraphQL.

    @property
    def branch(self) -> str:
        return self.head.ref

    @property
    def is_open(self) -> bool:
        return self.state == "open"

    def has_head_in(self, branches: Collection[str]) -> bool:
        """Return whether the head is one of `branches`, and not a fork's branch of that name."""
        return self.branch in branches and self.head.repo == self.base.repo


class RunResponse(Struct, frozen=True, kw_only=True):
    """The fields of a workflow run that both forges return."""

    id: int
    event: str
    conclusion: str | None = None
    head_branch: str | None = None

    def to_run(self) -> WorkflowRun:
        raise NotImplementedError


class _Repository(Struct, frozen=True):
    full_name: str
    html_url: str
    permissions: dict[str, bool] = field(default_factory=dict)
    allow_manual_merge: bool = False  # This and the next are Gitea's.
    autodetect_manual_merge: bool = False


def describe_missing_approvals(states: list[str], required_count: int) -> str | None:
    """Return the blocker if fewer than `required_count` of the reviews' `states` approve."""
    if (count := states.count("APPROVED")) < required_count:
        return f"needs {format_count(required_count, 'approval')} and has {count}"
    return None


class Forge(ABC):
    """One repository, with the rules of one trunk. Any method may raise UnavailableError."""

    run_type: ClassVar[type[RunResponse]]
    page_size: ClassVar[tuple[str, int]]  # See ApiClient.
    has_ready_event: ClassVar[bool]  # Whether marking a pull request ready always triggers CI.

    def __init__(self, api: ApiClient, trunk: Trunk, config: ChecksConfig) -> None:
        self.api = api
        self.trunk = trunk
        self.config = config

    # Checks

    def get_required_checks(self, *configs: ChecksConfig) -> set[RequiredCheck]:
        """Return the checks that any of `configs` requires, pinned to apps as on the forge."""
        names = {name for config in configs for name in config.required or ()}
        enforced = self.get_enforced_checks()
        if all(config.required is not None for config in configs):
            enforced = {check for check in enforced if check.name in names}
        return enforced | {RequiredCheck(name) for name in names - {c.name for c in enforced}}

    @abstractmethod
    def get_enforced_checks(self) -> set[RequiredCheck]:
        """Return the checks that the forge's own rules require on trunk."""

    @abstractmethod
    def fetch_check_report(self, sha: str) -> CheckReport:
        """Return all checks and runs of `sha`. The report is empty for an unknown commit."""

    def list_runs(self, sha: str) -> frozenset[WorkflowRun]:
        """Return the workflow runs of `sha`, or none if the token may not list them."""
        path = "/actions/runs"
        runs = self.api.list_if_permitted(self.run_type, path, "workflow_runs", head_sha=sha)
        return frozenset(run.to_run() for run in runs)

    def cancel_run(self, run: WorkflowRun) -> None:
        self.api.send_request("POST", f"/actions/runs/{run.id}/cancel")

    @abstractmethod
    def read_job_log(self, sha: str, check: Check) -> str:
        """Return the end of the log of `check`, or "" if the forge does not provide it."""

    @abstractmethod
    def get_checks_url(self, sha: str) -> str:
        """Return the web page that shows the checks of `sha`."""

    def parse_job_name(self, check_name: str) -> str:
        """Return the job's own name within `check_name`."""
        return check_name

    def explain_missing_run(self) -> str | None:
        """Return the likely cause, if the token is one whose events trigger no CI."""
        return None

    # Pull requests

    def get_pull_request(self, number: int) -> PullRequest:
        return self.api.get_object(PullRequest, f"/pulls/{number}")

    def update_pull_request(self, number: int, **fields: str) -> None:
        self.api.send_request("PATCH", f"/pulls/{number}", fields)

    def post_comment(self, number: int, text: str) -> None:
        count = self.get_pull_request(number).comment_count
        self.api.send_request(
            "POST",
            f"/issues/{number}/comments",
            {"body": text},
            was_applied=lambda: self.get_pull_request(number).comment_count > count,
        )

    def close_as_landed(self, number: int, sha: str) -> None:
        """Close a pull request that landed as `sha`, but that the forge cannot show as merged."""
        self.post_comment(number, f"Landed on `{self.trunk.name}` as {sha}.")
        self.update_pull_request(number, state="closed")

    def has_processed_push(self, pull_request: PullRequest, sha: str) -> bool:
        """Return whether `pull_request` shows our push of `sha`, which it does after a delay."""
        return pull_request.head.sha == sha

    @abstractmethod
    def list_pull_requests(self, branches: Collection[str], state: str) -> Iterator[PullRequest]:
        """Yield the pull requests from `branches` whose `state` is "open" or "closed"."""

    @abstractmethod
    def format_open_instruction(self, branch: str) -> str:
        """Return a line that ends in the command or URL that opens a draft for `branch`."""

    @abstractmethod
    def set_draft(self, pull_request: PullRequest, is_draft: bool) -> None: ...

    @abstractmethod
    def needs_head_on_trunk(self) -> bool:
        """Return whether a pull request shows as merged only if its exact head reaches trunk."""

    @abstractmethod
    def mark_merged(self, pull_request: PullRequest, sha: str, is_head: bool) -> None:
        """Finish `pull_request`, which landed as `sha`. `is_head`: its branch is at `sha`."""

    # Rules

    def is_read_only(self) -> bool:
        """Return whether the token is known to lack write access. For an app's, it is unknown."""
        return self._repository.permissions.get("push") is False

    @abstractmethod
    def may_require_review(self) -> bool:
        """Return False only if trunk is known to accept unreviewed changes."""

    @abstractmethod
    def find_review_blocker(self, pull_request: PullRequest) -> str | None:
        """Return why `pull_request` may not merge yet, such as "has changes requested"."""

    @abstractmethod
    def find_dismissal_rule(self) -> DismissalRule | None: ...

    @abstractmethod
    def requires_signatures(self) -> bool:
        """Return whether trunk is known to reject unsigned commits from the token's user."""

    @abstractmethod
    def find_blockers(self) -> Iterator[Diagnostic]:
        """Yield each rule that makes every landing fail."""

    @abstractmethod
    def find_limitations(self) -> Iterator[Diagnostic]:
        """Yield each setting or missing permission that degrades landing."""

    # For subclasses

    @cached_property
    def _repository(self) -> _Repository:
        return self.api.get_object(_Repository, "")

    def _read_log(self, job_id: int) -> str:
        return self.api.read_tail(f"/actions/jobs/{job_id}/logs", _MAX_LOG_BYTES)
