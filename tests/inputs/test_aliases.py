import numpy as np
import pytest
from helpers import (
    build,
    random_bases,
    write_bigwig,
    write_fasta,
    write_rows,
    write_targets,
)

import genobeam
from genobeam.errors import InputError, Notes
from genobeam.inputs.contigs import Contigs, with_aliases

BASES = {"NC_01.1": random_bases(400, 1), "NC_02.1": random_bases(400, 2)}
UCSC = "# ucsc\tensembl\tgenbank\trefseq\nchr1\t1\tCM_1\tNC_01.1\nchr2\t2\t\tNC_02.1\n"
NCBI = (
    "# Assembly name: toy\r\n# Sequence-Name\tSequence-Role\r\n"
    "1\tassembled-molecule\t1\tChromosome\tCM_1\t=\tNC_01.1\tPrimary Assembly\t400\tchr1\r\n"
    "2\tassembled-molecule\t2\tChromosome\tna\t<>\tNC_02.1\tPrimary Assembly\t400\tchr2\r\n"
    "HS1\tunlocalized-scaffold\t1\tChromosome\tKI_1\t=\tNT_1\tPrimary Assembly\t90\tna\r\n"
)
FORMS = {
    "chromAlias": UCSC,
    "assembly report": NCBI,
    "old assembly report": NCBI.replace("\t400\tchr1", "").replace("\t400\tchr2", ""),
    "UCSC's table": "NC_01.1\tchr1\trefseq\nNC_02.1\tchr2\trefseq\nCM_1\tchr1\tgenbank\n",
    "pairs": "NC_01.1 chr1\nNC_01.1 CM_1\nNC_02.1 chr2\n",
    "pairs, the other way": '"from","to"\n"chr1","NC_01.1"\n"CM_1","NC_01.1"\n"chr2","NC_02.1"\n',
    "a column of remarks": UCSC.replace("\n", "\trefseq\n"),
    "R's row names": "a,b,c,d\n1,chr2,NC_02.1,,\n2,chr1,CM_1,x,NC_01.1\n",
    "pandas's index": ",a,b,c\n0,chr1,CM_1,NC_01.1\n1,chr2,,NC_02.1\n",
}


@pytest.fixture
def aliased(tmp_path):
    def read(text, names=tuple(BASES), notes=None):
        (tmp_path / "aliases").write_bytes(text.encode())
        contigs = Contigs(names, np.full(len(names), 400))
        return with_aliases(contigs, str(tmp_path / "aliases"), None, notes or Notes())

    return read


@pytest.mark.parametrize("form", FORMS)
def test_each_form_gives_the_same_names(aliased, form):
    contigs = aliased(FORMS[form])
    right = {"chr1": 0, "1": 0, "CM_1": 0, "chr2": 1, "2": 1, "NC_02.1": 1}
    right |= dict.fromkeys(["KI_1", "HS1", "na", "refseq", "400", "0", ""])
    assert {name: contigs.find(name) for name in right} == right


def test_the_file_overrules_a_likeness_of_spelling(aliased):
    contigs = aliased("chrM\tNC_001807\nMT\tNC_012920\n2\tchr1\n", ("chrM", "chr1", "chr2", "x"))
    assert [contigs.find(name) for name in ("NC_001807", "MT", "NC_012920")] == [0, None, None]


@pytest.mark.parametrize(
    "text, said",
    [
        ("chr1\tNC_01.1\nchr1\tNC_02.1\n", "line 1, 2: .* the FASTA has both"),
        ("chr1\t1\tNC_01.1\nchr3\t3\tNC_01.1\n", "lines 1 and 2: 'NC_01.1'"),
        ("chr1\tNC_09.1\n", "names none of the FASTA's contigs"),
        ("chr1\nchr2\n", "no line with two names"),
    ],
)
def test_a_file_that_could_mislead_is_refused(aliased, text, said):
    with pytest.raises(InputError, match=said):
        aliased(text)


def test_row_numbers_are_not_taken_for_names(aliased):
    with pytest.raises(InputError, match=r"makes '1' a name of NC_02.1.*counts the rows"):
        aliased("n\ta\tb\n0\tchr1\tNC_01.1\n1\tchr2\tNC_02.1\n")


def test_a_sequence_of_another_length_is_not_the_fasta_s(aliased):
    report = NCBI.replace("400\tchr2", "401\tchr2")
    with pytest.raises(InputError, match=r"NC_02.1 has 401 bp, but 400.*own assembly"):
        aliased(report)
    contigs = aliased(report.replace("\t90\t", "\t400\t"), names=(*BASES, "NT_1"))
    assert [contigs.find(name) for name in ("chr1", "chr2", "NC_02.1", "KI_1")] == [0, None, 1, 2]


@pytest.fixture
def job(tmp_path):
    (tmp_path / "aliases").write_text(UCSC)
    return {"fasta": write_fasta(tmp_path / "g.fa", BASES), "aliases": tmp_path / "aliases"}


def test_rows_tracks_gaps_and_options_all_take_aliases(job, cli, tmp_path):
    runs = [("1", 0, 400, 1), ("2", 0, 400, 2)]
    write_bigwig(tmp_path / "a.bw", {"1": 400, "2": 400}, runs)
    table = write_targets(tmp_path / "t.txt", [{"file": "a.bw", "sum_stat": "sum"}])
    rows = [("chr1", 0, 100), ("chr1", 200, 300), ("chr2", 0, 100)]
    job |= {"intervals": write_rows(tmp_path / "r.bed", rows), "length": 100, "valid": 0}
    job |= {"gaps": write_rows(tmp_path / "gaps.bed", [("CM_1", 250, 260)]), "test": "chr2"}

    def records(dataset):
        both = (r for split in ("train", "test") for r in dataset.numpy(split))
        return [(str(r["chrom"]), int(r["start"]), r["target"].item()) for r in both]

    right = [("NC_01.1", 0, 100), ("NC_02.1", 0, 200)]
    assert records(build(**job, targets=table, bin=100, out=tmp_path / "built")) == right
    build(**job, out=tmp_path / "bare")
    flags = ["--targets", table, "--bin", 100, "--aliases", job["aliases"]]
    assert cli("convert", tmp_path / "bare", "--out", tmp_path / "converted", *flags).status == 0
    assert records(genobeam.open_dataset(tmp_path / "converted")) == right

    job["aliases"].write_text("chr1\t2\tCM_1\tNC_01.1\nchr2\t1\tNC_02.1\n")
    swapped = [("NC_01.1", 0, 200), ("NC_02.1", 0, 100)]
    assert records(build(**job, targets=table, bin=100, out=tmp_path / "swapped")) == swapped


def test_a_vcf_takes_aliases_and_an_encoding(job, tmp_path):
    ref = BASES["NC_02.1"][99]
    (tmp_path / "v").write_bytes(f"chr2\t100\tŁódź\t{ref}\t{ref}A\n".encode("cp1250"))
    job |= {"variants": tmp_path / "v", "length": 10, "text_encoding": "cp1250"}
    (record,) = build(**job, out=tmp_path / "out").numpy("test")
    assert (str(record["chrom"]), str(record["name"])) == ("NC_02.1", "Łódź")


@pytest.mark.parametrize("flag", ["--intervals", "--variants", "--contigs", "--targets"])
def test_names_that_do_not_match_suggest_the_flag(job, flag, cli, tmp_path):
    write_bigwig(tmp_path / "a.bw", {"chr1": 400}, [("chr1", 0, 400, 1)])
    value = {
        "--intervals": write_rows(tmp_path / "r.bed", [("chr1", 0, 100)]),
        "--variants": write_rows(tmp_path / "v.vcf", [("chr1", 5, ".", "A", "C")]),
        "--contigs": "chr1",
        "--targets": write_targets(tmp_path / "t.txt", [{"file": "a.bw", "sum_stat": "sum"}]),
    }[flag]
    result = cli("plan", "--fasta", job["fasta"], "--length", 128, flag, value)
    assert result.status == 2 and "--aliases" in result.err
