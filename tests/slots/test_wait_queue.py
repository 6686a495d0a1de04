import json

from hypothesis import given
from hypothesis import strategies as st

from batten_invoke.slots.wait_queue import (
    WAITING_GATE,
    WAITING_RUN,
    WaiterMetadata,
    decode_metadata,
    encode_metadata,
    sort_waiters,
)


@given(st.lists(st.sampled_from([WAITING_GATE, WAITING_RUN])), st.booleans())
def test_removing_the_first_waiter_preserves_the_order_of_the_others(states, gate_was_last):
    names = [f"{index:04}{state}" for index, state in enumerate(states)]
    order = sort_waiters(reversed(names), gate_was_last)
    for state in (WAITING_GATE, WAITING_RUN):
        assert [n for n in order if n.endswith(state)] == [n for n in names if n.endswith(state)]
    if order:
        assert sort_waiters(order[1:], order[0].endswith(WAITING_GATE)) == order[1:]


def test_metadata_keeps_its_stored_field_names():
    record = {"format": 1, "label": "pytest", "worktree": "/src", "pid": 7, "since": 1.5}
    record |= {"slot": "0+", "clone": "key", "backer": "entry"}
    metadata = decode_metadata(json.dumps(record).encode())
    assert metadata == WaiterMetadata("pytest", "/src", 7, 1.5, "0+", "key", "entry")
    assert json.loads(encode_metadata(metadata)).items() >= record.items()
