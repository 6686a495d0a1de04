"""Runs the author's pre-push hook as `git push` would, without contacting the remote."""

import os
import subprocess
import tempfile
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from batten_invoke.clone import remove_repository_variables
from batten_invoke.errors import UnavailableError
from batten_invoke.git.cli import Git
from batten_invoke.git.trunk import Trunk
from batten_invoke.messages import redact_credentials

_POLL_INTERVAL = 0.05
_GRACE_PERIOD = 2
_MAX_TAIL_BYTES = 2000


class PrePushError(UnavailableError):
    """The hook exited with a non-zero status. `tail` is the end of its output."""

    code = "pre-push-rejected"
    remediation = "fix"

    def __init__(self, branch: str, exit_status: int, tail: str) -> None:
        last_line = tail.rpartition("\n")[2]
        message = f"The pre-push hook rejected {branch} (exit status {exit_status})"
        super().__init__(f"{message}: {last_line}" if last_line else f"{message}.")
        self.tail = tail


def run_pre_push_hook(
    trunk: Trunk, branch: str, head: str, base_sha: str, write_output: Callable[[bytes], object]
) -> None:
    """Run the caller's hook, if any, for a push of `branch` from `base_sha` to `head` on `trunk`.

    The hook's stdout and stderr go to `write_output`. Raises PrePushError if it fails.
    """
    git = Git(trunk.clone.worktree)
    if trunk.is_local or not (command := _find_hook_command(git, trunk.clone.common_directory)):
        return
    url = git("remote", "get-url", "--push", "--", trunk.remote.name)
    exec_path = git("--exec-path")
    environment = remove_repository_variables(os.environ) | {
        "GIT_EXEC_PATH": exec_path,
        "PATH": os.pathsep.join([exec_path, *os.get_exec_path()]),
    }
    ref_update = f"refs/heads/{branch} {head} refs/heads/{trunk.name} {base_sha}\n"
    arguments = [*command, trunk.remote.name, url]
    exit_status, tail = _run_hook(arguments, git.directory, environment, ref_update, write_output)
    if exit_status:
        raise PrePushError(branch, exit_status, redact_credentials(tail).strip())


def _find_hook_command(git: Git, common_directory: Path) -> list[str] | None:
    path = common_directory / "hooks/pre-push"
    if git.run_command("config", "--get-regexp", r"^(core\.hookspath$|hook\.)", hooks=True).stdout:
        # A git that has `hook list` also runs hooks that are declared in its config.
        if git.run_command("hook", "list", "pre-push", hooks=True).exit_status == 0:
            return ["git", "hook", "run", "--to-stdin=/dev/stdin", "pre-push", "--"]
        result = git.run_command("rev-parse", "--git-path", "hooks/pre-push", hooks=True)
        path = git.directory / result.stdout.removesuffix("\n")
    # Like git, `exec` runs a file that has no interpreter line as a shell script.
    is_executable = path.is_file() and os.access(path, os.X_OK)
    return ["/bin/sh", "-c", 'exec "$0" "$@"', str(path)] if is_executable else None


def _run_hook(
    arguments: list[str],
    directory: Path,
    environment: dict[str, str],
    stdin: str,
    write_output: Callable[[bytes], object],
) -> tuple[int, str]:
    """Return the exit status of the command `arguments`, and the end of its output."""
    # Output goes through a file, because a daemon that the hook starts would hold a pipe open.
    with tempfile.TemporaryFile() as input_file, tempfile.TemporaryFile("a+b") as output_file:
        os.pwrite(input_file.fileno(), os.fsencode(stdin), 0)
        process = subprocess.Popen(
            arguments,
            cwd=directory,
            env=environment,
            stdin=input_file,
            stdout=output_file,
            stderr=output_file,
        )
        offset, tail = 0, b""
        try:
            while process.returncode is None:
                with suppress(subprocess.TimeoutExpired):
                    process.wait(_POLL_INTERVAL)
                size = os.fstat(output_file.fileno()).st_size
                output = os.pread(output_file.fileno(), max(0, size - offset), offset)
                offset, tail = size, (tail + output)[-_MAX_TAIL_BYTES:]
                write_output(output)
        finally:
            if process.poll() is None:
                _terminate_hook(process)
    return process.returncode, tail.decode(errors="replace")


def _terminate_hook(process: "subprocess.Popen[bytes]") -> None:
    import psutil

    from batten_invoke.process import terminate_processes

    root = psutil.Process(process.pid)
    processes = [root, *root.children(recursive=True)]
    # Ctrl-C on a terminal has reached the hook too, which may be restoring files that it stashed.
    with suppress(subprocess.TimeoutExpired):
        process.wait(_GRACE_PERIOD)
    terminate_processes(processes)
