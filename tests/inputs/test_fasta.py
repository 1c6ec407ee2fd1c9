import bz2
import codecs
import gzip
import json
import lzma
import sys
from subprocess import PIPE, Popen

import pysam
import pytest
from helpers import NO_SPLITS, build, fasta_text, one_hot, random_bases, raw_records

from genobeam.inputs import genome
from genobeam.inputs.files import identify

CONTIGS = {"chr1": random_bases(256, 1), "chr2": random_bases(70, 2) + "NN" + random_bases(56, 3)}
TEXT = fasta_text(CONTIGS)
CLEAN = TEXT.encode()
TILES = sorted(
    (name.encode(), at, one_hot(bases[at : at + 64]).astype("uint8").tobytes())
    for name, bases in CONTIGS.items()
    for at in range(0, len(bases), 64)
)
RAGGED = "".join(
    f">{n}\n{b[:7]}\n{b[7:100]}\n{b[100:102]}\n{b[102:]}\n" for n, b in CONTIGS.items()
)
FORMS = {
    "clean": CLEAN,
    "gzip": gzip.compress(CLEAN),
    "gzip in two members": gzip.compress(CLEAN[:99]) + gzip.compress(CLEAN[99:]),
    "gzip twice": gzip.compress(gzip.compress(CLEAN)),
    "bzip2": bz2.compress(CLEAN),
    "xz": lzma.compress(CLEAN),
    "CRLF": CLEAN.replace(b"\n", b"\r\n"),
    "CR": CLEAN.replace(b"\n", b"\r"),
    "mixed line ends": CLEAN.replace(b"\n", b"\r\n", 3),
    "byte-order mark": codecs.BOM_UTF8 + CLEAN,
    "UTF-16": TEXT.encode("utf-16"),
    "no last newline": CLEAN[:-1],
    "blank lines": b"\n" + CLEAN.replace(b"\n", b"\n\n"),
    "blank lines between records": CLEAN.replace(b">", b"\n\n>"),
    "trailing spaces": CLEAN.replace(b"\n", b" \t\n"),
    "ragged": RAGGED.encode(),
    "one line a contig": fasta_text(CONTIGS, 1000).encode(),
    "lower case": CLEAN.lower(),
    "descriptions": CLEAN.replace(b"chr1", b"chr1 caf\xe9 >a;b").replace(b"r2", "r2\t染".encode()),
    "comments": b";made by hand\n" + CLEAN.replace(b"chr2\n", b"chr2\n;note\n"),
    "records with no bases": b">a\n" + CLEAN.replace(b">chr2", b">b\n>chr2") + b">c",
}
PLAN_ON_CUE = """
import sys
from genobeam.pipeline.cli.main import main
print("ready", flush=True)
input()
main(["plan", "--json", *sys.argv[1:]])
"""
GZIP = gzip.compress(CLEAN)
REFUSED = {
    "cut gzip": (GZIP[:-20], ["is cut short"]),
    "gzip without its trailer": (GZIP[:-8], ["is cut short"]),
    "damaged gzip": (GZIP[:-6] + bytes(2) + GZIP[-4:], ["damaged"]),
    "one name twice": (CLEAN + b">chr1 again\nACGT\n", ["lines 1 and 11", "'chr1'"]),
    "protein": (b">P1\nMKVLEEPQFILAAGWDE\n", ["line 2", "protein"]),
    "RNA": (CLEAN.replace(b"T", b"U"), ["RNA"]),
    "FASTQ": (b"@read\nACGT\n+\nIIII\n", ["line 1", "FASTQ"]),
    "HTML": (b"\n<!DOCTYPE html>\n<title>404</title>", ["line 2", "HTML"]),
    "empty": (b"", ["is empty"]),
    "only headers": (b">a\n>b\n", ["no bases"]),
    "BED": (b"chr1\t0\t10\n", ["line 1", "not FASTA"]),
    "2bit": (b"\x43\x27\x41\x1a" + bytes(20), ["2bit"]),
    "joined without a newline": (CLEAN[:-1] + b">chr3\nAC\n", ["line 10", "mid-line"]),
    "a digit": (CLEAN + b"AC7T\n", ["line 11", "'7'"]),
    "zeros from a broken copy": (CLEAN + bytes(50), ["line 11", "\\x00"]),
    "no name": (b">\nACGT\n", ["line 1", "no name"]),
    "short contigs": (b">a\nACGT\n>b\nACGTACGTA\n", ["b, has 9 bp", "--length 8"]),
}


@pytest.fixture
def fasta(tmp_path, cache):
    (tmp_path / "inputs").mkdir()
    return tmp_path / "inputs" / "genome.fa"


def stored(folder):
    return sorted((r["chrom"], r["start"], r["sequence"]) for r in raw_records(folder))


def tiles(fasta, out):
    """Builds, and checks that nothing appeared beside the FASTA."""
    before = sorted(fasta.parent.iterdir())
    build(fasta=fasta, out=out, length=64, **NO_SPLITS)
    assert sorted(fasta.parent.iterdir()) == before
    return stored(out)


def copies(cache):
    return list(cache.rglob("genome.fa"))


@pytest.mark.parametrize("form", FORMS)
def test_every_form_of_a_fasta_gives_the_same_records(form, fasta, tmp_path):
    fasta.write_bytes(FORMS[form])
    assert tiles(fasta, tmp_path / "out") == TILES


@pytest.mark.parametrize("case", REFUSED)
def test_an_unsound_fasta_is_refused_with_its_cause(case, fasta, cli, tmp_path):
    content, phrases = REFUSED[case]
    fasta.write_bytes(content)
    result = cli("build", "--fasta", fasta, "--length", 64, "--out", tmp_path / "out")
    assert result.status == 2
    assert [phrase for phrase in phrases if phrase not in result.err] == []
    assert case == "short contigs" or str(fasta) in result.err
    assert not list(tmp_path.rglob("*.tfr"))


@pytest.mark.parametrize("name, indexed", [("g.fa.gz", True), ("g.fa.bgz", False), ("g.fa", False)])
def test_bgzip_is_read_whatever_its_suffix_and_indexes(name, indexed, fasta, tmp_path):
    (tmp_path / "plain").write_bytes(CLEAN)
    packed = fasta.with_name(name)
    pysam.tabix_compress(str(tmp_path / "plain"), str(packed))
    if indexed:
        pysam.faidx(str(packed))
    assert tiles(packed, tmp_path / "out") == TILES


def test_a_plain_fasta_named_gz_is_read(fasta, tmp_path):
    fasta.with_suffix(".gz").write_bytes(CLEAN)
    assert tiles(fasta.with_suffix(".gz"), tmp_path / "out") == TILES


def test_bgzip_cut_between_blocks_is_refused(fasta, tmp_path, cli):
    (tmp_path / "plain").write_bytes(CLEAN)
    pysam.tabix_compress(str(tmp_path / "plain"), str(fasta))
    fasta.write_bytes(fasta.read_bytes()[:-28])
    result = cli("plan", "--fasta", fasta, "--length", 16)
    assert (result.status, "is cut short" in result.err) == (2, True)


def test_iupac_codes_are_unknown_and_counted(fasta, cli, tmp_path):
    fasta.write_bytes(CLEAN.replace(b"NN", b"Ry"))
    assert tiles(fasta, tmp_path / "out") == TILES
    assert "2 IUPAC codes" in cli("plan", "--fasta", fasta, "--length", 16).err


def test_a_name_is_the_first_word_whatever_it_holds(fasta, tmp_path):
    names = {b"chr1": b"DRB1*01:01:01:01", b"chr2": b"gi|5|ref|NC_1.1|"}
    fasta.write_bytes(
        CLEAN.replace(b"chr1", names[b"chr1"] + b" x").replace(b"chr2", names[b"chr2"])
    )
    assert tiles(fasta, tmp_path / "out") == [(names[name], *rest) for name, *rest in TILES]


def test_a_read_only_folder_with_spaces_and_brackets_is_read(tmp_path, cache):
    folder = tmp_path / "my genomes [2] (old)*"
    folder.mkdir()
    (folder / "g [1].fa").write_bytes(CLEAN)
    (folder / "g [1].fa").chmod(0o444)
    folder.chmod(0o555)
    try:
        assert tiles(folder / "g [1].fa", tmp_path / "out") == TILES
    finally:
        folder.chmod(0o755)


@pytest.mark.parametrize(
    "earlier",
    [
        fasta_text(CONTIGS, 50),
        fasta_text(dict(reversed(CONTIGS.items()))),
        fasta_text({"chr1": "A" * 100}),
        fasta_text(CONTIGS | {"chr2": "A" * 500}, 70),
    ],
    ids=["other width", "other order", "other contigs", "longer"],
)
def test_a_stale_index_is_not_trusted_even_if_newer(earlier, fasta, tmp_path):
    (tmp_path / "old.fa").write_text(earlier)
    pysam.faidx(str(tmp_path / "old.fa"))
    fasta.write_bytes(CLEAN)
    fasta.with_suffix(".fa.fai").write_bytes((tmp_path / "old.fa.fai").read_bytes())
    assert tiles(fasta, tmp_path / "out") == TILES


@pytest.mark.parametrize("kept", [100, 269, len(CLEAN) - 100, len(CLEAN) - 2])
def test_a_file_that_stops_short_of_its_index_is_refused(kept, fasta, cli):
    fasta.write_bytes(CLEAN)
    pysam.faidx(str(fasta))
    fasta.write_bytes(CLEAN[:kept])
    result = cli("plan", "--fasta", fasta, "--length", 8)
    assert (result.status, f"{fasta} is cut short" in result.err) == (2, True)


def test_a_file_that_stops_between_records_is_refused(fasta, cli):
    fasta.write_bytes(CLEAN)
    pysam.faidx(str(fasta))
    fasta.write_bytes(CLEAN.partition(b">chr2")[0])
    result = cli("plan", "--fasta", fasta, "--length", 8)
    assert (result.status, "lists 1 more record" in result.err) == (2, True)


@pytest.mark.parametrize(
    "form",
    ["clean", "lower case", "no last newline", "one line a contig", "blank lines between records"],
)
def test_a_clean_fasta_is_not_copied(form, fasta, cache):
    fasta.write_bytes(FORMS[form])
    assert genome.prepare(identify(str(fasta))).clean_paths == (str(fasta),)
    assert copies(cache) == []


def test_the_cache_goes_by_content_not_by_path(fasta, monkeypatch):
    fasta.write_bytes(GZIP)
    first = genome.prepare(identify(str(fasta)))
    moved = fasta.rename(fasta.with_name("moved.fa"))
    monkeypatch.setattr(genome, "scan_fasta", lambda *_: pytest.fail("scanned again"))
    assert genome.prepare(identify(str(moved))).clean_paths == first.clean_paths


def test_a_fasta_rewritten_in_place_is_read_anew(fasta, tmp_path):
    fasta.write_bytes(CLEAN.replace(b"A", b"C"))
    tiles(fasta, tmp_path / "before")
    fasta.write_bytes(CLEAN)
    assert tiles(fasta, tmp_path / "after") == TILES


@pytest.mark.parametrize("name", ["genome.fa", "genome.fai", "genome.index"])
def test_a_damaged_cache_entry_is_made_again(name, fasta, cache, tmp_path):
    fasta.write_bytes(GZIP)
    genome.prepare(identify(str(fasta)))
    (path,) = cache.rglob(name)
    path.write_bytes(path.read_bytes()[:9])
    assert tiles(fasta, tmp_path / "out") == TILES


def test_clearing_the_cache_removes_its_copies_and_nothing_else(fasta, cache, cli, tmp_path):
    fasta.write_bytes(GZIP)
    tiles(fasta, tmp_path / "first")
    (cache / "mine.txt").write_text("kept")
    assert cli("cache", "--json").json["path"] == str(cache)
    assert len(copies(cache)) == 1
    assert cli("cache", "--clear").status == 0
    left = sorted(path.name for path in cache.rglob("*") if path.is_file())
    assert left == ["CACHEDIR.TAG", "mine.txt"]
    assert cli("validate", tmp_path / "first", "--deep").status == 0
    assert tiles(fasta, tmp_path / "second") == TILES


def test_runs_that_start_at_once_on_one_fasta_share_one_copy(fasta, cache, tmp_path):
    fasta.write_bytes(gzip.compress(CLEAN + b">gap\n" + b"N" * 30_000_000, 1))
    options = {"fasta": str(fasta), "contigs": "chr1,chr2", "length": 64, **NO_SPLITS}
    command = [sys.executable, "-c", PLAN_ON_CUE, *(f"--{k}={v}" for k, v in options.items())]
    others = [Popen(command, stdin=PIPE, stdout=PIPE, text=True) for _ in range(2)]
    assert [other.stdout.readline() for other in others] == ["ready\n"] * 2
    for other in others:
        print(file=other.stdin, flush=True)
    build(**options, out=tmp_path / "out")
    plans = [json.loads(other.communicate()[0]) for other in others]
    assert [plan.get("splits") for plan in plans] == [{"train": len(TILES)}] * 2
    assert stored(tmp_path / "out") == TILES
    assert len(copies(cache)) == 1
    assert list(fasta.parent.iterdir()) == [fasta]
