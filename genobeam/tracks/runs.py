"""Runs of bases that share a value: piling intervals up into them, and pooling them into bins.

A bin is summed from its own runs alone. Differences of a running total would lose small values
after a large one, and would depend on where the reading began.
"""

from typing import NamedTuple

import numpy as np

from genobeam.arrays import Array, Ints

_WORTH_A_SLICE = 300
"""With fewer runs than this in each, stretches are cut out sooner all at once."""


class Runs(NamedTuple):
    """They are in order, none is empty, and none overlaps another."""

    starts: Array
    ends: Array
    values: Array

    def within(self, starts: Ints, ends: Ints) -> "Runs":
        """The runs of some stretches, on an axis along which those lie end to end from 0."""
        firsts = self.ends.searchsorted(starts.astype(self.ends.dtype), "right")
        lasts = self.starts.searchsorted(ends.astype(self.starts.dtype))
        counts, shifts = lasts - firsts, np.cumsum(ends - starts) - ends
        if len(starts) == 1 or counts.sum() > _WORTH_A_SLICE * len(starts):
            edges = (each.tolist() for each in (firsts, lasts, starts, ends, shifts))
            parts = list(map(self._slice, *edges))
            if len(parts) == 1:
                return parts[0]
            return Runs(*map(np.concatenate, zip(*parts, strict=True)))
        taken = ranges(firsts, counts)
        shifts = np.repeat(shifts, counts)
        return Runs(
            np.maximum(self.starts[taken], np.repeat(starts, counts)) + shifts,
            np.minimum(self.ends[taken], np.repeat(ends, counts)) + shifts,
            self.values[taken],
        )

    def bases(self, length: int) -> Array:
        """A float64 for each base from 0, with NaN between the runs."""
        edges = np.empty(2 * len(self.starts) + 2, np.int64)
        edges[0], edges[1:-1:2], edges[2:-1:2], edges[-1] = 0, self.starts, self.ends, length
        values = np.full(len(edges) - 1, np.nan)
        values[1::2] = self.values
        return np.repeat(values, np.diff(edges))

    def sums(self, bins: int, width: int) -> Array:
        """The sum of the bases in each bin from 0."""
        first = self.starts // width
        first_ends = (first + 1) * width
        heads = (np.minimum(self.ends, first_ends) - self.starts).astype(np.float64)
        heads *= self.values
        sums = np.bincount(first, heads, bins).astype(np.float64, copy=False)

        # At most one run crosses each edge between bins, so no bin is named twice below.
        crossing = np.flatnonzero(self.ends > first_ends)
        first, ends = first.take(crossing), self.ends.take(crossing)
        values = self.values.take(crossing).astype(np.float64)
        last = (ends - 1) // width
        np.add.at(sums, last, values * (ends - last * width))

        filling = np.flatnonzero((last - first > 1) & (values != 0))
        first = first.take(filling) + 1
        counts = last.take(filling) - first
        sums[ranges(first, counts)] = np.repeat(values.take(filling) * width, counts)
        return sums

    def maxima(self, bins: int, width: int) -> Array:
        """The largest base in each bin from 0, where no value is negative."""
        first = self.starts // width
        counts = (self.ends - 1) // width - first + 1
        maxima = np.zeros(bins)
        np.maximum.at(maxima, ranges(first, counts), np.repeat(self.values, counts).astype("f8"))
        return maxima

    def _slice(self, first: int, last: int, start: int, end: int, shift: int) -> "Runs":
        """Runs `first..last`, cut to `start..end` and then moved by `shift`."""
        starts, ends = self.starts[first:last] + shift, self.ends[first:last] + shift
        if len(starts):  # the ends are cut before the shift, which could take them out of range
            starts[0] = max(self.starts[first], start) + shift
            ends[-1] = min(self.ends[last - 1], end) + shift
        return Runs(starts, ends, self.values[first:last])


def ranges(firsts: Array, counts: Array) -> Ints:
    """Several ranges of whole numbers, one after another."""
    totals = np.cumsum(counts)
    numbers: Ints = np.repeat(firsts - (totals - counts), counts)
    numbers += np.arange(len(numbers))
    return numbers


_MOST_WAITING = 1 << 17


class Depth:
    def __init__(self) -> None:
        self._edges: Ints = np.zeros(0, np.int64)
        self._steps: Ints = np.zeros(0, np.int64)
        """How the depth changes at each edge."""
        self._starts: list[Array] = []
        self._ends: list[Array] = []
        self._waiting = 0

    def add(self, starts: Array, ends: Array) -> None:
        """Takes intervals in any order. Empty ones count for nothing."""
        self._starts.append(starts)
        self._ends.append(ends)
        self._waiting += len(starts)
        if self._waiting > max(_MOST_WAITING, len(self._edges)):
            self._merge()

    def runs(self) -> Runs:
        """The depth wherever it is not 0."""
        self._merge()
        depths = np.cumsum(self._steps)
        covered = np.flatnonzero(depths)
        return Runs(self._edges[covered], self._edges[covered + 1], depths[covered].astype(float))

    def _merge(self) -> None:
        if not self._waiting:
            return
        starts, ends = (np.sort(np.concatenate(parts)) for parts in (self._starts, self._ends))
        edges = np.concatenate([self._edges, starts, ends])
        steps = np.concatenate([self._steps, np.repeat([1, -1], len(starts))])
        order = np.argsort(edges, kind="stable")  # quick, since it merges three sorted lists
        edges = edges[order]
        lasts = np.flatnonzero(np.append(edges[1:] != edges[:-1], True))
        self._edges = edges[lasts]
        self._steps = np.diff(np.cumsum(steps[order])[lasts], prepend=0)
        self._starts, self._ends, self._waiting = [], [], 0
