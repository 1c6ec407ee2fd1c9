"""A mock of Dataflow's REST API on loopback. The test decides how a job goes."""

import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import urlparse

from cluster.servers import HOST


class Dataflow(ThreadingHTTPServer):
    def __init__(self):
        super().__init__((HOST, 0), _Handler)
        self.requests = []
        """The body of each job request."""
        self.state, self.error, self.counters = "RUNNING", None, {}
        self.on_poll = lambda: None
        # Beam speaks REST only to an endpoint that is spelled "localhost".
        self.flags = ["--no_auth", f"--dataflow_endpoint=http://localhost:{self.server_port}"]
        threading.Thread(target=self.serve_forever, args=(0.05,), daemon=True).start()


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        self.server.requests.append(self.body())
        self.reply_with_job()

    def do_PUT(self):
        if json.loads(self.body())["requestedState"] in ("JOB_STATE_CANCELLED", 5):
            self.server.state = "CANCELLED"
        self.reply_with_job()

    def do_GET(self):
        mock, detail = self.server, urlparse(self.path).path.rpartition("/")[2]
        if detail == "messages":
            message = {"time": "2000-01-01T00:00:00Z", "messageImportance": "JOB_MESSAGE_ERROR"}
            self.reply({"jobMessages": [message | {"messageText": mock.error}] * bool(mock.error)})
        elif detail == "metrics":
            self.reply({"metrics": [m for pair in mock.counters.items() for m in _metrics(*pair)]})
        else:
            mock.on_poll()
            self.reply_with_job()

    def body(self):
        return self.rfile.read(int(self.headers["Content-Length"]))

    def reply_with_job(self):
        self.reply({"id": "job-1", "currentState": f"JOB_STATE_{self.server.state}"})

    def reply(self, value):
        self.send_response(200)
        self.send_header("Content-Type", "application/json")
        self.end_headers()
        self.wfile.write(json.dumps(value).encode())

    def log_message(self, *args):
        pass


def _metrics(name, value):
    context = {"namespace": "genobeam", "step": "WriteShards/Write"}
    for more in ({}, {"tentative": "true"}):
        yield {"name": {"origin": "user", "name": name, "context": context | more}, "scalar": value}
