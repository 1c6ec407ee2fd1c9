"""Parses `tf.train.Example` and `SequenceExample`, a batch at a time.

Written out by hand because TensorFlow takes seconds to import, and the light install lacks it.

Records of one schema have few layouts: they differ only in how long a name or a number is. So
a layout is walked field by field once. A later record whose framing bytes are the same is cut at
the same places, and each feature is then converted for the whole batch at once.
"""

import math
import struct
from collections.abc import Iterable, Iterator, Sequence
from itertools import pairwise
from operator import itemgetter
from typing import Any, TypeAlias

import numpy as np

from genobeam.arrays import Array, Ints
from genobeam.imports import tensorflow
from genobeam.records import batches
from genobeam.records.batches import Batch, Features
from genobeam.records.schema import Schema, StoredFeature

_UINT64 = (1 << 64) - 1
_VARINT_LIMITS = np.array([1 << bits for bits in range(7, 64, 7)], np.uint64)
_MOST_LAYOUTS = 4096

_Raw: TypeAlias = bytes | memoryview


def sizes(batch: Batch, features: Features) -> Ints:
    """Returns the size that each record has as an Example, without serializing it.

    The batch need hold only the features that `varies_in_size`.
    """

    def field(size: Any) -> Any:
        return 1 + _varint_sizes(size) + size

    def entry(name: str, payload: Any) -> Any:
        return field(field(len(name.encode())) + field(field(field(payload))))

    total = np.zeros(batches.count(batch), np.int64)
    for name, feature in features.items():
        if not varies_in_size(feature):
            payload = math.prod(n or 0 for n in feature.shape) * np.dtype(feature.dtype).itemsize
            total += entry(name, payload)
        elif name in batch:
            total += entry(name, _payload_sizes(batch[name], feature))
    return np.asarray(field(total))


def varies_in_size(feature: StoredFeature) -> bool:
    """Returns whether a feature takes more bytes in some Examples than in others."""
    return feature.dtype == "string" or feature.type == "int64" or None in feature.shape


def _payload_sizes(column: Array | list[Any], feature: StoredFeature) -> Ints:
    if feature.type == "int64" and isinstance(column, np.ndarray):
        return np.asarray(_varint_sizes(column).sum(axis=tuple(range(1, column.ndim))))
    if feature.dtype == "string":
        return np.array([len(str(value).encode()) for value in column], np.int64)
    arrays = (np.asarray(value, feature.dtype) for value in column)
    found = [_varint_sizes(a).sum() if feature.type == "int64" else a.nbytes for a in arrays]
    return np.array(found, np.int64)


def _varint_sizes(numbers: Any) -> Any:
    return 1 + _VARINT_LIMITS.searchsorted(np.asarray(numbers).astype(np.uint64), side="right")


class Parser:
    """Parses serialized records into batches of the schema's features, or of those named."""

    def __init__(self, schema: Schema, names: Iterable[str] | None = None) -> None:
        self._features = {name: schema.features[name] for name in names or schema.features}
        self._layouts: dict[int, list[_Layout]] = {}

    def parse(self, records: Sequence[bytes]) -> Batch:
        """Returns the batch of one or more records. Arrays may be read-only.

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
        data = record if size < batches.LARGE_BYTES else memoryview(record)
        for layout in self._layouts.get(size, ()):
            if layout.framing(data) == layout.expected:
                return layout.values(data)
        if len(self._layouts) > _MOST_LAYOUTS:
            self._layouts.clear()
        layout = _Layout(data, list(self._features))
        self._layouts[size] = [layout, *self._layouts.get(size, [])[:63]]
        return layout.values(data)


def parse_in_tensorflow(serialized: Any, schema: Schema) -> dict[str, Any]:
    """Parses a tensor of one record or of several with TensorFlow's own operations.

    Each array comes as a string of its raw bytes, for `tf.io.decode_raw`.
    """
    tf = tensorflow()
    types = {"bytes": tf.string, "int64": tf.int64, "float": tf.float32}
    spec = {
        name: tf.io.FixedLenFeature(() if feature.is_array else feature.shape, types[feature.type])
        for name, feature in schema.features.items()
    }
    if schema.record == "Example" or spec.pop("sequence", None) is None:
        return dict(tf.io.parse_example(serialized, spec))
    chunks = {"sequence": tf.io.FixedLenSequenceFeature((), tf.string)}
    context, lists, _ = tf.io.parse_sequence_example(serialized, spec, chunks)
    return {**context, "sequence": tf.strings.reduce_join(lists["sequence"], axis=-1)}


def value_spans(data: bytes | memoryview) -> dict[str, list[slice]]:
    """Returns where the raw values of every feature and feature list lie.

    Raises:
        ValueError: If `data` is not an Example or a SequenceExample.
    """
    found: dict[str, list[slice]] = {}
    try:
        for part, entries in _fields(data, slice(0, len(data))):
            for _, entry in _fields(data, entries):
                fields = dict(_fields(data, entry))
                features = [fields[2]] if part == 1 else [f for _, f in _fields(data, fields[2])]
                found[str(data[fields[1]], "utf-8")] = [
                    value
                    for feature in features
                    for _, listed in _fields(data, feature)
                    for _, value in _fields(data, listed)
                ]
    except (IndexError, KeyError, UnicodeError):
        raise ValueError("it is not a tf.train.Example") from None
    return found


class _Layout:
    """Where the values of the named features lie in one record, and so in all that are like it."""

    def __init__(self, data: _Raw, names: Sequence[str]) -> None:
        spans = value_spans(data)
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


def _column(values: Sequence[_Raw], feature: StoredFeature) -> Array | list[Array]:
    if feature.type != "int64":
        return batches.column_of_bytes(values, feature)
    numbers, counts = _read_varints(values)
    if None in feature.shape:
        return [batches.shaped(part, feature) for part in np.split(numbers, np.cumsum(counts)[:-1])]
    if (counts != counts[0]).any():
        raise ValueError
    return numbers.reshape(len(values), *(size or 0 for size in feature.shape))


def _read_varints(values: Sequence[_Raw]) -> tuple[Ints, Ints]:
    """Returns the numbers of all these packed lists, and how many each list has."""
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


def _read_varint(data: bytes | memoryview, at: int) -> tuple[int, int]:
    number = 0
    for shift in range(0, 64, 7):
        byte = data[at]
        at += 1
        number |= (byte & 0x7F) << shift
        if byte < 0x80:
            return number & _UINT64, at
    raise IndexError


def _fields(data: bytes | memoryview, message: slice) -> Iterator[tuple[int, slice]]:
    """Yields the fields of a message. In these formats every one is length-delimited."""
    at, end = message.start, message.stop
    while at < end:
        tag = data[at]
        size, at = _read_varint(data, at + 1)
        if tag & 0x87 != 2 or at + size > end:
            raise IndexError
        yield tag >> 3, slice(at, at + size)
        at += size
