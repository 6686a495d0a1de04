import pytest

from batten_invoke.gate.test_runners.hooks.probe_arguments import split_go_arguments

CALLER_TEST = """\
//go:build extra
package a
import ("os"; "runtime"; "testing")
func TestCaller(t *testing.T) {
	_, file, _, _ := runtime.Caller(0)
	if _, err := os.Stat(file); err != nil { t.Fatal(err) }
}
func TestCallerToo(t *testing.T) { t.Fatal() }
"""


def test_a_flags_value_is_not_a_package():
    arguments = ["-race", "-coverpkg", "./...", "-count=2", "./a", "./b", "-update", "x"]
    assert split_go_arguments(arguments) == (arguments[:4], ["./a", "./b"], ["-update", "x"])


@pytest.mark.slow
def test_a_probe_keeps_the_flags_and_the_source_paths_and_matches_whole_names(runner):
    runner.load_project("go")
    runner.write_files({"tagged/a_test.go": CALLER_TEST})
    test_id = "[go] example.test/m/tagged TestCaller"
    probe = runner.run_session("go version && go test -tags extra ./...", [test_id])
    assert (probe.exit_status, probe.report.is_conclusive) == (0, True)
    assert "go version go" in probe.output and "--- PASS: TestCaller " in probe.output


@pytest.mark.slow
def test_a_package_that_does_not_compile_is_probed_as_a_whole(runner):
    runner.load_project("go")
    runner.write_files({"a/a.go": "package a\nvar x = missing\n"})
    report = runner.run_session("go test ./...").report
    assert report.failures == ("[go] example.test/m/a",)
    assert "undefined: missing" in report.excerpt
    runner.write_files({"a/a.go": None})
    probe = runner.run_session("go test ./...", report.failures)
    assert (probe.exit_status, probe.whole_suite_runs, probe.report.is_conclusive) == (0, 0, True)
