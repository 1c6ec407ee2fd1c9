"""Measures the bases of windows: their composition, and the distance between sets of them."""

from functools import lru_cache
from typing import NamedTuple

import numpy as np

from genobeam.arrays import Array, salted_hash
from genobeam.records.encodings import Encoding

K = 3
MOST_BASES = 8192
"""A longer window is read in evenly spaced pieces, which hold this many bases together."""

_PIECES = 64
_UNKNOWN = 4
_WEIGHTS = np.array([4, 3, 2, 1], np.float32)
_KNOWN_WORDS = np.flatnonzero((np.indices((5,) * K).reshape(K, -1) != _UNKNOWN).all(axis=0))


class Composition(NamedTuple):
    """The make-up of one window's bases."""

    gc: float
    """Of the known bases; NaN with none."""
    unknown: float
    kmers: Array
    """Each k-mer's share of those with no unknown base, in alphabetical order; NaN with none."""


class MeasuredBases(NamedTuple):
    """A copy of the bases of a window that are measured, in their stored form."""

    stored: Array
    pieces: int
    bases: int


def excerpt(stored: Array, length: int, codec: Encoding) -> MeasuredBases:
    """Copies a stored sequence, or evenly spaced pieces of a long one."""
    if length <= MOST_BASES:
        return MeasuredBases(stored.copy(), 1, length)
    whole_rows = len(stored) - length % 2  # an odd length may end in a padded row
    rows = _rows(whole_rows, codec.shape(MOST_BASES // _PIECES)[0])
    return MeasuredBases(stored.take(rows, axis=0), _PIECES, MOST_BASES)


def measure(excerpt: MeasuredBases, codec: Encoding) -> Composition:
    """Returns the composition of an excerpt."""
    ranks = (codec.decode(excerpt.stored, excerpt.bases) @ _WEIGHTS).astype(np.uint8)
    codes = (_UNKNOWN - ranks).reshape(excerpt.pieces, -1)  # 0 to 3 for ACGT
    unknown = int(np.count_nonzero(codes == _UNKNOWN))
    strong = int(np.count_nonzero((codes == 1) | (codes == 2)))
    places = max(codes.shape[1] - K + 1, 0)
    words = codes[:, :places]
    for offset in range(1, K):
        words = words * 5 + codes[:, offset : offset + places]
    counts = np.bincount(words.ravel(), minlength=5**K)[_KNOWN_WORDS]
    return Composition(
        gc=strong / ((codes.size - unknown) or np.nan),
        unknown=unknown / max(codes.size, 1),
        kmers=(counts / (counts.sum() or np.nan)).astype(np.float32),
    )


@lru_cache(maxsize=4)
def _rows(count: int, per_piece: int) -> Array:
    firsts = np.arange(_PIECES) * (count - per_piece) // (_PIECES - 1)
    return np.asarray(firsts[:, None] + np.arange(per_piece)).ravel()


FEWEST_WINDOWS = 8
_DRAWS = 4


class Distance(NamedTuple):
    """A distance between two sets of windows, in percentage points of k-mer frequency."""

    distance: float
    baseline: float
    """Between two halves of the reference."""
    windows: int
    """On each side of both."""


def frechet(first: Array, second: Array) -> float:
    """Returns the distance (not its square) between the Gaussians fitted to two sets of rows.

    With covariances A'A and B'B, the trace of the root of their product is the sum of the
    singular values of AB'. That holds, and is stable, with fewer rows than columns too.
    """
    first, second = first.astype(np.float64), second.astype(np.float64)
    a, b = (np.linalg.qr(x - x.mean(axis=0), "r") / np.sqrt(len(x) - 1) for x in (first, second))
    means = np.square(first.mean(axis=0) - second.mean(axis=0)).sum()
    spread = np.square(a).sum() + np.square(b).sum()
    square = means + spread - 2 * np.linalg.svd(a @ b.T, compute_uv=False).sum()
    return float(np.sqrt(square)) if square > 1e-12 * spread else 0.0


def compare(reference: Array, other: Array) -> Distance | None:
    """Returns how far `other` lies from `reference`, or None if either has too few windows.

    Even two samples of one population lie apart, the more so the smaller they are. So the
    distance and its baseline both come from samples of one size, averaged over a few draws.
    """
    size = min(len(other), len(reference) // 2)
    if size < FEWEST_WINDOWS:
        return None
    draws = []
    for draw in range(_DRAWS):
        ours, theirs = _shuffled(reference, draw), _shuffled(other, draw)
        half = ours[:size]
        draws.append((frechet(half, theirs[:size]), frechet(half, ours[size : 2 * size])))
    distance, baseline = (float(f"{100 * mean:.4g}") for mean in np.mean(draws, axis=0))
    return Distance(distance, baseline, size)


def _shuffled(rows: Array, draw: int) -> Array:
    return np.asarray(rows[np.argsort(salted_hash(f"draw:{draw}", np.arange(len(rows))))])
