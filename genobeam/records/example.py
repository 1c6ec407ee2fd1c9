"""Parses `tf.train.Example` and `SequenceExample`, a batch at a time.

Written out by hand because TensorFlow takes seconds to import, and the light install lacks it.

Records of one schema have few layouts: they differ only in how long a name or a number is. So
a layout is walked field by field once. A later record whose framing bytes are the same is cut at
the same places, and each feature is then converted for the whole batch at once.

Even that is slow for many small records. Where they are framed as genobeam writes them, all are
walked in step, a feature at a time.
"""

import math
import struct
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from functools import cached_property
from itertools import pairwise
from operator import itemgetter
from typing import Any

import numpy as np

from genobeam.arrays import Array, Ints
from genobeam.imports import tensorflow
from genobeam.records import batches
from genobeam.records.batches import Batch, Features, Packed, Run, bytes_at, unaligned
from genobeam.records.schema import Schema, StoredFeature

_UINT64 = (1 << 64) - 1
_VARINT_LIMITS = np.array([1 << bits for bits in range(7, 64, 7)], np.uint64)
_MOST_LAYOUTS = 4096
_MANY_RECORDS = 96
_FIRST_BYTES = np.array([(1 << 8 * count) - 1 for count in range(9)], np.uint64)
_HIGH_BITS = 0x8080808080808080
_LIST_FIELD = {"bytes": 1, "float": 2, "int64": 3}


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
            total += entry(name, _fixed_size(feature))
        elif name in batch:
            total += entry(name, _payload_sizes(batch[name], feature))
    return np.asarray(field(total))


def varies_in_size(feature: StoredFeature) -> bool:
    """Returns whether a feature takes more bytes in some Examples than in others."""
    return feature.dtype == "string" or feature.type == "int64" or None in feature.shape


def entry_head(name: str, kind: str, size: int) -> bytes:
    """Returns all of a feature's entry in an Example that comes before its `size` bytes."""
    head, key = b"", name.encode()
    for number in (1, _LIST_FIELD[kind], 2):
        head = field_head(number, len(head) + size) + head
    head = field_head(1, len(key)) + key + head
    return field_head(1, len(head) + size) + head


def field_head(number: int, size: int) -> bytes:
    """Returns the tag and the length that come before the content of a field."""
    head = [number << 3 | 2]
    while size > 0x7F:
        head.append(size & 0x7F | 0x80)
        size >>= 7
    return bytes([*head, size])


def _fixed_size(feature: StoredFeature) -> int:
    return math.prod(n or 0 for n in feature.shape) * np.dtype(feature.dtype).itemsize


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
        self._schema = schema
        self._lone_readers = [(name, _lone_reader(f)) for name, f in self._features.items()]
        self._layouts: dict[int, list[_Layout]] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return Parser, (self._schema, list(self._features))

    def parse(self, records: Sequence[Packed]) -> Batch:
        """Returns the batch of one or more records. Arrays may be read-only.

        Raises:
            ValueError: If any is not such a record.
        """
        is_many = len(records) >= _MANY_RECORDS and self._schema.length
        if is_many and len(records[0]) < batches.LARGE_BYTES:
            with suppress(ValueError, IndexError):
                return self._in_step(Run.of(records))
        if len(records) == 1 and self._schema.length:
            with suppress(ValueError, IndexError):
                pairs = zip(self._lone_readers, self._values(records[0]), strict=True)
                return {name: read(value) for (name, read), value in pairs}
        columns = zip(*map(self._values, records), strict=True)
        batch = {}
        for (name, feature), values in zip(self._features.items(), columns, strict=True):
            try:
                batch[name] = _column(values, feature)
            except ValueError:
                raise ValueError(f"its {name!r} is not {feature.dtype} {feature.shape}") from None
        return batch

    def _in_step(self, run: Run) -> Batch:
        """Parses all the records together. Raises an error if any is framed in another way."""
        data, lengths, spans = run.data, run.ends - run.starts, {}
        at = run.starts + 2 + (lengths > 0x81) + (lengths > 0x4002)  # past the tag and the length
        for name, (heads, size) in self._heads.items():
            found = bytes_at(data, at, heads.shape[1])
            sizes = size or found[:, -1].astype(np.int64)
            expected = heads.tobytes() * len(at) if size else heads.take(sizes, axis=0).tobytes()
            if found.tobytes() != expected:
                raise ValueError
            spans[name] = at + heads.shape[1], sizes
            at = spans[name][0] + sizes
        if (at != run.ends).any():
            raise ValueError
        return {name: _column_at(data, *spans[name], f) for name, f in self._features.items()}

    @cached_property
    def _heads(self) -> dict[str, tuple[Array, int | None]]:
        """For each feature in the order of writing, what comes before its value, and its size.

        Where that size varies, there is a head for each that one byte can state. That byte ends it.
        """
        heads = {}
        for name, feature in sorted(self._schema.features.items()):
            size = None if varies_in_size(feature) else _fixed_size(feature)
            each = [entry_head(name, feature.type, n) for n in ([size] if size else range(0x80))]
            short = b"".join(head for head in each if len(head) == len(each[0]))
            heads[name] = np.frombuffer(short, np.uint8).reshape(-1, len(each[0])), size or None
        return heads

    def _values(self, record: Packed) -> Any:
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


def value_spans(data: Packed) -> dict[str, list[slice]]:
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

    def __init__(self, data: Packed, names: Sequence[str]) -> None:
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

    def _joined(self, data: Packed) -> list[bytes]:
        return [b"".join([data[span] for span in each]) for each in self._spans]


def _column(values: Sequence[Packed], feature: StoredFeature) -> Array | list[Array]:
    if feature.type != "int64":
        return batches.column_of_bytes(values, feature)
    sizes = np.fromiter(map(len, values), np.int64, len(values))
    return _numbers(np.frombuffer(b"".join(values), np.uint8), sizes, feature)


def _lone_reader(feature: StoredFeature) -> Callable[[Packed], Array | list[Array]]:
    """Returns what makes the column of one value, in few steps, since `records[i]` waits for it."""
    if feature.dtype == "string":
        return lambda value: np.array([str(value, "utf-8")], object)
    if None in feature.shape or (feature.type == "int64" and feature.shape):
        return lambda value: _column([value], feature)
    if feature.type == "int64":
        return _lone_number
    dtype, shape = np.dtype(feature.dtype), (1, *(size or 0 for size in feature.shape))
    return lambda value: np.frombuffer(value, dtype).reshape(shape)


def _lone_number(value: Packed) -> Array:
    number, end = _read_varint(value, 0)
    if end < len(value):
        raise ValueError
    return np.array([number - (number >> 63 << 64)], np.int64)


def _column_at(data: Packed, starts: Ints, sizes: Any, feature: StoredFeature) -> Any:
    """Returns the column of the values that lie at these places, and have one size or one each."""
    if isinstance(sizes, int):
        rows = bytes_at(data, starts, sizes).view(feature.dtype)
        return rows.reshape(len(starts), *(size or 0 for size in feature.shape))
    longest = int(sizes.max())
    if feature.dtype == "string":
        return _texts(bytes_at(data, starts, longest + 1), sizes)
    if feature.type != "int64" or None in feature.shape or not sizes.all():
        raise ValueError
    if feature.shape or longest > 8:
        rows = bytes_at(data, starts, longest)
        return _numbers(rows[np.arange(longest) < sizes[:, None]], sizes, feature)
    words = unaligned(data, "<u8")[starts] & _FIRST_BYTES.take(sizes)
    if (words & _HIGH_BITS != (_FIRST_BYTES & _HIGH_BITS).take(sizes - 1)).any():
        raise ValueError
    numbers = words & 0x7F
    for place in range(1, longest):
        numbers |= words >> place & 0x7F << 7 * place
    return numbers.view(np.int64)


def _texts(rows: Array, sizes: Ints) -> Array:
    """Returns the texts that start these rows, which are longer than any of them."""
    if (sizes == sizes[0]).all():
        rows[:, -1] = 0
        joined = rows.tobytes()
        if joined == joined[: rows.shape[1]] * len(rows):
            return np.array([str(joined[: sizes[0]], "utf-8")], object).repeat(len(rows))
    else:
        rows[np.arange(len(rows)), sizes] = 0
        is_kept = np.tri(rows.shape[1], dtype=bool).take(sizes, axis=0)
        joined = rows.ravel()[is_kept.ravel()].tobytes()
    if len(texts := str(joined, "utf-8").split("\0")) != len(rows) + 1:
        raise ValueError
    return np.fromiter(texts, object, len(rows))


def _numbers(data: Array, sizes: Ints, feature: StoredFeature) -> Array | list[Array]:
    """Returns the column of packed lists, which have these sizes and lie end to end."""
    numbers, counts = _read_varints(data, sizes)
    if None in feature.shape:
        return [batches.shaped(part, feature) for part in np.split(numbers, np.cumsum(counts)[:-1])]
    if (counts != counts[0]).any():
        raise ValueError
    return numbers.reshape(len(sizes), *(size or 0 for size in feature.shape))


def _read_varints(data: Array, sizes: Ints) -> tuple[Ints, Ints]:
    """Returns the numbers of all these packed lists, and how many each list has."""
    if data.max(initial=0) < 0x80:
        return data.astype(np.int64), sizes
    edges, ends = np.concatenate([[0], (data < 0x80).nonzero()[0] + 1]), sizes.cumsum()
    before = edges.searchsorted(ends)
    widths = edges[1:] - edges[:-1]
    if (edges.take(before, mode="clip") != ends).any() or widths.max(initial=0) > 10:
        raise ValueError
    shifts = 7 * (np.arange(len(data)) - edges[:-1].repeat(widths))
    numbers = np.add.reduceat((data & 0x7F).astype(np.int64) << shifts, edges[:-1])
    return numbers, before - np.concatenate([[0], before[:-1]])


def _read_varint(data: Packed, at: int) -> tuple[int, int]:
    number = 0
    for shift in range(0, 64, 7):
        byte = data[at]
        at += 1
        number |= (byte & 0x7F) << shift
        if byte < 0x80:
            return number & _UINT64, at
    raise IndexError


def _fields(data: Packed, message: slice) -> Iterator[tuple[int, slice]]:
    """Yields the fields of a message. In these formats every one is length-delimited."""
    at, end = message.start, message.stop
    while at < end:
        tag = data[at]
        size, at = _read_varint(data, at + 1)
        if tag & 0x87 != 2 or at + size > end:
            raise IndexError
        yield tag >> 3, slice(at, at + size)
        at += size
