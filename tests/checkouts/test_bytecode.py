"""A probe reuses the bytecode of unchanged sources, and no other run does."""

import pytest

from batten_invoke.config import StepConfig
from batten_invoke.gate.runner import Verdict
from tests.checkouts.checkout_fixture import build_policy, read_output

pytestmark = pytest.mark.slow

FILES = {"root.py": "", "lib/same.py": "", "lib/edited.py": "value = 1", "old/deleted.py": ""}
# The source of a `.pyc` file must be older than it by at least one tick of the kernel's clock.
COMPILE = "sleep 0.02; python -m compileall -q root.py lib old; touch lib/__pycache__/same.data"
LIST_BYTECODE = "find . -path '*/__pycache__/*' | sed 's/[.]cpython.*//' | sort"
PROBE = {"test_ids": ("a",), "may_decide_blame": False}


@pytest.fixture(autouse=True)
def compile_sources(host):
    host.repo.commit_files(FILES)
    host.run_passing_gate(COMPILE)


def test_a_probe_gets_the_bytecode_of_only_the_unchanged_sources(host):
    host.repo.commit_files({"lib/edited.py": "value = 2", "old/deleted.py": None})

    result = host.run_gate(build_policy(f"test ! -e old && {LIST_BYTECODE}"), **PROBE)

    assert read_output(result) == ["./__pycache__/root", "./lib/__pycache__/same"]


def test_a_probe_gets_no_bytecode_of_a_source_that_an_earlier_run_modified(host):
    host.run_gate(build_policy(f"echo value = 3 > lib/edited.py; {COMPILE}; false"), **PROBE)

    result = host.run_gate(build_policy(LIST_BYTECODE), **PROBE)

    assert "./lib/__pycache__/same" in read_output(result)
    assert "./lib/__pycache__/edited" not in read_output(result)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"test_ids": ("0: a",), "baseline": True},
        {"test_ids": ("0: a",)},
        {**PROBE, "test_ids": ("0:",)},
    ],
    ids=["full", "baseline", "confirmation", "whole-step"],
)
def test_a_run_that_can_land_or_blame_gets_no_bytecode(host, options):
    policy = build_policy(None)._replace(step=(StepConfig("0", LIST_BYTECODE),))

    result = host.run_gate(policy, **options)

    assert (result.verdict, read_output(result)) == (Verdict.PASSED, [])
