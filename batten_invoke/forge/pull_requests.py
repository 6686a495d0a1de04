"""Find a branch's pull request, check its reviews, and replace its head without losing work."""

from collections.abc import Collection, Mapping
from threading import Event

from msgspec import field

from batten_invoke import serialization
from batten_invoke.errors import UnavailableError
from batten_invoke.events import Journal
from batten_invoke.forge.interface import DismissalRule, Forge, PullRequest
from batten_invoke.forge.transport import schedule_polls
from batten_invoke.gate.runner import CandidateMember, SubmissionError
from batten_invoke.git.remote import PushError, RefUpdate
from batten_invoke.git.trunk import Trunk
from batten_invoke.messages import format_duration


class BranchPushed(serialization.Event, frozen=True, tag="pushed"):
    """We pushed `sha`, which is `submitted_sha` rebased, to `branch`."""

    branch: str = field(name="branch")
    sha: str = field(name="sha")
    submitted_sha: str = field(name="head")


class PullRequestClosedError(SubmissionError):
    def __init__(self, branch: str) -> None:
        super().__init__(branch, f"{branch} no longer has an open pull request. Reopen it.")


class BranchChangedError(SubmissionError):
    def __init__(self, branch: str) -> None:
        super().__init__(
            branch,
            f"{branch} was pushed to after it was submitted, and those commits are intact. "
            "Bring your branch up to date with them.",
        )


class ApprovalDismissalError(SubmissionError):
    """Landing `branch` would need a push that invalidates its approvals under `rule`."""

    def __init__(self, branch: str, trunk_name: str, rule: DismissalRule) -> None:
        super().__init__(
            branch,
            f"{branch} needs a rebase to land, and was left as it is. "
            f"{rule.format_problem(trunk_name)}\n"
            f"For now, rebase it onto {trunk_name}, push it, and get a new approval.\n"
            f"{rule.format_remediation()}",
        )


def find_pull_requests(forge: Forge, branches: Collection[str]) -> dict[str, PullRequest]:
    """Return the open pull request of each of `branches` that has one, preferably into trunk."""
    preferred_last = sorted(
        forge.list_pull_requests(branches, "open"),
        key=lambda each: (each.base.ref == forge.trunk.name, -each.number),
    )
    return {each.branch: each for each in preferred_last}


def find_pull_request(forge: Forge, branch: str) -> PullRequest | None:
    return find_pull_requests(forge, [branch]).get(branch)


def require_pull_request(forge: Forge, branch: str) -> PullRequest:
    if pull_request := find_pull_request(forge, branch):
        return pull_request
    raise PullRequestClosedError(branch)


def refresh_pull_request(forge: Forge, pull_request: PullRequest) -> PullRequest:
    """Return the current state of `pull_request`. Raises PullRequestClosedError."""
    if not (current := forge.get_pull_request(pull_request.number)).is_open:
        raise PullRequestClosedError(pull_request.branch)
    return current


def require_review(forge: Forge, pull_request: PullRequest) -> None:
    if blocker := forge.find_review_blocker(pull_request):
        branch = pull_request.branch
        raise SubmissionError(branch, f"The pull request of {branch} {blocker}: {pull_request.url}")


def prepare_pull_request(forge: Forge, pull_request: PullRequest) -> None:
    """Retarget a stacked `pull_request` to trunk, so that trunk's rules apply, and check them."""
    if pull_request.base.ref != forge.trunk.name:
        forge.update_pull_request(pull_request.number, base=forge.trunk.name)
    require_review(forge, pull_request)


def find_violated_dismissal_rule(
    forge: Forge, member: CandidateMember, remote_sha: str
) -> DismissalRule | None:
    """Return the rule under which pushing `member` over `remote_sha` invalidates approvals."""
    rule = forge.find_dismissal_rule() if remote_sha != member.sha else None
    if rule and rule.allows_disjoint_rebase:
        # Gitea's own test: whether any file differs from both the old head and the merge base.
        trunk = forge.trunk
        trunk.remote.fetch_commits(remote_sha)
        merge_base = trunk.git("merge-base", member.sha, trunk.fetch_tip())
        if not trunk.git("diff", "--name-only", member.sha, remote_sha, merge_base, "--"):
            return None
    return rule


def can_replace_head(trunk: Trunk, member: CandidateMember, remote_sha: str) -> bool:
    """Return whether `remote_sha` has no work that was pushed after `member` was submitted."""
    is_known = remote_sha in (member.published, member.head, member.sha)
    return is_known or is_own_push(trunk, member.branch, remote_sha)


def record_head_update(trunk: Trunk, member: CandidateMember, remote_sha: str) -> RefUpdate:
    """Record the rebased commit of `member` as ours, and return the update that pushes it."""
    _open_journal(trunk).append_event(BranchPushed(member.branch, member.sha, member.head))
    return RefUpdate(member.branch, remote_sha, member.sha)


def push_update(trunk: Trunk, update: RefUpdate) -> None:
    """Push `update`. A push that succeeded but lost its response is no error."""
    try:
        trunk.remote.push_large_updates(update)
    except PushError:
        if trunk.remote.list_heads().get(update.branch) != update.new:
            raise


def is_own_push(trunk: Trunk, branch: str, sha: str) -> bool:
    """Return whether `sha` is a rebased commit that this clone pushed to `branch`."""
    return find_submitted_sha(trunk, branch, sha) != sha


def find_submitted_sha(trunk: Trunk, branch: str, sha: str) -> str:
    """Return the commit that we rebased to create `sha`, or `sha` if it is not ours."""
    events = _open_journal(trunk).decode_events(BranchPushed)
    return next((e.submitted_sha for e in events if (e.branch, e.sha) == (branch, sha)), sha)


def _open_journal(trunk: Trunk) -> Journal:
    return Journal(trunk.clone.state_directory / "pushed.jsonl", limit=256 * 1024)


def wait_for_pushes(forge: Forge, pushed_shas: Mapping[PullRequest, str], stop: Event) -> None:
    """Wait until the forge has processed our push to each pull request in `pushed_shas`."""
    timeout = forge.config.patience
    for pull_request, sha in pushed_shas.items():
        if not any(
            forge.has_processed_push(refresh_pull_request(forge, pull_request), sha)
            for _ in schedule_polls(stop, timeout)
        ):
            raise UnavailableError(
                f"{pull_request.url} does not show {sha[:7]} after {format_duration(timeout)} "
                "(checks.patience)."
            )
    wait_for_event_delivery(forge, stop)


def wait_for_event_delivery(forge: Forge, stop: Event) -> None:
    """Wait briefly: a change shows in the API before it triggers CI or dismisses approvals."""
    stop.wait(forge.config.patience / 60)
