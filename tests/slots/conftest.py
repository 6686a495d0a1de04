import pytest

from tests.slots.slot_fixture import DELEGATE_SCRIPT, GATE_SCRIPT, SlotFixture


@pytest.fixture
def runs(sandbox):
    return SlotFixture(sandbox)


@pytest.fixture
def repo(sandbox):
    """A clone with one slot."""
    files = {"gate.py": GATE_SCRIPT, "delegate.py": DELEGATE_SCRIPT}
    return sandbox.create_project(files, remote=False, queue={"cap": 1})
