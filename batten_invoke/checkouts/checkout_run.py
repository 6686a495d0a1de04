"""One local run: which of its steps are cached, and executing the others in checkouts."""

import math
import re
import time
from collections.abc import Collection, Iterable
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from itertools import count, takewhile
from pathlib import Path
from threading import Event

from batten_invoke.checkouts.allocation import WorkingCopyPool
from batten_invoke.checkouts.bytecode import preserve_bytecode
from batten_invoke.checkouts.change_variables import (
    WITHHELD_VARIABLES,
    is_change_named_by_commands,
    is_change_named_by_files,
    may_have_read_changed_paths,
    write_change_variables,
)
from batten_invoke.checkouts.gate_command import GateCommands
from batten_invoke.checkouts.kept_paths import KeptPaths
from batten_invoke.checkouts.provisioning import PreparedCheckout, prepare_checkout
from batten_invoke.checkouts.registry import RegistryEntry
from batten_invoke.checkouts.run_logs import append_log_note
from batten_invoke.checkouts.setup_snapshot import SetupSnapshot
from batten_invoke.checkouts.teardown_worker import TeardownWorker
from batten_invoke.checkouts.working_copy import (
    ProvisioningStoppedError,
    UnpushedSubmoduleError,
    hide_history,
    mark_absent_paths,
    populate_working_copy,
)
from batten_invoke.clone import Clone
from batten_invoke.config import CONFIG_FILENAME
from batten_invoke.errors import UnavailableError
from batten_invoke.gate.result_cache import ResultCache
from batten_invoke.gate.runner import RunRequest, RunResult, StartCallback, Verdict
from batten_invoke.gate.step_inputs import StepInputs
from batten_invoke.gate.steps import SelectedStep, build_selectors, select_steps
from batten_invoke.git.cli import Git
from batten_invoke.isolation.environment import is_environment_intact
from batten_invoke.messages import format_list
from batten_invoke.slots.semaphore import Slot

STOPPED_RESULT = RunResult(Verdict.NONE, "stopped")


class CheckoutRun:
    """The progress of `request` through its steps."""

    def __init__(
        self,
        clone: Clone,
        teardown_worker: TeardownWorker,
        request: RunRequest,
        stop: Event,
        on_start: StartCallback,
    ) -> None:
        self.request = request
        self.pending_steps = select_steps(request.policies, request.selected_test_ids)
        self._clone = clone
        self._teardown_worker = teardown_worker
        self._stop = stop
        self._on_start = on_start
        self._cache = ResultCache(clone.state_directory)
        self._inputs = StepInputs(Git(clone.main_directory), request)
        self._log: Path | None = None
        self._cached_names: list[str] = []
        self._step_seconds: dict[str, float] = {}
        self._seconds = 0.0
        self._has_read_change = False
        self._used_kept_paths = False  # In the latest checkout.

    def skip_cached_steps(self) -> bool:
        """Skip the steps that have passed on identical inputs, and return whether any remains."""
        if self.request.members:  # A baseline must show whether trunk passes now.
            for step in list(self.pending_steps):
                if self._cache.has_pass(self._inputs.list_keys(step)):
                    self.pending_steps.remove(step)
                    self._cached_names.append(step.config.name)
        return bool(self.pending_steps)

    def run_pending_steps(self, name: str, slot: Slot, cap: int, *, clean: bool) -> RunResult:
        """Run in the checkouts `name`, `name`-2 and so on, until a step does not pass.

        They write to one new log. With `clean`, they reuse nothing that an earlier run left.
        """
        self._log = None
        result = RunResult(Verdict.PASSED)
        names = (name if number == 1 else f"{name}-{number}" for number in count(1))
        sha, environment = self.request.sha, self.request.environment
        try:
            # A concurrent run may pass a pending step at any time.
            while result.verdict is Verdict.PASSED and self.skip_cached_steps():
                with self._teardown_worker.open_checkout(next(names), sha, environment) as entry:
                    result = self._run_in_checkout(entry, slot, cap, clean)
        except ProvisioningStoppedError:
            result = STOPPED_RESULT
        except UnpushedSubmoduleError as error:  # One change caused it, so the batch is bisected.
            result = RunResult(Verdict.FAILED, str(error))
        except (UnavailableError, OSError) as error:
            result = RunResult(Verdict.NONE, f"cannot prepare the checkout: {error}")
        return self.add_totals(result)

    def add_totals(self, result: RunResult) -> RunResult:
        """Return `result`, which is that of the last checkout, as the result of the whole run."""
        return replace(
            result,
            log=str(self._log) if self._log else None,
            seconds=self._seconds,
            cached_steps=tuple(dict.fromkeys(self._cached_names)),
            step_seconds=self._step_seconds,
            may_depend_on_changed_paths=self._has_read_change,
            used_kept_paths=self._used_kept_paths,
        )

    def _run_in_checkout(
        self, entry: RegistryEntry, slot: Slot, cap: int, clean: bool
    ) -> RunResult:
        """Run as many of the pending steps as can share the checkout of `entry`."""
        request, first = self.request, self.pending_steps[0]
        steps = list(takewhile(lambda step: _can_share_checkout(step, first), self.pending_steps))
        directory = WorkingCopyPool(self._clone).claim_copy(entry.path, first.config.paths)
        kept_paths = self._populate_copy(directory, steps, clean)
        sees_commit = first.config.paths is None or self._configure_partial_copy(directory, first)
        prepared = prepare_checkout(
            entry, directory, request.policies, request.environment, self._log
        )
        if self._stop.is_set():
            return STOPPED_RESULT
        variables = (
            write_change_variables(prepared, request.base_sha, request.changed_paths)
            if sees_commit
            else WITHHELD_VARIABLES
        )
        self._report_start(prepared, first)
        start_time = time.monotonic()
        deadline = start_time + (request.provisional_timeout or math.inf) - self._seconds
        context = prepared.build_context(first.policy, slot, self._stop)
        commands = GateCommands(
            prepared, first.policy, context, variables, cap, deadline, self._on_start
        )
        try:
            result = self._run_setup(commands, steps, kept_paths)
            if result.verdict is Verdict.PASSED:
                result = self._run_steps(commands, steps, sees_commit)
        finally:
            self._seconds += time.monotonic() - start_time
        self._has_read_change |= sees_commit and may_have_read_changed_paths(variables)
        if result.verdict is Verdict.PASSED:
            kept_paths.record_pass()
        elif result.verdict is Verdict.FAILED and first.config.paths and not result.hint:
            result = replace(result, hint=self._format_paths_hint(first.config.paths, result))
        return result

    def _populate_copy(self, directory: Path, steps: list[SelectedStep], clean: bool) -> KeptPaths:
        clone, request, patterns = self._clone, self.request, steps[0].config.paths
        entries = None if patterns is None else self._inputs.list_entries(patterns)
        kept_paths = KeptPaths(clone, directory, request.sha, steps[0].policy, request.environment)
        populate = partial(
            populate_working_copy, clone, directory, request.sha, stop=self._stop, entries=entries
        )
        keep_bytecode = self._is_probe_of_changes(steps) and not clean
        with preserve_bytecode(clone, directory, request.sha) if keep_bytecode else nullcontext():
            kept_paths.populate_copy(populate, request.base_sha, reuse=not clean)
        self._used_kept_paths = kept_paths.is_reused
        return kept_paths

    def _is_probe_of_changes(self, steps: list[SelectedStep]) -> bool:
        """Return False for a baseline run, and if a step runs in full, since its pass is cached."""
        return bool(self.request.members) and all(step.test_ids for step in steps)

    def _configure_partial_copy(self, directory: Path, step: SelectedStep) -> bool:
        """Return whether `step` asks for the change. If not, hide the history in `directory`."""
        sha = self.request.sha
        if is_change_named_by_commands(step) or is_change_named_by_files(directory):
            absent_paths = self._inputs.list_absent_paths(step.config.paths or ())
            mark_absent_paths(directory, sha, absent_paths)
            return True
        hide_history(directory, sha)
        return False

    def _report_start(self, prepared: PreparedCheckout, step: SelectedStep) -> None:
        is_new_log, self._log = self._log is None, prepared.log
        if is_new_log and self._cached_names:
            append_log_note(self._log, f"cached steps: {', '.join(self._cached_names)}")
        name = prepared.entry.checkout.name
        append_log_note(self._log, f"{name} at {self.request.sha}, in {prepared.directory}")
        if step.policy.step:
            self._on_start(str(self._log), step.config.name)
        elif is_new_log:
            self._on_start(str(self._log))

    def _run_setup(
        self, commands: GateCommands, steps: list[SelectedStep], kept_paths: KeptPaths
    ) -> RunResult:
        if kept_paths.has_setup_output and self._is_probe_of_changes(steps):
            append_log_note(commands.prepared.log, "setup is skipped: its output was kept")
            return RunResult(Verdict.PASSED)
        result = commands.run_setup()
        if result.verdict is Verdict.PASSED:
            kept_paths.inspect_setup_output()
            return result
        step = steps[0]
        name = step.config.name if step.config.paths else ""  # Its `paths` may be the cause.
        is_failure = result.verdict is Verdict.FAILED
        selectors = build_selectors(step.policy, name, ()) if is_failure else ()
        return replace(result, step=name, step_selectors=selectors)

    def _run_steps(
        self, commands: GateCommands, steps: list[SelectedStep], sees_commit: bool
    ) -> RunResult:
        """Run `steps`, until one does not pass or makes the checkout unusable."""
        snapshot = self._take_snapshot(commands) if len(steps) > 1 else None
        for step in steps:
            if snapshot and step is not steps[0]:
                if not snapshot.restore_checkout():
                    break
                self._on_start(str(self._log), step.config.name)
            result = commands.run_step(step)
            self._record_result(step, result, sees_commit)
            if result.verdict is not Verdict.PASSED:
                removed_paths = snapshot.removed_paths if snapshot else ()
                return replace(result, hint=_format_removal_hint(removed_paths, result))
        return result

    def _take_snapshot(self, commands: GateCommands) -> SetupSnapshot:
        paths, keep = self._inputs.entries_by_path, commands.policy.checkout.keep
        return SetupSnapshot(commands.prepared, self.request.sha, paths, keep)

    def _record_result(self, step: SelectedStep, result: RunResult, sees_commit: bool) -> None:
        for name, seconds in result.step_seconds.items():
            self._step_seconds[name] = self._step_seconds.get(name, 0) + seconds
        keys = self._inputs.list_keys(step)
        if result.verdict is Verdict.PASSED:
            self.pending_steps.remove(step)
            # A neighbour may have installed a package while the step was running.
            if keys and not step.test_ids and is_environment_intact(self.request.environment):
                self._cache.record_pass(keys[0] if sees_commit else keys[-1])
        elif result.verdict is Verdict.FAILED and not result.is_provisional:
            self._cache.remove_passes(keys)

    def _format_paths_hint(self, patterns: tuple[str, ...], result: RunResult) -> str:
        named = _find_named_paths(self._inputs.list_absent_paths(patterns), result.tail)
        absent = f", which omit {format_list(named)}" if named else ""
        return (
            f"Step {result.step} and checkout.setup had only the files in its `paths`{absent}. "
            f"If they need another file, first land a {CONFIG_FILENAME} that adds it to `paths`."
        )


def _can_share_checkout(step: SelectedStep, other: SelectedStep) -> bool:
    if (step.policy, step.config.paths) != (other.policy, other.config.paths):
        return False
    is_named = is_change_named_by_commands
    return step.config.paths is None or is_named(step) == is_named(other)


def _format_removal_hint(removed_paths: Collection[str], result: RunResult) -> str:
    if not (named := _find_named_paths(removed_paths, result.tail)):
        return ""
    return (
        f"Steps are independent, so an earlier step's output was removed: {format_list(named)}. "
        f"Create it in checkout.setup, or in the command of step {result.step}."
    )


def _find_named_paths(paths: Iterable[str], output: str) -> list[str]:
    """Return those of `paths` that `output` names, alone or as the directory of another path."""
    words = {Path(word.rstrip(".")) for word in re.findall(r"[\w./@+-]+", output)}
    names = {str(path) for word in words for path in (word, *word.parents)}
    return sorted(names.intersection(paths))
