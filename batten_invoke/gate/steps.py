"""A gate's steps: their inputs, and the selectors with which a probe repeats a failure. Pure."""

import re
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from functools import cache

from batten_invoke.config import Config, StepConfig

GATE_STEP_NAME = "gate"
BASE_SHA_VARIABLE = "BATTEN_BASE_SHA"
CHANGED_PATHS_VARIABLE = "BATTEN_CHANGED_PATHS"
CHANGE_VARIABLES = (BASE_SHA_VARIABLE, CHANGED_PATHS_VARIABLE)
# These decide how git writes the other files, so every step with `paths` depends on them.
_IMPLICIT_PATTERNS = (".gitattributes", "/.gitmodules")


@dataclass(frozen=True)
class SelectedStep:
    """A step of `policy` that a run must pass: all of it, or only `test_ids`."""

    policy: Config
    config: StepConfig
    test_ids: tuple[str, ...] = ()

    @property
    def command(self) -> str:
        return (self.config.probe if self.test_ids else None) or self.config.command


def list_steps(policy: Config) -> tuple[StepConfig, ...]:
    """Return the steps of `policy` in order. land.gate is one step, and no gate is none."""
    if policy.land.gate:
        return (StepConfig(GATE_STEP_NAME, policy.land.gate, probe=policy.land.probe),)
    return policy.step


def find_affected_steps(policy: Config, changed_paths: Collection[str]) -> frozenset[str]:
    """Return the names of the steps that a change of `changed_paths` is expected to run again.

    This is a prediction for scheduling. Only a passed run shows that a step need not run.
    """
    paths = [*changed_paths, *(f"{path}/" for path in changed_paths)]  # It may be a submodule.
    return frozenset(
        step.name
        for step in list_steps(policy)
        if step.paths is None
        or names_change_variable([step.command, policy.checkout.setup or ""])
        or match_paths(step.paths, paths)
    )


def names_change_variable(texts: Iterable[str]) -> bool:
    """Return whether one of `texts` contains the name of one of CHANGE_VARIABLES."""
    return any(name in text for text in texts for name in CHANGE_VARIABLES)


def match_paths(patterns: Sequence[str], paths: Collection[str]) -> set[str]:
    """Return the inputs among `paths` of a step with `patterns`. The last match decides."""
    matched: set[str] = set()
    for pattern in (*patterns, *_IMPLICIT_PATTERNS):
        search = _compile_pattern(pattern).search
        if pattern.startswith("!"):
            matched = {path for path in matched if not search(path)}
        else:
            matched.update(path for path in paths if search(path))
    return matched


@cache
def _compile_pattern(pattern: str) -> re.Pattern[str]:
    from pathspec.patterns.gitignore.basic import GitIgnoreBasicPattern

    # In git, `a/*` matches the directory a/b and so everything below it. In pathspec it does not.
    regex, _ = GitIgnoreBasicPattern.pattern_to_regex(re.sub(r"/\*$", "/**", pattern))
    return re.compile(regex or "(?!)", re.DOTALL)


def build_selectors(policy: Config, step_name: str, test_ids: Sequence[str]) -> tuple[str, ...]:
    """Return the selectors for a failure of `step_name`, with which a probe repeats it."""
    if not (policy.step and step_name):
        return tuple(test_ids)
    whole_step = (f"{step_name}:",) if len(policy.step) > 1 else ()
    return tuple(f"{step_name}: {test_id}" for test_id in test_ids) or whole_step


def get_file_selector(selector: str) -> str:
    """Return the selector of the whole file that has the test `selector`."""
    return selector.partition("::")[0].partition(" > ")[0]


def get_test_path(selector: str) -> str:
    """Return the path in the file selector `selector`, without its step and its test runner."""
    return re.sub(r"^([^:]+: )?(\[\w+\] )?", "", selector)


def select_steps(policies: Sequence[Config], selectors: Sequence[str] = ()) -> list[SelectedStep]:
    """Return the steps of `policies` that `selectors` name, or all if there are none, in order.

    A step that two policies define alike is selected once, under the shorter timeout.
    """
    distinct: dict[object, SelectedStep] = {}
    for policy in policies:
        for config in list_steps(policy):
            test_ids = _parse_selectors(config.name, selectors) if policy.step else selectors
            if test_ids is None:
                continue
            step = SelectedStep(policy, config, tuple(test_ids))
            checkout = (policy.checkout.setup, frozenset(policy.checkout.pass_env))
            key = (config.name, step.command, config.paths, checkout)
            if key not in distinct or policy.land.timeout <= distinct[key].policy.land.timeout:
                distinct[key] = step
    return list(distinct.values())


def _parse_selectors(step_name: str, selectors: Sequence[str]) -> Sequence[str] | None:
    """Return the selected tests of `step_name`: empty for the whole step, None for no part."""
    if not selectors or f"{step_name}:" in selectors:
        return ()
    prefix = f"{step_name}: "
    return [each.removeprefix(prefix) for each in selectors if each.startswith(prefix)] or None
