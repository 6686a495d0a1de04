"""`status`: the queue, the lease, slots and checkouts, on one screen or as JSON."""

from collections.abc import Iterator
from contextlib import closing, nullcontext, suppress

from msgspec import to_builtins

from batten_invoke.checkouts.inventory import CheckoutSummary
from batten_invoke.checkouts.state_machine import CheckoutState
from batten_invoke.commands.terminal import (
    Line,
    format_section,
    ignore_broken_pipe,
    print_frames,
    print_json,
    print_lines,
)
from batten_invoke.gate.steps import GATE_STEP_NAME
from batten_invoke.git.cli import override_network_timeout
from batten_invoke.landing.submission import Outcome
from batten_invoke.landing.trunk_failures import TrunkFailure
from batten_invoke.lease.arbitration import LeaseState
from batten_invoke.lease.lease_status import LeaseStatus
from batten_invoke.messages import (
    format_command,
    format_count,
    format_duration,
    format_list,
    localize_commands,
)
from batten_invoke.reports.status import QueueRow, Status, poll_status
from batten_invoke.slots.usage import SlotUser

_NETWORK_TIMEOUT = 10  # Short, because the local sections can be shown without the remote.
_MAX_ROWS = 5  # Per section. --json has them all.
_MAX_BRANCH_WIDTH = 28
_STYLES = {
    **dict.fromkeys(["landed", "landing"], "green"),
    **dict.fromkeys(["suspect", "deferred", "refused", "no-verdict"], "yellow"),
    "grading": "cyan",
    "blamed": "red",
}


def run_status(*, to: str | None = None, watch: bool = False, as_json: bool = False) -> int:
    """Print the status of the trunk `to` once, or with `watch` until interrupted."""
    with (
        ignore_broken_pipe(),
        suppress(KeyboardInterrupt) if watch else nullcontext(),
        override_network_timeout(_NETWORK_TIMEOUT),
        closing(poll_status(to)) as statuses,
    ):
        if as_json:
            for status in statuses if watch else [next(statuses)]:
                print_json(_build_status_json(status))
        elif watch:
            print_frames(map(_format_status, statuses))
        else:
            print_lines(_format_status(next(statuses)))
    return 0


def _build_status_json(status: Status) -> dict[str, object]:
    trunk, remote, progress = status.trunk, status.remote, status.progress
    shared, checkouts = remote.shared_state, to_builtins(status.checkouts)
    for checkout in checkouts:
        if checkout["host"] != status.host:
            del checkout["path"]
    return {
        "at": status.timestamp,
        "trunk": trunk.name,
        "tip": remote.snapshot.trunk_sha or None,
        "trunk_failures": list(map(_build_trunk_failure_json, status.trunk_failures)),
        "remote": None if trunk.is_local else trunk.remote.name,
        "away": remote.error,
        "host": status.host,
        "branch": status.branch,
        "last": status.last_outcome and _build_outcome_json(status.last_outcome),
        "driver": progress and progress.pid,
        "lease": remote.lease and _build_lease_json(remote.lease),
        "freeze": shared and shared.freeze,
        "queue": status.queue,
        "runs": progress.runs if progress else [],
        "gate_seconds": progress and progress.gate_seconds,
        "slots": {
            "cap": status.slots.cap,
            "holders": list(map(_build_slot_user_json, status.slots.holders)),
            "waiters": list(map(_build_slot_user_json, status.slots.waiters)),
        },
        "checkouts": checkouts,
        "recent": list(map(_build_outcome_json, status.recent_outcomes)),
        "totals": shared and {"landed": shared.landed, "blamed": shared.blamed},
        "problems": status.problems,
    }


def _build_outcome_json(outcome: Outcome) -> dict[str, object]:
    return {
        "outcome": outcome.kind,
        "branch": outcome.branch,
        "host": outcome.host,
        "sha": outcome.sha,
        "at": outcome.decision_time,
        "reason": outcome.reason,
        "log": outcome.log,
    }


def _build_trunk_failure_json(failure: TrunkFailure) -> dict[str, object]:
    return {
        "step": failure.step,
        "failures": failure.failures,
        "reason": failure.reason,
        "log": failure.log,
        "at": failure.detection_time,
    }


def _build_lease_json(lease: LeaseStatus) -> dict[str, object]:
    return {
        "state": lease.state,
        "holder": lease.holder,
        "branch": lease.branch,
        "age": lease.age,
        "seconds_left": lease.seconds_left,
        "by_hand": lease.by_hand,
        "line": lease.line,
        "findings": lease.findings,
    }


def _build_slot_user_json(user: SlotUser) -> dict[str, object]:
    return {
        "label": user.label,
        "worktree": user.worktree,
        "pid": user.pid,
        "since": user.start_time,
        "estimate": user.estimate,
        "borrowed": user.is_delegated,
    }


def _format_status(status: Status) -> list[Line]:
    sections = {
        "Trunk": _format_trunk(status),
        "Freeze": _format_freeze(status),
        "Lease": _format_lease(status),
        "Queue": _format_queue(status),
        "Runs": _format_runs(status),
        "Slots": _format_slots(status),
        "Checkouts": _format_checkouts(status),
        "Recent": _format_recent_outcomes(status),
        "Problems": (Line(text, "red", truncate=False) for text in status.problems),
    }
    return [
        *_format_own_branch(status),
        *(line for heading, lines in sections.items() for line in format_section(heading, lines)),
    ]


def _format_own_branch(status: Status) -> list[Line]:
    """Explain why the caller's branch has not landed."""
    land_command = status.trunk.format_command("land")
    if row := _find_own_row(status):
        texts = [f"{row.branch} is at queue position {row.position}: {row.description}."]
        texts += [] if status.progress else [f"To start one, run: {land_command}"]
    elif outcome := status.last_outcome:
        texts = [outcome.reason, *([f"Log: {outcome.log}"] if outcome.log else [])]
    elif status.branch and status.branch != status.trunk.name:
        texts = [f"{status.branch} is not queued. To land it, run: {land_command}"]
    else:
        return []
    first, *others = (Line(localize_commands(text), truncate=False) for text in texts)
    return [first._replace(style="bold"), *others, Line()]


def _find_own_row(status: Status) -> QueueRow | None:
    own_key = (status.branch, status.host)
    return next((row for row in status.queue if (row.branch, row.host) == own_key), None)


def _format_trunk(status: Status) -> Iterator[Line]:
    trunk, sha = status.trunk, status.remote.snapshot.trunk_sha
    text = trunk.name if trunk.is_local else f"{trunk.remote.name}/{trunk.name}"
    if shared := status.remote.shared_state:
        text += f" at {sha:.7} ({shared.landed} landed, {shared.blamed} blamed so far)"
    yield Line(text)
    for failure in status.trunk_failures[-_MAX_ROWS:]:
        step = "" if failure.step in ("", GATE_STEP_NAME) else f" step {failure.step}"
        cause = format_list(failure.failures) or failure.reason
        age = _format_age(status, failure.detection_time)
        yield Line(f"failed{step} {age} ago: {cause}", "red")
        if failure.log:
            yield Line(failure.log, "dim", truncate=False)


def _format_freeze(status: Status) -> Iterator[Line]:
    if (shared := status.remote.shared_state) and shared.freeze:
        yield Line(str(shared.freeze), "yellow", truncate=False)
        command = status.trunk.format_command("lock", "unfreeze")
        yield Line(f"To resume landing, run: {command}", truncate=False)


def _format_lease(status: Status) -> Iterator[Line]:
    if (lease := status.remote.lease) is None:
        yield Line(f"unknown. {status.remote.error}", "yellow", truncate=False)
        return
    if lease.holder is None:
        yield Line(str(lease))
    else:
        holder = "this host" if lease.holder == status.host else lease.holder
        yield Line(f"held by {holder} for {lease.branch or 'no branch'}")
        acquired = f"acquired{' manually' * lease.by_hand} {format_duration(lease.age or 0)} ago"
        remaining = f"with {format_duration(lease.seconds_left or 0)} left"
        yield Line(f"{acquired}, {'expired' if lease.state is LeaseState.EXPIRED else remaining}")
    if lease.line:
        hosts = ["this host" if host == status.host else host for host in lease.line]
        yield Line(f"{format_count(len(hosts), 'host')} waiting: {', '.join(hosts)}")


def _format_queue(status: Status) -> Iterator[Line]:
    own_row = _find_own_row(status)
    rows = [row for row in status.queue if row.position <= _MAX_ROWS or row is own_row]
    width = min(_MAX_BRANCH_WIDTH, max((len(row.branch) for row in rows), default=0))
    for row in rows:
        notes = [_format_age(status, row.submission_time)]
        if row.remaining_seconds is not None:
            notes.append(f"about {format_duration(row.remaining_seconds)} to go")
        notes += ["priority"] * row.priority + [row.host] * (row.host != status.host)
        state = "testing" if row.state == "grading" else row.state
        text = f"{row.position:<3} {row.branch:{width}}  {state:8}  {', '.join(notes)}"
        yield Line(text, _STYLES.get(row.state, ""))
    if omitted_count := len(status.queue) - len(rows):
        yield Line(f"and {omitted_count} more", "dim")
    elif not rows:
        yield Line("empty", "dim")


def _format_runs(status: Status) -> Iterator[Line]:
    if not (progress := status.progress):
        return
    for run in progress.runs:
        subject = format_count(run.size, "change") if run.size else status.trunk.name
        notes = [f"a probe of {subject}" if run.probe else subject]
        notes += [f"step {run.step}"] if run.step else []
        elapsed = run.start_time and _format_age(status, run.start_time)
        notes.append(f"{elapsed} so far" if elapsed else "not started")
        if progress.gate_seconds and not run.probe:
            notes.append(f"usually {format_duration(progress.gate_seconds)}")
        yield Line(f"{run.name}: {', '.join(notes)}", "cyan")
        if run.log:
            yield Line(run.log, "dim", truncate=False)


def _format_slots(status: Status) -> Iterator[Line]:
    if not (slots := status.slots).cap:
        yield Line("no cap", "dim")
        return
    used_count = sum(not holder.is_delegated for holder in slots.holders)
    yield Line(f"{used_count} of {slots.cap} in use, {len(slots.waiters)} waiting")
    for verb, users in (("holds", slots.holders), ("waits", slots.waiters)):
        for user in users[:_MAX_ROWS]:
            age = _format_age(status, user.start_time)
            yield Line(f"{verb} {age:>6}  {user.label} (pid {user.pid}) in {user.worktree}", "dim")


def _format_checkouts(status: Status) -> Iterator[Line]:
    """List the checkouts that no run is using, those with failed teardowns first."""
    run_names = {run.name for run in status.progress.runs} if status.progress else set()
    checkouts = [checkout for checkout in status.checkouts if checkout.name not in run_names]
    checkouts.sort(key=lambda each: (each.state is not CheckoutState.HELD, not each.tries))
    for checkout in checkouts[:_MAX_ROWS]:
        yield from _format_checkout(checkout, status.host)
    if omitted := checkouts[_MAX_ROWS:]:
        yield Line(f"and {len(omitted)} more: {format_command('status', '--json')}", "dim")


def _format_checkout(checkout: CheckoutSummary, host: str | None) -> Iterator[Line]:
    name = checkout.name
    if checkout.gone:
        yield Line(f"{name}: its working copy was deleted", "yellow")
        yield Line(f"  {format_command('release', '--gone')}", truncate=False)
    elif checkout.tries:
        verb = "is held after" if checkout.state is CheckoutState.HELD else "has had"
        failures = format_count(checkout.tries, "failed teardown")
        yield Line(f"{name} {verb} {failures} ({checkout.failure})", "red")
        comment = "" if checkout.host == host else f"  # on {checkout.host}"
        for options in ((), ("--accept-failure",)):
            yield Line(f"  {format_command('release', name, *options)}{comment}", truncate=False)
    else:
        ports = "".join(f", {label} on {port}" for label, port in (checkout.ports or {}).items())
        yield Line(f"{name} is {checkout.state}{ports}")


def _format_recent_outcomes(status: Status) -> Iterator[Line]:
    for outcome in status.recent_outcomes[:_MAX_ROWS]:
        age = _format_age(status, outcome.decision_time)
        host = "" if outcome.host == status.host else f" ({outcome.host})"
        text = f"{outcome.kind:10} {age:>6} ago  {outcome.branch}{host}"
        yield Line(text, _STYLES.get(outcome.kind, ""))


def _format_age(status: Status, timestamp: float) -> str:
    return format_duration(max(0, status.timestamp - timestamp))
