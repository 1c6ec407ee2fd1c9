"""A second, plain route from per-base values to targets, for validation to compare with.

It works in float64 and shares no arithmetic with the route that writes records. Every step after
pooling is monotonic, so it carries a lower and an upper bound through them. The bounds allow for
rounding and for nothing else.

Records are shuffled, so checking each in turn would read every block of a track many times. A
record whose hash differs may still be right to within rounding, so it is then checked bin by bin.
"""

import itertools
from collections import defaultdict
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import NamedTuple

import numpy as np

from genobeam.arrays import Array, Bools, Ints
from genobeam.intervals import Spans
from genobeam.tracks.arithmetic import FLOAT16_MAX
from genobeam.tracks.binning import Grid, Rules, TrackWindows
from genobeam.tracks.formats import open_track
from genobeam.tracks.formats.base import TrackFile
from genobeam.tracks.formats.runs import INFINITY
from genobeam.tracks.spec import TrackSpec

_MOST_HASHES = 1 << 24
"""Where records times tracks are more than this, tracks share a hash."""
_BATCH_BASES = 1 << 21
_TASK_BATCHES = 32
_FEW_BINS = 128


def bounds(
    file: TrackFile, track: TrackSpec, grid: Grid, rules: Rules, contig: int, start: int
) -> tuple[Array, Array]:
    """Returns the least and the greatest value that each bin of a forward window may hold."""
    track = rules.effective(track)
    rows = _base_values(file, track, grid, rules, contig, start).reshape(grid.bins, grid.width)
    rows = rows * track.depth_factor
    if rules.transform == "baskerville":
        rows = rows * track.scale
    pool = _statistic(track)
    pooled = getattr(np, pool)(rows, axis=1)
    precision = 1e-11
    if rules.bit_compatible:
        precision = 4e-3 if rules.transform == "basenji2" else 4e-6
    slack = precision * (np.sum if pool == "sum" else np.max)(np.abs(rows), axis=1)
    ends = np.sort([_transformed(pooled + side * slack, track, rules) for side in (-1, 1)], axis=0)
    shift = 1 if track.sum_stat.endswith(("sqrt", "exp75")) else 0  # these add 1 and take it off
    ends += np.array([[-1], [1]]) * (np.abs(ends) + shift) * precision
    marked = unmappable_bins(grid, contig, start)
    low, high = (_stored(end, marked, rules, side) for end, side in zip(ends, (-1, 1), strict=True))
    return low, high


def _pool_of(track: TrackSpec, rules: Rules) -> str:
    """Returns the NumPy function that pools a track's bases for `_nearest`."""
    pool = _statistic(track).replace("mean", "sum")
    is_turned_later = rules.transform == "baskerville" and track.scale < 0
    return "min" if pool == "max" and is_turned_later else pool


def _pooled_bins(
    file: TrackFile,
    rules: Rules,
    contig: int,
    starts: Ints,
    ends: Ints,
    width: int,
    pool: str,
    is_turned: bool,
) -> Array:
    """Returns the bins of stretches that lie inside their contig, with no mask applied."""
    steps = file.plain_steps(contig, starts, ends)
    needs_bases = rules.bit_compatible or not (pool == "sum" or (pool == "max" and not is_turned))
    if steps is not None and not needs_bases:
        bins = steps.bins(starts, ends, width, pool)
        if np.abs(bins).max() < INFINITY:
            return -bins if is_turned else bins
    read = partial(file.plain_bases, contig) if steps is None else steps.bases
    values = np.concatenate(list(map(read, starts.tolist(), ends.tolist())))
    values[np.isnan(values)] = 0
    if rules.bit_compatible:
        _round_as_upstream(values, file)
    rows = values.clip(-INFINITY, INFINITY, out=values).reshape(-1, width)
    return np.asarray(getattr(np, pool)(-rows if is_turned else rows, axis=1))


def _nearest(pooled: Array, track: TrackSpec, grid: Grid, rules: Rules, marked: Bools) -> Array:
    """Returns the targets of pooled (windows, bins), with no allowance for rounding."""
    track = rules.effective(track)
    factor = track.depth_factor * (track.scale if rules.transform == "baskerville" else 1)
    if _statistic(track) == "mean":
        factor /= grid.width
    return _stored(_transformed(pooled * factor, track, rules), marked, rules, 0)


def _statistic(track: TrackSpec) -> str:
    return track.sum_stat.split("_")[0].replace("avg", "mean").replace("peak", "mean")


def unmappable_bins(grid: Grid, contig: int, start: int) -> Bools:
    """Returns whether each bin of a window is unmappable."""
    marked, width = np.zeros(grid.bins, bool), grid.width
    for begin, end in _overlaps(grid, grid.unmappable, contig, start):
        for at in range(begin // width, (end - 1) // width + 1):
            marked[at] |= min((at + 1) * width - begin, end - at * width) >= 0.1 * width
    return marked


def _overlaps(grid: Grid, regions: Spans, contig: int, start: int) -> list[tuple[int, int]]:
    """Returns the regions that touch the labelled span, counted from its start."""
    offset, length = grid.contigs.offsets[contig], grid.contigs.lengths[contig]
    first, last = max(start, 0), min(start + grid.span, length)
    near = slice(
        regions.ends.searchsorted(offset + first), regions.starts.searchsorted(offset + last)
    )
    begins = np.maximum(regions.starts[near] - offset, first)
    ends = np.minimum(regions.ends[near] - offset, last)
    return [(begins[at] - start, ends[at] - start) for at in np.flatnonzero(begins < ends)]


def _base_values(
    file: TrackFile, track: TrackSpec, grid: Grid, rules: Rules, contig: int, start: int
) -> Array:
    """Returns the labelled span's bases, after interpolation and the blacklist."""
    values = np.zeros(grid.span)
    first, last = max(start, 0), min(start + grid.span, int(grid.contigs.lengths[contig]))
    if file.match.held[contig] and first < last:
        values[first - start : last - start] = file.plain_bases(contig, first, last)
    values = np.clip(-values if track.sign_first else values, -INFINITY, INFINITY)
    if rules.bit_compatible:
        _round_as_upstream(values, file)
    if rules.interpolate:
        padded = np.concatenate([[0], values, [0]])
        known = np.flatnonzero(~np.isnan(padded))
        values = np.interp(np.arange(1, grid.span + 1), known, padded[known])
    has_baseline = grid.bins >= 8 and not (rules.bit_compatible and np.isnan(values).any())
    values[np.isnan(values)] = 0
    if blacklisted := _overlaps(grid, grid.blacklist, contig, start):
        is_2020 = rules.transform == "basenji2"
        baseline = np.percentile(values, 10 if is_2020 else 50) if has_baseline else 0
        for begin, end in blacklisted:
            if is_2020 or (baseline < 0 and rules.bit_compatible):
                values[begin:end] = baseline
            else:
                values[begin:end] = np.clip(values[begin:end], -abs(baseline), abs(baseline))
    return values


def _round_as_upstream(values: Array, file: TrackFile) -> None:
    small = np.abs(values) <= FLOAT16_MAX
    values[small] = values[small].astype("f2" if file.upstream_reads_float16 else "f4")


def _transformed(x: Array, track: TrackSpec, rules: Rules) -> Array:
    current = rules.transform == "baskerville"
    if track.sum_stat == "peak":
        x = np.minimum(2 * np.sqrt(np.maximum(x, 0)), 1)
    elif track.sum_stat == "sum_exp75":
        x = np.maximum(x + 1, 0) ** 0.75 - 1
    elif track.sum_stat.endswith("_sqrt"):
        x = np.maximum(x + 1, 0) ** 0.5 - 1 if current else np.maximum(x, 0) ** 0.75
    if track.clip_soft is not None:
        excess = np.maximum(x - track.clip_soft, 0)
        x = np.minimum(x, track.clip_soft) + ((excess + 1) ** 0.5 - 1 if current else excess**0.5)
    if track.clip is not None:
        x = np.clip(x, 0 if rules.transform == "basenji2" else -track.clip, track.clip)
    if current:
        return x
    return x * (abs(track.scale) if track.sign_first else track.scale)


def _stored(x: Array, marked: Bools, rules: Rules, side: int) -> Array:
    if rules.saturates:
        x = np.clip(x, -FLOAT16_MAX, FLOAT16_MAX)
    with np.errstate(over="ignore"):
        x = x.astype(rules.dtype)
    if rules.unmappable_clip < 1 and marked.any():
        x = x.astype(np.float64)
        below, share = divmod(rules.unmappable_clip * (x.shape[-1] - 1), 1)
        ordered = np.sort(x)[..., int(below) : int(below) + 1 + (share > 0)]
        low, high = ordered[..., :1], ordered[..., -1:]
        share += side * (1e-3 if rules.bit_compatible else 1e-9)
        ceiling = np.clip(low + share * (high - low), low, high).astype(rules.dtype)
        x = np.where(marked, np.minimum(x, ceiling), x)
    if rules.decimals is not None:
        factor = np.array(10**rules.decimals, "f4" if rules.dtype == "float16" else "f8")
        x = np.rint(x.astype(factor.dtype) * factor) / factor
    return x.astype(rules.dtype, copy=False)


def are_worthwhile(targets: TrackWindows) -> bool:
    """Returns whether most right records would have the hash that is worked out for them.

    Under --bit-compatible, float32 now and then changes the last bit of a bin, and basenji2's
    float16 often does.
    """
    rules = targets.rules
    return not rules.bit_compatible or (
        targets.grid.bins <= _FEW_BINS and rules.transform != "basenji2"
    )


class _Batch(NamedTuple):
    """Windows of one contig."""

    rows: Ints
    contig: int
    starts: Ints
    is_simple: Bools
    """Whether each window's bins depend on their own bases alone."""
    marks: Array | None
    """The unmappable bins, as packed bits, where they are clipped."""


class TargetHashes:
    """The hashes that some consecutive records' targets should have, once `derive` has run."""

    def __init__(self, targets: TrackWindows, rows: range) -> None:
        self._targets, self._rows, tracks = targets, rows, len(targets.tracks)
        self._pairs = [track.spec.strand_pair for track in targets.tracks]
        groups = min(tracks, max(1, _MOST_HASHES // max(len(rows), 1)))
        self._groups = np.arange(tracks) * groups // tracks
        self._group_starts = self._groups.searchsorted(np.arange(groups))
        self._hashes = np.zeros((len(rows), groups), np.uint64)
        # The hash is a weighted sum, so tracks can be added to it in any order.
        weights = np.random.default_rng(0).integers(0, 2**64, targets.grid.bins + tracks, np.uint64)
        self._track_weights, self._bin_weights = np.split(weights | np.uint64(1), [tracks])

    def derive(self, threads: int = 1, advance: Callable[[int], None] = lambda done: None) -> None:
        """Reads each file once. `advance` hears of tracks times records."""
        by_file, batches = defaultdict(list), list(self._batches())
        for number, track in enumerate(self._targets.tracks):
            by_file[track.reading].append(number)
        parts = [batches[at : at + _TASK_BATCHES] for at in range(0, len(batches), _TASK_BATCHES)]
        pool = ThreadPoolExecutor(threads)
        try:
            tasks = itertools.product(by_file.values(), parts)
            for numbers, rows, hashes in pool.map(lambda task: self._hash(*task), tasks):
                for number, column in zip(numbers, hashes, strict=True):
                    self._hashes[rows - self._rows.start, self._groups[number]] += column
                advance(hashes.size)
        finally:
            pool.shutdown(wait=False, cancel_futures=True)

    def doubtful(self, row: int, target: Array, strand: str) -> list[int]:
        """Returns the tracks in which a record's (bins, tracks) may differ from their files."""
        forward = target[::-1, self._pairs] if strand == "-" else target
        hashes = self._weighted(forward.T) * self._track_weights
        differs = (
            np.add.reduceat(hashes, self._group_starts) != self._hashes[row - self._rows.start]
        )
        return list(np.flatnonzero(differs[self._groups]).tolist())

    def _weighted(self, values: Array) -> Array:
        """Hashes each row of bins. The sign of a zero is ignored."""
        bits = values.view(f"u{values.itemsize}")
        return np.asarray(np.einsum("rb,b->r", bits * (bits << 1 > 0), self._bin_weights))

    def _batches(self) -> Iterator[_Batch]:
        targets, grid = self._targets, self._targets.grid
        rows = np.asarray(self._rows, np.int64)
        rows = rows[np.lexsort((targets.start[rows], targets.contig[rows]))]
        size = max(1, _BATCH_BASES // grid.span)
        for own in np.split(rows, np.flatnonzero(np.diff(targets.contig[rows])) + 1):
            for at in range(0, len(own), size):
                some = own[at : at + size]
                contig, starts, marks = int(targets.contig[some[0]]), targets.start[some], None
                is_simple = (starts >= 0) & (starts + grid.span <= grid.contigs.lengths[contig])
                lows = grid.contigs.offsets[contig] + starts
                begun = grid.blacklist.starts.searchsorted(lows + grid.span)
                is_simple &= begun == grid.blacklist.ends.searchsorted(lows, "right")
                if targets.rules.unmappable_clip < 1:
                    marked = [unmappable_bins(grid, contig, s) for s in starts.tolist()]
                    marks = np.packbits(marked, axis=1)
                yield _Batch(
                    some, contig, starts, is_simple & (not targets.rules.interpolate), marks
                )

    def _hash(self, numbers: list[int], batches: list[_Batch]) -> tuple[list[int], Ints, Array]:
        """Returns these tracks of one file, the batches' rows, and the (tracks, rows) hashes."""
        targets, hashes = self._targets, []
        specs = [targets.tracks[number].spec for number in numbers]
        with open_track(targets.tracks[numbers[0]], targets.grid.contigs) as file:
            views = file.for_tracks(specs)
            for batch in batches:
                marked = np.zeros((1, 1), bool)
                if batch.marks is not None:
                    marked = np.unpackbits(batch.marks, axis=1, count=targets.grid.bins).view(bool)
                pooled = self._pooled(views, specs, batch)
                hashes.append(
                    [
                        self._weighted(_nearest(own, spec, targets.grid, targets.rules, marked))
                        for spec, own in zip(specs, pooled, strict=True)
                    ]
                )
        rows = np.concatenate([batch.rows for batch in batches])
        return numbers, rows, np.hstack(hashes) * self._track_weights[numbers, None]

    def _pooled(self, files: list[TrackFile], specs: list[TrackSpec], batch: _Batch) -> list[Array]:
        """Returns each row's (windows, bins). Rows take turns, so that they share what is read."""
        grid, rules = self._targets.grid, self._targets.rules
        ways = [
            (file, spec.sign_first, _pool_of(spec, rules))
            for file, spec in zip(files, specs, strict=True)
        ]
        examples = dict(zip(ways, specs, strict=True))
        pooled = {way: np.zeros((len(batch.rows), grid.bins)) for way in examples}
        if not files[0].match.held[batch.contig]:
            return [pooled[way] for way in ways]
        if batch.is_simple.any():
            starts, ends, places = _stretches(batch.starts[batch.is_simple], grid.bins, grid.width)
            for (file, is_turned, pool), values in pooled.items():
                bins = _pooled_bins(
                    file, rules, batch.contig, starts, ends, grid.width, pool, is_turned
                )
                windows = np.lib.stride_tricks.sliding_window_view(bins, grid.bins)
                values[batch.is_simple] = windows[places]
        for at in np.flatnonzero(~batch.is_simple).tolist():
            for way, spec in examples.items():
                start = int(batch.starts[at])
                bases = _base_values(way[0], spec, grid, rules, batch.contig, start)
                pooled[way][at] = getattr(np, way[2])(bases.reshape(grid.bins, -1), axis=1)
        return [pooled[way] for way in ways]


def _stretches(starts: Ints, bins: int, width: int) -> tuple[Ints, Ints, Ints]:
    """Joins windows that touch and whose bins line up.

    Returns the stretches' starts and ends, and each window's place among all their bins.
    """
    order = np.lexsort((starts, starts % width))
    starts, steps = starts[order], np.diff(starts[order])
    is_first = np.append(True, (steps % width != 0) | (steps > bins * width))
    places = np.empty(len(starts), np.int64)
    places[order] = np.append(0, np.where(is_first[1:], bins, steps // width).cumsum())
    return starts[is_first], starts[np.roll(is_first, -1)] + bins * width, places
