"""HTTP requests to a forge's API: paginated, conditional, rate-limited and decoded into types."""

import re
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from threading import Event
from typing import Any, TypeVar
from urllib.parse import quote

import httpx
import msgspec

from batten_invoke.errors import Diagnostic, UnavailableError
from batten_invoke.messages import format_duration, redact_credentials

_MAX_PAGES = 100
_REQUEST_TIMEOUT = 20

ResponseT = TypeVar("ResponseT")

# By API URL and token: a rate limit applies to every connection of the process.
_rate_limit_deadlines: dict[tuple[str, str | None], float] = {}


@dataclass(frozen=True)
class ForgeAddress:
    api_url: str
    owner: str
    repository: str
    token: str | None = field(repr=False)
    token_remediation: str  # What to do if the token is missing or rejected.


class RequestRejectedError(UnavailableError):
    """The forge rejected a request with a client error, so an immediate retry cannot succeed."""

    code = "forge-rejected"

    def __init__(self, status_code: int, problem: str, remediation: str) -> None:
        super().__init__(f"{problem} {remediation}".rstrip())
        self.status_code = status_code
        self.diagnostic = Diagnostic(problem, remediation)


class _ErrorResponse(msgspec.Struct):
    message: str = ""


def quote_segment(text: str) -> str:
    """Return `text` escaped as one segment of a URL's path."""
    return quote(text, safe="", errors="surrogateescape")


def schedule_polls(stop: Event, timeout: float) -> Iterator[None]:
    """Yield at once, then at growing intervals, and last at `timeout`, until `stop` is set."""
    started_at = time.monotonic()
    while not stop.is_set():
        elapsed = time.monotonic() - started_at
        yield
        if elapsed >= timeout:
            return
        stop.wait(min(max(0.25, elapsed / 10), 10, timeout - elapsed))


class ApiClient:
    """A client for one repository. A `path` is relative to the repository's URL, or is a URL.

    A request is retried through an outage or a rate limit for `retry_timeout` seconds, or until
    `stop` is set. `page_size` is the forge's query parameter for that, and its maximum value.
    """

    def __init__(
        self,
        address: ForgeAddress,
        stop: Event,
        retry_timeout: float,
        page_size: tuple[str, int] = ("per_page", 100),
    ) -> None:
        self.address = address
        self._page_size_parameter, self._page_size = page_size
        self._stop = stop
        self._retry_timeout = retry_timeout
        self._etag_cache: dict[httpx.URL, httpx.Response] = {}
        headers = {"Accept": "application/json", "User-Agent": "batten-invoke"}
        if address.token:
            headers["Authorization"] = f"Bearer {address.token}"
        # A renamed repository redirects. httpx drops the token on a redirect to another origin.
        try:
            self._client = httpx.Client(
                base_url=address.api_url,
                headers=headers,
                follow_redirects=True,
                timeout=_REQUEST_TIMEOUT,
            )
        except (ImportError, ValueError, OSError, httpx.InvalidURL) as error:
            raise UnavailableError(
                redact_credentials(f"Cannot connect to {address.api_url}: {error}\n")
                + "Check checks.api, and any proxy or certificate variable that is set."
            ) from None

    def close(self) -> None:
        self._client.close()

    def get_object(self, response_type: type[ResponseT], path: str) -> ResponseT:
        return _decode_response(response_type, self._get_response(path, {}))

    def get_if_permitted(self, response_type: type[ResponseT], path: str) -> ResponseT | None:
        with _suppress_denial():
            return self.get_object(response_type, path)
        return None

    def list_if_permitted(
        self, item_type: type[ResponseT], path: str, key: str | None = None, **query: str
    ) -> list[ResponseT]:
        with _suppress_denial():
            return list(self.list_items(item_type, path, key, **query))
        return []

    def list_items(
        self, item_type: type[ResponseT], path: str, key: str | None = None, **query: str
    ) -> Iterator[ResponseT]:
        """Yield every item of a paginated list, which is the response or its field `key`.

        Pages are requested by number, because the URLs in a `Link` header could lead anywhere.
        """
        list_type: Any = list[item_type] | None  # type: ignore[valid-type]
        page_type: Any = msgspec.defstruct("Page", [(key, list_type)]) if key else list_type
        query[self._page_size_parameter] = str(self._page_size)
        item_count = 0
        for page_number in range(1, _MAX_PAGES + 1):
            response = self._get_response(path, {**query, "page": str(page_number)})
            page = _decode_response(page_type, response)
            items = (getattr(page, key) if key else page) or []
            yield from items
            item_count += len(items)
            # A full page may come from the cache, with headers that predate the next page.
            is_full = len(items) == self._page_size
            total_count = _get_integer_header(response, "x-total-count")
            if not (items and (is_full or "next" in response.links or item_count < total_count)):
                return
        raise UnavailableError(
            f"The list at {self._build_url(path)} has over {_MAX_PAGES} pages.",
            code="too-many-pages",
        )

    def read_tail(self, path: str, byte_count: int) -> str:
        """Return the last `byte_count` bytes of the text at `path`, or "" if it is unavailable."""
        tail = b""
        with suppress(httpx.HTTPError), self._client.stream("GET", self._build_url(path)) as body:
            for chunk in body.raise_for_status().iter_bytes():
                tail = (tail + chunk)[-byte_count:]
                if self._stop.is_set():
                    break
            return tail.decode("utf-8-sig", errors="replace")
        return ""

    def send_request(
        self,
        method: str,
        path: str,
        body: object = None,
        was_applied: Callable[[], bool] | None = None,
    ) -> None:
        """Send a write. A 502 can follow an accepted one, so a retry first calls `was_applied`."""
        self._request_with_retries(method, path, was_applied, json=body)

    def post_query(self, response_type: type[ResponseT], path: str, body: object) -> ResponseT:
        return _decode_response(response_type, self._request_with_retries("POST", path, json=body))

    def _build_url(self, path: str) -> str:
        address = self.address
        if path.startswith(("http://", "https://")):
            return path
        name = f"{quote_segment(address.owner)}/{quote_segment(address.repository)}"
        return f"{address.api_url}/repos/{name}{path}"

    def _get_response(self, path: str, query: Mapping[str, str]) -> httpx.Response:
        url = httpx.URL(self._build_url(path), params=query)
        cached = self._etag_cache.get(url)
        headers = {"If-None-Match": cached.headers["etag"]} if cached else {}
        response = self._request_with_retries("GET", str(url), headers=headers)
        if cached and response.status_code == httpx.codes.NOT_MODIFIED:
            return cached
        if "etag" in response.headers:
            self._etag_cache[url] = response
        return response

    def _request_with_retries(
        self, method: str, path: str, was_applied: Callable[[], bool] | None = None, **options: Any
    ) -> httpx.Response:
        account = self.address.api_url, self.address.token
        deadline = time.monotonic() + self._retry_timeout
        delay, problem, code = 0.0, "", "forge-unreachable"
        while True:
            if (remaining := _rate_limit_deadlines.get(account, 0) - time.monotonic()) > 0:
                delay, code = remaining, "rate-limited"
                problem = f"its rate limit lasts for another {format_duration(remaining)}"
            if delay and (time.monotonic() + delay > deadline or self._stop.wait(delay)):
                raise UnavailableError(
                    f"Cannot use {self.address.api_url}: {problem}. Try again later.", code=code
                )
            if delay and was_applied and was_applied():
                return httpx.Response(httpx.codes.NO_CONTENT)
            delay = min(max(0.5, delay * 2), 15)
            try:
                response = self._client.request(method, self._build_url(path), **options)
            except httpx.HTTPError as error:
                problem = str(error).rstrip(".") or type(error).__name__
                continue
            if (limit_delay := _get_rate_limit_delay(response)) is not None:
                _rate_limit_deadlines[account] = time.monotonic() + limit_delay
            elif response.is_server_error:
                problem = f"it responds {response.status_code} {response.reason_phrase}"
            elif response.is_client_error:
                raise self._build_rejection(response)
            else:
                return response

    def _build_rejection(self, response: httpx.Response) -> RequestRejectedError:
        message = response.reason_phrase
        with suppress(msgspec.MsgspecError):
            message = msgspec.json.decode(response.content, type=_ErrorResponse).message or message
        if self.address.token:
            message = message.replace(self.address.token, "***")
        status, request = response.status_code, response.request
        problem = (
            f"The forge responded {status} to {request.method} "
            f"{request.url.copy_with(query=None)}: {message[:300].strip().rstrip('.')}."
        )
        # A private repository responds 404 to a token that may not read it.
        remediation = self.address.token_remediation if status in (401, 403, 404) else ""
        return RequestRejectedError(status, problem, remediation)


@contextmanager
def _suppress_denial() -> Iterator[None]:
    """Suppress the rejection of a request for an endpoint that the token, plan or version lacks."""
    try:
        yield
    except RequestRejectedError as error:
        if error.status_code not in (403, 404):
            raise


def _get_rate_limit_delay(response: httpx.Response) -> float | None:
    """Return the seconds to wait if `response` reports a rate limit."""
    if response.status_code not in (403, 429):
        # GraphQL reports both its primary and its secondary limit as an error in a 200.
        is_graphql = response.request.url.path.endswith("/graphql")
        if not (is_graphql and re.search(r'(?is)"errors".*rate.limit', response.text)):
            return None
    if "retry-after" in response.headers:
        return max(1, _get_integer_header(response, "retry-after", 60))
    is_exhausted = response.headers.get("x-ratelimit-remaining") == "0"
    if is_exhausted and (reset_at := _get_integer_header(response, "x-ratelimit-reset")):
        return max(1, reset_at - time.time())
    is_limited = is_exhausted or response.status_code != 403
    return 60 if is_limited or "rate limit" in response.text.lower() else None


def _get_integer_header(response: httpx.Response, name: str, default: int = 0) -> int:
    value = response.headers.get(name, "")
    return int(value) if value.isdecimal() and len(value) < 12 else default


def _decode_response(response_type: type[ResponseT], response: httpx.Response) -> ResponseT:
    try:
        return msgspec.json.decode(response.content, type=response_type)
    except (msgspec.MsgspecError, UnicodeError, RecursionError) as error:
        raise UnavailableError(
            f"Unexpected response from {response.url.copy_with(query=None)}: {error}. "
            "Check checks.forge and checks.api in batten.toml.",
            code="invalid-response",
        ) from None
