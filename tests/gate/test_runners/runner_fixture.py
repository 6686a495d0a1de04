"""Real test runners under a TestSession, and one small project for each.

Every project has a test named `other` in a file of its own, which appends to the file $RAN. That
file therefore counts the runs of the whole suite.
"""

import json
import os
import subprocess
import sys
import sysconfig
import venv
from dataclasses import dataclass
from pathlib import Path

import pytest

from batten_invoke.checkouts.execution import build_shell_argv
from batten_invoke.gate.test_runners.session import TestReport, TestSession
from tests.tools import TOOLS, require_tool

# Read before the `home_directory` fixture replaces HOME.
RUSTUP_HOME = os.environ.get("RUSTUP_HOME", os.path.expanduser("~/.rustup"))


@dataclass(frozen=True)
class Project:
    """`files` pass. With `failing_files` too, the test `failing_id` fails, and prints 4711."""

    command: str
    files: dict[str, str]
    failing_files: dict[str, str]  # These overwrite one of `files`, which has that test as well.
    failing_id: str
    new_files: dict[str, str]  # These add a file with the failing test `new_id`.
    new_id: str
    skipping_command: str  # Runs `other`, but not `failing_id`.
    tools: tuple[str, ...] = ()


@dataclass(frozen=True)
class SessionResult:
    exit_status: int
    report: TestReport
    output: str
    whole_suite_runs: int
    durations: dict[str, float]


class RunnerFixture:
    """A directory in which commands run with a Python that does not have batten-invoke."""

    def __init__(self, path, monkeypatch, bare_python_directory):
        self.directory = path / "check out"
        self.support_directory = path / "sup port"
        self.log = path / "log"
        self.run_log = path / "ran"
        self.directory.mkdir()
        self.run_log.touch()
        entries = [bare_python_directory, TOOLS / "bin", TOOLS / "node/node_modules/.bin"]
        self.env = {
            "PATH": os.pathsep.join([*map(str, entries), os.environ["PATH"]]),
            "RAN": str(self.run_log),
            "RUSTUP_HOME": RUSTUP_HOME,
            "GOCACHE": str(TOOLS / "go-cache"),  # Compiling the standard library takes 20 s.
            "GOTOOLCHAIN": "local",
            "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
            "UV_OFFLINE": "1",
            "npm_config_offline": "true",
            "npm_config_update_notifier": "false",
        }
        for name, value in self.env.items():
            monkeypatch.setenv(name, value)
        monkeypatch.delenv("PYTHONPATH")

    def load_project(self, name):
        project = PROJECTS[name]
        for tool in project.tools:
            require_tool(tool)
        self.write_files(project.files)
        if "node" in project.tools:  # Where `npx` searches.
            (self.directory / "node_modules").mkdir()
            (self.directory / "node_modules/.bin").symlink_to(TOOLS / "node/node_modules/.bin")
        return project

    def write_files(self, files):
        for name, text in files.items():
            path = self.directory / name
            path.parent.mkdir(parents=True, exist_ok=True)
            path.unlink() if text is None else path.write_text(text)

    def run_session(self, command, selected_ids=(), junit=None, **variables):
        env = {**os.environ, "PYTHONDONTWRITEBYTECODE": "1", **variables}
        session = TestSession(
            self.directory, self.support_directory, command, env, selected_ids, junit
        )
        assert session.command == command
        offset = self.log.stat().st_size if self.log.exists() else 0
        exit_status, output = self.run_command(command, session.env)
        report = session.read_report(self.log, offset, exit_status)
        run_count, durations = self.count_whole_suite_runs(), session.read_durations(1000)
        return SessionResult(exit_status, report, output, run_count, durations)

    def run_command(self, command, env=None):
        self.run_log.write_text("")
        process = subprocess.run(
            build_shell_argv(command),
            cwd=self.directory,
            env=env,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
        )
        with self.log.open("ab") as file:
            file.write(process.stdout)
        output = process.stdout.decode(errors="replace")
        print(f"$ {command}\n{output}")
        return process.returncode, output

    def count_whole_suite_runs(self):
        return len(self.run_log.read_text())


def create_bare_python(prefix):
    """Create a virtual environment with this one's packages, except batten-invoke."""
    venv.create(prefix, symlinks=True)
    site = Path(sysconfig.get_path("purelib", vars={"base": str(prefix)}))
    # Under a gate or a mutant, this interpreter is an overlay, and its own purelib is empty.
    for path in Path(pytest.__file__).parents[1].iterdir():
        if "batten" not in path.name and path.suffix != ".pth":
            (site / path.name).symlink_to(path)
    script = Path(sys.executable).with_name("pytest").read_text().partition("\n")[2]
    (prefix / "bin/pytest").write_text(f"#!{prefix}/bin/python\n{script}")
    (prefix / "bin/pytest").chmod(0o755)
    return prefix / "bin"


def render_package(test_script, **fields):
    return json.dumps({"name": "p", "version": "1.0.0", "scripts": {"test": test_script}, **fields})


_PYTHON_RUN_COUNTER = "import os\nopen(os.environ['RAN'], 'a').write('x')\n"
_PYTEST_FILE = """\
import pytest
@pytest.mark.parametrize("text", ["a $b (c*"])
def test_value(text): assert {} == 1
"""
_UNITTEST_FILE = """\
from {} import TestCase
class Values(TestCase):
    def test_value(self): self.assertEqual({}, 1)
"""
_DJANGO_MANAGE = """\
import os, sys
os.environ.setdefault("DJANGO_SETTINGS_MODULE", "settings")
from django.core.management import execute_from_command_line
execute_from_command_line(sys.argv)
"""
_DJANGO_SETTINGS = """\
SECRET_KEY = "x"
DATABASES = {"default": {"ENGINE": "django.db.backends.sqlite3", "NAME": ":memory:"}}
"""
_JAVASCRIPT_TEST = "describe('math', () => {{ it('a $b (c* #1', () => {{ {} }}); }});\n"
_GO_FILE = """\
package {}
import "testing"
func TestValue(t *testing.T) {{
	t.Run("a $b (c*", func(t *testing.T) {{
		if value := {}; value != 1 {{ t.Errorf("got %d", value) }}
	}})
}}
"""
_GO_OTHER = """\
package other
import ("os"; "testing")
func TestOther(t *testing.T) {
	file, _ := os.OpenFile(os.Getenv("RAN"), os.O_APPEND|os.O_WRONLY, 0)
	file.WriteString("x")
}
"""
_RUST_OTHER = """\
use std::io::Write;
#[test]
fn other() {
    let path = std::env::var("RAN").unwrap();
    std::fs::OpenOptions::new().append(true).open(path).unwrap().write_all(b"x").unwrap();
}
"""


def _create_unittest_project(command, module, skipping_command, files):
    passing, failing = (_UNITTEST_FILE.format(module, value) for value in (1, 4711))
    return Project(
        command,
        {
            "tests/__init__.py": "",
            "tests/test_a.py": passing,
            "tests/test_other.py": _PYTHON_RUN_COUNTER + passing,
            **files,
        },
        {"tests/test_a.py": failing},
        "[unittest] tests/test_a.py > Values.test_value",
        {"tests/test_new.py": failing},
        "[unittest] tests/test_new.py > Values.test_value",
        skipping_command,
    )


def _create_node_project(runner, script, header, assertion, skipping_command, **fields):
    passing, failing = (
        header + _JAVASCRIPT_TEST.format(assertion.format(value)) for value in (1, 4711)
    )
    run_counter = "process.getBuiltinModule('fs').appendFileSync(process.env.RAN, 'x');\n"
    if runner == "jest":
        run_counter = run_counter.replace("process.getBuiltinModule", "require")
    name = "a $b (c* #1" if runner == "node" else "math > a $b (c* #1"
    return Project(
        "npm test",
        {
            "package.json": render_package(script, **fields),
            ".gitignore": "node_modules\n",
            "test/a (1+.test.js": passing,
            "test/other.test.js": passing + run_counter,
        },
        {"test/a (1+.test.js": failing},
        f"[{runner}] test/a (1+.test.js > {name}",
        {"test/new.test.js": failing},
        f"[{runner}] test/new.test.js > {name}",
        skipping_command,
        tools=() if runner == "node" else ("node",),
    )


PROJECTS = {
    "pytest": Project(
        "pytest",
        {
            "pytest.ini": "",
            "tests/test_a.py": _PYTEST_FILE.format(1),
            "tests/test_other.py": _PYTHON_RUN_COUNTER + "def test_other(): pass",
        },
        {"tests/test_a.py": _PYTEST_FILE.format(4711)},
        "tests/test_a.py::test_value[a $b (c*]",
        {"tests/test_new.py": _PYTEST_FILE.format(4711)},
        "tests/test_new.py::test_value[a $b (c*]",
        "pytest -k other",
    ),
    "unittest": _create_unittest_project(
        "python3 -m unittest", "unittest", "python3 -m unittest tests.test_other", {}
    ),
    "django": _create_unittest_project(
        "python3 manage.py test",
        "django.test",
        "python3 manage.py test tests.test_other",
        {"manage.py": _DJANGO_MANAGE, "settings.py": _DJANGO_SETTINGS},
    ),
    "jest": _create_node_project(
        "jest", "jest", "", "expect({}).toBe(1)", "jest other", jest={"transform": {}}
    ),
    "vitest": _create_node_project(
        "vitest",
        "vitest run",
        "import { describe, expect, it } from 'vitest';\n",
        "expect({}).toBe(1)",
        "vitest run other",
        type="module",
    ),
    "node": _create_node_project(
        "node",
        "node --test",
        "import { describe, it } from 'node:test';\nimport assert from 'node:assert';\n",
        "assert.equal({}, 1)",
        "node --test test/other.test.js",
        type="module",
    ),
    "go": Project(
        "go test ./...",
        {
            "go.mod": "module example.test/m\n\ngo 1.21\n",
            "a/a_test.go": _GO_FILE.format("a", 1),
            "other/other_test.go": _GO_OTHER,
        },
        {"a/a_test.go": _GO_FILE.format("a", 4711)},
        "[go] example.test/m/a TestValue",
        {"added/added_test.go": _GO_FILE.format("added", 4711)},
        "[go] example.test/m/added TestValue",
        "go test ./other",
        tools=("bin/go",),
    ),
    "cargo": Project(
        "cargo test",
        {
            "Cargo.toml": '[package]\nname = "p"\nversion = "1.0.0"\nedition = "2021"\n'
            "[lib]\ndoctest = false\n",
            ".gitignore": "target\nCargo.lock\n",
            "src/lib.rs": _RUST_OTHER,
            "tests/a.rs": "mod math { #[test] fn value() { assert_eq!(1, 1); } }",
        },
        {"tests/a.rs": "mod math { #[test] fn value() { assert_eq!(4711, 1); } }"},
        "[cargo] math::value",
        {"tests/new.rs": "#[test] fn added() { assert_eq!(4711, 1); }"},
        "[cargo] added",
        "cargo test --lib",
    ),
}
