"""Moving trunk to a passed candidate, with a push that the lease fences."""

from dataclasses import dataclass
from threading import Event

from msgspec import Struct

from batten_invoke.errors import UnavailableError
from batten_invoke.gate.runner import GateRunner, RunRequest
from batten_invoke.git.fast_forward import BranchUpdater, UpdateBlockedError
from batten_invoke.git.host_records import HostRecordStore
from batten_invoke.git.remote import PushError, PushTimeoutError, RefUpdate
from batten_invoke.git.trunk import Trunk
from batten_invoke.landing.driver.state_writer import SharedStateWriter
from batten_invoke.landing.queue_store import PendingPush, QueueStore
from batten_invoke.lease.held_lease import HeldLease


class UploadRecord(Struct, frozen=True):
    """An empty record, published only to upload its parent commits."""


def create_upload_store(trunk: Trunk) -> HostRecordStore[UploadRecord]:
    return HostRecordStore(trunk.remote, trunk.clone.host, f"upload/{trunk.slug}", UploadRecord)


@dataclass
class TrunkUpdater:
    trunk: Trunk
    lease: HeldLease
    lease_lost: Event
    store: QueueStore
    writer: SharedStateWriter

    def push_trunk(
        self, runner: GateRunner, request: RunRequest, push: PendingPush, *, has_more_runs: bool
    ) -> bool:
        """Move trunk to the passed `request`. Return False if a withdrawal came first.

        Without `has_more_runs`, the same push releases the lease.
        Raises PushError, or SubmissionError if `runner` vetoes a submission.
        """
        if not self.trunk.git.contains_commit(request.sha, push.base_sha):
            raise UnavailableError(f"{request.name} is not a fast-forward of {self.trunk.name}.")
        if not self.store.begin_push(push):
            return False
        runner.prepare_landing(request)
        checks = request.policies[0].checks
        if checks and checks.fast_forward == "comment":
            self.lease.push_fenced()  # The bot is not fenced, so the lease is checked last here.
        if runner.delegate_fast_forward(request, self.lease_lost):
            # Only the next snapshot tells whether the bot acted.
            raise PushError(f"The bot did not fast-forward {self.trunk.name}.")
        if self.trunk.is_local:
            self._update_trunk_worktree(push)
        state_update = self.writer.prepare_update(push.outcomes, has_more_runs=has_more_runs)
        self._push_updates(
            RefUpdate(self.trunk.name, push.base_sha, push.sha),
            state_update,
            release=not has_more_runs,
        )
        self.writer.confirm_update(state_update)
        return True

    def _update_trunk_worktree(self, push: PendingPush) -> None:
        name = self.trunk.name
        if self.trunk.get_tracking_sha() != push.base_sha:
            raise PushError(f"{name} has moved.")
        try:
            BranchUpdater(self.trunk).update_worktree(name, push.base_sha, push.sha)
        except UpdateBlockedError as error:
            raise PushError(
                f"{name} is checked out, and {error}.", code="worktree-blocked"
            ) from None

    def _push_updates(
        self, trunk_update: RefUpdate, state_update: RefUpdate, *, release: bool
    ) -> None:
        timing = self.lease.timing
        try:
            # No heartbeat can be pushed meanwhile, so this must end well before the lease expires.
            timeout = (timing.ttl - timing.heartbeat) / 2
            self.lease.push_fenced(trunk_update, state_update, timeout=timeout, release=release)
        except PushTimeoutError:
            # Upload the commits separately, with heartbeats running. The fenced push is then small.
            remote, uploads = self.trunk.remote, create_upload_store(self.trunk)
            try:
                heads = remote.fetch_heads(self.trunk.name)
                uploads.publish_record(heads, UploadRecord(), [trunk_update.new])
                self.lease.push_fenced(trunk_update, state_update)
            finally:
                remote.delete_branches(uploads.branch)
