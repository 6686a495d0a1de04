"""The checks of `inv doctor`: everything that landing needs, one subject at a time.

They write nothing but one branch on the remote, which nothing else reads.
"""

import os
import re
import shlex
import shutil
import tempfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Literal, NamedTuple, TypeVar

import portalocker
import psutil

from batten_invoke.checkouts.inventory import create_report_store, find_leftovers, list_checkouts
from batten_invoke.checkouts.registry import read_registry
from batten_invoke.checkouts.state_machine import CheckoutState
from batten_invoke.clone import Clone, create_machine_directory
from batten_invoke.config import (
    CONFIG_FILENAME,
    Config,
    list_gate_commands,
    load_config,
    parse_policy,
    read_config_file,
)
from batten_invoke.errors import (
    BattenError,
    CorruptRecordError,
    Diagnostic,
    InvalidRequestError,
    UnsupportedFormatError,
)
from batten_invoke.forge.diagnostics import diagnose_forge
from batten_invoke.gate.steps import list_steps
from batten_invoke.git.cli import Git
from batten_invoke.git.host_records import HOST_REF_PREFIX
from batten_invoke.git.remote import Heads, PushError, PushTimeoutError, RefUpdate
from batten_invoke.git.trunk import Trunk
from batten_invoke.guards.uncapped_commands import find_uncapped_commands
from batten_invoke.guards.vendoring import find_stale_precondition
from batten_invoke.guards.workflow_lint import find_workflows, lint_workflows
from batten_invoke.landing.queue_store import MAX_OUTCOMES, QueueStore
from batten_invoke.landing.shared_state import SharedStateRef
from batten_invoke.lease.lease_status import read_lease_status
from batten_invoke.lease.refs import LeaseWaiters
from batten_invoke.lease.wire_format import TRY_PREFIX
from batten_invoke.messages import MODULE_COMMAND, format_command, format_count
from batten_invoke.onboarding import integrations, tasks_module
from batten_invoke.onboarding.command_analysis import is_vacuous
from batten_invoke.onboarding.gate_environment import GateEnvironment, find_activation_command
from batten_invoke.serialization import create_mutex, decode_record
from batten_invoke.slots.context import has_slot_marker
from batten_invoke.slots.semaphore import SlotSemaphore, load_queue_config

_UPGRADE = "Install a later release of batten-invoke."
_MIN_GIT_VERSION = [2, 38]

_T = TypeVar("_T")
_CheckResult = tuple[str, Iterable[Diagnostic]]  # A summary, and the faults.


class CheckReport(NamedTuple):
    subject: str
    # "unknown": the check could not run. "skipped": it depends on a subject that is not ok.
    state: Literal["ok", "warning", "fault", "unknown", "skipped"]
    summary: str = ""
    diagnostics: tuple[Diagnostic, ...] = ()


class _MissingPrerequisiteError(Exception):
    pass


def run_diagnostics() -> Iterator[CheckReport]:
    """Yield the report of each subject as soon as it has been checked."""
    yield (git_report := _run_check("git", _check_git))
    if git_report.state != "ok":
        return
    checker = _CloneChecker(Clone.from_directory())
    yield _run_check("remote", checker.check_remote)
    yield _run_check("config", checker.check_config)
    yield _run_check("gate", checker.check_gate)
    yield _run_check("tasks", checker.check_tasks)
    yield _run_check("lease", checker.check_lease)
    yield _run_check("slots", checker.check_slots)
    yield _run_check("cap", checker.check_cap, severity="warning")
    yield _run_check("token", checker.check_token)
    yield _run_check("workflows", checker.check_workflows)
    yield _run_check("agents", checker.check_agents)
    yield _run_check("checkouts", checker.check_checkouts)
    yield _run_check("disk", checker.check_disk)


def _run_check(
    subject: str, check: Callable[[], _CheckResult], severity: Literal["warning", "fault"] = "fault"
) -> CheckReport:
    """Run `check`, and report its error instead of raising it, so that the other checks run."""
    try:
        summary, diagnostics = check()
        diagnostics = tuple(dict.fromkeys(diagnostics))
        return CheckReport(subject, severity if diagnostics else "ok", summary, diagnostics)
    except _MissingPrerequisiteError as error:
        return CheckReport(subject, "skipped", f"it needs {error}")
    except (BattenError, OSError) as error:
        retry = f"Correct that, then run: {format_command('doctor')}"
        remediation = _UPGRADE if isinstance(error, UnsupportedFormatError) else retry
        diagnostics = (Diagnostic(str(error), remediation),)
        is_fault = isinstance(error, InvalidRequestError)
        return CheckReport(subject, "fault" if is_fault else "unknown", "", diagnostics)


def _check_git() -> _CheckResult:
    version = Git(Path("/"))("version").removeprefix("git version ")
    if [int(number) for number in re.findall(r"\d+", version)[:2]] >= _MIN_GIT_VERSION:
        return version, []
    remediation = "Install 2.38 or later: https://git-scm.com/downloads"
    return version, [Diagnostic(f"git {version} is too old.", remediation)]


class _CloneChecker:
    """`check_remote` and `check_config` run first, and store what the other checks need."""

    def __init__(self, clone: Clone) -> None:
        self._clone = clone
        self._root = clone.worktree
        self._environment = GateEnvironment(clone.worktree)
        self._trunk: Trunk | None = None
        self._heads: Heads | None = None
        self._policy: Config | None = None

    def check_remote(self) -> _CheckResult:
        self._require_valid_table("land")
        self._trunk = trunk = Trunk.from_clone(self._clone)
        remote = trunk.remote
        heads = remote.list_heads()
        if trunk.name not in heads and not trunk.is_local and trunk.git.resolve_commit(trunk.name):
            push = shlex.join(["git", "push", "-u", remote.name, trunk.name])
            return "", [Diagnostic(f"{remote.name} has no {trunk.name}.", f"Run: {push}")]
        trunk.fetch_tip(heads)
        self._heads = heads
        if conflicts := [*_find_ref_conflicts(trunk, heads)]:
            return "", conflicts
        if trunk.is_local:
            return f"none, so changes land on this clone's {trunk.name}", []
        return _check_pushes(trunk)

    def check_config(self) -> _CheckResult:
        trunk, diagnostics = self._trunk, []
        sha = trunk and (self._heads[trunk.name] if self._heads else trunk.get_tracking_sha())
        try:
            self._policy = trunk.read_policy(sha) if trunk and sha else None
        except InvalidRequestError as error:
            land = format_command("land", "--own-policy")
            diagnostics.append(Diagnostic(str(error), f"Correct it on a branch, then run: {land}"))
        if (data := read_config_file(self._root)) is None:
            if self._policy or diagnostics:
                return f"{CONFIG_FILENAME} is on trunk, but not in this worktree", diagnostics
            remediation = f"Run: {format_command('init')}"
            return "", [Diagnostic(f"There is no {CONFIG_FILENAME}.", remediation)]
        own_policy = parse_policy(data, CONFIG_FILENAME)
        if self._policy is None:
            self._policy = own_policy
            return f"{CONFIG_FILENAME} is valid, and not on trunk yet", diagnostics
        note = (
            "" if own_policy == self._policy else ". Trunk's differs, and is the one that applies"
        )
        return f"{CONFIG_FILENAME} is valid{note}", diagnostics

    def check_gate(self) -> _CheckResult:
        policy = self._require_policy()
        checkout, steps = policy.checkout, list_steps(policy)
        diagnostics = self._environment.find_missing_programs(checkout.setup or "")
        for command in filter(
            None, (*list_gate_commands(policy), checkout.release, checkout.preview)
        ):
            diagnostics += self._environment.find_missing_programs(command, checkout.setup)
        # With [checks] the forge tests each change, so the local gate need not.
        if not policy.checks:
            remediation = f"Replace it in {CONFIG_FILENAME} with a command that can fail."
            commands = [step.command for step in steps if is_vacuous(step.command)]
            diagnostics += [
                Diagnostic(f"`{each}` tests nothing.", remediation) for each in commands
            ]
        return policy.land.gate or ", ".join(step.name for step in steps), diagnostics

    def check_tasks(self) -> _CheckResult:
        if tasks_module.is_tool_install():
            fault = tasks_module.find_tool_path_fault()
            return f"{tasks_module.TOOL_COMMAND} land, installed as a tool", filter(None, [fault])
        file, land_name = tasks_module.read_tasks_module(self._root), None
        try:
            if file.data and tasks_module.is_invoke_module(file):
                land_name = tasks_module.inspect_module(file).registered_tasks.get("land")
        except tasks_module.TasksModuleError as error:
            return "", [Diagnostic(str(error), "For the whole error, run: inv --list")]
        if not land_name:
            return f"{MODULE_COMMAND} land, because {file.name} does not register it", []
        if not shutil.which("inv") and (activation := find_activation_command(self._root, "inv")):
            return "", [Diagnostic("`inv` is not on PATH.", f"Run: {activation}")]
        return f"inv {land_name}", []

    def check_lease(self) -> _CheckResult:
        (trunk, heads), timing = self._require_remote(), (self._policy or Config()).lock
        status = read_lease_status(trunk, heads, timing)
        acquire = format_command("lock", "acquire", "--wait", f"{2 * timing.ttl:g}")
        replacement = f"To replace it, run: {acquire} && {format_command('lock', 'release')}"
        remediations = dict.fromkeys(status.findings, replacement)
        remediations |= _find_unreadable_records(trunk, heads, LeaseWaiters(trunk).list_problems)
        shared_state = SharedStateRef(trunk)
        shared_state.load_state(heads)
        if shared_state.problem:
            remediations[shared_state.problem] = f"Land any change: {format_command('land')}"
        return str(status), [Diagnostic(*item) for item in remediations.items()]

    def check_slots(self) -> _CheckResult:
        self._require_valid_table("queue")
        semaphore = SlotSemaphore(self._clone, load_queue_config(self._root))
        if not semaphore.cap:
            return "no cap", []
        usage = semaphore.read_usage()
        summary = f"cap {usage.cap}, {len(usage.holders)} held, {len(usage.waiters)} waiting"
        if has_slot_marker():
            summary += ". This shell has the slot marker set, so its runs take no slot"
        diagnostics = [*_check_locking(semaphore.directory)]
        for holder in usage.holders:
            with suppress(psutil.Error):
                if holder.pid and psutil.Process(holder.pid).status() == psutil.STATUS_STOPPED:
                    problem = f"{holder.label} in {holder.worktree} holds a slot, but is suspended."
                    remediation = f"Use `fg` in its terminal, or run: kill -CONT {holder.pid}"
                    diagnostics.append(Diagnostic(problem, remediation))
        return summary, diagnostics

    def check_cap(self) -> _CheckResult:
        self._require_valid_table("queue")
        if not load_queue_config(self._root).cap:
            return "none is set", []
        diagnostics = [
            Diagnostic(f"`{shlex.join(command.arguments)}` takes no slot when run directly.", fix)
            for step in list_steps(self._require_policy())
            for command, fix in find_uncapped_commands(step.command, self._root)
        ]
        return "found no test command that bypasses it", diagnostics

    def check_token(self) -> _CheckResult:
        if not (checks := self._require_policy().checks):
            return "none needed without [checks]", []
        return f"{checks.forge} accepts it", diagnose_forge(self._require_remote()[0], checks)

    def check_workflows(self) -> _CheckResult:
        if not integrations.uses_precondition(self._root, self._policy or Config()):
            return "the CI precondition is not in use", []
        diagnostics = lint_workflows(self._root)
        for path in find_stale_precondition(self._root):
            problem = f"{path} is missing or stale."
            diagnostics.insert(0, Diagnostic(problem, f"Run: {format_command('init')}"))
        return f"{format_count(len(find_workflows(self._root)), 'workflow')} checked", diagnostics

    def check_agents(self) -> _CheckResult:
        commands = integrations.list_guard_commands(self._root)
        is_our_hook = integrations.build_hook_command() in commands
        if is_our_hook and not integrations.can_hook_find_package(self._root):
            problem = "The agent hook cannot find batten-invoke, so it denies nothing."
            activation = find_activation_command(self._root, tasks_module.TOOL_COMMAND)
            can_activate = activation and not tasks_module.is_tool_install()
            action = f"run: {activation}" if can_activate else "put `batten-invoke` on PATH."
            return "", [Diagnostic(problem, f"Before you start an agent, {action}")]
        return f"the agent hook is {'' if commands else 'not '}registered", []

    def check_checkouts(self) -> _CheckResult:
        trunk, host, diagnostics = _require_value(self._trunk, "the remote"), self._clone.host, []
        checkouts = list_checkouts(self._clone, trunk.remote, self._heads).rows
        for held in (each for each in checkouts if each.state is CheckoutState.HELD):
            problem = f"{held.name} is held: its teardown keeps failing ({held.failure})."
            problem += f" Log: {held.log}" if held.log else ""
            prefix = "Fix the cause, then" if held.host == host else f"On {held.host},"
            release = format_command("release", held.name)
            diagnostics.append(Diagnostic(problem, f"{prefix} run: {release}"))
        store = create_report_store(trunk.remote, host)
        remediations = _find_unreadable_records(
            trunk, self._heads or {}, lambda heads: store.read_records(heads).problems
        )
        diagnostics += [Diagnostic(*item) for item in remediations.items()]
        return f"{len(checkouts)} in use", diagnostics

    def check_disk(self) -> _CheckResult:
        create_machine_directory()
        diagnostics = [
            Diagnostic(f"{leftover.path}: {leftover.problem}.", f"Run: {leftover.remediation}")
            for leftover in find_leftovers(self._clone)
        ]
        for path, error in read_registry(self._clone).unreadable.items():
            is_newer = isinstance(error, UnsupportedFormatError)
            diagnostics.append(Diagnostic(str(error), _UPGRADE if is_newer else _format_rm(path)))
        if self._trunk:
            store = QueueStore(self._trunk)  # It collects problems as it reads.
            store.list_submissions(), store.list_outcomes(MAX_OUTCOMES), store.get_in_flight_ids()
            diagnostics += [Diagnostic(text, _format_rm(p)) for p, text in store.problems.items()]
        return "no leftovers", diagnostics

    def _require_valid_table(self, name: str) -> None:
        try:
            load_config(self._root, name)
        except InvalidRequestError:  # `check_config` reports it.
            raise _MissingPrerequisiteError(f"a valid {CONFIG_FILENAME}") from None

    def _require_policy(self) -> Config:
        return _require_value(self._policy, f"a valid {CONFIG_FILENAME}")

    def _require_remote(self) -> tuple[Trunk, Heads]:
        return _require_value(self._trunk, "the remote"), _require_value(self._heads, "the remote")


def _require_value(value: _T | None, description: str) -> _T:
    if value is None:
        raise _MissingPrerequisiteError(description)
    return value


def _find_ref_conflicts(trunk: Trunk, heads: Heads) -> Iterator[Diagnostic]:
    """Yield each branch `a` that prevents one of our branches `a/b` from being created."""
    remote = shlex.quote(trunk.remote.name)
    for name in sorted(heads.keys() & {"batten-host", "batten-state", "sluice", "sluice/try"}):
        refspecs = f"FETCH_HEAD:refs/heads/{name}-old :{name}"
        rename = f"git fetch {remote} {name} && git push --atomic {remote} {refspecs}"
        rename = f"git branch -m {name} {name}-old" if trunk.is_local else rename
        yield Diagnostic(f"The branch {name} conflicts with {name}/….", f"Rename it: {rename}")


def _check_pushes(trunk: Trunk) -> _CheckResult:
    """Push a branch twice in the way that the lease is pushed, and then delete it."""
    remote, branch = trunk.remote, f"{HOST_REF_PREFIX}{trunk.clone.host}/doctor"
    with create_mutex(trunk.clone.state_directory / "doctor.lock"):
        old_sha = remote.list_heads().get(branch)
        try:
            for _ in range(2):  # The second push is no fast-forward, which some remotes refuse.
                new_sha = remote.create_commit(f"doctor\nnonce: {os.urandom(16).hex()}")
                remote.push_updates(RefUpdate(branch, old_sha, new_sha))
                old_sha = new_sha
        except PushTimeoutError:
            raise
        except PushError as error:
            remediation = (
                f"On {remote.name}, let this account create and force-push branches named "
                f"batten-*, batten-*/** and {TRY_PREFIX}**, unsigned and by any author."
            )
            return "", [Diagnostic(str(error), remediation)]
        finally:
            was_deleted = remote.delete_branches(branch)
    note = "" if was_deleted else f", but no deletes, so {branch} stays there"
    return f"{remote.name} has {trunk.name}, and accepts our refs{note}", []


def _find_unreadable_records(
    trunk: Trunk, heads: Heads, list_problems: Callable[[Heads], list[str]]
) -> dict[str, str]:
    """Map each problem that `list_problems` finds in a host's record to its remediation."""
    remediations = {}
    for branch, sha in heads.items() if list_problems(heads) else ():
        for problem in list_problems({branch: sha}):
            delete = ["branch", "-D"] if trunk.is_local else ["push", trunk.remote.name, "--delete"]
            remediations[problem] = f"Run: {shlex.join(['git', *delete, branch])}"
            try:
                decode_record(dict, trunk.remote.read_messages([sha])[sha], branch)
            except UnsupportedFormatError:
                remediations[problem] = _UPGRADE
            except CorruptRecordError:
                pass
    return remediations


def _check_locking(directory: Path) -> Iterator[Diagnostic]:
    try:
        directory.mkdir(parents=True, exist_ok=True)
        # Locking a slot's own file would make a real run wait.
        with tempfile.TemporaryFile(dir=directory) as file:
            portalocker.lock(file, portalocker.LOCK_EX | portalocker.LOCK_NB)
    except (OSError, portalocker.LockException) as error:
        remediation = f"Put {directory} on a local disk that has free space."
        if isinstance(error, FileExistsError):
            remediation = _format_rm(directory)
        elif isinstance(error, PermissionError):
            remediation = f'Run: sudo chown -R "$USER" {shlex.quote(str(directory.parent))}'
        problem = f"Tests run uncapped, because {directory} cannot hold locks: {error}"
        yield Diagnostic(problem, remediation)


def _format_rm(path: Path) -> str:
    return f"Run: rm {shlex.quote(str(path))}"
