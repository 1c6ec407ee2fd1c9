"""Builds on Prism, Beam's own portable runner, whose job server genobeam starts."""

import json
import shlex
import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pytest
from cluster.rig import local_files
from faults.processes import WRITE, wait_for
from helpers import build, random_bases, shard_bytes, write_fasta

import genobeam

WORKER = Path(__file__).parents[3] / "deploy/flink_worker.py"


@pytest.fixture
def with_processes(prism, tmp_path):
    """Beam's options for workers in processes, whose cache is `worker-cache`."""
    boot = tmp_path / "boot"
    boot.write_text(f'#!/bin/sh\nexec {shlex.join([sys.executable, str(WORKER)])} "$@"\n')
    boot.chmod(0o755)
    settings = {"command": str(boot), "env": {"GENOBEAM_CACHE": str(tmp_path / "worker-cache")}}
    return {
        "prism_location": str(prism),
        "environment_type": "PROCESS",
        "environment_config": json.dumps(settings),
    }


def test_worker_processes_build_tracks_as_this_machine_does(
    with_processes, inputs, expected, tmp_path
):
    before = psutil.Process().children(recursive=True)
    where = {"out": tmp_path / "out", "scratch": tmp_path / "scratch"}
    genobeam.build(inputs / "job.yaml", **where, runner="PrismRunner", runner_option=with_processes)

    assert local_files(tmp_path / "out") == expected
    assert list(tmp_path.glob("worker-cache/*/genomes/*"))
    wait_for(lambda: not workers() and psutil.Process().children(recursive=True) == before)


def test_worker_processes_run_the_public_transforms(with_processes, tmp_path):
    contigs = {f"chr{n}": random_bases(3000, n) + "N" * 70 + "acgt" * 50 for n in range(1, 5)}
    fasta = write_fasta(tmp_path / "genome.fa", contigs)
    build(fasta=fasta, length=100, out=tmp_path / "built")

    words = [sys.executable, "-m", "genobeam.pipeline.genome_to_tfrecords", fasta]
    words += [tmp_path / "piped", "--length=100", "--runner=PrismRunner"]
    subprocess.run([*words, *(f"--{k}={v}" for k, v in with_processes.items())], check=True)

    assert len(shards := shard_bytes(tmp_path / "piped")) >= 3
    assert shards == shard_bytes(tmp_path / "built")
    assert list(tmp_path.glob("worker-cache/*/genomes/*"))


def workers():
    found = psutil.process_iter(["cmdline"])
    return [process for process in found if str(WORKER) in (process.info["cmdline"] or ())]


def test_prism_gives_local_bytes_and_ends_with_the_call(prism, inputs, expected, tmp_path):
    before, handler = psutil.Process().children(recursive=True), signal.getsignal(signal.SIGINT)
    flags = ["--runner=PrismRunner", f"--prism_location={prism}"]
    genobeam.build(inputs / "job.yaml", out=tmp_path / "out", beam_flags=flags)

    assert local_files(tmp_path / "out") == expected
    assert psutil.Process().children(recursive=True) == before
    assert signal.getsignal(signal.SIGINT) == handler


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
def test_prism_ends_with_a_stopped_command(prism, inputs, start, tmp_path, number):
    flags = ["--runner", "PrismRunner", "--prism_location", prism]
    run = start("build", inputs / "job.yaml", "--out", tmp_path / "out", *flags, write=WRITE)
    run.reach("write")
    assert "prism" in [process.name() for process in run.family()]

    run.process.send_signal(number)

    assert run.wait() in (130, -signal.SIGKILL)
    wait_for(lambda: not run.family())
