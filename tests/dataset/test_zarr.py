"""`--format zarr`, read by the zarr package alone, and folders laid out as baskerville's."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from helpers import (
    build,
    manifest,
    one_hot,
    random_bases,
    raw_records,
    write_bigwig,
    write_fasta,
    write_rows,
    write_targets,
)

import genobeam
from genobeam import Feature, InputError, ValidationError
from genobeam.dataset.containers import zarr_groups
from genobeam.jobs import stages

zarr = pytest.importorskip("zarr")

BASES = random_bases(1600, letters="ACGTACGTACGTACGTN")
CODES = np.array(["ACGTN".index(base) for base in BASES], np.uint8)
COVERAGE = np.random.default_rng(0).integers(0, 50, (3, 200)).astype(np.float16)
STARTS = {"train": range(64, 1152, 64), "test": range(1280, 1472, 64)}


def sequences(split):
    return np.array([CODES[start : start + 64] for start in STARTS[split]])


def targets(split):
    """(records, tracks, bins), for a crop of one bin."""
    return np.array([COVERAGE[:, start // 8 + 1 : start // 8 + 7] for start in STARTS[split]])


def files(folder):
    return {
        p.relative_to(folder): p.read_bytes() for p in folder.glob("examples/**/*") if p.is_file()
    }


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    folder = tmp_path_factory.mktemp("inputs")
    for name, values in zip("abc", COVERAGE, strict=True):
        runs = [("chr1", 8 * at, 8 * at + 8, value) for at, value in enumerate(values)]
        write_bigwig(folder / f"{name}.bw", {"chr1": len(BASES)}, runs)
    tracks = [{"identifier": name, "file": f"{name}.bw", "sum_stat": "mean"} for name in "abc"]
    rows = [("chr1", at, at + 64, split, at / 4) for split in STARTS for at in STARTS[split]]
    return {
        "fasta": write_fasta(folder / "genome.fa", {"chr1": BASES}),
        "targets": write_targets(folder / "targets.txt", tracks),
        "intervals": write_rows(folder / "rows.bed", rows),
        "label_column": 5,
        "length": 64,
        "crop": 8,
        "bin": 8,
        "records_per_shard": 6,
    }


@pytest.fixture(scope="module")
def built(job, tmp_path_factory):
    return Path(build(out=tmp_path_factory.mktemp("zarr") / "out", format="zarr", **job).path)


@pytest.fixture
def copy(built, tmp_path):
    return Path(shutil.copytree(built, tmp_path / "copy"))


@pytest.fixture
def baskervilles(job, tmp_path):
    """With a chunk for each row, and no file for a row of zeros."""
    folder = tmp_path / "theirs"
    for split in STARTS:
        group = zarr.open_group(folder / f"examples/{split}.zarr", mode="w")
        values = targets(split)
        values[1] = 0
        group.create_array("sequence", data=sequences(split), chunks=(1, 64))
        group.create_array("target", data=values, chunks=(1, 3, 3))
        group.create_array("gene_presence", data=np.ones((len(values), 2), bool))
    rows = [("chr1", at + 8, at + 56, split) for split in STARTS for at in STARTS[split]]
    write_rows(folder / "sequences.bed", rows)
    shutil.copy(job["targets"], folder)
    stated = {"num_targets": 3, "seq_length": 64, "pool_width": 8, "target_length": 6}
    (folder / "statistics.json").write_text(json.dumps(stated | {"train_seqs": 17}))
    return folder


def test_the_zarr_package_finds_baskervilles_layout(built):
    mean = np.concatenate([targets(split) for split in STARTS]).mean(axis=(0, 2), dtype=float)
    for split, starts in STARTS.items():
        group = zarr.open(built / f"examples/{split}.zarr", mode="r")
        assert (group["sequence"].dtype, group["target"].dtype) == (np.uint8, np.float16)
        assert np.array_equal(group["sequence"][:], sequences(split))
        assert np.array_equal(group["target"][:], targets(split))
        assert group["target"].attrs["mean"] == pytest.approx(mean)
        assert group["label"][:].tolist() == [at / 4 for at in starts]
        assert set(group["chrom"][:].tolist()) == {"chr1"}
    assert not (built / "tfrecords").exists()


def test_it_streams_and_fetches(built, cli):
    dataset = genobeam.open_dataset(built)
    (batch,) = dataset.numpy("train", batch_size=17)
    assert np.array_equal(batch["target"], targets("train").swapaxes(1, 2))
    order = [16, 0, 7, 2, 5, 7]
    for at, record in zip(order, dataset.records("train").__getitems__(order), strict=True):
        start = STARTS["train"][at]
        assert (record["start"], record["chrom"], record["label"]) == (start, "chr1", start / 4)
        assert np.array_equal(record["sequence"], one_hot(BASES[start : start + 64]))
        assert np.array_equal(record["target"], targets("train")[at].T)
    assert cli("validate", built, "--deep").status == cli("inspect", built).status == 0


def test_convert_goes_both_ways(job, built, cli, tmp_path):
    build(out=tmp_path / "plain", encoding="index", **job)
    assert cli("convert", built, "--out", tmp_path / "back").status == 0
    assert manifest(tmp_path / "back")["container"] == "tfrecord"
    assert raw_records(tmp_path / "back") == raw_records(tmp_path / "plain")
    flags = ("--format", "zarr", "--records-per-shard", 6, "--out", tmp_path / "again")
    assert cli("convert", tmp_path / "plain", *flags).status == 0
    assert files(tmp_path / "again") == files(built)


def test_a_users_features_survive_both_ways(job, cli, tmp_path):
    features = {
        "place": Feature("int64", per="base", make=lambda w: np.arange(w["start"], w["end"])),
        "is_a": Feature("bool", make=lambda w: w["sequence"].startswith(b"A")),
        "note": Feature("string", make=lambda w: f"é{w['start']}"),
    }
    build(out=tmp_path / "zarr", format="zarr", features=features, **job)
    assert cli("convert", tmp_path / "zarr", "--out", tmp_path / "back").status == 0
    for name in ("zarr", "back"):
        records = genobeam.open_dataset(tmp_path / name).records(
            "test", reverse_complement="always"
        )
        for record, start in zip(records, STARTS["test"], strict=True):
            assert record["place"].tolist() == list(range(start + 63, start - 1, -1))
            assert (record["is_a"], record["note"]) == (BASES[start] == "A", f"é{start}")


def test_a_folder_of_baskervilles_is_read_and_converted(baskervilles, cli, tmp_path):
    expected = targets("train").swapaxes(1, 2)
    expected[1] = 0
    result = cli("convert", baskervilles, "--out", tmp_path / "out")
    assert result.status == 0 and "gene_presence" in result.err
    for folder in (baskervilles, tmp_path / "out"):
        records = genobeam.open_dataset(folder).records("train")[::-2]
        assert np.array_equal([record["target"] for record in records], expected[::-2])
        assert [record["start"] for record in records] == list(STARTS["train"][::-2])
    assert cli("validate", baskervilles).status == 0
    (baskervilles / "examples/train.zarr/sequence/c/5/0").unlink()
    with pytest.raises(ValidationError, match="sequence/c/5/0 is missing"):
        genobeam.open_dataset(baskervilles).records("train")[5]


def test_new_targets_of_baskervilles_are_converted_again(baskervilles, cli, tmp_path):
    command = ("convert", baskervilles, "--out", tmp_path / "out")
    assert cli(*command).status == cli(*command).status == 0
    zarr.open(baskervilles / "examples/train.zarr", mode="r+")["target"][9] = 7
    assert cli(*command).status == 2
    assert cli(*command, "--overwrite").status == 0
    assert (genobeam.open_dataset(tmp_path / "out").records("train")[9]["target"] == 7).all()


def test_a_lost_file_is_not_read_as_zeros_nor_a_damaged_one_at_all(copy, cli):
    (copy / "examples/train.zarr/target/c.1.0.0").unlink()
    damaged = copy / "examples/train.zarr/sequence/c.2.0"
    damaged.write_bytes(damaged.read_bytes()[:30] + b"!" + damaged.read_bytes()[31:])
    records = genobeam.open_dataset(copy).records("train")
    assert records[5]["start"] == STARTS["train"][5]
    with pytest.raises(ValidationError, match=r"target/c\.1\.0\.0 is missing"):
        records[6]
    with pytest.raises(ValidationError, match="sequence cannot be read at record 13"):
        records[13]
    result = cli("validate", copy)
    assert result.status == 1 and "2 problems" in result.err


def test_a_wrong_transposition_fails_validation_and_leaves_no_dataset(job, tmp_path, monkeypatch):
    add = zarr_groups.ArrayWriter.add

    def untransposed(self, value):
        return add(self, np.reshape(value, (3, 6)).T if np.shape(value) == (6, 3) else value)

    monkeypatch.setattr(zarr_groups.ArrayWriter, "add", untransposed)
    with pytest.raises(ValidationError, match="Validation failed"):
        build(out=tmp_path, format="zarr", **job)
    assert not list(tmp_path.glob("*.json")) + list(tmp_path.glob("examples/**/zarr.json"))


def test_a_stopped_run_resumes_and_its_tasks_may_run_twice(job, built, tmp_path, monkeypatch):
    def stop(*arguments):
        raise genobeam.GenobeamError("stopped")

    with monkeypatch.context() as patch, pytest.raises(genobeam.GenobeamError, match="stopped"):
        patch.setattr(stages, "_commit", stop)
        build(out=tmp_path, format="zarr", **job)
    with pytest.raises(ValidationError, match="is not finished"):
        genobeam.open_dataset(tmp_path)
    (tmp_path / "examples/train.zarr/label/c.1").write_bytes(b"")
    kept = tmp_path / "examples/train.zarr/target/c.0.0.0"
    before = kept.stat().st_ino
    for stage in stages.STAGES:
        monkeypatch.setattr(stage, "task", lambda *a, task=stage.task: [task(*a), task(*a)][1])
    build(out=tmp_path, format="zarr", **job)
    assert files(tmp_path) == files(built) and kept.stat().st_ino == before


def test_overwrite_changes_the_format_and_leaves_nothing_of_the_old(job, built, copy):
    records = genobeam.open_dataset(copy).records("train")
    assert records[0]["start"] == 64
    build(out=copy, overwrite=True, **job)
    assert not (copy / "examples").exists()
    with pytest.raises(ValidationError, match="was replaced"):
        records[0]
    build(out=copy, overwrite=True, format="zarr", **job)
    assert files(copy) == files(built) and not list(copy.glob("[ti]*/"))


def test_another_programs_group_is_not_overwritten(job, tmp_path):
    zarr.open_group(tmp_path / "examples/train.zarr", mode="w")
    with pytest.raises(InputError, match=r"did not write.*examples/train\.zarr"):
        build(out=tmp_path, format="zarr", **job)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"encoding": "uint8"}, "Leave --encoding out"),
        ({"compression": "gzip"}, "--compression has no effect"),
        ({"variable_length": True}, "a sequence of one length"),
    ],
)
def test_what_zarr_cannot_hold_is_refused(job, tmp_path, options, words):
    with pytest.raises(InputError, match=words):
        build(fasta=job["fasta"], out=tmp_path / "out", format="zarr", test=0, valid=0, **options)


def test_a_presets_encoding_gives_way_to_the_format(job):
    config = genobeam.BuildConfig(fasta=job["fasta"], preset="enformer", format="zarr")
    assert config.encoding == "index"
