"""genobeam's own code leaves the program that calls `genobeam.build` as it found it."""

import json
import logging
import os
import random
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from unittest.mock import Mock

import pytest
from helpers import build, random_bases, shard_bytes, write_fasta, write_rows

from genobeam.jobs import stages

HOST = """
import json, logging, os, random, signal, sys, tempfile, threading, time, warnings
import numpy, genobeam

def threads():
    # Beam keeps its own idle threads for its next pipeline.
    return sum("apache_beam" not in type(thread).__module__ for thread in threading.enumerate())

def state():
    return {
        "root logger": [logging.root.level, len(logging.root.handlers)],
        "random": hash(random.getstate()),
        "numpy": str(numpy.random.get_state()),
        "environment": dict(os.environ),
        "hooks": str([sys.excepthook, threading.excepthook, warnings.showwarning]),
        "signals": [str(signal.getsignal(number)) for number in signal.valid_signals()],
        "filters of Python's own warnings": [
            str(rule) for rule in warnings.filters if rule[2].__module__ == "builtins"
        ],
        "threads": threads(),
        "temporary files": os.listdir(tempfile.gettempdir()),
    }

before = state()
genobeam.build(fasta="genome.fa", out="out", length=100, workers=2)
deadline = time.monotonic() + 10
while threads() > before["threads"] and time.monotonic() < deadline:
    time.sleep(0.05)
print(json.dumps([before, state()]))
"""


@pytest.fixture
def genome(tmp_path):
    return write_fasta(tmp_path / "genome.fa", {"chr1": random_bases(5000)})


def test_a_build_on_worker_processes_leaves_no_mark_on_its_caller(genome, tmp_path, monkeypatch):
    (tmp_path / "temporary").mkdir()
    monkeypatch.setenv("TMPDIR", str(tmp_path / "temporary"))
    monkeypatch.delenv("TF_CPP_MIN_LOG_LEVEL")
    (tmp_path / "script.py").write_text(HOST)  # it has no guard for __main__
    command = [sys.executable, "-W", "ignore::FutureWarning", "script.py"]  # of an old Beam's gRPC
    done = subprocess.run(command, cwd=tmp_path, capture_output=True)
    assert (done.returncode, done.stderr) == (0, b"")
    before, after = json.loads(done.stdout)
    assert after == before


def test_two_builds_in_threads_leave_logging_alone(genome, tmp_path, monkeypatch):
    """The first to start ends while the second is still writing."""
    first_writes, second_writes, first_ended = (threading.Event() for _ in range(3))
    write_shard = stages.write_shard

    def held(staged, *arguments):
        is_first = staged.output.folder.endswith("first")
        (first_writes if is_first else second_writes).set()
        assert (second_writes if is_first else first_ended).wait(60)
        return write_shard(staged, *arguments)

    monkeypatch.setattr(stages.WRITE, "task", held)
    monkeypatch.setattr(logging.root, "handlers", [])
    with ThreadPoolExecutor() as threads:
        first = threads.submit(build, fasta=genome, out=tmp_path / "first", length=100)
        assert first_writes.wait(60)
        second = threads.submit(build, fasta=genome, out=tmp_path / "second", length=100)
        first.result()
        first_ended.set()
        second.result()

    assert shard_bytes(tmp_path / "first") == shard_bytes(tmp_path / "second")
    assert logging.root.handlers == []


def test_a_build_in_a_thread_does_not_rewind_the_programs_random(genome, tmp_path, monkeypatch):
    writes, drew, write_shard = threading.Event(), threading.Event(), stages.write_shard

    def held(*arguments):
        writes.set()
        assert drew.wait(60)
        return write_shard(*arguments)

    monkeypatch.setattr(stages.WRITE, "task", held)
    before = random.getstate()
    with ThreadPoolExecutor() as threads:
        building = threads.submit(build, fasta=genome, out=tmp_path / "out", length=100)
        assert writes.wait(60)
        random.random()
        drew.set()
        building.result()
    assert random.getstate() != before


def test_beams_own_flags_can_ask_for_threads(genome, tmp_path, monkeypatch):
    together, write_shard = threading.Barrier(2), stages.write_shard

    def in_pairs(*arguments):
        together.wait(60)
        return write_shard(*arguments)

    job = {"fasta": genome, "length": 100, "valid": 0, "test": 0, "records_per_shard": 25}
    build(**job, out=tmp_path / "alone")
    monkeypatch.setattr(stages.WRITE, "task", counted := Mock(wraps=in_pairs))
    flags = ["--direct_num_workers=2", "--direct_running_mode=multi_threading"]
    build(**job, out=tmp_path / "threads", workers=None, beam_flags=flags)
    assert counted.call_count == 2
    assert shard_bytes(tmp_path / "threads") == shard_bytes(tmp_path / "alone")


@pytest.mark.parametrize(
    ("flag", "meant"),
    [("--tracks", "--targets"), ("--threads", "--workers"), ("--flinky_thing", None)],
)
def test_beams_flags_are_suggested_only_for_a_near_miss(cli, flag, meant):
    hint = f" Did you mean {meant}?" if meant else ""
    error = f"Error: Neither genobeam nor Beam has a flag '{flag}'.{hint}\n"
    assert cli("build", flag, "x") == (2, "", error)


@pytest.fixture
def surprising(tmp_path):
    """A job with an IUPAC code, a tile to drop, deep coverage, and a track that is all zero."""
    bases = random_bases(900) + "R" + random_bases(99, 1) + "N" * 100
    runs = {"deep": 5000, "flat": 0}
    return {
        "fasta": str(write_fasta(tmp_path / "g.fa", {"chr1": bases})),
        "targets": [
            str(write_rows(tmp_path / f"{name}.bedGraph", [("chr1", 0, 1000, value)]))
            for name, value in runs.items()
        ],
        "out": str(tmp_path / "out"),
    } | {"length": 100, "bin": 100, "valid": 0, "test": 0}


FACTS = ["Dropped 1 of 11 windows", "stored as float32", "zero in every bin of every record: flat"]


def run_transform(transform):
    import apache_beam as beam
    from apache_beam.runners.portability.fn_api_runner import FnApiRunner

    with beam.Pipeline(FnApiRunner()) as pipeline:
        pipeline | transform


@pytest.mark.parametrize("way", ["build", "BuildDataset"])
def test_python_is_told_once_of_what_is_surprising(surprising, caplog, way):
    from genobeam.transforms import BuildDataset, ValidateDataset

    for expected in ([*FACTS, "IUPAC"], FACTS):  # the second time, it is up to date
        caplog.clear()
        build(**surprising) if way == "build" else run_transform(BuildDataset(**surprising))
        assert [caplog.text.count(words) for words in expected] == [1] * len(expected)
    caplog.clear()
    run_transform(ValidateDataset(surprising["out"]))
    assert FACTS[-1] in caplog.text


def test_a_build_in_a_notebook_shows_its_notes_and_nothing_else(surprising, tmp_path):
    from jupyter_client import KernelManager

    manager, shown = KernelManager(transport="ipc", ip=str(tmp_path / "k")), []
    # Google's cloud packages, which Beam imports, warn of the old grpcio that an old Beam pins.
    manager.start_kernel(env=os.environ | {"PYTHONWARNINGS": "ignore::FutureWarning"})
    client = manager.client()
    try:
        client.start_channels()
        client.wait_for_ready(120)
        cell = f"import genobeam; dataset = genobeam.build(**{surprising!r}, workers=2)"
        reply = client.execute_interactive(cell, output_hook=shown.append, timeout=300)
    finally:
        client.stop_channels()
        manager.shutdown_kernel(now=True)
    assert reply["content"]["status"] == "ok"
    assert {message["msg_type"] for message in shown} == {"status", "execute_input", "stream"}
    text = "".join(message["content"].get("text", "") for message in shown)
    assert all(words in text for words in FACTS)
    assert all(line.startswith(("Note: ", "Warning: ")) for line in text.splitlines())


@pytest.mark.parametrize(
    ("first", "expected"), [("pass", "grows gpu0\n"), ("import tensorflow", "")]
)
def test_tensorflow_leaves_a_gpus_memory_free_unless_the_caller_set_it_up(
    tmp_path, first, expected
):
    (tmp_path / "tensorflow.py").write_text(
        "from unittest.mock import Mock\n"
        "config = Mock(list_physical_devices={'GPU': ['gpu0']}.get)\n"
        "config.experimental.set_memory_growth = lambda gpu, on: on and print('grows', gpu)\n"
    )
    command = [sys.executable, "-c", f"{first}; from genobeam import imports; imports.tensorflow()"]
    assert subprocess.check_output(command, cwd=tmp_path, text=True) == expected
