"""`inv preview`."""

import signal
from urllib.request import urlopen

import pytest

from batten_invoke.checkouts.registry import RegistryEntry
from batten_invoke.commands.preview import run_preview
from tests.checkouts.checkout_fixture import (
    START_SERVER,
    CheckoutFixture,
    call_command,
    get_error_code,
    is_listening,
    read_checkouts,
    read_lines,
)
from tests.sandbox import wait_until


def create_project(sandbox, preview, release="true"):
    release = f"echo >> {sandbox.path}/teardowns; {release}"
    checkout = {"ports": ["web"], "setup": "cp page built", "preview": preview, "release": release}
    return sandbox.create_project({"page": "trunk"}, land={"gate": "true"}, checkout=checkout)


def fetch_page(port):
    wait_until(lambda: is_listening(port))
    with urlopen(f"http://127.0.0.1:{port}/built") as response:
        return response.read().decode()


@pytest.mark.slow
def test_previews_serve_their_revisions_until_each_is_released(sandbox):
    repo = create_project(sandbox, START_SERVER)
    worktree = repo.add_worktree("new/page", {"page": "branch"})

    trunk = worktree.run_inv("preview", "--json")
    branch = worktree.run_inv("preview", "HEAD", "--json")
    CheckoutFixture(repo).run_cleanup_pass()

    ports = [preview.json["ports"]["web"] for preview in (trunk, branch)]
    assert f"web: {ports[0]}" in trunk.stderr
    assert f"inv release {trunk.json['name']}" in trunk.stderr
    assert list(map(fetch_page, ports)) == ["trunk", "branch"]
    repo.run_inv("release", trunk.json["name"])
    assert list(map(is_listening, ports)) == [False, True]


def test_a_failed_preview_is_torn_down_immediately(sandbox, capsys):
    repo = create_project(sandbox, "echo 'the cause'; false")

    assert call_command(repo, run_preview) == 1

    assert "  the cause\n" in capsys.readouterr().err
    assert (len(read_lines(sandbox.path / "teardowns")), read_checkouts(repo)) == (1, [])


def test_a_previews_failing_teardown_is_retried_and_not_published(sandbox, capsys):
    repo = create_project(sandbox, "false", release="false")

    assert call_command(repo, run_preview) == 1
    CheckoutFixture(repo).run_cleanup_pass()

    assert "--accept-failure" in capsys.readouterr().err
    assert read_checkouts(repo)[0].failure_count == 2
    assert "batten-host" not in sandbox.origin.run_git("for-each-ref")


@pytest.mark.slow
def test_a_preview_that_is_interrupted_or_killed_during_startup_is_torn_down(sandbox):
    started = sandbox.path / "started"
    repo = create_project(sandbox, f"touch {started}; sleep 60")
    host = CheckoutFixture(repo)

    for signal_number, exit_status in [(signal.SIGINT, 130), (signal.SIGKILL, -9)]:
        preview = repo.start_inv("preview")
        wait_until(started.exists)
        started.unlink()
        preview.send_signal(signal_number).expect_exit(exit_status)
    [abandoned] = read_checkouts(repo)
    RegistryEntry.from_name(host.clone, abandoned.name, wait=True).close()
    host.run_cleanup_pass()

    assert (len(read_lines(sandbox.path / "teardowns")), read_checkouts(repo)) == (2, [])


def test_an_unknown_revision_or_a_missing_command_is_refused(host):
    assert get_error_code(host.repo, run_preview, "no/such") == "unknown-revision"
    assert get_error_code(host.repo, run_preview) == "no-preview-command"
