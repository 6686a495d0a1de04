"""With `share = true`: offering this host's submissions, and reading those of other hosts."""

import os
import re
from collections.abc import Collection
from contextlib import suppress

from msgspec import Struct, field
from msgspec.structs import replace

from batten_invoke.errors import InvalidRequestError
from batten_invoke.git.cli import GitError
from batten_invoke.git.commit_graph import read_commit_graph
from batten_invoke.git.host_records import HostRecordStore
from batten_invoke.git.remote import Heads, is_sha
from batten_invoke.git.trunk import Trunk
from batten_invoke.isolation.environment import SubmitterEnvironment
from batten_invoke.isolation.masking import mask_secrets
from batten_invoke.landing.queue_store import MAX_QUEUED, QueueStore
from batten_invoke.landing.remote_snapshot import PolicyCache, RemoteSnapshot
from batten_invoke.landing.submission import SUBMISSION_ID, Outcome, Submission

_TAIL_LENGTH = 4000
_BRANCH_NAME = r"[^-\x00-\x20\x7f][^\x00-\x20\x7f~^:?*\[\\]{0,255}"


class Offer(Struct, frozen=True):
    submissions: tuple[Submission, ...] = field(name="submissions", default=())
    # Requests only. The lease holder decides them.
    withdrawal_ids: tuple[str, ...] = field(name="withdrawing", default=())
    nonce: str = field(name="nonce", default="")


def create_offer_store(trunk: Trunk) -> HostRecordStore[Offer]:
    return HostRecordStore(trunk.remote, trunk.clone.host, f"queue/{trunk.slug}", Offer)


def is_valid_submission(submission: Submission) -> bool:
    """Return whether another host's `submission` is safe to pass to git and into the lease."""
    shas = filter(None, (submission.published_sha, submission.fork_sha))
    return bool(
        SUBMISSION_ID.fullmatch(submission.id)
        and re.fullmatch(_BRANCH_NAME, submission.branch)
        and all(map(is_sha, (submission.head, *shas)))
    )


def redact_outcome(outcome: Outcome, secrets: Collection[str]) -> Outcome:
    """Return `outcome` for another host: with `secrets` masked, and without a local log's path."""
    failures = tuple(mask_secrets(id, secrets) for id in outcome.failures)
    command = mask_secrets(outcome.rerun_command, secrets)
    # The command quotes or escapes the test ids, which would hide a secret in one from the mask.
    is_command_safe = failures == outcome.failures and len(command) <= _TAIL_LENGTH
    return replace(
        outcome,
        reason=mask_secrets(outcome.reason, secrets),
        failures=tuple(id[:200] for id in failures[:10]),
        notes=tuple(mask_secrets(note, secrets) for note in outcome.notes),
        log=outcome.log if _is_url(outcome.log) else None,
        tail=mask_secrets(outcome.tail, secrets)[-_TAIL_LENGTH:],
        step=mask_secrets(outcome.step, secrets),
        conflicts=outcome.conflicts[:3],
        rerun_command=command if is_command_safe else "",
    )


def localize_outcome(outcome: Outcome, submission: Submission) -> Outcome:
    """Return another host's `outcome` of our `submission`, naming nothing else on this host."""
    return replace(
        outcome,
        branch=submission.branch,
        head=submission.head,
        host=submission.host,
        sha=outcome.sha if outcome.kind == "landed" else submission.head,
        log=outcome.log if _is_url(outcome.log) else None,
        was_decided_remotely=True,
        delivered=False,
    )


class OfferExchange:
    def __init__(self, trunk: Trunk, store: QueueStore, policies: PolicyCache) -> None:
        self._trunk = trunk
        self._store = store
        self._policies = policies
        self._records = create_offer_store(trunk)
        self._published: Offer | None = None
        self._inspected: dict[str, Submission | None] = {}

    def publish_offer(self, heads: Heads, submissions: Collection[Submission]) -> None:
        """Offer `submissions`, unless the published offer already has them and every withdrawal."""
        withdrawal_ids = tuple(self._store.list_withdrawal_requests())
        published = (self._records.branch in heads and self._published) or Offer()
        has_all = {s.id for s in submissions} <= {s.id for s in published.submissions}
        if has_all and set(withdrawal_ids) <= set(published.withdrawal_ids):
            return
        if self._records.branch not in heads:
            heads = {self._records.branch: self._records.publish_record(heads, _create_fence())}
        queued = self._store.mark_offered(submissions)
        offer = Offer(
            tuple(replace(s, commits=(), environment=None) for s in queued), withdrawal_ids
        )
        self._records.publish_record(heads, offer, [submission.head for submission in queued])
        self._published = offer

    def retract_offer(self, heads: Heads) -> None:
        """Remove our offer. That is safe only under the lease, or once all of it is decided."""
        self._records.remove_record(
            heads, _create_fence() if self._store.get_offered_ids() else Offer()
        )
        self._published = None
        self._store.clear_offered_ids()

    def retract_frozen_offer(self, heads: Heads, state_branch: str) -> None:
        """Remove our offer during the freeze that `heads` shows on `state_branch`.

        Its submissions stay in flight unless that freeze has outlasted the removal.
        """
        self._records.remove_record(heads, _create_fence())
        self._published = None
        new_heads = self._trunk.remote.fetch_heads(self._trunk.name)
        if new_heads.get(state_branch) == heads[state_branch]:
            self._store.clear_offered_ids()

    def retract_decided_offer(self, heads: Heads) -> None:
        """Remove our offer if none of it is still queued. `heads` may be stale."""
        offered_ids = self._store.get_offered_ids()
        has_offer = offered_ids or self._records.branch in heads
        if has_offer and not any(map(self._store.is_queued, offered_ids)):
            self.retract_offer(self._trunk.remote.fetch_heads(self._trunk.name))

    def read_offers(self, snapshot: RemoteSnapshot, environment: SubmitterEnvironment) -> Offer:
        """Return the other hosts' submissions that this host can test in `environment`.

        The rest are left for their own hosts, which are waiting for the lease.
        """
        offers = self._records.read_records(snapshot.heads).by_host
        offers.pop(self._trunk.clone.host, None)
        offered = [
            replace(submission, host=host, environment=None)
            for host, offer in offers.items()
            for submission in filter(is_valid_submission, offer.submissions)
            if submission.packages_digest in (None, environment.packages_digest)
        ]
        self._inspected = {
            s.id: self._inspected[s.id]
            if s.id in self._inspected
            else self._inspect_submission(s, snapshot.trunk_sha)
            for s in sorted(offered, key=lambda submission: submission.id)[:MAX_QUEUED]
        }
        accepted = tuple(filter(None, self._inspected.values()))
        return Offer(
            accepted, tuple(s.id for s in accepted if s.id in offers[s.host].withdrawal_ids)
        )

    def _inspect_submission(self, submission: Submission, trunk_sha: str) -> Submission | None:
        """Return `submission` with its commits, or None if it is unreadable or changes the policy.

        A new policy could widen `pass_env`, so only its author's host may run it.
        """
        with suppress(GitError, InvalidRequestError):
            base_sha = self._trunk.git("merge-base", submission.head, trunk_sha)
            if not self._policies.changes_policy(base_sha, submission.head):
                commits = read_commit_graph(self._trunk, submission.head, trunk_sha)
                return replace(submission, commits=tuple(commits))
        return None


def _create_fence() -> Offer:
    """Return an empty offer whose SHA never recurs.

    A push can arrive long after its sender was killed. If it expects a fence, rather than an absent
    or plain empty record, it cannot restore a submission that has since been withdrawn.
    """
    return Offer(nonce=os.urandom(8).hex())


def _is_url(log: str | None) -> bool:
    return bool(log and log.startswith(("https://", "http://")))
