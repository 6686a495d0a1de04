import pytest

from tests.checkouts.checkout_fixture import CheckoutFixture


@pytest.fixture
def host(sandbox):
    return CheckoutFixture(sandbox.create_project(land={"gate": "true"}))
