"""Larger inputs for the benchmarks: a genome of shuffled real pieces, and coverage tracks."""

import gzip
from pathlib import Path

import h5py
import numpy as np
import pybigtools

_PIECE = 60 * 5000
_CONTIG_PIECES = 430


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


def write_track(
    path: Path, lengths: dict[str, int], seed: int, background: float, step: int = 50
) -> None:
    """Read counts in steps of `step` bp: peaks on a background, with the zeros left uncovered."""
    random = np.random.default_rng(seed)

    def runs():
        for name, length in sorted(lengths.items()):
            peaks = (random.random(length // step) < 0.001) * random.exponential(20, length // step)
            counts = random.poisson(background + np.convolve(peaks, np.hanning(12), "same"))
            at = np.flatnonzero(counts)
            for start, count in zip((at * step).tolist(), counts[at].tolist(), strict=True):
                yield name, start, start + step, count / 4

    pybigtools.open(str(path), "w").write(lengths, runs())


def write_w5(path: Path, bigwig: Path) -> None:
    """A bigWig's bases as deflated float16 arrays in HDF5."""
    with pybigtools.open(str(bigwig)) as source, h5py.File(path, "w") as file:
        for name in source.chroms():
            values = source.values(name, fillna=0).astype(np.float16)
            file.create_dataset(name, data=values, compression="gzip", shuffle=True)


def write_table(path: Path, files: list[Path], distinct: bool = False) -> None:
    """A targets table. With `distinct`, no two rows have one scale, so none can share work."""
    lines = ["\tidentifier\tfile\tclip\tclip_soft\tscale\tsum_stat\tstrand_pair"]
    for n, file in enumerate(files):
        scale, statistic = 1 + distinct * n / 10_000, ("mean", "sum", "sum_sqrt")[n % 3]
        lines.append(f"{n}\ttrack{n}\t{file.absolute()}\t384\t64\t{scale}\t{statistic}\t{n}")
    path.write_text("\n".join(lines) + "\n")
