"""The grid of bins over each window, and the regions that mask some of them."""

from dataclasses import dataclass

import numpy as np

from genobeam.core.arrays import Array, Bools, Ints
from genobeam.core.spans import Spans
from genobeam.inputs.contigs import Contigs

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
