"""Builds on Prism, Beam's own portable runner, whose job server genobeam starts."""

import signal

import psutil
import pytest
from cluster.rig import local_files
from faults.processes import WRITE, wait_for

import genobeam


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
