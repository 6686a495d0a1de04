from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from batten_invoke.errors import InvalidRequestError
from batten_invoke.forge.check_status import (
    Check,
    CheckReport,
    CheckState,
    RequiredCheck,
    WorkflowRun,
    convert_status_state,
    evaluate_checks,
    find_skipped_checks,
)
from batten_invoke.gate.runner import Verdict

PASSING, FAILING = ["success", "neutral"], ["failure", "timed_out", "error"]
INCONCLUSIVE = ["skipped", "cancelled", "stale", "action_required", "startup_failure", "novel"]
GATE = [RequiredCheck("gate")]


def get_state(*checks, runs=(), required=GATE):
    return evaluate_checks(CheckReport(frozenset(checks), frozenset(runs)), required).state


@pytest.mark.parametrize(
    ("conclusions", "expected"),
    [
        (PASSING, CheckState.PASSED),
        (FAILING, CheckState.FAILED),
        (INCONCLUSIVE, CheckState.INCONCLUSIVE),
        ([None], CheckState.RUNNING),
    ],
)
def test_each_conclusion_maps_to_its_state(conclusions, expected):
    assert {get_state(Check("gate", 1, conclusion)) for conclusion in conclusions} == {expected}


@pytest.mark.parametrize(
    ("state", "description", "expected"),
    [
        ("pending", "Canceling", None),
        ("error", "This commit cannot be built", "error"),
        ("failure", "Failing after 12s", "failure"),
        ("failure", "Has been cancelled", "cancelled"),
        ("failure", "Canceled after 12s", "cancelled"),
        ("error", "The build of this commit was aborted", "cancelled"),
    ],
)
def test_a_failed_status_that_describes_a_cancellation_is_one(state, description, expected):
    assert convert_status_state(state, description) == expected


def test_an_empty_list_of_required_checks_is_an_error():
    with pytest.raises(InvalidRequestError) as error:
        get_state(Check("gate", 1, "success"), required=())
    assert error.value.code == "no-required-checks"


def test_an_optional_check_does_not_replace_a_required_one():
    optional = Check("preview", 1, "success")
    assert get_state(optional) is CheckState.MISSING
    assert get_state(optional, Check("gate", 2, "skipped")) is CheckState.INCONCLUSIVE


def test_an_unreported_check_counts_as_running_while_anything_runs():
    assert get_state(Check("test", 1, None)) is CheckState.RUNNING
    assert get_state(runs=[WorkflowRun(1, 1, "ci", None)]) is CheckState.RUNNING


def test_a_hanging_optional_check_does_not_hide_that_the_required_one_finished():
    runs = [WorkflowRun(1, 1, "ci", "skipped"), WorkflowRun(2, 2, "preview", None)]
    checks = Check("gate", 1, "skipped", suite_id=1), Check("preview", 2, None, suite_id=2)
    assert get_state(*checks, runs=runs) is CheckState.INCONCLUSIVE


def test_a_skipped_duplicate_that_started_later_does_not_hide_the_real_run():
    duplicate = Check("gate", 2, "skipped", 11, 11)
    assert get_state(Check("gate", 1, None, 10), duplicate) is CheckState.RUNNING
    assert get_state(Check("gate", 1, "success", 10, 99), duplicate) is CheckState.PASSED


def test_a_check_run_and_a_status_of_one_name_must_both_pass():
    status = Check("gate", 1, "failure", is_status=True)
    assert get_state(status, Check("gate", 2, "success", ended_at=9)) is CheckState.FAILED


@pytest.mark.parametrize(
    ("conclusion", "difference", "expected"),
    [
        ("failure", {}, CheckState.PASSED),
        ("failure", {"workflow": "other"}, CheckState.FAILED),
        ("failure", {"event": "other"}, CheckState.FAILED),
        ("skipped", {"workflow": "other"}, CheckState.INCONCLUSIVE),
        ("skipped", {"event": "other"}, CheckState.PASSED),
    ],
)
def test_a_later_pass_supersedes_only_its_own_job(conclusion, difference, expected):
    earlier = Check("gate", 1, conclusion, 1, 2, **difference)
    assert get_state(earlier, Check("gate", 2, "success", 3, 4)) is expected


@pytest.mark.parametrize("is_status", [False, True])
def test_only_the_pinned_apps_check_counts(is_status):
    check, required = Check("gate", 1, "success", is_status=is_status), [RequiredCheck("gate", 1)]
    assert get_state(check, required=required) is CheckState.MISSING
    assert get_state(replace(check, app_id=2), required=required) is CheckState.MISSING
    assert get_state(replace(check, app_id=1), required=required) is CheckState.PASSED


def test_every_check_that_a_pattern_matches_must_pass():
    checks = Check("ci / a", 1, "success"), Check("ci / b", 2, "failure")
    pattern = RequiredCheck("ci / *", is_pattern=True)
    assert get_state(*checks, required=[pattern]) is CheckState.FAILED
    assert get_state(*checks, required=[RequiredCheck("ci / *")]) is CheckState.MISSING


@pytest.mark.parametrize("conclusion", ["success", "failure", "skipped"])
def test_a_result_does_not_count_while_a_newer_run_has_yet_to_reach_the_job(conclusion):
    check = Check("gate", 1, conclusion, 5, 9, suite_id=1)
    runs = [WorkflowRun(1, 1, "ci", conclusion), WorkflowRun(2, 2, "ci", None, 20)]
    assert get_state(check, runs=runs) is CheckState.RUNNING
    assert get_state(check, runs=[WorkflowRun(1, 1, "ci", None, 20)]) is CheckState.RUNNING


def test_a_result_counts_while_the_rest_of_its_own_run_continues():
    check = Check("gate", 1, "success", 5, 9, suite_id=1)
    assert get_state(check, runs=[WorkflowRun(1, 1, "ci", None, 1)]) is CheckState.PASSED


class TestFanInJob:
    fan_in = Check("gate", 3, "failure", 21, 22, suite_id=1)
    skipped = replace(fan_in, conclusion="skipped")
    cancelled = Check("test (a)", 1, "cancelled", 1, 20, suite_id=1)
    failed = Check("test (b)", 2, "failure", 1, 15, suite_id=1)

    def test_is_inconclusive_if_its_dependencies_were_cancelled(self):
        assert get_state(self.fan_in, self.cancelled) is CheckState.INCONCLUSIVE

    def test_fails_if_a_failure_cancelled_the_rest_of_the_matrix(self):
        assert get_state(self.fan_in, self.cancelled, self.failed) is CheckState.FAILED
        required = [RequiredCheck("test (b)")]
        assert get_state(self.cancelled, self.failed, required=required) is CheckState.FAILED

    def test_fails_despite_a_cancellation_in_another_run(self):
        assert get_state(self.fan_in, replace(self.cancelled, suite_id=2)) is CheckState.FAILED

    def test_fails_despite_a_cancellation_in_an_earlier_attempt(self):
        retry = Check("test (a)", 4, "failure", 30, 40, suite_id=1)
        fan_in = replace(self.fan_in, id=5, started_at=41, ended_at=42)
        assert get_state(self.fan_in, self.cancelled, retry, fan_in) is CheckState.FAILED

    def test_is_inconclusive_despite_a_failure_in_an_earlier_attempt(self):
        retry = Check("test (b)", 4, "cancelled", 30, 40, suite_id=1)
        fan_in = replace(self.fan_in, id=5, started_at=41, ended_at=42)
        assert get_state(self.failed, self.fan_in, retry, fan_in) is CheckState.INCONCLUSIVE

    def test_fails_and_names_the_dependency_whose_failure_skipped_it(self):
        summary = evaluate_checks(CheckReport({self.skipped, self.failed}), GATE)
        assert (summary.verdict, summary.checks[0].failed_job) == (Verdict.FAILED, self.failed)
        assert "test (b)" in summary.reason

    def test_is_inconclusive_if_it_was_skipped_before_another_job_failed(self):
        failed_later = replace(self.failed, ended_at=99)
        assert get_state(self.skipped, failed_later) is CheckState.INCONCLUSIVE

    def test_was_skipped_by_its_condition_only_if_nothing_was_cancelled(self):
        assert find_skipped_checks(CheckReport({self.skipped}), GATE) == ["gate"]
        assert find_skipped_checks(CheckReport({self.skipped, self.cancelled}), GATE) == []


names = st.sampled_from("abc")
times = st.integers(0, 3)
suite_ids = st.none() | st.integers(1, 3)
checks = st.builds(
    Check,
    name=names,
    id=st.integers(1, 40),
    conclusion=st.sampled_from([*PASSING * 3, *FAILING, "skipped", "cancelled", "novel", None]),
    started_at=times,
    ended_at=times,
    is_status=st.booleans(),
    suite_id=suite_ids,
    url=st.none() | names,
)
check_lists = st.lists(checks, max_size=10, unique_by=lambda check: (check.is_status, check.id))
runs = st.builds(WorkflowRun, times, suite_ids, names, st.none() | st.just("success"), times)
run_lists = st.lists(runs, max_size=3)
requirements = st.lists(st.builds(RequiredCheck, names), min_size=1, max_size=3)


@given(check_lists, run_lists, requirements, st.data())
def test_the_summary_is_independent_of_order(checks, runs, required, data):
    shuffled = [data.draw(st.permutations(items)) for items in (checks, runs, required)]
    # The forges pass sets. Lists make the order really differ.
    expected = evaluate_checks(CheckReport(checks, runs), required)
    assert evaluate_checks(CheckReport(*shuffled[:2]), shuffled[2]) == expected


@given(check_lists, run_lists, requirements)
def test_a_verdict_rests_on_the_latest_checks(checks, runs, required):
    def has_latest(name, conclusions):
        named = [check for check in checks if check.name == name]
        return any(
            check.conclusion in conclusions
            and all(
                other.conclusion and other.ended_at <= check.ended_at
                for other in named
                if other.is_status == check.is_status
            )
            for check in named
        )

    verdict = evaluate_checks(CheckReport(checks, runs), required).verdict
    if verdict is Verdict.PASSED:
        assert all(has_latest(each.name, PASSING) for each in required)
    if verdict is Verdict.FAILED:
        assert any(has_latest(each.name, [*FAILING, "skipped"]) for each in required)
        assert any(check.conclusion in FAILING for check in checks)


@given(check_lists, requirements, checks)
def test_an_optional_check_of_another_run_never_changes_the_verdict(checks, required, extra):
    optional = replace(extra, name="optional", id=99, suite_id=99)
    expected = evaluate_checks(CheckReport(checks), required).verdict
    assert evaluate_checks(CheckReport([*checks, optional]), required).verdict == expected


@given(check_lists, requirements)
def test_a_newer_pass_of_every_required_check_passes(checks, required):
    passes = [
        Check(each.name, 99, "success", ended_at=99, is_status=is_status)
        for each in required
        for is_status in (False, True)
    ]
    finished = [check for check in checks if check.conclusion]
    assert evaluate_checks(CheckReport([*finished, *passes]), required).verdict is Verdict.PASSED
