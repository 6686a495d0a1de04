"""Check that the forge would let a branch land, before `land` submits it."""

import shlex

from batten_invoke.config import ChecksConfig, Config
from batten_invoke.errors import InvalidRequestError
from batten_invoke.forge.check_status import validate_required_checks
from batten_invoke.forge.connection import connect_to_forge
from batten_invoke.forge.diagnostics import find_landing_blockers
from batten_invoke.forge.interface import Forge, PullRequest
from batten_invoke.forge.pull_requests import find_pull_request, find_submitted_sha, require_review
from batten_invoke.gate.runner import SubmissionError
from batten_invoke.git.trunk import Trunk
from batten_invoke.messages import format_count

_MAX_REFLOG_COMPARISONS = 20


def validate_pull_request(trunk: Trunk, policy: Config, branch: str, head: str) -> str | None:
    """Check that the forge lets `branch` land at `head`. Changes nothing on the forge.

    Return the branch's SHA on the remote, which landing may replace, or None if it has no pull
    request and needs none. Raises InvalidRequestError.
    """
    config = policy.checks or ChecksConfig()
    with connect_to_forge(trunk, config) as forge:
        validate_required_checks(forge.get_required_checks(config))
        return _BranchValidator(forge, branch, head).validate_branch()


class _BranchValidator:
    def __init__(self, forge: Forge, branch: str, head_sha: str) -> None:
        self._forge = forge
        self._trunk = forge.trunk
        self._branch = branch
        self._head_sha = head_sha
        self._remote_heads = forge.trunk.remote.list_heads()
        self._trunk_sha = forge.trunk.fetch_tip(self._remote_heads)
        self._remote_sha = self._remote_heads.get(branch)

    def validate_branch(self) -> str | None:
        forge, branch = self._forge, self._branch
        pull_request = find_pull_request(forge, branch)
        if pull_request is None and self._is_on_trunk(self._head_sha):
            return None
        if blockers := find_landing_blockers(forge, self._trunk_sha):
            raise _build_refusal("blocked-by-forge", *map(" ".join, blockers))
        self._require_signatures()
        uses_try_branch = forge.config.via == "try-branch"
        if pull_request is None and uses_try_branch and not forge.may_require_review():
            return None
        self._require_no_foreign_commits()
        if pull_request is None or self._remote_sha is None:
            raise _build_refusal(
                "pull-request-missing",
                f"{branch} needs an open pull request to land on {self._trunk.name}.",
                *([self._format_push_instruction()] if self._remote_sha != self._head_sha else []),
                forge.format_open_instruction(branch),
            )
        reviewed = self._remote_sha, find_submitted_sha(self._trunk, branch, self._remote_sha)
        if uses_try_branch and forge.may_require_review() and self._head_sha not in reviewed:
            raise _build_refusal(
                "head-not-pushed",
                f"{pull_request.url} lacks the head of {branch}, so nobody can have reviewed it.",
                self._format_push_instruction(),
            )
        try:
            for each in self._list_stack(pull_request):
                require_review(forge, each)
        except SubmissionError as error:
            raise _build_refusal("review-required", str(error), "Have it approved.") from None
        return self._remote_sha

    def _require_signatures(self) -> None:
        git, trunk_sha = self._trunk.git, self._trunk_sha
        # A rebase signs the commits that it creates. Without one, these land as they are.
        if self._forge.requires_signatures() and git.contains_commit(self._head_sha, trunk_sha):
            shas = git("rev-list", f"{trunk_sha}..{self._head_sha}").split()
            headers = [commit.partition(b"\n\n")[0] for commit in git.read_objects(shas).values()]
            if not all(b"\ngpgsig" in header for header in headers):
                raise _build_refusal(
                    "unsigned-commits",
                    f"{self._trunk.name} requires signed commits, and {self._branch} has unsigned "
                    f"ones.\nIn a worktree of {self._branch}, run: "
                    f"git rebase --force-rebase --gpg-sign {trunk_sha[:12]}",
                )

    def _require_no_foreign_commits(self) -> None:
        if self._remote_sha is None or self._remote_sha == self._head_sha:
            return
        branch, remote_name = self._branch, self._trunk.remote.name
        if foreign := self._list_foreign_commits(self._remote_sha):
            raise _build_refusal(
                "remote-branch-ahead",
                f"{branch} in {remote_name} has {format_count(len(foreign), 'commit')} that yours "
                f"lacks, up to {foreign[0][:7]}, which landing would overwrite.",
                f"In a worktree of {branch}, run: "
                f"git pull --rebase {shlex.join([remote_name, branch])}",
            )

    def _list_foreign_commits(self, remote_sha: str) -> list[str]:
        """Return the commits of `remote_sha` that the local branch has never contained.

        Like `git push --force-if-includes`, this consults the reflog.
        """
        git, branch = self._trunk.git, self._branch
        source = git.resolve_commit(find_submitted_sha(self._trunk, branch, remote_sha))
        source = source or remote_sha
        self._trunk.remote.fetch_commits(remote_sha)
        reflog = git.query_output("rev-list", "--walk-reflogs", f"refs/heads/{branch}", "--") or ""
        local_shas = list(dict.fromkeys([self._head_sha, *reflog.split()]))
        exclusions = "".join(f"^{sha}\n" for sha in [self._trunk_sha, *local_shas])
        foreign = git("rev-list", source, "--stdin", stdin=exclusions).split()
        for sha in local_shas[:_MAX_REFLOG_COMPARISONS]:
            if foreign:  # Another host may have rebased the author's own commits.
                unique = git("rev-list", "--cherry-pick", "--right-only", f"{sha}...{source}")
                foreign = [commit for commit in foreign if commit in unique]
        return foreign

    def _list_stack(self, pull_request: PullRequest) -> list[PullRequest]:
        """Return `pull_request` and the open ones that it is stacked on, which would land too."""
        stack = [pull_request]
        while (base := stack[-1].base.ref) != self._trunk.name:
            parent = find_pull_request(self._forge, base)
            if parent is None and self._has_landed(base):
                break
            if parent is None or parent in stack:
                raise _build_refusal(
                    "wrong-base",
                    f"{stack[-1].url} is a pull request into {base}, not {self._trunk.name}.",
                    f"Change its base, or land it with --to {shlex.quote(base)}",
                )
            stack.append(parent)
        return stack

    def _has_landed(self, branch: str) -> bool:
        sha = self._remote_heads.get(branch, self._trunk_sha)
        self._trunk.remote.fetch_commits(sha)
        # A release branch may add nothing to trunk either, but it never had a pull request.
        return self._is_on_trunk(sha) and any(self._forge.list_pull_requests([branch], "closed"))

    def _is_on_trunk(self, sha: str) -> bool:
        git = self._trunk.git
        merged_tree = git.query_output("merge-tree", "--write-tree", self._trunk_sha, sha)
        return merged_tree == git("rev-parse", f"{self._trunk_sha}^{{tree}}")

    def _format_push_instruction(self) -> str:
        lease = f"--force-with-lease={self._branch}:{self._remote_sha}"
        option = lease if self._remote_sha else "-u"
        return "Run: " + shlex.join(["git", "push", option, self._trunk.remote.name, self._branch])


def _build_refusal(code: str, *lines: str) -> InvalidRequestError:
    return InvalidRequestError("\n".join(lines), code=code, remediation="fix")
