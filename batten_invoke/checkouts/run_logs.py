"""One log file for each run. Old logs are pruned, and those of failed runs are kept longer."""

import os
import re
import tempfile
import time
from contextlib import suppress
from pathlib import Path

from batten_invoke.checkouts.registry import read_registry
from batten_invoke.clone import Clone
from batten_invoke.filesystem import read_tail

MAX_PASSED_LOGS = 100
MAX_FAILED_LOGS = 400
MAX_TOTAL_BYTES = 256 * 1024 * 1024  # For passed and failed runs separately.
# This many logs of failed runs are exempt from the limits for this long, so that they can be read.
PROTECTED_LOG_COUNT = 10
PROTECTED_SECONDS = 3600
_MAX_OUTPUT_BYTES = 64 * 1024
_FAILED_SUFFIX = ".red"
_NOTE_PREFIX = "[batten] "


def get_log_directory(clone: Clone) -> Path:
    return clone.data_directory / "logs"


def create_log(clone: Clone, label: str) -> Path:
    """Create an empty, private log whose file name contains the time and `label`."""
    directory = get_log_directory(clone)
    directory.mkdir(mode=0o700, parents=True, exist_ok=True)
    slug = re.sub(r"[^A-Za-z0-9]+", "-", label.removeprefix("sluice/"))[-60:]
    prefix = f"{time.strftime('%Y%m%d-%H%M%S')}-{slug}-"
    descriptor, path = tempfile.mkstemp(".log", prefix, directory)
    os.close(descriptor)
    return Path(path)


def append_log_note(log: Path, note: str) -> None:
    """Append `note` to `log`, with a prefix that distinguishes it from command output."""
    with suppress(OSError), log.open("ab") as file:
        file.write(os.fsencode("".join(f"{_NOTE_PREFIX}{line}\n" for line in note.split("\n"))))


def mark_log_failed(log: Path) -> None:
    with suppress(OSError):
        log.with_suffix(_FAILED_SUFFIX).touch()


def read_log_tail(log: Path, byte_count: int = 4096) -> str:
    return read_tail(log, byte_count).decode(errors="replace")


def get_log_size(log: Path) -> int:
    with suppress(OSError):
        return log.stat().st_size
    return 0


def read_command_output(log: Path, offset: int) -> str:
    """Return the last whole lines that were appended to `log` after `offset`, without our notes."""
    byte_count = get_log_size(log) - offset  # Negative if the log reached its limit meanwhile.
    is_complete = 0 <= byte_count <= _MAX_OUTPUT_BYTES
    lines = read_log_tail(log, byte_count if is_complete else _MAX_OUTPUT_BYTES).split("\n")
    # The rest of a partial line could be the end of a secret, which could not be masked.
    whole_lines = lines if is_complete else lines[1:]
    return "\n".join(line for line in whole_lines if not line.startswith(_NOTE_PREFIX))


def format_log_tail(log: str | None, line_count: int = 20) -> str:
    """Return the command output in the last `line_count` lines of `log`, indented."""
    lines = read_log_tail(Path(log)).splitlines()[-line_count:] if log else []
    return "".join(f"  {line}\n" for line in lines if not line.startswith(_NOTE_PREFIX))


def prune_logs(clone: Clone) -> None:
    """Delete the logs that exceed the limits, except the newest and those of live checkouts."""
    directory = get_log_directory(clone)
    in_use = {checkout.log for checkout in read_registry(clone).checkouts}
    stats = {}
    for log in directory.glob("*.log"):
        with suppress(FileNotFoundError):
            stats[log] = log.stat()
    failed_stems = {marker.stem for marker in directory.glob(f"*{_FAILED_SUFFIX}")}
    newest_first = sorted(stats, key=lambda log: stats[log].st_mtime, reverse=True)
    failed = [log for log in newest_first if log.stem in failed_stems]
    passed = [log for log in newest_first if log.stem not in failed_stems]
    cutoff = time.time() - PROTECTED_SECONDS
    recent = [log for log in failed[:PROTECTED_LOG_COUNT] if stats[log].st_mtime > cutoff]
    protected = {*passed[:1], *failed[:1], *recent}
    for logs, max_count in ((passed, MAX_PASSED_LOGS), (failed, MAX_FAILED_LOGS)):
        log_count = byte_count = 0
        for log in logs:
            if log_count < max_count and byte_count + stats[log].st_size <= MAX_TOTAL_BYTES:
                log_count, byte_count = log_count + 1, byte_count + stats[log].st_size
            elif log not in protected and str(log) not in in_use:
                log.with_suffix(_FAILED_SUFFIX).unlink(missing_ok=True)
                log.unlink(missing_ok=True)
