"""Properties of the planner. CheckedDriver also checks the invariants of every plan."""

from collections import Counter

from hypothesis import given
from hypothesis import strategies as st

from batten_invoke.gate.runner import RunResult
from batten_invoke.planner.batching import sort_queue
from batten_invoke.planner.model import Change
from tests.planner.checked_driver import (
    FAILED,
    NO_VERDICT,
    TIMEOUT,
    CheckedDriver,
    FakeGate,
    simulate_queue,
)

IDS = "abcdefghij"
change_ids = st.sampled_from(IDS)
gate_test_ids = st.sampled_from("TUVW")
related_files = st.sampled_from([*"TUVW", "flaky"])
mostly_false = st.sampled_from([False] * 5 + [True])
report_modes = st.sampled_from(["all", "first", "none"])
jitters = st.sampled_from([0, 1])


def generate_subsets(elements, max_size, min_size=0):
    return st.lists(elements, min_size=min_size, max_size=max_size, unique=True).map("".join)


def generate_causes(max_size, min_size=1):
    """Return a strategy for `FakeGate.causes`, with `min_size` to `max_size` changes per cause."""
    causes = generate_subsets(change_ids, max_size, min_size)
    return st.dictionaries(gate_test_ids, st.lists(causes, min_size=1, max_size=3))


@st.composite
def generate_queues(draw, allow_stacks=True):
    changes, now, has_steps = [], 0, draw(st.booleans())
    for id in IDS[: draw(st.integers(1, len(IDS)))]:
        now += draw(st.sampled_from([0, 0, 0, 0.3, 4, 25]))
        is_stacked = allow_stacks and changes and draw(mostly_false)
        parent_id = draw(st.sampled_from(changes)).id if is_stacked else None
        priority, changes_policy = draw(mostly_false), draw(mostly_false)
        steps = None
        if has_steps and not changes_policy:
            steps = frozenset(draw(generate_subsets(st.sampled_from("xyz"), 2)))
        related_tests = draw(st.dictionaries(related_files, st.sampled_from([0.6, 1]), max_size=2))
        changes.append(Change(id, now, parent_id, priority, changes_policy, steps, related_tests))
    return changes


def generate_settings(retries=(1, 0, 2)):
    return st.fixed_dictionaries(
        {
            "batch": st.sampled_from([256, 1, 3]),
            "parallel": st.sampled_from([1, 2, 4]),
            "timeout": st.sampled_from([TIMEOUT, None]),
            "gate_seconds": st.sampled_from([10, 100, None]),
            "test_seconds": st.just(dict.fromkeys([*"TUVW", "flaky"], 0.1)),
            "retries": st.sampled_from(retries),
            "lookahead_seconds": st.sampled_from([0, 1]),
            "gate_names_failures": st.sampled_from([None, True, False]),
            "recent_blames": st.sampled_from([(), (True, False) * 9]),
        }
    )


outages = st.builds(
    lambda start, seconds: (start, start + seconds),
    st.integers(0, 90),
    st.sampled_from([5, 15, 40, 1e9]),
)
BROKEN_PROBE_RESULTS = [
    RunResult(FAILED, seconds=1),
    RunResult(NO_VERDICT, seconds=1),
    RunResult(FAILED, failures=("unselected",), seconds=1),
]
UNRELIABLE_PROBES = {
    "reports": report_modes,
    "jitter": jitters,
    "report_position": st.sampled_from([None, 0.1, 0.9]),
    "tolerated": generate_subsets(gate_test_ids, 1),
    "slow_ids": generate_subsets(st.sampled_from(IDS + "*"), 2),
    "fails_only_in_full_runs": generate_subsets(gate_test_ids, 2),
    "fails_only_in_probes": generate_subsets(gate_test_ids, 1),
    "probe_result": st.sampled_from([None] * 3 + BROKEN_PROBE_RESULTS),
}
arbitrary_gates = st.builds(
    FakeGate,
    generate_causes(2, min_size=0),
    added_tests=st.dictionaries(st.just("flaky"), change_ids),
    fixes=st.dictionaries(gate_test_ids, change_ids),
    no_verdict_ids=generate_subsets(change_ids, 1),
    timeout_ids=generate_subsets(change_ids, 1),
    outage=st.just((0, 0)) | outages,
    outage_verdict=st.sampled_from([FAILED, NO_VERDICT]),
    flake_rate=st.sampled_from([0, 0.1, 0.5]),
    **UNRELIABLE_PROBES,
)
external_events = st.lists(
    st.tuples(st.sampled_from(["none", "none", "withdraw", "defer", "push"]), change_ids)
)


@given(generate_queues(), arbitrary_gates, generate_settings(), external_events)
def test_invariants_hold_and_the_queue_drains_under_any_fault(changes, gate, settings, events):
    driver = CheckedDriver(changes, gate, **settings)
    for event, id in events:
        if not driver.is_finished:
            driver.process_next_event()
        if event == "withdraw":
            driver.withdraw_change(id)
        elif event == "defer":
            driver.defer_change(id)
        elif event == "push":
            driver.push_external_commit()
    assert driver.run_to_completion().outcomes.keys() == driver.changes.keys()


@given(
    generate_queues(allow_stacks=False),
    st.builds(
        FakeGate,
        generate_causes(1),
        no_verdict_ids=generate_subsets(change_ids, 2),
        timeout_ids=generate_subsets(change_ids, 1),
        **UNRELIABLE_PROBES,
    ),
    generate_settings(),
)
def test_each_change_gets_the_outcome_that_it_would_get_alone(changes, gate, settings):
    def get_expected_kind(id):
        if id in gate.no_verdict_ids:
            return "no-verdict"
        return "blamed" if id in gate.timeout_ids or gate.find_failures({id}) else "landed"

    outcomes = simulate_queue(changes, gate, **settings).outcomes
    expected = {change.id: get_expected_kind(change.id) for change in changes}
    assert {id: outcome.kind for id, outcome in outcomes.items()} == expected


@given(
    generate_queues(),
    st.builds(FakeGate, generate_causes(3), **UNRELIABLE_PROBES),
    generate_settings(),
)
def test_change_is_blamed_only_if_it_fails_on_its_base(changes, gate, settings):
    driver = simulate_queue(changes, gate, **settings)
    assert not driver.get_ids("no-verdict")
    for id in driver.get_ids("blamed"):
        assert gate.find_failures(set(driver.outcomes[id].run.tree))


@given(
    generate_queues(),
    st.builds(
        FakeGate,
        generate_causes(1),
        reports=st.sampled_from(["all", "none"]),
        outage=outages,
        jitter=jitters,
        report_position=UNRELIABLE_PROBES["report_position"],
        tolerated=UNRELIABLE_PROBES["tolerated"],
    ),
    generate_settings(retries=(1, 2)),
)
def test_outage_never_gets_a_good_change_blamed(changes, gate, settings):
    blamed_ids = simulate_queue(changes, gate, **settings).get_ids("blamed")
    assert all(gate.find_failures({id}) for id in blamed_ids)


@given(
    generate_queues(),
    st.builds(
        FakeGate, reports=report_modes, flaky_calls=st.tuples(st.integers(1, 6)), jitter=jitters
    ),
    generate_settings(retries=(1, 2)),
)
def test_every_change_lands_despite_one_flaky_run(changes, gate, settings):
    assert len(simulate_queue(changes, gate, **settings).get_ids("landed")) == len(changes)


@given(
    generate_queues(),
    st.builds(FakeGate, generate_causes(1), reports=report_modes, jitter=jitters),
    generate_settings(),
)
def test_deterministic_gate_never_tests_a_batch_twice(changes, gate, settings):
    runs = simulate_queue(changes, gate, **settings).list_finished_runs()
    batch_runs = (r for r in runs if len(r.spec.changes) > 1 and r.is_full)
    assert max(Counter(run.tree for run in batch_runs).values(), default=1) == 1


@given(generate_queues())
def test_sort_queue_is_a_permutation_with_parents_first(changes):
    ids = [change.id for change in sort_queue(tuple(changes))]
    assert sorted(ids) == [change.id for change in changes]
    assert all(ids.index(c.parent) < ids.index(c.id) for c in changes if c.parent)
