"""Pools tracks into the bins of many windows, and transforms them. `bin_windows` is the way in.

Windows that touch are joined into stretches, so that their common bins are pooled once.
"""

import heapq
import math
from collections import defaultdict, deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple, Self, TypeAlias

import numpy as np

from genobeam.arrays import Array, Bools, Ints
from genobeam.errors import InputError, quote
from genobeam.inputs.contigs import Contigs
from genobeam.intervals import Spans, ranges
from genobeam.tracks.arithmetic import (
    FLOAT16_MAX,
    FLOAT16_TINY,
    as_upstream_reads,
    interpolated,
    pool_rows,
    quantile,
    scale_bins,
    store_bins,
)
from genobeam.tracks.formats import is_streamed_whole, open_track
from genobeam.tracks.formats.base import BATCH_BASES, TrackFile
from genobeam.tracks.formats.runs import INFINITY
from genobeam.tracks.spec import TRANSFORMS, TargetType, Track, TrackSpec

BLACKLIST_MARGIN = 20
_BASELINE_BINS = 8
"""With fewer bins than this a window's baseline is 0."""

_FLOAT32_MAX = float(np.finfo(np.float32).max)
_NEAR_INFINITY = 1e20
"""An infinite base gives its bin more than this, even by interpolation."""
_MINOR = 0.1
_MASK_BINS = 1 << 22
_PIECE_BINS = 1 << 14
"""So few are transformed at once that they stay in the processor's cache."""
_BATCH_STRETCHES = 512
_SAMPLED_TRACKS = 8
_SAMPLED_BASES = 1 << 18
_OPPOSITE = {"sum": "sum", "max": "min", "min": "max"}
"""What gives each pool of a track that is turned over."""

_Pooled: TypeAlias = dict[tuple[TrackFile, str, bool], Array]
"""A batch's bins, by file, pool and sign, for the other tracks that can use them."""


@dataclass(frozen=True)
class Grid:
    """The bins of a window, and the masks. A window is a contig and its labelled span's start."""

    contigs: Contigs
    bins: int
    width: int
    blacklist: Spans
    """Already widened by `BLACKLIST_MARGIN`."""
    unmappable: Spans

    @property
    def span(self) -> int:
        """The bases of a window's labelled span."""
        return self.bins * self.width

    def unmappable_bins(self, contig: Ints, start: Ints) -> Bools:
        """Returns a (windows, bins) mask of the bins that are unmappable.

        A region marks each bin that it touches, but not its first if it starts in that bin's last
        tenth, nor its last if it ends in that bin's first tenth.
        """
        regions, width = self.unmappable, self.width
        lows, highs = self.contigs.on_axis(contig, start, start + self.span)
        window, region = regions.overlap_pairs(lows, highs)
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
        """Returns the share of each window's bins that are unmappable."""
        shares, step = np.zeros(len(start)), max(1, _MASK_BINS // self.bins)
        for at in range(0, len(start), step):
            part = slice(at, at + step)
            shares[part] = self.unmappable_bins(contig[part], start[part]).mean(axis=1)
        return shares


@dataclass(frozen=True)
class Rules:
    """Every option that affects values and is not a track's own."""

    transform: str
    bit_compatible: bool = False
    interpolate: bool = False
    decimals: int | None = None
    unmappable_clip: float = 1.0
    dtype: TargetType = "float16"
    saturates: bool = False
    """The targets stay float16, and those beyond its range are held to it."""

    def widened(self) -> Self:
        """Returns the same rules for float32 targets."""
        return replace(self, dtype="float32")

    def needs_float32(self, peaks: Array) -> Bools:
        """Returns whether float16 would misstate each track whose largest bin has this size.

        Small bins beside larger ones do no harm: none is then rounded by more than the largest is.
        """
        if self.decimals is not None:
            peaks = np.around(peaks, self.decimals)
        is_misstated = (peaks > FLOAT16_MAX) | ((peaks > 0) & (peaks < FLOAT16_TINY))
        return is_misstated & (self.dtype == "float16" and not self.saturates)

    def effective(self, track: TrackSpec) -> TrackSpec:
        """Returns the track, with baskerville's six decimals under --bit-compatible."""
        if not self.bit_compatible:
            return track
        numbers = {name: getattr(track, name) for name in ("scale", "clip", "clip_soft")}
        rounded = {name: round(value, 6) for name, value in numbers.items() if value is not None}
        return track.model_copy(update={name: value for name, value in rounded.items() if value})


@dataclass(frozen=True, eq=False)
class TrackWindows:
    """All that decides the targets of some windows, which may be in any order."""

    grid: Grid
    rules: Rules
    tracks: Sequence[Track]
    contig: Ints
    start: Ints
    """Of each window's labelled span."""

    @property
    def itemsize(self) -> int:
        """The bytes of one bin."""
        return np.dtype(self.rules.dtype).itemsize

    @cached_property
    def sample(self) -> Array:
        """The (windows, tracks, bins) of a few windows and tracks, for estimating sizes."""
        count = max(2, min(50, _SAMPLED_BASES // self.grid.span))
        windows = _evenly_spaced(len(self.start), count)
        usable = quick_to_sample(self.tracks)
        tracks = [usable[at] for at in _evenly_spaced(len(usable), _SAMPLED_TRACKS)]
        few = TrackWindows(self.grid, self.rules, tracks, self.contig[windows], self.start[windows])
        return bin_windows(few).values


def quick_to_sample(tracks: Sequence[Track]) -> list[Track]:
    """Returns the tracks, but of the files that must first be streamed whole only the smallest."""
    slow = {track.file for track in tracks if is_streamed_whole(track)}
    smallest = min(slow, key=lambda file: (file.size, file.path), default=None)
    return [track for track in tracks if track.file not in slow or track.file == smallest]


def _evenly_spaced(count: int, most: int) -> Ints:
    return np.unique(np.arange(most) * count // most)


class Binned(NamedTuple):
    """The targets of some windows, on the forward strand."""

    values: Array
    """(windows, tracks, bins). They are right unless their peak `needs_float32`."""
    peaks: Array
    """(tracks, windows): the largest size of any bin before rounding."""
    saturated: Array
    """(tracks, windows): how many bins were held to float16's range."""

    @classmethod
    def empty(cls, windows: int, tracks: int, bins: int, dtype: str) -> Self:
        """Returns one to be filled in."""
        peaks, saturated = np.zeros((tracks, windows)), np.zeros((tracks, windows), np.int32)
        return cls(np.empty((windows, tracks, bins), dtype), peaks, saturated)

    def put(self, windows: Ints, tracks: Ints, part: "Binned") -> None:
        """Fills in some windows of some tracks."""
        self.values[np.ix_(windows, tracks)] = part.values
        self.peaks[np.ix_(tracks, windows)] = part.peaks
        self.saturated[np.ix_(tracks, windows)] = part.saturated


def bin_windows(
    targets: TrackWindows, advance: Callable[[int], None] = lambda done: None
) -> Binned:
    """Bins every track over every window, and opens each file once.

    Args:
        targets: What to bin. The result must fit in memory.
        advance: Hears of the work done, in tracks times windows.
    """
    return bin_outputs([targets], advance)[0]


def bin_outputs(outputs: Sequence[TrackWindows], advance: Callable[[int], None]) -> list[Binned]:
    """Does the same for several outputs, from one reading of any file that they share.

    They take each of its batches in turn, and an open file keeps the latest that it has read.
    """
    step = math.lcm(*(each.grid.width for each in outputs))
    binners = [Binner(each, step) for each in outputs]
    tracks = [track for each in outputs for track in each.tracks]
    places = [(n, column) for n, each in enumerate(outputs) for column in range(len(each.tracks))]
    with ExitStack() as watched:
        for group in sharing_a_file(tracks):
            for file in tracks[group[0]].files:
                watched.enter_context(file.held_still())
            with open_track(tracks[group[0]], outputs[0].grid.contigs) as opened:
                views = opened.for_tracks([tracks[at].spec for at in group])
                columns = defaultdict[int, dict[int, TrackFile]](dict)
                for at, view in zip(group, views, strict=True):
                    columns[places[at][0]][places[at][1]] = view
                deque(heapq.merge(*(binners[n].fill(own) for n, own in columns.items())), maxlen=0)
            advance(sum(len(outputs[n].start) * len(own) for n, own in columns.items()))
    return [binner.binned for binner in binners]


def sharing_a_file(tracks: Sequence[Track]) -> list[list[int]]:
    """Returns the tracks' positions, in groups that one reading of a file serves."""
    groups = defaultdict(list)
    for at, track in enumerate(tracks):
        groups[track.reading].append(at)
    return list(groups.values())


@dataclass
class Stretch:
    """One window, or several that touch and whose bins line up."""

    contig: int
    start: int
    end: int
    blacklisted: list[tuple[int, int]] | None = None
    """Its blacklisted intervals. Set if it is one window whose values depend on its own extent."""
    first_bin: int = 0
    """Its place among the bins of all the batches."""


class ReadBatch:
    """Stretches of one contig that are read in one call."""

    def __init__(self, stretches: list[Stretch], width: int) -> None:
        first, last = stretches[0], stretches[-1]
        self.stretches, self.contig = stretches, first.contig
        self.needs_bases = first.blacklisted is not None
        self.starts = np.array([stretch.start for stretch in stretches])
        self.ends = np.array([stretch.end for stretch in stretches])
        self.bins = slice(first.first_bin, last.first_bin + (last.end - last.start) // width)


def plan_batches(
    grid: Grid, contig: Ints, start: Ints, per_window: bool, step: int | None = None
) -> tuple[list[ReadBatch], Ints]:
    """Returns what to read, and where each window's bins start among those of all batches.

    With `per_window`, every window's values depend on its own extent. Windows are joined only if
    they lie a multiple of `step` apart, which is one bin by default.
    """
    stretches = _stretches(grid, contig, start, per_window, step or grid.width)
    distinct = {id(stretch): stretch for stretch in stretches}.values()
    groups: list[list[Stretch]] = []
    bins = 0
    for stretch in sorted(distinct, key=lambda stretch: (stretch.contig, stretch.start)):
        stretch.first_bin = bins
        bins += (stretch.end - stretch.start) // grid.width
        if groups and _joins(groups[-1], stretch, (bins - groups[-1][0].first_bin) * grid.width):
            groups[-1].append(stretch)
        else:
            groups.append([stretch])
    first_bins, origins = np.array([(each.first_bin, each.start) for each in stretches]).T
    batches = [ReadBatch(group, grid.width) for group in groups]
    return batches, first_bins + (start - origins) // grid.width


def _stretches(grid: Grid, contig: Ints, start: Ints, per_window: bool, step: int) -> list[Stretch]:
    """Returns the stretch that holds each window."""
    lows, highs = grid.contigs.on_axis(contig, start, start + grid.span)
    special = per_window | (highs - lows < grid.span) | grid.blacklist.overlaps(lows, highs)
    stretches: dict[int, Stretch] = {}
    last = None
    for at in np.lexsort((start, start % step, contig, special)).tolist():
        here = Stretch(int(contig[at]), int(start[at]), int(start[at]) + grid.span)
        if special[at]:
            padding = max(-here.start, 0)
            inside = grid.blacklist.within(lows[at], highs[at])
            here.blacklisted = [(low + padding, high + padding) for low, high in inside]
        elif last is not None and _continues(last, here, grid, step):
            last.end, here = here.end, last
        stretches[at] = last = here
    return [stretches[at] for at in range(len(start))]


def _continues(last: Stretch, window: Stretch, grid: Grid, step: int) -> bool:
    # A cut between overlapping windows pools their common bins twice, so cuts are kept apart.
    longest = BATCH_BASES if window.start == last.end else max(BATCH_BASES, 8 * grid.span)
    return (
        last.contig == window.contig
        and last.start <= window.start <= last.end
        and (window.start - last.start) % step == 0
        and window.end - last.start <= longest
    )


def _joins(group: list[Stretch], stretch: Stretch, bases: int) -> bool:
    """Returns whether a stretch can be read with a group, which saves the fixed cost of a call."""
    return (
        group[0].contig == stretch.contig
        and group[0].blacklisted is None
        and stretch.blacklisted is None
        and len(group) < _BATCH_STRETCHES
        and bases <= BATCH_BASES
    )


class Binner:
    """Bins the tracks of one output into `binned`, a file at a time."""

    def __init__(self, targets: TrackWindows, step: int) -> None:
        grid, rules, contig, start = targets.grid, targets.rules, targets.contig, targets.start
        self.binned = Binned.empty(len(start), len(targets.tracks), grid.bins, rules.dtype)
        self._specs = [rules.effective(track.spec) for track in targets.tracks]
        self._grid, self._rules, self._transform = grid, rules, TRANSFORMS[rules.transform]
        self._keeps_float16 = rules.bit_compatible and self._transform.pools_float16
        per_window = rules.interpolate or self._keeps_float16
        self._batches, self._first_bins = plan_batches(grid, contig, start, per_window, step)
        order = np.argsort(self._first_bins, kind="stable")
        cuts = self._first_bins[order].searchsorted([batch.bins.start for batch in self._batches])
        self._in_batch = np.split(order, cuts[1:])
        """The windows of each batch."""
        self._unmappable = None
        if rules.unmappable_clip < 1:
            self._unmappable = grid.unmappable_bins(contig, start)

    def fill(self, views: dict[int, TrackFile]) -> Iterator[tuple[int, int]]:
        """Bins the tracks of one file, by their positions. It yields each batch's place first."""
        tracks = [self._specs[column] for column in views]
        shape, limit = (len(tracks), len(self._first_bins)), float(np.finfo(self._rules.dtype).max)
        stored = np.empty((*shape, self._grid.bins), self._rules.dtype)
        peaks, beyond = np.zeros(shape), np.zeros(shape, np.int64)
        for batch, windows in zip(self._batches, self._in_batch, strict=True):
            yield batch.contig, int(batch.starts[0])
            pooled: _Pooled = {}
            firsts = self._first_bins[windows] - batch.bins.start
            for row, (track, view) in enumerate(zip(tracks, views.values(), strict=True)):
                if view.match.held[batch.contig]:
                    values = self._values(view, track, batch, pooled).astype(np.float64, copy=False)
                else:
                    [zero] = self._transform.forward(np.zeros(1), track)
                    values = np.full(batch.bins.stop - batch.bins.start, zero)
                into = stored[row].view(np.uint16), peaks[row], beyond[row]
                store_bins(values, firsts, windows, self._grid.bins, limit, *into)
                if not peaks[row, windows].max() <= limit:
                    self._check_storable(values, track, batch)
        for row, column in enumerate(views):
            self.binned.values[:, column] = self._finished(stored[row])
            self.binned.peaks[column] = peaks[row]
            self.binned.saturated[column] = beyond[row] if self._rules.saturates else 0

    def _finished(self, targets: Array) -> Array:
        self._clip_unmappable(targets)
        if self._rules.decimals is None:
            return targets
        wider = np.float32 if targets.dtype == np.float16 else np.float64
        return np.around(targets.astype(wider), self._rules.decimals).astype(targets.dtype)

    def _values(
        self, file: TrackFile, track: TrackSpec, batch: ReadBatch, pooled: _Pooled
    ) -> Array:
        """Returns one batch's bins, transformed."""
        if self._rules.bit_compatible:
            parts = [self._pooled_as_upstream(file, track, stretch) for stretch in batch.stretches]
            return np.concatenate([self._transform.forward(part, track) for part in parts])
        pool: str = self._transform.statistics[track.sum_stat].pool
        scale = track.depth_factor * (track.scale if self._transform.scales_first else 1.0)
        if pool == "mean":
            pool, scale = "sum", scale / self._grid.width
        elif pool == "max" and scale < 0:
            pool = "min"
        key = file, pool, track.sign_first
        if key not in pooled:
            pooled[key] = self._pooled(file, batch, pool, track.sign_first)
        largest = _NEAR_INFINITY if track.clip is None and not self._rules.saturates else np.inf
        values = np.empty(len(pooled[key]))
        for at in range(0, len(values), _PIECE_BINS):
            piece = slice(at, at + _PIECE_BINS)
            scale_bins(pooled[key][piece], float(scale), largest, values[piece])
            values[piece] = self._transform.forward(values[piece], track)
        return values

    def _pooled(self, file: TrackFile, batch: ReadBatch, pool: str, turned: bool) -> Array:
        """Returns one batch's bins, in float64."""
        if not batch.needs_bases:
            stretches, width = (batch.contig, batch.starts, batch.ends), self._grid.width
            if pool == "median":
                bases = file.bins(*stretches, 1, "sum")
                bins = (
                    None if bases is None else pool_rows(bases.reshape(-1, width), pool, np.float64)
                )
            else:
                bins = file.bins(*stretches, width, _OPPOSITE[pool] if turned else pool)
            if bins is not None:
                return -bins if turned else bins
        parts = (self._bases(file, stretch, turned) for stretch in batch.stretches)
        rows = (bases.reshape(-1, self._grid.width) for bases in parts)
        return np.concatenate([pool_rows(bases, pool, np.float64) for bases in rows])

    def _pooled_as_upstream(self, file: TrackFile, track: TrackSpec, stretch: Stretch) -> Array:
        """Returns a stretch's bins, in the precision that baskerville has them in."""
        bases = self._bases(file, stretch, track.sign_first)
        if track.depth:
            bases = track.depth_factor * bases.astype(np.float32)
        if self._transform.scales_first:
            bases = track.scale * bases
        elif bases.dtype == np.float16 and not FLOAT16_TINY <= abs(track.scale) <= FLOAT16_MAX:
            bases = bases.astype(np.float32)
        pool = self._transform.statistics[track.sum_stat].pool
        return pool_rows(bases.reshape(-1, self._grid.width), pool, np.float32)

    def _bases(self, file: TrackFile, stretch: Stretch, turned: bool) -> Array:
        """Returns a number for each base, after interpolation and the blacklist."""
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
            values = as_upstream_reads(values, self._keeps_float16)
        elif self._rules.bit_compatible:
            values = values.astype(np.float32)
        uncovered = np.isnan(values)
        if has_gaps := uncovered.any():
            values[uncovered] = 0
            if self._rules.interpolate:
                values, has_gaps = interpolated(values, uncovered), np.False_
        if stretch.blacklisted:
            has_few_bins = self._grid.bins < _BASELINE_BINS
            no_baseline = has_few_bins or (has_gaps and self._rules.bit_compatible)
            percentile = self._transform.baseline_percentile
            baseline = 0.0 if no_baseline else quantile(values, percentile / 100).item()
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
        ceilings = quantile(exact, self._rules.unmappable_clip).astype(rows.dtype)[:, None]
        targets[affected] = np.where(self._unmappable[affected], np.minimum(rows, ceilings), rows)

    def _check_storable(self, values: Array, track: TrackSpec, batch: ReadBatch) -> None:
        def place(bins: Bools) -> str:
            starts = ranges(batch.starts, batch.ends - batch.starts)[:: self._grid.width]
            return f"{self._grid.contigs.names[batch.contig]}:{starts[bins.argmax()]}"

        name = f"Track {quote(track.identifier)} ({track.file})"
        if (undefined := np.isnan(values)).any():
            raise InputError(
                f"{name}: {track.sum_stat} is undefined for its negative values, as at "
                f"{place(undefined)}. Use sum or mean; or, for a minus strand stored as negatives, "
                "a negative scale."
            )
        if (
            not self._rules.saturates
            and (infinite := np.abs(values, dtype=np.float64) > _FLOAT32_MAX).any()
        ):
            raise InputError(
                f"{name} is infinite, or too large to store, as at {place(infinite)}. Give it a "
                "clip in the targets table."
            )
