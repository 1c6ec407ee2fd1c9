"""Plans the reading of a track for a batch of windows: few calls, from left to right."""

from dataclasses import dataclass

import numpy as np

from genobeam.core.arrays import Ints
from genobeam.tracks.grid import Grid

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


class Pass:
    """Stretches of one contig that are read in one call."""

    def __init__(self, stretches: list[Stretch], width: int) -> None:
        first, last = stretches[0], stretches[-1]
        self.stretches, self.contig = stretches, first.contig
        self.needs_bases = first.blacklisted is not None
        self.starts = np.array([stretch.start for stretch in stretches])
        self.ends = np.array([stretch.end for stretch in stretches])
        self.bins = slice(first.first_bin, last.first_bin + (last.end - last.start) // width)


def plan_passes(grid: Grid, contig: Ints, start: Ints, alone: bool) -> tuple[list[Pass], Ints]:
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
    passes = [Pass(group, grid.width) for group in groups]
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
