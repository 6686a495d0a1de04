"""Estimating which test files a change is likely to break, from names and from history. Pure."""

import posixpath
import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence

from batten_invoke.gate.steps import get_test_path

# The probability that a test file fails if a related change is bad, by the kind of relation.
CAUGHT_SCORE = 0.7  # It has caught a change of the same path.
NAME_SCORE = 0.6  # It has the same name. A partial match, or its directory, gets a part.
COMMIT_SCORE = 0.6  # It was in every commit of that path. Fewer commits give a part of this.
MAX_INFERRED_SCORE = 0.9  # Only an edit of the file itself scores 1.
MAX_COMMIT_PATHS = 30  # A larger commit is a mechanical change, which relates nothing.
MAX_RELATED_FILES = 32

_WORD = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])|\d+")
_TEST_WORDS = {"test", "spec"}
_PACKAGE_FILES = {"__init__", "index", "lib", "main", "mod"}  # These take their directory's name.


class TestRelations:
    """The relations of the test `files`, given as selectors, to the paths of a repository.

    `commits` has the paths of each recent commit. `catches` has the files that caught each path.
    """

    __test__ = False

    def __init__(
        self,
        files: Iterable[str],
        commits: Iterable[Sequence[str]],
        catches: Mapping[str, Collection[str]],
    ) -> None:
        self._catches = catches
        self._files_by_path = {get_test_path(file): file for file in files}
        self._words = {file: _split_name(path) for path, file in self._files_by_path.items()}
        self._files_by_word = defaultdict(list)
        self._files_by_directory = defaultdict(list)
        for path, file in self._files_by_path.items():
            self._files_by_directory[_split_name(posixpath.dirname(path))].append(file)
            for word in self._words[file]:
                self._files_by_word[word].append(file)
        self._commits_by_path = defaultdict(list)
        for paths in commits:
            if len(paths) <= MAX_COMMIT_PATHS:
                tests = [self._files_by_path[p] for p in paths if p in self._files_by_path]
                for path in paths:
                    self._commits_by_path[path].append(tests)

    def score_files(self, changed_paths: Collection[str]) -> dict[str, float]:
        """Return the most related files, each with the probability that it catches the change."""
        misses: dict[str, float] = defaultdict(lambda: 1)
        for path in changed_paths:
            for file, score in self._list_signals(path):
                misses[file] *= 1 - score
        scores = {file: min(1 - miss, MAX_INFERRED_SCORE) for file, miss in misses.items()}
        scores |= {self._files_by_path[p]: 1 for p in changed_paths if p in self._files_by_path}
        ranked = sorted(scores, key=lambda file: (-scores[file], file))
        return {
            f: scores[f] for i, f in enumerate(ranked) if i < MAX_RELATED_FILES or scores[f] == 1
        }

    def _list_signals(self, path: str) -> Iterator[tuple[str, float]]:
        if path in self._files_by_path:
            return  # One test file does not break another.
        yield from ((f, CAUGHT_SCORE) for f in self._catches.get(path, ()) if f in self._words)
        words = _split_name(path)
        for file in {file for word in words for file in self._files_by_word.get(word, ())}:
            overlap = len(words & self._words[file]) / len(words | self._words[file])
            yield file, NAME_SCORE * overlap**2
        siblings = self._files_by_directory.get(words, ()) if words else ()
        yield from ((file, NAME_SCORE / len(siblings) ** 0.5) for file in siblings)
        commits = [tests for tests in self._commits_by_path.get(path, ()) if tests]
        shares: dict[str, float] = defaultdict(float)
        for tests in commits:
            for file in tests:
                shares[file] += 1 / len(tests) / (len(commits) + 1)
        yield from ((file, COMMIT_SCORE * share) for file, share in shares.items())


def infer_new_files(files: Iterable[str], paths: Iterable[str]) -> dict[str, str]:
    """Map the selector of each of `paths` that is named like one of `files` to that file."""
    siblings = {_get_pattern(get_test_path(file)): file for file in files}
    return {
        sibling.removesuffix(get_test_path(sibling)) + path: sibling
        for path in paths
        if (sibling := siblings.get(_get_pattern(path)))
    }


def _get_pattern(path: str) -> tuple[str, ...]:
    directory, name = posixpath.split(path)
    return directory, posixpath.splitext(name)[1], *re.findall("test|spec", name)


def _split_name(path: str) -> frozenset[str]:
    """Return the words of the name of `path`, so that test_foo_bars.py matches fooBar.js."""
    directory, name = posixpath.split(path)
    stem = posixpath.splitext(name)[0]
    if stem.partition(".")[0] in _PACKAGE_FILES:
        stem = posixpath.basename(directory)
    return frozenset(word.lower().removesuffix("s") for word in _WORD.findall(stem)) - _TEST_WORDS
