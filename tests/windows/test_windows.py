import apache_beam as beam
import numpy as np
import pytest
from apache_beam.runners.portability.fn_api_runner import FnApiRunner
from helpers import (
    NO_SPLITS,
    build,
    one_hot,
    opposite,
    random_bases,
    raw_records,
    window,
    write_fasta,
    write_rows,
)

from genobeam import InputError
from genobeam.transforms import AddTargets, ReadWindows


def spans(out, split="train"):
    return sorted((r["chrom"].decode(), r["start"], r["end"]) for r in raw_records(out, split))


def dropped(out):
    return sorted(line.split("\t") for line in (out / "dropped.tsv").read_text().splitlines()[1:])


def assert_bases(out, bases):
    for record in raw_records(out):
        letters = window(bases[record["chrom"].decode()], record["start"], record["end"])
        letters = opposite(letters) if record["strand"] == b"-" else letters
        assert record["sequence"] == one_hot(letters).astype(np.uint8).tobytes()


def test_tiles_start_at_each_contig_and_keep_one_that_ends_flush(fasta, bases, out):
    build(fasta=fasta, out=out, length=100, contigs="chr2,chr3", **NO_SPLITS)
    starts = [("chr2", n) for n in (0, 100, 200, 400, 500)] + [("chr3", 0), ("chr3", 100)]
    assert spans(out) == [(chrom, start, start + 100) for chrom, start in starts]
    assert dropped(out) == [["chr2", "300", "400", "", "unknown bases"]]
    assert_bases(out, bases)


def test_crop_stores_flanks_and_steps_by_the_labelled_span(fasta, bases, out):
    build(fasta=fasta, out=out, length=160, crop=30, contigs="chr3", **NO_SPLITS)
    assert spans(out) == [("chr3", -30, 130), ("chr3", 70, 230)]
    rows = [line.split("\t") for line in (out / "sequences.bed").read_text().splitlines()]
    assert rows == [
        ["chr3", str(r["start"] + 30), str(r["end"] - 30), "train"] for r in raw_records(out)
    ]
    assert_bases(out, bases)


def test_tiling_starts_again_after_each_gap(fasta, out, tmp_path):
    gaps = write_rows(tmp_path / "gaps.bed", [("chr1", 250, 600), ("chr1", 500, 777)])
    options = {"length": 100, "stride": 70, "exclude_contigs": "chr2,chr3"}
    build(fasta=fasta, out=out, gaps=gaps, **options, **NO_SPLITS)
    assert [start for _, start, _ in spans(out)] == [0, 70, 140, 777, 847]


@pytest.mark.parametrize(
    ("most", "starts"), [(0.1, [0, 210, 420]), (0.09, [0, 420]), (0, [0, 420])]
)
def test_max_n_keeps_a_window_at_exactly_the_limit(fasta, out, most, starts):
    build(fasta=fasta, out=out, length=100, stride=210, contigs="chr2", max_n=most, **NO_SPLITS)
    assert [start for _, start, _ in spans(out)] == starts


@pytest.mark.parametrize(("length", "starts"), [(10, [100, 200, 495]), (11, [100, 200, 495])])
def test_rows_are_centred_by_flooring(fasta, bases, out, tmp_path, length, starts):
    rows = [("chr1", 100, 110), ("chr1", 200, 211), ("chr1", 500, 500)]
    bed = write_rows(tmp_path / "rows.bed", rows)
    build(fasta=fasta, out=out, intervals=bed, length=length, **NO_SPLITS)
    assert spans(out) == [("chr1", start, start + length) for start in starts]
    assert_bases(out, bases)


def test_a_narrowpeak_is_centred_on_its_summit(fasta, out, tmp_path):
    rows = [
        ("chr1", 100, 200, "a", 0, ".", 1.5, 2, 3, 7),
        ("chr1", 400, 500, "b", 0, ".", 1, 2, 3, -1),
    ]
    build(fasta=fasta, out=out, intervals=write_rows(tmp_path / "p", rows), length=20, **NO_SPLITS)
    assert spans(out) == [("chr1", 97, 117), ("chr1", 440, 460)]


@pytest.mark.parametrize(
    ("edge", "starts", "reasons"),
    [
        ("pad", [-15, 80, 175], []),
        ("shift", [0, 80, 160], []),
        ("drop", [80], ["leaves its contig"] * 2),
    ],
)
def test_windows_that_leave_their_contig(fasta, bases, out, tmp_path, edge, starts, reasons):
    bed = write_rows(tmp_path / "b", [("chr3", 0, 10), ("chr3", 95, 105), ("chr3", 190, 200)])
    build(fasta=fasta, out=out, intervals=bed, length=40, crop=18, edge=edge, **NO_SPLITS)
    assert [start for _, start, _ in spans(out)] == starts
    assert [row[-1] for row in dropped(out)] == reasons
    assert_bases(out, bases)


def test_edge_error_names_the_row(fasta, out, tmp_path):
    bed = write_rows(tmp_path / "b", [("chr3", 95, 105), ("chr3", 190, 200)])
    with pytest.raises(InputError, match=r"line 2: chr3:190-200 .* leaves its contig"):
        build(fasta=fasta, out=out, intervals=bed, length=40, edge="error", **NO_SPLITS)
    assert not out.exists()


@pytest.mark.parametrize(("stranded", "strand"), [(True, b"-"), (False, b"+")])
def test_names_labels_and_strands(fasta, bases, out, tmp_path, stranded, strand):
    rows = [("chr2", 280, 320, "first", -3, "-", "low"), ("chr1", 0, 8, "second", 5, "+", "high")]
    bed = write_rows(tmp_path / "b", rows)
    options = {"length": 41, "stranded": stranded, "label_column": "5,7"}
    dataset = build(fasta=fasta, out=out, intervals=bed, **options, **NO_SPLITS)
    found = {r["name"]: (r["strand"], r["label"]) for r in raw_records(out)}
    assert found == {b"first": (strand, [-3, 1]), b"second": (b"+", [5, 0])}
    assert dataset.classes == {"7": ["high", "low"]}
    assert_bases(out, bases)


def test_given_splits_are_kept_in_their_order(fasta, out, tmp_path):
    starts = {"train": [900, 100, 500, 300, 700], "test": [800, 200]}
    rows = [("chr1", start, start + 10, split) for split in starts for start in starts[split]]
    rows.insert(1, rows.pop(5))
    build(
        fasta=fasta,
        out=out,
        intervals=write_rows(tmp_path / "b", rows),
        length=10,
        records_per_shard=2,
    )
    assert {split: [r["start"] for r in raw_records(out, split)] for split in starts} == starts
    assert "name" not in raw_records(out)[0]
    names = sorted(path.name for path in (out / "tfrecords").iterdir())
    assert names == ["test-0.tfr", "train-0.tfr", "train-1.tfr", "train-2.tfr"]


def test_made_splits_are_shuffled_by_the_seed(fasta, tmp_path):
    def order(name, seed):
        build(fasta=fasta, out=tmp_path / name, length=20, contigs="chr1", seed=seed, **NO_SPLITS)
        return [record["start"] for record in raw_records(tmp_path / name)]

    first, again, other = order("a", 1), order("b", 1), order("c", 2)
    assert first == again != other
    assert sorted(first) == sorted(other) == list(range(0, 1000, 20)) != first


def _tiled_contigs(dataset):
    return {str(record["chrom"]) for record in dataset.numpy("train")}


@pytest.mark.parametrize(
    ("contigs", "expected"),
    [
        ((), {"chr1", "chr2_hap1"}),
        ("chr*", {"chr1", "chr2_hap1"}),
        ("chr1,chr1_KI1v1_alt", {"chr1", "chr1_KI1v1_alt"}),
        ("*,*decoy*", {"chr1", "chr2_hap1", "chrUn_JT1v1_decoy"}),
    ],
)
def test_tiles_leave_out_alternate_contigs_unless_they_are_named(tmp_path, contigs, expected):
    names = ["chr2_hap1", "chr1_KI1v1_alt", "chrUn_JT1v1_decoy", "chr6_cox_hap2", "HLA-A*01:01"]
    genome = {"chr1": random_bases(2000)} | {name: random_bases(100, name) for name in names}
    job = {"fasta": write_fasta(tmp_path / "g.fa", genome), "length": 100, **NO_SPLITS}
    assert _tiled_contigs(build(**job, contigs=contigs, out=tmp_path / "out")) == expected


def test_a_contig_that_no_track_has_gets_no_windows_unless_it_is_named(tmp_path):
    genome = {name: random_bases(1000, name) for name in ("chr1", "chr2", "chrY")}
    tracks = [write_rows(tmp_path / f"{c}.bedGraph", [(c, 0, 1000, 1)]) for c in ("chr1", "chr2")]
    job = {"fasta": write_fasta(tmp_path / "g.fa", genome), "targets": tracks, "length": 128}
    assert _tiled_contigs(build(**job, **NO_SPLITS, out=tmp_path / "a")) == {"chr1", "chr2"}
    named = build(**job, **NO_SPLITS, contigs="chr1,chrY", out=tmp_path / "b")
    assert _tiled_contigs(named) == {"chr1", "chrY"}
    rows = write_rows(tmp_path / "r.bed", [("chr1", 200, 300), ("chrY", 200, 300)])
    of_rows = build(**job, **NO_SPLITS, intervals=rows, out=tmp_path / "c")
    assert of_rows.metadata["dropped"] == {"contig in no track": 1}
    with pytest.raises(InputError, match="No track has chrY"):
        build(**job, test="chrY", out=tmp_path / "d")


def test_add_targets_refuses_a_window_on_a_contig_that_no_track_has(tmp_path):
    fasta = write_fasta(tmp_path / "g.fa", {n: random_bases(200, n) for n in ("chr1", "chrY")})
    track = write_rows(tmp_path / "t.bedGraph", [("chr1", 0, 200, 1)])
    with (
        pytest.raises(InputError, match=r"No track has the contig of .*chrY"),
        beam.Pipeline(FnApiRunner()) as p,
    ):
        windows = p | beam.Create([{"chrom": "chrY", "start": 0, "end": 128}])
        windows | ReadWindows(fasta) | AddTargets(track)


def test_a_row_with_no_known_base_is_dropped_unless_max_n_keeps_it(tmp_path):
    fasta = write_fasta(tmp_path / "g.fa", {"chr1": "N" * 500 + random_bases(500)})
    rows = write_rows(tmp_path / "r.bed", [("chr1", 400, 500), ("chr1", 401, 501)])
    job = {"fasta": fasta, "intervals": rows, "length": 100, **NO_SPLITS}
    dataset = build(**job, out=tmp_path / "a")
    assert [record["start"] for record in dataset.numpy("train")] == [401]
    assert "chr1\t400\t500\t1\tno known base" in (tmp_path / "a/dropped.tsv").read_text()
    assert build(**job, max_n=1, out=tmp_path / "b").count("train") == 2
