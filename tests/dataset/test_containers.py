"""What every container must do. A new one is tested here as soon as it is listed."""

import json
import shutil
from itertools import islice
from pathlib import Path

import numpy as np
import pytest
from helpers import NO_SPLITS, build, manifest, one_hot, random_bases, write_fasta, write_rows

import genobeam
from genobeam import Feature, ValidationError
from genobeam.dataset.containers import CONTAINERS
from genobeam.reading import order
from genobeam.validation.read_back import READ_BACKS

BASES, COUNT = random_bases(30_000), 90
FEATURES = {
    "note": Feature("string", make=lambda window: "é" * (window["start"] % 97)),
    "pair": Feature("int64", 2, make=lambda window: [-(window["start"] % 2), window["start"] ** 3]),
    "wide": Feature(  # too wide for the report to compare its columns as tracks
        "float16", 20_002, make=lambda window: np.full(20_002, window["start"] % 9, "e")
    ),
}


def genome_of(window):
    """What a Parquet dataset has of itself."""
    return "genome"


def start_of(label):
    return 301 * label


@pytest.fixture(scope="module")
def stored_as(tmp_path_factory):
    """Builds the same records, whose Examples differ in size, once in each format."""
    folder = tmp_path_factory.mktemp("containers")
    rows = [("c", start_of(n), start_of(n) + 20, "train", n) for n in range(COUNT)]
    job = {
        "fasta": write_fasta(folder / "genome.fa", {"c": BASES}),
        "intervals": write_rows(folder / "rows.bed", rows),
        "label_column": 5,
        "length": 20,
        "records_per_shard": 16,
    }

    def stored_as(name):
        if name == "zarr":
            pytest.importorskip("zarr")
        if not (folder / name).exists():
            encoding = CONTAINERS[name].encoding or "index"
            genome = {} if name == "parquet" else {"genome": Feature("string", make=genome_of)}
            options = {"format": name, "encoding": encoding, "features": FEATURES | genome}
            build(out=folder / name, **options, **job, **NO_SPLITS)
        return genobeam.open_dataset(folder / name)

    return stored_as


@pytest.fixture(params=CONTAINERS)
def dataset(request, stored_as):
    return stored_as(request.param)


def check(record):
    start = start_of(record["label"])
    assert (record["chrom"], record["start"], record["note"]) == ("c", start, "é" * (start % 97))
    assert np.array_equal(record["sequence"], one_hot(BASES[start : start + 20]))
    assert record["pair"].tolist() == [-(start % 2), start**3]
    assert record["wide"].shape == (20_002,) and (record["wide"] == start % 9).all()


def test_every_container_has_a_read_back():
    assert READ_BACKS.keys() == CONTAINERS.keys()


def test_records_come_in_order_and_by_any_positions(dataset):
    streamed = list(dataset.numpy("train"))
    assert sorted(record["label"] for record in streamed) == list(range(COUNT))
    for record in streamed:
        check(record)
    for positions in ([40], [17, 18, 25], [89, 0, 33, 0, 32]):
        for at, record in zip(
            positions, dataset.records("train").__getitems__(positions), strict=True
        ):
            assert record["label"] == streamed[at]["label"]
            check(record)


@pytest.mark.parametrize("features", [None, ["label"]])
def test_the_shuffled_order_owes_nothing_to_the_container_or_the_features(
    dataset, stored_as, features, monkeypatch
):
    """The buffer holds four or five records, as their text and numbers decide."""
    monkeypatch.setattr(order, "BUFFER_BYTES", 4 * 40_430)
    usual = stored_as("tfrecord").numpy("train", shuffle=True)
    expected = [record["label"] for record in islice(usual, 80)]
    assert len(usual.state_dict()["logs"]["records"]) > 20
    stopped, resumed = (dataset.numpy("train", shuffle=True, features=features) for _ in range(2))
    before = list(islice(stopped, 31))
    resumed.load_state_dict(stopped.state_dict())
    assert [record["label"] for record in [*before, *islice(resumed, 49)]] == expected


def test_a_replaced_dataset_gives_no_more_records(dataset, tmp_path, monkeypatch):
    monkeypatch.setattr("genobeam.dataset.layout._SECONDS_BETWEEN_LOOKS", 0)
    copy = genobeam.open_dataset(shutil.copytree(dataset.path, tmp_path / "copy"))
    records, stream = copy.records("train"), iter(copy.numpy("train", batch_size=2))
    records[0], next(stream)
    Path(copy.path, "manifest.json").write_text("{}")
    for read in (lambda: records[1], lambda: next(stream)):
        with pytest.raises(ValidationError, match="was replaced"):
            read()


def test_a_damaged_shard_is_reported_by_validation_and_by_the_readers(dataset, cli, tmp_path):
    copy = shutil.copytree(dataset.path, tmp_path / "copy")
    shard = copy / dataset.metadata["shards"][0]["file"]
    content = bytearray(shard.read_bytes())
    for at in range(len(content) // 4, len(content) // 2):
        content[at] ^= 0xFF
    shard.write_bytes(content)
    result = cli("validate", copy)
    assert result.status == 1 and str(shard) in result.err and "Unexpected" not in result.err
    damaged = genobeam.open_dataset(copy)
    for records in (damaged.numpy("train"), damaged.records("train")):
        with pytest.raises(ValidationError, match=str(shard.parent)):
            list(records)


@pytest.mark.parametrize("name", CONTAINERS)
def test_records_of_varying_length_are_stored_whole_or_refused(name, tmp_path):
    contigs = {"a": BASES[:30], "b": BASES[30:47]}
    job = {"fasta": write_fasta(tmp_path / "genome.fa", contigs), "variable_length": True}
    try:
        dataset = build(out=tmp_path / "out", format=name, **job, **NO_SPLITS)
    except genobeam.InputError as error:
        assert name != "tfrecord" and "length" in str(error)
    else:
        found = {record["chrom"]: record["sequence"].tolist() for record in dataset.numpy("train")}
        assert found == {contig: one_hot(bases).tolist() for contig, bases in contigs.items()}


def test_zarr_reads_only_the_arrays_that_are_asked_for(stored_as, tmp_path):
    copy = shutil.copytree(stored_as("zarr").path, tmp_path / "copy")
    (copy / "examples/train.zarr/wide/zarr.json").write_text("spoiled")
    dataset = genobeam.open_dataset(copy)
    assert dataset.records("train", features=["sequence"])[3].keys() == {"sequence"}
    assert len(list(dataset.numpy("train", features=["label"], shuffle=True))) == COUNT
    with pytest.raises(ValidationError, match=r"wide/zarr\.json is damaged"):
        dataset.records("train")[3]


@pytest.mark.parametrize("change", [{"container": "tape"}, {"compression": "zstd"}])
def test_an_unknown_container_or_compression_is_refused(stored_as, tmp_path, change):
    content = manifest(Path(stored_as("tfrecord").path)) | change
    (tmp_path / "manifest.json").write_text(json.dumps(content))
    with pytest.raises(ValidationError, match="is damaged, or needs a later genobeam"):
        genobeam.open_dataset(tmp_path)
