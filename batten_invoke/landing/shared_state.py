"""The state of one trunk that all hosts share, at `batten-state/<trunk>`."""

import time
from collections.abc import Collection
from typing import Annotated

from msgspec import Meta, Struct, field
from msgspec.structs import replace

from batten_invoke.errors import CorruptRecordError
from batten_invoke.git.remote import Heads, RefUpdate
from batten_invoke.git.trunk import Trunk
from batten_invoke.landing.submission import Outcome
from batten_invoke.lease.lease_status import Freeze
from batten_invoke.serialization import FORMAT, MAX_RECORD_BYTES, decode_record, encode_record

MAX_RECENT_OUTCOMES = 50
RUN_NUMBER_BLOCK = 16  # How many run numbers a lease holder reserves at a time.
# A release that ignores `SharedState.freeze` refuses this format, and so lands nothing.
_FROZEN_FORMAT = 2


class SharedState(Struct, frozen=True):
    # Every lower number is used or reserved.
    next_run_number: Annotated[int, Meta(ge=1, le=2**53)] = field(name="next_checkout", default=1)
    landed: int = field(name="landed", default=0)
    blamed: int = field(name="blamed", default=0)
    outcomes: tuple[Outcome, ...] = field(name="outcomes", default=())
    freeze: Freeze | None = field(name="freeze", default=None)


def append_outcomes(
    state: SharedState, outcomes: Collection[Outcome], awaited_ids: Collection[str]
) -> SharedState:
    """Return `state` with `outcomes` added.

    Details can quote a gate's output, so only the outcomes in `awaited_ids`, whose authors are on
    other hosts, keep them. Those also stay beyond MAX_RECENT_OUTCOMES.
    """
    known_ids = {outcome.id for outcome in state.outcomes}
    added = [outcome for outcome in outcomes if outcome.id not in known_ids]
    combined = [*state.outcomes, *added]
    kept = [o for o in combined[:-MAX_RECENT_OUTCOMES] if o.id in awaited_ids]
    kept += [
        o if o.id in awaited_ids else _strip_details(o) for o in combined[-MAX_RECENT_OUTCOMES:]
    ]
    state = replace(
        state,
        landed=state.landed + sum(outcome.kind == "landed" for outcome in added),
        blamed=state.blamed + sum(outcome.kind == "blamed" for outcome in added),
        outcomes=tuple(kept),
    )
    if len(encode_record(state)) > MAX_RECORD_BYTES * 0.9:
        state = replace(state, outcomes=tuple(map(_strip_details, kept[-1500:])))
    return state


def _strip_details(outcome: Outcome) -> Outcome:
    reason = f"{outcome.branch}: {outcome.kind}."
    outcome = replace(outcome, conflicts=(), resolved={})
    return replace(
        outcome, reason=reason, log=None, failures=(), tail="", notes=(), step="", rerun_command=""
    )


class SharedStateRef:
    """The branch that stores the SharedState. Only the lease holder may push it."""

    def __init__(self, trunk: Trunk) -> None:
        self.branch = f"batten-state/{trunk.slug}"
        self.state = SharedState()
        self.problem: str | None = None
        self._remote = trunk.remote
        self._sha: str | None = None
        self._prepared: dict[str, SharedState] = {}

    def load_state(self, heads: Heads) -> None:
        sha = heads.get(self.branch)
        if sha != self._sha:
            self.state = (
                (self._prepared.get(sha) or self._read_state(sha)) if sha else SharedState()
            )
            self._sha = sha

    def prepare_update(
        self,
        next_run_number: int,
        outcomes: Collection[Outcome] = (),
        awaited_ids: Collection[str] = (),
    ) -> RefUpdate:
        """Return the update that stores these values. After pushing it, call `confirm_update`."""
        state = replace(self.state, next_run_number=next_run_number)
        if outcomes:
            stamped = [replace(outcome, decision_time=time.time()) for outcome in outcomes]
            state = append_outcomes(state, stamped, awaited_ids)
        return self.prepare_state(state)

    def prepare_state(self, state: SharedState) -> RefUpdate:
        """Like `prepare_update`, given the whole `state`."""
        text = encode_record(state, _FROZEN_FORMAT if state.freeze else FORMAT)
        sha = self._remote.create_commit(text)
        self._prepared = {sha: state}
        return RefUpdate(self.branch, self._sha, sha)

    def confirm_update(self, update: RefUpdate) -> None:
        self.load_state({self.branch: update.new})

    def _read_state(self, sha: str) -> SharedState:
        message = self._remote.read_messages([sha])[sha]
        try:
            state = decode_record(SharedState, message, self.branch, _FROZEN_FORMAT)
        except CorruptRecordError as error:
            self.problem = f"{error} Landing replaces it, and only its history is lost."
            # The used run numbers are lost with it, but the epoch time is far beyond them.
            return SharedState(next_run_number=int(time.time()))
        return replace(state, freeze=state.freeze and state.freeze.truncate_fields())
