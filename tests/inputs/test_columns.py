"""--columns and --one-based, summits, mirrored strands, and how a reading is recorded."""

import numpy as np
import pytest
from helpers import NO_SPLITS, build, manifest, random_bases, write_fasta, write_rows
from planting import plan

from genobeam import BuildConfig, InputError
from genobeam.errors import Notes
from genobeam.inputs.bed import read_rows
from genobeam.inputs.bed_layout import ColumnOptions
from genobeam.inputs.contigs import Contigs
from genobeam.inputs.text import TextFile

CONTIGS = Contigs(("chr1", "chr2"), np.full(2, 9000))
BED6 = ("chr1", 1000, 1400, "p", 0, "+")
HEADER = ("chrom", "start", "end")


@pytest.fixture
def notes():
    return Notes()


@pytest.fixture
def read(tmp_path, notes):
    def read(rows, columns=(), file="rows.bed", **options):
        path = str(write_rows(tmp_path / file, rows))
        columns = BuildConfig(fasta="g.fa", intervals=path, columns=columns).columns
        return read_rows(TextFile(path), CONTIGS, notes, ColumnOptions(columns, **options))

    return read


@pytest.mark.parametrize(
    "rows, columns, one_based",
    [
        ([("id", "region", "start", "end", "strand"), ("a", "chr2", 10, 20, "-")], "", False),
        (
            [("x", "y", "Left", "Right", "s"), ("a", "chr2", 10, 20, "-")],
            "chrom=y,start=left,end=4,strand=s",
            False,
        ),
        (
            [("u", "v", "w", "x", "y", "z"), ("-", "a", "b", 20, 10, "chr2")],
            "chrom=6,start=5,end=4",
            False,
        ),
        ([("-", "a", "b", 20, 10, "chr2")], {"chrom": 6, "start": 5, "end": 4}, False),
        ([("chr2", 10, 20, "-")], "", False),
        ([("on", "start", "end", "strand"), ("r1", "chr2", 10, 20, "-")], "chrom=on", False),
        ([("strand", "id", "x", "end", "start", "on"), ("-", "a", "b", 20, 10, "chr2")], "", False),
        ([("chr2", 10, 20, "a", -1, "+")], "strand=5", False),
        ([("chr2", 11, 20, "-")], "", True),
        ([(*HEADER, "width", "strand"), ("chr2", 10, 20, 11, "-")], "width=none", False),
        (
            [["##gff-version 3"], ("chr2", "x", "gene", 11, 20, ".", "-", ".", "ID=g")],
            "start=4,end=5,strand=7",
            True,
        ),
        ([("chr2", 10, 20, "a", 0, "-", 0, 0, 0, 2, "1,1", "0,9", 4.5, -1, -1)], "", False),
    ],
)
def test_each_layout_gives_the_same_row(read, rows, columns, one_based):
    found = read(rows, columns, one_based=one_based, stranded=True)
    values = (found.contig, found.start, found.end, found.anchor, found.minus)
    assert [value.tolist() for value in values] == [[1], [10], [20], [15], [True]]


def test_one_column_of_positions_gives_rows_of_one_base(read):
    found = read([("chr", "pos", "score"), ("chr1", 5, 100)], "start=pos,end=pos", one_based=True)
    assert (found.start.tolist(), found.end.tolist()) == ([4], [5])


def test_the_name_and_the_split_are_as_the_user_says(read):
    rows = [("chr1", 1, 5, "train", "test")]

    def text(columns):
        return {role: cells.tolist() for role, cells in read(rows, columns).text.items()}

    assert text("split=none") == {"name": ["train"]}
    assert text("split=5") == text("name=4") == {"name": ["train"], "split": ["test"]}
    assert text("split=5,name=none") == {"split": ["test"]}


@pytest.mark.parametrize(
    "rows, options, words",
    [
        ([BED6], {"columns": "chrm=1"}, "Did you mean chrom"),
        ([BED6], {"columns": "start=2,start=3"}, "start is given twice"),
        ([BED6], {"columns": "end=none"}, "end cannot be none"),
        ([BED6], {"columns": "strand=9"}, "--columns strand=9: .* has 6 columns"),
        ([HEADER, BED6[:3]], {"columns": "name=gene"}, "no column named 'gene'"),
        ([BED6], {"columns": "start=3,end=3"}, "--one-based"),
        ([("chr1", 0, 5)], {"one_based": True}, "--one-based says"),
        ([BED6[:4]], {"stranded": True}, "--columns strand=NUMBER"),
        ([("a", "b", "chr1", 1, 5)], {}, "correct it with --columns"),
        ([(*HEADER, "name", "name"), BED6[:5]], {}, "--columns name=NUMBER"),
        ([(*BED6, 3.5, 2.5, -1, 2)], {}, "--columns summit=10"),
        ([(*BED6, 31, 7, 20, 150), (*BED6, 3, 9, 11, 99)], {}, "--columns summit=10"),
        ([("seqnames", "start", "end"), BED6[:3]], {}, "--one-based .* --no-one-based"),
        ([("chr1", 7, 7), ("chr1", 9, 9)], {}, "--one-based .* --no-one-based"),
        ([(*HEADER, "summit"), (*BED6[:3], 100.5)], {}, "--columns summit=none"),
    ],
)
def test_a_refusal_names_the_flag_that_settles_it(read, rows, options, words):
    with pytest.raises(InputError, match=words):
        read(rows, **options)


@pytest.mark.parametrize(
    "rows, columns, file, centre",
    [
        ([(*BED6, ".", ".", ".", 300)], "", "p.narrowPeak", 1300),
        ([(*BED6, "NA", "NA", "NA", 300)], "", "p.narrowPeak", 1300),
        ([(*BED6, ".", ".", ".", 300)], "", "p.bed", 1300),
        ([(*BED6, 3.5, 2.5, -1, 300)], "", "p.bed", 1300),
        ([(*BED6, 3.5, 2.5, -1, 300, 540, 1.5)], "", "idr.txt", 1300),
        ([(*BED6, 1, 0, 1, 1)], "", "flags.bed", 1200),
        ([(*BED6, 1, 0, 1, 1)], "summit=10", "flags.bed", 1001),
        ([(*BED6, 3.5, 2.5, -1, 300)], "summit=none", "p.narrowPeak", 1200),
        ([(*HEADER, "summit"), (*BED6[:3], "NA")], "", "p.tsv", 1200),
        ([(*HEADER, "abs_summit"), ("chr1", 10, 500, 200)], "", "p.tsv", 200),
        ([("chr1", 10, 500, 200)], "abs_summit=4", "p.tsv", 200),
    ],
)
def test_a_summit_is_found_where_there_is_one(read, notes, rows, columns, file, centre):
    assert (read(rows, columns, file).anchor.tolist(), notes.warnings) == ([centre], {})


@pytest.mark.parametrize(
    "header, row",
    [
        ("Chromosome/scaffold name,Gene start (bp),Gene end (bp)", "chr1,11,20"),
        ("Chromosome/scaffold name,Transcript start (bp),Transcript end (bp)", "chr1,11,20"),
        ("Gene.start..bp.,Gene.end..bp.,Chromosome.scaffold.name", "11,20,chr1"),
        ("ensembl_gene_id,chromosome_name,start_position,end_position", "g,chr1,11,20"),
        ("PeakID (cmd=annotatePeaks.pl),Chr,Start,End,Strand", "p,chr1,11,20,+"),
        ("Geneid,Chr,Start,End,Strand,Length", "g,chr1,11,20,+,4"),
        ("Hugo_Symbol,Chromosome,Start_Position,End_Position", "g,chr1,11,20"),
    ],
)
def test_the_headings_of_tools_that_count_from_one_are_known(job, tmp_path, header, row):
    job |= {"intervals": write_rows(tmp_path / "t.csv", [[header], [row]]), "anchor": "start"}
    assert plan(**job).rows["start"].tolist() == [10 - 50]
    assert plan(**job, one_based=False).rows["start"].tolist() == [11 - 50]


def test_an_annotation_that_is_read_line_by_line_counts_from_one(read):
    found = read([("chr2", "x", "exon", 11, 20, ".", "-", ".", "ID=e")], "start=4,end=5")
    assert (found.start.tolist(), found.end.tolist()) == ([10], [20])


@pytest.mark.parametrize(
    "given, values, names",
    [
        ("heading=4", 4.5, ["4"]),
        ("number=4", 0.5, ["0"]),
        ("0-1", [0.5, 1.5], ["0", "1"]),
        ("4-6", [0.5, 1.5, 2.5], ["0", "1", "2"]),
        ("24", 9.5, ["24"]),
    ],
)
def test_headings_that_are_numbers_are_told_from_positions(job, tmp_path, given, values, names):
    rows = [(*HEADER, 0, 1, 2, 3, 4, 24), (*BED6[:3], 0.5, 1.5, 2.5, 3.5, 4.5, 9.5)]
    job["intervals"] = write_rows(tmp_path / "clusters.tsv", rows)
    made = plan(**job, label_column=given)
    assert (made.rows["label"].tolist(), made.manifest.label_names) == ([values], names)
    with pytest.raises(InputError, match=r"--label-column heading=4 .* --label-column number=4"):
        plan(**job, label_column=4)


@pytest.mark.parametrize(
    "cell, name",
    [
        ('"a\n"', "a"),
        ('"a\n\n#1, b, c\nd"', "a #1, b, c d"),
        ('"' + "a\n" * 50 + 'b"', "a " * 50 + "b"),
    ],
)
def test_quoted_cells_may_span_lines_in_the_header_and_in_any_column(read, cell, name):
    text = f'name,"a\nnote",chrom,start,end\n{cell},x,chr1,1,5\nz,x,chr2,6,9'
    found = read([[text]])
    assert (found.text["name"].tolist(), found.start.tolist()) == ([name, "z"], [1, 6])
    assert found.line.tolist() == [3, 4 + cell.count("\n")]


@pytest.mark.parametrize("length", [8, 9])
@pytest.mark.parametrize("size", [1, 2, 3, 4])
def test_rows_cover_the_same_indexes_on_both_strands(job, tmp_path, size, length):
    rows = [("chr1", 100, 100 + size, "p", 0, sign) for sign in "+-"]
    job |= {"intervals": write_rows(tmp_path / "r.bed", rows), "length": length, "stranded": True}

    def indexes(**options):
        made = plan(**job, **options).rows
        starts = dict(zip(made["strand"].tolist(), made["start"].tolist(), strict=True))
        plus, minus = (range(starts[sign], starts[sign] + length) for sign in "+-")
        strands = (plus, minus[::-1])
        return [[n for n, at in enumerate(bases) if 100 <= at < 100 + size] for bases in strands]

    plus, minus = indexes()
    assert [plus, plus] == [plus, minus] == indexes(mirror_strands=True)
    assert indexes(mirror_strands=False) == [plus, [length - 1 - n for n in plus[::-1]]]


def test_a_summit_on_the_minus_strand_is_at_the_middle_index(job, tmp_path):
    peaks = write_rows(tmp_path / "p.bed", [(*BED6[:5], "-", 3.5, 2.5, -1, 100)])
    (end,) = plan(**job, intervals=peaks, stranded=True).rows["end"]
    assert end - 1 - 1100 == 50


@pytest.mark.parametrize(
    "names, words",
    [
        (["NC_7"], "shares no contig.*--aliases"),
        (["I", "II", "chrM"], "shares only chrM.*--aliases"),
        ([], "has no rows"),
    ],
)
def test_regions_that_would_do_little_or_nothing_are_refused(job, tmp_path, names, words):
    write_fasta(job["fasta"], {"chr1": random_bases(2000), "chrM": random_bases(200, 1)})
    gaps = write_rows(tmp_path / "gaps.bed", [(name, 1, 5) for name in names])
    with pytest.raises(InputError, match=words):
        build(**job, gaps=gaps)


def test_regions_of_a_whole_genome_serve_for_a_part_of_it(job, tmp_path):
    gaps = write_rows(tmp_path / "gaps.bed", [(f"chr{n}", 0, 1000) for n in range(1, 9)])
    assert plan(**job, gaps=gaps).manifest.splits == {"train": 10}
    write_rows(gaps, [("chr7", 0, 1000)])
    aliases = write_rows(tmp_path / "aliases", [("chr1", "NC_1"), ("chr7", "NC_7")])
    assert plan(**job, gaps=gaps, aliases=aliases).manifest.splits == {"train": 20}


@pytest.fixture
def job(tmp_path):
    fasta = write_fasta(tmp_path / "g.fa", {"chr1": random_bases(2000)})
    return {"fasta": fasta, "length": 100, "out": tmp_path / "out", **NO_SPLITS}


def test_the_plan_says_how_it_read_a_table(cli, job, tmp_path):
    path = write_rows(tmp_path / "r.tsv", [("a", "chr1", 11, 20, 1, 0, 1)])
    flags = ["plan", "--fasta", job["fasta"], "--intervals", path, "--length", 8, "--one-based"]
    flags += ["--columns", "chrom=2,start=3", "--columns", "end=4,name=1", "--label-column", "5-7"]
    flags += ["--valid", 0, "--test", 0]
    assert "columns: chrom=2,start=3,end=4,name=1" in cli(*flags).out
    reading = cli(*flags, "--json").json["readings"][str(path)]
    assert (reading["starts"], reading["label columns"]) == ("from 1", "5-7")


def test_a_suffix_that_moves_the_windows_is_in_the_fingerprint(job, tmp_path):
    rows = [(*BED6, 1, 1, 1, 0)]
    as_bed, as_peaks = (write_rows(tmp_path / name, rows) for name in ("p.bed", "p.narrowPeak"))
    build(**job, intervals=as_bed)
    assert manifest(job["out"])["readings"][str(as_bed)]["centre"] == "the midpoint"
    build(**job, intervals=as_bed)
    with pytest.raises(InputError, match="the kind of --intervals is now narrowPeak"):
        build(**job, intervals=as_peaks)
