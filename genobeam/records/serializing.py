"""Writes `tf.train.Example` and `SequenceExample`, a batch at a time, into one buffer."""

from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from genobeam.arrays import Array, Ints
from genobeam.kernels import kernel
from genobeam.records.batches import Batch, Features
from genobeam.records.schema import StoredFeature

CHUNK_BYTES = 1 << 18
"""A `SequenceExample` holds its encoded bases in chunks of this size."""

_LIST_FIELD = {"bytes": 1, "float": 2, "int64": 3}
_CHUNKED = 0
_HEAD_BYTES = 6
"""The most that the number and the size of a field take."""


class Serialized(NamedTuple):
    """Records that lie end to end."""

    data: Array
    ends: Ints
    """Where each record ends."""
    sequences: Ints
    """The start and the end of each sequence, or chunk of one, that is stored as uint8."""

    def cut(self, count: int) -> tuple["Serialized", "Serialized"]:
        """Returns up to `count` of the first records, and the rest."""
        at = self.ends[:count].max(initial=0)
        spans = self.sequences[:, 0].searchsorted(at)
        first = Serialized(self.data[:at], self.ends[:count], self.sequences[:spans])
        return first, Serialized(
            self.data[at:], self.ends[count:] - at, self.sequences[spans:] - at
        )


def serialize_all(batch: Batch, features: Features) -> list[bytes]:
    """Returns each record of a batch as an Example."""
    data, ends, _ = lay_out(batch, features)
    return [data[start:end].tobytes() for start, end in pairwise([0, *ends.tolist()])]


def lay_out(
    batch: Batch, features: Features, chunked: bool = False, margins: tuple[int, int] = (0, 0)
) -> Serialized:
    """Serializes a batch, with its features in order of name.

    Args:
        batch: The records.
        features: Those of their features that are written.
        chunked: Makes `SequenceExample`s, with `sequence` as their feature list.
        margins: The bytes to leave unfilled at the start and at the end of each record.
    """
    names = sorted(features, key=lambda name: (chunked and name == "sequence", name))
    kinds = np.array([_LIST_FIELD[features[name].type] for name in names])
    payloads, listed = zip(*(_payloads(batch[name], features[name]) for name in names), strict=True)
    sizes, (keys, key_sizes) = np.array(listed), _utf8(names)
    count = holes = sizes.shape[1]
    if chunked:
        kinds[-1], holes = _CHUNKED, int((-(-sizes[-1] // CHUNK_BYTES)).sum())
    spans = np.empty((sizes.size - count + holes, 2), np.int64)
    heads = _HEAD_BYTES * 5 * (len(spans) + 2 * count) + count * (len(keys) + sum(margins))
    out, ends = np.empty(sum(map(len, payloads)) + heads, np.uint8), np.empty(count, np.int64)
    first = _write_heads(out, ends, spans, sizes, kinds, keys, key_sizes, *margins)
    sequences = [spans[:0]]
    for at, (name, payload) in enumerate(zip(names, payloads, strict=True)):
        own = spans[at * count : None if name == names[-1] else (at + 1) * count]
        fill(out, own, payload)
        feature = features[name]
        if feature.dtype == "uint8" and (feature.role == "sequence" or feature.shape[1:] == (4,)):
            sequences.append(own)
    return Serialized(out[first:], ends - first, np.sort(np.concatenate(sequences), axis=0) - first)


def fill(out: Array, spans: Ints, data: Array | bytes) -> None:
    """Copies consecutive pieces of some bytes to their spans of `out`."""
    _fill(out, spans, np.frombuffer(memoryview(data).toreadonly(), np.uint8))  # type: ignore[arg-type]


def _utf8(column: Array | list[Any]) -> tuple[Array, Ints]:
    """Returns some texts as bytes, end to end, and the size of each."""
    texts = list(map(str, column)) if isinstance(column, list) else column.tolist()
    joined = "".join(texts)
    sizes = map(len, texts if joined.isascii() else map(str.encode, texts))
    return np.frombuffer(joined.encode(), np.uint8), np.fromiter(sizes, np.int64, len(texts))


def _payloads(column: Array | list[Any], feature: StoredFeature) -> tuple[Array, Ints]:
    """Returns the bytes of a column's values, end to end, and the size of each."""
    if feature.dtype == "string":
        return _utf8(column)
    if isinstance(column, list) and feature.shape:
        values = [np.ravel(np.asarray(value, feature.dtype)) for value in column]
        numbers = np.concatenate(values) if len(values) > 1 else values[0]
        counts = np.array([len(value) for value in values], np.int64)
    else:
        numbers = np.ravel(np.asarray(column, feature.dtype))
        counts = np.full(len(column), len(numbers) // len(column))
    if feature.type != "int64":
        return numbers.view(np.uint8), counts * numbers.itemsize
    out = np.empty(10 * len(numbers), np.uint8)
    return out[: _write_varints(out, numbers.astype(np.uint64), counts)], counts


@kernel
def _write_varints(out: Array, numbers: Array, counts: Ints) -> int:
    """Writes packed lists of these lengths, replaces each length by a size, and returns the sum."""
    at = taken = 0
    for row in range(len(counts)):
        start = at
        for place in range(taken, taken + counts[row]):
            number = numbers[place]
            while number > 0x7F:
                out[at] = number | np.uint64(0x80)
                number >>= np.uint64(7)
                at += 1
            out[at] = number
            at += 1
        taken += counts[row]
        counts[row] = at - start
    return at


@kernel
def _write_heads(
    out: Array,
    ends: Ints,
    spans: Ints,
    sizes: Ints,
    kinds: Ints,
    keys: Array,
    key_sizes: Ints,
    before: int,
    after: int,
) -> int:
    """Writes all of the records but their payloads, whose `spans` it gives feature by feature.

    A field starts with its size, so this goes backwards from the end. It returns where it stopped.
    """
    at, chunk = len(out), len(spans)
    for row in range(len(ends) - 1, -1, -1):
        ends[row] = at
        at = end = at - after
        key = len(keys)
        for feature in range(len(kinds) - 1, -1, -1):
            entry_end, size, is_chunked = at, sizes[feature, row], kinds[feature] == _CHUNKED
            if is_chunked:
                for offset in range((size - 1) // CHUNK_BYTES * CHUNK_BYTES, -1, -CHUNK_BYTES):
                    chunk, chunk_end = chunk - 1, at
                    at -= min(size - offset, CHUNK_BYTES)
                    spans[chunk, 0], spans[chunk, 1] = at, chunk_end
                    for _ in range(3):
                        at = _head(out, at, chunk_end, 1)
            else:
                span = feature * len(ends) + row
                spans[span, 0], spans[span, 1] = at - size, at
                at = _head(out, _head(out, at - size, at, 1), at, kinds[feature])
            at = key_end = _head(out, at, entry_end, 2)
            for _ in range(key_sizes[feature]):
                at, key = at - 1, key - 1
                out[np.uint64(at)] = keys[np.uint64(key)]
            at = _head(out, _head(out, at, key_end, 1), entry_end, 1)
            if is_chunked:
                at = end = _head(out, at, end, 2)
        at = _head(out, at, end, 1) - before
    return at


@kernel
def _head(out: Array, start: int, end: int, number: int) -> int:
    """Writes a field's number and size in front of its content, and returns where they start."""
    size, shift, more = end - start, 0, 0
    while size >> shift > 0x7F:
        shift += 7
    while shift >= 0:
        start -= 1
        out[np.uint64(start)] = size >> shift & 0x7F | more
        shift, more = shift - 7, 0x80
    out[np.uint64(start - 1)] = number << 3 | 2
    return start - 1


@kernel
def _fill(out: Array, spans: Ints, data: Array) -> None:
    taken = 0
    for span in range(len(spans)):
        start, size = spans[span, 0], spans[span, 1] - spans[span, 0]
        for byte in range(size):  # an unsigned index spares the test for a negative one
            out[np.uint64(start + byte)] = data[np.uint64(taken + byte)]
        taken += size
