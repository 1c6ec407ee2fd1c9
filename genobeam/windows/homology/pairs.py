"""Finds the pairs of windows at the two ends of matches, and links windows into groups by them."""

from collections.abc import Iterable
from typing import NamedTuple, Self

import numpy as np

from genobeam.arrays import Array, Bools, Ints, connected, join, run_starts
from genobeam.intervals import Intervals
from genobeam.kernels import kernel
from genobeam.windows.homology.search import Matches, Thresholds, measured

_MUCH_LONGER = 1.5
_STRADDLING = 4
"""A window straddles a much longer copy if it holds one part in this many of what it needs."""
_LOOKED_BACK = 8
_MOST = 0.45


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
    def none(cls) -> Self:
        """Returns no pairs."""
        empty = np.zeros(0, np.int64)
        return cls(empty, empty, empty, np.zeros(0), np.zeros(0, bool), empty, empty)

    def distinct(self) -> Self:
        """Returns each pair once, with its longest stretch and its later window as `one`."""
        pairs = self.turned(self.one < self.other)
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


class Links(NamedTuple):
    """How near-copies tie windows together. A set is named by one of its windows."""

    group: Array
    """Each window's set of those that any path of near-copies leads to."""
    column: Array
    """Its set by best matches alone, such as the windows at one place in every strain."""
    straddler: Array
    """Windows that also reach into another column."""
    reached: Array
    """A window of that column, for each."""


class WindowIndex:
    """The windows in order along the axis, within each split and each range of lengths.

    In a common order, one long window would make every stretch seem near all the short ones.
    """

    def __init__(self, spans: Intervals, split: Array | None, thresholds: Thresholds) -> None:
        """With `split`, only windows of different splits are paired."""
        starts, ends = spans
        kind = (np.frexp(ends - starts)[1] // 2).astype(np.int64)
        if split is not None:
            kind += split.astype(np.int64) << 5
        order = np.argsort(kind << int(ends.max()).bit_length() | starts, kind="stable")
        self._order = order.astype(np.int32)
        del order
        firsts = run_starts(kind[self._order])
        sides = kind[self._order[firsts]] >> 5 if split is not None else np.full(len(firsts), -1)
        self._starts, self._ends = starts[self._order], ends[self._order]
        lengths = self._ends - self._starts
        longest = np.maximum.reduceat(lengths, firsts)
        self._kinds = np.column_stack([firsts, np.append(firsts[1:], len(kind)), sides, longest])
        runs = run_starts(lengths)
        needed, _ = measured(thresholds.needed(lengths[runs]), thresholds.identity)
        self._needed = needed.astype(np.int32).repeat(np.diff(runs, append=len(kind)))
        self._least = int(needed.min())

    def rows(self, matches: Matches, straddling: bool = True) -> Ints:
        """Returns a row for each pair of windows that shares enough of a match.

        Where many windows of a split overlap a copy, only those that hold most of it are paired
        with it. So the pairs grow with the windows, and not with their square.

        With `straddling`, windows that share less than they need are paired too, if that is part
        of a copy much longer than they are. Such are the tiles of two strains, out of phase.
        """
        windows = self._starts, self._ends, self._needed, self._kinds
        return _rows(*matches[:5], *windows, self._least, straddling)

    def pairs(self, matches: Matches, straddling: bool = False) -> Pairs:
        """Returns the pairs of `rows`, each once."""
        one, other, shared, match, *starts = self.rows(matches, straddling).T
        found = 1 - matches.errors[match] / matches.bases[match], matches.whole[match] < 0
        one, other = self._order[[one, other]].astype(np.int64)
        return Pairs(one, other, shared, *found, *starts).distinct()

    def links(self, batches: Iterable[Ints]) -> Links:
        """Returns the links that batches of `rows` make, in memory that grows with the windows."""
        count, order = len(self._order), self._order
        root = np.arange(count, dtype=np.int32)
        partners, shares = np.zeros((2, 3, count), np.int32)
        for rows in batches:
            join(root, rows[:, 0].astype(np.int32), rows[:, 1].astype(np.int32))
            _keep_best(rows, self._starts, self._ends, partners, shares)
        own = np.arange(count, dtype=np.int32)
        np.copyto(partners, own, where=shares == 0)
        del shares
        column = connected(count, own, partners[2])
        reaches = column[partners[:2]] != column
        straddlers = np.concatenate([order[which] for which in reaches])
        group, columns = np.empty_like(own), np.empty_like(own)
        group[order], columns[order] = order[connected(count, own, root)], order[column]
        return Links(group, columns, straddlers, order[partners[:2][reaches]])


@kernel
def _rows(
    a_start: Ints,
    a_end: Ints,
    b_start: Ints,
    b_end: Ints,
    whole: Ints,
    starts: Ints,
    ends: Ints,
    needed: Array,
    kinds: Ints,
    least: int,
    straddling: bool,
) -> Ints:
    """Does `WindowIndex.rows`. A row of `kinds` has a range of windows, their split and length."""
    rows = [(0, 0, 0, 0, 0, 0)]
    for side in range(2 * len(whole)):
        at = side >> 1
        start, end, facing, facing_end = a_start[at], a_end[at], b_start[at], b_end[at]
        if side & 1:
            start, end, facing, facing_end = facing, facing_end, start, end
        scale = (facing_end - facing) / max(end - start, 1)
        for first, last, split, longest in kinds:
            for one in range(_after(starts, first, last, start - longest), last):
                if starts[one] >= end:
                    break
                is_long = abs(whole[at]) >= _MUCH_LONGER * (ends[one] - starts[one])
                divisor = _STRADDLING if straddling and is_long else 1
                low, high = max(starts[one], start), min(ends[one], end)
                if (high - low) * divisor < least:
                    continue
                image = facing + round(scale * (end - high if whole[at] < 0 else low - start))
                image_end = image + round(scale * (high - low))
                for other_first, other_last, other_split, _ in kinds:
                    if other_split == split >= 0:
                        continue
                    after = _after(starts, other_first, other_last, image)
                    before = max(after - 1, other_first)
                    for earlier in range(max(before - _LOOKED_BACK, other_first), before):
                        before = earlier if ends[earlier] > ends[before] else before
                    for other in (before, min(after, other_last - 1)):
                        there, there_end = max(starts[other], image), min(ends[other], image_end)
                        shared = min(there_end - there, high - low)
                        if other != one and shared * divisor >= min(needed[one], needed[other]) > 0:
                            skipped = image_end - there_end if whole[at] < 0 else there - image
                            rows.append(
                                (one, other, shared, at, low + round(skipped / scale), there)
                            )
    return np.array(rows)[1:]


@kernel
def _after(starts: Ints, low: int, high: int, position: int) -> int:
    """Returns the first of a sorted range that starts after a position."""
    while low < high:
        middle = (low + high) >> 1
        low, high = (middle + 1, high) if starts[middle] <= position else (low, middle)
    return low


@kernel
def _keep_best(rows: Ints, starts: Ints, ends: Ints, partners: Array, shares: Array) -> None:
    """Notes three partners of each window, and what it shares with them.

    Two are the best earlier ones, for each half of the window. The third is in its column: of
    those that hold most of it, the first along the axis, so that all strains lead to the first.
    """
    for one, other, shared, _, start, other_start in rows:
        if (starts[one], one) < (starts[other], other):
            one, other, start = other, one, other_start
        half = int(2 * start + shared > starts[one] + ends[one])
        if shared > shares[half, one]:
            partners[half, one], shares[half, one] = other, shared
        score = 2 * shared + half  # of two equals, both windows prefer the same pair
        for window, partner in ((one, other), (other, one)):
            length, kept = ends[window] - starts[window], shares[2, window]
            ahead = starts[partners[2, window]] - starts[partner]
            is_elsewhere = min(score, kept) >= _MOST * 2 * length and abs(ahead) > 2 * length
            if ahead > 0 if is_elsewhere else score > kept:
                partners[2, window], shares[2, window] = partner, score
