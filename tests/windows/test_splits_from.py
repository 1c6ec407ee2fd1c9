import pytest
from helpers import random_bases, write_fasta, write_rows
from planting import plan, splits_of, table

from genobeam.errors import InputError

REGIONS = [("chr1", 0, 150, "fold0"), ("chr1", 100, 250, "fold0"), ("chr1", 250, 420, "fold1")]
# chr1:0-200 is m1:0-200. chr1:200-300 is unaligned. chr1:300-600 is m1:400-700, reversed, but for
# a gap of 100 in the other genome's middle: 300-400 is 700-800, and 400-600 is 400-600.
CHAIN = """# a comment
chain 9 chr1 600 + 0 200 m1 900 + 0 200 1
200

chain 9 chr1 600 + 300 600 m1 900 - 100 500 2
100 0 100
200
"""
NET = """net chr1 600
 fill 0 200 m1 + 0 200 id 1
 fill 300 300 m1 - 400 400 id 2
  gap 400 0 m1 - 600 100
"""
PAF = (
    "chr1\t600\t0\t200\t+\tm1\t900\t0\t200\t200\t200\t60\n"
    "chr1\t600\t300\t600\t-\tm1\t900\t400\t800\t300\t400\t60\ttp:A:P\tcg:Z:200M100D100M\n"
    "chr1\t600\t0\t100\t+\tm1\t900\t700\t800\t90\t100\t0\ttp:A:S\n"
)
THEIRS = [("m1", 0, 150, "train"), ("m1", 150, 500, "valid"), ("m1", 500, 600, "train")]


@pytest.fixture
def fasta(tmp_path):
    return write_fasta(tmp_path / "g.fa", {"chr1": random_bases(600), "chr2": random_bases(100, 1)})


def reasons(made):
    return {(row["chrom"], int(row["start"])): row["reason"] for row in table(made, "dropped.tsv")}


@pytest.mark.parametrize("saved", ["plain", "spreadsheet"])
def test_windows_take_the_split_of_their_region(fasta, tmp_path, saved):
    bed = write_rows(tmp_path / "s.bed", REGIONS)
    if saved == "spreadsheet":
        text = "chrom,start,end,split\n" + bed.read_text().replace("\t", ",").replace("chr1", "1")
        bed.write_bytes(text.replace("\n", "\r\n").encode("utf-16"))
    made = plan(fasta=fasta, length=100, contigs="chr1", splits_from=bed)
    assert splits_of(made) == {("chr1", 0): "fold0", ("chr1", 100): "fold0", ("chr1", 300): "fold1"}
    assert reasons(made) == {
        ("chr1", 200): "split boundary",
        ("chr1", 400): "in no region",
        ("chr1", 500): "in no region",
    }


def test_lists_of_chromosomes(fasta, tmp_path):
    (path := tmp_path / "f.json").write_text('{"test": ["chr2"], "train": ["chr1", "chrY"]}')
    made = plan(fasta=fasta, length=100, splits_from=path)
    assert list(made.manifest.splits.items()) == [("train", 6), ("test", 1)]
    assert splits_of(made)["chr2", 0] == "test"


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('{"test": ["chr1"], "train": ["chr1"]}', "in both test and train"),
        ('{"test": "chr1"}', "not a list of contigs"),
        ('{"test": [', "not valid JSON"),
        ("chr1\t0\t100\tpeak1\n", "line 1: column 4 should be a split"),
        ("chr1\t0\t100\ttest\nchr1\t5\n", "line 2"),
        ("m1\t0\t100\ttest\n", "no region in the FASTA"),
        ("chr1\t0\t100\ttest\nchr1\t9000\t9100\ttrain\n", "past the end of a contig"),
        ("", "gives no splits"),
    ],
)
def test_unusable_splits_are_refused(fasta, tmp_path, text, message):
    (path := tmp_path / "splits").write_text(text)
    with pytest.raises(InputError, match=message):
        plan(fasta=fasta, length=100, splits_from=path)


@pytest.mark.parametrize("text", [CHAIN, NET, PAF], ids=["chain", "net", "paf"])
def test_windows_take_the_split_of_their_orthologue(fasta, tmp_path, text):
    (alignment := tmp_path / "alignment").write_text(text)
    theirs = write_rows(tmp_path / "s.bed", [*THEIRS, ("m1", 700, 800, "test")])
    made = plan(fasta=fasta, length=100, contigs="chr1", splits_from=theirs, alignment=alignment)
    assert splits_of(made) == {
        ("chr1", 0): "train",
        ("chr1", 300): "test",
        ("chr1", 400): "train",
        ("chr1", 500): "valid",
    }
    assert reasons(made) == {
        ("chr1", 100): "orthologues in two splits",
        ("chr1", 200): "no orthologue in a split",
    }
    other = write_fasta(tmp_path / "m.fa", {"m1": random_bases(900, 2)})
    ours = write_rows(tmp_path / "t.bed", [("chr1", 300, 400, "test"), ("chr1", 500, 600, "train")])
    back = plan(fasta=other, length=100, splits_from=ours, alignment=alignment)
    assert splits_of(back) == {("m1", 700): "test", ("m1", 400): "train"}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (CHAIN.removesuffix("200\n"), "line 6.*cut short"),
        (CHAIN.replace("chr1 600", "chr1 601"), "neither genome"),
        (CHAIN.replace("m1 900", "chr1 600"), "--aligned-as"),
        ("chr1\t0\t100\n", "line 1"),
    ],
)
def test_unusable_alignments_are_refused(fasta, tmp_path, text, message):
    (alignment := tmp_path / "alignment").write_text(text)
    theirs = write_rows(tmp_path / "s.bed", THEIRS)
    with pytest.raises(InputError, match=message):
        plan(fasta=fasta, length=100, splits_from=theirs, alignment=alignment)


@pytest.mark.parametrize("theirs", ["m1", "chrM"])
def test_a_mitochondrion_of_another_length_does_not_make_another_genome(tmp_path, theirs):
    contigs = {"chr1": random_bases(600), "MT": random_bases(98, 1)}
    chain = CHAIN + f"\nchain 9 chrM 100 + 0 50 {theirs} 900 + 800 850 3\n50\n"
    (alignment := tmp_path / "alignment").write_text(chain)
    job = {"splits_from": write_rows(tmp_path / "s.bed", THEIRS), "alignment": alignment}
    made = plan(fasta=write_fasta(tmp_path / "g.fa", contigs), length=100, **job)
    assert splits_of(made)["chr1", 0] == "train"


def test_alternate_contigs_are_left_out_by_default_and_by_pattern(tmp_path):
    names = ["chr1", "chr1_K1_alt", "chr2_K2_alt", "HLA-A*01", "HLA-A*02:01"]
    fasta = write_fasta(tmp_path / "g.fa", {n: random_bases(100, at) for at, n in enumerate(names)})

    def used(**options):
        made = plan(fasta=fasta, length=100, valid=0, test=0, **options)
        return set(made.rows["chrom"].tolist()), made.manifest.warnings

    assert used() == ({"chr1"}, [])
    assert used(contigs="*,*_alt,HLA-*")[0] == set(names)
    assert used(exclude_contigs="*_alt,HLA-*") == ({"chr1"}, [])
    assert used(contigs="HLA-*", exclude_contigs="HLA-A*01")[0] == {"HLA-A*02:01"}
    assert used(contigs="chr1*,chr2_K2_alt", exclude_contigs="*_alt") == ({"chr1", names[2]}, [])
