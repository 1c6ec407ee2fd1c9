"""Counts reads one at a time, for validation. It shares no code with the counting in `reads`."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from genobeam.core.arrays import Array
from genobeam.tracks.counting import Counting


class PlainRead(NamedTuple):
    start: int
    end: int
    is_reverse: bool
    blocks: list[tuple[int, int]]
    """The stretches that it covers."""
    barcode: str = ""
    is_second: bool = False
    flags: int = 0
    mapq: int = 255


def count(
    reads: Iterable[PlainRead], counting: Counting, listed: frozenset[str], start: int, end: int
) -> Array:
    """A float64 for each base from `start` to `end`."""
    values = np.zeros(end - start)
    for read in reads:
        if not _counts(read, counting, listed):
            continue
        if counting.count == "coverage":
            for first, last in read.blocks:
                values[max(first - start, 0) : max(last - start, 0)] += 1
            continue
        if read.is_reverse:
            site = read.end - 1 + counting.shift[1]
        else:
            site = read.start + counting.shift[0]
        if start <= site < end:
            values[site - start] += 1
    return values


def _counts(read: PlainRead, counting: Counting, listed: frozenset[str]) -> bool:
    if read.flags & counting.exclude_flags or ~read.flags & counting.require_flags:
        return False
    if read.mapq < counting.min_mapq or (counting.barcodes and read.barcode not in listed):
        return False
    strand, other = ("-", "+") if read.is_reverse else ("+", "-")
    if (counting.library, read.is_second) in (("forward", True), ("reverse", False)):
        strand = other
    return counting.strand in ("", strand)
