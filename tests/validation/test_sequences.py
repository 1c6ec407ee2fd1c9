"""Validation finds the FASTA's bases by its own means, so it sees a fault in the index."""

import pyfaidx
import pytest
from helpers import NO_SPLITS, build, fasta_text, random_bases, write_fasta, write_rows

from genobeam import GenobeamError, ValidationError
from genobeam.inputs import genome

LENGTH, OFFSET, WIDTH = range(3)
SHORT, LONG = 100, 40_000


@pytest.fixture
def job(tmp_path, out):
    contigs = {"chr1": random_bases(900, 1), "chr2": random_bases(50_000, 2)}
    rows = write_rows(tmp_path / "rows.bed", [("chr2", at, at + 1) for at in (21_000, 25_000)])
    fasta = write_fasta(tmp_path / "genome.fa", contigs)
    return {"fasta": fasta, "intervals": rows, "out": out, **NO_SPLITS}


def plant(monkeypatch, fault):
    """Makes the index wrong for every reader that uses it."""
    scan_fasta = genome.scan_fasta

    def wrong(*arguments):
        scan = scan_fasta(*arguments)
        fault(*scan.layout)
        return scan

    monkeypatch.setattr(genome, "scan_fasta", wrong)


@pytest.mark.parametrize("length", [SHORT, LONG])
def test_a_wrong_offset_in_the_index_fails_validation(job, cache, monkeypatch, length):
    def one_line_late(first, second):
        second[OFFSET] += second[WIDTH] + 1

    plant(monkeypatch, one_line_late)
    with pytest.raises(ValidationError, match="does not have 'chr2' where"):
        build(**job, length=length)
    assert not (job["out"] / "manifest.json").exists()


@pytest.mark.parametrize("length", [SHORT, LONG])
def test_a_wrong_width_in_the_index_fails_validation(job, cache, monkeypatch, length):
    def halved(first, second):
        second[WIDTH] = 30

    plant(monkeypatch, halved)
    with pytest.raises(GenobeamError, match=r"differs from the FASTA at chr2:|match its index"):
        build(**job, length=length)


@pytest.mark.parametrize("contig", [0, 1])
def test_a_wrong_length_in_the_index_fails_validation(job, cache, monkeypatch, contig):
    def too_short(*rows):
        rows[contig][LENGTH] -= 1

    write_rows(job["intervals"], [(f"chr{contig + 1}", 400, 401)])
    plant(monkeypatch, too_short)
    with pytest.raises(ValidationError, match=f"'chr{contig + 1}' does not end where"):
        build(**job, length=SHORT)


@pytest.mark.parametrize("width", [1, 7, 16])
@pytest.mark.parametrize("between", ["", "\n\n;note\n>empty\n"])
def test_validation_walks_every_layout_that_is_read_in_place(cli, tmp_path, out, width, between):
    one, other = (fasta_text({f"c{n}": random_bases(16, n)}, width) for n in range(2))
    (fasta := tmp_path / "genome.fa").write_text(f"\n{one}{between}{other}".rstrip())
    assert build(fasta=fasta, out=out, length=8, **NO_SPLITS).count() == 4
    assert cli("validate", out, "--deep").status == 0


def test_pyfaidx_reads_the_long_windows(job, monkeypatch):
    from_file, sizes = pyfaidx.Faidx.from_file, []

    def counted(self, name, first, last, **options):
        sizes.append(last - first + 1)
        return from_file(self, name, first, last, **options)

    monkeypatch.setattr(pyfaidx.Faidx, "from_file", counted)
    monkeypatch.setattr(genome.Genome, "read", lambda *_: pytest.fail("read in bulk"))
    assert build(**job, length=LONG).count() == 2
    assert sizes.count(LONG) >= 2
