"""[[conflict]] rules, with pull requests and the stand-in's CI as the gate."""

import pytest

RULES = """
[[conflict]]
paths = ["NEWS"]
strategy = "keep-both"

[[conflict]]
paths = ["lock"]
regenerate = "cp NEWS lock"
"""


@pytest.mark.slow
def test_ci_tests_the_resolution_and_the_branch_follows_it(github):
    repo = github.create_project({"NEWS": "", "lock": ""}, required=["gate"])
    worktree, number = github.propose_branch("a", {"NEWS": "a\n", "lock": "a\n"})
    config = (repo.path / "batten.toml").read_text() + RULES
    sha = github.advance_trunk({"batten.toml": config, "NEWS": "trunk\n", "lock": "trunk\n"})
    github.report_check(sha, "gate", "success")

    outcome = worktree.run_inv("land", "--json").json

    assert github.tested_shas[-1] == github.list_heads()["main"] == worktree.get_sha()
    assert github.list_states([number]) == ["merged"]
    assert (worktree.path / "lock").read_text() == "trunk\na\n"
    assert outcome["resolved"] == {"NEWS": "keep-both", "lock": "regenerate"}
