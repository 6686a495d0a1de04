"""Tracing a branch's commits to the rebased or squashed copies that landed."""

import os
import re
from collections.abc import Iterable, Sequence
from contextlib import suppress
from fnmatch import fnmatchcase

from batten_invoke.git.commit_graph import read_commit_graph
from batten_invoke.git.commits import Commit, CommitStore
from batten_invoke.git.remote import is_sha
from batten_invoke.git.trunk import Trunk

MAX_REWRITTEN_COMMITS = 20_000


class RewrittenCommitMap:
    """Maps each landed commit to the last commit of its submission on trunk, so none lands twice.

    Each entry is a symbolic link, which is created atomically.
    """

    def __init__(self, trunk: Trunk) -> None:
        self._directory = trunk.state_directory / "landed"

    def record_rewrite(self, commits: Iterable[str], landed_sha: str) -> None:
        """Record that `commits` are included in `landed_sha`, which is on trunk."""
        self._directory.mkdir(parents=True, exist_ok=True)
        for sha in commits:
            if is_sha(sha) and is_sha(landed_sha) and self.find_landed_sha(sha) != landed_sha:
                (self._directory / sha).unlink(missing_ok=True)
                (self._directory / sha).symlink_to(landed_sha)

    def find_landed_sha(self, sha: str) -> str | None:
        """Return the commit on trunk that was recorded as including `sha`, if any."""
        with suppress(OSError):
            return os.readlink(self._directory / sha)
        return None

    def prune_entries(self) -> None:
        """Delete the oldest entries if there are more than MAX_REWRITTEN_COMMITS."""
        with suppress(FileNotFoundError):
            links = list(os.scandir(self._directory))
            if len(links) > MAX_REWRITTEN_COMMITS:
                links.sort(key=lambda link: link.stat(follow_symlinks=False).st_mtime)
                for link in links[: len(links) - MAX_REWRITTEN_COMMITS * 3 // 4]:
                    os.unlink(link)


def copy_notes(trunk: Trunk, head: str, fork_sha: str | None, landed_sha: str) -> None:
    """Copy the git notes of `fork_sha..head` to the commits that landed, ending at `landed_sha`.

    This follows notes.rewriteRef, as `git rebase` does. A commit that has a note already is
    skipped, so a second call changes nothing. Raises GitError.
    """
    git = trunk.git
    if head == landed_sha or fork_sha is None:
        return
    patterns = os.environ.get("GIT_NOTES_REWRITE_REF", "").replace(":", " ")
    patterns = patterns or git.query_output("config", "--get-all", "notes.rewriteRef") or ""
    if not patterns:
        return
    trunk.remote.fetch_commits(landed_sha)
    originals = list(read_commit_graph(trunk, head, fork_sha))
    copies = find_copies(trunk, CommitStore(trunk.clone), originals, landed_sha)
    for ref in git("for-each-ref", "--format=%(refname)", "refs/notes/").split():
        if any(fnmatchcase(ref, pattern) for pattern in patterns.split()):
            annotated = set(git("notes", f"--ref={ref}", "list").split()[1::2])
            if pairs := "".join(
                f"{original} {copy}\n"
                for original, copy in copies.items()
                if original in annotated and copy not in annotated
            ):
                env = {"GIT_NOTES_REWRITE_REF": ref}
                git("notes", "copy", "--for-rewrite=rebase", stdin=pairs, env=env)


def find_copies(
    trunk: Trunk, commits: CommitStore, originals: Sequence[str], landed_sha: str
) -> dict[str, str]:
    """Map `originals`, oldest first, to their rebased or squashed copies, ending at `landed_sha`.

    A rebase preserves the author date and message. A squash preserves the first author date.
    """
    if not originals:
        return {}
    shas = trunk.git("rev-list", "--first-parent", f"-{len(originals)}", landed_sha, "--").split()
    copies = {}
    candidates = commits.read_commits(shas[::-1])
    for original in reversed(commits.read_commits(originals)):
        if candidates and _is_copy(candidates[-1], original):
            copies[original.sha] = candidates.pop().sha
    if landed_sha in copies.values():
        return dict(reversed(copies.items()))
    squashed = commits[landed_sha]
    dates = [commits[sha].author_date for sha in originals]
    if squashed.author_date not in dates:
        return {}
    return dict.fromkeys(originals[dates.index(squashed.author_date) :], landed_sha)


def _is_copy(commit: Commit, original: Commit) -> bool:
    return (commit.author_date, commit.message) == (original.author_date, original.message)


def find_revert(commit: Commit, later_commits: Iterable[Commit]) -> Commit | None:
    """Return the commit in `later_commits` that reverts `commit`, unless it is applied again."""
    applying_shas, revert = [commit.sha], None
    for later in later_commits:
        reverted_shas = tuple(re.findall(r"reverts commit ([0-9a-f]{4,})", later.message))
        if any(sha.startswith(reverted_shas) for sha in applying_shas):
            revert = later
        elif revert and (
            revert.sha.startswith(reverted_shas)
            or (later.author, later.subject) == (commit.author, commit.subject)
        ):
            applying_shas.append(later.sha)
            revert = None
    return revert
