"""HTTP servers in the test's own process, and a proxy through which a test refuses or holds requests."""

import http.client
import threading
import time
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


@dataclass
class Request:
    method: str
    target: str
    headers: http.client.HTTPMessage
    body: bytes


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def body(self):
        """As it was sent, so that chunks keep their framing."""
        if self.headers.get("Transfer-Encoding") != "chunked":
            return self.rfile.read(int(self.headers.get("Content-Length", 0)))
        pieces, size = [], None
        while size != 0:
            size = int((line := self.rfile.readline()) or b"0", 16)
            pieces += [line, self.rfile.read(size + 2)]
        return b"".join(pieces)

    def answer(self):
        body = self.body()
        status, headers, content = self.server.respond(Request(self.command, self.path, self.headers, body))
        self.send_response_only(status)
        for name, value in ({"Content-Length": len(content)} | headers).items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(b"" if self.command == "HEAD" else content)

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = answer

    def handle(self):
        with suppress(ConnectionError):  # The client was killed, or the server behind the proxy was.
            super().handle()


@contextmanager
def serving(respond, port=0):
    """Yields a port on which `respond(request)` gives each answer's status, headers and body."""
    with ThreadingHTTPServer(("127.0.0.1", port), _Handler) as server:
        server.respond = respond
        threading.Thread(target=server.serve_forever, args=(0.05,), daemon=True).start()
        try:
            yield server.server_port
        finally:
            server.shutdown()


class Proxy:
    """Passes requests on to a port. `intercept(request)` comes first: it may wait, and may answer with a status."""

    def __init__(self, port, stack, own_port=0):
        self.intercept, self._upstream = lambda request: None, port
        self.port = stack.enter_context(serving(self._respond, own_port))

    def refuse(self, seconds, when=lambda request: True):
        """Answers 503 to the chosen requests, for `seconds` from the first. Returns a list that gathers them."""
        refused, times = [], []

        def intercept(request):
            if when(request):
                times.append(time.monotonic())
                if times[-1] < times[0] + seconds:
                    refused.append(request)
                    return 503

        self.intercept = intercept
        return refused

    def _respond(self, request):
        if status := self.intercept(request):
            return status, {}, b""
        connection = http.client.HTTPConnection("127.0.0.1", self._upstream, timeout=60)
        try:
            connection.request(request.method, request.target, request.body, dict(request.headers))
            answer = connection.getresponse()
            headers = {name.title(): value for name, value in answer.getheaders()}
            headers.pop("Transfer-Encoding", None)
            return answer.status, headers, answer.read()
        finally:
            connection.close()
