import pytest

REPORT = """<testsuites><testcase name="top"><error message="4711"/></testcase>
<testsuite><testcase classname="a.B" name="x&#10;y"><failure>trace</failure></testcase>
<testcase classname="a.B" name="passes"/></testsuite></testsuites>"""
SCRIPT = """
[ -z "$BATTEN_FOCUS" ] || grep -qFx "$1" "$BATTEN_FOCUS" || exit 0
python3 -m unittest || { echo "$1" >"$BATTEN_FAILURES"; exit 1; }
"""


@pytest.mark.slow
@pytest.mark.parametrize("test_id", ["unit", "tests/test_a.py"])
def test_the_protocol_takes_precedence_and_its_probes_are_not_filtered(runner, test_id):
    project = runner.load_project("unittest")
    runner.write_files({**project.failing_files, "gate.sh": SCRIPT})
    command = f"sh gate.sh {test_id}"
    assert runner.run_session(command).report.failures == (test_id,)
    assert runner.run_session(command, [test_id]).report.failures == (test_id,)
    runner.write_files(project.files)
    assert runner.run_session(command, [test_id]).report.is_conclusive


@pytest.mark.slow
def test_a_probe_skips_the_other_runners_of_a_gate(runner):
    for name in ("node", "go", "pytest"):
        project = runner.load_project(name)
    probe = runner.run_session("node --test && go test ./... && pytest", [project.failing_id])
    assert (probe.exit_status, probe.whole_suite_runs, probe.report.is_conclusive) == (0, 0, True)


def test_a_probe_that_never_starts_its_runner_is_not_conclusive(runner):
    project = runner.load_project("unittest")
    assert not runner.run_session("true", [project.failing_id]).report.is_conclusive
    assert not runner.run_session("false", [project.new_id]).report.has_passed_selection


def test_output_of_an_earlier_command_is_ignored(runner):
    assert runner.run_session(r"printf 'FAIL\ta 1s\n'; false").report.failures == ("[go] a",)
    assert runner.run_session("false").report.failures == ()


def test_invalid_records_are_ignored(runner):
    command = r"""printf '[]\n{"runner": 1}\n\377' >"$BATTEN_TEST_SESSION/records.jsonl"; false"""
    assert runner.run_session(command).report.failures == ()


def test_junit_names_the_failures_of_fresh_reports_only(runner):
    runner.write_files({"report": REPORT, "out/stale.xml": REPORT.replace("top", "stale")})
    command = "mkdir -p out/a; cp -p report out/a/new.xml; echo '<a' >out/truncated.xml; false"
    report = runner.run_session(command, junit="out/**/*.xml").report
    assert (report.failures, report.is_selectable) == (("top", r"a.B#x\ny"), False)
    assert report.excerpt == "top\n  4711\na.B#x\\ny\n  trace"
    assert runner.run_session("false", junit="out/**/*.xml").report.failures == ()
