import json

import pytest

from batten_invoke.guards.agent_hook import check_tool_call


def is_denied(repo, command):
    call = {"tool_input": {"command": command}, "cwd": str(repo.path)}
    return bool(check_tool_call(json.dumps(call).encode()))


def assert_verdicts(repo, denied=(), permitted=()):
    assert [command for command in (*denied, *permitted) if is_denied(repo, command)] == [*denied]


@pytest.fixture
def main(sandbox):
    return sandbox.create_project({"README": ""}, land={"gate": "true"})


def test_a_push_that_names_trunk_is_denied(sandbox, main):
    main.run_git("remote", "add", "fork", sandbox.make_unique_path("fork"))
    denied = [
        *("git push origin main", "git push -f origin +HEAD:refs/heads/main", "git push --all"),
        *("git push --mirror origin", "git push origin :main", "git push -o x origin a main"),
        *("git push origin 'refs/heads/*:refs/heads/*'", f"git push {sandbox.origin.path} @:main"),
        *(f"git -c a.b=c -C {main.path} push", f"cd {main.path} && git commit -m a && git push"),
        *("git checkout main && git merge fix && git push", "sh -c 'A=1 git push origin main'"),
    ]
    permitted = [
        *("git push", "git push -u origin HEAD", "git push origin main:backup", "git stash push"),
        *("git push fork main", "git push --dry-run origin main", "git push origin main-fix"),
        *("echo git push origin main", "git commit -m 'git push origin main'", "git -C"),
        *("cd ~ && git push origin main", 'cd "$other" && git push origin main'),
        *("git push origin 'refs/tags/*'", "git checkout main README && git push"),
        f"pushd {main.path} && git pull && popd && git push",
    ]
    assert_verdicts(main.add_worktree("fix", {"a": ""}), denied, permitted)


def test_on_trunk_a_push_of_the_current_branch_is_denied(main):
    denied = ["git push", "git push origin HEAD", 'git push origin "$(git branch --show-current)"']
    denied += ["git checkout . && git push", "git checkout README && git push"]
    permitted = ["git push --tags", "git push origin v1", "git switch -c fix && git push origin @"]
    assert_verdicts(main, denied, permitted)


def test_gits_config_decides_where_a_bare_push_goes(sandbox, main):
    worktree = main.add_worktree("fix", start="origin/main")
    assert not is_denied(worktree, "git push")
    main.run_git("config", "push.default", "upstream")
    assert_verdicts(worktree, ["git push", "git push origin fix"], ["git push origin fix:fix"])
    main.run_git("remote", "add", "fork", sandbox.make_unique_path("fork"))
    main.run_git("config", "remote.pushDefault", "fork")
    assert not is_denied(main, "git push")


def test_a_project_without_our_config_or_a_remote_without_trunk_is_not_guarded(sandbox, main):
    assert not is_denied(sandbox.create_project(), "git push origin main")
    main.run_git("update-ref", "-d", "refs/remotes/origin/main")
    assert not is_denied(main, "git push origin main")
