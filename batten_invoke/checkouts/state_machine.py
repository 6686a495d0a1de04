"""The checkout record, and the pure decisions about its teardown."""

from enum import Enum, StrEnum, auto

from msgspec import Struct, field
from msgspec.structs import replace


class CheckoutKind(StrEnum):
    CANDIDATE = "combination"
    WORKTREE = "worktree"
    PREVIEW = "preview"


class CheckoutState(StrEnum):
    ACTIVE = "active"
    TEARING_DOWN = "releasing"
    HELD = "held"


class Teardown(Struct, frozen=True):
    """How to tear a checkout down. It is stored with the run, so later config cannot change it."""

    commands: tuple[str, ...] = field(default=(), name="commands")  # One for each policy.
    env: dict[str, str] = field(default_factory=dict, name="env")
    timeout: float = field(default=3600, name="timeout")


class Checkout(Struct, frozen=True):
    name: str = field(name="name")
    kind: CheckoutKind = field(name="kind")
    scratch_directory: str = field(name="scratch")
    trunk: str = field(default="", name="trunk")
    path: str | None = field(default=None, name="path")
    # Commands may have run in it, so its teardown commands must run too.
    is_provisioned: bool = field(default=False, name="made")
    # It outlives the process that created it, as a running preview does.
    is_persistent: bool = field(default=False, name="kept")
    ports: dict[str, int] = field(default_factory=dict, name="ports")
    teardown: Teardown = field(default_factory=Teardown, name="release")
    state: CheckoutState = field(default=CheckoutState.ACTIVE, name="state")
    failure_count: int = field(default=0, name="tries")
    failure: str | None = field(default=None, name="failure")
    failed_at: float | None = field(default=None, name="failed_at")
    log: str | None = field(default=None, name="log")
    gone_teardown_started: bool = field(default=False, name="gone_release_started")


class CleanupAction(Enum):
    SKIP = auto()
    TEAR_DOWN = auto()
    HOLD = auto()
    TEAR_DOWN_GONE = auto()


def is_gone(checkout: Checkout, *, directory_exists: bool) -> bool:
    """Return whether the working copy of `checkout` was deleted before its teardown."""
    return checkout.gone_teardown_started or (checkout.is_provisioned and not directory_exists)


def choose_cleanup_action(
    checkout: Checkout, *, directory_exists: bool, trunk: str, max_retries: int
) -> CleanupAction:
    """Return what a cleanup pass for `trunk` does with a `checkout` that no process has locked."""
    if is_gone(checkout, directory_exists=directory_exists):
        return CleanupAction.TEAR_DOWN_GONE
    if not checkout.is_provisioned:
        return CleanupAction.TEAR_DOWN
    if checkout.state is CheckoutState.HELD or checkout.kind is CheckoutKind.WORKTREE:
        return CleanupAction.SKIP
    if checkout.is_persistent and checkout.state is CheckoutState.ACTIVE:
        return CleanupAction.SKIP
    if checkout.failure_count and checkout.trunk != trunk:
        return CleanupAction.SKIP  # The policy of its own trunk sets its retry limit.
    return CleanupAction.HOLD if checkout.failure_count > max_retries else CleanupAction.TEAR_DOWN


def apply_failure(checkout: Checkout, failure: str, *, now: float, max_retries: int) -> Checkout:
    """Return `checkout` after one more teardown attempt ended in `failure`."""
    failure_count = checkout.failure_count + 1
    is_held = checkout.state is CheckoutState.HELD or failure_count > max_retries
    state = CheckoutState.HELD if is_held else CheckoutState.TEARING_DOWN
    return replace(
        checkout, state=state, failure_count=failure_count, failure=failure, failed_at=now
    )


def is_reusable(checkout: Checkout) -> bool:
    """Return whether the working copy may return to the pool after a successful teardown."""
    return (
        checkout.is_provisioned
        and checkout.kind is not CheckoutKind.WORKTREE
        and checkout.state is not CheckoutState.HELD
    )
