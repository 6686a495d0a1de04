"""Resolving conflicts by trunk's rules, reporting the others, and predicting both."""

import json
import os
import shutil
import threading

import pytest

from batten_invoke.git.cli import Git, share_object_reader
from batten_invoke.landing.candidates.conflicts import (
    MAX_DIFF_LENGTH,
    find_queued_conflicts,
    predict_conflicts,
)
from batten_invoke.landing.queue_store import QueueStore
from batten_invoke.landing.remote_snapshot import PolicyCache
from batten_invoke.landing.sharing import OfferExchange
from batten_invoke.landing.submission import Submission
from tests.landing.driver_fixture import DriverFixture
from tests.lease.lease_fixture import Host

KEEP_BOTH = '[[conflict]]\npaths = ["/NEWS.md", "*.toml", "package.json"]\nstrategy = "keep-both"\n'
FILES = {"NEWS.md": "# News\n\n- old\n", "code": "one\ntwo\nthree\n", "lock": "\n"}


def format_regenerate_rule(command, path="lock", timeout=60):
    command = json.dumps(command)
    return f'[[conflict]]\npaths = ["/{path}"]\nregenerate = {command}\ntimeout = {timeout}\n'


def format_changelog(*entries):
    return "# News\n\n" + "".join(f"- {entry}\n" for entry in (*entries, "old"))


def submit_entries(driver, *names, **options):
    for name in names:
        driver.submit_branch(name, files={name: "", "NEWS.md": format_changelog(name)}, **options)


def submit_dependencies(driver, *names):
    for name in names:
        driver.submit_branch(name, files={f"deps/{name}": "", "lock": f"{name}\n"})


def push_to_trunk(driver, files):
    driver.repo.run_git("switch", "-q", "--detach", "origin/main")
    sha = driver.repo.commit_files(files)
    driver.repo.run_git("push", "-q", "origin", "HEAD:main")
    return sha


def read_trunk_file(driver, path):
    return driver.origin.run_git("show", f"main:{path}") + "\n"


# keep-both


def test_four_changelog_branches_land_in_one_run(sandbox):
    driver = DriverFixture(sandbox, FILES, KEEP_BOTH)
    submit_entries(driver, *"abcd")

    assert driver.run_driver() == dict.fromkeys("abcd", "landed")
    assert driver.tested_branches == [list("abcd")]
    assert driver.requests[0].sha == driver.origin.get_sha("main")
    assert read_trunk_file(driver, "NEWS.md") == format_changelog(*"abcd")
    assert [driver.get_outcome(name).resolved for name in "ad"] == [{}, {"NEWS.md": "keep-both"}]


def test_a_blamed_branch_leaves_no_entry(sandbox):
    driver = DriverFixture(sandbox, FILES, KEEP_BOTH)
    submit_entries(driver, "a", "bad", "c")

    assert driver.run_driver() == {"a": "landed", "bad": "blamed", "c": "landed"}
    assert read_trunk_file(driver, "NEWS.md") == format_changelog("a", "c")


def test_a_stack_and_a_squash_are_resolved(sandbox):
    driver = DriverFixture(sandbox, FILES, KEEP_BOTH)
    submit_entries(driver, "a", "parent")
    driver.submit_branch("child", "parent", files={"NEWS.md": format_changelog("parent", "child")})
    commits = [{"NEWS.md": format_changelog("draft")}, {"NEWS.md": format_changelog("final")}]
    driver.submit_branch("squashed", files=commits, squash=True, message="One commit")

    assert set(driver.run_driver().values()) == {"landed"}
    assert read_trunk_file(driver, "NEWS.md") == format_changelog("a", "parent", "child", "final")
    assert driver.origin.run_git("log", "-1", "--format=%s", "main") == "One commit"


def test_an_entry_that_trunk_has_picked_and_edited_is_not_added_again(sandbox):
    driver = DriverFixture(sandbox, FILES, KEEP_BOTH)
    submit_entries(driver, "a")
    push_to_trunk(driver, {"other": ""})
    push_to_trunk(driver, {"a": "", "NEWS.md": format_changelog("a")})
    push_to_trunk(driver, {"NEWS.md": format_changelog("reworded")})

    assert driver.run_driver() == {"a": "conflict"}


def test_a_branch_cannot_bring_its_own_rule(sandbox):
    driver = DriverFixture(sandbox, FILES)
    config = (driver.repo.path / "batten.toml").read_text() + KEEP_BOTH
    driver.submit_branch("a", files={"batten.toml": config, "NEWS.md": format_changelog("a")})
    push_to_trunk(driver, {"NEWS.md": format_changelog("trunk")})

    assert driver.run_driver() == {"a": "conflict"}


@pytest.mark.parametrize("text", ["# News\n\n- edited\n", "# News\n\n\0\n- old\n", None])
def test_an_edit_a_binary_file_and_a_deletion_stay_conflicts(sandbox, text):
    driver = DriverFixture(sandbox, FILES, KEEP_BOTH)
    submit_entries(driver, "a")
    push_to_trunk(driver, {"NEWS.md": text})

    assert driver.run_driver() == {"a": "conflict"}
    [conflict] = driver.get_outcome("a").conflicts
    assert (conflict.strategy, "rule failed" in conflict.reason) == (None, True)


# regenerate


def test_the_command_runs_after_keep_both_in_the_submitters_environment(sandbox):
    command = "(cat lock NEWS.md; echo $MODE) > generated && cp generated lock"
    driver = DriverFixture(sandbox, FILES, KEEP_BOTH + format_regenerate_rule(command))
    for name in "ab":
        files = {"NEWS.md": format_changelog(name), "lock": f"{name}\n"}
        driver.submit_branch(name, mode="submitter", files=files)

    assert driver.run_driver() == {"a": "landed", "b": "landed"}
    assert driver.tested_branches == [["a", "b"]]
    assert read_trunk_file(driver, "lock") == f"a\n{format_changelog('a', 'b')}submitter\n"
    assert "generated" not in driver.origin.list_files()
    assert driver.get_outcome("b").resolved == {"NEWS.md": "keep-both", "lock": "regenerate"}


def test_a_new_driver_builds_the_same_sha_without_running_the_command(sandbox):
    class Killed(BaseException):
        pass

    def kill_driver():
        if driver.requests:
            raise Killed

    driver = DriverFixture(sandbox, FILES, format_regenerate_rule("echo $$ > lock"))
    submit_dependencies(driver, "a", "b")
    driver.on_run, driver.on_wait = lambda request: driver.block_run(60), kill_driver
    with pytest.raises(Killed):
        driver.run_driver()
    driver.repo.run_git("prune", "--expire=now")
    driver.on_run, driver.on_wait = lambda request: None, lambda: None

    assert driver.run_driver() == {"a": "landed", "b": "landed"}
    assert [request.sha for request in driver.requests] == [driver.origin.get_sha("main")] * 2
    assert driver.repo.run_git("for-each-ref", "refs/batten") == ""


@pytest.mark.parametrize(
    ("command", "timeout", "expected"),
    [
        ("echo no network; exit 7", 60, "exit status 7"),
        ("sleep 60", 0.1, "timed out"),
        ("echo x | tee lock code", 60, "also changed code"),
        ("true", 60, "would drop"),
    ],
)
def test_a_failed_command_is_a_conflict_that_says_why(sandbox, command, timeout, expected):
    driver = DriverFixture(sandbox, FILES, format_regenerate_rule(command, timeout=timeout))
    submit_dependencies(driver, "a", "b")
    driver.submit_branch("c")

    assert driver.run_driver() == {"a": "landed", "b": "conflict", "c": "landed"}
    outcome = driver.get_outcome("b")
    assert expected in outcome.conflicts[0].reason
    assert ("no network" in outcome.tail) == ("no network" in command)


@pytest.mark.parametrize("other_files", [{}, {"NEWS.md": format_changelog("upgrade")}])
def test_regenerating_does_not_drop_an_upgrade_in_the_generated_file(sandbox, other_files):
    driver = DriverFixture(sandbox, FILES, format_regenerate_rule("echo reformatted >> lock"))
    submit_dependencies(driver, "a")
    driver.submit_branch("upgrade", files={"lock": "upgrade\n"} | other_files)

    assert driver.run_driver() == {"a": "landed", "upgrade": "conflict"}


def test_regenerating_does_not_drop_an_upgrade_that_comes_with_a_new_dependency(sandbox):
    rule = format_regenerate_rule("ls deps | sort -uo lock - lock")
    driver = DriverFixture(sandbox, {"lock": "old 1\n"}, rule)
    for name, version in {"a": 1, "b": 1, "c": 2}.items():
        driver.submit_branch(name, files={f"deps/{name}": "", "lock": f"{name}\nold {version}\n"})

    assert driver.run_driver() == {"a": "landed", "b": "landed", "c": "conflict"}


def test_a_killed_command_is_no_conflict(sandbox):
    driver = DriverFixture(sandbox, FILES, format_regenerate_rule("kill -9 $$"))
    submit_dependencies(driver, "a", "b")

    assert driver.run_driver() == {"a": "landed", "b": "regeneration-aborted"}


def test_a_withdrawal_stops_the_command(sandbox):
    os.mkfifo(started := sandbox.path / "started")
    rule = format_regenerate_rule(f"echo > {started}; sleep 600", timeout=600)
    driver = DriverFixture(sandbox, FILES, rule)
    submit_dependencies(driver, "a", "b")

    def withdraw_branch():
        started.read_text()
        driver.store.request_withdrawal("b")
        driver.server.interrupt_wait()

    threading.Thread(target=withdraw_branch, daemon=True).start()

    assert driver.run_driver() == {"a": "landed", "b": "withdrawn"}
    sandbox.wait_for_exit()


def test_no_command_runs_on_another_hosts_code(sandbox):
    rule = format_regenerate_rule(f"touch {sandbox.path}/ran; echo > lock")
    fallback = '[[conflict]]\npaths = ["*"]\nstrategy = "keep-both"\n'
    driver = DriverFixture(sandbox, FILES, rule + fallback, share=True)
    author = Host(sandbox.create_clone())
    store = QueueStore(author.trunk)
    branches = {
        "news": {"NEWS.md": format_changelog("news")},
        "lock": {"lock": "x\n\n", "deps/x": ""},
    }
    for name, files in branches.items():
        head = author.repository.add_worktree(name, files).get_sha()
        store.add_submission(Submission(store.generate_id(name), name, head, author.name, 0))
    offers = OfferExchange(author.trunk, store, PolicyCache(author.trunk))
    offers.publish_offer(author.fetch_heads(), store.list_submissions())
    push_to_trunk(driver, {"NEWS.md": format_changelog("trunk"), "lock": "trunk\n\n"})
    driver.submit_branch("a")

    assert driver.run_driver() == {"a": "landed"}
    state = json.loads(driver.origin.run_git("log", "-1", "--format=%B", "batten-state/main"))
    assert {outcome["branch"] for outcome in state["outcomes"]} == {"a", "news"}
    assert not (sandbox.path / "ran").exists()


def add_uv_dependency(repo, name):
    repo.start_process("uv", "add", "--no-sync", "--no-workspace", f"./{name}").expect_exit(0)


def add_npm_dependency(repo, name):
    repo.start_process("npm", "install", "--package-lock-only", f"./{name}").expect_exit(0)


def format_pyproject(name):
    return f'[project]\nname = "{name}"\nversion = "1"\nrequires-python = ">=3.8"\n'


def format_package(name):
    return json.dumps({"name": name, "version": "1.0.0"}, indent=2) + "\n"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("manifest", "lock", "command", "format_manifest", "add_dependency"),
    [
        ("pyproject.toml", "uv.lock", "uv lock", format_pyproject, add_uv_dependency),
        (
            *("package.json", "package-lock.json", "npm install --package-lock-only"),
            *(format_package, add_npm_dependency),
        ),
    ],
    ids=["uv", "npm"],
)
def test_two_branches_that_each_add_a_dependency_both_land(
    sandbox, manifest, lock, command, format_manifest, add_dependency
):
    assert shutil.which(command.split()[0])
    files = {f"{name}/{manifest}": format_manifest(name) for name in ("base", "left", "right")}
    files |= {manifest: format_manifest("app"), "uv.toml": "offline = true\n"}
    files[".npmrc"] = "offline=true\naudit=false\nupdate-notifier=false\n"
    driver = DriverFixture(sandbox, files, KEEP_BOTH + format_regenerate_rule(command, lock))
    repo = driver.repo
    add_dependency(repo, "base")
    repo.commit_files({path: (repo.path / path).read_text() for path in (manifest, lock)})
    repo.run_git("push", "-q")
    for name in ("left", "right"):
        repo.run_git("switch", "-q", "main")
        add_dependency(repo, name)
        driver.submit_branch(name, files={p: (repo.path / p).read_text() for p in (manifest, lock)})

    assert driver.run_driver() == {"left": "landed", "right": "landed"}
    assert driver.get_outcome("right").resolved == {manifest: "keep-both", lock: "regenerate"}
    add_dependency(repo, "left")  # On the branch `right`, as one author would have added both.
    assert read_trunk_file(driver, lock) == (repo.path / lock).read_text()


# Reports


def test_a_conflict_has_its_lines_and_the_other_side(sandbox):
    driver = DriverFixture(sandbox, FILES, KEEP_BOTH)
    edits = [{"code": "one\nleft\nthree\n", "NEWS.md": format_changelog("a")}, {"later": ""}]
    driver.submit_branch("a", files=edits)
    driver.submit_branch(
        "b", files={"code": "one\nright\nthree\n", "NEWS.md": format_changelog("b")}
    )

    assert driver.run_driver() == {"a": "landed", "b": "conflict"}
    code, news = driver.get_outcome("b").conflicts
    assert (code.path, code.sha, code.branch) == ("code", driver.repo.get_sha("a~"), "a")
    assert code.subject == "Change code, NEWS.md"
    assert code.diff.split("\n") == [
        *("@@ line 2 @@", "one", "<<<<<<< main", "left", "||||||| base", "two"),
        *("=======", "right", ">>>>>>> b", "three"),
    ]
    assert (news.path, news.strategy) == ("NEWS.md", "keep-both")
    assert "right" not in driver.origin.run_git("log", "--all", "--format=%B")


def test_a_conflict_with_trunk_does_not_wait_for_the_lease(sandbox):
    def land_on_other_host():
        assert driver.get_outcome("early")
        push_to_trunk(driver, {"lock": "trunk\n"})
        driver.on_wait = lambda: driver.get_outcome("late") or pytest.fail("late is still queued")

    driver = DriverFixture(sandbox, FILES)
    driver.submit_branch("early", files={"code": "early\n"})
    driver.submit_branch("late", files={"lock": "late\n"})
    push_to_trunk(driver, {"code": "trunk\n"})
    driver.on_wait = land_on_other_host

    with Host(sandbox.create_clone()).expect_acquired():
        assert driver.run_driver() == {"early": "conflict", "late": "conflict"}


def test_a_diff_is_bounded(sandbox):
    def format_lines(word):
        return "".join(f"{word * 500}\nshared {number}\n" for number in range(200))

    driver = DriverFixture(sandbox, {"code": format_lines("a")})
    driver.submit_branch("b", files={"code": format_lines("b")})
    push_to_trunk(driver, {"code": format_lines("c")})

    assert driver.run_driver() == {"b": "conflict"}
    [conflict] = driver.get_outcome("b").conflicts
    assert (conflict.branch, len(conflict.diff)) == (None, MAX_DIFF_LENGTH + len("..."))


# Predictions


class PredictionFixture(DriverFixture):
    """Its driver never runs."""

    def list_conflicts(self, function, files, start="main"):
        """Return what the prediction `function` finds for a new branch with `files`."""
        submission = self.create_submission("new", start, files=files)
        tip, queued = self.repo.get_sha("origin/main"), self.store.list_submissions()
        with share_object_reader(self.trunk.clone):
            conflicts = function(self.trunk, submission, tip, queued)
        return [(each.path, each.branch, each.is_queued, each.strategy) for each in conflicts]


@pytest.fixture
def idle_driver(sandbox):
    rules = KEEP_BOTH + format_regenerate_rule(f"touch {sandbox.path}/ran")
    yield PredictionFixture(sandbox, FILES, rules)
    assert not (sandbox.path / "ran").exists()


def test_a_prediction_has_conflicts_with_trunk_and_the_queue_and_their_rules(idle_driver):
    push_to_trunk(idle_driver, {"lock": "trunk\n"})
    submit_entries(idle_driver, "a")
    idle_driver.submit_branch("b", files={"code": "b\n"})
    files = {"lock": "new\n", "NEWS.md": format_changelog("new"), "code": "new\n"}

    assert idle_driver.list_conflicts(predict_conflicts, files) == [
        ("lock", None, False, "regenerate"),
        ("NEWS.md", "a", True, "keep-both"),
        ("code", "b", True, None),
    ]


def test_the_warning_has_neither_covered_paths_nor_the_branchs_own_stack(idle_driver):
    submit_entries(idle_driver, "a")
    idle_driver.submit_branch("parent", files={"code": "parent\n"})
    idle_driver.submit_branch("sibling", "parent", files={"sibling": ""})
    idle_driver.submit_branch("b", files={"code": "b\n"})
    files = {"NEWS.md": format_changelog("new"), "code": "new\n"}

    assert idle_driver.list_conflicts(find_queued_conflicts, files, "parent") == [
        ("code", "b", True, None)
    ]


def test_the_warning_runs_no_git_command_unless_uncovered_paths_overlap(idle_driver, monkeypatch):
    def find_without_commands(*arguments):
        monkeypatch.setattr(Git, "run_command", None)
        return find_queued_conflicts(*arguments)

    submit_entries(idle_driver, "a", "b")

    files = {"NEWS.md": format_changelog("new"), "code": ""}
    assert idle_driver.list_conflicts(find_without_commands, files) == []


# Pruned objects


@pytest.mark.parametrize("subcommand", ["merge-tree", "write-tree", "commit-tree", "update-ref"])
def test_a_candidate_survives_a_prune_before_any_command(sandbox, monkeypatch, subcommand):
    driver = DriverFixture(sandbox, FILES, KEEP_BOTH)
    submit_entries(driver, *"abc")
    run_command, has_merged, prune_count = Git.run_command, False, 0

    def prune_and_run(git, *args, **options):
        nonlocal has_merged, prune_count
        if subcommand in args and has_merged and not prune_count:
            prune_count += 1
            driver.repo.run_git("prune", "--expire=now")
        has_merged |= "merge-tree" in args
        return run_command(git, *args, **options)

    monkeypatch.setattr(Git, "run_command", prune_and_run)

    assert driver.run_driver() == dict.fromkeys("abc", "landed")
    assert (read_trunk_file(driver, "NEWS.md"), prune_count) == (format_changelog(*"abc"), 1)
