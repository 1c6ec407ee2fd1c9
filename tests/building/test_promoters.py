"""Windows on genes, --anchor, and --label-table."""

import gzip

import numpy as np
import pytest
from annotations import FORMS, gencode_gtf
from helpers import NO_SPLITS, one_hot, opposite, random_bases, write_fasta, write_rows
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
