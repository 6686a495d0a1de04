"""The inputs of a run's steps, and the cache keys that identify them."""

import hashlib
import os
from functools import cached_property

from batten_invoke.gate.runner import RunRequest
from batten_invoke.gate.steps import SelectedStep, list_steps, match_paths
from batten_invoke.git.cli import Git

_SUBMODULE_MODE = "160000"


class StepInputs:
    """Reads the commit of `request` through `git`, at most once and only if a step needs it."""

    def __init__(self, git: Git, request: RunRequest) -> None:
        self._git = git
        self._request = request
        self._entries_by_patterns: dict[tuple[str, ...], list[str]] = {}

    @cached_property
    def entries_by_path(self) -> dict[str, str]:
        """Each tracked file's line of `git ls-tree`, which has its mode, object id and path."""
        entries = self._git("ls-tree", "-r", "-z", "--full-tree", self._request.sha).split("\0")
        return {entry.partition("\t")[2]: entry for entry in entries[:-1]}

    @cached_property
    def _entries_by_matched_name(self) -> dict[str, str]:
        return {
            f"{path}/" if entry.startswith(_SUBMODULE_MODE) else path: entry
            for path, entry in self.entries_by_path.items()
        }

    def list_entries(self, patterns: tuple[str, ...]) -> list[str]:
        """Return the entries that `patterns` match. They make both a step's key and its files."""
        if patterns not in self._entries_by_patterns:
            entries = self._entries_by_matched_name
            names = sorted(match_paths(patterns, entries))
            self._entries_by_patterns[patterns] = [entries[name] for name in names]
        return self._entries_by_patterns[patterns]

    def list_absent_paths(self, patterns: tuple[str, ...]) -> list[str]:
        """Return the tracked files that `patterns` do not match."""
        present = set(self.list_entries(patterns))
        return [path for path, entry in self.entries_by_path.items() if entry not in present]

    def list_keys(self, step: SelectedStep) -> list[str]:
        """Return the keys under which a pass of `step` may be stored, the most general last.

        The first covers the commit, its base and its changed paths. The second, for a step with
        `paths`, covers only its files, so it is valid only if the step could see nothing else.
        """
        policy, config, request = step.policy, step.config, self._request
        steps = list_steps(policy)
        if config.paths is None and len(steps) == 1:
            return []  # It is repeated only to test the same commit again, on purpose.
        # Earlier steps in the same checkout can write to what the setup created.
        definitions = [
            each for each in steps[: steps.index(config) + 1] if each.paths == config.paths
        ]
        checkout = policy.checkout
        context = repr(
            (
                [(each.name, each.command, each.paths) for each in definitions],
                (checkout.setup, checkout.keep, checkout.pass_env, checkout.ports),
                (policy.land.timeout, request.environment.fingerprint),
            )
        )
        keys = [
            _hash_fields(context, "commit", request.sha, request.base_sha, *request.changed_paths)
        ]
        if config.paths is not None:
            keys.append(_hash_fields(context, "files", *self.list_entries(config.paths)))
        return keys


def _hash_fields(*fields: str) -> str:
    return hashlib.sha256(os.fsencode("\0".join(fields))).hexdigest()
