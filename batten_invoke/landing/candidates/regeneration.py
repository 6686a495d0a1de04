"""Running the `regenerate` command of a [[conflict]] rule in a checkout, in a worker thread."""

import logging
import os
import signal
from collections.abc import Callable, Container
from dataclasses import dataclass, field
from pathlib import Path
from threading import Event, Thread

from batten_invoke.checkouts.allocation import WorkingCopyPool
from batten_invoke.checkouts.provisioning import prepare_checkout
from batten_invoke.checkouts.registry import RegistryEntry
from batten_invoke.checkouts.run_logs import mark_log_failed, read_command_output
from batten_invoke.checkouts.teardown_worker import TeardownWorker
from batten_invoke.checkouts.working_copy import populate_working_copy
from batten_invoke.clone import compute_digest
from batten_invoke.config import CheckoutConfig, Config, ConflictConfig, LandConfig
from batten_invoke.errors import InvalidRequestError, UnavailableError
from batten_invoke.gate.output_tail import format_output_tail
from batten_invoke.git.cli import Git
from batten_invoke.git.commits import Commit, CommitStore
from batten_invoke.git.keep_both import UnresolvableError
from batten_invoke.git.trunk import Trunk
from batten_invoke.isolation.environment import SubmitterEnvironment
from batten_invoke.landing.candidates.resolution import find_rule
from batten_invoke.landing.queue_store import get_pin_prefix, pin_commit
from batten_invoke.messages import format_list

logger = logging.getLogger(__name__)

# These commands have their own working copies, so they do not delete a gate's kept paths.
_POOL_KEY = ("[[conflict]]",)


class RegenerationPendingError(Exception):
    """A command that the candidate needs has not finished."""


class RegenerationAbortedError(UnavailableError):
    """The machine failed around a command, which shows nothing about the conflict."""

    code = "regeneration-aborted"


class CommandFailedError(UnresolvableError):
    """A command failed. `tail` is the end of its output, all of which is in `log`."""

    def __init__(self, message: str, log: Path, tail: str) -> None:
        super().__init__(message)
        self.log, self.tail = str(log), tail


@dataclass(frozen=True)
class _Job:
    submission_id: str
    environment: SubmitterEnvironment
    policy: Config
    rule: ConflictConfig
    commit: Commit
    ref: str  # Stores the result until the submission has an outcome.
    stop: Event = field(default_factory=Event)


class Regenerator:
    """Runs one command at a time, and calls `on_done` from its thread when it has ended.

    A command's output may differ each time, so it is stored, and a new driver builds the same SHA.
    """

    def __init__(
        self, trunk: Trunk, teardown_worker: TeardownWorker, on_done: Callable[[], None]
    ) -> None:
        self._trunk = trunk
        self._teardown_worker = teardown_worker
        self._on_done = on_done
        self._errors: dict[str, Exception] = {}  # By ref.
        self._job: _Job | None = None
        self._thread: Thread | None = None

    @property
    def is_busy(self) -> bool:
        return self._job is not None

    def get_generated_tree(
        self,
        submission_id: str,
        environment: SubmitterEnvironment | None,
        policy: Config,
        rule: ConflictConfig,
        commit: Commit,
    ) -> str:
        """Return the tree that the command of `rule` has produced from `commit`.

        Raises UnresolvableError or RegenerationAbortedError if it failed. Otherwise start it,
        unless another is running, and raise RegenerationPendingError.
        """
        if not environment:
            raise UnresolvableError("the submitter's environment is not available")
        was_busy = self.is_busy  # Read first, because the worker stores its result before it ends.
        key = compute_digest(f"{commit.tree} {rule}")
        ref = f"{get_pin_prefix(self._trunk)}{submission_id}.generated-{key}"
        if sha := self._trunk.git.resolve_object(f"{ref}^{{tree}}"):
            return sha
        if ref in self._errors:
            raise self._errors[ref]
        if not was_busy:
            logger.info("regenerating for %s: %s", submission_id, rule.regenerate)
            pin_commit(self._trunk, submission_id, commit.sha)
            self._job = _Job(submission_id, environment, policy, rule, commit, ref)
            self._thread = Thread(target=self._run_job, args=[self._job], name="regenerate")
            self._thread.daemon = True
            self._thread.start()
        raise RegenerationPendingError

    def cancel_job(self, kept_ids: Container[str] = ()) -> None:
        """Stop the running command and wait for it, unless its submission is in `kept_ids`."""
        if (job := self._job) and self._thread and job.submission_id not in kept_ids:
            job.stop.set()
            self._thread.join()

    def _run_job(self, job: _Job) -> None:
        try:
            self._trunk.git("update-ref", job.ref, self._run_in_checkout(job))
        except Exception as error:  # With no result, the main thread would start it again forever.
            logger.info("regenerating for %s ended with %r", job.submission_id, error)
            if not job.stop.is_set():
                self._errors[job.ref] = _convert_error(job, error)
        finally:
            self._job = None
            self._on_done()

    def _run_in_checkout(self, job: _Job) -> str:
        """Return a commit with the files that the command of `job` has generated."""
        clone, name = self._trunk.clone, f"regenerate/{os.urandom(4).hex()}"
        with self._teardown_worker.open_checkout(name, job.commit.sha, job.environment) as entry:
            directory = WorkingCopyPool(clone).claim_copy(entry.path, _POOL_KEY)
            populate_working_copy(clone, directory, job.commit.sha, (), job.stop)
            _run_command(job, entry, directory)
            paths = _list_generated_paths(job, directory)
            commits = CommitStore(clone)
            tree = commits.add_files(job.commit.tree, directory, paths)
            return commits.write_temporary_commit(tree, [job.commit.sha]).sha


def _convert_error(job: _Job, error: Exception) -> Exception:
    """Return `error` as a failure of the rule if a retry would repeat it, else of the machine."""
    if isinstance(error, UnresolvableError):
        return error
    is_repeatable = isinstance(error, InvalidRequestError)
    error_type = UnresolvableError if is_repeatable else RegenerationAbortedError
    return error_type(f"`{job.rule.regenerate}` could not finish: {error}")


def _run_command(job: _Job, entry: RegistryEntry, directory: Path) -> None:
    # The setup would fail on the outdated file, and without it there is nothing to release.
    command = job.rule.regenerate or ""
    checkout = CheckoutConfig(pass_env=job.policy.checkout.pass_env)
    policy = Config(LandConfig(gate=command), checkout=checkout)
    prepared = prepare_checkout(entry, directory, [policy], job.environment)
    result = prepared.build_context(policy, stop=job.stop).run_command(command, job.rule.timeout)
    prepared.isolation.raise_if_bypassed()
    if result.exit_status in (-signal.SIGKILL, 128 + signal.SIGKILL):  # As when out of memory.
        raise UnavailableError(result.format_reason())
    if result.exit_status != 0:
        mark_log_failed(prepared.log)
        output = read_command_output(prepared.log, 0)
        tail = format_output_tail(output, str(directory), find_error=False)
        raise CommandFailedError(
            f"`{command}` failed: {result.format_reason()}", prepared.log, tail
        )


def _list_generated_paths(job: _Job, directory: Path) -> list[str]:
    """Return the rule's paths that changed. Raises UnresolvableError if any other file did."""
    git = Git(directory)
    listing = git("diff", "--name-only", "--no-renames", "-z", job.commit.sha, "--")
    changed = listing.split("\0")[:-1]
    if others := [path for path in changed if not find_rule([job.rule], path)]:
        raise UnresolvableError(
            f"`{job.rule.regenerate}` also changed {format_list(others)}, outside the rule's paths"
        )
    untracked = git("ls-files", "-z", "--others", "--exclude-standard").split("\0")[:-1]
    return [*changed, *(path for path in untracked if find_rule([job.rule], path))]
