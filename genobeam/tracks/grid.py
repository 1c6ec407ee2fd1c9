"""The grid of bins over each window, and the regions of a track that are read to fill it."""

from dataclasses import dataclass

import numpy as np

from genobeam.arrays import Array, Bools, Ints
from genobeam.inputs.contigs import Contigs
from genobeam.intervals import Spans

BLACKLIST_MARGIN = 20
_MINOR = 0.1
_BATCH_BINS = 1 << 22


@dataclass(frozen=True)
class Grid:
    """Windows are given to its methods by contig and by the start of the labelled span."""

    contigs: Contigs
    bins: int
    width: int
    blacklist: Spans
    """Already widened by `BLACKLIST_MARGIN`."""
    unmappable: Spans

    @property
    def span(self) -> int:
        return self.bins * self.width

    def on_axis(self, contig: Ints, start: Ints) -> tuple[Ints, Ints]:
        return self.contigs.on_axis(contig, start, start + self.span)

    def unmappable_bins(self, contig: Ints, start: Ints) -> Bools:
        """A (windows, bins) mask.

        A region marks each bin that it touches, but not its first if it starts in that bin's last
        tenth, nor its last if it ends in that bin's first tenth.
        """
        regions, width = self.unmappable, self.width
        lows, highs = self.on_axis(contig, start)
        first = np.searchsorted(regions.ends, lows, "right")
        hits = np.maximum(np.searchsorted(regions.starts, highs) - first, 0)
        window = np.repeat(np.arange(len(start)), hits)
        region = np.arange(hits.sum()) + np.repeat(first - (np.cumsum(hits) - hits), hits)
        origin = (self.contigs.offsets[contig] + start)[window]
        begin = np.maximum(regions.starts[region], lows[window]) - origin
        end = np.minimum(regions.ends[region], highs[window]) - origin
        low = begin // width + (width - begin % width < _MINOR * width)
        high = -(-end // width) - ((end - 1) % width + 1 < _MINOR * width)
        steps, marks = np.zeros((len(start), self.bins + 1), np.int32), high > low
        np.add.at(steps, (window[marks], low[marks]), 1)
        np.add.at(steps, (window[marks], high[marks]), -1)
        return np.cumsum(steps, axis=1)[:, :-1] > 0

    def unmappable_shares(self, contig: Ints, start: Ints) -> Array:
        shares, step = np.zeros(len(start)), max(1, _BATCH_BINS // self.bins)
        for at in range(0, len(start), step):
            part = slice(at, at + step)
            shares[part] = self.unmappable_bins(contig[part], start[part]).mean(axis=1)
        return shares


PASS_BASES = 1 << 21
_PASS_STRETCHES = 512


@dataclass
class Stretch:
    """One window, or several that touch and whose bins line up."""

    contig: int
    start: int
    end: int
    blacklisted: list[tuple[int, int]] | None = None
    """Set for a window whose values depend on its own extent."""
    first_bin: int = 0
    """Its place among the bins of all the passes."""


class ReadBatch:
    """Stretches of one contig that are read in one call."""

    def __init__(self, stretches: list[Stretch], width: int) -> None:
        first, last = stretches[0], stretches[-1]
        self.stretches, self.contig = stretches, first.contig
        self.needs_bases = first.blacklisted is not None
        self.starts = np.array([stretch.start for stretch in stretches])
        self.ends = np.array([stretch.end for stretch in stretches])
        self.bins = slice(first.first_bin, last.first_bin + (last.end - last.start) // width)


def plan_passes(grid: Grid, contig: Ints, start: Ints, alone: bool) -> tuple[list[ReadBatch], Ints]:
    """What to read, and where each window's bins start among those of all the passes.

    Args:
        grid: The bins and the masks.
        contig: Of each window.
        start: Of each window's labelled span.
        alone: Every window's values depend on its own extent.
    """
    homes = _stretches(grid, contig, start, alone)
    distinct = {id(stretch): stretch for stretch in homes}.values()
    groups: list[list[Stretch]] = []
    bins = 0
    for stretch in sorted(distinct, key=lambda stretch: (stretch.contig, stretch.start)):
        stretch.first_bin = bins
        bins += (stretch.end - stretch.start) // grid.width
        if groups and _joins(groups[-1], stretch, (bins - groups[-1][0].first_bin) * grid.width):
            groups[-1].append(stretch)
        else:
            groups.append([stretch])
    first_bins, origins = np.array([(home.first_bin, home.start) for home in homes]).T
    passes = [ReadBatch(group, grid.width) for group in groups]
    return passes, first_bins + (start - origins) // grid.width


def _stretches(grid: Grid, contig: Ints, start: Ints, alone: bool) -> list[Stretch]:
    """The stretch that holds each window."""
    lows, highs = grid.on_axis(contig, start)
    special = alone | (highs - lows < grid.span) | grid.blacklist.overlaps(lows, highs)
    homes: dict[int, Stretch] = {}
    last = None
    for at in np.lexsort((start, start % grid.width, contig, special)).tolist():
        here = Stretch(int(contig[at]), int(start[at]), int(start[at]) + grid.span)
        if special[at]:
            padding = max(-here.start, 0)
            inside = grid.blacklist.within(lows[at], highs[at])
            here.blacklisted = [(low + padding, high + padding) for low, high in inside]
        elif last is not None and _continues(last, here, grid):
            last.end, here = here.end, last
        homes[at] = last = here
    return [homes[at] for at in range(len(start))]


def _continues(last: Stretch, window: Stretch, grid: Grid) -> bool:
    # A cut between overlapping windows pools their common bins twice, so cuts are kept apart.
    longest = PASS_BASES if window.start == last.end else max(PASS_BASES, 8 * grid.span)
    return (
        last.contig == window.contig
        and last.start <= window.start <= last.end
        and (window.start - last.start) % grid.width == 0
        and window.end - last.start <= longest
    )


def _joins(group: list[Stretch], stretch: Stretch, bases: int) -> bool:
    """Stretches are read together, since each call has a fixed cost."""
    return (
        group[0].contig == stretch.contig
        and group[0].blacklisted is None
        and stretch.blacklisted is None
        and len(group) < _PASS_STRETCHES
        and bases <= PASS_BASES
    )
