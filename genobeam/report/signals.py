"""Statistics of each track, and how tracks compare with one another."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np

from genobeam.arrays import Array, Bools, Ints
from genobeam.dataset.manifest import Manifest
from genobeam.records.schema import widen
from genobeam.tracks.spec import TRANSFORMS, TrackSpec
from genobeam.tracks.strands import strands_of

_MOST_TRACKS = 20_000
"""An output with a longer last axis is a profile, and is counted as one track."""
_SAMPLED_VALUES = 1 << 22
_FEWEST_SAMPLED_BINS = 1 << 16
_SAMPLED_SHARDS = 64
_SUMS_KEPT = 1 << 16
_FOLDED_WIDTH = 1024
_KEPT_VALUES = 1 << 24
_KEPT_BINS = (1 << 11, 1 << 14)
"""The fewest and the most bins whose values are kept, for histograms and correlations."""
_HISTOGRAM_STEPS = 12


class ReportedTrack(NamedTuple):
    """One row of the report's table of tracks."""

    number: int
    name: str
    description: str
    mean: float
    minimum: float
    maximum: float
    zero: float
    clipped: float | None
    """None where the track has no clip."""
    histogram: list[int]

    @property
    def is_empty(self) -> bool:
        """Whether the track is zero in every bin."""
        return self.minimum == self.maximum == 0


class TrackTable(NamedTuple):
    """The statistics of each track of one feature."""

    signal: "Signal"
    tracks: list[ReportedTrack]
    sampled_bins: int
    likeness: "Likeness"

    @property
    def is_sampled(self) -> bool:
        """Whether the sums leave some bins out."""
        return self.sampled_bins < self.signal.all_bins


@dataclass(frozen=True)
class Sums:
    """Each track's sums over the sampled bins."""

    bins: int
    total: Array
    zeros: Array
    clipped: Array
    kept: Array
    """The values of a smaller sample, as (bins, tracks)."""

    def __add__(self, other: "Sums") -> "Sums":
        return Sums(
            self.bins + other.bins,
            self.total + other.total,
            self.zeros + other.zeros,
            self.clipped + other.clipped,
            np.concatenate([self.kept, other.kept]) if len(other.kept) else self.kept,
        )


@dataclass(frozen=True)
class SignalTally:
    """A feature's statistics over some records. Few shards have sums, to keep it small."""

    minimum: Array
    maximum: Array
    sums: Sums | None

    def __add__(self, other: "SignalTally") -> "SignalTally":
        sums = self.sums + other.sums if self.sums and other.sums else self.sums or other.sums
        extremes = np.minimum(self.minimum, other.minimum), np.maximum(self.maximum, other.maximum)
        return SignalTally(*extremes, sums)


class Signal:
    """A feature, seen as (bins, tracks). Extremes cover every bin; sums cover a sample."""

    def __init__(self, name: str, manifest: Manifest, shards: int) -> None:
        feature = manifest.record_schema.features[name]
        shape = [size or 0 for size in feature.shape]
        self.name, self.specs = name, manifest.tracks_of(name)
        if feature.axis:
            self.width = math.prod(shape[1:])
        else:
            self.width = shape[-1] if shape and shape[-1] <= _MOST_TRACKS else 1
        self.bins = math.prod(shape) // self.width
        self.all_bins = self.bins * sum(manifest.splits.values())
        self._ceilings = _ceilings(self.specs, feature.dtype, manifest)
        self._shard_step = math.ceil(shards / max(_SAMPLED_SHARDS, _SUMS_KEPT // self.width))
        self._bin_step = self._step(max(_FEWEST_SAMPLED_BINS, _SAMPLED_VALUES // self.width))
        self._kept_step = self._step(int(np.clip(_KEPT_VALUES // self.width, *_KEPT_BINS)))

    def _step(self, wanted: int) -> int:
        """Returns the step between sampled bins that gives about this many."""
        step = max(math.ceil(self.all_bins / self._shard_step / wanted), 1)
        while math.gcd(step, self.bins) > 1:  # so that every place in a window is seen
            step += 1
        return step

    @classmethod
    def all_of(cls, manifest: Manifest, shards: int) -> list["Signal"]:
        """Returns a signal for each feature that holds tracks or predictions."""
        schema = manifest.record_schema
        return [
            cls(name, manifest, shards)
            for name, feature in schema.features.items()
            if feature.dtype == "float16" or feature.tracks
            if feature.size and name not in schema.sequences
        ]

    def tally(self, batch: Array, shard: int, first: int) -> SignalTally:
        """Returns the tally of a batch, whose first record is at index `first` in its shard."""
        values = batch.reshape(-1, self.width)
        if shard % self._shard_step:
            return SignalTally(*_extremes(values), None)
        sample = widen(values[-first * self.bins % self._bin_step :: self._bin_step])
        across = np.ascontiguousarray(sample.T) if self.width < 32 else sample.T
        clipped = [_count(np.abs(across) >= level[:, None]) for level in self._ceilings]
        total = across.sum(axis=1, dtype=np.float64)
        kept = values[-first * self.bins % self._kept_step :: self._kept_step].copy()
        sums = Sums(len(sample), total, _count(across == 0), np.array(clipped, np.uint32), kept)
        return SignalTally(*_extremes(values), sums)

    def table(self, tally: SignalTally) -> TrackTable:
        """Returns the table of tracks, from the tally of all shards."""
        sums = tally.sums
        assert sums is not None
        clipped: list[float | None] = [None] * self.width
        if len(self._ceilings):
            counts = np.where(tally.maximum <= self._ceilings[0], sums.clipped[0], sums.clipped[-1])
            shares = zip(self.specs, (counts / sums.bins).tolist(), strict=True)
            clipped = [None if spec.clip is None else share for spec, share in shares]
        names = [(spec.full_name, spec.description) for spec in self.specs]
        names = names or [(f"{self.name}[{at}]", "") for at in range(self.width)]
        figures = sums.total / sums.bins, tally.minimum, tally.maximum, sums.zeros / sums.bins
        rows = zip(*np.array(figures).tolist(), clipped, _histograms(tally, sums.kept), strict=True)
        tracks = [ReportedTrack(at, *names[at], *row) for at, row in enumerate(rows)]
        return TrackTable(self, tracks, sums.bins, Likeness.of(sums.kept, self.specs))


def _histograms(tally: SignalTally, kept: Array) -> list[list[int]]:
    """Counts each track's kept bins in equal steps from its minimum to its maximum."""
    low, high = widen(tally.minimum), widen(tally.maximum)
    with np.errstate(invalid="ignore", divide="ignore"):
        shares = np.nan_to_num((widen(kept) - low) / (high - low), copy=False)
    steps = (shares.clip(0, 1) * _HISTOGRAM_STEPS).astype(np.int32).clip(max=_HISTOGRAM_STEPS - 1)
    steps += np.arange(len(low), dtype=np.int32) * _HISTOGRAM_STEPS
    counts = np.bincount(steps.ravel(), minlength=len(low) * _HISTOGRAM_STEPS)
    return list(counts.reshape(len(low), -1).tolist())


def _count(found: Bools) -> Array:
    return np.asarray(found.sum(axis=1, dtype=np.uint32))


def _extremes(values: Array) -> tuple[Array, Array]:
    """Returns each column's minimum and maximum.

    NumPy is slow with float16 and with short rows. So rows are laid side by side, and values
    are compared by their bits, which are in the same order where none is negative.
    """
    rows, width = values.shape
    fold = math.gcd(rows, 1 << (_FOLDED_WIDTH // width).bit_length())
    folded = values.reshape(-1, fold * width)
    if values.dtype == np.float16:
        bits = folded.view(np.uint16).max(axis=0).reshape(fold, width).max(axis=0)
        if bits.max() < 0x8000:
            least = folded.view(np.uint16).min(axis=0).reshape(fold, width).min(axis=0)
            return least.view(np.float16), bits.view(np.float16)
    wide = widen(folded)
    maximum = wide.max(axis=0).reshape(fold, width).max(axis=0)
    minimum = wide.min(axis=0).reshape(fold, width).min(axis=0)
    return minimum.astype(values.dtype), maximum.astype(values.dtype)


def _ceilings(specs: list[TrackSpec], dtype: str, manifest: Manifest) -> Array:
    """Returns the stored value of a clipped bin as (candidates, tracks), the lowest first.

    Basenji's datasets do not say whether `scale` came before `clip`, so they have two.
    """
    if all(spec.clip is None for spec in specs):
        return np.zeros((0, len(specs)), np.float32)
    names = [manifest.transform] if manifest.transform else ["baskerville", "borzoi"]
    levels = [[TRANSFORMS[name].ceiling(spec) or np.inf for spec in specs] for name in names]
    with np.errstate(over="ignore"):
        stored = np.sort(levels, axis=0).astype(dtype).astype(np.float32)
    if (decimals := manifest.options.get("decimals")) is not None:
        stored = np.around(stored, decimals).astype(dtype).astype(np.float32)
    return np.where(stored > 0, stored, np.float32(np.inf))


_MOST_DRAWN = 40
_BLOCK = 1024
_DUPLICATE = 0.999
_FEWEST_FILLED = 20
"""With fewer sampled bins than this that are not zero, tracks can agree by chance."""
_OPPOSED = -0.2


@dataclass(frozen=True)
class Likeness:
    """How the tracks of one feature correlate."""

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
        """Compares the tracks of a (bins, tracks) sample. A model's outputs have no `specs`."""
        values = np.nan_to_num(widen(sample).T, posinf=0, neginf=0)
        units, width = _units(values), len(values)
        varies = np.asarray(units.any(axis=1))
        closest, closest_r = _closest(units, varies)
        count = min(width, _MOST_DRAWN)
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
    """Returns rows whose products are Pearson's r. That of a constant track is all 0."""
    centred = values - values.mean(axis=1, keepdims=True, dtype=np.float64).astype(np.float32)
    sizes = np.sqrt(np.einsum("ij,ij->i", centred, centred, dtype=np.float64))
    centred /= np.where(sizes > 0, sizes, 1).astype(np.float32)[:, None]
    return np.asarray(centred)


def _r(some: Array, others: Array) -> Array:
    """Returns Pearson's r, rounded so that the order in which a processor sums cannot show."""
    return np.asarray(np.round(some @ others.T, 4))


def _closest(units: Array, varies: Array) -> tuple[Ints, Array]:
    """Returns the track that each correlates with best, and their r, a block at a time."""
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
    """Returns whether two tracks' roots correlate too, which one shared spike cannot cause."""
    roots = _units(np.sign(pair) * np.sqrt(np.abs(pair)))
    return bool(np.count_nonzero(pair[0]) >= _FEWEST_FILLED and roots[0] @ roots[1] >= _DUPLICATE)


def _swapped(values: Array, specs: Sequence[TrackSpec]) -> list[int]:
    """Returns the plus tracks of the pairs whose strands go against those of the others.

    Genes lie on the same strands in every sample, so plus less minus should agree in all.
    """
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
