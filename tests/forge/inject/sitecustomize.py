"""The fault injector of tests/faults, with each of the driver's API writes as one more effect."""

import re
import runpy
import socket
from pathlib import Path

injector = runpy.run_path(str(Path(__file__).parents[2] / "faults/inject/sitecustomize.py"))
real_send = socket.socket.send


def send_after_recording(connection, data, *flags):
    if match := re.match(rb"(POST|PATCH) /api/v1/repos/[^/]+/[^/]+/(\S+)", data):
        injector["record_effect"](f"api {match[1].decode()} {match[2].decode()}")
    return real_send(connection, data, *flags)


if injector["IS_DRIVER"]:
    socket.socket.send = send_after_recording
