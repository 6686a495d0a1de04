"""Finding which member of a candidate adds a test, from the test's id and the commits' text.

A wrong answer would blame a change for trunk's flaky test, so any doubt means "not added".
"""

import re
from bisect import bisect_left
from collections.abc import Sequence
from functools import partial

from batten_invoke.git.cli import Git

_MAX_TESTS = 16  # Each costs a few git commands.


def find_adding_commits(
    git: Git, base_sha: str, shas: Sequence[str], test_ids: Sequence[str]
) -> list[int]:
    """Return for each of `test_ids` the index of the first of `shas` that has it.

    Return an empty list unless `base_sha` has none of them.
    """
    indexes = []
    for test_id in test_ids if len(test_ids) <= _MAX_TESTS else ():
        has_test = partial(_is_added, git, test_id, base_sha)
        if not has_test(shas[-1]):
            return []
        indexes.append(bisect_left(shas[:-1], True, key=has_test))
    return indexes


def _is_added(git: Git, test_id: str, base_sha: str, sha: str) -> bool:
    def list_paths(*options: str) -> list[str]:
        output = git("diff-tree", "-r", "-z", "--name-only", *options, base_sha, sha)
        return output.split("\0")[:-1]

    test_id = re.sub(r"^\[\w+\] ", "", test_id)  # The name of the test runner.
    if not (name := _parse_test_name(test_id)):
        is_test_file = bool(re.search("test|spec", test_id, re.IGNORECASE))
        return is_test_file and test_id in list_paths("--find-renames", "--diff-filter=A")
    if not (paths := list_paths("--no-renames", f"-S{name}")):
        return False
    # If the id names one of those files, a test of the same name elsewhere is another test.
    scope = paths if any(path in test_id for path in paths) else []
    result = git.run_command(
        "grep", "-qF", "-e", name, base_sha, "--", *(f":(top,literal){path}" for path in scope)
    )
    return result.exit_status == 1


def _parse_test_name(test_id: str) -> str:
    """Return the part of `test_id` that its definition contains, or "" if it may be a file."""
    *qualifiers, name = re.split(r"::| > |#", re.sub(r"\[.*\]$|\(\)$", "", test_id))
    # A dotted Python name, or a Go function with its package and subtest.
    if match := re.search(r"[. ](test_\w+|[Tt]est[A-Z]\w*)(/.*)?$", name):
        return match[1]
    return name if qualifiers else ""
