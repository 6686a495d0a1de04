"""The records in which the driver shows its progress to clients and to `inv status`."""

from pathlib import Path
from typing import Literal

from msgspec import Struct, field

from batten_invoke.git.trunk import Trunk
from batten_invoke.landing.driver_process import DRIVER_LOCK, is_lock_held
from batten_invoke.serialization import read_cached_record

DisplayState = Literal["waiting", "grading", "suspect", "deferred", "landing"]


class SubmissionStatus(Struct, frozen=True):
    branch: str = field(name="branch")
    host: str = field(name="host")
    position: int = field(name="place")
    state: DisplayState = field(name="state")
    step: str = field(name="step")
    # The first failure of a run that included it, before anything is confirmed.
    warning: str = field(name="warning", default="")
    # The driver can neither continue nor decide it, and `step` has the cause.
    stalled: bool = field(name="stalled", default=False)


class RunStatus(Struct, frozen=True):
    name: str = field(name="name")
    sha: str = field(name="sha")
    size: int = field(name="size")
    probe: bool = field(name="probe")
    start_time: float | None = field(name="began")  # None while it waits for a slot.
    log: str | None = field(name="log")
    step: str = field(name="step", default="")  # The [[step]] that it is executing.


class DriverProgress(Struct, frozen=True):
    pid: int = field(name="pid")
    # By submission id, in queue order.
    statuses: dict[str, SubmissionStatus] = field(name="standings", default_factory=dict)
    runs: tuple[RunStatus, ...] = field(name="runs", default=())
    gate_seconds: float | None = field(name="gate_seconds", default=None)


def get_progress_path(trunk: Trunk) -> Path:
    """Return the file that exists from a driver's start until its clean exit."""
    return trunk.state_directory / "progress.json"


def get_driver_lock_path(trunk: Trunk) -> Path:
    """Return the file that a driver locks for its lifetime."""
    return trunk.state_directory / DRIVER_LOCK


def read_live_progress(trunk: Trunk) -> DriverProgress | None:
    """Return the running driver's progress. The file of a killed driver is ignored."""
    is_running = is_lock_held(get_driver_lock_path(trunk))
    return read_cached_record(DriverProgress, get_progress_path(trunk)) if is_running else None


def get_notification_directory(trunk: Trunk) -> Path:
    """Return the directory of newly held checkouts. The client that removes a file reports it."""
    return trunk.state_directory / "news"
