"""Changes to different steps, with two slots."""

from batten_invoke.gate.runner import RunResult
from batten_invoke.planner.model import Change
from tests.planner.checked_driver import FAILED, PASSED, FakeGate, simulate_queue

STEP_SECONDS = {"s": 20, "f": 1, "g": 1}


class CachingGate(FakeGate):
    """A change's id starts with the steps that it affects. One that ends with "!" fails them."""

    def __post_init__(self):
        self.pass_times = {(step, frozenset()): 0 for step in STEP_SECONDS}

    def __call__(self, tree, test_ids, now):
        seconds, cached_steps = 0.1, ()
        for step, step_seconds in STEP_SECONDS.items():
            inputs = frozenset(id for id in tree if step in id)
            if self.pass_times.get((step, inputs), now + 1) <= now:
                cached_steps += (step,)
                continue
            seconds += step_seconds
            if any(id.endswith("!") for id in inputs):
                return RunResult(FAILED, seconds=seconds, cached_steps=cached_steps)
            self.pass_times[step, inputs] = now + seconds
        return RunResult(PASSED, seconds=seconds, cached_steps=cached_steps)


def simulate_arrivals(arrival_times, parallel=2):
    changes = [
        Change(id, time, steps=frozenset(id).intersection(STEP_SECONDS))
        for id, time in arrival_times.items()
    ]
    return simulate_queue(changes, CachingGate(), parallel=parallel, gate_seconds=22)


def test_fast_change_lands_without_waiting_for_a_slow_run_or_repeating_it():
    for arrival_time in 0, 10:
        driver = simulate_arrivals({"s1": 0, "f1": arrival_time})
        assert driver.outcomes["f1"].time < arrival_time + 2 and driver.outcomes["s1"].time < 21
        assert not any(run.is_cancelled for run in driver.runs)


def test_one_slot_keeps_one_batch():
    assert len(simulate_arrivals({"s1": 0, "f1": 0}, parallel=1).runs) == 1


def test_change_to_both_steps_joins_their_groups():
    assert len(simulate_arrivals({"s1": 0, "f1": 0, "sf1": 0}).runs) == 1


def test_speculative_run_gives_its_slot_to_a_group_that_has_none():
    driver = simulate_arrivals({"s1": 0, "s2": 7, "f1": 10})
    assert driver.outcomes["f1"].time < 12 and driver.outcomes["s1"].time < 21


def test_more_groups_than_slots_take_turns():
    driver = simulate_arrivals({"s1": 0, "f1": 0, "g1": 0, "readme": 0})
    assert driver.trunk[-1] == "s1" and driver.now < 21


def test_frequent_fast_landings_starve_neither_a_slow_landing_nor_a_slow_blame():
    arrival_times = {f"f{index}": 2 * index for index in range(100)}
    outcomes = simulate_arrivals({"s1": 0, "s2!": 10, **arrival_times}).outcomes
    assert outcomes["s1"].kind == "landed" and outcomes["s1"].time < 22
    assert outcomes["s2!"].kind == "blamed" and outcomes["s2!"].time < 70
    assert max(outcomes[id].time - time for id, time in arrival_times.items()) < 3
