"""A minimal runner for Gitea Actions, which speaks the runner protocol in its JSON encoding.

Gitea itself parses the workflows, creates the runs and posts the statuses. This runner evaluates a
job's `if:`, checks out the commit and executes the `run:` steps, except for the precondition.
"""

import base64
import os
import signal
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from datetime import UTC, datetime

import httpx
import yaml

from batten_invoke.guards.vendoring import PRECONDITION_PATH
from batten_invoke.guards.workflow_lint import is_always_false
from tests.sandbox import Repository

_SECONDS_PER_TIMEOUT_MINUTE = 5


@contextmanager
def start_actions_runner(forge, registration_token):
    """Run the jobs of the repository of `forge`, until exit."""
    base_url = f"{forge.server.url}/api/actions/runner.v1.RunnerService"
    with httpx.Client(base_url=base_url, trust_env=False, timeout=60) as client:
        runner = _ActionsRunner(forge, client, registration_token)
        with ThreadPoolExecutor() as pool:
            future = pool.submit(runner.process_tasks)
            try:
                yield
            finally:
                runner.stop.set()
        future.result()


class _ActionsRunner:
    def __init__(self, forge, client, registration_token):
        self.stop = threading.Event()
        self._forge = forge
        self._client = client
        self._checkout = Repository(forge.sandbox, forge.sandbox.make_unique_path("ci"))
        forge.repo.run_git("init", "-q", self._checkout.path)
        request = {"name": "test", "token": registration_token, "labels": ["ubuntu-latest"]}
        runner = self._call_service("Register", **request)["runner"]
        client.headers.update({"x-runner-uuid": runner["uuid"], "x-runner-token": runner["token"]})

    def process_tasks(self):
        pending, version = [], "0"
        while not self.stop.wait(0.2):
            response = self._call_service("FetchTask", tasksVersion=version)
            version = "0" if "task" in response else response.get("tasksVersion", "0")
            if task := response.get("task"):
                (job,) = yaml.safe_load(base64.b64decode(task["workflowPayload"]))["jobs"].values()
                event = task["context"]["event"]
                pull_request = event.get("pull_request") or {}
                context = {
                    "github.event_name": task["context"]["event_name"],
                    "github.event.pull_request.draft": pull_request.get("draft"),
                }
                if is_always_false(str(job.get("if", "true")), context):
                    self._finish_task(task, "RESULT_SKIPPED", "")
                else:
                    sha = pull_request["head"]["sha"] if pull_request else event["after"]
                    self._forge.tested_shas.append(sha)
                    pending.append((task, job, sha))
            while pending and not self._forge.is_ci_paused:
                task, job, sha = pending.pop(0)
                self._finish_task(task, *self._execute_job(job, sha))

    def _execute_job(self, job, sha):
        """Return the result and the log of `job` on `sha`."""
        commands = [step.get("run", "") for step in job["steps"]]
        script = [
            f'git fetch -q "$1" {sha}',
            f"git checkout -qf {sha}",
            *(command for command in commands if PRECONDITION_PATH not in command),
        ]
        with subprocess.Popen(
            ["sh", "-ec", "\n".join(script), "sh", self._forge.clone_url],
            cwd=self._checkout.path,
            env={"PATH": os.environ["PATH"], "GIT_CONFIG_NOSYSTEM": "1"},
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            start_new_session=True,
        ) as process:
            timeout = int(job.get("timeout-minutes", 360)) * _SECONDS_PER_TIMEOUT_MINUTE
            try:
                log, _ = process.communicate(timeout=timeout)
            except subprocess.TimeoutExpired:
                os.killpg(process.pid, signal.SIGKILL)
                return "RESULT_FAILURE", "context deadline exceeded"
        if process.returncode == 0:
            self._forge.passed_shas.add(sha)
        return "RESULT_FAILURE" if process.returncode else "RESULT_SUCCESS", log

    def _finish_task(self, task, result, log):
        now = datetime.now(UTC).isoformat()
        rows = [{"time": now, "content": line} for line in ["Job started", *log.splitlines()]]
        self._call_service("UpdateLog", taskId=task["id"], rows=rows, noMore=True)
        state = {"id": task["id"], "result": result, "stoppedAt": now}
        self._call_service("UpdateTask", state=state)

    def _call_service(self, method, **body):
        response = self._client.post(f"/{method}", json=body)
        assert response.is_success, response.text
        return response.json()
