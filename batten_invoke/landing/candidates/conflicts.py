"""Describing conflicts for their authors, and predicting them without landing.

These functions read many objects, so call them under `share_object_reader`.
"""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice

from batten_invoke.config import ConflictConfig
from batten_invoke.errors import InvalidRequestError
from batten_invoke.git.cli import GitError
from batten_invoke.git.commits import CommitStore, ConflictedFile, MergeConflictError
from batten_invoke.git.line_merge import format_conflicts, merge_lines
from batten_invoke.git.rebase import Rebaser
from batten_invoke.git.remote import is_sha
from batten_invoke.git.trunk import Trunk
from batten_invoke.landing.candidates.resolution import ConflictResolver, find_rule
from batten_invoke.landing.queue_store import QueueStore
from batten_invoke.landing.submission import Conflict, Outcome, Submission
from batten_invoke.messages import truncate_text

MAX_REPORTED_CONFLICTS = 20
MAX_DIFF_LENGTH = 2000
_MAX_SUBJECT_LENGTH = 200
_MAX_SEARCHED_OUTCOMES = 50
_MAX_SEARCHED_COMMITS = 100  # Of one landed branch.
_MAX_WARNING_MERGES = 3  # How many overlapping submissions the warning at submission tries.


@dataclass(frozen=True)
class OtherSide:
    """What a submission is merged with: trunk, or a queued submission."""

    name: str
    sha: str
    is_queued: bool = False
    landed: Sequence[Outcome] = ()  # They tell which branch a commit on trunk came from.


def describe_conflicts(
    resolver: ConflictResolver, submission: Submission, other: OtherSide
) -> list[Conflict]:
    """Return the conflicts that `resolver` met in `submission`, the unresolved ones first."""
    commits, conflicts = resolver.commits, []
    paths = sorted(resolver.files, key=resolver.strategies.__contains__)
    for path in paths[:MAX_REPORTED_CONFLICTS]:
        diff, reason = _format_diff(commits, resolver.files[path], other.name, submission.branch)
        if path in resolver.errors:
            reason = f"Its [[conflict]] rule failed: {resolver.errors[path]}."
        revisions = (other.sha, f"^{submission.head}", "--", path)
        sha = commits.reader("rev-list", "-1", *revisions, env={"GIT_LITERAL_PATHSPECS": "1"})
        commit = commits[sha or other.sha]  # A renamed directory leaves no commit for `path`.
        branch = other.name if other.is_queued else _find_branch(commits, commit.sha, other.landed)
        subject = truncate_text(commit.subject, _MAX_SUBJECT_LENGTH)
        strategy = resolver.strategies.get(path)
        conflicts.append(
            Conflict(path, diff, commit.sha, subject, branch, reason, other.is_queued, strategy)
        )
    return conflicts


def predict_conflicts(
    trunk: Trunk, submission: Submission, tip: str, queued: Iterable[Submission]
) -> list[Conflict]:
    """Return every conflict of `submission` with trunk's `tip`, and then with each of `queued`.

    No command runs. Raises InvalidRequestError if landing would refuse it for another reason.
    """
    commits = CommitStore(trunk.clone, can_sign=False)
    resolver = ConflictResolver(commits, _read_rules(trunk, tip))
    try:
        Rebaser(trunk, commits).rebase_branch(submission, tip, tip, (), resolver.merge_trees)
    except MergeConflictError as error:
        resolver.files = error.files
    landed = QueueStore(trunk).list_outcomes(_MAX_SEARCHED_OUTCOMES)
    conflicts = describe_conflicts(resolver, submission, OtherSide(trunk.name, tip, False, landed))
    for other, paths in _find_overlaps(commits, submission, _list_others(submission, queued)):
        conflicts += _merge_with_queued(commits, resolver.rules, submission, other, tip, paths)
    return conflicts


def find_queued_conflicts(
    trunk: Trunk, submission: Submission, tip: str, queued: Iterable[Submission]
) -> list[Conflict]:
    """Return the conflicts of `submission` with the first of `queued` that has any.

    Paths that a rule matches are not merged, and neither are more than a few submissions, so a
    burst costs little.
    """
    if not (others := _list_others(submission, queued)):
        return []
    commits, rules = CommitStore(trunk.clone, can_sign=False), _read_rules(trunk, tip)
    overlaps = (
        (other, uncovered)
        for other, paths in _find_overlaps(commits, submission, others)
        if (uncovered := {path for path in paths if not find_rule(rules, path)})
    )
    for other, paths in islice(overlaps, _MAX_WARNING_MERGES):
        if conflicts := _merge_with_queued(commits, rules, submission, other, tip, paths):
            return conflicts
    return []


def _read_rules(trunk: Trunk, tip: str) -> tuple[ConflictConfig, ...]:
    with suppress(InvalidRequestError):  # The driver reports an invalid policy.
        if policy := trunk.read_policy(tip):
            return policy.conflict
    return ()


def _list_others(submission: Submission, queued: Iterable[Submission]) -> list[Submission]:
    """Return those of `queued` that are neither the branch of `submission` nor in its stack."""
    return [
        other
        for other in queued
        if other.branch != submission.branch and other.commits and submission.commits
        if other.head not in submission.commits and submission.head not in other.commits
    ]


def _find_overlaps(
    commits: CommitStore, submission: Submission, others: Iterable[Submission]
) -> Iterator[tuple[Submission, set[str]]]:
    """Yield each of `others` that changes some of the paths of `submission`, with those paths."""

    def list_paths(each: Submission) -> tuple[str, ...]:
        return commits.list_changed_paths(each.fork_sha, each.head) if each.fork_sha else ()

    own_paths = set(list_paths(submission))
    for other in others:
        if paths := own_paths.intersection(list_paths(other)):
            yield other, paths


def _merge_with_queued(
    commits: CommitStore,
    rules: Sequence[ConflictConfig],
    submission: Submission,
    other: Submission,
    tip: str,
    paths: set[str],
) -> list[Conflict]:
    """Return the conflicts in `paths` that `submission` would have once `other` has landed."""
    assert submission.fork_sha and other.fork_sha
    onto, resolver = commits[other.head], ConflictResolver(commits, rules)
    # Two branches may be stacked on the same unlanded commits.
    base = next((sha for sha in reversed(submission.commits) if sha in other.commits), None)
    with suppress(MergeConflictError):
        if not base and other.fork_sha != submission.fork_sha:
            merge_trees = ConflictResolver(commits, rules).merge_trees
            tree = merge_trees(commits[tip], other.head, [other.fork_sha])
            onto = commits.write_temporary_commit(tree, [tip])
        resolver.merge_trees(onto, submission.head, [base or submission.fork_sha])
    resolver.files = {path: file for path, file in resolver.files.items() if path in paths}
    return describe_conflicts(resolver, submission, OtherSide(other.branch, other.head, True))


def _format_diff(
    commits: CommitStore, file: ConflictedFile, our_label: str, their_label: str
) -> tuple[str, str]:
    """Return the conflicting lines of `file`, or else the reason that there are none."""
    if not (file.ours and file.theirs):
        present, absent = (our_label, their_label) if file.ours else (their_label, our_label)
        if file.base and (file.ours or file.theirs):
            return "", f"It is changed in {present}, and deleted or renamed in {absent}."
        return "", "One side renamed it or its directory, or has a directory there."
    if not (file.mode and (versions := commits.read_versions(file))):
        return "", "It is a symbolic link, a submodule, binary, or too large to show."
    diff = format_conflicts(merge_lines(commits.reader, versions), our_label, their_label)
    return truncate_text(diff, MAX_DIFF_LENGTH), ""


def _find_branch(commits: CommitStore, sha: str, landed: Sequence[Outcome]) -> str | None:
    """Return the branch whose outcome in `landed` put the commit `sha` on trunk, if any."""
    for outcome in reversed(landed):
        if outcome.kind != "landed" or outcome.was_already_on_trunk or not is_sha(outcome.sha):
            continue
        current = outcome.sha
        with suppress(GitError):  # Trunk may have been rewound, and the commit pruned.
            for _ in range(_MAX_SEARCHED_COMMITS if outcome.base_sha else 1):
                if current == sha:
                    return outcome.branch
                current = next(iter(commits[current].parents), outcome.base_sha)
                if current == outcome.base_sha:
                    break
    return None
