"""Mutation testing: apply each declared mutant in a temporary copy, and run its test."""

import builtins
import os
import re
import shutil
import symtable
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Literal, NamedTuple

from batten_invoke.checkouts.execution import CommandContext
from batten_invoke.checkouts.gate_command import NO_VERDICT_EXIT_STATUS
from batten_invoke.checkouts.run_logs import create_log, mark_log_failed, prune_logs
from batten_invoke.checkouts.working_copy import populate_working_copy
from batten_invoke.clone import Clone, remove_repository_variables
from batten_invoke.config import CONFIG_FILENAME, Config, MutantConfig, load_config
from batten_invoke.errors import InvalidRequestError
from batten_invoke.filesystem import read_tail, remove_path
from batten_invoke.gate.output_tail import strip_escape_codes
from batten_invoke.git.cli import Git
from batten_invoke.isolation.environment import capture_environment
from batten_invoke.isolation.python_isolation import PythonIsolation
from batten_invoke.messages import format_list
from batten_invoke.process import MAX_LOG_BYTES, ProcessResult
from batten_invoke.slots.context import SLOT_MARKERS
from batten_invoke.slots.semaphore import SlotSemaphore, load_queue_config

# The shell exits with 126 or 127 if it cannot start the command.
_NO_VERDICT_EXIT_STATUSES = (None, NO_VERDICT_EXIT_STATUS, 126, 127)
_PROBE_VARIABLES = ("BATTEN_FAILURES", "BATTEN_FOCUS")
_SNAPSHOT_IDENTITY = {
    f"GIT_{role}_{key}": value
    for role in ("AUTHOR", "COMMITTER")
    for key, value in {"NAME": "batten", "EMAIL": "batten@invalid"}.items()
}
# pytest prefixes an exception with "E", and an exception group indents it with "|".
_LINE_PREFIX = r"^[E| \t]*"
_INVALID_CODE_ERRORS = (
    "NameError|UnboundLocalError|ImportError|ModuleNotFoundError"
    "|SyntaxError|IndentationError|TabError|ReferenceError"
)
_LOAD_FAILURE_PATTERNS = {
    "a collection error": r"^_+ ERROR collecting |^ERROR: not found: |^ImportError while loading"
    r"|^!+ Interrupted: \d+ errors? during collection",
    "a missing module": r"^Error(: | \[ERR_MODULE_NOT_FOUND\]: )Cannot find (module|package) ",
    "a compile error": r"^error: could not compile |^FAIL\s.*\[build failed\]$",
}


class BrokenMutantError(InvalidRequestError):
    """The mutant's edit cannot be applied, or its result would prove nothing about the test."""

    code = "broken-mutant"


class MutantResult(NamedTuple):
    mutant: MutantConfig
    verdict: Literal["caught", "survived", "broken", "inconclusive"]
    reason: str = ""
    log: Path | None = None


def check_mutants(clone: Clone, names: Sequence[str] = ()) -> Iterator[MutantResult]:
    """Test the mutants in `names`, or all, on a snapshot of the worktree of `clone`."""
    config = load_config(clone.worktree)
    if not (mutants := _select_mutants(config.mutant, names)):
        return
    directory = Path(tempfile.mkdtemp(prefix="batten-mutants-")).resolve()
    try:
        sha = _commit_snapshot(clone, directory)
        runner = _MutantRunner(clone, config, directory / "copy" / directory.name, sha)
        for result in map(runner.check_mutant, mutants):
            if result.log:
                mark_log_failed(result.log)
            yield result
    finally:
        remove_path(directory)
        prune_logs(clone)


def _select_mutants(declared: Sequence[MutantConfig], names: Sequence[str]) -> list[MutantConfig]:
    declared_names = [mutant.name for mutant in declared]
    if unknown_names := [name for name in names if name not in declared_names]:
        raise InvalidRequestError(
            f"{CONFIG_FILENAME} has no mutant named {unknown_names[0]!r}. "
            f"It declares: {format_list(declared_names, 20) or 'none'}",
            code="unknown-mutant",
        )
    return [mutant for mutant in declared if not names or mutant.name in names]


def _commit_snapshot(clone: Clone, directory: Path) -> str:
    """Commit the worktree with its edits and new files, using a temporary index in `directory`."""
    git = Git(clone.worktree)
    env = {"GIT_INDEX_FILE": str(directory / "index"), **_SNAPSHOT_IDENTITY}
    with suppress(FileNotFoundError):
        shutil.copy2(git("rev-parse", "--path-format=absolute", "--git-path", "index"), directory)
    git("add", "--all", env=env)
    parents = ("-p", head) if (head := git.resolve_commit("HEAD")) else ()
    tree = git("write-tree", env=env)
    return git("commit-tree", "--no-gpg-sign", *parents, "-m", "Mutants", tree, env=env)


class _BytecodeCache:
    """Preserves Python's bytecode across resets, so that no run compiles the whole project."""

    def __init__(self, working_copy: Path, source_paths: Sequence[str]) -> None:
        self._directories = {(working_copy / path).parent for path in source_paths}
        self._entries: dict[Path, tuple[int, bytes]] = {}

    def save_files(self) -> None:
        for directory in self._directories:
            for path in directory.glob("__pycache__/*.pyc"):
                with suppress(OSError):
                    self._entries[path] = (self._get_source_ctime(path), path.read_bytes())

    def restore_files(self) -> None:
        # Python's own check has a resolution of one second, and would miss an edit of equal size.
        for path, (source_ctime, bytecode) in self._entries.items():
            with suppress(OSError):
                if self._get_source_ctime(path) == source_ctime:
                    path.parent.mkdir(exist_ok=True)
                    path.write_bytes(bytecode)

    @staticmethod
    def _get_source_ctime(path: Path) -> int:
        return path.parent.with_name(f"{path.name.partition('.')[0]}.py").stat().st_ctime_ns


class _MutantRunner:
    def __init__(self, clone: Clone, config: Config, working_copy: Path, sha: str) -> None:
        self._clone = clone
        self._config = config
        self._working_copy = working_copy
        self._sha = sha
        self._semaphore = SlotSemaphore(clone, load_queue_config(clone.worktree))
        self._environment = capture_environment(clone.worktree, ())
        self._baselines: dict[str, tuple[ProcessResult, Path]] = {}
        paths = Git(clone.worktree)("ls-tree", "-r", "-z", "--name-only", sha).split("\0")
        self._bytecode = _BytecodeCache(working_copy, [p for p in paths if p.endswith(".py")])

    def check_mutant(self, mutant: MutantConfig) -> MutantResult:
        self._reset_working_copy()
        path = Path(os.path.realpath(self._working_copy / mutant.file))
        if not path.is_relative_to(self._working_copy) or not path.is_file():
            reason = "the worktree has no such file, or git ignores it. Correct `file`"
            return MutantResult(mutant, "broken", reason)
        try:
            mutated_source = apply_mutant(mutant, path.read_bytes())
        except BrokenMutantError as error:
            return MutantResult(mutant, "broken", str(error))

        if mutant.test not in self._baselines:
            self._baselines[mutant.test] = self._run_test(mutant)
            self._bytecode.save_files()
            self._reset_working_copy()
        baseline, baseline_log = self._baselines[mutant.test]
        if baseline.exit_status != 0:
            reason = f"the test fails without the edit ({baseline.format_reason()})"
            return MutantResult(mutant, "inconclusive", reason, baseline_log)

        path.write_bytes(mutated_source)
        result, log = self._run_test(mutant)
        if result.exit_status == 0:
            reason = "the test passes with the edit. Make it fail without this guard"
            return MutantResult(mutant, "survived", reason, log)
        if result.in_setup or result.exit_status in _NO_VERDICT_EXIT_STATUSES:
            reason = f"the test gave no verdict ({result.format_reason()})"
            return MutantResult(mutant, "inconclusive", reason, log)
        if kind := find_invalid_code_error(mutant, _read_log(log), _read_log(baseline_log)):
            reason = f"the edit causes {kind}, which proves nothing. Correct `replace`"
            return MutantResult(mutant, "broken", reason, log)
        return MutantResult(mutant, "caught")

    def _reset_working_copy(self) -> None:
        keep = self._config.checkout.keep
        populate_working_copy(self._clone, self._working_copy, self._sha, keep)

    def _run_test(self, mutant: MutantConfig) -> tuple[ProcessResult, Path]:
        """Run setup and the test of `mutant` in a slot. Return the result and the log."""
        label, setup = f"mutant {mutant.name}", self._config.checkout.setup
        self._bytecode.restore_files()
        support_directory = self._working_copy.with_name("support")
        remove_path(support_directory)
        isolation = PythonIsolation(
            self._clone,
            self._working_copy,
            support_directory,
            self._environment,
            installing=bool(setup),
        )
        variables = {k: v for k, v in os.environ.items() if k not in _PROBE_VARIABLES}
        env = isolation.apply_to_variables(remove_repository_variables(variables)) | SLOT_MARKERS
        log = create_log(self._clone, label)
        with self._semaphore.acquire_slot(label) as slot:
            context = CommandContext(
                self._working_copy,
                env,
                log,
                descriptors=slot.descriptors,
                on_start=slot.register_process,
            )
            result = context.run_with_setup(
                setup, mutant.test, mutant.timeout, setup_timeout=self._config.land.timeout
            )
        isolation.raise_if_bypassed()
        return result, log


def _read_log(log: Path) -> str:
    return read_tail(log, MAX_LOG_BYTES).decode(errors="replace")


def apply_mutant(mutant: MutantConfig, source: bytes) -> bytes:
    """Return `source` with the edit of `mutant`. Raises BrokenMutantError."""
    find, replace = mutant.find.encode(), mutant.replace.encode()
    if find not in source:
        find, replace = find.replace(b"\n", b"\r\n"), replace.replace(b"\n", b"\r\n")
    if (count := source.count(find)) != 1:
        raise BrokenMutantError(f"`find` occurs {count} times, not once. Correct `find`")
    if find == replace:
        raise BrokenMutantError("`replace` equals `find`. Correct `replace`")
    mutated = source.replace(find, replace)
    if mutant.file.endswith(".py") and (undefined := _find_undefined_names(source)) is not None:
        # Checked statically too, because the code under test may catch a NameError or hide it.
        if (mutated_undefined := _find_undefined_names(mutated)) is None:
            raise BrokenMutantError("the edit is a syntax error. Correct `replace`")
        if names := sorted(mutated_undefined - undefined):
            raise BrokenMutantError(f"the edit leaves `{names[0]}` undefined. Correct `replace`")
    return mutated


def find_invalid_code_error(mutant: MutantConfig, output: str, baseline_output: str) -> str | None:
    """Return the kind of error in `output` which shows that `mutant` is invalid code, if any.

    An error that the passing run also printed, in `baseline_output`, does not count.
    """
    baseline_lines = set(strip_escape_codes(baseline_output).splitlines())
    lines = strip_escape_codes(output).splitlines()
    text = "\n".join(line for line in lines if line not in baseline_lines)
    for name in re.findall(rf"{_LINE_PREFIX}({_INVALID_CODE_ERRORS}): ", text, re.MULTILINE):
        # A mutant that removes the handler of an error is meant to cause that error.
        handlers = (name, "ImportError") if name == "ModuleNotFoundError" else (name,)
        if not any(handler in mutant.find for handler in handlers):
            return str(name)
    new_names = set(re.findall(r"\w+", mutant.replace)) - set(re.findall(r"\w+", mutant.find))
    missing_attribute = rf"{_LINE_PREFIX}AttributeError: (?!'NoneType').* has no attribute '(\w+)'"
    if not new_names.isdisjoint(re.findall(missing_attribute, text, re.MULTILINE)):
        return "AttributeError"
    patterns = _LOAD_FAILURE_PATTERNS.items()
    return next((kind for kind, regex in patterns if re.search(regex, text, re.MULTILINE)), None)


def _find_undefined_names(source: bytes) -> set[str] | None:
    """Return the globals that `source` reads and never binds, or None if it does not compile."""
    try:
        compile(source, "mutant", "exec", dont_inherit=True)
        module = symtable.symtable(source.decode(errors="replace").lstrip("\ufeff"), "", "exec")
    except (SyntaxError, ValueError):
        return None
    if re.search(rb"^\s*from \S+ import \*", source, re.MULTILINE):
        return set()
    referenced, bound, scopes = set(), set(dir(builtins)), [module]
    while scopes:
        scope = scopes.pop()
        scopes += scope.get_children()
        for symbol in scope.get_symbols():
            if scope is module or symbol.is_global():
                if symbol.is_assigned() or symbol.is_imported():
                    bound.add(symbol.get_name())
                elif symbol.is_referenced():
                    referenced.add(symbol.get_name())
    return {name for name in referenced - bound if not name.startswith("__")}
