"""`inv checks`: show the verdict of the forge's required checks on a commit."""

from json import dumps

from batten_invoke.clone import Clone
from batten_invoke.config import CONFIG_FILENAME, Config, load_config
from batten_invoke.errors import InvalidRequestError
from batten_invoke.forge.check_status import CheckSummary, evaluate_checks
from batten_invoke.forge.connection import connect_to_forge
from batten_invoke.forge.diagnostics import INTERACTIVE_RETRY_TIMEOUT
from batten_invoke.gate.runner import Verdict
from batten_invoke.git.cli import Git
from batten_invoke.git.remote import is_sha
from batten_invoke.git.trunk import Trunk
from batten_invoke.messages import print_message

_EXIT_STATUSES = {Verdict.PASSED: 0, Verdict.FAILED: 1, Verdict.NONE: 3}
_DESCRIPTIONS = {Verdict.PASSED: "passed", Verdict.FAILED: "failed", Verdict.NONE: "has no verdict"}


def run_checks(revision: str = "HEAD", *, to: str = "", json: bool = False) -> int:
    """Print the checks that the trunk `to` requires of `revision`. Return the exit status."""
    sha, summary = read_checks(Trunk.from_clone(Clone.from_directory(), to or None), revision)
    if json:
        checks = [
            {"name": check.name, "state": check.state, "detail": check.detail, "url": check.url}
            for check in summary.checks
        ]
        print(dumps({"sha": sha, "verdict": summary.verdict, "checks": checks}))
    print_message(f"{sha[:7]} {_DESCRIPTIONS[summary.verdict]}.")
    for check in summary.checks:
        print_message(f"  {check.name}: {check.detail}  {check.url or ''}".rstrip())
    return _EXIT_STATUSES[summary.verdict]


def read_checks(trunk: Trunk, revision: str) -> tuple[str, CheckSummary]:
    """Return the SHA of `revision`, and the state of the checks that `trunk` requires of it."""
    worktree = trunk.clone.worktree
    sha = revision if is_sha(revision) else Git(worktree).resolve_commit(revision)
    if sha is None:
        raise InvalidRequestError(
            f"{revision} is not a commit in this clone. Fetch it, or give its full SHA."
        )
    policy = trunk.read_policy(trunk.fetch_tip()) or Config()
    if not (config := policy.checks or load_config(worktree).checks):
        raise InvalidRequestError(
            f"{CONFIG_FILENAME} has no [checks] table, so no forge tests {trunk.name}. "
            'Add one, with forge = "github" or forge = "gitea".'
        )
    with connect_to_forge(trunk, config, retry_timeout=INTERACTIVE_RETRY_TIMEOUT) as forge:
        required = forge.get_required_checks(config)
        return sha, evaluate_checks(forge.fetch_check_report(sha), required)
