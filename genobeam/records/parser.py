"""Parses serialized records, a batch at a time.

Records of one schema have few layouts: they differ only in how long a name or a number is. So
a layout is walked field by field once. A later record whose framing bytes are the same is cut at
the same places, and each feature is then converted for the whole batch at once.
"""

import struct
from collections.abc import Sequence
from itertools import pairwise, repeat
from operator import itemgetter
from typing import Any, TypeAlias

import numpy as np

from genobeam.core.arrays import Array, Ints
from genobeam.records import example
from genobeam.records.batches import Batch as Batch
from genobeam.records.batches import rows as rows
from genobeam.records.schema import Schema, StoredFeature

_Raw: TypeAlias = bytes | memoryview

_LARGE = 1 << 15
_MOST_LAYOUTS = 4096


class _Layout:
    """Where the values of the named features lie in one record, and so in all that are like it."""

    def __init__(self, data: _Raw, names: Sequence[str]) -> None:
        spans = example.spans(data)
        if missing := [name for name in names if name not in spans]:
            raise ValueError(f"it has no feature {missing[0]!r}")
        values = sorted((span.start, span.stop) for each in spans.values() for span in each)
        around = pairwise([(0, 0), *values, (len(data), len(data))])
        gaps = (f"{after[0] - before[1]}s{after[1] - after[0]}x" for before, after in around)
        self.framing = struct.Struct("".join(gaps)).unpack
        self.expected = self.framing(data)
        self._spans = [spans[name] for name in names]
        if len(names) > 1 and all(len(each) == 1 for each in self._spans):
            self.values: Any = itemgetter(*(each[0] for each in self._spans))
        else:
            self.values = self._joined

    def _joined(self, data: _Raw) -> list[bytes]:
        return [b"".join([data[span] for span in each]) for each in self._spans]


class Parser:
    def __init__(self, schema: Schema) -> None:
        self._features = schema.features
        self._layouts: dict[int, list[_Layout]] = {}

    def parse(self, records: Sequence[bytes]) -> Batch:
        """The schema's features of one or more records. Arrays may be read-only.

        Raises:
            ValueError: If any is not such a record.
        """
        columns = zip(*map(self._values, records), strict=True)
        batch = {}
        for (name, feature), values in zip(self._features.items(), columns, strict=True):
            try:
                batch[name] = _column(values, feature)
            except ValueError:
                raise ValueError(f"its {name!r} is not {feature.dtype} {feature.shape}") from None
        return batch

    def _values(self, record: bytes) -> Any:
        size = len(record)
        data = record if size < _LARGE else memoryview(record)
        for layout in self._layouts.get(size, ()):
            if layout.framing(data) == layout.expected:
                return layout.values(data)
        if len(self._layouts) > _MOST_LAYOUTS:
            self._layouts.clear()
        layout = _Layout(data, list(self._features))
        self._layouts[size] = [layout, *self._layouts.get(size, [])[:63]]
        return layout.values(data)


def _column(values: Sequence[_Raw], feature: StoredFeature) -> Array | list[Array]:
    if feature.dtype == "string":
        return np.fromiter(map(str, values, repeat("utf-8")), object, len(values))
    is_ragged = None in feature.shape
    if feature.type == "int64":
        numbers, counts = _varints(values)
        if is_ragged:
            return [feature.view(part.data) for part in np.split(numbers, np.cumsum(counts)[:-1])]
        is_regular = (counts == counts[0]).all()
    elif is_ragged or len(values[0]) >= _LARGE:
        return [feature.view(value) for value in values]
    else:
        numbers = np.frombuffer(b"".join(values), feature.dtype)
        is_regular = len(set(map(len, values))) == 1
    if not is_regular:
        raise ValueError
    return numbers.reshape(len(values), *(size or 0 for size in feature.shape))


def _varints(values: Sequence[_Raw]) -> tuple[Ints, Ints]:
    """The numbers of all these packed lists, and how many each list has."""
    data = np.frombuffer(b"".join(values), np.uint8)
    edges = np.concatenate([[0], (data < 0x80).nonzero()[0] + 1])
    ends = np.fromiter(map(len, values), np.int64, len(values)).cumsum()
    before = edges.searchsorted(ends)
    widths = edges[1:] - edges[:-1]
    if (edges.take(before, mode="clip") != ends).any() or widths.max(initial=0) > 10:
        raise ValueError
    shifts = 7 * (np.arange(len(data)) - edges[:-1].repeat(widths))
    numbers = np.add.reduceat((data & 0x7F).astype(np.int64) << shifts, edges[:-1])
    return numbers, before - np.concatenate([[0], before[:-1]])
