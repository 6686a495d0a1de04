import time
import uuid
from contextlib import ExitStack, closing
from threading import Event

import pytest

from batten_invoke.errors import UnavailableError
from batten_invoke.forge.transport import ApiClient, ForgeAddress, RequestRejectedError
from tests.forge.http_server import Response, serve_http

SECONDARY_LIMIT = {"errors": [{"message": "You have exceeded a secondary rate limit."}]}


@pytest.fixture
def create_client():
    """Returns a client whose server gives `responses` in order, and the server's requests."""
    with ExitStack() as stack:

        def start_server(*responses, retry_timeout=0, stop=None):
            requests, remaining = [], list(responses)
            url = stack.enter_context(serve_http(lambda r: requests.append(r) or remaining.pop(0)))
            # The token is unique, because a rate limit outlives the test that reached it.
            address = ForgeAddress(url, "acme", "widgets", f"secret-{uuid.uuid4()}", "Log in.")
            client = ApiClient(address, stop or Event(), retry_timeout, ("limit", 2))
            return stack.enter_context(closing(client)), requests

        yield start_server


def test_an_unchanged_response_comes_from_the_cache(create_client):
    api, requests = create_client(Response(200, [1], {"ETag": '"v1"'}), Response(304))

    assert api.get_object(list[int], "/x") == api.get_object(list[int], "/x") == [1]
    assert requests[1].headers["if-none-match"] == '"v1"'


@pytest.mark.parametrize(
    "headers", [{"Link": '<http://elsewhere.invalid/>; rel="next"'}, {"X-Total-Count": 2}]
)
def test_later_pages_are_requested_by_number(create_client, headers):
    api, requests = create_client(Response(200, [1], headers), Response(200, [2]))

    assert list(api.list_items(int, "/x")) == [1, 2]
    assert requests[1].query == {"page": "2", "limit": "2"}


def test_a_page_added_after_a_cached_full_page_is_listed(create_client):
    first_page = Response(200, [1, 2], {"ETag": '"v1"'})
    api, _ = create_client(first_page, Response(200, []), Response(304), Response(200, [3]))

    assert list(api.list_items(int, "/x")) == [1, 2]
    assert list(api.list_items(int, "/x")) == [1, 2, 3]


@pytest.mark.slow
def test_an_endless_list_is_an_error_and_not_a_partial_result(create_client):
    api, _ = create_client(*[Response(200, [1], {"X-Total-Count": 10**6})] * 100)

    with pytest.raises(UnavailableError) as error:
        list(api.list_items(int, "/x"))
    assert error.value.code == "too-many-pages"


@pytest.mark.parametrize(("status", "body"), [(429, {}), (200, SECONDARY_LIMIT)])
def test_a_request_is_retried_after_a_short_rate_limit(create_client, status, body):
    limit = Response(status, body, {"Retry-After": 1, "X-RateLimit-Remaining": 4000})
    api, _ = create_client(limit, Response(200, 7), retry_timeout=30)
    started_at = time.monotonic()

    assert api.post_query(int, "/graphql", {}) == 7
    assert time.monotonic() - started_at >= 1


@pytest.mark.parametrize(
    ("response", "duration"),
    [
        (Response(403, {}, {"Retry-After": 600}), "10m00s|9m5"),
        (Response(403, {}, {"X-RateLimit-Remaining": 0, "X-RateLimit-Reset": 2**33}), r"\d+d"),
        (Response(403, {"message": "You have exceeded a secondary rate limit"}), r"1m00s|5\ds"),
        (Response(429), r"1m00s|5\ds"),
        (Response(200, {"errors": [{"type": "RATE_LIMITED"}]}, {"X-RateLimit-Remaining": 0}), ""),
        (Response(200, SECONDARY_LIMIT, {"X-RateLimit-Remaining": 4000}), r"1m00s|5\ds"),
    ],
)
def test_no_request_is_sent_during_a_long_rate_limit(create_client, response, duration):
    api, requests = create_client(response, retry_timeout=5)

    for _ in range(2):
        with pytest.raises(UnavailableError, match=f"another ({duration})") as error:
            api.send_request("POST", "/graphql")
    assert (error.value.code, len(requests)) == ("rate-limited", 1)


@pytest.mark.parametrize(("was_applied", "expected_count"), [(True, 1), (False, 2)])
def test_a_post_is_repeated_only_if_it_was_not_applied(create_client, was_applied, expected_count):
    api, requests = create_client(Response(502), Response(201), retry_timeout=30)

    api.send_request("POST", "/x", {}, lambda: was_applied)

    assert len(requests) == expected_count


def test_stop_ends_the_retries(create_client):
    stop = Event()
    stop.set()
    api, _ = create_client(Response(503), retry_timeout=3600, stop=stop)

    with pytest.raises(UnavailableError, match="503"):
        api.get_object(int, "/x")


def test_a_rejection_gives_the_remediation_and_never_the_token(create_client):
    response = Response(401, {})
    api, _ = create_client(response)
    response.body = {"message": f"no such token: {api.address.token}"}

    expected = r"401 to GET .*/repos/acme/widgets/x: .*\*\*\*\. Log in\.$"
    with pytest.raises(RequestRejectedError, match=expected):
        api.get_object(int, "/x")


def test_the_token_is_not_sent_on_a_redirect_to_another_origin(create_client):
    other, other_requests = create_client(Response(200, 7), Response(200, b"long log"))
    api, requests = create_client(*[Response(302, {}, {"Location": other.address.api_url})] * 2)

    assert api.get_object(int, "/x") == 7
    assert api.read_tail("/log", 3) == "log"
    assert all("authorization" in request.headers for request in requests)
    assert not any("authorization" in request.headers for request in other_requests)


@pytest.mark.parametrize("body", [b"<html>Sign in</html>", b"", b"\xff", {"other": 1}, [None]])
def test_a_response_of_the_wrong_type_is_an_error(create_client, body):
    api, _ = create_client(Response(200, body))

    with pytest.raises(UnavailableError) as error:
        list(api.list_items(int, "/x"))
    assert error.value.code == "invalid-response"
