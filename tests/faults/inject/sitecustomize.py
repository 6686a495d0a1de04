"""Injects faults into a host's Python processes, with no change to the product.

Python imports this at start-up wherever FleetFixture has put this directory on PYTHONPATH. It
obeys the files in $FAULTS: `clock` has seconds to add to the time, `full` makes every new file
fail, and `crash` says which fault to inject at which effect of the driver.
"""

import atexit
import errno
import fnmatch
import os
import re
import signal
import sys
import time

FAULT_DIRECTORY = os.environ.get("FAULTS", "")
IS_DRIVER = "batten_invoke.landing" in sys.orig_argv
GIT_WRITES = "push fetch update-ref update-index read-tree clean hash-object commit-tree merge-tree"
# No decision depends on these: temporary, lock and log files, and the inside of a working copy.
MINOR_PATHS = r"\.(draft|lock|log|red|jsonl)$|/copies/[\w-]+/|/tmp/\w{8}$|/merges/|/rebase\.git"

real_time, real_statvfs = time.time, os.statvfs
match_count = 0


def read_fault(name):
    try:
        with open(f"{FAULT_DIRECTORY}/{name}") as file:
            return file.read()
    except FileNotFoundError:
        return None


def append_line(name, line):
    with open(f"{FAULT_DIRECTORY}/{name}", "a") as file:
        file.write(f"{line}\n")


def get_skewed_time():
    return real_time() + float(read_fault("clock") or 0)


def get_disk_usage(path):
    usage = real_statvfs(path)
    return usage if read_fault("full") is None else os.statvfs_result((*usage[:4], 0, *usage[5:]))


def label_command(argv):
    """Return the effect that starting `argv` is, or None for a git that only reads."""
    if "git" not in argv:
        names = (name for name in ("gate", "teardown", "regenerate") if argv[-1].endswith(name))
        return "run " + next(names, "watchdog")
    verb = next((argument for argument in argv if argument in GIT_WRITES.split()), None)
    refs = re.findall(r"\w*:refs/heads/(\S+)", " ".join(argv)) if verb == "push" else []
    return verb and " ".join(["git", verb, *refs])


def find_modified_path(event, args):
    if event in ("os.rename", "os.symlink"):
        return args[1]
    if event == "open":
        return args[0] if args[2] & os.O_CREAT and not isinstance(args[0], int) else None
    if event == "os.mkdir":
        return None if os.path.lexists(args[0]) else args[0]
    return args[0] if os.path.lexists(args[0]) else None


def handle_audit_event(event, args):
    if event == "subprocess.Popen":
        if IS_DRIVER and (label := label_command(args[1])):
            record_effect(label)
    elif event == "batten_invoke.sqlite.commit":
        record_effect(f"commit {os.path.basename(args[0])}")
        if read_fault("full") is not None:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC), args[0])
    elif event in ("open", "os.mkdir", "os.rename", "os.symlink", "os.remove", "shutil.rmtree"):
        path = str(find_modified_path(event, args) or FAULT_DIRECTORY)
        if path.startswith(FAULT_DIRECTORY) or not os.path.isabs(path) or "__pycache__" in path:
            return
        if IS_DRIVER and event != "os.mkdir" and not re.search(MINOR_PATHS, path):
            record_effect(f"{event.rpartition('.')[2]} {'/'.join(path.split('/')[-2:])}")
        needs_space = event in ("open", "os.mkdir", "os.symlink") and not os.path.lexists(path)
        if needs_space and read_fault("full") is not None:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC), path)


def record_effect(label):
    """Log the effect `label`, and inject the armed fault if this is its crash point."""
    global match_count
    label = re.sub(r"[^\s/.]*(\d|[a-f]{8})[^\s/.]*", "N", label)
    append_line("effects", label)
    fault, occurrence, pattern = (read_fault("crash") or "never 0 ").split(" ", 2)
    if not fnmatch.fnmatchcase(label, pattern):
        return
    match_count += 1
    if match_count < int(occurrence):
        return
    match_count = 0
    os.replace(f"{FAULT_DIRECTORY}/crash", f"{FAULT_DIRECTORY}/crashed")
    append_line("triggered", f"{fault} {label}")
    if fault == "before":
        os.kill(os.getpid(), signal.SIGKILL)
    elif fault == "suspended":
        os.kill(os.getpid(), signal.SIGSTOP)
    else:  # The disk, the git wrapper, the remote's hook or a command triggers the others.
        append_line(fault, os.getpid())


if FAULT_DIRECTORY:
    time.time = get_skewed_time
    time.time_ns = lambda: int(get_skewed_time() * 1e9)
    os.statvfs = get_disk_usage
    sys.addaudithook(handle_audit_event)
    if IS_DRIVER:
        atexit.register(record_effect, "exit")
