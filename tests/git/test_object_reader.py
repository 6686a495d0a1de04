"""The persistent `git cat-file`, against a repository that changes while it runs."""

import signal
import sys
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from batten_invoke.clone import Clone
from batten_invoke.git.cli import Git, load_gitpython, share_object_reader
from tests.sandbox import wait_until


@pytest.fixture
def repo(sandbox):
    return sandbox.create_project({"a": "one\n", "empty": ""}, remote=False)


@pytest.fixture
def git(repo, monkeypatch):
    monkeypatch.setenv("BATTEN_GIT_TIMEOUT", "2")
    with share_object_reader(Clone.from_directory(repo.path), load_gitpython()):
        assert Git(repo.path).resolve_commit("main") == repo.get_sha()
        yield Git(repo.path)
    assert not list_readers()


def list_readers():
    children = psutil.Process().children()
    return [each for each in children if each.status() != "zombie" and "cat-file" in each.cmdline()]


def test_one_process_sees_new_objects_and_refs(repo, git):
    [reader] = list_readers()
    for text in ("two", "three"):
        sha = repo.commit_files({"a": text})
        assert git.resolve_commit("main") == sha
        repo.run_git("pack-refs", "--all")
        assert git.resolve_object(f"{sha}:a") == repo.get_sha("HEAD:a")
        contents = git.read_objects(["main:a", "main:no such", "main:empty"])
        assert contents == {"main:a": text.encode(), "main:empty": b""}
    assert list_readers() == [reader]


def test_an_object_that_gc_pruned_is_missing(repo, git):
    sha = repo.commit_files({"a": "two"})
    repo.run_git("gc", "-q")
    assert git.resolve_commit(sha) == sha
    repo.run_git("reset", "-q", "--hard", "HEAD~")
    repo.run_git("reflog", "expire", "--expire=all", "--all")
    repo.run_git("gc", "-q", "--prune=now")
    assert git.read_object_sizes([sha, "main:a"]) == {"main:a": 4}


@pytest.mark.parametrize("signal_number", [signal.SIGKILL, signal.SIGSTOP])
def test_a_reader_that_died_or_hangs_is_replaced(repo, git, signal_number):
    list_readers()[0].send_signal(signal_number)
    assert [git.resolve_commit("main") for _ in range(2)] == [repo.get_sha()] * 2
    assert len(list_readers()) == 1


@pytest.mark.parametrize("revision", ["main@{99}", "main@{upstream}", "main\ninfo main", "main:a"])
def test_an_invalid_revision_does_not_affect_the_next_query(repo, git, revision):
    assert git.resolve_commit(revision) is None
    assert git.read_objects(["main:a"]) == {"main:a": b"one\n"}


def test_an_empty_object_file_is_removed(repo, git):
    path = repo.path / ".git/objects/00" / ("1" * 38)
    path.parent.mkdir(exist_ok=True)
    path.touch()
    assert git.read_objects(["00" + path.name]) == {}
    assert not path.exists()


def test_each_thread_receives_its_own_response(repo, git):
    files = {f"file{index}": str(index) * 100_000 for index in range(8)}
    repo.commit_files(files)
    names = [f"main:{name}" for name in files] * 10
    with ThreadPoolExecutor(8) as pool:
        contents = list(pool.map(lambda name: git.read_objects([name])[name].decode(), names))
    assert contents == [*files.values()] * 10


def test_the_reader_exits_with_its_parent_while_a_gate_runs(repo, sandbox):
    script = """
import os, subprocess
from batten_invoke.clone import Clone
from batten_invoke.git.cli import Git, share_object_reader
clone = Clone.from_directory()
with share_object_reader(clone):
    Git(clone.main_directory).resolve_commit("main")
    subprocess.Popen(["sleep", "600"], close_fds=False)
    os.kill(os.getpid(), 9)
"""
    repo.start_process(sys.executable, "-c", script).expect_exit(-9)
    wait_until(lambda: [each.name() for each in sandbox.list_processes()] == ["sleep"])
