import pytest

from tests.forge import github_schemas
from tests.forge.gitea_fixture import GiteaFixture, start_gitea
from tests.forge.github_stand_in import TOKEN, GitHubStandIn
from tests.forge.http_server import serve_http


@pytest.fixture
def github(sandbox, monkeypatch):
    github_schemas.load_rest_schema(), github_schemas.load_graphql_schema()
    monkeypatch.setenv("GH_TOKEN", TOKEN)
    forge = GitHubStandIn(sandbox)
    with serve_http(forge.handle_request) as forge.url:
        yield forge
        sandbox.kill_processes()


@pytest.fixture(scope="session")
def gitea_server():
    with start_gitea() as server:
        yield server


@pytest.fixture
def gitea(gitea_server, sandbox, monkeypatch):
    monkeypatch.setenv("GITEA_TOKEN", gitea_server.tokens["lander"])
    forge = GiteaFixture(sandbox, gitea_server)
    with forge.resources:
        yield forge
        sandbox.kill_processes()


@pytest.fixture(params=["github", "gitea"])
def forge(request):
    return request.getfixturevalue(request.param)
