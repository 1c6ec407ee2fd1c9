"""Targets that float16 cannot hold, on every way into a dataset and out of it."""

import shutil
from unittest.mock import Mock

import apache_beam as beam
import numpy as np
import pytest
from apache_beam.runners.portability.fn_api_runner import FnApiRunner
from helpers import NO_SPLITS, build, manifest, random_bases, shard_bytes, write_bigwig, write_fasta
from tracks.per_base import flags, inputs

import genobeam
from genobeam import InputError
from genobeam.jobs import stages
from genobeam.transforms import AddTargets, ReadWindows, ToExample, WriteDataset

SIZE, LENGTH, WIDTH = 64_000, 64, 16
SPIKE = 31_776
"""The start of the one deep bin, which no sample of the windows has."""


def sums(depth, spike=None):
    """Each bin's sum, by window."""
    values = np.full(SIZE // WIDTH, float(np.float32(depth)) * WIDTH)
    values[SPIKE // WIDTH] = float(np.float32(spike or depth)) * WIDTH
    return values.reshape(-1, LENGTH // WIDTH)


def track(path, depth, spike=None):
    runs = [(0, SPIKE, depth), (SPIKE, SPIKE + WIDTH, spike or depth), (SPIKE + WIDTH, SIZE, depth)]
    return write_bigwig(path, {"c": SIZE}, [("c", *run) for run in runs])


def stored(dataset, reader="numpy", **options):
    batch = next(iter(getattr(dataset, reader)("train", batch_size=SIZE // LENGTH, **options)))
    return np.asarray(batch["target"])[np.argsort(np.asarray(batch["start"]))]


def dtype_of(folder):
    return manifest(folder)["schema"]["features"]["target"]["dtype"]


@pytest.fixture
def job(tmp_path, cache):
    fasta = write_fasta(tmp_path / "g.fa", {"c": random_bases(SIZE)})
    return {"fasta": fasta, "length": LENGTH, "bin": WIDTH, "out": tmp_path / "out"} | NO_SPLITS


@pytest.fixture
def tracks(tmp_path):
    return [track(tmp_path / "a.bw", 0.1), track(tmp_path / "b.bw", 3, 4100.0625)]


BOTH = np.stack([sums(0.1), sums(3, 4100.0625)], axis=-1).astype(np.float32)


@pytest.mark.parametrize("container", ["tfrecord", "zarr"])
def test_one_deep_bin_makes_every_target_float32(cli, job, tracks, container):
    words = ["build", *flags(job), "--format", container, "--targets", *tracks, "--workers", 1]
    result = cli(*words, "--records-per-shard", 400)
    assert result.status == 0, result.err
    assert "as float32" in result.out
    assert "cannot hold b (up to 65,601)" in " ".join((result.out + result.err).split())
    assert manifest(job["out"])["saturated"] == [0, 0]
    dataset = genobeam.open_dataset(job["out"])
    np.testing.assert_array_equal(stored(dataset), BOTH)
    turned = stored(dataset, reverse_complement="always", channels_first=True)
    np.testing.assert_array_equal(turned, BOTH[:, ::-1].swapaxes(1, 2))
    assert max(record["target"].max() for record in dataset.records("train")) == 65_601
    assert "65,601" in (job["out"] / "report.html").read_text()
    assert "could not be made" not in result.out + result.err
    assert cli("validate", job["out"], "--deep").status == 0


def test_cached_bins_give_each_dataset_its_own_dtype(job, tracks, tmp_path):
    for name, chosen, dtype in [("1", [0], "f2"), ("2", [0, 1], "f4"), ("3", [0], "f2")]:
        dataset = build(**job | {"out": tmp_path / name}, targets=[tracks[n] for n in chosen])
        assert dtype_of(tmp_path / name) == np.dtype(dtype).name
        np.testing.assert_array_equal(stored(dataset), BOTH[..., chosen].astype(dtype))
    np.testing.assert_array_equal(stored(build(**job, targets=tracks), "tensorflow"), BOTH)


@pytest.mark.parametrize(
    ("depth", "spike", "asked", "dtype"),
    [
        (1, 4094, None, "float16"),
        (1, -4095, None, "float32"),
        (1e-10, 3e-10, None, "float32"),
        (1e-10, 1, None, "float16"),
        (128.0625, None, "float32", "float32"),
    ],
)
def test_the_largest_bin_or_the_flag_decides_the_dtype(job, tmp_path, depth, spike, asked, dtype):
    dataset = build(**job, targets=track(tmp_path / "t.bw", depth, spike), target_dtype=asked)
    assert dtype_of(job["out"]) == dtype
    np.testing.assert_array_equal(stored(dataset)[..., 0], sums(depth, spike).astype(dtype))


def test_an_infinite_bin_is_refused_unless_it_is_clipped(job, tmp_path):
    row = {"file": track(tmp_path / "t.bw", 1, np.inf), "sum_stat": "mean_sqrt", "scale": 1e-30}
    with pytest.raises(InputError, match=f"is infinite.* at c:{SPIKE}. Give it a clip"):
        build(**job | inputs(tmp_path, {"c": SIZE}, [row]))
    dataset = build(**job | inputs(tmp_path, {"c": SIZE}, [row | {"scale": 3, "clip": 50}]))
    assert np.unique(stored(dataset)).tolist() == [1, 50]


@pytest.mark.parametrize("first", [0, 1])
def test_convert_keeps_float32_and_widens_for_an_added_track(cli, job, tracks, tmp_path, first):
    build(**job, targets=tracks[first])
    more, copy = tmp_path / "more", tmp_path / "copy"
    cli("convert", job["out"], "--targets", tracks[1 - first], "--out", more, "--workers", 1)
    expected = BOTH[..., [first, 1 - first]]
    if first == 0:
        expected[..., 0] = expected[..., 0].astype(np.float16)
    cli("convert", more, "--format", "zarr", "--out", copy, "--workers", 1)
    np.testing.assert_array_equal(stored(genobeam.open_dataset(copy)), expected)
    assert cli("validate", more, "--deep").status == 0


def windows_of(pipeline, job):
    starts = range(SPIKE // LENGTH * LENGTH - 3 * LENGTH, SPIKE + 3 * LENGTH, LENGTH)
    windows = [{"chrom": "c", "start": at, "end": at + LENGTH, "strand": "+"} for at in starts]
    return pipeline | beam.Create(windows) | ReadWindows(job["fasta"])


@pytest.mark.parametrize("asked", [None, "float32"])
def test_a_pipeline_writes_float32_if_one_window_needs_it(job, tracks, asked):
    with beam.Pipeline(FnApiRunner()) as pipeline:
        binned = windows_of(pipeline, job) | AddTargets(tracks, WIDTH, target_dtype=asked)
        binned | WriteDataset(job["out"])
    assert dtype_of(job["out"]) == "float32"
    expected = BOTH[SPIKE // LENGTH - 3 : SPIKE // LENGTH + 4].copy()
    if asked is None:
        expected[np.arange(7) != 3] = expected[np.arange(7) != 3].astype(np.float16)
    np.testing.assert_array_equal(stored(genobeam.open_dataset(job["out"])), expected)


def test_examples_never_mix_two_dtypes(job, tracks):
    pipeline = beam.Pipeline(FnApiRunner())
    windows_of(pipeline, job) | AddTargets(tracks, WIDTH) | ToExample()
    with pytest.raises(Exception, match="float16 in some records and float32 in others"):
        pipeline.run()


def test_a_second_add_targets_is_refused(job, tracks):
    binned = windows_of(beam.Pipeline(FnApiRunner()), job) | AddTargets(tracks[0], WIDTH)
    with pytest.raises(InputError, match="would discard the tracks of the first"):
        binned | "Again" >> AddTargets(tracks[1], WIDTH)
    pipeline = beam.Pipeline(FnApiRunner())
    copied = windows_of(pipeline, job) | AddTargets(tracks[0], WIDTH) | beam.Map(dict)
    copied | "Again" >> AddTargets(tracks[1], WIDTH)
    with pytest.raises(Exception, match="would discard the target that the window c:"):
        pipeline.run()


def test_workers_share_the_second_binning_and_give_the_same_bytes(job, tracks, tmp_path):
    job |= {"targets": tracks, "records_per_shard": 100}
    build(**job, workers=2)
    build(**job | {"out": tmp_path / "alone"}, scratch=tmp_path / "scratch")
    assert shard_bytes(job["out"]) == shard_bytes(tmp_path / "alone")


def test_a_resumed_build_stays_float32(job, tracks, cache, monkeypatch):
    job |= {"targets": tracks, "records_per_shard": 400, "format": "zarr"}
    with monkeypatch.context() as patch:
        patch.setattr(stages, "_commit", Mock(side_effect=genobeam.GenobeamError("stopped")))
        with pytest.raises(genobeam.GenobeamError, match="stopped"):
            build(**job)
    shutil.rmtree(cache / "genobeam-entries/tracks")
    np.testing.assert_array_equal(stored(build(**job)), BOTH)
