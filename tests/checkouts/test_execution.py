"""Shell commands: pipelines, and setup before the main command."""

import os

import pytest

from batten_invoke.checkouts.execution import CommandContext


@pytest.fixture
def context(tmp_path):
    return CommandContext(tmp_path, os.environ, tmp_path / "log")


@pytest.mark.parametrize(
    "command",
    [
        "false | tail -5",
        "false 2>&1 | tee output | tail -5 && true",
        "(cd . && false | cat)",
        "(echo passed; false) | grep -v noise",
        "(echo passed; false) | sed s/a/b/",
        "(seq 100000; false) | head -1",
        "seq 100000 | grep -q 1 && false | tail",
        "if true; then false | tail; fi",
        "false | tail; exit $?",
        "! (echo error; false) | grep error",
        "(echo error; false) | grep error && exit 1; true",
        "set -o pipefail; false | wc -l",
    ],
)
def test_a_pipeline_does_not_hide_a_failure(context, command):
    assert context.run_command(command, 60).exit_status == 1


@pytest.mark.parametrize(
    "command",
    [
        "false || true",
        "true | tail -5",
        "false | tail -5 || true",
        "seq 500000 | head -1",
        "seq 500000 | grep -q 1",
        "seq 500000 | grep -Eq 1",
        "yes | head -1",
        "yes | sh -c 'read answer'",
        'token=$(cat /dev/urandom | head -c 8 | od -x) && test "$token"',
        "grep absent /dev/null | xargs true",
        "count=$(grep absent /dev/null | wc -l) && test $count = 0",
        "! echo fine | grep error",
        "case a in a|b) true;; *) false;; esac",
        "set +o pipefail; false | tail",
    ],
)
def test_a_command_that_passes_in_sh_still_passes(context, command):
    assert context.run_command(command, 60).exit_status == 0


def test_the_command_runs_only_after_setup_passes(context, tmp_path):
    result = context.run_with_setup("exit 3", "touch ran", 60)
    assert (result.exit_status, result.in_setup, (tmp_path / "ran").exists()) == (3, True, False)

    result = context.run_with_setup("touch built", "test -e built && exit 4", 60)
    assert (result.exit_status, result.in_setup) == (4, False)
