"""Listing steps, matching their `paths`, and the selectors of probes."""

import subprocess

import pytest

from batten_invoke.config import CheckoutConfig, Config, LandConfig, StepConfig
from batten_invoke.gate.steps import (
    build_selectors,
    find_affected_steps,
    list_steps,
    match_paths,
    select_steps,
)

LINT, UNIT = StepConfig("lint", "ruff"), StepConfig("unit tests", "pytest", probe="rerun")
POLICY = Config(step=(LINT, UNIT))
GATE_POLICY = Config(LandConfig("pytest", probe="rerun"))
PATHS = ["a", "a.py", "b/a", "b/c/a.py", "b/c/d/e", "c/a/x.txt", "c/é [1].md", "x\ny/a.py"]


def list_selected(policies, selectors=()):
    return [(step.command, step.test_ids) for step in select_steps(policies, selectors)]


def test_a_gate_is_one_step():
    assert list_steps(GATE_POLICY) == (StepConfig("gate", "pytest", probe="rerun"),)
    assert list_steps(POLICY) == (LINT, UNIT)
    assert list_steps(Config()) == ()


@pytest.mark.parametrize(
    "pattern",
    ["a", "/a", "a/", "*.py", "/*.py", "b/*", "/*", "*/", "b/*/", "b/**/e", "**/c", "[bc]/?", "*"],
)
def test_a_pattern_matches_what_git_would_ignore(tmp_path, pattern):
    subprocess.run(["git", "init", "-q", tmp_path], check=True)
    (tmp_path / ".gitignore").write_text(pattern)
    argv = ["git", "check-ignore", "-z", "--stdin"]
    result = subprocess.run(
        argv, cwd=tmp_path, input="\0".join(PATHS), capture_output=True, text=True
    )

    assert match_paths([pattern], PATHS) == set(result.stdout.split("\0")[:-1]) != set()


def test_the_last_matching_pattern_decides_and_attributes_always_match():
    paths = [*PATHS, "c/.gitattributes", ".gitmodules"]

    assert match_paths(["/b/", "!c/", "e"], paths) == {"b/a", "b/c/d/e", *paths[-2:]}


def test_a_change_affects_the_steps_that_can_see_it():
    policy = Config(
        step=(
            LINT,
            StepConfig("api", "test", ("/api/", "/vendor/library/")),
            StepConfig("diff", "git diff $BATTEN_BASE_SHA", ("/web/",)),
        )
    )

    assert find_affected_steps(policy, ["docs/api.md"]) == {"lint", "diff"}
    assert find_affected_steps(policy, ["api/a.py"]) == {"lint", "api", "diff"}
    assert "api" in find_affected_steps(policy, ["vendor/library"])


def test_selectors_select_the_failing_step_or_its_tests():
    test_ids = ("a.py::test[lint: x]", "lint:")

    assert list_selected([POLICY], build_selectors(POLICY, "lint", ())) == [("ruff", ())]
    assert list_selected([POLICY], build_selectors(POLICY, UNIT.name, test_ids)) == [
        ("rerun", test_ids)
    ]
    assert list_selected([GATE_POLICY], build_selectors(GATE_POLICY, "gate", test_ids)) == [
        ("rerun", test_ids)
    ]
    assert list_selected([POLICY], ["removed:"]) == []


def test_a_sole_step_that_names_no_test_has_no_selector():
    assert build_selectors(Config(step=(LINT,)), "lint", ()) == ()
    assert build_selectors(GATE_POLICY, "gate", ()) == ()


def test_a_step_that_two_policies_share_is_selected_once():
    stricter = Config(step=(LINT._replace(command="ruff --strict"), UNIT))
    with_setup = POLICY._replace(checkout=CheckoutConfig(setup="make"))

    assert list_selected([POLICY, stricter]) == [
        ("ruff", ()),
        ("pytest", ()),
        ("ruff --strict", ()),
    ]
    assert len(list_selected([POLICY, with_setup])) == 4
