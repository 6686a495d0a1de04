"""The policy comes from trunk, and a branch that changes it must pass both versions."""

import pytest

from tests.sandbox import render_toml

pytestmark = pytest.mark.slow


def test_a_branch_that_weakens_the_gate_must_pass_the_old_one(project):
    project.create_repository()
    tree = project.repo.add_worktree(
        "edit/gate", {"bad-x": "", "batten.toml": render_toml(land={"gate": ":"})}
    )
    tree.run_inv("land", status=1)
    assert project.files == set()


def test_a_branch_that_changes_the_gate_must_pass_the_new_one(project):
    project.create_repository()
    project.repo.add_worktree(
        "edit/gate", {"batten.toml": render_toml(land={"gate": "false"})}
    ).run_inv("land", status=1)


def test_a_policy_change_is_tested_alone_and_applies_to_later_submissions(project):
    project.create_repository()
    strict = render_toml(land={"gate": f"{project.gate.command} && test ! -e forbidden"})
    policy = project.repo.add_worktree("edit/gate", {"batten.toml": strict})
    outcomes = project.land_as_batch(
        project.create_branch("a"), policy, project.create_branch("forbidden")
    )
    assert [outcome["status"] for outcome in outcomes] == [0, 0, 1]
    assert project.gate.started[0].sha == outcomes[0]["sha"]


def test_own_policy_replaces_a_broken_gate_and_says_so(project):
    project.create_repository(land={"gate": "false"})
    tree = project.repo.add_worktree(
        "fix/gate", {"batten.toml": render_toml(land={"gate": project.gate.command})}
    )
    tree.run_inv("land", status=3)
    assert "its own batten.toml alone" in tree.run_inv("land", "--own-policy").stderr
    assert '"event":"own_policy"' in (project.repo.path / ".git/batten/journal.jsonl").read_text()


def test_a_branch_that_makes_the_file_invalid_is_refused(project):
    project.create_repository()
    tree = project.repo.add_worktree(
        "edit/typo", {"batten.toml": render_toml(land={"gate": ":"}, lokc={})}
    )
    assert "Did you mean lock?" in tree.run_inv("land", status=2).stderr
    assert project.gate.started == []


def test_an_invalid_file_on_trunk_refuses_all_but_its_fix(project):
    project.create_repository()
    other = project.create_branch("a")
    project.push_directly({"batten.toml": "[land]\ngaet = 'x'\n"})
    assert other.run_inv("land", "--json", status=2).json["code"] == "invalid-trunk-policy"
    fixed = render_toml(land={"gate": project.gate.command, "batch": 9})
    project.repo.add_worktree("fix/it", {"batten.toml": fixed}, "origin/main").run_inv(
        "land", "--own-policy"
    )
    other.run_inv("land")


def test_while_trunk_has_no_file_the_branchs_own_is_used(project):
    project.repo = project.sandbox.create_project()
    assert (
        project.create_branch("a").run_inv("land", "--json", status=2).json["code"]
        == "missing-policy"
    )
    first = project.repo.add_worktree(
        "add/batten", {"batten.toml": render_toml(land={"gate": project.gate.command})}
    )
    stacked = first.add_worktree("add/b", {"b": ""})
    outcomes = project.land_as_batch(first, stacked)
    assert "own was used" in outcomes[0]["notes"][0]
    assert project.files == {"b"}


def test_one_callers_options_do_not_reach_the_gate(project):
    project.create_repository(
        land={"gate": f'test -z "$PYTEST_ADDOPTS$GIT_DIR" && {project.gate.command}'}
    )
    tree = project.create_branch("a")
    git_dir = tree.run_git("rev-parse", "--absolute-git-dir")
    tree.run_inv("land", env={"PYTEST_ADDOPTS": "-k one_test", "GIT_DIR": git_dir})


def test_an_edited_comment_does_not_split_the_batch(project):
    repo = project.create_repository()
    commented = "# A comment.\n" + (repo.path / "batten.toml").read_text()
    tree = repo.add_worktree("edit/comment", {"batten.toml": commented})
    outcomes = project.land_as_batch(project.create_branch("a"), tree, project.create_branch("b"))
    assert [outcome["status"] for outcome in outcomes] == [0, 0, 0]
    assert len(project.gate.started) == 1


def test_a_variable_that_trunk_has_begun_to_pass_reaches_the_gate_of_a_stale_clone(project):
    project.create_repository()
    tree = project.create_branch("a")
    gate = f'test "$MODE" = strict && {project.gate.command}'
    policy = render_toml(land={"gate": gate}, checkout={"pass_env": ["MODE"]})
    project.push_directly({"batten.toml": policy})
    tree.run_inv("land", env={"MODE": "strict"})
