"""A loopback server whose answers a test decides, for what a real one never does."""

import contextlib
import http.server
import json
import threading
import time


class Mock(http.server.ThreadingHTTPServer):
    """Serves `snapshot`, or else calls `misbehave` with the request. `requests` and `counts` are what it was sent."""

    daemon_threads = True

    def __init__(self, snapshot):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.snapshot, self.misbehave, self.requests, self.counts = snapshot, None, [], []
        self.url = f"http://127.0.0.1:{self.server_port}"


class _Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        snapshot = self.server.snapshot
        fresh = self.headers["If-None-Match"] == f'"{snapshot.digest}"'
        self.answer(304 if fresh else 200, b"" if fresh else snapshot.to_json().encode())

    def do_POST(self):
        counts = json.loads(self.rfile.read(int(self.headers["Content-Length"])))["counts"]
        if not self.server.misbehave:
            self.server.counts += counts
        self.answer(202, b"{}")

    def answer(self, status, body):
        self.server.requests.append((self.command, status, self.headers["Authorization"]))
        with contextlib.suppress(OSError):
            (self.server.misbehave or (lambda handler: handler.reply(status, body)))(self)

    def reply(self, status, body):
        self.send_response(status)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass


@contextlib.contextmanager
def mock_server(snapshot):
    with Mock(snapshot) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()


def eventually(condition, seconds=30):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.02)
    return result
