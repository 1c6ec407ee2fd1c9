"""Runs of bases that share a value, and their bins.

A bin is summed from its own runs alone. Differences of a running total would lose small values
after a large one, and would depend on where the reading began.
"""

from typing import NamedTuple

import numpy as np

from genobeam.core.arrays import Array, Ints


class Runs(NamedTuple):
    """They are in order, none is empty, and none overlaps another."""

    starts: Array
    ends: Array
    values: Array

    def within(self, starts: Ints, ends: Ints) -> "Runs":
        """The runs of some stretches, on an axis along which those lie end to end from 0."""
        firsts = self.ends.searchsorted(starts.astype(self.ends.dtype), "right")
        lasts = self.starts.searchsorted(ends.astype(self.starts.dtype))
        if len(starts) == 1:
            return self._slice(slice(firsts[0], lasts[0]), int(starts[0]), int(ends[0]))
        counts = lasts - firsts
        taken = ranges(firsts, counts)
        shifts = np.repeat(np.cumsum(ends - starts) - ends, counts)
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

    def _slice(self, taken: slice, start: int, end: int) -> "Runs":
        starts, ends = self.starts[taken] - start, self.ends[taken] - start
        if len(starts):
            starts[0], ends[-1] = max(starts[0], 0), min(ends[-1], end - start)
        return Runs(starts, ends, self.values[taken])


def ranges(firsts: Array, counts: Array) -> Ints:
    """Several ranges of whole numbers, one after another."""
    totals = np.cumsum(counts)
    numbers: Ints = np.repeat(firsts - (totals - counts), counts)
    numbers += np.arange(len(numbers))
    return numbers
