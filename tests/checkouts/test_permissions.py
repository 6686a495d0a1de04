"""What a run leaves without permission to remove it never reaches the next run."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.checkouts.checkout_fixture import build_policy, read_output

IS_ROOT = os.geteuid() == 0
# Without these capabilities, file modes apply to root too.
UNPRIVILEGED = ["setpriv", "--bounding-set=-dac_override,-dac_read_search,-fowner"] * IS_ROOT
KEEP = ("cache",)
RUN_GATE_SCRIPT = f"""
import sys
from tests.checkouts.checkout_fixture import CheckoutFixture
from tests.sandbox import Repository
print(*CheckoutFixture(Repository(None, ".")).run_passing_gate(sys.argv[1], keep={KEEP}))
"""
CHANGE_OWNER = "mkdir -p {0}; touch {0}/file; chown -R 54321 {0}"

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(IS_ROOT and not shutil.which("setpriv"), reason="needs setpriv"),
]


def run_unprivileged_gate(repo, gate):
    argv = [*UNPRIVILEGED, sys.executable, "-c", RUN_GATE_SCRIPT, gate]
    return subprocess.check_output(argv, cwd=repo.path, text=True).split()


@pytest.mark.parametrize(
    ("damage", "path"),
    [
        ("mkdir cache/new; chmod 555 cache", "cache/new"),
        (CHANGE_OWNER.format("cache/new"), "cache/new"),
        (CHANGE_OWNER.format("d/.git"), "d/.git"),
        (CHANGE_OWNER.format(".git/info"), ".git/info"),
    ],
    ids=["read-only", "kept", "nested-repository", "git-directory"],
)
def test_a_path_that_cannot_be_removed_does_not_reach_the_next_run(host, damage, path):
    if "chown" in damage and not IS_ROOT:
        pytest.skip("Only root can create another user's files.")
    host.repo.commit_files({"d/a": ""})
    host.run_passing_gate("mkdir cache", keep=KEEP)
    [directory] = read_output(host.run_gate(build_policy(f"{damage}; pwd; false", keep=KEEP)))
    assert Path(directory, path).exists()

    assert run_unprivileged_gate(host.repo, f"test ! -e {path} && echo absent") == ["absent"]


def test_a_tracked_directory_that_a_run_made_read_only_is_writable_in_the_next(host):
    host.repo.commit_files({"d/a": ""})
    host.run_passing_gate("chmod 555 d")

    assert run_unprivileged_gate(host.repo, "touch d/new && ls d") == ["a", "new"]
