"""Changes to a real project: bugs that its suite detects, and harmless edits.

Nothing here depends on how the merge queue ranks tests.
"""

import json
import os
import random
import re
import shlex
import signal
import subprocess
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from pathlib import Path

from pygments.lexers import get_lexer_for_filename
from pygments.token import Comment, Literal

from tests.sandbox import Repository

SOURCE_FILE = re.compile(r"\.(py|[cm]?[jt]s)$")
TEST_FILE = re.compile(r"(^|/)(tests?|__tests__)/|\.(test|spec)\.")
AUXILIARY_FILE = re.compile(
    r"^(\.|docs?/|examples?/|benchmarks?/|scripts/|tools/)|^[^/]*$|\.d\.ts$"
)
FIX_SUBJECT = re.compile(r"\b(fix|bug)", re.IGNORECASE)
# A failure in the output of pytest, jest or vitest; of a pytest subtest; or of node:test (TAP).
FAILURE_LINE = re.compile(
    r"^(?:FAILED|ERROR| ?FAIL) +(\S+)|[])] (\S+\.py::\S+)|^ *location: '(.+?):\d", re.MULTILINE
)
TEST_EDIT_PROBABILITY = 0.4
INVERSES = [
    ("==", "!="),
    ("===", "!=="),
    ("<", ">="),
    (">", "<="),
    ("+", "-"),
    ("and", "or"),
    ("&&", "||"),
    ("True", "False"),
    ("true", "false"),
]
MUTATIONS = dict(INVERSES) | {second: first for first, second in INVERSES}
# An inverted `__name__ == "__main__"` would run a maintenance script, which may download files.
MUTABLE_TOKEN = re.compile(
    rf"(?<=[ (=])(?<!__name__ )({'|'.join(map(re.escape, MUTATIONS))})(?=[\s,;)])"
)
STATEMENT_START = re.compile(r"^ *(?=(def|return|const) )", re.MULTILINE)


@dataclass(frozen=True)
class Bug:
    name: str
    kind: str  # "revert" or "mutation".
    origin: str  # The reverted commit, or the mutated line.
    patch: str
    failing_tests: list[str]  # With a fail-fast command, only the first.

    def write_file(self, directory: Path) -> None:
        (directory / f"{self.name}.json").write_text(json.dumps(asdict(self), indent=2))


def load_bugs(directory: Path) -> list[Bug]:
    return [Bug(**json.loads(path.read_text())) for path in sorted(directory.glob("*.json"))]


def list_modules(repository: Repository, *, tests: bool = False) -> list[str]:
    """Return the library's source files at HEAD or, with `tests`, the test files."""
    paths = sorted(filter(SOURCE_FILE.search, repository.list_files("HEAD")))
    if tests:
        return [path for path in paths if TEST_FILE.search(path) and "test" in Path(path).name]
    return [
        path for path in paths if not TEST_FILE.search(path) and not AUXILIARY_FILE.search(path)
    ]


def find_code_matches(path: Path, pattern: re.Pattern) -> list[re.Match]:
    """Return the matches of `pattern` in `path` that end outside strings and comments."""
    text = path.read_text()
    is_code = bytearray(b"\1" * (len(text) + 1))
    for offset, kind, token in get_lexer_for_filename(path).get_tokens_unprocessed(text):
        if kind in Comment or kind in Literal:
            is_code[offset : offset + len(token)] = bytes(len(token))
    return [match for match in pattern.finditer(text) if is_code[match.end()]]


def insert_comment(worktree: Repository, paths: list[str], rng: random.Random) -> None:
    """Insert a comment before a random statement in a random one of `paths`."""
    matches = []
    while not matches:
        path = worktree.path / rng.choice(paths)
        matches = find_code_matches(path, STATEMENT_START)
    match, marker = rng.choice(matches), "#" if path.suffix == ".py" else "//"
    comment = f"{marker} Edit {rng.randrange(10**6)}.\n{match[0]}"
    path.write_text(match.string[: match.end()] + comment + match.string[match.end() :])


def commit_harmless_edit(
    worktree: Repository, message: str, branches: list[str], rng: random.Random
) -> None:
    """Commit a comment in a module, and sometimes in a test, with no conflict with `branches`."""
    while True:
        insert_comment(worktree, list_modules(worktree), rng)
        if rng.random() < TEST_EDIT_PROBABILITY:
            insert_comment(worktree, list_modules(worktree, tests=True), rng)
        worktree.run_git("commit", "-am", message)
        merges = (worktree.start_process("git", "merge-tree", "HEAD", each) for each in branches)
        if all(merge.status == 0 for merge in merges):
            return
        worktree.run_git("reset", "--hard", "HEAD~")


def apply_reverts(clone: Repository, rng: random.Random) -> Iterator[tuple[str, list[str]]]:
    """Revert the source half of each fix, in random order. Yield its SHA and its test files."""
    modules, test_files = set(list_modules(clone)), set(list_modules(clone, tests=True))
    log = clone.run_git("log", "-2000", "--no-merges", "--name-only", "--format=%x00%h %s")
    commits = [entry.strip().splitlines() for entry in log.split("\0")[1:]]
    for header, *paths in rng.sample(commits, len(commits)):
        sha, sources = header.split()[0], modules.intersection(paths)
        if sources and FIX_SUBJECT.search(header) and any(map(TEST_FILE.search, paths)):
            diff = ["git", "show", "--format=", sha, "--", *sources]
            patch = subprocess.check_output(diff, cwd=clone.path)
            apply = ["git", "apply", "--reverse"]
            if not subprocess.run(
                apply, cwd=clone.path, input=patch, capture_output=True
            ).returncode:
                yield sha, sorted(test_files.intersection(paths))


def apply_mutations(clone: Repository, rng: random.Random) -> Iterator[tuple[str, list[str]]]:
    """Invert each of the library's operators and booleans, in random order, and yield its line."""
    paths = list_modules(clone)
    sites = [(p, m) for p in paths for m in find_code_matches(clone.path / p, MUTABLE_TOKEN)]
    for path, match in rng.sample(sites, len(sites)):
        before, after = match.string[: match.start()], match.string[match.end() :]
        (clone.path / path).write_text(before + MUTATIONS[match[0]] + after)
        line_number = before.count("\n") + 1
        yield f"{path}:{line_number}", []


def list_failing_tests(clone: Repository, command: str, timeout: float) -> list[str]:
    """Run `command`, and return the failures that it reports: none if it exceeds `timeout`."""
    process = clone.start_process("sh", "-c", command, env={"PYTHONDONTWRITEBYTECODE": "1"})
    try:
        process.popen.wait(timeout)
    except subprocess.TimeoutExpired:
        os.killpg(process.popen.pid, signal.SIGKILL)
        return []
    output = (process.stdout + process.stderr).replace(f"{clone.path}/", "")
    return sorted({"".join(groups) for groups in FAILURE_LINE.findall(output)})


def find_bugs(
    clone: Repository, kind: str, command: str, timeout: float, last_name: str
) -> Iterator[Bug]:
    """Yield the random changes of `kind` after `last_name` that make `command` fail."""
    apply_changes = {"revert": apply_reverts, "mutation": apply_mutations}[kind]
    for index, (origin, test_files) in enumerate(apply_changes(clone, random.Random(0))):
        if (name := f"{kind}-{index:02}") > last_name:
            patch = subprocess.check_output(["git", "diff"], cwd=clone.path, text=True)
            # Trying a fix's own tests first saves time, and does not affect which bugs are kept.
            commands = [f"{command} {shlex.join(test_files)}"] * bool(test_files) + [command]
            results = (list_failing_tests(clone, each, timeout) for each in commands)
            failing_tests = next(filter(None, results), [])
            print(kind, origin, *failing_tests[:1] or ["is not detected"], flush=True)
            if failing_tests:
                yield Bug(name, kind, origin, patch, failing_tests)
        clone.run_git("reset", "-q", "--hard")
