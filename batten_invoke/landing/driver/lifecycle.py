"""The one process that lands for a host and a trunk. It starts on demand and exits when idle.

The Driver acquires the lease, runs a QueueProcessor for each lease term, and retries after
transient errors. It may be killed anywhere, so it recovers on entry.
"""

import logging
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from threading import Event

from batten_invoke.checkouts.teardown_worker import TeardownWorker
from batten_invoke.errors import BattenError, UnavailableError
from batten_invoke.events import Journal
from batten_invoke.gate.runner import GateRunner, SlotTimeoutError
from batten_invoke.git.cli import get_operation_timeout
from batten_invoke.git.remote import PushUnconfirmedError, RemoteUnreachableError
from batten_invoke.git.rewrites import RewrittenCommitMap
from batten_invoke.git.trunk import Trunk
from batten_invoke.landing.candidates.builder import CandidateBuilder
from batten_invoke.landing.candidates.regeneration import Regenerator
from batten_invoke.landing.driver.advisor import TestAdvisor
from batten_invoke.landing.driver.coordinator import LandingCoordinator
from batten_invoke.landing.driver.outcome_recorder import OutcomeRecorder
from batten_invoke.landing.driver.progress_publisher import ProgressPublisher
from batten_invoke.landing.driver.queue_processor import QueueProcessor
from batten_invoke.landing.driver.queue_state import QueueState
from batten_invoke.landing.driver.retries import RetryPolicy
from batten_invoke.landing.driver.run_executor import RunExecutor, RunnerRegistry
from batten_invoke.landing.driver.run_launcher import RunLauncher
from batten_invoke.landing.driver.state_writer import SharedStateWriter
from batten_invoke.landing.driver.synchronizer import QueueSynchronizer
from batten_invoke.landing.driver.trunk_updater import TrunkUpdater, create_upload_store
from batten_invoke.landing.driver.validation import SubmissionValidator
from batten_invoke.landing.driver_process import get_driver_log
from batten_invoke.landing.ipc import IpcServer, exit_if_clone_moved
from batten_invoke.landing.outcomes import build_error_outcome
from batten_invoke.landing.progress import get_progress_path
from batten_invoke.landing.queue_store import QueueStore
from batten_invoke.landing.remote_snapshot import PolicyCache, RemoteReader
from batten_invoke.landing.shared_state import RUN_NUMBER_BLOCK, SharedStateRef
from batten_invoke.landing.sharing import OfferExchange
from batten_invoke.lease.acquirer import LeaseAcquirer, WaitStatus
from batten_invoke.lease.arbitration import DRIVER_OWNER
from batten_invoke.lease.held_lease import HeldLease, LeaseLostError, LeasePreemptedError
from batten_invoke.messages import format_count

logger = logging.getLogger(__name__)

_TRUNK_POLL_SECONDS = 5


class Driver:
    def __init__(
        self,
        trunk: Trunk,
        server: IpcServer,
        clock: Callable[[], float] = time.monotonic,
        local_runner: GateRunner | None = None,
    ) -> None:
        self._trunk, self._server, self._clock = trunk, server, clock
        self._journal = Journal.in_directory(trunk.clone.data_directory)
        self._store = store = QueueStore(trunk)
        self._state = state = QueueState()
        self._policies = policies = PolicyCache(trunk)
        self._shared_state = shared_state = SharedStateRef(trunk)
        self._reader = reader = RemoteReader(trunk, policies, shared_state, clock)
        self._offers = OfferExchange(trunk, store, policies)
        self._teardown_worker = TeardownWorker(trunk, server.interrupt_wait)
        self._regenerator = Regenerator(trunk, self._teardown_worker, server.interrupt_wait)
        self._builder = CandidateBuilder(
            trunk, policies, self._regenerator, lambda: shared_state.state.outcomes
        )
        self._runners = RunnerRegistry(trunk, self._teardown_worker, local_runner)
        self._executor = RunExecutor(trunk, server.interrupt_wait)
        self._recorder = recorder = OutcomeRecorder(
            trunk, store, state, shared_state, self._runners
        )
        self._validator = SubmissionValidator(
            store, state, reader, self._builder, self._regenerator, recorder
        )
        self._publisher = ProgressPublisher(trunk, store, state, server, self._teardown_worker)
        self._synchronizer = QueueSynchronizer(
            trunk, store, state, reader, shared_state, self._offers, recorder, self._journal, clock
        )
        self._acquirer = LeaseAcquirer(trunk, reader.snapshot.policy.lock, DRIVER_OWNER)

    def serve_until_idle(self) -> None:
        progress_path = get_progress_path(self._trunk)
        needs_recovery = progress_path.exists()  # The previous driver was killed, or stalled.
        self._synchronizer.sync_history()
        self._publisher.publish_progress()
        while True:
            self._server.wait_for_activity(0)
            if needs_recovery or self._has_work():
                self._drain_queue()
                self._clean_up()
                needs_recovery = False
            elif self._server.close_if_idle(
                lambda: self._has_work() or self._teardown_worker.is_busy
            ):
                break
            elif not self._has_work():
                self._publisher.publish_progress()
                self._server.wait_for_activity(None)
        self._publisher.publish_held_checkouts()
        self._prune_records()
        if not self._server.is_stalled:
            progress_path.unlink(missing_ok=True)

    def _has_work(self) -> bool:
        return not self._server.is_stalled and bool(self._store.list_submissions())

    def _drain_queue(self) -> None:
        """Work until every submission has an outcome. A fatal error gives them all the same one."""
        try:
            self._process_with_retries()
        except (BattenError, OSError) as error:
            self._fail_submissions(error)
        except ImportError:
            raise  # The installation was deleted. A waiting client starts a driver from its own.
        except Exception as error:
            traceback.print_exc()
            log = get_driver_log(self._trunk.clone)
            message = f"The driver hit a bug ({error!r}). Please report it, with {log}"
            self._fail_submissions(UnavailableError(message, code="internal-error"))

    def _process_with_retries(self) -> None:
        retries = RetryPolicy()
        while True:
            try:
                self._advance_queue()
                retries = RetryPolicy()
            except SlotTimeoutError:
                logger.info("passing the lease on: no test slot became free")
            except LeasePreemptedError as error:
                logger.info("%s", error)
            except (LeaseLostError, RemoteUnreachableError, PushUnconfirmedError) as error:
                exit_if_clone_moved(self._trunk)
                trunk_sha = self._reader.snapshot.trunk_sha
                run_count = self._state.finished_run_count
                policy = self._reader.read_last_known_policy()
                delay = retries.record_failure(error, trunk_sha, run_count, policy, self._clock())
                if delay is None:
                    raise
                logger.info("retrying in %g s after %s", delay, error.code)
                self._synchronizer.sync_queue()
                self._publisher.publish_progress(f"retrying: {str(error).splitlines()[0]}")
                self._server.wait_for_activity(delay)
            if not self._store.list_submissions():
                return

    def _advance_queue(self) -> None:
        """Try for the lease once, and then either use it or wait briefly."""
        self._synchronizer.sync_remote()
        self._validator.validate_new_entries()
        snapshot, acquirer = self._reader.snapshot, self._acquirer
        entries = self._state.list_in_queue_order()
        if entries and all(self._state.is_waiting_for_trunk(entry.id) for entry in entries):
            self._publisher.publish_progress("waiting for trunk to move")
            self._server.wait_for_activity(_TRUNK_POLL_SECONDS)  # No lease is needed to wait.
            return
        # With nothing queued, an empty term releases the lease of a killed driver.
        if not entries and not acquirer.get_owned_lease(
            acquirer.ref.read_version(snapshot.heads).lease
        ):
            return
        acquirer.timing, acquirer.is_sharing = snapshot.policy.lock, snapshot.policy.land.share
        acquirer.gate_seconds = self._state.history.gate_seconds
        first_number = self._shared_state.state.next_run_number
        reservation = self._shared_state.prepare_update(first_number + RUN_NUMBER_BLOCK)
        branch = entries[0].submission.branch if entries else self._trunk.name
        freeze = self._shared_state.state.freeze
        result = acquirer.try_acquire(snapshot.heads, branch, [reservation], freeze=freeze)
        if isinstance(result, WaitStatus):
            self._wait_for_lease(result)
            return
        with result as lease:
            logger.info("acquired the lease")
            self._shared_state.confirm_update(reservation)
            if not acquirer.is_sharing:  # The push has shown that no host has landed meanwhile.
                self._reader.reset_snapshot_age()
            with self._open_term(lease, first_number) as processor:
                processor.process_queue()

    @contextmanager
    def _open_term(self, lease: HeldLease, first_run_number: int) -> Iterator[QueueProcessor]:
        """Yield the processor for one term of `lease`, with recovery before and clean-up after."""
        trunk, state, reader, clock = self._trunk, self._state, self._reader, self._clock
        synchronizer, validator, recorder = self._synchronizer, self._validator, self._recorder
        shared_state, runners, publisher = self._shared_state, self._runners, self._publisher
        lease_lost = Event()

        def handle_loss() -> None:
            lease_lost.set()
            self._server.interrupt_wait()

        lease.on_lost = handle_loss
        writer = SharedStateWriter(
            trunk.clone.host, lease, shared_state, state, recorder, synchronizer, first_run_number
        )
        updater = TrunkUpdater(trunk, lease, lease_lost, self._store, writer)
        advisor = TestAdvisor(trunk, state, self._builder)
        launcher = RunLauncher(
            trunk,
            lease,
            state,
            validator,
            advisor,
            writer,
            runners,
            self._executor,
            self._teardown_worker,
            recorder,
            clock,
        )
        coordinator = LandingCoordinator(
            trunk.name,
            state,
            reader,
            shared_state,
            self._policies,
            synchronizer,
            runners,
            writer,
            updater,
            recorder,
            publisher,
            self._journal,
        )
        try:
            with lease.extend_liveness(get_operation_timeout()):
                # This lease fences off every earlier push, so what trunk shows now is final.
                if self._store.get_in_flight_ids():
                    synchronizer.sync_remote()
                    synchronizer.abandon_pending_push()
                self._offers.retract_offer(reader.snapshot.heads)
                synchronizer.accept_offers()
            yield QueueProcessor(
                lease,
                self._server,
                state,
                reader,
                synchronizer,
                validator,
                advisor,
                launcher,
                coordinator,
                recorder,
                writer,
                publisher,
                clock,
            )
            launcher.cancel_all_runs()
            state.discard_runs(state.runs)
            publisher.publish_progress()
            if recorder.unpublished:
                writer.push_state(has_more_runs=False)
        finally:
            launcher.cancel_all_runs()
            self._regenerator.cancel_job()
            synchronizer.drop_offers()
            state.set_admitted(False)

    def _wait_for_lease(self, wait: WaitStatus) -> None:
        snapshot = self._reader.snapshot
        self._validator.validate_waiting_entries()
        if wait.overtaken_count > (limit := snapshot.policy.land.max_waits):
            times = format_count(wait.overtaken_count, "consecutive time")
            message = f"Later waiters acquired the lease {times} (land.max_waits = {limit})."
            raise UnavailableError(message, code="lease-starved")
        if snapshot.policy.land.share and not wait.freeze:
            self._offers.publish_offer(
                snapshot.heads, self._state.get_submissions(self._state.entries)
            )
        self._publisher.publish_progress(str(wait))
        self._server.wait_for_activity(wait.poll_interval)

    def _fail_submissions(self, error: BattenError | OSError) -> None:
        """End every submission with `error`, except those in flight. A full disk ends none."""
        exit_if_clone_moved(self._trunk)
        logger.error("giving up: %s", error)
        with suppress(OSError):
            in_flight_ids = self._store.get_in_flight_ids()
            submissions = (s for s in self._store.list_submissions() if s.id not in in_flight_ids)
            self._recorder.record_outcomes([build_error_outcome(s, error) for s in submissions])
        self._publisher.publish_stall(str(error))

    def _clean_up(self) -> None:
        """Remove what this driver or a killed one has left, locally and on the remote."""
        heads, policy = self._reader.snapshot.heads, self._reader.snapshot.policy
        self._state.discard_runs(self._state.runs)
        self._publisher.publish_progress()
        if heads and not self._teardown_worker.has_run_cleanup_pass:
            self._teardown_worker.start_cleanup_pass(policy)
        with suppress(BattenError, OSError):
            self._runners.load_runner(policy)
            self._runners.clean_up_forges(self._store.list_submissions())
            self._offers.retract_decided_offer(heads)
            if (upload_branch := create_upload_store(self._trunk).branch) in heads:
                self._trunk.remote.delete_branches(upload_branch)
        self._acquirer.leave_queue(heads)
        with suppress(BattenError, OSError):
            self._prune_records()

    def _prune_records(self) -> None:
        self._builder.clear_caches()
        self._store.prune_records()
        RewrittenCommitMap(self._trunk).prune_entries()
