"""Running the gate on this machine: under a slot, and such that no cache can cause blame."""

from collections.abc import Callable
from threading import Event

from batten_invoke.checkouts.checkout_run import STOPPED_RESULT, CheckoutRun
from batten_invoke.checkouts.teardown_worker import TeardownWorker
from batten_invoke.config import LandConfig
from batten_invoke.gate.runner import (
    GateRunner,
    RunRequest,
    RunResult,
    SlotTimeoutError,
    StartCallback,
    Verdict,
)
from batten_invoke.git.trunk import Trunk
from batten_invoke.slots.semaphore import Slot, SlotSemaphore, SlotUnavailableError


class LocalRunner(GateRunner):
    """Runs each request in a working copy, under a slot of the semaphore from `get_semaphore`."""

    def __init__(
        self,
        trunk: Trunk,
        teardown_worker: TeardownWorker,
        get_semaphore: Callable[[], SlotSemaphore],
    ) -> None:
        self._trunk = trunk
        self._teardown_worker = teardown_worker
        self._get_semaphore = get_semaphore
        self._failed_heads: set[str] = set()  # The submitted commits of every failed run.

    def run_gate(self, request: RunRequest, stop: Event, on_start: StartCallback) -> RunResult:
        run = CheckoutRun(self._trunk.clone, self._teardown_worker, request, stop, on_start)
        if not run.pending_steps:
            return RunResult(Verdict.NONE, "the policy has none of the selected steps")
        if not run.skip_cached_steps():
            return run.add_totals(RunResult(Verdict.PASSED))
        label = f"{'probe' if request.selected_test_ids else 'gate'} for {self._trunk.name}"
        timeout = request.policies[0].lock.ttl
        semaphore = self._get_semaphore()
        try:
            with semaphore.acquire_slot(label, gate=True, timeout=timeout, stop=stop) as slot:
                return self._run_in_slot(run, slot, semaphore.cap)
        except SlotUnavailableError as error:
            if stop.is_set():
                return STOPPED_RESULT
            raise SlotTimeoutError(str(error)) from error

    def apply_limits(self, land: LandConfig) -> LandConfig:
        cap = self._get_semaphore().cap
        return land._replace(parallel=min(land.parallel, cap or land.parallel))

    def _run_in_slot(self, run: CheckoutRun, slot: Slot, cap: int) -> RunResult:
        """Complete `run` so that no failure with kept paths can blame a change or trunk."""
        request = run.request
        heads = [member.head for member in request.members]
        # Blame rests on a repeated failure of one change, or on its first if `retries` is 0.
        may_blame = len(heads) == 1 and request.may_decide_blame
        has_failed = bool(request.selected_test_ids) or not self._failed_heads.isdisjoint(heads)
        may_confirm_blame = may_blame and has_failed
        has_no_retries = any(policy.land.retries == 0 for policy in request.policies)
        is_decisive = not heads or (may_blame and has_no_retries)

        result = run.run_pending_steps(request.name, slot, cap, clean=may_confirm_blame)
        is_failure = result.verdict is Verdict.FAILED and not result.is_provisional
        if is_failure and result.used_kept_paths and is_decisive:
            result = run.run_pending_steps(f"{request.name}-clean", slot, cap, clean=True)
        if result.verdict is Verdict.FAILED:
            self._failed_heads.update(heads)
        return result
