"""Real repositories and real `inv` processes for the tests to act on."""

import json
import os
import subprocess
import sys
import threading
import time
from contextlib import suppress
from pathlib import Path

import psutil

# Set BATTEN_TESTS_SOURCE to another checkout, to see a black-box test fail on that version.
SOURCE = os.environ.get("BATTEN_TESTS_SOURCE") or str(Path(__file__).parent.parent)
TASKS = "from batten_invoke.tasks import *\n"


def create_sealed_environment(home):
    """Populate the directory `home`, and return an environment that refers to no other home."""
    (home / ".gitconfig").write_text(
        "[user]\nname = Test\nemail = test@example.invalid\n[init]\ndefaultBranch = main\n"
    )
    return {
        "HOME": str(home),
        "PATH": os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]]),
        "LANG": "C.UTF-8",
        "GIT_CONFIG_NOSYSTEM": "1",
        # Children run the code beside these tests, even where another copy is installed editable.
        "PYTHONPATH": SOURCE,
    }


def find_ram_disk():
    """Return a tmpfs with room for a whole run, or None. There, fsync and deletion are free."""
    with suppress(OSError):
        disk = os.statvfs("/dev/shm")
        if disk.f_bavail * disk.f_frsize > 6 * 1024**3 and not disk.f_flag & os.ST_NOEXEC:
            return "/dev/shm"
    return None


def wait_until(condition, description="the condition", timeout=120):
    """Poll `condition` until its result is true, and return that result."""
    started_at = time.monotonic()
    while not (found := condition()):
        elapsed = time.monotonic() - started_at
        assert elapsed < timeout, f"timed out waiting for {description}"
        time.sleep(min(0.02 + elapsed / 50, 0.2))  # Many conditions scan every process.
    return found


def render_toml(**tables):
    """A batten.toml: toml(land={"gate": "true"})."""
    return "".join(
        f"[{table}]\n" + "".join(f"{key} = {json.dumps(value)}\n" for key, value in keys.items())
        for table, keys in tables.items()
    )


def write_script(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f"#!/bin/sh\n{text}\n")
    path.chmod(0o755)
    return path


class Process:
    """A running command. Its output goes to files, so it can be read at any time."""

    def __init__(self, argv, cwd, env, stem):
        self._stdout_path, self._stderr_path = stem.with_suffix(".out"), stem.with_suffix(".err")
        with self._stdout_path.open("wb") as out, self._stderr_path.open("wb") as err:
            self.popen = subprocess.Popen(
                argv,
                cwd=cwd,
                env={**os.environ, **(env or {})},
                stdin=subprocess.DEVNULL,
                stdout=out,
                stderr=err,
                start_new_session=True,
            )

    @property
    def stdout(self):
        return self._stdout_path.read_text(errors="replace")

    @property
    def stderr(self):
        return self._stderr_path.read_text(errors="replace")

    @property
    def json(self):
        return json.loads(self.stdout)

    @property
    def status(self):
        # With a timeout, Popen.wait polls, and a benchmark would see the exit late.
        if self.popen.poll() is None:
            timer = threading.Timer(400, self.popen.kill)
            timer.daemon = True
            timer.start()
            self.popen.wait()
            timer.cancel()
        return self.popen.returncode

    def expect_exit(self, status):
        assert self.status == status, f"exit {self.status}\n{self.stdout}{self.stderr}"
        return self

    def wait_for_stderr(self, text):
        wait_until(lambda: text in self.stderr, f"{text!r} on stderr")
        return self

    def send_signal(self, number):
        self.popen.send_signal(number)
        return self


class Repository:
    """A worktree, or a bare repository."""

    def __init__(self, sandbox, path):
        self.sandbox = sandbox
        self.path = Path(path)

    def run_git(self, *args, stdin=None):
        result = subprocess.run(
            ["git", *map(str, args)], cwd=self.path, input=stdin, capture_output=True, text=True
        )
        assert result.returncode == 0, result.stderr
        return result.stdout.strip()

    def get_sha(self, revision="HEAD"):
        return self.run_git("rev-parse", revision)

    def list_files(self, revision="main"):
        return set(self.run_git("ls-tree", "-r", "-z", "--name-only", revision).split("\0")) - {""}

    def write_files(self, files):
        """Write each file, or delete it where its text is None."""
        for name, text in files.items():
            path = self.path / name
            path.parent.mkdir(parents=True, exist_ok=True)
            path.unlink() if text is None else path.write_text(text)

    def commit_files(self, files, message=None):
        self.write_files(files)
        self.run_git("add", "-A", "--", *files)
        self.run_git("commit", "-qm", message or f"Change {', '.join(files)}")
        return self.get_sha()

    def add_worktree(self, branch, files=None, start="HEAD"):
        """A new branch in a worktree of its own, with one commit if files are given."""
        tree = Repository(self.sandbox, self.sandbox.make_unique_path("worktree"))
        self.run_git("worktree", "add", "-q", "-b", branch, tree.path, start)
        if files:
            tree.commit_files(files)
        return tree

    def start_process(self, *argv, env=None):
        return Process(
            list(map(str, argv)), self.path, env, self.sandbox.make_unique_path("process")
        )

    def start_inv(self, *arguments, env=None):
        return self.start_process("inv", *arguments, env=env)

    def run_inv(self, *arguments, status=0, env=None):
        return self.start_inv(*arguments, env=env).expect_exit(status)


class Sandbox:
    def __init__(self, path, home):
        self.path = path
        self.home = home
        self.origin = None
        self._count = 0

    def make_unique_path(self, kind):
        self._count += 1
        return self.path / f"{kind}-{self._count}"

    def create_project(self, files=None, *, remote=True, trunk="main", **tables):
        """A clone whose trunk holds tasks.py, these files, and these tables in batten.toml."""
        repo = Repository(self, self.make_unique_path("clone"))
        repo.path.mkdir()
        repo.run_git("init", "-q", "-b", trunk)
        config = {"batten.toml": render_toml(**tables)} if tables else {}
        repo.commit_files({"tasks.py": TASKS, **config, **(files or {})}, "Start")
        if remote:
            self.origin = Repository(self, self.make_unique_path("origin"))
            repo.run_git("init", "-q", "--bare", "-b", trunk, self.origin.path)
            self.origin.run_git("config", "core.logAllRefUpdates", "always")
            repo.run_git("remote", "add", "origin", self.origin.path)
            repo.run_git("push", "-q", "-u", "origin", trunk)
            repo.run_git("remote", "set-head", "origin", trunk)
        return repo

    def create_clone(self, *options):
        """Another host."""
        repo = Repository(self, self.make_unique_path("clone"))
        self.origin.run_git("clone", "-q", *options, f"file://{self.origin.path}", repo.path)
        return repo

    def list_processes(self):
        """Return this test's running processes, which are the only ones with its HOME."""
        found = []
        for process in psutil.process_iter():
            with suppress(psutil.Error):
                if process.pid != os.getpid() and process.environ().get("HOME") == str(self.home):
                    found.append(process)
        return found

    def wait_for_exit(self):
        wait_until(lambda: not self.list_processes(), "every process to exit")

    def kill_processes(self):
        while remaining := self.list_processes():
            for process in remaining:
                with suppress(psutil.Error):
                    process.kill()
