"""Hosts, a remote and a gate that can all be made to fail, and that log what they observe.

A fault is armed by a file in a host's fault directory. Whatever triggers one appends its name to
the file `triggered` there.
"""

import json
import os
import shlex
import shutil
import subprocess
import sys
import venv
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

import psutil

from tests.sandbox import Repository, render_toml, wait_until, write_script

PRELUDE = """
trigger_fault() {
    [ -e "$FAULTS/$1" ] && mv "$FAULTS/$1" "$FAULTS/consumed.$$" 2>/dev/null &&
        echo "$1" >> "$FAULTS/triggered"
}
kill_driver() { kill -9 "$(cat "$FAULTS/consumed.$$")"; }
drop_connection() { echo "fatal: the remote end hung up unexpectedly" >&2; exit 128; }
"""

GIT_WRAPPER = r"""
[ -n "$FAULTS" ] || exec "$git" "$@"
if [ -s "$FAULTS/git-killed" ]; then
    read -r pattern < "$FAULTS/git-killed"
    case " $* " in $pattern) trigger_fault git-killed && kill -9 $$ ;; esac
fi
case " $* " in
*" push "* | *" ls-remote "* | *" fetch "*)
    [ ! -e "$FAULTS/unreachable" ] || drop_connection
    trigger_fault hang && exec sleep 1000 ;;
*" update-ref "* | *" read-tree "* | *" hash-object "* | *" commit-tree "* | *" merge-tree "*)
    [ ! -e "$FAULTS/full" ] || { echo "fatal: No space left on device" >&2; exit 128; } ;;
esac
case " $* " in *" push "*)
    trigger_fault lost-reply && { "$git" "$@" >/dev/null 2>&1; drop_connection; }
    # The connection is lost, but the remote completes the push when `deliver` appears.
    if trigger_fault dropped || { trigger_fault late && fatal=yes; }; then
        # Job control gives it its own process group, as if it ran on the remote.
        delayed='until [ -e "$FAULTS/deliver" ]; do sleep 0.05; done; "$@"'
        bash -c "set -m; ($delayed) &" bash "$git" "$@" >/dev/null 2>&1
        [ -z "$fatal" ] || kill_driver
        drop_connection
    fi ;;
esac
exec "$git" "$@"
"""

PRE_RECEIVE = r"""
line=${FAULTS##*/}
while read -r old new ref; do line="$line $ref $old $new"; done
echo "$line" >> "$logs/pushes"
trigger_fault during && kill_driver
[ ! -e "$FAULTS/rejecting" ] || { echo "Closed for maintenance."; exit 1; }
"""

# It fails in a first worktree, which has a draft, and passes in any author's.
PRE_PUSH = "[ ! -e draft ]"

# A file `bad-X` fails the test X, and so do `left-X` and `right-X` together. `flaky-X` fails it
# in the first run that reaches it, and never again.
GATE = r"""
log() { echo "$$ ${FAULTS##*/} $*" >> "$logs/runs"; }
sha=$("$git" rev-parse HEAD)
kind=full; [ -z "$BATTEN_FOCUS" ] || kind=probe; [ -n "$BATTEN_CHECKOUT" ] || kind=queue
python=$(command -v python3) version=none
for path in "${python%/bin/*}"/lib/*/site-packages/library-*; do
    [ ! -e "$path" ] || { version=${path##*/library-}; version=${version%.dist-info}; }
done
resources="${BATTEN_CHECKOUT:--} ${BATTEN_PORT_WEB:--} ${BATTEN_SCRATCH:--}"
log start $kind "$sha" $resources $version "${STEP:-gate}" "$(printf '%s,' *)"
[ $kind = queue ] || sleep 1000 >/dev/null 2>&1 &
trigger_fault during && kill_driver && sleep 1000
for tick in $ticks; do sleep 0.1; log tick; done
[ $kind != queue ] || { log end passed; exit; }
trigger_fault gate-killed && { log end spurious; kill -9 $$; }
failing= verdict=passed
for file in bad-* left-* flaky-*; do
    test=${file#*-}
    [ -e "$file" ] || continue
    [ $kind = full ] || grep -qFx "$test" "$BATTEN_FOCUS" || continue
    case $file in
    left-*) [ -e "right-$test" ] || continue; verdict=failed ;;
    bad-*) verdict=failed ;;
    *) [ ! -e "$logs/$file" ] && mkdir "$logs/$file" || continue
        [ $verdict = failed ] || verdict=spurious
    esac
    failing="$failing $test"
done
log end $verdict
[ -n "$failing" ] || exit 0
[ -z "$reports_failures" ] || printf '%s\n' $failing > "$BATTEN_FAILURES"
exit 1
"""

TEARDOWN = r"""
trigger_fault during && kill_driver && sleep 1000
echo "$BATTEN_SCRATCH" >> "$logs/teardowns"
"""

# `index` lists the files `dep-X` on one line, so any two changes to it conflict.
REGENERATE = r"""
trigger_fault during && kill_driver && sleep 1000
echo dep-* > index
"""

# The `paths` of each step. Some good changes affect neither step, and some affect both.
STEP_PATHS = {
    "singles": ["second", "bad-*", "flaky-*", "good-*[02468]"],
    "pairs": ["second", "left-*", "right-*", "good-*[0369]"],
}

TRUNK_FILES = {
    ".gitignore": ".env\n.venv/\n",
    ".gitattributes": "* text=auto\n",
    "readme": "Text\n",
    "changelog": "Changes\n",
    "index": "\n",
}
# If a merge read these attributes, conflicting changes would both land.
FIRST_WORKTREE_FILES = {
    ".gitattributes": "* merge=union\n",
    ".env": "The first worktree's secret",
    "draft": "Unfinished",
    "readme": "An uncommitted edit\n",
}


@dataclass
class Change:
    """A branch that adds one file, and every report that its author received."""

    name: str
    file: str
    host: "Host"
    tree: Repository
    head: str
    subjects: list[str]
    library_version: str  # What its author's virtual environment has installed.
    local_files: dict[str, str]  # Untracked or ignored, with their contents.
    parent: "Change | None" = None
    lands_by_name: bool = False  # With `land --branch`, from another worktree.
    reports: list["Report"] = field(default_factory=list)


@dataclass(frozen=True)
class Report:
    exit_status: int
    json: dict | None  # None if the client was killed.
    stderr: str
    trunk_before: str
    trunk_after: str


class Host:
    def __init__(self, fleet, name):
        self.fleet = fleet
        self.name = name
        self.disk = fleet.sandbox.path / name
        self.fault_directory = fleet.directory / name
        self.repo = Repository(fleet.sandbox, self.disk / "clone")
        self.idle_tree = Repository(fleet.sandbox, self.disk / "idle")
        self.disk.mkdir()
        self.fault_directory.mkdir()
        self.env = {
            "PATH": os.pathsep.join([str(fleet.directory / "bin"), os.environ["PATH"]]),
            "PYTHONPATH": f"{Path(__file__).with_name('inject')}:{os.environ['PYTHONPATH']}",
            "XDG_STATE_HOME": str(self.disk / "state"),
            "FAULTS": str(self.fault_directory),
        }

    def arm_fault(self, name, text=""):
        temporary = self.fault_directory / f"temporary.{os.urandom(4).hex()}"
        temporary.write_text(text)
        temporary.replace(self.fault_directory / name)

    def disarm_fault(self, name):
        """Return whether the fault was still armed."""
        with suppress(FileNotFoundError):
            (self.fault_directory / name).unlink()
            return True
        return False

    def read_lines(self, name):
        return read_lines(self.fault_directory / name)

    def create_change(
        self, name, file=None, *, start="main", parent=None, empty_commit=False, library_version="1"
    ):
        """An empty commit survives any rebase, so `empty_commit` reveals a second landing."""
        tree, file = Repository(self.fleet.sandbox, self.disk / name), file or f"good-{name}"
        if parent:
            start, library_version = parent.head, parent.library_version
        self.repo.run_git(
            "worktree", "add", "-q", "--no-track", "-b", f"add/{name}", tree.path, start
        )
        subjects = [f"Add {name}", f"Mark {name}"][: 1 + empty_commit]
        tree.commit_files(_build_files(tree, file, name), subjects[0])
        if empty_commit:
            tree.run_git("commit", "-q", "--allow-empty", "-m", subjects[1])
        local_files = {"notes": f"Untracked notes on {name}", ".env": f"The secret of {name}"}
        tree.write_files(local_files)
        _create_virtualenv(tree.path / ".venv", library_version)
        change = Change(
            name, file, self, tree, tree.get_sha(), subjects, library_version, local_files, parent
        )
        self.fleet.changes.append(change)
        return change

    def start_inv(self, tree, *arguments, cwd=None):
        path = os.pathsep.join([str(tree.path / ".venv/bin"), self.env["PATH"]])
        return subprocess.Popen(
            [sys.executable, "-m", "batten_invoke", *arguments],
            cwd=cwd or tree.path,
            env=os.environ | self.env | {"PATH": path},
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
            start_new_session=True,
        )

    def land_change(self, change, *options, on_start=lambda client: None):
        """Return the outcome, or None if the client was killed before it printed one."""
        trunk_before = self.fleet.trunk_sha
        cwd = self.idle_tree.path if change.lands_by_name else None
        options += ("--branch", f"add/{change.name}") if change.lands_by_name else ()
        with self.start_inv(change.tree, "land", "--json", *options, cwd=cwd) as client:
            try:
                on_start(client)
                stdout, stderr = client.communicate(timeout=self.fleet.timeout)
            finally:
                client.kill()
        result = json.loads(stdout) if stdout else None
        change.reports.append(
            Report(client.returncode, result, stderr, trunk_before, self.fleet.trunk_sha)
        )
        return result and result["outcome"]

    def land_nothing(self):
        """Run the smallest possible `inv land`: trunk has its branch, so no gate runs."""
        with self.start_inv(self.idle_tree, "land") as client:
            _, stderr = client.communicate(timeout=self.fleet.timeout)
        assert client.returncode == 0, stderr

    def run_lock(self, action):
        """Return whether `inv lock ACTION` succeeded."""
        with self.start_inv(self.idle_tree, "lock", action) as process:
            _, stderr = process.communicate(timeout=self.fleet.timeout)
        assert "Traceback" not in stderr, stderr
        return process.returncode == 0

    def list_processes(self, argument):
        """Return this host's processes that have `argument` on their command line."""
        found = []
        for process in psutil.process_iter():
            with suppress(psutil.Error):
                if (
                    argument in process.cmdline()
                    and process.environ().get("FAULTS") == self.env["FAULTS"]
                ):
                    found.append(process)
        return found

    def list_drivers(self):
        return self.list_processes("batten_invoke.landing")


class FleetFixture:
    def __init__(
        self, sandbox, host_count=1, *, remote=True, reports_failures=False, ticks=0, timeout=120
    ):
        self.sandbox = sandbox
        self.has_remote = remote
        self.timeout = timeout
        self.directory = sandbox.path / "fleet"
        self.changes = []
        self.freezes = []  # Trunk's SHA at the start and at the end of each.
        self.cap = 0
        self.step_paths = {"gate": None}
        variables = {
            "logs": self.directory,
            "git": shutil.which("git"),
            "ticks": "t " * ticks,
            "reports_failures": "yes" if reports_failures else "",
        }
        assignments = "".join(f"{k}={shlex.quote(str(v))}\n" for k, v in variables.items())
        self._prelude = assignments + PRELUDE
        write_script(self.directory / "bin/git", self._prelude + GIT_WRAPPER)
        self.gate = write_script(self.directory / "gate", self._prelude + GATE)
        self.teardown = write_script(self.directory / "teardown", self._prelude + TEARDOWN)
        self.regenerate = write_script(self.directory / "regenerate", self._prelude + REGENERATE)
        self.hosts = [Host(self, f"host-{number}") for number in range(host_count)]

    def create_repositories(self, cap=1, lock=None, *, with_steps=False, **land):
        """Trunk gets two commits, so that a branch from `root_sha` has to be rebased."""
        self.cap = cap
        policy = render_toml(
            land=land if with_steps else {"gate": str(self.gate), **land},
            queue={"cap": cap},
            lock=lock or {},
            checkout={"ports": ["web"], "release": str(self.teardown), "pass_env": ["FAULTS"]},
        )
        for rule in (
            {"paths": ["changelog"], "strategy": "keep-both"},
            {"paths": ["index"], "regenerate": str(self.regenerate)},
        ):
            policy += render_toml(**{"[conflict]": rule})
        if with_steps:
            self.step_paths = STEP_PATHS
            for name, paths in STEP_PATHS.items():
                step = {"name": name, "command": f"STEP={name} {self.gate}", "paths": paths}
                policy += render_toml(**{"[step]": step})
        files = {**TRUNK_FILES, "batten.toml": policy}
        first = self.sandbox.create_project(files, remote=self.has_remote)
        self.root_sha = first.get_sha()
        self.initial_sha = first.commit_files({"second": "", **_build_files(first, "dep-0", "0")})
        if self.has_remote:
            first.run_git("push", "-q")
            self._clone_hosts(self.sandbox.origin)
        else:
            shutil.move(first.path, self.hosts[0].repo.path)
        self.upstream = self.sandbox.origin if self.has_remote else self.hosts[0].repo
        for host in self.hosts:
            host.repo.run_git("worktree", "add", "-q", "-b", "add/idle", host.idle_tree.path)
            host.repo.write_files(FIRST_WORKTREE_FILES)
            write_script(host.repo.path / ".git/hooks/pre-push", PRE_PUSH)
        return self

    @property
    def trunk_sha(self):
        return self.upstream.get_sha("main")

    def wait_for_drivers(self):
        while drivers := [driver for host in self.hosts for driver in host.list_drivers()]:
            wait_until(
                lambda: not any(map(_is_alive, drivers)), "the drivers to exit", self.timeout
            )

    def _clone_hosts(self, origin):
        write_script(origin.path / "hooks/pre-receive", self._prelude + PRE_RECEIVE)
        origin.run_git("config", "receive.autoGC", "false")
        for host in self.hosts:
            origin.run_git("clone", "-q", f"file://{origin.path}", host.repo.path)
            if shutil.which("setsid"):  # Terminating a real push does not terminate its server.
                host.repo.run_git("config", "remote.origin.receivePack", "setsid git-receive-pack")


def read_lines(path):
    return path.read_text().splitlines() if path.exists() else []


def _build_files(tree, file, name):
    """Return the files of a change to `tree`. Adding `dep-NAME` also edits both shared files."""
    if not file.startswith("dep-"):
        return {file: name}
    index = sorted([file, *(path.name for path in tree.path.glob("dep-*"))])
    changelog = (tree.path / "changelog").read_text()
    return {file: name, "index": " ".join(index) + "\n", "changelog": f"{changelog}{file}\n"}


def _create_virtualenv(path, library_version):
    venv.create(path, symlinks=True)
    (site_packages,) = path.glob("lib/*/site-packages")
    (site_packages / f"library-{library_version}.dist-info").mkdir()


def _is_alive(process):
    with suppress(psutil.Error):
        return process.status() != psutil.STATUS_ZOMBIE
    return False
