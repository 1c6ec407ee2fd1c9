"""Gathers what the report keeps of each shard, as its records go by."""

import math
from bisect import bisect_left
from collections import Counter
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Self

import numpy as np

from genobeam.arrays import Array, Columns, salted_hash
from genobeam.dataset.manifest import Manifest
from genobeam.records.schema import widen
from genobeam.report import bases, signals

_MOST_VALUES = 20
"""A column of whole numbers with no more distinct values than this is shown as classes."""


class LabelColumn(NamedTuple):
    """One column of a dataset's labels."""

    name: str
    classes: list[str]
    """The words that its numbers stand for, if they do."""


@dataclass(frozen=True)
class LabelTally:
    """The statistics of one column of labels over some records."""

    records: int
    total: float
    least: float
    most: float
    counts: Counter[int] | None
    """None where the values are not classes."""

    @classmethod
    def of(cls, values: Array, column: LabelColumn) -> Self:
        """Returns the tally of some values."""
        if not len(values):  # all are masked as missing
            return cls(0, 0, math.inf, -math.inf, Counter())
        distinct, counts = np.unique(values, return_counts=True)
        is_few = len(distinct) <= _MOST_VALUES and not (distinct % 1).any()
        found = None
        if column.classes or is_few:
            found = Counter(dict(zip(map(int, distinct.tolist()), counts.tolist(), strict=True)))
        total = float(values.sum(dtype=np.float64))
        return cls(len(values), total, float(distinct[0]), float(distinct[-1]), found)

    def __add__(self, other: "LabelTally") -> "LabelTally":
        return LabelTally(
            self.records + other.records,
            self.total + other.total,
            min(self.least, other.least),
            max(self.most, other.most),
            None if self.counts is None or other.counts is None else self.counts + other.counts,
        )


class Balance(NamedTuple):
    """The statistics of one column of labels, split by split."""

    name: str
    splits: dict[str, LabelTally]
    classes: dict[str, dict[str, int]]
    """Records by class and split; empty where the values are not classes."""


def columns(manifest: Manifest) -> list[LabelColumn]:
    """Returns the columns of a dataset's labels."""
    schema = manifest.record_schema
    if schema.label is None:
        return []
    feature = schema.features[schema.label]
    count = (feature.shape or (1,))[0] or 1
    if len(manifest.classes) == count:
        return [LabelColumn(name, classes) for name, classes in manifest.classes.items()]
    names = manifest.label_names
    if len(names) != count:
        names = [f"label[{at}]" for at in range(count)] if feature.shape else ["label"]
    return [LabelColumn(name, manifest.classes.get(name, [])) for name in names]


def balance(column: LabelColumn, splits: dict[str, LabelTally]) -> Balance:
    """Returns a column's balance, from its tally in each split."""
    counts = {split: tally.counts for split, tally in splits.items() if tally.counts is not None}
    names = dict(enumerate(column.classes))
    if not names and len(counts) == len(splits):
        values = sorted(set().union(*counts.values()))
        names = {value: str(value) for value in values if len(values) <= _MOST_VALUES}
    classes = {
        name: {split: found[value] for split, found in counts.items()}
        for value, name in names.items()
    }
    return Balance(column.name, splits, classes)


_SAMPLED_WINDOWS = 256
"""Of each split; twice as many of the reference, which is compared with itself in halves."""
_FULLY_SAMPLED_SPLITS = 16
_FEWEST_SAMPLED_WINDOWS = 32
_EXAMPLES = 3
_EXAMPLE_TRACKS = 4
_EXAMPLE_POINTS = 200
_EXAMPLE_BASES = 60


class Example(NamedTuple):
    """A record that the report shows."""

    split: str
    place: int
    features: dict[str, Any]
    """Those that are text or numbers."""
    letters: dict[str, str]
    """The middle of each sequence."""
    curves: dict[int, Array]
    """Some tracks of the first signal. Each point is the largest of a run of bins."""


@dataclass
class ShardTally:
    """What the report keeps of one shard."""

    split: str
    compositions: list[bases.Composition] = field(default_factory=list)
    are_peaks: list[bool] = field(default_factory=list)
    """For each composition, where the dataset has negatives."""
    tracks: dict[str, signals.SignalTally] = field(default_factory=dict)
    columns: list[LabelTally] = field(default_factory=list)
    examples: list[Example] = field(default_factory=list)


class Design:
    """What is sampled of a dataset. It follows from the counts alone, and never from chance."""

    def __init__(self, manifest: Manifest, shards: int) -> None:
        self.schema, self.splits = manifest.record_schema, manifest.splits
        self.signals = signals.Signal.all_of(manifest, shards)
        self.labels = columns(manifest)
        self.reference = reference_split(manifest)
        firsts = np.cumsum([0, *self.splits.values()]).tolist()
        self.firsts: dict[str, int] = dict(zip(self.splits, firsts, strict=False))

    def sampled(self, split: str) -> set[int]:
        """Returns the records of a split to measure: one from each of some equal stretches."""
        count = self.splits[split]
        share = min(_FULLY_SAMPLED_SPLITS / len(self.splits), 1)
        wanted = max(int(_SAMPLED_WINDOWS * share), _FEWEST_SAMPLED_WINDOWS)
        wanted = min(wanted * (2 if split == self.reference else 1), count)
        edges = np.arange(wanted + 1) * count // wanted
        offsets = salted_hash("report", edges[:-1]) % np.diff(edges).astype(np.uint64)
        return set((edges[:-1] + offsets.astype(np.int64)).tolist())

    def examples(self, split: str) -> range:
        """Returns the records of a split to show. Only the first few splits have any."""
        shown = list(self.splits)[:_EXAMPLES]
        return range(_EXAMPLES // len(shown) if split in shown else 0)


class Gatherer:
    """Gathers one shard's tally. It is an `Observer`, and the batches' sizes do not matter."""

    def __init__(self, design: Design, shard: int, split: str, first: int) -> None:
        """Takes the numbers of the shard and of its first record in the whole dataset."""
        self._design, self._shard, self._seen = design, shard, 0
        self._first = first - design.firsts[split]
        self._sampled = sorted(design.sampled(split)) if design.schema.sequences else []
        self._examples = design.examples(split)
        self._tally = ShardTally(split)
        self._labels: list[Array] = []
        self._masks: list[Array] = []
        self._excerpts: list[bases.MeasuredBases] = []

    @property
    def needs(self) -> list[str]:
        """The features that it must be given. Only an example shows its text and coordinates."""
        features = self._design.schema.features
        if self._examples[self._first :]:
            return list(features)
        return [n for n, f in features.items() if f.dtype != "string" and n not in ("start", "end")]

    def add(self, batch: Columns) -> None:
        """Takes the shard's next records."""
        design, tally, schema = self._design, self._tally, self._design.schema
        count, first = len(next(iter(batch.values()))), self._first + self._seen
        low, high = (bisect_left(self._sampled, edge) for edge in (first, first + count))
        for place in self._sampled[low:high]:
            stored = batch[schema.sequences[0]][place - first]
            length = schema.length or int(batch["length"][place - first])
            self._excerpts.append(bases.excerpt(stored, length, schema.codec))
            if is_peak := schema.with_role("is_peak"):
                tally.are_peaks.append(bool(batch[is_peak][place - first]))
        for place in self._examples[first : first + count]:
            record = {name: column[place - first] for name, column in batch.items()}
            tally.examples.append(_example(design, tally.split, place, record))
        for signal in design.signals:
            found = signal.tally(batch[signal.name], self._shard, self._seen)
            tally.tracks[signal.name] = tally.tracks[signal.name] + found if self._seen else found
        if schema.label:
            self._labels.append(batch[schema.label].reshape(count, -1).copy())
        if mask := schema.with_role("label_mask"):
            self._masks.append(batch[mask].reshape(count, -1) > 0)
        self._seen += count

    def result(self) -> ShardTally:
        """Returns the shard's tally."""
        # Measured all together, which takes a fraction of the time that it would between batches.
        codec = self._design.schema.codec
        self._tally.compositions = [bases.measure(excerpt, codec) for excerpt in self._excerpts]
        if self._labels:
            columns = list(np.concatenate(self._labels).T)
            if self._masks:
                columns = list(map(np.compress, np.concatenate(self._masks).T, columns))
            by_column = zip(columns, self._design.labels, strict=True)
            self._tally.columns = [LabelTally.of(*pair) for pair in by_column]
        return self._tally


def reference_split(manifest: Manifest) -> str:
    """Returns the split that the others are compared with."""
    return "train" if "train" in manifest.splits else next(iter(manifest.splits))


def _example(design: Design, split: str, place: int, record: dict[str, Any]) -> Example:
    schema = design.schema
    arrays = {name for name, feature in schema.features.items() if feature.is_array}
    scalars = {name: np.asarray(v).tolist() for name, v in record.items() if name not in arrays}
    length = schema.length or scalars["length"]
    middle = slice(max(length // 2 - _EXAMPLE_BASES // 2, 0), length // 2 + _EXAMPLE_BASES // 2)
    letters = {
        n: schema.codec.letters(record[n], length)[middle].decode() for n in schema.sequences
    }
    curves = {}
    for signal in [signal for signal in design.signals if signal.bins > 1][:1]:
        values = record[signal.name].reshape(-1, signal.width)
        runs = np.arange(0, signal.bins, math.ceil(signal.bins / _EXAMPLE_POINTS))
        for track in (np.arange(_EXAMPLE_TRACKS) * signal.width // _EXAMPLE_TRACKS).tolist():
            curves[track] = np.maximum.reduceat(widen(values[:, track]), runs)
    return Example(split, place, scalars, letters, curves)
