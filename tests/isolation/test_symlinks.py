"""Links into a worktree, created by the real npm under a sandboxed prefix."""

import json

import pytest

from tests.isolation.isolation_fixture import (
    commit_change,
    expect_error,
    prepend_to_path,
    run_gate,
)
from tests.sandbox import write_script

NPMRC = "prefix={prefix}\noffline=true\naudit=false\nfund=false\nupdate-notifier=false\n"
# What `pnpm link --global` 9 writes, without its lines for Cygwin and NODE_PATH.
PNPM_SHIM = r"""basedir=$(dirname "$(echo "$0" | sed -e 's,\\,/,g')")
if [ -x "$basedir/node" ]; then
  exec "$basedir/node"  "$basedir/global/5/node_modules/till/cli.js" "$@"
else
  exec node  "$basedir/global/5/node_modules/till/cli.js" "$@"
fi"""


def render_program(output):
    return f"#!/usr/bin/env node\nconsole.log({output!r})\n"


def create_linked_project(sandbox, monkeypatch, gate="true"):
    """Return a clone whose program `till` is on PATH through `npm link`."""
    prefix = sandbox.path / "npm"
    (prefix / "lib").mkdir(parents=True)
    (sandbox.home / ".npmrc").write_text(NPMRC.format(prefix=prefix))
    monkeypatch.setenv("PATH", prepend_to_path(prefix / "bin"))
    manifest = {"name": "till", "version": "1.0.0", "main": "cli.js", "bin": {"till": "cli.js"}}
    files = {
        "till/package.json": json.dumps(manifest),
        "till/cli.js": render_program("worktree"),
        "app/package.json": "{}",
    }
    repo = sandbox.create_project(files, land={"gate": gate})
    repo.start_process("sh", "-c", "cd till && npm link").expect_exit(0)
    return repo


@pytest.mark.slow
def test_a_linked_program_is_redirected_and_a_linked_package_is_refused(sandbox, monkeypatch):
    repo = create_linked_project(sandbox, monkeypatch)
    edit_sha = commit_change(repo, {"till/cli.js": render_program("checkout")})
    deletion_sha = commit_change(repo, {"till/cli.js": None})

    assert run_gate(repo, "till", sha=edit_sha) == ["checkout"]
    assert run_gate(repo, "till || echo $?", sha=deletion_sha) == ["127"]
    with expect_error("linked-package"):
        run_gate(repo, "cd app && node -e 'require(\"till\")'", setup="cd app && npm link till")
    monkeypatch.setenv("NODE_PATH", str(sandbox.path / "npm/lib/node_modules"))
    with expect_error("linked-package"):
        run_gate(repo, "node -e 'require(\"till\")'", pass_env=("NODE_PATH",))


@pytest.mark.slow
def test_npx_does_not_run_a_linked_program_from_the_worktree(sandbox, monkeypatch):
    repo = create_linked_project(sandbox, monkeypatch)
    sha = commit_change(repo, {"till/cli.js": render_program("checkout")})

    assert run_gate(repo, "npx till", sha=sha) == ["checkout"]


@pytest.mark.slow
def test_a_branch_that_breaks_a_linked_program_is_blamed(sandbox, monkeypatch):
    repo = create_linked_project(sandbox, monkeypatch, gate="till")
    worktree = repo.add_worktree("break/it", {"till/cli.js": "#!/usr/bin/env node\nthrow 1\n"})

    worktree.run_inv("land", status=1)


@pytest.mark.slow
def test_a_link_to_another_clone_counts_only_for_the_same_package(sandbox, monkeypatch):
    create_linked_project(sandbox, monkeypatch)
    second_clone = sandbox.create_clone()
    sha = commit_change(second_clone, {"till/cli.js": render_program("checkout")})
    other_project = sandbox.create_project({"till/package.json": '{"name": "till-front"}'})

    assert run_gate(second_clone, "till", sha=sha) == ["checkout"]
    assert run_gate(other_project, "till") == ["worktree"]
    with expect_error("linked-package"):
        run_gate(second_clone, "true", setup="cd app && npm link till")


def test_a_pnpm_shim_is_redirected(sandbox, monkeypatch):
    repo = sandbox.create_project({"cli.js": render_program("worktree")})
    pnpm_home = write_script(sandbox.home / "pnpm/till", PNPM_SHIM).parent
    (pnpm_home / "global/5/node_modules").mkdir(parents=True)
    (pnpm_home / "global/5/node_modules/till").symlink_to(repo.path)
    monkeypatch.setenv("PATH", prepend_to_path(pnpm_home))
    sha = commit_change(repo, {"cli.js": render_program("checkout")})

    assert run_gate(repo, f"till; {pnpm_home}/till", sha=sha) == ["checkout"] * 2


def test_a_link_to_an_executable_file_remains_a_link(sandbox, monkeypatch):
    repo = sandbox.create_project()
    write_script(repo.path / "tool", "echo worktree")
    repo.run_git("add", "tool")
    repo.commit_files({"README": ""})
    (sandbox.home / "bin").mkdir()
    (sandbox.home / "bin/tool").symlink_to(repo.path / "tool")
    monkeypatch.setenv("PATH", prepend_to_path(sandbox.home / "bin"))
    sha = commit_change(repo, {"tool": "#!/bin/sh\necho checkout\n"})

    assert run_gate(repo, 'test -L "$(command -v tool)" && tool', sha=sha) == ["checkout"]


def test_a_package_that_is_a_link_to_a_worktree_is_refused(sandbox):
    repo = sandbox.create_project({"packages/a/index.js": ""})
    setup = f"mkdir node_modules && ln -s {repo.path}/packages/a node_modules/a"

    with expect_error("linked-package"):
        run_gate(repo, "true", setup=setup)


def test_a_workspace_link_inside_the_checkout_is_accepted(sandbox):
    repo = sandbox.create_project({"packages/a/index.js": "text"})
    setup = "mkdir -p node_modules/@x && ln -s ../../packages/a node_modules/@x/a"

    assert run_gate(repo, "cat node_modules/@x/a/index.js", setup=setup) == ["text"]


def test_the_submitters_node_tools_are_used_only_without_setup_or_workspaces(sandbox, monkeypatch):
    repo = sandbox.create_project({"packages/a/index.js": ""})
    node_modules = repo.path / "node_modules"
    write_script(node_modules / "lint/cli", "echo found")
    (node_modules / ".bin").mkdir()
    (node_modules / ".bin/run-lint").symlink_to("../lint/cli")
    monkeypatch.setenv("PATH", prepend_to_path(node_modules / ".bin"))
    gate = "run-lint || echo missing"

    assert run_gate(repo, gate) == ["found"]
    assert run_gate(repo, gate, setup="true") == ["missing"]
    (node_modules / "a").symlink_to("../packages/a")
    assert run_gate(repo, gate) == ["missing"]
