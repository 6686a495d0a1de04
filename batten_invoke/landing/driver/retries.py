"""Whether, and when, the driver retries after a transient error. Pure."""

from dataclasses import dataclass

from batten_invoke.config import Config
from batten_invoke.errors import BattenError
from batten_invoke.git.remote import PushUnconfirmedError
from batten_invoke.lease.held_lease import LeaseLostError

_MAX_UNCONFIRMED_PUSHES = 2
_MIN_DELAY, _MAX_DELAY = 0.2, 5.0
# A remote that has never answered is as likely to be misconfigured as to be down.
_FIRST_CONTACT_TIMEOUT = 15


@dataclass
class RetryPolicy:
    """The consecutive failures since trunk last moved."""

    _trunk_sha: str = ""
    _finished_run_count: int = 0
    _lease_loss_count: int = 0
    _unconfirmed_push_count: int = 0
    _outage_start: float | None = None

    def record_failure(
        self,
        error: BattenError,
        trunk_sha: str,
        finished_run_count: int,
        policy: Config,
        now: float,
    ) -> float | None:
        """Return the seconds to wait before retrying after `error`, or None to give up.

        `trunk_sha` is empty if the remote has never been reached.
        """
        if isinstance(error, LeaseLostError):
            self._lease_loss_count += 1
            return 0 if self._lease_loss_count <= policy.land.max_laps else None
        if error.code == "remote-authentication":
            return None
        if trunk_sha != self._trunk_sha:
            self._trunk_sha, self._unconfirmed_push_count, self._outage_start = trunk_sha, 0, None
        if finished_run_count != self._finished_run_count:  # The outage had ended.
            self._finished_run_count, self._outage_start = finished_run_count, None
        if isinstance(error, PushUnconfirmedError):
            self._unconfirmed_push_count += 1
            return _MIN_DELAY if self._unconfirmed_push_count <= _MAX_UNCONFIRMED_PUSHES else None
        self._outage_start = now if self._outage_start is None else self._outage_start
        elapsed = now - self._outage_start
        timeout = policy.lock.ttl if trunk_sha else min(policy.lock.ttl, _FIRST_CONTACT_TIMEOUT)
        if elapsed >= timeout:
            return None
        return min(max(elapsed / 2, _MIN_DELAY), _MAX_DELAY)
