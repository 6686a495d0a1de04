"""The working copy is exactly the commit, and nothing done in it reaches the user's clone."""

import shutil
import threading
from pathlib import Path

import pytest

from batten_invoke.checkouts.allocation import WorkingCopyPool
from batten_invoke.errors import InvalidRequestError
from batten_invoke.gate.runner import Verdict
from tests.checkouts.checkout_fixture import CheckoutFixture, build_policy, read_checkouts
from tests.sandbox import Repository, wait_until, write_script

pytestmark = pytest.mark.slow

LIST_FILES = "find . -name .git -prune -o ! -type d -print | LC_ALL=C sort"


def test_the_gate_runs_on_the_commit_outside_every_worktree(host):
    worktree = host.repo.add_worktree("add/a", {"a b/é.txt": "a\n"})

    directory, head, text = host.run_passing_gate(
        "pwd; git rev-parse HEAD; cat 'a b/é.txt'", sha=worktree.get_sha()
    )

    assert (head, text) == (worktree.get_sha(), "a")
    assert not any(Path(directory).is_relative_to(repo.path) for repo in (host.repo, worktree))
    assert len(host.repo.run_git("worktree", "list").splitlines()) == 2


def test_a_state_directory_inside_the_repository_is_refused(host, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(host.repo.path / "state"))

    with pytest.raises(InvalidRequestError) as raised:
        host.run_gate(build_policy())

    assert raised.value.code == "state-directory-in-repository"


def test_an_unwritable_state_directory_is_refused(host, sandbox):
    (sandbox.home / ".local").touch()  # Unlike a file mode, this blocks root too.

    with pytest.raises(InvalidRequestError) as raised:
        host.run_gate(build_policy())

    assert (raised.value.code, read_checkouts(host.repo)) == ("directory-not-writable", [])


def test_a_reused_working_copy_loses_every_untracked_path_that_is_not_kept(host):
    host.repo.commit_files({".gitignore": "ignored\n.venv\n"})
    create_files = "mkdir -p .venv deep/.venv deep/cache nested; git init -q nested; "
    create_files += "touch ignored untracked .venv/x deep/.venv/x deep/cache/x; pwd"
    keep = (".venv", "./deep/cache/")

    [first_directory] = host.run_passing_gate(create_files, keep=keep)
    second_directory, *files = host.run_passing_gate(f"pwd; {LIST_FILES}", keep=keep)

    assert second_directory == first_directory
    assert files == ["./.gitignore", "./.venv/x", "./batten.toml", "./deep/cache/x", "./tasks.py"]


@pytest.mark.parametrize(
    "gate",
    [
        "echo bad > d/a",
        "git sparse-checkout set elsewhere",
        "echo bad > d/a; echo new > new; git add .; git commit -qm edit",
        "chmod +x d/a; touch .git/index.lock",
        "rm -r d; ln -s / d",
        "rm -rf .git",
        "mkdir -p locked/in; chmod 0 locked",
        "git init -q d",
    ],
)
def test_nothing_that_a_gate_does_to_its_working_copy_reaches_the_next_run(host, gate):
    host.repo.commit_files({"d/a": "one\n"})
    host.run_passing_gate(gate)

    output = host.run_passing_gate(
        f"cat d/a && test ! -x d/a -a ! -e d/.git && git status --short && {LIST_FILES}"
    )

    assert output == ["one", "./batten.toml", "./d/a", "./tasks.py"]


def test_a_gate_cannot_hide_its_edits_from_the_next_run(host):
    host.repo.commit_files({"a": "one\n"})
    host.run_passing_gate("git update-index --skip-worktree a; echo bad > a")

    assert host.run_passing_gate("cat a") == ["one"]


def test_a_working_copy_that_was_replaced_by_a_symlink_is_not_followed(host):
    host.repo.write_files({"user-file": ""})
    [directory] = host.run_passing_gate("pwd")
    shutil.rmtree(directory)
    Path(directory).symlink_to(host.repo.path)

    assert host.run_passing_gate(LIST_FILES) == ["./batten.toml", "./tasks.py"]
    assert (host.repo.path / "user-file").exists()


def test_a_gate_that_commits_stashes_and_configures_does_not_modify_the_clone(host):
    repo = host.repo
    repo.run_git("branch", "keep/me")
    repo.write_files({"tasks.py": "# stashed"})
    repo.run_git("stash")
    repo.write_files({"tasks.py": "# edited"})

    def read_all_files():
        files = [path for path in repo.path.rglob("*") if "batten" not in path.parts]
        return {path: path.read_bytes() for path in files if path.is_file()}

    before = read_all_files()
    host.run_passing_gate(
        "set -e; echo x > tasks.py; git stash; git stash clear; git commit --allow-empty -m x; "
        "git branch -D keep/me; git branch -f main; git tag v1; git config user.name Gate; "
        "echo true > .git/hooks/pre-commit; git gc --prune=now"
    )

    assert read_all_files() == before


def test_the_gate_sees_the_clones_tags_and_branches(host):
    host.repo.run_git("tag", "-am", "One", "v1")
    host.repo.commit_files({"a": ""})

    output = host.run_passing_gate("git describe --abbrev=0; git diff --name-only origin/main")

    assert output == ["v1", "a"]


def test_the_users_settings_and_hooks_do_not_affect_the_working_copy(host, sandbox, monkeypatch):
    repo = host.repo
    repo.commit_files({"in/a": "", "out/b": ""})
    repo.run_git("sparse-checkout", "set", "in")
    ran = sandbox.path / "hook ran"
    for hook in ("post-checkout", "post-index-change", "reference-transaction"):
        write_script(sandbox.path / "hooks" / hook, f"touch '{ran}'")
    settings = {"sparseCheckout": "true", "splitIndex": "true", "ignoreStat": "true"}
    settings |= {"hooksPath": sandbox.path / "hooks", "worktree": repo.path}
    for key, value in settings.items():
        repo.run_git("config", f"core.{key}", value)
    monkeypatch.setenv("GIT_DIR", str(repo.path / ".git"))
    monkeypatch.setenv("GIT_INDEX_FILE", str(repo.path / ".git/index"))

    host.run_passing_gate("echo edited > out/b", pass_env=("GIT_*",))
    gate = 'test -f in/a -a -f out/b -a ! -s out/b -a -z "$GIT_DIR"; git rev-parse --show-toplevel'
    top_level, directory = host.run_passing_gate(f"set -e; {gate}; pwd -P", pass_env=("GIT_*",))

    assert top_level == directory
    assert not ran.exists()
    assert not (repo.path / "out").exists()


def test_new_attributes_apply_to_files_that_did_not_change(host):
    host.repo.commit_files({"d/a.txt": "a\n"})
    host.run_passing_gate("sleep 1")  # Until the index entry is no longer racily clean.
    host.run_passing_gate("true")
    host.repo.commit_files({"d/.gitattributes": "*.txt text eol=crlf\n"})

    assert host.run_passing_gate("wc -c < d/a.txt")[0].strip() == "3"


def test_submodules_are_present_as_pinned_and_an_unpushed_one_fails(sandbox):
    library = sandbox.create_project({"version": "1\n"}, remote=False)
    repo = sandbox.create_project()
    repo.run_git("config", "--global", "protocol.file.allow", "always")
    sha_without_submodule = repo.get_sha()
    repo.run_git("submodule", "add", "-q", f"../{library.path.name}", "lib")
    repo.run_git("commit", "-qm", "Add the library")
    host = CheckoutFixture(repo)
    assert host.run_passing_gate(
        "cat lib/version; echo edited > lib/tasks.py; touch lib/untracked"
    ) == ["1"]

    library.commit_files({"version": "2\n"})
    repo.run_git("submodule", "update", "-q", "--remote")
    repo.run_git("commit", "-qam", "Upgrade it")

    assert host.run_passing_gate("cat lib/version; git status --short") == ["2"]
    assert host.run_passing_gate(LIST_FILES, sha=sha_without_submodule) == ["./tasks.py"]

    unpushed = Repository(sandbox, repo.path / "lib").commit_files({"version": "3\n"})
    repo.run_git("commit", "-qam", "Forget to push the library")
    result = host.run_gate(build_policy())
    assert (result.verdict, unpushed[:7] in result.reason) == (Verdict.FAILED, True)

    shutil.rmtree(library.path)
    assert host.run_gate(build_policy()).verdict is Verdict.NONE


@pytest.mark.skipif(not shutil.which("git-lfs"), reason="needs git-lfs")
def test_lfs_files_are_present_before_they_have_been_pushed(host, monkeypatch):
    host.repo.run_git("lfs", "install", "--local", "--skip-smudge")
    host.repo.commit_files(
        {".gitattributes": "*.bin filter=lfs -text\n", "big.bin": "the content\n"}
    )
    monkeypatch.setenv("GIT_LFS_SKIP_SMUDGE", "1")

    assert "git-lfs" in host.repo.run_git("show", "HEAD:big.bin")
    assert host.run_passing_gate("cat big.bin") == ["the content"]


@pytest.mark.parametrize("options", [["--depth=1"], ["--filter=blob:none", "--sparse"]])
def test_shallow_and_partial_clones_get_every_file(sandbox, options):
    repo = sandbox.create_project()
    repo.commit_files({"d/a": "a\n"})
    repo.run_git("push", "-q")
    sandbox.origin.run_git("config", "uploadpack.allowFilter", "true")

    assert CheckoutFixture(sandbox.create_clone(*options)).run_passing_gate(
        "git log >/dev/null && cat d/a"
    ) == ["a"]


def test_a_sha256_repository_in_a_path_with_special_characters_works(sandbox):
    repo = Repository(sandbox, sandbox.path / 'a "b" \\ #c')
    repo.path.mkdir()
    repo.run_git("init", "-q", "--object-format=sha256")
    sha = repo.commit_files({"a": ""})

    assert CheckoutFixture(repo).run_passing_gate("git rev-parse HEAD") == [sha]


def test_a_checkout_that_cannot_be_created_has_no_verdict_and_leaves_nothing(host, sandbox):
    ran = sandbox.path / "ran"

    result = host.run_gate(build_policy(release=f"touch {ran}"), sha="1" * 40)

    assert result.verdict is Verdict.NONE
    assert not ran.exists()
    assert (read_checkouts(host.repo), list(WorkingCopyPool(host.clone).directory.iterdir())) == (
        [],
        [],
    )


def test_a_stop_interrupts_a_hanging_smudge_filter(host, sandbox):
    started, stop = sandbox.path / "started", threading.Event()
    host.repo.commit_files({".gitattributes": "a filter=slow\n", "a": "text"})
    host.repo.run_git(
        "config", "filter.slow.smudge", f"touch {started}; sleep 100; touch {started}2"
    )
    threading.Thread(target=lambda: (wait_until(started.exists), stop.set())).start()

    result = host.run_gate(build_policy(), stop=stop)

    assert result.verdict is Verdict.NONE
    assert (sandbox.list_processes(), list(sandbox.path.glob("started*"))) == ([], [started])


@pytest.mark.skipif(not shutil.which("git-crypt"), reason="needs git-crypt")
def test_a_reused_working_copy_follows_git_crypt_lock_and_unlock(host, sandbox):
    repo, key = host.repo, sandbox.path / "key"
    repo.start_process("git-crypt", "init").expect_exit(0)
    repo.commit_files({".gitattributes": "secret filter=git-crypt\n", "secret": "plaintext\n"})
    repo.start_process("git-crypt", "export-key", key).expect_exit(0)
    repo.start_process("git-crypt", "lock").expect_exit(0)
    host.run_passing_gate("! grep -q plaintext secret")

    repo.start_process("git-crypt", "unlock", key).expect_exit(0)

    assert host.run_passing_gate("cat secret") == ["plaintext"]
