"""Windows on genes, --anchor, and --label-table."""

import gzip

import numpy as np
import pytest
from annotations import FORMS, gencode_gtf
from helpers import NO_SPLITS, build, one_hot, opposite, random_bases, write_fasta, write_rows
from planting import plan, table
from report.pages import Page

import genobeam
from genobeam import InputError

GENOME = {"chr1": random_bases(2500, 1), "chr2": random_bases(1500, 2)}


@pytest.fixture
def job(tmp_path):
    (tmp_path / "genes.gtf.gz").write_bytes(gzip.compress(gencode_gtf().encode()))
    fasta = write_fasta(tmp_path / "g.fa", GENOME)
    return {"fasta": fasta, "intervals": tmp_path / "genes.gtf.gz", "length": 10, **NO_SPLITS}


def by_name(made, feature):
    return dict(zip(made.rows["name"].tolist(), made.rows[feature].tolist(), strict=True))


@pytest.mark.parametrize("form", FORMS)
def test_every_form_of_annotation_gives_the_same_start_sites(job, form):
    job["intervals"].write_text(form())
    starts = plan(**job, anchor="tss").rows["start"]
    assert sorted(starts + 5) == [300, 1299, 1999]


def test_transcripts_are_filtered_and_named_by_their_ids(job):
    made = plan(**job, level="transcript", where="gene_type=protein_coding", anchor="tes")
    assert by_name(made, "start") == {"T1.1": 699 - 5, "T2.3": 899 - 5, "T4.2": 999 - 5}


@pytest.mark.parametrize(
    ("anchor", "plus", "minus"),
    [
        ("centre", 120, 120),
        ("summit", 107, 107),
        ("start", 100, 140),
        ("tss", 100, 140),
        ("end", 140, 100),
        ("tes", 140, 100),
    ],
)
@pytest.mark.parametrize("stranded", [False, True])
def test_an_anchor_lands_in_the_middle_on_both_strands(
    job, tmp_path, anchor, plus, minus, stranded
):
    rows = [("chr1", 100, 141, strand, 0, strand, 1.5, 2.5, 3.5, 7) for strand in "+-"]
    job["intervals"] = write_rows(tmp_path / "p.narrowPeak", rows)
    made = plan(**job, anchor=anchor, stranded=stranded)
    assert by_name(made, "start") == {"+": plus - 5, "-": minus - (4 if stranded else 5)}
    assert by_name(made, "strand")["-"] == ("-" if stranded else "+")


def test_an_anchor_that_the_rows_lack_is_refused(job, tmp_path):
    job["intervals"] = write_rows(tmp_path / "p.bed", [("chr1", 100, 141)])
    assert plan(**job, anchor="end").rows["start"].tolist() == [135]
    for anchor, words in [("tss", "--anchor tss: .* has no strand"), ("summit", "has no summits")]:
        with pytest.raises(InputError, match=words):
            plan(**job, anchor=anchor)


SAVED = {
    "plain": "gene_id\tliver\tlung\nG9\t0\t0\nG1.4\t1.5\t2\nG3.12\t3\t4\n",
    "no versions": "gene_id,liver,lung\r\nG9,0,0\r\nG1,1.5,2\r\nG3,3,4\r\n",
    "from R": '"liver" "lung"\n"G9" 0 0\n"G1" 1.5 2\n"G3" 3 4\n',
    "from pandas": ",gene,liver,lung\n0,G9,0,0\n1,G1,1.5,2\n2,G3,3,4\n",
    "GCT": "#1.2\n3\t2\nName\tDescription\tliver\tlung\nG9\tX\t0\t0\nG1\tY\t1.5\t2\nG3\tZ\t3\t4\n",
    "titled": "Liver report,,\n,,\ngene_id,liver,lung\nG9,0,0\nG1,1.5,2\nG3,3,4\n",
    "two headers": "Gene,TPM,\ngene_id,liver,lung\nG9,0,0\nG1,1.5,2\nG3,3,4\n",
    "names last": "liver,lung,gene_id\n0,0,G9\n1.5,2,G1\n3,4,G3\n",
    "trailing commas": "gene_id,liver,lung,\nG9,0,0,\nG1,1.5,2,\nG3,3,4,\n",
    "German": "Gen;liver;lung\nG9;0;0\nG1;1,5;2\nG3;3;4\n",
}


@pytest.mark.parametrize("how", SAVED)
def test_labels_are_joined_by_name_and_both_sides_are_counted(job, tmp_path, how):
    (tmp_path / "labels").write_text(SAVED[how])
    made = plan(**job, label_table=tmp_path / "labels")
    assert by_name(made, "label") == {"G1.4": [1.5, 2], "G3.12": [3, 4]}
    assert made.manifest.label_names == ["liver", "lung"]
    assert [row["reason"] for row in table(made, "dropped.tsv")] == ["no label"]
    reading = made.manifest.readings[str(tmp_path / "labels")]
    assert (reading["matched"], reading["unused"]) == ("2 of 3 rows", "1 of its 3 names")


def test_a_version_is_ignored_only_where_it_cannot_tell_two_genes_apart(job, tmp_path):
    names = ["ENSG00000000003.15", "AT1G01010.2", "B.1", "B.2", "C"]
    job["intervals"] = write_rows(tmp_path / "r.bed", [("chr1", 50, 60, name) for name in names])
    keys = ["ENSG00000000003.14", "AT1G01010.1", "B", "C.1", "C.2"]
    labels = write_rows(tmp_path / "labels", zip(keys, range(5), strict=True))
    assert by_name(plan(**job, label_table=labels), "label") == {names[0]: 0}


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("id\tx\nG1\t1\nG1\t2\n", "lines 2 and 3: two rows are named 'G1'"),
        ("id\tx\ty\nG1\t1\t2\nG3\tNA\t3\n", "line 3, column x: .*--keep-missing"),
        ("id\tx\nTP53\t1\n", "none of the rows' names"),
        ("id\tx\tx\nG1\t1\t2\n", "two columns named 'x'"),
    ],
)
def test_an_unclear_table_is_refused(job, tmp_path, text, words):
    (tmp_path / "labels").write_text(text)
    with pytest.raises(InputError, match=words):
        plan(**job, label_table=tmp_path / "labels")


def test_a_gtf_and_an_expression_table_give_a_promoter_set(job, tmp_path, cli):
    (tmp_path / "tpm.csv").write_text("id,liver,kind,lung\nG1,8.5,,2\nG3,,silent,4\n")
    result = cli(
        *("build", "--fasta", job["fasta"], "--intervals", job["intervals"], "--anchor", "tss"),
        *("--stranded", "--label-table", tmp_path / "tpm.csv", "--label-column", "liver,3"),
        *("--keep-missing", "--length", 10, "--valid", 0, "--test", 0, "--out", tmp_path / "out"),
    )
    assert result.status == 0, result.err
    found = {r["name"]: r for r in genobeam.open_dataset(tmp_path / "out").numpy("train")}
    assert {n: (r["label"].tolist(), r["label_mask"].tolist()) for n, r in found.items()} == {
        "G1.4": ([8.5, 0], [1, 0]),
        "G2.1": ([0, 0], [0, 0]),
        "G3.12": ([0, 0], [0, 1]),
    }
    np.testing.assert_array_equal(found["G1.4"]["sequence"], one_hot(GENOME["chr1"][295:305]))
    turned = opposite(GENOME["chr2"][1295:1305])
    np.testing.assert_array_equal(found["G3.12"]["sequence"], one_hot(turned))
    liver = Page(tmp_path / "out/report.html").tables["labels"][0]
    assert (liver[0], liver[2]) == ("liver", "8.5 8.5 to 8.5")
    assert cli("validate", tmp_path / "out", "--deep").status == 0


def test_coordinates_are_no_labels_and_a_number_must_name_one_column(job, tmp_path):
    (tmp_path / "t").write_text("Geneid\tChr\tStart\tLength\ta.bam\nG1\t1\t301\t600\t7\n")
    assert by_name(plan(**job, label_table=tmp_path / "t"), "label") == {"G1.4": 7}
    (tmp_path / "t").write_text("gene,0,2,4\nG1,5,6,7\n")
    assert plan(**job, label_table=tmp_path / "t").manifest.label_names == ["0", "2", "4"]
    with pytest.raises(InputError, match="--label-column 2 is unclear"):
        plan(**job, label_table=tmp_path / "t", label_column=2)


def gff3(path, *lines):
    """From (start, end, strand, attributes), on chr2. The first line is the contig's own."""
    kinds = ["region", *["gene"] * (len(lines) - 1)]
    cells = zip(kinds, lines, strict=True)
    return write_rows(
        path, [("chr2", "s", k, a, b, ".", s, ".", text) for k, (a, b, s, text) in cells]
    )


def test_a_gene_across_the_origin_starts_on_the_other_side_of_it(job, tmp_path):
    genes = [(101, 200, "+", "ID=plain"), (1401, 1800, "-", "ID=across")]
    job["intervals"] = gff3(tmp_path / "g.gff3", (1, 1500, "+", "ID=c;Is_circular=true"), *genes)
    assert by_name(plan(**job, anchor="tss"), "start") == {"plain": 100 - 5, "across": 299 - 5}
    assert by_name(plan(**job), "start")["across"] == 100 - 5
    gff3(job["intervals"], (1, 1500, "+", "ID=c"), *genes)
    made = plan(**job, anchor="tss")
    assert [(row["line"], row["reason"]) for row in table(made, "dropped.tsv")] == [
        ("3", "past the contig's end")
    ]


@pytest.mark.parametrize(
    ("lines", "words"),
    [
        ([(301, 400, ".", "ID=x")], "x has no strand, which --anchor tss needs"),
        ([(1401, 1500, "+", "ID=x"), (1, 90, "+", "ID=x")], "x has several lines"),
    ],
)
def test_a_gene_whose_start_site_is_unknown_is_a_bad_row(job, tmp_path, lines, words):
    job["intervals"] = gff3(tmp_path / "g", (1, 1500, "+", "ID=c"), (101, 200, "+", "ID=g"), *lines)
    with pytest.raises(InputError, match=words):
        plan(**job, anchor="tss")
    assert by_name(plan(**job, anchor="tss", skip_bad_rows=True), "start") == {"g": 95}


def test_copies_that_share_an_id_have_a_start_site_but_no_midpoint(job, tmp_path):
    exons = [(at + 1, at + 80, f'gene_id "U6"; transcript_id "t{at}";') for at in (100, 2000)]
    rows = [("chr1", "s", "exon", start, end, ".", "+", ".", text) for start, end, text in exons]
    job["intervals"] = write_rows(tmp_path / "ucsc.gtf", rows)
    assert by_name(plan(**job, anchor="tss"), "start") == {"U6": 95}
    with pytest.raises(InputError, match="lie apart; see --level transcript"):
        plan(**job)


@pytest.fixture
def numbered(job, tmp_path):
    """Joins a table to rows that are named 1, 2 and 3."""
    rows = [("chr1", 100 * n, 100 * n + 10, n) for n in (1, 2, 3)]
    job["intervals"] = write_rows(tmp_path / "r.bed", rows)

    def run(text):
        (tmp_path / "labels").write_text(text)
        return by_name(plan(**job, label_table=tmp_path / "labels"), "label")

    return run


@pytest.mark.parametrize(
    "text",
    [
        '"","id","y"\n"1",2,20\n"2",3,30\n"3",1,10\n',
        '"id" "y"\n"1" 2 20\n"2" 3 30\n"3" 1 10\n',
        ",entrez,y\n0,2,20\n1,3,30\n2,1,10\n",
        ",y\n2,20\n3,30\n1,10\n",
        "element,y\n2.0,20\n3.0,30\n1.0,10\n",
        "2,20\n3,30\n1,10\n",
    ],
)
def test_names_that_are_numbers_are_joined_to_ids_and_not_to_row_numbers(numbered, text):
    assert numbered(text) == {"1": 10, "2": 20, "3": 30}


def test_numbers_that_may_be_either_of_two_columns_are_refused(numbered):
    rows = ",oligo,y\n1,2,20\n2,3,30\n3,1,10\n"
    for text in (rows, f"X{rows}", ",id,y\n1,x,20\n2,y,30\n3,z,10\n"):
        with pytest.raises(InputError, match=r"column 1 or for column 2.*the heading name"):
            numbered(text)


def test_a_label_is_not_taken_for_a_name_with_a_version(numbered):
    assert numbered("element,y\n1,2.5\n2,3.5\n9,1.5\n") == {"1": 2.5, "2": 3.5}


@pytest.mark.parametrize(
    "heading", ["entrez_id", "GeneID", "index", "Unnamed: 0", "gene_start", "pos", "Width", ""]
)
def test_ids_row_numbers_places_and_empty_columns_are_no_labels(job, tmp_path, heading):
    rows = [("gene", heading, "liver", "note", ""), ("G1", 1, 7, "", ""), ("G3", 2, 8, "NA", "")]
    made = plan(**job, label_table=write_rows(tmp_path / "labels", rows))
    assert by_name(made, "label") == {"G1.4": 7, "G3.12": 8}


def test_fractions_are_labels_under_any_heading_but_a_length(job, tmp_path):
    rows = [("Name", "EffectiveLength", "start", "pct_id"), ("G1", 812.5, "1.2e+07", 97.5)]
    made = plan(**job, label_table=write_rows(tmp_path / "labels", rows))
    assert by_name(made, "label") == {"G1.4": 97.5}


def test_a_name_matches_however_its_accent_is_saved(job, tmp_path):
    job["intervals"] = write_rows(tmp_path / "r.bed", [("chr1", 50, 60, n) for n in ("\xe9", "b")])
    labels = write_rows(tmp_path / "labels", [("b", 7), ("e\u0301", 5)])
    assert by_name(plan(**job, label_table=labels), "label") == {"\xe9": 5, "b": 7}


def test_a_point_among_semicolons_may_be_a_thousands_mark(job, tmp_path):
    (tmp_path / "t").write_text("id;reads\nG1;27\nG3;1.234\n")
    with pytest.raises(InputError, match=r"line 3, column reads.*thousands mark"):
        plan(**job, label_table=tmp_path / "t")


def test_small_whole_labels_take_a_byte_in_the_plan_and_are_served_as_int64(job, tmp_path, cli):
    rows = [("id", "a", "b"), ("G1", -3, 1), ("G2", 0, "NA"), ("G3", 100, 1)]
    job |= {"label_table": write_rows(tmp_path / "t", rows), "keep_missing": True}
    planned = plan(**job).rows
    assert planned["label"].nbytes == planned["label_mask"].nbytes == 6
    build(**job, out=tmp_path / "a")
    assert cli("convert", tmp_path / "a", "--out", tmp_path / "b", "--format", "zarr").status == 0
    build(**job, out=tmp_path / "c", format="zarr")
    for name in "abc":
        records = list(genobeam.open_dataset(tmp_path / name).numpy("train"))
        assert sorted(r["label"].tolist() for r in records) == [[-3, 1], [0, 0], [100, 1]]
        assert {r[key].dtype.name for r in records for key in ("label", "label_mask")} == {"int64"}
        assert cli("validate", tmp_path / name, "--deep").status == 0
