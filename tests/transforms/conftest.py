import pytest
from helpers import random_bases, write_bigwig, write_fasta, write_rows, write_targets


@pytest.fixture(scope="module")
def bases():
    return {"chr1": random_bases(600, 1, "ACGTacgt"), "chr2": random_bases(400, 2, "ACGTacgtN")}


@pytest.fixture(scope="module")
def inputs(bases, tmp_path_factory):
    """A genome, a pair of stranded tracks, and rows on both strands in two splits."""
    folder = tmp_path_factory.mktemp("inputs")
    lengths = {name: len(letters) for name, letters in bases.items()}
    for name, factor in (("plus", 1), ("minus", 3)):
        runs = [(c, at, at + 7, at % 11 * factor) for c in lengths for at in range(0, 390, 10)]
        write_bigwig(folder / f"{name}.bw", lengths, runs)
    tracks = [
        {"identifier": "a+", "file": "plus.bw", "sum_stat": "sum", "strand_pair": 1},
        {"identifier": "a-", "file": "minus.bw", "sum_stat": "sum", "strand_pair": 0},
    ]
    rows = [
        (chrom, start, start + 40, f"{chrom}_{start}", 0, "+-"[start // 50 % 2])
        for chrom in bases
        for start in range(0, 350, 50)
    ]
    return {
        "fasta": write_fasta(folder / "genome.fa", bases),
        "targets": write_targets(folder / "targets.txt", tracks),
        "intervals": write_rows(folder / "rows.bed", rows),
    }


@pytest.fixture(scope="module")
def windows(bases):
    """The rows of `inputs`, as a pipeline's elements."""
    return [
        {
            "chrom": chrom,
            "start": start,
            "end": start + 40,
            "strand": "+-"[start // 50 % 2],
            "name": f"{chrom}_{start}",
            "split": "train" if chrom == "chr1" else "test",
        }
        for chrom in bases
        for start in range(0, 350, 50)
    ]


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"
