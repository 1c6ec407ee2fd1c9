"""Larger inputs for the benchmarks: a genome of shuffled real pieces, and coverage tracks."""

import gzip
from pathlib import Path

import numpy as np
import pybigtools

_PIECE = 60 * 5000
_CONTIG_PIECES = 430
_STEP = 50


def contigs_of(fasta: Path) -> dict[str, bytes]:
    with (gzip.open if fasta.suffix == ".gz" else open)(fasta, "rb") as file:
        records = [record.partition(b"\n") for record in file.read().split(b">")[1:]]
    return {head.split()[0].decode(): body.replace(b"\n", b"") for head, _, body in records}


def assemble(source: Path, path: Path, size: int) -> dict[str, int]:
    """Writes a genome of about `size` bases, and returns its contigs' lengths."""
    bases = np.frombuffer(b"".join(contigs_of(source).values()), np.uint8)
    starts = np.random.default_rng(0).integers(len(bases) - _PIECE, size=size // _PIECE)
    lengths = {}
    with path.open("wb") as file:
        for first in range(0, len(starts), _CONTIG_PIECES):
            name, pieces = f"chr{len(lengths) + 1}", starts[first : first + _CONTIG_PIECES]
            lengths[name] = len(pieces) * _PIECE
            file.write(f">{name}\n".encode())
            for start in pieces:
                lines = bases[start : start + _PIECE].reshape(-1, 60)
                file.write(np.pad(lines, [(0, 0), (0, 1)], constant_values=ord("\n")).tobytes())
    return lengths


def write_track(path: Path, lengths: dict[str, int], seed: int, background: float) -> None:
    """Read counts in 50 bp steps: peaks on a background, with the zeros left uncovered."""
    random = np.random.default_rng(seed)

    def runs():
        for name, length in sorted(lengths.items()):
            peaks = (random.random(length // _STEP) < 0.001) * random.exponential(
                20, length // _STEP
            )
            counts = random.poisson(background + np.convolve(peaks, np.hanning(12), "same"))
            at = np.flatnonzero(counts)
            for start, count in zip((at * _STEP).tolist(), counts[at].tolist(), strict=True):
                yield name, start, start + _STEP, count / 4

    pybigtools.open(str(path), "w").write(lengths, runs())


def write_table(path: Path, files: list[Path], distinct: bool = False) -> None:
    """A targets table. With `distinct`, no two rows have one scale, so none can share work."""
    lines = ["\tidentifier\tfile\tclip\tclip_soft\tscale\tsum_stat\tstrand_pair"]
    for n, file in enumerate(files):
        scale, statistic = 1 + distinct * n / 10_000, ("mean", "sum", "sum_sqrt")[n % 3]
        lines.append(f"{n}\ttrack{n}\t{file.absolute()}\t384\t64\t{scale}\t{statistic}\t{n}")
    path.write_text("\n".join(lines) + "\n")
