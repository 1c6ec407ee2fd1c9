"""Dataflow as far as it goes without an account: a mock of its API, and the GCS emulator."""

import io
import json
import runpy
import signal
import subprocess
import sys
import threading
import time
import types
import zipfile
from pathlib import Path

import pytest
from apache_beam.internal.gcp import auth
from apache_beam.runners.dataflow import dataflow_runner
from cluster import clean_environment, servers
from cluster.dataflow_mock import Dataflow
from cluster.rig import example_job, wait_until
from helpers import random_bases, write_bigwig, write_fasta, write_targets

from genobeam.errors import InputError
from genobeam.transforms.stages import pack_failure

TEMPLATE = Path(__file__).parents[2] / "deploy/flex_template"


@pytest.fixture
def dataflow(monkeypatch):
    monkeypatch.setattr(auth._Credentials, "get_service_credentials", lambda options: None)
    hurried = types.SimpleNamespace(time=time.time, sleep=lambda seconds: time.sleep(seconds / 50))
    monkeypatch.setattr(dataflow_runner, "time", hurried)
    with Dataflow() as mock:
        yield mock
        wait_until(lambda: not any("poll_for_job" in t.name for t in threading.enumerate()))
        mock.shutdown()


def flags(gs):
    where = ["--project=example-project", "--region=us-central1", f"--temp_location={gs.url}/temp"]
    return ["--runner=DataflowRunner", *where]


def staged(gs):
    files = gs.files(f"{gs.url}/temp")
    return {name.rpartition("/")[2]: content for name, content in files.items()}


def leases(place):
    return [name for name in place.names() if "lease" in name]


def wheel_files(content):
    with zipfile.ZipFile(io.BytesIO(content)) as wheel:
        return {name: wheel.read(name) for name in wheel.namelist()}


def test_a_dry_run_submits_nothing_and_leaves_the_output_free(gs, dataflow, cli, expected):
    result = cli(*gs.build(*flags(gs), "--dry_run=true"))
    assert result.status == 0, result.err
    assert (staged(gs), leases(gs)) == ({}, [])
    assert cli(*gs.build()).status == 0
    assert gs.files() == expected


@pytest.mark.parametrize("flag", ["--dry_run=true", "--template_location={}/template"])
def test_a_job_that_was_not_submitted_is_not_called_submitted(gs, dataflow, cli, flag):
    result = cli(*gs.build(*flags(gs), *dataflow.flags, flag.format(gs.url), "--json"))
    assert (result.json["status"], dataflow.requests) == ("prepared", [])


def test_the_flex_template_stages_what_a_clean_worker_needs(gs, dataflow, expected, tmp_path):
    parameters = {"job": f"{gs.inputs}/job.yaml", "out": gs.out, "flags": "--workers 8"}
    declared = json.loads((TEMPLATE / "metadata.json").read_text())["parameters"]
    assert {parameter["name"] for parameter in declared} == set(parameters)
    words = [f"--{name}={value}" for name, value in parameters.items()]
    words += [*flags(gs), *dataflow.flags, f"--template_location={gs.url}/job_object"]
    assert runpy.run_path(TEMPLATE / "launch.py")["launch"](words) == 0
    assert dataflow.requests == []
    assert json.loads(gs.fs.cat_file(f"{gs.out}/.genobeam/lock/lease-1"))["expires"] < time.time()

    files = staged(gs)
    (wheel,) = (name for name in files if name.endswith(".whl"))
    (tmp_path / wheel).write_bytes(files[wheel])
    needs = files["requirements.txt"].decode().split()
    assert {"gcsfs", "tensorflow"} <= {need.partition("==")[0] for need in needs}
    python = clean_environment.make(tmp_path / "worker", tmp_path / wheel, needs)
    assert subprocess.run([python, "-I", "-c", "import pytest"], capture_output=True).returncode
    subprocess.run([python, "-I", "-c", "import pysam, zarr"], check=True)
    command = [python, "-I", "-c", clean_environment.RUN_GRAPH]
    run = subprocess.run(command, input=files["pipeline.pb"], cwd=tmp_path, capture_output=True)
    assert run.returncode == 0, run.stderr.decode()[-1500:]
    assert gs.files() == expected

    again = tmp_path / "again"  # and an installed genobeam stages what the checkout does
    again.mkdir()
    code = "import sys, genobeam.pipeline.runners.beam_packages as s\n"
    code += "s.package(sys.argv[1], sys.argv[2:])"
    subprocess.run([python, "-I", "-c", code, again, *needs], check=True)
    assert wheel_files((again / wheel).read_bytes()) == wheel_files(files[wheel])


def test_the_ready_job_is_planned_and_submitted(gs, dataflow, cli, tmp_path):
    blanks = {"PROJECT": "example-project", "gs://BUCKET": gs.url}
    job = example_job("example-dataflow.yaml", blanks, gs, tmp_path)
    planned = cli("plan", job)
    assert planned.status == 0 and "at most 8 n2-standard-4 machines" in planned.err
    result = cli("build", job, *dataflow.flags, "--disk_size_gb=77", "--no-wait", "--json")
    assert result.json["status"] == "submitted", result.err
    request = json.loads(dataflow.requests[0])
    (pool,) = request["environment"]["workerPools"]
    assert request["environment"]["sdkPipelineOptions"]["options"]["project"] == "example-project"
    assert (pool["machineType"], pool["diskSizeGb"]) == ("n2-standard-4", 77)


def test_a_submitted_job_keeps_the_output_and_carries_no_credentials(gs, s3, dataflow, cli):
    words = s3.build(*flags(gs), *dataflow.flags, "--no-wait", "--workers", "8", "--verbose")
    result = cli(*words, "--json")
    assert (result.json["status"], result.json["job_id"]) == ("submitted", "job-1")
    assert cli(*words).status == 75
    (request,) = dataflow.requests
    (pool,) = json.loads(request)["environment"]["workerPools"]
    assert (pool["numWorkers"], pool["machineType"]) == (2, "n2-standard-4")
    files = staged(gs)
    assert b"s3fs==" in files["requirements.txt"]
    for content in (request, result.err.encode(), *files.values(), *s3.files().values()):
        assert servers.SECRET.encode() not in content


def test_workers_with_their_own_image_get_nothing_staged(gs, dataflow, cli):
    image = ["--sdk_container_image=example.invalid/genobeam", "--max_num_workers=50"]
    assert cli(*gs.build(*flags(gs), *dataflow.flags, *image, "--no-wait")).status == 0
    assert not [name for name in staged(gs) if name.endswith(".whl") or name == "requirements.txt"]
    (pool,) = json.loads(dataflow.requests[0])["environment"]["workerPools"]
    assert pool["autoscalingSettings"] == {"maxNumWorkers": 50}


def test_a_waiting_launcher_reports_the_counters(gs, dataflow, cli, local):
    def finish():
        if dataflow.state == "RUNNING":
            for path in filter(Path.is_file, local.rglob("*")):
                gs.fs.pipe_file(f"{gs.out}/{path.relative_to(local)}", path.read_bytes())
            dataflow.state, dataflow.counters = "DONE", {"windows_written": 17}

    dataflow.on_poll = finish
    result = cli(*gs.build(*flags(gs), *dataflow.flags, "--json"))
    assert (result.json["status"], result.json["counters"]) == ("built", {"windows_written": 17})


@pytest.mark.parametrize(
    ("state", "error", "status", "told"),
    [
        ("DONE", None, 1, "does not hold the dataset"),
        ("CANCELLED", None, 1, "CANCELLED"),
        ("FAILED", "Workflow failed. Causes: no quota.", 1, "no quota"),
        (
            "FAILED",
            "Traceback\n" * 300 + pack_failure(InputError("Bad row.")),
            2,
            "Bad row.",
        ),
    ],
    ids=["done-in-name-only", "cancelled", "service-error", "task-error"],
)
def test_a_job_that_ends_badly_is_told_briefly(gs, dataflow, cli, state, error, status, told):
    polls = iter(["RUNNING"] * 3)
    dataflow.on_poll = lambda: setattr(dataflow, "state", next(polls, state))
    dataflow.error = error
    result = cli(*gs.build(*flags(gs), *dataflow.flags))
    message = result.err[result.err.index("Error: ") :]
    assert (result.status, leases(gs)) == (status, [])
    assert told in message and len(message.splitlines()) <= 3


def test_ctrl_c_cancels_the_job(gs, dataflow, cli):
    def interrupt_once():
        dataflow.on_poll = lambda: None
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)

    dataflow.on_poll = interrupt_once
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        result = cli(*gs.build(*flags(gs), *dataflow.flags))
    finally:
        signal.signal(signal.SIGINT, before)
    assert (result.status, dataflow.state, leases(gs)) == (130, "CANCELLED", [])


def test_a_million_windows_and_5313_tracks_make_a_small_job(gs, s3, dataflow, cli, tmp_path):
    size = 1_000_007
    fasta = write_fasta(tmp_path / "genome.fa", {"chr1": random_bases(size)})
    track = write_bigwig(tmp_path / "track.bw", {"chr1": size}, [("chr1", 0, size, 1)])
    tracks = [{"sum_stat": "sum", "file": track, "scale": 1 + n / 8192} for n in range(5313)]
    words = ["build", "--fasta", fasta, "--targets", write_targets(tmp_path / "t.txt", tracks)]
    words += ["--length", 8, "--bin", 8, "--stride", 1, "--valid", 0, "--test", 0, "--out", s3.out]
    result = cli(*words, *flags(gs), *dataflow.flags, "--shared-paths", "--no-wait", "--json")
    assert result.status == 0, result.err
    assert result.json["splits"] == {"train": 1_000_000}
    assert len(dataflow.requests[0]) + len(staged(gs)["pipeline.pb"]) < 128_000


@pytest.mark.parametrize(("module", "extra"), [("gcsfs", "gcp"), ("s3fs", "aws")])
def test_a_missing_extra_is_named(gs, s3, cli, monkeypatch, module, extra):
    monkeypatch.setitem(sys.modules, module, None)
    result = cli(*s3.build(*flags(gs), "--dry_run=true"))
    assert result.status == 2 and f"pip install '.[{extra}]'" in result.err
