"""The balance of each label column."""

import math
from collections import Counter
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np

from genobeam.core.arrays import Array
from genobeam.dataset.manifest import Manifest
from genobeam.inputs.columns import expand_range

_MOST_VALUES = 20
"""A column of whole numbers with no more distinct values than this is shown as classes."""


class Column(NamedTuple):
    name: str
    classes: list[str]
    """The words that its numbers stand for, if they do."""


@dataclass(frozen=True)
class Tally:
    """One column, over some records."""

    records: int
    total: float
    least: float
    most: float
    counts: Counter[int] | None
    """None where the values are not classes."""

    @classmethod
    def of(cls, values: Array, column: Column) -> Self:
        if not len(values):  # all are masked as missing
            return cls(0, 0, math.inf, -math.inf, Counter())
        distinct, counts = np.unique(values, return_counts=True)
        is_few = len(distinct) <= _MOST_VALUES and not (distinct % 1).any()
        found = None
        if column.classes or is_few:
            found = Counter(dict(zip(map(int, distinct.tolist()), counts.tolist(), strict=True)))
        total = float(values.sum(dtype=np.float64))
        return cls(len(values), total, float(distinct[0]), float(distinct[-1]), found)

    def __add__(self, other: "Tally") -> "Tally":
        return Tally(
            self.records + other.records,
            self.total + other.total,
            min(self.least, other.least),
            max(self.most, other.most),
            None if self.counts is None or other.counts is None else self.counts + other.counts,
        )


class Balance(NamedTuple):
    """One column, split by split."""

    name: str
    splits: dict[str, Tally]
    classes: dict[str, dict[str, int]]
    """Records by class and split; empty where the values are not classes."""


def columns(manifest: Manifest) -> list[Column]:
    schema = manifest.record_schema
    if schema.label is None:
        return []
    feature = schema.features[schema.label]
    count = (feature.shape or (1,))[0] or 1
    if len(manifest.classes) == count:
        return [Column(name, classes) for name, classes in manifest.classes.items()]
    names = manifest.label_names or list(map(str, manifest.options.get("label_column") or ()))
    if len(names) != count:
        names = list(dict.fromkeys(name for given in names for name in expand_range(given)))
    if len(names) != count:
        names = [f"label[{at}]" for at in range(count)] if feature.shape else ["label"]
    return [Column(name, manifest.classes.get(name, [])) for name in names]


def balance(column: Column, splits: dict[str, Tally]) -> Balance:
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
