"""The driver's decisions, in process."""

import logging
from collections import Counter

import pytest

from batten_invoke.errors import InvalidRequestError
from batten_invoke.gate.runner import RunResult, SubmissionError, Verdict
from batten_invoke.landing.candidates import builder
from batten_invoke.landing.queue_store import pin_commit
from batten_invoke.landing.trunk_failures import read_trunk_failures
from tests.landing.driver_fixture import DriverFixture
from tests.sandbox import write_script


@pytest.fixture
def driver(sandbox):
    return DriverFixture(sandbox)


def submit_branches(driver, *names):
    for name in names:
        driver.submit_branch(name)


def set_remote_reachable(driver, is_reachable):
    url = driver.origin.path if is_reachable else driver.origin.path / "missing"
    driver.repo.run_git("remote", "set-url", "origin", url)


def test_a_failed_batch_is_searched_and_each_decision_is_logged(driver, caplog):
    caplog.set_level(logging.INFO, "batten_invoke")
    submit_branches(driver, "a", "bad", "b")
    assert driver.run_driver() == {"a": "landed", "bad": "blamed", "b": "landed"}
    assert driver.tested_branches[0] == ["a", "bad", "b"]
    assert any(record.args[:1] == ("bad",) and "blamed" in record.args for record in caplog.records)


def test_only_equivalent_environments_share_a_run(driver):
    for name, mode in (("a", "first"), ("b", "second"), ("c", "first")):
        driver.submit_branch(name, mode=mode)
    assert set(driver.run_driver().values()) == {"landed"}
    assert driver.tested_branches == [["a", "c"], ["b"]]
    assert [request.environment.variables["MODE"] for request in driver.requests] == [
        "first",
        "second",
    ]


def test_a_pass_in_one_environment_is_no_baseline_for_another(driver):
    driver.submit_branch("a", mode="broken")
    driver.submit_branch("b", mode="working")
    driver.submit_branch("c", mode="broken")
    driver.on_run = lambda r: (
        r.environment.variables["MODE"] == "broken" and RunResult(Verdict.FAILED)
    )
    assert driver.run_driver() == {"a": "trunk-failing", "b": "landed", "c": "trunk-failing"}


def test_a_stack_across_environments_lands_in_order(driver):
    driver.submit_branch("parent", mode="first")
    driver.submit_branch("child", start="parent", mode="second")
    assert set(driver.run_driver().values()) == {"landed"}
    assert driver.tested_branches == [["parent"], ["child"]]


def test_a_refused_batch_is_searched_for_the_submission_that_causes_it(driver):
    def refuse_run(request):
        if "b" in driver.repo.list_files(request.sha):
            raise InvalidRequestError("This cannot be tested.", code="untestable")

    submit_branches(driver, "a", "b", "c")
    driver.on_run = refuse_run
    assert driver.run_driver() == {"a": "landed", "b": "untestable", "c": "landed"}


def test_a_veto_ends_only_the_named_submission(driver):
    def veto_branch(request):
        if any(member.branch == "b" for member in request.members):
            raise SubmissionError("b", "It needs a review.", code="review-required")

    submit_branches(driver, "a", "b", "c")
    driver.on_run = veto_branch
    assert driver.run_driver() == {"a": "landed", "b": "review-required", "c": "landed"}


def test_a_bug_in_a_runner_gives_no_verdict(driver):
    driver.submit_branch("a")
    driver.on_run = lambda request: 1 / 0
    assert driver.run_driver() == {"a": "internal-error"}


def test_a_remote_that_rejects_every_change_costs_about_one_run_each(driver):
    hook = '! grep -q " refs/heads/main$"'
    write_script(driver.origin.path / "hooks/pre-receive", hook)
    submit_branches(driver, *"abcd")
    assert set(driver.run_driver().values()) == {"push-rejected"}
    assert [len(branches) for branches in driver.tested_branches] == [4, 2, 1, 1, 1, 1]


@pytest.mark.parametrize("outage_seconds", [10, 100])
def test_an_outage_shorter_than_the_ttl_costs_no_second_run(driver, outage_seconds):
    driver.submit_branch("a")
    driver.on_run = lambda request: set_remote_reachable(driver, False)
    driver.on_wait = lambda: driver.now > outage_seconds and set_remote_reachable(driver, True)
    assert driver.run_driver() == {"a": "landed"}
    assert len(driver.requests) == 1


@pytest.mark.parametrize(("outage_seconds", "code"), [(10, "landed"), (30, "remote-unreachable")])
def test_a_remote_that_never_answered_is_retried_briefly(driver, outage_seconds, code):
    driver.submit_branch("a")
    set_remote_reachable(driver, False)
    driver.on_wait = lambda: driver.now > outage_seconds and set_remote_reachable(driver, True)
    assert driver.run_driver() == {"a": code}


def test_work_that_waits_for_the_lease_survives_an_outage(driver):
    def simulate_outage():
        set_remote_reachable(driver, driver.now > 60)
        if driver.now > 60:
            driver.repo.run_inv("lock", "release")
            driver.on_wait = lambda: None

    driver.repo.run_inv("lock", "acquire")
    driver.submit_branch("a")
    driver.on_wait = simulate_outage
    assert driver.run_driver() == {"a": "landed"}


def test_a_push_that_may_have_gone_through_stays_queued_after_a_long_outage(driver):
    driver.submit_branch("a")
    driver.on_run = lambda request: set_remote_reachable(driver, False)
    assert driver.run_driver() == {"a": None}
    assert driver.store.get_pending_push()


@pytest.mark.slow
def test_two_brief_outages_around_a_long_run_are_both_retried(driver):
    def run_until_outage(request):
        driver.block_run(200)
        driver.on_wait = lambda: driver.now > 220 and set_remote_reachable(driver, True)
        set_remote_reachable(driver, False)

    driver.submit_branch("a")
    driver.repo.run_inv("lock", "acquire")
    actions = [
        lambda: set_remote_reachable(driver, False),
        lambda: (set_remote_reachable(driver, True), driver.repo.run_inv("lock", "release")),
    ]
    driver.on_wait = lambda: actions and actions.pop(0)()
    driver.on_run = run_until_outage
    assert driver.run_driver() == {"a": "landed"}


def test_a_candidate_that_is_pruned_before_it_is_pinned_is_built_again(driver, monkeypatch):
    pinned_shas = []

    def prune_and_pin(trunk, id, sha):
        if not pinned_shas:
            driver.repo.run_git("prune", "--expire=now")
        pinned_shas.append(sha)
        pin_commit(trunk, id, sha)

    submit_branches(driver, "a", "b")
    monkeypatch.setattr(builder, "pin_commit", prune_and_pin)
    assert driver.run_driver() == {"a": "landed", "b": "landed"}
    assert pinned_shas[0] == pinned_shas[1]


# Baseline runs


def fail_tests(*test_ids, **fields):
    return RunResult(Verdict.FAILED, failures=test_ids, **fields)


@pytest.mark.parametrize("test_ids", [(), ("T",)])
def test_a_gate_that_selects_by_changed_paths_does_not_pass_vacuously_on_trunk(driver, test_ids):
    def run_affected_tests(request):
        if "api" in request.changed_paths:  # Trunk itself fails the tests of this package.
            return fail_tests(*test_ids, may_depend_on_changed_paths=True)
        return RunResult(Verdict.PASSED, may_depend_on_changed_paths=True)

    submit_branches(driver, "web", "api")
    driver.on_run = run_affected_tests
    trunk_sha = driver.origin.get_sha("main")
    assert driver.run_driver() == {"web": "landed", "api": "trunk-failing"}
    first = driver.requests[0]
    assert (first.base_sha, first.changed_paths) == (trunk_sha, ("api", "web"))


def test_a_failure_is_searched_with_its_selectors(driver):
    submit_branches(driver, "a", "bad")
    driver.on_run = lambda request: (
        "bad" in driver.repo.list_files(request.sha) and fail_tests(step_selectors=("lint:",))
    )
    assert driver.run_driver() == {"a": "landed", "bad": "blamed"}
    selections = Counter(request.selected_test_ids for request in driver.requests)
    assert selections.keys() == {(), ("lint:",)} and selections[()] == 2


@pytest.mark.slow
def test_a_failing_trunk_is_remembered_per_environment_and_rechecked_with_a_probe(driver):
    def land_branch(name, mode="default"):
        driver.requests.clear()
        driver.submit_branch(name, mode=mode)
        return driver.run_driver()[name], [bool(r.selected_test_ids) for r in driver.requests]

    def read_failures():
        failures = read_trunk_failures(driver.trunk, driver.origin.get_sha("main"))
        return [failure.failures for failure in failures]

    driver.on_run = lambda request: fail_tests("T")
    assert land_branch("a") == ("trunk-failing", [False, True, False])
    assert land_branch("b") == ("trunk-failing", [False, True])
    assert land_branch("c", "other") == ("trunk-failing", [False, True, False])
    assert read_failures() == [("T",), ("T",)]
    driver.on_run = lambda request: request.members and fail_tests("T")
    assert land_branch("d")[0] == "blamed" and read_failures() == [("T",)]
    driver.on_run = lambda request: None
    assert land_branch("e")[0] == "landed" and read_failures() == []


# Flaky tests


@pytest.mark.parametrize(("name", "code"), [("test_new", "blamed"), ("test_old", "landed")])
def test_a_flaky_test_blames_only_the_change_that_adds_it(sandbox, name, code):
    driver = DriverFixture(sandbox, {"test_x.py": "def test_old(): ...\n"})
    driver.submit_branch("a")
    driver.submit_branch("b", files={"test_x.py": "def test_old(): ...\ndef test_new(): ...\n"})
    driver.submit_branch("c")
    driver.on_run = lambda request: len(driver.requests) == 1 and fail_tests(f"test_x.py::{name}")
    assert driver.run_driver() == {"a": "landed", "b": code, "c": "landed"}


def test_an_added_test_that_failed_only_with_kept_paths_blames_nothing(sandbox):
    driver = DriverFixture(sandbox)
    driver.submit_branch("a", files={"test_x.py": "def test_new(): ...\n"})
    failure = RunResult(Verdict.FAILED, failures=("test_x.py::test_new",), used_kept_paths=True)
    driver.on_run = lambda request: len(driver.requests) == 1 and failure
    assert driver.run_driver() == {"a": "landed"}


# Hangs


def hang_on_file(driver, name, seconds):
    """Make each run take one second, or `seconds` if it has the file `name`."""

    def run_gate(request):
        duration = seconds if name in driver.repo.list_files(request.sha) else 1
        timeout = request.provisional_timeout or request.policies[0].land.timeout
        driver.block_run(min(duration, timeout))
        if duration <= timeout:
            return RunResult(Verdict.PASSED, seconds=duration)
        is_provisional = request.provisional_timeout is not None
        return fail_tests(
            seconds=timeout, is_provisional=is_provisional, timed_out=not is_provisional
        )

    driver.on_run = run_gate
    driver.submit_branch("history")
    driver.run_driver()
    driver.requests.clear()


@pytest.mark.parametrize(("seconds", "code"), [(10_000, "blamed"), (50, "landed")])
@pytest.mark.slow
def test_the_neighbours_of_a_slow_change_land_first(sandbox, seconds, code):
    driver = DriverFixture(sandbox, timeout=130)
    hang_on_file(driver, "slow", seconds)
    submit_branches(driver, "a", "slow", "b")
    assert driver.run_driver() == {"history": "landed", "a": "landed", "slow": code, "b": "landed"}
    assert driver.requests[0].provisional_timeout == 20
    assert driver.tested_branches[-2:] == [["b"], ["slow"]] and driver.now < 130 + 50


@pytest.mark.slow
def test_a_slow_change_is_interrupted_for_another_environment(driver):
    hang_on_file(driver, "slow", 50)
    driver.submit_branch("slow", mode="first")
    driver.submit_branch("a", mode="second")
    assert set(driver.run_driver().values()) == {"landed"}
    assert driver.tested_branches == [["slow"], ["a"], [], ["slow"]]


# Independent steps


def test_a_change_to_another_step_lands_during_a_slow_run_and_does_not_cancel_it(sandbox):
    steps = (
        f'[[step]]\nname = "{n}"\ncommand = "true"\npaths = ["/{n}"]\n' for n in ("slow", "fast")
    )
    driver = DriverFixture(sandbox, {"batten.toml": "[land]\nparallel = 2\n" + "".join(steps)})
    trunk_files = []

    def run_slow_step_once(request):
        if request.changed_paths == ("slow",) and not trunk_files:
            driver.block_run(20)
            trunk_files.extend(driver.origin.list_files("main"))

    submit_branches(driver, "slow", "fast")
    driver.on_run = run_slow_step_once
    assert driver.run_driver() == {"slow": "landed", "fast": "landed"}
    assert "fast" in trunk_files and driver.now == 20
    assert sorted(driver.tested_branches) == [["fast"], ["slow"], ["slow"]]
    assert driver.requests[-1].sha == driver.origin.get_sha("main")
