import json
import shutil

import numpy as np
import pytest
import tensorflow as tf
from helpers import (
    build,
    manifest,
    one_hot,
    opposite,
    random_bases,
    raw_records,
    shard_bytes,
    window,
    write_bigwig,
    write_fasta,
    write_rows,
    write_targets,
)

import genobeam
from genobeam.jobs.convert_sources import Copied

BASES = {
    "chr1": random_bases(1500, 1) + "N" * 20 + random_bases(480, 2),
    "chr2": random_bases(900, 3),
}
ROWS = [
    ("chr1", 10, 30, "train", 1, "-"),
    ("chr1", 1480, 1500, "train", 2, "+"),
    ("chr1", 400, 420, "train", 3, "-"),
    ("chr2", 300, 320, "train", 4, "+"),
    ("chr2", 400, 420, "test", 5, "+"),
]
OPTIONS = {"length": 64, "crop": 8, "bin": 8, "stranded": True, "label_column": 5}


@pytest.fixture(scope="module")
def inputs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("inputs")
    write_fasta(folder / "genome.fa", BASES)
    write_rows(folder / "rows.bed", ROWS)
    lengths = {name: len(bases) for name, bases in BASES.items()}
    tracks = []
    for number, (name, pair) in enumerate([("plus", 1), ("minus", 0), ("plain", 2)]):
        runs = [
            (c, at, at + 5, (at + number) % 17) for c in BASES for at in range(0, lengths[c] - 5, 7)
        ]
        file = write_bigwig(folder / f"{name}.bw", lengths, runs)
        tracks.append({"identifier": name, "file": file, "sum_stat": "sum", "strand_pair": pair})
    write_targets(folder / "all.txt", tracks)
    write_targets(folder / "pair.txt", tracks[:2])
    write_targets(folder / "plain.txt", [tracks[2] | {"strand_pair": 0}])
    return folder


def built(inputs, out, **options):
    files = {
        "fasta": "genome.fa",
        "intervals": "rows.bed",
        "targets": options.pop("table", "all.txt"),
    }
    paths = {name: inputs / file for name, file in files.items() if file}
    build(out=out, **paths, **OPTIONS | options)
    return out


@pytest.fixture(scope="module")
def source(inputs):
    return built(inputs, inputs / "source")


@pytest.fixture
def convert(cli, tmp_path):
    def run(source, *flags):
        result = cli("convert", source, "--out", tmp_path / "new", *flags)
        assert result.status == 0, result.err
        assert cli("validate", tmp_path / "new", "--deep").status == 0
        return tmp_path / "new"

    return run


def write_basenji(folder, rows, n_filler="N"):
    """Windows of 64 bp, with 6 bins of 8, as Basenji stored them: one-hot, with no coordinates."""
    (folder / "tfrecords").mkdir(parents=True)
    with tf.io.TFRecordWriter(str(folder / "tfrecords/train-0.tfr"), "ZLIB") as writer:
        for chrom, start in rows:
            letters = window(BASES[chrom], start - 8, start + 56).replace("N", n_filler)
            arrays = {"sequence": one_hot(letters).astype(bool), "target": np.float16([start] * 6)}
            example = tf.train.Example()
            for name, array in arrays.items():
                example.features.feature[name].bytes_list.value.append(array.tobytes())
            writer.write(example.SerializeToString())
    write_rows(
        folder / "sequences.bed", [(c.removeprefix("chr"), s, s + 48, "train") for c, s in rows]
    )
    write_targets(
        folder / "targets.txt", [{"identifier": "old", "file": "old.w5", "sum_stat": "sum"}]
    )
    geometry = {"seq_length": 64, "pool_width": 8, "crop_bp": 8, "target_length": 6}
    (folder / "statistics.json").write_text(json.dumps({"num_targets": 1, **geometry}))
    return folder


@pytest.mark.parametrize(
    ("flags", "options"),
    [
        ([], {}),
        (
            ["--encoding", "bits", "--compression", "gzip"],
            {"encoding": "bits", "compression": "gzip"},
        ),
        (
            ["--encoding", "float16", "--records-per-shard", "3"],
            {"encoding": "float16", "records_per_shard": 3},
        ),
        (["--tracks", "plus,1"], {"table": "pair.txt"}),
        (["--length", "120", "--fasta", "genome.fa"], {"length": 120, "crop": 36}),
    ],
)
def test_converting_gives_what_building_would(
    convert, inputs, source, tmp_path, monkeypatch, flags, options
):
    monkeypatch.chdir(inputs)
    new, direct = convert(source, *flags), built(inputs, tmp_path / "direct", **options)
    assert shard_bytes(new) == shard_bytes(direct)
    for name in ("sequences.bed", "statistics.json"):
        assert (new / name).read_text() == (direct / name).read_text()
    for name in ("schema", "tracks", "splits", "transform", "leakage", "dropped"):
        assert manifest(new)[name] == manifest(direct)[name]


@pytest.mark.parametrize(("start", "added"), [("pair.txt", "plain.txt"), (None, "all.txt")])
def test_added_tracks_follow_the_old_ones(convert, inputs, source, tmp_path, start, added):
    new = convert(built(inputs, tmp_path / "old", table=start), "--targets", inputs / added)
    assert shard_bytes(new) == shard_bytes(source)
    assert manifest(new)["tracks"] == manifest(source)["tracks"]


def test_first_tracks_leave_no_record_on_a_contig_that_none_has(convert, cli, inputs, tmp_path):
    track = write_rows(tmp_path / "t.bedGraph", [("chr1", 0, 2000, 1)])
    job = {"fasta": inputs / "genome.fa", "length": 256, "valid": 0}
    build(**job, test=0, out=tmp_path / "old")
    new = convert(tmp_path / "old", "--targets", track)
    assert {record["chrom"] for record in raw_records(new)} == {b"chr1"}
    assert manifest(new)["dropped"]["contig in no track"] == 900 // 256
    build(**job, test="chr2", out=tmp_path / "held")
    refused = cli("convert", tmp_path / "held", "--targets", track, "--out", tmp_path / "no")
    assert refused.status == 2 and "the split test" in refused.err


def test_tracks_can_be_reordered_and_a_broken_pair_is_warned_of(cli, source, tmp_path):
    result = cli("convert", source, "--out", tmp_path / "new", "--tracks", "plain,minus")
    assert "minus without a strand pair" in result.err
    for new, old in zip(raw_records(tmp_path / "new"), raw_records(source), strict=True):
        expected = np.frombuffer(old["target"], np.float16).reshape(6, 3)[:, [2, 1]]
        assert new["target"] == expected.tobytes()


def test_widening_keeps_targets_and_audits_the_wider_windows(cli, inputs, source, tmp_path):
    flags = ["convert", source, "--length", "128", "--fasta", inputs / "genome.fa", "--json"]
    assert cli(*flags, "--out", tmp_path / "refused", "--leakage", "error").status == 2
    kept = cli(*flags, "--out", tmp_path / "kept", "--leakage", "warn").json
    assert [leak["input_input"] for leak in kept["leakage"]] == [1, 1]
    for new, old in zip(raw_records(tmp_path / "kept"), raw_records(source), strict=True):
        letters = window(BASES[old["chrom"].decode()], old["start"] - 32, old["end"] + 32)
        letters = opposite(letters) if old["strand"] == b"-" else letters
        assert new["sequence"] == one_hot(letters).astype(np.uint8).tobytes()
        assert new["target"] == old["target"]
    cleaned = cli(*flags, "--out", tmp_path / "cleaned").json
    assert (cleaned["splits"], cleaned["leakage"]) == ({"train": 3, "test": 1}, [])
    assert [r["label"] for r in raw_records(tmp_path / "cleaned", "test")] == [5]
    assert "chr2\t286\t334\t\tleakage\n" in (tmp_path / "cleaned/dropped.tsv").read_text()


def test_a_basenji_dataset_that_filled_n_at_random_can_be_widened(convert, inputs, tmp_path):
    rows = [("chr1", 1490), ("chr2", 0), ("chr1", 700)]
    new = convert(
        write_basenji(tmp_path / "old", rows, "G"),
        "--length",
        "100",
        "--fasta",
        inputs / "genome.fa",
    )
    for record, (chrom, start) in zip(genobeam.open_dataset(new).numpy("train"), rows, strict=True):
        assert (record["chrom"], record["start"]) == (chrom, start - 26)
        np.testing.assert_array_equal(
            record["sequence"], one_hot(window(BASES[chrom], start - 26, start + 74))
        )
        assert record["target"].tolist() == [[start]] * 6


def test_a_basenji_dataset_with_no_coordinates_can_be_encoded_anew(convert, tmp_path):
    old = write_basenji(tmp_path / "old", [("chr1", 100), ("chr2", 8)])
    (old / "sequences.bed").unlink()
    (first, _) = genobeam.open_dataset(convert(old, "--encoding", "index")).numpy("train")
    np.testing.assert_array_equal(first["sequence"], one_hot(BASES["chr1"][92:156]))


@pytest.mark.parametrize("swapped", [(0, 1), (4, 5)], ids=["at the start", "further on"])
def test_a_misordered_bed_is_refused(cli, inputs, tmp_path, swapped):
    old = write_basenji(tmp_path / "old", [("chr1", start) for start in range(100, 700, 100)])
    lines = (old / "sequences.bed").read_text().splitlines(keepends=True)
    lines[swapped[0]], lines[swapped[1]] = lines[swapped[1]], lines[swapped[0]]
    (old / "sequences.bed").write_text("".join(lines))
    result = cli(
        "convert", old, "--out", tmp_path / "new", "--length", "80", "--fasta", inputs / "genome.fa"
    )
    assert result.status == 2 and f"record train:{swapped[0]}" in result.err
    assert not (tmp_path / "new/manifest.json").exists()


def test_an_assembly_that_differs_by_one_base_is_refused(cli, source, tmp_path):
    changed = BASES["chr2"][:410] + opposite(BASES["chr2"][410]) + BASES["chr2"][411:]
    other = write_fasta(tmp_path / "other.fa", BASES | {"chr2": changed})
    result = cli("convert", source, "--out", tmp_path / "new", "--length", "66", "--fasta", other)
    assert (
        result.status == 2 and "at 1 of 64 bases" in result.err and "another assembly" in result.err
    )


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--length", "100"], "--length needs --fasta"),
        (["--length", "32", "--fasta", "genome.fa"], "must exceed the stored 64"),
        (["--length", "99", "--fasta", "genome.fa"], "by an even number"),
        (["--tracks", "pluss"], "Did you mean plus?"),
        (["--targets", "plain.txt", "--transform", "borzoi"], "baskerville transform"),
        (["--targets", "plain.txt", "--bin", "4"], "bins of 8 bp"),
        (["--out", "source", "--overwrite"], "is the dataset to be read"),
    ],
)
def test_refusals(cli, inputs, source, tmp_path, monkeypatch, flags, words):
    monkeypatch.chdir(inputs)
    out = [] if "--out" in flags else ["--out", tmp_path / "new"]
    result = cli("convert", source, *out, *flags)
    assert result.status == 2 and words in result.err and not (tmp_path / "new").exists()


def test_a_second_run_does_nothing_and_other_options_are_refused(cli, convert, source):
    new = convert(source, "--encoding", "index")
    assert (
        cli("convert", source, "--out", new, "--encoding", "index", "--json").json["status"]
        == "unchanged"
    )
    assert (
        "--encoding was index, is bits"
        in cli("convert", source, "--out", new, "--encoding", "bits").err
    )


def test_swapped_source_shards_of_one_size_are_found(cli, inputs, tmp_path):
    rows = write_rows(tmp_path / "b", [("chr1", start, start + 2, "train") for start in (300, 500)])
    old = tmp_path / "old"
    build(
        fasta=inputs / "genome.fa",
        intervals=rows,
        out=old,
        length=20,
        compression="none",
        records_per_shard=1,
    )
    shutil.copy(old / "tfrecords/train-0.tfr", old / "tfrecords/train-1.tfr")
    result = cli("convert", old, "--out", tmp_path / "new")
    assert (
        result.status == 1
        and "train" in result.err
        and not (tmp_path / "new/manifest.json").exists()
    )


def _copied_with(name, fault):
    """`Copied.make`, with a fault in one feature."""
    make = Copied.make
    return lambda *given: (batch | {name: fault(batch[name])} for batch in make(*given))


def test_a_planted_fault_fails_validation(cli, source, tmp_path, monkeypatch):
    monkeypatch.setattr(
        Copied, "make", _copied_with("target", lambda targets: [t[:, ::-1] for t in targets])
    )
    result = cli("convert", source, "--out", tmp_path / "new")
    assert result.status == 1 and "differs from its original's track" in result.err


def test_variable_lengths_can_be_encoded_anew(convert, inputs, tmp_path):
    options = {"fasta": inputs / "genome.fa", "variable_length": True, "valid": 0, "test": 0}
    build(out=tmp_path / "old", **options)
    build(out=tmp_path / "direct", encoding="bits", **options)
    assert shard_bytes(convert(tmp_path / "old", "--encoding", "bits")) == shard_bytes(
        tmp_path / "direct"
    )


def test_baskervilles_own_dataset_widens_with_identical_targets(convert, reference):
    folder = reference / "baskerville-build"
    new = convert(folder / "masked", "--length", "196608", "--fasta", folder / "genome.fa")
    for split in ("train", "valid", "test"):
        for wide, old in zip(
            raw_records(new, split), raw_records(folder / "masked", split), strict=True
        ):
            assert wide["sequence"][32768:-32768] == old["sequence"]
            assert (wide["target"], wide["umap"]) == (old["target"], old["umap"])
    assert (new / "sequences.bed").read_text() == (folder / "masked/sequences.bed").read_text()


def test_a_hard_masked_or_cut_fasta_is_not_taken_for_random_filling(cli, tmp_path):
    old = write_basenji(tmp_path / "old", [("chr1", 700)])
    masked = "".join("N" if at % 4 == 0 else base for at, base in enumerate(BASES["chr1"]))
    for name, bases in (("masked.fa", masked), ("cut.fa", BASES["chr1"][:600])):
        fasta = write_fasta(tmp_path / name, {"chr1": bases})
        result = cli("convert", old, "--out", tmp_path / "new", "--length", "80", "--fasta", fasta)
        assert result.status == 2 and "another assembly" in result.err


def test_encoding_anew_does_not_change_what_a_later_conversion_does(cli, inputs, tmp_path):
    def twice(source, *flags):
        between, last = (tmp_path / f"{source.name}-{step}" for step in ("between", "last"))
        assert cli("convert", source, "--out", between, "--encoding", "index").status == 0
        assert cli("convert", between, "--out", last, *flags).status == 0
        return manifest(last)

    bare = built(inputs, tmp_path / "bare", table=None)
    added = twice(bare, "--targets", inputs / "all.txt", "--transform", "borzoi")
    assert (added["schema"]["bin"], added["transform"]) == (8, "borzoi")
    filled = write_basenji(tmp_path / "filled", [("chr1", 1490)], "G")
    assert not twice(filled, "--length", "80", "--fasta", inputs / "genome.fa")["random_n"]


def test_the_transform_of_anothers_tracks_is_never_guessed(convert, inputs, tmp_path):
    old = built(inputs, tmp_path / "old", table="pair.txt")
    (old / "manifest.json").write_text(json.dumps(manifest(old) | {"transform": None}))
    assert manifest(convert(old, "--targets", inputs / "plain.txt"))["transform"] is None


def test_tracks_that_are_added_with_other_options_are_warned_of(cli, inputs, tmp_path):
    old = built(inputs, tmp_path / "old", table="pair.txt", decimals=1)
    flags = ["convert", old, "--targets", inputs / "plain.txt", "--out"]
    assert "another setting of --decimals" in cli(*flags, tmp_path / "a").err
    assert "another setting" not in cli(*flags, tmp_path / "b", "--decimals", "1").err


@pytest.mark.parametrize(
    ("mask", "clip"), [("blacklist", {}), ("unmappable", {"unmappable_clip": 0.5})]
)
def test_tracks_that_are_added_to_masked_ones_need_the_mask(cli, inputs, tmp_path, mask, clip):
    regions = write_rows(tmp_path / "mask.bed", [("chr1", 400, 410)])
    options = {mask: regions, **clip}
    whole = built(inputs, tmp_path / "whole", **options)
    old = built(inputs, tmp_path / "old", table="pair.txt", **options)
    command = ["convert", old, "--targets", inputs / "plain.txt", "--out", tmp_path / "new"]
    refused = cli(*command)
    assert refused.status == 2
    assert f"--{mask} BED" in " ".join(refused.err.split())
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in options.items()]
    assert cli(*command, *flags).status == 0
    added, expected = (raw_records(folder) for folder in (tmp_path / "new", whole))
    assert [record["target"] for record in added] == [record["target"] for record in expected]


def test_a_faulty_table_is_carried_as_it_is_and_never_rewritten(cli, convert, tmp_path):
    old = write_basenji(tmp_path / "old", [("chr1", 100)])
    (old / "targets.txt").write_text("index\tidentifier\n5313\tmouse liver\n")
    assert (convert(old) / "targets.txt").read_text() == (old / "targets.txt").read_text()


def test_a_carried_feature_that_changes_fails_validation(cli, source, tmp_path, monkeypatch):
    monkeypatch.setattr(Copied, "make", _copied_with("label", lambda labels: labels + 1))
    result = cli("convert", source, "--out", tmp_path / "new")
    assert result.status == 1 and "its label is '2', not '1' as planned" in result.err
