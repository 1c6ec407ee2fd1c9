"""Finds the pairs of windows that are near-copies, from a search's matches or as wholes."""

from collections.abc import Iterator
from itertools import combinations
from typing import NamedTuple, Self

import numpy as np

from genobeam.arrays import Array, Bools, Ints, run_starts
from genobeam.inputs.genome import Genome
from genobeam.intervals import IntervalIndex, Intervals, expand, select
from genobeam.records.encodings import COMPLEMENT_CODES, UNKNOWN_CODE
from genobeam.windows.homology.search import SHORTEST, Excerpt, Found, Thresholds

# A copy that just meets the thresholds is measured a little above or below them.
_IDENTITY_SLACK = 0.005
_LENGTH_SLACK = 0.02
_EDGE_ERRORS = 0.25
"""The share of one tile that may differ because the end tiles overhang the copy."""
_MUCH_LONGER = 1.5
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
    starts, ends = spans
    asked = thresholds.needed(ends - starts)
    needed = asked - np.clip(found.tile, asked * _LENGTH_SLACK, asked / 10).astype(np.int64)
    sides = _Sides(found, shortest=needed.min())
    if not len(sides.starts):
        return []

    # Find each window that holds enough of a side of a match.
    indexes = _indexes(spans, split)
    near = (index.candidates(sides.starts, sides.ends) for index in indexes)
    side, one = map(np.concatenate, zip(*near, strict=True))
    begin, end = _clipped(select(spans, one), (sides.starts[side], sides.ends[side]))
    straddles = straddling & (sides.lengths[side] >= _MUCH_LONGER * (ends - starts)[one])
    divisor = np.where(straddles, _STRADDLING, 1)
    enough = np.flatnonzero((end - begin) * divisor >= needed.min())
    side, one, divisor = side[enough], one[enough], divisor[enough]
    image = sides.image(side, (begin[enough], end[enough]))

    # Pair it with the windows on either hand of where its image starts, on the other side.
    parts = []
    for other in (partner for index in indexes for partner in index.neighbours(image[0])):
        there = _clipped(select(spans, other), image)
        least = np.maximum(np.minimum(needed[one], needed[other]) // divisor, 1)
        at = np.flatnonzero((there[1] - there[0] >= least) & (one != other))
        pairs, tiles = sides.measure(one[at], other[at], side[at], select(there, at))
        slack = _IDENTITY_SLACK + _EDGE_ERRORS * found.tile / np.maximum(pairs.shared, 1)
        is_alike = pairs.identity >= thresholds.identity - slack
        parts.append(pairs.take(is_alike & (pairs.shared >= least[at])))

        # A copy may run on into sequence that is less alike, which lowers the whole's identity.
        count = -(-np.minimum(asked[pairs.one], asked[pairs.other]) // found.tile)
        weak = np.flatnonzero(~is_alike & (tiles[1] - tiles[0] > count))
        cores = sides.cores(pairs.take(weak), side[at][weak], select(tiles, weak), count[weak])
        parts.append(cores.take(cores.identity >= thresholds.identity))
    return parts


def _clipped(intervals: Intervals, limits: Intervals) -> Intervals:
    return np.maximum(intervals[0], limits[0]), np.minimum(intervals[1], limits[1])


class _Sides:
    """Both sides of each match that is long enough: first every `a`, and then every `b`.

    The tiles of all matches are numbered in one sequence, and run along `a` within a match.
    """

    def __init__(self, found: Found, shortest: int) -> None:
        matches, self._tile = found.matches, found.tile
        long = np.flatnonzero(matches.a_end - matches.a_start >= shortest)
        self.starts = np.append(matches.a_start[long], matches.b_start[long])
        self.ends = np.append(matches.a_end[long], matches.b_end[long])
        self.lengths = self.ends - self.starts
        match, numbers = np.tile(long, 2), np.arange(2 * len(long))
        self._is_a, self._facing = numbers < len(long), np.roll(numbers, len(long))
        self._reverse = matches.reverse[match].astype(bool)
        self._tiles = matches.tiles[match]
        self._first_tile = np.cumsum(matches.tiles)[match] - self._tiles
        self._errors_before = np.append(0, np.cumsum(matches.errors))

    def image(self, side: Ints, parts: Intervals) -> Intervals:
        """Returns what a part of each of these sides is matched with, on the facing side."""
        (begin, end), facing = parts, self._facing[side]
        scale = self.lengths[facing] / self.lengths[side]
        before = np.where(self._reverse[side], self.ends[side] - end, begin - self.starts[side])
        start = self.starts[facing] + np.rint(before * scale).astype(np.int64)
        return start, start + np.rint((end - begin) * scale).astype(np.int64)

    def measure(
        self, one: Ints, other: Ints, side: Ints, there: Intervals
    ) -> tuple[Pairs, Intervals]:
        """Returns the pairs of these windows, and the range of tiles that each pair shares.

        `one` lies on `side`, and `there` is the part of the facing side that `other` holds.
        """
        here = self.image(self._facing[side], there)
        a = np.minimum(side, self._facing[side])
        shares = (np.where(self._is_a[side], here, there) - self.starts[a]) / self.lengths[a]
        places = np.rint(shares.clip(0, 1) * self._tiles[side]).astype(np.int64)
        first, last = self._first_tile[side] + places
        errors = self._errors_before[last] - self._errors_before[first]
        identity = 1 - errors / (np.maximum(last - first, 1) * self._tile)
        shared = np.minimum(here[1] - here[0], there[1] - there[0])
        pairs = Pairs(one, other, shared, identity, self._reverse[side], here[0], there[0])
        return pairs, (first, last)

    def cores(self, pairs: Pairs, side: Ints, tiles: Intervals, count: Ints) -> Pairs:
        """Narrows each pair from its range of tiles to the `count` with the fewest errors."""
        pair, first = expand(tiles[0], tiles[1] - tiles[0] - count + 1)
        errors = self._errors_before[first + count[pair]] - self._errors_before[first]
        best = np.lexsort((errors, pair))[run_starts(pair)]
        size, skipped_a = count * self._tile, (first[best] - tiles[0]) * self._tile
        skipped_b = np.where(pairs.reverse, (pairs.shared - size - skipped_a).clip(0), skipped_a)
        return pairs._replace(
            shared=size,
            identity=1 - errors[best] / size,
            one_start=pairs.one_start + np.where(self._is_a[side], skipped_a, skipped_b),
            other_start=pairs.other_start + np.where(self._is_a[side], skipped_b, skipped_a),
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
