"""The events that landing appends to the journal."""

from msgspec import field

from batten_invoke.serialization import Event


class _TrunkEvent(Event, frozen=True):
    trunk: str = field(name="trunk")


class RunStarted(_TrunkEvent, frozen=True, tag="run"):
    run_name: str = field(name="name")
    is_probe: bool = field(name="probe")
    sha: str = field(name="sha")
    change_count: int = field(name="size")
    # Only the last for a probe of a search, which would otherwise fill the journal with ids.
    submission_ids: tuple[str, ...] = field(name="submissions", default=())
    log: str | None = field(name="log", default=None)
    is_early: bool = field(name="early", default=False)  # A probe of related test files.


class WaitStarted(_TrunkEvent, frozen=True, tag="wait"):
    reason: str = field(name="reason")
    submission_ids: tuple[str, ...] = field(name="submissions")


class RunFinished(_TrunkEvent, frozen=True, tag="verdict"):
    run_name: str = field(name="name")
    is_probe: bool = field(name="probe")
    verdict: str = field(name="verdict")  # A Verdict, or "cancelled".
    seconds: float = field(name="seconds")
    has_failure_ids: bool = field(name="named")
    failed_step: str = field(name="step", default="")
    step_seconds: dict[str, float] = field(name="step_seconds", default_factory=dict)
    cached_steps: tuple[str, ...] = field(name="cached_steps", default=())
    is_provisional: bool = field(name="provisional", default=False)
    reason: str = field(name="reason", default="")
    failures: tuple[str, ...] = field(name="failures", default=())  # Only the first few.


class RunSkipped(_TrunkEvent, frozen=True, tag="cached"):
    """A run that executed nothing, so it has neither a RunStarted nor a RunFinished."""

    run_name: str = field(name="name")
    is_probe: bool = field(name="probe")
    sha: str = field(name="sha")
    cached_steps: tuple[str, ...] = field(name="cached_steps")
    submission_ids: tuple[str, ...] = field(name="submissions")


class PushFinished(_TrunkEvent, frozen=True, tag="push"):
    was_accepted: bool = field(name="accepted")


class OutcomeRecorded(_TrunkEvent, frozen=True, tag="outcome"):
    branch: str = field(name="branch")
    kind: str = field(name="outcome")
    was_already_on_trunk: bool = field(name="already")
    was_decided_remotely: bool = field(name="carried")
    queued_seconds: float = field(name="seconds")
    run_seconds: float = field(name="ran")
    submission_id: str = field(name="submission", default="")
    code: str = field(name="code", default="")
    log: str | None = field(name="log", default=None)


class FlakeDetected(_TrunkEvent, frozen=True, tag="flake"):
    test_ids: tuple[str, ...] = field(name="tests")


class OwnPolicyUsed(Event, frozen=True, tag="own_policy"):
    branch: str = field(name="branch")
    sha: str = field(name="sha")
