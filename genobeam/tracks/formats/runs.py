"""Runs of bases with one value, and the loop that pools them into bins for every format."""

from typing import NamedTuple

import numpy as np

from genobeam.arrays import Array, Ints
from genobeam.kernels import kernel

INFINITY = 1e30
"""Stands in for an infinite base, so that it can be clipped and never makes a NaN."""
_POOLS = ("sum", "max", "min", "bases")
_SUM, _MAX, _MIN, _BASES = range(4)


class Runs(NamedTuple):
    """Sorted intervals with one value each. None is empty, and none overlaps another."""

    starts: Ints
    ends: Ints
    values: Array


class Pooling:
    """The bins of some stretches, end to end, which take in runs a batch at a time.

    The `sum`, `max` and `min` count NaN and uncovered bases as 0. A bin is summed from its own runs
    alone, since differences of a running total would lose small values after a large one. With
    `bases`, each bin is one base as the file has it, or `between` where it has none.
    """

    def __init__(self, starts: Ints, ends: Ints, width: int, pool: str, between: float = 0) -> None:
        self.starts, self.ends = starts.astype(np.int64), ends.astype(np.int64)
        self._width, self._pool, self._between = int(width), _POOLS.index(pool), float(between)
        self.clear()

    def clear(self) -> None:
        """Forgets all runs."""
        count = int((self.ends - self.starts).sum()) // self._width
        # The loop may add 0 to the bin after the last.
        self._bins = np.full(count + 1, (0.0, -np.inf, np.inf, self._between)[self._pool])
        self._covered = np.zeros(count if self._pool in (_MAX, _MIN) else 0, np.int64)

    def add(self, runs: Runs) -> None:
        """Takes in runs that overlap no earlier one."""
        starts, ends = (np.ascontiguousarray(edges, np.int64) for edges in runs[:2])
        values = np.ascontiguousarray(runs.values, np.float64)
        stretches = self.starts, self.ends, self._width
        _pool(starts, ends, values, *stretches, self._pool, self._bins, self._covered)

    def bins(self) -> Array:
        """Returns a float64 for each bin."""
        bins = self._bins[:-1]
        if not len(self._covered):
            return bins
        with_zero = (np.maximum if self._pool == _MAX else np.minimum)(bins, 0)
        return np.where(self._covered < self._width, with_zero, bins)


@kernel
def _pool(
    starts: Ints,
    ends: Ints,
    values: Array,
    lows: Ints,
    highs: Ints,
    width: int,
    pool: int,
    bins: Array,
    covered: Ints,
) -> None:
    """Pools the runs into the bins of each stretch from `lows` to `highs`."""
    first_bin, sets_bases = 0, width == 1 and pool in (_SUM, _BASES)
    for stretch in range(len(lows)):
        low, high = lows[stretch], highs[stretch]
        first, last = 0, len(ends)
        while first < last:
            middle = (first + last) // 2
            first, last = (middle + 1, last) if ends[middle] <= low else (first, middle)
        for run in range(np.uint64(first), np.uint64(len(ends))):
            if starts[run] >= high:
                break
            start, end, value = max(starts[run], low) - low, min(ends[run], high) - low, values[run]
            if pool != _BASES and not abs(value) <= INFINITY:
                value = 0.0 if np.isnan(value) else np.sign(value) * INFINITY
            if sets_bases:
                for base in range(np.uint64(first_bin + start), np.uint64(first_bin + end)):
                    bins[base] = value
                continue
            number = np.int64((start + 0.5) * (1 / width))  # which is quicker than dividing
            at, edge = np.uint64(first_bin + number), (number + 1) * width
            if pool == _SUM:  # few runs pass their second bin, so there is little to mispredict
                bins[at] += value * (min(end, edge) - start)
                while True:
                    at += np.uint64(1)
                    bins[at] += value * min(max(end - edge, 0), width)
                    if (edge := edge + width) >= end:
                        break
                continue
            while start < end:
                bins[at] = max(bins[at], value) if pool == _MAX else min(bins[at], value)
                covered[at] += min(end, edge) - start
                at, start, edge = at + np.uint64(1), edge, edge + width
        first_bin += (high - low) // width
