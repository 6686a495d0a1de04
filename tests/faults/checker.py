"""Checking a finished history. It imports none of the product, and trusts none of its records.

The evidence is trunk's reflog, the remote's list of pushes, the gate's own log, the reports that
authors received, and what is left on disk.
"""

import os
import re
import subprocess
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass
from fnmatch import fnmatchcase
from functools import cache
from itertools import pairwise
from pathlib import Path

import psutil

from tests.faults.fleet_fixture import FIRST_WORKTREE_FILES, read_lines
from tests.sandbox import wait_until

LEASE = "refs/heads/batten-land-lock"
TRUNK = "refs/heads/main"
EXIT_STATUSES = {
    "landed": 0,
    "queued": 0,
    "blamed": 1,
    "refused": 2,
    "no-verdict": 3,
    "withdrawn": 4,
}


@dataclass
class Run:
    host: str
    kind: str
    sha: str
    checkout: str
    port: str
    scratch_directory: str
    library_version: str
    step: str
    visible_files: str  # The names that the run saw, except hidden ones, each followed by a comma.
    first_line: int  # The lines of the log between which it is known to have been running.
    last_line: int
    verdict: str | None = None  # "spurious" is a failure that the tree did not cause.


def find_violations(fleet):
    checker = Checker(fleet)
    checks = (
        checker.check_trunk,
        checker.check_step_inputs,
        checker.check_resolutions,
        checker.check_leases,
        checker.check_freezes,
        checker.check_final_outcomes,
        checker.check_reports,
        checker.check_worktrees,
        checker.check_cap,
        checker.check_leftovers,
    )
    return [f"{check.__name__}: {violation}" for check in checks for violation in check()]


def read_runs(fleet):
    runs, runs_by_pid = [], {}
    for index, line in enumerate(read_lines(fleet.directory / "runs")):
        pid, host, event, *fields = line.split()
        if event == "start":
            runs_by_pid[pid] = Run(host, *fields, first_line=index, last_line=index)
            runs.append(runs_by_pid[pid])
        runs_by_pid[pid].last_line = index
        if event == "end":
            runs_by_pid[pid].verdict = fields[0]
    return runs


class Checker:
    def __init__(self, fleet):
        self.fleet = fleet
        self.run_git = fleet.upstream.run_git
        self.runs = read_runs(fleet)
        self.trunk_moves = list(pairwise(self._read_reflog(TRUNK, fleet.initial_sha)))
        self.history = self.run_git("rev-list", TRUNK).split()[::-1]
        self.subjects = self.run_git("log", "--reverse", "--format=%s", TRUNK).split("\n")
        self.list_files = cache(fleet.upstream.list_files)
        self._read_tree = cache(self._read_tree)

    def check_trunk(self):
        """Trunk fast-forwarded only to SHAs whose every step passed in its authors' environment."""
        for old, new in self.trunk_moves:
            versions_by_step = {
                step: self._find_passed_versions(step, new) for step in self.fleet.step_paths
            }
            for step in (step for step, versions in versions_by_step.items() if not versions):
                yield f"{new} had no passed full run of {step}"
            versions = set.intersection(*versions_by_step.values())
            if self.run_git("merge-base", old, new) != old:
                yield f"{old} to {new} is not a fast-forward"
            for change in self.fleet.changes:
                is_added = self._contains_change(new, change) > self._contains_change(old, change)
                if is_added and change.library_version not in versions:
                    yield f"{change.name} landed untested in its own environment"
        if self.run_git("rev-list", "--merges", TRUNK):
            yield "it has a merge commit"

    def check_step_inputs(self):
        """A step with `paths` saw exactly the files that they match."""
        for run in self.runs:
            if self.fleet.step_paths.get(run.step):
                expected = set(self._read_inputs(run.step, run.sha))
                if set(run.visible_files.split(",")[:-1]) != expected:
                    yield f"{run.step} saw {run.visible_files} at {run.sha}"

    def check_resolutions(self):
        """Whatever conflicts were resolved, both shared files name each `dep-X` exactly once."""
        for _, sha in self.trunk_moves:
            expected = sorted(name for name in self.list_files(sha) if name.startswith("dep-"))
            for path, header in {"index": [], "changelog": ["Changes"]}.items():
                words = self.run_git("show", f"{sha}:{path}").split()
                if sorted(words) != header + expected:
                    yield f"{path} has {words} at {sha}, and not {expected}"

    def check_freezes(self):
        for old, new in self.fleet.freezes:
            if old != new:
                yield f"trunk moved from {old} to {new} while it was frozen"

    def check_leases(self):
        """Each move of trunk was one push with a renewal, by the host that held the lease."""
        if not self.fleet.has_remote:
            return
        renewals = set(pairwise(self._read_reflog(LEASE)))
        hosts_by_holder, fenced_moves = {}, set()
        for host, *fields in map(str.split, read_lines(self.fleet.directory / "pushes")):
            updates = {fields[i]: tuple(fields[i + 1 : i + 3]) for i in range(0, len(fields), 3)}
            if TRUNK in updates and updates.get(LEASE) in renewals:
                (holder, expires), (successor, _) = map(self._read_lease, updates[LEASE])
                fenced_moves.add(updates[TRUNK])
                is_holder = hosts_by_holder.setdefault(holder, host) == host
                if holder != successor or not expires or not is_holder:
                    yield f"{host} moved trunk to {updates[TRUNK][1]} under the lease of {holder}"
        for old, new in set(self.trunk_moves) - fenced_moves:
            yield f"trunk moved from {old} to {new} without a renewed lease"

    def check_final_outcomes(self):
        subject_counts = Counter(self.subjects)
        for change in self.fleet.changes:
            result = change.reports[-1].json if change.reports else None
            outcome = result and result["outcome"]
            counts = {subject_counts[subject] for subject in change.subjects}
            if outcome in (None, "queued", "no-verdict"):
                yield f"{change.name} was never decided"
            elif counts != {int(outcome == "landed")}:
                yield f"{change.name} was {outcome}, and is on trunk {max(counts)} times"
            if (
                outcome == "landed"
                and change.parent
                and not self._contains_change(TRUNK, change.parent)
            ):
                yield f"{change.name} landed without its parent"
        if _has_failing_test(self.list_files(TRUNK)):
            yield "trunk fails"

    def check_reports(self):
        for change in self.fleet.changes:
            for report, next_report in pairwise([*change.reports, None]):
                if error := self._find_report_error(change, report, next_report):
                    yield f"{change.name}: {error}: {report.stderr[-600:]}"

    def check_worktrees(self):
        """Each author still has their commits, and no uncommitted or ignored file has changed."""
        for change in self.fleet.changes:
            tree = change.tree
            reported_shas = {report.json["sha"] for report in change.reports if report.json}
            if (head := tree.get_sha()) not in {change.head, *reported_shas, *self.history}:
                yield f"the branch of {change.name} is at {head}"
            if tree.run_git("show", f"HEAD:{change.file}") != change.name:
                yield f"{change.name} lost its file"
            yield from _compare_worktree(tree, change.local_files, ["?? notes"])
        for host in self.fleet.hosts:
            expected_status = ["M .gitattributes", " M readme", "?? draft"]
            yield from _compare_worktree(host.repo, FIRST_WORKTREE_FILES, expected_status)

    def check_cap(self):
        for run in self.runs:
            concurrent = [
                other
                for other in self.runs
                if other.host == run.host and other.first_line <= run.first_line <= other.last_line
            ]
            if len(concurrent) > self.fleet.cap:
                yield f"{len(concurrent)} ran at once on {run.host}, at line {run.first_line}"
            if run.port != "-" and sum(other.port == run.port for other in concurrent) > 1:
                yield f"port {run.port} was allocated twice"
        names = Counter(run.checkout for run in self.runs if run.checkout != "-")
        yield from (f"{name} named two checkouts" for name in names if names[name] > 1)

    def check_leftovers(self):
        with suppress(AssertionError):
            wait_until(lambda: not self.fleet.sandbox.list_processes(), timeout=5)
        for process in self.fleet.sandbox.list_processes():
            with suppress(psutil.Error):
                yield f"the process {process.cmdline()} in {process.cwd()}"
        torn_down = set(read_lines(self.fleet.directory / "teardowns"))
        for run in (run for run in self.runs if run.kind != "queue"):
            if run.scratch_directory not in torn_down or Path(run.scratch_directory).exists():
                yield f"{run.checkout} was not torn down"
        for host in self.fleet.hosts:
            yield from (f"{host.name} has {leftover}" for leftover in _find_leftovers(host))
        refs = self.run_git("for-each-ref", "--format=%(refname)", "refs/heads").split()
        expected = r"refs/heads/(main|batten-land-lock|batten-state/main|add/.*)"
        yield from (f"the ref {ref}" for ref in refs if not re.fullmatch(expected, ref))
        if LEASE in refs and self._read_lease(LEASE)[1]:
            yield "the lease is still held"

    def _find_passed_versions(self, step, sha):
        """Return the library versions with which `step` passed on `sha`, or on identical inputs."""
        inputs = self._read_inputs(step, sha)
        return {
            run.library_version
            for run in self.runs
            if (run.step, run.kind, run.verdict) == (step, "full", "passed")
            and self._read_inputs(step, run.sha) == inputs
        }

    def _read_inputs(self, step, sha):
        """Return the mode and blob of each file of `step`, or `sha` if it has no `paths`."""
        if not (patterns := self.fleet.step_paths[step]):
            return sha
        entries = (line.split("\t") for line in self._read_tree(sha))
        return {name: blob for blob, name in entries if any(fnmatchcase(name, p) for p in patterns)}

    def _read_tree(self, sha):
        """Return the entries of `sha`. A candidate that did not land is only on its host."""
        objects = (str(host.repo.path / ".git/objects") for host in self.fleet.hosts)
        env = os.environ | {"GIT_ALTERNATE_OBJECT_DIRECTORIES": os.pathsep.join(objects)}
        argv = ["git", "-C", self.fleet.upstream.path, "ls-tree", sha]
        return subprocess.check_output(argv, env=env, text=True).splitlines()

    def _find_report_error(self, change, report, next_report):
        if not report.json:
            return None if report.exit_status < 0 or report.exit_status == 130 else "no outcome"
        outcome, code = report.json["outcome"], report.json["code"]
        if "Traceback" in report.stderr or code == "internal-error":
            return "a traceback"
        if report.exit_status not in (EXIT_STATUSES[outcome], 130, -2, -9):
            return f"exit status {report.exit_status}"
        trunk_files = self.list_files(report.trunk_after)
        if outcome == "landed":
            sha = report.json["sha"]
            is_on_trunk = sha in self.history[: self.history.index(report.trunk_after) + 1]
            return None if is_on_trunk and self._contains_change(sha, change) else "not on trunk"
        if outcome == "blamed":
            own_files = {each.file for each in (change, change.parent) if each}
            return None if _has_failing_test(own_files | trunk_files) else "wrongly blamed"
        if outcome == "refused":
            is_conflict = code == "conflict" and change.file in trunk_files
            is_orphan = code == "parent-not-landed" and not self._contains_change(
                TRUNK, change.parent
            )
            return None if is_conflict or is_orphan else "refused without cause"
        has_child = any(other.parent is change for other in self.fleet.changes)
        if code in ("push-rejected", "worktree-blocked") and not has_child:
            trunk_sha = next_report.trunk_before if next_report else TRUNK
            return "it did land" if self._contains_change(trunk_sha, change) else None
        return None

    def _contains_change(self, sha, change):
        commit_count = self.history.index(sha) + 1 if sha in self.history else None
        return change.subjects[0] in self.subjects[:commit_count]

    def _read_reflog(self, ref, first_sha=None):
        if not self.run_git("for-each-ref", ref):
            return []
        shas = self.run_git("reflog", "--format=%H", ref).split()[::-1]
        return shas[shas.index(first_sha) :] if first_sha else shas

    def _read_lease(self, sha):
        text = self.run_git("log", "-1", "--format=%B", sha)
        return re.search("holder: (.*)", text)[1], int(re.search("expires: (.*)", text)[1])


def _compare_worktree(tree, expected_files, expected_status):
    status = tree.run_git("--no-optional-locks", "status", "--porcelain").splitlines()
    if status != expected_status:
        yield f"{tree.path} shows {status}"
    for name, text in expected_files.items():
        if read_lines(tree.path / name) != text.splitlines():
            yield f"{tree.path / name} has changed"


def _find_leftovers(host):
    machine_directory = host.disk / "state/batten-invoke"
    data_directory = host.repo.path / ".git/batten"
    copies = list(machine_directory.glob("*/copies/*"))
    # Up to four idle working copies are kept by design, and twelve for steps with `paths`.
    partial_count = sum("-" in path.name for path in copies)
    has_surplus = len(copies) - partial_count > 4 or partial_count > 12
    yield from (path for path in copies if path.suffix or has_surplus)
    yield from machine_directory.glob("ports/*")
    for pattern in ("*/checkouts/*.json", "*/trunks/*/queue/*.json", "*/trunks/*/intent.json"):
        yield from data_directory.glob(pattern)
    yield from host.repo.run_git("for-each-ref", "refs/batten").splitlines()
    for log in data_directory.glob("*/driver.log"):
        if "Traceback" in (text := log.read_text(errors="replace")):
            yield f"a traceback: {text[text.index('Traceback') :][:3000]}"


def _has_failing_test(files):
    has_pair = any(name.replace("left-", "right-") in files for name in files if "left-" in name)
    return has_pair or any(name.startswith("bad-") for name in files)
