"""VCFs that R has rewritten, tables that resemble one, and those of a biobank."""

import pytest
from helpers import write_fasta, write_rows
from planting import plan, table

from genobeam import InputError

GOOD = ("chr1", 21, "a", "A", "G")


@pytest.fixture
def planned(tmp_path):
    fasta = write_fasta(tmp_path / "g.fa", {"chr1": "ACGT" * 20})

    def planned(*rows, **options):
        options = {"variants": write_rows(tmp_path / "v.vcf", rows)} | options
        return plan(fasta=fasta, length=8, **options)

    return planned


@pytest.mark.parametrize("missing", ["NA", "NaN", "nan", "<NA>", "."])
def test_a_missing_alt_is_not_read_as_bases(planned, missing):
    made = planned(GOOD, ("chr1", 22, "b", "C", missing))
    assert made.rows["name"].tolist() == ["a"]
    assert [row["reason"] for row in table(made, "dropped.tsv")] == ["no ALT allele"]


@pytest.mark.parametrize("alt", ["TRUE", "-", "A/G", "0.25"])
def test_an_alt_that_no_vcf_has_is_refused(planned, alt):
    with pytest.raises(InputError, match=r"line 2: its ALT, .* is not bases"):
        planned(GOOD, ("chr1", 22, "b", "C", alt))


def alleles(made):
    return list(
        zip(*(made.rows[key].tolist() for key in ("position", "alt", "label")), strict=True)
    )


@pytest.mark.parametrize("mark", ["#", ""])
def test_a_table_gives_alleles_names_labels_and_splits(planned, mark):
    made = planned(
        (f"{mark}chr", "pos", "ref", "alt", "snp", "beta", "set"),
        (1, 21, "A", "G,T", "rs7", 0.5, "train"),
        (1, 62, "c", "a", "rs8", -2, "test"),
        label_column="beta",
    )
    assert alleles(made) == [(20, "G", 0.5), (20, "T", 0.5), (61, "A", -2)]
    assert made.rows["name"].tolist() == ["rs7", "rs7", "rs8"]
    assert made.manifest.splits == {"train": 2, "test": 1}


def test_a_table_with_other_columns_is_told_what_to_add(planned):
    rows = [
        ("chrom", "start", "a1", "a2", "y"),
        ("chr1", 20, "A", "G", 1),
        ("chr1", 41, "C", "G", 0),
    ]
    with pytest.raises(InputError, match="--columns pos=COLUMN,ref=COLUMN,alt=COLUMN"):
        planned(*rows)
    options = {"columns": "pos=start,ref=a1,alt=a2", "label_column": "y"}
    with pytest.raises(InputError, match="add --no-one-based"):
        planned(*rows, **options)
    assert alleles(planned(*rows, one_based=False, **options)) == [(20, "G", 1), (41, "G", 0)]


LABELLED = [
    ("##fileformat=VCFv4.2",),
    ("##contig=<ID=chr1>",),
    ('##INFO=<ID=CLNSIG,Number=.,Type=String,Description="Not Number=A, this">',),
    ('##INFO=<ID=AF,Number=A,Type=Float,Description="">',),
    ('##INFO=<ID=MAX_AF,Number=.,Type=Float,Description="">',),
    ('##INFO=<ID=DB,Number=0,Type=Flag,Description="">',),
    ("#CHROM", "POS", "ID", "REF", "ALT", "QUAL", "FILTER", "INFO"),
    ("chr1", 21, "a", "A", "G,*,T", ".", ".", "MAX_AF=1,5;AF=0.5,0.1,0.25;CLNSIG=Benign;DB"),
    ("chr1", 42, "b", "C", "T", ".", ".", "CLNSIG=Pathogenic;AF=1"),
    ("chr1", 43, ".", "G", "T", ".", ".", "AF=0"),
]


@pytest.mark.parametrize("as_bcf", [False, True])
def test_keys_of_info_are_labels(planned, as_bcf, tmp_path):
    options = {"label_column": "AF,DB"}
    if as_bcf:
        pysam = pytest.importorskip("pysam")
        options["variants"] = str(tmp_path / "v.bcf")
        vcf = pysam.VariantFile(write_rows(tmp_path / "given.vcf", LABELLED))
        with pysam.VariantFile(options["variants"], "wb", header=vcf.header) as bcf:
            list(map(bcf.write, vcf))
    assert planned(*LABELLED, **options).rows["label"].tolist() == [
        [0.5, 1],
        [0.25, 1],
        [1, 0],
        [0, 0],
    ]


def test_a_key_that_is_missing_or_unclear_is_refused(planned):
    for key, words in [
        ("CLNSIG", r"(?s)line 10: its INFO has no value for CLNSIG.*--keep-missing"),
        ("clnsig", "Did you mean CLNSIG"),
        ("MAX_AF", "line 8: MAX_AF is '1,5'"),
    ]:
        with pytest.raises(InputError, match=words):
            planned(*LABELLED, label_column=key)
    made = planned(*LABELLED, label_column="CLNSIG", skip_bad_rows=True)
    assert alleles(made) == [(20, "G", 0), (20, "T", 0), (41, "T", 1)]
    assert made.manifest.classes == {"CLNSIG": ["Benign", "Pathogenic"]}
    made = planned(*LABELLED, label_column="CLNSIG", keep_missing=True)
    assert made.rows["label_mask"].tolist() == [1, 1, 1, 0]


def test_a_label_table_is_joined_by_id_and_a_dot_is_no_id(planned, tmp_path):
    labels = write_rows(tmp_path / "l.tsv", [("id", "y"), ("b", 7), (".", 8), ("a", 9)])
    made = planned(*LABELLED, label_table=labels)
    assert alleles(made) == [(20, "G", 9), (20, "T", 9), (41, "T", 7)]


@pytest.mark.parametrize("position", ["2.1e+01", "21.0"])
def test_a_position_may_be_written_as_r_and_pandas_do(planned, position):
    assert planned(("chr1", position, *GOOD[2:])).rows["position"].tolist() == [20]


def test_a_line_may_have_any_number_of_samples(planned):
    samples = "\t".join(["0|1"] * 600_000)
    rows = [("#CHROM", "POS", "ID", "REF", "ALT"), GOOD, ("chr1", 42, "b", "C", "T,*")]
    made = planned(*((*row, ".", ".", ".", "GT", samples) for row in rows))
    assert (made.rows["position"].tolist(), made.rows["alt"].tolist()) == ([20, 41], ["G", "T"])
    assert [row["line"] for row in table(made, "dropped.tsv")] == ["3"]
    with pytest.raises(InputError, match="line 1: the line is over the limit"):
        planned((*GOOD[:4], "A" * 1_200_000, samples))
