"""Each limit holds in a process whose memory and CPU time are capped."""

import gzip
import json
import os
import subprocess
import sys

import numpy as np
import pytest
from helpers import fasta_text, write_bigwig, write_targets

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="RLIMIT_AS binds on Linux only")

MIB = 1 << 20
CAPPED = """
import os, resource, sys
resource.setrlimit(resource.RLIMIT_AS, (int(sys.argv[1]) << 20,) * 2)
resource.setrlimit(resource.RLIMIT_CPU, (60, 60))
os.execv(sys.executable, [sys.executable, "-m", "genobeam", "plan", "--json", *sys.argv[2:]])
"""


def plan(*flags, mebibytes=800):  # Numba's compiler alone takes 300 MiB of addresses
    command = [sys.executable, "-c", CAPPED, *map(str, (mebibytes, *flags))]
    threads = {"OPENBLAS_NUM_THREADS": "1", "MALLOC_ARENA_MAX": "1"}  # each reserves addresses
    run = subprocess.run(command, capture_output=True, text=True, env=os.environ | threads)
    assert run.stdout, run.stderr
    return json.loads(run.stdout)


def refusal(*flags):
    result = plan(*flags)
    assert result.get("exit_status") == 2, result
    return result["error"]


def repeated(path, start, piece, times):
    """A small gzip of a large text."""
    path.write_bytes(gzip.compress(start) + gzip.compress(piece) * times)
    return path


@pytest.fixture(scope="module")
def fasta(tmp_path_factory):
    path = tmp_path_factory.mktemp("limits") / "g.fa"
    bases = np.random.default_rng(0).choice(np.frombuffer(b"ACGT", np.uint8), 21_000_000)
    path.write_text(fasta_text({"1": bases.tobytes().decode()}, 4000))
    yield path
    path.unlink()


def test_a_window_may_have_16777216_bases_and_no_more(fasta):
    flags = ["--fasta", fasta, "--valid", 0, "--test", 0]
    assert plan(*flags, "--length", 16_777_216)["splits"] == {"train": 1}
    assert "16777216" in refusal(*flags, "--length", 16_777_217)
    assert "limit of 16,777,216" in refusal(*flags, "--variable-length")


def test_over_50_million_tiles_are_refused(fasta, tmp_path):
    for name in "abc":
        (tmp_path / f"{name}.fa").symlink_to(fasta)
    message = refusal("--fasta", tmp_path, "--length", 4_333_334, "--stride", 1)
    assert "50,000,001 windows, over the limit of 50,000,000" in message


def test_over_20_million_rows_are_refused(fasta, tmp_path):
    rows = repeated(tmp_path / "r.bed", b"1\t0\t9\n", b"1\t0\t9\n" * 100_000, 200)
    assert "limit of 20,000,000" in refusal("--fasta", fasta, "--intervals", rows, "--length", 8)


def test_over_20_million_variants_are_refused(fasta, tmp_path):
    vcf = repeated(tmp_path / "v.vcf", b"#CHROM\n", b"1\t1\t.\tA\tC\n" * 100_000, 210)
    assert "limit of 20,000,000" in refusal("--fasta", fasta, "--variants", vcf, "--length", 8)


def test_gigabytes_of_alternating_unknown_bases_are_refused(tmp_path):
    path = repeated(tmp_path / "g.fa", b">a\n", b"AN" * MIB, 1000)
    assert "limit of 50,000,000 stretches" in refusal("--fasta", path)


def test_a_record_over_1_gib_is_refused(fasta, tmp_path):
    write_bigwig(tmp_path / "a.bw", {"1": 21_000_000}, [("1", 0, 9, 1)])
    table = write_targets(tmp_path / "t.txt", [{"file": "a.bw", "sum_stat": "sum"}] * 31)
    assert "1 GiB" in refusal("--fasta", fasta, "--targets", table, "--length", 2**24, "--bin", 1)


@pytest.mark.parametrize(
    "flag, start", [("--fasta", b">a\nAC\n>"), ("--intervals", b"\n\n"), ("--targets", b"\n\n")]
)
def test_a_line_over_1_mib_is_refused_without_being_read(flag, start, fasta, tmp_path):
    path = repeated(tmp_path / "long", start, b"x" * MIB, 2000)
    flags = {"--fasta": fasta, flag: path}
    message = refusal(*(word for pair in flags.items() for word in pair))
    assert f"{path}, line 3: the line is over the limit of 1 MiB" in message


def test_lines_of_just_1_mib_are_read(tmp_path):
    (tmp_path / "g.fa").write_text(">1 ".ljust(MIB, "x") + "\nACGTACGT\n")
    (tmp_path / "r.bed").write_text("1\t0\t8\t".ljust(MIB - 1, "7") + "x\n")
    flags = ["--intervals", tmp_path / "r.bed", "--length", 8, "--label-column", 4]
    result = plan("--fasta", tmp_path / "g.fa", *flags, "--valid", 0, "--test", 0)
    assert result["splits"] == {"train": 1}


def test_a_million_named_and_labelled_rows_are_planned_in_little_memory(fasta, tmp_path):
    with open(tmp_path / "r.bed", "w") as file:
        file.writelines(f"1\t{n}\t{n + 9}\tpeak{n}\t{n}.5\n" for n in range(0, 20_000_000, 20))
    flags = ["--intervals", tmp_path / "r.bed", "--label-column", 5, "--length", 16]
    result = plan("--fasta", fasta, *flags, mebibytes=1200)
    (tmp_path / "r.bed").unlink()
    assert sum(result["splits"].values()) + sum(result["dropped"].values()) == 1_000_000
