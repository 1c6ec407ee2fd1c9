"""Jobs on a Dask cluster that exists."""

import apache_beam as beam
import distributed
import pytest
from apache_beam.options.pipeline_options import PipelineOptions
from apache_beam.runners.dask.dask_runner import DaskRunner
from cluster.rig import local_files
from helpers import shard_bytes

from genobeam.jobs import stages
from genobeam.jobs.stages import WRITE
from genobeam.pipeline.cli.main import main
from genobeam.transforms.stages import Step


@pytest.fixture(scope="module")
def address(isolated):
    """Its workers are threads of this process."""
    where = {"host": "127.0.0.1", "protocol": "tcp", "dashboard_address": "127.0.0.1:0"}
    with distributed.LocalCluster(
        n_workers=2, threads_per_worker=1, processes=False, **where
    ) as it:
        yield it.scheduler_address


@pytest.fixture
def flags(address):
    return ["--runner", "DaskRunner", "--dask_client_address", address, "--shared-paths"]


def test_build_and_convert_give_local_bytes(flags, inputs, local, expected, tmp_path):
    assert main(["build", f"{inputs}/job.yaml", "--out", f"{tmp_path}/built", *flags]) == 0
    assert local_files(tmp_path / "built") == expected

    convert = ["convert", str(local), "--encoding", "index", "--out"]
    assert main([*convert, f"{tmp_path}/here", "--workers", "1"]) == 0
    assert main([*convert, f"{tmp_path}/there", *flags]) == 0
    assert shard_bytes(tmp_path / "there") == shard_bytes(tmp_path / "here")


def test_a_tasks_error_reaches_the_user(flags, inputs, tmp_path, monkeypatch, capfd):
    def full(*_):
        raise OSError(28, "No space left on device", "/shared")

    monkeypatch.setattr(stages.WRITE, "task", full)
    assert main(["build", f"{inputs}/job.yaml", "--out", f"{tmp_path}/out", *flags]) == 1
    assert "Error: /shared: No space left on device" in capfd.readouterr().err


def test_beams_stock_dask_runner_does_not_pass_over_a_step(address, tmp_path):
    def touch(stage, staged, name):
        (tmp_path / name).touch()

    options = PipelineOptions([f"--dask_client_address={address}", "--no_pipeline_type_check"])
    with beam.Pipeline(DaskRunner(), options) as pipeline:
        pipeline | beam.Create(["a", "b"]) | Step(WRITE, None, touch)
    pipeline.result.client.close()
    assert sorted(path.name for path in tmp_path.iterdir()) == ["a", "b"]


@pytest.mark.parametrize(
    ("given", "words"),
    [
        ([], "DaskRunner needs --dask_client_address"),
        (["--dask_client_address=127.0.0.1:1"], "add --shared-paths"),
        (["--dask_client_address=127.0.0.1:1", "--no-wait"], "--no-wait does not go with Dask"),
        (["--dask_partition_size=5"], "--dask_partition_size has no effect"),
        (["--cluster", "slurm"], "--cluster does not go with --runner"),
    ],
)
def test_flags_that_cannot_work_are_refused(inputs, tmp_path, capfd, given, words):
    job = ["build", f"{inputs}/job.yaml", "--out", f"{tmp_path}/out"]
    assert main([*job, "--runner", "DaskRunner", *given]) == 2
    assert words in capfd.readouterr().err
