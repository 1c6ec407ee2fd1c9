"""bedGraph, bigBed, fragments and tagAlign files as tracks."""

import gzip
import random

import numpy as np
import pybigtools
import pytest
from helpers import write_rows
from numpy.testing import assert_equal
from tracks.made_reads import BARCODES, LENGTHS, Read, counts, stored
from tracks.per_base import flags, inputs

from genobeam.errors import InputError, Notes
from genobeam.tracks.formats import row_store, text_rows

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
        (("chr2\0", 255, 256, 1), f"line {len(VALUES) + 1}: this is binary data"),
        (("chr2", 300, 310, 1), "another assembly"),
    ],
)
def test_a_faulty_bedgraph_is_refused(tmp_path, row, words):
    with pytest.raises(InputError, match=words):
        stored(tmp_path, [{"file": save(tmp_path / "t.bg", [*VALUES, row])}])


def test_rows_on_a_contig_that_the_fasta_lacks_get_a_notice(tmp_path):
    file, notes = save(tmp_path / "t.bg", [*VALUES, ("chrEBV", 1, 9, 2)]), Notes()
    assert_equal(stored(tmp_path, [{"file": file}], notes), [filled(VALUES)])
    assert "ignored the rows on 'chrEBV'" in " ".join(notes.notices)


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


@pytest.mark.parametrize("many_cells", [False, True])
@pytest.mark.parametrize("line", [BARCODES[0][:-2], f"{BARCODES[0]},B cell"])
def test_barcodes_that_match_nothing_are_refused(tmp_path, monkeypatch, line, many_cells):
    if many_cells:
        monkeypatch.setattr(row_store, "_MOST_DISTINCT", 1)
    file, cells = save(tmp_path / "fragments.tsv", FRAGMENTS), tmp_path / "cells.txt"
    cells.write_text(line)
    with pytest.raises(InputError, match=r"one column.*suffix such as -1"):
        stored(tmp_path, [{"file": file, "shift": "0/1", "barcodes": cells}])


@pytest.mark.parametrize("form", ["{}\t{}\t{}\t{}\t1\n", '{},{},{},"{}",1\n'])
@pytest.mark.parametrize("listed", ["{}\n", '"x"\n"{}"\n'])
def test_a_barcode_may_have_commas(tmp_path, form, listed):
    rows = [(*row[:3], f"A1,B{at % 3},C7") for at, row in enumerate(FRAGMENTS)]
    file, cells = tmp_path / "fragments.tsv", tmp_path / "cells.txt"
    file.write_text("".join(form.format(*row) for row in rows))
    cells.write_text(listed.format("A1,B0,C7"))
    found = stored(tmp_path, [{"file": file, "count": "5prime", "barcodes": cells}])
    assert_equal(found, [counts(as_reads(rows[::3]), (0, 0))])


@pytest.mark.parametrize("shift", ["+4/-4", "+4/-5"])
def test_the_fragments_of_cells_are_not_shifted_twice(tmp_path, shift):
    file = save(tmp_path / "fragments.tsv", FRAGMENTS)
    for row in ({}, {"format": "fragments"}):
        with pytest.raises(InputError, match=r"shifted twice.*unshifted-fragments"):
            stored(tmp_path, [{"file": file} | row], cut_shift=shift)
    found = stored(tmp_path, [{"file": file, "format": "unshifted-fragments"}], cut_shift=shift)
    assert_equal(found, [counts(as_reads(FRAGMENTS), (4, int(shift[-2:])))])


@pytest.mark.parametrize("name", ["cells_fragments.tsv", "pairs.bed"])
def test_rows_with_strands_must_say_whether_they_are_reads_or_fragments(tmp_path, name):
    rows = [
        (*row[:3], "N" if "pairs" in name else row[3], 30, "+-"[at % 2])
        for at, row in enumerate(FRAGMENTS)
    ]
    row = {"file": save(tmp_path / name, rows), "count": "5prime"}
    for vague in ("", "bed"):
        with pytest.raises(InputError, match="Write tagalign for reads, or fragments"):
            stored(tmp_path, [row | {"format": vague}])
    table = [row | {"format": "tagalign"}, row | {"format": "fragments"}]
    single, both, coverage = stored(tmp_path, [*table, row | {"count": "coverage"}])
    reads = as_reads(rows)
    assert_equal(single, counts(reads[0::4] + reads[3::4], (0, 0)))
    assert_equal(both, counts(reads, (0, 0)))
    assert_equal(coverage, counts(reads[::2]))


def test_cell_ranger_says_that_its_rows_with_strands_are_fragments(tmp_path):
    rows = [["# pipeline_name=cellranger-atac"], *((*row, "-") for row in FRAGMENTS)]
    found = stored(tmp_path, [{"file": save(tmp_path / "fragments.tsv", rows), "shift": "0/1"}])
    assert_equal(found, [counts(as_reads(FRAGMENTS), (0, 1))])


@pytest.mark.parametrize("how", ["plain", "with comments"])
def test_a_fragment_may_start_before_its_contig(tmp_path, how):
    rows = [("chr1", 9, 30, BARCODES[0], 1), *(("chr2", at, 25, BARCODES[0], 1) for at in (-7, -2))]
    file = save(tmp_path / "fragments.tsv", rows, how)
    found = stored(tmp_path, [{"file": file, "shift": "3/0"}, {"file": file, "count": "coverage"}])
    assert_equal(found, [counts(as_reads(rows), (3, 0)), counts(as_reads(rows)[::2])])


def test_a_pile_up_may_run_on_past_the_end_of_a_contig(tmp_path):
    rows = [("chr1", 4, 9, 3), ("chr2", 240, 260, 2), ("chr2", 260, 290, 1), ("chr2", 290, 300, 4)]
    assert_equal(stored(tmp_path, [{"file": save(tmp_path / "t.bdg", rows)}]), [filled(rows)])
    rows += [("chr2", 300, 2000, 0), ("chr2", 2000, 2010, 1)]
    with pytest.raises(InputError, match="another assembly"):
        stored(tmp_path, [{"file": save(tmp_path / "t.bdg", rows)}])


@pytest.mark.parametrize("name", ["t.bdg", "t.narrowPeak"])
def test_leaving_contigs_out_does_not_let_in_the_text_of_another_assembly(tmp_path, cli, name):
    file = save(tmp_path / name, [("a", 3, 9, 1), ("b", 600, 610, 1), ("c", 700, 710, 1)])
    options = inputs(tmp_path, dict.fromkeys("abc", 512), [{"file": file, "sum_stat": "sum"}])
    result = cli("plan", *flags(options), "--length", 128, "--exclude-contigs", "b,c")
    assert (result.status, "is for another assembly" in result.err) == (2, True)


PLUS, MINUS = ['track name="plus"'], ['track name="minus"']
SITES = [("chr1", 3 * at, 3 * at + 1, ".", 0, "+-"[at % 2]) for at in range(60)]


@pytest.mark.parametrize(
    ("name", "rows", "words"),
    [
        ("t.bg", [PLUS, ("chr1", 1, 2, 5), MINUS, ("chr2", 3, 4, -5)], "several tracks"),
        ("t.bg", [("chr1", 1, 2, 5), MINUS, ("chr1", 3, 4, -5)], "several tracks"),
        ("t.bg", [PLUS, ("chr1", 1, 2, 5), PLUS, ("chr1", 3, 4, -5)], "several tracks"),
        ("t.bed", [PLUS, ("chr1", 1, 2), MINUS, ("chr1", 3, 4)], "several tracks"),
        ("t.bg", [("chr1", 1, 2, 5, 0), ("chr1", 3, 4, 1, 7)], "in column 5"),
        ("t.bg", [("chr1", 1, 2, 5, ".", "+"), ("chr1", 3, 4, 1, ".", "-")], "in column 6"),
        ("t.bg", [("chr1", 5, 6, 2), ("chr1", 7, 7, 1)], "line 2: .* subtract 1 from every start"),
        ("t.bg", [("chr1", at + 1, at + 20, at) for at in (0, 20, 40)], "seems to count from 1"),
        ("t.bed", [("chr1", 2, 4), ("chr1", 7, 7)], "line 2: .* subtract 1 from every start"),
        ("t.bed", [row[:3] for row in FRAGMENTS], "looks like reads"),
        ("ctss.bed", [(*site[:4], at, site[5]) for at, site in enumerate(SITES)], "like counts"),
        ("cpg.bed", [(*site, 0, 0, 0, 9, at) for at, site in enumerate(SITES)], "methylation"),
    ],
)
def test_a_file_that_would_be_misread_is_refused(tmp_path, name, rows, words):
    with pytest.raises(InputError, match=words):
        stored(tmp_path, [{"file": save(tmp_path / name, rows)}])


def test_the_contigs_of_one_track_may_each_have_its_track_line(tmp_path):
    rows = [("chr1", 1, 2, 5), ("chr2", 3, 4, 1)]
    file = save(tmp_path / "t.bg", [PLUS, rows[0], PLUS, rows[1]])
    assert_equal(stored(tmp_path, [{"file": file}]), [filled(rows)])


@pytest.mark.parametrize(
    ("cells", "words"),
    [
        ({"count": "coverage"}, "count 'coverage' would have no effect.*tagalign"),
        ({"shift": "4/-4"}, "shift '4/-4' would have no effect"),
        ({"exclude_flags": "4"}, "exclude_flags '4' would have no effect"),
        ({"barcodes": "cells.txt"}, "barcodes 'cells.txt' would have no effect"),
        ({"strand": "-"}, "strand '-' would have no effect"),
        ({"format": "tagalgn"}, "'tagalgn' .* is not one of .* Did you mean tagalign"),
    ],
)
def test_a_cell_that_would_have_no_effect_on_peaks_is_refused(tmp_path, cells, words):
    file = save(tmp_path / "t.bed", [("chr1", at, at + 50, ".", ".", "+") for at in (5, 9)])
    with pytest.raises(InputError, match=words):
        stored(tmp_path, [{"file": file} | cells])


def test_cells_that_only_describe_a_track_of_values_are_let_be(tmp_path):
    row = {"file": save(tmp_path / "t.bg", VALUES), "count": 31_000, "library": "L7", "shift": "NA"}
    assert_equal(stored(tmp_path, [row]), [filled(VALUES)])


@pytest.mark.parametrize("first", ["", "chr1\t1\t2\t3\n"])
def test_endless_comments_are_refused(tmp_path, first):
    (file := tmp_path / "t.bg").write_text(first + "#\n" * 1_100_000)
    with pytest.raises(InputError, match="over the limit of 1,000,000 comments"):
        stored(tmp_path, [{"file": file}])


def test_an_endless_list_of_barcodes_is_refused(tmp_path):
    (cells := tmp_path / "cells.txt.gz").write_bytes(gzip.compress(b"A\n" * 1_000_000) * 11)
    row = {"file": save(tmp_path / "fragments.tsv", FRAGMENTS), "shift": "0/1", "barcodes": cells}
    with pytest.raises(InputError, match="over the limit of 10,000,000 barcodes"):
        stored(tmp_path, [row])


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
