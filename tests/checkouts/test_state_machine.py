"""Properties of the teardown decisions, for any checkout and any sequence of events."""

import pytest
from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import replace

from batten_invoke.checkouts.state_machine import (
    Checkout,
    CheckoutKind,
    CheckoutState,
    CleanupAction,
    Teardown,
    apply_failure,
    choose_cleanup_action,
    is_reusable,
)
from batten_invoke.serialization import decode_record, encode_record

counts = st.integers(0, 6)
checkouts = st.builds(
    Checkout,
    name=st.text(),
    kind=st.sampled_from(CheckoutKind),
    scratch_directory=st.just("/scratch"),
    trunk=st.sampled_from(["main", "release/1.x"]),
    is_provisioned=st.booleans(),
    is_persistent=st.booleans(),
    teardown=st.builds(
        Teardown, st.tuples(st.text()), st.dictionaries(st.text(), st.text()), st.just(1.0)
    ),
    state=st.sampled_from(CheckoutState),
    failure_count=counts,
    gone_teardown_started=st.booleans(),
)
provisioned_checkouts = checkouts.map(
    lambda checkout: replace(checkout, is_provisioned=True, gone_teardown_started=False)
)


def choose_action(checkout, max_retries, directory_exists=True):
    return choose_cleanup_action(
        checkout, directory_exists=directory_exists, trunk="main", max_retries=max_retries
    )


def simulate_failing_pass(checkout, max_retries):
    action = choose_action(checkout, max_retries)
    if action is CleanupAction.TEAR_DOWN:
        return apply_failure(checkout, "exit status 1", now=0, max_retries=max_retries)
    return replace(checkout, state=CheckoutState.HELD) if action is CleanupAction.HOLD else checkout


@given(counts, st.integers(0, 12))
def test_a_failing_teardown_gets_one_attempt_plus_the_retries(max_retries, pass_count):
    checkout = Checkout("name", CheckoutKind.CANDIDATE, "/scratch", "main", is_provisioned=True)
    for _ in range(pass_count):
        checkout = simulate_failing_pass(checkout, max_retries)

    assert checkout.failure_count == min(pass_count, max_retries + 1)
    assert (checkout.state is CheckoutState.HELD) == (pass_count > max_retries)


@given(provisioned_checkouts, st.lists(counts))
@pytest.mark.slow
def test_a_cleanup_pass_never_makes_two_attempts_and_held_is_final(checkout, retry_limits):
    for max_retries in retry_limits:
        after = simulate_failing_pass(checkout, max_retries)
        attempt_count = after.failure_count - checkout.failure_count
        assert attempt_count in (0, 1)
        assert attempt_count == 0 or checkout.failure_count <= max_retries
        assert after == checkout or checkout.state is not CheckoutState.HELD
        checkout = after


@given(provisioned_checkouts, counts)
def test_a_failure_is_counted_and_never_ends_the_held_state(checkout, max_retries):
    after = apply_failure(checkout, "timed out", now=7, max_retries=max_retries)

    assert after.failure_count == checkout.failure_count + 1
    assert (after.failure, after.failed_at) == ("timed out", 7)
    assert (after.state is CheckoutState.HELD) == (
        checkout.state is CheckoutState.HELD or after.failure_count > max_retries
    )
    assert (after.teardown, after.ports) == (checkout.teardown, checkout.ports)


@given(provisioned_checkouts, counts, st.booleans())
def test_a_provisioned_checkout_is_gone_exactly_if_its_directory_is(checkout, max_retries, exists):
    action = choose_action(checkout, max_retries, exists)

    assert (action is CleanupAction.TEAR_DOWN_GONE) == (not exists)


@given(provisioned_checkouts, counts, st.booleans())
def test_an_unprovisioned_checkout_is_always_freed_and_never_reused(checkout, max_retries, exists):
    checkout = replace(checkout, is_provisioned=False)

    assert choose_action(checkout, max_retries, exists) is CleanupAction.TEAR_DOWN
    assert not is_reusable(checkout)


@given(checkouts, counts, st.booleans())
def test_a_checkout_stays_gone_once_that_teardown_has_started(checkout, max_retries, exists):
    checkout = replace(checkout, gone_teardown_started=True)

    assert choose_action(checkout, max_retries, exists) is CleanupAction.TEAR_DOWN_GONE


@given(provisioned_checkouts, counts)
def test_a_cleanup_pass_skips_worktrees_and_running_previews(checkout, max_retries):
    worktree = replace(checkout, kind=CheckoutKind.WORKTREE)
    preview = replace(
        checkout, kind=CheckoutKind.PREVIEW, is_persistent=True, state=CheckoutState.ACTIVE
    )

    assert choose_action(worktree, max_retries) is CleanupAction.SKIP
    assert choose_action(preview, max_retries) is CleanupAction.SKIP


@given(checkouts)
def test_worktrees_and_held_checkouts_are_not_reusable(checkout):
    assert not is_reusable(replace(checkout, kind=CheckoutKind.WORKTREE))
    assert not is_reusable(replace(checkout, state=CheckoutState.HELD))


@given(checkouts)
def test_a_record_survives_a_round_trip(checkout):
    assert decode_record(Checkout, encode_record(checkout).encode(), "record") == checkout


def test_a_record_without_the_failure_fields_has_no_failures():
    data = b'{"format": 1, "name": "n", "kind": "preview", "scratch": "/s"}'

    checkout = decode_record(Checkout, data, "record")

    assert (checkout.failure_count, checkout.failure) == (0, None)
    assert checkout.state is CheckoutState.ACTIVE
