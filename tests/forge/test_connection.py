"""These tests only resolve addresses, and make no request."""

import os

import pytest

from batten_invoke.config import ChecksConfig
from batten_invoke.errors import InvalidRequestError
from batten_invoke.forge.connection import resolve_address
from tests.sandbox import write_script

GITHUB_REMOTE = "git@github.com:acme/widgets.git"


@pytest.fixture(autouse=True)
def fake_gh(tmp_path, monkeypatch):
    write_script(tmp_path / "bin/gh", 'echo "from gh $*"')
    monkeypatch.setenv("PATH", f"{tmp_path / 'bin'}{os.pathsep}{os.environ['PATH']}")


@pytest.mark.parametrize(
    ("url", "forge", "api"),
    [
        (GITHUB_REMOTE, "github", "https://api.github.com"),
        ("https://me:secret@GitHub.com/acme/widgets/", "github", "https://api.github.com"),
        ("ssh://git@ssh.github.com:443/acme/widgets.git", "github", "https://api.github.com"),
        ("acme@acme.ghe.com:acme/widgets.git", "github", "https://api.acme.ghe.com"),
        ("ssh://git@git.example:2222/acme/widgets", "github", "https://git.example/api/v3"),
        ("git.example:acme/widgets.git", "gitea", "https://git.example/api/v1"),
        ("http://t@git.example:81/sub/acme/widgets", "gitea", "http://git.example:81/sub/api/v1"),
    ],
)
def test_the_api_is_derived_from_the_remote_and_gets_the_token(url, forge, api, monkeypatch):
    monkeypatch.setenv("GH_TOKEN", "for-github")
    monkeypatch.setenv("GITEA_TOKEN", "for-gitea")

    address = resolve_address(url, ChecksConfig(forge))

    assert (address.api_url, address.owner, address.repository) == (api, "acme", "widgets")
    assert address.token == f"for-{forge}"
    assert "for-" not in repr(address)


def test_the_token_variables_take_precedence_over_gh(monkeypatch):
    assert (
        resolve_address(GITHUB_REMOTE, ChecksConfig()).token
        == "from gh auth token --hostname github.com"
    )
    monkeypatch.setenv("GITHUB_TOKEN", "second")
    assert resolve_address(GITHUB_REMOTE, ChecksConfig()).token == "second"
    monkeypatch.setenv("GH_TOKEN", " first\n")
    assert resolve_address(GITHUB_REMOTE, ChecksConfig()).token == "first"


def test_githubs_token_is_never_sent_to_gitea(monkeypatch):
    monkeypatch.setenv("GH_TOKEN", "secret")
    assert resolve_address("https://git.example/acme/widgets", ChecksConfig("gitea")).token is None


@pytest.mark.parametrize(
    ("url", "api"),
    [
        (GITHUB_REMOTE, "https://elsewhere.example"),
        (GITHUB_REMOTE, "https://api.github.com.elsewhere.example"),
        (GITHUB_REMOTE, "http://api.github.com"),
        ("https://git.example/acme/widgets", "http://git.example/api/v3"),
        ("/srv/acme/widgets.git", "https://git.example/api/v3"),
    ],
)
def test_an_api_on_another_host_gets_no_token(url, api, monkeypatch):
    monkeypatch.setenv("GH_TOKEN", "secret")

    address = resolve_address(url, ChecksConfig(api=api))

    assert address.token is None
    assert "export GH_HOST=" in address.token_remediation


@pytest.mark.parametrize(
    ("url", "api"),
    [
        ("git@work-alias:acme/widgets", "https://api.github.com"),
        (GITHUB_REMOTE, "http://proxy.example:8080"),
        ("https://git.example/acme/widgets", "http://git.example/api/v3"),
    ],
)
def test_the_suggested_export_makes_the_api_trusted(url, api, monkeypatch):
    monkeypatch.setenv("GH_TOKEN", "secret")
    variable, value = (
        resolve_address(url, ChecksConfig(api=api)).token_remediation.rpartition(" ")[2].split("=")
    )
    monkeypatch.setenv(variable, value)

    assert resolve_address(url, ChecksConfig(api=api)).token == "secret"


@pytest.mark.parametrize(
    ("url", "api", "expected_message"),
    [
        ("/srv/acme/widgets.git", None, "needs checks.api"),
        ("https://me:secret@git.example/widgets", None, "OWNER/NAME"),
        (GITHUB_REMOTE, "api.github.com", "must be an https:// URL"),
        (GITHUB_REMOTE, "https://me:secret@api.github.com", "no user or password"),
        (GITHUB_REMOTE, "https://git.example:port", "not a valid URL"),
        (GITHUB_REMOTE, "https://git.example/?token=secret", "must be an https:// URL"),
    ],
)
def test_an_invalid_address_is_rejected_without_its_secret(url, api, expected_message):
    with pytest.raises(InvalidRequestError, match=expected_message) as error:
        resolve_address(url, ChecksConfig(api=api))
    assert "secret" not in str(error.value)


def test_a_token_with_invalid_characters_is_rejected_without_being_shown(monkeypatch):
    monkeypatch.setenv("GH_TOKEN", "secret\nmore")
    with pytest.raises(InvalidRequestError, match="GH_TOKEN contains characters") as error:
        resolve_address(GITHUB_REMOTE, ChecksConfig())
    assert "secret" not in str(error.value)
