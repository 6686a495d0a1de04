"""The gate runner that tests one branch at a time, with the checks of its own pull request."""

import time
from dataclasses import dataclass, replace
from threading import Event

from msgspec import structs

from batten_invoke.config import LandConfig
from batten_invoke.forge.check_poller import CheckPoller
from batten_invoke.forge.check_status import CheckState, evaluate_checks
from batten_invoke.forge.cleanup import CleanupRecord, ForgeCleaner, ForgeRunner
from batten_invoke.forge.connection import connect_to_forge
from batten_invoke.forge.pull_requests import (
    ApprovalDismissalError,
    BranchChangedError,
    can_replace_head,
    find_violated_dismissal_rule,
    prepare_pull_request,
    push_update,
    record_head_update,
    refresh_pull_request,
    require_pull_request,
    require_review,
    wait_for_event_delivery,
    wait_for_pushes,
)
from batten_invoke.forge.transport import schedule_polls
from batten_invoke.gate.runner import CandidateMember, RunRequest, RunResult, StartCallback, Verdict
from batten_invoke.git.remote import PushError
from batten_invoke.messages import format_duration

_UNTESTED_STATES = (CheckState.MISSING, CheckState.INCONCLUSIVE)


class PullRequestRunner(ForgeRunner):
    def apply_limits(self, land: LandConfig) -> LandConfig:
        return land._replace(batch=1, parallel=1, retries=0)

    def run_gate(self, request: RunRequest, stop: Event, on_start: StartCallback) -> RunResult:
        with connect_to_forge(self._trunk, self._config, stop) as forge:
            poller = CheckPoller(forge, request, stop, self._timeout)
            if not request.members:
                return _read_baseline_result(poller)
            (member,) = request.members
            with self._cleaner.store.mark_active(member.branch):
                self._cleaner.reopen_pull_request(forge, member.branch)
                run = _PullRequestRun(self._cleaner, poller, member, on_start)
                result = run.wait_for_result()
                if stop.is_set():
                    # It stays ready, so that after a restart the push alone triggers CI.
                    self._cleaner.cancel_runs(run.record)
                elif result.verdict is not Verdict.PASSED:
                    # Done now, because the author may push a fix as soon as they see the outcome.
                    self._cleaner.clean_up_records([run.record])
            return self._add_caveats(result, poller) if result.verdict is Verdict.FAILED else result

    def prepare_landing(self, request: RunRequest) -> None:
        with connect_to_forge(self._trunk, self._config) as forge:
            prepare_pull_request(forge, require_pull_request(forge, request.members[-1].branch))

    def delegate_fast_forward(self, request: RunRequest, stop: Event) -> bool:
        if self._config.fast_forward == "push":
            return False
        branch, remote, name = request.members[-1].branch, self._trunk.remote, self._trunk.name
        with connect_to_forge(self._trunk, self._config, stop) as forge:
            pull_request = require_pull_request(forge, branch)
            heads = remote.list_heads()
            # The bot lands whatever the head is when it runs.
            if heads.get(branch) != request.sha:
                raise BranchChangedError(branch)
            trunk_sha = heads.get(name, "")
            if not self._trunk.git.contains_commit(request.sha, trunk_sha):
                return True  # Trunk has moved, which the driver's next fetch detects.
            forge.post_comment(pull_request.number, "/fast-forward")
        timeout = self._config.patience
        polls = schedule_polls(stop, timeout)
        if not (any(remote.list_heads().get(name) != trunk_sha for _ in polls) or stop.is_set()):
            raise PushError(
                f"{name} has not moved in the {format_duration(timeout)} since /fast-forward was "
                f"posted. See the bot's reply at {pull_request.url}"
            )
        return True

    def _add_caveats(self, failure: RunResult, poller: CheckPoller) -> RunResult:
        """Note in `failure` where its evidence is weaker than a new run on a passing trunk."""
        reason, name = failure.reason, self._trunk.name
        if not poller.attempt_count:
            reason += " (in a run that landing did not start: rerun it there, or add a commit)"
        trunk_report = poller.forge.fetch_check_report(self._trunk.fetch_tip())
        if evaluate_checks(trunk_report, poller.required).state in _UNTESTED_STATES:
            reason += f" (CI has not tested {name} itself, which is assumed to pass)"
        return replace(failure, reason=reason)


@dataclass
class _PullRequestRun:
    """Obtains the verdict of one rebased commit: pushes it, marks it ready, and waits."""

    cleaner: ForgeCleaner
    poller: CheckPoller
    member: CandidateMember
    on_start: StartCallback

    def __post_init__(self) -> None:
        self.forge = self.poller.forge
        self.pull_request = require_pull_request(self.forge, self.member.branch)
        self.record = CleanupRecord(self.member.branch, self.member.sha, self.pull_request.number)

    def wait_for_result(self) -> RunResult:
        forge, member, poller = self.forge, self.member, self.poller
        remote_sha = self._fetch_remote_sha()
        if remote_sha is None or not can_replace_head(forge.trunk, member, remote_sha):
            raise BranchChangedError(member.branch)
        if rule := find_violated_dismissal_rule(forge, member, remote_sha):
            raise ApprovalDismissalError(member.branch, forge.trunk.name, rule)
        prepare_pull_request(forge, self.pull_request)
        self._adopt_earlier_record()
        if remote_sha != member.sha:
            self._push_member(remote_sha)
        if self.pull_request.is_draft:
            self._wait_for_draft_checks()
            if poller.summary.verdict is Verdict.NONE and not poller.stop.is_set():
                poller.start_attempt(self._mark_ready)
        return poller.wait_for_result(self._mark_ready)

    def _adopt_earlier_record(self) -> None:
        """Continue from before a restart or a crash: the run of that time may be in progress."""
        earlier = self.cleaner.store.load_record(self.member.branch)
        if earlier and structs.replace(earlier, earlier_run_ids=None) == self.record:
            self.record = earlier
        elif earlier:
            self.cleaner.cancel_runs(earlier)
        self.cleaner.store.save_record(self.record)

    def _push_member(self, remote_sha: str) -> None:
        self._claim_new_runs()
        trunk = self.forge.trunk
        push_update(trunk, record_head_update(trunk, self.member, remote_sha))
        if not self.pull_request.is_draft:
            # The push was the trigger.
            self.poller.start_attempt(lambda: self.on_start(self.pull_request.url))
        # Marking it ready any sooner would trigger a run on its old head.
        wait_for_pushes(self.forge, {self.pull_request: self.member.sha}, self.poller.stop)
        require_review(self.forge, self.pull_request)

    def _wait_for_draft_checks(self) -> None:
        """Let a run for the draft finish, so that its skipped jobs cannot mask the real ones."""
        poller = self.poller
        poller.wait_until(
            lambda: all(check.conclusion for check in poller.report.filter_checks(poller.required)),
            self.forge.config.patience,
        )

    def _mark_ready(self) -> None:
        forge, poller = self.forge, self.poller
        pull_request = refresh_pull_request(forge, self.pull_request)
        if self._fetch_remote_sha() != self.member.sha:
            raise BranchChangedError(self.member.branch)
        self._claim_new_runs()
        if not pull_request.is_draft:
            forge.set_draft(pull_request, True)
            wait_for_event_delivery(forge, poller.stop)
            self._wait_for_draft_checks()
        forge.set_draft(pull_request, False)
        self.on_start(pull_request.url)
        if not (forge.has_ready_event or self._has_triggered_run()):
            poller.fetch_summary()
            # `reopened` is a default trigger everywhere, and needs no new commit.
            self.cleaner.store.save_record(structs.replace(self.record, needs_reopening=True))
            forge.update_pull_request(pull_request.number, state="closed")
            self.cleaner.reopen_pull_request(forge, self.member.branch)

    def _has_triggered_run(self) -> bool:
        """Return whether a required check that `poller` has not seen starts and is not skipped."""
        forge, poller = self.forge, self.poller
        start_deadline = time.monotonic() + forge.config.patience / 20
        for _ in schedule_polls(poller.stop, forge.config.patience):
            created = forge.fetch_check_report(poller.sha) - poller.report
            conclusions = {check.conclusion for check in created.filter_checks(poller.required)}
            # A pending check may be the draft's, delivered late, so its conclusion is awaited.
            if None not in conclusions and (conclusions or time.monotonic() >= start_deadline):
                return bool(conclusions - {"skipped"})
        return True

    def _claim_new_runs(self) -> None:
        """Record the runs that exist now, so that only later ones count as ours to cancel."""
        if self.record.earlier_run_ids is None:
            run_ids = tuple(run.id for run in self.poller.report.runs)
            self.record = structs.replace(self.record, earlier_run_ids=run_ids)
            self.cleaner.store.save_record(self.record)

    def _fetch_remote_sha(self) -> str | None:
        return self.forge.trunk.remote.list_heads().get(self.member.branch)


def _read_baseline_result(poller: CheckPoller) -> RunResult:
    """Return the verdict of trunk's existing checks: no pull request can trigger a run there."""
    poller.wait_while_running(poller.timeout)
    is_untested = poller.summary.state in _UNTESTED_STATES
    return RunResult(Verdict.PASSED) if is_untested else poller.build_result()
