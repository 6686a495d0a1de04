"""Reading, comparing, merging and writing commits, without any worktree, index, hook or ref."""

import os
import re
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from functools import cache, cached_property, lru_cache
from pathlib import Path

from batten_invoke.clone import Clone, create_machine_directory
from batten_invoke.errors import InvalidRequestError
from batten_invoke.filesystem import remove_path
from batten_invoke.git.cli import Git, GitError, GitResult
from batten_invoke.git.line_merge import Versions
from batten_invoke.git.remote import FIXED_IDENTITY

_USAGE_EXIT_STATUS = 129
_DIRECTORY_MODE = b"40000"
_MAX_CACHED_TREES = 256
_MAX_TEXT_BYTES = 8 * 1024 * 1024
_MAX_MERGE_SECONDS = 24 * 3600  # An older temporary worktree belongs to a killed process.
_FIXED_DATE = FIXED_IDENTITY.partition("> ")[2]
# .gitattributes and .gitmodules, as one pathspec, because git fails if any pathspec has no match.
_MERGE_SETTINGS_PATHSPEC = ":(glob)**/.git[am]*"
_CHECKOUT_OPTIONS = ("-c", "core.fsmonitor=false", "-c", "core.sparseCheckout=false")
_CHECKOUT_ENVIRONMENT = {"GIT_LITERAL_PATHSPECS": "0", "GIT_LFS_SKIP_SMUDGE": "1"}


@dataclass(frozen=True)
class Commit:
    sha: str
    tree: str
    parents: tuple[str, ...]
    author: str  # "Name <address> seconds zone"
    message: str
    encoding: str = "UTF-8"
    committer_date: str = _FIXED_DATE  # "seconds zone"

    @property
    def author_date(self) -> str:
        return self.author.rpartition("> ")[2]

    @property
    def subject(self) -> str:
        return self.message.strip("\n").partition("\n")[0]


@dataclass(frozen=True)
class ConflictedFile:
    """The SHA of each version of a file, or "" where it is absent. `ours` is trunk's side."""

    base: str
    ours: str
    theirs: str
    mode: str  # The merged mode. Empty unless both sides have a regular file.


class MergeConflictError(Exception):
    """A merge has conflicts in `files`, by path. `tree` has the merge of every other file."""

    def __init__(self, tree: str, files: dict[str, ConflictedFile], is_in_contents: bool) -> None:
        super().__init__(*files)
        self.tree, self.files = tree, files
        self.is_in_contents = is_in_contents  # No conflict concerns a rename, deletion or type.


class CommitStore:
    """The commits of `clone`, indexed by SHA. Without `can_sign`, commit.gpgSign is ignored."""

    def __init__(self, clone: Clone, *, can_sign: bool = True) -> None:
        self.reader = Git(clone.main_directory)
        self.list_changed_paths = cache(self._list_changed_paths)
        self._read_cached_tree = lru_cache(_MAX_CACHED_TREES)(self._read_tree)
        self._clone = clone
        self._can_sign = can_sign
        self._cache: dict[str, Commit] = {}
        self._merge_outputs: dict[tuple[str, ...], GitResult] = {}
        # The files that match _MERGE_SETTINGS_PATHSPEC in the tree of the last merge.
        self._settings_files: dict[Path, bytes] = {}
        self._settings_tree = ""

    def __getitem__(self, sha: str) -> Commit:
        return self.read_commits([sha])[0]

    def read_commits(self, shas: Sequence[str]) -> list[Commit]:
        """Return the commits `shas`, reading those that are not cached with one git command."""
        missing_shas = {sha for sha in shas if sha not in self._cache}
        for sha, data in self.reader.read_objects(missing_shas).items():
            self._cache[sha] = _parse_commit(sha, os.fsdecode(data))
            missing_shas.remove(sha)
        if missing_shas:
            raise GitError(f"Commit {min(missing_shas)} is missing from this clone.")
        return [self._cache[sha] for sha in shas]

    def read_versions(self, file: ConflictedFile) -> Versions | None:
        """Return the texts of the regular `file`, or None if one is binary or too large."""
        shas = (file.ours, file.base, file.theirs)
        blobs = self.reader.read_objects(filter(None, shas), _MAX_TEXT_BYTES) | {"": b""}
        if missing_shas := set(shas) - blobs.keys():
            raise GitError(f"Blob {min(missing_shas)} is missing from this clone.")
        if any(b"\0" in blob for blob in blobs.values()):
            return None
        return Versions(*(os.fsdecode(blobs[sha]) for sha in shas))

    def merge_trees(self, onto: Commit, theirs: str, bases: Sequence[str]) -> str:
        """Return the tree of `onto` with the changes from `bases` to the commit `theirs`.

        As in `git rebase`, the attributes of `onto` apply. Raises MergeConflictError.
        """
        key = (onto.tree, theirs, *bases)
        result = self._merge_outputs.get(key) or self._run_merge(onto, theirs, bases)
        tree, _, details = result.stdout.partition("\0")
        if result.exit_status not in (0, 1) or not tree:
            is_old = result.exit_status == _USAGE_EXIT_STATUS
            requirement = " (it needs git 2.38 or later)" if is_old else ""
            raise GitError(f"git merge-tree failed{requirement}: {result.stderr}")
        self._merge_outputs[key] = result
        if result.exit_status:
            raise _parse_conflicts(tree, details)
        return tree

    def clear_merge_cache(self) -> None:
        """Drop the cached merges, whose objects `git gc` may prune."""
        self._merge_outputs.clear()

    def write_blob(self, text: str) -> str:
        return self._git("hash-object", "-w", "--no-filters", "--stdin", stdin=text)

    def replace_entries(self, tree: str, entries: Mapping[str, str]) -> str:
        """Return `tree` with `entries`, each a mode and a SHA by path."""
        lines = "".join(f"{entry}\t{path}\0" for path, entry in entries.items())
        with self._create_worktree() as git:
            return _update_tree(git, tree, ["--index-info"], lines)

    def add_files(self, tree: str, directory: Path, paths: Iterable[str]) -> str:
        """Return `tree` with each of `paths` as it is in the checkout `directory`."""
        lines = "".join(f"{path}\0" for path in paths)
        with self._create_worktree() as temporary:
            git = Git(directory, temporary.env | {"GIT_WORK_TREE": str(directory)})
            return _update_tree(git, tree, ["--add", "--remove", "--replace", "--stdin"], lines)

    def write_temporary_commit(self, tree: str, parents: Sequence[str]) -> Commit:
        """Write a commit of `tree` that never lands."""
        draft = Commit("", tree, tuple(parents), FIXED_IDENTITY, "")
        return self._write_commit(draft, temporary=True)

    def copy_commit(self, original: Commit, tree: str, parent: Commit) -> Commit:
        """Write `original` with another `tree` and `parent`, signed if commit.gpgSign is set.

        No clock is read, so a restarted driver computes the same SHA and keeps its CI run or
        approval. Raises InvalidRequestError if git rejects the author or message.
        """
        dates = (original.committer_date, parent.committer_date)
        latest_date = max(dates, key=lambda date: int(date.split()[0]))
        draft = replace(original, tree=tree, parents=(parent.sha,), committer_date=latest_date)
        return self._write_commit(draft, temporary=False)

    def combine_messages(self, shas: Sequence[str]) -> Commit:
        """Return the first of `shas` with the messages of all, in UTF-8, for a squashed commit.

        Their trailers form one final block, which credits the other authors as co-authors.
        """
        options = ("--no-walk=unsorted", "--no-commit-header", "--encoding=UTF-8", "--date=raw")
        fields = "--format=%an <%ae>%x00%ad%x00%B%x00%(trailers)%x00"
        output = self._git("rev-list", *options, fields, "--stdin", stdin="\n".join(shas) + "\n")
        rows = re.findall("([^\0]*)\0" * 4 + "\n?", output)
        first_author, first_date, _, _ = rows[0]
        bodies, trailers = [], []
        for _, _, message, block in rows:
            bodies.append(message.rstrip().removesuffix(block.rstrip()).strip("\n"))
            trailers += re.findall(r"^\S.*(?:\n[ \t].*)*", block, re.MULTILINE)
        co_authors = sorted({author for author, *_ in rows} - {first_author})
        trailers += [f"Co-authored-by: {author}" for author in co_authors]
        paragraphs = filter(None, [*bodies, "\n".join(dict.fromkeys(trailers))])
        return replace(
            self[shas[0]],
            author=f"{first_author} {first_date}",
            message="\n\n".join(paragraphs) + "\n",
            encoding="UTF-8",
        )

    def list_unapplied_commits(self, head: str, onto: str) -> set[str]:
        """Return the non-merge commits of `head` whose patch no commit of `onto` has."""
        options = ("--cherry-pick", "--right-only", "--no-merges")
        with self._create_worktree() as git:  # Attributes affect patch ids too.
            return set(git("rev-list", *options, f"{onto}...{head}", "--").split())

    def _list_changed_paths(self, old_sha: str, new_sha: str) -> tuple[str, ...]:
        """Return the files and submodules that differ between two commits or trees, sorted."""
        return tuple(map(os.fsdecode, sorted(set(self._compare_trees(old_sha, new_sha, b"")))))

    def _compare_trees(self, old_sha: str, new_sha: str, prefix: bytes) -> Iterator[bytes]:
        # Unlike `git diff-tree`, this starts no process under `share_object_reader`.
        old_entries, new_entries = self._read_cached_tree(old_sha), self._read_cached_tree(new_sha)
        subtrees: dict[bytes, list[str]] = {}
        for side, entries in enumerate([old_entries - new_entries, new_entries - old_entries]):
            for mode, name, sha in entries:
                if mode.lstrip(b"0") == _DIRECTORY_MODE:
                    subtrees.setdefault(name, ["", ""])[side] = sha.hex()
                else:
                    yield prefix + name
        for name, (old_subtree, new_subtree) in subtrees.items():
            yield from self._compare_trees(old_subtree, new_subtree, prefix + name + b"/")

    def _read_tree(self, sha: str) -> frozenset[tuple[bytes, bytes, bytes]]:
        """Return the mode, name and binary SHA of each entry in the tree of `sha`, if any."""
        if not sha:
            return frozenset()
        name = f"{sha}^{{tree}}"
        if (data := self.reader.read_objects([name]).get(name)) is None:
            raise GitError(f"The tree of {sha} is missing from this clone.")
        return frozenset(re.findall(rb"(?s)(\d+) ([^\0]+)\0(.{%d})" % (len(sha) // 2), data))

    def _run_merge(self, onto: Commit, theirs: str, bases: Sequence[str]) -> GitResult:
        # Before git 2.40, merge-tree takes no merge base. It infers `bases` from the parents.
        if not self._is_merge_base(bases, onto, theirs):
            onto = self.write_temporary_commit(onto.tree, bases)
        arguments = ("merge-tree", "--write-tree", "-z", onto.sha, theirs)
        with self._create_worktree() as git:
            self._restore_settings_files(git, onto.tree)
            result = git.run_command(*arguments)
            if result.exit_status and result.stderr:
                # A custom merge driver failed. It may be a tracked script, or read tracked files.
                _restore_files(git, onto.tree, ".")
                result = git.run_command(*arguments)
        return result

    def _is_merge_base(self, bases: Sequence[str], onto: Commit, theirs: str) -> bool:
        """Return whether the cached commits show that `onto` and `theirs` fork at `bases`."""
        commit: Commit | None = onto
        if theirs in self._cache and self._cache[theirs].parents == tuple(bases):
            while commit and commit.sha != theirs and len(commit.parents) == 1:
                if commit.parents == tuple(bases):
                    return True
                commit = self._cache.get(commit.parents[0])
        return False

    def _restore_settings_files(self, git: Git, tree: str) -> None:
        """Write the files of `tree` that affect a merge into the empty worktree of `git`."""
        # `git restore` reads the whole tree, while a diff reads only the directories that differ.
        root = git.directory
        if self._settings_tree and not any(
            re.search(r"(^|/)\.git[am]", path)
            for path in self.list_changed_paths(self._settings_tree, tree)
        ):
            for path, content in self._settings_files.items():
                (root / path).parent.mkdir(parents=True, exist_ok=True)
                (root / path).write_bytes(content)
        else:
            _restore_files(git, tree, _MERGE_SETTINGS_PATHSPEC)
            files = (path for path in root.rglob("*") if path.is_file() and not path.is_symlink())
            self._settings_files = {path.relative_to(root): path.read_bytes() for path in files}
        self._settings_tree = tree

    @contextmanager
    def _create_worktree(self) -> Iterator[Git]:
        """Yield git in an empty temporary worktree, where merge drivers can run."""
        from tempfile import TemporaryDirectory

        # TMPDIR belongs to whoever started the driver, and may be deleted or inside a worktree.
        parent_directory = create_machine_directory() / "merges"
        parent_directory.mkdir(exist_ok=True)
        for path in parent_directory.iterdir():
            with suppress(OSError):
                if time.time() - path.lstat().st_mtime > _MAX_MERGE_SECONDS:
                    remove_path(path)
        with TemporaryDirectory(dir=parent_directory, ignore_cleanup_errors=True) as directory:
            worktree = Path(directory, "worktree")
            worktree.mkdir()
            env = {"GIT_WORK_TREE": str(worktree), "GIT_INDEX_FILE": f"{directory}/index"}
            yield Git(worktree, self._git.env | env)

    @cached_property
    def _git(self) -> Git:
        """Git with a private git directory, like that of a linked worktree.

        It shares the clone's objects and config, but not the first worktree's HEAD or
        config.worktree. It is inside the clone, so that `includeIf "gitdir:…"` still matches.
        """
        # Git would skip writing an object whose file exists, even if that file is empty.
        self.reader.repair_repository()
        common_directory = self._clone.common_directory
        git_directory = self._clone.state_directory / "rebase.git"
        git_directory.mkdir(exist_ok=True)
        files = {"HEAD": "ref: refs/heads/batten-unborn\n", "commondir": f"{common_directory}\n"}
        for name, text in files.items():
            path = git_directory / name
            if not path.exists() or path.read_bytes() != os.fsencode(text):
                path.write_bytes(os.fsencode(text))
        for name in ("modules", "git-crypt"):  # Submodule commits and keys, which merges may need.
            link, target = git_directory / name, common_directory / name
            if target.exists() and link.resolve() != target.resolve():
                link.unlink(missing_ok=True)  # It is stale if the clone was renamed.
                with suppress(FileExistsError):
                    link.symlink_to(target)
        return Git(self._clone.main_directory, {"GIT_DIR": str(git_directory)})

    def _write_commit(self, draft: Commit, *, temporary: bool) -> Commit:
        if "\0" in draft.author + draft.encoding + draft.message:
            raise _create_invalid_commit_error(draft, "it contains a NUL byte")
        match = re.fullmatch(r"(.*?) ?<(.*)> ?(.*)", draft.author)
        name, email, date = match.groups() if match else (draft.author, "", "")
        name = name or email or "unknown"
        env = {"GIT_AUTHOR_NAME": name, "GIT_AUTHOR_EMAIL": email}
        env["GIT_AUTHOR_DATE"] = f"@{date or draft.committer_date}"
        env["GIT_COMMITTER_DATE"] = f"@{draft.committer_date}"
        if temporary or not self._has_committer_identity:
            env |= {"GIT_COMMITTER_NAME": name, "GIT_COMMITTER_EMAIL": email}
        arguments = ["-c", f"i18n.commitEncoding={draft.encoding}", "commit-tree", draft.tree]
        arguments += [f"-p{parent}" for parent in draft.parents]
        arguments += ["-S"] if self._can_sign and not temporary and self._is_signing_enabled else []
        result = self._git.run_command(*arguments, stdin=draft.message, env=env)
        if not result.exit_status:
            commit = replace(draft, sha=result.stdout.strip())
            self._cache[commit.sha] = commit
            return commit
        # The commit is at fault only if git rejects its author and accepts a valid one.
        valid_author = {"GIT_AUTHOR_NAME": "batten", "GIT_AUTHOR_DATE": f"@{_FIXED_DATE}"}
        query = ("var", "GIT_AUTHOR_IDENT")
        if not self._git.query_output(*query, env=env):
            self._git(*query, env=env | valid_author)  # Raises GitError if git rejects this too.
            raise _create_invalid_commit_error(draft, f"git rejects its author, {draft.author!r}")
        raise GitError(f"git commit-tree failed: {result.stderr}")

    @cached_property
    def _has_committer_identity(self) -> bool:
        arguments = ("-c", "user.useConfigOnly=true", "var", "GIT_COMMITTER_IDENT")
        return bool(self._git.query_output(*arguments))

    @cached_property
    def _is_signing_enabled(self) -> bool:
        return self._git.query_output("config", "--type=bool", "commit.gpgSign") == "true"


def _restore_files(git: Git, tree: str, pathspec: str) -> None:
    arguments = ("restore", "--no-recurse-submodules", f"--source={tree}", "--", pathspec)
    result = git.run_command(*_CHECKOUT_OPTIONS, *arguments, env=_CHECKOUT_ENVIRONMENT)
    if result.exit_status and "did not match any file" not in result.stderr:
        raise GitError(f"git restore failed: {result.stderr}")


def _update_tree(git: Git, tree: str, options: Sequence[str], stdin: str) -> str:
    """Return `tree` after `git update-index` with `options`, using the empty index of `git`."""
    git(*_CHECKOUT_OPTIONS, "read-tree", "--no-recurse-submodules", tree)
    git(*_CHECKOUT_OPTIONS, "update-index", "-z", *options, stdin=stdin)
    return git(*_CHECKOUT_OPTIONS, "write-tree", "--missing-ok")  # As in a partial clone.


def _parse_conflicts(tree: str, output: str) -> MergeConflictError:
    """Parse what `git merge-tree -z` prints after `tree`: index entries, and then messages."""
    entries, _, messages = f"\0{output}".partition("\0\0")
    stages: dict[str, dict[str, tuple[str, str]]] = {}
    for mode, sha, stage, path in re.findall(r"\0(\d+) (\w+) (\d)\t([^\0]+)", entries):
        stages.setdefault(path, {})[stage] = (mode, sha)
    files = {}
    for path, versions in stages.items():
        modes, shas = zip(*(versions.get(stage, ("", "")) for stage in "123"), strict=True)
        base, ours, theirs = modes
        is_regular = all(mode.startswith("100") for mode in (base or ours, ours, theirs))
        mode = (ours if theirs == base else theirs) if is_regular else ""
        files[path] = ConflictedFile(shas[0], shas[1], shas[2], mode)
    kinds = set(re.findall(r"\0CONFLICT ?\(([^\0()]*)\)(?=\0)", messages))
    return MergeConflictError(tree, files, bool(files) and kinds <= {"contents", "binary"})


def _parse_commit(sha: str, text: str) -> Commit:
    header, _, message = text.partition("\n\n")
    fields = dict(line.partition(" ")[::2] for line in header.split("\n"))
    match = re.search(r"> (\d{1,12} [-+](?:[01]\d|2[0-3])[0-5]\d)$", fields.get("committer", ""))
    author, encoding = fields.get("author", ""), fields.get("encoding", "UTF-8")
    date = match[1] if match else _FIXED_DATE
    parents = tuple(re.findall(r"^parent (\w+)$", header, re.MULTILINE))
    return Commit(sha, fields["tree"], parents, author, message, encoding, date)


def _create_invalid_commit_error(commit: Commit, reason: str) -> InvalidRequestError:
    return InvalidRequestError(
        f"Commit {commit.sha[:7]} cannot be rebased: {reason}. "
        "Rewrite it, for example with: git commit --amend --reset-author",
        code="invalid-commit",
    )
