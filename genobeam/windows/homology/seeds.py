"""Reads the bases of a genome and samples its k-mers, so that copies on either strand share seeds.

A k-mer is a seed if its middle has purines on the left and pyrimidines on the right. That
pattern is its own reverse complement, and is as frequent in an AT-rich genome as in any other.

A sketch is a sorted array with one uint64 for each seed: from the top, a hash that both strands
share, the position of the seed's middle, and one bit for its strand.
"""

import os
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from itertools import pairwise
from typing import Self

import numpy as np
import xxhash
from numpy.lib.stride_tricks import sliding_window_view

from genobeam import storage
from genobeam.arrays import Array, Ints, run_starts
from genobeam.errors import GenobeamError
from genobeam.inputs.contigs import Contigs
from genobeam.inputs.genome import Genome
from genobeam.intervals import Spans, expand

UNKNOWN = 4
"""The code of any letter but A, C, G and T, which are 0 to 3."""
_CODES = bytes("ACGTacgt".find(chr(n)) % 4 if n in b"ACGTacgt" else UNKNOWN for n in range(256))
_PAGE = 1 << 16


@dataclass(frozen=True)
class Bases:
    """A local file of letters. Positions are on the common axis of its contigs."""

    path: str
    contigs: Contigs
    byte_offsets: Ints
    line_widths: Ints

    @classmethod
    def of(cls, genome: Genome) -> Self:
        return cls(genome.clean_path, genome.contigs, genome.byte_offsets, genome.line_widths)

    @property
    def whole(self) -> Spans:
        return Spans.union(self.contigs.offsets, self.contigs.offsets + self.contigs.lengths)

    @property
    def position_bits(self) -> int:
        return int(self.contigs.offsets[-1] + self.contigs.lengths[-1]).bit_length()

    def contig_at(self, positions: Array) -> Ints:
        return np.searchsorted(self.contigs.offsets, positions, "right") - 1

    def letters(self, starts: Ints, ends: Ints) -> bytes:
        """Stretches joined end to end. They are in order, and each lies in one contig."""
        contig = self.contig_at(starts)
        firsts, lasts = self._byte(contig, starts), self._byte(contig, ends - 1) + 1
        pages, pieces = [*run_starts(firsts // _PAGE).tolist(), len(starts)], []
        spans = list(zip(firsts.tolist(), lasts.tolist(), strict=True))
        with open(self.path, "rb") as file:
            for low, high in pairwise(pages):
                origin = file.seek(spans[low][0])
                page = file.read(spans[high - 1][1] - origin)
                pieces += [page[first - origin : last - origin] for first, last in spans[low:high]]
        letters = b"".join(pieces).replace(b"\n", b"")
        if len(letters) != (ends - starts).sum():
            raise GenobeamError(
                f"{self.path} does not match its index. "
                "Run 'genobeam cache --clear', then the command again."
            )
        return letters

    def _byte(self, contig: Ints, positions: Ints) -> Ints:
        within = positions - self.contigs.offsets[contig]
        return self.byte_offsets[contig] + within + within // self.line_widths[contig]


class Excerpt:
    """The codes of some stretches, read once. A stretch may reach past the ends of its contig."""

    def __init__(self, bases: Bases, contig: Ints, starts: Ints, ends: Ints, width: int) -> None:
        self._low, self._width = bases.contigs.offsets[contig], width
        self._high = self._low + bases.contigs.lengths[contig]
        firsts, lasts = starts.clip(self._low, self._high), ends.clip(self._low, self._high)
        needed, margin = Spans.union(firsts, lasts), bytes(width)
        read = bases.letters(needed.starts, needed.ends)
        codes = np.frombuffer((margin + read + margin).translate(_CODES), np.uint8)
        self._rows = sliding_window_view(codes, width)
        self._shifts = needed.covered(np.zeros_like(firsts), firsts) + width - firsts

    def rows(self, stretch: Ints, starts: Ints) -> Array:
        """A row of `width` codes from each start in its stretch, unknown outside the contig."""
        low, high, width = self._low[stretch], self._high[stretch], self._width
        rows = self._rows[(starts + self._shifts[stretch]).clip(0, len(self._rows) - 1)]
        cut = np.flatnonzero((starts < low) | (starts + width > high))
        positions = starts[cut, None] + np.arange(width)
        is_inside = (positions >= low[cut, None]) & (positions < high[cut, None])
        rows[cut] = np.where(is_inside, rows[cut], UNKNOWN)
        return np.asarray(rows)


_VERSION = 1
_BATCH_SEEDS = 1 << 15
_FEWEST_BATCH_BASES = 1 << 19
_MOST_THREADS = 4
_ODD = np.uint64(0x9E3779B97F4A7C15)
_DIGEST_BYTES = 8


@dataclass(frozen=True)
class Seeding:
    k: int
    """Even, and at most 24."""
    spacing: int
    """The mean distance between seeds, a power of two."""


def sketch(bases: Bases, spans: Spans, seeding: Seeding) -> Array:
    """The seeds that lie wholly in these spans."""
    size = max(_BATCH_SEEDS * seeding.spacing, _FEWEST_BATCH_BASES)
    owner, step = expand(0, -((spans.starts - spans.ends) // size))
    starts = spans.starts[owner] + step * size
    ends = np.minimum(starts + size + seeding.k - 1, spans.ends[owner])
    batches = run_starts((np.cumsum(ends - starts) - (ends - starts)) // size)

    def of_batch(edges: tuple[int, int]) -> Array:
        return _seeds(bases, starts[slice(*edges)], ends[slice(*edges)], seeding)

    content = bytearray()  # grows in place, where joining arrays would need twice the memory
    with ThreadPoolExecutor(min(os.cpu_count() or 1, _MOST_THREADS)) as pool:
        for part in pool.map(of_batch, pairwise([*batches.tolist(), len(starts)])):
            content += part.data
    seeds = np.frombuffer(content, np.uint64)
    seeds.sort()
    return seeds


def cached_sketch(bases: Bases, seeding: Seeding, folder: str) -> Array:
    """The sketch of a whole genome, kept in its folder of the cache."""
    path = storage.join(folder, f"sketch-{_VERSION}-{seeding.k}-{seeding.spacing}.seeds")
    with suppress(OSError):
        content = memoryview(storage.read(path))
        if xxhash.xxh3_64_digest(content[_DIGEST_BYTES:]) == content[:_DIGEST_BYTES]:
            return np.frombuffer(content[_DIGEST_BYTES:], np.uint64)
    seeds = sketch(bases, bases.whole, seeding)
    with suppress(OSError), storage.publish(path) as file:  # a full cache only costs time
        file.write(xxhash.xxh3_64_digest(seeds.data))
        file.write(seeds.data)
    return seeds


def _seeds(bases: Bases, starts: Ints, ends: Ints, seeding: Seeding) -> Array:
    k, half = seeding.k, seeding.k // 2
    letters = np.frombuffer(bases.letters(starts, ends), np.uint8)
    if len(letters) < k:
        return np.zeros(0, np.uint64)
    # In ASCII of either case, bit 1 is set in C and G, and bit 2 in G and T.
    strong, keto = (np.packbits(letters & bit, bitorder="little") for bit in (2, 4))
    at = _anchors(strong ^ keto, len(letters) - k + 1, seeding)

    piece_ends = np.cumsum(ends - starts)
    counts = np.diff(np.searchsorted(at, piece_ends), prepend=0)
    is_whole = at + k <= np.repeat(piece_ends, counts)
    middles = (at + np.repeat(ends - piece_ends + half, counts)).view(np.uint64)

    strong, keto = _words(strong, at), _words(keto, at)
    mask, mirrored = np.uint32((1 << half) - 1), _mirrored(half)
    # The left half is reverse-complemented, so that on the other strand the halves trade places.
    left = mirrored.take(strong & mask) << half | mirrored.take(~keto & mask)
    right = (strong >> half & mask) << half | keto >> half & mask
    kmers = np.minimum(left, right).astype(np.uint64) << k | np.maximum(left, right)
    shift = bases.position_bits + 1
    seeds = kmers * _ODD >> shift << shift | middles << 1 | (left > right)
    return np.asarray(seeds[is_whole])


def _anchors(pyrimidines: Array, count: int, seeding: Seeding) -> Ints:
    """Where seeds start. Each condition on the bases around the middle halves their number.

    `pyrimidines` has a bit for each base, so 64 places are tested at a time.
    """
    words = np.append(pyrimidines, np.zeros(16 - len(pyrimidines) % 8, np.uint8)).view("<u8")

    def ahead(bases: int) -> Array:
        return np.asarray(words[:-1] >> bases | words[1:] << 64 - bases)

    half, conditions = seeding.k // 2, seeding.spacing.bit_length() - 1
    are_seeds = ~np.zeros(len(words) - 1, "<u8")
    for step in range((conditions + 1) // 2):
        left, right = ahead(half - 1 - step), ahead(half + step)
        are_seeds &= ~left & right if step < conditions // 2 else left ^ right
    is_seed = np.unpackbits(are_seeds.view(np.uint8), count=count, bitorder="little")
    return np.flatnonzero(is_seed.view(bool))


def _words(bits: Array, at: Ints) -> Array:
    """At least 25 bits from each of these places on."""
    padded = np.append(bits, np.zeros(3, np.uint8))
    words: Array = np.ndarray(len(bits), "<u4", padded.data, strides=(1,))
    return np.asarray(words.take(at >> 3) >> (at & 7).astype(np.uint32))


@cache
def _mirrored(bits: int) -> Array:
    return np.array([int(f"{n:0{bits}b}"[::-1], 2) for n in range(1 << bits)], np.uint32)
