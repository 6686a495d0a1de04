"""Freezing and unfreezing a trunk.

The freeze is part of the shared state, which every acquisition and every landing push replaces
with a compare-and-swap. To write it, a host preempts the lease, and so fences off its holder.
"""

import random
import time
from contextlib import suppress

from msgspec.structs import replace

from batten_invoke.config import LockConfig
from batten_invoke.errors import UnavailableError
from batten_invoke.git.remote import PushError
from batten_invoke.git.trunk import Trunk
from batten_invoke.landing.shared_state import SharedStateRef
from batten_invoke.lease.arbitration import FREEZE_OWNER, extend_expiry, get_served_ticket
from batten_invoke.lease.held_lease import HeldLease, LeaseLostError
from batten_invoke.lease.lease_status import Freeze
from batten_invoke.lease.refs import LeaseChangedError, LeaseRef, LeaseVersion
from batten_invoke.lease.wire_format import RELEASED, LeaseRecord

_MAX_ATTEMPTS = 20
_MAX_REJECTIONS = 3


def write_freeze(trunk: Trunk, freeze: Freeze | None, timing: LockConfig) -> None:
    """Store `freeze` for `trunk`, or unfreeze it if that is None."""
    ref, shared_state, rejection_count = LeaseRef(trunk), SharedStateRef(trunk), 0
    for attempt in range(_MAX_ATTEMPTS):
        time.sleep(random.uniform(0, attempt / 10))
        heads = trunk.remote.fetch_heads(trunk.name)
        shared_state.load_state(heads)
        if shared_state.state.freeze == freeze:
            return
        update = shared_state.prepare_state(replace(shared_state.state, freeze=freeze))
        try:
            with (
                suppress(LeaseChangedError, LeaseLostError),
                _preempt_lease(ref, ref.read_version(heads, for_write=True), timing) as lease,
            ):
                lease.push_fenced(update, release=True)
                return
        except PushError:
            # A competing push that is still in progress is indistinguishable from a rejection.
            rejection_count += 1
            if rejection_count == _MAX_REJECTIONS:
                raise
    raise UnavailableError(
        f"The lease of {trunk.name} changed during {_MAX_ATTEMPTS} attempts. Try again.",
        code="lease-lost",
    )


def _preempt_lease(ref: LeaseRef, current: LeaseVersion, timing: LockConfig) -> HeldLease:
    """Replace `current`, whoever holds it, leaving the queue's order as it is."""
    now, served = time.time(), str(get_served_ticket(current.lease))
    record = LeaseRecord(ref.trunk.clone.host, RELEASED, "", FREEZE_OWNER, int(now), served)
    version = ref.create_version(current, extend_expiry(record, now, timing))
    ref.swap_version(current, version)
    return HeldLease(ref, version, timing)
