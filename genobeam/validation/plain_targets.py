"""A second, plain route from per-base values to targets, for validation to compare with.

It works in float64 and shares no arithmetic with the route that writes records. Every step after
pooling is monotonic, so it carries a lower and an upper bound through them. The bounds allow for
rounding and for nothing else.
"""

from functools import partial

import numpy as np

from genobeam.core.arrays import Array, Bools, Ints
from genobeam.core.spans import Spans
from genobeam.tracks.binning import FLOAT16_MAX, INFINITY, Rules
from genobeam.tracks.formats.base import TrackFile
from genobeam.tracks.grid import Grid
from genobeam.tracks.transforms import TrackSpec


def bounds(
    file: TrackFile, track: TrackSpec, grid: Grid, rules: Rules, contig: int, start: int
) -> tuple[Array, Array]:
    """The least and the greatest value that each bin of a forward window may hold."""
    track = rules.effective(track)
    rows = bases(file, track, grid, rules, contig, start).reshape(grid.bins, grid.width)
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


def pool_of(track: TrackSpec, rules: Rules) -> str:
    """Returns the NumPy function that pools a track's bases for `nearest`."""
    pool = _statistic(track).replace("mean", "sum")
    is_turned_later = rules.transform == "baskerville" and track.scale < 0
    return "min" if pool == "max" and is_turned_later else pool


def pooled(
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


def nearest(pooled: Array, track: TrackSpec, grid: Grid, rules: Rules, marked: Bools) -> Array:
    """Returns the targets of pooled (windows, bins), with no allowance for rounding."""
    track = rules.effective(track)
    factor = track.scale if rules.transform == "baskerville" else 1
    if _statistic(track) == "mean":
        factor /= grid.width
    return _stored(_transformed(pooled * factor, track, rules), marked, rules, 0)


def _statistic(track: TrackSpec) -> str:
    return track.sum_stat.split("_")[0].replace("avg", "mean").replace("peak", "mean")


def unmappable_bins(grid: Grid, contig: int, start: int) -> Bools:
    marked, width = np.zeros(grid.bins, bool), grid.width
    for begin, end in _overlaps(grid, grid.unmappable, contig, start):
        for at in range(begin // width, (end - 1) // width + 1):
            marked[at] |= min((at + 1) * width - begin, end - at * width) >= 0.1 * width
    return marked


def _overlaps(grid: Grid, regions: Spans, contig: int, start: int) -> list[tuple[int, int]]:
    """The regions on the contig that touch the labelled span, counted from its start."""
    offset, length = grid.contigs.offsets[contig], grid.contigs.lengths[contig]
    first, last = max(start, 0), min(start + grid.span, length)
    near = slice(
        regions.ends.searchsorted(offset + first), regions.starts.searchsorted(offset + last)
    )
    begins = np.maximum(regions.starts[near] - offset, first)
    ends = np.minimum(regions.ends[near] - offset, last)
    return [(begins[at] - start, ends[at] - start) for at in np.flatnonzero(begins < ends)]


def bases(
    file: TrackFile, track: TrackSpec, grid: Grid, rules: Rules, contig: int, start: int
) -> Array:
    values = np.zeros(grid.span)
    first, last = max(start, 0), min(start + grid.span, int(grid.contigs.lengths[contig]))
    if file.match.holds(np.array([contig]))[0] and first < last:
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
