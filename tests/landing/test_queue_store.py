"""The store's decisions between a client and the driver, in process."""

import time

import pytest

from batten_invoke.landing.queue_store import PendingPush
from tests.landing.driver_fixture import DriverFixture


@pytest.fixture
def driver(sandbox):
    fixture = DriverFixture(sandbox)
    fixture.submit_branch("a")
    return fixture


def create_push(driver):
    """Return the push that would land the only queued submission."""
    (submission,) = driver.store.list_submissions()
    outcome = submission.create_outcome("landed", "", code="landed")
    return PendingPush(driver.repo.get_sha("main"), submission.head, (outcome,))


@pytest.mark.parametrize("is_offered", [False, True], ids=["granted", "requested"])
def test_a_withdrawal_stops_the_push(driver, is_offered):
    store, push = driver.store, create_push(driver)
    if is_offered:
        store.mark_offered(store.list_submissions())
    submission = store.request_withdrawal("a")

    assert store.is_queued(submission.id) == is_offered
    assert not store.begin_push(push)
    assert store.get_pending_push() is None


@pytest.mark.parametrize("has_landed", [False, True])
def test_a_withdrawal_during_the_push_waits_for_its_result(driver, has_landed):
    store, push = driver.store, create_push(driver)
    assert store.begin_push(push)
    submission = store.request_withdrawal("a")
    store.grant_withdrawals()
    assert store.get_outcome(submission.id) is None

    store.record_outcomes(push.outcomes if has_landed else ())
    store.clear_pending_push()
    store.grant_withdrawals()
    assert store.get_outcome(submission.id).kind == ("landed" if has_landed else "withdrawn")


def test_a_child_is_refused_with_its_blamed_parent(driver):
    driver.submit_branch("child", start="a")
    parent, child = driver.store.list_submissions()
    driver.store.record_outcomes([parent.create_outcome("blamed", "")])

    assert not driver.store.is_queued(child.id)
    assert driver.store.get_outcome(child.id).code == "parent-not-landed"


def test_a_new_id_sorts_last_after_the_clock_is_set_back(driver, monkeypatch):
    (submission,) = driver.store.list_submissions()
    monkeypatch.setattr(time, "time_ns", lambda: 1)
    assert driver.store.generate_id("b") > submission.id
