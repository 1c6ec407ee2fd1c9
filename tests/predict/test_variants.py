import gzip
import random
import sys

import numpy as np
import pysam
import pysam.bcftools
import pytest
from helpers import build, one_hot, opposite, random_bases, raw_records, shard_bytes, write_fasta

from genobeam import InputError, ValidationError
from genobeam.jobs import source

CHR1 = random_bases(600, 5)
HEADER = "##fileformat=VCFv4.2\n##contig=<ID=chr1>\n#CHROM\tPOS\tID\tREF\tALT\tQUAL\tFILTER\tINFO\n"


@pytest.fixture(scope="module")
def fasta(tmp_path_factory):
    return write_fasta(
        tmp_path_factory.mktemp("genome") / "g.fa", {"chr1": CHR1[:300].lower() + CHR1[300:]}
    )


def site(pos, size, alt, name="."):
    return ("chr1", pos, name, CHR1[pos - 1 : pos - 1 + size], alt)


def snv(pos, name="."):
    return site(pos, 1, opposite(CHR1[pos - 1]), name)


def write_vcf(path, sites):
    path.write_text(HEADER + "".join("\t".join(map(str, row)) + "\t.\t.\t.\n" for row in sites))
    return path


def consensus(fasta, row, folder):
    """The whole contig with one variant applied, by bcftools."""
    vcf = pysam.tabix_index(str(write_vcf(folder / "one.vcf", [row])), preset="vcf", force=True)
    pysam.bcftools.consensus(
        "-f", str(fasta), "-o", str(folder / "alt.fa"), vcf, catch_stdout=False
    )
    return "".join((folder / "alt.fa").read_text().splitlines()[1:])


@pytest.mark.parametrize("length", [40, 41])
def test_alternate_sequences_are_those_of_bcftools_consensus(fasta, tmp_path, length):
    rng, sites = random.Random(length), [snv(1), snv(600), site(590, 8, CHR1[589])]
    for number in range(24):
        pos, removed, added = (
            rng.randrange(1, 540),
            rng.choice([1, 2, 7, 50]),
            rng.choice([0, 1, 5, 50]),
        )
        first = (
            CHR1[pos - 1] if (removed, added) != (1, 0) and number % 2 else opposite(CHR1[pos - 1])
        )
        sites.append(site(pos, removed, first + random_bases(added, number), f"rs{number}"))
    sites = [row for row in sites if row[3] != row[4]]
    vcf = write_vcf(tmp_path / "v.vcf", sites)
    dataset = build(fasta=fasta, variants=vcf, out=tmp_path / "out", length=length, encoding="bits")
    assert dataset.splits == {"test": len(sites)}
    for record, row in zip(dataset.numpy("test"), sites, strict=True):
        assert (record["position"] + 1, record["name"], record["ref"], record["alt"]) == row[1:]
        start = row[1] - 1 - length // 2
        for name, contig in (("sequence", CHR1), ("alt_sequence", consensus(fasta, row, tmp_path))):
            padded = "N" * length + contig + "N" * length
            np.testing.assert_array_equal(record[name], one_hot(padded[length + start :][:length]))


def test_each_alt_is_a_record_or_a_row_of_dropped_tsv(fasta, tmp_path):
    base = CHR1[99]
    sites = [site(100, 1, f"{base}A,*,{base}c,<DEL>"), site(200, 1, "G]chr1:5]"), site(300, 1, ".")]
    build(fasta=fasta, variants=write_vcf(tmp_path / "v", sites), out=tmp_path / "out", length=10)
    assert [r["alt"].decode() for r in raw_records(tmp_path / "out", "test")] == [
        f"{base}A",
        f"{base}C",
    ]
    assert (tmp_path / "out/dropped.tsv").read_text().splitlines()[1:] == [
        "chr1\t99\t100\t4\tspanning deletion (*)",
        "chr1\t99\t100\t4\tsymbolic allele",
        "chr1\t199\t200\t5\tbreakend",
        "chr1\t299\t300\t6\tno ALT allele",
    ]


def as_bcf(vcf):
    with (
        pysam.VariantFile(str(vcf)) as source,
        pysam.VariantFile(f"{vcf}.x", "wb", header=source.header) as out,
    ):
        for record in source:
            out.write(record)
    return vcf.with_name(vcf.name + ".x").read_bytes()


FORMS = {
    "gzip": lambda vcf: gzip.compress(vcf.read_bytes()),
    "bcf": as_bcf,
    "windows": lambda vcf: vcf.read_text().replace("\n", "\r\n").encode("utf-8-sig"),
    "other names": lambda vcf: vcf.read_bytes().replace(b"chr1", b"1"),
    "five bare columns": lambda vcf: vcf.read_bytes()[len(HEADER) :].replace(b"\t.\t.\t.\n", b"\n"),
}


@pytest.mark.parametrize("form", FORMS)
def test_other_forms_of_the_file_give_the_same_records(fasta, tmp_path, form):
    vcf = write_vcf(tmp_path / "v.vcf", [snv(50, "a"), site(20, 3, CHR1[19], "b")])
    (tmp_path / "other").write_bytes(FORMS[form](vcf))
    for name in ("v.vcf", "other"):
        build(fasta=fasta, variants=tmp_path / name, out=tmp_path / f"{name}.out", length=30)
    assert shard_bytes(tmp_path / "other.out") == shard_bytes(tmp_path / "v.vcf.out")


def wrong(pos):
    ref, alt = [base for base in "ACGT" if base != CHR1[pos - 1]][:2]
    return ("chr1", pos, ".", ref, alt)


@pytest.mark.parametrize(
    ("sites", "said", "unsaid"),
    [
        (
            [*map(snv, range(1, 30)), wrong(77)],
            f"line 33: chr1:77 has REF '{wrong(77)[3]}'",
            "assembly",
        ),
        ([snv(5), *map(wrong, range(10, 20))], "another assembly", "swapped"),
        ([(*snv(p)[:3], snv(p)[4], snv(p)[3]) for p in (3, 9)], "may be swapped", "assembly"),
        ([snv(5), ("chr1", 601, ".", "A", "C")], "chr1:601 is outside the contig", "swapped"),
        ([snv(5), ("chr1", 0, ".", "A", "C")], "line 5", "swapped"),
        ([snv(5), ("chr7", 1, ".", "A", "C")], "no contig 'chr7'", "swapped"),
        ([("chr1", "10.5", ".", "A", "C")], "line 4", "swapped"),
        ([], "has no variant", "swapped"),
    ],
)
def test_refusals_name_the_site_and_hint_at_the_cause(cli, fasta, tmp_path, sites, said, unsaid):
    result = cli(
        "plan", "--fasta", fasta, "--variants", write_vcf(tmp_path / "v", sites), "--length", "10"
    )
    assert result.status == 2 and said in result.err and unsaid not in result.err


def test_edges_bad_rows_and_splits_behave_as_for_bed(cli, fasta, tmp_path):
    vcf = write_vcf(tmp_path / "v", [snv(2), wrong(9), *map(snv, range(30, 600, 30))])
    flags = ["--fasta", fasta, "--variants", vcf, "--length", "20", "--skip-bad-rows", "--json"]
    planned = cli("plan", *flags, "--edge", "drop", "--valid", "0", "--test", "0.2").json
    assert planned["splits"] == {"train": 15, "test": 4}
    assert planned["dropped"] == {"REF differs": 1, "leaves its contig": 1}
    assert cli("build", *flags, "--edge", "shift", "--out", tmp_path / "out").status == 0
    shifted = cli("inspect", tmp_path / "out", "--record", "test:0", "--json").json
    assert shifted["alt_sequence"] == CHR1[0] + snv(2)[4] + CHR1[2:20]


def test_tensorflow_reads_both_sequences_on_either_strand(fasta, tmp_path):
    dataset = build(
        fasta=fasta, variants=write_vcf(tmp_path / "v", [snv(101)]), out=tmp_path / "o", length=8
    )
    (batch,) = dataset.tensorflow("test", batch_size=1, reverse_complement="always")
    np.testing.assert_array_equal(batch["sequence"][0], one_hot(opposite(CHR1[96:104])))
    changed = CHR1[96:100] + snv(101)[4] + CHR1[101:104]
    np.testing.assert_array_equal(batch["alt_sequence"][0], one_hot(opposite(changed)))


def test_torch_reads_both_sequences(fasta, tmp_path):
    pytest.importorskip("torch")
    dataset = build(
        fasta=fasta, variants=write_vcf(tmp_path / "v", [snv(101)]), out=tmp_path / "o", length=8
    )
    (record,) = dataset.torch("test")
    assert (record["sequence"] != record["alt_sequence"]).any(dim=1).tolist() == [
        n == 4 for n in range(8)
    ]


def test_validation_finds_a_fault_that_only_deletions_show(fasta, tmp_path, monkeypatch):
    real = source.read_letters
    monkeypatch.setattr(
        source,
        "read_letters",
        lambda f, w, **k: real(f, w | {"ref": [x[0] for x in w["ref"]]}, **k),
    )
    vcf = write_vcf(tmp_path / "v", [*map(snv, range(1, 200)), site(300, 4, CHR1[299])])
    with pytest.raises(ValidationError, match="record 199: its alt_sequence differs"):
        build(fasta=fasta, variants=vcf, out=tmp_path / "out", length=30)


def test_a_bcf_alone_needs_the_extra(cli, fasta, tmp_path, monkeypatch):
    vcf = write_vcf(tmp_path / "v", [snv(9)])
    (tmp_path / "v.bcf").write_bytes(as_bcf(vcf))
    monkeypatch.setitem(sys.modules, "pysam", None)
    assert cli("plan", "--fasta", fasta, "--variants", vcf, "--length", 10).status == 0
    with pytest.raises(InputError, match=r"pip install '\.\[vcf\]'"):
        build(fasta=fasta, variants=tmp_path / "v.bcf", out=tmp_path / "out")


@pytest.mark.parametrize("alt", ["<DEL>", "*", ".", "A]chr2:5]"])
def test_an_allele_with_no_sequence_may_be_on_any_contig(cli, fasta, tmp_path, alt):
    vcf = write_vcf(tmp_path / "v", [snv(90), ("chrUn_7", 5, ".", "A", alt)])
    plan = cli("plan", "--fasta", fasta, "--variants", vcf, "--length", 10, "--json").json
    assert (plan["splits"], sum(plan["dropped"].values())) == ({"test": 1}, 1)


@pytest.mark.parametrize(("ref", "status"), [("A", 0), ("G", 0), ("N", 0), ("C", 2)])
def test_an_iupac_code_matches_only_its_own_bases(cli, tmp_path, ref, status):
    fasta = write_fasta(tmp_path / "g.fa", {"chr1": "ACRT"})
    vcf = write_vcf(tmp_path / "v", [("chr1", 3, ".", ref, "T")])
    assert cli("plan", "--fasta", fasta, "--variants", vcf, "--length", "2").status == status


def test_skipping_many_mismatches_still_hints_at_another_assembly(cli, fasta, tmp_path):
    vcf = write_vcf(tmp_path / "v", [snv(5), *map(wrong, range(10, 20))])
    result = cli("plan", "--fasta", fasta, "--variants", vcf, "--length", "10", "--skip-bad-rows")
    assert result.status == 0 and "another assembly" in result.err


def test_every_base_of_a_long_ref_must_match(fasta, tmp_path):
    ref = CHR1[99:102] + opposite(CHR1[102])
    vcf = write_vcf(tmp_path / "v.vcf", [snv(5), ("chr1", 100, ".", ref, ref[0])])
    with pytest.raises(InputError, match=f"REF '{ref}', but the FASTA has '{CHR1[99:103]}'"):
        build(fasta=fasta, variants=vcf, out=tmp_path / "out", length=20)
