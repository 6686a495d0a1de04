"""An HTTP server on loopback, in a thread of the test."""

import json
import threading
import traceback
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, urlsplit


@dataclass
class Request:
    method: str
    path: str
    query: dict
    headers: dict
    body: object


@dataclass
class Response:
    status: int = 200
    body: object = None
    headers: dict = field(default_factory=dict)


@contextmanager
def serve_http(handle_request):
    """Yield the server's URL. An exception in `handle_request` fails the test on exit."""
    errors = []

    class Handler(BaseHTTPRequestHandler):
        def handle_any_method(self):
            url = urlsplit(self.path)
            body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            headers = {name.lower(): value for name, value in self.headers.items()}
            if headers.get("content-type") == "application/json":
                body = json.loads(body)
            query = dict(parse_qsl(url.query))
            try:
                response = handle_request(
                    Request(self.command, url.path, query, headers, body or None)
                )
            except Exception:
                errors.append(traceback.format_exc(limit=-2)[:3000])
                response = Response(400, {"message": "the test's server failed"})
            data = b"" if response.status == 304 else response.body
            data = data if isinstance(data, bytes) else json.dumps(data).encode()
            with suppress(ConnectionError):  # Tests kill clients.
                self.send_response(response.status)
                for name, value in {**response.headers, "Content-Length": len(data)}.items():
                    self.send_header(name, str(value))
                self.end_headers()
                self.wfile.write(data)

        do_GET = do_POST = do_PATCH = handle_any_method

        def log_message(self, *arguments):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.02,)).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()
    assert not errors, errors[0]
