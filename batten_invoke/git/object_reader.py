"""The protocol of `git cat-file --batch-command`, and one such process that serves many queries."""

import io
import os
import select
import subprocess
import threading
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import IO, Any, Literal, NamedTuple

CAT_FILE_ARGUMENTS = ("cat-file", "--batch-command=%(objectname) %(objecttype) %(objectsize)")

ObjectQuery = Literal["info", "contents"]


class GitObject(NamedTuple):
    sha: str
    size: int
    contents: bytes  # Empty in the response to "info".


def read_response(stream: IO[bytes], query: ObjectQuery) -> GitObject | None:
    """Read the response to one `query` from `stream`. Return None if the object is missing.

    Raises EOFError if `stream` ends first.
    """
    header = stream.readline()
    if header.endswith((b" missing\n", b" ambiguous\n", b" submodule\n")):
        return None
    if not header.endswith(b"\n"):
        raise EOFError
    sha, _, size = header.split()
    contents = stream.read(int(size)) if query == "contents" else b""
    if query == "contents" and stream.read(1) != b"\n":
        raise EOFError
    return GitObject(sha.decode(), int(size), contents)


class ObjectReader:
    """A persistent `git cat-file`, which `start_git` starts on demand. This is thread-safe.

    The process exits when its stdin closes, so it cannot outlive this one.
    """

    def __init__(
        self,
        start_git: Callable[[], subprocess.Popen[bytes]],
        git_directory: Path,
        timeout: float,
    ) -> None:
        self._start_git = start_git
        self._git_directory = git_directory
        self._timeout = timeout
        self._lock = threading.Lock()
        self._resources = ExitStack()
        self._storage_state: object = None  # None while no process is running.

    def query_objects(
        self, query: ObjectQuery, names: Sequence[str]
    ) -> list[GitObject | None] | None:
        """Return the response to `query` for each of `names`.

        Returns None if the process failed or wrote to stderr, or a name has a newline. The caller
        then runs git itself, and so has one path for errors and repairs.
        """
        if any("\n" in name for name in names):
            return None
        with self._lock, suppress(OSError, EOFError), ExitStack() as on_failure:
            on_failure.callback(self._stop_process)
            if (storage_state := self._read_storage_state()) != self._storage_state:
                self._stop_process()
                self._start_process()
                self._storage_state = storage_state
            responses = []
            for name in names:
                self._stdin.write(os.fsencode(f"{query} {name}\n"))
                self._stdin.flush()
                responses.append(read_response(self._stdout, query))
            if self._stderr.read(1) is None:
                on_failure.pop_all()
                return responses
        return None

    def close(self) -> None:
        with self._lock:
            self._stop_process()

    def _read_storage_state(self) -> object:
        """Return a value that changes when git's in-memory state becomes stale.

        Git finds new objects and refs by itself. But it keeps reading packs that `git gc` has
        deleted, and it reads the boundary of a shallow clone only once.
        """
        shallow_boundary = b""
        with suppress(FileNotFoundError):
            shallow_boundary = (self._git_directory / "shallow").read_bytes()
        return set(os.listdir(self._git_directory / "objects/pack")), shallow_boundary

    def _start_process(self) -> None:
        process = self._resources.enter_context(self._start_git())
        self._resources.callback(process.kill)
        assert process.stdin and process.stdout and process.stderr
        self._stdin, self._stderr = process.stdin, process.stderr
        self._stdout = io.BufferedReader(_PipeWithTimeout(process.stdout.fileno(), self._timeout))
        os.set_blocking(self._stderr.fileno(), False)

    def _stop_process(self) -> None:
        self._storage_state = None
        with suppress(BrokenPipeError):  # From a query that a dead process never read.
            self._resources.close()


class _PipeWithTimeout(io.RawIOBase):
    """Reads `descriptor`, and raises TimeoutError if it has no data for `timeout` seconds."""

    def __init__(self, descriptor: int, timeout: float) -> None:
        self._descriptor = descriptor
        self._timeout = timeout
        self._poller = select.poll()
        self._poller.register(descriptor, select.POLLIN)

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        if not self._poller.poll(self._timeout * 1000):
            raise TimeoutError
        return os.readv(self._descriptor, [buffer])
