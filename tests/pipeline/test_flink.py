"""What is asked of Flink around a job, with a mock of its REST API and no job server."""

import json
import sys
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from unittest.mock import Mock

import apache_beam as beam
import pytest

from genobeam.errors import InputError
from genobeam.transforms.stages import pack_failure


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        reply = self.server.replies.get(self.path.removeprefix("/v1/"))
        self.send_response(200 if reply else 404)
        self.end_headers()
        self.wfile.write(json.dumps(reply).encode())

    def log_message(self, *args):
        pass


@pytest.fixture
def flink(monkeypatch):
    """Flink 1.20, on which every job fails for a reason that only Flink knows."""

    def run(pipeline):
        server.sent = pipeline.options.get_all_options()
        server.replies["jobs/overview"] = {"jobs": [{"jid": "a", "name": server.sent["job_name"]}]}
        return Mock(state="FAILED", wait_until_finish=Mock(side_effect=RuntimeError("unknown")))

    failures = [
        {"timestamp": 2, "stacktrace": f"java.lang.Error: {pack_failure(InputError('Bad row.'))}"},
        {"timestamp": 1, "stacktrace": "An earlier failure."},
    ]
    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        server.sent = None
        server.replies = {
            "overview": {"flink-version": "1.20.3", "slots-available": 2},
            "jobs/overview": {"jobs": []},
            "jobs/a/exceptions": {"exceptionHistory": {"entries": failures}},
        }
        monkeypatch.setattr(beam.Pipeline, "run", run)
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture
def submit(cli, flink, fasta, out):
    words = ["build", "--fasta", fasta, "--length", 100, "--out", out, "--shared-paths"]
    words += ["--runner=FlinkRunner", f"--flink_master=127.0.0.1:{flink.server_port}"]
    words += ["--sdk_container_image=mine"]
    return lambda *more, java=sys.executable: cli(*words, "--job_server_java_launcher", java, *more)


def test_the_job_server_is_of_the_clusters_version(flink, submit):
    submit()
    assert flink.sent["flink_version"] == "1.20"


@pytest.mark.parametrize(
    ("overview", "flags", "status", "told"),
    [
        ({"flink-version": "1.20.3"}, ["--flink_version=1.19"], 2, "but Flink is 1.20"),
        ({"flink-version": "1.9.0"}, [], 2, "runs Flink 1.9, and Beam"),
        (None, [], 1, "Check --flink_master"),
    ],
)
def test_no_job_is_sent_to_a_flink_of_another_version(flink, submit, overview, flags, status, told):
    flink.replies["overview"] = overview
    result = submit(*flags)
    assert (result.status, flink.sent) == (status, None) and told in result.err


def test_a_missing_java_is_named(flink, submit, tmp_path):
    result = submit(java=tmp_path / "java")
    assert (result.status, flink.sent) == (2, None) and "needs Java" in result.err


def test_an_uber_jar_needs_no_java_and_its_failure_keeps_its_reason(submit, tmp_path):
    result = submit("--flink_submit_uber_jar", java=tmp_path / "java")
    assert result.status == 2 and "Error: Bad row." in result.err
