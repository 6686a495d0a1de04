"""Applying trunk's [[conflict]] rules to the merges of one rebase."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from functools import cache
from typing import TYPE_CHECKING

from batten_invoke.config import ConflictConfig
from batten_invoke.git.commits import Commit, CommitStore, ConflictedFile, MergeConflictError
from batten_invoke.git.keep_both import UnresolvableError, keep_both

if TYPE_CHECKING:
    from pathspec import GitIgnoreSpec

# Returns the tree that the rule's command produces in the commit. Raises UnresolvableError.
Regenerate = Callable[[ConflictConfig, Commit], str]


def find_rule(rules: Iterable[ConflictConfig], path: str) -> ConflictConfig | None:
    """Return the first of `rules` whose `paths` match `path`."""
    return next((rule for rule in rules if _compile_patterns(rule.paths).match_file(path)), None)


@cache
def _compile_patterns(patterns: tuple[str, ...]) -> "GitIgnoreSpec":
    from pathspec import GitIgnoreSpec

    return GitIgnoreSpec.from_lines(patterns)


@dataclass
class ConflictResolver:
    """Merges under `rules`, and records each conflict, by path.

    Without `regenerate`, the result is a draft: the branch's copy stands in for a generated file.
    """

    commits: CommitStore
    rules: Sequence[ConflictConfig]
    regenerate: Regenerate | None = None
    files: dict[str, ConflictedFile] = field(default_factory=dict)
    strategies: dict[str, str] = field(default_factory=dict)  # Of the resolved paths.
    errors: dict[str, UnresolvableError] = field(default_factory=dict)  # Of the rules that failed.

    def merge_trees(self, onto: Commit, theirs: str, bases: Sequence[str]) -> str:
        """Like `CommitStore.merge_trees`, but raise only for a conflict that no rule resolves."""
        try:
            return self.commits.merge_trees(onto, theirs, bases)
        except MergeConflictError as conflict:
            self.files |= conflict.files
            self.errors = {}
            changed_paths = self.commits.list_changed_paths(bases[0], theirs)
            entries = {
                path: entry
                for path, file in conflict.files.items()
                if (entry := self._resolve_file(path, file, changed_paths))
            }
            if entries.keys() != conflict.files.keys() or not conflict.is_in_contents:
                raise
            tree = self.commits.replace_entries(conflict.tree, entries)
            return self._regenerate_files(tree, onto, conflict)

    def _resolve_file(
        self, path: str, file: ConflictedFile, changed_paths: Sequence[str]
    ) -> str | None:
        """Return the mode and SHA of `path` before any command runs, or None if it conflicts."""
        self.strategies.pop(path, None)
        if not (rule := find_rule(self.rules, path)):
            return None
        try:
            if not file.mode:
                raise UnresolvableError("it is not a regular file on both sides")
            if rule.regenerate:
                if all(find_rule([rule], each) for each in changed_paths):
                    raise UnresolvableError("the branch changes no input of the command")
                sha = file.ours if self.regenerate else file.theirs
            elif versions := self.commits.read_versions(file):
                merged = keep_both(self.commits.reader, path, versions)
                sha = self.commits.write_blob(merged)
            else:
                raise UnresolvableError("it is binary, or too large")
        except UnresolvableError as error:
            self.errors[path] = error
            return None
        self.strategies[path] = rule.strategy or "regenerate"
        return f"{file.mode} {sha}"

    def _regenerate_files(self, tree: str, onto: Commit, conflict: MergeConflictError) -> str:
        """Return `tree` after the command of each rule that matches a path of `conflict`."""
        for rule in self.rules:
            paths = [path for path in conflict.files if find_rule(self.rules, path) is rule]
            if not (paths and rule.regenerate and self.regenerate):
                continue
            try:
                tree = self.regenerate(rule, self.commits.write_temporary_commit(tree, [onto.sha]))
                # The command may rewrite trunk's copy even without the branch, as in reformatting.
                baseline = self.regenerate(rule, onto)
                changed_paths = self.commits.list_changed_paths(baseline, tree)
                for path in paths:
                    if path not in changed_paths or self._has_removed_lines(tree, path):
                        raise UnresolvableError(
                            f"`{rule.regenerate}` would drop the branch's change to {path}"
                        )
            except UnresolvableError as error:
                for path in paths:
                    self.errors[path] = error
                    del self.strategies[path]
                raise conflict from None
        return tree

    def _has_removed_lines(self, tree: str, path: str) -> bool:
        """Return whether `path` in `tree` has a line that the branch removed, as in an upgrade."""
        names = (self.files[path].base, self.files[path].theirs, f"{tree}:{path}")
        blobs = self.commits.reader.read_objects(filter(None, names))
        base, theirs, generated = (set(blobs.get(name, b"").splitlines()) for name in names)
        return any(line.strip() for line in (base - theirs) & generated)
