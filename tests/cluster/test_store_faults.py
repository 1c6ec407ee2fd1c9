"""Stores that fail for a moment or for good, lose a reply, or serve a forked process."""

import asyncio
import gzip
import random
import re
import shutil
import ssl
import subprocess
import sys
import tempfile

import pytest
from cluster.relay import Relay
from cluster.servers import HOST
from helpers import manifest

from genobeam import storage
from genobeam.errors import StoreError
from genobeam.storage import object_store

READ_IN_FORKS = """
import gc, multiprocessing, sys
import genobeam
from genobeam import storage

dataset = genobeam.open_dataset(sys.argv[1])

def starts():
    return [int(record["start"]) for record in dataset.numpy("valid")]

def work():
    assert starts() == wanted
    gc.collect()

wanted = starts()
for epoch in range(2):
    workers = [multiprocessing.get_context("fork").Process(target=work, daemon=True) for _ in "ab"]
    for worker in workers:
        worker.start()
    for worker in workers:
        worker.join(20)
        assert worker.exitcode == 0, worker.exitcode
    assert starts() == wanted
print(len(wanted))
"""


@pytest.fixture
def hurried(monkeypatch):
    """The clients wait a hundredth as long between tries."""
    sleep = asyncio.sleep
    monkeypatch.setattr(asyncio, "sleep", lambda seconds, *more: sleep(seconds / 100, *more))


@pytest.fixture
def copied(place, local):
    place.fs.put(f"{local}/", place.out, recursive=True)
    return place


@pytest.fixture
def gs_over_tls(relays, tmp_path, monkeypatch):
    """For child processes. gcsfs tries gRPC only where the address starts with https."""
    key, certificate = tmp_path / "key", tmp_path / "certificate"
    command = ["openssl", "req", "-x509", "-newkey", "rsa:2048", "-nodes", "-subj", "/CN=test"]
    command += ["-addext", f"subjectAltName=IP:{HOST}", "-keyout", key, "-out", certificate]
    subprocess.run(command, check=True, capture_output=True)
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(certificate, key)
    with Relay(relays["gs"].upstream, tls) as relay:
        monkeypatch.setenv("STORAGE_EMULATOR_HOST", f"https://{HOST}:{relay.server_port}")
        monkeypatch.setenv("SSL_CERT_FILE", str(certificate))
        yield
        relay.shutdown()


def test_forked_workers_read_a_dataset_and_their_parent_still_can(copied, local, gs_over_tls):
    command = [sys.executable, "-c", READ_IN_FORKS, copied.out]
    run = subprocess.run(command, capture_output=True, text=True, timeout=60)
    warnings = "".join(f"{copied.out}: {text}\n" for text in manifest(local)["warnings"])
    assert (run.stdout, run.stderr) == (f"{manifest(local)['splits']['valid']}\n", warnings)


@pytest.mark.parametrize("fault", [503, 500, "drop"])
def test_a_passing_fault_is_retried(place, hurried, fault):
    path = f"{place.url}/file"
    with place.relay.rule("^(PUT|POST) .*/file", lambda: fault, times=4) as writes:
        storage.write(path, b"content")
    with place.relay.rule("^GET .*/file", lambda: fault, times=4) as reads:
        assert storage.read(path, 1, 3) == b"ont"
    assert len(writes) == len(reads) == 4


@pytest.mark.parametrize("fault", [503, "drop", "cut"])
def test_a_lasting_fault_is_given_up(place, hurried, fault):
    path = f"{place.url}/file"
    place.fs.pipe_file(path, b"content")
    with (
        place.relay.rule("^GET .*/file", lambda: fault) as faults,
        pytest.raises(StoreError, match="Try again later"),
    ):
        storage.read(path)
    assert 2 <= len(faults) <= 64


@pytest.mark.parametrize(
    "requests",
    ["GET .*job.yaml", "GET .*genome.fa", "GET .*regions.bed", r"HEAD .*\.bw", r"GET .*\.bw"],
)
def test_an_outage_is_not_called_bad_input(s3, hurried, cli, monkeypatch, tmp_path, requests):
    monkeypatch.setenv("GENOBEAM_CACHE", str(tmp_path))
    object_store._page.cache_clear()
    with s3.relay.rule(f"^{requests}", lambda: 503):
        result = cli(*s3.build("--workers", "1"))
    assert result.status == 1 and "Try again later" in result.err, result.err


def test_a_build_survives_the_loss_of_the_first_reply_to_each_write(place, hurried, cli, expected):
    lost = set()

    def lose_once(request):
        name = re.search(r'"name": "[^"]*"', request)  # gcsfs names the object in the body
        target = name[0] if name else tuple(request.split()[:2])
        if request.startswith(("PUT", "POST", "DELETE")) and target not in lost:
            lost.add(target)
            return "lose"
        return None

    place.relay.rules.append(lose_once)
    try:
        result = cli(*place.build("--workers", "1"))
    finally:
        place.relay.rules.remove(lose_once)
    assert result.status == 0, result.err
    assert len(lost) > len(expected) and place.files() == expected


def test_a_large_upload_survives_the_loss_of_its_last_reply(place, hurried):
    size = (101 if place.url.startswith("s3") else 6) << 20  # from here on, it goes in parts
    content, path = random.Random(0).randbytes(1 << 20) * (size >> 20), f"{place.url}/large"
    last = r"^POST .*uploadId=|^(PUT|POST) .*upload_id="
    with place.relay.rule(last, lambda: "lose", times=1) as lost, storage.publish(path) as file:
        file.write(content)
    assert len(lost) == 1 and place.fs.cat_file(path) == content


def test_a_genome_that_is_served_with_gzip_encoding_gives_the_same_records(
    place, cli, inputs, expected
):
    path, packed = f"{place.url}/genome.fa", gzip.compress((inputs / "genome.fa").read_bytes(), 1)
    if path.startswith("s3"):
        place.fs.pipe_file(path, packed, ContentEncoding="gzip")
    else:
        place.fs.pipe_file(path, packed, fixed_key_metadata={"content_encoding": "gzip"})
    result = cli(*place.build("--fasta", path, "--workers", "1"))
    assert result.status == 0, result.err
    assert place.files()["tfrecords/train-0.tfr"] == expected["tfrecords/train-0.tfr"]


def test_room_in_the_temporary_folder_is_checked_before_any_work(s3, cli, monkeypatch):
    usage, temporary = shutil.disk_usage, tempfile.gettempdir()

    def nearly_full(folder):
        return usage(folder)._replace(free=1000) if folder == temporary else usage(folder)

    monkeypatch.setattr(shutil, "disk_usage", nearly_full)
    result = cli(*s3.build("--workers", "1"))
    assert result.status == 1 and f"{temporary}, which has 1 kB free" in result.err
    assert "TMPDIR" in result.err and s3.names() == []
