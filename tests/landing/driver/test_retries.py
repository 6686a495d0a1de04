from batten_invoke.config import Config
from batten_invoke.errors import UnavailableError
from batten_invoke.landing.driver.retries import RetryPolicy


def test_an_outage_is_timed_from_the_last_finished_run():
    retries, error, policy = RetryPolicy(), UnavailableError("unreachable"), Config()
    ttl = policy.lock.ttl
    assert retries.record_failure(error, "sha", 0, policy, now=0)
    assert retries.record_failure(error, "sha", 1, policy, now=2 * ttl)
    assert retries.record_failure(error, "sha", 1, policy, now=3 * ttl) is None
