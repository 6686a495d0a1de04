"""A real Gitea on loopback, whose Actions run the sample workflow that `inv init` writes."""

import os
import pwd
import shutil
import socket
import subprocess
import tempfile
import uuid
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import httpx
import pytest

from batten_invoke.guards.vendoring import render_sample_workflow
from tests.forge.actions_runner import start_actions_runner
from tests.forge.forge_fixture import BAD_FILE_MESSAGE, ForgeFixture, PullRequestState
from tests.sandbox import find_ram_disk, wait_until
from tests.tools import require_tool

_CONFIG = """
RUN_USER = {user}
[server]
HTTP_ADDR = 127.0.0.1
HTTP_PORT = {port}
ROOT_URL = http://127.0.0.1:{port}/
DISABLE_SSH = true
OFFLINE_MODE = true
[database]
DB_TYPE = sqlite3
SQLITE_JOURNAL_MODE = WAL
SQLITE_TIMEOUT = 20000
[security]
INSTALL_LOCK = true
DISABLE_WEBHOOKS = true
[api]
MAX_RESPONSE_ITEMS = 20
[queue]
TYPE = channel
[cron]
ENABLED = false
[cron.update_checker]
ENABLED = false
[actions]
ENABLED = true
DEFAULT_ACTIONS_URL = self
[picture]
DISABLE_GRAVATAR = true
[log]
LEVEL = Warn
"""
CI_COMMAND = f"if ls bad* 2>/dev/null; then echo '{BAD_FILE_MESSAGE}'; exit 1; fi"

long_test = pytest.mark.skipif(
    not os.environ.get("GITEA_LONG_TESTS"), reason="takes a minute of CPU: set GITEA_LONG_TESTS=1"
)


@dataclass(frozen=True)
class GiteaServer:
    url: str
    home: Path
    tokens: dict  # By user. `owner` administers the repositories, and `lander` can only write.


@contextmanager
def start_gitea():
    program = require_tool("bin/gitea")
    # Gitea refuses to run as root, and no other user can enter pytest's directories.
    user = pwd.getpwnam("nobody") if os.getuid() == 0 else pwd.getpwuid(os.getuid())
    with tempfile.TemporaryDirectory(prefix="gitea-", dir=find_ram_disk() or "/tmp") as name:
        home = Path(name)
        with socket.create_server(("127.0.0.1", 0)) as reserved:
            port = reserved.getsockname()[1]
        shutil.copy(program, home / "gitea")
        (home / "app.ini").write_text(_CONFIG.format(user=user.pw_name, port=port))
        for path in (home, home / "app.ini"):
            os.chown(path, user.pw_uid, -1)
        gitea = [home / "gitea", "--work-path", home, "--config", home / "app.ini"]
        env = {"HOME": name, "USER": user.pw_name, "PATH": os.environ["PATH"]}
        env["GOGC"] = "800"  # Each hook starts Gitea anew, and would spend that time collecting.
        options = {"cwd": home, "env": env, "user": user.pw_uid, "text": True}
        subprocess.check_output([*gitea, "migrate"], **options)
        tokens = {}
        for login in ("owner", "lander"):
            arguments = ["admin", "user", "create", "--username", login, "--random-password"]
            arguments += ["--email", f"{login}@example.invalid", "--must-change-password=false"]
            output = subprocess.check_output([*gitea, *arguments, "--access-token"], **options)
            tokens[login] = output.partition("successfully created... ")[2].split()[0]
        with subprocess.Popen([*gitea, "web"], stdout=subprocess.DEVNULL, **options) as process:
            try:
                url = f"http://127.0.0.1:{port}"
                wait_until(lambda: _is_serving(url), "Gitea to start")
                yield GiteaServer(url, home, tokens)
            finally:
                process.kill()


def _is_serving(url):
    with suppress(httpx.TransportError):
        return httpx.get(f"{url}/api/v1/version", trust_env=False).is_success


class GiteaFixture(ForgeFixture):
    kind = "gitea"
    token_variable = "GITEA_TOKEN"
    start_timeout = 120

    def __init__(self, sandbox, server):
        super().__init__(sandbox)
        self.server = server
        self.initial_files = render_sample_workflow(CI_COMMAND)
        self.passed_shas = set()
        self.name = f"widgets-{uuid.uuid4().hex[:8]}"
        site = server.url.replace("://", f"://lander:{server.tokens['lander']}@")
        self.clone_url = f"{site}/owner/{self.name}.git"
        self.directory = server.home / f"data/gitea-repositories/owner/{self.name}.git"
        self.resources = ExitStack()
        self._client = self.resources.enter_context(
            httpx.Client(base_url=f"{server.url}/api/v1", trust_env=False, timeout=60)
        )

    def call_api(self, method, path, body=None, user="owner"):
        path = path if path == "/user/repos" else f"/repos/owner/{self.name}{path}"
        headers = {"Authorization": f"token {self.server.tokens[user]}"}
        response = self._client.request(method, path, json=body, headers=headers)
        assert response.is_success, response.text
        return response.json() if response.content else None

    def host_repository(self, repo):
        self.call_api("POST", "/user/repos", {"name": self.name, "private": True})
        # This hook starts Gitea once for each pushed ref, and only guards refs/pull/.
        (self.directory / "hooks/update").unlink()
        self.call_api("PUT", "/collaborators/lander", {"permission": "write"})
        self.update_settings(allow_manual_merge=True)
        repo.run_git("remote", "set-url", "origin", self.clone_url)
        repo.run_git("push", "-q", "origin", "main")
        rule = {"rule_name": "main", "enable_push": True, "enable_status_check": True}
        rule["status_check_contexts"] = ["gate / gate (*)"]
        self.call_api("POST", "/branch_protections", rule)
        token = self.call_api("POST", "/actions/runners/registration-token")["token"]
        self.resources.enter_context(start_actions_runner(self, token))
        wait_until(lambda: not self.call_api("GET", "")["empty"], "Gitea to process the push")

    def update_settings(self, **settings):
        self.call_api("PATCH", "", {"has_pull_requests": True, **settings})

    def update_protection(self, **rule):
        self.call_api("PATCH", "/branch_protections/main", rule)

    def open_pull_request(self, branch, base="main", is_draft=True):
        body = {"head": branch, "base": base, "title": "WIP: " * is_draft + f"Land {branch}"}
        return self.call_api("POST", "/pulls", body, "lander")["number"]

    def get_pull_request(self, number):
        response = self.call_api("GET", f"/pulls/{number}")
        state = "draft" if response["draft"] else "ready"
        if response["state"] != "open":
            state = "merged" if response["merged"] else "closed"
        return PullRequestState(state, response["head"]["sha"], response["base"]["ref"])

    def close_pull_request(self, number):
        self.call_api("PATCH", f"/pulls/{number}", {"state": "closed"})

    def require_review(self, dismiss_stale=False):
        self.update_protection(
            required_approvals=1,
            block_on_rejected_reviews=True,
            dismiss_stale_approvals=dismiss_stale,
        )

    def submit_review(self, number, approve=True):
        body = {"event": "APPROVED" if approve else "REQUEST_CHANGES", "body": "Reviewed."}
        self.call_api("POST", f"/pulls/{number}/reviews", body)

    def is_approved(self, number):
        reviews = self.call_api("GET", f"/pulls/{number}/reviews")
        return any(r["state"] == "APPROVED" and not (r["dismissed"] or r["stale"]) for r in reviews)

    def report_check(self, sha, name, conclusion, **fields):
        status = {"context": f"gate / {name} (push)", "state": conclusion or "pending", **fields}
        self.call_api("POST", f"/statuses/{sha}", status)
