"""Pools a track into the bins of many windows, and transforms it."""

from dataclasses import dataclass

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from genobeam.core.arrays import Array, Ints
from genobeam.errors import InputError, quote
from genobeam.tracks.formats import TrackFile
from genobeam.tracks.grid import Grid
from genobeam.tracks.transforms import TRANSFORMS, TrackSpec

FLOAT16_MAX = 65504.0
INFINITY = 1e30
"""Stands in for an infinite base, so that it saturates and never makes a NaN."""
BASELINE_BINS = 8
"""With fewer bins than this a window's baseline is 0."""

_FLOAT16_TINY = 2.0**-14
_STRETCH_BASES = 1 << 22


@dataclass(frozen=True)
class Rules:
    """Every option that affects values and is not a track's own."""

    transform: str
    bit_compatible: bool = False
    interpolate: bool = False
    decimals: int | None = None
    unmappable_clip: float = 1.0

    def effective(self, track: TrackSpec) -> TrackSpec:
        """The track, with its numbers cut to baskerville's six decimals where that is matched."""
        if not self.bit_compatible:
            return track
        numbers = {name: getattr(track, name) for name in ("scale", "clip", "clip_soft")}
        return track.model_copy(update={n: v and (round(v, 6) or v) for n, v in numbers.items()})


@dataclass
class _Stretch:
    """Bases that are read in one call: one window, or overlapping ones whose bins line up."""

    contig: int
    start: int
    end: int
    blacklisted: list[tuple[int, int]] | None = None
    """Set for a window whose values depend on its own extent."""


class Binner:
    """Bins any number of tracks over one batch of windows."""

    def __init__(self, grid: Grid, rules: Rules, contig: Ints, start: Ints) -> None:
        self._grid, self._rules, self._transform = grid, rules, TRANSFORMS[rules.transform]
        self._contig, self._start = contig, start
        self._keeps_float16 = rules.bit_compatible and self._transform.pools_float16
        alone = rules.interpolate or self._keeps_float16
        self._stretches, self._first_bins = _stretches(grid, contig, start, alone)
        self._extents = np.array([(s.contig, s.start, s.end) for s in self._stretches]).T
        self._unmappable = None
        if rules.unmappable_clip < 1:
            self._unmappable = grid.unmappable_bins(contig, start)

    def bin(self, file: TrackFile, track: TrackSpec) -> tuple[Array, int]:
        """The float16 (windows, bins) targets, and how many of them saturated."""
        track = self._rules.effective(track)
        file.expect(*self._extents)
        if self._rules.bit_compatible:
            parts = [self._pooled_as_upstream(file, track, part) for part in self._stretches]
            values = np.concatenate([self._transform.forward(part, track) for part in parts])
        else:
            values = self._transform.forward(self._pooled(file, track), track)
        saturated = 0
        if not -FLOAT16_MAX <= values.min() <= values.max() <= FLOAT16_MAX:
            self._check_defined(values, track)
            saturated = int(self._windows(np.abs(values) > FLOAT16_MAX).sum())
            values = values.clip(-FLOAT16_MAX, FLOAT16_MAX)
        targets = self._windows(values.astype(np.float16))
        self._clip_unmappable(targets)
        if self._rules.decimals is not None:
            rounded = np.around(targets.astype(np.float32), self._rules.decimals)
            targets = rounded.astype(np.float16)
        return targets, saturated

    def _windows(self, values: Array) -> Array:
        return np.asarray(sliding_window_view(values, self._grid.bins)[self._first_bins])

    def _pooled(self, file: TrackFile, track: TrackSpec) -> Array:
        """The bins of all the stretches, in float64."""
        pool: str = self._transform.statistics[track.sum_stat].pool
        scale = track.scale if self._transform.scales_first else 1.0
        if pool == "mean":
            pool, scale = "sum", scale / self._grid.width
        elif pool == "max" and scale < 0:
            pool = "min"
        parts = [self._exact(file, stretch, pool) for stretch in self._stretches]
        pooled = np.concatenate(parts)
        # The reader's bins pass on a stored NaN or infinity, and its maxima pass over a NaN.
        least = -INFINITY if pool == "sum" else 0
        if not (least <= pooled.min() and pooled.max() < INFINITY):
            for part, stretch in zip(parts, self._stretches, strict=True):
                if not (least <= part.min() and part.max() < INFINITY):
                    rows = self._bases(file, stretch).reshape(-1, self._grid.width)
                    part[:] = _pool(rows, pool, np.float64)
            pooled = np.concatenate(parts)
        pooled *= scale
        pooled += 0.0  # the sign of a zero would tell how the stretch was read
        return pooled

    def _exact(self, file: TrackFile, stretch: _Stretch, pool: str) -> Array:
        """A stretch's bins straight from the file, or NaN where they must come from its bases."""
        count, bins = (stretch.end - stretch.start) // self._grid.width, None
        if stretch.contig not in file.names:
            return np.zeros(count)
        if stretch.blacklisted is None and pool in ("sum", "max"):
            bins = file.bins(stretch.contig, stretch.start, stretch.end, count, pool)
        return np.full(count, np.nan) if bins is None else bins

    def _pooled_as_upstream(self, file: TrackFile, track: TrackSpec, stretch: _Stretch) -> Array:
        """A stretch's bins, in the precision that baskerville has them in."""
        bases = self._bases(file, stretch)
        if self._transform.scales_first:
            bases = track.scale * bases
        elif bases.dtype == np.float16 and not _FLOAT16_TINY <= abs(track.scale) <= FLOAT16_MAX:
            bases = bases.astype(np.float32)
        pool = self._transform.statistics[track.sum_stat].pool
        return _pool(bases.reshape(-1, self._grid.width), pool, np.float32)

    def _bases(self, file: TrackFile, stretch: _Stretch) -> Array:
        """A number for each base, after interpolation and the blacklist."""
        contig, start, end = stretch.contig, stretch.start, stretch.end
        first, last = max(start, 0), min(end, int(self._grid.contigs.lengths[contig]))
        if contig not in file.names or first >= last:
            return np.zeros(end - start)
        values = file.bases(contig, first, last)
        values.clip(-INFINITY, INFINITY, out=values)
        if (first, last) != (start, end):
            values = np.pad(values, (first - start, end - last))
        if self._rules.bit_compatible and file.upstream_reads_float16:
            values = _as_upstream_reads(values, self._keeps_float16)
        elif self._rules.bit_compatible:
            values = values.astype(np.float32)
        uncovered = np.isnan(values)
        if has_gaps := uncovered.any():
            values[uncovered] = 0
            if self._rules.interpolate:
                values, has_gaps = _interpolated(values, uncovered), np.False_
        if stretch.blacklisted:
            no_baseline = self._grid.bins < BASELINE_BINS or (
                has_gaps and self._rules.bit_compatible
            )
            percentile = self._transform.baseline_percentile
            baseline = 0.0 if no_baseline else _quantile(values, percentile / 100).item()
            bound = baseline if self._rules.bit_compatible else abs(baseline)
            for low, high in stretch.blacklisted:
                held = np.minimum(np.maximum(values[low:high], -bound), bound)
                values[low:high] = baseline if self._transform.blacklist_replaces else held
        return values

    def _clip_unmappable(self, targets: Array) -> None:
        if self._unmappable is None:
            return
        affected = self._unmappable.any(axis=1)
        rows = targets[affected]
        exact = rows if self._rules.bit_compatible else rows.astype(np.float64)
        ceilings = _quantile(exact, self._rules.unmappable_clip).astype(np.float16)[:, None]
        targets[affected] = np.where(self._unmappable[affected], np.minimum(rows, ceilings), rows)

    def _check_defined(self, values: Array, track: TrackSpec) -> None:
        if len(undefined := np.argwhere(self._windows(np.isnan(values)))):
            window, at = undefined[0]
            name = self._grid.contigs.names[self._contig[window]]
            position = self._start[window] + at * self._grid.width
            raise InputError(
                f"Track {quote(track.identifier)} ({track.file}): {track.sum_stat} is undefined "
                f"for its negative values, as at {name}:{position}. Use sum or mean; or, for a "
                "minus strand stored as negatives, a negative scale with --transform baskerville."
            )


def _stretches(grid: Grid, contig: Ints, start: Ints, alone: bool) -> tuple[list[_Stretch], Ints]:
    """What to read, and where each window's bins start among those of all the stretches."""
    lows, highs = grid.on_axis(contig, start)
    special = alone | (highs - lows < grid.span) | grid.blacklist.overlaps(lows, highs)
    stretches: list[_Stretch] = []
    first_bins, total = np.zeros(len(start), np.int64), 0
    for at in np.lexsort((start, start % grid.width, contig, special)).tolist():
        here = _Stretch(int(contig[at]), int(start[at]), int(start[at]) + grid.span)
        if special[at]:
            padding = max(-here.start, 0)
            inside = grid.blacklist.within(lows[at], highs[at])
            here.blacklisted = [(low + padding, high + padding) for low, high in inside]
        elif stretches and _continues(stretches[-1], here, grid.width):
            total -= (stretches[-1].end - stretches[-1].start) // grid.width
            here.start = stretches.pop().start
        stretches.append(here)
        total += (here.end - here.start) // grid.width
        first_bins[at] = total - grid.bins
    return stretches, first_bins


def _continues(last: _Stretch, window: _Stretch, width: int) -> bool:
    return (
        last.contig == window.contig
        and last.start <= window.start <= last.end
        and (window.start - last.start) % width == 0
        and window.end - last.start <= _STRETCH_BASES
    )


def _pool(rows: Array, pool: str, precision: type) -> Array:
    if pool in ("sum", "mean"):
        return np.asarray(getattr(rows, pool)(axis=1, dtype=precision))
    if pool == "median":  # sorting short rows is several times faster than np.median
        width = rows.shape[1]
        middle = np.sort(rows, axis=1)[:, (width - 1) // 2 : width // 2 + 1]
        return np.asarray(middle.mean(axis=1, dtype=precision))
    return np.asarray(getattr(rows, pool)(axis=1))


def _as_upstream_reads(values: Array, stays_float16: bool) -> Array:
    """Rounds each base to float16, except those that would overflow."""
    fits = ~(np.abs(values) > FLOAT16_MAX)
    if fits.all():
        return values.astype(np.float16).astype(np.float16 if stays_float16 else np.float32)
    values[fits] = values[fits].astype(np.float16)
    return values.astype(np.float32)


def _interpolated(values: Array, uncovered: Array) -> Array:
    """Fills the gaps linearly, with a zero assumed just outside each end."""
    known = np.flatnonzero(~uncovered)
    filled = values.astype(np.float64)
    filled[uncovered] = np.interp(
        np.flatnonzero(uncovered), np.r_[-1, known, len(values)], np.r_[0.0, filled[known], 0.0]
    )
    return filled


def _quantile(values: Array, share: float) -> Array:
    """Linear quantiles of the last axis, rounded as NumPy 1.24 did whatever the version."""
    below, weight = divmod(share * (values.shape[-1] - 1), 1)
    ranks = [int(below), min(int(below) + 1, values.shape[-1] - 1)]
    ordered = np.sort(np.asarray(values, np.float64), axis=-1)
    low, high = ordered[..., ranks[0]], ordered[..., ranks[1]]
    with np.errstate(over="ignore"):
        rounded = np.asarray(high - low).astype(values.dtype).astype(np.float64)
    step = np.where(np.isfinite(rounded), rounded, high - low)
    return np.asarray(low + step * weight if weight < 0.5 else high - step * (1 - weight))
