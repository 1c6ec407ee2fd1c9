"""The Fréchet distance between two sets of windows, by their k-mer compositions."""

from typing import NamedTuple

import numpy as np

from genobeam.core.arrays import Array
from genobeam.windows.order import salted_hash

FEWEST_WINDOWS = 8
_DRAWS = 4


class Distance(NamedTuple):
    """In percentage points of k-mer frequency."""

    distance: float
    baseline: float
    """Between two halves of the reference."""
    windows: int
    """On each side of both."""


def frechet(first: Array, second: Array) -> float:
    """The distance (not its square) between the Gaussians fitted to two sets of rows.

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
    """How far `other` lies from `reference`; None where either has too few windows.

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
