"""The confirmed failures of trunk, which outlive the driver and which `inv status` shows."""

import time
from contextlib import suppress
from pathlib import Path

from msgspec import Struct, field

from batten_invoke.gate.runner import RunRequest, RunResult
from batten_invoke.git.trunk import Trunk
from batten_invoke.landing.outcomes import MAX_REPORTED_FAILURES
from batten_invoke.serialization import read_cached_record, write_record

_MAX_ENVIRONMENTS = 8


class TrunkFailure(Struct, frozen=True):
    sha: str = field(name="sha")
    fingerprint: str = field(name="fingerprint")  # Of the environment in which it failed.
    selectors: tuple[str, ...] = field(name="selectors")
    step: str = field(name="step")
    failures: tuple[str, ...] = field(name="failures")
    reason: str = field(name="reason")
    log: str | None = field(name="log")
    detection_time: float = field(name="at")


class TrunkFailureRecord(Struct, frozen=True):
    failures: tuple[TrunkFailure, ...] = field(name="failures")


def read_trunk_failures(trunk: Trunk, sha: str) -> list[TrunkFailure]:
    """Return the failures of `trunk` at commit `sha`, one per environment, oldest first."""
    record = read_cached_record(TrunkFailureRecord, _get_path(trunk))
    return [failure for failure in (record.failures if record else ()) if failure.sha == sha]


def find_trunk_selectors(trunk: Trunk, sha: str, fingerprint: str) -> tuple[str, ...] | None:
    """Return what commit `sha` fails in the environment `fingerprint`, or None if nothing."""
    failures = read_trunk_failures(trunk, sha)
    return next((each.selectors for each in failures if each.fingerprint == fingerprint), None)


def record_trunk_failure(trunk: Trunk, request: RunRequest, result: RunResult) -> None:
    """Store the `result` of the baseline run `request`, which has been confirmed."""
    failure = TrunkFailure(
        request.sha,
        request.environment.fingerprint,
        result.selectors[:MAX_REPORTED_FAILURES],
        result.step,
        result.failures[:MAX_REPORTED_FAILURES],
        result.reason,
        result.log,
        time.time(),
    )
    _replace_failure(trunk, request, failure)


def record_trunk_pass(trunk: Trunk, request: RunRequest) -> None:
    """Remove the stored failure if the passed baseline run `request` covers it."""
    selectors = find_trunk_selectors(trunk, request.sha, request.environment.fingerprint)
    selected = set(request.selected_test_ids)
    if selectors is not None and (not selected or (selectors and selected.issuperset(selectors))):
        _replace_failure(trunk, request)


def _replace_failure(trunk: Trunk, request: RunRequest, *replacement: TrunkFailure) -> None:
    failures = read_trunk_failures(trunk, request.sha)
    others = [each for each in failures if each.fingerprint != request.environment.fingerprint]
    record = TrunkFailureRecord((*others, *replacement)[-_MAX_ENVIRONMENTS:])
    with suppress(OSError):  # The record only saves runs.
        write_record(_get_path(trunk), record, sync=False)


def _get_path(trunk: Trunk) -> Path:
    return trunk.state_directory / "trunk-failures.json"
