"""A run that does not end delays neither its neighbours nor the changes to other steps."""

import shlex

import pytest

from tests.landing.landing_fixture import LandingFixture
from tests.sandbox import wait_until

pytestmark = pytest.mark.slow


@pytest.fixture
def project(sandbox):
    """These gates do not log their runs for the default fixture's invariants."""
    return LandingFixture(sandbox)


def create_blocking_command(sandbox):
    """Return a command, its log of runs that have the file `slow`, and the file that ends them."""
    log, release = sandbox.make_unique_path("log"), sandbox.make_unique_path("release")
    log.touch()
    wait = f"until [ -e {shlex.quote(str(release))} ]; do sleep 0.1; done"
    return f"[ ! -e slow ] || {{ echo >> {shlex.quote(str(log))}; {wait}; }}", log, release


def test_neighbours_land_while_a_change_hangs_and_it_lands_if_it_ends(project, sandbox):
    command, log, release = create_blocking_command(sandbox)
    project.create_repository(land={"gate": command})
    project.create_branch("history").run_inv("land")
    worktrees = [project.create_branch(name) for name in ("a", "slow")]
    project.enqueue_while_frozen(*worktrees)
    wait_until(lambda: len(log.read_text()) == 2, "the suspect's own run", timeout=180)
    assert project.files == {"history", "a"}
    release.touch()
    outcome = project.get_outcome(worktrees[1])
    assert (outcome["code"], outcome["notes"]) == ("landed", [])


def test_change_to_another_step_lands_during_a_slow_run_which_is_not_repeated(project, sandbox):
    command, log, release = create_blocking_command(sandbox)
    config = f"""
        land.parallel = 2
        queue.cap = 2
        step = [
            {{name = "slow", paths = ["/slow"], command = '''{command}'''}},
            {{name = "fast", paths = ["/fast", "/history"], command = "true"}},
        ]
    """
    project.create_repository({"batten.toml": config})
    project.create_branch("history").run_inv("land")
    slow_worktree = project.create_branch("slow")
    slow_worktree.run_inv("land", "--no-wait")
    wait_until(log.read_text, "the slow step to start")
    project.create_branch("fast").run_inv("land")
    assert project.files == {"history", "fast"}
    release.touch()
    assert project.get_outcome(slow_worktree)["code"] == "landed"
    assert len(log.read_text()) == 1
