"""The agent hook. It denies a push to trunk, an uncapped test run, and an early `gh pr ready`.

It runs before every shell command of an agent, so it imports a guard only if the command may
match. It always exits with 0, because 2 would block the command. It permits a command by printing
nothing, because "allow" would bypass the user's own permission prompt.
"""

import json
import os
import re
import sys
from importlib import import_module

_MAX_INPUT_BYTES = 1024 * 1024
# Each guard's module, and word lists: a command that it denies has a word from every list.
_TRIGGER_WORDS = [
    ("trunk_push", "git", "push"),
    ("readiness", "pr", "ready"),
    ("uncapped_commands", "pytest unittest tox nox vitest jest mocha npm pnpm yarn bun nextest"),
    ("uncapped_commands", "cargo go make node deno manage playwright", "test tests t"),
]
_USAGE = "ready-guard is a PreToolUse hook. It takes no arguments, and reads JSON from stdin."


def main() -> None:
    os.environ["GIT_ALLOW_PROTOCOL"] = "none"  # Or a partial clone could fetch a missing object.
    try:
        if sys.argv[2:] or sys.stdin.isatty():
            print(_USAGE, file=sys.stderr)
        elif reason := check_tool_call(sys.stdin.buffer.read(_MAX_INPUT_BYTES)):
            decision = {
                "hookEventName": "PreToolUse",
                "permissionDecision": "deny",
                "permissionDecisionReason": reason,
            }
            print(json.dumps({"hookSpecificOutput": decision}))
    except Exception as error:  # A broken hook must not block every command of an agent.
        print(f"ready-guard failed, so it denies nothing: {error!a}"[:500], file=sys.stderr)


def check_tool_call(hook_input: bytes) -> str | None:
    """Return the reason to deny the tool call in `hook_input`, or None to permit it."""
    try:
        call = json.loads(hook_input)
        tool, command, cwd = call.get("tool_name"), call["tool_input"]["command"], call.get("cwd")
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
        return None
    if (
        tool not in ("Bash", None)
        or not isinstance(command, str)
        or not (guards := select_guards(command))
    ):
        return None

    from pathlib import Path

    from batten_invoke.messages import escape_control_characters, task_invocations

    task_invocations.update({t: f"{_find_program()} {t}" for t in ("land", "queue", "verify")})
    directory = Path(cwd if isinstance(cwd, str) else ".").absolute()
    for name in guards:
        guard = import_module(f"batten_invoke.guards.{name}")
        if reason := guard.find_denial_reason(command, directory):
            return escape_control_characters(reason)
    return None


def select_guards(command: str) -> list[str]:
    """Return the modules of the guards whose trigger words `command` may contain once unquoted."""
    has_escape_codes = "$'" in command and re.search(r"\\[xu0-7]", command)
    unescaped = command.replace("\\n", " ").replace("\\t", " ")
    words = set(re.findall(r"\w+", re.sub(r"""\\\n|[\\'"$]""", "", unescaped)))
    guards = (
        name
        for name, *word_lists in _TRIGGER_WORDS
        if has_escape_codes or all(words.intersection(each.split()) for each in word_lists)
    )
    return list(dict.fromkeys(guards))


def _find_program() -> str:
    """Return a command that runs this installation in the agent's shell, with no tasks.py."""
    import shlex
    import shutil

    script = os.path.join(os.path.dirname(sys.executable), "batten-invoke")
    found = shutil.which("batten-invoke")
    if found and os.path.realpath(found) == os.path.realpath(script):
        return "batten-invoke"
    return f"{shlex.quote(sys.executable)} -m batten_invoke"
