"""How many tasks a local build runs at once, where memory is short."""

import threading

import pytest
from helpers import random_bases, write_fasta

from genobeam.pipeline import runners
from genobeam.pipeline.cli.main import main
from genobeam.pipeline.runners import local


@pytest.mark.parametrize(("gibibytes", "record", "count"), [(16, 68e6, 18), (4, 420e6, 1)])
def test_large_records_leave_room_for_fewer_workers(monkeypatch, gibibytes, record, count):
    monkeypatch.setattr(runners, "usable_memory", lambda: gibibytes << 30)
    assert runners.workers_that_fit(int(record)) == count


@pytest.mark.parametrize(("flags", "is_held_back"), [([], True), (["--workers", "2"], False)])
def test_only_the_default_gives_way_to_memory(tmp_path, monkeypatch, capfd, flags, is_held_back):
    monkeypatch.setattr(runners, "usable_memory", lambda: 1 << 30)
    monkeypatch.setattr(local, "usable_cores", lambda: 2)
    run_task, meeting, met = local.run_task, threading.Barrier(2), []

    def meet(stage, *given):
        if stage.name == "write" and not met:
            try:
                meeting.wait(0.3 if is_held_back else 30)
                met.append(True)
            except threading.BrokenBarrierError:
                met.append(False)
        return run_task(stage, *given)

    monkeypatch.setattr(local, "run_task", meet)
    fasta = write_fasta(tmp_path / "g.fa", {"c": random_bases(20_000)})
    command = ["build", "--fasta", str(fasta), "--length", "100", "--out", str(tmp_path / "out")]
    command += ["--format", "zarr", "--direct_running_mode", "multi_threading"]
    assert main([*command, *flags]) == 0
    assert met[0] != is_held_back
    assert ("Using 1 of 2 cores" in capfd.readouterr().err) == is_held_back
