"""With `share = true`, the lease holder lands for other hosts too."""

import pytest

from tests.sandbox import render_toml, wait_until

pytestmark = pytest.mark.slow

SHARE = {"share": True}
SHORT_HEARTBEAT = {"ttl": 60, "heartbeat": 0.5}  # The grace period of a suspended host.


def submit_behind_holder(project, *files, env=None):
    """Each file's branch waits on a host of its own, while the first host's gate is blocked."""
    project.gate.block_runs()
    project.create_branch("first").run_inv("land", "--no-wait", env=env)
    project.gate.wait_for_runs(1)
    trees = [project.create_branch(file, project.sandbox.create_clone()) for file in files]
    landings = [tree.start_inv("land", "--json", env=env) for tree in trees]
    for landing in landings:
        landing.wait_for_stderr("waiting for the lease")
    return trees, landings


def test_hosts_that_wait_are_batched_and_each_branch_follows(project):
    project.create_repository(land=SHARE)
    trees, landings = submit_behind_holder(project, "a", "b", "c", "d")
    project.gate.unblock_runs()
    assert [landing.expect_exit(0).json["sha"] for landing in landings] == [
        t.get_sha() for t in trees
    ]
    assert len(project.files) == 5
    assert len(project.gate.started) == 2
    project.wait_for_drivers()
    assert project.upstream.run_git("for-each-ref", "refs/heads/batten-host") == ""


def submit_while_frozen(project, file, env=None):
    """Offer a branch from a new host, and return its worktree, client and driver."""
    project.repo.run_inv("lock", "acquire")
    tree = project.create_branch(file, project.sandbox.create_clone())
    landing = tree.start_inv("land", "--json", env=env).wait_for_stderr("waiting for the lease")
    (driver,) = project.list_drivers()
    return tree, landing, driver


def test_an_author_on_another_host_gets_the_end_of_the_log_with_secrets_masked(project):
    gate = f'echo "key is $API_KEY, attempt 1"; {project.gate.command}'
    project.create_repository(
        land={**SHARE, "gate": gate}, checkout={"pass_env": ["API_*", "CI"]}, lock=SHORT_HEARTBEAT
    )
    _, landing, driver = submit_while_frozen(project, "bad-x")
    driver.suspend()
    project.repo.run_inv("lock", "release")
    project.create_branch("a").run_inv("land", env={"API_KEY": "hunter2", "CI": "1"})
    wait_until(lambda: '"blamed":1' in project.upstream.run_git("show", "batten-state/main"))
    assert "hunter2" not in project.upstream.run_git("show", "batten-state/main")
    driver.resume()
    assert "  key is ***, attempt 1\n  FAILED x" in landing.expect_exit(1).stderr
    assert landing.json["tail"] == "key is ***, attempt 1\nFAILED x"
    assert landing.json["log"] is None


def test_without_share_nothing_of_another_hosts_is_run(project):
    project.create_repository(land=SHARE, lock=SHORT_HEARTBEAT)
    _, _, driver = submit_while_frozen(project, "theirs")
    driver.suspend()
    project.push_directly(
        {"batten.toml": render_toml(land={"gate": project.gate.command}, lock=SHORT_HEARTBEAT)}
    )
    project.repo.run_inv("lock", "release")
    project.create_branch("a").run_inv("land")
    wait_until(lambda: project.list_drivers() == [driver])
    assert project.files == {"a"}
    assert len(project.gate.started) == 1


def test_a_withdrawal_from_another_host_is_decided_by_the_holder(project):
    project.create_repository(land=SHARE, lock=SHORT_HEARTBEAT)
    (tree,), (landing,) = submit_behind_holder(project, "a")
    tree.run_inv("land", "--withdraw", status=4)
    landing.expect_exit(4)
    assert '"kind":"withdrawn"' in project.upstream.run_git("show", "batten-state/main")
    project.gate.unblock_runs()
    project.wait_for_drivers()
    assert project.files == {"first"}


def test_a_withdrawal_that_comes_too_late_reports_that_it_landed(project):
    project.create_repository(land=SHARE, lock=SHORT_HEARTBEAT)
    tree, _, driver = submit_while_frozen(project, "a")
    driver.suspend()
    project.repo.run_inv("lock", "release")
    project.create_branch("b").run_inv("land")
    wait_until(lambda: "a" in project.files)
    withdrawal = tree.start_inv("land", "--withdraw")
    requests = project.sandbox.path.glob
    wait_until(
        lambda: list(requests("*/.git/batten/**/withdrawals/*.json")) or withdrawal.popen.poll()
    )
    driver.resume()
    withdrawal.expect_exit(0)


def test_a_stack_that_another_host_tests_in_two_runs_lands_once(project):
    repo = project.create_repository(land={**SHARE, "batch": 1}, lock={"ttl": 60, "heartbeat": 2})
    repo.run_inv("lock", "acquire")
    parent = project.create_branch("a", project.sandbox.create_clone())
    parent.run_git("commit", "-q", "--allow-empty", "-m", "Mark a")
    child = project.create_branch("b", parent)
    project.push_directly({"moved": ""})
    parent.run_inv("land", "--no-wait")
    child.start_inv("land").wait_for_stderr("waiting for the lease")
    project.list_drivers()[0].suspend()
    repo.run_inv("lock", "release")
    project.create_branch("c").run_inv("land")
    wait_until(lambda: "b" in project.files)
    assert project.subjects.count("Mark a") == 1


def test_another_hosts_branch_cannot_widen_pass_env(project):
    repo = project.create_repository(land=SHARE, lock=SHORT_HEARTBEAT)
    repo.run_inv("lock", "acquire")
    land = {**SHARE, "gate": 'echo "$DB_URL"; false'}
    policy = render_toml(land=land, lock=SHORT_HEARTBEAT, checkout={"pass_env": ["DB_URL"]})
    tree = project.sandbox.create_clone().add_worktree("edit/policy", {"batten.toml": policy})
    landing = tree.start_inv("land").wait_for_stderr("waiting for the lease")
    (driver,) = project.list_drivers()
    driver.suspend()
    repo.run_inv("lock", "release")
    project.create_branch("a").run_inv("land", env={"DB_URL": "holders-database"})
    wait_until(lambda: project.list_drivers() == [driver])
    assert "holders-database" not in project.upstream.run_git(
        "reflog", "--format=%B", "batten-state/main"
    )
    driver.resume()
    assert "holders-database" not in landing.expect_exit(1).stderr
