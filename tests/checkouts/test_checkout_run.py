"""Steps in real checkouts: their order, their isolation, and when a pass is reused."""

import os
import shutil
from pathlib import Path

import pytest

from batten_invoke.checkouts import allocation
from batten_invoke.commands.verify import run_verify
from batten_invoke.config import CheckoutConfig, Config, LandConfig, LockConfig, StepConfig
from batten_invoke.gate.runner import Verdict
from tests.checkouts.checkout_fixture import (
    CheckoutFixture,
    build_policy,
    call_command,
    read_checkouts,
    read_output,
)
from tests.isolation.isolation_fixture import (
    create_python_project,
    create_virtualenv,
    get_site_directory,
    prepend_to_path,
    run_pip_install,
)
from tests.sandbox import write_script

pytestmark = pytest.mark.slow

FILES = {"api/a": "a", "web/w": "w", "docs/d": "d"}
LIST_FILES = "find . -name .git -prune -o -type f -print | sort"
PRINT_CHANGE = 'echo "$BATTEN_BASE_SHA"; cat "$BATTEN_CHANGED_PATHS"'
API = StepConfig("api", "true", ("/api/",))
WEB = StepConfig("web", "true", ("/web/",))


@pytest.fixture
def host(sandbox):
    return CheckoutFixture(sandbox.create_project(FILES, remote=False))


def build_steps(*steps, **checkout):
    """Return a policy with `steps`. A string is the command of a step named by its index."""
    configs = (StepConfig(str(i), s) if isinstance(s, str) else s for i, s in enumerate(steps))
    return Config(step=tuple(configs), checkout=CheckoutConfig(**checkout))


def list_executed(host, policy, **options):
    """Run `policy`, which must pass, and return the names of the steps that were executed."""
    result = host.run_gate(policy, **options)
    assert result.verdict is Verdict.PASSED, result
    return list(result.step_seconds)


def test_steps_run_in_order_after_one_setup_and_stop_at_the_first_failure(host):
    policy = build_steps(
        "echo first", "printf '\\033[31mcause\\n'; exit 3", "echo last", setup="echo s"
    )
    starts = []

    result = host.run_gate(policy, on_start=lambda log, step: starts.append((log, step)))

    assert read_output(result) == ["s", "first", "\x1b[31mcause"]
    assert (result.verdict, result.step, result.selectors) == (Verdict.FAILED, "1", ("1:",))
    assert (result.tail, result.rerun_command) == ("cause", policy.step[1].command)
    assert starts == [(result.log, "0"), (result.log, "1")]


def test_a_probe_runs_only_the_selected_tests_and_its_pass_is_not_cached(host):
    report = 'echo a::one > "$BATTEN_FAILURES"; false'
    policy = build_steps("echo lint", StepConfig("unit", report, probe='cat "$BATTEN_FOCUS"'))
    failed = host.run_gate(policy, baseline=True)

    probe = host.run_gate(policy, test_ids=failed.selectors, baseline=True)

    assert (failed.failures, failed.selectors) == (("a::one",), ("unit: a::one",))
    assert (probe.verdict, read_output(probe)) == (Verdict.PASSED, ["a::one"])
    assert host.run_gate(policy).verdict is Verdict.FAILED
    assert host.run_gate(policy, test_ids=("removed:",)).verdict is Verdict.NONE


def test_junit_failures_are_selectors_only_for_a_step_with_a_probe_command(host):
    report = '<testsuite><testcase name="one"><failure message="the cause"/></testcase></testsuite>'
    step = StepConfig("unit", f"echo '{report}' > report.xml; false", junit="*.xml")

    result = host.run_gate(build_steps(step, "true"))

    assert (result.failures, result.selectors) == (("one",), ("unit:",))
    assert "the cause" in result.tail
    assert host.run_gate(build_steps(step._replace(probe="false"))).selectors == ("unit: one",)


def test_only_a_probe_passes_if_its_tests_pass_and_the_command_then_fails(host):
    module = "import unittest\nclass A(unittest.TestCase):\n    def test_a(self): assert {}\n"
    policy = build_steps("python -m unittest && false")
    host.repo.commit_files({"test_a.py": module.format("1 == 2")})
    failed = host.run_gate(policy)
    host.repo.commit_files({"test_a.py": module.format("True")})

    assert "assert 1 == 2" in failed.tail
    assert host.run_gate(policy, test_ids=failed.selectors).verdict is Verdict.PASSED
    assert host.run_gate(policy).verdict is Verdict.FAILED


def test_a_step_without_paths_is_reused_only_for_the_same_commit(host, sandbox):
    flake = write_script(sandbox.path / "flake", "")
    policy = build_steps("true", f"! rm {flake}")

    assert host.run_gate(policy).step == "1"
    assert list_executed(host, policy) == ["1"]
    host.repo.run_git("commit", "-q", "--allow-empty", "-m", "Same tree")
    assert list_executed(host, policy) == ["0", "1"]
    assert list_executed(host, build_policy()) == list_executed(host, build_policy()) == ["gate"]


def test_a_run_of_cached_steps_takes_no_slot_and_no_checkout(host):
    policy = build_steps(API, WEB)._replace(lock=LockConfig(ttl=0.2))
    assert list_executed(host, policy) == ["api", "web"]
    host.repo.commit_files({"docs/d": "edited"})
    capped, starts = CheckoutFixture(host.repo, cap=1), []
    pool_directory = allocation.WorkingCopyPool(host.clone).directory
    shutil.rmtree(pool_directory)

    with capped.semaphore.acquire_slot("another run"):
        result = capped.run_gate(policy, on_start=lambda *report: starts.append(report))

    assert (result.verdict, result.cached_steps) == (Verdict.PASSED, ("api", "web"))
    assert (starts, result.log, pool_directory.exists()) == ([], None, False)


def test_any_change_to_a_steps_files_runs_it_again(host):
    policy = build_steps(API, WEB)
    host.run_gate(policy)
    for files in ({"api/a": "edited"}, {"api/new": ""}, {"api/a": None}):
        host.repo.commit_files(files)
        assert list_executed(host, policy) == ["api"]
    (host.repo.path / "api/new").chmod(0o755)
    host.repo.run_git("commit", "-qam", "Mode")
    assert list_executed(host, policy) == ["api"]
    host.repo.commit_files({".gitattributes": "* text eol=crlf"})
    assert list_executed(host, policy) == ["api", "web"]


def test_a_change_to_the_definition_setup_or_environment_runs_a_step_again(host, monkeypatch):
    policy = build_steps(API, WEB)
    host.run_gate(policy)

    assert list_executed(host, build_steps(API._replace(command=":"), WEB)) == ["api"]
    assert list_executed(host, build_steps(API, setup=":")) == ["api"]
    assert list_executed(host, policy._replace(land=LandConfig(timeout=9))) == ["api", "web"]
    monkeypatch.setenv("TZ", "Asia/Tokyo")
    assert list_executed(host, policy) == ["api", "web"]


def test_a_pass_is_not_cached_if_the_environment_changed_during_it(host, sandbox, monkeypatch):
    prefix = create_virtualenv(sandbox.path / "venv")
    monkeypatch.setenv("PATH", prepend_to_path(prefix / "bin"))
    package = get_site_directory(prefix) / "library.py"
    policy = build_steps(API._replace(command=f"touch {package}"))
    host.run_gate(policy)
    package.unlink()

    assert list_executed(host, policy) == ["api"]


def test_a_baseline_bypasses_the_cache_and_its_failure_evicts_the_pass(host, sandbox):
    broken = sandbox.path / "broken"
    policy = build_steps(API._replace(command=f"test ! -e {broken}"))
    host.run_gate(policy)
    broken.touch()

    assert host.run_gate(policy).cached_steps == ("api",)
    assert host.run_gate(policy, baseline=True).verdict is Verdict.FAILED
    assert host.run_gate(policy).verdict is Verdict.FAILED


def test_a_step_with_paths_and_its_setup_see_no_other_file(host):
    steps = ("touch api/built", API._replace(command=LIST_FILES))
    policy = build_steps(*steps, setup=f"{LIST_FILES} > api/setup; cat api/setup | wc -l >&2")

    result = host.run_gate(policy)

    assert read_output(result)[-2:] == ["./api/a", "./api/setup"]
    failed = host.run_gate(build_steps(API, WEB, setup="cat api/a"))
    assert (failed.step, failed.selectors) == ("web", ("web:",))
    assert (failed.reason, failed.rerun_command) == ("setup: exit status 1", "cat api/a")
    assert "`paths`, which omit api/a" in failed.hint
    assert read_checkouts(host.repo) == []


def test_git_shows_a_step_with_paths_only_its_files(host):
    host.repo.commit_files({"docs/d": "edited"})
    commands = "git rev-parse HEAD; git ls-files; git status -s; git archive HEAD | tar t"
    leaks = "git show HEAD:web/w || git show HEAD~:api/a || git rev-parse --verify main"
    command = f"{commands}; ! ({leaks}) 2>/dev/null"

    result = host.run_gate(build_steps(API._replace(command=command)))

    assert result.verdict is Verdict.PASSED
    assert read_output(result) == [host.repo.get_sha(), "api/a", "api/", "api/a"]


def test_a_reused_partial_copy_has_no_stale_file(host):
    step = API._replace(command=f"{LIST_FILES}; mkdir web; touch web/w; echo x >> api/a")
    host.repo.commit_files({"api/old": ""})
    host.run_gate(build_steps(step))
    host.repo.commit_files({"api/old": None, "api/new": ""})

    result = host.run_gate(build_steps(step._replace(command=f"{LIST_FILES}; cat api/a")))

    assert read_output(result) == ["./api/a", "./api/new", "a"]


@pytest.mark.parametrize("step_count", [1, 2])
def test_a_symlink_that_replaces_an_absent_directory_is_not_followed(host, sandbox, step_count):
    other = sandbox.create_project({str(number): "" for number in range(50)}, remote=False)
    files = set(other.path.iterdir())
    steps = (API._replace(command=f"ln -s {other.path} web"), API._replace(name="next"))

    for _ in range(2):
        assert (
            len(list_executed(host, build_steps(*steps[:step_count]), baseline=True)) == step_count
        )

    assert set(other.path.iterdir()) == files


def test_paths_may_match_nothing_or_unusual_names_in_a_blobless_clone(sandbox):
    names = ["api/a\nb", "api/tab\t*", os.fsdecode(b"api/\xff")]
    sandbox.create_project({**{name: f"{index}\n" for index, name in enumerate(names)}, **FILES})
    sandbox.origin.run_git("config", "uploadpack.allowFilter", "true")
    host = CheckoutFixture(sandbox.create_clone("--filter=blob:none", "--no-checkout"))
    steps = (API._replace(command="cat api/* | wc -l"), StepConfig("none", "ls", ("/missing/",)))

    result = host.run_gate(build_steps(*steps))

    assert (result.verdict, [*map(int, read_output(result))]) == (Verdict.PASSED, [3])


def test_kept_paths_are_reused_only_by_steps_with_the_same_paths(host):
    use_cache = "mkdir -p build; ls build; touch build/from-"
    steps = (f"{use_cache}all", API._replace(command=f"{use_cache}api"))
    policy = build_steps(*steps, keep=("build",))

    assert read_output(host.run_gate(policy)) == []
    host.repo.commit_files({"api/a": "edited"})
    assert read_output(host.run_gate(policy)) == ["from-all", "from-api"]


def test_partial_copies_are_bounded(host, monkeypatch):
    monkeypatch.setattr(allocation, "MAX_IDLE_PARTIAL_COPIES", 1)

    host.run_gate(build_steps("true", API, WEB))

    assert len(allocation.WorkingCopyPool(host.clone).list_copies()) == 2


def test_a_submodule_is_an_input_only_if_paths_match_it(host, sandbox):
    library = sandbox.create_project({"code": ""}, remote=False)
    host.repo.run_git("config", "--global", "protocol.file.allow", "always")
    host.repo.run_git("submodule", "add", "-q", library.path, "library")
    host.repo.run_git("commit", "-qm", "Add library")
    with_library = StepConfig("library", "test -e library/code", ("/library/",))
    policy = build_steps(with_library, API._replace(command="test ! -e library"))
    assert list_executed(host, policy) == ["library", "api"]

    library.commit_files({"code": "edited"})
    host.repo.run_git("-C", "library", "pull", "-q")
    host.repo.run_git("commit", "-qam", "Update library")

    assert list_executed(host, policy) == ["library"]


@pytest.mark.parametrize("is_second_clone", [False, True])
def test_an_absent_module_is_not_imported_from_a_worktree(sandbox, monkeypatch, is_second_clone):
    monkeypatch.setenv("PATH", prepend_to_path(create_virtualenv(sandbox.path / "venv") / "bin"))
    repo = create_python_project(sandbox)
    run_pip_install(sandbox.create_clone() if is_second_clone else repo, "-e", ".")
    step = StepConfig("unit", "python -c 'import shop.old'", ("__init__.py",))

    result = CheckoutFixture(repo).run_gate(build_steps(step))

    assert (result.verdict, result.step) == (Verdict.FAILED, "unit")
    assert "No module named 'shop.old'" in result.tail


def test_a_step_gets_the_setups_output_and_nothing_that_an_earlier_step_left(host):
    leave = "mkdir dist cache; touch dist/app api/extra cache/kept; sleep 60 & echo $! > cache/pid"
    is_running = 'ps -o stat= -p "$(cat {})" | grep -qv Z'
    check = f"{is_running.format('server')} && ! {is_running.format('cache/pid')} && {LIST_FILES}"
    setup = "sleep 60 & echo $! > server"
    policy = build_steps(leave, check, "cat dist/app", setup=setup, keep=("cache",))

    result = host.run_gate(policy)

    expected = [*FILES, "cache/kept", "cache/pid", "server", "tasks.py"]
    assert read_output(result)[:-1] == sorted(f"./{path}" for path in expected)
    assert result.step == "2"
    assert "removed: dist." in result.hint


@pytest.mark.parametrize("damage", ["echo fixed > api/a", "rm api/a", "rm built"])
def test_after_a_step_modifies_the_checkout_the_next_gets_a_new_one(host, damage):
    policy = build_steps(damage, "cat built api/a", setup="echo setup; touch built")

    result = host.run_gate(policy)

    assert (result.verdict, read_output(result)) == (Verdict.PASSED, ["setup", "setup", "a"])


def test_a_step_gets_the_base_and_the_changed_paths(host):
    change = {"base_sha": "0" * 40, "changed_paths": ("a b", "c\nd")}

    result = host.run_gate(build_policy(PRINT_CHANGE), **change)

    assert read_output(result) == ["0" * 40, "a b", r"c\nd"]
    assert result.may_depend_on_changed_paths


@pytest.mark.parametrize("reader", ["command", "setup", "tracked script", "external script"])
def test_a_step_that_names_a_change_variable_is_cached_only_for_that_change(host, sandbox, reader):
    script = f"{PRINT_CHANGE}; git status -s; git diff --name-only $BATTEN_BASE_SHA; ls"
    base_sha = host.repo.commit_files({"api/check": script} if "tracked" in reader else {"x": ""})
    host.repo.commit_files({"api/a": "edited"})
    command = {
        "command": script,
        "setup": "true",
        "tracked script": "sh api/check",
        "external script": str(write_script(sandbox.path / "check", script)),
    }[reader]
    policy = build_steps(API._replace(command=command), setup=script if reader == "setup" else None)
    change = {"base_sha": base_sha, "changed_paths": ("api/a",)}

    assert read_output(host.run_gate(policy, **change)) == [base_sha, "api/a", "api/a", "api"]
    assert list_executed(host, policy, **change) == []
    assert list_executed(host, policy, **{**change, "changed_paths": ("web/w",)}) == ["api"]
    assert list_executed(host, policy, **{**change, "base_sha": host.repo.get_sha()}) == ["api"]


def test_a_step_with_paths_cannot_read_a_change_variable_that_it_does_not_name(host):
    step = API._replace(command='git diff "$(printenv BATTEN_BASE"_SHA")"')

    result = host.run_gate(build_steps(step), base_sha=host.repo.get_sha())

    assert result.verdict is Verdict.FAILED
    assert "to-use-BATTEN_BASE_SHA-name-it-in-the-command" in result.tail


def test_a_provisional_timeout_fails_provisionally_and_a_real_one_does_not(host):
    policy = build_steps("true", "echo waiting; sleep 60")

    provisional = host.run_gate(policy, provisional_timeout=2)
    real = host.run_gate(policy._replace(land=LandConfig(timeout=1)), provisional_timeout=50)

    assert (provisional.verdict, provisional.is_provisional) == (Verdict.FAILED, True)
    assert (real.verdict, real.is_provisional, real.timed_out) == (Verdict.FAILED, False, True)
    assert (real.step, real.tail) == ("1", "waiting")


def test_a_gate_gets_its_share_of_the_cores(host):
    capped = CheckoutFixture(host.repo, cap=2 * os.cpu_count())

    assert capped.run_passing_gate("echo $GOMAXPROCS") == ["1"]


def test_verify_runs_every_step_in_the_worktree_with_the_change(sandbox, capsys):
    steps = (
        f"[[step]]\nname = 'change'\ncommand = '({PRINT_CHANGE}) > {sandbox.path}/change'\n"
        "[[step]]\nname = 'api'\ncommand = 'cat docs/d; false'\npaths = ['/api/']\n"
    )
    repo = sandbox.create_project({**FILES, "batten.toml": steps})
    worktree = repo.add_worktree("edit", {"api/a": "committed"})
    worktree.write_files({"docs/d": "the cause", "new": ""})

    assert call_command(worktree, run_verify) == 1

    expected = [repo.get_sha(), "api/a", "docs/d", "new"]
    assert Path(sandbox.path, "change").read_text().split() == expected
    assert "  the cause\nFailed in step api" in capsys.readouterr().err
