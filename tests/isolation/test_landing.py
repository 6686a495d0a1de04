"""`inv land` tests each submission in its submitter's environment."""

import pytest

from tests.isolation.isolation_fixture import (
    RUN_MAIN,
    create_python_project,
    create_virtualenv,
    get_site_directory,
    install_package,
    prepend_to_path,
)

pytestmark = pytest.mark.slow


def create_submitter(repo, name, files, *packages, **variables):
    """Return a worktree that commits `files`, and variables that activate its own virtualenv."""
    worktree = repo.add_worktree(name, files)
    prefix = create_virtualenv(worktree.path / ".venv", *packages)
    (get_site_directory(prefix) / "shop.pth").write_text(str(worktree.path / "src"))
    return worktree, {"PATH": prepend_to_path(prefix / "bin"), **variables}


def land_together(repo, *submitters):
    """Queue `submitters` in order while landing is frozen, and return their exit statuses."""
    repo.run_inv("lock", "acquire")
    for worktree, variables in submitters:
        worktree.run_inv("land", "--no-wait", env=variables)
    repo.run_inv("lock", "release")
    repo.sandbox.wait_for_exit()
    # With the driver gone, this reports the outcome and never submits again.
    return [worktree.start_inv("land", "--withdraw").status for worktree, _ in submitters]


def test_each_change_is_tested_with_its_submitters_packages(sandbox):
    files = {"check.py": "import library\nassert library.VERSION == '1'\n", "extra.py": ""}
    repo = create_python_project(sandbox, files, gate="python check.py && python extra.py")

    statuses = land_together(
        repo,
        create_submitter(repo, "first", {"first": ""}, "library-1"),
        create_submitter(repo, "upgrades", {"requirements.txt": "library==2"}, "library-2"),
        create_submitter(repo, "adds", {"extra.py": "import added"}, "library-1", "added-1"),
    )

    assert [status == 0 for status in statuses] == [True, False, True], statuses
    assert "requirements.txt" not in sandbox.origin.list_files()


def test_each_change_is_tested_with_its_submitters_passed_values(sandbox):
    log = sandbox.path / "modes"
    repo = sandbox.create_project(
        land={"gate": f"echo $MODE >>'{log}'"}, checkout={"pass_env": ["MODE"]}
    )
    modes = ["first", "second"]

    submitters = [(repo.add_worktree(mode, {mode: ""}), {"MODE": mode}) for mode in modes]

    assert land_together(repo, *submitters) == [0, 0]
    assert log.read_text().split() == modes


def test_equivalent_environments_share_one_run(sandbox):
    log = sandbox.path / "runs"
    repo = create_python_project(sandbox, gate=f"python -c 'import library' && echo run >>'{log}'")
    submitters = []
    for name in "abc":
        (sandbox.path / name).mkdir()
        variables = {"TMPDIR": str(sandbox.path / name)}
        submitters.append(create_submitter(repo, name, {name: ""}, "library-1", **variables))

    assert land_together(repo, *submitters) == [0, 0, 0]
    assert log.read_text().split() == ["run"]


def test_a_change_does_not_land_if_a_makefile_tested_the_worktree(sandbox):
    prefix = create_virtualenv(sandbox.path / "venv")
    makefile = f"test:\n\tPYTHONPATH=tests {prefix}/bin/python -c '{RUN_MAIN}'\n"
    repo = create_python_project(sandbox, {"Makefile": makefile}, gate="make")
    (get_site_directory(prefix) / "shop.pth").write_text(str(repo.path / "src"))
    worktree = repo.add_worktree("break/it", {"src/shop/__init__.py": "raise SystemExit(1)"})

    assert worktree.run_inv("land", "--json", status=2).json["code"] == "redirection-bypassed"


def test_the_gate_reads_an_ignored_file_that_a_passed_variable_names(sandbox):
    repo = sandbox.create_project(
        {".gitignore": ".env\n"},
        land={"gate": 'grep -q token "$ENV_FILE"'},
        checkout={"pass_env": ["ENV_FILE"]},
    )
    worktree = repo.add_worktree("add/file", {"file": ""})
    worktree.write_files({".env": "token"})

    worktree.run_inv("land", env={"ENV_FILE": str(worktree.path / ".env")})


def test_a_waiting_client_submits_again_if_its_environment_changes(sandbox):
    repo = create_python_project(sandbox, gate="python -c 'import added'")
    worktree, variables = create_submitter(repo, "waits", {"file": ""})
    repo.run_inv("lock", "acquire")
    landing = worktree.start_inv("land", env=variables).wait_for_stderr("waiting for the lease")

    install_package(worktree.path / ".venv", "added-1")
    repo.run_inv("lock", "release")

    landing.expect_exit(0)
