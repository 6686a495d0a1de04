"""Rebasing submissions, in process and with no driver."""

import os
import re
import subprocess
from contextlib import contextmanager

import pytest

from batten_invoke.clone import Clone, create_machine_directory
from batten_invoke.errors import InvalidRequestError
from batten_invoke.git.cli import GitError
from batten_invoke.git.commit_graph import find_fork_sha, read_commit_graph
from batten_invoke.git.commits import CommitStore, MergeConflictError
from batten_invoke.git.rebase import Rebaser, SquashRequiredError
from batten_invoke.git.rewrites import RewrittenCommitMap, copy_notes
from batten_invoke.git.trunk import Trunk
from batten_invoke.landing.submission import Submission
from tests.sandbox import write_script

UNION = {".gitattributes": "NEWS merge=union\n"}


def rebase_commit(trunk, head, tip, **options):
    commits, branch = CommitStore(trunk.clone), Submission("", "feature", head, "", 0, **options)
    return Rebaser(trunk, commits).rebase_branch(branch, tip, tip, (), commits.merge_trees)


class RebaseFixture:
    """A clone whose first worktree is never updated, and a worktree that commits to trunk."""

    def __init__(self, sandbox, files=None):
        self.repo = sandbox.create_project({"NEWS": "start\n", **(files or {})})
        self.maintainer = self.repo.add_worktree("maintainer")
        self.author = self.repo.add_worktree("feature")
        self.trunk = Trunk.from_clone(Clone.from_directory(self.repo.path))

    @property
    def tip(self):
        return self.repo.get_sha("origin/main")

    def push_trunk(self, revision="HEAD"):
        self.maintainer.run_git("push", "-qf", "origin", f"{revision}:refs/heads/main")
        self.maintainer.run_git("reset", "-q", "--hard", "origin/main")
        return self.tip

    def commit_to_trunk(self, files):
        self.maintainer.commit_files(files)
        return self.push_trunk()

    def revert_on_trunk(self, sha):
        self.maintainer.run_git("revert", "--no-edit", sha)
        return self.push_trunk()

    def diverge_branches(self):
        """Make the branch and trunk each append to NEWS."""
        self.author.commit_files({"NEWS": "start\nbranch\n"})
        self.commit_to_trunk({"NEWS": "start\ntrunk\n"})

    def rebase_branch(self, *, fork_sha=None, **options):
        head, tip = self.author.get_sha(), self.tip
        fork_sha = fork_sha or find_fork_sha(self.trunk, head, tip)
        return rebase_commit(self.trunk, head, tip, fork_sha=fork_sha, **options)

    def land_branch(self, *, squash=False):
        originals = read_commit_graph(self.trunk, self.author.get_sha(), self.tip)
        sha = self.push_trunk(self.rebase_branch(squash=squash))
        RewrittenCommitMap(self.trunk).record_rewrite(originals, sha)
        return sha

    def read_file(self, sha, path="NEWS"):
        return self.repo.run_git("show", f"{sha}:{path}")

    def read_log(self, sha, fields="%s", count=1):
        return self.repo.run_git("log", f"-{count}", f"--format={fields}", "--date=raw", sha)


@pytest.fixture
def fixture(sandbox):
    return RebaseFixture(sandbox)


@pytest.fixture
def behind(fixture):
    """A branch of one commit that must be rebased, because trunk has moved."""
    fixture.author.commit_files({"a": "a"})
    fixture.commit_to_trunk({"direct": ""})
    return fixture


@contextmanager
def expect_error(code):
    with pytest.raises(InvalidRequestError) as caught:
        yield caught
    assert caught.value.code == code


def commit_latin1(worktree, message, *options):
    (worktree.path / "message").write_bytes(message.encode("latin-1"))
    worktree.run_git("-c", "i18n.commitEncoding=latin1", "commit", "-q", "-Fmessage", *options)


# Commits


def test_a_branch_on_trunks_tip_keeps_its_sha(fixture):
    assert fixture.author.commit_files({"a": ""}) == fixture.rebase_branch()


def test_authors_dates_messages_and_order_are_preserved(behind):
    message = "Subject\n\n# Not a comment\n\n\n  indented  \nSigned-off-by: A <a@example.invalid>\n"
    author = ["--author=Zoë O'Neil <zoe@example.invalid>", "--date=@86400 +0530"]
    options = ["-q", "--allow-empty", "--cleanup=verbatim"]
    behind.author.run_git("commit", *options, *author, "-m", message)
    sha, fields = behind.rebase_branch(), "%an %ae %ad %B"
    assert behind.read_log(sha, fields, 2) == behind.read_log("feature", fields, 2)
    assert behind.repo.get_sha(f"{sha}~2") == behind.tip


def test_the_committer_date_comes_from_the_commits_and_not_the_clock(fixture, monkeypatch):
    monkeypatch.setenv("GIT_COMMITTER_DATE", "@2000 +0000")
    fixture.author.commit_files({"a": ""})
    monkeypatch.setenv("GIT_COMMITTER_DATE", "@3000 +0000")
    fixture.commit_to_trunk({"direct": ""})
    monkeypatch.delenv("GIT_COMMITTER_DATE")
    assert fixture.read_log(fixture.rebase_branch(), "%ct") == "3000"


def test_a_message_in_another_encoding_is_preserved(behind):
    commit_latin1(behind.author, "Grüße\n", "--amend")
    assert behind.read_log(behind.rebase_branch(), "%e %s") == "latin1 Grüße"


def test_with_no_git_identity_the_author_is_the_committer(behind, sandbox):
    (sandbox.home / ".gitconfig").write_text("[user]\nuseConfigOnly = true\n")
    assert behind.read_log(behind.rebase_branch(), "%an %cn") == "Test Test"


def test_rebased_commits_are_signed_if_git_is_set_to_sign(behind, sandbox):
    key, signers = sandbox.make_unique_path("key"), sandbox.make_unique_path("signers")
    subprocess.run(["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", key], check=True)
    signers.write_text(f"* {key.with_suffix('.pub').read_text()}")
    settings = {"gpg.format": "ssh", "user.signingKey": key, "commit.gpgSign": "true"}
    for name, value in {**settings, "gpg.ssh.allowedSignersFile": signers}.items():
        behind.repo.run_git("config", name, value)
    assert behind.read_log(behind.rebase_branch(), "%G?") == "G"


def test_a_signing_failure_is_not_the_submissions_fault(behind):
    behind.repo.run_git("config", "commit.gpgSign", "true")
    behind.repo.run_git("config", "gpg.program", "false")
    with pytest.raises(GitError):
        behind.rebase_branch()


@pytest.mark.parametrize(
    "corruption",
    [("author Test", "author ,"), (r"> \d+", "> never"), ("Change", "Ch\0nge")],
    ids=["name", "date", "nul"],
)
def test_a_commit_that_git_cannot_rewrite_is_an_invalid_request(behind, corruption):
    text = re.sub(*corruption, behind.author.run_git("cat-file", "commit", "HEAD"), count=1)
    arguments = ["hash-object", "-t", "commit", "-w", "--literally", "--stdin"]
    behind.author.run_git("update-ref", "HEAD", behind.author.run_git(*arguments, stdin=text))
    with expect_error("invalid-commit"):
        behind.rebase_branch()


# Merges


def test_a_commit_that_becomes_empty_adds_nothing(behind):
    assert behind.commit_to_trunk({"a": "a", "more": ""}) == behind.rebase_branch()


def test_a_conflict_names_its_files(fixture):
    fixture.diverge_branches()
    with pytest.raises(MergeConflictError) as caught:
        fixture.rebase_branch()
    assert list(caught.value.files) == ["NEWS"]


def test_a_branch_that_merged_trunk_becomes_linear(behind):
    behind.author.run_git("merge", "-q", "--no-edit", "origin/main")
    behind.author.commit_files({"b": ""})
    assert behind.read_log(behind.rebase_branch(), count=4) == (
        "Change b\nChange a\nChange direct\nStart"
    )


def test_changes_in_a_merge_commit_require_a_squash(behind):
    behind.author.run_git("merge", "-q", "--no-commit", "origin/main")
    behind.author.commit_files({"only-in-the-merge": ""})
    with pytest.raises(SquashRequiredError):
        behind.rebase_branch()
    assert behind.read_log(behind.rebase_branch(squash=True), "%T") == (
        behind.read_log("feature", "%T")
    )


def test_a_conflict_resolved_in_a_merge_commit_requires_a_squash(fixture):
    fixture.diverge_branches()
    fixture.author.run_git("merge", "-q", "--no-edit", "-Xours", "origin/main")
    with pytest.raises(SquashRequiredError):
        fixture.rebase_branch()
    assert fixture.read_file(fixture.rebase_branch(squash=True)) == "start\nbranch"


def test_a_change_follows_a_rename_on_trunk(sandbox):
    text = "".join(f"line {number}\n" for number in range(20))
    fixture = RebaseFixture(sandbox, {"old": text})
    fixture.author.commit_files({"old": text + "more\n"})
    fixture.commit_to_trunk({"old": None, "new": text})
    assert fixture.read_file(fixture.rebase_branch(), "new").endswith("more")


def test_commits_that_are_older_than_their_parents_do_not_hide_trunk(fixture, monkeypatch):
    monkeypatch.setenv("GIT_COMMITTER_DATE", "@1000 +0000")
    head = fixture.author.commit_files({"a": ""})
    for number in range(10):
        fixture.maintainer.commit_files({"direct": str(number)})
    assert list(read_commit_graph(fixture.trunk, head, fixture.push_trunk())) == [head]


def test_unrelated_history_is_refused(fixture):
    fixture.author.run_git("checkout", "-q", "--orphan", "orphan")
    fixture.author.commit_files({"a": ""})
    with expect_error("unrelated-history"):
        fixture.rebase_branch()


def test_submodule_updates_on_both_sides_fast_forward(sandbox):
    library = sandbox.create_project(remote=False)
    shas = [library.commit_files({"version": str(number)}) for number in range(3)]
    library.run_git("checkout", "-q", shas[0])
    fixture = RebaseFixture(sandbox)
    fixture.repo.run_git(
        "-c", "protocol.file.allow=always", "submodule", "add", library.path, "lib"
    )
    for worktree, sha in [(fixture.repo, shas[0]), (fixture.author, shas[2])]:
        worktree.run_git("merge", "-q", "main")
        worktree.run_git("update-index", "--cacheinfo", f"160000,{sha},lib")
        worktree.run_git("commit", "-qm", "Update lib")
    fixture.repo.run_git("update-index", "--cacheinfo", f"160000,{shas[1]},lib")
    fixture.repo.run_git("commit", "-qm", "Update lib on trunk")
    fixture.push_trunk("main")
    assert fixture.repo.get_sha(f"{fixture.rebase_branch()}:lib") == shas[2]

    head, tip = fixture.author.get_sha(), fixture.tip
    renamed_path = fixture.repo.path.rename(sandbox.path / "renamed")
    trunk = Trunk.from_clone(Clone.from_directory(renamed_path))
    sha = rebase_commit(trunk, head, tip)
    assert trunk.git("rev-parse", f"{sha}:lib") == shas[2]


# Independence from the first worktree


def test_attributes_in_the_first_worktree_are_ignored(fixture):
    fixture.diverge_branches()
    fixture.repo.write_files(UNION)
    with pytest.raises(MergeConflictError):
        fixture.rebase_branch()


def test_attributes_on_trunk_apply_without_a_checkout(fixture):
    fixture.commit_to_trunk(UNION)
    fixture.diverge_branches()
    assert fixture.read_file(fixture.rebase_branch()) == "start\ntrunk\nbranch"


def test_attributes_in_a_subdirectory_and_from_an_earlier_commit_apply(sandbox):
    fixture = RebaseFixture(sandbox, {"a b/c/NEWS": ""})
    fixture.author.commit_files({"a b/.gitattributes": "NEWS merge=union\n"})
    fixture.author.commit_files({"a b/c/NEWS": "branch\n"})
    fixture.commit_to_trunk({"a b/c/NEWS": "trunk\n"})
    assert fixture.read_file(fixture.rebase_branch(), "a b/c/NEWS") == "trunk\nbranch"


def test_attributes_that_an_earlier_commit_removes_no_longer_apply(sandbox):
    fixture = RebaseFixture(sandbox, UNION)
    fixture.author.commit_files({".gitattributes": None})
    fixture.diverge_branches()
    with pytest.raises(SquashRequiredError):
        fixture.rebase_branch()


def test_the_directory_of_a_killed_merge_is_removed_and_that_of_a_live_one_is_kept(behind):
    merges = create_machine_directory() / "merges"
    for name in ("killed", "live"):
        (merges / name / "worktree").mkdir(parents=True)
    os.utime(merges / "killed", (0, 0))
    behind.rebase_branch()
    assert os.listdir(merges) == ["live"]


def test_a_merge_driver_runs_outside_every_worktree(sandbox):
    fixture = RebaseFixture(sandbox, {".gitattributes": "NEWS merge=custom\n"})
    fixture.repo.run_git("config", "merge.custom.driver", "pwd -P >%A")
    fixture.diverge_branches()
    directory = fixture.read_file(fixture.rebase_branch())
    assert directory.startswith("/")
    assert not directory.startswith(str(sandbox.path.resolve()))


def test_a_tracked_merge_driver_runs_as_trunk_has_it(fixture):
    fixture.repo.run_git("config", "merge.custom.driver", "tools/merge %A")
    write_script(fixture.repo.path / "tools/merge", 'echo draft >"$1"')
    write_script(fixture.maintainer.path / "tools/merge", 'cat data/result >"$1"')
    fixture.maintainer.run_git("add", "tools")
    fixture.commit_to_trunk({".gitattributes": "NEWS merge=custom\n", "data/result": "merged"})
    fixture.diverge_branches()
    assert fixture.read_file(fixture.rebase_branch()) == "merged"


def test_the_first_worktrees_own_config_is_ignored(behind):
    behind.repo.run_git("config", "extensions.worktreeConfig", "true")
    behind.repo.run_git("config", "--worktree", "user.name", "First Worktree")
    assert behind.read_log(behind.rebase_branch(), "%cn") == "Test"


def test_config_included_by_git_directory_applies(behind, sandbox):
    (sandbox.home / "work").write_text("[user]\nname = At Work\n")
    behind.repo.run_git("config", "--global", f"includeIf.gitdir:{behind.repo.path}/.path", "work")
    assert behind.read_log(behind.rebase_branch(), "%cn") == "At Work"


# Squashing


def test_a_squash_has_one_trailer_block(behind):
    behind.repo.write_files({".mailmap": "Wrong <bo@example.invalid>\n"})
    behind.author.run_git("commit", "-qs", "--amend", "-m", "One\n\nBody one")
    message = "Two\n\nFixes: a long\n  value"
    author = "--author=Bo <bo@example.invalid>"
    behind.author.run_git("commit", "-qs", "--allow-empty", author, "-m", message)
    assert behind.read_log(behind.rebase_branch(squash=True), "%an: %B") == (
        "Test: One\n\nBody one\n\nTwo\n\n"
        "Signed-off-by: Test <test@example.invalid>\n"
        "Fixes: a long\n  value\n"
        "Co-authored-by: Bo <bo@example.invalid>"
    )


@pytest.mark.parametrize("commit_count", [1, 2])
def test_a_squash_takes_the_given_message_even_on_trunks_tip(fixture, commit_count):
    for number in range(commit_count):
        fixture.author.commit_files({f"file-{number}": ""})
    sha = fixture.rebase_branch(squash=True, message="Grüße\n\n# Body")
    assert fixture.read_log(sha, "%P %T %B") == (
        f"{fixture.tip} {fixture.read_log('feature', '%T')} Grüße\n\n# Body"
    )


def test_a_squash_converts_mixed_encodings(behind):
    commit_latin1(behind.author, "Grüße\n", "--amend")
    behind.author.commit_files({"b": ""}, "日本語")
    assert behind.read_log(behind.rebase_branch(squash=True), "%B") == "Grüße\n\n日本語"


# A rewound trunk


@pytest.fixture
def leaked_sha(fixture):
    """A commit that trunk no longer has, and that the branch is based on."""
    sha = fixture.commit_to_trunk({"key": "secret"})
    fixture.author.run_git("reset", "-q", "--hard", sha)
    fixture.author.commit_files({"a": ""})
    fixture.push_trunk(f"{sha}~")
    return sha


@pytest.mark.parametrize("squash", [False, True])
def test_a_commit_removed_from_trunk_does_not_return(fixture, leaked_sha, squash):
    fixture.repo.run_git("reflog", "expire", "--expire=all", "--all")
    with expect_error("trunk-rewound"):
        fixture.rebase_branch(squash=squash, fork_sha=leaked_sha)


@pytest.mark.parametrize(("line", "has_key"), [(1, False), (2, True)])
def test_the_commands_suggested_after_a_rewind_work(
    fixture, leaked_sha, monkeypatch, line, has_key
):
    with expect_error("trunk-rewound") as caught:
        fixture.rebase_branch()
    command = str(caught.value).split("\n")[line].partition(": ")[2]
    monkeypatch.setenv("GIT_COMMITTER_DATE", "@4000000000 +0000")
    fixture.author.start_process("sh", "-c", command).expect_exit(0)
    files = fixture.repo.list_files(fixture.rebase_branch())
    assert ("a" in files, "key" in files) == (True, has_key)


def test_the_fork_is_found_after_merging_the_rewound_trunk(fixture, leaked_sha):
    fixture.author.run_git("merge", "-q", "--no-edit", fixture.commit_to_trunk({"direct": ""}))
    assert find_fork_sha(fixture.trunk, fixture.author.get_sha(), fixture.tip) == leaked_sha


def test_the_fork_is_found_in_a_new_clone_and_between_former_tips(fixture, sandbox):
    start_sha = fixture.tip
    leaked_sha = fixture.maintainer.commit_files({"key": "secret"})
    fixture.commit_to_trunk({"later": ""})
    clone = sandbox.create_clone()
    head = clone.add_worktree("work", {"a": ""}, start=leaked_sha).get_sha()
    fixture.push_trunk(start_sha)
    clone.run_git("fetch", "-q")
    trunk = Trunk.from_clone(Clone.from_directory(clone.path))
    assert find_fork_sha(trunk, head, start_sha) == leaked_sha


def test_the_fork_is_found_in_a_bare_clone_which_keeps_no_reflog_by_default(fixture, sandbox):
    tip, removed_sha = fixture.tip, fixture.commit_to_trunk({"key": "leaked"})
    bare = sandbox.create_clone("--bare")
    worktree = bare.add_worktree("feature", {"a": "a"})
    trunk = Trunk.from_clone(Clone.from_directory(worktree.path))
    for sha in (removed_sha, tip):
        trunk.update_tracking_ref(sha)
    assert find_fork_sha(trunk, worktree.get_sha(), tip) == removed_sha


def test_a_commit_moved_off_a_local_trunk_is_the_users_own(sandbox):
    repo = sandbox.create_project(remote=False)
    tip, head = repo.get_sha(), repo.commit_files({"a": ""})
    repo.run_git("reset", "-q", "--hard", tip)
    assert find_fork_sha(Trunk.from_clone(Clone.from_directory(repo.path)), head, tip) == tip


def test_a_removed_commit_does_not_return_through_its_original(behind):
    behind.push_trunk(f"{behind.land_branch()}~")
    behind.author.commit_files({"b": ""})
    with expect_error("trunk-rewound"):
        behind.rebase_branch()


def test_a_fork_sha_ahead_of_a_stale_tip_is_no_rewind(fixture):
    stale_tip, fork_sha = fixture.tip, fixture.commit_to_trunk({"direct": ""})
    fixture.author.run_git("merge", "-q", fork_sha)
    head = fixture.author.commit_files({"a": ""})
    assert head == rebase_commit(fixture.trunk, head, stale_tip, fork_sha=fork_sha)


def test_a_fork_sha_that_is_absent_or_no_ancestor_is_ignored(behind):
    unrelated_sha = behind.repo.commit_files({"unrelated": ""})
    shas = {behind.rebase_branch(fork_sha=sha) for sha in (None, "1" * 40, unrelated_sha)}
    assert len(shas) == 1


# Reverts


@pytest.mark.parametrize("method", ["fast-forward", "rebase", "squash"])
@pytest.mark.parametrize("suffix", ["", "~"])
def test_a_reverted_submission_names_the_revert(fixture, method, suffix):
    fixture.author.commit_files({"a": "a"})
    fixture.author.commit_files({"b": "b"})
    if method != "fast-forward":
        fixture.commit_to_trunk({"direct": ""})
    sha = fixture.land_branch(squash=method == "squash")
    assert fixture.commit_to_trunk({"later": ""}) == fixture.rebase_branch()
    revert_sha = fixture.revert_on_trunk(sha if method == "squash" else sha + suffix)
    with expect_error("reverted") as caught:
        fixture.rebase_branch()
    assert revert_sha[:7] in str(caught.value)


@pytest.mark.parametrize("method", ["revert", "cherry-pick", "manual"])
def test_a_reapplied_submission_is_already_on_trunk(behind, method):
    sha = behind.land_branch()
    revert_sha = behind.revert_on_trunk(sha)
    if method == "manual":
        behind.commit_to_trunk({"a": "a", "more": ""})
    else:
        behind.maintainer.run_git(method, "--no-edit", revert_sha if method == "revert" else sha)
        behind.commit_to_trunk({"a": "edited since", "more": ""})
    assert behind.rebase_branch() == behind.tip


def test_a_submission_that_is_reverted_twice_names_the_last_revert(behind):
    sha = behind.land_branch()
    for _ in range(3):
        sha = behind.revert_on_trunk(sha)
    with expect_error("reverted") as caught:
        behind.rebase_branch()
    assert sha[:7] in str(caught.value)


# Notes


@pytest.mark.parametrize(
    ("squash", "expected"), [(False, "second\n\nfirst"), (True, "first\n\nsecond")]
)
def test_notes_follow_landed_commits_once(behind, squash, expected):
    head = behind.author.commit_files({"b": ""})
    behind.author.run_git("notes", "add", "-m", "first", "HEAD~")
    behind.author.run_git("notes", "add", "-m", "second")
    fork_sha, sha = behind.repo.get_sha(), behind.land_branch(squash=squash)
    copy_notes(behind.trunk, head, fork_sha, sha)
    assert behind.read_log(sha, "%N", 2) == ""
    behind.repo.run_git("config", "notes.rewriteRef", "refs/notes/*")
    for _ in range(2):
        copy_notes(behind.trunk, head, fork_sha, sha)
        assert behind.read_log(sha, "%N", 2) == expected


# Truncated objects


def test_objects_that_a_power_failure_left_empty_are_written_again(sandbox):
    fixture = RebaseFixture(sandbox, UNION)
    fixture.diverge_branches()
    objects = fixture.repo.path / ".git/objects"
    old_paths = set(objects.glob("??/*"))
    sha = fixture.rebase_branch()
    for path in set(objects.glob("??/*")) - old_paths:
        path.unlink()
        path.touch()
    assert fixture.rebase_branch() == sha
    assert fixture.read_file(sha) == "start\ntrunk\nbranch"


def test_attributes_apply_in_a_bare_clone_that_git_may_not_discover(sandbox):
    fixture = RebaseFixture(sandbox, UNION)
    fixture.diverge_branches()
    fixture.author.run_git("push", "-q", "origin", "feature")
    bare = sandbox.create_clone("--bare")
    worktree = bare.add_worktree("work", start="feature")
    worktree.run_git("config", "--global", "safe.bareRepository", "explicit")
    trunk = Trunk.from_clone(Clone.from_directory(worktree.path))
    head, tip = worktree.get_sha(), trunk.fetch_tip()
    sha = rebase_commit(trunk, head, tip)
    assert worktree.run_git("show", f"{sha}:NEWS") == "start\ntrunk\nbranch"
