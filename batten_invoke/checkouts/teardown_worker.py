"""The driver's teardowns. They run in background threads, so none can delay a landing."""

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial

from msgspec import Struct, field

from batten_invoke.checkouts.allocation import WorkingCopyPool
from batten_invoke.checkouts.inventory import is_report_outdated, publish_report
from batten_invoke.checkouts.provisioning import register_checkout
from batten_invoke.checkouts.registry import (
    CheckoutLockedError,
    RegistryEntry,
    has_directory,
    read_registry,
    take_held_notifications,
)
from batten_invoke.checkouts.run_logs import prune_logs
from batten_invoke.checkouts.state_machine import (
    Checkout,
    CheckoutKind,
    CheckoutState,
    CleanupAction,
    choose_cleanup_action,
)
from batten_invoke.checkouts.teardown import (
    TeardownInterrupted,
    format_recovery_commands,
    record_event,
    tear_down_checkout,
    tear_down_gone_checkout,
)
from batten_invoke.checkouts.working_copy import populate_working_copy
from batten_invoke.config import Config
from batten_invoke.errors import BattenError, UnavailableError
from batten_invoke.git.trunk import Trunk
from batten_invoke.isolation.environment import SubmitterEnvironment
from batten_invoke.messages import format_count

_RETURNING_COPY_TIMEOUT = 0.25
_SLOW_TEARDOWN_SECONDS = 1
_ABANDONED_LOCK_TIMEOUT = 3


class HeldCheckout(Struct, frozen=True):
    """A notification, for the next `inv land`, that a checkout has become held."""

    name: str = field(name="name")
    failure: str = field(name="failure")
    failure_count: int = field(default=0, name="tries")
    log: str | None = field(default=None, name="log")


def format_held_checkout(held: HeldCheckout) -> str:
    times = f" {format_count(held.failure_count, 'time')}" if held.failure_count else ""
    log = f" Log: {held.log}" if held.log else ""
    return (
        f"{held.name} is held: checkout.release failed{times} ({held.failure}). "
        f"Landing continues.{log}\n{format_recovery_commands(held.name)}"
    )


class TeardownWorker:
    """Tears down the checkouts of `trunk`. Each background thread calls `on_done` as it ends."""

    def __init__(self, trunk: Trunk, on_done: Callable[[], None]) -> None:
        self._trunk = trunk
        self._clone = trunk.clone
        self._pool = WorkingCopyPool(trunk.clone)
        self._on_done = on_done
        self._max_retries = Config().checkout.release_retries
        self.has_run_cleanup_pass = False
        self._counts_changed = threading.Condition()
        self._thread_count = 0
        self._returning_count = 0  # Teardowns with no command, whose working copy is idle soon.

    @property
    def is_busy(self) -> bool:
        return self._thread_count > 0

    def start_cleanup_pass(self, policy: Config) -> None:
        """Start one teardown attempt for each abandoned, gone or failing checkout."""
        self._max_retries = policy.checkout.release_retries
        with self._record_errors():
            for checkout in read_registry(self._clone).checkouts:
                if self._choose_action(checkout) is not CleanupAction.SKIP:
                    with self._record_errors():
                        self._adopt_checkout(checkout)
            self.has_run_cleanup_pass = True
            self._pool.delete_draft()
            if is_report_outdated(self._trunk):
                self._start_thread(partial(publish_report, self._trunk))

    @contextmanager
    def open_checkout(
        self, name: str, sha: str, environment: SubmitterEnvironment
    ) -> Iterator[RegistryEntry]:
        """Register and lock the checkout `name` for a run of `sha`. On exit, start its teardown."""
        with self._counts_changed:  # Waiting for a working copy is faster than creating one.
            self._counts_changed.wait_for(
                lambda: not self._returning_count, _RETURNING_COPY_TIMEOUT
            )
        with ExitStack() as rollback:
            entry = rollback.enter_context(RegistryEntry.from_name(self._clone, name))
            if entry.path.exists():
                raise UnavailableError(f"the name {name} is already in use")
            register_checkout(entry, name, CheckoutKind.CANDIDATE, self._trunk, environment)
            rollback.pop_all()
        try:
            yield entry
        finally:
            self._schedule_teardown(entry, sha)

    def _schedule_teardown(self, entry: RegistryEntry, sha: str) -> None:
        """Take ownership of `entry`, whose run of `sha` has ended, and start its teardown."""
        has_commands = bool(entry.checkout.teardown.commands)
        teardown_thread = self._start_teardown(entry, is_returning=not has_commands)

        def add_idle_copy() -> None:
            # A slow or failed teardown keeps its working copy, so the next run needs another.
            teardown_thread.join(_SLOW_TEARDOWN_SECONDS)
            if entry.path.exists() and not self._pool.list_idle_names():
                # TimeoutError means that another thread is adding one.
                with suppress(TimeoutError), self._pool.add_copy() as directory:
                    populate_working_copy(self._clone, directory, sha, ())

        if has_commands:
            self._start_thread(add_idle_copy)

    def take_held_checkouts(self) -> list[HeldCheckout]:
        """Return the newly held checkouts. Each is returned once, to this driver or a later one."""
        return [
            HeldCheckout(held.name, held.failure or "", held.failure_count, held.log)
            for held in take_held_notifications(self._clone)
        ]

    def _choose_action(self, checkout: Checkout) -> CleanupAction:
        return choose_cleanup_action(
            checkout,
            directory_exists=has_directory(checkout),
            trunk=self._trunk.name,
            max_retries=self._max_retries,
        )

    def _adopt_checkout(self, checkout: Checkout) -> None:
        try:
            self._start_teardown(RegistryEntry.from_name(self._clone, checkout.name))
        except CheckoutLockedError:
            is_ours = checkout.kind is CheckoutKind.CANDIDATE and checkout.trunk == self._trunk.name
            if is_ours and not self.has_run_cleanup_pass:
                self._start_thread(partial(self._adopt_when_unlocked, checkout.name))

    def _adopt_when_unlocked(self, name: str) -> None:
        """Adopt a killed driver's checkout, which stays locked until its command has exited."""
        deadline = time.monotonic() + _ABANDONED_LOCK_TIMEOUT
        while time.monotonic() < deadline:
            time.sleep(0.05)
            with suppress(CheckoutLockedError):
                self._start_teardown(RegistryEntry.from_name(self._clone, name))
                return

    def _start_teardown(
        self, entry: RegistryEntry, *, is_returning: bool = False
    ) -> threading.Thread:
        def run_teardown() -> None:
            try:
                with entry:
                    self._apply_action(entry)
            finally:
                self._adjust_counts(returning=-is_returning)
            prune_logs(self._clone)
            publish_report(self._trunk)

        self._adjust_counts(returning=is_returning)
        return self._start_thread(run_teardown)

    def _apply_action(self, entry: RegistryEntry) -> None:
        if not entry.load_record():  # It may have changed before the lock was acquired.
            return
        match self._choose_action(entry.checkout):
            case CleanupAction.TEAR_DOWN_GONE:
                tear_down_gone_checkout(entry)
            case CleanupAction.HOLD:
                entry.update_record(state=CheckoutState.HELD)
                entry.post_held_notification()
            case CleanupAction.TEAR_DOWN:
                is_freed = tear_down_checkout(entry, self._max_retries)
                if not is_freed and entry.checkout.state is CheckoutState.HELD:
                    entry.post_held_notification()

    def _start_thread(self, target: Callable[[], None]) -> threading.Thread:
        def run_target() -> None:
            try:
                with self._record_errors():
                    target()
            finally:
                self._adjust_counts(threads=-1)
                self._on_done()

        self._adjust_counts(threads=1)
        thread = threading.Thread(target=run_target, name="teardown", daemon=True)
        thread.start()
        return thread

    def _adjust_counts(self, *, threads: int = 0, returning: int = 0) -> None:
        with self._counts_changed:
            self._thread_count += threads
            self._returning_count += returning
            self._counts_changed.notify_all()

    @contextmanager
    def _record_errors(self) -> Iterator[None]:
        """Record an error in the journal. The next cleanup pass retries the work that it ended."""
        try:
            yield
        except (BattenError, OSError) as error:
            record_event(self._clone, TeardownInterrupted(str(error)))
