import pytest

from batten_invoke.clone import Clone
from batten_invoke.errors import InvalidRequestError
from batten_invoke.git.trunk import Trunk
from tests.sandbox import render_toml


def resolve_trunk(repository, name=None):
    """Return (remote, name, is_default), after checking that offline resolution agrees."""
    clone = Clone.from_directory(repository.path)
    online, offline = (
        (trunk.remote.name, trunk.name, trunk.is_default)
        for trunk in (Trunk.from_clone(clone, name), Trunk.from_clone_offline(clone, name))
    )
    assert online == offline
    return online


def test_an_explicit_name_overrides_the_config_which_overrides_the_default_branch(sandbox):
    repository = sandbox.create_project(trunk="unusual")
    assert resolve_trunk(repository) == ("origin", "unusual", True)
    repository.write_files({"batten.toml": render_toml(land={"trunk": "stable"})})
    assert resolve_trunk(repository) == ("origin", "stable", True)
    assert resolve_trunk(repository, "unusual") == ("origin", "unusual", False)


def test_without_a_remote_a_branch_with_a_common_name_is_trunk(sandbox):
    repository = sandbox.create_project(remote=False, trunk="master")
    assert resolve_trunk(repository.add_worktree("feature"))[1:] == ("master", True)


def test_of_several_remotes_without_origin_only_trunks_upstream_is_selected(sandbox):
    repository = sandbox.create_project()
    repository.run_git("remote", "rename", "origin", "work")
    repository.run_git("remote", "add", "fork", sandbox.make_unique_path("fork"))
    assert resolve_trunk(repository) == ("work", "main", True)
    repository.run_git("branch", "--unset-upstream")
    with pytest.raises(InvalidRequestError) as caught:
        resolve_trunk(repository)
    assert caught.value.code == "unknown-remote"
