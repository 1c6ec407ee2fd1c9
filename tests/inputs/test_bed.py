import codecs
import gzip
import sys

import numpy as np
import pandas as pd
import pytest
from helpers import build, one_hot, random_bases, raw_records, write_fasta
from planting import plan

from genobeam import limits, storage
from genobeam.errors import InputError, Notes
from genobeam.inputs import text
from genobeam.inputs.bed import read_rows, read_spans
from genobeam.inputs.bed_layout import ColumnOptions
from genobeam.inputs.contigs import Contigs
from genobeam.inputs.labels import read_labels
from genobeam.inputs.text import TextFile
from genobeam.windows.placing import from_rows

NAMES = ["chrom", "start", "end", "name", "score", "strand"]
ROWS = [
    ["chr1", 100000, 100200, "a", 5, "+"],
    ["chr2", 0, 51, "b", 0, "-"],
    ["chr1", 1234, 200000, "c", 12, "+"],
]
FRAME = pd.DataFrame(ROWS, columns=NAMES)


def lines(delimiter="\t", rows=ROWS):
    return "".join(delimiter.join(map(str, row)) + "\n" for row in rows)


def as_r_writes(delimiter, header, rows=ROWS):
    """With quoted text and row names."""
    quoted = [[f'"{c}"' if isinstance(c, str) else c for c in row] for row in rows]
    numbered = [[f'"{n}"', *row] for n, row in enumerate(quoted, 1)]
    return lines(delimiter, [[f'"{name}"' for name in header], *numbered])


CLEAN, HEADER = lines(), lines(rows=[NAMES])
BARE = {"sep": "\t", "index": False, "header": False}
V = [f"V{n}" for n in range(1, 7)]
FORMS = {
    "clean": CLEAN,
    "UCSC lines": 'browser position chr1:1-9\ntrack name="my peaks" useScore=1\n# note\n' + CLEAN,
    "title": "Peaks in liver, 2024\n\n" + CLEAN,
    "title and header": "Table 1 2024 05\n\n" + HEADER + CLEAN,
    "commented header": "#" + HEADER + CLEAN,
    "header in capitals": HEADER.upper() + CLEAN,
    "header with spaces": lines(" ", [NAMES]) + CLEAN,
    "header repeated": HEADER + CLEAN.replace("chr2", HEADER + "chr2"),
    "blank rows": "\n" + CLEAN.replace("\n", "\n\t\t\n \n"),
    "CRLF": CLEAN.replace("\n", "\r\n"),
    "no last newline": CLEAN[:-1],
    "byte-order mark": codecs.BOM_UTF8 + CLEAN.encode(),
    "gzip": gzip.compress(CLEAN.encode()),
    "UTF-16": (HEADER + CLEAN).replace("\n", "\r\n").encode("utf-16"),
    "UTF-16 with no mark": CLEAN.encode("utf-16-le"),
    "spaces": lines(" "),
    "aligned": lines("   "),
    "spaces under a comment": "# columns: chrom start end name score strand\n" + lines(" "),
    "first row typed with spaces": CLEAN.replace("\t", " ", 5),
    "commas": lines(", "),
    "semicolons": "sep=;\n" + lines(";", [NAMES, *ROWS]),
    "quoted": lines(",", [[f'"{cell}"' for cell in row] for row in ROWS]),
    "trailing empty cells": CLEAN.replace("\n", "\t\t\n"),
    "R's exponents": CLEAN.replace("100000", "1e+05").replace("200000", "2e+05"),
    "pandas's floats": FRAME.astype({"start": float, "end": float}).to_csv(index=False),
    "thousands marks": CLEAN.replace("100200", "100,200"),
    "code fence": "```\n" + CLEAN + "```\n",
    "BED12": CLEAN.replace("\n", "\t0\t0\t255,0,0\t2\t10,20,\t0,30,\n"),
    "other spelling of contigs": CLEAN.replace("chr", ""),
}
WITH_LABEL_COLUMN = {
    "write.table": (as_r_writes(" ", NAMES), "score"),
    "write.table, unnamed": (as_r_writes("\t", V), "V5"),
    "write.csv": (as_r_writes(",", ["", *NAMES]), "score"),
    "write.csv, unnamed": (as_r_writes(",", ["", *V]), "V5"),
    "write.csv, contigs like row names": (as_r_writes(",", ["", *V]).replace("chr", ""), "V5"),
    "to_csv": (FRAME.to_csv(), "score"),
    "to_csv, no header": (FRAME.to_csv(header=False), "6"),
    "to_csv, unnamed": (pd.DataFrame(ROWS).to_csv(), "6"),
    "to_csv, unnamed, no index": (pd.DataFrame(ROWS).to_csv(index=False, sep="\t"), "5"),
    "columns reversed": (FRAME[NAMES[::-1]].to_csv(index=False), "score"),
    "GRanges": (
        as_r_writes(
            ",",
            ["", "seqnames", "start", "end", "width", "strand", "name", "score"],
            [[c, a + 1, b, b - a, s, n, v] for c, a, b, n, v, s in ROWS],
        ),
        "score",
    ),
    "UCSC table browser": (
        "#bin\tchrom\tchromStart\tchromEnd\tname\tscore\tstrand\n"
        + lines(rows=[[585, *row] for row in ROWS]),
        "score",
    ),
    "UCSC, selected fields": (
        "#name\thg38.t.chrom\thg38.t.strand\thg38.t.txStart\thg38.t.txEnd\tscore\n"
        + FRAME[["name", "chrom", "strand", "start", "end", "score"]].to_csv(**BARE),
        "score",
    ),
    "numbered strands": (FRAME.assign(strand=[1, -1, 1]).to_csv(index=False), "score"),
}
BAD_ROWS = {
    "chr9\t1\t5\tx\t1\t+": "the FASTA has no contig 'chr9'",
    "chr1\t9\t5\tx\t1\t+": "the end, 5, is before the start, 9",
    "chr1\t300000\t300009\tx\t1\t+": "another assembly",
    "chr1\t1\t5\tx\t\t+": "the label in column 5 is empty",
    "chr1\t1\t5\tx\tNA\t+": "the label in column 5 is empty",
    "chr1\t1.5\t5\tx\t1\t+": "'1.5' is not a whole number",
    "chr1\t1.000\t5000\tx\t1\t+": "decimal mark or a thousands mark",
    "chr1\t1.23E+05\t124000\tx\t1\t+": "'1.23E+05' may have lost digits",
    "chr1\t1\t5\tx\t1\tup": "the strand 'up'",
    "chrUn\tNA\tNA\tx\t1\t+": "'NA' is not a number",
    "chrUn\t5\t\tx\t1\t+": "the end '' is not a number",
    "#N/A\t1\t5\tx\t1\t+": "no contig '#N/A'",
    "chr1:100-200": "is not a contig, a start and an end",
    "chr1,1,5,x,1,+": "is not a contig, a start and an end",
    "chr1": "is not a contig, a start and an end",
}
OTHER_FORMATS = {
    "##fileformat=VCFv4.2\n#CHROM\tPOS\tID\tREF\tALT\nchr1\t5\t77\tA\tC\n": "--variants",
    "chr1\t5\trs7\tA\tC\t.\t.\t.\n": "--variants",
    "@HD\tVN:1.6\nchr1\t11\t20\t+\tx\n": "interval list",
    "fixedStep chrom=chr1 start=1 step=1\n5\n": "wiggle",
    ">chr1\nACGT\n": "FASTA",
    "<!DOCTYPE html>\n": "HTML",
    "PK\x03\x04": "Excel",
    "chr\tpos\tscore\nchr1\t5\t100\n": "Name them chrom, start and end",
    "chr,start,length\nchr1,5,100\n": "Name them chrom, start and end",
    "": "no rows",
    HEADER: "no rows",
}


@pytest.fixture
def notes():
    return Notes()


@pytest.fixture
def read(tmp_path, notes):
    def read(content, labels=(), names=("chr1", "chr2"), **options):
        path = tmp_path / "rows.bed"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        contigs = Contigs(names, np.full(len(names), 250_000))
        return read_rows(
            TextFile(str(path), notes=notes),
            contigs,
            notes,
            ColumnOptions(label_column=labels, **options),
        )

    return read


def as_written(rows):
    columns = (rows.contig, rows.start, rows.end, rows.text["name"], rows.minus)
    return [
        [f"chr{contig + 1}", start, end, name, label, "+-"[minus]]
        for contig, start, end, name, minus, label in zip(
            *(column.tolist() for column in columns), read_labels(rows, Notes()).values, strict=True
        )
    ]


def windows_of(rows):
    return from_rows(rows, Contigs(("chr1", "chr2"), np.full(2, 250_000)), 10)


@pytest.mark.parametrize("form", FORMS)
def test_every_form_of_a_bed_gives_the_same_rows(form, read, notes):
    assert as_written(read(FORMS[form], ["5"], stranded=True)) == ROWS
    assert not notes.warnings


@pytest.mark.parametrize("has_arrow", [True, False])
@pytest.mark.parametrize("form", ["clean", "aligned", "commas", "quoted", "trailing empty cells"])
def test_a_long_table_gives_the_same_rows_with_arrow_and_without(
    form, has_arrow, read, monkeypatch
):
    if not has_arrow:
        monkeypatch.setitem(sys.modules, "pyarrow", None)
    rows = read(FORMS[form] * 2000 + "# a note\n" + FORMS[form] * 2000, ["5"], stranded=True)
    assert as_written(rows) == ROWS * 4000
    assert rows.line.tolist() == [*range(1, 6001), *range(6002, 12_002)]


def test_a_plan_opens_its_rows_once_to_hash_them_and_once_to_read_them(tmp_path, monkeypatch):
    fasta = write_fasta(tmp_path / "g.fa", {"chr1": random_bases(100)})
    (rows := tmp_path / "r.bed").write_text("chr1\t10\t20\ttrain\n")
    opened, open_read = [], storage.open_read
    monkeypatch.setattr(storage, "open_read", lambda path: opened.append(path) or open_read(path))
    plan(fasta=fasta, intervals=rows, length=8)
    assert opened.count(str(rows)) == 2


@pytest.mark.parametrize("form", WITH_LABEL_COLUMN)
def test_exports_of_other_tools_give_the_same_rows(form, read):
    content, label = WITH_LABEL_COLUMN[form]
    assert as_written(read(content, [label], stranded=True)) == ROWS


@pytest.mark.parametrize("row", BAD_ROWS)
@pytest.mark.parametrize("line", [1, 4], ids=["first", "last"])
def test_a_bad_row_is_refused_or_listed_and_never_taken_for_a_title(row, line, read):
    content = f"{row}\n{CLEAN}" if line == 1 else f"{CLEAN}{row}\n"
    with pytest.raises(InputError, match=f"rows.bed: 1 of 4 rows.*\n  line {line}: ") as refusal:
        read(content, ["5"], stranded=True)
    assert BAD_ROWS[row] in str(refusal.value)
    assert "--skip-bad-rows" in str(refusal.value)
    rows = read(content, ["5"], stranded=True, skip_bad_rows=True)
    assert (as_written(rows), [bad.line for bad in rows.bad]) == (ROWS, [line])


def test_a_refusal_gives_the_count_and_the_true_lines_of_the_first_few(read):
    content = "track name=x\r\nMy peaks\r\n\r\n" + HEADER + CLEAN + "# c\n" + "chr9\t1\t2\n" * 7
    with pytest.raises(InputError) as refusal:
        read(gzip.compress(content.encode("utf-16")))
    first, *rest = str(refusal.value).splitlines()
    assert first.endswith("7 of 10 rows cannot be used.")
    assert rest[:6] == [
        *(f"  line {n}: the FASTA has no contig 'chr9'" for n in range(9, 14)),
        "  and 2 more",
    ]


@pytest.mark.parametrize("content", OTHER_FORMATS)
def test_another_format_is_refused_by_name(content, read):
    with pytest.raises(InputError, match=OTHER_FORMATS[content]):
        read(content, skip_bad_rows=True)


def test_an_annotation_is_no_mask(tmp_path):
    (path := tmp_path / "gaps").write_text("chr1\tHAVANA\tgene\t11\t20\t.\t+\t.\tID=g\n")
    with pytest.raises(InputError, match=r"line 1: .*GFF or GTF"):
        read_spans(str(path), Contigs(("chr1",), np.array([99])), Notes(), skip_bad=True)


@pytest.mark.parametrize(
    "content, phrase",
    [
        ("track type=bedGraph\nchr1\t0\t5\t0.5\n", "is a bedGraph"),
        ("chr1\t0\t5\nchr1\t10\t9000000\n", "line 2: the row's centre is outside"),
        ("My peaks\n" + CLEAN, "line 1: skipped 'My peaks' as a title"),
        ("a\tb\tc\nchr1\t1\t5\n", "for a header"),
        (CLEAN + "#chr1\t1\t5\n", "1 row commented out"),
        ("id\tChr\tStart\tEnd\np\tchr1\t1\t5\n", "counting from 0"),
    ],
)
def test_what_is_doubtful_is_said(content, phrase, read, notes):
    read(content)
    (said,) = [*notes.notices, *notes.warnings]
    assert phrase in said


@pytest.mark.parametrize(
    "content, phrase",
    [
        ('chr1,1,5,"a,1\nchr1,6,9,b",2\n', "line 1: a quote"),
        ('id,x,chrom,start,end\n"a,x,chr1,1,5\nb,x,chr1,6,9\nc",x,chr1,6,9\n', "line 2: a quote"),
        ("chr1,1,5,a,1\nchr1,6,9,b,2\nchr1,6,9,c,7,3\n", "line 3: more than 5 columns"),
        ("chr1 1 5 a 1 8\nchr1 6 9 b 2 8\nchr1 6 9 3 8\n", "line 3: fewer than 6 columns"),
    ],
)
def test_cells_that_may_have_slipped_are_refused(content, phrase, read):
    with pytest.raises(InputError, match=phrase):
        read(content, ["5"])


def test_a_table_that_is_longer_than_what_is_read_ahead_loses_no_row(read, monkeypatch):
    monkeypatch.setattr(text, "BLOCK", 7)
    assert as_written(read(CLEAN * 300, ["5"], stranded=True)) == ROWS * 300
    monkeypatch.setattr(limits, "LINES", 899)
    with pytest.raises(InputError, match="limit of 899 lines"):
        read(CLEAN * 300)


def test_only_rows_count_against_the_limit(read, monkeypatch):
    monkeypatch.setattr(limits, "WINDOWS", 3)
    content = f"track name=x\nMy peaks\n{HEADER}{CLEAN}\n# the end\n"
    assert len(read(content).line) == 3
    with pytest.raises(InputError, match="limit of 3 windows"):
        read(content + "chr1\t1\t5\n")


def test_a_quoted_cell_may_hold_delimiters_quotes_and_line_breaks(read):
    rows = read('chr1,1,5,"a, ""b""\nc"\nchr1,6,9,d\n')
    assert (rows.text["name"].tolist(), rows.line.tolist()) == (['a, "b" c', "d"], [1, 3])


def test_narrowpeak_and_the_macs_table_are_centred_on_summits(read):
    peaks = "chr1\t100\t200\tp\t9\t.\t3.5\t-1\t-1\t{}\n"
    assert read(peaks.format(7) + peaks.format(-1)).anchor.tolist() == [107, 150]
    table = read(
        "# This file is generated by MACS version 2\n# d = 200\n\n"
        "chr\tstart\tend\tlength\tabs_summit\tpileup\t-log10(pvalue)\tfold_enrichment\t"
        "-log10(qvalue)\tname\nchr1\t101\t200\t100\t108\t9\t5.5\t3.5\t2.5\tp\n"
    )
    assert [c.tolist() for c in (table.start, table.end, table.anchor)] == [[100], [200], [107]]
    assert table.text["name"].tolist() == ["p"]


def test_one_bad_row_does_not_hide_that_a_granges_counts_from_one(read):
    content = "seqnames,start,end,width\nchr1,11,20,10\nchr1,NA,NA,NA\n"
    assert read(content, skip_bad_rows=True).start.tolist() == [10]


def test_the_strand_is_never_a_label(read):
    with pytest.raises(InputError, match="column 6 is the strand"):
        read(CLEAN, ["6"])
    assert read_labels(read(CLEAN), Notes()) is None


@pytest.mark.parametrize("header", ["", "CHR\tStart\tEND\tSplit\n", "chr\tstart\tend\tset\n"])
def test_split_names_may_be_spelled_in_several_ways(header, read):
    cells = ["TRAIN", "val", "Validation", "valid", "Test"]
    windows = windows_of(read(header + lines(rows=[["chr1", 1, 5, cell] for cell in cells])))
    assert windows.split_names == ("train", "valid", "test")
    assert (windows.split.tolist(), windows.features) == ([0, 1, 1, 1, 2], {})


def test_a_misspelled_split_is_refused(read):
    with pytest.raises(InputError, match="line 3: 'tset' is not a split"):
        windows_of(read("chr1\t1\t5\ttrain\n" * 2 + "chr1\t1\t5\ttset\n"))


def test_a_column_of_fold_changes_gives_no_splits(read):
    assert windows_of(read("chr,start,end,name,fold\nchr1,1,5,a,2.5\n")).split_names == ()


def test_an_exact_contig_name_wins_and_an_ambiguous_one_is_refused(read, notes):
    rows = read("1\t1\t5\nchr1\t1\t5\nchrM\t1\t5\n", names=("chr1", "1", "MT"))
    assert rows.contig.tolist() == [1, 0, 2]
    assert "read chrM as MT" in notes.notices[0]
    with pytest.raises(InputError, match="no contig 'CHR1'"):
        read("CHR1\t1\t5\n", names=("chr1", "1"))


def test_every_row_becomes_a_record_or_a_line_of_dropped_tsv(tmp_path):
    bases = random_bases(100)
    fasta = write_fasta(tmp_path / "g.fa", {"chr1": bases, "chr2": bases})
    rows = ["chrZ;NA;NA;x;1", "1;10;20;a;0,5", "chr1;0;2;edge;1", "chr2;40;50;other;1"]
    rows += ["chr1;60;50;back;1", "chr1;70;80;blank;", "chr1;1e+01;20.0;a;0,5"]
    (tmp_path / "rows.csv").write_text("My rows\n" + "\n".join(rows), encoding="utf-16")
    build(
        fasta=fasta,
        intervals=tmp_path / "rows.csv",
        out=tmp_path / "out",
        length=8,
        label_column=5,
        edge="drop",
        exclude_contigs="chr2",
        skip_bad_rows=True,
        valid=0,
        test=0,
    )
    found = [(r["name"], r["label"], r["sequence"]) for r in raw_records(tmp_path / "out")]
    assert found == [(b"a", 0.5, one_hot(bases[11:19]).astype("uint8").tobytes())] * 2
    dropped = pd.read_csv(tmp_path / "out" / "dropped.tsv", sep="\t")
    assert dict(zip(dropped.line, dropped.reason, strict=True)) == {
        2: "bad start",
        4: "leaves its contig",
        5: "contig not chosen",
        6: "end before start",
        7: "empty label",
    }


def test_repeated_rows_are_kept_with_a_warning(tmp_path, cli):
    fasta = write_fasta(tmp_path / "g.fa", {"chr1": random_bases(100)})
    (tmp_path / "r.bed").write_text("chr1\t10\t20\ttrain\n" * 2)
    result = cli(
        "plan", "--fasta", fasta, "--intervals", tmp_path / "r.bed", "--length", 8, "--json"
    )
    assert result.json["splits"] == {"train": 2}
    assert "line 2: chr1:10-20 repeats another row" in result.err
