"""Validation's own way to read tracks. It shares no index or arithmetic with binning."""

import struct
from collections.abc import Callable, Iterator
from typing import NamedTuple, Self

import numpy as np
from zlib_ng import zlib_ng

from genobeam.arrays import Array, Bools, Ints
from genobeam.storage import ReadRanges
from genobeam.tracks.spec import Counting

_FAR = 1 << 40
_MOST_WAITING = 1 << 18

_HEADER_BYTES, _INDEX_HEADER_BYTES, _BLOCK_HEADER_BYTES = 64, 48, 24


class Steps(NamedTuple):
    """A step function. Each level holds from its position to the next, and is NaN if uncovered."""

    positions: Ints
    levels: Array

    @classmethod
    def of_intervals(
        cls, starts: Array, ends: Array, values: Array, overlap: Callable[[int], Exception]
    ) -> Self:
        """Returns the steps of intervals in any order. Raises `overlap(position)` if two meet."""
        if not ((starts < ends).all() and (ends[:-1] <= starts[1:]).all()):
            order = np.flatnonzero(starts < ends)
            order = order[np.argsort(starts[order], kind="stable")]
            starts, ends, values = starts[order], ends[order], values[order]
            if (is_shared := starts[1:] < ends[:-1]).any():
                raise overlap(int(starts[1:][is_shared][0]))
        if len(starts) and (starts[1:] == ends[:-1]).all():  # no step is needed for a gap
            positions = np.concatenate([[-_FAR], starts, ends[-1:]])
            return cls(positions, np.concatenate([[np.nan], values, [np.nan]]))
        positions = np.full(2 * len(starts) + 1, -_FAR)
        levels = np.full(len(positions), np.nan)
        positions[1::2], positions[2::2], levels[1::2] = starts, ends, values
        return cls(positions, levels)

    def bases(self, start: int, end: int) -> Array:
        """Returns the level at each base of a stretch."""
        first, last = self.positions.searchsorted([start, end], "right")
        sizes = np.diff(self.positions[first:last], prepend=start, append=end)
        return self.levels[first - 1 : last].repeat(sizes)

    def bins(self, starts: Ints, ends: Ints, width: int, pool: str) -> Array:
        """Returns the `sum` or `max` of each bin of several stretches. Uncovered bases are 0."""
        counts = (ends - starts) // width + 1
        lasts = counts.cumsum() - 1
        edges = (ends - lasts * width).repeat(counts) + width * np.arange(lasts[-1] + 1)
        positions, levels = self.positions, np.where(np.isnan(self.levels), 0, self.levels)
        steps = positions.searchsorted(edges, "right") - 1
        sizes, into = np.diff(positions, append=positions[-1]), edges - positions[steps]
        # From each edge's step up to the next edge's step, which is in the bin only in part.
        with np.errstate(invalid="ignore"):  # infinities
            if pool == "max":
                whole = np.maximum.reduceat(np.where(sizes > 0, levels, -np.inf), steps)[:-1]
                whole[steps[:-1] == steps[1:]] = -np.inf
                pooled = np.maximum(whole, np.where(into > 0, levels[steps], -np.inf)[1:])
            else:
                whole = np.add.reduceat(levels * sizes, steps)[:-1]
                whole[steps[:-1] == steps[1:]] = 0
                pooled = whole + np.diff(levels[steps] * into)
        return np.delete(pooled, lasts[:-1])


class Pile:
    """Counts how many intervals lie on each base."""

    def __init__(self) -> None:
        self._positions, self._changes = [np.array([-_FAR])], [np.zeros(1, np.int64)]
        self._waiting = 0

    def add(self, starts: Array, ends: Array) -> None:
        """Adds intervals, in any order."""
        self._positions += [starts, ends]
        self._changes += [np.ones(len(starts), np.int64), np.full(len(ends), -1)]
        self._waiting += len(starts)
        if self._waiting > max(_MOST_WAITING, len(self._positions[0])):
            positions, levels = self.steps()
            self._positions, self._changes = [positions], [np.diff(levels, prepend=0)]
            self._waiting = 0

    def steps(self) -> Steps:
        """Returns the count at each base."""
        positions = np.concatenate(self._positions)
        order = np.argsort(positions, kind="stable")
        positions, levels = positions[order], np.concatenate(self._changes)[order].cumsum()
        is_last = np.diff(positions, append=_FAR) > 0
        return Steps(positions[is_last], levels[is_last].astype(np.float64))


class PlainReads(NamedTuple):
    """A batch of reads."""

    starts: Ints
    ends: Ints
    flags: Array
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


class PlainBigWig:
    """A second bigWig reader, several times faster than pybigtools. The index must be sound."""

    def __init__(self, read: ReadRanges) -> None:
        self._read = read
        [head] = read(np.array([0]), np.array([_HEADER_BYTES]))
        self._order = "<" if head[0] == 0x26 else ">"
        self._index, self._is_packed = struct.unpack_from(self._order + "24xQ20xI", head)

    def leaves(self) -> Array:
        """Returns each block's first and last place, as contig << 32 | base, offset and size."""
        places, found = np.array([self._index + _INDEX_HEADER_BYTES]), [np.zeros((4, 0), np.int64)]
        while len(places):
            heads = [struct.unpack(self._order + "?xH", h) for h in self._read(places, places + 4)]
            sizes = np.array([count * (32 if is_leaf else 24) for is_leaf, count in heads])
            children = [places[:0]]
            for (is_leaf, _), node in zip(
                heads, self._read(places + 4, places + 4 + sizes), strict=True
            ):
                fields = [("at", self._order + "u4", 4), ("to", self._order + "u8", 1 + is_leaf)]
                items = np.frombuffer(node, fields)
                at, to = items["at"].astype(np.int64).T, items["to"].astype(np.int64).T
                if is_leaf:
                    found.append(np.stack([at[0] << 32 | at[1], at[2] << 32 | at[3], *to]))
                else:
                    children.append(to[0])
            places = np.concatenate(children)
        leaves = np.hstack(found)
        leaves = leaves[:, np.argsort(leaves[0], kind="stable")]
        leaves[1] = np.maximum.accumulate(leaves[1])  # so that it can be searched
        return leaves

    def intervals(self, leaves: Array, contig: int, starts: Ints, ends: Ints) -> list[Array]:
        """Returns the starts, ends and values in the blocks that these stretches touch."""
        firsts = leaves[1].searchsorted((contig << 32) + starts, "right")
        lasts = leaves[0].searchsorted((contig << 32) + ends)
        low, size = firsts.min(), max(lasts.max(), firsts.max()) + 1
        changes = np.bincount(firsts, minlength=size) - np.bincount(lasts, minlength=size)
        offsets, sizes = leaves[2:, low + np.flatnonzero(changes[low:].cumsum() > 0)]
        word, parts = self._order + "u4", [(starts[:0], ends[:0], np.zeros(0, np.uint32))]
        for stored in self._read(offsets, offsets + sizes):
            block = zlib_ng.decompress(stored) if self._is_packed else stored
            owner, start, step, span, kind, count = struct.unpack_from(
                self._order + "II4xIIBxH", block
            )
            if owner != contig or not count:
                continue
            width = 4 - kind  # the words of a bedGraph, variableStep or fixedStep item
            items = np.frombuffer(block, word, count * width, _BLOCK_HEADER_BYTES).reshape(
                count, -1
            )
            own = start + step * np.arange(count) if width == 1 else items[:, 0]
            parts.append((own, items[:, 1] if width == 3 else own + span, items[:, -1]))
        begins, stops, bits = map(np.concatenate, zip(*parts, strict=True))
        return [begins, stops, bits.view(np.float32)]
