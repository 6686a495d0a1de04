"""`inv mutants`: check that the test of each declared mutant catches it."""

import signal
from collections.abc import Sequence

from batten_invoke.clone import Clone
from batten_invoke.config import CONFIG_FILENAME
from batten_invoke.guards.mutants import MutantResult, check_mutants
from batten_invoke.messages import format_count, print_message


def run_mutants(names: Sequence[str] = ()) -> int:
    """Test the mutants in `names`, or all. Return 0 if every one was caught, and 1 otherwise."""
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # So that the copy is removed.
    verdicts = []
    for result in check_mutants(Clone.from_directory(), names):
        print_message(_format_result(result))
        verdicts.append(result.verdict)
    if not verdicts:
        print_message(f"{CONFIG_FILENAME} has no [[mutant]] table, so nothing was tested.")
        return 0
    caught_count = verdicts.count("caught")
    print_message(f"Caught {caught_count} of {format_count(len(verdicts), 'mutant')}.")
    return int(caught_count < len(verdicts))


def _format_result(result: MutantResult) -> str:
    subject = f"{result.mutant.file}: {result.mutant.name}"
    if result.verdict == "caught":
        return f"caught  {subject}"
    return (
        f"FAILED  {subject} ({result.verdict}): {result.reason}\n        Test: {result.mutant.test}"
        + (f"\n        Log: {result.log}" if result.log else "")
    )
