"""bedGraph, bigBed, fragments and tagAlign files as tracks."""

import gzip
import random

import numpy as np
import pybigtools
import pytest
from helpers import write_rows
from numpy.testing import assert_equal
from tracks.made_reads import BARCODES, LENGTHS, Read, counts, stored

from genobeam.core.notes import Notes
from genobeam.errors import InputError
from genobeam.tracks.formats import text_rows

DRAW = random.Random(0)
FRAGMENTS = [
    (contig, start, start + DRAW.randint(20, 90), DRAW.choice(BARCODES), DRAW.randint(1, 4))
    for contig, length in LENGTHS.items()
    for start in sorted(DRAW.choices(range(length - 90), k=150))
]
VALUES = [
    (contig, start, start + DRAW.randint(1, 7), DRAW.randint(-8, 40) / 4)
    for contig, length in LENGTHS.items()
    for start in range(0, length - 7, 7)
]
SAVED = {
    "plain": lambda text: text.encode(),
    "gzipped": lambda text: gzip.compress(text.encode()),
    "from Windows": lambda text: text.replace("\n", "\r\n").encode("utf-8-sig"),
    "with spaces": lambda text: text.replace("\t", " ").encode(),
    "with comments": lambda text: ("# id=1\n" + text.replace("\nchr2", "\n\nchr2", 1)).encode(),
    "unsorted": lambda text: "".join(reversed(text.splitlines(keepends=True))).encode(),
}


def save(path, rows, how="plain"):
    path.write_bytes(SAVED[how](write_rows(path, rows).read_text()))
    return path


def filled(rows):
    values = {name: np.zeros(length) for name, length in LENGTHS.items()}
    for contig, start, end, value in rows:
        values[contig][start:end] = value
    return values


def as_reads(fragments):
    return [Read(c, a, f"{b - a}M", flag) for c, a, b, *_ in fragments for flag in (0, 16)]


@pytest.fixture(autouse=True)
def _several_chunks(monkeypatch, cache):
    monkeypatch.setattr(text_rows, "_CHUNK_BYTES", 1)


@pytest.mark.parametrize("how", SAVED)
def test_a_bedgraph_gives_its_values(tmp_path, how):
    (found,) = stored(tmp_path, [{"file": save(tmp_path / "t.bedGraph", VALUES, how)}])
    assert_equal(found, filled(VALUES))


def test_a_bedgraph_that_is_named_bed_is_read_once_it_says_what_it_is(tmp_path):
    file = save(tmp_path / "t.bed", VALUES)
    with pytest.raises(InputError, match=r"looks like a bedGraph.*format column"):
        stored(tmp_path, [{"file": file}])
    assert_equal(stored(tmp_path, [{"file": file, "format": "bedgraph"}]), [filled(VALUES)])
    save(file, [["track type=bedGraph"], *VALUES])
    assert_equal(stored(tmp_path, [{"file": file}]), [filled(VALUES)])


@pytest.mark.parametrize(
    ("row", "words"),
    [
        (("chr1", 0, 4, 2), "rows that overlap, as at chr1:0"),
        (("chr1", 9, 4, 2), f"line {len(VALUES) + 1}: no interval starts at 9"),
        (("chr2", 255, 256, "high"), f"line {len(VALUES) + 1}"),
        (("chr2", 300, 310, 1), "another assembly"),
    ],
)
def test_a_faulty_bedgraph_is_refused(tmp_path, row, words):
    with pytest.raises(InputError, match=words):
        stored(tmp_path, [{"file": save(tmp_path / "t.bg", [*VALUES, row])}])


def test_a_bigbed_is_1_inside_its_peaks(tmp_path):
    peaks = [(*row[:3], "name") for row in FRAGMENTS[::25]]
    pybigtools.open(str(tmp_path / "p.bigBed"), "w").write(LENGTHS, peaks)
    (found,) = stored(tmp_path, [{"file": (tmp_path / "p.bigBed").rename(tmp_path / "p")}])
    assert_equal(found, filled([(*row[:3], 1) for row in peaks]))


@pytest.mark.parametrize("how", SAVED)
def test_one_fragments_file_gives_a_track_for_each_list_of_cells(tmp_path, how):
    file = save(tmp_path / "atac.tsv", FRAGMENTS, how)
    lists = [BARCODES[:1], BARCODES[1:]]
    rows = [
        {"file": file, "shift": "0/+1", "barcodes": write_rows(tmp_path / f"{n}.txt", zip(cells))}
        for n, cells in enumerate(lists)
    ]
    *cuts, coverage = stored(tmp_path, [*rows, {"file": file, "count": "coverage"}])
    for found, cells in zip(cuts, lists, strict=True):
        assert_equal(found, counts(as_reads(f for f in FRAGMENTS if f[3] in cells), (0, 1)))
    assert_equal(coverage, counts(as_reads(FRAGMENTS)[::2]))


def test_barcodes_that_match_nothing_are_refused_and_a_doubtful_shift_is_warned_of(tmp_path):
    file, notes = save(tmp_path / "fragments.tsv", FRAGMENTS), Notes()
    cells = write_rows(tmp_path / "cells.txt", [[BARCODES[0][:-2]]])
    with pytest.raises(InputError, match="suffix such as -1"):
        stored(tmp_path, [{"file": file, "shift": "0/1", "barcodes": cells}])
    stored(tmp_path, [{"file": file}], notes, cut_shift="+4/-4")
    assert "10x's fragments come shifted" in notes.warnings[0]


def test_a_tagalign_file_counts_each_row_as_a_read(tmp_path):
    reads = as_reads(FRAGMENTS)[::3]
    rows = [
        (r.contig, r.start, r.start + len(r.steps()), "N", 1000, "-" if r.flag else "+")
        for r in reads
    ]
    file = save(tmp_path / "t.tagAlign.gz", rows, "gzipped")
    table = [{"file": file, "shift": "0/1"}, {"file": file, "count": "5prime", "strand": "-"}]
    cuts, minus = stored(tmp_path, table)
    assert_equal(cuts, counts(reads, (0, 1)))
    assert_equal(minus, counts([read for read in reads if read.flag], (0, 0)))


@pytest.mark.parametrize(
    "rows",
    [
        [(c, a, b, f"cell_{n % 9}", 1) for n, (c, a, b, *_) in enumerate(FRAGMENTS)],
        [(c, a, b, f"read{n}", 60, "+") for n, (c, a, b, *_) in enumerate(FRAGMENTS)],
        [("chr1", at, at + 5, at % 7 / 2, at % 3) for at in range(0, 500, 5)],
        [("chr1", at, at + 5, ".", at % 7 / 2) for at in range(0, 500, 5)],
    ],
    ids=["fragments", "bamtobed", "unionbedg", "bedops"],
)
def test_rows_that_pile_up_or_abut_with_values_are_not_taken_for_peaks(tmp_path, rows):
    file = save(tmp_path / "t.bed", rows)
    with pytest.raises(InputError, match="as peaks it would give only 0 and 1"):
        stored(tmp_path, [{"file": file}])
    (found,) = stored(tmp_path, [{"file": file, "format": "peaks"}])
    assert_equal(found, filled([(*row[:3], 1) for row in rows]))
