"""A stand-in for GitHub on loopback, over a real bare repository.

Requests and responses are validated against GitHub's schemas. The behaviour is our reading of
GitHub's documentation. Time advances only with requests: a push reaches its pull request one
request late, and a run finishes the second time that its checks are listed.
"""

import hashlib
import itertools
import json
import os
import re
import subprocess
import threading
from dataclasses import dataclass, field
from datetime import UTC, datetime
from urllib.parse import unquote

import graphql

from tests.forge import github_schemas
from tests.forge.forge_fixture import BAD_FILE_MESSAGE, ForgeFixture, PullRequestState
from tests.forge.github_protection import ACTIONS_APP_ID, Protection
from tests.forge.http_server import Response
from tests.sandbox import write_script

TOKEN = "ghp_standin"
FULL_NAME = "acme/widgets"
_REPOSITORY = "/repos/{owner}/{repo}"
_ROUTES = {
    ("GET", "/apps/{app_slug}"): "_get_app",
    ("GET", _REPOSITORY): "_get_repository",
    ("GET", _REPOSITORY + "/branches/{branch}"): "_get_branch",
    ("GET", _REPOSITORY + "/branches/{branch}/protection"): "_get_protection",
    ("GET", _REPOSITORY + "/rules/branches/{branch}"): "_list_rules",
    ("GET", _REPOSITORY + "/rulesets/{ruleset_id}"): "_get_ruleset",
    ("GET", _REPOSITORY + "/commits/{ref}/check-runs"): "_list_check_runs",
    ("GET", _REPOSITORY + "/commits/{ref}/statuses"): "_list_statuses",
    ("GET", _REPOSITORY + "/check-runs/{check_run_id}/annotations"): "_list_annotations",
    ("GET", _REPOSITORY + "/actions/jobs/{job_id}/logs"): "_redirect_to_log",
    ("GET", _REPOSITORY + "/actions/runs"): "_list_runs",
    ("POST", _REPOSITORY + "/actions/runs/{run_id}/cancel"): "_cancel_run",
    ("GET", _REPOSITORY + "/pulls"): "_list_pull_requests",
    ("POST", _REPOSITORY + "/pulls"): "_create_pull_request",
    ("GET", _REPOSITORY + "/pulls/{pull_number}"): "_describe_pull_request",
    ("PATCH", _REPOSITORY + "/pulls/{pull_number}"): "_update_pull_request",
    ("POST", _REPOSITORY + "/issues/{issue_number}/comments"): "_create_comment",
}
_PRE_RECEIVE_HOOK = """\
violations=$(curl -s --noproxy '*' -H "Objects: $GIT_QUARANTINE_PATH" --data-binary @- {url})
test -z "$violations" || {{ echo "$violations" >&2; exit 1; }}"""
_JOB_LOG = f"""\
2026-01-01T00:00:01.0000000Z ##[group]Run pytest
2026-01-01T00:00:02.0000000Z \x1b[31m{BAD_FILE_MESSAGE}\x1b[0m
2026-01-01T00:00:03.0000000Z ##[error]Process completed with exit code 1.
2026-01-01T00:00:04.0000000Z Post job cleanup.
"""


@dataclass
class PullRequest:
    number: int
    branch: str
    head: str
    base: str
    is_draft: bool
    state: str = "open"
    is_from_fork: bool = False
    review: str | None = None
    has_unresolved_thread: bool = False
    comments: list = field(default_factory=list)


@dataclass
class WorkflowRun:
    id: int
    sha: str
    branch: str
    event: str
    started_at: str
    workflow_id: int = 1
    conclusion: str | None = None
    poll_count: int = 0


class GitHubStandIn(ForgeFixture):
    kind = "github"
    token_variable = "GH_TOKEN"
    start_timeout = 12  # Nothing here depends on the clock, so short waits are safe.

    def __init__(self, sandbox):
        super().__init__(sandbox)
        self.initial_files = {}
        self.protection = Protection(self)
        self.requests = []
        self.interceptors = []  # Each may return a response in place of GitHub's.
        self.pull_requests, self.runs, self.check_runs, self.statuses = {}, [], [], []
        self.forced_conclusions = []  # For the next runs, whatever they test.
        self.can_write, self.has_bot = True, False
        self.token = TOKEN  # Its prefix gives its kind, as on GitHub.
        self._lock = threading.RLock()
        self._ids = itertools.count(1000)
        self._annotations = {}
        self._push_log = sandbox.make_unique_path("pushes")
        self._push_log.touch()
        self._read_push_count, self._delayed_pushes = 0, []

    def host_repository(self, repo):
        self.origin = self.sandbox.origin
        hooks = self.origin.path / "hooks"
        write_script(hooks / "pre-receive", _PRE_RECEIVE_HOOK.format(url=f"{self.url}/pre-receive"))
        write_script(hooks / "post-receive", f"cat >> '{self._push_log}'")
        self.clone_url = f"{self.url}/{FULL_NAME}.git"
        repo.run_git("config", "--global", f"url.{self.origin.path}.insteadOf", self.clone_url)
        repo.run_git("remote", "set-url", "origin", self.clone_url)

    def advance_trunk(self, files, message=None):
        with self.protection.suspend_rules():
            return super().advance_trunk(files, message)

    def open_pull_request(self, branch, base="main", is_draft=True):
        with self._lock:
            self._process_all_pushes()
            number = len(self.pull_requests) + 1
            head = self.origin.get_sha(branch)
            self.pull_requests[number] = PullRequest(number, branch, head, base, is_draft)
            self._trigger_for_pull_request(self.pull_requests[number])
            return number

    def get_pull_request(self, number):
        with self._lock:
            self._process_all_pushes()
            pull_request = self.pull_requests[number]
            state = pull_request.state
            if state == "open":
                state = "draft" if pull_request.is_draft else "ready"
            return PullRequestState(state, pull_request.head, pull_request.base)

    def close_pull_request(self, number):
        self.pull_requests[number].state = "closed"

    def require_review(self, dismiss_stale=False):
        self.protection.add_review_rule(dismiss_stale_reviews_on_push=dismiss_stale)

    def submit_review(self, number, approve=True):
        with self._lock:
            self._process_all_pushes()
            self.pull_requests[number].review = "APPROVED" if approve else "CHANGES_REQUESTED"

    def is_approved(self, number):
        with self._lock:
            self._process_all_pushes()
            return self.pull_requests[number].review == "APPROVED"

    def report_check(self, sha, name, conclusion, run=None, app_id=ACTIONS_APP_ID, started_at=None):
        """Add a check run, which is in progress if `conclusion` is None."""
        check_id, annotations = next(self._ids), []
        if conclusion == "timed_out":  # GitHub Actions never reports that conclusion.
            conclusion = "cancelled"
            annotations = ["The job has exceeded the maximum execution time of 1m0s"]
        if conclusion == "cancelled":
            annotations.append("The operation was canceled.")
        self._annotations[check_id] = annotations
        self.check_runs.append(
            {"id": check_id, "name": name, "head_sha": sha, "app": {"id": app_id}}
            | {"status": "completed" if conclusion else "in_progress", "conclusion": conclusion}
            | {"started_at": started_at or self._get_time()}
            | {"completed_at": conclusion and self._get_time()}
            | {"check_suite": {"id": run.id if run else 1}}
            | {"html_url": f"{self.url}/runs/{check_id}"}
            | {"output": {"annotations_count": len(annotations)}}
        )

    def post_status(self, sha, context, state, login="someone", description=None):
        """Add a commit status. The login of app N's bot is `app-N[bot]`."""
        status = {"id": next(self._ids), "context": context, "state": state}
        self.statuses.append((sha, status | {"description": description}, login))

    def start_run(self, sha, branch, event, workflow_id=1):
        run = WorkflowRun(next(self._ids), sha, branch, event, self._get_time(), workflow_id)
        self.runs.append(run)
        return run

    def finish_run(self, run, conclusion):
        """Finish the job `test`, then the fan-in job `gate`, which fails unless `test` passed."""
        run.conclusion = "cancelled" if conclusion == "timed_out" else conclusion
        self.report_check(run.sha, "test", conclusion, run, started_at=run.started_at)
        fan_in = conclusion if conclusion in ("success", "skipped") else "failure"
        self.report_check(run.sha, "gate", fan_in, run)

    def run_git(self, *arguments, extra_objects=""):
        env = os.environ | {"GIT_ALTERNATE_OBJECT_DIRECTORIES": extra_objects}
        return subprocess.run(
            ["git", *arguments], cwd=self.origin.path, env=env, capture_output=True, text=True
        )

    def handle_request(self, request):
        if request.path == "/pre-receive":  # It takes no lock, because the bot pushes under it.
            updates = [line.split() for line in request.body.decode().splitlines()]
            quarantine_directory = request.headers.get("objects", "")  # A delete has none.
            violations = self.protection.find_violations(updates, quarantine_directory)
            return Response(200, "\n".join(violations).encode())
        if request.path == "/job-log":
            return Response(200, _JOB_LOG.encode())
        with self._lock:
            self._advance_time()
            self.requests.append(request)
            responses = (intercept(request) for intercept in list(self.interceptors))
            return next(filter(None, responses), None) or self.route_request(request)

    # Events

    def _get_time(self):
        return datetime.fromtimestamp(1_700_000_000 + next(self._ids), UTC).isoformat()

    def _process_all_pushes(self):
        self._advance_time()
        self._advance_time()

    def _advance_time(self):
        pushes = self._push_log.read_text().split("\n")[:-1]
        due_pushes, self._delayed_pushes = self._delayed_pushes, pushes[self._read_push_count :]
        self._read_push_count = len(pushes)
        for _, sha, ref in map(str.split, due_pushes):
            if sha.strip("0"):
                self._process_push(ref.removeprefix("refs/heads/"), sha)

    def _process_push(self, branch, sha):
        if branch.startswith("sluice/try/") and self._can_trigger_run(sha):
            self.tested_shas.append(self.start_run(sha, branch, "push").sha)
        for each in [each for each in self.pull_requests.values() if each.state == "open"]:
            if each.base == branch and self._contains_commit(sha, each.head):
                each.state = "merged"
            elif each.branch == branch and not each.is_from_fork and each.head != sha:
                each.head = sha
                if each.review == "APPROVED" and self.protection.dismisses_approvals:
                    each.review = None
                if self._contains_commit(each.base, sha):  # It moved with trunk, or after it.
                    each.state = "closed"
                else:
                    self._trigger_for_pull_request(each)

    def _trigger_for_pull_request(self, pull_request):
        if self._can_trigger_run(pull_request.head):
            run = self.start_run(pull_request.head, pull_request.branch, "pull_request")
            if pull_request.is_draft:
                self.finish_run(run, "skipped")
            else:
                self.tested_shas.append(run.sha)

    def _can_trigger_run(self, sha):
        is_skipped = "[skip ci]" in self.origin.run_git("cat-file", "commit", sha)
        return not (is_skipped or self.token.startswith("ghs_"))

    def _contains_commit(self, tip, sha):
        return self.run_git("merge-base", "--is-ancestor", sha, tip).returncode == 0

    def _test_commit(self, sha):
        conclusions = {"bad": "failure", "hang": "timed_out"}
        names = " ".join(["", *self.origin.list_files(sha)])
        return next((c for prefix, c in conclusions.items() if f" {prefix}" in names), "success")

    # REST

    def route_request(self, request):
        if request.headers.get("authorization") != f"Bearer {self.token}":
            return Response(401, {"message": "Bad credentials"})
        if request.path == "/api/graphql":
            return self._execute_graphql(**request.body)
        for (method, template), handler in _ROUTES.items():
            path = template.replace("{owner}/{repo}", FULL_NAME)
            match = re.fullmatch("/api/v3" + re.sub(r"{\w+}", "([^/]+)", path), request.path)
            if match and method == request.method:
                github_schemas.validate_request(method, template, request.query, request.body)
                response = getattr(self, handler)(request, *map(unquote, match.groups()))
                if response.status >= 300:
                    return response
                response.body = github_schemas.complete_response(
                    method, template, response.status, response.body
                )
                etag = f'"{hashlib.sha1(json.dumps(response.body).encode()).hexdigest()}"'
                response.headers["ETag"] = etag
                return Response(304) if request.headers.get("if-none-match") == etag else response
        return Response(404, {"message": "Not Found"})

    def _paginate_items(self, request, items, key=None):
        size = min(100, int(request.query.get("per_page", 30)))
        end = size * (number := int(request.query.get("page", 1)))
        link = f'<{self.url}{request.path}?page={number + 1}>; rel="next"'
        page = items[end - size : end]
        body = {"total_count": len(items), key: page} if key else page
        return Response(200, body, {"Link": link} if end < len(items) else {})

    def _get_app(self, request, slug):
        return Response(200, {"id": int(slug.removeprefix("app-")), "slug": slug})

    def _get_repository(self, request):
        permissions = {"admin": self.protection.is_admin, "pull": True, "push": self.can_write}
        names = {"full_name": FULL_NAME, "html_url": f"{self.url}/{FULL_NAME}"}
        return Response(200, names | {"permissions": permissions})

    def _get_branch(self, request, name):
        return Response(200, self.protection.describe_branch(name))

    def _get_protection(self, request, name):
        if not self.protection.is_admin:
            return Response(404, {"message": "Not Found"})
        return Response(200, self.protection.describe_classic_settings())

    def _list_rules(self, request, name):
        if not self.protection.has_rulesets_feature:
            return Response(403, {"message": "Upgrade to GitHub Pro to enable this feature."})
        return self._paginate_items(request, self.protection.list_rules(name))

    def _get_ruleset(self, request, ruleset_id):
        return Response(200, self.protection.describe_ruleset(int(ruleset_id)))

    def _list_check_runs(self, request, sha):
        if self.token.startswith("github_pat_"):
            return Response(403, {"message": "Resource not accessible by personal access token"})
        if not self._contains_commit(sha, sha):
            return Response(422, {"message": f"No commit found for SHA: {sha}"})
        for run in [run for run in self.runs if run.sha == sha and not run.conclusion]:
            run.poll_count += 1
            if run.poll_count > 1 and not self.is_ci_paused:
                forced = self.forced_conclusions
                self.finish_run(run, forced.pop(0) if forced else self._test_commit(sha))
        check_runs = [each for each in self.check_runs if each["head_sha"] == sha]
        return self._paginate_items(request, check_runs, "check_runs")

    def _list_statuses(self, request, sha):
        statuses = [
            s | {"creator": {"login": login}} for at, s, login in self.statuses if at == sha
        ]
        return self._paginate_items(request, statuses[::-1])

    def _list_annotations(self, request, check_id):
        messages = self._annotations[int(check_id)]
        return self._paginate_items(request, [{"message": message} for message in messages])

    def _redirect_to_log(self, request, job_id):
        if not any(c["id"] == int(job_id) and c["name"] == "test" for c in self.check_runs):
            return Response(404, {"message": "Not Found"})
        return Response(302, b"", {"Location": f"{self.url}/job-log"})

    def _list_runs(self, request):
        runs = [
            {"id": run.id, "check_suite_id": run.id, "workflow_id": run.workflow_id}
            | {"event": run.event, "head_sha": run.sha, "head_branch": run.branch}
            | {"status": "completed" if run.conclusion else "queued", "conclusion": run.conclusion}
            | {"run_started_at": run.started_at}
            for run in self.runs
            if request.query.get("head_sha") in (None, run.sha)
        ]
        return self._paginate_items(request, runs, "workflow_runs")

    def _cancel_run(self, request, run_id):
        (run,) = [run for run in self.runs if run.id == int(run_id)]
        if run.conclusion:
            return Response(409, {"message": "Cannot cancel a workflow run that is completed."})
        self.finish_run(run, "cancelled")
        return Response(202, {})

    def _serialize_pull_request(self, each):
        head = {"ref": each.branch, "sha": each.head, "repo": {"id": 2 if each.is_from_fork else 1}}
        return (
            {"number": each.number, "node_id": f"PR_{each.number}", "draft": each.is_draft}
            | {"state": "open" if each.state == "open" else "closed", "title": each.branch}
            | {"head": head, "base": {"ref": each.base, "repo": {"id": 1}}}
            | {"html_url": f"{self.url}/{FULL_NAME}/pull/{each.number}"}
        )

    def _list_pull_requests(self, request):
        items = [
            item
            for item in map(self._serialize_pull_request, self.pull_requests.values())
            if request.query.get("state", "open") in ("all", item["state"])
            if request.query.get("head") in (None, f"acme:{item['head']['ref']}")
        ]
        return self._paginate_items(request, items)

    def _create_pull_request(self, request):
        body = request.body
        number = self.open_pull_request(body["head"], body["base"], body.get("draft", False))
        return Response(201, self._describe_pull_request(request, number).body)

    def _describe_pull_request(self, request, number):
        each = self.pull_requests[int(number)]
        details = {"comments": len(each.comments), "merged": each.state == "merged"}
        return Response(200, self._serialize_pull_request(each) | details)

    def _update_pull_request(self, request, number):
        vars(self.pull_requests[int(number)]).update(request.body)
        return self._describe_pull_request(request, number)

    def _create_comment(self, request, number):
        pull_request = self.pull_requests[int(number)]
        pull_request.comments.append(request.body["body"])
        if self.has_bot and request.body["body"] == "/fast-forward":
            with self.protection.suspend_rules():
                self.run_git("push", "-q", ".", f"{pull_request.branch}:{pull_request.base}")
        return Response(201, request.body)

    # GraphQL

    def _execute_graphql(self, query, variables):
        root = {
            "node": lambda info, id: self._describe_reviews(id),
            "repository": self.protection.describe_graphql_repository(),
            "markPullRequestReadyForReview": lambda info, input: self._set_draft(input, False),
            "convertPullRequestToDraft": lambda info, input: self._set_draft(input, True),
        }
        document = github_schemas.parse_graphql_query(query)
        schema = github_schemas.load_graphql_schema()
        result = graphql.execute(schema, document, root, variable_values=variables)
        return Response(200, result.formatted)

    def _set_draft(self, arguments, is_draft):
        if not self.can_write:
            raise PermissionError("Resource not accessible by personal access token")
        pull_request = self.pull_requests[int(arguments["pullRequestId"].removeprefix("PR_"))]
        was_draft, pull_request.is_draft = pull_request.is_draft, is_draft
        if was_draft and not is_draft:
            self._trigger_for_pull_request(pull_request)
        return {"pullRequest": {"isDraft": is_draft}}

    def _describe_reviews(self, node_id):
        pull_request = self.pull_requests[int(node_id.removeprefix("PR_"))]
        review = pull_request.review
        # As reported, the decision is null under rulesets.
        has_decision = self.protection.requires_approval and pull_request.base == "main"
        return {
            "__typename": "PullRequest",
            "reviewDecision": (review or "REVIEW_REQUIRED") if has_decision else None,
            "latestOpinionatedReviews": {"nodes": [{"state": review}] if review else []},
            "reviewThreads": {"nodes": [{"isResolved": not pull_request.has_unresolved_thread}]},
        }
