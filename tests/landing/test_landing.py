"""End to end: good branches reach trunk in few runs, and bad ones get the reason."""

from pathlib import Path

import pytest

from tests.landing.landing_fixture import LEASE

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("remote", [True, False])
def test_a_lone_branch_lands_with_one_run_and_keeps_its_sha(project, remote):
    project.create_repository(remote=remote)
    tree = project.create_branch("a")
    head = tree.get_sha()
    result = tree.run_inv("land", "--json")
    assert (result.json["outcome"], result.json["branch"], result.json["sha"]) == (
        "landed",
        "add/a",
        head,
    )
    assert project.tip == head
    assert [(run.sha, run.detail) for run in project.gate.started] == [(head, "sluice/try/main/1")]
    project.wait_for_drivers()
    assert project.is_released
    assert project.repo.run_git("for-each-ref", "refs/batten") == ""


def test_twelve_good_branches_on_one_host_cost_one_run(project):
    project.create_repository()
    names = [f"f{number:02}" for number in range(12)]
    trees = [project.create_branch(name) for name in names]
    outcomes = project.land_as_batch(*trees)
    assert [outcome["outcome"] for outcome in outcomes] == ["landed"] * 12
    assert len(project.gate.started) == 1
    assert project.subjects == [f"Change {name}" for name in names]
    assert [tree.get_sha() for tree in trees] == [outcome["sha"] for outcome in outcomes]
    assert trees[-1].run_git("status", "--porcelain") == ""
    assert (trees[-1].path / "f00").exists()


def test_four_clones_that_land_at_once_cost_four_runs(project):
    project.create_repository()
    trees = [
        project.create_branch(f"f{number}", project.sandbox.create_clone()) for number in range(4)
    ]
    for landing in [tree.start_inv("land") for tree in trees]:
        landing.expect_exit(0)
    assert len(project.files) == 4
    assert len({run.detail for run in project.gate.started}) == len(project.gate.started) == 4
    project.wait_for_drivers()
    branches = project.upstream.run_git("for-each-ref", "--format=%(refname:short)").split()
    assert branches == [LEASE, "batten-state/main", "main"]


def test_the_bad_branch_of_a_batch_is_blamed_and_the_others_land(project):
    project.create_repository()
    bad = project.create_branch("bad-x")
    head = bad.get_sha()
    outcomes = project.land_as_batch(project.create_branch("a"), bad, project.create_branch("b"))
    assert [outcome["status"] for outcome in outcomes] == [0, 1, 0]
    assert project.files == {"a", "b"}
    assert "FAILED x" in Path(outcomes[1]["log"]).read_text()
    assert bad.get_sha() == head
    assert project.is_released


def test_named_failures_are_found_by_probes_in_two_full_runs(project):
    project.create_repository()
    project.gate.report_failures()
    names = [f"bad-{n}" if n in (3, 10, 19) else f"f{n}" for n in range(24)]
    outcomes = project.land_as_batch(*map(project.create_branch, names))
    blamed = {o["branch"]: o["failures"] for o in outcomes if o["outcome"] == "blamed"}
    assert blamed == {"add/bad-3": ["3"], "add/bad-10": ["10"], "add/bad-19": ["19"]}
    assert len(project.files) == 21
    assert project.gate.full_runs == 2


@pytest.mark.parametrize("named", [True, False])
def test_of_two_changes_that_fail_only_together_the_second_is_blamed(project, named):
    project.create_repository()
    if named:
        project.gate.report_failures()
    outcomes = project.land_as_batch(
        project.create_branch("left-x"), project.create_branch("right-x")
    )
    assert [outcome["outcome"] for outcome in outcomes] == ["landed", "blamed"]


@pytest.mark.parametrize("named", [True, False])
def test_a_failing_trunk_blames_nobody_and_a_fix_for_it_lands(project, named):
    project.create_repository({"bad-trunk": ""})
    if named:
        project.gate.report_failures()
    outcomes = project.land_as_batch(*(project.create_branch(f"f{number}") for number in range(6)))
    assert {outcome["status"] for outcome in outcomes} == {3}
    assert outcomes[0]["code"] == "trunk-failing"
    assert len(project.gate.started) <= 4
    assert project.is_released
    project.repo.add_worktree("fix/trunk", {"bad-trunk": None}).run_inv("land")


@pytest.mark.parametrize(("named", "max_full_runs"), [(True, 2), (False, 6)])
def test_one_flake_in_a_batch_of_twelve_is_reported_and_all_land(project, named, max_full_runs):
    project.create_repository()
    if named:
        project.gate.report_failures()
    project.gate.flake_once()
    outcomes = project.land_as_batch(*(project.create_branch(f"f{number}") for number in range(12)))
    assert len(project.files) == 12
    assert project.gate.full_runs <= max_full_runs
    notes = [note for outcome in outcomes for note in outcome["notes"]]
    assert any(note.startswith("Flaky: flaky" if named else "Flaky") for note in notes)


@pytest.mark.parametrize("failure_command", ["exit 75", "no-such-test-tool", "exec sleep 600"])
def test_an_unhealthy_machine_gives_no_verdict_and_the_same_head_lands_later(
    project, failure_command
):
    marker = project.sandbox.make_unique_path("marker")
    marker.touch()
    gate = f"if [ -e {marker} ]; then {failure_command}; exit; fi; {project.gate.command}"
    project.create_repository(
        land={"gate": gate, "timeout": 3 if "sleep" in failure_command else 60}
    )
    tree = project.create_branch("a")
    assert tree.run_inv("land", "--json", status=3).json["outcome"] == "no-verdict"
    marker.unlink()
    tree.run_inv("land")


@pytest.mark.parametrize(("kills", "status"), [(2, 0), (3, 1)])
def test_a_gate_that_is_killed_needs_one_more_failure_to_blame(project, kills, status):
    kill_log = project.sandbox.make_unique_path("kill_log")
    kill_log.touch()
    kill_command = (
        f"[ ! -e a ] || [ $(wc -l <{kill_log}) = {kills} ] || {{ echo >>{kill_log}; kill -9 $$; }}"
    )
    project.create_repository(land={"gate": f"{kill_command}; {project.gate.command}"})
    project.create_branch("a").run_inv("land", status=status)


def test_a_flake_is_remembered_by_the_next_driver(project):
    project.create_repository()
    project.gate.flake_once()
    project.create_branch("a").run_inv("land")
    project.wait_for_drivers()
    bad = project.create_branch("bad-flaky")
    earlier_run_count = len(project.gate.ended)
    bad.run_inv("land", status=1)
    assert sum(run.detail == "failed" for run in project.gate.ended[earlier_run_count:]) == 3


def test_a_conflict_with_trunk_names_the_files_and_costs_no_run(project):
    project.create_repository({"shared": "one\n"})
    tree = project.repo.add_worktree("edit/mine", {"shared": "mine\n"})
    project.push_directly({"shared": "theirs\n"})
    result = tree.run_inv("land", "--json", status=2)
    assert result.json["code"] == "conflict"
    assert "shared" in result.json["reason"]
    assert "git rebase origin/main" in result.stderr
    assert tree.get_sha("origin/main") == project.tip
    assert project.gate.started == []


def test_a_conflict_with_a_neighbour_removes_only_the_later_one(project):
    project.create_repository({"shared": "one\n"})
    first, second = (project.repo.add_worktree(f"edit/{n}", {"shared": n}) for n in "12")
    outcomes = project.land_as_batch(first, second, project.create_branch("a"))
    assert [outcome["status"] for outcome in outcomes] == [0, 2, 0]
    assert len(project.gate.started) == 1


def test_a_conflict_with_a_neighbour_that_is_blamed_costs_nothing(project):
    project.create_repository({"shared": "one\n"})
    bad = project.repo.add_worktree("edit/bad", {"shared": "bad\n", "bad-x": ""})
    good = project.repo.add_worktree("edit/good", {"shared": "good\n"})
    assert [outcome["status"] for outcome in project.land_as_batch(bad, good)] == [1, 0]


def test_priority_goes_first_but_not_ahead_of_its_parent(project):
    project.create_repository()
    plain, parent = project.create_branch("plain"), project.create_branch("parent")
    child = parent.add_worktree("add/child", {"child": ""})
    project.repo.run_inv("lock", "acquire")
    plain.run_inv("land", "--no-wait")
    parent.run_inv("land", "--no-wait")
    child.run_inv("land", "--no-wait", "--priority")
    project.repo.run_inv("lock", "release")
    project.wait_for_drivers()
    assert project.subjects == ["Change parent", "Change child", "Change plain"]


def test_with_two_slots_the_next_batch_is_tested_on_top_of_the_running_one(project):
    project.create_repository(land={"parallel": 2, "batch": 1})
    project.gate.block_runs()
    project.enqueue_while_frozen(project.create_branch("a"), project.create_branch("b"))
    project.gate.wait_for_runs(2)
    project.gate.unblock_runs()
    project.wait_for_drivers()
    assert project.files == {"a", "b"}
    assert len(project.gate.started) == 2


def test_a_push_to_trunk_during_the_gate_restarts_the_run(project):
    project.create_repository()
    project.gate.block_runs()
    landing = project.create_branch("a").start_inv("land")
    project.gate.wait_for_runs(1)
    project.push_directly({"direct": ""})
    project.gate.unblock_runs()
    landing.expect_exit(0)
    assert project.subjects == ["Change direct", "Change a"]


def test_restarts_are_bounded(project):
    project.create_repository(land={"max_laps": 1}, lock={"ttl": 60, "heartbeat": 0.3})
    project.gate.block_runs()
    landing = project.create_branch("a").start_inv("land", "--json")
    for attempt in (1, 2):
        project.gate.wait_for_runs(attempt)
        project.push_directly({f"direct{attempt}": ""})
    assert landing.expect_exit(3).json["code"] == "restart-limit"
    project.wait_for_drivers()
    assert project.is_released


def test_what_a_gate_commits_does_not_land(project):
    side_effects = (
        "touch extra && git add extra && git commit -qm side_effects && echo edit >> tasks.py"
    )
    project.create_repository(land={"gate": f"{project.gate.command} && {side_effects}"})
    project.create_branch("a").run_inv("land")
    assert project.files == {"a"}


def test_to_lands_on_another_trunk_under_a_lease_of_its_own(project):
    repo = project.create_repository()
    repo.run_git("push", "-q", "origin", "main:release/1.x")
    repo.run_inv("lock", "acquire")
    tree = project.create_branch("a")
    tree.run_inv("land", "--to", "release/1.x")
    assert project.upstream.get_sha("release/1.x") == tree.get_sha()
    assert project.files == set()
    assert project.gate.started[0].detail == "sluice/try/release/1.x/1"
    assert "nowhere" in tree.run_inv("land", "--to", "nowhere", status=2).stderr


def test_no_output_and_no_test_name_reaches_the_remote(project):
    project.create_repository()
    project.gate.report_failures()
    project.repo.add_worktree("add/x", {"bad-private": ""}).run_inv("land", status=1)
    project.wait_for_drivers()
    objects = project.upstream.run_git("cat-file", "--batch-all-objects", "--batch-check").split(
        "\n"
    )
    commits = [line.split()[0] for line in objects if " commit " in line]
    texts = project.upstream.run_git("show", "-s", "--format=%B", *commits)
    assert '"blamed":1' in texts
    assert "private" not in texts
    assert str(project.sandbox.path) not in texts
