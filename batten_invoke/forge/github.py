"""GitHub: the REST API for checks and rules, and GraphQL for drafts and reviews."""

import shlex
from collections.abc import Collection, Iterator
from datetime import datetime
from functools import cached_property
from typing import Any, TypeVar

from msgspec import Struct, ValidationError, convert, structs

from batten_invoke.errors import Diagnostic, UnavailableError
from batten_invoke.forge.check_status import (
    Check,
    CheckReport,
    RequiredCheck,
    WorkflowRun,
    convert_status_state,
)
from batten_invoke.forge.github_rules import (
    CLASSIC_RULES_QUERY,
    Branch,
    ClassicProtection,
    ClassicRules,
    Rule,
    Ruleset,
    TrunkRules,
    find_internal_branch_blockers,
    list_internal_branches,
)
from batten_invoke.forge.interface import (
    DismissalRule,
    Forge,
    ObjectId,
    PullRequest,
    RunResponse,
    describe_missing_approvals,
)
from batten_invoke.forge.transport import RequestRejectedError, quote_segment

ResponseT = TypeVar("ResponseT")

# A job that times out concludes as "cancelled". Only this annotation tells it from a cancellation.
_TIMEOUT_ANNOTATION = "exceeded the maximum execution time of"
_FINE_GRAINED_TOKEN_PREFIX = "github_pat_"
_INSTALLATION_TOKEN_PREFIX = "ghs_"

_READY_MUTATION = """mutation($id: ID!) {
  markPullRequestReadyForReview(input: {pullRequestId: $id}) { pullRequest { isDraft } }
}"""
_DRAFT_MUTATION = """mutation($id: ID!) {
  convertPullRequestToDraft(input: {pullRequestId: $id}) { pullRequest { isDraft } }
}"""
_REVIEWS_QUERY = """query($id: ID!) {
  node(id: $id) {
    ... on PullRequest {
      decision: reviewDecision
      reviews: latestOpinionatedReviews(last: 100, writersOnly: true) { nodes { state } }
      threads: reviewThreads(last: 100) { nodes { isResolved } }
    }
  }
}"""


class _CheckOutput(Struct, frozen=True):
    summary: str | None = None
    annotations_count: int = 0


class _CheckRun(Struct, frozen=True):
    id: int
    name: str
    status: str
    conclusion: str | None = None
    started_at: datetime | None = None
    completed_at: datetime | None = None
    check_suite: ObjectId | None = None
    app: ObjectId | None = None
    html_url: str | None = None
    output: _CheckOutput = _CheckOutput()


class _Annotation(Struct, frozen=True):
    message: str | None = None


class _User(Struct, frozen=True):
    login: str


class _Status(Struct, frozen=True):
    id: int
    context: str
    state: str
    description: str | None = None
    target_url: str | None = None
    creator: _User | None = None


class _WorkflowRun(RunResponse, frozen=True):
    workflow_id: int
    status: str | None = None
    check_suite_id: int | None = None
    run_started_at: datetime | None = None

    def to_run(self) -> WorkflowRun:
        return WorkflowRun(
            self.id,
            self.check_suite_id,
            str(self.workflow_id),
            _get_conclusion(self),
            _to_timestamp(self.run_started_at),
            self.head_branch,
            self.event,
        )


class _Reviews(Struct, frozen=True):
    decision: str | None
    reviews: dict[str, list[dict[str, str]]]
    threads: dict[str, list[dict[str, bool]]]


class _GraphqlResponse(Struct, frozen=True):
    data: dict[str, Any] | None = None
    errors: tuple[dict[str, Any], ...] = ()


class GitHub(Forge):
    run_type = _WorkflowRun
    page_size = ("per_page", 100)
    has_ready_event = True

    def get_enforced_checks(self) -> set[RequiredCheck]:
        return self._branch.collect_required_checks(self._active_rules)

    def fetch_check_report(self, sha: str) -> CheckReport:
        # Runs are read first, so that one which finishes between the requests counts as running.
        runs = self.list_runs(sha)
        path = f"/commits/{sha}"
        try:
            # `filter=latest` would remove older check runs only within each suite.
            jobs = list(
                self.api.list_items(_CheckRun, f"{path}/check-runs", "check_runs", filter="all")
            )
        except RequestRejectedError as error:
            if error.status_code == 422:  # The commit is unknown.
                return CheckReport()
            if error.status_code == 403 and self._has_token_prefix(_FINE_GRAINED_TOKEN_PREFIX):
                raise RequestRejectedError(
                    403,
                    "A fine-grained personal access token cannot read this repository's checks.",
                    "Use a classic token with the scope `repo`, an app's token, or: gh auth login",
                ) from None
            raise
        checks = [self._convert_check_run(job, runs) for job in jobs]
        # The list includes superseded statuses. Unlike the combined status, it names the creator.
        statuses = sorted(self.api.list_items(_Status, f"{path}/statuses"), key=lambda s: s.id)
        checks += {(c.name, c.app_id): c for c in map(self._convert_status, statuses)}.values()
        return CheckReport(frozenset(checks), runs)

    def read_job_log(self, sha: str, check: Check) -> str:
        # A job of GitHub Actions has the id of its check run. Other apps' ids respond 404.
        return "" if check.is_status else self._read_log(check.id)

    def get_checks_url(self, sha: str) -> str:
        return f"{self._repository.html_url}/commit/{sha}/checks"

    def explain_missing_run(self) -> str | None:
        if not self._has_token_prefix(_INSTALLATION_TOKEN_PREFIX):
            return None
        return (
            "The token looks like a workflow's GITHUB_TOKEN, whose pushes and pull request events "
            "trigger no workflow. Use a personal access token or your own app's token, both in "
            "GH_TOKEN and for git."
        )

    def list_pull_requests(self, branches: Collection[str], state: str) -> Iterator[PullRequest]:
        # The owner in the remote's URL is out of date if the repository was transferred.
        owner = self._repository.full_name.partition("/")[0]
        for branch in branches:
            head = f"{owner}:{branch}"
            responses = self.api.list_items(PullRequest, "/pulls", head=head, state=state)
            yield from (each for each in responses if each.has_head_in([branch]))

    def format_open_instruction(self, branch: str) -> str:
        arguments = ["--draft", "--fill", "--base", self.trunk.name, "--head", branch]
        return f"Run: gh pr create {shlex.join(arguments)}"

    def set_draft(self, pull_request: PullRequest, is_draft: bool) -> None:
        mutation = _DRAFT_MUTATION if is_draft else _READY_MUTATION
        self._query_graphql(object, mutation, id=pull_request.node_id)

    def needs_head_on_trunk(self) -> bool:
        return True

    def mark_merged(self, pull_request: PullRequest, sha: str, is_head: bool) -> None:
        if pull_request.is_open and not is_head:
            self.close_as_landed(pull_request.number, sha)

    def may_require_review(self) -> bool:
        # Whether classic protection requires a pull request is visible only to an admin.
        return self._branch.protected or any(r.type == "pull_request" for r in self._active_rules)

    def find_review_blocker(self, pull_request: PullRequest) -> str | None:
        node = self._query_graphql(_Reviews, _REVIEWS_QUERY, id=pull_request.node_id)
        # `decision` can be null under rulesets, and follows the base's rules, not trunk's.
        states = [review.get("state", "") for review in node.reviews.get("nodes", [])]
        if "CHANGES_REQUESTED" in (node.decision, *states):
            return "has changes requested"
        if node.decision == "REVIEW_REQUIRED":
            return "needs an approving review"
        if blocker := describe_missing_approvals(states, self._rules.required_approval_count):
            return blocker
        has_open_threads = {"isResolved": False} in node.threads.get("nodes", [])
        if has_open_threads and self._rules.requires_resolved_threads:
            return "has unresolved conversations"
        return None

    def find_dismissal_rule(self) -> DismissalRule | None:
        return self._rules.find_dismissal_rule(self.config.push_keeps_approvals)

    def requires_signatures(self) -> bool:
        return self._rules.requires_signatures

    def find_blockers(self) -> Iterator[Diagnostic]:
        if self.config.fast_forward == "push":
            yield from self._rules.find_push_blockers()
        for branch in list_internal_branches(self.trunk.name, self.trunk.slug, self.config):
            yield from find_internal_branch_blockers(branch, self._list_rules(branch))

    def find_limitations(self) -> Iterator[Diagnostic]:
        if self.api.get_if_permitted(dict, "/actions/runs") is None:
            yield Diagnostic(
                "The token cannot list workflow runs, so obsolete runs are not cancelled.",
                "Give it the permission Actions: read and write.",
            )

    @cached_property
    def _branch(self) -> Branch:
        return self.api.get_object(Branch, f"/branches/{quote_segment(self.trunk.name)}")

    @cached_property
    def _active_rules(self) -> list[Rule]:
        return self._list_rules(self.trunk.name)

    @cached_property
    def _rules(self) -> TrunkRules:
        name = self.trunk.name
        owner, _, repository = self._repository.full_name.partition("/")
        variables = {"owner": owner, "repository": repository, "branch": name}
        classic = self._query_graphql(
            ClassicRules, CLASSIC_RULES_QUERY, ref=f"refs/heads/{name}", **variables
        )
        path = f"/branches/{quote_segment(name)}/protection"
        is_protected = self._branch.protected
        protection = self.api.get_if_permitted(ClassicProtection, path) if is_protected else None
        is_admin = self._repository.permissions.get("admin", False)
        return TrunkRules(name, self._active_rules, classic, protection, is_admin)

    @cached_property
    def _app_ids(self) -> dict[str, int | None]:
        """A cache of app ids, by the login of the app's bot."""
        return {}

    def _list_rules(self, branch: str) -> list[Rule]:
        # A private repository on the free plan responds 403.
        rules = self.api.list_if_permitted(Rule, f"/rules/branches/{quote_segment(branch)}")
        rulesets = {
            id: self.api.get_if_permitted(Ruleset, f"/rulesets/{id}") or Ruleset(str(id))
            for id in {rule.ruleset_id for rule in rules}
        }
        return [structs.replace(rule, ruleset=rulesets[rule.ruleset_id]) for rule in rules]

    def _convert_check_run(self, job: _CheckRun, runs: Collection[WorkflowRun]) -> Check:
        conclusion = _get_conclusion(job)
        if conclusion == "cancelled" and job.output.annotations_count:
            annotations = self.api.list_items(_Annotation, f"/check-runs/{job.id}/annotations")
            if any(_TIMEOUT_ANNOTATION in (each.message or "") for each in annotations):
                conclusion = "timed_out"
        suite_id = job.check_suite.id if job.check_suite else None
        app_id = job.app.id if job.app else None
        run = next((run for run in runs if suite_id and run.suite_id == suite_id), None)
        return Check(
            job.name,
            job.id,
            conclusion,
            _to_timestamp(job.started_at),
            _to_timestamp(job.completed_at),
            is_executing=job.status == "in_progress",
            suite_id=suite_id,
            app_id=app_id,
            # With no run, two suites may be two workflows, so neither supersedes the other.
            workflow=run.workflow if run else f"app {app_id}",
            event=run.event if run else f"suite {suite_id}",
            url=job.html_url,
            description=job.output.summary or "",
        )

    def _convert_status(self, status: _Status) -> Check:
        login = status.creator.login if status.creator else ""
        description = status.description or ""
        if login.endswith("[bot]") and login not in self._app_ids:
            url = f"{self.api.address.api_url}/apps/{quote_segment(login.removesuffix('[bot]'))}"
            app = self.api.get_if_permitted(ObjectId, url)
            self._app_ids[login] = app.id if app else None
        return Check(
            status.context,
            status.id,
            convert_status_state(status.state, description),
            is_status=True,
            app_id=self._app_ids.get(login),
            url=status.target_url,
            description=description,
        )

    def _has_token_prefix(self, prefix: str) -> bool:
        return (self.api.address.token or "").startswith(prefix)

    def _query_graphql(
        self, response_type: type[ResponseT], query: str, **variables: str
    ) -> ResponseT:
        """Return the value of the only top-level field of `query`."""
        url = self.api.address.api_url.removesuffix("/v3") + "/graphql"
        body = {"query": query, "variables": variables}
        response = self.api.post_query(_GraphqlResponse, url, body)
        if response.errors or not response.data:
            message = "; ".join(str(error.get("message")) for error in response.errors)[:300]
            problem = f"GitHub rejected a GraphQL request: {message}."
            raise RequestRejectedError(200, problem, self.api.address.token_remediation)
        try:
            return convert(next(iter(response.data.values())), response_type)
        except ValidationError as error:
            raise UnavailableError(
                f"Unexpected response from {url}: {error}.", code="invalid-response"
            ) from None


def _get_conclusion(run: _CheckRun | _WorkflowRun) -> str | None:
    return (run.conclusion or "unknown") if run.status == "completed" else None


def _to_timestamp(moment: datetime | None) -> float:
    return moment.timestamp() if moment else 0
