"""The soak, in its short form. docs/testing.md has the long one."""

import pytest

from tests.faults import soak

SEED = 9  # With it, the four runs together try every scenario and every kind of fault.


@pytest.mark.slow
@pytest.mark.parametrize("index", [0, 1, 4, 5], ids=lambda index: str(soak.CONFIGURATIONS[index]))
def test_the_promises_hold_while_everything_fails(sandbox, index):
    configuration = soak.CONFIGURATIONS[index]
    violations, counts = soak.run_soak(sandbox, configuration, 16, faults=10, seed=SEED + index)
    assert violations == []
    assert sum(counts[name] for name in counts if name.startswith("fault ")) == 10
    assert counts["moves of trunk"] > 0
