import os
import shutil
import signal

import psutil
import pytest

from batten_invoke.clone import Clone
from batten_invoke.git.trunk import Trunk
from tests.sandbox import render_toml, wait_until, write_script

pytestmark = pytest.mark.slow

LAND = {"gate": "python3 -m pytest"}


def run_doctor(repo, status, env=None):
    """Return the reports by subject."""
    process = repo.run_inv("doctor", "--json", status=status, env=env)
    return {report["subject"]: report for report in process.json["reports"]}


def find_faults(repo, status=1, env=None):
    reports = run_doctor(repo, status, env).items()
    return {subject: report["findings"] for subject, report in reports if report["findings"]}


def run_remediation(repo, finding):
    repo.start_process("sh", "-ec", finding["cure"].partition(": ")[2]).expect_exit(0)


def push_message(repo, branch, message):
    tree = repo.run_git("hash-object", "-t", "tree", "-w", "--stdin", stdin="")
    repo.run_git(
        "push",
        "-qf",
        "origin",
        f"{repo.run_git('commit-tree', tree, '-m', message)}:refs/heads/{branch}",
    )


def test_a_healthy_project_is_not_modified(sandbox):
    repo = sandbox.create_project(land=LAND, queue={"cap": 1})
    repo.run_inv("lock", "acquire")
    before = sandbox.origin.run_git("for-each-ref"), repo.run_git("for-each-ref")
    reports = run_doctor(repo, 0)
    assert {report["state"] for report in reports.values()} == {"ok"}
    assert "held by" in reports["lease"]["summary"]
    assert (sandbox.origin.run_git("for-each-ref"), repo.run_git("for-each-ref")) == before


def test_a_remote_that_refuses_deletes_keeps_one_branch_however_often_it_is_tried(sandbox):
    repo = sandbox.create_project(land=LAND)
    sandbox.origin.run_git("config", "receive.denyDeletes", "true")
    run_doctor(repo, 0)
    assert "no deletes" in run_doctor(repo, 0)["remote"]["summary"]
    assert len(sandbox.origin.run_git("branch").split("\n")) == 2


def test_a_remote_that_takes_only_fast_forwards_cannot_hold_a_lease(sandbox):
    repo = sandbox.create_project(land=LAND)
    sandbox.origin.run_git("config", "receive.denyNonFastForwards", "true")
    (finding,) = find_faults(repo)["remote"]
    assert "non-fast-forward" in finding["problem"] and "force-push" in finding["cure"]
    assert sandbox.origin.run_git("branch") == "* main"


def test_with_the_remote_unreachable_the_other_checks_still_run(sandbox):
    repo = sandbox.create_project(land=LAND)
    shutil.rmtree(sandbox.origin.path)
    states = {subject: report["state"] for subject, report in run_doctor(repo, 2).items()}
    assert [states[s] for s in ("remote", "lease", "gate")] == ["unknown", "skipped", "ok"]


def test_an_error_in_the_config_is_one_finding(sandbox):
    repo = sandbox.create_project(land=LAND)
    repo.write_files({"batten.toml": "[land]\ngaet = 'x'\n"})
    faults = find_faults(repo)
    assert [*faults] == ["config"] and "land.gate" in faults["config"][0]["problem"]


def test_an_old_git_is_named(sandbox):
    repo, bin_directory = sandbox.create_project(land=LAND), sandbox.make_unique_path("bin")
    write_script(bin_directory / "git", "echo git version 2.30.1")
    assert (
        "2.38"
        in find_faults(repo, env={"PATH": f"{bin_directory}:{os.environ['PATH']}"})["git"][0][
            "cure"
        ]
    )


@pytest.mark.parametrize(
    ("gate", "problem"),
    [
        ("cd . && A=1 no-such-tool -x", "`no-such-tool` is not installed"),
        ("python3 -m no_such_module", "`python3 -m no_such_module` is not installed"),
        (".venv/bin/pytest", "is not tracked"),
        ("true", "tests nothing"),
    ],
)
def test_a_gate_that_cannot_run_or_cannot_fail_is_a_finding(sandbox, gate, problem):
    assert problem in find_faults(sandbox.create_project(land={"gate": gate}))["gate"][0]["problem"]


def test_what_setup_may_supply_is_not_reported_missing(sandbox):
    gate = "node_modules/.bin/jest && python3 -m absent"
    assert (
        find_faults(sandbox.create_project(land={"gate": gate}, checkout={"setup": "sh x"}), 0)
        == {}
    )


def test_each_remediation_works_when_pasted(sandbox):
    repo = sandbox.create_project(
        {"run": ""}, land={"gate": "./run"}, lock={"ttl": 1, "heartbeat": 0.5}
    )
    push_message(repo, "batten-land-lock", "garbage")
    push_message(repo, "batten-host/$(false)/line/main", "garbage")
    push_message(repo, "batten-state", "someone's work")
    clone = Clone.from_directory(repo.path)
    for directory in (
        clone.state_directory / "checkouts",
        Trunk.from_clone(clone).state_directory / "queue",
    ):
        directory.mkdir(parents=True)
        (directory / f"{'0' * 20}-{'0' * 16} copy.json").write_text("{")
    repo.write_files({".github/batten/precondition.py": "'From an older batten-invoke.'"})

    faults = find_faults(repo)
    counts = {subject: len(findings) for subject, findings in faults.items()}
    assert counts == {"remote": 1, "gate": 1, "lease": 2, "workflows": 1, "disk": 2}
    for findings in faults.values():
        for finding in findings:
            run_remediation(repo, finding)
    assert find_faults(repo, 0) == {}


def test_slots_that_cannot_be_used_or_are_held_by_a_suspended_run_are_findings(sandbox):
    repo = sandbox.create_project(land=LAND, queue={"cap": 1})
    repo.write_files({".git/batten/slots": ""})
    run_remediation(repo, *find_faults(repo)["slots"])

    run = repo.start_inv("queue", "sh", "-c", "echo started >&2; exec sleep 600").wait_for_stderr(
        "started"
    )
    run.send_signal(signal.SIGSTOP)
    wait_until(lambda: psutil.Process(run.popen.pid).status() == psutil.STATUS_STOPPED)
    assert find_faults(repo)["slots"][0]["cure"].endswith(f"kill -CONT {run.popen.pid}")


def test_a_held_checkout_comes_with_the_command_that_frees_it(sandbox):
    fixed_marker = sandbox.make_unique_path("fixed_marker")
    checkout = {"preview": "true", "release": f"test -e {fixed_marker}", "release_retries": 0}
    repo = sandbox.create_project(land=LAND, checkout=checkout)
    repo.run_inv("preview")
    (row,) = repo.run_inv("status", "--json").json["checkouts"]
    repo.run_inv("release", row["name"], status=1)
    (finding,) = find_faults(repo)["checkouts"]
    fixed_marker.touch()
    run_remediation(repo, finding)
    assert find_faults(repo, 0) == {}


def test_workflows_and_the_token_matter_only_where_the_forge_runs_the_tests(sandbox):
    workflow = "on: pull_request\njobs:\n  test:\n    steps:\n      - uses: actions/checkout@v5\n"
    repo = sandbox.create_project({".github/workflows/ci.yml": workflow}, land=LAND)
    assert find_faults(repo, 0) == {}

    repo.commit_files({"batten.toml": render_toml(land=LAND, checks={"forge": "gitea"})})
    repo.run_git("push", "-q")
    url = "https://forge.invalid/owner/name"
    repo.run_git("config", f"url.{sandbox.origin.path}.insteadOf", url)
    repo.run_git("remote", "set-url", "origin", url)
    faults = find_faults(repo)
    assert "GITEA_TOKEN" in faults["token"][0]["cure"]
    assert any("parity --step" in finding["cure"] for finding in faults["workflows"])


def test_a_host_record_of_a_later_format_needs_an_upgrade_and_not_a_delete(sandbox):
    repo = sandbox.create_project(land=LAND)
    push_message(repo, "batten-host/other/line/main", '{"format":2}')
    (finding,) = find_faults(repo)["lease"]
    assert "later release" in finding["cure"]


def test_each_step_is_checked_and_an_uncapped_command_is_only_a_warning(sandbox):
    step = "[[step]]\nname = '{}'\ncommand = '{}'\n".format
    config = step("unit", "python3 -m unittest") + "[queue]\ncap = 2\n"
    repo = sandbox.create_project({"batten.toml": config})
    report = run_doctor(repo, 0)["cap"]
    assert report["state"] == "warning"
    assert report["findings"][0]["cure"].endswith("inv queue python3 -m unittest")

    repo.commit_files({"batten.toml": config + step("a", "true") + step("b", "no-such-tool")})
    repo.run_git("push", "-q")
    assert len(find_faults(repo)["gate"]) == 2
