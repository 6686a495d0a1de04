import json
import re
import signal

import pytest

from tests.sandbox import render_toml, wait_until

pytestmark = pytest.mark.slow

GUARD = "def is_allowed(age):\n    return age >= 18  # adults\n"
TEST = "python -c 'import guard; assert not guard.is_allowed(17)'"


def render_config(*overrides, **tables):
    """Return a batten.toml with one mutant of GUARD for each of `overrides`."""
    defaults = {"file": "guard.py", "find": ">= 18", "replace": ">= 17", "test": TEST}
    text = render_toml(**tables)
    for index, override in enumerate(overrides):
        mutant = {"name": f"number {index}"} | defaults | override
        text += "[[mutant]]\n" + "".join(f"{k} = {json.dumps(v)}\n" for k, v in mutant.items())
    return {"batten.toml": text}


def parse_verdicts(output):
    return re.findall(r"^FAILED .* number \d+ \((\w+)\)", output, re.MULTILINE)


@pytest.fixture
def repo(sandbox):
    return sandbox.create_project({"guard.py": GUARD}, remote=False)


def test_mutants_are_caught_in_a_copy_with_one_baseline_run_for_each_command(sandbox, repo):
    runs, temporary = sandbox.make_unique_path("runs"), sandbox.make_unique_path("tmp")
    temporary.mkdir()
    mutant = {"file": "new/guard.py", "test": f"echo $BATTEN_TEST_SLOT >> {runs}; cd new; {TEST}"}
    repo.write_files({"new/guard.py": GUARD} | render_config(mutant, mutant | {"replace": ">= 16"}))
    status_before = repo.run_git("status", "--porcelain")
    assert "Caught 2 of 2" in repo.run_inv("mutants", env={"TMPDIR": str(temporary)}).stderr
    assert runs.read_text() == "1\n" * 3
    assert (repo.path / "new/guard.py").read_text() == GUARD
    assert repo.run_git("status", "--porcelain") == status_before
    assert list(temporary.iterdir()) == []


def test_each_mutant_that_proves_nothing_is_reported_without_a_diff(sandbox, repo):
    outside = sandbox.make_unique_path("outside")
    outside.write_text(GUARD)
    (repo.path / "link").symlink_to(outside)
    cases = [
        ("survived", {"find": "adults", "replace": "grown-ups"}),
        ("inconclusive", {"test": "false"}),
        ("broken", {"find": ">= 21"}),
        ("broken", {"file": "link"}),
        ("inconclusive", {"test": "grep -q 18 guard.py || sleep 600", "timeout": 2}),
        ("inconclusive", {"test": "grep -q 18 guard.py || no-such-tool"}),
    ]
    repo.write_files(render_config(*(override for _, override in cases), {}))
    output = repo.run_inv("mutants", status=1).stderr
    assert parse_verdicts(output) == [verdict for verdict, _ in cases]
    assert "guard.py: number 0" in output and TEST in output and "grown-ups" not in output
    assert "Caught 1 of 7" in output
    assert outside.read_text() == GUARD


def test_an_edit_that_is_invalid_code_is_broken_rather_than_caught(repo):
    test_file = "import guard\ndef test_guard(): assert not guard.is_allowed(17)"
    overrides = [
        {"replace": ">= MINIMUM_AGE", "test": f"{TEST} 2>/dev/null"},
        {"find": "return", "replace": "import missing; return"},
        {"replace": ">= age.minimum"},
        {"find": "def ", "replace": "1 / 0\ndef ", "test": "pytest -q"},
    ]
    repo.write_files({"test_guard.py": test_file} | render_config(*overrides))
    assert parse_verdicts(repo.run_inv("mutants", status=1).stderr) == ["broken"] * len(overrides)


def test_one_run_leaves_nothing_to_fail_the_next(repo):
    repo.write_files(render_config({"test": "test ! -e output && touch output"}))
    assert parse_verdicts(repo.run_inv("mutants", status=1).stderr) == ["survived"]


def test_bytecode_is_reused_only_for_unchanged_files(sandbox, repo):
    cached = sandbox.make_unique_path("cached")
    test = f"echo __pycache__/* >>{cached}; {TEST.replace('import guard', 'import guard, other')}"
    repo.write_files({"other.py": ""} | render_config({"test": test}))
    repo.run_inv("mutants")
    assert re.findall(r"/(\w+)\.", cached.read_text()) == ["other"]


def test_names_select_mutants_and_an_unknown_name_is_refused(repo):
    repo.write_files(render_config({}, {"test": "true"}))
    assert "Caught 1 of 1" in repo.run_inv("mutants", "number 0").stderr
    assert "number 0, number 1" in repo.run_inv("mutants", "number 2", status=2).stderr


def test_setup_runs_on_the_mutated_code(repo):
    checkout = {"setup": "cp guard.py built"}
    repo.write_files(render_config({"test": "grep -q 18 built"}, checkout=checkout))
    assert "Caught 1 of 1" in repo.run_inv("mutants").stderr


def test_the_copy_is_tested_although_the_worktree_is_installed_editable(sandbox, repo):
    venv = sandbox.make_unique_path("venv")
    repo.start_process("python", "-m", "venv", "--without-pip", venv).expect_exit(0)
    (next(venv.glob("lib/*/site-packages")) / "project.pth").write_text(f"{repo.path}/src\n")
    files = {"guard.py": None, "src/guard.py": GUARD}
    repo.commit_files(files | render_config({"file": "src/guard.py"}))
    repo.start_process("sh", "-c", f"PATH={venv}/bin:$PATH inv mutants").expect_exit(0)


def test_it_waits_for_a_slot_and_removes_its_copy_when_terminated(sandbox, repo):
    temporary, started = sandbox.make_unique_path("tmp"), sandbox.make_unique_path("started")
    temporary.mkdir()
    repo.write_files(render_config({}, queue={"cap": 1}))
    repo.start_inv("queue", "sh", "-c", f"touch {started}; sleep 600")
    wait_until(started.exists)
    mutants = repo.start_inv("mutants", env={"TMPDIR": str(temporary)}).wait_for_stderr("slot")
    mutants.send_signal(signal.SIGTERM).expect_exit(130)
    assert list(temporary.iterdir()) == []
