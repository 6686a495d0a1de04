"""The pre-push hook runs in the submitter's worktree, as it does for their own `git push`."""

import shutil
import signal

import psutil
import pytest

from batten_invoke.clone import Clone
from batten_invoke.git.pre_push import PrePushError, run_pre_push_hook
from batten_invoke.git.trunk import Trunk
from batten_invoke.process import is_running
from tests.sandbox import wait_until, write_script
from tests.tools import require_tool

PRE_COMMIT_CONFIG = """
repos:
  - repo: local
    hooks:
      - {id: word, name: forbidden word, language: pygrep, entry: ^FORBIDDEN, stages: [pre-push]}
"""


def install_hook(project, script):
    return write_script(project.repo.path / ".git/hooks/pre-push", script)


def run_hook(worktree):
    """Run the hook in process for the last commit of `worktree`, and return its output."""
    trunk = Trunk.from_clone(Clone.from_directory(worktree.path))
    output = bytearray()
    run_pre_push_hook(trunk, "add/a", worktree.get_sha(), worktree.get_sha("HEAD~"), output.extend)
    return output.decode()


def test_the_hook_gets_the_arguments_input_and_directory_of_git_push(project):
    project.create_repository()
    log = project.sandbox.make_unique_path("log")
    install_hook(project, f'(echo "$@"; cat; pwd -P; command -v git-sh-setup) | tee {log}')
    worktree = project.create_branch("a")
    worktree.run_git("push", "--dry-run", "origin", "add/a:main")
    expected = log.read_text()
    assert run_hook(worktree) == expected


def test_a_rejection_has_both_output_streams_and_no_credentials(project):
    project.create_repository()
    install_hook(project, "echo https://me:s3cret@host.invalid; echo the reason >&2; exit 7")
    with pytest.raises(PrePushError, match=r"7.*the reason") as raised:
        run_hook(project.create_branch("a"))
    assert raised.value.tail == "https://host.invalid\nthe reason"


def test_a_hook_needs_the_executable_bit_but_no_interpreter_line(project):
    project.create_repository()
    worktree, hook = project.create_branch("a"), install_hook(project, "")
    hook.write_text("echo ran\n")
    assert run_hook(worktree) == "ran\n"
    hook.chmod(0o644)
    assert run_hook(worktree) == ""


def test_no_hook_runs_without_a_remote(project):
    project.create_repository(remote=False)
    install_hook(project, "echo ran")
    assert run_hook(project.create_branch("a")) == ""


def test_a_daemon_that_the_hook_starts_is_not_awaited(project):
    project.create_repository()
    install_hook(project, "sleep 600 & echo $!")
    assert is_running(psutil.Process(int(run_hook(project.create_branch("a")))))


def test_a_hook_that_is_declared_in_git_config_runs_too(project, monkeypatch):
    monkeypatch.setenv("PATH", str(require_tool("bin/git-latest").resolve().parent), prepend=":")
    repo = project.create_repository()
    repo.run_git("config", "hook.scan.event", "pre-push")
    repo.run_git("config", "hook.scan.command", "cat; echo")
    install_hook(project, "cat")
    assert run_hook(project.create_branch("a")).count("refs/heads/main") == 2


@pytest.mark.slow
def test_a_draft_in_the_first_worktree_does_not_fail_the_hook(project):
    project.create_repository().write_files({"broken-draft": ""})
    install_hook(project, '[ ! -e broken-draft ] && [ "$AUTHOR" = me ]')
    project.create_branch("a").run_inv("land", env={"AUTHOR": "me"})
    assert project.files == {"a"}


@pytest.mark.slow
def test_pre_commit_checks_the_branch_and_stashes_nothing_elsewhere(project):
    repo = project.create_repository({".pre-commit-config.yaml": PRE_COMMIT_CONFIG, "draft": ""})
    repo.start_process("pre-commit", "install", "--hook-type=pre-push").expect_exit(0)
    repo.write_files({"draft": "edited"})
    draft_ctime = (repo.path / "draft").stat().st_ctime_ns
    worktree = repo.add_worktree("add/word", {"new": "FORBIDDEN\n"})
    process = worktree.run_inv("land", "--json", status=3)
    assert process.json["code"] == "pre-push-rejected"
    assert "new:1:FORBIDDEN" in process.json["reason"]
    assert "forbidden word" in process.stderr
    worktree.commit_files({"new": "allowed\n"})
    worktree.run_inv("land")
    assert (repo.path / "draft").stat().st_ctime_ns == draft_ctime


@pytest.mark.slow
def test_a_relative_hooks_path_is_found_in_the_submitters_worktree(project):
    project.create_repository().run_git("config", "core.hooksPath", ".husky/_")
    worktree = project.create_branch("a")
    write_script(worktree.path / ".husky/_/pre-push", "exit 1")
    worktree.run_inv("land", status=3)
    assert project.gate.started == []


@pytest.mark.slow
def test_a_reason_on_stdout_is_shown_and_leaves_the_json_intact(project):
    project.create_repository()
    install_hook(project, "echo on stderr >&2; echo on stdout; exit 1")
    process = project.create_branch("a").run_inv("land", "--json", status=3)
    assert "on stderr\non stdout\n" in process.stderr
    assert process.json["tail"] == "on stderr\non stdout"


@pytest.mark.slow
def test_the_hook_runs_once_and_sees_only_the_commits_of_a_branch_behind_trunk(project):
    project.create_repository()
    worktree, log = project.create_branch("a"), project.sandbox.make_unique_path("log")
    project.push_directly({"direct": ""})
    worktree.run_git("fetch", "-q")
    install_hook(project, f"read _ new _ old; git diff --name-only $old $new >> {log}")
    worktree.run_inv("land")
    project.wait_for_drivers()
    assert log.read_text() == "a\n"


@pytest.mark.slow
def test_a_hook_that_runs_pytest_shares_the_slot_of_the_wrapper(project):
    project.create_repository({"test_x.py": "def test_x(): pass\n"}, queue={"cap": 1})
    install_hook(project, "pytest -q test_x.py")
    project.create_branch("a").run_inv("queue", "inv", "land")
    assert "a" in project.files


@pytest.mark.slow
def test_a_slow_hook_delays_no_other_landing_and_ctrl_c_terminates_it(project):
    project.create_repository()
    pid_file = project.sandbox.make_unique_path("pid")
    install_hook(project, f"[ ! -e a ] || {{ sleep 600 & echo $! > {pid_file}; echo slow; wait; }}")
    landing = project.create_branch("a").start_inv("land").wait_for_stderr("slow")
    hook_child = psutil.Process(int(pid_file.read_text()))
    project.wait_for_drivers()  # A driver does not exit while it expects a submission.
    project.create_branch("b").run_inv("land")
    landing.send_signal(signal.SIGINT).expect_exit(130)
    wait_until(lambda: not is_running(hook_child))
    assert project.files == {"b"}


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("git-lfs"), reason="git-lfs is not installed")
def test_lfs_content_is_uploaded_for_a_branch_that_is_rebased(project):
    repo = project.create_repository({".gitattributes": "*.bin filter=lfs -text\n"})
    repo.run_git("remote", "set-url", "origin", f"file://{project.upstream.path}")
    repo.run_git("lfs", "install")
    worktree = repo.add_worktree("add/big", {"big.bin": "content"})
    project.push_directly({"direct": ""})
    worktree.run_inv("land")
    assert (project.sandbox.create_clone().path / "big.bin").read_text() == "content"
