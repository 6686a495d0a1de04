"""Which variables a gate receives, and which of their values are secrets."""

import pytest

from batten_invoke.isolation.environment import (
    capture_environment,
    find_secret_values,
    find_withheld_names,
    select_variables,
)
from tests.isolation.isolation_fixture import create_policy


@pytest.fixture
def capture_with(tmp_path, monkeypatch):
    def capture_variables(variables, pass_env, worktree=tmp_path):
        for name, value in variables.items():
            monkeypatch.setenv(name, value)
        return capture_environment(worktree, [create_policy(pass_env=pass_env)])

    return capture_variables


def test_only_default_and_passed_variables_are_captured(capture_with):
    variables = {"TOKEN": "t", "AWS_KEY": "k", "LC_TIME": "C", "BATTEN_FOCUS": "f", "GIT_DIR": "g"}

    environment = capture_with(variables, ("AWS_*", "BATTEN_*", "GIT_*"))

    assert environment.variables.keys() & variables.keys() == {"AWS_KEY", "LC_TIME"}
    assert select_variables(environment, [create_policy()]).keys() & variables.keys() == {"LC_TIME"}
    wider_policy = create_policy(pass_env=("TOKEN", "UNSET", "AWS_*", "GIT_DIR"))
    assert find_withheld_names(environment, [wider_policy]) == ["TOKEN"]


@pytest.mark.parametrize(
    ("name", "value", "expected"),
    [
        ("CI", "1", []),
        ("CI", "true", []),
        ("USE_AUTH", "False", []),
        ("WORKERS", "16", []),
        ("NODE_ENV", "test", []),
        ("AWS_KEY", "", []),
        ("AWS_KEY", "abc", ["abc"]),
        ("DB_PASSWORD", "test", ["test"]),
        ("LICENSE", "4711", ["4711"]),
        ("DB", "pg://me:p%40w@db/x", ["pg://me:p%40w@db/x", "me:p%40w", "p%40w", "p@w"]),
        ("DSN", "host=db password=xy", ["host=db password=xy", "xy"]),
        ("REMOTE", "ssh://git@db", ["ssh://git@db"]),
        ("PEM", "AAAAA\nBBBB\n}\n", ["AAAAA\nBBBB\n}", "AAAAA", "BBBB"]),
    ],
)
def test_a_passed_value_is_secret_unless_it_is_common(capture_with, name, value, expected):
    assert find_secret_values(capture_with({name: value}, (name,))) == expected


def test_a_default_variable_is_secret_if_it_may_have_credentials(capture_with):
    variables = {
        "OTHER": "withheld",
        "http_proxy": "http://open:3128",
        "https_proxy": "me:pw@closed:3128",
        "PIP_INDEX_URL": "https://index/t0k3n/simple",
    }

    secrets = find_secret_values(capture_with(variables, ()))

    assert secrets == ["https://index/t0k3n/simple", "me:pw@closed:3128", "me:pw", "pw"]


def test_the_content_of_an_untracked_file_that_a_variable_names_is_secret(sandbox, capture_with):
    repo = sandbox.create_project()
    repo.write_files({".env": "CI=1\nexport API_TOKEN='s3cret'\nSTRIPE=sk_live_42\n"})

    secrets = find_secret_values(capture_with({"FILE": ".env"}, ("FILE",), repo.path))

    assert {"s3cret", "sk_live_42"} <= set(secrets)
    assert "1" not in secrets
