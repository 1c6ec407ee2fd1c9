"""The published scores of a variant, from the untransformed (bins, tracks) of its two alleles."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from genobeam.core.arrays import Array
from genobeam.tracks.transforms import TRANSFORMS, TrackSpec

SCORES = ("SUM", "logSUM", "D2", "logD2", "logSED")
DISTANCES = ("D2", "logD2")
"""baskerville merges the strands of these as the sides of a right triangle, and adds the others."""

_BLOCK_VALUES = 1 << 16


def scores(ref: Array, alt: Array, names: Sequence[str], merge: Callable[[Array], Array]) -> Array:
    """Returns (scores, tracks), for the tracks that `merge` makes of some bins' tracks.

    A logarithm of a value of -1 or less gives NaN or an infinity.
    """
    count = merge(ref[:0]).shape[1]
    sums = {name: np.zeros(count) for name in ("REF", "SUM", "logSUM", "D2", "logD2")}
    step = max(_BLOCK_VALUES // ref.shape[1], 1)  # so that the work stays in the CPU's cache
    with np.errstate(invalid="ignore", divide="ignore"):
        for at in range(0, len(ref), step):
            before = ref[at : at + step]
            before, change = merge(before), merge(alt[at : at + step] - before)
            _add(sums, "SUM", "D2", change)
            if "logSED" in names:
                sums["REF"] += before.sum(axis=0, dtype=np.float64)
            if "logSUM" in names or "logD2" in names:
                # The logarithm of the ratio keeps a small change, which a difference would lose.
                _add(sums, "logSUM", "logD2", np.log1p(change / np.maximum(1 + before, 0)))
        found = {
            "SUM": sums["SUM"],
            "logSUM": sums["logSUM"] / np.log(2),
            "D2": np.sqrt(sums["D2"]),
            "logD2": np.sqrt(sums["logD2"]) / np.log(2),
            "logSED": np.log1p(sums["SUM"] / np.maximum(1 + sums["REF"], 0)) / np.log(2),
        }
    return np.stack([found[name] for name in names])


def _add(sums: dict[str, Array], total: str, squares: str, change: Array) -> None:
    sums[total] += change.sum(axis=0, dtype=np.float64)
    sums[squares] += np.square(change).sum(axis=0, dtype=np.float64)


@dataclass
class Untransform:
    """Undoes the soft clip and the root of all tracks at once. `scale` is left in, as published."""

    transform: str
    tracks: Sequence[TrackSpec]

    def __post_init__(self) -> None:
        self._soft = np.array([track.clip_soft or np.inf for track in self.tracks], np.float32)
        self._scale = np.ones(len(self.tracks), np.float32)
        if not TRANSFORMS[self.transform].scales_first:
            self._scale[:] = [abs(track.scale) for track in self.tracks]
        statistics = np.array([track.sum_stat for track in self.tracks])
        self._rooted = {
            name: np.flatnonzero(statistics == name)
            for name in np.unique(statistics).tolist()
            if name.endswith(("_sqrt", "_exp75"))
        }

    def __call__(self, predicted: Array) -> Array:
        arithmetic = TRANSFORMS[self.transform]
        values = np.divide(predicted, self._scale, dtype=np.float32, order="C")
        bins, tracks = np.divmod(np.flatnonzero(values > self._soft), values.shape[1])
        floor = self._soft[tracks] - arithmetic.soft_offset
        values[bins, tracks] = floor + np.square(values[bins, tracks] - floor)
        for name, columns in self._rooted.items():
            values[:, columns] = arithmetic.statistics[name].unsquash(values.take(columns, axis=1))
        values *= self._scale
        return np.asarray(values)
