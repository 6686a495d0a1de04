import pytest

from tests.lease.lease_fixture import Host


@pytest.fixture
def host(sandbox):
    return Host(sandbox.create_project())
