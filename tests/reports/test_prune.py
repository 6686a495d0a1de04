import json
from contextlib import chdir

import pytest

from batten_invoke.clone import Clone
from batten_invoke.commands.prune import remove_entries, run_prune
from batten_invoke.commands.verify import run_verify
from batten_invoke.git.rewrites import RewrittenCommitMap
from batten_invoke.git.trunk import Trunk
from batten_invoke.landing.queue_store import QueueStore
from batten_invoke.landing.submission import Submission
from batten_invoke.reports.prunable import list_prune_entries
from tests.terminal import open_shell

SOURCE = "".join(f"    line {number}\n" for number in range(10))
IGNORED = ".env\n__pycache__/\nnode_modules/\n.venv\ntarget/\ndist/\n*.cfg\n"


@pytest.fixture
def repo(sandbox):
    return sandbox.create_project({".gitignore": IGNORED, "lib/source": SOURCE})


@pytest.fixture
def prune_branches(capfd):
    """Run `prune --json`, and map each branch to its code if it is kept, or else to its state."""

    def run_command(repo, *, yes=True, status=0):
        with chdir(repo.path):
            assert run_prune(yes=yes, as_json=True) == status
        rows = map(json.loads, capfd.readouterr().out.splitlines())
        return {row["branch"]: row["code"] or row["state"] for row in rows}

    return run_command


def get_trunk(repo, name=None):
    return Trunk.from_clone(Clone.from_directory(repo.path), name)


def list_branches(repo):
    return set(repo.run_git("for-each-ref", "--format=%(refname:lstrip=2)", "refs/heads").split())


def push_copies(repo, *revisions, squash=False):
    """Put copies of `revisions` on trunk after an unrelated commit, leaving no record."""
    repo.commit_files({f"other-{repo.get_sha()}": ""})
    repo.run_git("cherry-pick", *(["--no-commit"] if squash else []), *revisions)
    if squash:
        repo.run_git("commit", "-qm", "Squashed")
    repo.run_git("push", "-q")


def create_landed_worktree(repo, branch="work"):
    tree = repo.add_worktree(branch, {branch: branch})
    push_copies(repo, branch)
    return tree


def add_submission(trunk, tree, branch):
    store = QueueStore(trunk)
    submission = Submission(store.generate_id(branch), branch, tree.get_sha(), "host", 0)
    return store.add_submission(submission)


def test_fast_forwarded_rebased_and_squashed_work_is_removed(repo, prune_branches):
    forwarded = repo.add_worktree("forwarded", {"a": "a"})
    repo.run_git("merge", "-q", "--ff-only", "forwarded")
    rebased = repo.add_worktree("rebased", {"lib/source": SOURCE.replace("line 5", "five")})
    rebased.commit_files({"b": "b"})
    squashed = repo.add_worktree("squashed", {"c": "1"})
    squashed.commit_files({"c": "2"})
    stacked = repo.add_worktree("stacked", {"d": "1"}, start="squashed")
    stacked.commit_files({"d": "2"})
    merged = repo.add_worktree("merged", {"e": "e"})
    repo.commit_files({"lib/source": "    top\n" + SOURCE.replace("line 3", "three")})
    merged.run_git("merge", "-q", "main")
    push_copies(repo, "forwarded..rebased")
    push_copies(repo, "forwarded..squashed", squash=True)
    push_copies(repo, "squashed..stacked", squash=True)
    push_copies(repo, "merged^", squash=True)
    repo.run_git("worktree", "remove", stacked.path)
    repo.run_git("config", "branch.rebased.remote", "origin")
    caches = ("lib/__pycache__/a.pyc", "node_modules/a/b", ".venv/a", "target/CACHEDIR.TAG")
    rebased.write_files(dict.fromkeys(caches, ""))
    names = list_branches(repo) - {"main"}

    assert prune_branches(repo, yes=False) == dict.fromkeys(names, "landed") | {
        "main": "long-lived"
    }
    assert list_branches(repo) == {"main", *names}
    assert prune_branches(repo) == dict.fromkeys(names, "removed") | {"main": "long-lived"}
    assert list_branches(repo) == {"main"}
    assert not any(tree.path.exists() for tree in (forwarded, rebased, squashed, merged))
    assert "branch.rebased" not in repo.run_git("config", "--list", "--local")


def test_commits_that_trunk_lacks_are_kept(repo, prune_branches):
    repo.add_worktree("oldest", {"oldest": ""})  # It makes all of trunk's commits candidates.
    tree = repo.add_worktree("reapplied", {"old": "old"})
    push_copies(repo, "reapplied")
    repo.run_git("revert", "--no-edit", "HEAD")
    tree.run_git("reset", "--hard", "main")
    tree.run_git("cherry-pick", "main^")
    tree.run_git("switch", "-c", "parent", "main")
    tree.commit_files({"code": "if a:\n    b()\nc()\n", "binary": "\0a"})
    push_copies(repo, "parent")
    for branch, files in {
        "indented": {"code": "if a:\n    b()\n    c()\n"},
        "binary": {"binary": "\0b"},
    }.items():
        tree.run_git("switch", "-c", branch, "parent")
        tree.write_files(files)
        tree.run_git("commit", "-qa", "--amend", "--no-edit")
    tree.run_git("switch", "-c", "empty-commit", "parent")
    tree.run_git("commit", "--allow-empty", "-m", "Findings")
    for branch in ("later", "later-reverted", "reset"):
        tree.run_git("switch", "-c", branch, "parent")
        tree.commit_files({"later": ""})
    tree.run_git("reset", "--hard", "main")
    tree.run_git("switch", "later-reverted")
    tree.run_git("revert", "--no-edit", "HEAD")
    tree.run_git("switch", "--orphan", "unrelated")
    tree.commit_files({"a": ""})
    names = list_branches(repo) - {"main", "parent"}

    expected = {"main": "long-lived", "parent": "removed"} | dict.fromkeys(names, "not-landed")
    assert prune_branches(repo) == expected


def test_fresh_and_long_lived_branches_are_kept(repo, prune_branches):
    repo.add_worktree("fresh")
    pulled = repo.add_worktree("pulled")
    repo.add_worktree("parent", {"a": ""})
    repo.add_worktree("child", start="parent")
    push_copies(repo, "parent")
    pulled.run_git("pull", "-q", "--rebase", "origin", "main")
    for branch in ("develop", "release/1.2", "team", "recreated"):
        repo.run_git("switch", "-c", branch)
        repo.commit_files({branch: ""})
    repo.run_git("switch", "-C", "main")
    repo.run_git("branch", "-f", "recreated", "main^")
    repo.run_git("symbolic-ref", "refs/heads/alias", "refs/heads/main")
    repo.run_git("push", "-q", "origin", "main", "main:refs/heads/batten-state/team")

    assert prune_branches(repo) == {
        **dict.fromkeys(("fresh", "pulled", "child", "recreated"), "no-commits"),
        **dict.fromkeys(("main", "develop", "release/1.2", "team"), "long-lived"),
        "parent": "removed",
    }


def test_records_identify_what_neither_patches_nor_reflogs_do(repo, prune_branches):
    trunk, resolved = get_trunk(repo), repo.add_worktree("resolved", {"log": "a"})
    landed_sha = repo.commit_files({"log": "b a"})
    repo.run_git("push", "-q")
    RewrittenCommitMap(trunk).record_rewrite([resolved.get_sha()], landed_sha)
    repo.run_git("branch", "fetched")
    for branch in ("fetched", "reused"):
        outcome = add_submission(trunk, repo, branch).create_outcome("landed", "")
        QueueStore(trunk).record_outcomes([outcome])
    repo.start_process(
        "git", "branch", "reused", env={"GIT_COMMITTER_DATE": "@9999999999 +0000"}
    ).expect_exit(0)

    states = prune_branches(repo)
    assert [states[name] for name in ("resolved", "fetched")] == ["removed", "removed"]
    assert states["reused"] == "no-commits"


def test_a_branch_whose_reflog_expired_is_removed(repo, prune_branches):
    repo.run_git("branch", "marker")
    repo.run_git("worktree", "remove", create_landed_worktree(repo).path)
    repo.run_git("reflog", "expire", "--expire=all", "--all")

    assert prune_branches(repo) == {"main": "long-lived", "marker": "no-commits", "work": "removed"}


def test_work_is_kept_after_trunk_was_rewound(sandbox, repo, prune_branches):
    tree = create_landed_worktree(repo)
    RewrittenCommitMap(get_trunk(repo)).record_rewrite([tree.get_sha()], repo.get_sha())
    sandbox.origin.run_git("update-ref", "refs/heads/main", "main^")

    assert prune_branches(repo)["work"] == "not-landed"


GITLINK = "git update-index --add --cacheinfo 160000,$(git rev-parse HEAD),sub"
LOCAL_WORK = {
    "edited": ("uncommitted-changes", "echo x >> lib/source"),
    "untracked": ("untracked-files", "git config status.showUntrackedFiles no; touch lib/new"),
    "secret": ("ignored-files", "touch lib/.env"),
    "marked": ("ignored-files", "touch lib/.env lib/pyvenv.cfg"),
    "built": ("ignored-files", "mkdir dist; touch dist/report"),
    "skipped": ("hidden-changes", "git update-index --skip-worktree tasks.py; echo > tasks.py"),
    "assumed": ("hidden-changes", "git update-index --assume-unchanged tasks.py; echo > tasks.py"),
    "installed": ("nested-repository", "git init -q .venv/src/package"),
    "initialized": ("nested-repository", "git init -q lib"),
    "submodule": ("nested-repository", "touch sub/notes"),
    "locked": ("locked", "git worktree lock ."),
    "stashed": ("stash", "echo > tasks.py; git stash -q"),
    "bisected": ("operation-in-progress", "git bisect start HEAD HEAD~2"),
    "rebased": ("operation-in-progress", "! git rebase -f -x false HEAD^"),
    "merging": ("operation-in-progress", "git merge -q -s ours --no-commit main"),
    "abandoned": (
        "unreferenced-commits",
        "git switch -d; git commit --allow-empty -m x; git switch -",
    ),
    "pinned": (
        "unreferenced-commits",
        "git update-ref refs/worktree/a $(git commit-tree -m x HEAD:)",
    ),
    "moved": ("missing-directory", 'mv "$PWD" "$PWD-moved"'),
}


def test_a_worktree_with_local_work_is_kept(repo, prune_branches):
    repo.start_process("sh", "-ec", f"mkdir sub; {GITLINK}; git commit -qm Sub").expect_exit(0)
    trees = {name: repo.add_worktree(name, {name: name}) for name in (*LOCAL_WORK, "clean")}
    push_copies(repo, *trees)
    for name, (_, script) in LOCAL_WORK.items():
        trees[name].start_process("sh", "-ec", script).expect_exit(0)

    expected = {name: code for name, (code, _) in LOCAL_WORK.items()}
    assert (
        prune_branches(repo)
        == {"main": "long-lived", None: "detached-head", "clean": "removed"} | expected
    )
    assert list_branches(repo) == {"main", *LOCAL_WORK}
    assert [name for name, tree in trees.items() if not tree.path.exists()] == ["moved", "clean"]


def test_what_is_in_use_is_kept(repo, prune_branches):
    trees = {name: create_landed_worktree(repo, name) for name in ("here", "busy", "queued", "top")}
    repo.run_git("worktree", "remove", trees["top"].path)
    repo.run_git("switch", "top")
    trees["busy"].start_process("sleep", "300")
    add_submission(get_trunk(repo, "other-trunk"), trees["queued"], "queued")

    assert prune_branches(trees["here"]) == {
        "main": "long-lived",
        "here": "current-worktree",
        "busy": "in-use",
        "queued": "queued",
        "top": "main-worktree",
    }


def test_a_change_after_the_listing_is_kept(repo):
    trees = {name: create_landed_worktree(repo, name) for name in ("commit", "file", "switch")}
    repo.run_git("worktree", "remove", trees["switch"].path)
    trunk = get_trunk(repo)
    landed = [entry for entry in list_prune_entries(trunk) if not entry.keep_reason]
    trees["commit"].commit_files({"later": ""})
    trees["file"].write_files({".env": "KEY=1"})
    repo.run_git("switch", "switch")

    results = {
        e.branch: e.keep_reason.code for group in remove_entries(trunk, landed) for e in group
    }
    assert results == {"commit": "changed", "file": "ignored-files", "switch": "changed"}
    assert list_branches(repo) == {"main", *trees}


def test_a_branch_that_moves_after_the_last_check_is_kept(repo, prune_branches, monkeypatch):
    for name in ("raced", "idle"):
        repo.run_git("worktree", "remove", create_landed_worktree(repo, name).path)
    later_sha = repo.run_git("commit-tree", "-m", "Later", "-p", "raced", "raced:")

    def move_after_check(trunk, entries):
        repo.run_git("update-ref", "refs/heads/raced", later_sha)
        return entries

    monkeypatch.setattr("batten_invoke.commands.prune.check_entries", move_after_check)
    states = prune_branches(repo, status=1)
    assert (states["raced"], states["idle"]) == ("removal-failed", "removed")
    assert repo.get_sha("raced") == later_sha


def test_the_stored_release_runs_first_and_can_keep_the_worktree(sandbox, prune_branches):
    release = f"ls > {sandbox.path}/listing; sh ./release"
    land = {"gate": "sleep 300 > /dev/null 2>&1 &"}
    repo = sandbox.create_project({".gitignore": IGNORED}, land=land, checkout={"release": release})
    scripts = {"fails": "exit 1", "writes": "touch .env", "passes": "true"}
    for name, script in scripts.items():
        tree = repo.add_worktree(name, {"release": script})
        repo.run_git("merge", "-q", "--ff-only", name)
        with chdir(tree.path):
            assert run_verify() == 0
    repo.run_git("push", "-q")

    states = prune_branches(repo, status=1)
    assert [states[name] for name in scripts] == ["release-failed", "ignored-files", "removed"]
    assert "tasks.py" in (sandbox.path / "listing").read_text()


@pytest.mark.slow
def test_a_terminal_is_asked_and_trunk_is_read_again(sandbox, repo):
    first, second = (create_landed_worktree(repo, name) for name in ("first", "second"))
    sha = first.get_sha()
    with open_shell(repo.path) as terminal:
        terminal.send_keys("python -m batten_invoke prune\n").wait_for_text("[y/N]")
        terminal.send_keys("\n").wait_for_text("ready> ")
        assert first.path.exists()
        terminal.send_keys("python -m batten_invoke prune\n").wait_for_text("[y/N]")
        sandbox.origin.run_git("update-ref", "refs/heads/main", "main^")
        assert sha in terminal.send_keys("y\n").wait_for_text("ready> ")
    assert (first.path.exists(), second.path.exists()) == (False, True)
