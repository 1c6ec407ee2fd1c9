"""Chooses how finely to search, within a budget of work, and finds the stretches that are alike."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from genobeam.core.arrays import Array, Bools, Ints, search_sorted
from genobeam.core.spans import Spans
from genobeam.windows.groups import run_starts
from genobeam.windows.homology import seeds
from genobeam.windows.homology.bases import Bases
from genobeam.windows.homology.chains import MOST_COPIES, Chains, find_hits, line_up
from genobeam.windows.homology.compare import Matches, compare
from genobeam.windows.leakage import Intervals

DEFAULT_LENGTH = 10_000
DEFAULT_IDENTITY = 0.9
LOWEST_IDENTITY = 0.8
SHORTEST = 32
"""No shorter stretch is a near-copy, unless it is a whole window."""

_HITS_WANTED, _HITS_NEEDED = 16, 4
"""How many hits a copy at the thresholds should give on average, and with how few most are seen."""
_WIDEST_SPACING = 128
_MOST_SEEDS = 1 << 24
_THOROUGH = 4
_CACHED_BASES = 1 << 22
_REPEAT_SEEDS_A_HIT = 5
_BATCH_BASES = 1 << 22
_BREAK_EVEN = 0.11
"""A match runs on through sequence that is up to this much less alike than was asked for."""

Wanted = Callable[[Intervals, Intervals], Bools]
"""Whether a match between each pair of stretches would be of any interest."""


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
    """The share of the seeds that were passed over as too frequent."""
    limits: list[str]
    """How the budget cut the search short, in words for the user."""
    repeat_seeds: Array
    """The positions of the seeds that were too frequent, in order."""
    spacing: int
    """The mean distance between seeds."""


def search(
    bases: Bases,
    covered: Spans,
    length: int,
    identity: float,
    wanted: Wanted | None = None,
    thorough: bool = False,
    cache: str | None = None,
) -> Found:
    """Finds stretches that are alike. Some fall short of the thresholds; `pairs` judges them.

    Args:
        bases: The genome.
        covered: Where to look.
        length: Of the shortest copy to find.
        identity: Of the least similar copy to find.
        wanted: Spares the comparison of stretches that do not matter.
        thorough: Take more seeds and hits, and compare every chain.
        cache: The genome's folder in the cache.
    """
    size, whole = int((covered.ends - covered.starts).sum()), int(bases.contigs.lengths.sum())
    folder = cache if 2 * size >= whole >= _CACHED_BASES else None
    size, effort = whole if folder else size, _THOROUGH if thorough else 1
    seeding = _seeding(size, length, identity, effort * _MOST_SEEDS)
    hits = find_hits(
        seeds.cached_sketch(bases, seeding, folder)
        if folder
        else seeds.sketch(bases, covered, seeding),
        bases.position_bits,
        effort * (1_500_000 + size // 600),
    )
    survival = identity**seeding.k
    between_hits = round(max(seeding.spacing, seeding.k / 2) / survival)
    reach = min(max(6 * between_hits, length // 2), length)
    shortest = min(length - 8 * between_hits, length // 2)
    chains = line_up(hits, bases, max(length // 16, 8), max(reach, 2 * between_hits), shortest)
    chains = chains.take(~_is_repeat(chains, hits.repeats, reach if shortest <= 0 else 0))
    if wanted:
        sides = (chains.extent(chains.a), chains.extent(chains.b))
        ours, theirs = ((low - reach // 2, high + reach // 2) for low, high in sides)
        chains = chains.take(wanted(ours, theirs))

    low, high = chains.extent(chains.a)
    best_first = np.argsort(-chains.sizes, kind="stable")
    costs = (high - low + 2 * reach)[best_first]
    spent = np.cumsum(costs) - costs
    affordable = len(chains) if thorough else np.searchsorted(spent, 15_000_000 + size // 80)
    batches = np.split(best_first[:affordable], run_starts(spent[:affordable] // _BATCH_BASES)[1:])
    tile = min(max(length // 10, 8), 64)
    parts = [
        compare(chains.take(batch), bases, tile, reach, 1 - identity + _BREAK_EVEN)
        for batch in batches
        if len(batch)
    ]

    limits = []
    if seeding.spacing > 1 and length * survival / seeding.spacing < _HITS_NEEDED:
        limits.append(f"one {seeding.k}-mer in {seeding.spacing} was looked up")
    if hits.copies < MOST_COPIES:
        limits.append(f"sequence with more than {hits.copies} copies was skipped")
    if affordable < len(chains):
        limits.append(f"the best {affordable:,} of {len(chains):,} candidates were compared")
    return Found(Matches.joined(parts), tile, hits.skipped, limits, hits.repeats, seeding.spacing)


def _seeding(size: int, length: int, identity: float, most_seeds: int) -> seeds.Seeding:
    """Seeds are long enough to be rare by chance, and as sparse as the thresholds allow."""
    k = 2 * math.ceil(math.log(64 * max(size, 1), 16))
    k = min(max(k, 20 if length >= 2000 else 12), 24)
    enough = 2 ** math.floor(math.log2(max(length * identity**k / _HITS_WANTED, 1)))
    affordable = 2 ** math.ceil(math.log2(max(size / most_seeds, 1)))
    return seeds.Seeding(k, min(max(enough, affordable), _WIDEST_SPACING))


def _is_repeat(chains: Chains, repeats: Array, margin: int) -> Bools:
    """Two members of a large family share a few rare seeds by chance, among many frequent ones."""
    low, high = chains.extent(chains.a)
    edges = np.stack([low - margin // 2, high + margin // 2]).clip(0, np.iinfo(repeats.dtype).max)
    before, through = (search_sorted(repeats, side) for side in edges.astype(repeats.dtype))
    return np.asarray(through - before > _REPEAT_SEEDS_A_HIT * chains.sizes)
