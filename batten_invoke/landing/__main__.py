"""The driver's entry point. driver_process.py starts it."""

import gc
import json
import logging
import os
import signal
import socket
import sys
from importlib import import_module
from logging.handlers import RotatingFileHandler
from pathlib import Path
from threading import Thread

_MAX_LOG_BYTES = 256 * 1024


def main(common_directory: str) -> None:
    gc.disable()  # Imports create no garbage, and collecting would slow them by a fifth.
    # A driver may outlive its virtual environment, so it imports now what it would import lazily.
    import filelock  # noqa: F401
    import platformdirs.unix  # noqa: F401

    from batten_invoke.clone import Clone
    from batten_invoke.errors import BattenError
    from batten_invoke.git.cli import Git, load_gitpython, share_object_reader
    from batten_invoke.git.remote import LocalRefs, Remote
    from batten_invoke.git.trunk import Trunk
    from batten_invoke.landing.driver.lifecycle import Driver
    from batten_invoke.landing.ipc import IpcServer
    from batten_invoke.landing.progress import get_driver_lock_path
    from batten_invoke.serialization import create_mutex

    process_factory = load_gitpython()
    gc.freeze()
    gc.enable()
    # No slot is locked before the lease is held, so this loads while git talks to the remote.
    Thread(target=import_module, args=["portalocker"]).start()
    (remote_name, trunk_name, is_default), listener = _receive_startup_parameters()
    # Exiting through a handler releases the lease. A handler also keeps gates from inheriting the
    # ignored signals that a background process starts with.
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT):
        signal.signal(number, lambda number, _: sys.exit(128 + number))
    clone = Clone(Path(common_directory), Path(common_directory))
    clone.worktree = clone.main_directory
    git = Git(clone.main_directory)
    remote = Remote(git, remote_name) if remote_name else LocalRefs(git)
    trunk = Trunk(clone, remote, trunk_name, is_default)
    os.chdir(trunk.state_directory)
    try:
        with create_mutex(get_driver_lock_path(trunk)), share_object_reader(clone, process_factory):
            _configure_logging(trunk.state_directory / "decisions.log")
            Driver(trunk, IpcServer(trunk, listener)).serve_until_idle()
    except (BattenError, OSError) as error:
        sys.exit(f"The driver stopped: {error}")


def _receive_startup_parameters() -> tuple[tuple[str, str, bool], socket.socket]:
    with socket.socket(fileno=os.dup(0)) as channel:
        parameters, descriptors, *_ = socket.recv_fds(channel, 65536, 1)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    if not descriptors:
        sys.exit()
    return json.loads(parameters), socket.socket(fileno=descriptors[0])


def _configure_logging(path: Path) -> None:
    handler = RotatingFileHandler(
        path, "a", _MAX_LOG_BYTES, 1, delay=True, errors="backslashreplace"
    )
    handler.setFormatter(logging.Formatter("%(asctime)s [%(process)d] %(message)s"))
    logger = logging.getLogger("batten_invoke")
    logger.addHandler(handler)
    logger.setLevel(logging.INFO)
    logging.raiseExceptions = False  # A full disk costs only the log.


main(*sys.argv[1:])
