"""What every adapter guarantees, checked with its real runner."""

import pytest

from tests.gate.test_runners.runner_fixture import PROJECTS

pytestmark = [pytest.mark.slow, pytest.mark.parametrize("name", PROJECTS)]


def test_a_failure_is_named_explained_probed_and_reproduced(runner, name):
    project = runner.load_project(name)
    runner.write_files(
        {**project.failing_files, "Makefile": f".PHONY: test\ntest:\n\t{project.command}\n"}
    )
    full = runner.run_session("make test", FORCE_COLOR="1", CARGO_TERM_COLOR="always")
    assert full.report.failures == (project.failing_id,)
    assert full.whole_suite_runs == 1
    assert "4711" in full.report.excerpt
    assert not any(text in full.report.excerpt for text in ("\x1b", "x1b", "node_modules"))

    probe = runner.run_session("make test", full.report.failures)
    assert probe.exit_status != 0 and not probe.report.has_passed_selection
    assert (probe.report.failures, probe.whole_suite_runs) == (full.report.failures, 0)

    exit_status, output = runner.run_command(probe.report.rerun_command)
    assert exit_status != 0 and "4711" in output
    assert runner.count_whole_suite_runs() == 0


def test_a_baseline_probe_passes_whether_or_not_the_test_exists(runner, name):
    project = runner.load_project(name)
    for test_id in (project.failing_id, project.new_id):
        probe = runner.run_session(project.command, [test_id])
        assert (probe.exit_status, probe.whole_suite_runs) == (0, 0)
        assert probe.report.is_conclusive


def test_a_probe_that_skips_an_existing_test_is_not_conclusive(runner, name):
    project = runner.load_project(name)
    runner.write_files(project.failing_files)
    probe = runner.run_session(project.skipping_command, [project.failing_id])
    assert probe.exit_status == 0
    assert not probe.report.is_conclusive and not probe.report.has_passed_selection
