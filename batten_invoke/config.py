"""The schema, defaults and validation of batten.toml.

Each table is a named tuple whose annotations are its schema and whose field names are its keys.
`inv queue` imports this module on every test run, and dataclasses are much slower to define.
"""

import re
from pathlib import Path
from types import NoneType, UnionType
from typing import Any, Literal, NamedTuple, Union, get_args, get_origin

import tomli

from batten_invoke.errors import InvalidRequestError

CONFIG_FILENAME = "batten.toml"
MAX_CONFIG_BYTES = 256 * 1024
MAX_NUMBER = 1_000_000


class LandConfig(NamedTuple):
    gate: str | None = None
    probe: str | None = None
    remote: str | None = None
    trunk: str | None = None
    batch: int = 256
    parallel: int = 1
    retries: int = 1
    timeout: float = 3600
    max_laps: int = 8
    max_waits: int = 8
    share: bool = False


class StepConfig(NamedTuple):
    name: str
    command: str
    paths: tuple[str, ...] | None = None
    junit: str | None = None
    probe: str | None = None


class ConflictConfig(NamedTuple):
    paths: tuple[str, ...]
    strategy: Literal["keep-both"] | None = None
    regenerate: str | None = None
    timeout: float = 300


class QueueConfig(NamedTuple):
    cap: int = 0
    scope: Literal["clone", "machine"] = "clone"


class LockConfig(NamedTuple):
    ttl: float = 120
    heartbeat: float = 30


class CheckoutConfig(NamedTuple):
    setup: str | None = None
    keep: tuple[str, ...] = ()
    pass_env: tuple[str, ...] = ()
    ports: tuple[str, ...] = ()
    release: str | None = None
    release_retries: int = 3
    preview: str | None = None


class ChecksConfig(NamedTuple):
    forge: Literal["github", "gitea"] = "github"
    api: str | None = None
    required: tuple[str, ...] | None = None
    via: Literal["pull-request", "try-branch"] = "pull-request"
    fast_forward: Literal["push", "comment"] = "push"
    patience: float = 120
    push_keeps_approvals: bool = False


class MutantConfig(NamedTuple):
    name: str
    file: str
    find: str
    replace: str
    test: str
    timeout: float = 600


class Config(NamedTuple):
    land: LandConfig = LandConfig()
    step: tuple[StepConfig, ...] = ()
    conflict: tuple[ConflictConfig, ...] = ()
    queue: QueueConfig = QueueConfig()
    lock: LockConfig = LockConfig()
    checkout: CheckoutConfig = CheckoutConfig()
    checks: ChecksConfig | None = None
    mutant: tuple[MutantConfig, ...] = ()


_KEYS_ALLOWING_ZERO = {"cap", "retries", "release_retries", "max_laps", "max_waits"}
_NO_BREAK_SPACE = "[\u00a0\u2007\u202f]"  # Common in text pasted from a web page.
_REMEDIATIONS_BY_PATTERN = {
    "[\u2018\u2019\u201c\u201d]": "Use straight quotes",
    _NO_BREAK_SPACE: "Replace its no-break spaces",
    "\r": "Save it with LF or CRLF line endings",
}


class _ValidationError(Exception):
    """An error in a config. `parse_config` prefixes the message with the config's source."""


def read_config_file(worktree: Path) -> bytes | None:
    """Return the contents of batten.toml in `worktree`, or None if it has none."""
    path = worktree / CONFIG_FILENAME
    try:
        with path.open("rb") as file:
            return file.read(MAX_CONFIG_BYTES + 1)
    except FileNotFoundError:
        return None
    except OSError as error:
        raise InvalidRequestError(f"Cannot read {path}: {error.strerror}.") from error


def load_config(worktree: Path, *tables: str) -> Config:
    """Return the config of `worktree`, or the defaults. If given, only `tables` are read."""
    return parse_config(read_config_file(worktree) or b"", str(worktree / CONFIG_FILENAME), *tables)


def parse_config(data: bytes, source: str, *tables: str) -> Config:
    """Parse and validate `data`, or only its `tables` if given. Errors name `source`."""
    try:
        document = _parse_toml(data)
        if tables:
            # Keep near misses, so that [Queue] is an error instead of silently meaning no cap.
            document = {k: v for k, v in document.items() if k.lower().rstrip("s") in tables}
        config: Config = _convert_table(Config, document, "")
        _check_consistency(config)
    except _ValidationError as error:
        raise InvalidRequestError(f"{source}: {error}", code="invalid-config") from None
    return config


def parse_policy(data: bytes, source: str) -> Config:
    """Like `parse_config`, but require land.gate or a [[step]]."""
    policy = parse_config(data, source)
    if not list_gate_commands(policy):
        raise InvalidRequestError(
            f"{source}: land.gate is missing, and there is no [[step]]. "
            'Under [land], add: gate = "pytest"',
            code="invalid-config",
        )
    return policy


def list_gate_commands(config: Config) -> list[str]:
    """Return every command that the gate of `config` or a probe may run, except the setup."""
    commands = (command for step in config.step for command in (step.command, step.probe))
    return list(filter(None, (config.land.gate, config.land.probe, *commands)))


def list_config_keys() -> list[str]:
    """Return every key as `table.key`."""
    return [
        f"{table}.{key}"
        for table, annotation in Config.__annotations__.items()
        for key in (get_args(annotation) or [annotation])[0]._fields
    ]


def _parse_toml(data: bytes) -> dict[str, Any]:
    if len(data) > MAX_CONFIG_BYTES:
        raise _ValidationError(f"it exceeds the limit of {MAX_CONFIG_BYTES // 1024} KiB.")
    try:
        document = tomli.loads(data.decode("utf-8-sig"))
    except UnicodeDecodeError:
        raise _ValidationError("it is not UTF-8 text. Save it as UTF-8.") from None
    except tomli.TOMLDecodeError as error:
        line = error.doc.split("\n")[error.lineno - 1].strip()
        matches = (text for each, text in _REMEDIATIONS_BY_PATTERN.items() if re.search(each, line))
        remediation = next(matches, "Correct that line")
        raise _ValidationError(
            f"line {error.lineno}: {error.msg}. {remediation}: {line[:200]}"
        ) from None
    except (RecursionError, ValueError):  # ValueError: an integer with thousands of digits.
        raise _ValidationError("a value is too long or nested too deeply.") from None
    if "version" in document and document.keys() & {"must_land_on", "rule"}:
        raise _ValidationError(
            "it belongs to the unrelated `batten` policy tool, and batten-invoke cannot share it."
        )
    return document


def _convert_table(table_type: Any, table: object, name: str) -> Any:
    if not isinstance(table, dict):
        raise _ValidationError(f"{name} must be a table. Put its keys under the header [{name}]")
    prefix, schema = f"{name}." if name else "", table_type.__annotations__
    for key in table:
        if key not in schema:
            suggestion = _find_similar_key(prefix + key)
            raise _ValidationError(f"unknown key {prefix}{key}. Did you mean {suggestion}?")
    for key in schema:
        if key not in table and key not in table_type._field_defaults:
            raise _ValidationError(f"{prefix}{key} is missing. Add it.")
    values = {key: _convert_value(schema[key], table[key], prefix + key) for key in table}
    return table_type(**values)


def _convert_value(value_type: Any, value: Any, key: str) -> Any:
    if get_origin(value_type) in (Union, UnionType):
        value_type = next(option for option in get_args(value_type) if option is not NoneType)
    if hasattr(value_type, "_fields"):
        return _convert_table(value_type, value, key)
    if get_origin(value_type) is tuple and isinstance(value, list):
        return tuple(_convert_value(get_args(value_type)[0], item, key) for item in value)
    if requirement := _find_unmet_requirement(value_type, value, key.rpartition(".")[2]):
        raise _ValidationError(f"{key} must be {requirement}, not {repr(value)[:80]}.")
    return value


def _find_unmet_requirement(value_type: Any, value: Any, key: str) -> str | None:
    """Describe what `value` must be for `key`, or return None if it is valid."""
    if get_origin(value_type) is tuple:
        has_tables = hasattr(get_args(value_type)[0], "_fields")
        return f"tables headed [[{key}]]" if has_tables else 'a list, such as ["a", "b"]'
    if get_origin(value_type) is Literal:
        options = get_args(value_type)
        return None if value in options else " or ".join(f'"{option}"' for option in options)
    if value_type is bool:
        return None if isinstance(value, bool) else "true or false, without quotes"
    if value_type is str:
        if not isinstance(value, str) or not (value.strip() or key == "replace"):
            return "a non-empty string"
        if key not in ("find", "replace") and re.search(_NO_BREAK_SPACE, value):
            return "a string without no-break spaces"
        return "a string without NUL characters" if "\0" in value else None
    if type(value) not in (int, value_type):
        return f"{'an integer' if value_type is int else 'a number of seconds'}, without quotes"
    if key in _KEYS_ALLOWING_ZERO:
        return None if 0 <= value <= MAX_NUMBER else f"from 0 to {MAX_NUMBER}"
    return None if 0 < value <= MAX_NUMBER else f"above 0 and at most {MAX_NUMBER}"


def _find_similar_key(unknown_key: str) -> str:
    from difflib import SequenceMatcher

    def compute_similarity(key: str) -> tuple[bool, float]:
        has_same_name = key.rpartition(".")[2] == unknown_key.lower().rpartition(".")[2]
        return has_same_name, SequenceMatcher(None, unknown_key.lower()[:80], key).ratio()

    return max([*Config._fields, *list_config_keys()], key=compute_similarity)


def _check_consistency(config: Config) -> None:
    lock, ports, checks = config.lock, config.checkout.ports, config.checks
    if lock.heartbeat * 2 > lock.ttl:
        raise _ValidationError(
            f"lock.heartbeat ({lock.heartbeat:g}) must be at most half of lock.ttl ({lock.ttl:g})."
        )
    for port in ports:
        if not re.fullmatch(r"[A-Za-z0-9_-]+", port):
            raise _ValidationError(f"checkout.ports: {port!r} must be letters, digits, - and _.")
    if len({port.upper().replace("-", "_") for port in ports}) < len(ports):
        raise _ValidationError("checkout.ports names one port twice. Rename one.")
    if checks and checks.via == "try-branch" and checks.fast_forward == "comment":
        raise _ValidationError('checks.fast_forward = "comment" needs checks.via = "pull-request".')
    for key in ("gate", "probe"):
        if config.step and getattr(config.land, key):
            raise _ValidationError(
                f"land.{key} cannot be combined with [[step]]. Move that command into a step."
            )
    names = [step.name for step in config.step]
    for step in config.step:
        if names.count(step.name) > 1:
            raise _ValidationError(f"two steps have the name {step.name!r:.80}. Rename one.")
        _check_step(step)
    for number, rule in enumerate(config.conflict, 1):
        _check_conflict_rule(rule, f"[[conflict]] number {number}")


def _check_step(step: StepConfig) -> None:
    # A colon separates the step from the test in a selector.
    if not re.fullmatch(r"[\w@][\w @./+-]{0,63}(?<! )", step.name):
        raise _ValidationError(
            f"step.name must be at most 64 letters, digits, spaces and @./+-_ characters, "
            f"starting with a letter or digit, not {step.name!r:.80}."
        )
    if step.junit and (step.junit.startswith("/") or ".." in step.junit.split("/")):
        raise _ValidationError(
            f"step {step.name}: junit must be a path inside the repository, not {step.junit!r:.80}."
        )
    if step.paths is not None:
        _check_patterns(step.paths, f"step {step.name}", '"src/" or "*", or remove paths')


def _check_conflict_rule(rule: ConflictConfig, label: str) -> None:
    if bool(rule.strategy) == bool(rule.regenerate):
        raise _ValidationError(
            f'{label} must have exactly one of strategy = "keep-both" and regenerate = "COMMAND".'
        )
    _check_patterns(rule.paths, label, '"/CHANGELOG.md"')


def _check_patterns(patterns: tuple[str, ...], label: str, example: str) -> None:
    if all(pattern.startswith("!") for pattern in patterns):
        raise _ValidationError(f"{label}: paths selects no file. Add a pattern such as {example}.")
    for pattern in patterns:
        if requirement := _find_unmet_pattern_requirement(pattern):
            raise _ValidationError(f"{label}: paths: {pattern!r:.80} {requirement}.")


def _find_unmet_pattern_requirement(pattern: str) -> str | None:
    """Describe why the gitignore `pattern` would silently match nothing, or return None."""
    components = pattern.removeprefix("!").strip("/").split("/")
    if {"", ".", ".."} & set(components):
        return 'must have no empty, . or .. component. Write "/src/" for ./src, and "*" for all'
    if pattern.startswith("#"):
        return "is a comment. Write [#] for a literal #"
    if re.search(r"\{.*,.*\}", pattern):
        return "has braces, which gitignore syntax does not expand. Write one pattern for each"
    if pattern != pattern.strip() or "\n" in pattern or re.search(r"\\(/|$)", pattern):
        return "must have no newline, surrounding space or trailing backslash"
    if "[" in pattern:
        from pathspec import PathSpec

        try:
            PathSpec.from_lines("gitignore", [pattern])
        except (re.error, ValueError):
            return "has an invalid character range"
    return None
