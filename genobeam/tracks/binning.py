"""Pools a track into the bins of many windows, and transforms it."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from genobeam.core.arrays import Array, Ints
from genobeam.errors import InputError, quote
from genobeam.tracks.formats.base import TrackFile
from genobeam.tracks.grid import Grid
from genobeam.tracks.passes import Pass, Stretch, plan_passes
from genobeam.tracks.transforms import TRANSFORMS, TrackSpec

FLOAT16_MAX = 65504.0
INFINITY = 1e30
"""Stands in for an infinite base, so that it saturates and never makes a NaN."""
BASELINE_BINS = 8
"""With fewer bins than this a window's baseline is 0."""

_FLOAT16_TINY = 2.0**-14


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
        rounded = {name: round(value, 6) for name, value in numbers.items() if value is not None}
        return track.model_copy(update={name: value for name, value in rounded.items() if value})


class Binner:
    """Bins any number of tracks over one batch of windows."""

    def __init__(self, grid: Grid, rules: Rules, contig: Ints, start: Ints) -> None:
        self._grid, self._rules, self._transform = grid, rules, TRANSFORMS[rules.transform]
        self._contig, self._start = contig, start
        self._keeps_float16 = rules.bit_compatible and self._transform.pools_float16
        alone = rules.interpolate or self._keeps_float16
        self._passes, self._first_bins = plan_passes(grid, contig, start, alone)
        self._unmappable = None
        if rules.unmappable_clip < 1:
            self._unmappable = grid.unmappable_bins(contig, start)

    def bin(self, file: TrackFile, track: TrackSpec) -> tuple[Array, int]:
        """The float16 (windows, bins) targets, and how many of them saturated."""
        return next(self.bin_each(file, [track]))

    def bin_each(self, file: TrackFile, tracks: Sequence[TrackSpec]) -> Iterator[tuple[Array, int]]:
        """What `bin` gives for each of several tracks, from one reading of their file."""
        tracks = [self._rules.effective(track) for track in tracks]
        shape = len(tracks), self._passes[-1].bins.stop
        stored, beyond = np.empty(shape, np.float16), np.zeros(shape, bool)
        held = file.match.holds(np.array([each.contig for each in self._passes]))
        views = file.for_tracks(tracks)
        for each, is_held in zip(self._passes, held.tolist(), strict=True):
            pooled: dict[TrackFile, dict[tuple[str, bool], Array]] = {view: {} for view in views}
            for row, (track, view) in enumerate(zip(tracks, views, strict=True)):
                if is_held:
                    values = self._values(view, track, each, pooled[view])
                else:
                    values = self._transform.forward(np.zeros(1), track)
                if not -FLOAT16_MAX <= values.min() <= values.max() <= FLOAT16_MAX:
                    beyond[row, each.bins] = ~(np.abs(values) <= FLOAT16_MAX)
                    values = values.clip(-FLOAT16_MAX, FLOAT16_MAX)
                stored[row, each.bins] = values
        for row, track in enumerate(tracks):
            saturated = 0
            if beyond[row].any():
                self._check_defined(stored[row], track)
                saturated = int(self._windows(beyond[row]).sum())
            yield self._finished(self._windows(stored[row])), saturated

    def _windows(self, values: Array) -> Array:
        return np.asarray(sliding_window_view(values, self._grid.bins)[self._first_bins])

    def _finished(self, targets: Array) -> Array:
        self._clip_unmappable(targets)
        if self._rules.decimals is None:
            return targets
        return np.around(targets.astype(np.float32), self._rules.decimals).astype(np.float16)

    def _values(
        self, file: TrackFile, track: TrackSpec, each: Pass, pooled: dict[tuple[str, bool], Array]
    ) -> Array:
        """The bins of one pass, transformed. `pooled` keeps what other tracks can use too."""
        if self._rules.bit_compatible:
            parts = [self._pooled_as_upstream(file, track, stretch) for stretch in each.stretches]
            return np.concatenate([self._transform.forward(part, track) for part in parts])
        pool: str = self._transform.statistics[track.sum_stat].pool
        scale = track.scale if self._transform.scales_first else 1.0
        if pool == "mean":
            pool, scale = "sum", scale / self._grid.width
        elif pool == "max" and scale < 0:
            pool = "min"
        key = pool, track.sign_first
        if key not in pooled:
            pooled[key] = self._pooled(file, each, *key)
        values = pooled[key] * scale
        values += 0.0  # the sign of a zero would tell how the stretch was read
        return self._transform.forward(values, track)

    def _pooled(self, file: TrackFile, each: Pass, pool: str, turned: bool) -> Array:
        """The bins of one pass, in float64."""
        if not each.needs_bases and (pool == "sum" or not turned):
            bins = file.bins(each.contig, each.starts, each.ends, self._grid.width, pool)
            # A stored NaN or infinity needs the care that bases get.
            if bins is not None and -INFINITY < bins.min() <= bins.max() < INFINITY:
                return -bins if turned else bins
        parts = (self._bases(file, stretch, turned) for stretch in each.stretches)
        rows = (bases.reshape(-1, self._grid.width) for bases in parts)
        return np.concatenate([_pool(bases, pool, np.float64) for bases in rows])

    def _pooled_as_upstream(self, file: TrackFile, track: TrackSpec, stretch: Stretch) -> Array:
        """A stretch's bins, in the precision that baskerville has them in."""
        bases = self._bases(file, stretch, track.sign_first)
        if self._transform.scales_first:
            bases = track.scale * bases
        elif bases.dtype == np.float16 and not _FLOAT16_TINY <= abs(track.scale) <= FLOAT16_MAX:
            bases = bases.astype(np.float32)
        pool = self._transform.statistics[track.sum_stat].pool
        return _pool(bases.reshape(-1, self._grid.width), pool, np.float32)

    def _bases(self, file: TrackFile, stretch: Stretch, turned: bool) -> Array:
        """A number for each base, after interpolation and the blacklist."""
        contig, start, end = stretch.contig, stretch.start, stretch.end
        first, last = max(start, 0), min(end, int(self._grid.contigs.lengths[contig]))
        if first >= last:
            return np.zeros(end - start)
        values = file.bases(contig, first, last)
        if turned:
            values = 0 - values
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
                "minus strand stored as negatives, a negative scale."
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
