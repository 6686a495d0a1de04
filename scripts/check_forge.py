"""Test batten-invoke's assumptions about a forge, by landing changes in a scratch repository.

Usage: python scripts/check_forge.py URL [--forge gitea]

The repository needs a default branch with at most a README, a licence and a .gitignore, and CI
runners with the label ubuntu-latest. The script commits to that branch and opens pull requests.
To test rules too, run it once, add them, and run it again.

Exits 0 if every assumption held, 1 if one failed, and 2 if it could not start.
"""

import argparse
import json
import re
import secrets
import subprocess
import sys
import tempfile
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from threading import Event
from typing import Any, Literal

from batten_invoke.clone import Clone
from batten_invoke.config import CONFIG_FILENAME, ChecksConfig
from batten_invoke.errors import BattenError, InvalidRequestError
from batten_invoke.forge.connection import connect_to_forge
from batten_invoke.forge.diagnostics import diagnose_forge
from batten_invoke.forge.interface import Forge, PullRequest
from batten_invoke.forge.transport import schedule_polls
from batten_invoke.git.cli import Git
from batten_invoke.git.trunk import Trunk
from batten_invoke.guards.vendoring import (
    PRECONDITION_PATH,
    WORKFLOW_PATH,
    render_precondition,
    render_sample_workflow,
)
from batten_invoke.lease.wire_format import TRY_PREFIX
from batten_invoke.messages import escape_control_characters, print_message

FAILURE_MESSAGE = "FAILED: a bad file exists"
CI_COMMAND = (
    f"if ls bad-* 2>/dev/null; then echo '{FAILURE_MESSAGE}'; exit 1; fi; "
    "if ls hang-* 2>/dev/null; then sleep 600; fi"
)
SCRATCH_FILE = re.compile(r"(README|LICEN[CS]E)[^/]*|\.gitignore|good-[0-9a-f]{8}")


@dataclass(frozen=True)
class Proposal:
    worktree: Path
    pull_request_number: int


class ForgeCheck:
    def __init__(self, forge: Forge, directory: Path) -> None:
        self.has_failed = False
        self._forge = forge
        self._trunk = forge.trunk
        self._directory = directory

    def install_workflow(self) -> None:
        """Commit the config and the workflow to trunk, unless an earlier run has."""
        git, name = self._trunk.git, self._trunk.name
        paths = set(git("ls-tree", "-r", "--name-only", "HEAD").splitlines())
        workflow = render_sample_workflow(CI_COMMAND)[WORKFLOW_PATH]
        workflow = workflow.replace("    runs-on:", "    timeout-minutes: 1\n    runs-on:")
        if WORKFLOW_PATH in paths and git("show", f"HEAD:{WORKFLOW_PATH}") == workflow.rstrip():
            paths -= {WORKFLOW_PATH, PRECONDITION_PATH, CONFIG_FILENAME}
        if other_paths := sorted(path for path in paths if not SCRATCH_FILE.fullmatch(path)):
            raise InvalidRequestError(
                f"{name} contains {other_paths[0]}, so this is no scratch repository. "
                "Create an empty one with only a README."
            )
        if not (git.directory / WORKFLOW_PATH).exists():
            files = {WORKFLOW_PATH: workflow, CONFIG_FILENAME: self._render_config("pull-request")}
            commit_files(git, files | render_precondition())
            git("push", "origin", name)

    def check_mode(self, via: Literal["pull-request", "try-branch"]) -> None:
        print(f'checks.via = "{via}"')
        if not self._select_mode(via):
            return
        diagnostics = diagnose_forge(self._trunk, self._forge.config._replace(via=via))
        problems = " ".join(f"{each.problem} {each.remediation}" for each in diagnostics)
        self._report_assumption("the rules and the token allow landing", not diagnostics, problems)
        self._check_passing_changes()
        self._check_failing_changes()
        if via == "try-branch":
            remote = self._trunk.remote
            self._report_eventual_assumption(
                "try branches can be deleted",
                lambda: not any(name.startswith(TRY_PREFIX) for name in remote.list_heads()),
            )

    def _select_mode(self, via: str) -> bool:
        policy = self._trunk.read_policy(self._trunk.fetch_tip())
        if policy and policy.checks and policy.checks.via == via:
            return True
        proposal = self._propose_change("config", {CONFIG_FILENAME: self._render_config(via)})
        return bool(self._expect_status("a change of mode lands", proposal, 0))

    def _check_passing_changes(self) -> None:
        first, second = self._propose_change("good"), self._propose_change("good")
        if not self._expect_status("a passing change lands", first, 0):
            return
        if self._expect_status("a change that needs a rebase lands", second, 0):
            self._report_eventual_assumption(
                "both pull requests show as merged",
                lambda: all(self._read_pull_request(each)["merged"] for each in (first, second)),
            )

    def _check_failing_changes(self) -> None:
        failing = self._propose_change("bad")
        if outcome := self._expect_status("a failing change is blamed", failing, 1):
            has_log = FAILURE_MESSAGE in str(outcome["tail"])
            self._report_assumption("the failed job's log is readable", has_log, outcome["log"])
            self._report_eventual_assumption(
                "its pull request is a draft", lambda: self._read_pull_request(failing)["draft"]
            )
        hanging = self._propose_change("hang")
        self._expect_status("a change whose job times out is blamed", hanging, 1)
        for proposal in (failing, hanging):
            self._forge.update_pull_request(proposal.pull_request_number, state="closed")

    def _propose_change(self, kind: str, files: dict[str, str] | None = None) -> Proposal:
        """Open a draft that writes `files`, by default one file whose name starts with `kind`."""
        branch = f"{kind}-{secrets.token_hex(4)}"
        worktree = self._directory / branch
        self._trunk.git("worktree", "add", "-b", branch, str(worktree), self._trunk.fetch_tip())
        commit_files(Git(worktree), files or {branch: ""})
        self._trunk.git("push", "origin", branch)
        body = {"head": branch, "base": self._trunk.name, "title": f"WIP: {branch}", "draft": True}
        return Proposal(worktree, self._forge.api.post_query(PullRequest, "/pulls", body).number)

    def _expect_status(
        self, assumption: str, proposal: Proposal, expected_status: int
    ) -> dict[str, Any] | None:
        """Land `proposal`. Return its outcome if `land` exits with `expected_status`."""
        argv = [sys.executable, "-m", "batten_invoke", "land", "--json"]
        result = subprocess.run(argv, cwd=proposal.worktree, capture_output=True, text=True)
        has_held = result.returncode == expected_status
        self._report_assumption(assumption, has_held, f"exit {result.returncode}: {result.stderr}")
        return json.loads(result.stdout) if has_held else None

    def _read_pull_request(self, proposal: Proposal) -> dict[str, Any]:
        return self._forge.api.get_object(dict, f"/pulls/{proposal.pull_request_number}")

    def _report_eventual_assumption(self, assumption: str, condition: Callable[[], bool]) -> None:
        has_held = any(condition() for _ in schedule_polls(Event(), 60))
        self._report_assumption(assumption, has_held, "It was still false after 60 s.")

    def _report_assumption(self, assumption: str, has_held: bool, details: str) -> None:
        print(f"  {'held  ' if has_held else 'FAILED'}  {assumption}", flush=True)
        if not has_held:
            self.has_failed = True
            print(escape_control_characters(str(details).strip()), flush=True)

    def _render_config(self, via: str) -> str:
        config = self._forge.config
        return (
            f'[land]\ngate = "true"\nretries = 0\n\n[checks]\nforge = "{config.forge}"\n'
            f'required = ["gate"]\nvia = "{via}"\npatience = {config.patience}\n'
        )


def commit_files(git: Git, files: dict[str, str]) -> None:
    for name, text in files.items():
        (git.directory / name).parent.mkdir(parents=True, exist_ok=True)
        (git.directory / name).write_text(text)
    git("add", "--", *files)
    git("commit", "-m", f"Write {', '.join(files)}")


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("url", help="the scratch repository's clone URL")
    parser.add_argument("--forge", choices=["github", "gitea"], default="github")
    parser.add_argument("--patience", type=float, default=120, help="the value of checks.patience")
    arguments = parser.parse_args()
    config = ChecksConfig(arguments.forge, required=("gate",), patience=arguments.patience)
    try:
        with ExitStack() as stack:
            temporary = tempfile.TemporaryDirectory(ignore_cleanup_errors=True)
            directory = Path(stack.enter_context(temporary))
            Git(directory)("clone", "--", arguments.url, "clone")
            trunk = Trunk.from_clone(Clone.from_directory(directory / "clone"))
            forge = stack.enter_context(connect_to_forge(trunk, config))
            check = ForgeCheck(forge, directory)
            check.install_workflow()
            check.check_mode("pull-request")
            check.check_mode("try-branch")
    except BattenError as error:
        print_message(str(error))
        return 2
    return int(check.has_failed)


if __name__ == "__main__":
    sys.exit(main())
