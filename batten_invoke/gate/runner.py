"""The interface between the driver and whatever runs the gate: a local checkout or a forge's CI."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from enum import StrEnum
from threading import Event
from typing import Protocol

from batten_invoke.config import Config, LandConfig
from batten_invoke.isolation.environment import SubmitterEnvironment


class Verdict(StrEnum):
    PASSED = "green"
    FAILED = "red"
    NONE = "no-verdict"


@dataclass(frozen=True)
class CandidateMember:
    """One submission within a merge candidate."""

    branch: str
    head: str  # The submitted commit.
    sha: str  # The candidate's commit once this submission is rebased.
    published: str | None = None  # The branch's SHA on the remote at submission.
    resolved: tuple[tuple[str, str], ...] = ()  # Each path and strategy of a resolved conflict.


@dataclass(frozen=True)
class RunRequest:
    name: str  # sluice/try/<trunk>/<n>
    sha: str
    members: tuple[CandidateMember, ...]  # Empty for a baseline run, which tests trunk itself.
    policies: tuple[Config, ...]  # Each policy's gate must pass. Two while the policy changes.
    environment: SubmitterEnvironment
    selected_test_ids: tuple[str, ...] = ()  # Non-empty for a probe: a result's `selectors`.
    # A baseline run has the base and the paths of the run that failed.
    base_sha: str = ""  # The trunk commit that `sha` is based on.
    changed_paths: tuple[str, ...] = ()  # The paths that differ between `base_sha` and `sha`.
    # Seconds of execution after which a local run fails provisionally.
    provisional_timeout: float | None = None
    is_early: bool = False  # The selected tests are files that are related to the changes.
    may_decide_blame: bool = True  # False for a probe whose failure another run must confirm.


@dataclass(frozen=True)
class RunResult:
    verdict: Verdict
    reason: str = ""  # Why it did not pass, such as "exit status 1".
    failures: tuple[str, ...] = ()  # The ids of the failing tests, if the gate reported them.
    log: str | None = None  # A path on this host, or the forge's URL.
    seconds: float = 0  # The duration, excluding the wait for a slot.
    killed: bool = False  # By SIGKILL or SIGTERM, which a bug in the change rarely causes.
    timed_out: bool = False  # A command reached land.timeout.
    tail: str = ""  # The failing assertions, or else the end of the output, for the author.
    refusal_code: str = ""  # Non-empty if the run raised InvalidRequestError, with its code.
    step: str = ""  # The step that did not pass. Empty for a forge's CI or a shared setup.
    rerun_command: str = ""  # Reproduces the failure in a worktree.
    hint: str = ""  # How the checkout differed from a worktree, if that can explain the failure.
    step_selectors: tuple[str, ...] | None = None  # None if they are simply `failures`.
    cached_steps: tuple[str, ...] = ()  # Not executed, because they passed on identical inputs.
    step_seconds: Mapping[str, float] = field(default_factory=dict)  # Of each executed step.
    is_provisional: bool = False  # It failed only by exceeding `provisional_timeout`.
    may_depend_on_changed_paths: bool = False  # A command may have chosen its tests from them.
    used_kept_paths: bool = False  # If so, a stale cache may be the cause of its failure.

    @property
    def selectors(self) -> tuple[str, ...]:
        """The `selected_test_ids` of a probe that repeats this failure. Opaque to the planner."""
        return self.failures if self.step_selectors is None else self.step_selectors


class StartCallback(Protocol):
    def __call__(
        self, log: str | None, step: str = "", failure: RunResult | None = None, /
    ) -> None:
        """Report that a run has started or, with the same `log` again, has reached `step`.

        `failure` has the tests that have failed so far, in a run that is still going on.
        """


class SlotTimeoutError(Exception):
    """No test slot became free within one TTL, so the lease should pass to another host."""


class SubmissionError(Exception):
    """The submission of `branch` must not land, whatever its verdict. The others are unaffected."""

    def __init__(self, branch: str, reason: str, *, code: str = "forge-refused") -> None:
        super().__init__(reason)
        self.code = code
        self.branch = branch


class GateRunner(ABC):
    @abstractmethod
    def run_gate(self, request: RunRequest, stop: Event, on_start: StartCallback) -> RunResult:
        """Run the gate for `request` in the calling thread. Calls may be concurrent.

        `on_start` is not called if every step is cached. Setting `stop` ends the run promptly
        with no verdict. Teardown happens after the return.

        Raises SlotTimeoutError, SubmissionError, or InvalidRequestError if this request can never
        be tested. Any other BattenError or OSError counts as no verdict.
        """

    def apply_limits(self, land: LandConfig) -> LandConfig:
        """Return `land` with `batch`, `parallel` and `retries` capped at what is supported."""
        return land

    def prepare_landing(self, request: RunRequest) -> None:
        """Make the final checks before the passed `request` lands. Raises SubmissionError."""
        return

    def delegate_fast_forward(self, request: RunRequest, stop: Event) -> bool:
        """Have a bot move trunk, and wait for it. Return False if the driver must push instead."""
        return False

    def clean_up_forge(self, queued_branches: Collection[str]) -> None:
        """Revert the forge changes that any driver made for branches not in `queued_branches`."""
        return
