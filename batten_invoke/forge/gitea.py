"""Gitea: checks are commit statuses, and a draft is a pull request with a title prefix."""

import re
from collections.abc import Collection, Iterator, Mapping
from contextlib import suppress
from functools import cached_property
from threading import Event

from msgspec import Struct

from batten_invoke.errors import Diagnostic
from batten_invoke.forge.check_status import (
    Check,
    CheckReport,
    RequiredCheck,
    WorkflowRun,
    convert_status_state,
)
from batten_invoke.forge.interface import (
    DismissalRule,
    Forge,
    PullRequest,
    RunResponse,
    describe_missing_approvals,
)
from batten_invoke.forge.transport import RequestRejectedError, quote_segment, schedule_polls

_DRAFT_PREFIX = re.compile(r"^(\s*(WIP:|\[WIP\]))+\s*", re.IGNORECASE)
_ACTIONS_CONTEXT = re.compile(r"(?P<workflow>.+?) / (?P<job>.+) \((?P<event>[a-z_*]+)\)")
# The number is the run's index up to Gitea 1.25, and its id in later releases.
_RUN_URL = re.compile(r"/actions/runs/(\d{1,18})\b")
_MERGE_DETECTION_TIMEOUT = 10


class _Status(Struct, frozen=True):
    id: int
    context: str
    status: str
    description: str = ""
    target_url: str = ""

    def to_check(self, started_at: int, workflow_files: Mapping[int | None, str]) -> Check:
        conclusion = convert_status_state(self.status, self.description)
        if conclusion == "warning":  # Gitea's own combined status counts it as a failure.
            conclusion = "failure"
        elif self.description == "Has been skipped":  # Before 1.25, its state is "success".
            conclusion = "skipped"
        parts = _ACTIONS_CONTEXT.fullmatch(self.context)
        suite_id = _parse_run_number(self.target_url)
        return Check(
            self.context,
            self.id,
            conclusion,
            started_at,
            ended_at=self.id if conclusion else 0,
            is_status=True,
            is_executing=self.description in ("In progress", "Has started running"),
            suite_id=suite_id,
            job_name=parts["job"] if parts else "",
            # Two workflow files can have the same display name.
            workflow=workflow_files.get(suite_id, "") + parts["workflow"] if parts else "",
            event=parts["event"] if parts else "",
            url=self.target_url,
            description=self.description,
        )


class _WorkflowRun(RunResponse, frozen=True):
    html_url: str
    path: str  # FILE@REF

    def to_run(self) -> WorkflowRun:
        suite_id, workflow = _parse_run_number(self.html_url), self.path.partition("@")[0]
        return WorkflowRun(
            self.id, suite_id, workflow, self.conclusion, branch=self.head_branch, event=self.event
        )


class _Job(Struct, frozen=True):
    id: int
    html_url: str


class _Branch(Struct, frozen=True):
    protected: bool
    required_approvals: int = 0
    enable_status_check: bool = False
    status_check_contexts: tuple[str, ...] | None = None
    user_can_push: bool = False
    effective_branch_protection_name: str = ""


class _Protection(Struct, frozen=True):
    """The rules that only an admin can read. The defaults are assumed for anyone else."""

    rule_name: str | None = None
    block_on_rejected_reviews: bool = True
    block_on_official_review_requests: bool = True
    ignore_stale_approvals: bool = True
    dismiss_stale_approvals: bool = False
    require_signed_commits: bool = False


class _Review(Struct, frozen=True):
    state: str
    official: bool  # The latest review by a user whose reviews count.
    stale: bool
    dismissed: bool


class _Ref(Struct, frozen=True):
    object: dict[str, str]


class Gitea(Forge):
    run_type = _WorkflowRun
    page_size = ("limit", 50)
    has_ready_event = False  # Removing the title prefix is only an `edited` event.

    def get_enforced_checks(self) -> set[RequiredCheck]:
        contexts = self._branch.status_check_contexts if self._branch.enable_status_check else ()
        return {RequiredCheck(context, is_pattern=True) for context in contexts or ()}

    def fetch_check_report(self, sha: str) -> CheckReport:
        runs = self.list_runs(sha)
        workflow_files = {run.suite_id: run.workflow for run in runs}
        latest: dict[tuple[str, str], Check] = {}
        pending_ids: dict[str, int] = {}
        # Ids serve as times, because timestamps have a resolution of one second.
        for status in sorted(self.api.list_items(_Status, f"/statuses/{sha}"), key=lambda s: s.id):
            if status.status == "pending":
                pending_ids[status.context] = status.id
            check = status.to_check(pending_ids.get(status.context, status.id), workflow_files)
            latest[check.name, check.workflow] = check
        return CheckReport(frozenset(latest.values()), runs)

    def read_job_log(self, sha: str, check: Check) -> str:
        for run in self.list_runs(sha):
            if check.url and run.suite_id == check.suite_id:
                for job in self.api.list_if_permitted(_Job, f"/actions/runs/{run.id}/jobs", "jobs"):
                    if job.html_url.endswith(check.url):
                        return self._read_log(job.id)
        return ""

    def get_checks_url(self, sha: str) -> str:
        return f"{self._repository.html_url}/commit/{sha}"

    def parse_job_name(self, check_name: str) -> str:
        return parts["job"] if (parts := _ACTIONS_CONTEXT.fullmatch(check_name)) else check_name

    def has_processed_push(self, pull_request: PullRequest, sha: str) -> bool:
        # The response's head is read from the branch. The pull request's own ref follows later.
        refs = self.api.get_object(list[_Ref], f"/git/refs/pull/{pull_request.number}/head")
        return pull_request.head.sha == sha and [ref.object.get("sha") for ref in refs] == [sha]

    def list_pull_requests(self, branches: Collection[str], state: str) -> Iterator[PullRequest]:
        responses = self.api.list_items(PullRequest, "/pulls", state=state)
        return (each for each in responses if each.has_head_in(branches))

    def format_open_instruction(self, branch: str) -> str:
        comparison = f"{quote_segment(self.trunk.name)}...{quote_segment(branch)}"
        url = f"{self._repository.html_url}/compare/{comparison}"
        return f'Open one, with "WIP:" before its title, at {url}'

    def set_draft(self, pull_request: PullRequest, is_draft: bool) -> None:
        title = _DRAFT_PREFIX.sub("", pull_request.title) or pull_request.branch
        self.update_pull_request(pull_request.number, title=f"WIP: {title}" if is_draft else title)

    def needs_head_on_trunk(self) -> bool:
        return self._repository.autodetect_manual_merge and not self._repository.allow_manual_merge

    def mark_merged(self, pull_request: PullRequest, sha: str, is_head: bool) -> None:
        number = pull_request.number
        if pull_request.is_open and self._repository.allow_manual_merge:
            body = {"Do": "manually-merged", "MergeCommitID": sha}
            with suppress(RequestRejectedError):  # It is merged already, or the user may not merge.
                self.api.send_request("POST", f"/pulls/{number}/merge", body)
        will_detect_merge = self._repository.autodetect_manual_merge and is_head
        polls = schedule_polls(Event(), _MERGE_DETECTION_TIMEOUT if will_detect_merge else 0)
        if all(self.get_pull_request(number).is_open for _ in polls):
            if will_detect_merge:
                return
            self.close_as_landed(number, sha)
        if pull_request.is_draft:  # Done last, because on an open pull request it can trigger CI.
            self.set_draft(pull_request, False)

    def may_require_review(self) -> bool:
        return self._branch.required_approvals > 0

    def find_review_blocker(self, pull_request: PullRequest) -> str | None:
        if not self._branch.protected:
            return None
        rules = self._protection
        states = [
            review.state
            for review in self.api.list_items(_Review, f"/pulls/{pull_request.number}/reviews")
            if review.official and not review.dismissed
            if not (review.state == "APPROVED" and review.stale and rules.ignore_stale_approvals)
        ]
        if rules.block_on_rejected_reviews and "REQUEST_CHANGES" in states:
            return "has changes requested"
        if rules.block_on_official_review_requests and "REQUEST_REVIEW" in states:
            return "is waiting for a requested review"
        return describe_missing_approvals(states, self._branch.required_approvals)

    def find_dismissal_rule(self) -> DismissalRule | None:
        rules = self._protection
        is_set = rules.dismiss_stale_approvals or rules.ignore_stale_approvals
        if not (is_set and self.may_require_review()):
            return None
        source = rules.rule_name and f'the branch protection rule "{rules.rule_name}"'
        # Gitea enforces reviews in its merge API only, and never on a push.
        return DismissalRule(source, can_bypass=True, allows_disjoint_rebase=True)

    def requires_signatures(self) -> bool:
        return self._protection.require_signed_commits

    def find_blockers(self) -> Iterator[Diagnostic]:
        if not self._branch.user_can_push and self.config.fast_forward == "push":
            yield Diagnostic(
                f"The token's user may not push to {self.trunk.name}.",
                "In the branch protection rule, enable push for the users who land.",
            )
        for check in self.get_required_checks(self.config):
            if self.config.via == "try-branch" and check.name.endswith(" (pull_request)"):
                yield Diagnostic(
                    f"A push of a try branch never reports the required check {check.name}.",
                    f'Under [checks], set: required = ["{self.parse_job_name(check.name)}"]',
                )

    def find_limitations(self) -> Iterator[Diagnostic]:
        if not (self._repository.allow_manual_merge or self._repository.autodetect_manual_merge):
            yield Diagnostic(
                "Landed pull requests will show as closed, not as merged.",
                'In the repository\'s settings, allow the merge style "Manually merged".',
            )

    @cached_property
    def _branch(self) -> _Branch:
        return self.api.get_object(_Branch, f"/branches/{quote_segment(self.trunk.name)}")

    @cached_property
    def _protection(self) -> _Protection:
        name = self._branch.effective_branch_protection_name
        path = f"/branch_protections/{quote_segment(name)}"
        protection = self.api.get_if_permitted(_Protection, path) if name else None
        return protection or _Protection(
            ignore_stale_approvals=not self.config.push_keeps_approvals
        )


def _parse_run_number(url: str) -> int | None:
    return int(match[1]) if (match := _RUN_URL.search(url)) else None
