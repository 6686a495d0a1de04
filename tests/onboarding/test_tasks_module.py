import pytest

from tests.onboarding.init_fixture import run_init

pytestmark = pytest.mark.slow

GATE_OPTIONS = ("--gate", "make")
HEADER = (
    '"""Chores."""\n\nfrom __future__ import annotations\n\nfrom invoke import Collection, task\n'
)
BUILD = "\n\n@task\ndef build(c):\n    print('theirs', Collection.__name__)\n"
RELEASE = "\n\n@task\ndef release(c):\n    print('theirs', Collection.__name__)\n"
USES_QUEUE = (
    "import queue\n\nfrom invoke import task\n\n\n@task\ndef build(c):\n"
    "    print('theirs', queue.Queue)"
)

CASES = {
    "plain": ({"tasks.py": HEADER + BUILD}, "build", "lock"),
    "crlf": ({"tasks.py": (HEADER + BUILD).replace("\n", "\r\n")}, "build", "lock"),
    "collection": ({"tasks.py": f"{HEADER}{BUILD}\n\nns = Collection(build)\n"}, "build", "lock"),
    "namespace as text": ({"tasks.py": f"{HEADER}\nnamespace = 'prod'{BUILD}"}, "build", "lock"),
    "their release": ({"tasks.py": HEADER + RELEASE}, "release", "batten.lock"),
    "their alias": (
        {"tasks.py": HEADER + BUILD.replace("@task", "@task(aliases=['land'])")},
        "land",
        "batten.lock",
    ),
    "their logs": ({"tasks.py": HEADER + BUILD.replace("build", "logs")}, "logs", "lock"),
    "their prune in a collection": (
        {"tasks.py": f"{HEADER}{BUILD}\n\nns = Collection(Collection('prune', build))\n"},
        "prune.build",
        "lock",
    ),
    "their import": ({"tasks.py": USES_QUEUE}, "build", "batten.lock"),
    "their variables": ({"tasks.py": f"{HEADER}\nns = lock = 1{BUILD}"}, "build", "batten.lock"),
    "package": (
        {
            "tasks/__init__.py": "from invoke import Collection\n\nfrom . import release\n\n"
            "namespace = Collection(release)\n",
            "tasks/release.py": HEADER + BUILD,
        },
        "release.build",
        "batten.lock",
    ),
}


@pytest.mark.parametrize(("files", "project_task", "lock_task"), CASES.values(), ids=CASES)
def test_the_projects_own_tasks_work_as_before(create_project, files, project_task, lock_task):
    repo, name = create_project(files, remote=False), next(iter(files))
    stderr = run_init(repo, *GATE_OPTIONS).stderr
    assert stderr.endswith(f"inv {lock_task.replace('lock', 'land')}\n")
    assert ("as batten.*" in stderr) == ("." in lock_task)
    assert repo.run_inv(project_task).stdout.startswith("theirs")
    assert "free" in repo.run_inv(lock_task).stderr

    text = (repo.path / name).read_bytes().decode()
    lines = iter(text.splitlines())
    assert all(line in lines for line in files[name].splitlines())
    assert text.count("\r\n") in (0, text.count("\n"))
    repo.start_process("ruff", "check", "--no-cache", "--select=E,F,I", name).expect_exit(0)


def test_tasks_that_are_already_registered_are_unchanged(create_project):
    source = "from batten_invoke.tasks import land\n"
    repo = create_project({"tasks.py": source}, remote=False)
    assert run_init(repo, *GATE_OPTIONS).stderr.endswith("inv land\n")
    assert (repo.path / "tasks.py").read_text() == source


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("import celery\nopen('ran', 'w')\n", "is not an Invoke module"),
        ("from invoices import send\n", "is not an Invoke module"),
        ("import invoke, absent\n", "No module named 'absent'"),
        ("import invoke\nprint 1\n", "SyntaxError"),
        ("import invoke; x = [\n1]\n", "SyntaxError"),  # It loads, until our line is in it.
    ],
)
def test_a_file_that_cannot_take_our_tasks_is_unchanged(create_project, text, message):
    repo = create_project({"tasks.py": text}, remote=False)
    stderr = run_init(repo, *GATE_OPTIONS).stderr
    assert message in stderr and stderr.endswith("batten-invoke land\n")
    assert repo.run_git("status", "--porcelain") == "?? batten.toml"


@pytest.mark.parametrize("path", ["tasks/email.py", "src/tasks/__init__.py"])
def test_no_tasks_module_is_written_that_would_shadow_a_package(create_project, path):
    repo = create_project({path: "import celery\n"}, remote=False)
    assert run_init(repo, *GATE_OPTIONS).stderr.endswith("batten-invoke land\n")
    assert repo.run_git("status", "--porcelain") == "?? batten.toml"


def test_a_tasks_module_that_links_outside_the_worktree_is_unchanged(create_project, sandbox):
    repo, target = create_project({}, remote=False), sandbox.make_unique_path("shared.py")
    target.write_text(HEADER)
    (repo.path / "tasks.py").symlink_to(target)
    assert run_init(repo, *GATE_OPTIONS).stderr.endswith("batten-invoke land\n")
    assert target.read_text() == HEADER
