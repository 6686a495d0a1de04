"""What the planner is told about the tests and about trunk, and learning that from each result."""

from collections import defaultdict
from collections.abc import Collection, Iterable
from contextlib import suppress
from dataclasses import replace
from functools import cached_property

from batten_invoke.config import Config
from batten_invoke.gate.related_tests import TestRelations, infer_new_files
from batten_invoke.gate.runner import RunResult, Verdict
from batten_invoke.gate.steps import build_selectors, get_file_selector, get_test_path, list_steps
from batten_invoke.gate.suite_history import TestHistory
from batten_invoke.git.cli import GitError
from batten_invoke.git.trunk import Trunk
from batten_invoke.landing.candidates.builder import CandidateBuilder
from batten_invoke.landing.driver.added_tests import find_adding_commits
from batten_invoke.landing.driver.queue_state import QueueState, RunRecord
from batten_invoke.landing.trunk_failures import (
    find_trunk_selectors,
    record_trunk_failure,
    record_trunk_pass,
)
from batten_invoke.planner.early_probes import compute_budget
from batten_invoke.planner.model import Plan, PlannerInput

MAX_COMMITS = 1000
TRACEBACK_SCORE = 0.5  # For a change of a path that the output of a failure names.
MAX_LEARNED_PATHS = 20  # A larger change does not show which of its paths a test depends on.


class TestAdvisor:
    """This only saves runs, so an error from git leaves the planner uninformed or cautious."""

    __test__ = False

    def __init__(self, trunk: Trunk, state: QueueState, builder: CandidateBuilder) -> None:
        self._trunk, self._state, self._builder = trunk, state, builder
        self._history = TestHistory(trunk.clone.state_directory)
        self._durations: tuple[dict[str, float], float] | None = None

    def find_trunk_failure(self, sha: str, fingerprint: str) -> tuple[str, ...] | None:
        """Return `PlannerInput.known_trunk_failure` for `sha` in the environment `fingerprint`."""
        return find_trunk_selectors(self._trunk, sha, fingerprint)

    def add_test_durations(self, inputs: PlannerInput, policy: Config) -> PlannerInput:
        """Return `inputs` with the durations, and relate new entries, if a probe could be early."""
        if policy.checks or compute_budget(inputs) <= 0:
            return inputs
        if self._durations is None:
            self._durations = self._history.read_durations(step.name for step in list_steps(policy))
        seconds, overhead = self._durations
        inputs = replace(inputs, probe_overhead=inputs.probe_overhead + overhead)
        if not seconds or compute_budget(inputs) <= 0:
            return inputs
        entries = self._state.list_plannable_entries()
        new_ids = [entry.id for entry in entries if entry.change.related_tests is None]
        if paths := {id: self._list_paths(id) or () for id in new_ids}:
            new_files = infer_new_files(seconds, {path for each in paths.values() for path in each})
            seconds |= {file: seconds.get(file, seconds[like]) for file, like in new_files.items()}
            relations = TestRelations(seconds, self._commits, self._history.read_catches())
            for id, changed_paths in paths.items():
                self._state.set_related_tests(id, relations.score_files(changed_paths))
        return replace(inputs, test_seconds=seconds)

    def analyze_result(self, record: RunRecord, result: RunResult) -> None:
        """Annotate the run of `record` with the changes that relate to the failures in `result`."""
        run = record.run
        files = set(map(get_file_selector, result.selectors))
        if result.verdict is Verdict.PASSED and not (record.request.members or run.stale):
            record_trunk_pass(self._trunk, record.request)
        if run.is_full and not result.failures:
            self._durations = None  # A pass has recorded new ones.
        elif run.is_early and result.is_provisional:
            self._exclude_files(run.spec.test_files)
        elif run.spec.selected_test_ids and not run.spec.changes:
            self._exclude_files(files)
        elif result.failures and run.spec.changes and not run.spec.selected_test_ids:
            scores = self._score_culprits(run.spec.changes, files, result.tail)
            # A pass in a clean checkout must not make an added test look flaky.
            is_comparable = run.is_full and not (run.stale or result.used_kept_paths)
            added_tests = self._find_added_tests(record, result) if is_comparable else {}
            self._state.annotate_run(run.number, culprit_scores=scores, added_tests=added_tests)

    def record_rejections(self, plan: Plan) -> None:
        """Remember the failure of trunk that `plan` confirms, and which tests caught its blames."""
        for number in {attribution.run for attribution in plan.no_verdict}:
            record = self._state.runs[number]
            is_trunk_failure = record.run.verdict is Verdict.FAILED and not record.request.members
            if record.result and is_trunk_failure:
                record_trunk_failure(self._trunk, record.request, record.result)
        for blame in plan.blame:
            files = set(map(get_file_selector, self._state.runs[blame.run].run.failures))
            paths = self._list_paths(blame.change)
            if files and paths and len(paths) <= MAX_LEARNED_PATHS:
                self._history.record_catches(paths, files)

    @cached_property
    def _commits(self) -> list[list[str]]:
        """The paths of each recent commit of trunk."""
        options = ("-z", "--format=tformat:/", "--name-only", "--no-merges", "--no-renames")
        with suppress(GitError):
            log = self._trunk.git(
                "log", f"-{MAX_COMMITS}", *options, self._trunk.tracking_ref, "--"
            )
            return [commit.strip("\0\n").split("\0") for commit in log.split("/\0")]
        return []

    def _exclude_files(self, files: Iterable[str]) -> None:
        """Keep `files` out of early probes, which they would fail or delay."""
        self._history.exclude_files(files)
        self._durations = None

    def _score_culprits(
        self, ids: Iterable[str], files: Collection[str], output: str
    ) -> dict[str, dict[str, float]]:
        """Return `Run.culprit_scores` for the failed `files`, whose tracebacks are in `output`."""
        relations = TestRelations(files, self._commits, self._history.read_catches())
        scores: dict[str, dict[str, float]] = defaultdict(dict)
        for id in ids:
            if (paths := self._list_paths(id)) is None:
                paths = tuple(map(get_test_path, files))  # An edited test needs more evidence.
            related = relations.score_files(paths)
            if any(f"{path}:" in output for path in paths):
                related = {f: max(related.get(f, 0), TRACEBACK_SCORE) for f in files}
            for file, score in related.items():
                scores[file][id] = score
        return scores

    def _list_paths(self, id: str) -> tuple[str, ...] | None:
        """Return the paths that the submission `id` changes, or None if they are unknown."""
        for submission in self._state.get_submissions([id]):
            with suppress(GitError):
                base = submission.fork_sha or self._trunk.tracking_ref
                return self._builder.list_changed_paths(base, submission.head)
        return None

    def _find_added_tests(self, record: RunRecord, result: RunResult) -> dict[str, str]:
        request, ids = record.request, record.run.spec.changes
        # The first members of the run may have landed since it started.
        shas = [request.base_sha, *(member.sha for member in request.members)][-len(ids) - 1 :]
        with suppress(GitError):
            indexes = find_adding_commits(self._trunk.git, shas[0], shas[1:], result.failures)
            selectors = build_selectors(request.policies[0], result.step, result.failures)
            pairs = zip(selectors or result.failures, indexes, strict=False)
            return {selector: ids[index] for selector, index in pairs}
        return {}
