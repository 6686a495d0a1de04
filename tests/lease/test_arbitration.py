from hypothesis import assume, given
from hypothesis import strategies as st

from batten_invoke.config import LockConfig
from batten_invoke.lease.arbitration import (
    MAX_GRACE_PERIODS,
    MAX_HANDOVER_SECONDS,
    MAX_QUEUE_LENGTH,
    POLL_JITTER,
    Ticket,
    compute_poll_interval,
    extend_expiry,
    find_anomalies,
    get_grace_period,
    get_next_number,
    get_renewal_interval,
    get_served_ticket,
    has_margin,
    may_acquire,
    sort_pending_tickets,
)
from batten_invoke.lease.wire_format import LeaseRecord, MalformedLease

NOW = 2_000_000_000
timings = st.builds(
    lambda heartbeat, ratio: LockConfig(heartbeat * ratio, heartbeat),
    st.integers(1, 100),
    st.integers(2, 8),
)
clock_skews = st.integers(-(10**8), 10**8) | st.integers(-900, 900)
records = st.builds(LeaseRecord, st.just("other"), clock_skews.map(NOW.__add__), st.just("a/b"))
unreleased_leases = records | st.just(MalformedLease("it is empty"))
leases = unreleased_leases | st.sampled_from([None, LeaseRecord("other", 0)])
durations = st.floats(0, 2000)
waiter_counts = st.integers(0, 300)
tickets = st.builds(Ticket, st.integers(1, 9), st.sampled_from("abcd"), st.sampled_from("xy"))


@given(unreleased_leases, timings, st.floats(0, 1.3), waiter_counts)
def test_a_renewing_holder_is_never_displaced_under_any_clock_skew(lease, timing, factor, ahead):
    assert not may_acquire(lease, NOW, get_renewal_interval(timing) * factor, ahead, timing)


@given(records, timings, durations)
def test_an_unexpired_lease_is_available_after_a_ttl_unchanged(lease, timing, unchanged):
    assume(lease.expires > NOW)
    assert may_acquire(lease, NOW, unchanged, 0, timing) == (unchanged >= timing.ttl)


@given(records, timings, durations)
def test_an_expired_lease_is_available_after_a_heartbeat_unchanged(lease, timing, unchanged):
    assume(lease.expires <= NOW)
    assert may_acquire(lease, NOW, unchanged, 0, timing) == (unchanged >= timing.heartbeat)


@given(leases, timings, waiter_counts)
def test_the_wait_for_an_unchanged_lease_is_bounded(lease, timing, ahead):
    max_wait = timing.ttl + MAX_GRACE_PERIODS * get_grace_period(timing)
    assert may_acquire(lease, NOW, max_wait, ahead, timing)


@given(leases, timings, durations, waiter_counts)
def test_the_first_waiter_may_acquire_a_grace_period_earlier(lease, timing, unchanged, ahead):
    assume(may_acquire(lease, NOW, unchanged, ahead + 1, timing))
    grace_period = get_grace_period(timing)
    assert may_acquire(lease, NOW - grace_period, unchanged - grace_period, 0, timing)


@given(timings, st.floats(0, 10**10))
def test_a_renewed_lease_has_a_margin_and_no_anomalies(timing, now):
    lease = extend_expiry(LeaseRecord("host", 0, "a/b"), now, timing)
    assert has_margin(lease, now, timing)
    assert not has_margin(lease, lease.expires - timing.heartbeat / 2, timing)
    assert find_anomalies(lease, now, timing) == []


@given(st.sets(tickets), tickets, st.randoms())
def test_the_queue_order_is_deterministic_and_a_new_ticket_is_last(published, served, random):
    queue = sort_pending_tickets(published, served)
    assert sort_pending_tickets(random.sample(sorted(published), len(published)), served) == queue
    ticket = Ticket(get_next_number(queue, served), "a", "x")
    assert sort_pending_tickets([*published, ticket], served) == [*queue, ticket]


@given(st.sets(tickets, min_size=1), st.data())
def test_serving_a_ticket_voids_exactly_it_and_the_earlier_ones(published, data):
    queue = sort_pending_tickets(published, Ticket(0))
    index = data.draw(st.integers(0, len(queue) - 1))
    served = get_served_ticket(LeaseRecord("host", NOW, served_ticket=str(queue[index])))
    assert sort_pending_tickets(published, served) == queue[index + 1 :]


@given(st.text() | st.integers().map("{} a x".format), st.integers())
def test_no_value_from_the_remote_prevents_joining_the_queue(served_text, number):
    served = get_served_ticket(LeaseRecord("other", NOW, served_ticket=served_text))
    assume(number != served.number + MAX_QUEUE_LENGTH)
    queue = sort_pending_tickets([Ticket(number, "z", "x")], served)
    ticket = Ticket(get_next_number(queue, served), "a", "x")
    assert sort_pending_tickets([ticket], served) == [ticket]


@given(timings, waiter_counts, durations, durations)
def test_a_waiter_polls_with_a_second_of_its_grace_period_to_spare(timing, ahead, term, held):
    max_interval = compute_poll_interval(ahead, term, held, timing) * (1 + POLL_JITTER)
    assert 0 <= max_interval < get_grace_period(timing) - 1


@given(timings, waiter_counts, durations, st.floats(0, 1))
def test_a_waiter_never_sleeps_past_its_expected_turn(timing, ahead, term, fraction):
    seconds_left = term * (1 - fraction) + ahead * term
    assert compute_poll_interval(ahead, term, term * fraction, timing) <= seconds_left + 1e-9


@given(durations, durations)
def test_the_next_waiter_notices_a_release_within_the_handover_bound(term, held):
    assert compute_poll_interval(0, term, held, LockConfig()) <= MAX_HANDOVER_SECONDS


def test_thirty_waiters_behind_three_second_terms_make_under_five_reads_a_second():
    assert sum(1 / compute_poll_interval(ahead, 3, 0, LockConfig()) for ahead in range(30)) < 5
