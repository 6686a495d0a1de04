"""The planner's input and output types."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import Enum, auto

from batten_invoke.gate.runner import Verdict
from batten_invoke.gate.steps import get_file_selector

SubmissionIds = tuple[str, ...]  # In the order in which the changes are rebased onto trunk.


@dataclass(frozen=True)
class Change:
    """A queued submission, reduced to what the planner needs."""

    id: str  # Never reused: resubmitting the same head creates another change.
    arrival_time: float  # On the clock of `PlannerInput.now`, like every time in this module.
    parent: str | None = None  # The id of the queued change that this one is stacked on.
    priority: bool = False
    changes_policy: bool = False  # If so, it is tested alone, with nothing on top of it.
    steps: frozenset[str] | None = None  # The steps whose inputs it changes. None for all of them.
    # By test file, the probability that it fails if the change is bad. None until it is needed.
    related_tests: Mapping[str, float] | None = None


class ProbeKind(Enum):
    """The probes with special rules. None of them is the run that decides a blame."""

    EARLY = auto()  # Test files that are related to a batch, before any of them has failed.
    GUESS = auto()  # The likeliest culprit alone. A pass clears nothing: it may need a neighbour.
    REPEAT = auto()  # Suspects that have failed alone, to show that their tests are not flaky.


@dataclass(frozen=True)
class RunSpec:
    changes: SubmissionIds  # Empty for a baseline run, which tests trunk itself.
    selected_test_ids: tuple[str, ...] = ()  # A probe runs only these. Empty for a full run.
    test_files: tuple[str, ...] = ()  # What an early probe runs instead.
    # These do not distinguish one run from another.
    kind: ProbeKind | None = field(default=None, compare=False)
    provisional_timeout: float | None = field(default=None, compare=False)
    group_ids: SubmissionIds = field(default=(), compare=False)  # For which a baseline is run.

    @property
    def is_full(self) -> bool:
        return not (self.selected_test_ids or self.test_files)

    @property
    def subject_ids(self) -> SubmissionIds:
        """The changes whose outcomes the run helps to decide."""
        return self.changes or self.group_ids


@dataclass(frozen=True)
class Run:
    number: int
    spec: RunSpec
    started: float
    ended: float | None = None
    verdict: Verdict | None = None  # None while it is active. A cancelled run is discarded.
    failures: tuple[str, ...] = ()  # Selectors of the tests or step that have failed so far.
    failure_time: float | None = None  # When it first reported one, if it was still active then.
    was_stopped: bool = False  # At `failures`, so its command may yet have exited with 0.
    stale: bool = False  # It is not based on the current trunk, so it only guides bisection.
    killed: bool = False  # By an outside signal, which more often points to the machine.
    was_search: bool = False  # When it started, none of its changes had been singled out.
    execution_start: float | None = None  # None while it waits for a slot.
    seconds: float = 0  # Its duration, excluding the wait for a slot.
    timed_out: bool = False
    is_provisional: bool = False  # It timed out before the policy's timeout, which proves nothing.
    is_partial: bool = False  # It may have skipped tests that its changes do not affect.
    has_landed: bool = False  # It became a run of trunk only when its changes landed.
    # Trunk has since gained only changes to other steps. The result holds, but the SHA cannot land.
    needs_rebase: bool = False
    # For each of `failures`, the change that adds that test. Empty unless all of them are new.
    added_tests: Mapping[str, str] = field(default_factory=dict)
    # For the file of each of `failures`, how closely each change relates to it: 1 if it edits it.
    culprit_scores: Mapping[str, Mapping[str, float]] = field(default_factory=dict)

    @property
    def is_full(self) -> bool:
        return self.spec.is_full

    @property
    def is_early(self) -> bool:
        return bool(self.spec.test_files)

    @property
    def is_incomplete(self) -> bool:
        """Whether it can find a new failure, but cannot show that the gate fails."""
        return self.is_early or self.was_stopped

    @property
    def passed(self) -> bool:
        return self.verdict is Verdict.PASSED

    @property
    def failed(self) -> bool:
        """Whether it finished with a failure or with no verdict."""
        return self.verdict is not None and not self.passed

    def compute_elapsed(self, now: float) -> float:
        """Return for how long it has executed at the time `now`."""
        return now - max(self.started, self.execution_start or 0)

    def list_editing_ids(self, test_id: str) -> list[str]:
        """Return the changes that edit the file of `test_id`, which is one of `failures`."""
        scores = self.culprit_scores.get(get_file_selector(test_id), {})
        return [id for id, score in scores.items() if score == 1]

    def started_after(self, other: "Run") -> bool:
        """Return whether `other` had finished when this run started."""
        return other.ended is not None and self.started >= other.ended


@dataclass(frozen=True)
class PlannerInput:
    now: float
    queue: tuple[Change, ...]  # In order of arrival.
    runs: tuple[Run, ...]  # In order of starting.
    batch: int = 256  # The maximum number of changes that a run adds to trunk or to an active run.
    parallel: int = 1
    retries: int = 1
    recent_blames: tuple[bool, ...] = ()  # Whether each recent change was blamed, oldest first.
    gate_names_failures: bool | None = None  # As of its last failed run. None if it never failed.
    gate_seconds: float | None = None  # The typical duration of a full run.
    flakes: tuple[tuple[str, ...], ...] = ()  # The failed test ids of each recent flaky run.
    incoming_count: int = 0  # Clients that have started but have not yet submitted.
    timeout: float | None = None  # The policy's. None if the runner cannot stop a run sooner.
    has_other_waiters: bool = False  # Changes that are not in `queue` are waiting for a slot.
    known_trunk_failure: tuple[str, ...] | None = None  # Its selectors, if it was confirmed before.
    test_seconds: Mapping[str, float] = field(default_factory=dict)  # The duration of each file.
    probe_overhead: float = 0  # The seconds of setup and of other commands that a probe repeats.


@dataclass(frozen=True)
class Attribution:
    change: str
    run: int  # The number of the run that is the evidence.
    adds_flaky_test: bool = False


@dataclass(frozen=True)
class Plan:
    land: SubmissionIds = ()  # A candidate whose full run passed.
    blame: tuple[Attribution, ...] = ()
    no_verdict: tuple[Attribution, ...] = ()  # Trunk fails, or the gate gives no verdict.
    interrupt: tuple[int, ...] = ()  # Runs to stop and record as provisional timeouts.
    stop: tuple[int, ...] = ()  # Runs to stop and record with the failures that they have reported.
    cancel: tuple[int, ...] = ()
    start: tuple[RunSpec, ...] = ()
    wake_time: float | None = None  # When to plan again if no event occurs first.

    @property
    def changes_evidence(self) -> bool:
        """Whether the caller must plan again as soon as it has executed this plan."""
        return bool(self.land or self.blame or self.no_verdict or self.interrupt or self.stop)
