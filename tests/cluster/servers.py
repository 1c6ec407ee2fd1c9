"""Object stores on loopback. Each yields its port, and starts with one empty bucket, `BUCKET`."""

import contextlib
import json
import os
import re
import socket
import subprocess
import sys
import tempfile
import time
from http import HTTPStatus
from pathlib import Path

HOST = "127.0.0.1"
BUCKET = "genobeam-test"
KEY, SECRET = "dummy-access-key", "dummy-secret-key"
WORK = Path(os.environ.get("GENOBEAM_CLUSTER_WORK", Path(__file__).parents[2] / ".cluster"))


def client_environment(s3_port, gcs_port):
    """Dummy or no credentials, so that no client asks a metadata service for any."""
    return {
        "AWS_ENDPOINT_URL": f"http://{HOST}:{s3_port}",
        "AWS_ACCESS_KEY_ID": KEY,
        "AWS_SECRET_ACCESS_KEY": SECRET,
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_EC2_METADATA_DISABLED": "true",
        "STORAGE_EMULATOR_HOST": f"http://{HOST}:{gcs_port}",
        "FSSPEC_GS_TOKEN": "anon",
        "FSSPEC_GCS_TOKEN": "anon",
        "NO_GCE_CHECK": "true",
        "GCSFS_NO_TELEMETRY": "true",
        "no_proxy": f"{HOST},localhost",
    }


def free_port():
    with socket.create_server((HOST, 0)) as server:
        return server.getsockname()[1]


@contextlib.contextmanager
def reserved_port():
    """A port that is ours, and on which nothing listens."""
    with socket.socket() as holder:
        holder.bind((HOST, 0))
        yield holder.getsockname()[1]


@contextlib.contextmanager
def process(command, port, env=None):
    """Run a server for the length of the block, which is entered once it listens."""
    with tempfile.TemporaryFile() as log:
        server = subprocess.Popen(command, env=os.environ | (env or {}), stdout=log, stderr=log)
        try:
            deadline = time.monotonic() + 180
            while server.poll() is None and time.monotonic() < deadline:
                with contextlib.suppress(OSError), socket.create_connection((HOST, port), 1):
                    break
                time.sleep(0.1)
            else:
                log.seek(0)
                raise RuntimeError(f"{command} did not start:\n{log.read().decode()}")
            yield server
        finally:
            server.kill()
            server.wait()


@contextlib.contextmanager
def s3_server():
    """Run MinIO, which tests/cluster/run installs."""
    minio, port = WORK / "minio/bin/minio", free_port()
    settings = {
        "MINIO_ROOT_USER": KEY,
        "MINIO_ROOT_PASSWORD": SECRET,
        "MINIO_UPDATE": "off",
        "MINIO_CALLHOME_ENABLE": "off",
        "MINIO_BROWSER": "off",
    }
    with tempfile.TemporaryDirectory() as home:
        Path(home, "data", BUCKET).mkdir(parents=True)
        command = [minio, "server", "--quiet", "--address", f"{HOST}:{port}"]
        with process([*command, "--certs-dir", f"{home}/certs", f"{home}/data"], port, settings):
            yield port


@contextlib.contextmanager
def gcs_server():
    """Run gcp-storage-emulator, in memory."""
    port = free_port()
    with process([sys.executable, __file__, str(port)], port):
        yield port


def _serve_gcs(port):
    """Run the emulator, adding the four things that gcsfs needs and it lacks."""
    from gcp_storage_emulator import server
    from gcp_storage_emulator.exceptions import NotFound

    def conditional(handler):
        """Honour `ifGenerationMatch`. Requests are served one at a time, so this is atomic."""

        def handle(request, response, storage):
            if wanted := request.query.get("ifGenerationMatch"):
                bucket, name = request.params["bucket_name"], object_name(request, storage)
                try:
                    generation = storage.get_file_obj(bucket, name)["generation"]
                except NotFound:
                    generation = "0"
                if wanted != [generation]:
                    response.status = HTTPStatus.PRECONDITION_FAILED
                    return response.json({"error": {"code": 412, "message": "conditionNotMet"}})
            return handler(request, response, storage)

        return handle

    def object_name(request, storage):
        body = request.data
        if "upload_id" in request.query:
            return storage.get_resumable_file_obj(request.query["upload_id"][0])["name"]
        named = request.params.get("object_id") or request.query.get("name", [None])[0]
        return named or body.get("meta", body)["name"]

    def suffix_ranges(handler):
        """Answer `Range: bytes=-N` with the last N bytes, not with the whole object."""

        def handle(request, response, storage):
            handler(request, response, storage)
            suffix = re.fullmatch(r"bytes=(-\d+)", request.get_header("Range", ""))
            if suffix and response.status == HTTPStatus.OK:
                response.status = HTTPStatus.PARTIAL_CONTENT
                response.write_file(response._content[int(suffix[1]) :])

        return handle

    def encoded(handler):
        """Send an object's Content-Encoding with its stored bytes, as to a client that takes it."""

        def handle(request, response, storage):
            handler(request, response, storage)
            with contextlib.suppress(NotFound):
                about = storage.get_file_obj(
                    request.params["bucket_name"], request.params["object_id"]
                )
                if encoding := about.get("contentEncoding"):
                    response["Content-Encoding"] = encoding

        return handle

    def read_data(request, query, fallback=server._read_data):
        """Split gcsfs's uploads as bytes: the mail parser drops a final carriage return."""
        kind = request.headers.get("Content-Type", "")
        if not kind.startswith("multipart/related") or "gcsfs" not in request.headers["User-Agent"]:
            return fallback(request, query)
        boundary = b"\n--" + request.headers.get_boundary().encode()
        parts = server._read_raw_data(request).split(boundary)
        (_, meta), (head, content) = (part.split(b"\n\n", 1) for part in parts[:2])
        content_type = head.decode().partition(": ")[2]
        return {"meta": json.loads(meta), "content": content, "content-type": content_type}

    objects = server.objects
    for _, handlers in server.HANDLERS:
        for method, handler in handlers.items():
            if handler in (objects.insert, objects.upload_partial, objects.delete):
                handlers[method] = conditional(handler)
            elif handler is objects.download:
                handlers[method] = encoded(suffix_ranges(handler))
    server._read_data = read_data
    server.create_server(HOST, port, in_memory=True, default_bucket=BUCKET).run()


if __name__ == "__main__":
    _serve_gcs(int(sys.argv[1]))
