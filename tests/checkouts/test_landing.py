"""Checkouts and their teardown, through the real `inv land` and real build tools."""

import json
import os
import shutil
from pathlib import Path

import pytest

from tests.checkouts.checkout_fixture import (
    START_SERVER,
    build_wait_command,
    is_listening,
    read_checkouts,
    read_events,
    read_lines,
)
from tests.sandbox import wait_until, write_script

pytestmark = pytest.mark.slow

# Read on import, before the `home_directory` fixture replaces HOME.
RUSTUP_HOME = os.environ.get("RUSTUP_HOME") or str(Path.home() / ".rustup")
BUILD_SCRIPT = """fn main() {
    let directory = std::env::var("OUT_DIR").unwrap();
    std::fs::write(directory + "/generated.rs", "pub const N: u8 = 1;").unwrap();
}
"""


def require_program(name):
    if not shutil.which(name):
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"{name} is not installed")


def create_branch(repo, name, files=None):
    return repo.add_worktree(name, files or {name: ""}, start="origin/main")


def land_file(repo, name):
    landing = create_branch(repo, name).run_inv("land")
    assert name in repo.sandbox.origin.list_files()
    return landing


def test_a_failing_teardown_is_attempted_four_times_and_held_while_landing_continues(sandbox):
    attempts = sandbox.path / "attempts"
    release = f'test -e b || {{ echo "$BATTEN_CHECKOUT" >> {attempts}; false; }}'
    repo = sandbox.create_project(land={"gate": "true"}, checkout={"release": release})
    stderr = ""
    for landing_count, file_name in enumerate("abcdef", 1):
        stderr += land_file(repo, file_name).stderr
        sandbox.wait_for_exit()
        assert len(read_lines(attempts)) == min(landing_count, 4)

    [name] = set(read_lines(attempts))
    assert stderr.count(f"inv release {name} --accept-failure") == 1
    other = sandbox.create_clone()
    [row] = other.run_inv("status", "--json").json["checkouts"]
    assert (row["name"], row["state"], row["tries"]) == (name, "held", 4)

    repo.run_inv("release", name, "--accept-failure")
    assert other.run_inv("status", "--json").json["checkouts"] == []


def test_branches_land_while_a_teardown_hangs(sandbox):
    unblock = sandbox.path / "unblock"
    release = build_wait_command(unblock)
    repo = sandbox.create_project(land={"gate": "true"}, checkout={"release": release})

    land_file(repo, "a")
    land_file(repo, "b")

    wait_until(lambda: [checkout.state for checkout in read_checkouts(repo)] == ["releasing"] * 2)
    unblock.touch()
    sandbox.wait_for_exit()
    assert read_checkouts(repo) == []


def test_a_landing_stops_the_server_of_a_deleted_worktree(sandbox):
    stopped = sandbox.path / "stopped"
    gate = f'test -e serve || exit 0; {START_SERVER} echo $! > "$BATTEN_SCRATCH/pid"'
    release = f'test ! -e pid || {{ kill "$(cat pid)" && echo "$BATTEN_PORT_WEB" >> {stopped}; }}'
    repo = sandbox.create_project(
        land={"gate": gate}, checkout={"ports": ["web"], "release": release}
    )
    worktree = create_branch(repo, "serve")
    worktree.run_inv("verify")
    port = read_checkouts(repo)[0].ports["web"]
    wait_until(lambda: is_listening(port))

    shutil.rmtree(worktree.path)
    land_file(repo, "a")
    sandbox.wait_for_exit()

    assert read_lines(stopped) == [str(port)]
    assert (is_listening(port), read_checkouts(repo)) == (False, [])
    [event] = read_events(repo, "gone")
    assert (event["ran"], event["failure"]) == (True, None)


def test_a_killed_drivers_run_restarts_in_another_working_copy_while_its_teardown_hangs(sandbox):
    runs, unblock = sandbox.path / "runs", sandbox.path / "unblock"
    gate = f'pwd >> {runs}; [ "$(wc -l < {runs})" -gt 1 ] || sleep 60'
    release = build_wait_command(unblock)
    repo = sandbox.create_project(land={"gate": gate}, checkout={"release": release})
    landing = create_branch(repo, "a").start_inv("land")
    wait_until(lambda: read_lines(runs))

    [driver] = [p for p in sandbox.list_processes() if "batten_invoke.landing" in p.cmdline()]
    driver.kill()
    landing.expect_exit(0)

    assert len(set(read_lines(runs))) == 2
    unblock.touch()
    sandbox.wait_for_exit()
    assert read_checkouts(repo) == []


def test_a_stale_build_script_output_does_not_let_a_broken_crate_land(sandbox, monkeypatch):
    require_program("cargo")
    monkeypatch.setenv("RUSTUP_HOME", RUSTUP_HOME)
    files = {
        "Cargo.toml": '[package]\nname = "shop"\nversion = "0.1.0"\nedition = "2021"\n',
        "build.rs": BUILD_SCRIPT,
        "src/lib.rs": 'include!(concat!(env!("OUT_DIR"), "/generated.rs"));\n',
    }
    states = sandbox.path / "states"
    gate = f"{{ test -d target && echo warm || echo cold; }} >> {states}; cargo check --offline"
    repo = sandbox.create_project(files, land={"gate": gate}, checkout={"keep": ["target"]})
    land_file(repo, "a")
    land_file(repo, "b")
    assert read_lines(states) == ["cold", "warm"]

    renamed = {"build.rs": BUILD_SCRIPT.replace("generated", "renamed")}
    create_branch(repo, "rename", renamed).run_inv("land", status=1)


def test_a_rejected_postinstall_script_does_not_fail_later_changes(sandbox):
    require_program("npm")
    manifest = {"name": "shop", "version": "1.0.0", "dependencies": {"dep": "file:dep"}}
    files = {
        "package.json": json.dumps(manifest),
        ".npmrc": "install-links=true\noffline=true\naudit=false\nupdate-notifier=false\n",
        "dep/package.json": json.dumps({"name": "dep", "version": "1.0.0"}),
        "dep/index.js": "",
    }
    checkout = {"setup": "npm install --no-package-lock", "keep": ["node_modules"]}
    land = {"gate": "node -e 'require(\"dep\")'"}
    repo = sandbox.create_project(files, land=land, checkout=checkout)
    scripts = {"postinstall": "echo 'throw 1' > node_modules/dep/index.js"}
    change = {"package.json": json.dumps({**manifest, "scripts": scripts})}

    create_branch(repo, "postinstall", change).run_inv("land", status=1)

    land_file(repo, "a")


def test_a_failing_test_piped_to_tail_does_not_land(sandbox):
    repo = sandbox.create_project(
        {"test_a.py": "def test_a(): pass"}, land={"gate": "pytest | tail -5"}
    )

    create_branch(repo, "bad", {"test_a.py": "def test_a(): assert 0"}).run_inv("land", status=1)


def test_a_gate_may_retry_its_failed_tests(sandbox):
    repo = sandbox.create_project(land={"gate": "pytest || pytest --lf"})
    test = "import os\ndef test_a():\n    assert os.path.exists('ran') or os.mkdir('ran')"

    create_branch(repo, "flaky", {"test_a.py": test}).run_inv("land")


def test_a_log_of_600_megabytes_is_bounded_and_keeps_its_start_and_end(sandbox):
    gate = "printf 'first%s' line; head -c 600000000 /dev/zero; printf 'last%s' line"
    repo = sandbox.create_project(land={"gate": gate})

    land_file(repo, "a")

    [log] = (repo.path / ".git/batten/logs").glob("*try*.log")
    size = log.stat().st_size
    data = log.read_bytes() if size <= 16 * 1024 * 1024 else b""
    log.unlink()
    assert b"firstline" in data[:1000] and data.endswith(b"lastline"), size


def test_an_unlocked_git_crypt_clone_lands_without_a_copy_of_its_key(sandbox):
    require_program("git-crypt")
    # The gate deletes its key, as `git-crypt lock` does. The user's must survive.
    repo = sandbox.create_project(
        land={"gate": "grep -q plaintext secret && rm .git/git-crypt/keys/*"}
    )
    repo.start_process("git-crypt", "init").expect_exit(0)
    attributes = "secret filter=git-crypt diff=git-crypt\n"
    repo.commit_files({".gitattributes": attributes, "secret": "plaintext\n"})
    repo.run_git("push", "-q")
    key = (repo.path / ".git/git-crypt/keys/default").read_bytes()
    repo.run_git("checkout", "-qb", "add/a")
    repo.commit_files({"a": ""})

    repo.run_inv("land")

    assert (repo.path / ".git/git-crypt/keys/default").read_bytes() == key
    files = [path for path in sandbox.home.rglob("*") if path.is_file() and not path.is_symlink()]
    assert not any(path.read_bytes() == key for path in files)


def test_a_withdrawal_interrupts_a_hanging_submodule_update(sandbox):
    started = sandbox.path / "started"
    ssh = write_script(sandbox.path / "ssh", f"touch {started}; sleep 600")
    repo = sandbox.create_project(land={"gate": "true"})
    repo.run_git("config", "--global", "core.sshCommand", ssh)
    modules = '[submodule "lib"]\npath = lib\nurl = ssh://example.invalid/lib\n'
    worktree = create_branch(repo, "submodule", {".gitmodules": modules})
    (worktree.path / "lib").mkdir()
    worktree.run_git("update-index", "--add", "--cacheinfo", f"160000,{'1' * 40},lib")
    worktree.run_git("commit", "-qm", "Add a submodule")
    worktree.run_inv("land", "--no-wait")
    wait_until(started.exists)

    worktree.start_inv("land", "--withdraw")

    sandbox.wait_for_exit()
    land_file(repo, "a")


def test_an_unwritable_home_is_an_invalid_request_that_names_the_directory(sandbox):
    repo = sandbox.create_project(land={"gate": "true"})
    (sandbox.home / ".local").touch()  # Unlike a file mode, this blocks root too.

    stderr = create_branch(repo, "a").run_inv("land", status=2).stderr

    assert f"{sandbox.home}/.local/state" in stderr
    assert "XDG_STATE_HOME" in stderr
