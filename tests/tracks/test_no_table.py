"""Tracks that are given without a table, and the table that `genobeam targets` writes."""

import csv

import numpy as np
import pytest
from helpers import build, manifest, random_bases, write_bigwig, write_fasta, write_rows
from planting import plan
from tracks.made_reads import Read, write_reads

import genobeam
from genobeam import InputError
from genobeam.tracks.discovery import names_of
from genobeam.tracks.strands import joint_name, pair_by_name

SIZE = 4096
VALUES = {"rep10": 1, "rep2": 2, "rna_minus": -3, "rna_plus": 4}
SHAPE = ["--length", 1024, "--bin", 256, "--valid", 0, "--test", 0]


def flat(path, value):
    return write_bigwig(path, {"c": SIZE}, [("c", 0, SIZE, value)])


@pytest.fixture
def fasta(tmp_path):
    return write_fasta(tmp_path / "g.fa", {"c": random_bases(SIZE)})


@pytest.fixture
def folder(tmp_path):
    folder = tmp_path / "my [tracks]"
    folder.mkdir()
    for name, value in VALUES.items():
        flat(folder / f"{name}.bigWig", value)
    for name in ("README.txt", "._rep2.bigWig", "rep2.bam.bai"):
        (folder / name).write_text("not a track")
    return folder


def rows_of(path):
    with open(path) as file:
        return list(csv.DictReader(file, delimiter="\t"))


def test_a_folder_gives_named_paired_and_upright_tracks(cli, fasta, folder, tmp_path):
    words = ["build", "--fasta", fasta, *SHAPE, "--out", (out := tmp_path / "out")]
    result = cli(*words, "--targets", folder)
    assert result.status == 0, result.err
    for told in (
        "rep2, rep10, rna_minus",
        "rna_plus with rna_minus",
        "negatives: rna_minus",
        "READ",
    ):
        assert told in result.err
    record = genobeam.open_dataset(out).records("train")[0]
    np.testing.assert_array_equal(record["target"], np.tile([512, 256, 768, 1024], (4, 1)))
    saved = rows_of(out / "targets.txt")
    assert [row["strand_pair"] for row in saved] == ["0", "1", "3", "2"]
    assert cli("validate", out, "--deep").status == 0
    names = ["rep2", "rep10", "rna_minus", "rna_plus"]
    for same in ([folder / "*.bigWig"], [folder / f"{name}.bigWig" for name in names]):
        assert "is up to date" in cli(*words, "--targets", *same).out
    options = {"length": 1024, "bin": 256, "valid": 0, "test": 0, "out": tmp_path / "again"}
    again = build(fasta=fasta, targets=out / "targets.txt", **options)
    np.testing.assert_array_equal(again.records("train")[0]["target"], record["target"])
    (folder / "rep10.bigWig").rename(folder / "rep3.bigWig")
    assert "tracks' names and rules" in cli(*words, "--targets", folder).err


def test_a_job_file_may_list_tracks_or_follow_them(cli, fasta, folder, tmp_path):
    job = tmp_path / "job.yaml"
    job.write_text(f"fasta: g.fa\ntargets:\n- {folder.name}/rep2.bigWig\n- {folder.name}/rna*\n")
    assert cli("plan", job, *SHAPE, "--json").json["tracks"] == 3
    result = cli("plan", "--targets", *folder.glob("rep*.bigWig"), job, *SHAPE, "--json")
    assert result.json["tracks"] == 2


def test_a_track_of_text_is_known_by_its_rows_and_a_lone_strand_is_warned_of(fasta, tmp_path):
    track = write_rows(tmp_path / "cov.pos.txt", [("c", 0, 9, 2.5), ("c", 9, 20, 1.5)])
    made = plan(fasta=fasta, targets=track, length=1024, valid=0, test=0).manifest
    assert [spec.format for spec in made.tracks] == ["bedgraph"]
    assert "No opposite strand is known for cov.pos.txt" in made.warnings[0]


def test_a_pair_is_fitted_to_its_higher_strand(cli, tmp_path):
    files = flat(tmp_path / "a_minus.bw", 0.001), flat(tmp_path / "a_plus.bw", 30)
    cli("targets", *files, "--out", tmp_path / "t.txt")
    assert [row["scale"] for row in rows_of(tmp_path / "t.txt")] == ["0.1", "0.1"]


def test_what_is_no_list_of_tracks_is_refused(fasta, folder, tmp_path):
    for targets, words in [
        (folder / "*.bw", "has no tracks"),
        ([folder / "README.txt", folder / "rep2.bigWig"], "either one targets table or tracks"),
        (tmp_path / "absent.bw", "does not exist"),
    ]:
        with pytest.raises(InputError, match=words):
            plan(fasta=fasta, targets=targets, length=1024)


@pytest.mark.parametrize(
    ("plus", "minus", "joint"),
    [
        ("k562.plus", "k562.minus", "k562"),
        ("RNAplus", "RNAminus", "RNA"),
        ("CD4+_plus", "CD4+_minus", "CD4+"),
        ("a_fwd_rep1", "a_rev_rep1", "a_rep1"),
        ("HelaPlusRawRep1", "HelaMinusRawRep1", "HelaRawRep1"),
    ],
)
def test_strands_are_paired_by_one_word(plus, minus, joint):
    assert pair_by_name([minus, "other_minus", plus, "surplus"]) == [2, 1, 0, 3]
    assert joint_name(plus, minus) == joint


def planned(fasta, targets):
    return plan(fasta=fasta, targets=targets, length=1024, valid=0, test=0).manifest.tracks


def test_typed_tracks_keep_their_order_around_a_pattern(fasta, folder):
    typed = [folder / "rna_plus.bigWig", folder / "rep*", folder / "rna_minus.bigWig"]
    tracks = planned(fasta, typed)
    assert [track.identifier for track in tracks] == ["rna_plus", "rep2", "rep10", "rna_minus"]
    assert [track.strand_pair for track in tracks] == [3, 1, 2, 0]


@pytest.mark.parametrize(
    ("values", "scales"),
    [
        ({"log_ratio": -2}, [1]),
        ({"treated_minus_input": -2}, [1]),
        ({"GFP+": 1, "GFP-": -2}, [1, 1]),
        ({"ratio_plus": -1, "ratio_minus": -2}, [1, 1]),
        ({"pro_plus": 1, "pro_minus": -2}, [1, -1]),
        ({"pro_minus": -2}, [-1]),
    ],
)
def test_only_a_minus_strand_is_turned_over(fasta, tmp_path, values, scales):
    files = [flat(tmp_path / f"{name}.bw", value) for name, value in values.items()]
    assert [track.scale for track in planned(fasta, files)] == scales


def test_a_folder_passes_over_backups_and_unfinished_downloads(fasta, tmp_path):
    (folder := tmp_path / "tracks").mkdir()
    endings = [".bak", ".part", "~", ".tmp", ".crdownload", ".1", ".6eF5b5da", "_.gstmp", "_bak"]
    for name in ["a.bw", "unnamed", ".b.bw", "b.tmp.bw", "c.part", *(f"a.bw{e}" for e in endings)]:
        flat(folder / name, 1)
    for given in (folder, folder / "*"):
        assert [track.identifier for track in planned(fasta, given)] == ["a", "unnamed"]
    for asked in ("a.bw.bak", "*.bak"):
        assert [track.identifier for track in planned(fasta, folder / asked)] == ["a.bw.bak"]


@pytest.mark.parametrize("name", ["two\nlines.bw", "a\tb.bw", "back\r.bw"])
def test_a_name_that_would_break_the_saved_table_is_refused(fasta, folder, name):
    flat(folder / name, 1)
    with pytest.raises(InputError, match=r"\\[ntr].*targets.txt cannot hold"):
        planned(fasta, folder)


def test_local_and_remote_tracks_are_named_apart():
    paths = ["/data/a.bw", "gs://b/c.bw", "gs://b/a.bw"]
    assert names_of(paths) == ["/data/a.bw", "c", "gs://b/a.bw"]
    assert names_of(["gs://b/1/a.bw", "gs://b/2/a.bw"]) == ["1/a.bw", "2/a.bw"]


METADATA = [
    ("File accession", "Output type", "Experiment accession", "Assay", "Biosample term name"),
    ("ENCFF001AAA", "read-depth normalized signal", "ENCSR1", "DNase-seq", "K562"),
    ("ENCFF002AAA", "minus strand signal of unique reads", "ENCSR2", "total RNA-seq", "liver"),
    ("ENCFF003AAA", "signal p-value", "ENCSR3", "Histone ChIP-seq", "K562"),
    ("ENCFF004AAA", "plus strand signal of unique reads", "ENCSR2", "total RNA-seq", "liver"),
]


def test_the_published_rule_of_each_assay_is_proposed_and_fitted(cli, fasta, tmp_path):
    files = [flat(tmp_path / f"ENCFF00{n}AAA.bw", v) for n, v in enumerate([5, -9, 3200, 7], 1)]
    table, metadata = tmp_path / "targets.txt", write_rows(tmp_path / "metadata.tsv", METADATA)
    words = ["targets", *files, "--out", table, "--preset", "borzoi", "--metadata", metadata]
    result = cli(*words)
    assert result.status == 0, result.err
    assert "Borzoi's rule for DNASE" in result.out and "would be clipped" in result.out
    columns = ("identifier", "sum_stat", "scale", "clip_soft", "clip", "strand_pair", "description")
    assert [[row[name] for name in columns] for row in rows_of(table)] == [
        ["ENCFF001AAA", "mean", "2.0", "32", "128", "0", "DNASE:K562"],
        ["ENCFF002AAA-", "sum_sqrt", "-0.3", "384", "768", "3", "RNA:liver"],
        ["ENCFF003AAA", "mean", "0.02", "3200.0", "13000.0", "2", "CHIP:K562"],
        ["ENCFF004AAA+", "sum_sqrt", "0.3", "384", "768", "1", "RNA:liver"],
    ]
    assert "--overwrite" in cli(*words).err
    options = {"length": 1024, "crop": 0, "valid": 0, "test": 0, "out": tmp_path / "out"}
    dataset = build(fasta=fasta, targets=table, preset="borzoi", **options)
    expected = [10, 0.3 * 288**0.75, 64, 0.3 * 224**0.75]
    np.testing.assert_allclose(dataset.records("train")[0]["target"][0], expected, rtol=1e-3)
    assert manifest(tmp_path / "out")["warnings"] == []


def test_how_reads_are_counted_is_left_to_the_user(cli, fasta, tmp_path):
    bam = write_reads(tmp_path / "r.bam", [Read("c", 5)], {"c": SIZE})
    assert cli("targets", bam, "--out", tmp_path / "t.txt").status == 0
    (row,) = rows_of(tmp_path / "t.txt")
    assert (row["file"], row["count"], row["shift"]) == ("r.bam", "", "")
    with pytest.raises(InputError, match="say what to count"):
        plan(fasta=fasta, targets=tmp_path / "t.txt", length=1024)
