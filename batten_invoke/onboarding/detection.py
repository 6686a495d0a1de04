"""Detecting how a project runs its tests. A tool counts only if it has tests to run."""

import posixpath
import re
import shlex
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from batten_invoke.config import StepConfig
from batten_invoke.onboarding.command_analysis import (
    is_vacuous,
    rename_duplicate_steps,
    split_and_list,
    split_into_steps,
)
from batten_invoke.onboarding.gate_environment import GateEnvironment
from batten_invoke.onboarding.project_files import TrackedFiles
from batten_invoke.onboarding.workspaces import (
    Member,
    find_dependencies,
    list_cargo_members,
    list_node_members,
    list_uv_members,
    suggest_paths,
)

_PYTHON_MARKERS = {
    *("pyproject.toml", "setup.py", "setup.cfg", "pytest.ini", "requirements.txt", "manage.py"),
}
_PYTEST_MODULES = ("**/test_*.py", "**/*_test.py")
_PYTHON_CONFIGS = ("**/*.toml", "**/*.cfg", "**/*.ini", "**/*requirements*", "requirements/*")
_NODE_CLIENTS_BY_FILE = {
    **dict.fromkeys(["pnpm-lock.yaml", "pnpm-workspace.yaml"], "pnpm"),
    **dict.fromkeys(["bun.lock", "bun.lockb"], "bun"),
    "yarn.lock": "yarn",
}
NODE_LAUNCHERS = {"npm": "npx --no-install", "pnpm": "pnpm exec", "yarn": "yarn", "bun": "bun run"}
# Programs that a test script runs from a package with another name.
_NODE_PROGRAMS = {"tsc", "tsgo", "biome", "playwright"}


@dataclass(frozen=True)
class Recipe:
    """The steps of a gate, and what a checkout needs before them."""

    steps: tuple[StepConfig, ...]
    setup: str | None = None
    keep: tuple[str, ...] = ()
    # By the name of a step, the steps with `paths` that could replace it in a workspace.
    suggestions: tuple[tuple[str, tuple[StepConfig, ...]], ...] = ()
    alternatives: tuple[str, ...] = ()  # Test commands that were detected and not chosen.


def detect_recipe(files: TrackedFiles, environment: GateEnvironment) -> Recipe | None:
    """Return the steps of each language that has tests, or else the Makefile's, or None."""
    others = [[*detect(files)] for detect in (_detect_node, _detect_cargo, _detect_go)]
    # One test_x.py does not make a Python project of a project in another language.
    is_python = files.paths & _PYTHON_MARKERS or not any(others)
    detectors = (_detect_unittest, _detect_pytest, _detect_nox, _detect_tox) if is_python else ()
    python = [recipe for detect in detectors for recipe in detect(files)]
    languages = [recipes for recipes in (python, *others) if recipes]
    make = [*_detect_make(files)]
    if not (chosen := [_select_runnable(recipes, environment) for recipes in languages] or make):
        return None
    best = _select_runnable([merge_recipes(chosen), *make], environment)
    steps = (step for recipes in (*languages, make) for recipe in recipes for step in recipe.steps)
    return replace(best, alternatives=tuple(s.command for s in steps if s not in best.steps))


def build_recipe(files: TrackedFiles, gate: str) -> Recipe:
    """Return the user's own `gate` as steps, with what its tools need in a checkout."""
    steps = tuple(split_into_steps(gate))
    if "package.json" in files.paths and re.search(r"\b(np[mx]|pnpm|yarn|bun|node)", gate):
        return build_node_recipe(files, *steps)
    return Recipe(steps, keep=("target",) if re.search(r"\bcargo\b", gate) else ())


def merge_recipes(recipes: Sequence[Recipe]) -> Recipe:
    """Return the steps of all `recipes` in order, with unique names, and each setup once."""
    return Recipe(
        tuple(rename_duplicate_steps(step for recipe in recipes for step in recipe.steps)),
        " && ".join(dict.fromkeys(recipe.setup for recipe in recipes if recipe.setup)) or None,
        tuple(dict.fromkeys(path for recipe in recipes for path in recipe.keep)),
        tuple(suggestion for recipe in recipes for suggestion in recipe.suggestions),
        tuple(command for recipe in recipes for command in recipe.alternatives),
    )


def find_uv_command(files: TrackedFiles, package: str) -> str | None:
    """Return the `uv run` that installs `package`, if the project uses uv and declares it."""
    manifests = ["pyproject.toml", *(member.manifest for member in list_uv_members(files))]
    for manifest in manifests if _uses_uv(files) else ():
        if (options := _find_uv_options(files, package, manifest)) is not None:
            return _format_uv_run(files, *options)
    return None


def find_nox_command(files: TrackedFiles, session_pattern: str) -> str | None:
    pattern = rf"(?m)^@[\w.]*session\b(?:(?!^def )[\s\S])*^def ({session_pattern})\("
    match = re.search(pattern, files.read_text("noxfile.py"))
    # By default, a session with no interpreter is skipped and counts as passed.
    return f"nox --error-on-missing-interpreters -s {match[1]}" if match else None


def get_node_client(files: TrackedFiles) -> str:
    declared = str(files.read_value("package.json", "packageManager")).partition("@")[0]
    if declared in ("npm", *_NODE_CLIENTS_BY_FILE.values()):
        return declared
    return next((c for name, c in _NODE_CLIENTS_BY_FILE.items() if name in files.paths), "npm")


def read_node_scripts(files: TrackedFiles) -> dict[str, str]:
    return {name: str(text) for name, text in files.read_table("package.json", "scripts").items()}


def build_node_recipe(files: TrackedFiles, *steps: StepConfig) -> Recipe:
    """Return `steps` with the setup that installs the project's Node dependencies."""
    client = get_node_client(files)
    setup = f"CI=true {client} install"
    if client == "npm":  # `npm ci` would delete the kept node_modules on every run.
        setup = "npm install --no-save --no-audit --no-fund"
    elif client == "yarn" and "__metadata:" in files.read_text("yarn.lock"):
        setup += " --immutable"
    elif any("lock" in name for name in files.paths & _NODE_CLIENTS_BY_FILE.keys()):
        setup += " --frozen-lockfile"
    return Recipe(steps, setup, ("node_modules",))


def _select_runnable(recipes: Sequence[Recipe], environment: GateEnvironment) -> Recipe:
    """Return the first of `recipes` that can run on this machine, or else the first."""

    def is_runnable(recipe: Recipe) -> bool:
        commands = " && ".join(f"({step.command})" for step in recipe.steps)
        return not environment.find_missing_programs(commands, recipe.setup)

    return next(filter(is_runnable, recipes), recipes[0]) if recipes[1:] else recipes[0]


def _create_recipe(name: str, command: str, keep: tuple[str, ...] = ()) -> Recipe:
    return Recipe((StepConfig(name, command),), keep=keep)


def _create_member_step(member: Member, command: str, paths: tuple[str, ...] | None) -> StepConfig:
    return StepConfig(re.sub(r"[^\w@./+-]|^[./+-]", "_", member.name)[:60], command, paths)


def _detect_unittest(files: TrackedFiles) -> Iterator[Recipe]:
    """Detect Django's runner or unittest, unless some test may need pytest to be found or run."""
    modules = files.search_paths("def test", "**/test*.py")
    if (
        not files.search_paths("TestCase", "**/*.py")
        or not modules
        or list_uv_members(files)
        or files.search_paths(r"^(import|from) pytest|^(async )?def test", "**/test*.py")
        or files.list_paths("**/conftest.py", "**/pytest.ini", "**/*_test.py")
        or files.search_paths("pytest", *_PYTHON_CONFIGS)
    ):
        return
    python = f"{_format_uv_run(files)} python" if _uses_uv(files) else "python3"
    scripts = files.search_paths("django", "manage.py", "*/manage.py")
    # Discovery descends only into packages, and before Python 3.12 it passes if it finds nothing.
    roots = {_find_import_root(files, module) for module in modules}
    if scripts:
        directory = posixpath.dirname(scripts[0])
        prefix = f"cd {shlex.quote(directory)} && " if directory else ""
        labels = sorted(posixpath.relpath(root or ".", directory or ".") for root in roots)
        arguments = shlex.join(["test", *(labels if labels != ["."] else [])])
        yield _create_recipe("django", f"{prefix}{python} manage.py {arguments}")
    elif len(roots) == 1:
        option = f" -s {shlex.quote(*roots)}" if any(roots) else ""
        yield _create_recipe("unittest", f"{python} -m unittest discover{option}")


def _find_import_root(files: TrackedFiles, module: str) -> str:
    directory = posixpath.dirname(module)
    while directory and f"{directory}/__init__.py" in files.paths:
        directory = posixpath.dirname(directory)
    return directory


def _detect_pytest(files: TrackedFiles) -> Iterator[Recipe]:
    # pytest-django projects keep Django's file name.
    has_custom_names = files.search_paths("python_files.*tests\\.py", *_PYTHON_CONFIGS)
    globs = (*_PYTEST_MODULES, *(["**/tests.py"] if has_custom_names else []))
    if not (modules := files.search_paths("def test", *globs)):
        return
    if _uses_uv(files):
        # .venv is not kept: `uv run` would leave a dependency there that a change has removed.
        uv_run = find_uv_command(files, "pytest") or _format_uv_run(files, "--with", "pytest")
        yield _build_uv_recipe(files, f"{uv_run} python -m pytest", modules)
    yield _create_recipe("pytest", "python3 -m pytest")


def _build_uv_recipe(files: TrackedFiles, pytest: str, modules: Sequence[str]) -> Recipe:
    """Give each workspace member its own step: one process cannot import two `tests` packages."""
    members = list_uv_members(files)
    tested = [m for m in members if any(path.startswith(f"{m.directory}/") for path in modules)]
    prefixes = tuple(f"{member.directory}/" for member in tested)
    steps, suggestions = [], []
    for member in tested:
        directory = shlex.quote(member.directory)
        steps.append(_create_member_step(member, f"{pytest} {directory}", None))
        if paths := suggest_paths(files, member, members):
            command = f"{_format_uv_member_run(files, member)} python -m pytest {directory}"
            suggestions.append((steps[-1].name, (_create_member_step(member, command, paths),)))
    if not all(path.startswith(prefixes) for path in modules):
        ignored = "".join(f" --ignore={shlex.quote(member.directory)}" for member in tested)
        steps.append(StepConfig("pytest", pytest + ignored))
    return Recipe(tuple(steps), suggestions=tuple(suggestions))


def _format_uv_member_run(files: TrackedFiles, member: Member) -> str:
    """Return the `uv run` that installs pytest and `member`, but no unrelated member."""
    run = _format_uv(files, "run", "--package", member.name)
    if (options := _find_uv_options(files, "pytest", member.manifest)) is not None:
        return " ".join([run, *map(shlex.quote, options)])
    options = _find_uv_options(files, "pytest", "pyproject.toml")
    group = options[-1] if options else "dev"
    if group not in files.read_table("pyproject.toml", "dependency-groups") or options is None:
        return f"{run} --with pytest"
    return f"{_format_uv(files, 'sync', '--only-group', group)} && {run}"


def _uses_uv(files: TrackedFiles) -> bool:
    return bool(
        (files.root / "uv.lock").exists() or files.read_table("pyproject.toml", "tool", "uv")
    )


def _format_uv(files: TrackedFiles, subcommand: str, *options: str) -> str:
    locked = ["--locked"] if "uv.lock" in files.paths else []
    return shlex.join(["uv", subcommand, *locked, *options])


def _format_uv_run(files: TrackedFiles, *options: str) -> str:
    all_packages = ["--all-packages"] if list_uv_members(files) else []
    return _format_uv(files, "run", *all_packages, *options)


def _find_uv_options(files: TrackedFiles, package: str, manifest: str) -> tuple[str, ...] | None:
    """Return the options of `uv run` that install `package`, or None if `manifest` lacks it."""

    def list_declaring_keys(*keys: str) -> list[str]:
        table = files.read_table(manifest, *keys)
        return [key for key, value in table.items() if re.search(rf"['\"]{package}\b", str(value))]

    groups = list_declaring_keys("dependency-groups")
    extras = list_declaring_keys("project", "optional-dependencies")
    keys = {*groups, *list_declaring_keys("project"), *list_declaring_keys("tool", "uv")}
    if keys & {"dev", "dependencies", "dev-dependencies"}:
        return ()
    return ("--group", groups[0]) if groups else ("--extra", extras[0]) if extras else None


def _detect_nox(files: TrackedFiles) -> Iterator[Recipe]:
    if command := find_nox_command(files, "tests?") or find_nox_command(files, r"\w*test\w*"):
        yield _create_recipe("nox", command)


def _detect_tox(files: TrackedFiles) -> Iterator[Recipe]:
    section = re.search(r"(?ms)^\[testenv\](.*?)(?=^\[|\Z)", files.read_text("tox.ini"))
    if (
        (section and re.search(r"(?m)^commands\s*=", section[1]))
        or files.read_value("tox.toml", "env_run_base", "commands")
        or files.read_value("pyproject.toml", "tool", "tox", "env_run_base", "commands")
    ):
        yield _create_recipe("tox", "tox -e py", keep=(".tox",))


def _detect_node(files: TrackedFiles) -> Iterator[Recipe]:
    client, members = get_node_client(files), list_node_members(files)
    tested = [
        m for m in members if client in ("npm", "pnpm") and _has_test_script(files, m.manifest)
    ]
    # Without CI, some runners watch for changes and never exit.
    if _has_test_script(files, "package.json"):
        if not tested and (steps := _split_test_script(files)):
            yield build_node_recipe(files, *steps)
        command = f"CI=true {client} {'run test' if client == 'bun' else 'test'}"
    elif tested:
        command = _format_workspace_test(files, tested, members)
    else:
        return
    step = StepConfig(f"{client} test", command)
    replacements = tuple(
        _create_member_step(
            member,
            _format_workspace_test(files, [member], members, only_listed=True),
            suggest_paths(files, member, members),
        )
        for member in tested
    )
    recipe = build_node_recipe(files, step)
    yield replace(recipe, suggestions=((step.name, replacements),) if replacements else ())


def _split_test_script(files: TrackedFiles) -> list[StepConfig]:
    """Return the test script as several steps, so that a probe runs only one, or else []."""
    client, scripts = get_node_client(files), read_node_scripts(files)
    parts = [scripts[name] for name in ("pretest", "test", "posttest") if name in scripts]
    if parts[1:] and client != "npm":  # Whether the others run them depends on their version.
        return []
    tables = (files.read_table("package.json", key) for key in ("dependencies", "devDependencies"))
    programs = _NODE_PROGRAMS.union(*tables)

    def add_launcher(command: str) -> str | None:
        """Return `command` as it runs without node_modules/.bin on PATH, if that is known."""
        match = re.fullmatch(r"((?:\w+=[^\s'\"]* )*)((\S+).*)", command)
        if match and match[3] in programs:
            return f"CI=true {match[1]}{NODE_LAUNCHERS[client]} {match[2]}"
        return f"CI=true {command}" if match and match[3] in ("node", "npx", client) else None

    steps = []
    for step in split_into_steps(" && ".join(parts), scripts):
        commands = [add_launcher(command) for command in split_and_list(step.command)]
        if not all(commands):
            return []
        steps.append(step._replace(command=" && ".join(filter(None, commands))))
    return steps if steps[1:] else []


def _has_test_script(files: TrackedFiles, manifest: str) -> bool:
    script = files.read_value(manifest, "scripts", "test")
    if not isinstance(script, str) or is_vacuous(script):
        return False
    passes_without_tests = re.search(r"--test\b|--passWithNoTests", script)
    return not passes_without_tests or any(re.search("test|spec", path) for path in files.paths)


def _format_workspace_test(
    files: TrackedFiles, tested: list[Member], members: list[Member], *, only_listed: bool = False
) -> str:
    """Return the command that builds the dependencies of `tested`, and runs their test scripts."""
    client = get_node_client(files)

    def format_run(script: str, selected: Sequence[Member]) -> str:
        option = "--workspace" if client == "npm" else "--filter"
        selection = [f"{option}={member.name}" for member in selected]
        everything = ["--workspaces", "--if-present"] if client == "npm" else ["--recursive"]
        return f"CI=true {shlex.join([client, *(selection or everything), 'run', script])}"

    dependencies = {member: find_dependencies(files, member, members) for member in members}
    imported = {dependency for member in tested for dependency in dependencies[member][1:]}
    built = [
        m for m in members if m in imported and files.read_value(m.manifest, "scripts", "build")
    ]
    built.sort(key=lambda member: len(dependencies[member]))  # A topological order.
    # Selecting every member covers future ones, but `npm init`'s placeholder script always fails.
    only_listed |= any(
        files.read_value(member.manifest, "scripts", "test") and member not in tested
        for member in members
    )
    test = format_run("test", tested if only_listed else [])
    return f"{format_run('build', built)} && {test}" if built else test


def _detect_cargo(files: TrackedFiles) -> Iterator[Recipe]:
    if "Cargo.toml" in files.paths and files.search_paths(r"#\[[a-z_:]*test|//[/!] ```", "**/*.rs"):
        members = list_cargo_members(files)
        # Cargo refuses a workspace in which a member has no target.
        shared_patterns = ("/.cargo/", "**/src/lib.rs", "**/src/main.rs")
        replacements = tuple(
            _create_member_step(
                member,
                shlex.join(["cargo", "test", "--package", member.name]),
                suggest_paths(files, member, members, *shared_patterns),
            )
            for member in members
        )
        recipe = _create_recipe("cargo test", "cargo test --workspace", keep=("target",))
        yield replace(recipe, suggestions=(("cargo test", replacements),) if members[1:] else ())


def _detect_go(files: TrackedFiles) -> Iterator[Recipe]:
    if "go.mod" in files.paths and files.search_paths("^func (Test|Example|Fuzz)", "**/*_test.go"):
        yield _create_recipe("go test", "go test ./...")


def _detect_make(files: TrackedFiles) -> Iterator[Recipe]:
    text = next(filter(None, map(files.read_text, ("GNUmakefile", "makefile", "Makefile"))), "")
    text = text.replace("\\\n", " ")
    for target in ("test", "tests", "check"):
        header = rf"(?m)^(?:[\w./-]+ +)*{target}(?: +[\w./-]+)* *::?(?![:=])([^;#=\n]*)(?:#.*)?"
        rules = re.findall(header + r"((?:;.*)?$(?:\n(?:\t.*|#.*|$))*)", text)
        lines = [line.lstrip("; \t@+") for _, body in rules for line in body.split("\n")]
        # make ignores the exit status of a line that starts with a hyphen.
        can_fail = any(not line.startswith("-") and not is_vacuous(line) for line in lines)
        if can_fail or any(prerequisites.strip() for prerequisites, _ in rules):
            # Unless the target is phony, a directory with its name leaves make nothing to do.
            is_phony = re.search(rf"(?m)^\.PHONY *:(.*\s)?{target}(\s|$)", text)
            options = "-B " if (files.root / target).exists() and not is_phony else ""
            yield _create_recipe(f"make {target}", f"make {options}{target}")
            return
