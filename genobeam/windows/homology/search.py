"""Finds the stretches of some windows that are like stretches of others."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from genobeam.arrays import Array, Bools, Ints, run_starts
from genobeam.intervals import Spans
from genobeam.windows.homology import seeds
from genobeam.windows.homology.chains import (
    Chains,
    Hits,
    Matches,
    Pieces,
    SeedIndex,
    compare,
    line_up,
)
from genobeam.windows.homology.seeds import Bases
from genobeam.windows.leakage import Intervals

DEFAULT_LENGTH = 10_000
DEFAULT_IDENTITY = 0.9
LOWEST_IDENTITY = 0.8
SHORTEST = 32
"""No shorter stretch is a near-copy, unless it is a whole window."""

_HITS_WANTED, _HITS_NEEDED = 16, 3.5
"""How many hits a copy at the thresholds should give on average, and with how few most are seen."""
_WIDEST_SPACING = 128
_CHEAP_SEEDS, _CACHED_SEEDS, _MOST_SEEDS = 1 << 24, 1 << 26, 1 << 29
_CACHED_BASES = 1 << 22
_SCALE = 8
"""Windows whose needed lengths differ by this factor are searched with seeds of their own."""
_CANDIDATES = 2
_SEEDS_A_HIT, _STRONG_HITS = 4, 3
_BATCH_HITS = 1 << 19
_BATCH_BASES = 1 << 22
_BREAK_EVEN = 0.11
"""A match runs on through sequence that is up to this much less alike than was asked for."""


@dataclass(frozen=True)
class Thresholds:
    length: int | None = None
    identity: float = DEFAULT_IDENTITY

    def needed(self, window_lengths: Ints) -> Ints:
        """How many bases a window of each length must share."""
        if self.length is not None:
            return np.full(len(window_lengths), self.length)
        half = (window_lengths // 2).clip(SHORTEST, DEFAULT_LENGTH)
        return np.asarray(np.minimum(half, window_lengths))

    def common_length(self, window_lengths: Ints) -> int | None:
        """What nearly all of them must share. One that its contig's end cuts short needs less."""
        needed = self.needed(window_lengths)
        return int(needed.max()) if np.mean(needed == needed.max()) > 0.8 else None


class Found(NamedTuple):
    matches: Matches
    tile: int
    """The bases in each tile of the matches, and so the precision of their ends."""
    repeats: float
    """The share of the queries' seeds that were paired only with a most typical copy."""
    is_exhaustive: bool
    """Every two places that share seeds were compared."""


class Search:
    """The seeds of a genome, sampled finely enough to find copies of one length and identity."""

    def __init__(
        self, bases: Bases, covered: Spans, length: int, identity: float, cache: str | None
    ) -> None:
        """`cache` is the genome's folder in the cache."""
        self._bases, self._length, self._identity = bases, length, identity
        self._size = int((covered.ends - covered.starts).sum())
        self._seeding = seeding = _seeding(self._size, length, identity)
        whole = int(bases.contigs.lengths.sum())
        if not (
            2 * self._size >= whole >= _CACHED_BASES and whole <= seeding.spacing * _CACHED_SEEDS
        ):
            cache = None
        self._index = SeedIndex.of(
            seeds.cached_sketch(bases, seeding, cache)
            if cache
            else seeds.sketch(bases, covered, seeding),
            bases.position_bits,
        )

    def run(self, tasks: list[tuple[Spans, Spans]], focus: Spans | None = None) -> Found:
        """Finds stretches that are alike. Some fall short of the thresholds; `pairs` judges them.

        Args:
            tasks: Queries, each with the targets in which to look for their copies.
            focus: Only copies with a side here are of interest.
        """
        most_hits = (1_500_000 + self._size // 600) // len(tasks)
        most_bases = (15_000_000 + self._size // 80) // len(tasks)
        tile, break_even = min(max(self._length // 10, 8), 64), 1 - self._identity + _BREAK_EVEN
        parts, frequent, asked, is_exhaustive = [], 0, 0, True
        for queries, targets in tasks:
            theirs = Pieces.of(targets, 2 * self._length)
            ours = theirs if queries is targets else Pieces.of(queries, 2 * self._length)
            hits, repeats = self._index.hits(ours, theirs, focus, most_hits)
            frequent, asked = frequent + repeats, asked + int((ours.ends - ours.starts).sum())
            for own, batch in _batches(hits, ours, self._length):
                chains, reach, is_strong = self._chains(batch, own, repeats > 0)
                costs = 2 * reach - np.subtract(*chains.extent(chains.a))
                budget = most_bases * len(batch.a) // len(hits.a)
                chosen = _best(chains, is_strong, own, costs, budget)
                is_exhaustive &= len(chosen) == len(chains)
                cuts = run_starts(np.cumsum(costs[chosen]) // _BATCH_BASES)
                parts += [
                    compare(chains.take(some), self._bases, tile, reach[some], break_even)
                    for some in np.split(chosen, cuts)[1:]
                ]
        share = min(frequent * self._seeding.spacing / max(asked, 1), 1)
        return Found(Matches.joined(parts), tile, share, is_exhaustive and not frequent)

    def _chains(self, hits: Hits, pieces: Pieces, has_families: bool) -> tuple[Chains, Ints, Bools]:
        """Returns the chains that may be copies, how far to follow each, and which are strong."""
        length, k, spacing = self._length, self._seeding.k, self._seeding.spacing
        between_hits = round(max(spacing, k / 2) / self._identity**k)
        reach = min(max(6 * between_hits, length // 2), length)
        shortest = min(length - 8 * between_hits, length // 2)
        drift, gap = max(length // 8, min(length // 4, 256)), max(reach, 2 * between_hits)
        chains = line_up(hits, self._bases, drift, gap, singles=shortest <= 0)
        low, high = chains.extent(chains.a)
        coverage = _coverage(hits, pieces, low)
        # The typical copy may change along a family, which leaves several short chains.
        is_dense = has_families & (coverage * spacing >= length / 2)
        expected = length * self._identity**k / max(spacing, k / 2)
        kept = ((high - low >= shortest) | is_dense) & (chains.sizes >= int(0.4 * expected))
        # Two members of a large family share a rare seed or two by chance, among many others.
        is_strong = chains.sizes >= np.minimum(coverage / _SEEDS_A_HIT, _STRONG_HITS)
        return chains.take(kept), np.where(is_dense, length, reach)[kept], is_strong[kept]


def scales(thresholds: Thresholds, spans: Intervals) -> list[tuple[int, Array, Array | None]]:
    """Divides windows of very different lengths among searches, the shortest first.

    Returns:
        For each search, the length of the shortest copy, the windows that are long enough to take
        part, and those of them that no later search has, or None in the last.
    """
    needed = np.maximum(thresholds.needed(spans[1] - spans[0]), SHORTEST)
    found: list[tuple[int, Array, Array | None]] = []
    windows = np.arange(len(needed))
    while len(windows):
        length = int(needed[windows].min())
        is_later = needed[windows] >= _SCALE * length
        found.append((length, windows, windows[~is_later] if is_later.any() else None))
        windows = windows[is_later]
    return found


def limit(covered: Spans, length: int, identity: float) -> str | None:
    """Says in words if so much sequence needs more seeds than memory can be expected to hold."""
    seeding = _seeding(int((covered.ends - covered.starts).sum()), length, identity)
    if seeding.spacing > max(length * identity**seeding.k / _HITS_NEEDED, 1):
        return f"one {seeding.k}-mer in {seeding.spacing} was looked up"
    return None


def _seeding(size: int, length: int, identity: float) -> seeds.Seeding:
    """Seeds are long enough to be rare by chance, and as sparse as the thresholds allow."""
    k = 2 * math.ceil(math.log(64 * max(size, 1), 16))
    k = min(max(k, 20 if length >= 2000 else 12), 24)
    wanted, needed = (
        2 ** math.floor(math.log2(max(length * identity**k / hits, 1)))
        for hits in (_HITS_WANTED, _HITS_NEEDED)
    )
    cheap, possible = (
        2 ** math.ceil(math.log2(max(size / most, 1))) for most in (_CHEAP_SEEDS, _MOST_SEEDS)
    )
    spacing = max(wanted, min(cheap, needed)) if possible <= needed else cheap
    return seeds.Seeding(k, min(spacing, _WIDEST_SPACING))


def _batches(hits: Hits, pieces: Pieces, margin: int) -> Iterator[tuple[Pieces, Hits]]:
    """Runs of pieces, each with the hits that start in it or within `margin` of it."""
    count = min(-(-len(hits.a) // _BATCH_HITS), 64)
    sample = np.sort(hits.a[:: max(len(hits.a) >> 14, 1)])
    firsts = pieces.ends.searchsorted(sample[np.arange(1, count) * len(sample) // max(count, 1)])
    for low, high in pairwise(np.unique([0, *firsts, len(pieces.ends)]) if count else []):
        start, end = int(pieces.starts[low]) - margin, int(pieces.ends[high - 1]) + margin
        own = Pieces(pieces.starts[low:high], pieces.ends[low:high])
        yield own, hits.take(np.flatnonzero((hits.a >= start) & (hits.a < end)))


def _coverage(hits: Hits, pieces: Pieces, places: Ints) -> Ints:
    """How many seeds have a hit in the piece of each of these places."""
    seeded = np.sort(hits.a)
    before, through = seeded[run_starts(seeded)].searchsorted(np.array(pieces, seeded.dtype))
    return np.asarray((through - before)[(pieces.starts.searchsorted(places, "right") - 1).clip(0)])


def _best(chains: Chains, is_strong: Bools, pieces: Pieces, costs: Ints, budget: int) -> Ints:
    """Chooses the chains to compare, given the bases that each would cost.

    These are the chain with the most hits in each piece; if they are strong, the next few and the
    best in each quarter of a piece; and then, within the budget, those with the most hits of all.
    """
    piece = (pieces.starts.searchsorted(chains.a, "right") - 1).clip(0)
    start, size = pieces.starts[piece], (pieces.ends - pieces.starts)[piece]
    quarter = (chains.a - start) * 4 // size
    own = np.flatnonzero((quarter >= 0) & (quarter < 4))
    chain, piece = np.repeat(np.arange(len(chains)), chains.sizes)[own], piece[own]
    is_needed = np.zeros(len(chains), bool)
    for cell, count, is_fit in (
        (piece, 1, True),
        (piece, _CANDIDATES, is_strong),
        (4 * piece + quarter[own], 1, is_strong),
    ):
        firsts = run_starts(chain, cell)
        votes = np.diff(firsts, append=len(cell))
        ranked = firsts[np.argsort((cell[firsts] << 32) - votes, kind="stable")]
        is_leading = np.ones(len(ranked), bool)
        is_leading[count:] = cell[ranked[count:]] != cell[ranked[:-count]]
        is_needed |= is_fit & (np.bincount(chain[ranked[is_leading]], minlength=len(chains)) > 0)
    order = np.argsort(np.where(is_needed, -np.inf, -chains.sizes), kind="stable")
    affordable = np.searchsorted(np.cumsum(costs[order]), budget)
    return np.sort(order[: max(affordable, is_needed.sum())])
