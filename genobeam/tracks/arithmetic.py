"""Binning's arithmetic on plain arrays of bases and bins."""

import numpy as np

from genobeam.arrays import Array, Ints
from genobeam.kernels import kernel

FLOAT16_MAX = 65504.0
FLOAT16_TINY = 2.0**-14
"""Below this, float16 has fewer digits, and below 3e-8 it has none."""
_LEAST_EXPONENT = 1023 - 14
"""That of `FLOAT16_TINY`, as a float64 holds it."""
_MAGNITUDE = 2**63 - 1
"""The bits of a float64 without its sign, which are in the order of its size."""


@kernel
def scale_bins(pooled: Array, scale: float, largest: float, values: Array) -> None:
    """Scales bins, and makes those that are over `largest` infinite."""
    for at in range(len(pooled)):
        # The sign of a zero would tell how the stretch was read, and adding 0 removes it.
        values[at] = pooled[at] * (scale * np.inf if abs(pooled[at]) > largest else scale) + 0.0


@kernel
def store_bins(
    values: Array,
    firsts: Ints,
    windows: Ints,
    bins: int,
    limit: float,
    stored: Array,
    peaks: Array,
    beyond: Ints,
) -> None:
    """Rounds the bins that start at `firsts` into these windows' rows, and holds them to `limit`.

    `stored` is float16 or float32, seen as uint16. A window's peak is NaN if any of its bins is.
    """
    for number in range(len(windows)):
        own, window = values[firsts[number] : firsts[number] + bins], windows[number]
        bits, row, peak, count = own.view(np.int64), stored[window], 0, 0
        for at in range(bins):
            peak, count = max(peak, bits[at] & _MAGNITUDE), count + (abs(own[at]) > limit)
        peaks[window], beyond[window] = np.int64(peak).view(np.float64), count
        if limit > FLOAT16_MAX:
            wide = row.view(np.float32)
            for at in range(bins):
                wide[at] = min(max(own[at], -limit), limit)
            continue
        for at in range(bins):
            # Numba has no float16. Adding a power of 2 that is 42 places higher rounds to its 11
            # digits, and leaves them in the lowest bits.
            size = min(abs(own[at]), limit)
            exponent = max(int(np.float64(size).view(np.int64)) >> 52, _LEAST_EXPONENT)
            total = size + np.int64(exponent + 42 << 52).view(np.float64)
            digits = np.float64(total).view(np.int64) & 0xFFF
            row[at] = (bits[at] >> 48 & 0x8000) | (exponent - _LEAST_EXPONENT << 10) + digits


def pool_rows(rows: Array, pool: str, precision: type) -> Array:
    """Returns the sum, mean, median, max or min of each row of bases."""
    if pool in ("sum", "mean"):
        return np.asarray(getattr(rows, pool)(axis=1, dtype=precision))
    if pool == "median":  # sorting short rows is several times faster than np.median
        width = rows.shape[1]
        middle = np.sort(rows, axis=1)[:, (width - 1) // 2 : width // 2 + 1]
        return np.asarray(middle.mean(axis=1, dtype=precision))
    return np.asarray(getattr(rows, pool)(axis=1))


def as_upstream_reads(values: Array, stays_float16: bool) -> Array:
    """Rounds each base to float16, except those that would overflow."""
    fits = ~(np.abs(values) > FLOAT16_MAX)
    if fits.all():
        return values.astype(np.float16).astype(np.float16 if stays_float16 else np.float32)
    values[fits] = values[fits].astype(np.float16)
    return values.astype(np.float32)


def interpolated(values: Array, uncovered: Array) -> Array:
    """Fills the gaps linearly, with a zero assumed just outside each end."""
    known = np.flatnonzero(~uncovered)
    filled = values.astype(np.float64)
    filled[uncovered] = np.interp(
        np.flatnonzero(uncovered), np.r_[-1, known, len(values)], np.r_[0.0, filled[known], 0.0]
    )
    return filled


def quantile(values: Array, share: float) -> Array:
    """Returns linear quantiles of the last axis, rounded as NumPy 1.24 rounds them."""
    below, weight = divmod(share * (values.shape[-1] - 1), 1)
    ranks = [int(below), min(int(below) + 1, values.shape[-1] - 1)]
    ordered = np.sort(np.asarray(values, np.float64), axis=-1)
    low, high = ordered[..., ranks[0]], ordered[..., ranks[1]]
    with np.errstate(over="ignore"):
        rounded = np.asarray(high - low).astype(values.dtype).astype(np.float64)
    step = np.where(np.isfinite(rounded), rounded, high - low)
    return np.asarray(low + step * weight if weight < 0.5 else high - step * (1 - weight))
