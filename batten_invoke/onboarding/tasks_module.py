"""Registering our tasks in a project's tasks.py, without changing the meaning of any name in it."""

import ast
import re
import shutil
import subprocess
import sys
from dataclasses import dataclass
from itertools import takewhile
from pathlib import Path

import msgspec

from batten_invoke.errors import BattenError, Diagnostic
from batten_invoke.messages import format_list
from batten_invoke.onboarding.project_files import FileEdit, ProjectFile, TrackedFiles

TOOL_COMMAND = "batten-invoke"
_IMPORT_ALL = "from batten_invoke.tasks import *  # noqa: F403"
_COLLECTION = "batten_invoke.tasks.collection"
_SELF_RENAMING_TASKS = {"logs", "prune"}  # Each becomes batten-NAME if its name is in use.
_IMPORTS_INVOKE = re.compile(rb"(from|import( .*,)?) +(\w*invoke|invocations|fabric\b)")
_LOAD_TIMEOUT = 60


class TasksModuleError(BattenError):
    """The module cannot be inspected or edited. `batten-invoke` still runs our tasks."""


@dataclass(frozen=True)
class ModuleDefinitions:
    """What a tasks module defines once it is loaded, as printed by tasks/inspector.py."""

    available_tasks: tuple[str, ...]  # All our tasks.
    registered_tasks: dict[str, str]  # Maps those that the module has to their names in it.
    project_tasks: frozenset[str]  # Its own tasks and their aliases, such as `docs.build`.
    variables: frozenset[str]
    root_collection: str | None  # The variable that holds its collection, if it builds one.

    def list_conflicts(self) -> list[str]:
        """Return the names of our tasks that the module already uses."""
        used_names = {name.partition(".")[0] for name in self.project_tasks}
        if not self.root_collection:  # Adding ours to a collection would define no variable.
            used_names |= self.variables
        return sorted(used_names.intersection(self.available_tasks) - _SELF_RENAMING_TASKS)


def is_tool_install() -> bool:
    """Return whether uv or pipx installed us as a tool, which puts no `inv` on PATH."""
    receipts = ("uv-receipt.toml", "pipx_metadata.json")
    return any(Path(sys.prefix, name).exists() for name in receipts)


def find_tool_path_fault() -> Diagnostic | None:
    """Report a tool install whose command is not on PATH."""
    if not is_tool_install() or shutil.which(TOOL_COMMAND):
        return None
    remediation = "Run `uv tool update-shell` or `pipx ensurepath`, and start a new shell."
    return Diagnostic(f"`{TOOL_COMMAND}` is not on PATH.", remediation)


def read_tasks_module(root: Path) -> ProjectFile:
    """Return the file that Invoke loads in `root`, which need not exist."""
    is_package = (root / "tasks/__init__.py").exists() and not (root / "tasks.py").exists()
    return ProjectFile.from_worktree(root, "tasks/__init__.py" if is_package else "tasks.py")


def is_invoke_module(file: ProjectFile) -> bool:
    """Return False for the tasks.py of Celery or another library, which is production code."""
    paths = [*(file.root / "tasks").rglob("*.py")] if file.name != "tasks.py" else []
    sources = [file.data or b"", *(path.read_bytes() for path in paths)]
    lines = [line.strip() for source in sources for line in source.splitlines()]
    code = [line for line in lines if line and not line.startswith(b"#")]
    return not code or any(map(_IMPORTS_INVOKE.match, code))


def inspect_module(file: ProjectFile) -> ModuleDefinitions:
    """Load `file` in a child process, and return what it defines."""
    if not is_invoke_module(file):
        raise TasksModuleError(f"{file.name} is not an Invoke module.")
    argv = [sys.executable, "-BP", "-m", "batten_invoke.tasks.inspector", str(file.root)]
    try:
        result = subprocess.run(
            argv, cwd=file.root, input=b"", capture_output=True, timeout=_LOAD_TIMEOUT
        )
        return msgspec.json.decode(_get_last_line(result.stdout), type=ModuleDefinitions)
    except subprocess.TimeoutExpired:
        raise TasksModuleError(f"Loading {file.name} timed out after {_LOAD_TIMEOUT} s.") from None
    except (msgspec.DecodeError, UnicodeError):
        error = _get_last_line(result.stderr).decode(errors="replace")[:200] or "it exits"
        raise TasksModuleError(f"{file.name} cannot be loaded ({error}).") from None


def register_tasks(file: ProjectFile) -> tuple[FileEdit | None, ModuleDefinitions]:
    """Add our tasks to `file` unless it has any, and revert if that changes the project's tasks."""
    old = None if file.data is None else inspect_module(file)
    if old and old.registered_tasks:
        return None, old
    edit = _plan_edit(file, old) if old else _plan_new_module(file)
    edit.apply_edit()
    try:
        new = inspect_module(read_tasks_module(file.root))
        if "land" not in new.registered_tasks or (old and new.project_tasks != old.project_tasks):
            raise TasksModuleError(f"{file.name} would not work with our tasks added.")
    except BaseException:
        edit.revert_edit()
        raise
    return edit, new


def _plan_new_module(file: ProjectFile) -> FileEdit:
    files = TrackedFiles(file.root)
    if shadowed := files.list_paths("tasks/**/*.py", "src/tasks/**/*.py", "src/tasks.py"):
        raise TasksModuleError(f"A new {file.name} would shadow {shadowed[0]}.")
    # The environment in which the project runs mypy may lack our package.
    uses_mypy = files.search_paths("mypy", "*")
    pragma = '# mypy: disable-error-code="import-not-found"\n' if uses_mypy else ""
    return file.plan_write(f'"""Invoke tasks."""\n\n{pragma}{_IMPORT_ALL}\n', "our tasks")


def _plan_edit(file: ProjectFile, definitions: ModuleDefinitions) -> FileEdit:
    if conflicts := definitions.list_conflicts():
        description = f"our tasks as batten.*, because it has its own {format_list(conflicts)}"
        return file.plan_append(_render_subcollection(file, definitions), description, 2)
    description = "our tasks, beside the project's own"
    if root := definitions.root_collection:
        loop = f"for _batten in {_COLLECTION}.tasks.values():\n    {root}.add_task(_batten)\n"
        text = f"import batten_invoke.tasks  # noqa: E402\n\n{loop}"
        return file.plan_append(text, description, 2)
    # Near the top, so that a task which the project adds later overrides one of ours.
    if header := list(takewhile(_is_header_statement, ast.parse(file.data or b"").body)):
        text = f"\n{_IMPORT_ALL}  # isort: skip\n"
        return file.plan_insert(text, description, after_line=header[-1].end_lineno or 0)
    return file.plan_append(f"{_IMPORT_ALL}, E402\n", description, 2)


def _render_subcollection(file: ProjectFile, definitions: ModuleDefinitions) -> str:
    unused_names = (name for name in ("ns", "namespace") if name not in definitions.variables)
    if (root := definitions.root_collection or next(unused_names, None)) is None:
        raise TasksModuleError(f"{file.name} uses both `ns` and `namespace` for other values.")
    imports, lines = ["import batten_invoke.tasks"], [f"{root}.add_collection({_COLLECTION})"]
    if not definitions.root_collection:
        required = {"sys": "import sys", "Collection": "from invoke import Collection"}
        imports += [line for name, line in required.items() if name not in definitions.variables]
        lines[:0] = [
            "# Keep this last: it collects only the tasks above it.",
            f"{root} = Collection.from_module(sys.modules[__name__])",
        ]
    imports = [f"{line}  # noqa: E402  # isort: skip" for line in imports]
    return "\n".join([*imports, "", *lines, ""])


def _is_header_statement(node: ast.stmt) -> bool:
    is_docstring = isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)
    return is_docstring or isinstance(node, ast.Import | ast.ImportFrom)


def _get_last_line(output: bytes) -> bytes:
    return output.rstrip().rpartition(b"\n")[2]
