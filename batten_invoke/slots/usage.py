"""Slot usage for display: the holders, the waiters, and estimates from earlier runs."""

import os
import re
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from batten_invoke.events import Journal
from batten_invoke.messages import format_duration, format_list

_MAX_LOG_BYTES = 512 * 1024
_RECENT_BYTES = 64 * 1024
_RECENT_RUN_COUNT = 9


class SlotUser(NamedTuple):
    label: str
    worktree: str
    pid: int
    start_time: float  # When a holder acquired its slot, or a waiter arrived, in epoch seconds.
    estimate: float | None  # The number of seconds for which `label` usually holds a slot.
    is_delegated: bool = False  # Whether this is a gate in a slot that another holder delegated.


class SlotUsage(NamedTuple):
    cap: int
    holders: tuple[SlotUser, ...] = ()
    waiters: tuple[SlotUser, ...] = ()  # In queue order.


class UsageLog:
    """A bounded log of when runs began, and of how long they waited and ran."""

    def __init__(self, directory: Path) -> None:
        self.journal = Journal(directory / "logbook.jsonl", _MAX_LOG_BYTES)

    @contextmanager
    def record_run(self, label: str) -> Iterator[Callable[[], None]]:
        """Log the block as a run of `label`. Yield a function to call when its wait ends."""
        start_time = time.monotonic()
        wait_end_times: list[float] = []
        self.journal.append_event("begin", command=label, pid=os.getpid())
        try:
            yield lambda: wait_end_times.append(time.monotonic())
        finally:
            end_time = time.monotonic()
            self.journal.append_event(
                "complete",
                command=label,
                pid=os.getpid(),
                duration_ms=round((end_time - start_time) * 1000),
                waited_ms=round((min(wait_end_times, default=end_time) - start_time) * 1000),
            )

    def estimate_durations(self) -> dict[str, float]:
        """Return, for each label, the median seconds for which its latest runs held a slot."""
        runs: dict[str, list[float]] = {}
        for event in self.journal.read_events("complete", tail=_RECENT_BYTES):
            match event.get("command"), event.get("duration_ms", 0), event.get("waited_ms", 0):
                case str(label), int(duration), int(waited) if 0 <= waited < duration < 10**10:
                    runs.setdefault(label, []).append((duration - waited) / 1000)
        latest = {label: sorted(seconds[-_RECENT_RUN_COUNT:]) for label, seconds in runs.items()}
        return {label: seconds[len(seconds) // 2] for label, seconds in latest.items()}


def get_command_label(argv: Sequence[str]) -> str:
    """Return the program name in `argv`. Arguments may hold secrets, even within `argv[0]`."""
    path = re.split("=| -", argv[0])[0]
    return os.path.basename(path).partition(" ")[0][:60] or "command"


def estimate_wait(usage: SlotUsage, now: float) -> float | None:
    """Return the seconds that a new waiter would wait, or None if any user has no estimate."""
    holders = [holder for holder in usage.holders if not holder.is_delegated]
    if any(user.estimate is None for user in (*holders, *usage.waiters)):
        return None
    remaining = sorted(max(0, (user.estimate or 0) - (now - user.start_time)) for user in holders)
    release_times = ([0.0] * min(usage.cap, len(usage.waiters) + 1) + remaining)[-usage.cap :]
    for waiter in usage.waiters:
        release_times[0] += waiter.estimate or 0
        release_times.sort()
    return release_times[0]


def format_wait_message(usage: SlotUsage, now: float) -> str:
    """Return the message for a run that must wait behind all the users in `usage`."""
    wait = estimate_wait(usage, now)
    estimate = (
        "no estimate yet" if wait is None else f"estimated wait {format_duration(max(wait, 1))}"
    )
    holders = [_format_holder(holder, now) for holder in usage.holders]
    return (
        f"Waiting for a test slot (cap {usage.cap}): "
        f"queue position {len(usage.waiters) + 1}, {estimate}."
        + (f" Held by {format_list(holders)}." if holders else "")
    )


def _format_holder(holder: SlotUser, now: float) -> str:
    if not holder.pid:
        return holder.label
    elapsed = format_duration(now - holder.start_time)
    return f"{holder.label} in {holder.worktree} (pid {holder.pid}, {elapsed} so far)"
