"""Branches that build on others, or on their own past: each commit lands once."""

import pytest

pytestmark = pytest.mark.slow

LINES = "one\ntwo\nthree\n"


@pytest.fixture
def stack(project):
    """A parent of two commits and its child, editing one line, behind a trunk that moved."""
    project.create_repository({"text": LINES})
    parent = project.repo.add_worktree("edit/parent")
    parent.commit_files({"text": LINES.replace("two", "2")}, "Parent one")
    parent.commit_files({"text": LINES.replace("two", "22")}, "Parent two")
    child = parent.add_worktree("edit/child")
    child.commit_files({"text": LINES.replace("two", "222")}, "Child")
    project.push_directly({"direct": ""})
    return parent, child


ALL_SUBJECTS = ["Change direct", "Parent one", "Parent two", "Child"]


@pytest.mark.parametrize("order", [1, -1])
def test_a_stack_queued_in_either_order_lands_parent_first(project, stack, order):
    outcomes = project.land_as_batch(*stack[::order])
    assert [outcome["status"] for outcome in outcomes] == [0, 0]
    assert project.subjects == ALL_SUBJECTS
    assert len(project.gate.started) == 1


def test_a_child_of_a_landed_parent_lands_only_its_own(project, stack):
    for tree in stack:
        tree.run_inv("land")
    assert project.subjects == ALL_SUBJECTS


def test_a_parent_that_landed_inside_its_child_is_already_landed(project, stack):
    stack[1].run_inv("land")
    assert stack[0].run_inv("land", "--json").json["code"] == "already-landed"
    assert project.subjects == ALL_SUBJECTS


def test_a_child_of_a_squashed_parent_lands_only_its_own(project, stack):
    stack[0].run_inv("land", "--squash")
    stack[1].run_inv("land")
    assert project.subjects == ["Change direct", "Parent one", "Child"]
    assert "Parent two" in project.upstream.run_git("log", "-1", "--format=%b", "main~")


@pytest.mark.parametrize("method", ["squash", "rebase"])
def test_a_parent_that_reached_trunk_by_a_direct_push_is_recognised(project, stack, method):
    steps = ["22"] if method == "squash" else ["2", "22"]
    for step in steps:
        project.push_directly({"text": LINES.replace("two", step)})
    stack[1].run_inv("land")
    assert project.subjects == ["Change direct", *["Change text"] * len(steps), "Child"]


def test_a_landed_change_that_trunk_reverted_does_not_return_with_its_child(project):
    project.create_repository()
    parent = project.create_branch("a")
    child = parent.add_worktree("add/b", {"b": ""})
    project.push_directly({"direct": ""})
    parent.run_inv("land")
    project.push_directly({"a": None})
    child.run_inv("land")
    assert project.files == {"direct", "b"}


def test_a_child_of_a_blamed_parent_is_refused_naming_it(project):
    project.create_repository()
    parent = project.create_branch("bad-x")
    outcomes = project.land_as_batch(parent, parent.add_worktree("add/child", {"child": ""}))
    assert [outcome["status"] for outcome in outcomes] == [1, 2]
    assert outcomes[1]["code"] == "parent-not-landed"
    assert "add/bad-x" in outcomes[1]["reason"]


def test_a_child_of_a_withdrawn_parent_is_refused_naming_it(project, stack):
    parent, child = stack
    project.repo.run_inv("lock", "acquire")
    parent.run_inv("land", "--no-wait")
    landing = child.start_inv("land", "--json").wait_for_stderr("waiting for the lease")
    parent.run_inv("land", "--withdraw", status=4)
    assert landing.expect_exit(2).json["code"] == "parent-not-landed"
    assert "edit/parent" in landing.json["reason"]


def test_a_fix_up_lands_with_all_that_it_fixes(project):
    project.create_repository()
    tree = project.repo.add_worktree("add/x", {"x": "", "bad-x": ""})
    tree.run_inv("land", status=1)
    tree.commit_files({"bad-x": None}, "Fix")
    tree.run_inv("land")
    assert (project.files, len(project.subjects)) == ({"x"}, 2)


def test_commits_made_on_a_branch_while_it_landed_are_all_that_lands_next(project, stack):
    parent, _ = stack
    project.gate.block_runs()
    landing = parent.start_inv("land")
    project.gate.wait_for_runs(1)
    parent.commit_files({"text": LINES.replace("two", "222")}, "Child")
    project.gate.unblock_runs()
    landing.expect_exit(0)
    parent.run_inv("land")
    assert project.subjects == ALL_SUBJECTS
    assert parent.get_sha() == project.tip


def test_siblings_that_share_an_unsubmitted_commit_land_it_once(project, stack):
    parent, child = stack
    sibling = parent.add_worktree("add/sibling", {"sibling": ""})
    project.land_as_batch(child, sibling)
    assert project.subjects == [*ALL_SUBJECTS, "Change sibling"]


def test_two_branches_at_one_commit_land_it_once(project):
    project.create_repository()
    first = project.create_branch("a")
    outcomes = project.land_as_batch(
        project.create_branch("b"), first, first.add_worktree("add/twin")
    )
    assert [outcome["status"] for outcome in outcomes] == [0, 0, 0]
    assert project.subjects == ["Change b", "Change a"]


def test_raising_the_priority_of_a_queued_parent_keeps_its_child(project, stack):
    parent, child = stack
    project.repo.run_inv("lock", "acquire")
    parent.run_inv("land", "--no-wait")
    child.run_inv("land", "--no-wait")
    parent.run_inv("land", "--no-wait", "--priority")
    project.repo.run_inv("lock", "release")
    assert [project.get_outcome(tree)["status"] for tree in stack] == [0, 0]
    assert project.subjects == ALL_SUBJECTS


def test_an_untracked_file_does_not_refuse_a_parent_that_landed_inside_its_child(project):
    project.create_repository()
    parent = project.create_branch("a")
    parent.write_files({"notes": ""})
    project.repo.run_inv("lock", "acquire")
    parent.run_inv("land", "--no-wait")
    parent.run_inv("land", "--withdraw", status=4)
    project.repo.run_inv("lock", "release")
    project.create_branch("b", parent).run_inv("land")
    assert parent.run_inv("land", "--json").json["code"] == "already-landed"
