"""The files that connect a project to its CI and to coding agents."""

import json
import re
import subprocess
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from batten_invoke.config import Config
from batten_invoke.errors import InvalidRequestError
from batten_invoke.gate.steps import list_steps
from batten_invoke.guards.vendoring import (
    PRECONDITION_PATH,
    find_stale_precondition,
    render_precondition,
    render_sample_workflow,
)
from batten_invoke.guards.workflow_lint import find_workflows
from batten_invoke.messages import format_command
from batten_invoke.onboarding.command_analysis import is_test_runner
from batten_invoke.onboarding.project_files import FileEdit, ProjectFile

SETTINGS_PATH = ".claude/settings.json"
# Claude Code does not read AGENTS.md in a project that has one of these.
_CLAUDE_INSTRUCTION_PATHS = ("CLAUDE.md", ".claude/CLAUDE.md")
_INSTRUCTIONS_MARKER = "<!-- batten-invoke -->"
# The hook is committed, so it must find any teammate's installation, whether on PATH or not.
_HOOK_PROGRAMS = (
    "batten-invoke",
    '"${CLAUDE_PROJECT_DIR:-.}/.venv/bin/batten-invoke"',
    '"$(git rev-parse --git-common-dir)/../.venv/bin/batten-invoke"',  # A new worktree has none.
    "~/.local/bin/batten-invoke",  # Where uv and pipx put a tool.
    '"$(dirname "$(readlink -f "$(command -v inv)")")/batten-invoke"',
    "python3 -P -m batten_invoke",
)


def uses_precondition(root: Path, policy: Config) -> bool:
    """Return whether the CI precondition applies. Otherwise, any workflow is acceptable."""
    uses_pull_requests = policy.checks and policy.checks.via == "pull-request"
    if uses_pull_requests or (root / PRECONDITION_PATH).exists():
        return True
    workflows = (ProjectFile.from_worktree(root, name) for name in find_workflows(root))
    return any(PRECONDITION_PATH.encode() in (file.data or b"") for file in workflows)


def plan_ci_files(root: Path, policy: Config, is_requested: bool) -> Iterator[FileEdit]:
    """Plan to update a precondition in use and, if `is_requested`, to add it and a workflow."""
    if (is_requested or uses_precondition(root, policy)) and find_stale_precondition(root):
        for name, text in render_precondition().items():
            file = ProjectFile.from_worktree(root, name)
            if file.data and b"batten-invoke" not in file.data:
                raise InvalidRequestError(
                    f"{name} was not written by batten-invoke, which needs that path. Move it.",
                    code="path-in-use",
                )
            yield file.plan_write(text, "the CI precondition")
    if is_requested and (commands := [step.command for step in list_steps(policy)]):
        for name, text in render_sample_workflow(*commands, setup=policy.checkout.setup).items():
            if (file := ProjectFile.from_worktree(root, name)).data is None:
                yield file.plan_write(text, "a sample. Add steps that install the gate's tools")


def build_hook_command(argument: str = "ready-guard") -> str:
    """Return a script that tries each program in turn. It exits 0, so it never blocks an agent."""
    attempts = " || ".join(f"{program} {argument}" for program in _HOOK_PROGRAMS)
    return f"exec 2>/dev/null; {attempts}; exit 0"


def can_hook_find_package(root: Path) -> bool:
    argv = ["/bin/sh", "-c", build_hook_command("--version")]
    return bool(subprocess.run(argv, cwd=root, input=b"", capture_output=True).stdout)


def list_guard_commands(root: Path) -> list[str]:
    """Return the registered hook commands that run the agent hook."""
    groups = _get_hook_groups(_parse_settings(ProjectFile.from_worktree(root, SETTINGS_PATH)))
    lists = (group.get("hooks") for group in groups if isinstance(group, dict))
    hooks = (hook for hooks in lists if isinstance(hooks, list) for hook in hooks)
    commands = (str(hook.get("command")) for hook in hooks if isinstance(hook, dict))
    return [command for command in commands if re.search("batten.invoke ready-guard", command)]


def plan_guard_hook(root: Path) -> FileEdit | None:
    if list_guard_commands(root):
        return None
    file = ProjectFile.from_worktree(root, SETTINGS_PATH)
    settings, hook = _parse_settings(file), {"type": "command", "command": build_hook_command()}
    _get_hook_groups(settings).append({"matcher": "Bash", "hooks": [hook]})
    indent = re.search(rb'(?m)^([ \t]+)"', file.data or b"")
    text = json.dumps(settings, indent=indent[1].decode() if indent else 2, ensure_ascii=False)
    return file.plan_write(f"{text}\n", "the agent hook")


def plan_agent_instructions(root: Path, policy: Config) -> list[FileEdit]:
    """Plan to add our section to AGENTS.md, and to a CLAUDE.md that does not import that."""
    files = [ProjectFile.from_worktree(root, "AGENTS.md")]
    claude_files = [ProjectFile.from_worktree(root, name) for name in _CLAUDE_INSTRUCTION_PATHS]
    claude_text = b"\n".join(file.data or b"" for file in claude_files)
    if not re.search(rb"(?<!\S)@(\.\.?/)?AGENTS\.md\b", claude_text):
        files += [file for file in claude_files if file.data is not None][:1]
    edits = (
        file.plan_append(_render_instructions(policy), "how to test and land")
        for file in files
        if _INSTRUCTIONS_MARKER.encode() not in (file.data or b"")
    )
    return [*{edit.path: edit for edit in edits}.values()]  # One may be a link to the other.


def _render_instructions(policy: Config) -> str:
    land, logs, queue, status = map(format_command, ("land", "logs", "queue", "status"))
    commands = [step.command for step in list_steps(policy)] or ["pytest"]
    command = next(filter(is_test_runner, commands), commands[-1]).removeprefix("CI=true ")
    # `queue` takes a program and its arguments, and runs no shell.
    example = "" if re.search(r"[;&|<>`\n]|^\w+=", command) else f", as in `{queue} {command}`"
    trunk = policy.land.trunk or "trunk"
    return f"""\
## Testing and landing

{_INSTRUCTIONS_MARKER}

- Put `{queue}` before every test command{example}. It may wait for a free slot.
- To land, commit everything and run `{land}`. Never push to {trunk} or run `gh pr ready`.
- `{land} --dry-run` reports conflicts with trunk and the queue, and submits nothing.
- If `{land}` is interrupted by a timeout, run it again: your change is still queued.
- `{logs}` shows why your branch has or has not landed, with the output that decided it.
- Exit 0: it has landed.
- Exit 1: your change fails. Read the log that it names, fix the cause, commit, and land again.
- Exit 2: it was refused, as for a conflict. Do what the message says.
- Exit 3: your change is not at fault, so do not modify it. `{status}` shows why.
- Exit 4: it was withdrawn, or a newer `{land}` replaced it.
"""


def _parse_settings(file: ProjectFile) -> Any:
    try:
        return json.loads((file.data or b"").strip() or b"{}")
    except (ValueError, RecursionError) as error:
        raise InvalidRequestError(
            f"{file.name} is not valid JSON ({error}). Correct it first.", code="invalid-settings"
        ) from None


def _get_hook_groups(settings: Any) -> list[Any]:
    """Return the list at hooks.PreToolUse, adding it to `settings` if it is missing."""
    hooks = settings.setdefault("hooks", {}) if isinstance(settings, dict) else None
    groups = hooks.setdefault("PreToolUse", []) if isinstance(hooks, dict) else None
    if not isinstance(groups, list):
        raise InvalidRequestError(
            f'{SETTINGS_PATH} must have the form {{"hooks": {{"PreToolUse": [...]}}}}. Correct it.',
            code="invalid-settings",
        )
    return groups
