"""`inv verify`: run the gate in the caller's worktree."""

from textwrap import indent

from batten_invoke.checkouts.verification import find_unmodified_head, verify_worktree
from batten_invoke.clone import Clone
from batten_invoke.gate.receipts import is_verified
from batten_invoke.gate.runner import RunResult, Verdict
from batten_invoke.git.trunk import Trunk
from batten_invoke.messages import format_duration, format_list, print_message
from batten_invoke.policy import load_trunk_policy, load_worktree_policy, resolve_trunk_sha


def run_verify(*, to: str = "", own_policy: bool = False) -> int:
    """Run the gate of the trunk `to`, or with `own_policy` the worktree's. Return 0 on a pass."""
    clone = Clone.from_directory()
    trunk = Trunk.from_clone(clone, to or None)
    if own_policy:
        policy = load_worktree_policy(trunk)
    else:
        policy = load_trunk_policy(trunk, resolve_trunk_sha(trunk))
    result = verify_worktree(trunk, policy, update_receipt=not own_policy, on_message=print_message)
    if result.verdict is not Verdict.PASSED:
        print_message(_format_failure(result, has_steps=bool(policy.step)))
        return 1
    sha = find_unmodified_head(clone)
    has_receipt = sha and not own_policy and is_verified(clone, sha, policy)
    receipt = f"{sha:.7} is verified." if has_receipt else "No commit is recorded as verified."
    print_message(f"Passed in {format_duration(result.seconds)}. {receipt}")
    return 0


def _format_failure(result: RunResult, *, has_steps: bool) -> str:
    verdict = "Failed" if result.verdict is Verdict.FAILED else "No verdict"
    failures = f": {format_list(result.failures)}" if result.failures else ""
    step = f" in step {result.step}" if has_steps and result.step else ""
    summary = f"{verdict}{step} ({result.reason}){failures}. Log: {result.log}"
    rerun = result.rerun_command and f"To reproduce it, run: {result.rerun_command}"
    return "\n".join(filter(None, [indent(result.tail, "  "), summary, rerun]))
