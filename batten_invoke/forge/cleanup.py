"""Revert our changes on the forge. Each is recorded first, so that any later driver can do it."""

from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from logging import getLogger
from pathlib import Path

from msgspec import Struct, field, structs

from batten_invoke.clone import compute_digest
from batten_invoke.config import ChecksConfig
from batten_invoke.errors import (
    BattenError,
    CorruptRecordError,
    UnavailableError,
    UnsupportedFormatError,
)
from batten_invoke.forge.check_status import WorkflowRun, evaluate_checks
from batten_invoke.forge.connection import connect_to_forge
from batten_invoke.forge.interface import Forge
from batten_invoke.forge.pull_requests import is_own_push
from batten_invoke.forge.transport import RequestRejectedError
from batten_invoke.gate.runner import GateRunner, Verdict
from batten_invoke.git.remote import PushError, RefUpdate
from batten_invoke.git.trunk import Trunk
from batten_invoke.serialization import read_record, write_record

logger = getLogger(__name__)

# Shared by all stores, because a driver creates a new runner whenever its policy changes.
_active_paths: set[Path] = set()


class CleanupRecord(Struct, frozen=True):
    """A try branch, or a pull request, that we set to `sha`."""

    branch: str = field(name="branch")
    sha: str = field(name="sha")
    pull_request_number: int | None = field(name="pull", default=None)  # None for a try branch.
    # The runs that `sha` had before we triggered one. None until we do.
    earlier_run_ids: tuple[int, ...] | None = field(name="earlier_runs", default=None)
    # The pull request's own head, if `sha` is its commit in a batch.
    original_head_sha: str | None = field(name="found_at", default=None)
    # Set while we close and reopen the pull request to trigger CI.
    needs_reopening: bool = field(name="needs_reopening", default=False)

    def owns_run(self, run: WorkflowRun) -> bool:
        """Return whether we triggered `run`, which is a run of `sha`."""
        if self.earlier_run_ids is None or run.id in self.earlier_run_ids:
            return False
        event = "pull_request" if self.pull_request_number else "push"
        return (run.branch, run.event) == (self.branch, event)


class CleanupStore:
    """One CleanupRecord for each branch, in `directory`."""

    def __init__(self, directory: Path) -> None:
        self._directory = directory

    def load_record(self, branch: str) -> CleanupRecord | None:
        return self._read_file(self._get_path(branch))

    def save_record(self, record: CleanupRecord) -> None:
        write_record(self._get_path(record.branch), record)

    def delete_record(self, record: CleanupRecord) -> None:
        self._get_path(record.branch).unlink(missing_ok=True)

    @contextmanager
    def mark_active(self, branch: str) -> Iterator[None]:
        """Hide the record of `branch` from `list_inactive_records` while a run uses it."""
        _active_paths.add(self._get_path(branch))
        try:
            yield
        finally:
            _active_paths.discard(self._get_path(branch))

    def list_inactive_records(self) -> list[CleanupRecord]:
        records = []
        for path in sorted(self._directory.glob("*.json")):
            with suppress(UnsupportedFormatError):
                if (record := self._read_file(path)) and path not in _active_paths:
                    records.append(record)
        return records

    def _get_path(self, branch: str) -> Path:
        return self._directory / f"{compute_digest(branch)}.json"

    def _read_file(self, path: Path) -> CleanupRecord | None:
        try:
            return read_record(CleanupRecord, path)
        except CorruptRecordError as error:
            logger.warning("%s A pull request may remain ready, or a try branch undeleted.", error)
            path.unlink(missing_ok=True)
            return None


class ForgeCleaner:
    def __init__(self, trunk: Trunk, config: ChecksConfig) -> None:
        self.store = CleanupStore(trunk.state_directory / "forge")
        self._trunk = trunk
        self._config = config

    def clean_up_records(self, records: list[CleanupRecord]) -> None:
        """Revert or finish `records`. Those that an outage prevents are kept for the next call."""
        if not records:
            return
        try_branches = [record for record in records if record.pull_request_number is None]
        try:
            with connect_to_forge(self._trunk, self._config, retry_timeout=2) as forge:
                heads = self._trunk.remote.list_heads()
                trunk_sha = self._trunk.fetch_tip(heads)
                for record in records:
                    self._clean_up_record(forge, record, trunk_sha, heads.get(record.branch))
            self._delete_branches([each.branch for each in try_branches if each.branch in heads])
            for record in try_branches:
                self.store.delete_record(record)
        except (BattenError, OSError) as error:
            logger.warning("Cannot clean up on the forge yet: %s", error)

    def cancel_runs(self, record: CleanupRecord) -> None:
        """Cancel the runs that `record` owns, with no retry: a missed one only wastes CI time."""
        with (
            suppress(UnavailableError),
            connect_to_forge(self._trunk, self._config, retry_timeout=0) as forge,
        ):
            for run in forge.list_runs(record.sha):
                if record.owns_run(run) and run.conclusion is None:
                    with suppress(RequestRejectedError):  # It has ended, or we may not cancel.
                        forge.cancel_run(run)

    def reopen_pull_request(self, forge: Forge, branch: str) -> None:
        """Reopen the pull request of `branch`, if it was we who closed it."""
        record = self.store.load_record(branch)
        if record and record.needs_reopening and record.pull_request_number:
            try:
                forge.update_pull_request(record.pull_request_number, state="open")
            except RequestRejectedError as error:
                if error.status_code == 401:  # Otherwise it was merged or replaced meanwhile.
                    raise
            self.store.save_record(structs.replace(record, needs_reopening=False))

    def _clean_up_record(
        self, forge: Forge, record: CleanupRecord, trunk_sha: str, remote_sha: str | None
    ) -> None:
        try:
            # After a verdict, the run's other jobs are left to finish, because people read them.
            has_triggered_run = record.earlier_run_ids is not None
            if has_triggered_run and self._fetch_verdict(forge, record.sha) is Verdict.NONE:
                self.cancel_runs(record)
            self._finish_pull_request(forge, record, trunk_sha, remote_sha)
        except RequestRejectedError as error:
            if error.status_code == 401:  # The next driver may have a valid token.
                raise
            logger.warning("Cannot clean up %s: %s", record.branch, error)
        if record.pull_request_number is not None:
            self.store.delete_record(record)

    def _finish_pull_request(
        self, forge: Forge, record: CleanupRecord, trunk_sha: str, remote_sha: str | None
    ) -> None:
        if record.pull_request_number is None:
            return
        self.reopen_pull_request(forge, record.branch)
        pull_request = forge.get_pull_request(record.pull_request_number)
        # The pull request's head lags behind its branch.
        head_sha, original_sha = remote_sha or pull_request.head.sha, record.original_head_sha
        # If our latest push failed, the head is still that of an earlier one.
        is_ours = head_sha == record.sha or is_own_push(self._trunk, record.branch, head_sha)
        is_unchanged = is_ours or head_sha == original_sha
        is_ready = pull_request.is_open and not pull_request.is_draft
        if is_unchanged and self._trunk.git.contains_commit(trunk_sha, record.sha):
            forge.mark_merged(pull_request, record.sha, is_head=head_sha == record.sha)
        elif is_ready and self._fetch_verdict(forge, head_sha) is not Verdict.PASSED:
            forge.set_draft(pull_request, True)
        elif pull_request.is_draft and is_ours and original_sha and original_sha != head_sha:
            # The batch did not land, and the branch must not keep the other members' commits.
            with suppress(PushError):
                self._trunk.remote.push_updates(RefUpdate(record.branch, head_sha, original_sha))

    def _delete_branches(self, branches: list[str]) -> None:
        """Delete `branches` in one push, or singly if a push policy rejects that."""
        remote = self._trunk.remote
        if branches and not remote.delete_branches(*branches):
            remaining = remote.list_heads().keys() & branches  # Raises if it is unreachable.
            for branch in remaining if len(branches) > 1 else ():
                remote.delete_branches(branch)

    def _fetch_verdict(self, forge: Forge, sha: str) -> Verdict:
        required = forge.get_required_checks(self._config)
        return evaluate_checks(forge.fetch_check_report(sha), required).verdict


class ForgeRunner(GateRunner):
    """A gate runner that records its changes on the forge, and reverts those of any driver."""

    def __init__(self, trunk: Trunk, config: ChecksConfig, timeout: float) -> None:
        self._trunk = trunk
        self._config = config
        self._timeout = timeout
        self._cleaner = ForgeCleaner(trunk, config)

    def clean_up_forge(self, queued_branches: Collection[str]) -> None:
        with suppress(OSError):
            records = self._cleaner.store.list_inactive_records()
            self._cleaner.clean_up_records([r for r in records if r.branch not in queued_branches])
