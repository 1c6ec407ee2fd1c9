"""Processes that are killed or asked to stop."""

import json
import os
import signal
import sys

import pytest
from faults.processes import (
    BIN,
    PLAN,
    RESUME,
    SWAP,
    TENSORFLOW,
    VALIDATE,
    WRITE,
    flip_a_bit,
    looks_finished,
    tree,
    wait_for,
)


def inodes(out):
    return {path.name: path.stat().st_ino for path in out.glob("tfrecords/*")}


@pytest.mark.parametrize(
    ("gate", "shards"),
    [(PLAN, 0), (BIN, 0), (WRITE, 2), (VALIDATE, 12), (SWAP, 12)],
    ids=["plan", "bin", "write", "validate", "swap"],
)
def test_a_job_killed_at_any_stage_resumes_to_the_same_bytes(
    job, unbroken, out, start, cache, cli, gate, shards
):
    run = start(job.command(out), stage=gate)
    run.reach("stage")
    run.kill()
    assert not looks_finished(out)
    before = inodes(out)
    assert len(before) == shards

    result = cli(*job.words(out), "--json")
    assert (result.status, result.json["status"]) == (0, "resumed" if shards else "built")
    assert tree(out) == unbroken
    assert before.items() <= inodes(out).items()


def test_a_resume_keeps_sound_shards_and_rewrites_the_others(job, unbroken, out, start, tmp_path):
    run = start(job.command(out, workers=2), validate=TENSORFLOW)
    receipts = out / ".genobeam/receipts"
    wait_for(lambda: len(list(receipts.glob("*"))) == 12 or run.process.poll())
    run.kill()
    shards = out / "tfrecords"
    for path in shards.iterdir():  # keeps each inode from being used again
        os.link(path, tmp_path / path.name)
    before = inodes(out)
    flip_a_bit(shards / "train-0.tfr")
    os.truncate(shards / "train-1.tfr", 100)
    (shards / "train-2.tfr").unlink()
    (receipts / "train-3.tfr.json").unlink()
    (receipts / "train-4.tfr.json").write_text("{")

    assert job.build(out) == unbroken
    rewritten = {name for name, inode in inodes(out).items() if inode != before[name]}
    assert rewritten == {f"train-{number}.tfr" for number in range(5)}


@pytest.mark.parametrize(
    "gates",
    [{"stage": WRITE, "later": TENSORFLOW}, {"stage": (*VALIDATE[:2], 5)}],
    ids=["writer", "validator"],
)
def test_a_killed_worker_ends_the_job_with_a_clear_message(job, unbroken, out, start, gates):
    run = start(job.command(out, workers=2), **gates)
    worker = run.reach("stage")[0]
    os.kill(worker, signal.SIGKILL)

    assert run.wait() == 1  # though the other workers still stand at their gates
    assert run.message == (
        f"Error: A worker (process {worker}) was killed, probably for using too much memory. "
        f"Fewer --workers need less.\n{RESUME}\n"
    )
    assert run.family() == []
    assert not looks_finished(out)
    assert job.build(out) == unbroken


@pytest.mark.parametrize(
    ("number", "to_all"), [(signal.SIGINT, True), (signal.SIGTERM, False)], ids=["ctrl-c", "term"]
)
def test_a_stopped_job_leaves_no_process_and_says_how_to_resume(
    job, unbroken, out, start, number, to_all
):
    run = start(job.command(out, workers=2), write=WRITE, later=TENSORFLOW)
    run.reach("write", 2)
    assert len(run.family()) == 4
    (run.signal_all if to_all else run.process.send_signal)(number)

    assert (run.wait(), run.message) == (128 + number, f"Stopped. {RESUME}\n")
    assert run.family() == []
    assert not looks_finished(out)
    assert job.build(out) == unbroken


def test_workers_do_not_outlive_a_killed_command(job, out, start):
    run = start(job.command(out, workers=2), write=WRITE, later=TENSORFLOW)
    run.reach("write")
    assert len(run.family()) == 4
    importers = {pid for pid, module in run.logged("import") if module == "numpy"}
    assert importers == {run.process.pid}  # so the workers are copies of it
    run.process.kill()
    wait_for(lambda: not run.family())
    assert not looks_finished(out)


SESSION = """
import json, signal, sys, threading
import psutil
import genobeam

signal.signal(signal.SIGINT, signal.default_int_handler)
options = json.loads(sys.argv[1])
for workers in (2, 2, 1, 2):
    try:
        ending = genobeam.build(**options, workers=workers).count("train")
    except (KeyboardInterrupt, genobeam.GenobeamError) as error:
        ending = type(error).__name__
    me = psutil.Process()
    ports = [found for found in me.net_connections() if found.status == "LISTEN"]
    engines = [thread for thread in threading.enumerate() if thread.name == "genobeam-engine"]
    print(json.dumps([ending, len(me.children()), len(ports), len(engines)]), flush=True)
"""


def test_python_can_build_again_and_exit_after_a_build_was_broken(job, unbroken, out, start):
    options = json.dumps(job.options | {"out": out}, default=str)
    run = start([sys.executable, "-c", SESSION, options], write=(*WRITE[:2], 2), later=TENSORFLOW)

    def ended(builds):
        wait_for(lambda: len(run.out.splitlines()) >= builds or run.process.poll())

    first = run.reach("write", 2)
    run.signal_all(signal.SIGINT)
    ended(1)
    os.kill(min(set(run.reach("write", 4)) - set(first)), signal.SIGKILL)
    ended(2)
    assert run.process.pid in run.reach("write", 5)
    run.signal_all(signal.SIGINT)
    run.open("write")
    ended(3)
    run.open("later")

    assert (run.wait(), run.err) == (0, "")
    endings = ["KeyboardInterrupt", "GenobeamError", "KeyboardInterrupt", 468]
    assert list(map(json.loads, run.out.splitlines())) == [[end, 0, 0, 0] for end in endings]
    assert tree(out) == unbroken
