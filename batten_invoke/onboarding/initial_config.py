"""A project's first batten.toml: choosing its remote and trunk, and rendering its text."""

import json
import os
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from typing import NamedTuple

from batten_invoke.config import ConflictConfig, StepConfig
from batten_invoke.errors import InvalidRequestError
from batten_invoke.git.cli import Git
from batten_invoke.git.remote import RemoteUnreachableError
from batten_invoke.git.trunk import detect_trunk_name, detect_trunk_name_offline, resolve_remote
from batten_invoke.messages import format_command, format_list, redact_credentials
from batten_invoke.onboarding.detection import Recipe


class Target(NamedTuple):
    trunk: str
    remote: str | None  # None if the clone has no remote.
    # Teammates may name the remote differently, so it is written only if it is not the default.
    is_default_remote: bool


def resolve_target(git: Git, remote_name: str | None, trunk_name: str | None) -> Target:
    """Return where to land. `remote_name` and `trunk_name` override the detection."""
    names = git("remote").split()
    if remote_name and remote_name not in names:
        choice = f"Give --remote one of: {format_list(names)}" if names else "Omit --remote."
        raise InvalidRequestError(
            f"This clone has no remote {redact_credentials(remote_name)}. {choice}",
            code="unknown-remote",
        )
    try:
        remote = resolve_remote(git, remote_name, git.get_current_branch())
    except InvalidRequestError:
        raise InvalidRequestError(
            f"Cannot determine which remote to land on: {format_list(names)}. "
            f"Name it, as in: {format_command('init', '--remote', names[0])}",
            code="unknown-remote",
        ) from None
    if trunk_name and git.query_output("check-ref-format", f"refs/heads/{trunk_name}") is None:
        raise InvalidRequestError(
            f"--trunk must be a valid branch name, not {trunk_name!r}.", code="unknown-trunk"
        )
    with suppress(RemoteUnreachableError):
        trunk_name = trunk_name or detect_trunk_name(remote)
    if not (trunk_name := trunk_name or detect_trunk_name_offline(remote)):
        raise InvalidRequestError(
            "Cannot determine which branch is trunk. "
            f"Run: {format_command('init', '--trunk', 'BRANCH')}",
            code="unknown-trunk",
        )
    is_default_remote = len(names) < 2 or remote.name == "origin"
    return Target(trunk_name, remote.name if names else None, is_default_remote)


def render_config(
    target: Target,
    recipe: Recipe,
    rules: Sequence[ConflictConfig] = (),
    omitted_linters: Iterable[str] = (),
) -> str:
    """Return the text of batten.toml. The commands `omitted_linters` become comments."""
    # At least 2, so that a landing and someone's own tests can run at the same time.
    cap = max(2, min((os.cpu_count() or 1) // 2, 8))
    lines = [
        "# batten-invoke's policy. Landing uses the copy at trunk's tip.",
        "",
        "[land]",
        *([] if target.is_default_remote else [_render_entry("remote", target.remote)]),
        _render_entry("trunk", target.trunk),
        "",
        "# Trunk moves only to a commit on which every step exits 0, in a clean checkout.",
        *(_render_comment(f"Also detected: {command}") for command in recipe.alternatives),
        *(_render_comment(f"Omitted, because it did not pass: {each}") for each in omitted_linters),
        *_render_steps(recipe),
        *(["# These conflicts are resolved, and the steps test the result."] if rules else []),
        *(line for rule in rules for line in (*_render_table("conflict", rule), "")),
        "[queue]",
        "# Concurrent test runs in a clone. BATTEN_TEST_CAP overrides it on one machine.",
        _render_entry("cap", cap),
        "",
        "[checkout]",
    ]
    if recipe.setup:
        lines += ["# Runs before the steps.", _render_entry("setup", recipe.setup)]
    if recipe.keep:
        lines += ["# The only untracked paths that survive between runs."]
        lines += [_render_entry("keep", recipe.keep)]
    lines += ["# Steps receive few of your variables. Name any others that they need."]
    return "\n".join([*lines, '# pass_env = ["DATABASE_URL"]', ""])


def _render_steps(recipe: Recipe) -> Iterator[str]:
    suggestions = dict(recipe.suggestions)
    for step in recipe.steps:
        yield from (*_render_table("step", step), "")
        if replacements := suggestions.get(step.name):
            yield "# To skip the packages that a change cannot affect, replace that step with:"
            for replacement in replacements:
                yield from ("#", *map(_render_comment, _render_table("step", replacement)))
            yield ""


def _render_table(name: str, table: StepConfig | ConflictConfig) -> list[str]:
    values = {k: v for k, v in table._asdict().items() if v != table._field_defaults.get(k)}
    return [f"[[{name}]]", *(_render_entry(key, value) for key, value in values.items())]


def _render_comment(text: str) -> str:
    return "# " + text.replace("\n", " ")


def _render_entry(key: str, value: object) -> str:
    return f"{key} = {json.dumps(value, ensure_ascii=False)}"
