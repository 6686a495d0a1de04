import pytest

from tests.gate.test_runners.runner_fixture import render_package

pytestmark = pytest.mark.slow


def test_jest_is_probed_when_a_script_replaces_node_options_for_esm(runner):
    project = runner.load_project("jest")
    script = "NODE_OPTIONS=--experimental-vm-modules jest --bail"
    config = {"transform": {}, "reporters": ["default", "./reporter.cjs"]}
    runner.write_files(
        {
            "package.json": render_package(script, type="module", jest=config),
            "reporter.cjs": "module.exports = class { onRunStart() { console.log('custom') } }",
            "test/other.test.js": "import fs from 'fs'; it('a', () => fs.writeSync(1, 'other'))",
            **project.failing_files,
        }
    )
    probe = runner.run_session("npm test", [project.failing_id])
    assert probe.report.failures == (project.failing_id,)
    assert "custom" in probe.output and "other" not in probe.output
    assert "--experimental-vm-modules" in probe.report.rerun_command


def test_vitest_is_probed_in_a_workspace_with_its_own_filter(runner):
    project = runner.load_project("vitest")
    files = {**project.files, **project.failing_files}
    files["package.json"] = render_package(
        "vitest --run --reporter dot --bail 1 test", type="module"
    )
    runner.write_files({f"packages/p/{path}": text for path, text in files.items()})
    runner.write_files({"package.json": '{"workspaces": ["packages/*"]}'})
    test_id = project.failing_id.replace("test/", "packages/p/test/")
    probe = runner.run_session("npm test --workspaces", [test_id])
    assert (probe.report.failures, probe.whole_suite_runs) == ((test_id,), 0)
    assert probe.report.rerun_command == "(cd packages/p && npx vitest run 'test/a (1+.test.js')"


@pytest.mark.parametrize(
    ("name", "command"), [("jest", "jest"), ("vitest", "vitest run"), ("node", "node --test")]
)
def test_a_file_that_cannot_load_is_named(runner, name, command):
    runner.load_project(name)
    runner.write_files({"test/a (1+.test.js": None, "test/b.test.js": "throw new Error('4711')"})
    assert runner.run_session(command).report.failures == (f"[{name}] test/b.test.js",)


@pytest.mark.parametrize("command", ["node --test", "node --test test/*.js"])
def test_node_is_given_only_the_selected_files(runner, command):
    project = runner.load_project("node")
    runner.write_files(project.new_files)
    probe = runner.run_session(command, [project.new_id])
    assert probe.report.failures == (project.new_id,)
    assert "other.test.js" not in probe.output


def test_a_probe_runs_no_file_that_node_would_not_discover(runner):
    runner.load_project("node")
    runner.write_files({"checks/a.js": "throw new Error()"})
    probe = runner.run_session("node --test", ["[node] checks/a.js"])
    assert (probe.exit_status, probe.whole_suite_runs, probe.report.is_conclusive) == (0, 0, False)


def test_the_spec_reporter_gives_the_same_id(runner):
    project = runner.load_project("node")
    runner.write_files(project.failing_files)
    report = runner.run_session("node --test --test-reporter=spec").report
    assert report.failures == (project.failing_id,)
    assert "4711" in report.excerpt


def test_a_test_sees_only_the_users_node_options(runner):
    runner.load_project("node")
    runner.write_files({"test/b.test.js": "console.log(`<${process.env.NODE_OPTIONS}>`)"})
    assert (
        "<--no-warnings>" in runner.run_session("node --test", NODE_OPTIONS="--no-warnings").output
    )


def test_the_permission_model_still_works(runner):
    runner.write_files({"a.js": ""})
    command = 'node --experimental-permission --allow-fs-read="$PWD/*" a.js'
    assert runner.run_session(command).exit_status == runner.run_command(command)[0]
