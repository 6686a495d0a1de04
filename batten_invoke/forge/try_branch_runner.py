"""The gate runner that tests any merge candidate, with the checks of a temporary branch."""

from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from logging import getLogger
from threading import Event

from batten_invoke.errors import InvalidRequestError, UnavailableError
from batten_invoke.forge.check_poller import CheckPoller, find_skip_instruction
from batten_invoke.forge.cleanup import CleanupRecord, ForgeRunner
from batten_invoke.forge.connection import connect_to_forge
from batten_invoke.forge.interface import Forge, PullRequest
from batten_invoke.forge.pull_requests import (
    ApprovalDismissalError,
    PullRequestClosedError,
    can_replace_head,
    find_pull_requests,
    find_violated_dismissal_rule,
    is_own_push,
    prepare_pull_request,
    push_update,
    record_head_update,
    wait_for_pushes,
)
from batten_invoke.gate.runner import (
    CandidateMember,
    RunRequest,
    RunResult,
    StartCallback,
    SubmissionError,
    Verdict,
)
from batten_invoke.git.remote import PushError, RefUpdate

logger = getLogger(__name__)


class TryBranchRunner(ForgeRunner):
    def run_gate(self, request: RunRequest, stop: Event, on_start: StartCallback) -> RunResult:
        with connect_to_forge(self._trunk, self._config, stop) as forge, ExitStack() as stack:
            self._require_landable_heads(forge, request.members)
            sha = request.sha if request.members else self._select_baseline_commit(request.sha)
            poller = CheckPoller(forge, replace(request, sha=sha), stop, self._timeout)
            if request.members and poller.summary.verdict is Verdict.PASSED:
                return poller.build_result()
            # A retry or a baseline run needs a new result.
            poller.ignored = poller.report
            earlier_run_ids = tuple(run.id for run in poller.report.runs)
            records: list[CleanupRecord] = []

            def push_try_branch() -> None:
                # Pushing the same commit again is an event only on a new branch.
                branch = f"{request.name}-{len(records) + 1}" if records else request.name
                stack.enter_context(self._cleaner.store.mark_active(branch))
                records.append(CleanupRecord(branch, sha, None, earlier_run_ids))
                self._cleaner.store.save_record(records[-1])
                remote_sha = self._trunk.remote.list_heads().get(branch)
                push_update(self._trunk, RefUpdate(branch, remote_sha, sha))
                on_start(forge.get_checks_url(sha))

            poller.start_attempt(push_try_branch)
            try:
                result = poller.wait_for_result(push_try_branch)
            except InvalidRequestError as error:
                if len(request.members) > 1 and (branch := self._find_workflow_editor(request)):
                    raise SubmissionError(branch, str(error)) from None
                raise
            if poller.summary.verdict is Verdict.NONE:
                self._cleaner.cancel_runs(records[-1])
            return result

    def prepare_landing(self, request: RunRequest) -> None:
        with connect_to_forge(self._trunk, self._config) as forge:
            self._require_landable_heads(forge, request.members)
            updates = self._record_landing(forge, self._prepare_members(forge, request.members))
            try:
                self._move_heads(forge, updates)
                # A protected trunk rejects the push while a pull request's own run is pending.
                poller = CheckPoller(forge, request, Event(), self._timeout)
                poller.wait_while_running(self._config.patience)
            except UnavailableError as error:
                logger.warning("Landing anyway. Pull requests may not show as merged. %s", error)

    def _require_landable_heads(self, forge: Forge, members: Sequence[CandidateMember]) -> None:
        """Raise if trunk accepts only approved heads, and moving one would dismiss its approval."""
        if members and (rule := forge.find_dismissal_rule()) and not rule.can_bypass:
            heads = self._trunk.remote.list_heads()
            for member in members:
                if heads.get(member.branch, member.sha) != member.sha:
                    raise ApprovalDismissalError(member.branch, self._trunk.name, rule)

    def _select_baseline_commit(self, trunk_sha: str) -> str:
        """Return `trunk_sha`, or an empty child commit if its message would make CI skip it."""
        if not find_skip_instruction(self._trunk, trunk_sha):
            return trunk_sha
        identity = ("-c", "user.name=batten", "-c", "user.email=batten@invalid")
        commit = (f"{trunk_sha}^{{tree}}", "-p", trunk_sha, "-m", f"Test {trunk_sha}")
        return self._trunk.git(*identity, "commit-tree", *commit)

    def _find_workflow_editor(self, request: RunRequest) -> str | None:
        """Return a branch in `request` that edits a workflow, the likely cause of a skipped job."""
        base_sha = self._trunk.fetch_tip()
        for member in request.members:
            paths = (":/.github/workflows", ":/.gitea/workflows")
            if self._trunk.git("diff", "--name-only", f"{base_sha}...{member.sha}", "--", *paths):
                return member.branch
        return None

    def _prepare_members(
        self, forge: Forge, members: Sequence[CandidateMember]
    ) -> dict[CandidateMember, PullRequest]:
        """Return the pull request of each of `members` that has one, with its reviews checked."""
        by_branch = find_pull_requests(forge, [member.branch for member in members])
        pull_requests = {}
        for member in members:
            if pull_request := by_branch.get(member.branch):
                prepare_pull_request(forge, pull_request)
                pull_requests[member] = pull_request
            elif member.published or forge.may_require_review():
                raise PullRequestClosedError(member.branch)
        return pull_requests

    def _record_landing(
        self, forge: Forge, pull_requests: Mapping[CandidateMember, PullRequest]
    ) -> dict[RefUpdate, PullRequest]:
        """Record that `pull_requests` are landing. Return the updates that show them as merged."""
        heads, updates = self._trunk.remote.list_heads(), {}
        for member, pull_request in pull_requests.items():
            remote_sha = heads.get(member.branch)
            if remote_sha is None or not can_replace_head(self._trunk, member, remote_sha):
                continue  # It has newer commits, so it stays open.
            earlier = self._cleaner.store.load_record(member.branch)
            original_sha = remote_sha
            if earlier and is_own_push(self._trunk, member.branch, remote_sha):
                original_sha = earlier.original_head_sha or remote_sha
            self._cleaner.store.save_record(
                CleanupRecord(member.branch, member.sha, pull_request.number, None, original_sha)
            )
            needs_move = remote_sha != member.sha and forge.needs_head_on_trunk()
            if needs_move and not find_violated_dismissal_rule(forge, member, remote_sha):
                updates[record_head_update(self._trunk, member, remote_sha)] = pull_request
        return updates

    def _move_heads(self, forge: Forge, updates: Mapping[RefUpdate, PullRequest]) -> None:
        if not updates:
            return
        for pull_request in updates.values():
            if not pull_request.is_draft:  # Otherwise the push would trigger a run.
                forge.set_draft(pull_request, True)
        pushed_shas = {updates[each]: each.new for each in self._push_accepted(list(updates))}
        wait_for_pushes(forge, pushed_shas, Event())

    def _push_accepted(self, updates: list[RefUpdate]) -> list[RefUpdate]:
        """Push and return those of `updates` that the remote accepts. The others land anyway."""
        try:
            self._trunk.remote.push_large_updates(*updates)
        except PushError as error:
            if len(updates) > 1:
                return [pushed for each in updates for pushed in self._push_accepted([each])]
            logger.warning("%s will not show as merged. %s", updates[0].branch, error)
            return []
        return updates
