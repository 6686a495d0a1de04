import pytest

from tests.lease.lease_fixture import LEASE_BRANCH, Host, write_foreign_lease


@pytest.fixture
def old_clone(sandbox):
    """A clone with trunk = "main", whose remote also has a branch develop."""
    repository = sandbox.create_project(land={"gate": "true", "trunk": "main"})
    repository.run_git("push", "-q", "origin", "main:develop")
    return repository


def change_default_branch(sandbox):
    """Make develop the remote's default branch, and return a clone made after that."""
    sandbox.origin.run_git("symbolic-ref", "HEAD", "refs/heads/develop")
    return sandbox.create_clone()


def list_lease_branches(sandbox):
    pattern = f"refs/heads/{LEASE_BRANCH}*"
    return sandbox.origin.run_git("for-each-ref", "--format=%(refname:short)", pattern).split()


def test_a_reader_gets_the_lease_that_it_listed_without_using_fetch_head(sandbox, host):
    write_foreign_lease(sandbox.origin, branch="a/old")
    heads = host.fetch_heads()
    write_foreign_lease(sandbox.origin, branch="a/new")
    assert host.read_status(heads).branch == "a/old"
    assert not (host.repository.path / ".git/FETCH_HEAD").exists()


def test_a_held_lease_survives_a_change_of_default_branch(sandbox, old_clone):
    old_host = Host(old_clone)
    lease = old_host.expect_acquired()
    new_clone = change_default_branch(sandbox)
    new_host = Host(new_clone)
    assert new_host.expect_waiting().holder == old_host.name
    Host(new_clone, trunk_name="develop").expect_acquired()
    lease.release()
    new_host.expect_acquired()
    assert old_host.expect_waiting().holder == new_host.name
    assert list_lease_branches(sandbox) == [LEASE_BRANCH, f"{LEASE_BRANCH}-develop"]


@pytest.mark.parametrize("is_old_first", [True, False])
def test_clones_with_different_cached_defaults_race_for_one_ref(sandbox, old_clone, is_old_first):
    hosts = [Host(change_default_branch(sandbox)), Host(old_clone)]
    winner, loser = reversed(hosts) if is_old_first else hosts
    stale_heads = loser.fetch_heads()
    winner.expect_acquired()
    assert loser.expect_waiting(heads=stale_heads).holder == winner.name
    assert list_lease_branches(sandbox) == [f"{LEASE_BRANCH}-main"]


@pytest.mark.parametrize("suffix", ["", "-main"])
def test_a_lease_that_names_no_trunk_is_honoured_on_either_ref(sandbox, old_clone, suffix):
    for each in ("", "-main"):
        write_foreign_lease(sandbox.origin, "land-lock\nholder: a\nexpires: 0\n", suffix=each)
    write_foreign_lease(sandbox.origin, suffix=suffix)
    for repository in (old_clone, change_default_branch(sandbox)):
        assert Host(repository).expect_waiting().holder == "elsewhere-1234"


def test_the_default_branch_gets_the_unsuffixed_ref_even_if_another_is_trunk(sandbox):
    repository = sandbox.create_project(land={"gate": "true", "trunk": "stable"})
    repository.run_git("push", "-q", "origin", "main:stable")
    Host(repository).expect_acquired()
    assert list_lease_branches(sandbox) == [f"{LEASE_BRANCH}-stable"]
    Host(repository, trunk_name="main").expect_acquired()
    assert list_lease_branches(sandbox) == [LEASE_BRANCH, f"{LEASE_BRANCH}-stable"]


def test_only_the_first_acquisition_asks_for_the_default_branch(sandbox, host):
    host.expect_acquired().release()
    heads, log = host.fetch_heads(), sandbox.make_unique_path("connections")
    command = f"echo >> '{log}'; git-upload-pack"
    host.repository.run_git("config", "remote.origin.uploadpack", command)
    Host(host.repository).expect_acquired(heads=heads)
    assert not log.exists()
    host.fetch_heads()
    assert log.exists()


@pytest.mark.slow
def test_a_freeze_stops_a_clone_made_after_the_default_branch_changed(sandbox, old_clone):
    old_clone.run_inv("lock", "acquire")
    new_clone = change_default_branch(sandbox)
    new_clone.run_inv("lock", "acquire", status=1)
    new_clone.run_inv("lock", "authorises", "a/b", status=3)
