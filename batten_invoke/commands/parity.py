"""`inv parity`: lint the workflows for jobs that run without checking the lease."""

from batten_invoke.clone import Clone
from batten_invoke.guards.vendoring import read_workflow_step
from batten_invoke.guards.workflow_lint import find_workflows, lint_workflows
from batten_invoke.messages import format_count, print_message


def run_parity(*, step: bool = False) -> int:
    """Print the workflows' faults, or with `step` the precondition step. Return 1 on a fault."""
    if step:
        print(read_workflow_step(), end="")
        return 0
    root = Clone.from_directory().worktree
    diagnostics = lint_workflows(root)
    for diagnostic in diagnostics:
        print_message(f"{diagnostic.problem} {diagnostic.remediation}")
    if not diagnostics:
        print_message(f"No findings in {format_count(len(find_workflows(root)), 'workflow')}.")
    return int(bool(diagnostics))
