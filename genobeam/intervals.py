"""Sets of intervals, an index of them, and the overlaps between splits.

Everywhere in genobeam, coordinates are 0-based with the end excluded. The intervals here lie on one
axis, on which `Contigs.on_axis` puts those of many contigs.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Self, TypeAlias

import numpy as np

from genobeam.arrays import Array, Bools, Ints, distinct, run_starts, search_sorted

Intervals: TypeAlias = tuple[Ints, Ints]
"""Starts and ends, in any order. They may overlap."""

_NOWHERE = np.iinfo(np.int64).max


def ranges(firsts: Array | int, counts: Array) -> Ints:
    """Returns several ranges of whole numbers, one after another."""
    numbers: Ints = np.repeat(firsts - (np.cumsum(counts) - counts), counts)
    numbers += np.arange(len(numbers))
    return numbers


def expand(firsts: Array | int, counts: Array) -> tuple[Ints, Ints]:
    """Returns, for each number of `ranges`, which range it is from and the number itself."""
    return np.repeat(np.arange(len(counts)), counts), ranges(firsts, counts)


def select(intervals: Intervals, which: Array) -> Intervals:
    """Returns the intervals that a mask or a list of numbers chooses."""
    return intervals[0][which], intervals[1][which]


@dataclass(frozen=True)
class Spans:
    """A set of positions, held as sorted intervals that do not overlap."""

    starts: Ints
    ends: Ints

    @classmethod
    def union(cls, starts: Ints | Sequence[int] = (), ends: Ints | Sequence[int] = ()) -> Self:
        """Returns the positions of any intervals. Those that overlap or touch become one."""
        first, last = np.asarray(starts, np.int64), np.asarray(ends, np.int64)
        filled = last > first
        first, last = first[filled], last[filled]
        if not len(first):
            return cls(first, last)
        first.sort()
        last.sort()  # which end is whose makes no difference
        apart = first[1:] > last[:-1]
        return cls(first[np.append(True, apart)], last[np.append(apart, True)])

    @classmethod
    def joined(cls, sets: Iterable["Spans"]) -> Self:
        """Returns the union of several sets."""
        listed = [Spans.union(), *sets]
        starts = np.concatenate([spans.starts for spans in listed])
        return cls.union(starts, np.concatenate([spans.ends for spans in listed]))

    def __len__(self) -> int:
        return len(self.starts)

    @property
    def size(self) -> int:
        """The number of positions in the set."""
        return int((self.ends - self.starts).sum())

    def take(self, which: Array | slice) -> "Spans":
        """Returns some of the set's intervals."""
        return Spans(self.starts[which], self.ends[which])

    def cut(self, size: int) -> "Spans":
        """Returns the same positions, with each interval cut into pieces of at most this size."""
        owner, step = expand(0, -((self.starts - self.ends) // size))
        starts = self.starts[owner] + step * size
        return Spans(starts, np.minimum(starts + size, self.ends[owner]))

    def covered(self, starts: Ints, ends: Ints) -> Ints:
        """Returns how many positions of each interval are in the set."""
        return self._below(ends) - self._below(starts)

    def overlaps(self, starts: Ints, ends: Ints) -> Bools:
        """Returns whether each interval has a position in the set."""
        following = self._starts_and_nowhere[search_sorted(self.ends, starts, "right")]
        return np.asarray(np.maximum(following, starts) < ends)

    def overlap_pairs(self, starts: Ints, ends: Ints) -> tuple[Ints, Ints]:
        """Returns the numbers of an interval and of a span of the set, for each two that meet."""
        first = search_sorted(self.ends, starts, "right")
        return expand(first, np.maximum(search_sorted(self.starts, ends) - first, 0))

    def within(self, start: int, end: int) -> list[tuple[int, int]]:
        """Returns the set's intervals, cut to `start..end` and counted from `start`."""
        hits = slice(np.searchsorted(self.ends, start, "right"), np.searchsorted(self.starts, end))
        edges = zip(self.starts[hits].tolist(), self.ends[hits].tolist(), strict=True)
        return [(max(first, start) - start, min(last, end) - start) for first, last in edges]

    def without(self, other: "Spans") -> "Spans":
        """Returns the positions that are not in the other set."""
        edges = distinct(self.starts, self.ends, other.starts, other.ends)
        starts, ends = edges[:-1], edges[1:]
        kept = self.overlaps(starts, ends) & ~other.overlaps(starts, ends)
        return Spans.union(starts[kept], ends[kept])

    @cached_property
    def _starts_and_nowhere(self) -> Ints:
        return np.append(self.starts, _NOWHERE)

    @cached_property
    def _totals(self) -> Ints:
        return np.append(0, np.cumsum(self.ends - self.starts))

    def _below(self, positions: Ints) -> Ints:
        if not len(self):
            return np.zeros(len(positions), np.int64)
        begun = search_sorted(self.starts, positions)
        unreached = np.where(begun > 0, np.maximum(self.ends[begun - 1] - positions, 0), 0)
        return self._totals[begun] - unreached


class IntervalIndex:
    """An index of intervals that may overlap one another.

    Attributes:
        intervals: The starts and ends as they were given, which is how they are numbered.
        order: The numbers of the indexed intervals, in the order of their starts.
        starts: Their starts, in that order.
        reach: For each of them, the furthest end so far.
    """

    def __init__(self, intervals: Intervals, order: Ints | None = None) -> None:
        """Indexes all the intervals, or those in `order` if the caller has sorted some already."""
        self.intervals = intervals
        self.order = np.argsort(intervals[0]) if order is None else order
        self.starts = intervals[0][self.order]
        self.reach = np.maximum.accumulate(intervals[1][self.order])

    def bounds(self, starts: Array, ends: Array) -> tuple[Ints, Ints]:
        """Returns, for each query, the range of `order` outside which nothing overlaps it."""
        return search_sorted(self.reach, starts, "right"), search_sorted(self.starts, ends)

    def candidates(self, starts: Ints, ends: Ints) -> tuple[Ints, Ints]:
        """Returns the numbers of a query and of an interval, for each two that may overlap."""
        first, last = self.bounds(starts, ends)
        query, place = expand(first, np.maximum(last - first, 0))
        return query, self.order[place]


class SplitOverlaps:
    """Finds the windows that share a base with another split.

    The work grows with the overlaps, and not with the pairs of splits.

    Attributes:
        members: For each split up to the highest, its windows that may touch another split.
    """

    def __init__(self, windows: IntervalIndex, split: Array) -> None:
        """Takes the windows, and the number of each one's split."""
        near = windows.order[_near_boundaries(windows, split[windows.order])]
        self._windows, self._split = IntervalIndex(windows.intervals, near), split
        by_split = near[np.argsort(split[near].astype(np.int16), kind="stable")]
        self.members = np.split(by_split, np.cumsum(np.bincount(split[near]))[:-1])

    def touching(self, bases: Spans, split: int) -> Ints:
        """Returns the windows outside a split that have any of these bases of its members."""
        index = self._windows
        near = Spans.union(*index.bounds(bases.starts, bases.ends))
        found = index.order[ranges(near.starts, near.ends - near.starts)]
        found = found[self._split[found] != split]
        return np.asarray(found[bases.overlaps(*select(index.intervals, found))])

    def bases_of(self, windows: Ints) -> Spans:
        """Returns the union of some of the windows."""
        return Spans.union(*select(self._windows.intervals, windows))

    def touches_another(self) -> Bools:
        """Returns whether each window shares a base with a window of another split."""
        touches = np.zeros(len(self._split), bool)
        for split, members in enumerate(self.members):
            touches[self.touching(self.bases_of(members), split)] = True
        return touches

    def giving_way(self) -> Bools:
        """Returns whether each window shares a base with a kept one of a higher-numbered split.

        Those that do not are the kept ones, so that no two splits of them share a base.
        """
        lost = np.zeros(len(self._split), bool)
        for split in range(len(self.members) - 1, 0, -1):
            members = self.members[split]
            lost[self.touching(self.bases_of(members[~lost[members]]), split)] = True
        return lost


def _near_boundaries(index: IntervalIndex, split: Array) -> Bools:
    """Returns which intervals, in the index's order, overlap one outside their run of one split."""
    firsts = run_starts(split)
    sizes = np.diff(firsts, append=len(split))
    reach_before = np.append(-_NOWHERE, index.reach)[firsts].repeat(sizes)
    start_after = np.append(index.starts, _NOWHERE)[firsts + sizes].repeat(sizes)
    ends = index.intervals[1][index.order]
    return np.asarray((index.starts < reach_before) | (ends > start_after))
