"""In-process lease owners, and hooks that inject faults into the remote."""

import time

from batten_invoke.clone import Clone
from batten_invoke.config import LockConfig
from batten_invoke.git.remote import RefUpdate
from batten_invoke.git.trunk import Trunk
from batten_invoke.lease.acquirer import LeaseAcquirer, WaitStatus
from batten_invoke.lease.arbitration import DRIVER_OWNER
from batten_invoke.lease.held_lease import HeldLease
from batten_invoke.lease.lease_status import read_lease_status
from batten_invoke.lease.refs import LeaseRef
from tests.sandbox import wait_until, write_script

LEASE_BRANCH = "batten-land-lock"
STATE_BRANCH = "batten-state/main"
LONG_TIMING = LockConfig(ttl=600, heartbeat=200)  # No expiry or heartbeat occurs during a test.


class Host:
    """One owner of the lease, in the clone of `repository`."""

    def __init__(self, repository, timing=LONG_TIMING, owner=DRIVER_OWNER, trunk_name=None):
        self.repository = repository
        self.clone = Clone.from_directory(repository.path)
        self.trunk = Trunk.from_clone(self.clone, trunk_name)
        self.name = self.clone.host
        self.acquirer = LeaseAcquirer(self.trunk, timing, owner)

    def fetch_heads(self):
        return self.trunk.remote.fetch_heads(self.trunk.name)

    def try_acquire(self, branch="fix/it", updates=(), heads=None):
        return self.acquirer.try_acquire(heads or self.fetch_heads(), branch, updates)

    def expect_acquired(self, branch="fix/it", **options):
        result = self.try_acquire(branch, **options)
        assert isinstance(result, HeldLease), result
        return result

    def expect_waiting(self, **options):
        result = self.try_acquire(**options)
        assert isinstance(result, WaitStatus), "the lease was acquired"
        return result

    def wait_for_lease(self):
        return wait_until(
            lambda: isinstance(result := self.try_acquire(), HeldLease) and result, "the lease"
        )

    def fetch_lease(self):
        return LeaseRef(self.trunk).fetch_version()[1].lease

    def read_status(self, heads=None):
        return read_lease_status(self.trunk, heads or self.fetch_heads(), LONG_TIMING)

    def create_trunk_update(self):
        """Return an update that moves trunk to a new commit."""
        old_sha = self.fetch_heads()["main"]
        new_sha = self.repository.run_git("commit-tree", "-p", old_sha, "-m", "New", "HEAD^{tree}")
        return RefUpdate("main", old_sha, new_sha)

    def create_state_update(self, text):
        """Return an update that creates STATE_BRANCH with the message `text`."""
        return RefUpdate(STATE_BRANCH, None, self.trunk.remote.create_commit(text))


def write_foreign_lease(
    origin, text=None, *, ttl=300, holder="elsewhere-1234", branch="their/branch", suffix=""
):
    """Store a lease with no trunk: line directly in `origin`, and return its SHA."""
    branch_line = f"branch: {branch}\n" if branch else ""
    expires = int(time.time() + ttl)
    text = text or f"land-lock\nholder: {holder}\nexpires: {expires}\n{branch_line}nonce: 1\n"
    sha = origin.run_git("commit-tree", origin.run_git("mktree", stdin=""), stdin=text)
    origin.run_git("update-ref", f"refs/heads/{LEASE_BRANCH}{suffix}", sha)
    return sha


def install_hook(origin, name, script):
    write_script(origin.path / "hooks" / name, script)


def record_pushes(sandbox):
    """Return a function that lists the sorted branches of each push from now on."""
    log = sandbox.make_unique_path("pushes")
    log.touch()
    install_hook(sandbox.origin, "pre-receive", f"echo $(cut -d' ' -f3) >> '{log}'")
    return lambda: [
        sorted(line.split()) for line in log.read_text().replace("refs/heads/", "").splitlines()
    ]


def drop_push_replies(sandbox):
    """Make the remote apply each push and then die before it replies."""
    install_hook(sandbox.origin, "reference-transaction", '[ "$1" != committed ] || kill -9 $PPID')
