import pytest

pytestmark = pytest.mark.slow

MANIFEST = '[package]\nname = "p"\nversion = "1.0.0"\nedition = "2021"\n'
DOCTEST = "/// ```\n/// assert_eq!({}, 1);\n/// ```\npub fn add() {{}}\n"


def test_a_doctests_id_has_no_line_number(runner):
    runner.write_files({"Cargo.toml": MANIFEST, "src/lib.rs": DOCTEST.format(4711)})
    report = runner.run_session("cargo test -q").report
    assert report.failures == ("[cargo] src/lib.rs - add",)
    runner.write_files({"src/lib.rs": "\n\n" + DOCTEST.format(4711)})
    assert runner.run_session("cargo test -q", report.failures).report.failures == report.failures


def test_a_compilation_error_is_probed_by_building(runner):
    project = runner.load_project("cargo")
    runner.write_files({"tests/a.rs": "fn f() { missing() }"})
    report = runner.run_session("cargo test").report
    assert report.failures == ("[cargo] (build)",)
    assert "cannot find function `missing`" in report.excerpt
    runner.write_files(project.files)
    probe = runner.run_session("cargo test", report.failures)
    assert (probe.exit_status, probe.whole_suite_runs, probe.report.is_conclusive) == (0, 0, True)


def test_a_probe_continues_after_the_first_failing_binary(runner):
    project = runner.load_project("cargo")
    runner.write_files({**project.failing_files, **project.new_files})
    test_ids = (project.failing_id, project.new_id)
    assert (
        runner.run_session("cargo test -- --test-threads 1", test_ids).report.failures == test_ids
    )
