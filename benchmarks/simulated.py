"""Larger inputs for the benchmarks: a genome made from a real one, and coverage tracks."""

import gzip
from pathlib import Path

import h5py
import numpy as np
import pybigtools
import pyBigWig

LETTERS = np.frombuffer(b"ACGT", np.uint8)
_PIECE = 60 * 5000
_BLOCK = 125
_CONTIG_PIECES = 430
_READ = 50


def contigs_of(fasta: Path) -> dict[str, bytes]:
    with (gzip.open if fasta.suffix == ".gz" else open)(fasta, "rb") as file:
        records = [record.partition(b"\n") for record in file.read().split(b">")[1:]]
    return {head.split()[0].decode(): body.replace(b"\n", b"") for head, _, body in records}


def divergences(codes: np.ndarray) -> np.ndarray:
    """The percentage by which each line of 60 bases differs from its family of repeats, or 50.

    It is judged by the share of the line's 16-mers that have several copies.
    """
    kmers = codes.astype(np.uint32)
    for size in (1, 2, 4, 8):
        kmers[:-size] |= kmers[size:] << 2 * size
    kmers = kmers * np.uint32(0x9E3779B1)
    ordered, is_frequent = np.sort(kmers), np.zeros(1 << 28, bool)
    is_frequent[ordered[5:][ordered[5:] == ordered[:-5]] >> 4] = True
    shares = np.convolve(is_frequent[kmers >> 4].reshape(-1, 60).mean(axis=1), [1 / 3] * 3, "same")
    return np.where(shares > 0.05, 102 - 100 * shares ** (1 / 16), 50).astype(np.uint8)


def assemble(source: Path, path: Path, size: int) -> dict[str, int]:
    """Writes a genome of about `size` bases, and returns its contigs' lengths.

    It is drawn from `source` in blocks of 7,500 bp. A repeat is changed as much as it differs from
    its family, so the families grow with the genome. The rest keeps only its GC content, or it
    would have many copies. 2% is copied in stretches of 30 kb at 98% identity, as segmental
    duplications are.
    """
    bases = np.frombuffer(b"".join(contigs_of(source).values()).upper(), np.uint8)
    bases = bases[np.isin(bases, LETTERS)]
    codes = np.searchsorted(LETTERS, bases[: len(bases) // 60 * 60]).astype(np.uint8)
    lines, percents, random = codes.reshape(-1, 60), divergences(codes), np.random.default_rng(0)
    draws = random.integers(100, size=1 << 26, dtype=np.uint8)
    starts = random.integers(len(lines) - _BLOCK, size=(size // _PIECE, _PIECE // 60 // _BLOCK, 1))
    as_letters, lengths, kept = bytes.maketrans(bytes(range(5)), b"ACGT\n"), {}, []

    def changed(rows: np.ndarray, percent: np.ndarray | int) -> np.ndarray:
        at = random.integers(len(draws) - rows.size)
        return rows ^ (draws[at : at + rows.size].reshape(-1, 60) < percent) * np.uint8(3)

    with path.open("wb") as file:
        for first in range(0, len(starts), _CONTIG_PIECES):
            name, pieces = f"chr{len(lengths) + 1}", starts[first : first + _CONTIG_PIECES]
            lengths[name] = len(pieces) * _PIECE
            file.write(f">{name}\n".encode())
            for start in pieces:
                drawn = (start + np.arange(_BLOCK)).ravel()
                piece = changed(lines[drawn], percents[drawn, None])
                if kept and random.random() < 0.2:
                    piece[:500] = changed(kept[random.integers(len(kept))], 2)
                kept.append(piece[1000:1500].copy())
                piece = np.pad(piece, [(0, 0), (0, 1)], constant_values=4)
                file.write(piece.tobytes().translate(as_letters))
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


def write_table(path: Path, files: list[Path], scale_step: float = 0) -> None:
    """A targets table, whose scales start at 1 and rise by a step in each row."""
    lines = ["\tidentifier\tfile\tclip\tclip_soft\tscale\tsum_stat\tstrand_pair"]
    for n, file in enumerate(files):
        scale, statistic = 1 + n * scale_step, ("mean", "sum", "sum_sqrt")[n % 3]
        lines.append(f"{n}\ttrack{n}\t{file.absolute()}\t384\t64\t{scale}\t{statistic}\t{n}")
    path.write_text("\n".join(lines) + "\n")


def write_pileup(path: Path, lengths: dict[str, int], seed: int, intervals: int) -> None:
    """The depth of 50 bp reads, with about this many intervals in a million bases."""
    random, reads = np.random.default_rng(seed), float(intervals)
    for _ in range(8):  # reads that start together, or touch, make fewer intervals
        reads *= intervals / (len(_pile_up(random, 4_000_000, reads)[0]) / 4)
    with pyBigWig.open(str(path), "w") as file:
        file.addHeader(list(lengths.items()), maxZooms=0)
        for name, length in lengths.items():
            starts, ends, depths = _pile_up(random, length, reads)
            values = depths * random.uniform(0.02, 0.2)  # as if normalized to reads per million
            for at in range(0, len(starts), 1 << 20):
                part = slice(at, at + (1 << 20))
                names = [name] * len(starts[part])
                found = {"ends": ends[part].tolist(), "values": values[part].tolist()}
                file.addEntries(names, starts[part].tolist(), **found)


def _pile_up(random: np.random.Generator, length: int, reads: float) -> tuple[np.ndarray, ...]:
    """The starts, ends and depths of covered runs. A fifth of the reads lie in peaks."""
    count = int(reads * length / 1e6)
    summits = random.integers(length, size=max(1, length // 50_000))
    heights = random.exponential(size=len(summits))
    peaked = random.choice(summits, count // 5, p=heights / heights.sum())
    peaked += random.normal(0, 150, len(peaked)).astype(np.int64)
    starts = np.concatenate([random.integers(length, size=count - len(peaked)), peaked])
    starts = np.sort(starts.clip(0, length - _READ))
    edges = np.unique(np.concatenate([starts, starts + _READ]))
    depths = starts.searchsorted(edges, "right") - starts.searchsorted(edges - _READ, "right")
    changes = np.diff(depths, prepend=0) != 0
    edges, depths = edges[changes], depths[changes][:-1]
    return edges[:-1][depths > 0], edges[1:][depths > 0], depths[depths > 0]
