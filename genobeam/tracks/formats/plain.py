"""Validation's own way to count reads and pool intervals. It shares no code with binning."""

from collections.abc import Callable, Iterator
from typing import NamedTuple, Self

import numpy as np

from genobeam.core.arrays import Array, Bools, Ints
from genobeam.tracks.counting import Counting

_FAR = 1 << 40
_MOST_WAITING = 1 << 18


class Steps(NamedTuple):
    """A step function. Each level holds from its position to the next, and is NaN if uncovered."""

    positions: Ints
    levels: Array

    @classmethod
    def of_intervals(
        cls, starts: Array, ends: Array, values: Array, overlap: Callable[[int], Exception]
    ) -> Self:
        """Takes intervals in any order. Raises `overlap(position)` if two share a base."""
        order = np.flatnonzero(starts < ends)
        order = order[np.argsort(starts[order], kind="stable")]
        positions = np.full(2 * len(order) + 1, -_FAR)
        levels = np.full(len(positions), np.nan)
        positions[1::2], positions[2::2], levels[1::2] = starts[order], ends[order], values[order]
        if (is_back := positions[1:] < positions[:-1]).any():
            raise overlap(int(positions[is_back.argmax() + 1]))
        return cls(positions, levels)

    def bases(self, start: int, end: int) -> Array:
        return self.levels.repeat(np.diff(self.positions.clip(start, end), append=end))

    def bins(self, starts: Ints, ends: Ints, width: int, pool: str) -> Array:
        """Returns the `sum` or `max` of each bin of several stretches. Uncovered bases are 0."""
        counts = (ends - starts) // width + 1
        lasts = counts.cumsum() - 1
        edges = (ends - lasts * width).repeat(counts) + width * np.arange(lasts[-1] + 1)
        # Cut at every edge and every step, so that each piece has one level and lies in one bin.
        cuts = np.concatenate([self.positions, edges])
        order = np.argsort(cuts, kind="stable")
        is_step = order < len(self.positions)
        levels = np.where(np.isnan(self.levels), 0, self.levels)[is_step.cumsum() - 1]
        sizes = np.diff(cuts[order], append=_FAR)
        firsts = np.empty(len(edges), np.int64)
        firsts[order[~is_step] - len(self.positions)] = np.flatnonzero(~is_step)
        if pool == "max":
            pooled = np.maximum.reduceat(np.where(sizes > 0, levels, -np.inf), firsts)
        else:
            with np.errstate(invalid="ignore"):  # infinities
                pooled = np.add.reduceat(levels * sizes, firsts)
        return np.delete(pooled, lasts)


class Pile:
    """Counts how many intervals lie on each base."""

    def __init__(self) -> None:
        self._positions, self._changes = [np.array([-_FAR])], [np.zeros(1, np.int64)]
        self._waiting = 0

    def add(self, starts: Array, ends: Array) -> None:
        self._positions += [starts, ends]
        self._changes += [np.ones(len(starts), np.int64), np.full(len(ends), -1)]
        self._waiting += len(starts)
        if self._waiting > max(_MOST_WAITING, len(self._positions[0])):
            positions, levels = self.steps()
            self._positions, self._changes = [positions], [np.diff(levels, prepend=0)]
            self._waiting = 0

    def steps(self) -> Steps:
        positions = np.concatenate(self._positions)
        order = np.argsort(positions, kind="stable")
        positions, levels = positions[order], np.concatenate(self._changes)[order].cumsum()
        is_last = np.diff(positions, append=_FAR) > 0
        return Steps(positions[is_last], levels[is_last].astype(np.float64))


class PlainReads(NamedTuple):
    """A batch of reads."""

    starts: Ints
    ends: Ints
    flags: Ints
    mapq: Ints | None = None
    barcodes: list[str] | None = None
    blocks: tuple[Ints, Ints, Ints] | None = None
    """The read, start and end of each stretch that is covered. If None, each read is one."""


def counted(reads: PlainReads, counting: Counting, is_listed: Bools | None) -> tuple[Ints, Ints]:
    """Returns the intervals that the reads each add 1 to."""
    flags = reads.flags
    counts = (flags & counting.exclude_flags == 0) & (~flags & counting.require_flags == 0)
    if is_listed is not None:
        counts &= is_listed
    if reads.mapq is not None:
        counts &= reads.mapq >= counting.min_mapq
    if counting.strand:
        is_second = flags & 128 > 0
        is_turned = {"": False, "forward": is_second, "reverse": ~is_second}[counting.library]
        counts &= ((flags & 16 > 0) == is_turned) == (counting.strand == "+")
    if counting.count == "coverage":
        owners, starts, ends = reads.blocks or (slice(None), reads.starts, reads.ends)
        return starts[counts[owners]], ends[counts[owners]]
    forward, reverse = counts & (flags & 16 == 0), counts & (flags & 16 > 0)
    sites = np.concatenate(
        [reads.starts[forward] + counting.shift[0], reads.ends[reverse] - 1 + counting.shift[1]]
    )
    return sites, sites + 1


def regions(starts: Ints, ends: Ints, gap: int) -> Iterator[tuple[int, int]]:
    """Yields regions that hold these stretches, joining those that are at most `gap` apart."""
    starts, ends = np.sort(starts), np.sort(ends)
    is_first = np.append(True, starts[1:] > ends[:-1] + gap)
    return zip(starts[is_first].tolist(), ends[np.roll(is_first, -1)].tolist(), strict=True)
