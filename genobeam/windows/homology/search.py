"""Finds the stretches of some windows that are like stretches of others.

The hits of shared seeds are lined up into chains, and the best chains are compared base for base.
A hit's diagonal is `b - a`, or `b + a` if the two places are on opposite strands, so the hits of
one copy have nearly the same diagonal.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass, fields
from functools import cached_property
from itertools import pairwise
from typing import NamedTuple, Self

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from genobeam.arrays import Array, Bools, Ints, connected, run_starts
from genobeam.inputs.genome import Genome
from genobeam.intervals import Intervals, Spans, expand, ranges, select
from genobeam.records.encodings import COMPLEMENT, ENCODINGS, UNKNOWN_CODE
from genobeam.windows.homology.seeds import (
    Hits,
    SeedIndex,
    Seeding,
    cached_sketch,
    even_pieces,
    sketch,
)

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
_CHUNK = 1 << 18
_LANES = 1 << 14
_MOST_GAPS = 0.1
"""The errors taken back in a chain, for each base in its good tiles. Without a limit, scattered
microsatellites would pass for one copy with many gaps."""


@dataclass(frozen=True)
class Thresholds:
    """How long and how alike a shared stretch has to be, to make two windows near-copies."""

    length: int | None = None
    identity: float = DEFAULT_IDENTITY

    def needed(self, window_lengths: Ints) -> Ints:
        """Returns how many bases a window of each length must share."""
        if self.length is not None:
            return np.full(len(window_lengths), self.length)
        half = (window_lengths // 2).clip(SHORTEST, DEFAULT_LENGTH)
        return np.asarray(np.minimum(half, window_lengths))

    def common_length(self, window_lengths: Ints) -> int | None:
        """Returns the bases that nearly all of these windows must share, if they agree."""
        needed = self.needed(window_lengths)
        return int(needed.max()) if np.mean(needed == needed.max()) > 0.8 else None


@dataclass(frozen=True)
class Matches:
    """Stretches that are alike. Positions within one are matched in proportion."""

    a_start: Ints
    a_end: Ints
    b_start: Ints
    b_end: Ints
    reverse: Bools
    tiles: Ints
    errors: Array
    """The differences in each tile, match after match, in the order of `a`."""

    @classmethod
    def joined(cls, parts: list[Self]) -> Self:
        """Returns the matches of all the parts."""
        nothing = np.zeros(0, np.uint8)
        columns = ([getattr(part, field.name) for part in parts] for field in fields(cls))
        return cls(*(np.concatenate(column or [nothing]) for column in columns))


class Found(NamedTuple):
    """What one search found."""

    matches: Matches
    tile: int
    """The bases in each tile of the matches, and so the precision of their ends."""
    repeats: float
    """The share of the queries' seeds that were paired only with a most typical copy."""
    is_exhaustive: bool
    """Every two places that share seeds were compared."""


@dataclass(frozen=True)
class Chains:
    """Hits, chain after chain, and in order of `a` within each. A chain joins two contigs."""

    a: Ints
    b: Ints
    reverse: Bools
    firsts: Ints

    def __len__(self) -> int:
        return len(self.firsts)

    @cached_property
    def sizes(self) -> Ints:
        """The number of hits in each chain."""
        return np.diff(self.firsts, append=len(self.a))

    def extent(self, side: Ints) -> tuple[Ints, Ints]:
        """Returns the lowest and the highest of each chain's `a` or `b`."""
        return np.minimum.reduceat(side, self.firsts), np.maximum.reduceat(side, self.firsts)

    def take(self, which: Array) -> Self:
        """Returns some of the chains."""
        sizes = self.sizes[which]
        hits = ranges(self.firsts[which], sizes)
        return type(self)(self.a[hits], self.b[hits], self.reverse[hits], np.cumsum(sizes) - sizes)


def searches(genome: Genome, windows: Intervals, thresholds: Thresholds) -> Iterator["Search"]:
    """Yields the searches that cover some windows, the one for the shortest copies first.

    There are several only if the windows have very different lengths.
    """
    needed = np.maximum(thresholds.needed(windows[1] - windows[0]), SHORTEST)
    while len(needed):
        length = int(needed.min())
        is_later = needed >= _SCALE * length
        focus = Spans.union(*select(windows, ~is_later)) if is_later.any() else None
        yield Search(genome, Spans.union(*windows), focus, length, thresholds.identity)
        windows, needed = select(windows, is_later), needed[is_later]


class Search:
    """A search for copies of one length and identity, with seeds sampled finely enough for it."""

    def __init__(
        self, genome: Genome, covered: Spans, focus: Spans | None, length: int, identity: float
    ) -> None:
        """Takes the bases to search and, if not all, those where a copy must have one side."""
        self._genome, self.covered, self._focus = genome, covered, focus
        self.length, self._identity = length, identity
        self._seeding = _seeding(covered.size, length, identity)

    @property
    def limit(self) -> str | None:
        """Words for how the search is cut short, if its seeds would not fit in memory."""
        k, spacing = self._seeding.k, self._seeding.spacing
        if spacing > max(self.length * self._identity**k / _HITS_NEEDED, 1):
            return f"one {k}-mer in {spacing} was looked up"
        return None

    @cached_property
    def _index(self) -> SeedIndex:
        genome, seeding = self._genome, self._seeding
        whole = int(genome.contigs.lengths.sum())
        is_large = 2 * self.covered.size >= whole >= _CACHED_BASES
        is_cached = genome.key and is_large and whole <= seeding.spacing * _CACHED_SEEDS
        # The sketch has no name here, so that the index can free its memory.
        return SeedIndex.of(
            cached_sketch(genome, seeding) if is_cached else sketch(genome, self.covered, seeding),
            genome.position_bits,
        )

    def run(self, tasks: list[tuple[Spans, Spans]]) -> Found:
        """Finds stretches that are alike, given queries and the targets to search for each.

        Some fall short of the thresholds; `find_pairs` judges them.
        """
        most_hits = (1_500_000 + self.covered.size // 600) // len(tasks)
        most_bases = (15_000_000 + self.covered.size // 80) // len(tasks)
        tile, break_even = min(max(self.length // 10, 8), 64), 1 - self._identity + _BREAK_EVEN
        parts, frequent, asked, is_exhaustive = [], 0, 0, True
        for queries, targets in tasks:
            theirs = even_pieces(targets, 2 * self.length)
            ours = theirs if queries is targets else even_pieces(queries, 2 * self.length)
            hits, repeats = self._index.hits(ours, theirs, self._focus, most_hits)
            frequent, asked = frequent + repeats, asked + ours.size
            for own, batch in _batches(hits, ours, self.length):
                chains, reach, is_strong = self._chains(batch, own, repeats > 0)
                costs = 2 * reach - np.subtract(*chains.extent(chains.a))
                budget = most_bases * len(batch.a) // len(hits.a)
                chosen = _best(chains, is_strong, own, costs, budget)
                is_exhaustive &= len(chosen) == len(chains)
                cuts = run_starts(np.cumsum(costs[chosen]) // _BATCH_BASES)
                parts += [
                    _compare(chains.take(some), self._genome, tile, reach[some], break_even)
                    for some in np.split(chosen, cuts)[1:]
                ]
        share = min(frequent * self._seeding.spacing / max(asked, 1), 1)
        return Found(Matches.joined(parts), tile, share, is_exhaustive and not frequent)

    def _chains(self, hits: Hits, pieces: Spans, has_families: bool) -> tuple[Chains, Ints, Bools]:
        """Returns the chains that may be copies, how far to follow each, and which are strong."""
        length, k, spacing = self.length, self._seeding.k, self._seeding.spacing
        between_hits = round(max(spacing, k / 2) / self._identity**k)
        reach = min(max(6 * between_hits, length // 2), length)
        shortest = min(length - 8 * between_hits, length // 2)
        drift, gap = max(length // 8, min(length // 4, 256)), max(reach, 2 * between_hits)
        chains = _line_up(hits, self._genome, drift, gap, singles=shortest <= 0)
        low, high = chains.extent(chains.a)
        coverage = _coverage(hits, pieces, low)
        # The typical copy may change along a family, which leaves several short chains.
        is_dense = has_families & (coverage * spacing >= length / 2)
        expected = length * self._identity**k / max(spacing, k / 2)
        kept = ((high - low >= shortest) | is_dense) & (chains.sizes >= int(0.4 * expected))
        # Two members of a large family share a rare seed or two by chance, among many others.
        is_strong = chains.sizes >= np.minimum(coverage / _SEEDS_A_HIT, _STRONG_HITS)
        return chains.take(kept), np.where(is_dense, length, reach)[kept], is_strong[kept]


def _seeding(size: int, length: int, identity: float) -> Seeding:
    """Chooses seeds that are long enough to be rare by chance, and as sparse as may be."""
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
    return Seeding(k, min(spacing, _WIDEST_SPACING))


def _batches(hits: Hits, pieces: Spans, margin: int) -> Iterator[tuple[Spans, Hits]]:
    """Yields runs of pieces, each with the hits that start in it or within `margin` of it."""
    count = min(-(-len(hits.a) // _BATCH_HITS), 64)
    sample = np.sort(hits.a[:: max(len(hits.a) >> 14, 1)])
    firsts = pieces.ends.searchsorted(sample[np.arange(1, count) * len(sample) // max(count, 1)])
    for low, high in pairwise(np.unique([0, *firsts, len(pieces)]) if count else []):
        start, end = int(pieces.starts[low]) - margin, int(pieces.ends[high - 1]) + margin
        own = pieces.take(slice(low, high))
        yield own, hits.take(np.flatnonzero((hits.a >= start) & (hits.a < end)))


def _coverage(hits: Hits, pieces: Spans, places: Ints) -> Ints:
    """Returns how many seeds have a hit in the piece of each of these places."""
    seeded = np.sort(hits.a)
    edges = np.array([pieces.starts, pieces.ends], seeded.dtype)
    before, through = seeded[run_starts(seeded)].searchsorted(edges)
    return np.asarray((through - before)[(pieces.starts.searchsorted(places, "right") - 1).clip(0)])


def _best(chains: Chains, is_strong: Bools, pieces: Spans, costs: Ints, budget: int) -> Ints:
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


def _line_up(hits: Hits, genome: Genome, drift: int, gap: int, singles: bool) -> Chains:
    """Chains hits that are within `gap` of each other, and about `drift` in their diagonals.

    A hit that is near no other is a chain only with `singles`.
    """
    bits = genome.position_bits + 1
    band_bits = max(drift.bit_length() - 1, 2 * bits + 1 - 62)  # so that a key fits in 64 bits
    a = hits.a.astype(np.int64)
    keys = np.where(hits.reverse, (1 << bits) + a, (1 << bits - 1) - a)
    keys += hits.b
    keys >>= band_bits
    keys <<= bits
    keys += hits.a
    order = np.argsort(keys)
    keys.sort()
    linked, root = _linked(keys, 1 << bits, min(gap, (1 << bits - 1) - 1))
    if singles:
        roots = np.arange(len(keys))
        roots[linked] = linked[root]
        root = roots
    else:
        order = order[linked]
    a, b = a[order], hits.b[order].astype(np.int64)
    by_chain = np.lexsort((b, root << bits | a))
    a, b, reverse = a[by_chain], b[by_chain], hits.reverse[order[by_chain]]
    firsts = run_starts(root[by_chain], genome.contigs.contig_at(a), genome.contigs.contig_at(b))
    return Chains(a, b, reverse, firsts)


def _linked(keys: Ints, band: int, gap: int) -> tuple[Ints, Ints]:
    """Returns the hits that are near another, on the same diagonals or the next, and their sets."""
    ones, others = [np.zeros(0, np.int64)], [np.zeros(0, np.int64)]
    for first in range(0, len(keys), _CHUNK):
        own = np.arange(first, min(first + _CHUNK, len(keys)))
        above = np.searchsorted(keys, keys[own] + band)
        for near, step in ((own + 1, 0), (above - 1, band), (above, band)):
            near = np.minimum(near, len(keys) - 1)
            is_near = (np.abs(keys[near] - keys[own] - step) <= gap) & (near != own)
            ones.append(own[is_near])
            others.append(near[is_near])
    one, other, is_linked = np.concatenate(ones), np.concatenate(others), np.zeros(len(keys), bool)
    is_linked[one] = is_linked[other] = True
    number, linked = np.cumsum(is_linked) - 1, np.flatnonzero(is_linked)
    return linked, connected(len(linked), number[one], number[other])


def _compare(chains: Chains, genome: Genome, tile: int, reach: Ints, break_even: float) -> Matches:
    """Compares the two sides of each chain.

    Args:
        chains: At least one.
        genome: What they were found in.
        tile: How many bases are aligned at a time; at most 64.
        reach: How far past its outermost hits each chain is followed.
        break_even: A match ends where a larger share of the bases than this differs.
    """
    low, high = chains.extent(chains.a)
    ours, theirs = genome.contigs.contig_at(low), genome.contigs.contig_at(chains.b[chains.firsts])
    offsets, lengths = genome.contigs.offsets[ours], genome.contigs.lengths[ours]
    starts, ends = np.maximum(low - reach, offsets), np.minimum(high + reach, offsets + lengths)
    chain, step = expand(0, -((starts - ends) // tile))
    a = np.minimum(starts[chain] + step * tile, ends[chain] - tile)
    reverse = chains.reverse[chains.firsts][chain]

    # An insertion may lie on either side of a tile, so it is tried in line with both neighbours.
    bits, owner = genome.position_bits + 1, np.repeat(np.arange(len(chains)), chains.sizes)
    keys = (owner << bits) + chains.a
    after = np.searchsorted(keys, (chain << bits) + a + tile // 2)
    first, last = chains.firsts[chain], (chains.firsts + chains.sizes - 1)[chain]
    b, other_b = (
        chains.b[hit] + np.where(reverse, chains.a[hit] - a - tile, a - chains.a[hit])
        for hit in ((after - 1).clip(first, last), after.clip(first, last))
    )

    margin, heads = tile // 4, run_starts(chain)
    lowest = np.minimum.reduceat(np.minimum(b, other_b), heads) - margin
    highest = np.maximum.reduceat(np.maximum(b, other_b), heads) + tile + margin
    patterns = Excerpt(genome, ours, a[heads], ends + tile, tile)
    texts = Excerpt(genome, theirs, lowest, highest, tile + 2 * margin)

    def differences(which: Ints, places: Ints) -> Array:
        errors = np.zeros(len(which), np.uint8)
        for at in range(0, len(which), _LANES):
            part = which[at : at + _LANES]
            pattern = patterns.rows(chain[part], a[part])
            text = texts.rows(chain[part], places[part] - margin)
            opposite = text[reverse[part], ::-1].tobytes().translate(COMPLEMENT)
            text[reverse[part]] = np.frombuffer(opposite, np.uint8).reshape(-1, text.shape[1])
            errors[at : at + _LANES] = _differences(pattern, text, margin)
        return errors

    errors = differences(np.arange(len(a)), b)
    doubtful = np.flatnonzero((errors > tile // 10) & (other_b != b))
    again = differences(doubtful, other_b)
    better = doubtful[again < errors[doubtful]]
    errors[doubtful], b[better] = np.minimum(again, errors[doubtful]), other_b[better]

    hit = (np.searchsorted(keys, (chain << bits) + a) - 1).clip(first, last)
    diagonals = chains.a[hit] + np.where(reverse, chains.b[hit], -chains.b[hit])
    errors -= _due_to_gaps(errors, diagonals, chain, tile)

    kept = np.flatnonzero(_in_good_stretch(round(100 * break_even * tile), errors, chain))
    firsts = run_starts(kept - np.arange(len(kept)), chain[kept])
    a, b = a[kept], b[kept]
    return Matches(
        a[firsts],
        np.maximum.reduceat(a, firsts) + tile,
        np.minimum.reduceat(b, firsts),
        np.maximum.reduceat(b, firsts) + tile,
        reverse[kept][firsts],
        np.diff(firsts, append=len(kept)),
        errors[kept],
    )


class Excerpt:
    """The codes of some stretches, read once. A stretch may reach past the ends of its contig."""

    def __init__(self, genome: Genome, contig: Ints, starts: Ints, ends: Ints, width: int) -> None:
        self._low, self._width = genome.contigs.offsets[contig], width
        self._high = self._low + genome.contigs.lengths[contig]
        firsts, lasts = starts.clip(self._low, self._high), ends.clip(self._low, self._high)
        needed, margin = Spans.union(firsts, lasts), bytes(width)
        read = genome.letters(needed.starts, needed.ends)
        codes = ENCODINGS["index"].encode(margin + read + margin)
        self._rows = sliding_window_view(codes, width)
        self._shifts = needed.covered(np.zeros_like(firsts), firsts) + width - firsts

    def rows(self, stretch: Ints, starts: Ints) -> Array:
        """Returns `width` codes from each start in its stretch, unknown outside the contig."""
        low, high, width = self._low[stretch], self._high[stretch], self._width
        rows = self._rows[(starts + self._shifts[stretch]).clip(0, len(self._rows) - 1)]
        cut = np.flatnonzero((starts < low) | (starts + width > high))
        positions = starts[cut, None] + np.arange(width)
        is_inside = (positions >= low[cut, None]) & (positions < high[cut, None])
        rows[cut] = np.where(is_inside, rows[cut], UNKNOWN_CODE)
        return np.asarray(rows)


def _due_to_gaps(errors: Array, diagonals: Ints, chain: Ints, tile: int) -> Array:
    """Returns each tile's errors to take back, so that a gap counts once whatever its length.

    A gap lies in the last tiles before the diagonal changes. Bases that only `a` has are compared
    with unrelated ones, and about half of them differ.
    """
    due = np.zeros(len(errors), np.uint8)
    firsts = run_starts(chain, diagonals)
    gaps = np.flatnonzero(chain[firsts[1:]] == chain[firsts[:-1]])
    size = diagonals[firsts[gaps + 1]] - diagonals[firsts[gaps]]
    allowed = np.minimum(np.abs(size) - 1, tile // 4 + size.clip(0) * 6 // 10)
    counts = firsts[gaps + 1] - firsts[gaps]
    gap, tiles = expand(firsts[gaps], counts)
    excess = (errors[tiles].astype(np.int64) - tile // 16).clip(0)
    totals = np.cumsum(excess)
    later = totals[np.cumsum(counts) - 1][gap] - totals
    due[tiles] = (allowed[gap] - later).clip(0, excess)
    alike = np.bincount(chain, errors <= tile // 10) * tile * _MOST_GAPS
    share: Array = np.minimum(alike / np.bincount(chain, due).clip(1), 1)
    return np.asarray(due * share[chain], np.uint8)


def _in_good_stretch(allowance: int, errors: Array, chain: Ints) -> Bools:
    """Returns the tiles where a running score, never below 0, is positive from both ends."""
    scores = allowance - 100 * errors.astype(np.int64)
    is_good = np.ones(len(scores), bool)
    for way in (slice(None), slice(None, None, -1)):
        own, firsts = scores[way], run_starts(chain[way])
        steps = own.copy()
        steps[firsts[1:]] -= np.add.reduceat(np.abs(own), firsts)[:-1]  # forgets the chain before
        totals = np.cumsum(steps)
        is_good[way] &= totals > np.minimum.accumulate(totals - own)
    return is_good


def _differences(pattern: Array, text: Array, margin: int) -> Array:
    """Returns, for each row, the fewest edits that turn the pattern into a part of the text."""
    in_line = text[:, margin : margin + pattern.shape[1]]
    errors = ((pattern != in_line) | (pattern == UNKNOWN_CODE)).sum(axis=1, dtype=np.uint8)
    if len(unlike := np.flatnonzero(errors > 1)):
        errors[unlike] = edit_distances(pattern[unlike], text[unlike])
    return np.asarray(errors)


def edit_distances(pattern: Array, text: Array) -> Array:
    """Runs Myers's bit-vector algorithm (1999) on all rows at once. N matches nothing."""
    count, length = pattern.shape
    word = np.min_scalar_type((1 << length) - 1)
    padded = np.full((count, 8 * word.itemsize), UNKNOWN_CODE, np.uint8)
    padded[:, :length] = pattern
    places = np.zeros((UNKNOWN_CODE + 1, count), word)
    for code in range(UNKNOWN_CODE):
        places[code] = np.packbits(padded == code, bitorder="little").view(word)
    up, down = ~np.zeros(count, word), np.zeros(count, word)
    score, best = np.full((2, count), length, word)
    lanes = np.arange(count)
    for column in np.ascontiguousarray(text.T):
        equal = places.take(column.astype(np.intp) * count + lanes)
        level = (((equal & up) + up) ^ up) | equal | down
        rises, falls = down | ~(level | up), up & level
        score += rises >> length - 1 & 1
        score -= falls >> length - 1 & 1
        np.minimum(best, score, out=best)
        rises += rises
        up, down = (falls + falls) | ~(level | rises), rises & level
    return np.asarray(best)
