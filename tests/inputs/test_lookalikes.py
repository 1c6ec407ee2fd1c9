"""Inputs that resemble other inputs, where a wrong guess would be silent."""

import gzip

import pytest
from helpers import NO_SPLITS, build, fasta_text, random_bases, raw_records, write_fasta, write_rows

from genobeam import BuildConfig, InputError, ValidationError

BED6 = ("1", 1000, 2000, "p", 0, "+")
PEAK = (*BED6, 3.2, 4.1, 2.2, 100)
NAMES = ("chrom", "start", "end", "name", "score", "strand", "signalValue", "pValue", "qValue")


@pytest.fixture
def built(tmp_path):
    fasta = write_fasta(tmp_path / "g.fa", {name: random_bases(3000) for name in "125"})

    def run(rows, file="rows.bed", **options):
        bed = write_rows(tmp_path / file, rows)
        options = {"length": 100, **NO_SPLITS} | options
        return build(fasta=fasta, intervals=bed, out=tmp_path / "out", **options)

    return run


@pytest.mark.parametrize(
    ("rows", "file", "centre"),
    [
        ([(*BED6, 1, 0, 1, 1)], "flags.bed", 1500),
        ([(*BED6, 37, 1000, 1000, "1.0000000")], "coverage.bed", 1500),
        ([(*BED6, 1000, 2000, 0, 300)], "bed9-and-one.bed", 1500),
        ([(*BED6, 1100, 1900, 0, 2, "10,20", "0,980")], "bed12.bed", 1500),
        ([(*BED6, 1, 0, 1, 1)], "said-so.narrowPeak", 1001),
        ([PEAK], "peaks.bed", 1100),
        ([(*PEAK, "A")], "labelled.bed", 1100),
        ([(*NAMES, "peak", "label"), (*PEAK, "A")], "headed.bed", 1100),
        ([(*NAMES, "count"), PEAK], "headed-otherwise.bed", 1500),
        ([(*NAMES[:3], "summit"), (*BED6[:3], 100)], "offset.tsv", 1100),
        ([(*NAMES[:3], "summit"), (*BED6[:3], 1100)], "position.tsv", 1100),
        ([("chr", "peak_id", "peak_start", "peak_end"), ("1", 7, 1000, 2000)], "ids.tsv", 1500),
    ],
)
def test_a_window_is_centred_on_a_summit_only_where_there_is_one(built, rows, file, centre):
    (record,) = built(rows, file).numpy("train")
    assert record["start"] == centre - 50


@pytest.mark.parametrize(
    ("rows", "options", "words"),
    [
        ([(1, 5, 1000, 2000), (2, 5, 1500, 2500)], {}, "contigs or row numbers"),
        ([(*BED6[:3], "-", 0, ".")], {"stranded": True}, "--columns strand=NUMBER"),
        ([BED6, (*BED6[:5], ".")], {"anchor": "tss"}, "line 2: it has no strand"),
        ([(*BED6[:3], 1)], {"label_column": 3}, "is a coordinate"),
        ([(*BED6[:3], "liver cell"), ("1 50 60 liver cell",)], {"label_column": 4}, "line 2"),
    ],
)
def test_what_could_be_misread_is_refused(built, rows, options, words):
    with pytest.raises(InputError, match=words):
        built(rows, **options)


def test_folds_that_pandas_wrote_as_floats_are_folds(built):
    rows = [(*NAMES[:3], "fold"), ("1", 100, 200, "0.0"), ("2", 100, 200, "1.0")]
    assert built(rows).splits == {"fold0": 1, "fold1": 1}


def test_a_repeated_list_flag_adds_and_a_repeated_file_is_refused(cli, tmp_path):
    fasta = write_fasta(tmp_path / "g.fa", {name: random_bases(100, ord(name)) for name in "abc"})
    flags = ["plan", "--json", "--fasta", fasta, "--length", "10", "--valid", "0"]
    assert cli(*flags, "--test", "a", "--test", "b").json["splits"] == {"train": 10, "test": 20}
    assert "given twice" in cli(*flags, "--gaps", fasta, "--gaps", fasta).err


def test_another_preset_replaces_all_that_the_first_filled_in():
    config = BuildConfig(fasta="g.fa", preset="enformer", bin=64).changed(preset="borzoi")
    assert (config.length, config.encoding, config.bin) == (524288, "index", 64)


def test_a_damaged_copy_in_the_cache_is_made_again(cache, tmp_path):
    fasta = tmp_path / "g.fa.gz"
    fasta.write_bytes(gzip.compress(fasta_text({"a\xa0description": random_bases(200)}).encode()))
    build(fasta=fasta, out=tmp_path / "before", length=100, **NO_SPLITS)
    (copy,) = cache.glob("*/genomes/*/genome.fa")
    copy.write_bytes(copy.read_bytes().replace(b"A", b"C"))
    build(fasta=fasta, out=tmp_path / "after", length=100, **NO_SPLITS)
    assert raw_records(tmp_path / "after") == raw_records(tmp_path / "before")
    assert raw_records(tmp_path / "after")[0]["chrom"] == b"a"


def test_a_stray_shard_keeps_a_dataset_from_passing_as_up_to_date(built, tmp_path):
    built([BED6])
    (tmp_path / "out/tfrecords/train-7.tfr").write_bytes(b"")
    with pytest.raises(ValidationError, match=r"train-7\.tfr is not in the manifest"):
        built([BED6])
