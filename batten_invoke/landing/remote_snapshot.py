"""The remote at one moment: trunk's SHA, its policy, and the state that all hosts share."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field, replace

from batten_invoke.config import CONFIG_FILENAME, Config
from batten_invoke.errors import InvalidRequestError
from batten_invoke.git.remote import Heads
from batten_invoke.git.trunk import Trunk
from batten_invoke.landing.shared_state import SharedStateRef


@dataclass(frozen=True)
class RemoteSnapshot:
    heads: Heads = field(default_factory=dict)
    trunk_sha: str = ""  # Empty until the remote has been reached.
    policy: Config = field(default_factory=Config)  # The defaults if trunk has no valid policy.
    fetch_time: float = float("-inf")  # Monotonic.


class PolicyCache:
    """The policy of each commit, parsed once per version of the file."""

    def __init__(self, trunk: Trunk) -> None:
        self._trunk = trunk
        self._blob_ids: dict[str, str] = {}
        self._policies: dict[str, Config | None] = {"": None}

    def get_policy(self, sha: str, label: str = "") -> Config | None:
        """Return the policy in commit `sha`, if any. Raises InvalidRequestError, naming `label`."""
        blob_id = self.get_blob_id(sha)
        if blob_id not in self._policies:
            self._policies[blob_id] = self._trunk.read_policy(sha, label)
        return self._policies[blob_id]

    def get_policy_or_defaults(self, sha: str) -> Config:
        with suppress(InvalidRequestError):
            return self.get_policy(sha) or Config()
        return Config()

    def changes_policy(self, base_sha: str, sha: str) -> bool:
        """Return whether `sha` lands by other rules than `base_sha`. Comments do not count."""
        if self.get_blob_id(base_sha) == self.get_blob_id(sha):
            return False
        try:
            old, new = self.get_policy(base_sha), self.get_policy(sha)
        except InvalidRequestError:
            return True
        return not (old and new and old == new._replace(queue=old.queue, mutant=old.mutant))

    def get_blob_id(self, sha: str) -> str:
        """Return the id of the config file in commit `sha`, or "" if it has none."""
        if sha not in self._blob_ids:
            self._blob_ids[sha] = self._trunk.git.resolve_object(f"{sha}:{CONFIG_FILENAME}") or ""
        return self._blob_ids[sha]


def fetch_remote_snapshot(trunk: Trunk, policies: PolicyCache) -> RemoteSnapshot:
    """Return a snapshot with no `fetch_time`. This changes no ref of the clone."""
    heads = trunk.remote.fetch_heads(trunk.name)
    sha = heads.get(trunk.name) or trunk.fetch_tip(heads)  # That raises if trunk is missing.
    return RemoteSnapshot(heads, sha, policies.get_policy_or_defaults(sha))


class RemoteReader:
    """Fetches snapshots, and holds the latest one."""

    def __init__(
        self,
        trunk: Trunk,
        policies: PolicyCache,
        shared_state: SharedStateRef,
        clock: Callable[[], float],
    ) -> None:
        self._clock = clock
        self.snapshot = RemoteSnapshot()
        self._trunk = trunk
        self._policies = policies
        self._shared_state = shared_state

    @property
    def snapshot_age(self) -> float:
        return self._clock() - self.snapshot.fetch_time

    def fetch_snapshot(self) -> None:
        # A failed fetch resets the age too, or it would be retried without a pause.
        self.reset_snapshot_age()
        snapshot = fetch_remote_snapshot(self._trunk, self._policies)
        sha = snapshot.trunk_sha
        if sha != self.snapshot.trunk_sha and sha != self._trunk.get_tracking_sha():
            self._trunk.update_tracking_ref(sha)
        self._shared_state.load_state(snapshot.heads)
        self.snapshot = replace(snapshot, fetch_time=self._clock())

    def reset_snapshot_age(self) -> None:
        self.snapshot = replace(self.snapshot, fetch_time=self._clock())

    def read_last_known_policy(self) -> Config:
        """Return trunk's policy without the network, from the tracking ref if necessary."""
        sha = self.snapshot.trunk_sha or self._trunk.get_tracking_sha()
        return self._policies.get_policy_or_defaults(sha) if sha else Config()

    def record_push(self, trunk_sha: str) -> None:
        """Update the snapshot after this driver has moved trunk to `trunk_sha`."""
        self._trunk.update_tracking_ref(trunk_sha)
        policy = self._policies.get_policy_or_defaults(trunk_sha)
        self.snapshot = replace(self.snapshot, trunk_sha=trunk_sha, policy=policy)
