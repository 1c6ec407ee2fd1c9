"""Samples a genome's k-mers as seeds, and pairs the places that share one on either strand.

A k-mer is a seed if its middle has purines on the left and pyrimidines on the right. That
pattern is its own reverse complement, and is as frequent in an AT-rich genome as in any other.

A sketch is a sorted array with one uint64 for each seed: from the top, a hash that both strands
share, the position of the seed's middle, and one bit for its strand.

A rare seed pairs each of its places with every other. A frequent one pairs each place only with
a typical piece of sequence that has it: one whose seeds have the most copies. In a family, that is
the copy which is nearest to them all.
"""

import os
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import lru_cache
from itertools import pairwise
from typing import NamedTuple, Self

import numpy as np

from genobeam.arrays import Array, Bools, Ints, run_starts
from genobeam.inputs.genome import Genome
from genobeam.intervals import Spans, expand
from genobeam.storage import cache

_VERSION = 1
_BATCH_SEEDS = 1 << 15
_FEWEST_BATCH_BASES = 1 << 19
_MOST_THREADS = 4
_ODD = np.uint64(0x9E3779B97F4A7C15)
_FEWEST_COPIES, _MOST_COPIES = 2, 64
"""A seed is rare up to some number of copies between these, as the budget allows."""
_TYPICAL = 0.9
_CHUNK = 1 << 18


@dataclass(frozen=True)
class Seeding:
    """How seeds are sampled."""

    k: int
    """Even, and at most 24."""
    spacing: int
    """The mean distance between seeds, a power of two."""


def sketch(genome: Genome, spans: Spans, seeding: Seeding) -> Array:
    """Returns the sketch of the seeds that lie wholly in these spans."""
    size = max(_BATCH_SEEDS * seeding.spacing, _FEWEST_BATCH_BASES)
    owner, step = expand(0, -((spans.starts - spans.ends) // size))
    starts = spans.starts[owner] + step * size
    ends = np.minimum(starts + size + seeding.k - 1, spans.ends[owner])
    batches = run_starts((np.cumsum(ends - starts) - (ends - starts)) // size)

    def of_batch(edges: tuple[int, int]) -> Array:
        return _seeds(genome, starts[slice(*edges)], ends[slice(*edges)], seeding)

    content = bytearray()  # grows in place, where joining arrays would need twice the memory
    with ThreadPoolExecutor(min(os.cpu_count() or 1, _MOST_THREADS)) as pool:
        for part in pool.map(of_batch, pairwise([*batches.tolist(), len(starts)])):
            content += part.data
    seeds = np.frombuffer(content, np.uint64)
    seeds.sort()
    return seeds


def cached_sketch(genome: Genome, seeding: Seeding) -> Array:
    """Returns the sketch of a whole genome, which is kept in the cache."""
    key, whole = (_VERSION, genome.key, seeding.k, seeding.spacing), genome.contigs.spans()
    content = cache.content("sketches", key, lambda: sketch(genome, whole, seeding).data)
    return np.frombuffer(content, np.uint64)


def _seeds(genome: Genome, starts: Ints, ends: Ints, seeding: Seeding) -> Array:
    """Returns the seeds of some stretches, unsorted."""
    k, half = seeding.k, seeding.k // 2
    letters = np.frombuffer(genome.letters(starts, ends), np.uint8)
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
    shift = genome.position_bits + 1
    seeds = kmers * _ODD >> shift << shift | middles << 1 | (left > right)
    return np.asarray(seeds[is_whole])


def _anchors(pyrimidines: Array, count: int, seeding: Seeding) -> Ints:
    """Returns where seeds start. Each condition on the middle bases halves their number.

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
    """Returns at least 25 bits from each of these places on."""
    padded = np.append(bits, np.zeros(3, np.uint8))
    words: Array = np.ndarray(len(bits), "<u4", padded.data, strides=(1,))
    return np.asarray(words.take(at >> 3) >> (at & 7).astype(np.uint32))


@lru_cache
def _mirrored(bits: int) -> Array:
    """Returns a table of every number of so many bits, with its bits reversed."""
    return np.array([int(f"{n:0{bits}b}"[::-1], 2) for n in range(1 << bits)], np.uint32)


def even_pieces(spans: Spans, size: int) -> Spans:
    """Returns the spans, each cut into equal pieces of about this size."""
    lengths = spans.ends - spans.starts
    counts = np.maximum((lengths + size // 2) // size, 1)
    span, step = expand(0, counts)
    first, length, count = spans.starts[span], lengths[span], counts[span]
    return Spans(first + step * length // count, first + (step + 1) * length // count)


class Hits(NamedTuple):
    """Pairs of a query's position `a` and a target's position `b` that share a seed."""

    a: Array
    b: Array
    reverse: Bools

    def take(self, which: Array) -> Self:
        """Returns some of the hits."""
        return type(self)(self.a[which], self.b[which], self.reverse[which])


@dataclass(frozen=True)
class SeedIndex:
    """The seeds that occur more than once, in a run for each k-mer."""

    positions: Array
    strands: Bools
    firsts: Ints
    """Where each run starts."""
    sorted_positions: Array
    places: Array
    """Each seed's place in `sorted_positions`."""
    weights: Array
    """A running total, along `sorted_positions`, of the logarithm of each seed's copies."""

    @classmethod
    def of(cls, seeds: Array, position_bits: int) -> Self:
        """Indexes a sketch."""
        mask = (1 << position_bits) - 1
        parts = [(np.zeros(0, np.min_scalar_type(mask)), np.zeros(0, bool), np.zeros(0, np.int64))]
        for chunk, counts in _runs(seeds, position_bits):
            shared = chunk[np.repeat(counts > 1, counts)]
            positions = (shared >> 1 & mask).astype(parts[0][0].dtype)
            parts.append((positions, (shared & 1).astype(bool), counts[counts > 1]))
        positions, strands, counts = map(np.concatenate, zip(*parts, strict=True))
        del parts, seeds
        keys = positions.astype(np.uint64)  # sorting these is several times faster than argsort
        keys <<= 64 - position_bits
        keys |= np.arange(len(keys), dtype=np.uint32)
        keys.sort()
        keys &= (1 << 64 - position_bits) - 1
        order, places = keys.view(np.int64), np.empty(len(keys), np.uint32)
        places[order] = np.arange(len(order), dtype=np.uint32)
        weights = np.zeros(len(order) + 1, np.uint32)
        weights[1:] = np.repeat((2 * np.log2(counts)).astype(np.uint8), counts)[order]
        np.cumsum(weights, out=weights)
        return cls(
            positions, strands, np.cumsum(counts) - counts, positions[order], places, weights
        )

    def hits(
        self, queries: Spans, targets: Spans, focus: Spans | None, most_hits: int
    ) -> tuple[Hits, int]:
        """Returns the hits from queries to targets, and how many query seeds were frequent.

        Args:
            queries: If they are `targets` itself, a pair of places gives one hit and not two.
            targets: Where to look for the queries' seeds.
            focus: Only the k-mers that occur here are used.
            most_hits: The budget for rare seeds.
        """
        theirs = self._piece_of(targets)
        ours = theirs if queries is targets else self._piece_of(queries)
        asking, offered = self._count(ours >= 0), self._count(theirs >= 0)
        if focus is not None:
            asking *= self._count(self._piece_of(focus) >= 0) > 0
        work = asking * offered // (2 if queries is targets else 1)
        totals = np.cumsum(np.bincount(offered.clip(0, _MOST_COPIES + 1), work, _MOST_COPIES + 2))
        copies = max(int(np.searchsorted(totals[:-1], most_hits, "right")) - 1, _FEWEST_COPIES)

        parts = [Hits(self.positions[:0], self.positions[:0], self.strands[:0])]
        for run, seed in self._members((work > 0) & (offered <= copies)):
            query, target = np.flatnonzero(ours[seed] >= 0), seed[theirs[seed] >= 0]
            counts = np.bincount(run[theirs[seed] >= 0])
            owner, at = expand((np.cumsum(counts) - counts)[run[query]], counts[run[query]])
            one, other = seed[query][owner], target[at]
            is_kept = one > other if queries is targets else one != other
            parts.append(self._between(one[is_kept], other[is_kept]))
        is_frequent = (work > 0) & (offered > copies)
        low, high = self._within(targets)
        weights = np.append((self.weights[high] - self.weights[low]).astype(np.int64), -1)
        for run, seed in self._members(is_frequent):
            parts.append(self._to_typical(run, seed, ours[seed], theirs[seed], weights))
        hits = Hits(*map(np.concatenate, zip(*parts, strict=True)))
        return hits, int(asking[is_frequent].sum())

    def _to_typical(
        self, run: Ints, seed: Ints, piece: Array, target: Array, weights: Ints
    ) -> Hits:
        """Pairs each query with the first target in its run that has nearly the highest weight.

        Taking the first keeps to one strain along a genome, so that chains are long. In a tandem
        repeat a piece has a seed many times, and these are paired off in order.
        """
        weight = weights[target]
        fit = np.flatnonzero(weight >= _TYPICAL * np.maximum.reduceat(weight, run_starts(run))[run])
        best = np.flatnonzero(target == target[fit[run_starts(run[fit])]][run])
        counts = np.bincount(run[best])
        firsts = run_starts(run, piece)
        nth = np.arange(len(run)) - np.repeat(firsts, np.diff(firsts, append=len(run)))
        first, count = best[np.cumsum(counts) - counts][run], counts[run]
        nth = np.minimum(nth, count - 1)
        is_opposite = self.strands[seed] != self.strands[seed[first]]
        other = seed[first + np.where(is_opposite, count - 1 - nth, nth)]
        is_kept = (piece >= 0) & (seed != other)
        return self._between(seed[is_kept], other[is_kept])

    def _between(self, one: Ints, other: Ints) -> Hits:
        reverse = self.strands[one] != self.strands[other]
        return Hits(self.positions[one], self.positions[other], reverse)

    def _members(self, is_chosen: Bools) -> Iterator[tuple[Ints, Ints]]:
        """Yields the seeds of the chosen runs in parts, each with its run's number in the part."""
        firsts = self.firsts[is_chosen]
        counts = np.diff(self.firsts, append=len(self.positions))[is_chosen]
        edges = run_starts((np.cumsum(counts) - counts) // _CHUNK).tolist()
        for low, high in pairwise([*edges, len(counts)]):
            yield expand(firsts[low:high], counts[low:high])

    def _count(self, is_counted: Bools) -> Ints:
        return np.add.reduceat(is_counted, self.firsts, dtype=np.int32).astype(np.int64)

    def _within(self, pieces: Spans) -> tuple[Ints, Ints]:
        """Returns the range of each piece in `sorted_positions`."""
        edges = np.array([pieces.starts, pieces.ends], self.positions.dtype)
        low, high = self.sorted_positions.searchsorted(edges)
        return low, high

    def _piece_of(self, pieces: Spans) -> Array:
        """Returns the piece that holds each seed, or -1."""
        edges = np.column_stack(self._within(pieces)).ravel()
        numbers = np.full(len(edges) + 1, -1, np.int32)
        numbers[1::2] = np.arange(len(pieces))
        return np.repeat(numbers, np.diff(edges, prepend=0, append=len(self.places)))[self.places]


def _runs(seeds: Array, position_bits: int) -> Iterator[tuple[Array, Ints]]:
    """Yields parts of a sketch, each with the lengths of its runs of one k-mer."""
    start, below_hash = 0, np.uint64((2 << position_bits) - 1)
    while start < len(seeds):
        last = seeds[min(start + _CHUNK, len(seeds)) - 1]
        end = int(np.searchsorted(seeds, last | below_hash, "right"))
        firsts = run_starts(seeds[start:end] >> position_bits + 1)
        yield seeds[start:end], np.diff(firsts, append=end - start)
        start = end
