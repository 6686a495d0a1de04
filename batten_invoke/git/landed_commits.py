"""Finding which commits are on trunk: as they are, rebased or squashed. It writes nothing.

The number of git commands does not depend on the number of branches.
"""

import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from itertools import pairwise
from typing import NamedTuple

from batten_invoke.clone import compute_digest
from batten_invoke.git.cli import Git
from batten_invoke.git.rewrites import RewrittenCommitMap
from batten_invoke.git.trunk import Trunk

MAX_COMPARED_COMMITS = 20_000  # Of trunk, from its tip.
_MAX_SQUASHED_COMMITS = 100
# What a rebase changes in a patch: line numbers, and the blob ids of a text file.
_PATCH_POSITION = re.compile(r"^index .*\n(?=--- )|^@@ .*? @@", re.MULTILINE)

_Range = tuple[str, str]  # The SHAs before and after a change.


class _Progress(NamedTuple):
    """`shas[0]` is included in the trunk commit at `depth`, and the rest are its descendants."""

    shas: Sequence[str]
    depth: int


def find_unlanded_heads(trunk: Trunk, tip: str, heads: Collection[str]) -> dict[str, bool]:
    """Return those of `heads` that have a change which `tip` lacks.

    Each maps to whether one of its earlier commits is known to have been rebased or squashed.
    """
    graph = _read_parents(trunk.git, [*heads, f"^{tip}"])
    history = _read_parents(trunk.git, [tip]) if graph else {}
    depths = {sha: depth for depth, sha in enumerate(history)}
    rewrites = RewrittenCommitMap(trunk)
    pending = {head: _find_start(head, graph, depths, rewrites) for head in heads if head in graph}
    max_depth = max((each.depth for each in pending.values() if len(each.shas) > 1), default=0)
    recent = list(history.items())[: min(max_depth, MAX_COMPARED_COMMITS)]
    index = _PatchIndex(trunk.git, {(p[0], sha): depths[sha] for sha, p in recent if p})
    unlanded = {}
    while pending := {head: each for head, each in pending.items() if len(each.shas) > 1}:
        index.load_ranges(r for each in pending.values() for r in _list_ranges(each.shas))
        for head, progress in list(pending.items()):
            pending[head] = _advance_progress(progress, index.matches)
            if pending[head] == progress:
                unlanded[head] = pending.pop(head).shas[0] in graph
    return unlanded


def _read_parents(git: Git, revisions: Iterable[str]) -> dict[str, list[str]]:
    """Map each commit of `revisions` to its parents, with every commit before its ancestors."""
    stdin = "".join(f"{revision}\n" for revision in revisions)
    lines = git("rev-list", "--topo-order", "--parents", "--stdin", stdin=stdin).splitlines()
    return {sha: parents for sha, *parents in map(str.split, lines)}


def _find_start(
    head: str,
    graph: Mapping[str, list[str]],
    depths: Mapping[str, int],
    rewrites: RewrittenCommitMap,
) -> _Progress:
    """Return the commits of `head` since the last that is on trunk, or is recorded as landed."""
    shas = [head]
    while (sha := shas[-1]) in graph:
        if (landed_sha := rewrites.find_landed_sha(sha)) in depths:
            return _Progress(shas[::-1], depths[str(landed_sha)])
        if not graph[sha]:  # It shares no history with trunk. Nothing matches at depth 0.
            return _Progress([head, head], 0)
        # A merge of trunk is compared as one change, with the trunk commit that it merged.
        shas.append(min(graph[sha], key=lambda parent: depths.get(parent, len(depths))))
    return _Progress(shas[::-1], depths.get(sha, 0))


def _list_ranges(shas: Sequence[str]) -> list[_Range]:
    """Return the changes that a rebase of `shas`, or a squash of the first few, would make."""
    return [*pairwise(shas), *((shas[0], sha) for sha in shas[2 : _MAX_SQUASHED_COMMITS + 1])]


def _advance_progress(progress: _Progress, matches: Mapping[_Range, list[int]]) -> _Progress:
    """Skip the leading commits of `progress` whose changes later trunk commits make, in order.

    The shortest range goes first, so that a later commit and its revert are not skipped with it.
    """
    shas, depth, start = progress.shas, progress.depth, 0
    for end in range(1, len(shas)):
        if later := [each for each in matches.get((shas[start], shas[end]), ()) if each < depth]:
            start, depth = end, max(later)
    return _Progress(shas[start:], depth)


class _PatchIndex:
    """Finds the trunk commits that make the same change as a range. `depths` has their ranges.

    Unlike `git patch-id`, it distinguishes changes of whitespace.
    """

    def __init__(self, git: Git, depths: Mapping[_Range, int]) -> None:
        self.matches: dict[_Range, list[int]] = {}  # The depths of each loaded range's equivalents.
        self._git = git
        self._depths = depths
        self._depths_by_patch: defaultdict[str, list[int]] = defaultdict(list)
        # Paths are much cheaper to list than patches, and exclude most commits.
        self._unread_by_paths: defaultdict[str, list[_Range]] = defaultdict(list)
        for commit_range, paths in self._read_diffs(depths, "--name-status").items():
            self._unread_by_paths[paths].append(commit_range)

    def load_ranges(self, ranges: Iterable[_Range]) -> None:
        """Add `ranges` to `matches`. An empty change matches nothing."""
        paths = self._read_diffs(set(ranges) - self.matches.keys(), "--name-status")
        self.matches |= {each: [] for each in paths}
        similar = {each: p for each, p in paths.items() if p and p in self._unread_by_paths}
        unread = [each for p in set(similar.values()) for each in self._unread_by_paths[p]]
        self._unread_by_paths.update({p: [] for p in similar.values()})
        # A rebase without conflicts preserves one line of context, but not three.
        patches = self._read_diffs([*unread, *similar], "--unified=1", "--full-index")
        digests = {each: compute_digest(_PATCH_POSITION.sub("", p)) for each, p in patches.items()}
        for each in unread:
            self._depths_by_patch[digests[each]].append(self._depths[each])
        self.matches |= {each: self._depths_by_patch[digests[each]] for each in similar}

    def _read_diffs(self, ranges: Collection[_Range], *options: str) -> dict[_Range, str]:
        if not ranges:
            return {}
        options += ("-r", "--always", "--no-renames", "--ignore-submodules=none")
        stdin = "".join(f"{after} {before}\n" for before, after in ranges)
        output = self._git("diff-tree", "--stdin", *options, stdin=stdin)
        diffs = re.split(r"^[0-9a-f]{40,64}\n", f"{output}\n", flags=re.MULTILINE)[1:]
        return dict(zip(ranges, diffs, strict=True))
