"""Landing end to end, with unusual repositories, branch names and git settings."""

import shutil
import subprocess

import pytest

from tests.sandbox import Repository, render_toml, write_script

pytestmark = pytest.mark.slow


@pytest.fixture
def behind(project):
    """A worktree whose commit must be rebased, because trunk has moved."""
    project.create_repository({"shared": "one\ntwo\nthree\nfour\nfive\n"})
    worktree = project.create_branch("a")
    project.push_directly({"direct": ""})
    return worktree


@pytest.mark.parametrize("trunk", ["master", "develop", "release/1.x"])
def test_trunk_and_the_remote_may_have_any_name(project, trunk):
    repo = project.create_repository(trunk=trunk)
    repo.run_git("remote", "rename", "origin", "upstream")
    repo.run_git("remote", "set-head", "upstream", "-d")
    project.create_branch("a").run_inv("land")
    assert project.files == {"a"}


def test_metacharacters_in_names_and_subjects_are_not_interpreted(project):
    repo = project.create_repository()
    names = ["a/b", "a-b", "fix/#1$(touch${IFS}owned)", 'it\'s/"q"`id`', "größe/日本語"]
    worktrees = [repo.add_worktree(name) for name in names]
    subjects = [f"[bold]{n}[/bold] \x1b[31m $(touch owned) # %s" for n in range(len(names))]
    for index, worktree in enumerate(worktrees):
        worktree.commit_files({f"dir with space/{index} é": ""}, subjects[index])
    assert [outcome["branch"] for outcome in project.land_as_batch(*worktrees)] == names
    assert project.subjects == subjects
    assert not list(project.sandbox.path.rglob("owned"))


def test_landing_works_from_a_subdirectory_of_a_path_with_spaces(project):
    project.create_repository({"deep/er/file": ""})
    repo = Repository(project.sandbox, project.sandbox.path / "my $HOME's clone")
    project.upstream.run_git("clone", "-q", ".", repo.path)
    repo.run_git("remote", "set-url", "origin", f"../{project.upstream.path.name}")
    repo.commit_files({"a": ""})
    project.push_directly({"direct": ""})
    Repository(project.sandbox, repo.path / "deep/er").run_inv("land")
    assert "a" in project.files


def test_a_branch_that_adds_nothing_starts_no_run(project):
    project.create_repository()
    empty, duplicate = project.repo.add_worktree("add/nothing"), project.create_branch("a")
    head = duplicate.get_sha()
    project.push_directly({"a": "a", "more": ""})
    for worktree in (empty, duplicate):
        worktree.run_inv("land")
    assert (project.gate.started, duplicate.get_sha()) == ([], head)


def test_a_branch_that_requires_a_squash_is_refused_until_squashed(project, behind):
    behind.run_git("pull", "-q", "--no-rebase", "--no-commit", "origin", "main")
    behind.commit_files({"only-in-the-merge": ""})
    tree = behind.get_sha("HEAD^{tree}")
    assert "inv land --squash" in behind.run_inv("land", status=2).stderr
    behind.run_inv("land", "--squash")
    assert project.upstream.get_sha("main^{tree}") == tree


def test_a_branch_based_on_a_commit_removed_from_trunk_is_refused(project):
    repo = project.create_repository()
    other = project.sandbox.create_clone()
    start_sha = project.tip
    other.commit_files({"key": "secret"})
    other.run_git("push", "-q")
    repo.run_git("pull", "-q")
    worktree = project.create_branch("a")
    other.run_git("push", "-qf", "origin", f"{start_sha}:main")
    # The fixture's invariants forbid a rewind in this reflog.
    project.upstream.run_git("reflog", "expire", "--expire=all", "--all")
    worktree.run_inv("land", status=2)
    assert project.files == set()


def test_a_push_url_that_is_a_fork_is_refused(project):
    repo = project.create_repository()
    fork = project.sandbox.create_clone("--bare")
    repo.run_git("config", "remote.origin.pushurl", fork.path)
    assert str(fork.path) in project.create_branch("a").run_inv("land", status=2).stderr
    assert fork.get_sha("main") == project.tip


def test_landing_recovers_from_an_empty_lease_object(project):
    repo = project.create_repository()
    project.create_branch("a").run_inv("land")
    project.wait_for_drivers()
    sha = project.upstream.get_sha("batten-land-lock")
    path = repo.path / ".git/objects" / sha[:2] / sha[2:]
    path.unlink()
    path.touch()
    project.create_branch("b").run_inv("land")
    project.wait_for_drivers()
    assert project.files == {"a", "b"}
    repo.run_git("pull", "-q")


@pytest.mark.parametrize("options", [["--depth=1"], ["--depth=1", "--no-single-branch"]], ids=len)
def test_a_shallow_clone_has_no_false_conflict(project, behind, options):
    behind.commit_files({"shared": "1\ntwo\nthree\nfour\nfive\n"})
    behind.run_git("push", "-q", "origin", "add/a")
    clone = project.sandbox.create_clone(*options, "--branch=add/a")
    project.push_directly({"shared": "one\ntwo\nthree\nfour\n5\n"})
    clone.run_inv("land")
    assert project.subjects[-2:] == ["Change a", "Change shared"]
    assert project.upstream.run_git("show", "main:shared") == "1\ntwo\nthree\nfour\n5"


def test_a_sha256_repository_works(project, monkeypatch):
    monkeypatch.setenv("GIT_DEFAULT_HASH", "sha256")
    project.create_repository()
    project.land_as_batch(project.create_branch("a"), project.create_branch("b"))
    assert (len(project.tip), project.files) == (64, {"a", "b"})


def test_a_bare_clone_works_even_if_git_may_not_discover_it(project):
    project.create_repository()
    worktree = project.create_branch("a", project.sandbox.create_clone("--bare"))
    project.push_directly({"direct": ""})
    worktree.run_git("config", "--global", "safe.bareRepository", "explicit")
    worktree.run_inv("land")
    worktree.run_git("config", "--global", "--unset", "safe.bareRepository")
    assert project.files == {"a", "direct"}


@pytest.mark.skipif(not shutil.which("git-lfs"), reason="git-lfs is not installed")
def test_lfs_content_is_tested_and_uploaded(project):
    project.create_repository(land={"gate": f"grep -q content big.bin && {project.gate.command}"})
    project.repo.run_git("remote", "set-url", "origin", f"file://{project.upstream.path}")
    project.repo.run_git("lfs", "install")
    files = {".gitattributes": "*.bin filter=lfs diff=lfs merge=lfs -text\n", "big.bin": "content"}
    project.repo.add_worktree("add/big", files).run_inv("land")
    assert "oid sha256" in project.upstream.run_git("show", "main:big.bin")
    assert (project.sandbox.create_clone().path / "big.bin").read_text() == "content"


def test_user_config_and_hooks_move_no_ref_and_open_no_editor(project, behind):
    repo, marker = project.repo, project.sandbox.make_unique_path("marker")
    other_worktree = behind.add_worktree("add/other")
    repo.run_git("tag", "-am", "Tag", "v1", behind.get_sha())
    settings = {
        "rebase.updateRefs": "true",
        "rebase.autoSquash": "true",
        "merge.ff": "false",
        "push.followTags": "true",
        "push.default": "matching",
        "fetch.prune": "true",
        "color.ui": "always",
        "log.showSignature": "true",
        "status.showUntrackedFiles": "all",
        "status.branch": "true",
        "core.abbrev": "5",
        "core.editor": f"touch {marker}",
    }
    for name, value in settings.items():
        repo.run_git("config", name, value)
    for hook in ("pre-commit", "commit-msg", "post-checkout", "post-rewrite", "post-merge"):
        write_script(repo.path / ".git/hooks" / hook, f"touch {marker}; exit 1")
    expected_shas = (other_worktree.get_sha(), repo.get_sha())
    behind.run_inv("land")
    assert (other_worktree.get_sha(), repo.get_sha()) == expected_shas
    assert not marker.exists()
    assert project.upstream.run_git("tag") == ""


def test_a_copied_clone_inherits_no_submission(project):
    repo = project.create_repository()
    other_clone = project.sandbox.create_clone()
    other_clone.run_inv("lock", "acquire")
    project.create_branch("a").run_inv("land", "--no-wait")
    project.list_drivers()[0].kill()
    copy = Repository(project.sandbox, project.sandbox.make_unique_path("copy"))
    subprocess.run(["cp", "-a", repo.path, copy.path], check=True)
    other_clone.run_inv("lock", "release")
    project.create_branch("b", copy).run_inv("land")
    project.wait_for_drivers()
    assert project.files == {"b"}


def test_a_config_with_a_byte_order_mark_and_crlf_works(project):
    text = "\ufeff" + render_toml(land={"gate": project.gate.command}).replace("\n", "\r\n")
    project.create_repository({"batten.toml": text})
    project.create_branch("a").run_inv("land")
    assert project.files == {"a"}
