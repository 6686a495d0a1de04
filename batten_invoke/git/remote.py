"""The branches that hosts share: a git remote's, or the clone's own when it has no remote."""

import re
from collections import deque
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from fnmatch import fnmatchcase
from functools import partial

from batten_invoke.errors import InvalidRequestError, UnavailableError
from batten_invoke.git.cli import (
    MAX_PRUNE_ATTEMPTS,
    Git,
    GitError,
    GitResult,
    GitTimeoutError,
    get_network_timeout,
)
from batten_invoke.git.narrow_fetch import BOOKKEEPING_PATTERN, FETCH_ARGUMENTS, NarrowFetcher
from batten_invoke.messages import redact_credentials
from batten_invoke.serialization import MAX_RECORD_BYTES

# Branch name to SHA.
Heads = Mapping[str, str]

FIXED_IDENTITY = "batten <batten@invalid> 946684800 +0000"
_PUSH = ("push", "--porcelain", "--no-follow-tags", "--no-signed", "--recurse-submodules=no")
# The second alternative is GitHub's push policy.
_ATOMIC_PUSH_REFUSAL = r"does not support --atomic|update more than \d+ branches or tags"
_AUTHENTICATION_CODE = "remote-authentication"
_AUTHENTICATION_FAILURE = (
    "Authentication failed|could not read (Username|Password)|Permission denied"
    "|Host key verification failed|returned error: 40[13]"
)


class RemoteUnreachableError(UnavailableError):
    """The remote could not be read. This never means that a ref is absent.

    The code is "remote-authentication" if credentials or a host key failed, so a retry cannot help.
    """

    code = "remote-unreachable"


class PushError(UnavailableError):
    """The push failed or lost a race. Read the refs again to learn which."""

    code = "push-rejected"


class PushUnconfirmedError(PushError):
    """The remote did not reject the push, so it may have applied it or may still do so.

    The code is "remote-authentication" if credentials or a host key failed.
    """

    code = "push-unconfirmed"


class PushTimeoutError(PushUnconfirmedError):
    """The push did not finish within its timeout."""

    code = "push-timeout"


class AtomicPushUnsupportedError(PushError):
    """The remote cannot update several refs in one atomic push. No ref was updated."""

    code = "push-atomic-unsupported"


@dataclass(frozen=True)
class RefUpdate:
    """Move `branch` to `new` only if it is at `old`, where None means that it is absent."""

    branch: str
    old: str | None
    new: str

    def __post_init__(self) -> None:
        # An empty or all-zero source would turn the push into a delete.
        if not is_sha(self.new) or not self.new.strip("0"):
            raise GitError(f"Cannot move {self.branch} to {self.new!r}, which is not a commit SHA.")


@dataclass(frozen=True)
class RefDeletion(RefUpdate):
    """Delete `branch` only if it is at `old`. Some remotes reject the whole push for it."""

    new: str = ""

    def __post_init__(self) -> None:
        """There is no source to validate."""


def is_sha(text: str) -> bool:
    """Return whether `text` is a full SHA-1 or SHA-256 object name."""
    return re.fullmatch(r"[0-9a-f]{40}|[0-9a-f]{64}", text) is not None


class Remote:
    """The git remote `name`. Reads write none of the clone's refs, so they can run concurrently."""

    def __init__(self, git: Git, name: str) -> None:
        self.git = git
        self.name = name
        self.tracking_prefix = f"refs/remotes/{name}/"
        self._fetcher = NarrowFetcher(git, name, self._read_remote)
        self._fetched_shas: set[str] = set()
        self._verified_push_urls: set[str] = set()
        # No ref protects a bookkeeping commit from `git gc`, so its SHA and text are kept here.
        self._recent_commits: deque[tuple[str, str]] = deque(maxlen=64)
        self._empty_tree = ""

    def list_heads(self) -> dict[str, str]:
        """Return every branch with its SHA, from one ref advertisement."""
        return _parse_heads(self._read_remote("ls-remote", "--heads", "--", self.name))

    def fetch_heads(self, trunk_name: str) -> Heads:
        """Fetch `trunk_name` and the bookkeeping branches in one connection. Return their SHAs.

        The server lists no other branch, unless this has to fall back to `list_heads`.
        """
        try:
            if self._fetcher.is_usable:
                heads = self._fetcher.fetch_heads(trunk_name)
                self._fetched_shas.update(heads.values())
                return heads
        except (RemoteUnreachableError, OSError) as error:
            # Sending rejected credentials again could lock the account.
            if isinstance(error, RemoteUnreachableError) and error.code == _AUTHENTICATION_CODE:
                raise
        # The narrow fetch also fails if trunk is missing, if the download exceeds the short
        # timeout, if the disk is full, or if `git gc` removes its temporary directory.
        heads = {
            branch: sha
            for branch, sha in self.list_heads().items()
            if branch == trunk_name or fnmatchcase(branch, BOOKKEEPING_PATTERN)
        }
        self.fetch_commits(*heads.values())
        return heads

    def get_default_branch(self) -> str | None:
        """Return the remote's default branch as the clone recorded it, or else by asking."""
        return self.get_recorded_default_branch() or self.fetch_default_branch()

    def get_recorded_default_branch(self) -> str | None:
        """Return the default branch that `git clone` recorded, which git never updates."""
        ref = self.git.query_output("symbolic-ref", "-q", f"{self.tracking_prefix}HEAD")
        return ref and ref.removeprefix(self.tracking_prefix)

    def fetch_default_branch(self) -> str | None:
        """Ask the remote for its current default branch."""
        listing = self._read_remote("ls-remote", "--symref", "--", self.name, "HEAD")
        match = re.search(r"^ref: refs/heads/(.+)\tHEAD$", listing, re.MULTILINE)
        return match[1] if match else None

    def fetch_commits(self, *shas: str, options: Sequence[str] = (), is_large: bool = True) -> None:
        """Ensure that the commits `shas` and their history are in the clone."""
        # No ref protects a fetched commit either, so it may have been pruned since.
        cached_shas = () if options else self._fetched_shas.intersection(shas)
        present_shas = self.git.read_object_sizes(cached_shas)
        if missing_shas := [sha for sha in shas if sha not in present_shas]:
            arguments = (*FETCH_ARGUMENTS, *options, "--", self.name, *missing_shas)
            self._read_remote(*arguments, is_large=is_large)
            self._fetched_shas.update(missing_shas)

    def read_messages(self, shas: Iterable[str]) -> dict[str, bytes]:
        """Return the message of each bookkeeping commit in `shas`, fetching it if necessary.

        A commit over MAX_RECORD_BYTES is not read: see `Git.read_objects`.
        """
        requested_shas = set(shas)
        commits = self.git.read_objects(requested_shas, MAX_RECORD_BYTES)
        for _ in range(MAX_PRUNE_ATTEMPTS):
            if missing_shas := requested_shas - commits.keys():
                self.fetch_commits(*missing_shas, is_large=False)
                commits |= self.git.read_objects(missing_shas, MAX_RECORD_BYTES)
        return {sha: commits.get(sha, b"").split(b"\n\n", 1)[-1] for sha in requested_shas}

    def create_commit(self, message: str, parents: Iterable[str] = ()) -> str:
        """Write a bookkeeping commit and return its SHA. Its empty tree starts no CI workflow."""
        lines = [f"parent {parent}" for parent in parents]
        lines += [f"author {FIXED_IDENTITY}", f"committer {FIXED_IDENTITY}"]
        text = "\n".join([*lines, "", message.rstrip("\n"), ""])
        if known_sha := next((sha for sha, each in self._recent_commits if each == text), None):
            return known_sha
        self._empty_tree = self._empty_tree or self._write_object("tree", "")
        sha = self._write_object("commit", f"tree {self._empty_tree}\n{text}")
        self._recent_commits.append((sha, text))
        return sha

    def push_updates(self, *updates: RefUpdate, timeout: float | None = None) -> None:
        """Apply all of `updates` or none, running no hook of this clone.

        Raises PushError, or InvalidRequestError if the push URL is another repository.
        """
        self._apply_updates(updates, timeout or get_network_timeout())

    def push_large_updates(self, *updates: RefUpdate) -> None:
        """Like `push_updates`, with a timeout that suits a large upload."""
        self._apply_updates(updates, None)

    def delete_branches(self, *branches: str) -> bool:
        """Delete `branches`, and return whether that succeeded. Some remotes reject deletes."""
        return self._try_push("--", self.name, *(f":refs/heads/{branch}" for branch in branches))

    def _write_object(self, object_type: str, text: str) -> str:
        arguments = ("hash-object", "-t", object_type, "-w", "--stdin")
        sha = self.git(*arguments, stdin=text)
        # Git skips writing an object whose file exists, even if a power failure has emptied it.
        with suppress(FileNotFoundError):
            if not (self.git.object_directory / sha[:2] / sha[2:]).stat().st_size:
                self.git.repair_repository()
                self.git(*arguments, stdin=text)
        return sha

    def _apply_updates(self, updates: Sequence[RefUpdate], timeout: float | None) -> None:
        for _ in range(MAX_PRUNE_ATTEMPTS - 1):
            try:
                return self._send_updates(updates, timeout)
            except PushError as error:
                if isinstance(error, PushTimeoutError) or not self._restore_pruned_commits(updates):
                    raise
        return self._send_updates(updates, timeout)

    def _restore_pruned_commits(self, updates: Sequence[RefUpdate]) -> bool:
        """Rewrite the missing bookkeeping commits of `updates`. Return whether there were any."""
        texts = dict(self._recent_commits)
        shas = {update.new for update in updates} & texts.keys()
        pruned_shas = shas - self.git.read_object_sizes(shas).keys()
        for sha in pruned_shas:
            self._write_object("commit", f"tree {self._write_object('tree', '')}\n{texts[sha]}")
        return bool(pruned_shas)

    def _send_updates(self, updates: Sequence[RefUpdate], timeout: float | None) -> None:
        moves = [(update.branch, update.old, update.new) for update in updates]
        try:
            result = self._run_transport(*_PUSH, *self._format_moves(moves), timeout=timeout)
        except GitTimeoutError as error:
            raise PushTimeoutError(f"Cannot push to {self.name}: {error}") from None
        if (
            result.exit_status
            and len(updates) > 1
            and re.search(_ATOMIC_PUSH_REFUSAL, result.stderr)
        ):
            reason = self._describe_failure(result)
            raise AtomicPushUnsupportedError(f"{self.name} rejects atomic pushes: {reason}")
        if not result.exit_status or "(stale info)" in result.stdout:
            self._verify_push_url(updates, result)
        if result.exit_status:
            message = f"The push to {self.name} failed: {self._describe_failure(result)}"
            if re.search(r"^!.*rejected\]", result.stdout, re.MULTILINE):
                raise PushError(message)
            raise PushUnconfirmedError(message, code=_classify_failure(result))

    def _format_moves(self, moves: Sequence[tuple[str, str | None, str | None]]) -> list[str]:
        """Return `git push` arguments for (branch, old, new) `moves`, where None means absent."""
        options = [f"--force-with-lease=refs/heads/{name}:{old or ''}" for name, old, _ in moves]
        # A `+` on a refspec would override --force-with-lease.
        refspecs = [f"{new or ''}:refs/heads/{name}" for name, _, new in moves]
        return [*options, *(["--atomic"] if len(moves) > 1 else []), "--", self.name, *refspecs]

    def _verify_push_url(self, updates: Sequence[RefUpdate], result: GitResult) -> None:
        """Raise InvalidRequestError if the push with `result` did not go to the fetch repository.

        Different URLs may name one repository, so this compares refs. If the push was accepted, or
        found a ref at an unexpected SHA, the fetch URL cannot show every ref at its old SHA.
        """
        push_urls = set(re.findall(r"^To (.+)$", result.stdout, re.MULTILINE))
        changes = [update for update in updates if update.old != update.new]
        if not changes or push_urls & self._verified_push_urls:
            return
        # Git prints push URLs without their user and password.
        fetch_url = self.git("remote", "get-url", "--", self.name)
        fetch_url = re.sub(r"^(\w+://)?[^/]*@", r"\1", fetch_url)
        if fetch_url not in push_urls:
            try:
                heads = self.list_heads()
            except RemoteUnreachableError as error:
                raise PushUnconfirmedError(f"Cannot confirm the push. {error}") from None
            if all(heads.get(update.branch) == update.old for update in changes):
                if not result.exit_status:
                    self._try_push(*self._format_moves([(u.branch, u.new, u.old) for u in changes]))
                raise InvalidRequestError(
                    redact_credentials(
                        f"{self.name} fetches from {fetch_url} but pushes to "
                        f"{', '.join(sorted(push_urls))}, which is another repository. Remove "
                        f"remote.{self.name}.pushurl or the pushInsteadOf rule, or set land.remote "
                        "to a remote that fetches from and pushes to trunk's repository."
                    ),
                    code="push-url-mismatch",
                )
            if all(heads.get(update.branch) != update.new for update in changes):
                if result.exit_status:
                    return
                raise PushUnconfirmedError(f"{self.name} does not show the refs that were pushed.")
        self._verified_push_urls |= push_urls

    def _try_push(self, *arguments: str) -> bool:
        with suppress(GitTimeoutError):
            result = self.git.run_command(*_PUSH, *arguments, timeout=get_network_timeout())
            return result.exit_status == 0
        return False

    def _read_remote(
        self, *arguments: str, is_large: bool = False, env: Mapping[str, str] | None = None
    ) -> str:
        """Return the stdout of `git ARGUMENTS`. Raises RemoteUnreachableError."""
        timeout = None if is_large else get_network_timeout()
        try:
            result = self._run_transport(*arguments, timeout=timeout, env=env)
        except GitTimeoutError as error:
            raise RemoteUnreachableError(f"Cannot reach {self.name}: {error}") from None
        if result.exit_status:
            message = f"Cannot reach {self.name}: {self._describe_failure(result)}"
            raise RemoteUnreachableError(message, code=_classify_failure(result))
        return result.stdout

    def _run_transport(
        self, *arguments: str, timeout: float | None, env: Mapping[str, str] | None = None
    ) -> GitResult:
        """Run a git command that contacts the remote. A `timeout` of None suits a large transfer.

        Such a transfer is tried with the short timeout first, to replace a stalled connection.
        """
        run_git = partial(self.git.run_command, *arguments, env=env)
        if timeout is None:
            with suppress(GitTimeoutError):
                return run_git(timeout=get_network_timeout())
        return run_git(timeout=timeout)

    def _describe_failure(self, result: GitResult) -> str:
        rejections = re.findall(r"^![^:\n]*:(.*)", result.stdout, re.MULTILINE)
        lines = [" ".join(line.split()) for line in [*result.stderr.split("\n"), *rejections]]
        reason = "\n  ".join([line for line in lines if line and line[:5] != "hint:"][-12:])
        if _classify_failure(result):
            reason += (
                "\nLanding never prompts. Set up a credential helper or an SSH agent, "
                f"so that `git fetch {self.name}` and `git push {self.name}` need no input."
            )
        return reason


class LocalRefs(Remote):
    """The operations of Remote, applied to the clone's own branches."""

    REFLOG_MESSAGE = "batten"

    def __init__(self, git: Git) -> None:
        super().__init__(git, "this clone")
        self.tracking_prefix = "refs/heads/"

    def list_heads(self) -> dict[str, str]:
        listing = self.git("for-each-ref", "--format=%(objectname)\t%(refname)", "refs/heads")
        return _parse_heads(listing)

    def fetch_heads(self, trunk_name: str) -> Heads:
        return self.list_heads()

    def get_recorded_default_branch(self) -> str | None:
        return None

    def fetch_default_branch(self) -> str | None:
        return None

    def fetch_commits(self, *shas: str, options: Sequence[str] = (), is_large: bool = True) -> None:
        """Do nothing: every commit is already in the clone."""

    def delete_branches(self, *branches: str) -> bool:
        commands = "".join(f"delete refs/heads/{branch}\0\0" for branch in branches)
        return self.git.run_command("update-ref", "-z", "--stdin", stdin=commands).exit_status == 0

    def _send_updates(self, updates: Sequence[RefUpdate], timeout: float | None) -> None:
        commands = "".join(
            f"update refs/heads/{u.branch}\0{u.new}\0{u.old or '0' * len(u.new)}\0" for u in updates
        )
        arguments = ("update-ref", "-m", self.REFLOG_MESSAGE, "-z", "--stdin")
        result = self.git.run_command(*arguments, stdin=commands)
        if result.exit_status:
            raise PushError(f"Cannot move {updates[0].branch}: {result.stderr}")


def _classify_failure(result: GitResult) -> str:
    """Return the error code for an authentication failure, or "" for any other."""
    return _AUTHENTICATION_CODE if re.search(_AUTHENTICATION_FAILURE, result.stderr) else ""


def _parse_heads(listing: str) -> dict[str, str]:
    rows = (line.partition("\trefs/heads/") for line in listing.split("\n"))
    return {branch: sha for sha, _, branch in rows if branch}
