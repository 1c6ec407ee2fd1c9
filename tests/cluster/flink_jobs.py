"""Beam jobs on Flink, for `make test-flink`. They have never been run (docs/how-to/clusters.md)."""

import os
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest
from cluster import flink
from cluster.rig import SHARD_UPLOAD, local_files, wait_until
from cluster.servers import WORK


@pytest.fixture
def cluster(relays):
    with flink.cluster() as cluster:
        yield cluster


def test_a_build_with_tracks_gives_the_local_bytes(cluster, cli, inputs, expected, tmp_path):
    words = ["build", inputs / "job.yaml", "--out", tmp_path / "out", *cluster.flags]
    assert cli(*words).status == 2
    result = cli(*words, "--shared-paths", "--workers", "2")
    assert result.status == 0, result.err
    assert local_files(tmp_path / "out") == expected


def test_on_s3_both_task_managers_work(cluster, cli, s3, expected):
    result = cli(*s3.build(*cluster.flags, "--workers", "2"))
    assert result.status == 0, result.err
    assert s3.files() == expected
    copies = (WORK / "run").glob("taskmanager-*/cache/genomes/*/genome.fa")
    assert sorted(path.parents[3].name for path in copies) == ["taskmanager-1", "taskmanager-2"]


def test_a_job_survives_the_loss_of_a_task_manager_or_resumes(cluster, cli, s3, expected):
    with ThreadPoolExecutor() as threads:
        with s3.relay.stalling(SHARD_UPLOAD, skip=2, times=2, then="drop") as held:
            first = threads.submit(cli, *s3.build(*cluster.flags, "--workers", "2"))
            wait_until(lambda: len(held) == 2 or first.done())
            assert not first.done(), first.result().err
            os.killpg(cluster.pids["taskmanager-1"], signal.SIGKILL)
        status = first.result().status
    if status != 0:
        rerun = cli(*s3.build(*cluster.flags, "--parallelism=1", "--json"))
        assert rerun.json["status"] == "resumed", rerun.err
    assert s3.files() == expected
