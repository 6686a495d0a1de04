"""Find the CI jobs that a pull request can start without checking the lease."""

import ast
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from batten_invoke.errors import Diagnostic, InvalidRequestError
from batten_invoke.guards.shell import parse_commands
from batten_invoke.guards.vendoring import PRECONDITION_PATH, read_workflow_step
from batten_invoke.messages import format_command

WORKFLOW_DIRECTORIES = (".github/workflows", ".gitea/workflows")
MAX_WORKFLOW_BYTES = 1024 * 1024

YamlMapping = dict[str, Any]

_DEFAULT_ACTIVITY_TYPES = ("opened", "synchronize", "reopened")
_SKIP_DRAFTS_CONDITION = "${{ !github.event.pull_request.draft }}"
_PULL_REQUEST_CONTEXT = {"github.event_name": "pull_request"}
_DRAFT_CONTEXT = {**_PULL_REQUEST_CONTEXT, "github.event.pull_request.draft": True}
_CHECKOUT_SUBCOMMANDS = {"git": ("clone", "fetch"), "gh": ("clone", "checkout")}

_TOKEN = re.compile(r"'(?:[^']|'')*'|[\w.*-]+|&&|\|\||[=!<>]=|\S")
# Python's `not` binds more loosely than `==`, but its `~` binds as tightly as `!` does.
_OPERATORS = {"&&": "and", "||": "or", "!": "~"}
_LITERALS = {"true": True, "false": False, "null": None}
_UNKNOWN = object()


@dataclass(frozen=True)
class _Job:
    location: str
    steps: list[YamlMapping]
    can_cancel_run: bool
    runs_on_drafts: bool


def find_workflows(root: Path) -> list[str]:
    """Return the paths of the workflow files in the worktree `root`, relative to it."""
    paths = (path for name in WORKFLOW_DIRECTORIES for path in sorted((root / name).glob("*")))
    return [str(path.relative_to(root)) for path in paths if path.suffix in (".yml", ".yaml")]


def lint_workflows(root: Path) -> list[Diagnostic]:
    """Return a diagnostic for each fault in the workflows of the worktree `root`.

    Raises InvalidRequestError if a workflow cannot be parsed.
    """
    diagnostics = (each for path in find_workflows(root) for each in _lint_workflow(root, path))
    return list(dict.fromkeys(diagnostics))


def _lint_workflow(root: Path, path: str) -> Iterator[Diagnostic]:
    activity_types = _get_activity_types(_load_workflow(root, path))
    starts_on_drafts = not {*activity_types}.isdisjoint(_DEFAULT_ACTIVITY_TYPES)
    starts_on_ready = "ready_for_review" in activity_types
    # A workflow for `closed` or `labeled` alone tests nothing, and must not be cancelled.
    if not (starts_on_drafts or starts_on_ready):
        return
    jobs = [job for job in _list_jobs(root, (path,)) if any(map(_is_checkout_step, job.steps))]
    if jobs and not starts_on_ready:
        expected_types = ", ".join([*activity_types, "ready_for_review"])
        yield Diagnostic(
            f"{path}: marking a pull request ready starts no run.",
            f"Under on.pull_request, set: types: [{expected_types}]",
        )
    for job in jobs:
        if fault := _find_precondition_fault(job.steps):
            yield Diagnostic(
                f"{job.location} {fault}.",
                f"To print the step, run: {format_command('parity', '--step')}",
            )
        if not job.can_cancel_run:
            yield Diagnostic(
                f"{job.location} cannot cancel its own run.",
                "Under permissions, add: actions: write",
            )
        if job.runs_on_drafts and starts_on_drafts:
            yield Diagnostic(
                f"{job.location} runs on drafts.", f"Add: if: {_SKIP_DRAFTS_CONDITION}"
            )


def _load_workflow(root: Path, path: str) -> YamlMapping:
    try:
        with (root / path).open("rb") as file:
            data = file.read(MAX_WORKFLOW_BYTES + 1)
        if len(data) > MAX_WORKFLOW_BYTES:
            raise InvalidRequestError(
                f"{path} exceeds the limit of {MAX_WORKFLOW_BYTES // 1024} KiB. Split it."
            )
        # BaseLoader creates only strings, lists and mappings. The others read the key `on` as True.
        document = yaml.load(data, yaml.BaseLoader)
    except (OSError, yaml.YAMLError, RecursionError) as error:
        raise InvalidRequestError(
            f"Cannot read {path}. Correct it: {' '.join(str(error).split())}"
        ) from None
    if document is not None and not isinstance(document, dict):
        raise InvalidRequestError(
            f"{path} is not a workflow. Correct it, or move it out of that directory."
        )
    return document or {}


def _get_activity_types(workflow: YamlMapping) -> list[str]:
    """Return the `pull_request` activity types that trigger `workflow`."""
    events = workflow.get("on")
    if "pull_request" not in _to_names(events):
        return []
    trigger = _to_mapping(_to_mapping(events).get("pull_request"))
    return _to_names(trigger.get("types")) or [*_DEFAULT_ACTIVITY_TYPES]


def _list_jobs(
    root: Path, call_stack: tuple[str, ...], caller: _Job | None = None
) -> Iterator[_Job]:
    """Yield the jobs that a pull request can start in `call_stack[-1]` and the files it calls."""
    path = call_stack[-1]
    workflow = _load_workflow(root, path)
    jobs = {name: _to_mapping(job) for name, job in _to_mapping(workflow.get("jobs")).items()}
    always_skipped = _find_skipped_jobs(jobs, _PULL_REQUEST_CONTEXT)
    skipped_on_drafts = _find_skipped_jobs(jobs, _DRAFT_CONTEXT)
    for name, definition in jobs.items():
        if name in always_skipped:
            continue
        steps, callee = definition.get("steps"), _get_string(definition, "uses")
        permissions = definition.get("permissions", workflow.get("permissions"))
        can_cancel = (
            permissions == "write-all" or _to_mapping(permissions).get("actions") == "write"
        )
        if caller:
            can_cancel = caller.can_cancel_run and (can_cancel or permissions is None)
        job = _Job(
            f"{caller.location} calls {path}, whose job {name}"
            if caller
            else f"{path}: job {name}",
            [_to_mapping(step) for step in steps] if isinstance(steps, list) else [],
            can_cancel_run=can_cancel,
            runs_on_drafts=name not in skipped_on_drafts and (not caller or caller.runs_on_drafts),
        )
        if callee.startswith("./") and callee[2:] not in call_stack:
            yield from _list_jobs(root, (*call_stack, callee[2:]), job)
        else:
            yield job


def _find_skipped_jobs(jobs: dict[str, YamlMapping], context: YamlMapping) -> set[str]:
    """Return the jobs that `context` skips, through their own `if:` or through `needs`."""
    conditions = {name: _get_string(job, "if") for name, job in jobs.items()}
    skipped = {name for name in jobs if is_always_false(conditions[name], context)}
    while dependents := {
        name
        for name, job in jobs.items()
        if name not in skipped
        and skipped.intersection(_to_names(job.get("needs")))
        and not _can_run_after_skipped_job(conditions[name])
    }:
        skipped |= dependents
    return skipped


def is_always_false(condition: str, context: Mapping[str, object]) -> bool:
    """Return whether `condition` is false for any value of the variables that `context` omits.

    `context` is keyed by lower-case path, such as `github.event_name`.
    """
    # Any text outside the braces, even a newline, makes the result a string, which is true.
    if "${{" in condition:
        match = re.fullmatch(r"\$\{\{((?:(?!\$\{\{).)*)\}\}", condition, re.DOTALL)
        condition = match[1] if match else ""
    variables: dict[str, object] = {}
    tokens = [_translate_token(token, context, variables) for token in _TOKEN.findall(condition)]
    try:
        return not _evaluate_node(ast.parse(" ".join(tokens), mode="eval").body, variables)
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        return False


def _can_run_after_skipped_job(condition: str) -> bool:
    """Return whether a job with `condition` can run when a job that it `needs` was skipped."""
    return re.search(r"\b(always|cancelled|failure)\s*\(|!\s*success", condition, re.I) is not None


def _translate_token(
    token: str, context: Mapping[str, object], variables: dict[str, object]
) -> str:
    """Return `token` as Python. An operand becomes a name, which is added to `variables`."""
    if not re.match(r"['\w.]", token):
        return _OPERATORS.get(token, token)
    name, token = f"v{len(variables)}", token.lower()
    is_string = token[0] == "'"
    variables[name] = token[1:-1] if is_string else {**context, **_LITERALS}.get(token, _UNKNOWN)
    return name


def _evaluate_node(node: ast.expr, variables: Mapping[str, object]) -> object:
    """Return the value of `node`, or _UNKNOWN, which is truthy."""
    match node:
        case ast.Name(name):
            return variables[name]
        case ast.UnaryOp(ast.Invert(), operand):
            value = _evaluate_node(operand, variables)
            return _UNKNOWN if value is _UNKNOWN else not value
        case ast.Compare(left, [ast.Eq() | ast.NotEq() as operator], [right]):
            values = [_evaluate_node(left, variables), _evaluate_node(right, variables)]
            if _UNKNOWN not in values:
                return (values[0] == values[1]) == isinstance(operator, ast.Eq)
        case ast.BoolOp(operator, operands):
            values = [_evaluate_node(operand, variables) for operand in operands]
            short_circuit = isinstance(operator, ast.Or)
            if any(value is not _UNKNOWN and bool(value) == short_circuit for value in values):
                return short_circuit
            if _UNKNOWN not in values:
                return not short_circuit
    return _UNKNOWN


def _is_checkout_step(step: YamlMapping) -> bool:
    if re.search(r"(^|/)checkout(@|$)", _get_string(step, "uses"), re.IGNORECASE):
        return True
    return not _is_precondition_step(step) and any(
        subcommand in arguments[:4]
        for command in parse_commands(_get_string(step, "run"))
        for program, subcommands in _CHECKOUT_SUBCOMMANDS.items()
        for arguments in command.find_calls(program)
        for subcommand in subcommands
    )


def _is_precondition_step(step: YamlMapping) -> bool:
    return PRECONDITION_PATH in _get_string(step, "run")


def _find_precondition_fault(steps: list[YamlMapping]) -> str | None:
    if not any(map(_is_precondition_step, steps)):
        return "checks out the repository without the precondition as its first step"
    if not _is_precondition_step(steps[0]):
        return "has the precondition, but not as its first step"
    (expected,) = yaml.load(read_workflow_step(), yaml.BaseLoader)
    actual = {**steps[0], "run": steps[0]["run"].strip() + "\n"}
    if changed_keys := [key for key in ("if", "env", "run") if actual.get(key) != expected[key]]:
        return f"has a precondition whose `{changed_keys[0]}` is stale or was edited"
    return None


def _to_mapping(value: object) -> YamlMapping:
    return value if isinstance(value, dict) else {}


def _get_string(mapping: YamlMapping, key: str) -> str:
    return value if isinstance(value := mapping.get(key), str) else ""


def _to_names(value: object) -> list[str]:
    """Return the names in `value`, which workflows allow to be a string, a list or a mapping."""
    names = value if isinstance(value, list | dict) else [value]
    return [name for name in names if isinstance(name, str) and name]
