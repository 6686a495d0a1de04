"""Reading and updating shared refs, despite failures, pruning and separate push URLs."""

import os
import sys
from contextlib import nullcontext

import pytest

from batten_invoke.errors import InvalidRequestError, UnavailableError
from batten_invoke.git.cli import Git, GitError
from batten_invoke.git.remote import (
    AtomicPushUnsupportedError,
    LocalRefs,
    PushError,
    RefUpdate,
    Remote,
    RemoteUnreachableError,
)
from tests.sandbox import wait_until, write_script

LEASE = "batten-land-lock"


@pytest.fixture
def repo(sandbox):
    return sandbox.create_project()


def open_remote(repo):
    git = Git(repo.path)
    return Remote(git, "origin") if repo.run_git("remote") else LocalRefs(git)


def write_lease(remote, message="lease"):
    old_sha, new_sha = remote.list_heads().get(LEASE), remote.create_commit(message)
    remote.push_updates(RefUpdate(LEASE, old_sha, new_sha))
    return new_sha


def use_ssh_script(repo, script):
    """Make origin an SSH remote, with `script` in place of the ssh program."""
    path = write_script(repo.sandbox.make_unique_path("ssh"), script)
    repo.run_git("config", "core.sshCommand", path)
    repo.run_git("config", "ssh.variant", "simple")
    repo.run_git("remote", "set-url", "origin", "git@host.invalid:repo")


def truncate_file(path):
    path.unlink()
    path.touch()


def truncate_object(repo, sha):
    truncate_file(repo.path / ".git/objects" / sha[:2] / sha[2:])


# Fetching trunk and the bookkeeping branches


def record_traffic(repo):
    """Return a function that returns the bytes of each fetch from origin since its last call."""
    directory = repo.sandbox.make_unique_path("traffic")
    directory.mkdir()
    script = f'git upload-pack "$1" | tee "$(mktemp {directory}/XXXXXX)"'
    path = write_script(repo.sandbox.make_unique_path("upload-pack"), script)
    repo.run_git("config", "remote.origin.uploadPack", path)

    def take_responses():
        responses = {file: file.read_bytes() for file in directory.iterdir()}
        for file in responses:
            file.unlink()
        return list(responses.values())

    return take_responses


def test_one_connection_fetches_trunk_and_our_branches_and_lists_no_other(repo, sandbox):
    other = sandbox.create_clone()
    expected = {"main": other.commit_files({"a": ""}), LEASE: write_lease(open_remote(other))}
    other.run_git("push", "-q", "origin", "main", "main:unrelated")
    refs, take_responses = repo.run_git("for-each-ref"), record_traffic(repo)
    remote = open_remote(repo)
    assert remote.fetch_heads("main") == expected
    assert remote.read_messages([expected[LEASE]]) == {expected[LEASE]: b"lease\n"}
    (response,) = take_responses()
    assert b"unrelated" not in response
    assert repo.run_git("for-each-ref") == refs
    assert not [*repo.path.glob(".git/FETCH_HEAD"), *repo.path.glob(".git/objects/tmp_*")]


def test_a_fetched_commit_is_downloaded_again_only_after_a_prune(repo, sandbox):
    other = sandbox.create_clone()
    other.commit_files({"large": os.urandom(50_000).hex()})
    other.run_git("push", "-q")
    take_responses, was_downloaded = record_traffic(repo), []
    for message in ("first", "second", "pruned"):
        if message == "pruned":
            repo.run_git("gc", "-q", "--prune=now")
        write_lease(open_remote(other), message)
        open_remote(repo).fetch_heads("main")
        (response,) = take_responses()
        was_downloaded.append(len(response) > 50_000)
    assert was_downloaded == [True, False, True]


def test_a_missing_trunk_is_absent_and_not_an_outage(repo):
    sha = write_lease(open_remote(repo))
    assert open_remote(repo).fetch_heads("missing") == {LEASE: sha}


def test_a_fetch_uses_the_config_that_is_included_for_the_clones_directory(repo, sandbox):
    (sandbox.home / "included").write_text(f'[url "{sandbox.origin.path}"]\ninsteadOf = alias\n')
    repo.run_git("config", "--global", f"includeIf.gitdir:{repo.path}/.path", "included")
    repo.run_git("remote", "set-url", "origin", "alias")
    sandbox.origin.run_git("branch", "unrelated")
    take_responses = record_traffic(repo)
    assert open_remote(repo).fetch_heads("main") == {"main": repo.get_sha()}
    assert b"unrelated" not in b"".join(take_responses())


@pytest.mark.parametrize("condition", ["gitdir:**/.git", "onbranch:main", None])
def test_a_fetch_uses_the_config_that_applies_only_to_the_main_worktree(repo, sandbox, condition):
    mirror, url = sandbox.create_clone(), str(sandbox.origin.path)
    mirror.commit_files({"a": ""})
    repo.run_git("remote", "set-url", "origin", str(mirror.path))
    setting = (f"url.{url}.insteadOf", str(mirror.path))
    if condition:
        repo.run_git("config", "--file", ".git/included", *setting)
        repo.run_git("config", f"includeIf.{condition}.path", "included")
    else:
        repo.run_git("config", "extensions.worktreeConfig", "true")
        repo.run_git("config", "--worktree", *setting)
    assert open_remote(repo).fetch_heads("main") == {"main": repo.get_sha()}


# Failures


@pytest.mark.parametrize(
    ("stderr", "read_code", "push_code"),
    [
        ("Connection refused", "remote-unreachable", "push-unconfirmed"),
        ("Permission denied (publickey).", "remote-authentication", "remote-authentication"),
        ("Host key verification failed.", "remote-authentication", "remote-authentication"),
    ],
)
def test_connection_failures_have_codes(repo, stderr, read_code, push_code):
    use_ssh_script(repo, f"echo '{stderr}' >&2; exit 255")
    with pytest.raises(RemoteUnreachableError) as read_failure:
        open_remote(repo).list_heads()
    with pytest.raises(PushError) as push_failure:
        open_remote(repo).push_updates(RefUpdate("new", None, repo.get_sha()))
    assert (read_failure.value.code, push_failure.value.code) == (read_code, push_code)


def test_a_fetch_does_not_repeat_an_authentication_failure(repo, sandbox):
    log = sandbox.make_unique_path("connections")
    use_ssh_script(repo, f"echo >> '{log}'; echo 'Permission denied (publickey).' >&2; exit 255")
    with pytest.raises(RemoteUnreachableError) as caught:
        open_remote(repo).fetch_heads("main")
    assert (caught.value.code, log.read_text()) == ("remote-authentication", "\n")


def test_an_error_names_the_subcommand_after_config_options(repo):
    with pytest.raises(GitError, match=r"^git read-tree "):
        Git(repo.path)("-c", "core.fsmonitor=false", "read-tree", "missing")


def test_a_stalled_large_push_is_retried_after_the_short_timeout(repo, sandbox, monkeypatch):
    marker = sandbox.make_unique_path("marker")
    stall_once = f"mkdir '{marker}' 2>/dev/null && sleep 3 && exit 255"
    use_ssh_script(repo, f"{stall_once}\nexec git receive-pack '{sandbox.origin.path}'")
    monkeypatch.setenv("BATTEN_GIT_TIMEOUT", "1")
    open_remote(repo).push_large_updates(RefUpdate("new", None, repo.get_sha()))
    assert sandbox.origin.get_sha("new") == repo.get_sha()


@pytest.mark.slow
def test_a_stalled_git_command_ends_with_its_parent(repo, sandbox):
    marker = sandbox.make_unique_path("marker")
    use_ssh_script(repo, f"touch '{marker}'; exec sleep 600")
    program = "import pathlib, batten_invoke.git.cli as cli; cli.Git(pathlib.Path())('ls-remote')"
    parent = repo.start_process(sys.executable, "-c", program)
    wait_until(marker.exists, "the connection")
    parent.popen.kill()
    wait_until(lambda: not sandbox.list_processes(), "git to exit", timeout=10)


def test_a_ref_update_cannot_become_a_delete():
    for new_sha in ("", "0" * 40):
        with pytest.raises(GitError):
            RefUpdate("main", None, new_sha)


def test_a_push_that_expects_another_sha_changes_nothing(repo, sandbox):
    remote = open_remote(repo)
    sha = write_lease(remote, "first")
    with pytest.raises(PushError):
        remote.push_updates(RefUpdate(LEASE, None, remote.create_commit("second")))
    assert sandbox.origin.get_sha(LEASE) == sha


def test_a_push_timeout_has_a_code(repo):
    use_ssh_script(repo, "exec sleep 600")
    with pytest.raises(PushError) as caught:
        open_remote(repo).push_updates(RefUpdate("new", None, repo.get_sha()), timeout=0.1)
    assert caught.value.code == "push-timeout"


def test_a_rejected_push_has_a_code_and_the_remotes_reason(repo, sandbox):
    write_script(sandbox.origin.path / "hooks/pre-receive", "echo no ticket number; exit 1")
    with pytest.raises(PushError, match="no ticket number") as caught:
        write_lease(open_remote(repo))
    assert caught.value.code == "push-rejected"


def test_a_limit_on_refs_per_push_counts_as_no_atomic_push(repo, sandbox):
    reason = "Pushes can not update more than 1 branches or tags"
    write_script(sandbox.origin.path / "hooks/pre-receive", f"echo {reason}; exit 1")
    with pytest.raises(AtomicPushUnsupportedError, match=reason):
        open_remote(repo).push_updates(*(RefUpdate(name, None, repo.get_sha()) for name in "ab"))


# URLs


@pytest.mark.parametrize("fork_has_lease", [False, True])
def test_a_push_url_that_is_another_repository_is_refused(repo, sandbox, fork_has_lease):
    fork = sandbox.create_clone("--bare")
    if fork_has_lease:
        fork.run_git("branch", LEASE, "main")
    refs = fork.run_git("for-each-ref")
    repo.run_git("config", "remote.origin.pushurl", fork.path)
    with pytest.raises(InvalidRequestError, match=fork.path.name) as caught:
        write_lease(open_remote(repo))
    assert caught.value.code == "push-url-mismatch"
    assert fork.run_git("for-each-ref") == refs


@pytest.mark.parametrize("setting", ["pushurl", "pushInsteadOf", "mirror", "relative"])
def test_another_url_for_the_same_repository_works(repo, sandbox, setting):
    path = sandbox.origin.path
    if setting == "pushInsteadOf":
        repo.run_git("config", f"url.file://{path}.pushInsteadOf", path)
    elif setting == "relative":
        repo.run_git("remote", "set-url", "origin", f"../{path.name}")
    else:
        repo.run_git("config", "remote.origin.pushurl", f"file://{path}")
    if setting == "mirror":
        repo.run_git(
            "config", "--add", "remote.origin.pushurl", sandbox.create_clone("--bare").path
        )
    remote = open_remote(repo)
    write_lease(remote, "first")
    assert write_lease(remote, "second") == sandbox.origin.get_sha(LEASE)
    with pytest.raises(PushError):
        open_remote(repo).push_updates(RefUpdate(LEASE, None, repo.get_sha()))


# Pruned objects


@pytest.mark.parametrize("has_remote", [True, False])
def test_a_bookkeeping_commit_survives_a_prune_before_its_push(sandbox, has_remote):
    repo = sandbox.create_project(remote=has_remote)
    remote = open_remote(repo)
    sha = remote.create_commit("lease")
    repo.run_git("gc", "-q", "--prune=now")
    remote.push_updates(RefUpdate(LEASE, None, sha))
    assert remote.list_heads()[LEASE] == sha
    repo.run_git("fsck", "--no-dangling")


def test_a_fetched_commit_is_fetched_again_after_a_prune(repo, sandbox):
    sha = write_lease(open_remote(sandbox.create_clone()))
    remote = open_remote(repo)
    for _ in range(2):
        assert remote.read_messages([sha]) == {sha: b"lease\n"}
        repo.run_git("gc", "-q", "--prune=now")


# Power failures


@pytest.mark.parametrize("has_remote", [True, False])
@pytest.mark.parametrize("truncated", ["commit", "tree", "ref"])
def test_a_truncated_lease_is_repaired(sandbox, has_remote, truncated):
    repo = sandbox.create_project(remote=has_remote)
    write_lease(open_remote(repo), "first")
    sha = write_lease(open_remote(repo), "second")
    if truncated == "ref":
        namespace = "remotes/origin" if has_remote else "heads"
        truncate_file(repo.path / ".git/refs" / namespace / LEASE)
    else:
        truncate_object(repo, repo.get_sha(f"{sha}^{{{truncated}}}"))
    remote = open_remote(repo)
    is_lost = truncated == "commit" and not has_remote
    assert remote.read_messages([sha]) == {sha: b"" if is_lost else b"second\n"}
    assert write_lease(remote, "third") == remote.list_heads()[LEASE]
    repo.run_git("fetch", "-q", "--all")
    repo.run_git("gc", "-q")
    repo.run_git("fsck", "--no-dangling")


@pytest.mark.parametrize("revision", ["main", "main^{tree}", "main:tasks.py"])
def test_a_truncated_object_of_trunk_is_fetched_again(repo, revision):
    head = repo.get_sha()
    truncate_object(repo, repo.get_sha(revision))
    assert Git(repo.path).read_objects([f"{head}:tasks.py"])
    assert repo.get_sha() == head
    repo.run_git("fsck", "--no-dangling")


def test_a_repair_that_needs_the_remote_is_retried_after_an_outage(repo, sandbox):
    truncate_object(repo, repo.get_sha("main:tasks.py"))
    hidden_path = sandbox.origin.path.rename(sandbox.make_unique_path("hidden"))
    with pytest.raises(UnavailableError):
        Git(repo.path).read_objects(["main:tasks.py"])
    hidden_path.rename(sandbox.origin.path)
    assert Git(repo.path).read_objects(["main:tasks.py"])


def test_a_repair_deletes_no_branch_of_the_users(repo):
    sha = repo.add_worktree("work", {"a": ""}).get_sha()
    truncate_object(repo, sha)
    assert Git(repo.path).repair_repository()
    assert repo.get_sha("work") == sha


@pytest.mark.parametrize(
    ("branch", "is_old", "is_removed"),
    [(LEASE, True, True), (LEASE, False, False), ("work", True, False)],
)
def test_only_an_old_lock_of_a_bookkeeping_ref_is_removed(sandbox, branch, is_old, is_removed):
    repo = sandbox.create_project(remote=False)
    lock = repo.path / ".git/refs/heads" / f"{branch}.lock"
    lock.touch()
    if is_old:
        os.utime(lock, (0, 0))
    with nullcontext() if is_removed else pytest.raises(PushError):
        open_remote(repo).push_updates(RefUpdate(branch, None, repo.get_sha()))
    assert lock.exists() != is_removed


def test_objects_and_refs_are_synced_to_disk(repo):
    repo.run_git("config", "core.fsync", "none")
    assert Git(repo.path)("config", "core.fsync") == "all"


@pytest.mark.parametrize("line_count", [0, 1])
def test_a_listing_that_a_full_disk_truncated_is_not_used(sandbox, monkeypatch, line_count):
    repo = sandbox.create_project({"a": ""})
    repo.run_git("push", "-q", "origin", "main:batten-state/main")
    read_remote = Remote._read_remote

    def read_and_truncate(self, *arguments, **options):
        output = read_remote(self, *arguments, **options)
        for path in repo.path.glob(".git/objects/tmp_batten_*/FETCH_HEAD"):
            lines = path.read_text().splitlines(keepends=True)
            path.write_text(lines[0] + lines[1][:10] if line_count else "")
        return output

    monkeypatch.setattr(Remote, "_read_remote", read_and_truncate)
    heads = Remote(Git(repo.path), "origin").fetch_heads("main")
    assert heads == dict.fromkeys(["main", "batten-state/main"], repo.get_sha())
