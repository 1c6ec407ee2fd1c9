"""An HTTP relay in front of a test's own object store, to count, stall or break its requests."""

import contextlib
import http.client
import itertools
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote

from cluster.servers import HOST


class Relay(ThreadingHTTPServer):
    request_queue_size = 128

    def __init__(self, upstream, tls=None):
        super().__init__((HOST, 0), _Handler)
        if tls is not None:
            self.socket = tls.wrap_socket(self.socket, True, do_handshake_on_connect=False)
        self.upstream, self.rules = upstream, []
        self.log = []
        """(request, bytes sent back). A request is its method, its path and its body's start."""
        threading.Thread(target=self.serve_forever, daemon=True).start()

    def handle_error(self, request, client_address):
        """Clients get killed."""

    @contextlib.contextmanager
    def rule(self, pattern, action, skip=0, times=None):
        """Calls `action` for matching requests.

        It may return a status to answer with, "drop" to hang up at once, "lose" to hang up after
        the store has acted, or "cut" to send half of the reply.
        """
        numbers, hits = itertools.count(), []

        def rule(request):
            if not re.search(pattern, request, re.DOTALL):
                return None
            number = next(numbers) - skip
            if number < 0 or (times is not None and number >= times):
                return None
            hits.append(request)
            return action()

        self.rules.append(rule)
        try:
            yield hits
        finally:
            self.rules.remove(rule)

    @contextlib.contextmanager
    def stalling(self, pattern, skip=0, times=None, then=None):
        """Holds matching requests until the block ends. Yields the list of those held."""
        over = threading.Event()
        with self.rule(pattern, lambda: over.wait() and then, skip, times) as hits:
            try:
                yield hits
            finally:
                over.set()


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def relay(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        request = f"{self.command} {unquote(self.path)} {body[:300].decode('latin1')}"
        verdict = next(filter(None, (rule(request) for rule in list(self.server.rules))), None)
        if verdict == "drop":
            self.close_connection = True
            return
        if isinstance(verdict, int):
            self.send_error(verdict)
            return
        headers = {name: value for name, value in self.headers.items() if name != "Expect"}
        with contextlib.closing(http.client.HTTPConnection(HOST, self.server.upstream)) as store:
            store.request(self.command, self.path, body, headers)
            response = store.getresponse()
            content = response.read()
        if verdict == "lose":
            self.close_connection = True
            return
        self.send_response_only(response.status)
        for name, value in response.getheaders():
            if name.lower() not in ("content-length", "transfer-encoding", "connection"):
                self.send_header(name, value)
        size = response.getheader("Content-Length", 0) if self.command == "HEAD" else len(content)
        self.send_header("Content-Length", size)
        self.end_headers()
        if verdict == "cut":
            content, self.close_connection = content[: len(content) // 2], True
        self.server.log.append((request, len(content)))
        self.wfile.write(content)

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = do_PATCH = relay

    def log_message(self, *args):
        pass
