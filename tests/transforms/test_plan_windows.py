"""`PlanWindows` and the steps after it, compared with `genobeam build`."""

import zlib

import apache_beam as beam
import pytest
from apache_beam.runners.portability.fn_api_runner import FnApiRunner
from helpers import (
    build,
    manifest,
    random_bases,
    shard_bytes,
    write_bigwig,
    write_fasta,
    write_rows,
)

from genobeam import InputError
from genobeam.pipeline.genome_to_tfrecords import genome_to_tfrecords, main
from genobeam.transforms import AddTargets, OneHotEncode, PlanWindows, ReadWindows, WriteDataset
from genobeam.windows.homology import audit

COPY = random_bases(1000, 9)
BASES = {
    "chr2": random_bases(9000, 1, "ACGTacgt") + COPY + random_bases(10_000, 2),
    "chr1": random_bases(3000, 3) + "N" * 1000 + COPY + random_bases(15_000, 4),
    "chr10": random_bases(6000, 5),
}
ROWS = {"intervals": "rows.bed", "length": 100}
JOBS = {
    "tiles": {"length": 500},
    "overlapping tiles": {"length": 600, "stride": 250, "crop": 50, "seed": 3},
    "folds": {"length": 500, "folds": 4},
    "near-copies dropped": {"length": 500, "valid": 0, "test": "chr2"},
    "near-copies kept": {"length": 500, "valid": 0, "test": "chr2", "homology": "warn"},
    "held-out folds": {"length": 500, "splits_from": "folds.bed", "test": "fold0"},
    "classes and negatives": ROWS | {"label_column": "5", "stranded": True, "negatives": 0.5},
    "missing labels": ROWS | {"label_table": "labels.tsv", "keep_missing": True},
    "given splits": {"intervals": "given.tsv", "length": 101, "label_column": "x,y"},
    "unmirrored": ROWS | {"stranded": True, "mirror_strands": False},
    "rows of their own length": {"intervals": "rows.bed", "variable_length": True},
    "records of one length": {"variable_length": True, "contigs": "chr1,chr2", "valid": 0},
    "variants": {"variants": "sites.vcf", "length": 64},
}
TABLES = ("sequences.bed", "splits.bed", "dropped.tsv", "homology.tsv", "statistics.json")
KEYS = "schema splits folds shuffled classes label_names contigs dropped leakage homology tracks"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("planned")
    write_fasta(folder / "genome.fa", BASES)
    places = [(chrom, at) for chrom in BASES for at in range(5700, 0, -300)]
    rows = [
        (chrom, at, at + 50 + at % 7, f"r{n}", ["low", "high", "mid"][n % 3], "+-"[n % 2])
        for n, (chrom, at) in enumerate(places)
    ]
    write_rows(folder / "rows.bed", rows)
    labels = [(f"r{n}", n / 4, "" if n % 5 == 0 else n) for n in range(50)]
    write_rows(folder / "labels.tsv", [("name", "a", "b"), *labels])
    splits = ["test", "train", "valid", "train"]
    given = [(*row[:3], n, -n, splits[n % 4]) for n, row in enumerate([*rows, *rows[:2]][::-1])]
    write_rows(folder / "given.tsv", [("chrom", "start", "end", "x", "y", "split"), *given])
    folds = [(chrom, 0, len(BASES[chrom]), f"fold{n}") for n, chrom in enumerate(BASES)]
    write_rows(folder / "folds.bed", folds)
    bases = BASES["chr1"]
    sites = [
        ("chr1", 901, "two", bases[900], ",".join(sorted(set("ACGT") - {bases[900]})[:2])),
        ("chr1", 501, "deletion", bases[500:504], bases[500]),
        ("chr1", 11, "insertion", bases[10], bases[10] + "TTA"),
    ]
    write_rows(folder / "sites.vcf", [("#CHROM", "POS", "ID", "REF", "ALT"), *sites])
    lengths = {name: len(BASES[name]) for name in ("chr2", "chr1")}
    runs = [(c, at, at + 70, at % 11) for c in lengths for at in range(0, 19_000, 100)]
    write_bigwig(folder / "signal.bw", lengths, runs)
    return folder


@pytest.fixture(autouse=True)
def in_folder(folder, monkeypatch):
    monkeypatch.chdir(folder)


@pytest.fixture
def searches(monkeypatch):
    """The number of windows in each search for near-copies."""
    found, start = [], audit.Audit.__init__

    def counted(self, genome, windows, *rest):
        found.append(len(windows))
        start(self, genome, windows, *rest)

    monkeypatch.setattr(audit.Audit, "__init__", counted)
    return found


def contents(out):
    shards = {name: zlib.decompress(data) for name, data in shard_bytes(out).items()}
    tables = {name: (out / name).read_text() for name in TABLES if (out / name).exists()}
    return shards | tables | {key: manifest(out)[key] for key in KEYS.split()}


def pipe(options, *steps):
    with beam.Pipeline(FnApiRunner()) as pipeline:
        windows = pipeline | PlanWindows("genome.fa", **options) | ReadWindows("genome.fa")
        for step in steps:
            windows |= step


def places(out):
    return (out / "sequences.bed").read_text().splitlines()


@pytest.mark.parametrize("name", JOBS)
def test_the_pipeline_gives_the_dataset_of_build(name, tmp_path, searches):
    build(fasta="genome.fa", out=tmp_path / "built", **JOBS[name])
    by_build = searches.copy()
    with beam.Pipeline(FnApiRunner()) as pipeline:
        genome_to_tfrecords(pipeline, "genome.fa", tmp_path / "piped", **JOBS[name])
    assert contents(tmp_path / "piped") == contents(tmp_path / "built")
    assert searches == by_build * 2


def test_the_module_runs_as_a_program_and_finds_its_dataset_up_to_date(tmp_path, out):
    build(fasta="genome.fa", out=tmp_path / "built", length=500, stride=400)
    main(["genome.fa", str(out), "--length", "500", "--stride", "400"])
    assert contents(out) == contents(tmp_path / "built")
    written = (out / "manifest.json").stat().st_mtime_ns
    main(["genome.fa", str(out), "--length", "500", "--stride", "400"])
    assert (out / "manifest.json").stat().st_mtime_ns == written


def test_targets_may_be_added_on_the_way(tmp_path, out):
    options = {"length": 600, "crop": 50, "bin": 50, "targets": "signal.bw"}
    storage = {"records_per_shard": 7}
    build(fasta="genome.fa", out=tmp_path / "built", encoding="index", **options, **storage)
    targets = AddTargets("signal.bw", bin=50, crop=50)
    pipe(options, targets, OneHotEncode("index"), WriteDataset(out, **storage))
    assert contents(out) == contents(tmp_path / "built")
    assert "chr10" not in manifest(out)["contigs"]


def test_windows_that_a_step_filters_out_are_listed_and_the_rest_keep_their_order(tmp_path, out):
    build(fasta="genome.fa", out=tmp_path / "built", **JOBS["tiles"])
    pipe(JOBS["tiles"], beam.Filter(lambda window: window["start"] != 500), WriteDataset(out))
    assert places(out) == [line for line in places(tmp_path / "built") if "\t500\t1000" not in line]
    assert manifest(out)["dropped"] == {"unknown bases": 2, "filtered by the pipeline": 3}


def test_letters_that_a_step_changes_are_searched_again(out):
    def copied(window):
        is_chosen = window["start"] == 1000 and window["chrom"] != "chr10"
        return window | {"sequence": random_bases(500, 8).encode()} if is_chosen else window

    pipe(JOBS["near-copies dropped"], beam.Map(copied), WriteDataset(out))
    assert "chr2\t1000\t1500\ttest" in places(out)
    assert "chr1\t1000\t1500\ttrain" not in places(out)


def test_windows_that_a_step_puts_in_other_splits_are_separated_again(out):
    def moved(window):
        return window | {"split": "test" if window["chrom"] == "chr2" else "train"}

    pipe({"length": 500, "valid": 0, "test": 0}, beam.Map(moved), WriteDataset(out))
    assert "chr2\t9000\t9500\ttest" in places(out)
    assert "chr1\t4000\t4500\ttrain" not in places(out)


def test_the_graph_does_not_grow_with_the_windows(out):
    def size(length):
        pipeline = beam.Pipeline(FnApiRunner())
        genome_to_tfrecords(pipeline, "genome.fa", out, length=length, homology="off")
        return pipeline.to_runner_api().ByteSize()

    assert size(2) < 1.02 * size(5000)


def test_options_that_contradict_the_plan_are_refused_before_the_run(out):
    with pytest.raises(InputError, match="and not 'compression'"):
        PlanWindows("genome.fa", compression="gzip")
    with pytest.raises(InputError, match="--stranded has no effect without --intervals"):
        PlanWindows("genome.fa", stranded=True)
    with pytest.raises(InputError, match="already have seed=3"):
        pipe({"length": 500, "seed": 3}, WriteDataset(out, seed=0))
    with pytest.raises(InputError, match="PlanWindows has crop=50, and AddTargets has crop=0"):
        pipe({"length": 500, "crop": 50}, AddTargets("signal.bw", bin=50))


def test_options_for_values_that_only_the_plan_has_are_refused():
    options = {"length": 500, "targets": "signal.bw", "bin": 50, "decimals": 1}
    with pytest.raises(InputError, match="has decimals=1, and AddTargets has decimals=None"):
        pipe(options, AddTargets("signal.bw", bin=50))


def test_windows_are_read_from_another_fasta_only_if_it_fits(tmp_path):
    def read(bases, **options):
        fasta = write_fasta(tmp_path / f"{len(bases)}.fa", BASES | {"chr1": bases})
        beam.Pipeline(FnApiRunner()) | PlanWindows("genome.fa", **options) | ReadWindows(fasta)

    read(random_bases(20_000, 6), length=500)
    with pytest.raises(InputError, match="chr1 has 20,001 bp in one and 20,000 bp in the other"):
        read(random_bases(20_001, 6), length=500)
    with pytest.raises(InputError, match="each REF is checked only against the first"):
        read(random_bases(20_000, 6), **JOBS["variants"])


def test_a_held_out_fold_stays_so_when_a_step_empties_another(out):
    pipe(JOBS["held-out folds"], beam.Filter(lambda w: w["split"] != "fold2"), WriteDataset(out))
    assert manifest(out)["folds"] == {"train": ["fold1"], "test": ["fold0"]}


def test_near_copies_that_a_step_filters_out_are_not_warned_of(out):
    pipe(JOBS["near-copies kept"], beam.Filter(lambda w: w["chrom"] != "chr1"), WriteDataset(out))
    assert "near-copies" not in manifest(out)["warning_codes"]


def test_a_version_that_holds_out_what_the_last_trained_on_says_so(out):
    for test in ("chr2", "chr10"):
        write = WriteDataset(out / "{fingerprint}", accept_changes=True)
        pipe({"length": 500, "valid": 0, "test": test}, write)
    assert any("earlier-train" in manifest(v)["warning_codes"] for v in out.glob("*/"))


def test_a_label_that_is_none_of_its_classes_is_refused(out):
    relabel = beam.Map(lambda window: window | {"label": 7})
    with pytest.raises(InputError, match="numbers 3 classes from 0"):
        pipe(ROWS | {"label_column": "5"}, relabel, WriteDataset(out))
