"""`land`: prints the progress of each branch, then its outcome and the next command."""

import sys
import time
from collections.abc import Sequence
from contextlib import ExitStack, suppress

from batten_invoke.clone import Clone
from batten_invoke.commands.outcome_format import (
    EXIT_STATUSES,
    build_outcome_json,
    format_conflicts,
    format_outcome,
)
from batten_invoke.commands.terminal import ignore_broken_pipe, print_json
from batten_invoke.errors import BattenError
from batten_invoke.git.cli import share_object_reader
from batten_invoke.git.trunk import Trunk
from batten_invoke.landing.client.landing_client import LandingClient
from batten_invoke.landing.client.local_branch import LocalBranch, find_branches
from batten_invoke.landing.client.options import LandOptions
from batten_invoke.landing.client.outcomes import build_exception_outcome
from batten_invoke.landing.progress import SubmissionStatus, get_notification_directory
from batten_invoke.landing.submission import Conflict, Outcome
from batten_invoke.messages import (
    escape_control_characters,
    format_duration,
    localize_commands,
    print_message,
)
from batten_invoke.serialization import read_record


def run_land(
    options: LandOptions, names: Sequence[str], as_json: bool, clone: Clone | None = None
) -> int:
    """Land or withdraw the branches `names`, by default the current one. Return the exit status."""
    names = list(dict.fromkeys(names))
    with OutcomeReporter(options, as_json) as reporter:
        try:
            options.check_consistency(len(names))
            clone = clone or Clone.from_directory()
            with share_object_reader(clone):
                trunk = Trunk.from_clone(clone, options.to)
                branches = find_branches(trunk, options, names)
                client = LandingClient(trunk, options, reporter)
                if options.dry_run:
                    client.predict_outcomes(branches)
                elif options.withdraw:
                    client.withdraw_branches(branches)
                else:
                    client.land_branches(branches)
        except Exception as error:  # It concerns every branch that has no outcome yet.
            for name in names[len(reporter.exit_statuses) :] or [""]:
                reporter.show_outcome(build_exception_outcome(error, name))
        else:
            with suppress(BattenError, OSError):
                _print_held_checkouts(trunk)
    return max(reporter.exit_statuses)


class OutcomeReporter(ExitStack):
    """Shows a status as one live line on a terminal, and otherwise as a line for each change."""

    def __init__(self, options: LandOptions, as_json: bool) -> None:
        super().__init__()
        self.exit_statuses: list[int] = []
        self._options = options
        self._as_json = as_json
        self._start_time = time.monotonic()
        self._status_text = ""
        self._has_warned = self._is_live = False

    def show_status(self, status: SubmissionStatus) -> None:
        if status.warning and not self._has_warned:
            self._has_warned = True
            print_message(status.warning)
        position = f" is number {status.position} in the queue" if status.position else ""
        previous_text = self._status_text
        self._status_text = f"{status.branch}{position}: {localize_commands(status.step)}"
        # The live line starts with the first status, so that it cannot erase a hook's output.
        if not previous_text and sys.stderr.isatty():
            self._start_live_line()
        if self._status_text != previous_text and not self._is_live:
            print_message(self._format_line())

    def show_outcome(self, outcome: Outcome, branch: LocalBranch | None = None) -> None:
        self._reset_status()
        trunk = branch.trunk if branch else None
        is_current = branch.is_current if branch else not outcome.branch
        print_message(format_outcome(outcome, trunk, self._options, is_current=is_current))
        if self._as_json:
            with ignore_broken_pipe():
                print_json(build_outcome_json(outcome, self._options))
        self.exit_statuses.append(EXIT_STATUSES[outcome.kind])

    def show_conflicts(self, branch: str, conflicts: Sequence[Conflict]) -> None:
        print_message(
            f"Warning: {branch} conflicts with a change ahead of it, and is refused if that lands."
            f"\n{format_conflicts(conflicts)}"
        )

    def write_hook_output(self, output: bytes) -> None:
        self._reset_status()
        sys.stderr.buffer.write(output)
        sys.stderr.buffer.flush()

    def _reset_status(self) -> None:
        self.close()  # Erases the live line.
        self._status_text = ""
        self._has_warned = self._is_live = False

    def _start_live_line(self) -> None:
        from rich.console import Console
        from rich.live import Live
        from rich.text import Text

        live = Live(
            console=Console(stderr=True),
            get_renderable=lambda: Text(escape_control_characters(self._format_line()), "dim"),
            transient=True,
            redirect_stdout=False,
        )
        self._is_live = self.enter_context(live).console.is_interactive

    def _format_line(self) -> str:
        return f"{self._status_text} ({format_duration(time.monotonic() - self._start_time)})"


def _print_held_checkouts(trunk: Trunk) -> None:
    """Report each newly held checkout. Only the client that removes its record reports it."""
    for path in sorted(get_notification_directory(trunk).glob("*.json")):
        from batten_invoke.checkouts.teardown_worker import HeldCheckout, format_held_checkout

        with suppress(BattenError, OSError):
            try:
                held_checkout = read_record(HeldCheckout, path)
            finally:
                path.unlink()
            if held_checkout:
                print_message(format_held_checkout(held_checkout))
