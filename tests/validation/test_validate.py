import hashlib
import json
import shutil
import zlib
from functools import partial

import numpy as np
import pytest
import tensorflow as tf
from helpers import NO_SPLITS, build, fasta_text, manifest, write_rows

from genobeam import ValidationError, one_hot_encode
from genobeam.inputs import genome
from genobeam.jobs import source
from genobeam.records import encodings
from genobeam.tracks.binning import Grid

SHARD = "tfrecords/train-1.tfr"

UINT8 = encodings.ENCODINGS["uint8"]


@pytest.fixture(scope="module")
def sound(fasta, tmp_path_factory):
    folder = tmp_path_factory.mktemp("sound") / "dataset"
    build(fasta=fasta, out=folder, length=100, records_per_shard=5, **NO_SPLITS)
    return folder


@pytest.fixture
def dataset(sound, tmp_path):
    return shutil.copytree(sound, tmp_path / "dataset")


def rewrite(path, change):
    records = list(tf.data.TFRecordDataset(str(path), "ZLIB").as_numpy_iterator())
    with tf.io.TFRecordWriter(str(path), "ZLIB") as writer:
        for record in change(records):
            writer.write(record)


def with_feature(name, change):
    def apply(records):
        example = tf.train.Example.FromString(records[3])
        values = example.features.feature[name].bytes_list.value
        if change is None:
            del example.features.feature[name]
        else:
            values[0] = change(values[0])
        return [*records[:3], example.SerializeToString(), *records[4:]]

    return lambda path: rewrite(path, apply)


def flip(path, at):
    content = bytearray(path.read_bytes())
    content[at] ^= 4
    path.write_bytes(content)


def swap(path):
    other = path.with_name("train-0.tfr")
    first, second = path.read_bytes(), other.read_bytes()
    path.write_bytes(second)
    other.write_bytes(first)


def bless(dataset):
    """Makes the manifest's checksums true again, so that only reading the records can tell."""
    stated = manifest(dataset)
    for shard in stated["shards"]:
        content = (dataset / shard["file"]).read_bytes()
        shard.update(size=len(content), sha256=hashlib.sha256(content).hexdigest())
    (dataset / "manifest.json").write_text(json.dumps(stated))


def corrupt_inside(path):
    content = bytearray(zlib.decompress(path.read_bytes()))
    content[700] ^= 1
    path.write_bytes(zlib.compress(content))


DAMAGE = {
    "empty": (lambda path: path.write_bytes(b""), "has 0 records, not 5"),
    "cut in half": (lambda path: path.write_bytes(path.read_bytes()[:200]), "cannot be read at"),
    "bit-flipped": (corrupt_inside, "cannot be read at record 1 "),
    "swapped": (swap, "as planned"),
    "short of a record": (lambda path: rewrite(path, lambda r: r[:-1]), "has 4 records, not 5"),
    "a record too long": (lambda path: rewrite(path, lambda r: r + r[:1]), "more than its 5"),
    "reordered": (lambda path: rewrite(path, lambda r: r[::-1]), "as planned"),
    "two bases at once": (
        with_feature("sequence", lambda s: b"\1\1\0\0" + s[4:]),
        "record 3: its sequence is not a legal",
    ),
    "a short sequence": (with_feature("sequence", lambda s: s[4:]), "cannot be read at record 3 "),
    "a missing feature": (with_feature("strand", None), "Feature: strand"),
}


@pytest.mark.parametrize("kind", DAMAGE)
def test_a_damaged_shard_is_named_with_or_without_its_checksum(cli, dataset, kind):
    damage, words = DAMAGE[kind]
    damage(dataset / SHARD)
    result = cli("validate", dataset)
    assert result.status == 1 and SHARD in result.err and "train-2" not in result.err
    bless(dataset)
    result = cli("validate", dataset)
    assert result.status == 1 and SHARD in result.err and words in result.err


@pytest.mark.parametrize("kind", ["two bases at once", "a short sequence", "a missing feature"])
def test_the_faulty_record_and_its_window_are_named_beside_a_wrong_checksum(cli, dataset, kind):
    DAMAGE[kind][0](dataset / SHARD)
    chrom, start, end, _ = (dataset / "sequences.bed").read_text().splitlines()[5 + 3].split()
    message = " ".join(cli("validate", dataset).err.split())
    assert "record 3" in message and f"Its window is {chrom}:{start}-{end}." in message


def test_a_shard_cut_or_flipped_at_any_point_is_named(cli, dataset):
    path = dataset / SHARD
    whole = path.read_bytes()
    for at in [*range(12), *range(12, len(whole), 53), *range(len(whole) - 8, len(whole))]:
        for damage in (lambda at=at: path.write_bytes(whole[:at]), lambda at=at: flip(path, at)):
            path.write_bytes(whole)
            damage()
            result = cli("validate", dataset)
            assert result.status == 1 and SHARD in result.err


@pytest.mark.parametrize("name", [SHARD, "sequences.bed", "statistics.json", "dropped.tsv"])
def test_a_missing_file_is_named(cli, dataset, name):
    (dataset / name).unlink()
    result = cli("validate", dataset, "--json")
    assert result.status == result.json["exit_status"] == 1
    assert f"{name} is missing" in result.err and "Traceback" not in result.err


def test_a_stray_shard_is_named(cli, dataset):
    shutil.copy(dataset / SHARD, dataset / "tfrecords/train-9.tfr")
    result = cli("validate", dataset)
    assert result.status == 1 and "train-9.tfr is not in the manifest" in result.err


def test_only_deep_validation_can_see_a_wrong_base(cli, dataset):
    assert cli("validate", dataset, "--deep", "--json").json["status"] == "valid"
    with_feature("sequence", lambda s: s[1:4] + s[:1] + s[4:])(dataset / SHARD)
    bless(dataset)
    assert cli("validate", dataset).status == 0
    result = cli("validate", dataset, "--deep")
    assert result.status == 1 and f"{SHARD}, record 3: its sequence differs" in result.err


def test_deep_validation_takes_a_moved_input_but_not_a_changed_one(cli, bases, out, tmp_path):
    fasta = tmp_path / "genome.fa"
    fasta.write_text(fasta_text(bases))
    build(fasta=fasta, out=out, length=100)
    moved = fasta.rename(tmp_path / "moved.fa")
    assert cli("validate", out, "--deep").status == 2
    assert cli("validate", out, "--deep", "--fasta", moved).status == 0
    moved.write_text(fasta_text(bases | {"tiny": "TTTT"}))
    result = cli("validate", out, "--deep", "--fasta", moved)
    assert result.status == 2 and "content of fasta" in result.err


@pytest.mark.parametrize(
    ("module", "name", "fault"),
    [
        (UINT8, "encode", lambda real: lambda s: real(s).take([0, 1, 3, 2], axis=1)),
        (UINT8, "encode", lambda real: lambda s: np.roll(real(s), 1, 0)),
        (UINT8, "encode", lambda _: partial(one_hot_encode, neutral_value=1, dtype="uint8")),
        (source, "reverse_complement", lambda real: lambda s: s[::-1]),
    ],
    ids=["swapped bases", "off by one", "N as ones", "reversed but not complemented"],
)
def test_a_planted_fault_fails_the_builds_own_validation(
    fasta, out, tmp_path, monkeypatch, module, name, fault
):
    rows = [("chr1", n, n + 1, ".", 0, "-" if n == 500 else "+") for n in range(0, 1000, 5)]
    options = {"intervals": write_rows(tmp_path / "b", rows), "length": 50, "stranded": True}
    with monkeypatch.context() as patch:
        patch.setattr(module, name, fault(getattr(module, name)))
        with pytest.raises(ValidationError, match=r"train-0\.tfr, record \d+: its sequence"):
            build(fasta=fasta, out=out, **options, **NO_SPLITS)
    assert not (out / "manifest.json").exists() and not (out / "statistics.json").exists()
    assert build(fasta=fasta, out=out, **options, **NO_SPLITS).count() == 200


def test_a_conversion_always_derives_a_minus_window_again(cli, fasta, out, tmp_path, monkeypatch):
    rows = [("chr1", n, n + 1, ".", 0, "-" if n == 500 else "+") for n in range(100, 900)]
    options = {"intervals": write_rows(tmp_path / "b", rows), "length": 50, "stranded": True}
    build(fasta=fasta, out=out, **options, **NO_SPLITS)
    turn = source.reverse_complement
    monkeypatch.setattr(source, "reverse_complement", lambda bases: b"N" + turn(bases)[1:])
    result = cli("convert", out, "--fasta", fasta, "--length", 60, "--out", tmp_path / "wide")
    assert result.status == 1 and "its sequence differs from the FASTA at chr1:471" in result.err


def test_a_padded_window_is_always_among_those_derived_again(fasta, out, tmp_path, monkeypatch):
    rows = write_rows(tmp_path / "b", [("chr1", n, n + 1) for n in (0, *range(100, 900))])
    fetch = genome.GenomeReader.fetch
    monkeypatch.setattr(genome.GenomeReader, "fetch", lambda *a: fetch(*a).replace(b"N", b"A"))
    with pytest.raises(ValidationError, match="differs from the FASTA at chr1:-25-25"):
        build(fasta=fasta, out=out, intervals=rows, length=50, **NO_SPLITS)


def test_a_wrong_umap_fails_the_builds_own_validation(fasta, out, tmp_path, monkeypatch):
    regions = write_rows(tmp_path / "b", [("chr1", at, at + 10) for at in range(0, 1000, 100)])
    options = {"contigs": "chr1", "length": 100, "bin": 10, "store_unmappable": True}
    marked = Grid.unmappable_bins
    monkeypatch.setattr(Grid, "unmappable_bins", lambda *a: np.roll(marked(*a), 1, axis=1))
    with pytest.raises(ValidationError, match="its umap differs"):
        build(fasta=fasta, out=out, unmappable=regions, **options, **NO_SPLITS)


@pytest.mark.parametrize("value", [np.nan, -np.inf])
def test_a_target_that_is_not_finite_is_named(cli, demo, tmp_path, value):
    dataset = shutil.copytree(demo, tmp_path / "dataset")
    change = with_feature("target", lambda t: t[:-2] + np.float16(value).tobytes())
    change(dataset / "tfrecords/train-0.tfr")
    bless(dataset)
    result = cli("validate", dataset)
    assert result.status == 1
    assert "train-0.tfr, record 3: its target has a value that is not finite" in result.err


@pytest.mark.parametrize("name", [SHARD, "statistics.json"])
def test_a_file_that_reads_well_must_still_match_its_checksum(cli, dataset, name):
    stated = (dataset / "manifest.json").read_text()
    digest = hashlib.sha256((dataset / name).read_bytes()).hexdigest()
    (dataset / "manifest.json").write_text(stated.replace(digest, digest[::-1]))
    result = cli("validate", dataset)
    assert result.status == 1 and f"{name} fails its checksum" in result.err


def test_a_last_shard_that_left_the_manifest_too_is_missed(cli, dataset):
    stated = manifest(dataset)
    (dataset / stated["shards"].pop()["file"]).unlink()
    (dataset / "manifest.json").write_text(json.dumps(stated))
    result = cli("validate", dataset)
    assert result.status == 1 and "shards hold 15 of train's 17 records" in result.err
