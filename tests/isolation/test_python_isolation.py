"""The gate tests the checkout's code, however the project is installed. Real backends, real pip."""

import os
import shutil

import pytest

from batten_invoke.isolation.environment import capture_environment, is_environment_intact
from tests.checkouts.checkout_fixture import CheckoutFixture
from tests.isolation.isolation_fixture import (
    PIP_INSTALL,
    RUN_MAIN,
    IsolatedCheckout,
    commit_change,
    create_policy,
    create_python_project,
    create_virtualenv,
    expect_error,
    get_site_directory,
    prepend_to_path,
    render_module,
    run_gate,
    run_pip_install,
)
from tests.sandbox import Repository, write_script

pytestmark = pytest.mark.slow

SETUPTOOLS = "setuptools.build_meta"
EDITABLE_STYLES = {
    "setuptools-src": (SETUPTOOLS, "src/", "", ()),
    "setuptools-finder": (SETUPTOOLS, "", "", ()),
    "setuptools-strict": (SETUPTOOLS, "src/", "", ("--config-settings=editable_mode=strict",)),
    "setuptools-compat": (SETUPTOOLS, "", "", ("--config-settings=editable_mode=compat",)),
    "hatchling": ("hatchling.build", "src/", "", ()),
    "hatchling-exact": ("hatchling.build", "src/", "[tool.hatch.build]\ndev-mode-exact = true", ()),
    "flit": ("flit_core.buildapi", "src/", "", ()),
    "uv": ("uv_build", "src/", "", ()),
}
RUN_CHILD = "import subprocess, sys; subprocess.run([sys.executable, '-c', sys.argv[1]], env={})"
PYTHON_MAIN = f"python -c '{RUN_MAIN}'"


def commit_module_changes(repo, layout="src/"):
    """Commit a change that edits one module, deletes one and adds one, and return its SHA."""
    files = {
        "__init__.py": render_module("checkout"),
        "old.py": None,
        "new.py": render_module("new"),
    }
    return commit_change(repo, {f"{layout}shop/{name}": text for name, text in files.items()})


def add_pth_file(prefix, worktree):
    """Install `worktree` as the simplest kind of editable install does."""
    (get_site_directory(prefix) / "shop.pth").write_text(str(worktree.path / "src"))


@pytest.mark.parametrize("style", EDITABLE_STYLES)
def test_every_way_to_start_python_imports_the_checkout(sandbox, virtualenv, style):
    backend, layout, extra, options = EDITABLE_STYLES[style]
    repo = create_python_project(sandbox, layout=layout, backend=backend, extra=extra)
    run_pip_install(repo, "-e", ".", *options)
    invocations = [
        PYTHON_MAIN,
        "shop",
        f"python -I -c '{RUN_MAIN}'",
        f"PYTHONPATH=elsewhere {PYTHON_MAIN}",
        f"python -c \"{RUN_CHILD}\" '{RUN_MAIN}'",
    ]
    commands = [
        "cd /",  # Otherwise a flat layout would be found in the working directory.
        *invocations,
        "python -c 'import shop.new; shop.new.main()'",
        "python -c 'import shop.old' 2>&1 | tail -1",
    ]
    sha = commit_module_changes(repo, layout)

    output = run_gate(repo, " && ".join(commands), sha=sha)

    import_error = "ModuleNotFoundError: No module named 'shop.old'"
    assert output == ["checkout"] * len(invocations) + ["new", import_error]
    assert run_gate(repo, f"'{virtualenv}/bin/shop'", sha=sha) == ["checkout"]
    assert repo.start_process("shop").expect_exit(0).stdout == "worktree\n"


def test_a_package_deleted_in_the_checkout_is_not_found_through_a_symlink(sandbox, virtualenv):
    repo = create_python_project(sandbox)
    # As `flit install --symlink` does.
    (get_site_directory(virtualenv) / "shop").symlink_to(repo.path / "src/shop")
    edit_sha = commit_module_changes(repo)
    deletion_sha = commit_change(repo, {"src/shop/__init__.py": None, "src/shop/old.py": None})

    assert run_gate(repo, f"python -I -c '{RUN_MAIN}'", sha=edit_sha) == ["checkout"]
    assert "No module named 'shop'" in run_gate(repo, f"! {PYTHON_MAIN} 2>&1", sha=deletion_sha)[-1]


def test_a_virtualenv_inside_the_worktree_keeps_its_packages(sandbox, monkeypatch):
    repo = create_python_project(sandbox)
    prefix = create_virtualenv(repo.path / ".venv", "library-2")
    monkeypatch.setenv("PATH", prepend_to_path(prefix / "bin"))
    add_pth_file(prefix, repo)
    gate = f"{PYTHON_MAIN} && python -c 'import library; print(library.VERSION)'"

    assert run_gate(repo, gate, sha=commit_module_changes(repo)) == ["checkout", "2"]


def test_a_virtualenv_that_setup_creates_precedes_the_one_in_the_worktree(sandbox, monkeypatch):
    repo = create_python_project(sandbox)
    monkeypatch.setenv("PATH", prepend_to_path(create_virtualenv(repo.path / ".venv") / "bin"))
    gate = "pwd -P; python -c 'import sys; print(sys.prefix)'"

    checkout, prefix = run_gate(repo, gate, setup="python -m venv --without-pip .venv")

    assert prefix == f"{checkout}/.venv"


def test_an_install_from_another_clone_is_redirected_only_for_the_same_project(sandbox, virtualenv):
    run_pip_install(create_python_project(sandbox), "-e", ".")
    second_clone = sandbox.create_clone()
    other_project = sandbox.create_project({"pyproject.toml": '[project]\nname = "shop-front"\n'})

    assert run_gate(second_clone, "shop", sha=commit_module_changes(second_clone)) == ["checkout"]
    assert run_gate(other_project, "shop") == ["worktree"]


def test_a_program_that_is_linked_onto_path_as_by_pipx_is_redirected_or_refused(
    sandbox, monkeypatch
):
    repo = create_python_project(sandbox)
    sha = commit_module_changes(repo)
    program = create_virtualenv(sandbox.path / "tool") / "bin/shop"
    (sandbox.home / "bin").mkdir()
    (sandbox.home / "bin/shop").symlink_to(program)
    tool_variables = {"PATH": prepend_to_path(program.parent)}
    monkeypatch.setenv("PATH", prepend_to_path(sandbox.home / "bin"))

    run_pip_install(repo, "-e", ".", env=tool_variables)
    program.write_text(f"#!{program.parent}/python -E\n{RUN_MAIN}\n")  # pipx adds -E.
    assert run_gate(repo, "shop", sha=sha) == ["checkout"]

    run_pip_install(repo, ".", env=tool_variables)
    with expect_error("copied-install"):
        run_gate(repo, "shop", sha=sha)


def test_pythonpath_and_path_entries_in_any_worktree_are_redirected(sandbox, monkeypatch):
    repo = create_python_project(sandbox, {"src/deleted.py": ""})
    write_script(repo.path / "bin/tool", "echo worktree")
    write_script(repo.path / "bin/removed", "true")
    repo.run_git("add", "bin")
    repo.commit_files({"README": ""})
    nested = Repository(sandbox, repo.path / "trees/one")
    repo.run_git("worktree", "add", "-q", "--detach", nested.path)
    sha = commit_change(
        repo,
        {
            "src/shop/__init__.py": render_module("checkout"),
            "src/deleted.py": None,
            "bin/tool": "#!/bin/sh\necho checkout\n",
            "bin/removed": None,
        },
    )
    with monkeypatch.context() as submitter:
        submitter.setenv("PYTHONPATH", f"{nested.path}/src:/opt/private")
        submitter.setenv("PATH", prepend_to_path(repo.path / "bin"))
        environment = capture_environment(repo.path, ())
    monkeypatch.setenv("PYTHONPATH", f"{repo.path}/of-the-driver")
    gate = f"{PYTHON_MAIN} && tool && ! removed && ! python -c 'import deleted' && env"

    output = run_gate(repo, gate, sha=sha, environment=environment)

    assert output[:2] == ["checkout", "checkout"]
    for text in (str(repo.path), "/opt/private", "of-the-driver"):
        assert not [line for line in output if text in line]


def test_a_copied_install_is_refused_unless_setup_installs_the_checkout(sandbox, virtualenv):
    repo = create_python_project(sandbox)
    run_pip_install(repo, ".")
    sha = commit_module_changes(repo)

    with expect_error("copied-install") as error:
        run_gate(repo, "shop || true", sha=sha)

    assert "shop/__init__.py" in str(error.value)
    assert run_gate(repo, "echo needs no Python", sha=sha) == ["needs no Python"]
    assert run_gate(repo, "shop", sha=sha, setup=f"{PIP_INSTALL} .") == ["checkout"]
    assert repo.start_process("shop").expect_exit(0).stdout == "worktree\n"


def test_a_script_that_was_copied_at_install_time_is_refused(sandbox, virtualenv):
    extra = '[tool.setuptools]\nscript-files = ["till"]'
    files = {"till": "#!/bin/sh\ntrue\n"}
    repo = create_python_project(sandbox, files, backend=SETUPTOOLS, extra=extra)
    run_pip_install(repo, "-e", ".")

    with expect_error("copied-install") as error:
        run_gate(repo, "till")

    assert "bin/till" in str(error.value)


def test_setup_does_not_install_into_the_submitters_environment(sandbox, virtualenv):
    repo = create_python_project(sandbox)
    entries = sorted(get_site_directory(virtualenv).iterdir())

    output = run_gate(repo, "shop", sha=commit_module_changes(repo), setup=f"{PIP_INSTALL} -e .")

    assert output == ["checkout"]
    assert sorted(get_site_directory(virtualenv).iterdir()) == entries


def test_the_environments_own_sitecustomize_still_runs(sandbox, virtualenv):
    repo = create_python_project(sandbox)
    add_pth_file(virtualenv, repo)
    (get_site_directory(virtualenv) / "sitecustomize.py").write_text("print('customized')")

    output = run_gate(repo, PYTHON_MAIN, sha=commit_module_changes(repo))

    assert output == ["customized", "checkout"]


def test_a_module_that_a_pth_file_imports_is_imported_again_from_the_checkout(sandbox, virtualenv):
    repo = create_python_project(sandbox)
    (get_site_directory(virtualenv) / "shop.pth").write_text(f"{repo.path}/src\nimport shop\n")

    assert run_gate(repo, PYTHON_MAIN, sha=commit_module_changes(repo)) == ["checkout"]


def test_an_install_from_a_worktree_added_during_the_run_is_redirected(sandbox, virtualenv):
    repo = create_python_project(sandbox)
    checkout = IsolatedCheckout(repo, PYTHON_MAIN, sha=commit_module_changes(repo))

    add_pth_file(virtualenv, repo.add_worktree("added/later"))

    assert checkout.run_commands() == ["checkout"]


def test_the_gate_runs_after_the_submitters_worktree_and_tmpdir_are_deleted(
    sandbox, virtualenv, monkeypatch
):
    repo = create_python_project(sandbox)
    worktree = repo.add_worktree("fix/shop", {"src/shop/__init__.py": render_module("checkout")})
    add_pth_file(virtualenv, worktree)
    temporary_directory = sandbox.path / "tmp"
    temporary_directory.mkdir()
    monkeypatch.setenv("TMPDIR", str(temporary_directory))
    environment = capture_environment(worktree.path, ())
    options = {"sha": worktree.get_sha(), "environment": environment}
    assert run_gate(repo, 'echo "$TMPDIR"', **options) == [str(temporary_directory)]

    repo.run_git("worktree", "remove", worktree.path)
    shutil.rmtree(temporary_directory)

    assert is_environment_intact(environment)
    assert run_gate(repo, f'rm "$(mktemp)" && {PYTHON_MAIN}', **options) == ["checkout"]


def test_verify_tests_its_own_worktree_and_not_the_installed_one(sandbox, virtualenv):
    repo = create_python_project(sandbox, gate=f"{PYTHON_MAIN} | grep mine")
    add_pth_file(virtualenv, repo)

    repo.add_worktree("fix/mine", {"src/shop/__init__.py": render_module("mine")}).run_inv("verify")


def test_a_gate_that_drops_the_hook_for_the_user_site_is_refused(sandbox, monkeypatch):
    repo = create_python_project(sandbox)
    user_site = sandbox.home / ".local/lib/python3.11/site-packages"
    user_site.mkdir(parents=True)
    (user_site / "shop.pth").write_text(str(repo.path / "src"))
    options = {"environment": capture_environment(repo.path, ())}
    monkeypatch.setenv("HOME", str(sandbox.path))  # The driver's own HOME is irrelevant.
    monkeypatch.setenv("GIT_CONFIG_GLOBAL", str(sandbox.home / ".gitconfig"))

    for gate in ("PYTHONPATH=tests pytest", "PYTHONPATH= pytest", "python3 -E -m pytest"):
        with expect_error("redirection-bypassed"):
            run_gate(repo, gate, **options)

    assert run_gate(repo, "PYTHONPATH=tests:$PYTHONPATH echo runs", **options) == ["runs"]


def create_make_project(sandbox, recipe):
    """Return a project that is installed in $(VENV), off PATH, and whose `make` runs `recipe`."""
    prefix = create_virtualenv(sandbox.home / "venv")
    makefile = f"VENV = $(HOME)/venv\nNAME = venv\ntest:\n\t@{recipe} -c '{RUN_MAIN}'\n"
    if "$(VENV)" not in recipe:
        makefile = makefile.partition("\n")[2]
    repo = create_python_project(sandbox, {"Makefile": makefile})
    add_pth_file(prefix, repo)
    return repo


@pytest.mark.parametrize(
    "recipe",
    [
        "PYTHONPATH=tests $(VENV)/bin/python",
        pytest.param("PYTHONPATH=tests $(HOME)/$(NAME)/bin/python", id="computed-path"),
        "PYTHONPATH=tests $(VENV)/bin/python -B",
        "PYTHONPATH=tests PYTHONDONTWRITEBYTECODE=1 $(VENV)/bin/python",
        pytest.param("$(VENV)/bin/python -I", id="isolated"),
    ],
)
def test_a_makefile_that_bypasses_the_hook_is_refused(sandbox, recipe):
    repo = create_make_project(sandbox, recipe)

    with expect_error("redirection-bypassed"):
        run_gate(repo, "make")


@pytest.mark.parametrize("recipe", ["$(VENV)/bin/python -B", "PYTHONPATH=src $(VENV)/bin/python"])
def test_a_makefile_that_imports_the_checkout_is_accepted(sandbox, recipe):
    repo = create_make_project(sandbox, recipe)

    assert run_gate(repo, "make", sha=commit_module_changes(repo)) == ["checkout"]


def test_a_hooked_python_uses_its_usual_bytecode_cache(sandbox):
    repo = create_python_project(sandbox)

    assert run_gate(repo, "python -c 'import sys; print(sys.pycache_prefix)'") == ["None"]


def test_a_python_in_which_the_hook_fails_is_refused(sandbox, virtualenv):
    repo = create_python_project(sandbox)
    add_pth_file(virtualenv, repo)
    block_hook = "import sys; sys.modules['_batten_redirect'] = None"
    (get_site_directory(virtualenv) / "a.pth").write_text(block_hook)

    with expect_error("unsupported-python"):
        run_gate(repo, PYTHON_MAIN)


@pytest.mark.parametrize("value", ["{worktree}/conf/.env", "conf/.env", "{worktree}/untracked"])
def test_the_gate_gets_a_copy_of_an_untracked_file_that_a_variable_names(
    sandbox, monkeypatch, value
):
    repo = sandbox.create_project({".gitignore": ".env\n"})
    repo.write_files({"conf/.env": "original\n", "untracked": "original\n"})
    monkeypatch.setenv("FILE", value.format(worktree=repo.path))

    output = run_gate(repo, 'cat "$FILE" && echo edited >"$FILE"', pass_env=("FILE",))

    assert output == ["original"]
    assert (repo.path / os.environ["FILE"]).read_text() == "original\n"


def test_a_variable_that_names_a_tracked_file_follows_the_change(sandbox, monkeypatch):
    repo = sandbox.create_project({"edited": "worktree\n", "deleted": "worktree\n"})
    repo.write_files({"added": "worktree\n"})
    sha = commit_change(repo, {"edited": "checkout\n", "deleted": None, "added": "checkout\n"})
    for name in ("edited", "deleted", "added"):
        monkeypatch.setenv(f"FILE_{name}", str(repo.path / name))
    gate = 'cat "$FILE_edited" "$FILE_added" && ! test -e "$FILE_deleted"'

    assert run_gate(repo, gate, sha=sha, pass_env=("FILE_*",)) == ["checkout", "checkout"]


def test_a_build_product_that_a_variable_names_is_rebuilt(sandbox, monkeypatch):
    files = {"Makefile": "app: source\n\t@cp source app\n", "source": "worktree\n"}
    repo = sandbox.create_project(files)
    sha = commit_change(repo, {"source": "checkout\n"})
    repo.write_files({"app": "worktree\n"})
    monkeypatch.setenv("APP", str(repo.path / "app"))

    assert run_gate(repo, 'make && cat "$APP"', sha=sha, pass_env=("APP",)) == ["checkout"]


def test_a_passed_virtual_env_points_at_the_overlay(sandbox, virtualenv, monkeypatch):
    repo = create_python_project(sandbox)
    add_pth_file(virtualenv, repo)
    monkeypatch.setenv("VIRTUAL_ENV", str(virtualenv))
    gate = f"\"$VIRTUAL_ENV/bin/python\" -I -c '{RUN_MAIN}'"

    output = run_gate(repo, gate, sha=commit_module_changes(repo), pass_env=("VIRTUAL_ENV",))

    assert output == ["checkout"]


def test_only_the_bytecode_of_installed_modules_outlasts_a_run(sandbox):
    repo = sandbox.create_project({"module.py": ""})
    host = CheckoutFixture(repo)
    find_bytecode = 'find "$PYTHONPYCACHEPREFIX" -name "*.pyc"'
    host.run_passing_gate("PYTHONPATH= python -c 'import json, module'")
    # This run is refused, and its evidence must not be charged to the next one.
    with expect_error("redirection-bypassed"):
        host.run_gate(create_policy(f"PYTHONPATH={repo.path} python -P -c 'import module'"))

    bytecode = "\n".join(host.run_passing_gate(find_bytecode))

    assert "/json/" in bytecode
    assert "/module." not in bytecode
