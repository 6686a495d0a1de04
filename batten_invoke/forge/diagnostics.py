"""Find the settings on the forge that would block or degrade landing."""

import os
from collections.abc import Iterator

from batten_invoke.config import ChecksConfig
from batten_invoke.errors import Diagnostic
from batten_invoke.forge.connection import connect_to_forge
from batten_invoke.forge.interface import Forge
from batten_invoke.forge.transport import RequestRejectedError
from batten_invoke.git.host_records import HOST_REF_PREFIX
from batten_invoke.git.remote import AtomicPushUnsupportedError, PushError, RefUpdate
from batten_invoke.git.trunk import Trunk
from batten_invoke.messages import format_list

INTERACTIVE_RETRY_TIMEOUT = 5  # For a command that a user is waiting for.
_LANDING_REF_COUNT = 3  # Trunk, the lease and the shared state.


def diagnose_forge(trunk: Trunk, checks: ChecksConfig) -> list[Diagnostic]:
    """Return whatever would block or degrade landing on `trunk`. Raises UnavailableError."""
    with connect_to_forge(trunk, checks, retry_timeout=INTERACTIVE_RETRY_TIMEOUT) as forge:
        address = forge.api.address
        if address.token is None:
            problem = f"There is no token for {address.api_url}."
            return [Diagnostic(problem, address.token_remediation)]
        try:
            trunk_sha = trunk.fetch_tip()
            return [
                *_diagnose_check_names(forge, trunk_sha),
                *find_landing_blockers(forge, trunk_sha),
                *forge.find_limitations(),
                *_diagnose_dismissal_rule(forge),
                *_diagnose_push_policy(trunk),
            ]
        except RequestRejectedError as error:
            problem, remediation = error.diagnostic
            return [Diagnostic(problem, remediation or address.token_remediation)]


def find_landing_blockers(forge: Forge, trunk_sha: str) -> list[Diagnostic]:
    """Return the rules and missing permissions that would fail a landing on `trunk_sha`."""
    try:
        forge.fetch_check_report(trunk_sha)
    except RequestRejectedError as error:
        return [error.diagnostic]
    if forge.is_read_only():
        remediation = forge.api.address.token_remediation
        return [Diagnostic("The token cannot write to the repository.", remediation)]
    blockers = list(forge.find_blockers())
    is_signing = forge.trunk.git.query_output("config", "--bool", "commit.gpgSign") == "true"
    if forge.requires_signatures() and not is_signing:
        blockers.append(
            Diagnostic(
                f'"Require signed commits" on {forge.trunk.name} rejects the commits that landing '
                "rebases, because git is not set to sign them.",
                "Set up a signing key, and run: git config commit.gpgSign true",
            )
        )
    return blockers


def _diagnose_check_names(forge: Forge, trunk_sha: str) -> Iterator[Diagnostic]:
    name = forge.trunk.name
    required = forge.get_required_checks(forge.config)
    report = forge.fetch_check_report(trunk_sha)
    reported_names = sorted({check.name for check in report.checks})
    hint = f" The tip of {name} has: {format_list(reported_names, 10)}" if reported_names else ""
    if not required:
        yield Diagnostic(
            f"No check is required on {name}.",
            f"Require one in the forge's branch protection, or set checks.required.{hint}",
        )
        return
    required_names = {check.name for check in required}
    if omitted := sorted(
        check.name
        for check in forge.get_enforced_checks()
        if not any(map(check.matches_name, required_names))
        and forge.parse_job_name(check.name) not in required_names
    ):
        yield Diagnostic(
            f"The forge also requires {format_list(omitted)}, which landing does not wait for.",
            "Add it to checks.required, or remove that key.",
        )
    unreported = sorted(check.name for check in required if not report.filter_checks([check]))
    if reported_names and unreported:
        yield Diagnostic(
            f"{format_list(unreported)} is required, but was never reported on the tip of {name}.",
            f"If it is misspelt, correct it.{hint}",
        )


def _diagnose_dismissal_rule(forge: Forge) -> Iterator[Diagnostic]:
    rule = forge.find_dismissal_rule()
    if rule is None or rule.allows_disjoint_rebase:
        return
    if not (rule.can_bypass and forge.config.via == "try-branch"):
        name = forge.trunk.name
        yield Diagnostic(
            f"{rule.format_problem(name)} A pull request that is behind {name} is refused.",
            rule.format_remediation(),
        )


def _diagnose_push_policy(trunk: Trunk) -> Iterator[Diagnostic]:
    """Push as many refs at once as a landing does, because no API reports a limit on that."""
    remote = trunk.remote
    prefix = f"{HOST_REF_PREFIX}{trunk.clone.host}/doctor-"
    branches = [f"{prefix}{index}" for index in range(_LANDING_REF_COUNT)]
    sha, heads = remote.create_commit(f"doctor\nnonce: {os.urandom(16).hex()}"), remote.list_heads()
    try:
        remote.push_updates(*(RefUpdate(branch, heads.get(branch), sha) for branch in branches))
    except AtomicPushUnsupportedError as error:
        yield Diagnostic(
            f"{error} Landing then updates the lease and {trunk.name} in separate pushes.",
            f"In the repository's push policy, allow at least {_LANDING_REF_COUNT} branches.",
        )
    except PushError:
        pass  # The doctor's check of the remote reports it.
    else:
        remote.delete_branches(*branches)
