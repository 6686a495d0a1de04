"""The faults of a soak. Each method injects one into a host, and returns whether it took effect."""

import os
import signal
import subprocess
import time
from collections import Counter
from contextlib import contextmanager, suppress
from threading import Lock

import psutil

from tests.sandbox import wait_until

TTL, HEARTBEAT, GIT_TIMEOUT = 6, 2, 8
_TRIGGER_TIMEOUT = 4  # Seconds for which a fault stays armed.

LOCAL_FAULTS = (
    *("kill_driver", "kill_driver_at_effect", "kill_client", "kill_gate", "kill_git"),
    *("suspend_driver", "suspend_client", "skew_clock", "fill_disk", "freeze_landing"),
)
REMOTE_FAULTS = (
    "reject_pushes",
    "make_unreachable",
    "hang_connection",
    "lose_reply",
    "drop_connection",
    "deliver_push_after_kill",
)


@contextmanager
def mount_small_disk(directory):
    """Mount a tmpfs, so that the kernel itself can run out of space. It needs root, on Linux."""
    subprocess.run(
        ["mount", "-t", "tmpfs", "-o", "size=512m", "batten-soak", directory], check=True
    )
    try:
        yield
    finally:
        subprocess.run(["umount", "--lazy", directory], check=True)


class FaultInjector:
    def __init__(self, fleet):
        self.kinds = LOCAL_FAULTS + (REMOTE_FAULTS if fleet.has_remote else ())
        self.injected_counts = Counter()
        # An author's own git commands are not under test, so they wait for free space.
        self.disk_locks = {host.name: Lock() for host in fleet.hosts}
        self._fault_locks = {
            (host.name, kind): Lock() for host in fleet.hosts for kind in self.kinds
        }
        self._crash_locks = {host.name: Lock() for host in fleet.hosts}
        self._counter_lock = Lock()
        self._freeze_lock = Lock()

    def inject_fault(self, kind, host, rng):
        with self._fault_locks[host.name, kind]:
            was_injected = getattr(self, kind)(host, rng)
        with self._counter_lock:
            self.injected_counts[kind] += bool(was_injected)
        return was_injected

    def kill_driver(self, host, rng):
        return _send_signal(host.list_drivers(), signal.SIGKILL)

    def kill_driver_at_effect(self, host, rng):
        return self._inject_at_effect(host, f"before {rng.randint(1, 30)} *")

    def kill_client(self, host, rng):
        return _send_signal(_pick_one(host.list_processes("land"), rng), signal.SIGKILL)

    def kill_gate(self, host, rng):
        return _wait_for_trigger(host, "gate-killed")

    def kill_git(self, host, rng):
        verbs = ("merge-base", "rev-parse", "cat-file", "push", "update-ref", "read-tree", "")
        return _wait_for_trigger(host, "git-killed", f"*{rng.choice(verbs)}*\n")

    def suspend_driver(self, host, rng):
        """Often for longer than the lease lasts, and often just as it is about to land."""
        landing_push = "suspended 1 git push * main *"
        if rng.random() < 0.5 and self._inject_at_effect(host, landing_push):
            return _suspend_processes(host.list_drivers(), TTL * 1.5)
        return _suspend_processes(host.list_drivers(), rng.uniform(0, TTL * 1.5))

    def suspend_client(self, host, rng):
        return _suspend_processes(_pick_one(host.list_processes("land"), rng), rng.uniform(0, TTL))

    def skew_clock(self, host, rng):
        host.arm_fault("clock", str(rng.choice([-1, 1]) * rng.choice([TTL, 3600, 400 * 86400])))
        return True

    def fill_disk(self, host, rng):
        with self.disk_locks[host.name]:
            if not os.path.ismount(host.disk):
                return _arm_temporarily(host, "full", rng)
            with (host.disk / "filler").open("wb") as filler, suppress(OSError):
                disk = os.statvfs(host.disk)
                free_bytes = rng.choice([0, 4, 32]) * disk.f_frsize
                os.posix_fallocate(filler.fileno(), 0, disk.f_bavail * disk.f_frsize - free_bytes)
            time.sleep(rng.uniform(0.2, 3))
            (host.disk / "filler").unlink()
            return os.statvfs(host.disk).f_bavail > 0

    def freeze_landing(self, host, rng):
        """Another host may end the freeze. Both commands suffer the other faults too."""
        fleet, other_host = host.fleet, rng.choice(host.fleet.hosts)
        with self._freeze_lock:
            wait_until(lambda: host.run_lock("freeze"), "the freeze", fleet.timeout)
            frozen_sha = fleet.trunk_sha
            time.sleep(rng.uniform(TTL / 2, TTL * 1.5))
            fleet.freezes.append((frozen_sha, fleet.trunk_sha))
            wait_until(lambda: other_host.run_lock("unfreeze"), "the unfreeze", fleet.timeout)
        return True

    def reject_pushes(self, host, rng):
        return _arm_temporarily(host, "rejecting", rng)

    def make_unreachable(self, host, rng):
        return _arm_temporarily(host, "unreachable", rng)

    def hang_connection(self, host, rng):
        return _wait_for_trigger(host, "hang")

    def lose_reply(self, host, rng):
        return self._inject_at_push(host, "lost-reply", rng)

    def drop_connection(self, host, rng):
        return self._inject_at_push(host, "dropped", rng)

    def deliver_push_after_kill(self, host, rng):
        return self._inject_at_push(host, "late", rng)

    def _inject_at_push(self, host, fault, rng):
        """Half the time it is a landing push. A delayed one arrives within a TTL."""
        pattern = rng.choice(["git push *", "git push * main *"])
        with self._crash_locks[host.name]:
            host.disarm_fault("deliver")
            was_injected = _wait_for_trigger(host, "crash", f"{fault} 1 {pattern}")
            time.sleep(rng.choice([0.05, 0.5, TTL / 2]) if was_injected else 0)
            host.disarm_fault(fault)
            host.arm_fault("deliver")
            time.sleep(0.1)
        return was_injected

    def _inject_at_effect(self, host, point):
        with self._crash_locks[host.name]:
            return _wait_for_trigger(host, "crash", point)


def _wait_for_trigger(host, fault, text=""):
    host.arm_fault(fault, text)
    deadline = time.monotonic() + _TRIGGER_TIMEOUT
    while (host.fault_directory / fault).exists() and time.monotonic() < deadline:
        time.sleep(0.02)
    return not host.disarm_fault(fault)


def _arm_temporarily(host, fault, rng):
    host.arm_fault(fault)
    time.sleep(rng.uniform(0.2, 3))
    host.disarm_fault(fault)
    return True


def _pick_one(processes, rng):
    return rng.sample(processes, min(1, len(processes)))


def _send_signal(processes, number):
    signalled = []
    for process in processes:
        with suppress(psutil.Error):
            process.send_signal(number)
            signalled.append(process)
    return signalled


def _suspend_processes(processes, seconds):
    if stopped := _send_signal(processes, signal.SIGSTOP):
        time.sleep(seconds)
        _send_signal(stopped, signal.SIGCONT)
    return stopped
