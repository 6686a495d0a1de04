"""What a step can see of the change: BATTEN_BASE_SHA, BATTEN_CHANGED_PATHS and git history.

The cached pass of a step with `paths` is valid only if the step could see nothing that its key
omits. So such a step sees the change only if it names one of the two variables.
"""

import os
import re
import time
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path

from batten_invoke.checkouts.provisioning import PreparedCheckout, get_support_directory
from batten_invoke.config import CONFIG_FILENAME
from batten_invoke.gate.steps import (
    BASE_SHA_VARIABLE,
    CHANGE_VARIABLES,
    CHANGED_PATHS_VARIABLE,
    SelectedStep,
    names_change_variable,
)
from batten_invoke.git.cli import Git
from batten_invoke.isolation.worktree_paths import read_text

# An unset variable would let `git diff $BATTEN_BASE_SHA` succeed with no output.
WITHHELD_VARIABLES = {name: f"to-use-{name}-name-it-in-the-command" for name in CHANGE_VARIABLES}
_MAX_SCRIPT_BYTES = 64 * 1024


def write_change_variables(
    prepared: PreparedCheckout, base_sha: str, changed_paths: Iterable[str]
) -> dict[str, str]:
    """Write `changed_paths` to a file, one on each line, and return the variables for a step."""
    file = get_support_directory(prepared.entry) / "changed-paths"
    lines = (path.replace("\n", r"\n") + "\n" for path in changed_paths)
    file.write_bytes(os.fsencode("".join(lines)))
    os.utime(file, (0, time.time()))
    return {BASE_SHA_VARIABLE: base_sha, CHANGED_PATHS_VARIABLE: str(file)}


def may_have_read_changed_paths(variables: Mapping[str, str]) -> bool:
    """Return False only if the access time shows that nothing read the file in `variables`."""
    file = Path(variables[CHANGED_PATHS_VARIABLE])
    with suppress(OSError):
        if file.stat().st_atime == 0:
            with open(os.open(file, os.O_RDONLY | os.O_NONBLOCK), "rb") as stream:
                stream.read(1)
            return file.stat().st_atime == 0  # The file system may not record access times.
    return True


def is_change_named_by_commands(step: SelectedStep) -> bool:
    """Return whether the commands of `step`, or their external scripts, name a change variable."""
    commands = f"{step.config.command} {step.config.probe} {step.policy.checkout.setup}"
    paths = re.findall(r"(?<![\w.])/[\w./@+-]+", commands)
    return names_change_variable([commands, *(read_text(p, _MAX_SCRIPT_BYTES) for p in paths)])


def is_change_named_by_files(directory: Path) -> bool:
    """Return whether a tracked file in `directory` names a change variable, except as prose."""
    patterns = [f"-e{name}" for name in CHANGE_VARIABLES]
    exclusions = (":!*.md", f":!{CONFIG_FILENAME}")
    return Git(directory).query_output("grep", "-qIF", *patterns, "--", *exclusions) is not None
