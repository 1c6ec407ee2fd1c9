"""What a row of the table means, against values worked out by hand."""

import gzip
import json

import h5py
import numpy as np
import pandas as pd
import pyBigWig
import pytest
from helpers import build, manifest, write_bigwig, write_rows
from tracks.binned import binned_targets
from tracks.per_base import built_targets, flags, inputs

import genobeam
from genobeam.errors import InputError, Notes
from genobeam.inputs import bed

SIZE = 4000


@pytest.fixture
def job(tmp_path):
    """Options for one window of four 100 bp bins, from a:1000, and a table of one row."""

    def job(means=(), lengths=None, **cells):
        runs = [("a", 1000 + 100 * at, 1100 + 100 * at, mean) for at, mean in enumerate(means)]
        if runs:
            write_bigwig(tmp_path / "t.bw", {"a": SIZE}, runs)
        row = {"file": "t.bw", "sum_stat": "sum"} | cells
        options = inputs(tmp_path, lengths or {"a": SIZE}, [row], [("a", 1000, 1400)])
        return options | {"length": 400, "bin": 100}

    return job


def bins(options, notes=None, **more):
    return binned_targets(notes, **options | more)["a", 1000].ravel().tolist()


def close(values):
    return pytest.approx(values, rel=2**-11)


def test_the_published_basenji2_rows_have_a_soft_clip(job):
    notes = Notes()
    cage = job([3, 4.84, 10, 100], clip=384, scale=1)
    assert bins(cage, notes, transform="basenji2") == close([300, 394, 408.8, 482.06])
    assert any("--clip hard" in notice for notice in notes.notices)
    dnase = job([10, 36, 132, 1056], clip=32, scale=2, sum_stat="mean")
    assert bins(dnase, transform="basenji2") == [20, 68, 84, 128]


@pytest.mark.parametrize(
    ("options", "cells", "top"),
    [
        ({"transform": "basenji2", "clip": "hard"}, {}, 384),
        ({"transform": "basenji2"}, {"clip_soft": ""}, 384),
        ({"transform": "basenji2", "clip": "soft"}, {"clip_soft": ""}, 394),
        ({"transform": "borzoi"}, {}, 384),
        ({"transform": "borzoi", "clip": "soft"}, {}, 394),
        ({"clip": "soft"}, {}, 383 + 101**0.5),
    ],
)
def test_the_flag_or_a_clip_soft_column_decides_the_clip(job, options, cells, top):
    assert bins(job([3, 4.84], clip=384, **cells), **options) == close([300, top, 0, 0])


def test_two_soft_thresholds_are_refused(job):
    with pytest.raises(InputError, match="second soft threshold"):
        bins(job([1], clip=384, clip_soft=32), clip="soft")


def test_a_dataset_states_its_rule_and_inverts_by_it(job, tmp_path, cli):
    options = job([-3, -10], clip=384, scale=-2) | {"transform": "basenji2"}
    found = built_targets(**options)["a", 1000]
    assert found.ravel().tolist() == close([600, 817.6, 0, 0])
    assert cli("convert", options["out"], "--out", tmp_path / "again", "--workers", 1).status == 0
    for folder in (options["out"], tmp_path / "again"):
        coverage = genobeam.open_dataset(folder).inverse_transform(found)
        assert coverage.ravel().tolist() == pytest.approx([-300, -1000, 0, 0], rel=0.01)
        row = pd.read_csv(folder / "targets.txt", sep="\t", index_col=0).iloc[0]
        assert (np.isnan(row["clip"]), row["clip_soft"], row["description"]) == (True, 384, "t.bw")


def test_the_clip_of_a_dataset_from_basenji2_is_undone_as_a_soft_one(job):
    options = job([3, 10], clip=384) | {"transform": "basenji2"}
    build(**options)
    stated = manifest(options["out"]) | {"transform": None}  # all that Basenji's own folder says
    stated["tracks"][0] |= {"clip": 384, "clip_soft": None}
    (options["out"] / "manifest.json").write_text(json.dumps(stated))
    dataset = genobeam.open_dataset(options["out"])
    coverage = dataset.inverse_transform([[300], [394]], transform="basenji2")
    assert coverage.ravel().tolist() == [300, 484]


@pytest.mark.parametrize("bit_compatible", [False, True])
@pytest.mark.parametrize(
    ("transform", "cells", "expected"),
    [
        ("borzoi", {"clip_soft": 384}, [300, 384 + 216**0.5]),
        ("borzoi", {"sum_stat": "sum_sqrt", "scale": -2}, [2 * 300**0.75, 2 * 600**0.75]),
        ("borzoi", {"sum_stat": "max"}, [3, 6]),
        ("basenji2", {"clip": 500, "clip_soft": ""}, [300, 500]),
        ("basenji2", {"sum_stat": "peak"}, [1, 1]),
    ],
)
def test_a_negative_scale_turns_the_track_over_first(
    job, transform, cells, expected, bit_compatible
):
    options = job([-3, -6], **{"scale": -1} | cells)
    found = bins(options, transform=transform, bit_compatible=bit_compatible)
    assert found == close([*expected, 0, 0])


def _write_w5(path, **attributes):
    with h5py.File(path, "w") as file:
        file["a"] = np.full(SIZE, 0.5, "float16")
        file.attrs.update(attributes)


@pytest.mark.parametrize("bit_compatible", [False, True])
@pytest.mark.parametrize(("scale", "total"), [(0.25, 200), ([2], 25), (np.float32(1), 50)])
def test_a_w5_file_is_divided_by_its_scale(job, tmp_path, scale, total, bit_compatible):
    _write_w5(tmp_path / "t.w5", w5_scale=scale)
    assert bins(job(file="t.w5"), bit_compatible=bit_compatible) == [total] * 4


@pytest.mark.parametrize("scale", [0, -1, np.nan, "half", [1, 2]])
def test_an_unusable_w5_scale_is_refused(job, tmp_path, scale):
    _write_w5(tmp_path / "t.w5", w5_scale=scale)
    with pytest.raises(InputError, match=r"w5_scale.* is not a positive number"):
        bins(job(file="t.w5"))


@pytest.mark.parametrize("column", ["scale", "clip", "clip_soft", "strand_pair"])
@pytest.mark.parametrize("cell", ["NaN", "n/a", "NA", ".", "#N/A", "None"])
def test_only_a_blank_cell_is_a_default(job, column, cell):
    with pytest.raises(InputError, match=f"line 2: {column} '{cell}'"):
        bins(job([1], **{column: cell}))


def _write_unchecked(path, runs, blocks=False):
    with pyBigWig.open(str(path), "w") as file:
        file.addHeader([("a", SIZE)], maxZooms=0)
        for number, (start, end, value) in enumerate(runs):
            if blocks and number % 2:  # a change of kind starts a new block
                file.addEntries("a", [start], values=[value], span=end - start, validate=False)
            else:
                file.addEntries(["a"], [start], ends=[end], values=[value], validate=False)


@pytest.mark.parametrize("stat", ["sum", "max", "median"])
@pytest.mark.parametrize("blocks", [False, True])
@pytest.mark.parametrize("second", [(1399, 1500), (1300, 1400), (1310, 1320)])
def test_overlapping_intervals_are_refused(job, tmp_path, second, blocks, stat):
    _write_unchecked(tmp_path / "t.bw", [(1300, 1400, 5.0), (*second, 2.0)], blocks)
    with pytest.raises(InputError, match=f"intervals that overlap, as at a:{second[0]}"):
        bins(job(sum_stat=stat))


def test_an_overlap_outside_every_window_does_no_harm(job, tmp_path):
    _write_unchecked(tmp_path / "t.bw", [(900, 1000, 5.0), (950, 1150, 2.0), (1300, 1301, 7.0)])
    assert bins(job()) == [200, 100, 0, 7]


def _rows(*more):
    return [("a", 1000 + 100 * at, 1050 + 100 * at, *cells) for at, cells in enumerate(more)]


LOOKALIKES = {
    "decimals": (_rows([7.5], [0]), "like a bedGraph"),
    "counts": (_rows([1], [2]), "like a bedGraph"),
    "header": (
        [("chrom", "start", "end", "value"), *_rows([-2], ["nan"])],
        "looks like a bedGraph.*format column",
    ),
    "10x": (
        [["# id=pbmc"], *_rows(["AAACGAAAGACGTCAG-1", 2], ["TTTGTGTTCGTACCTA-1", 1])],
        "holds reads",
    ),
    "prefixed": (_rows(["s1#AAACGAAAGACGTCAG"], ["s2#TTTGTGTTCGTACCTA"]), "holds reads"),
    "tagAlign": (_rows(["N", 1000, "+"], ["N", 1000, "-"]), "holds reads"),
}


@pytest.mark.parametrize("case", LOOKALIKES)
def test_coverage_that_is_named_as_peaks_is_refused_unless_the_table_says(job, tmp_path, case):
    rows, kind = LOOKALIKES[case]
    plain = write_rows(tmp_path / "t.bed", rows)
    (tmp_path / "t.bed.gz").write_bytes(gzip.compress(plain.read_bytes()))
    for name in ("t.bed", "t.bed.gz"):
        with pytest.raises(InputError, match=kind):
            bins(job(file=name))
    assert bins(job(file="t.bed", format="peaks")) == [50, 50, 0, 0]


@pytest.mark.parametrize(
    "more",
    [
        [[n] for n in range(1, 13)],
        [[f"peak{n}"] for n in range(4)],
        [["."]] * 4,
        [[n, 7.5] for n in (3, 1, 2, 9)],
        [["ACGTT" * 10, 9, "+"]] * 4,
    ],
    ids=["numbered", "named", "unnamed", "scored", "motif sites"],
)
def test_peaks_are_not_taken_for_coverage(job, tmp_path, more):
    write_rows(tmp_path / "t.bed", _rows(*more))
    assert bins(job(file="t.bed")) == [50] * 4


def test_the_format_column_reads_peaks_of_any_name_and_is_recorded(job, tmp_path):
    write_rows(tmp_path / "calls.txt", _rows([], []))
    with pytest.raises(InputError, match="or peaks in a format column"):
        bins(job(file="calls.txt"))
    options = job(file="calls.txt", format="narrowPeak")
    assert built_targets(**options)["a", 1000].ravel().tolist() == [50, 50, 0, 0]
    assert manifest(options["out"])["tracks"][0]["format"] == "peaks"


def test_a_format_that_is_wrong_or_unknown_is_refused(job):
    for cell, words in [("hdf5", "not in the format"), ("bed", "not in the"), ("SAM", "cannot be")]:
        with pytest.raises(InputError, match=words):
            bins(job([1], format=cell))
    with pytest.raises(InputError, match="The format 'paired-end' in the targets table is not one"):
        bins(job([1], format="paired-end"))


def test_a_file_that_is_no_track_is_called_what_it_is(job, tmp_path):
    write_rows(tmp_path / "r.sam", [["@HD", "VN:1.6"]])
    write_rows(tmp_path / "c.wig", [["fixedStep chrom=a start=1 step=1"], [1]])
    packed = write_bigwig(tmp_path / "t.bw", {"a": SIZE}, [("a", 0, 1, 1)]).read_bytes()
    (tmp_path / "t.bw.gz").write_bytes(gzip.compress(packed))
    kinds = {"r.sam": "a SAM file", "c.wig": "a wiggle file"}
    for name, kind in (kinds | {"t.bw.gz": "a gzipped bigWig"}).items():
        with pytest.raises(InputError, match=f"{name} is {kind}") as refusal:
            bins(job(file=name))
        assert "again" not in str(refusal.value).lower().replace(str(tmp_path), "")


@pytest.mark.parametrize("name", ["t.bw", "t.w5", "t.bed"])
def test_only_contigs_with_windows_must_agree(job, tmp_path, name):
    write_bigwig(tmp_path / "t.bw", {"a": SIZE, "chrM": 571}, [("a", 0, SIZE, 1)])
    with h5py.File(tmp_path / "t.w5", "w") as file:
        file.update({"a": np.ones(SIZE), "chrM": np.ones(571)})
    write_rows(tmp_path / "t.bed", [("a", 0, SIZE), ("chrM", 570, 571)])
    options, notes = job(lengths={"a": SIZE, "chrM": 569}, file=name), Notes()
    assert bins(options, notes) == [100] * 4
    assert "no window lies on the 1 contig where it differs" in " ".join(notes.warnings)
    write_rows(options["intervals"], [("a", 1000, 1400), ("chrM", 0, 400)])
    with pytest.raises(InputError, match=r"is for another assembly.*chrM"):
        bins(options)


def test_a_track_that_is_never_positive_is_warned_of(job, cli):
    options = job([-3, -6])
    build(**options)
    assert (
        "1 track is negative or zero in every bin" in (options["out"] / "report.html").read_text()
    )


def test_a_cell_that_a_spreadsheet_would_run_is_kept_with_a_warning(job, cli):
    options = job([1], identifier="-", description="=1+1", scale=-1)
    result = cli("build", *flags(options), "--workers", 1)
    assert "keeps '=1+1' as written" in " ".join((result.out + result.err).split())
    assert "\t=1+1\t" in (options["out"] / "targets.txt").read_text()


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("file\tclip\tscale\tsum_stat\nt.bw\t2\tsum\n", "1 cell fewer than the header, so its"),
        ("file\tsum_stat\tclip\tdescription\nt.bw\tsum\tliver\n", "(the row has 1 cell fewer"),
        ("file\tsum_stat\tclip\nt.bw\t\t2\n", "line 2: the row has no sum_stat"),
        ("identifier\tfile\tclip\nt\tt.bw\t2\n", "has no column named sum_stat"),
    ],
)
def test_a_missing_cell_or_column_is_named_as_the_cause(job, text, cause):
    options = job([1])
    options["targets"].write_text(text)
    with pytest.raises(InputError) as refusal:
        bins(options)
    assert cause in str(refusal.value)


def test_deep_validation_parses_each_of_many_peak_files_at_most_once(tmp_path, cli, monkeypatch):
    files = [write_rows(tmp_path / f"{n}.bed", [("a", n, n + 300)]) for n in range(130)]
    options = inputs(tmp_path, {"a": 512}, [{"file": file, "sum_stat": "sum"} for file in files])
    build(**options, length=128, bin=64, records_per_shard=1)
    parsed, read_spans = [], bed.read_spans
    monkeypatch.setattr(
        bed, "read_spans", lambda path, *a, **k: parsed.append(path) or read_spans(path, *a, **k)
    )
    assert cli("validate", options["out"], "--deep").status == 0
    assert len(parsed) == len(set(parsed))
