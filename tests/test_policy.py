import pytest

from batten_invoke.clone import Clone
from batten_invoke.errors import InvalidRequestError
from batten_invoke.git.trunk import Trunk
from batten_invoke.policy import (
    find_applicable_config,
    get_release_retries,
    load_trunk_policy,
    resolve_trunk_sha,
)
from tests.sandbox import render_toml


def open_trunk(repository):
    return Trunk.from_clone(Clone.from_directory(repository.path))


def render_config(gate):
    return {"batten.toml": render_toml(land={"gate": gate})}


@pytest.mark.parametrize(
    ("is_on_trunk", "is_committed", "own_policy", "expected_gate"),
    [
        (True, False, False, "trunk"),
        (True, True, False, "trunk"),
        (True, False, True, "worktree"),
        (True, True, True, "branch"),
        (False, False, False, "worktree"),
        (False, True, False, "branch"),
    ],
)
def test_find_applicable_config(sandbox, is_on_trunk, is_committed, own_policy, expected_gate):
    repository = sandbox.create_project(render_config("trunk") if is_on_trunk else None)
    trunk_sha, branch_sha = repository.get_sha(), repository.commit_files(render_config("branch"))
    repository.write_files(render_config("worktree"))
    own_sha = branch_sha if is_committed else None
    config = find_applicable_config(
        open_trunk(repository), trunk_sha, own_sha=own_sha, own_policy=own_policy
    )
    assert config.land.gate == expected_gate


def test_a_missing_policy_is_an_error_only_where_one_is_required(sandbox):
    repository = sandbox.create_project()
    assert find_applicable_config(open_trunk(repository), repository.get_sha()) is None
    with pytest.raises(InvalidRequestError) as caught:
        load_trunk_policy(open_trunk(repository), repository.get_sha())
    assert caught.value.code == "no-policy"


def test_the_last_fetched_trunk_is_used_while_the_remote_is_unreachable(sandbox):
    repository = sandbox.create_project(land={"gate": "true"}, checkout={"release_retries": 7})
    sandbox.origin.path.rename(sandbox.make_unique_path("moved"))
    trunk, warnings = open_trunk(repository), []
    assert resolve_trunk_sha(trunk, warnings.append) == repository.get_sha()
    assert len(warnings) == 1
    assert get_release_retries(trunk.clone, "main") == 7
