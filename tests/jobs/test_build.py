import gzip
import hashlib
import json
import shutil

import apache_beam as beam
import numpy as np
import pytest
import tensorflow as tf
from apache_beam.runners.portability.fn_api_runner import FnApiRunner
from helpers import (
    NO_SPLITS,
    build,
    fasta_text,
    manifest,
    one_hot,
    random_bases,
    raw_records,
    shard_paths,
    write_rows,
)

import genobeam
from genobeam.records.encodings import ENCODINGS
from genobeam.transforms import OneHotEncode, ReadWindows, ToExample


def test_tensorflow_alone_reads_float32_records_with_a_label(cli, out, tmp_path):
    bases = random_bases(400_000)
    fasta = tmp_path / "genome.fa.gz"
    fasta.write_bytes(gzip.compress(fasta_text({"X": bases}).encode(), 1))
    bed = write_rows(tmp_path / "b", [("X", 70_000, 70_002, 1), ("X", 300_000, 300_002, 0)])
    flags = ["--encoding", "float32", "--compression", "none", "--label-column", "4"]
    splits = ["--valid", "0", "--test", "0"]
    assert (
        cli("build", "--fasta", fasta, "--intervals", bed, "--out", out, *flags, *splits).status
        == 0
    )

    def parse(serialized):
        features = {
            "sequence": tf.io.FixedLenFeature((), tf.string),
            "label": tf.io.FixedLenFeature((), tf.int64),
        }
        parsed = tf.io.parse_single_example(serialized, features)
        return parsed["label"], tf.reshape(
            tf.io.decode_raw(parsed["sequence"], tf.float32), (131072, 4)
        )

    files = tf.io.gfile.glob(f"{out}/tfrecords/train-*.tfr")
    found = dict(tf.data.TFRecordDataset(files).map(parse).as_numpy_iterator())
    for label, centre in ((1, 70_001), (0, 300_001)):
        np.testing.assert_array_equal(found[label], one_hot(bases[centre - 65536 : centre + 65536]))


@pytest.mark.parametrize("compression", ["zlib", "gzip", "none"])
@pytest.mark.parametrize("encoding", ENCODINGS)
def test_every_stored_form_reads_back_as_the_same_bases(fasta, bases, out, encoding, compression):
    options = {"encoding": encoding, "compression": compression, "length": 333, "max_n": 1}
    dataset = build(fasta=fasta, out=out, **options, **NO_SPLITS)
    records = list(dataset.tensorflow("train").as_numpy_iterator())
    assert len(records) == dataset.count() == 4
    for record in records:
        letters = bases[record["chrom"].decode()][record["start"] : record["end"]]
        np.testing.assert_array_equal(record["sequence"], one_hot(letters))


def test_the_manifest_and_statistics_describe_the_files(fasta, out):
    build(fasta=fasta, out=out, length=60, crop=5, records_per_shard=10, compression_level=9)
    stated = manifest(out)
    on_disk = {str(path.relative_to(out)) for path in out.rglob("*") if path.is_file()}
    indexes = [part for shard in stated["shards"] for part in shard["parts"]]
    listed = stated["shards"] + indexes + stated["files"]
    assert on_disk == {info["file"] for info in listed} | {"manifest.json", "report.html"}
    for info in listed:
        content = (out / info["file"]).read_bytes()
        assert (info["size"], info["sha256"]) == (len(content), hashlib.sha256(content).hexdigest())
    counts = {split: len(raw_records(out, split)) for split in ("train", "valid", "test")}
    assert stated["splits"] == counts
    assert json.loads((out / "statistics.json").read_text()) == {
        "num_targets": 0,
        "seq_length": 60,
        "seq_1hot": False,
        "pool_width": None,
        "crop_bp": 5,
        "target_length": 0,
        **{f"{split}_seqs": count for split, count in counts.items()},
    }
    assert stated["schema"]["features"]["sequence"] == {
        "type": "bytes",
        "dtype": "uint8",
        "shape": [60, 4],
        "per": "base",
        "axis": {"offset": 0, "step": 1, "count": 60},
        "channels": "bases",
        "first_track": 0,
        "between_bases": False,
        "role": "sequence",
    }


def test_the_fingerprint_follows_content_and_not_paths(fasta, tmp_path):
    def fingerprint(name, **options):
        build(**{"fasta": fasta, "out": tmp_path / name, "length": 100} | options)
        return manifest(tmp_path / name)["fingerprint"]

    moved = shutil.copy(fasta, tmp_path / "moved.fa")
    same = fingerprint("b", fasta=moved, stride=100, max_n=0.1, valid=0.1, lease_seconds=5)
    assert fingerprint("a") == same != fingerprint("c", seed=1)


def test_shards_are_sized_by_bytes(cli, tmp_path):
    (tmp_path / "g.fa").write_text(">a\n" + "ACGT" * 2**20 + "\n")
    flags = ["plan", "--json", "--fasta", tmp_path / "g.fa", "--valid", "0", "--test", "0"]
    assert cli(*flags, "--encoding", "index").json["shards"] == 1
    planned = cli(*flags, "--encoding", "float32", "--compression", "none").json
    assert planned["shards"] == 3
    assert planned["estimated_bytes"] == pytest.approx(16 * 2**22, rel=0.001)


@pytest.mark.parametrize("encoding", ["uint8", "bits"])
def test_the_public_transforms_give_the_records_of_build(fasta, out, tmp_path, encoding):
    rows = [("chr2", 290, 310, "a", 0.5, "-"), ("chr3", 0, 10, "b", 2, "+")]
    options = {"length": 51, "stranded": True, "label_column": 5, "encoding": encoding}
    build(fasta=fasta, out=out, intervals=write_rows(tmp_path / "b", rows), **options, **NO_SPLITS)
    windows = [
        {"chrom": "2", "start": 274, "end": 325, "strand": "-", "name": "a", "label": 0.5},
        {"chrom": "chr3", "start": -20, "end": 31, "name": "b", "label": 2.0},
    ]
    with beam.Pipeline(FnApiRunner()) as pipeline:
        examples = (
            pipeline
            | beam.Create(windows)
            | ReadWindows(fasta)
            | OneHotEncode(encoding)
            | ToExample()
        )
        examples | beam.io.WriteToTFRecord(str(tmp_path / "own"), shard_name_template="")
    own = tf.data.TFRecordDataset(str(tmp_path / "own")).as_numpy_iterator()
    built = tf.data.TFRecordDataset(str(shard_paths(out, "train")[0]), "ZLIB").as_numpy_iterator()
    assert sorted(own) == sorted(built)


def test_a_dataset_can_be_moved(cli, fasta, out, tmp_path):
    count = build(fasta=fasta, out=out, length=100).count("train")
    moved = out.rename(tmp_path / "some where [1]")
    assert cli("validate", moved, "--deep").status == 0
    assert len(list(genobeam.open_dataset(moved).numpy("train"))) == count
