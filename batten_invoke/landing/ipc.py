"""The Unix socket between a trunk's driver and its clients.

A client that finds no listener binds the socket and passes it to a new driver, so a burst of
clients starts one driver and none of them polls. A client sends the id of its submission, and
receives a line whenever the status changes. The connection closes when the outcome is in the
QueueStore, or when the driver exits.
"""

import os
import selectors
import socket
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, chdir, suppress
from dataclasses import dataclass
from pathlib import Path

from batten_invoke.git.trunk import Trunk
from batten_invoke.landing.driver_process import start_driver, wait_for_prestart
from batten_invoke.serialization import create_mutex

_SOCKET_NAME = "driver.sock"


def connect_to_driver(trunk: Trunk) -> socket.socket:
    """Connect to the driver of `trunk`, starting it if necessary.

    The driver stays alive, and briefly delays its next batch, until the client sends an id.
    """
    trunk.state_directory.mkdir(parents=True, exist_ok=True)
    # A socket's path is limited to about 100 bytes, so it is given relative to its directory.
    with wait_for_prestart(trunk.clone), _lock_startup(trunk), chdir(trunk.state_directory):
        with suppress(FileNotFoundError, ConnectionRefusedError):
            return _open_connection()
        Path(_SOCKET_NAME).unlink(missing_ok=True)
        with socket.socket(socket.AF_UNIX) as listener:
            listener.bind(_SOCKET_NAME)
            listener.listen(socket.SOMAXCONN)
            connection = _open_connection()
            remote_name = "" if trunk.is_local else trunk.remote.name
            start_driver(trunk.clone, (remote_name, trunk.name, trunk.is_default), listener)
            return connection


def read_status_updates(connection: socket.socket, id: str) -> Iterator[bytes]:
    """Yield each encoded status of submission `id` until `connection` closes."""
    with connection, connection.makefile("rb") as lines, suppress(ConnectionError):
        connection.sendall(id.encode())
        yield from (line for line in lines if line.endswith(b"\n"))


def exit_if_clone_moved(trunk: Trunk) -> None:
    """Exit as if killed, since any write would recreate the old path. The next driver recovers."""
    if trunk.clone.has_moved():
        os._exit(0)


def _open_connection() -> socket.socket:
    with socket.socket(socket.AF_UNIX) as connection:
        connection.connect(_SOCKET_NAME)
        return connection.dup()


def _lock_startup(trunk: Trunk) -> AbstractContextManager[object]:
    return create_mutex(trunk.state_directory / "start.lock")


@dataclass
class _Client:
    submission_id: str
    last_status: str = ""


class IpcServer:
    """The driver's end of the socket. Only `interrupt_wait` is safe in other threads."""

    def __init__(self, trunk: Trunk, listener: socket.socket) -> None:
        self.is_stalled = False  # There has been no client activity since `disconnect_clients`.
        self._trunk = trunk
        self._listener = listener
        self._incoming: set[socket.socket] = set()  # Clients that have sent no id yet.
        self._clients: dict[socket.socket, _Client] = {}
        self._wakeup_reader, self._wakeup_writer = socket.socketpair()
        self._wakeup_writer.setblocking(False)
        self._selector = selectors.DefaultSelector()
        self._register_socket(listener)
        self._register_socket(self._wakeup_reader)

    @property
    def incoming_count(self) -> int:
        """The number of clients that are still preparing their submissions."""
        return len(self._incoming)

    def interrupt_wait(self) -> None:
        with suppress(BlockingIOError):
            self._wakeup_writer.send(b".")

    def wait_for_activity(self, timeout: float | None) -> None:
        """Block until a client connects, sends or disconnects, or until `interrupt_wait`."""
        while ready := self._selector.select(timeout):
            timeout = 0
            for key, _ in ready:
                self._read_socket(key.data)
        exit_if_clone_moved(self._trunk)

    def send_statuses(self, statuses: Mapping[str, str], is_queued: Callable[[str], bool]) -> None:
        """Send each client its changed status, and disconnect those that have an outcome."""
        for connection, client in list(self._clients.items()):
            status = statuses.get(client.submission_id)
            if status is None:
                if not is_queued(client.submission_id):
                    self._close_connection(connection)
            elif status != client.last_status:
                client.last_status = status
                try:
                    connection.sendall(status.encode() + b"\n")
                except OSError:  # The client has exited, or is suspended and will reconnect.
                    self._close_connection(connection)

    def disconnect_clients(self, statuses: Mapping[str, str]) -> None:
        """Send the final `statuses`, then disconnect every waiting client."""
        self.send_statuses(statuses, lambda _: False)
        self.send_statuses({}, lambda _: False)
        self.is_stalled = True

    def close_if_idle(self, has_work: Callable[[], bool]) -> bool:
        """Stop listening unless there is work. A client that connects later starts a new driver."""
        with _lock_startup(self._trunk):
            self.wait_for_activity(0)
            if self.incoming_count or has_work():
                return False
            (self._trunk.state_directory / _SOCKET_NAME).unlink(missing_ok=True)
            self._listener.close()
            return True

    def _read_socket(self, source: socket.socket) -> None:
        if source is self._wakeup_reader:
            source.recv(4096)
            return
        self.is_stalled = False
        if source is self._listener:
            connection, _ = source.accept()
            self._incoming.add(connection)
            self._register_socket(connection)
            return
        data = b""
        with suppress(ConnectionError):
            data = source.recv(256)
        if data:
            self._incoming.discard(source)
            self._clients[source] = _Client(data.decode())
        else:
            self._close_connection(source)

    def _register_socket(self, source: socket.socket) -> None:
        source.setblocking(False)
        self._selector.register(source, selectors.EVENT_READ, source)

    def _close_connection(self, connection: socket.socket) -> None:
        self._selector.unregister(connection)
        self._incoming.discard(connection)
        self._clients.pop(connection, None)
        connection.close()
