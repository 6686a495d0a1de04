"""Command sequences that make the product write each stored record and print each `--json` output.

Each scenario returns its outputs as (task name, JSON object) pairs.
"""

import shutil

from tests.forge import github_schemas
from tests.forge.github_stand_in import TOKEN, GitHubStandIn
from tests.forge.http_server import serve_http
from tests.sandbox import render_toml, wait_until


def run_json_task(repository, task, *options, status=0, env=None):
    return task, repository.run_inv(task, *options, "--json", status=status, env=env).json


def run_landing_scenario(project, on_gate_blocked=lambda: None):
    """Land on one host, with a flake, a blame, a withdrawal, a preview and a failed teardown.

    `on_gate_blocked` is called while a gate run holds the only slot and a command waits for it.
    """
    teardown_failure = project.sandbox.make_unique_path("teardown-failure")
    checkout = {
        "ports": ["web"],
        "preview": "true",
        "release": f"test ! -e {teardown_failure}",
        "release_retries": 0,
    }
    repository = project.create_repository(checkout=checkout, queue={"cap": 1})
    project.gate.report_failures()
    project.gate.flake_once()
    outputs = [
        run_json_task(project.create_branch("flaky"), "land"),
        run_json_task(project.create_branch("bad-x"), "land", status=1),
        run_json_task(repository, "preview"),
    ]

    project.gate.block_runs()
    run_count = len(project.gate.started)
    running, withdrawn = project.create_branch("running"), project.create_branch("withdrawn")
    outputs.append(run_json_task(running, "land", "--no-wait", "--squash", "--priority"))
    project.gate.wait_for_runs(run_count + 1)
    withdrawn.run_inv("land", "--no-wait")
    waiter = repository.start_inv("queue", "true")
    wait_until(lambda: run_json_task(repository, "status")[1]["slots"]["waiters"], "a slot waiter")
    outputs.append(run_json_task(running, "status"))
    on_gate_blocked()
    outputs.append(run_json_task(withdrawn, "land", "--withdraw", status=4))
    teardown_failure.touch()
    project.gate.unblock_runs()
    waiter.expect_exit(0)
    project.wait_for_drivers()

    outputs.append(run_json_task(running, "status"))
    outputs.append(run_json_task(repository, "doctor", status=1))
    outputs.append(run_json_task(repository, "stats"))
    teardown_failure.unlink()
    return outputs


def run_forge_scenario(project, via="pull-request"):
    """Read trunk's checks from a stand-in for GitHub, and land two pull requests through it."""
    github_schemas.load_rest_schema(), github_schemas.load_graphql_schema()  # These skip if absent.
    forge, env = GitHubStandIn(project.sandbox), {"GH_TOKEN": TOKEN}
    with serve_http(forge.handle_request) as forge.url:
        repository = project.repo = forge.create_project(via=via)
        outputs = [run_json_task(repository, "checks", env=env)]
        worktrees, _ = forge.propose_files("a", "b")
        repository.run_inv("lock", "acquire")
        for worktree in worktrees:
            worktree.run_inv("land", "--no-wait", env=env)
        repository.run_inv("lock", "release")
        project.wait_for_drivers()
        return outputs


def run_error_scenario(project):
    """Continue the landing scenario with the outcomes and events that it does not produce."""
    repository, origin = project.repo, project.sandbox.origin
    deleted = project.create_branch("deleted")
    deleted.run_inv("verify")
    shutil.rmtree(deleted.path)
    repository.run_inv("release", "--gone")

    def add_policy_branch(branch, gate):
        policy = render_toml(land={"gate": gate})
        return repository.add_worktree(branch, {"batten.toml": policy}, start="origin/main")

    no_verdict = add_policy_branch("policy/no-verdict", "exit 75")
    conflicting = repository.add_worktree("conflict", {"running": "other text"})
    outputs = [run_json_task(no_verdict, "land", "--own-policy", status=3)]
    outputs.append(run_json_task(conflicting, "land", status=2))

    # The remote rejects trunk, and this host's report of its failed teardowns.
    origin.run_git("config", "receive.hideRefs", "refs/heads/batten-host")
    held = [c for c in run_json_task(repository, "status")[1]["checkouts"] if c["state"] == "held"]
    repository.start_inv("release", held[0]["name"], "--accept-failure").popen.wait()
    hook = origin.path / "hooks/update"
    hook.write_text('#!/bin/sh\n[ "$1" != refs/heads/main ]\n')
    hook.chmod(0o755)
    project.create_branch("rejected").start_inv("land").popen.wait()
    project.wait_for_drivers()
    hook.unlink()
    origin.run_git("config", "--unset", "receive.hideRefs")

    own_policy = add_policy_branch("policy/own", "true")
    outputs.append(run_json_task(own_policy, "land", "--own-policy"))
    project.wait_for_drivers()
    return [*outputs, run_json_task(repository, "stats")]


def run_sharing_scenario(project):
    """With `land.share`, one host decides another's submissions. Its first push times out."""
    project.create_repository(land={"share": True}, lock={"ttl": 40, "heartbeat": 10})
    project.gate.report_failures()
    project.gate.block_runs()
    project.create_branch("first").run_inv("land", "--no-wait")
    project.gate.wait_for_runs(1)
    clone = project.sandbox.create_clone()
    blamed, withdrawn = project.create_branch("bad-x", clone), project.create_branch("b", clone)
    landing = blamed.start_inv("land", "--json")
    withdrawn.run_inv("land", "--no-wait")
    origin = project.sandbox.origin
    offers = ("for-each-ref", "--format=%(contents)", "refs/heads/batten-host/*/queue/*")
    wait_until(lambda: origin.run_git(*offers).count('"head"') == 2, "both offers")
    withdrawal = withdrawn.start_inv("land", "--withdraw")
    wait_until(lambda: '"withdrawing":["' in origin.run_git(*offers), "the withdrawal request")
    hook = origin.path / "hooks/update"
    hook.write_text('#!/bin/sh\n[ "$1" = refs/heads/main ] || exit 0\nrm "$0"; sleep 20; exit 1\n')
    hook.chmod(0o755)
    project.gate.unblock_runs()
    withdrawal.expect_exit(4)
    outputs = [("land", landing.expect_exit(1).json)]
    project.wait_for_drivers()
    return outputs


def run_interrupted_scenario(project):
    """Land one branch by rebase, then leave three submissions queued with no driver."""
    repository = project.create_repository(land={"gate": "test ! -e bad"})
    project.create_branch("first").run_inv("land")
    project.create_branch("rebased").run_inv("land")
    project.wait_for_drivers()
    repository.run_inv("lock", "acquire")
    for name in ("a", "bad", "b"):
        worktree = project.create_branch(name)
        worktree.run_inv("land", "--no-wait")
    worktree.run_inv("verify")
    project.sandbox.kill_processes()
    repository.run_inv("lock", "release")
    return []
