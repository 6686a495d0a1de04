"""This host's submissions and outcomes for one trunk, in files that survive a kill at any point.

A submission's file never changes. Its outcome is written first and the submission is removed
second, so an id that has both is decided.
"""

import os
import time
from collections.abc import Collection, Iterable
from contextlib import AbstractContextManager
from pathlib import Path

from msgspec import Struct, field
from msgspec.structs import replace

from batten_invoke.clone import compute_digest
from batten_invoke.errors import CorruptRecordError, InvalidRequestError
from batten_invoke.events import Journal
from batten_invoke.git.trunk import Trunk
from batten_invoke.landing.journal_events import OutcomeRecorded
from batten_invoke.landing.submission import (
    SUBMISSION_ID,
    Outcome,
    Submission,
    build_dependent_outcomes,
)
from batten_invoke.serialization import RecordT, create_mutex, read_record, write_record

MAX_QUEUED = 1000
MAX_OUTCOMES = 1000
_QUEUE, _OUTCOMES, _WITHDRAWALS = "queue", "outcomes", "withdrawals"


class PendingPush(Struct, frozen=True):
    """A push of trunk that may be in progress, with the outcomes that it makes true."""

    base_sha: str = field(name="base")
    sha: str = field(name="sha")
    outcomes: tuple[Outcome, ...] = field(name="outcomes")


class OfferedIds(Struct, frozen=True):
    """The submissions that another host may be landing."""

    ids: tuple[str, ...] = field(name="ids")


class QueueStore:
    def __init__(self, trunk: Trunk) -> None:
        self.problems: dict[Path, str] = {}  # The corrupt records that were skipped.
        self._trunk = trunk
        self._directory = trunk.state_directory
        self._pending_push_path = self._directory / "intent.json"
        self._offered_ids_path = self._directory / "shared.json"
        self._journal = Journal.in_directory(trunk.clone.data_directory)
        self._cache: dict[str, Submission] = {}

    # Submissions

    def generate_id(self, branch: str) -> str:
        """Return an id that sorts after every stored one, even if the clock was set back."""
        last_id = max([*self._list_ids(_QUEUE), *self._list_ids(_OUTCOMES)], default="0")
        timestamp = max(time.time_ns(), int(last_id[:16], 16) + 1)
        return f"{timestamp:016x}{os.urandom(2).hex()}-{compute_digest(branch)}"

    def list_submissions(self) -> list[Submission]:
        """Return the queued submissions, in order of arrival."""
        ids, decided_names = self._list_ids(_QUEUE), set(self._list_names(_OUTCOMES))
        undecided_ids = (id for id in ids if f"{id}.json" not in decided_names)
        queued_ids = [id for id in undecided_ids if id in self._cache or self.is_queued(id)]
        self._cache = {id: self._cache[id] for id in queued_ids}
        return list(self._cache.values())

    def list_recent_submissions(self, max_count: int) -> list[Submission]:
        return [self._cache[id] for id in self._list_ids(_QUEUE)[-max_count:] if self.is_queued(id)]

    def is_queued(self, id: str) -> bool:
        if self._get_path(_OUTCOMES, id).exists():
            return False
        if id not in self._cache and (
            found := self._read_record(Submission, self._get_path(_QUEUE, id))
        ):
            self._cache[id] = found
        return id in self._cache

    def find_equivalent_submission(self, requested: Submission) -> Submission | None:
        """Return the queued submission that already does all that `requested` asks for."""
        withdrawn_ids = self.list_withdrawal_requests()
        queued = self._list_branch_submissions(requested.branch)
        return next(
            (s for s in queued if s.satisfies_request(requested) and s.id not in withdrawn_ids),
            None,
        )

    def add_submission(self, submission: Submission) -> Submission:
        """Queue `submission` in place of its branch's earlier one, or return an equivalent one."""
        with self._lock_store():
            if equivalent := self.find_equivalent_submission(submission):
                return equivalent
            if len(self._list_ids(_QUEUE)) >= MAX_QUEUED:
                raise InvalidRequestError(
                    f"The queue is at its limit of {MAX_QUEUED} submissions. Let some land first.",
                    code="queue-full",
                )
            superseded = self._list_branch_submissions(submission.branch)
            pin_commit(self._trunk, submission.id, submission.head)
            # It is written first, so that a branch stacked on the same head keeps its parent.
            write_record(self._get_path(_QUEUE, submission.id), submission)
            self._withdraw_submissions(superseded, "superseded", f" by {submission.head[:7]}")
            return submission

    # Withdrawals

    def request_withdrawal(self, branch: str, id: str | None = None) -> Submission | None:
        """Withdraw the submissions of `branch`, or only its submission `id`, and return the last.

        For one that is in flight, this only stores a request. The outcome tells which happened.
        """
        with self._lock_store():
            queued = [s for s in self._list_branch_submissions(branch) if id in (None, s.id)]
            self._withdraw_submissions(queued, "withdrawn")
            return queued[-1] if queued else None

    def list_withdrawal_requests(self) -> list[str]:
        return self._list_ids(_WITHDRAWALS)

    def grant_withdrawals(self) -> None:
        """Grant the stored requests whose submissions are no longer in flight."""
        if ids := self.list_withdrawal_requests():
            with self._lock_store():
                grantable_ids = set(ids) - self.get_in_flight_ids()
                paths = [self._get_path(_WITHDRAWALS, id) for id in sorted(grantable_ids)]
                self._write_outcomes(filter(None, (self._read_record(Outcome, p) for p in paths)))

    # Outcomes

    def get_outcome(self, id: str) -> Outcome | None:
        return self._read_record(Outcome, self._get_path(_OUTCOMES, id))

    def list_outcomes(self, max_count: int, branch: str | None = None) -> list[Outcome]:
        """Return the outcomes of the last `max_count` submissions, oldest first."""
        ids = self._list_ids(_OUTCOMES, compute_digest(branch) if branch else "")[-max_count:]
        return list(filter(None, map(self.get_outcome, ids)))

    def find_outcome(self, branch: str, head: str | None) -> Outcome | None:
        """Return the last outcome of `branch`, if it concerns the commit `head`."""
        for outcome in self.list_outcomes(1, branch):
            if head == outcome.head or (outcome.was_rebased and head == outcome.sha):
                return outcome
        return None

    def record_outcomes(self, outcomes: Iterable[Outcome]) -> list[Outcome]:
        """Store `outcomes` and those of their dependents. Return the ones that were still open."""
        with self._lock_store():
            return self._write_outcomes(outcomes)

    def mark_delivered(self, outcome: Outcome) -> None:
        write_record(self._get_path(_OUTCOMES, outcome.id), replace(outcome, delivered=True))

    def append_outcome_event(self, submission: Submission, outcome: Outcome) -> None:
        event = OutcomeRecorded(
            trunk=self._trunk.name,
            branch=outcome.branch,
            kind=outcome.kind,
            was_already_on_trunk=outcome.was_already_on_trunk,
            was_decided_remotely=outcome.was_decided_remotely,
            queued_seconds=round(max(0, time.time() - submission.submission_time), 3),
            run_seconds=round(outcome.run_seconds, 3),
            submission_id=outcome.id,
            code=outcome.code,
            log=outcome.log,
        )
        self._journal.append_event(event)

    # Submissions in flight, which the remote may decide and a client therefore cannot withdraw

    def get_in_flight_ids(self) -> set[str]:
        pending_push = self.get_pending_push()
        return self.get_offered_ids() | {
            o.id for o in (pending_push.outcomes if pending_push else ())
        }

    def begin_push(self, pending_push: PendingPush) -> bool:
        """Store `pending_push`. Return False instead if one of its submissions was withdrawn."""
        with self._lock_store():
            ids = {o.id for o in pending_push.outcomes if o.host == self._trunk.clone.host}
            if not all(map(self.is_queued, ids)) or ids.intersection(
                self.list_withdrawal_requests()
            ):
                return False
            write_record(self._pending_push_path, pending_push)
            return True

    def get_pending_push(self) -> PendingPush | None:
        return self._read_record(PendingPush, self._pending_push_path)

    def clear_pending_push(self) -> None:
        self._pending_push_path.unlink(missing_ok=True)

    def mark_offered(self, submissions: Iterable[Submission]) -> list[Submission]:
        """Mark those of `submissions` that are still queued as offered, and return them."""
        with self._lock_store():
            queued = [submission for submission in submissions if self.is_queued(submission.id)]
            write_record(self._offered_ids_path, OfferedIds(tuple(s.id for s in queued)))
            return queued

    def get_offered_ids(self) -> set[str]:
        offered = self._read_record(OfferedIds, self._offered_ids_path)
        return set(offered.ids if offered else ())

    def clear_offered_ids(self) -> None:
        self._offered_ids_path.unlink(missing_ok=True)

    def prune_records(self) -> None:
        """Remove old outcomes, and the files and refs of decided or corrupt submissions."""
        with self._lock_store():
            queued_ids = {submission.id for submission in self.list_submissions()}
            for kind in (_QUEUE, _WITHDRAWALS):
                for id in set(self._list_ids(kind)) - queued_ids:
                    self._get_path(kind, id).unlink()
            for id in self._list_ids(_OUTCOMES)[:-MAX_OUTCOMES]:
                self._get_path(_OUTCOMES, id).unlink()
            _delete_pins(self._trunk, queued_ids)

    def _withdraw_submissions(
        self, queued: Iterable[Submission], code: str, detail: str = ""
    ) -> None:
        outcomes = [
            submission.create_outcome(
                "withdrawn", f"{submission.branch} was {code}{detail}.", code=code
            )
            for submission in queued
        ]
        self._write_outcomes(self._defer_in_flight(outcomes))

    def _defer_in_flight(self, outcomes: Collection[Outcome]) -> list[Outcome]:
        """Store each in-flight one of `outcomes` as a withdrawal request, and return the rest."""
        in_flight_ids = self.get_in_flight_ids() if outcomes else set()
        for outcome in outcomes:
            if outcome.id in in_flight_ids:
                write_record(self._get_path(_WITHDRAWALS, outcome.id), outcome)
        return [outcome for outcome in outcomes if outcome.id not in in_flight_ids]

    def _write_outcomes(self, outcomes: Iterable[Outcome]) -> list[Outcome]:
        outcomes = [outcome for outcome in outcomes if self.is_queued(outcome.id)]
        if any(outcome.kind != "landed" for outcome in outcomes):
            # Dependents go first: one that a crash left queued would land its parent's commits.
            dependents = build_dependent_outcomes(self.list_submissions(), outcomes)
            outcomes = self._defer_in_flight(dependents) + outcomes
        for outcome in outcomes:
            stamped = replace(outcome, decision_time=time.time())
            write_record(self._get_path(_OUTCOMES, outcome.id), stamped)
            self._get_path(_QUEUE, outcome.id).unlink()
            self._get_path(_WITHDRAWALS, outcome.id).unlink(missing_ok=True)
            self.append_outcome_event(self._cache[outcome.id], outcome)
        return outcomes

    def _list_branch_submissions(self, branch: str) -> list[Submission]:
        ids = self._list_ids(_QUEUE, compute_digest(branch))
        return [self._cache[id] for id in ids if self.is_queued(id)]

    def _read_record(self, record_type: type[RecordT], path: Path) -> RecordT | None:
        try:
            return read_record(record_type, path)
        except CorruptRecordError as error:
            self.problems[path] = f"{error} It is ignored."
            return None

    def _list_ids(self, kind: str, suffix: str = "") -> list[str]:
        names, ending = self._list_names(kind), f"{suffix}.json"
        matching = (name for name in names if name.endswith(ending) and SUBMISSION_ID.match(name))
        return sorted(name.removesuffix(".json") for name in matching)

    def _list_names(self, kind: str) -> list[str]:
        try:
            return os.listdir(self._directory / kind)
        except FileNotFoundError:
            return []

    def _get_path(self, kind: str, id: str) -> Path:
        return self._directory / kind / f"{id}.json"

    def _lock_store(self) -> AbstractContextManager[object]:
        return create_mutex(self._directory / "inbox.lock")


def pin_commit(trunk: Trunk, submission_id: str, sha: str) -> None:
    """Protect `sha` from `git gc` for as long as `submission_id` is queued."""
    trunk.git("update-ref", f"{get_pin_prefix(trunk)}{submission_id}.{sha}", sha)


def _delete_pins(trunk: Trunk, queued_ids: Collection[str]) -> None:
    prefix = get_pin_prefix(trunk)
    refs = trunk.git("for-each-ref", "--format=%(refname)", prefix).split()
    if unused := [r for r in refs if r.removeprefix(prefix).partition(".")[0] not in queued_ids]:
        commands = "".join(f"delete {ref}\n" for ref in unused)
        trunk.git.run_command("update-ref", "--stdin", stdin=commands)


def get_pin_prefix(trunk: Trunk) -> str:
    return f"refs/batten/{compute_digest(str(trunk.state_directory))}/"
