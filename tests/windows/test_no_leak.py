"""By default, nothing that is held out can be found in train, on any way to a dataset."""

import csv

import apache_beam as beam
import pytest
from apache_beam.runners.portability.fn_api_runner import FnApiRunner
from helpers import NO_SPLITS, build, opposite, random_bases, write_fasta, write_rows

import genobeam
from genobeam import InputError
from genobeam.pipeline.cli.main import main
from genobeam.transforms import OneHotEncode, ReadWindows, WriteDataset

ELEMENT = random_bases(600, seed=1)
PARTS = [random_bases(3000, seed=2), ELEMENT, random_bases(6400, seed=3), opposite(ELEMENT)]
CHR1 = "".join(PARTS) + random_bases(19_400, seed=4)
"""30,000 bp, with one element at 3,000 and, on the other strand, at 10,000."""
ROWS = {3000: "train", 10_000: "test", 15_000: "train", 15_400: "test", 20_000: "train"}
ROWS |= {25_000: "valid", 25_400: "test"}
"""The starts of rows of 600 bp: a pair of copies, an overlap with train, and one with valid."""


@pytest.fixture
def fasta(tmp_path):
    return write_fasta(tmp_path / "g.fa", {"chr1": CHR1, "chr2": random_bases(20_000, seed=5)})


def table(tmp_path, splits, width=600):
    middles = {start + 300: split for start, split in splits.items()}
    rows = [("chr1", at - width // 2, at + width // 2, split) for at, split in middles.items()]
    return write_rows(tmp_path / "rows.bed", rows)


def starts(dataset):
    return {s: sorted(int(r["start"]) for r in dataset.numpy(s)) for s in dataset.splits}


def dropped(folder):
    with open(folder / "dropped.tsv") as file:
        rows = csv.DictReader(file, delimiter="\t")
        return {(int(row["start"]) + int(row["end"])) // 2 - 300: row["reason"] for row in rows}


def convert(source, out, **options):
    flags = [f"--{name}={value}" for name, value in options.items() if value is not None]
    assert main(["convert", str(source), f"--out={out}", "--workers=1", *flags]) == 0
    return genobeam.open_dataset(out)


def by_build(fasta, tmp_path, **options):
    rows = table(tmp_path, ROWS)
    return build(fasta=fasta, intervals=rows, length=600, out=tmp_path / "out", **options)


def by_convert(fasta, tmp_path, **options):
    rows, narrow = table(tmp_path, ROWS, width=20), tmp_path / "narrow"
    build(fasta=fasta, intervals=rows, length=20, homology="off", out=narrow)
    return convert(narrow, tmp_path / "out", fasta=fasta, length=600, **options)


def by_pipeline(fasta, tmp_path, **options):
    windows = [
        {"chrom": "chr1", "start": at, "end": at + 600, "split": split, "strand": "+-"[at == 3000]}
        for at, split in ROWS.items()
    ]
    with beam.Pipeline(FnApiRunner()) as pipeline:
        encoded = pipeline | beam.Create(windows) | ReadWindows(fasta) | OneHotEncode()
        encoded | WriteDataset(tmp_path / "out", **options)
    return genobeam.open_dataset(tmp_path / "out")


@pytest.mark.parametrize("make", [by_build, by_convert, by_pipeline])
@pytest.mark.parametrize(
    ("options", "lost"),
    [
        ({}, {3000: "near-copy", 15_000: "leakage"}),
        ({"leakage": "warn"}, {3000: "near-copy"}),
        ({"homology": "warn"}, {15_000: "leakage"}),
        ({"leakage": "warn", "homology": "warn"}, {}),
    ],
)
def test_the_training_side_goes_and_held_out_windows_stay(fasta, tmp_path, make, options, lost):
    assert starts(make(fasta, tmp_path, **options)) == {
        "train": [at for at in (3000, 15_000, 20_000) if at not in lost],
        "valid": [25_000],
        "test": [10_000, 15_400, 25_400],
    }
    assert dropped(tmp_path / "out") == lost


def test_a_conversion_that_does_not_widen_keeps_every_record(fasta, tmp_path):
    leaky = by_build(fasta, tmp_path, leakage="warn", homology="warn")
    again = convert(tmp_path / "out", tmp_path / "again", encoding="index")
    assert starts(again) == starts(leaky)


FOLDS = {3000: "fold7", 10_000: "fold0", 15_000: "fold7", 15_400: "fold0", 18_000: "fold7"}
FOLDS |= {18_400: "fold5", 25_000: "fold1"}


def test_folds_are_stored_whole_until_some_are_held_out(fasta, tmp_path):
    job = {"fasta": fasta, "intervals": table(tmp_path, FOLDS), "length": 600}
    assert build(**job, out=tmp_path / "all").count("fold7") == 3
    assert dropped(tmp_path / "all") == {}
    build(**job, test="fold0", valid="fold1", out=tmp_path / "held")
    assert dropped(tmp_path / "held") == {3000: "near-copy", 15_000: "leakage"}


@pytest.mark.parametrize("leakage", [None, "drop"])
def test_widening_keeps_the_held_out_fold_whatever_its_number(fasta, tmp_path, leakage):
    rows, narrow = table(tmp_path, FOLDS | {22_000: "fold5"}, width=20), tmp_path / "narrow"
    held = {"test": "fold0", "valid": "fold1", "homology": "off"}
    build(fasta=fasta, intervals=rows, length=20, out=narrow, **held)
    wide = convert(narrow, tmp_path / "wide", fasta=fasta, length=600, leakage=leakage)
    assert starts(wide)["test"] == [10_000, 15_400]
    assert 15_000 not in starts(wide)["train"]


def test_a_copy_of_a_held_out_contig_leaves_train(tmp_path):
    copied = random_bases(2000, seed=6)
    contigs = {"a": random_bases(20_000, seed=7) + copied, "b": copied}
    fasta = write_fasta(tmp_path / "g.fa", contigs)
    dataset = build(fasta=fasta, length=1000, test="b", valid=0, out=tmp_path / "out")
    assert starts(dataset) == {"train": list(range(0, 20_000, 1000)), "test": [0, 1000]}


def test_a_negative_gives_way_to_a_row(tmp_path):
    """The only free stretches of the test contig are copies of training rows."""
    one, other = random_bases(20_000, seed=8), random_bases(400, seed=9)
    fasta = write_fasta(tmp_path / "g.fa", {"a": one, "b": other[:200] + one[1000:1200]})
    rows = [("a", 1000, 1200, "train"), ("a", 5000, 5200, "train"), ("b", 0, 200, "test")]
    job = {"fasta": fasta, "intervals": write_rows(tmp_path / "r.bed", rows), "length": 200}
    dataset = build(**job, negatives=1, out=tmp_path / "out")
    assert sorted(int(r["start"]) for r in dataset.numpy("train") if r["is_peak"]) == [1000, 5000]
    assert starts(dataset)["test"] == [0]


@pytest.mark.parametrize(
    "flags", [{"test": "chr2"}, {"test": 0}, {"valid": 0.2}, {"folds": 3}, {"splits_from": True}]
)
def test_a_flag_that_the_rows_splits_would_override_is_refused(fasta, tmp_path, flags):
    if "splits_from" in flags:
        flags = {"splits_from": write_rows(tmp_path / "s.bed", [("chr1", 0, 30_000, "test")])}
    with pytest.raises(InputError, match="--columns split=none"):
        by_build(fasta, tmp_path, **flags)


def test_numbered_classes_are_not_shared_with_the_background(fasta, tmp_path):
    rows = [("chr2", 2000 * n, 2000 * n + 100, f"e{n}", n % 3) for n in range(6)]
    job = {"fasta": fasta, "intervals": write_rows(tmp_path / "r.bed", rows), "length": 100}
    job |= {"label_column": 5, "negatives": 1, "out": tmp_path / "out", **NO_SPLITS}
    with pytest.raises(InputError, match=r"--label-type class.*--label-type number"):
        build(**job)
    records = list(build(**job, label_type="class").numpy("train"))
    assert {(bool(r["is_peak"]), int(r["label"])) for r in records} == {
        (True, 0), (True, 1), (True, 2), (False, 3),
    }  # fmt: skip


def test_a_preset_with_our_own_splits_says_that_they_are_not_the_models(cli, fasta, tmp_path):
    flags = ["plan", "--fasta", fasta, "--preset", "chrombpnet"]
    assert "training from scratch" in cli(*flags).err
    folds = write_rows(
        tmp_path / "s.bed", [("chr1", 0, 30_000, "train"), ("chr2", 0, 9000, "test")]
    )
    result = cli(*flags, "--splits-from", folds)
    assert result.status == 0
    assert "training from scratch" not in result.err


def test_overlaps_that_spare_train_are_not_called_a_leak(cli, fasta, tmp_path):
    job = {"fasta": fasta, "intervals": table(tmp_path, FOLDS), "length": 600}
    build(**job, test="fold0", valid="fold1", out=tmp_path / "held")
    build(**job, test="fold0", valid="fold1", leakage="warn", out=tmp_path / "kept")
    for name, is_spared in [("held", True), ("kept", False)]:
        again = tmp_path / f"{name}-again"
        result = cli("convert", tmp_path / name, "--encoding=index", "--out", again)
        assert ("train shares no base with a held-out split" in result.out) == is_spared
        assert ("Leakage: splits share bases" in result.err) != is_spared
        cli("report", again)
        assert ("Nothing in train shares" in (again / "report.html").read_text()) == is_spared


@pytest.mark.parametrize("copy_at", [15_000, 15_100, 15_200])
def test_a_copy_is_found_among_overlapping_windows_whose_letters_differ(tmp_path, copy_at):
    splits = {10_000: "test", 15_000: "train", 15_100: "train", 15_200: "train"}
    letters = {at: random_bases(600, seed=at) for at in splits} | {
        copy_at: ELEMENT,
        10_000: ELEMENT,
    }
    windows = [
        {"chrom": "chr1", "start": at, "end": at + 600, "split": split, "sequence": letters[at]}
        for at, split in splits.items()
    ]
    for policy in ("drop", "warn"):
        with beam.Pipeline(FnApiRunner()) as pipeline:
            options = {"homology": "warn"} if policy == "warn" else {}
            pipeline | beam.Create(windows) | WriteDataset(tmp_path / policy, **options)
    assert dropped(tmp_path / "drop") == {copy_at: "near-copy"}
    with open(tmp_path / "warn/homology.tsv") as file:
        (pair,) = csv.DictReader(file, delimiter="\t")
    assert (int(pair["copy_start"]), int(pair["other_copy_start"])) == (10_000, copy_at)
