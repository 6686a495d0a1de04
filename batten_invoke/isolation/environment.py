"""The submitter's environment: capturing it, and selecting the variables that a gate receives.

`inv status` imports this module, so the code that inspects the filesystem is imported lazily.
"""

import os
from collections.abc import Iterable, Mapping
from fnmatch import fnmatchcase
from pathlib import Path

from msgspec import Struct, field
from msgspec.structs import replace

from batten_invoke.clone import REPOSITORY_VARIABLES
from batten_invoke.config import Config, list_gate_commands
from batten_invoke.isolation.masking import extract_secrets, has_url_credentials, read_secrets
from batten_invoke.slots.context import SLOT_MARKERS

TEMPORARY_DIRECTORY_VARIABLES = ("TMPDIR", "TMP", "TEMP", "XDG_RUNTIME_DIR")
# These are never redirected to the checkout, even if they point into a worktree.
USER_DIRECTORY_VARIABLES = ("HOME", "XDG_*", *TEMPORARY_DIRECTORY_VARIABLES)
_INDEX_VARIABLES = ("PIP_INDEX_URL", "PIP_EXTRA_INDEX_URL", "UV_INDEX_URL", "UV_DEFAULT_INDEX")
_DEFAULT_VARIABLES = (
    *USER_DIRECTORY_VARIABLES,
    *_INDEX_VARIABLES,
    *("PATH", "LD_LIBRARY_PATH", "USER", "LOGNAME", "LANG", "LANGUAGE", "LC_*", "TZ"),
    *(f"{scheme}_proxy" for scheme in ("http", "https", "all", "no")),
    *(f"{scheme}_PROXY" for scheme in ("HTTP", "HTTPS", "ALL", "NO")),
    *("SSL_CERT_*", "REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE", "NODE_EXTRA_CA_CERTS", "PIP_CERT"),
    *("GIT_CONFIG_GLOBAL", "GIT_CONFIG_NOSYSTEM", "DOCKER_HOST"),
    *("CARGO_HOME", "RUSTUP_HOME", "JAVA_HOME", "PYENV_ROOT"),
)
# These describe one run, so the submitter's values never apply, even if `pass_env` matches them.
_RESERVED_VARIABLES = (
    *("BATTEN_CHECKOUT", "BATTEN_SCRATCH", "BATTEN_PORT_*", "BATTEN_FAILURES", "BATTEN_FOCUS"),
    *("BATTEN_BASE_SHA", "BATTEN_CHANGED_PATHS", "BATTEN_TEST_SESSION"),
    *("PWD", "OLDPWD", *SLOT_MARKERS, *REPOSITORY_VARIABLES),
)


class SubmitterEnvironment(Struct, frozen=True):
    """The part of a submitter's environment that a gate may use. It never leaves this host."""

    worktree: str = field(name="worktree")
    variables: dict[str, str] = field(name="variables")
    # The names of the submitter's other variables, whose values are not stored.
    withheld_names: tuple[str, ...] = field(name="withheld_names")
    # Equal for equivalent environments, whose submissions may share a run.
    fingerprint: str = field(name="fingerprint")
    # Covers installed packages, and no path or variable, so other hosts may see and compare it.
    packages_digest: str = field(name="packages_digest")
    # The clone's common git directory, and its worktrees at the time of capture.
    git_directory: str = field(name="git_directory", default="")
    worktrees: tuple[str, ...] = field(name="worktrees", default=())
    # The entries of PYTHONPATH that are inside the project, relative to its root.
    python_path: tuple[str, ...] = field(name="python_path", default=())
    # The `bin` directories of the Python environments that the policies' commands name by path.
    named_pythons: tuple[str, ...] = field(name="named_pythons", default=())
    # By variable name, the untracked files in a worktree that its value names.
    untracked_files: dict[str, tuple[str, ...]] = field(
        name="untracked_files", default_factory=dict
    )
    # The values in those files that are masked, like the variables' own.
    file_secrets: tuple[str, ...] = field(name="file_secrets", default=())
    has_setup: bool = field(name="has_setup", default=False)


def capture_environment(worktree: Path, policies: Iterable[Config]) -> SubmitterEnvironment:
    """Capture the part of this process's environment that any of `policies` passes to a gate."""
    from batten_invoke.isolation import fingerprint, python_installs, worktree_paths

    policies = list(policies)
    variables = _filter_variables(os.environ, policies)
    root = os.path.realpath(worktree)
    git_directory = worktree_paths.find_git_directory(root)
    worktrees = {root, *worktree_paths.list_worktrees(git_directory)}
    python_path = (
        worktree_paths.get_relative_path(os.path.join(root, entry), worktrees)
        for entry in os.environ.get("PYTHONPATH", "").split(os.pathsep)
        if entry
    )
    commands = [
        command
        for policy in policies
        for command in (*list_gate_commands(policy), policy.checkout.setup)
        if command
    ]
    named_pythons = python_installs.find_named_pythons(
        [*commands, *worktree_paths.read_scripts(worktree, commands)], variables
    )
    untracked_files = {
        name: files
        for name, value in variables.items()
        if (files := worktree_paths.find_untracked_files(value, root, worktrees))
    }
    environment = SubmitterEnvironment(
        worktree=str(worktree),
        variables=variables,
        withheld_names=tuple(sorted(os.environ.keys() - variables.keys())),
        fingerprint="",
        packages_digest="",
        git_directory=git_directory,
        worktrees=tuple(sorted(worktrees)),
        python_path=tuple(filter(None, python_path)),
        named_pythons=tuple(sorted(str(python.bin_directory) for python in named_pythons)),
        untracked_files=untracked_files,
        file_secrets=tuple(
            secret
            for paths in untracked_files.values()
            for path in paths
            for secret in sorted(read_secrets(path))
        ),
        has_setup=any(policy.checkout.setup for policy in policies),
    )
    inspector = fingerprint.EnvironmentInspector(environment)
    return replace(
        environment,
        fingerprint=inspector.compute_fingerprint(),
        packages_digest=inspector.compute_packages_digest(),
    )


def is_environment_intact(environment: SubmitterEnvironment) -> bool:
    """Return whether the packages, tools and files of `environment` are as they were captured."""
    from batten_invoke.isolation.fingerprint import EnvironmentInspector

    return EnvironmentInspector(environment).compute_fingerprint() == environment.fingerprint


def find_withheld_names(environment: SubmitterEnvironment, policies: Iterable[Config]) -> list[str]:
    """Return the variables that `policies` pass but whose values `environment` did not capture."""
    return list(_filter_variables(dict.fromkeys(environment.withheld_names, ""), policies))


def select_variables(
    environment: SubmitterEnvironment, policies: Iterable[Config]
) -> dict[str, str]:
    """Return the variables of `environment` that any of `policies` passes to a gate."""
    return _filter_variables(environment.variables, policies)


def find_secret_values(environment: SubmitterEnvironment) -> list[str]:
    """Return the values of `environment` to mask in output that leaves this host, longest first."""
    secrets = set(environment.file_secrets)
    for name, value in environment.variables.items():
        has_credentials = name in _INDEX_VARIABLES or has_url_credentials(name, value)
        if has_credentials or not matches_any(name, _DEFAULT_VARIABLES):
            secrets.update(extract_secrets(name, value))
    return sorted(secrets, key=lambda secret: (-len(secret), secret))


def matches_any(name: str, patterns: Iterable[str]) -> bool:
    """Return whether the variable `name` matches one of the glob `patterns`."""
    return any(
        name == pattern if pattern.isidentifier() else fnmatchcase(name, pattern)
        for pattern in patterns
    )


def _filter_variables(variables: Mapping[str, str], policies: Iterable[Config]) -> dict[str, str]:
    passed = (pattern for policy in policies for pattern in policy.checkout.pass_env)
    patterns = [*_DEFAULT_VARIABLES, *passed]
    return {
        name: value
        for name, value in variables.items()
        if matches_any(name, patterns) and not matches_any(name, _RESERVED_VARIABLES)
    }
