"""`inv init`: plan every edit first, so that a refusal writes nothing, and then apply them."""

import os
import shlex
import shutil
import signal
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import NamedTuple

from batten_invoke.clone import Clone
from batten_invoke.config import CONFIG_FILENAME, Config, LandConfig, parse_config, read_config_file
from batten_invoke.errors import InvalidRequestError
from batten_invoke.gate.steps import list_steps
from batten_invoke.git.cli import Git
from batten_invoke.guards.workflow_lint import lint_workflows
from batten_invoke.messages import format_command, format_list, print_message, task_invocations
from batten_invoke.onboarding.command_analysis import is_vacuous, split_into_steps
from batten_invoke.onboarding.conflict_rules import detect_conflict_rules
from batten_invoke.onboarding.detection import build_recipe, detect_recipe
from batten_invoke.onboarding.gate_environment import GateEnvironment, find_activation_command
from batten_invoke.onboarding.initial_config import render_config, resolve_target
from batten_invoke.onboarding.integrations import (
    plan_agent_instructions,
    plan_ci_files,
    plan_guard_hook,
)
from batten_invoke.onboarding.linters import add_linters
from batten_invoke.onboarding.project_files import FileEdit, ProjectFile, TrackedFiles
from batten_invoke.onboarding.tasks_module import (
    TOOL_COMMAND,
    TasksModuleError,
    find_tool_path_fault,
    is_tool_install,
    read_tasks_module,
    register_tasks,
)


class _NewConfig(NamedTuple):
    text: str
    description: str


def run_init(
    *,
    gate: str | None = None,
    trunk: str | None = None,
    remote: str | None = None,
    github: bool = False,
    agents: bool = False,
) -> int:
    """Set up the caller's worktree. `gate`, `trunk` and `remote` override the detection."""
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # So that a trial clone is removed.
    root = Clone.from_directory().worktree
    requested = LandConfig(gate=gate, trunk=trunk, remote=remote)
    environment = GateEnvironment(root)
    write_files = partial(_write_files, github=github, agents=agents)
    new_config = None
    if read_config_file(root) is None:
        new_config = _build_config(root, requested, environment, write_files)
    policy, edits, notes = write_files(root, new_config)

    for edit in edits:
        verb = "Wrote" if edit.old_data is None else "Updated"
        print_message(f"{verb} {edit.path.relative_to(root)}: {edit.description}")
    for note in (*notes, *_list_warnings(policy, requested, environment)):
        print_message(note)
    with suppress(InvalidRequestError):
        if github and lint_workflows(root):
            print_message(f"Some workflows lack the precondition. Run: {format_command('parity')}")
    print_message(_format_next_commands(root, edits))
    return 0


def _build_config(
    root: Path,
    requested: LandConfig,
    environment: GateEnvironment,
    write_files: Callable[[Path, _NewConfig], object],
) -> _NewConfig:
    target, files = resolve_target(Git(root), requested.remote, requested.trunk), TrackedFiles(root)
    if requested.gate is None and (recipe := detect_recipe(files, environment)):
        draft = _NewConfig(render_config(target, recipe), "")
        recipe, omissions = add_linters(
            recipe, files, environment, lambda clone: write_files(clone, draft), print_message
        )
    else:
        recipe, omissions = build_recipe(files, _get_gate(requested.gate)), {}
    branch = f"{target.remote}/{target.trunk}" if target.remote else f"{target.trunk} (no remote)"
    lines = [f"changes land on {branch} if they pass"]
    lines += [f"  {step.name}: {step.command}" for step in recipe.steps]
    lines += [f"Omitted `{command}`: {reason}" for command, reason in omissions.items()]
    if recipe.suggestions:
        lines.append("Its comments suggest steps with `paths`, which skip unaffected packages.")
    rules = [*detect_conflict_rules(files)]
    if paths := [path.lstrip("/") for rule in rules for path in rule.paths]:
        lines.append(f"Its rules resolve mechanical conflicts in {format_list(paths)}.")
    return _NewConfig(render_config(target, recipe, rules, omissions), "\n".join(lines))


def _write_files(
    root: Path, new_config: _NewConfig | None, *, github: bool, agents: bool
) -> tuple[Config, list[FileEdit], list[str]]:
    """Edit the worktree `root`. Return its config, the applied edits, and notes for the user."""
    file, notes = ProjectFile.from_worktree(root, CONFIG_FILENAME), []
    edits = [file.plan_write(*new_config)] if new_config else []
    try:
        policy = parse_config(edits[0].new_data if edits else file.data or b"", CONFIG_FILENAME)
    except InvalidRequestError as error:
        raise InvalidRequestError(f"{error}\nNothing was written.", code=error.code) from None
    edits += plan_ci_files(root, policy, github)
    if agents:
        edits += filter(None, [plan_guard_hook(root)])
        plan_agent_instructions(root, policy)  # Only to refuse early: its text needs task names.
    for edit in edits:
        edit.apply_edit()

    # The instructions are committed, so from here on commands name no path of this machine.
    task_invocations.update({name: f"{TOOL_COMMAND} {name}" for name in task_invocations})
    if not is_tool_install():
        try:
            tasks_edit, definitions = register_tasks(read_tasks_module(root))
            edits += filter(None, [tasks_edit])
            for task, registered_name in definitions.registered_tasks.items():
                task_invocations[task] = f"inv {registered_name}"
        except (TasksModuleError, InvalidRequestError) as error:
            notes.append(f"{error} No task was registered, so run ours as: {TOOL_COMMAND} TASK")
    elif fault := find_tool_path_fault():
        notes.append(f"{fault.problem} {fault.remediation}")
    for edit in plan_agent_instructions(root, policy) if agents else ():
        edit.apply_edit()
        edits.append(edit)
    return policy, edits, notes


def _get_gate(gate: str | None) -> str:
    """Return `gate`, or prompt for it on a terminal. Refuse a gate that cannot fail."""
    remediation = f"Name the test command: {format_command('init', '--gate', 'YOUR COMMAND')}"
    if gate is None:
        problem = "Found no tests among the tracked files."
        if not (sys.stdin and sys.stdin.isatty()):
            raise InvalidRequestError(f"{problem} {remediation}", code="no-tests")
        print(f"{problem} Which command runs them?\ngate: ", end="", file=sys.stderr, flush=True)
        gate = sys.stdin.readline()
    if is_vacuous(gate := gate.strip()):
        raise InvalidRequestError(
            f"The gate {gate!r} tests nothing, so anything would land. {remediation}",
            code="vacuous-gate",
        )
    return gate


def _list_warnings(
    policy: Config, requested: LandConfig, environment: GateEnvironment
) -> Iterator[str]:
    commands = [step.command for step in list_steps(policy)]
    gate = (requested.gate or "").strip()
    if not commands:
        yield f"{CONFIG_FILENAME} is unchanged, but landing needs a gate. Add a [[step]] to it."
    elif gate and commands not in ([gate], [step.command for step in split_into_steps(gate)]):
        yield f"{CONFIG_FILENAME} already exists, so --gate was ignored. Edit the file."
    for key in ("remote", "trunk"):
        requested_value, value = getattr(requested, key), getattr(policy.land, key)
        if requested_value and value and requested_value != value:
            yield f"{CONFIG_FILENAME} already exists, so land.{key} is still {value!r}. Edit it."
    setup = policy.checkout.setup
    missing = (d for command in commands for d in environment.find_missing_programs(command, setup))
    for diagnostic in dict.fromkeys(missing):
        yield f"The gate cannot run yet: {diagnostic.problem} {diagnostic.remediation}"


def _format_next_commands(root: Path, edits: Sequence[FileEdit]) -> str:
    git = Git(root)
    paths = [e.path for e in edits if git.query_output("check-ignore", str(e.path)) is None]
    if not paths:
        summary = "Git ignores what was written." if edits else "Nothing to change."
        return f"{summary} Next: {format_command('doctor')}"
    needs_activation = format_command("land").startswith("inv ") and not shutil.which("inv")
    commands = [
        find_activation_command(root, "inv") if needs_activation else None,
        shlex.join(["git", "add", *map(os.path.relpath, paths)]),
        'git commit -m "Set up batten-invoke"',
        format_command("land"),
    ]
    return "\n  ".join(["\nNext:", *filter(None, commands)])
