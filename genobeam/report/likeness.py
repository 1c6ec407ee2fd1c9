"""How tracks compare with one another, in a sample of bins."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from genobeam.core.arrays import Array, Ints
from genobeam.records.schema import widen
from genobeam.tracks.strands import strands_of
from genobeam.tracks.transforms import TrackSpec

MOST_DRAWN = 40
_BLOCK = 1024
_DUPLICATE = 0.999
_FEWEST_FILLED = 20
"""With fewer sampled bins than this that are not zero, tracks can agree by chance."""
_OPPOSED = -0.2


@dataclass(frozen=True)
class Likeness:
    bins: int
    closest: Ints
    """For each track, the one that it correlates with best; -1 if it or all others are constant."""
    closest_r: Array
    drawn: Ints
    """The tracks of `matrix`: all, or some that are evenly spaced."""
    matrix: Array
    """Pearson's r; NaN for a constant track."""
    duplicates: dict[int, int]
    """For a track that is a copy of an earlier one, scaled or not, that one."""
    swapped: list[int]
    """The plus track of each pair whose strands go against those of the other pairs."""

    @classmethod
    def of(cls, sample: Array, specs: Sequence[TrackSpec]) -> Self:
        """`sample` is (bins, tracks). A model's outputs have no `specs`."""
        values = np.nan_to_num(widen(sample).T, posinf=0, neginf=0)
        units, width = _units(values), len(values)
        varies = np.asarray(units.any(axis=1))
        closest, closest_r = _closest(units, varies)
        count = min(width, MOST_DRAWN)
        drawn = np.arange(count) * width // count
        matrix = np.where(
            np.outer(varies[drawn], varies[drawn]), _r(units[drawn], units[drawn]), np.nan
        )
        alike = np.flatnonzero(closest_r >= _DUPLICATE).tolist() if specs else []
        pairs = sorted({(max(at, int(closest[at])), min(at, int(closest[at]))) for at in alike})
        duplicates = {one: other for one, other in pairs[::-1] if _are_copies(values[[one, other]])}
        return cls(
            len(sample), closest, closest_r, drawn, matrix, duplicates, _swapped(values, specs)
        )


def _units(values: Array) -> Array:
    """Rows whose products are Pearson's r. That of a constant track is all 0."""
    centred = values - values.mean(axis=1, keepdims=True, dtype=np.float64).astype(np.float32)
    sizes = np.sqrt(np.einsum("ij,ij->i", centred, centred, dtype=np.float64))
    centred /= np.where(sizes > 0, sizes, 1).astype(np.float32)[:, None]
    return np.asarray(centred)


def _r(some: Array, others: Array) -> Array:
    """Rounded, so that the page does not depend on the order in which a processor sums."""
    return np.asarray(np.round(some @ others.T, 4))


def _closest(units: Array, varies: Array) -> tuple[Ints, Array]:
    """Each block of tracks is compared with itself and those after it."""
    closest, best = np.full(len(units), -1), np.full(len(units), -np.inf)
    for first in range(0, len(units), _BLOCK):
        block = _r(units[first : first + _BLOCK], units[first:])
        np.fill_diagonal(block, -np.inf)
        block[:, ~varies[first:]] = block[~varies[first : first + _BLOCK]] = -np.inf
        for found in (block.T, block):
            own = slice(first, first + len(found))
            is_better = found.max(axis=1) > best[own]
            closest[own] = np.where(is_better, first + found.argmax(axis=1), closest[own])
            best[own] = np.maximum(best[own], found.max(axis=1))
    return closest, best


def _are_copies(pair: Array) -> bool:
    """One shared spike can make two tracks correlate, but not their roots as well."""
    roots = _units(np.sign(pair) * np.sqrt(np.abs(pair)))
    return bool(np.count_nonzero(pair[0]) >= _FEWEST_FILLED and roots[0] @ roots[1] >= _DUPLICATE)


def _swapped(values: Array, specs: Sequence[TrackSpec]) -> list[int]:
    """Genes lie on the same strands in every sample, so plus less minus should agree in all."""
    plus = [at for at, strand in enumerate(strands_of(specs)) if strand == "+"]
    roots = [
        np.sqrt(np.abs(values[rows])) for rows in (plus, [specs[at].strand_pair for at in plus])
    ]
    is_filled = np.count_nonzero(roots[0] != roots[1], axis=1) >= _FEWEST_FILLED
    if is_filled.sum() < 2:
        return []
    leans = _units((roots[0] - roots[1])[is_filled])
    agreement = (leans @ leans.sum(axis=0) - 1) / (len(leans) - 1)
    return list(np.array(plus)[is_filled][agreement < _OPPOSED].tolist())
