"""Finds the pairs of windows that are near-copies, from a search's matches or as wholes."""

from collections.abc import Iterator
from itertools import combinations
from typing import NamedTuple, Self

import numpy as np

from genobeam.arrays import Array, Bools, Ints, run_starts
from genobeam.inputs.genome import Genome
from genobeam.intervals import IntervalIndex, Intervals, expand
from genobeam.records.encodings import COMPLEMENT_CODES, UNKNOWN_CODE
from genobeam.windows.homology.search import SHORTEST, Excerpt, Found, Thresholds

# A copy that just meets the thresholds is measured a little above or below them.
_IDENTITY_SLACK = 0.005
_LENGTH_SLACK = 0.02
_EDGE_ERRORS = 0.25
"""The share of one tile that may differ because the end tiles overhang the copy."""
_STRADDLING = 4
"""A window straddles a much longer copy if it holds one part in this many of what it needs."""


class Pairs(NamedTuple):
    """Pairs of windows, each with the longest stretch that it shares."""

    one: Ints
    other: Ints
    shared: Ints
    identity: Array
    reverse: Bools
    one_start: Ints
    """Of the shared stretch, on the common axis."""
    other_start: Ints

    @classmethod
    def joined(cls, parts: list[Self]) -> Self:
        """Returns each pair once, with its longest stretch and its later window as `one`."""
        none = np.zeros(0, np.int64)
        empty = cls(none, none, none, np.zeros(0), np.zeros(0, bool), none, none)
        pairs = cls(*map(np.concatenate, zip(empty, *parts, strict=True)))
        pairs = pairs.turned(pairs.one < pairs.other)
        pairs = pairs.take(np.lexsort((-pairs.shared, pairs.one << 32 | pairs.other)))
        return pairs.take(run_starts(pairs.one, pairs.other))

    def take(self, which: Array) -> Self:
        """Returns some of the pairs."""
        columns: list[Array] = [column[which] for column in self]
        return type(self)(*columns)

    def turned(self, which: Bools) -> Self:
        """Returns the pairs, with the two windows exchanged in these."""
        return self._replace(
            one=np.where(which, self.other, self.one),
            other=np.where(which, self.one, self.other),
            one_start=np.where(which, self.other_start, self.one_start),
            other_start=np.where(which, self.one_start, self.other_start),
        )


def find_pairs(
    found: Found, spans: Intervals, split: Array, thresholds: Thresholds, straddling: bool = False
) -> list[Pairs]:
    """Returns the windows at both ends of the matches, in parts for `Pairs.joined`.

    Both windows may be in one split. Where many windows of a split overlap a copy, only those that
    hold most of it are paired with it. So the pairs grow with the windows, and not their square.

    With `straddling`, windows that share less than they need are paired too, if that is part of a
    copy much longer than they are. Such are the tiles of two strains, which are out of phase.
    """
    matches, (starts, ends) = found.matches, spans
    full = thresholds.needed(ends - starts)
    needed = full - np.clip(found.tile, full * _LENGTH_SLACK, full / 10).astype(np.int64)
    long = np.flatnonzero(matches.a_end - matches.a_start >= needed.min())
    if not len(long):
        return []
    # Each match is taken from both sides: first from `a`, then from `b`.
    low = np.append(matches.a_start[long], matches.b_start[long])
    high = np.append(matches.a_end[long], matches.b_end[long])
    indexes, totals = _indexes(spans, split), np.append(0, np.cumsum(matches.errors))
    first_tiles = np.cumsum(matches.tiles) - matches.tiles

    near = (index.candidates(low, high) for index in indexes)
    side, one = map(np.concatenate, zip(*near, strict=True))
    begin, end = np.maximum(starts[one], low[side]), np.minimum(ends[one], high[side])
    is_part = straddling & (high[side] - low[side] >= 1.5 * (ends - starts)[one])
    divisor = np.where(is_part, _STRADDLING, 1)
    enough = np.flatnonzero((end - begin) * divisor >= needed.min())
    side, one, begin, end, divisor = (x[enough] for x in (side, one, begin, end, divisor))

    def across(side: Ints, begin: Ints, end: Ints) -> tuple[Ints, Ints, Ints]:
        """Returns the other side of each match, and the part of it that these parts match."""
        facing, size = (side + len(long)) % len(low), high[side] - low[side]
        scale = (high[facing] - low[facing]) / size
        before = np.where(
            matches.reverse[long[side % len(long)]], high[side] - end, begin - low[side]
        )
        start = low[facing] + np.rint(before * scale).astype(np.int64)
        return facing, start, start + np.rint((end - begin) * scale).astype(np.int64)

    facing, image_start, image_end = across(side, begin, end)
    parts = []
    for other in (partner for index in indexes for partner in index.neighbours(image_start)):
        there = np.maximum(starts[other], image_start), np.minimum(ends[other], image_end)
        least = np.maximum(np.minimum(needed[one], needed[other]) // divisor, 1)
        at = np.flatnonzero((there[1] - there[0] >= least) & (one != other))
        there = there[0][at], there[1][at]
        _, *here = across(facing[at], *there)
        shared = np.minimum(here[1] - here[0], there[1] - there[0])

        number = side[at] % len(long)
        match, on_a = long[number], np.where(side[at] < len(long), here, there)
        shares = (on_a - low[number]) / (high[number] - low[number])
        first, last = np.rint(shares.clip(0, 1) * matches.tiles[match]).astype(np.int64)
        errors = totals[first_tiles[match] + last] - totals[first_tiles[match] + first]
        identity = 1 - errors / (np.maximum(last - first, 1) * found.tile)
        reverse = matches.reverse[match].astype(bool)
        pairs = Pairs(one[at], other[at], shared, identity, reverse, here[0], there[0])
        slack = _IDENTITY_SLACK + _EDGE_ERRORS * found.tile / np.maximum(shared, 1)
        is_alike = identity >= thresholds.identity - slack
        parts.append(pairs.take(is_alike & (shared >= least[at])))

        # A copy may run on into sequence that is less alike, which lowers the whole's identity.
        tiles = -(-np.minimum(full[one], full[other])[at] // found.tile)
        weak = np.flatnonzero(~is_alike & (last - first > tiles))
        begins, stops = (first_tiles[match] + first)[weak], (first_tiles[match] + last)[weak]
        skipped, fewest = _best_stretch(totals, begins, stops, tiles[weak])
        size, is_on_a = tiles[weak] * found.tile, side[at][weak] < len(long)
        cores = _part_of(pairs.take(weak), skipped * found.tile, size, is_on_a)
        cores = cores._replace(identity=1 - fewest / size)
        parts.append(cores.take(cores.identity >= thresholds.identity))
    return parts


def _best_stretch(totals: Ints, begins: Ints, stops: Ints, tiles: Ints) -> tuple[Ints, Ints]:
    """Returns where in each run so many `tiles` have the fewest errors, and those errors."""
    owner, first = expand(begins, stops - begins - tiles + 1)
    errors = totals[first + tiles[owner]] - totals[first]
    best = np.lexsort((errors, owner))[run_starts(owner)]
    return first[best] - begins, errors[best]


def _part_of(pairs: Pairs, skipped: Ints, size: Ints, is_on_a: Bools) -> Pairs:
    """Returns the pairs with a part of each stretch.

    `skipped` counts along side `a` of the match, which is that of `one` where `is_on_a`.
    """
    on_b = np.where(pairs.reverse, np.maximum(pairs.shared - size - skipped, 0), skipped)
    return pairs._replace(
        shared=size,
        one_start=pairs.one_start + np.where(is_on_a, skipped, on_b),
        other_start=pairs.other_start + np.where(is_on_a, on_b, skipped),
    )


def _indexes(spans: Intervals, split: Array) -> list[IntervalIndex]:
    """Returns an index of the windows of each split and each range of lengths.

    In a common index, one long window would make every stretch seem near all the short ones.
    """
    starts, ends = spans
    kind = split.astype(np.int64) * 32 + np.frexp(ends - starts)[1] // 2
    order = np.argsort(kind << int(ends.max()).bit_length() | starts, kind="stable")
    return [IntervalIndex(spans, part) for part in np.split(order, run_starts(kind[order])[1:])]


def find_identical_windows(
    genome: Genome, spans: Intervals, split: Array, thresholds: Thresholds
) -> list[Pairs]:
    """Returns pairs of nearly identical windows that are too short for the seeds to find.

    A window that has such a copy in another split is paired with at least one there.
    """
    starts, ends = spans
    lengths = ends - starts
    short = np.flatnonzero((lengths < SHORTEST) & (thresholds.needed(lengths).clip(1) <= lengths))
    parts = []
    for width in np.unique(lengths[short]).tolist():
        which = short[lengths[short] == width]
        firsts = starts[which]
        excerpt = Excerpt(genome, genome.contigs.contig_at(firsts), firsts, firsts + width, width)
        codes = excerpt.rows(np.arange(len(which)), firsts)
        one, other, reverse, identity = _alike(codes, split[which], thresholds.identity)
        shared = np.full(len(one), width)
        pairs = Pairs(
            which[one], which[other], shared, identity, reverse, firsts[one], firsts[other]
        )
        parts.append(pairs.take(np.abs(firsts[one] - firsts[other]) >= width))
    return parts


def _alike(codes: Array, split: Array, least: float) -> tuple[Ints, Ints, Array, Array]:
    """Returns the pairs of rows that are alike, whether on opposite strands, and their identity.

    Two rows that differ in few places agree in two of several blocks. So each is compared, base for
    base, with a few that share such a pair of blocks.
    """
    count, width = codes.shape
    opposite = COMPLEMENT_CODES[codes[:, ::-1]]
    strands = np.stack([codes, opposite], axis=1).reshape(2 * count, width)
    words, unknown = np.zeros((2, len(strands)), np.int64)  # two bits for each base
    for column in strands.T:
        words, unknown = words << 2 | column & 3, unknown << 2 | (column == UNKNOWN_CODE)
    low_bits, most_errors = (4**width - 1) // 3, int(width * (1 - least) + 1e-9)
    edges = 4 ** np.linspace(0, width, most_errors + 3).astype(np.int64)

    def errors(one: Ints, other: Ints) -> Array:
        unlike = words[one] ^ words[other]
        unlike = (unlike | unlike >> 1) & low_bits | unknown[one] | unknown[other]
        return np.asarray(np.bitwise_count(unlike))

    found = []
    for first, second in combinations(np.diff(edges).tolist(), 2):
        for one, other in _same_key(words & (first | second), split.repeat(2)):
            kept = (errors(one, other) <= most_errors) & (one // 2 != other // 2)
            later, earlier = np.maximum(one, other)[kept], np.minimum(one, other)[kept]
            # A pair is found on both strands. It is kept with the earlier row on its own strand.
            found.append((later ^ earlier & 1) << 32 | earlier & ~1)
    one, other = np.divmod(np.unique(np.concatenate(found)), 1 << 32)
    return one // 2, other // 2, one % 2 == 1, 1 - errors(one, other) / width


def _same_key(keys: Ints, split: Array) -> Iterator[tuple[Ints, Ints]]:
    """Pairs each row with the one before that has its key, and the first such in each split."""
    order = np.argsort(keys, kind="stable")
    firsts = run_starts(keys[order])
    counts = np.diff(firsts, append=len(keys))
    run, places = expand(firsts[counts > 1], counts[counts > 1])
    rows, follows = order[places], run[1:] == run[:-1]
    yield rows[1:][follows], rows[:-1][follows]
    for number in np.unique(split[rows]):
        leaders, is_in = np.full(len(firsts), len(keys)), split[rows] == number
        np.minimum.at(leaders, run[is_in], rows[is_in])
        has_leader = leaders[run] < len(keys)
        yield rows[has_leader], leaders[run[has_leader]]
