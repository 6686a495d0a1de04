"""Running git: with a timeout, no prompt, no hook unless requested, and credentials redacted."""

import io
import os
import signal
import subprocess
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager, nullcontext, suppress
from contextvars import ContextVar
from functools import cached_property, partial
from pathlib import Path
from typing import Any, NamedTuple

from batten_invoke.clone import REPOSITORY_VARIABLES, Clone, remove_repository_variables
from batten_invoke.errors import InvalidRequestError, UnavailableError
from batten_invoke.git import repair
from batten_invoke.git.object_reader import (
    CAT_FILE_ARGUMENTS,
    GitObject,
    ObjectQuery,
    ObjectReader,
    read_response,
)
from batten_invoke.messages import redact_credentials
from batten_invoke.watchdog import start_watchdog

# How often to try an operation whose unreferenced objects `git gc --prune=now` may delete.
MAX_PRUNE_ATTEMPTS = 3

NON_INTERACTIVE_VARIABLES = {
    "GIT_TERMINAL_PROMPT": "0",
    "GCM_INTERACTIVE": "never",
    "SSH_ASKPASS_REQUIRE": "never",
    "GIT_EDITOR": "false",
    "GIT_OPTIONAL_LOCKS": "0",
    "GIT_NO_REPLACE_OBJECTS": "1",
}
_UNTRANSLATED_MESSAGES = {"LANGUAGE": "C", "LC_ALL": "C"}
_NETWORK_SUBCOMMANDS = ("fetch", "ls-remote", "push", "submodule")

Process = subprocess.Popen[bytes]
# Starts the given argv with a descriptor for its stdin, and an environment.
ProcessFactory = Callable[[list[str], int, Mapping[str, str]], Process]

_default_network_timeout = ContextVar("default_network_timeout", default=60)
_shared_readers: dict[Path, ObjectReader] = {}


class GitError(UnavailableError):
    """A git command failed."""

    code = "git-failed"


class GitTimeoutError(GitError):
    """A git command was terminated at its timeout."""

    code = "git-timeout"


@contextmanager
def override_network_timeout(seconds: int) -> Iterator[None]:
    """Set the network timeout to `seconds`, unless BATTEN_GIT_TIMEOUT is set."""
    token = _default_network_timeout.set(seconds)
    try:
        yield
    finally:
        _default_network_timeout.reset(token)


def get_network_timeout() -> float:
    """Return the timeout, in seconds, for a small exchange with the remote."""
    value = os.environ.get("BATTEN_GIT_TIMEOUT") or _default_network_timeout.get()
    with suppress(ValueError):
        if 0 < float(value) <= 86400:
            return float(value)
    raise InvalidRequestError(
        f"BATTEN_GIT_TIMEOUT must be a number of seconds from 1 to 86400, not {value!r}."
    )


def get_operation_timeout() -> float:
    """Return the timeout, in seconds, for a command that scales with the repository."""
    return 30 * get_network_timeout()


def load_gitpython() -> ProcessFactory:
    """Import GitPython, which runs git on import, and return its form of `Popen`.

    Its own object reader is not used, because that requires git 2.42.
    """
    import git

    def start_process(argv: list[str], stdin: int, env: Mapping[str, str]) -> Process:
        variables = {**dict.fromkeys(REPOSITORY_VARIABLES), **env}
        execute: Any = git.Git().execute
        try:
            handle = execute(argv, stdin, as_process=True, env=variables, start_new_session=True)
        except git.GitCommandNotFound as error:
            raise FileNotFoundError(str(error)) from None
        process: Process = handle.proc
        handle.proc = None  # The handle would terminate it when collected.
        return process

    return start_process


def _start_subprocess(argv: list[str], stdin: int, env: Mapping[str, str]) -> Process:
    # A new session has no terminal to prompt on, and can be terminated as a process group.
    pipe = subprocess.PIPE
    return subprocess.Popen(
        argv, stdin=stdin, stdout=pipe, stderr=pipe, env=env, start_new_session=True
    )


@contextmanager
def share_object_reader(
    clone: Clone, factory: ProcessFactory = _start_subprocess
) -> Iterator[None]:
    """Serve the object queries of every `Git(clone.main_directory)` from one process."""
    git = Git(clone.main_directory)
    start_git = partial(git.start_process, CAT_FILE_ARGUMENTS, subprocess.PIPE, factory=factory)
    reader = ObjectReader(start_git, clone.common_directory, get_network_timeout())
    _shared_readers[git.directory] = reader
    with closing(reader):
        try:
            yield
        finally:
            del _shared_readers[git.directory]


class GitResult(NamedTuple):
    exit_status: int
    stdout: str
    stderr: str


class Worktree(NamedTuple):
    path: Path
    branch: str | None


class Git:
    """Runs git in `directory`, with `env` added to the environment.

    Input and output are encoded as file names are, so arbitrary bytes are preserved.
    """

    def __init__(self, directory: Path, env: Mapping[str, str] | None = None) -> None:
        self.directory = directory
        self.env = dict(env or {})
        self._can_share_reader = not env
        # With safe.bareRepository=explicit, git does not discover a bare repository.
        if os.path.isfile(directory / "HEAD") and not os.path.lexists(directory / ".git"):
            self.env.setdefault("GIT_DIR", os.path.abspath(directory))

    @cached_property
    def object_directory(self) -> Path:
        return Path(self("rev-parse", "--path-format=absolute", "--git-common-dir"), "objects")

    def run_command(
        self,
        *args: str,
        stdin: str | int = "",
        env: Mapping[str, str] | None = None,
        hooks: bool = False,
        timeout: float | None = None,
    ) -> GitResult:
        """Run `git ARGS` and return its result. Raises GitTimeoutError after `timeout` seconds.

        `stdin` is text or a descriptor. If git reports damage from a power failure or a killed
        git, repair the clone and run the command again.
        """
        run_git = partial(self._run_process, *args, stdin=stdin, env=env, hooks=hooks)
        result = run_git(timeout=timeout)
        if repair.reports_corruption(result.stderr) and self.repair_repository():
            # Git reports an empty object as missing, and some read commands then still exit 0.
            is_complete = not result.exit_status and args[0] not in ("cat-file", "for-each-ref")
            return result if is_complete else run_git(timeout=timeout)
        return result

    def __call__(self, *args: str, stdin: str = "", env: Mapping[str, str] | None = None) -> str:
        """Return the stdout of `git ARGS` without its final newline. Raises GitError on failure."""
        result = self.run_command(*args, stdin=stdin, env=env)
        if result.exit_status:
            raise GitError(f"git {_find_subcommand(args)} failed: {result.stderr}")
        return result.stdout.removesuffix("\n")

    def query_output(self, *args: str, env: Mapping[str, str] | None = None) -> str | None:
        """Like calling this object, but return None if git exits with a non-zero status."""
        result = self.run_command(*args, env=env)
        if result.exit_status < 0:
            raise GitError(f"git {_find_subcommand(args)} failed: {result.stderr}")
        return None if result.exit_status else result.stdout.removesuffix("\n")

    def repair_repository(self) -> bool:
        """Repair the clone, as `repair.repair_repository` describes."""
        return repair.repair_repository(self._run_process)

    def resolve_object(self, name: str) -> str | None:
        """Return the SHA of the existing object `name`, such as `SHA:PATH`, or None."""
        found = self._query_objects("info", [name]).get(name)
        return found.sha if found else None

    def resolve_commit(self, revision: str) -> str | None:
        """Return the SHA of the commit that `revision` names, or None."""
        commit = f"{revision}^{{commit}}"
        if responses := self._query_shared_reader("info", [commit]):
            return responses[0].sha if responses[0] else None
        # Unlike cat-file, this does not fail on a reflog entry or an upstream that is missing.
        return self.query_output("rev-parse", "-q", "--verify", "--end-of-options", commit)

    def get_current_branch(self) -> str | None:
        """Return the branch that is checked out, or None if HEAD is detached."""
        ref = self.query_output("symbolic-ref", "-q", "HEAD")
        return ref and ref.removeprefix("refs/heads/")

    def contains_commit(self, tip: str, sha: str) -> bool:
        """Return whether `sha` is `tip` or one of its ancestors."""
        return self.query_output("merge-base", "--is-ancestor", sha, tip) is not None

    def list_modified_files(self) -> list[str]:
        """Return the tracked files that differ from HEAD."""
        output = self("status", "--porcelain", "-z", "--untracked-files=no", "--no-renames")
        return [entry[3:] for entry in output.split("\0") if entry]

    def read_object_sizes(self, names: Iterable[str]) -> dict[str, int]:
        """Return the size in bytes of each object in `names` that exists."""
        return {name: found.size for name, found in self._query_objects("info", names).items()}

    def read_objects(self, names: Iterable[str], max_bytes: int | None = None) -> dict[str, bytes]:
        """Return the contents of each object in `names` that exists.

        An object larger than `max_bytes` is not read. It is returned as `max_bytes + 1` zero
        bytes, which its parser rejects as too large.
        """
        oversized: dict[str, bytes] = {}
        if max_bytes is not None:
            sizes = self.read_object_sizes(names)
            oversized = {name: bytes(max_bytes + 1) for name in sizes if sizes[name] > max_bytes}
            names = [name for name in sizes if name not in oversized]
        objects = self._query_objects("contents", names)
        return oversized | {name: found.contents for name, found in objects.items()}

    def list_worktrees(self) -> list[Worktree]:
        """Return the clone's worktrees. A bare repository is not one."""
        worktrees = []
        for record in self("worktree", "list", "--porcelain", "-z").split("\0\0")[:-1]:
            fields = dict(line.partition(" ")[::2] for line in record.split("\0"))
            if "bare" not in fields:
                branch = fields.get("branch", "").removeprefix("refs/heads/")
                worktrees.append(Worktree(Path(fields["worktree"]), branch or None))
        return worktrees

    def start_process(
        self,
        args: Sequence[str],
        stdin: int,
        env: Mapping[str, str] | None = None,
        hooks: bool = False,
        factory: ProcessFactory = _start_subprocess,
    ) -> Process:
        """Start `git ARGS` with pipes for its output. The caller must terminate it."""
        # By default git syncs neither loose objects nor refs to disk.
        options = [] if hooks else ["-c", f"core.hooksPath={os.devnull}", "-c", "core.fsync=all"]
        variables = {**_UNTRANSLATED_MESSAGES, **NON_INTERACTIVE_VARIABLES, **self.env}
        variables = {**remove_repository_variables(os.environ), **variables, **(env or {})}
        try:
            return factory(["git", "-C", str(self.directory), *options, *args], stdin, variables)
        except OSError as error:
            raise GitError(f"Cannot run git {_find_subcommand(args)}: {error}") from None

    def _query_objects(self, query: ObjectQuery, names: Iterable[str]) -> dict[str, GitObject]:
        """Return the response to `query` for each object in `names` that exists."""
        names = [name for name in names if "\n" not in name]
        responses = self._query_shared_reader(query, names) if names else []
        if responses is None:
            output = self(*CAT_FILE_ARGUMENTS, stdin="".join(f"{query} {name}\n" for name in names))
            stream = io.BytesIO(os.fsencode(output + "\n"))
            responses = [read_response(stream, query) for _ in names]
        return {name: found for name, found in zip(names, responses, strict=True) if found}

    def _query_shared_reader(
        self, query: ObjectQuery, names: Sequence[str]
    ) -> list[GitObject | None] | None:
        reader = _shared_readers.get(self.directory) if self._can_share_reader else None
        return reader.query_objects(query, names) if reader else None

    def _run_process(
        self,
        *args: str,
        stdin: str | int = "",
        env: Mapping[str, str] | None = None,
        hooks: bool = False,
        timeout: float | None = None,
    ) -> GitResult:
        """Like `run_command`, without the repair."""
        subcommand, timeout = _find_subcommand(args), timeout or get_operation_timeout()
        input_bytes = None if isinstance(stdin, int) else os.fsencode(stdin)
        descriptor = stdin if isinstance(stdin, int) else subprocess.PIPE
        process = self.start_process(args, descriptor, env=env, hooks=hooks)
        with process, _supervise_process(process, subcommand):
            try:
                stdout, stderr = process.communicate(input_bytes, timeout)
            except subprocess.TimeoutExpired:
                _terminate_process_group(process)
                raise GitTimeoutError(
                    f"git {subcommand} timed out after {timeout:g} s (BATTEN_GIT_TIMEOUT)."
                ) from None
        message = redact_credentials(stderr.decode(errors="replace")).strip()
        if process.returncode < 0:
            message = f"{message}\nIt was killed by signal {-process.returncode}.".strip()
        return GitResult(process.returncode, os.fsdecode(stdout), message)


def _find_subcommand(args: Sequence[str]) -> str:
    """Return the first of `args` that is not part of a `-c NAME=VALUE` option."""
    return _find_subcommand(args[2:]) if args[0] == "-c" else args[0]


@contextmanager
def _supervise_process(process: Process, subcommand: str) -> Iterator[None]:
    """Terminate `process` if it outlasts the block.

    A network command is also terminated if this process dies, since nothing would time it out.
    """
    with start_watchdog() if subcommand in _NETWORK_SUBCOMMANDS else nullcontext() as pipe:
        try:
            if pipe is not None:
                os.write(pipe, b"%d\n" % process.pid)
            yield
        finally:
            if process.poll() is None:
                _terminate_process_group(process)


def _terminate_process_group(process: Process) -> None:
    """Send SIGTERM, on which git removes its lock files, and then SIGKILL."""
    for signal_number in (signal.SIGTERM, signal.SIGKILL):
        with suppress(ProcessLookupError, PermissionError, subprocess.TimeoutExpired):
            os.killpg(process.pid, signal_number)
            process.wait(1)
