"""VCFs that R has rewritten, tables that resemble one, and those of a biobank."""

import pytest
from helpers import write_fasta, write_rows
from planting import plan, table

from genobeam import InputError

GOOD = ("chr1", 21, "a", "A", "G")


@pytest.fixture
def planned(tmp_path):
    fasta = write_fasta(tmp_path / "g.fa", {"chr1": "ACGT" * 20})
    return lambda *rows: plan(fasta=fasta, variants=write_rows(tmp_path / "v.vcf", rows), length=8)


@pytest.mark.parametrize("missing", ["NA", "NaN", "nan", "<NA>", "."])
def test_a_missing_alt_is_not_read_as_bases(planned, missing):
    made = planned(GOOD, ("chr1", 22, "b", "C", missing))
    assert made.rows["name"].tolist() == ["a"]
    assert [row["reason"] for row in table(made, "dropped.tsv")] == ["no ALT allele"]


@pytest.mark.parametrize("alt", ["TRUE", "-", "A/G", "0.25"])
def test_an_alt_that_no_vcf_has_is_refused(planned, alt):
    with pytest.raises(InputError, match=r"line 2: its ALT, .* is not bases"):
        planned(GOOD, ("chr1", 22, "b", "C", alt))


@pytest.mark.parametrize("mark", ["#", ""])
def test_a_table_with_its_alleles_elsewhere_is_refused_for_its_columns(planned, mark):
    with pytest.raises(InputError, match=r"line 1: .*CHROM, .*POS, ID, REF and ALT"):
        planned((f"{mark}chr", "pos", "ref", "alt", "snp"), ("chr1", 21, "A", "G", "rs7"))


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
