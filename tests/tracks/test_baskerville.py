"""Parity with baskerville's output, the defects left out, and reading as its users do."""

import json

import numpy as np
import pytest
from helpers import build, one_hot, raw_records, shard_paths, window, write_bigwig, write_rows
from tracks.binned import binned_targets
from tracks.per_base import (
    assert_rounds_to,
    built_targets,
    coverage,
    expected,
    flags,
    inputs,
    targets_of,
    write_bases,
)

CASES = {
    "plain": {"bin": 128},
    "masked": {
        "bin": 128,
        "crop": 8192,
        "unmappable_max": 0.4,
        "unmappable_clip": 0.5,
        "store_unmappable": True,
    },
    "legacy": {"bin": 32, "crop": 16384, "decimals": 2, "interpolate": True, "transform": "borzoi"},
}


@pytest.mark.parametrize("case", CASES)
def test_a_bit_compatible_build_equals_baskervilles(reference, tmp_path, cli, case):
    source, out = reference / "baskerville-build", tmp_path / "out"
    options = CASES[case] | {"fasta": source / "genome.fa", "targets": source / "targets.txt"}
    options |= {"intervals": source / case / "sequences.bed", "encoding": "index", "out": out}
    if case == "masked":
        options |= {"blacklist": source / "blacklist.bed", "unmappable": source / "umap.bed"}
    build(**options, bit_compatible=True)

    for name in ("sequences.bed", "targets.txt"):
        assert (out / name).read_bytes() == (source / case / name).read_bytes()
    theirs = json.loads((source / case / "statistics.json").read_text())
    theirs |= {"train_seqs": 8} if case == "masked" else {}
    assert json.loads((out / "statistics.json").read_text()) == theirs
    differing = {}
    for split in (name.removesuffix("_seqs") for name in theirs if name.endswith("_seqs")):
        pairs = zip(raw_records(out, split), raw_records(source / case, split), strict=True)
        for row, (ours, other) in enumerate(pairs):
            assert ours["sequence"] == other["sequence"]
            assert ours.get("umap") == other.get("umap")
            bits = [targets_of(record, 8).view("u2") for record in (ours, other)]
            if len(bins := np.nonzero(bits[0] != bits[1])[0]):
                differing[split, row] = len(bins)
                assert bins.max() <= (407000 + 20 - 405376) // 128
    assert differing == ({("train", 4): 55} if case == "masked" else {})
    if case == "masked":
        assert cli("validate", out, "--deep").status == 0


def _flat(folder, lengths, value=1, **track):
    runs = [(name, 0, length, value) for name, length in lengths.items()]
    file = write_bigwig(folder / "t.bw", lengths, runs)
    return inputs(folder, lengths, [{"file": file, "sum_stat": "mean"} | track])


def test_no_contig_is_lost_and_a_window_may_end_flush_with_its_contig(tmp_path):
    found = binned_targets(**_flat(tmp_path, {"a": 768, "b": 256}), length=256, bin=32)
    assert sorted(found) == [("a", 0), ("a", 256), ("a", 512), ("b", 0)]


def test_cropped_windows_leave_no_unlabelled_bases_between_them(tmp_path):
    found = binned_targets(**_flat(tmp_path, {"a": 768}), length=288, crop=16, bin=32)
    assert sorted(start for _, start in found) == [0, 256, 512]


@pytest.mark.parametrize("bit_compatible", [False, True])
def test_a_blacklisted_region_that_begins_left_of_a_window_is_applied(tmp_path, bit_compatible):
    runs = [("a", 0, 256, 2), ("a", 256, 320, 10), ("a", 320, 512, 2)]
    tracks = [{"file": write_bigwig(tmp_path / "t.bw", {"a": 512}, runs), "sum_stat": "mean"}]
    options = inputs(tmp_path, {"a": 512}, tracks) | {"bit_compatible": bit_compatible}
    blacklist = write_rows(tmp_path / "black.bed", [("a", 200, 268)])
    found = binned_targets(**options, blacklist=blacklist, length=256, bin=32)
    assert found["a", 256].ravel().tolist() == [2, 10, 2, 2, 2, 2, 2, 2]


@pytest.mark.parametrize(("bit_compatible", "held"), [(False, 2), (True, 0)])
def test_an_uncovered_base_lowers_the_baseline_only_on_request(tmp_path, bit_compatible, held):
    runs = [("a", 0, 32, 10), ("a", 32, 255, 2)]
    tracks = [{"file": write_bigwig(tmp_path / "t.bw", {"a": 256}, runs), "sum_stat": "max"}]
    options = inputs(tmp_path, {"a": 256}, tracks) | {"bit_compatible": bit_compatible}
    blacklist = write_rows(tmp_path / "black.bed", [("a", 0, 12)])
    found = binned_targets(**options, blacklist=blacklist, length=256, bin=32)
    assert found["a", 0].ravel().tolist() == [held] + [2] * 7


@pytest.mark.parametrize("bit_compatible", [False, True])
def test_no_quantile_of_the_dataset_clamps_a_signed_track(tmp_path, bit_compatible):
    file = write_bigwig(tmp_path / "t.bw", {"a": 64}, [("a", 0, 16, -50), ("a", 16, 32, 2)])
    options = inputs(tmp_path, {"a": 64}, [{"file": file, "sum_stat": "mean"}])
    found = binned_targets(**options, length=64, bin=16, bit_compatible=bit_compatible)
    assert found["a", 0].ravel().tolist() == [-50, 2, 0, 0]


@pytest.mark.parametrize("bit_compatible", [False, True])
def test_a_tiny_scale_brings_huge_values_into_range(tmp_path, bit_compatible):
    options = _flat(tmp_path, {"a": 64}, value=5e8, scale="1e-7")
    found = binned_targets(**options, length=64, bin=32, bit_compatible=bit_compatible)
    assert found["a", 0].ravel().tolist() == [50, 50]


def test_counts_follow_the_unmappable_filter_and_no_shard_is_empty(tmp_path):
    options = _flat(tmp_path, {"a": 1280})
    unmappable = write_rows(tmp_path / "umap.bed", [("a", 256, 384), ("a", 512, 608)])
    found = built_targets(**options, unmappable=unmappable, length=256, bin=32, records_per_shard=2)
    assert sorted(start for _, start in found) == [0, 512, 768, 1024]
    assert json.loads((options["out"] / "statistics.json").read_text())["train_seqs"] == 4
    assert len(shard_paths(options["out"], "train")) == 2


def test_a_missing_blacklist_is_refused(tmp_path, cli):
    options = _flat(tmp_path, {"a": 256}) | {"length": 256, "blacklist": tmp_path / "none.bed"}
    result = cli("build", *flags(options))
    assert result.status == 2
    assert "none.bed does not exist" in result.err


def _small_dataset(folder, encoding):
    """A dataset of twelve shards, and its (sequence, targets) in the order of sequences.bed."""
    values = [coverage(3072, seed) for seed in range(2)]
    files = [write_bases(folder / f"{n} of 2.bw", {"a": each}) for n, each in enumerate(values)]
    tracks = [{"file": file, "sum_stat": "mean"} for file in files]
    options = inputs(folder, {"a": 3072}, tracks) | {"length": 320, "crop": 32, "bin": 32}
    build(**options, encoding=encoding, records_per_shard=1)
    bases = "".join(options["fasta"].read_text().split()[1:])
    rows = (options["out"] / "sequences.bed").read_text().splitlines()
    starts = [int(row.split("\t")[1]) for row in rows]
    sequences = [one_hot(window(bases, start - 32, start + 288)) for start in starts]
    targets = [[expected(each, start, 8, 32, tracks[0]) for each in values] for start in starts]
    return options["out"], np.array(sequences), np.array(targets).transpose(0, 2, 1)


def _parsed(paths):
    import tensorflow as tf

    wanted = {name: tf.io.FixedLenFeature([], tf.string) for name in ("sequence", "target")}
    records = list(tf.data.TFRecordDataset(list(map(str, paths)), "ZLIB"))
    return tf.io.parse_example(tf.stack(records), wanted)


@pytest.mark.parametrize("encoding", ["uint8", "index"])
def test_a_dataset_reads_as_baskervilles_loader_reads_it(tmp_path, encoding):
    import tensorflow as tf

    out, sequences, targets = _small_dataset(tmp_path, encoding)
    stats = json.loads((out / "statistics.json").read_text())
    parsed, count = _parsed(shard_paths(out, "train")), stats["train_seqs"]
    codes = tf.io.decode_raw(parsed["sequence"], tf.uint8).numpy()
    if stats.get("seq_1hot", False):
        found = np.eye(5)[codes.reshape(count, stats["seq_length"])][..., :4]
    else:
        found = codes.reshape(count, stats["seq_length"], stats.get("seq_depth", 4))
    np.testing.assert_array_equal(found, sequences)
    values = tf.io.decode_raw(parsed["target"], tf.float16).numpy()
    assert_rounds_to(values.reshape(count, stats["target_length"], stats["num_targets"]), targets)
    assert (stats["pool_width"], stats["crop_bp"]) == (32, 32)


def test_a_dataset_reads_as_enformers_notebook_reads_it(tmp_path):
    import tensorflow as tf

    out, sequences, targets = _small_dataset(tmp_path, "uint8")
    stats = json.loads((out / "statistics.json").read_text())
    paths = tf.io.gfile.glob(str(out / "tfrecords" / "train-*.tfr"))
    parsed = _parsed(sorted(paths, key=lambda path: int(path.rpartition("-")[2].partition(".")[0])))
    found = tf.reshape(tf.io.decode_raw(parsed["sequence"], tf.bool), (-1, stats["seq_length"], 4))
    np.testing.assert_array_equal(tf.cast(found, tf.float32), sequences)
    values = tf.io.decode_raw(parsed["target"], tf.float16).numpy()
    assert_rounds_to(values.reshape(-1, stats["target_length"], stats["num_targets"]), targets)


@pytest.mark.parametrize(
    ("preset", "length", "span", "bins", "width", "encoding", "transform"),
    [
        ("basenji2", 131072, 114688, 896, 128, "uint8", "basenji2"),
        ("enformer", 196608, 114688, 896, 128, "uint8", "basenji2"),
        ("borzoi", 524288, 196608, 6144, 32, "index", "borzoi"),
    ],
)
def test_plan_prints_a_presets_length_span_and_bins(
    tmp_path, cli, preset, length, span, bins, width, encoding, transform
):
    options = _flat(tmp_path, {"a": 600_000})
    result = cli("plan", *flags(options), "--preset", preset)
    assert result.status == 0, result.err
    text = " ".join(result.out.split())
    assert f"Window length {length:,} bp" in text
    assert f"Labelled span {span:,} bp" in text
    assert f"Bins {bins:,} of {width} bp, for 1 track ({transform} transform)" in text
    assert f"{encoding} sequence" in text
    assert not options["out"].exists()
