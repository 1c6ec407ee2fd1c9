"""The GC content of many windows, from one pass over the genome."""

import numpy as np

from genobeam.core.arrays import Array, Ints
from genobeam.inputs.genome import Genome
from genobeam.windows.homology.bases import Bases

_STRETCH = 1 << 22


def gc_shares(genome: Genome, starts: Ints, ends: Ints) -> Array:
    """G and C among the known bases of stretches on the contigs' axis; 0 where none is known."""
    edges = np.concatenate([starts, ends])
    order = np.argsort(edges)
    below = np.empty_like(edges)
    below[order] = _strong_below(Bases.of(genome), edges[order])
    known = ends - starts - genome.unknown.covered(starts, ends)
    return np.asarray((below[len(starts) :] - below[: len(starts)]) / np.maximum(known, 1))


def _strong_below(bases: Bases, positions: Ints) -> Ints:
    """For sorted positions, a count of G and C that is right between any two in one contig."""
    counts, contigs = np.zeros(len(positions), np.int64), bases.contigs
    for contig in np.unique(bases.contig_at(positions)).tolist():
        low = int(contigs.offsets[contig])
        first, last = positions.searchsorted([low, low + contigs.lengths[contig] + 1])
        total, end = 0, int(positions[last - 1])
        for start in range(int(positions[first]), end, _STRETCH):
            stop = min(start + _STRETCH, end)
            letters = np.frombuffer(bases.letters(np.array([start]), np.array([stop])), np.uint8)
            inside = slice(*positions.searchsorted([start, stop], "right"))
            found = _count_below(letters, np.append(positions[inside] - start, len(letters)))
            counts[inside], total = total + found[:-1], total + int(found[-1])
    return counts


def _count_below(letters: Array, places: Ints) -> Ints:
    is_strong = letters & 0xDB == ord("C")  # C and G, in either case
    packed = np.packbits(is_strong, bitorder="little")
    words = np.append(packed, np.zeros(8 - len(packed) % 8, np.uint8)).view("<u8")
    before = np.append(0, np.cumsum(np.bitwise_count(words), dtype=np.int64))
    masks = (np.uint64(1) << (places & 63).astype(np.uint64)) - np.uint64(1)
    return np.asarray(before[places >> 6] + np.bitwise_count(words[places >> 6] & masks))
