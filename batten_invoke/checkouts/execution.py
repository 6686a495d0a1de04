"""Running one of the user's shell commands, such that a pipe does not hide its failure."""

import os
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from threading import Event

from batten_invoke.checkouts.run_logs import append_log_note
from batten_invoke.process import ProcessResult, run_process

_PIPE = re.compile(r"(?<!\|)\|(?!\|)")
_INVERTS_STATUS = re.compile(r"(^|[\s;&|(])(!|if|elif|while|until)\s|&&[\s{(]*(exit|false)|\$\?")
_ENDLESS_DEVICE = re.compile(r"/dev/(u?random|zero)\b")

# bash runs the DEBUG trap before each command of a pipeline, so the last one selects `pipefail`.
_PIPEFAIL_TRAP = """set -T; trap 'case "$BASH_COMMAND " in {}; esac' DEBUG; """
# These consume their input as data, so `grep -q` may close the pipe and its source may exit 1.
_UNLESS_CONSUMED = (
    r"*grep\ -q*|*grep\ -[a-zA-Z]q*|*grep\ -[a-zA-Z][a-zA-Z]q*|*grep*\ -q\ *|*grep*\ --quiet\ *"
    r"|xargs\ *|wc\ *) set +o pipefail;; *) set -o pipefail"
)
# With `pipefail`, `! lint | grep error` would pass whenever lint fails.
_ONLY_IF_DISPLAYED = r"tail\ *|tee\ *|cat\ *) set -o pipefail;; *) set +o pipefail"
# SIGPIPE must neither fail a pipeline nor end its tests early, so `head` drains up to 64 MiB.
_DRAINING_HEAD = (
    'head() { command head "$@" || return; '
    "[ ! -p /dev/stdin ] || command head -c 67108864 >/dev/null; }; "
)
_SUCCEEDING_YES = 'yes() { command yes "$@" || :; }; '


def build_shell_argv(command: str) -> list[str]:
    """Return the argv that runs `command`, such that a pipe does not hide a failure."""
    if not _PIPE.search(command):
        return ["/bin/sh", "-c", command]
    if not os.path.exists("/bin/bash"):  # As on Alpine and NixOS, whose sh has the option.
        return ["/bin/sh", "-o", "pipefail", "-c", command]
    # A command that sets the option itself keeps its own choice.
    prelude = "" if "pipefail" in command else _build_pipefail_prelude(command)
    return ["/bin/bash", "--posix", "-c", prelude + command]


def _build_pipefail_prelude(command: str) -> str:
    if _ENDLESS_DEVICE.search(command):  # Only SIGPIPE ends `cat /dev/urandom | head | base64`.
        return _SUCCEEDING_YES + _PIPEFAIL_TRAP.format(_ONLY_IF_DISPLAYED)
    cases = (
        rf"head\ *|{_ONLY_IF_DISPLAYED}" if _INVERTS_STATUS.search(command) else _UNLESS_CONSUMED
    )
    return _SUCCEEDING_YES + _DRAINING_HEAD + _PIPEFAIL_TRAP.format(cases)


@dataclass(frozen=True)
class CommandContext:
    """Where shell commands run. `stop`, `descriptors` and `on_start` go to `run_process`."""

    directory: Path
    env: Mapping[str, str]
    log: Path
    stop: Event | None = None
    descriptors: Sequence[int] = ()
    on_start: Callable[[int], None] | None = None

    def run_command(self, command: str, timeout: float, *, pipefail: bool = True) -> ProcessResult:
        """Record `command` in the log, and run it for up to `timeout` seconds.

        Without `pipefail`, only the last command of a pipeline sets its exit status.
        """
        append_log_note(self.log, f"$ {command}")
        return run_process(
            build_shell_argv(command) if pipefail else ["/bin/sh", "-c", command],
            cwd=self.directory,
            env=self.env,
            log=self.log,
            timeout=timeout,
            stop=self.stop,
            guarding=self.descriptors,
            on_start=self.on_start,
        )

    def run_with_setup(
        self, setup: str | None, command: str, timeout: float, setup_timeout: float | None = None
    ) -> ProcessResult:
        """Run `setup`, and then `command` unless `setup` failed."""
        if setup and (result := self.run_command(setup, setup_timeout or timeout)).exit_status != 0:
            return replace(result, in_setup=True)
        return self.run_command(command, timeout)
