"""A small HTTP server on loopback, for the tests that must control every byte."""

import json
import threading
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


class Handler(BaseHTTPRequestHandler):
    """Subclasses define `answer`. A connection serves one request."""

    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_GET(self):
        self.close_connection = True
        with suppress(ConnectionError):
            self.answer()

    do_POST = do_DELETE = do_GET

    def body(self):
        return self.rfile.read(int(self.headers.get("Content-Length", 0)))

    def reply(self, status, body, headers=()):
        data = body if isinstance(body, bytes) else json.dumps(body).encode()
        self.stream(
            status, [data], {"Content-Type": "application/json", "Content-Length": len(data)} | dict(headers)
        )

    def stream(self, status, pieces, headers):
        chunked = "content-length" not in map(str.lower, headers)
        self.send_response(status)
        for name, value in (headers | ({"Transfer-Encoding": "chunked"} if chunked else {})).items():
            self.send_header(name, value)
        self.send_header("Connection", "close")
        self.end_headers()
        for piece in filter(None, pieces):
            self.wfile.write(b"%x\r\n%b\r\n" % (len(piece), piece) if chunked else piece)
        if chunked:
            self.wfile.write(b"0\r\n\r\n")

    def log_message(self, *_):
        pass


class _Server(ThreadingHTTPServer):
    request_queue_size = 128


@contextmanager
def http_server(handler, state):
    with _Server(("127.0.0.1", 0), handler) as server:
        server.state = state
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()
