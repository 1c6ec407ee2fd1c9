"""Records in batches, which is how they are made, written and read."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import pairwise, repeat
from typing import Any, TypeAlias

import numpy as np

from genobeam.arrays import Array, Columns, Ints
from genobeam.records.schema import Record, StoredFeature

Batch: TypeAlias = dict[str, Any]
"""One value a record, for each feature: an array with a row for each, or a list.

Arrays that are large or differ in shape need not be copied into one.
"""
Features: TypeAlias = Mapping[str, StoredFeature]

BATCH_BYTES = 1 << 20
"""Enough records to spread the cost of an array operation, and few enough to stay in cache."""
LARGE_BYTES = 1 << 15
"""From this size, a value is viewed where it lies, and not copied."""


def count(batch: Batch) -> int:
    """Returns the number of records in a batch."""
    return len(next(iter(batch.values())))


def rows(batch: Batch) -> Iterator[Record]:
    """Yields each record of a batch."""
    for values in zip(*batch.values(), strict=True):
        yield dict(zip(batch, values, strict=True))


def first(batch: Batch) -> Record:
    """Returns the first record of a batch."""
    return {name: column[0] for name, column in batch.items()}


def of(records: Iterable[Mapping[str, Any]]) -> Batch:
    """Returns the batch of one or more records."""
    listed = list(records)
    return {name: [record[name] for record in listed] for name in listed[0]}


def take(batch: Batch, places: Ints) -> Batch:
    """Returns the batch of the records at these places."""
    return {
        name: column[places] if isinstance(column, np.ndarray) else [column[at] for at in places]
        for name, column in batch.items()
    }


def concatenate(parts: list[Columns]) -> Columns:
    """Returns the rows of all the parts, in the columns of the first."""
    return {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}


def cut(sizes: Ints) -> list[slice]:
    """Divides records that have these numbers of bytes into batches."""
    firsts = np.flatnonzero(np.diff(sizes.cumsum() // BATCH_BYTES, prepend=-1))
    return [slice(*ends) for ends in pairwise([*firsts.tolist(), len(sizes)])]


def split(data: bytes, sizes: Sequence[int] | Ints) -> list[bytes]:
    """Cuts bytes into consecutive parts of these sizes."""
    return [data[start:stop] for start, stop in pairwise([0, *np.cumsum(sizes).tolist()])]


def pack(batch: Batch, features: Features, weights: Ints) -> Iterator[bytes]:
    """Yields each record as bytes, which take little memory and do not keep the batch alive.

    The bytes are its weight and the size of each value, as uint32, and then the values.
    """
    values = [_bytes_of_column(batch[name], feature) for name, feature in features.items()]
    heads = np.array([weights, *(list(map(len, each)) for each in values)], "<u4").T
    return map(b"".join, zip(_bytes_of_rows(heads), *values, strict=True))


def weight(record: bytes) -> int:
    """Returns the weight that a record was packed with."""
    return int.from_bytes(record[:4], "little")


def unpack(records: Sequence[bytes], features: Features) -> Batch:
    """Returns the batch of records that were packed with these features."""
    head = 4 * (1 + len(features))
    sizes = np.frombuffer(bytearray().join([record[:head] for record in records]), "<u4")
    sizes = sizes.reshape(len(records), -1)
    sizes[:, 0] = head
    edges = pairwise(sizes.cumsum(axis=1).T.tolist())
    views = [each if len(each) < LARGE_BYTES else memoryview(each) for each in records]
    batch = {}
    for (name, feature), (starts, stops) in zip(features.items(), edges, strict=True):
        values = [view[start:stop] for view, start, stop in zip(views, starts, stops, strict=True)]
        batch[name] = column_of_bytes(values, feature)
    return batch


def column_of_bytes(
    values: Sequence[bytes | memoryview], feature: StoredFeature
) -> Array | list[Array]:
    """Returns the column of UTF-8 texts or raw arrays. Raises ValueError if any does not fit."""
    if feature.dtype == "string":
        return np.fromiter(map(str, values, repeat("utf-8")), object, len(values))
    if None in feature.shape or len(values[0]) >= LARGE_BYTES:
        return [shaped(np.frombuffer(value, feature.dtype), feature) for value in values]
    if len(set(map(len, values))) > 1:
        raise ValueError("the values differ in size")
    numbers = np.frombuffer(b"".join(values), feature.dtype)
    return numbers.reshape(len(values), *(size or 0 for size in feature.shape))


def shaped(numbers: Array, feature: StoredFeature) -> Array:
    """Returns one record's numbers in the feature's shape. Raises ValueError if they do not fit."""
    return numbers.reshape([-1 if size is None else size for size in feature.shape])


def _bytes_of_column(column: Array | list[Any], feature: StoredFeature) -> list[Any]:
    if feature.dtype == "string":
        return list(map(str.encode, column))
    if isinstance(column, np.ndarray) and column.size:
        return _bytes_of_rows(np.asarray(column, feature.dtype))
    return [np.asarray(value, feature.dtype).tobytes() for value in column]


def _bytes_of_rows(array: Array) -> list[Any]:
    flat = np.ascontiguousarray(array).reshape(len(array), -1).view(np.uint8)
    width = flat.shape[1]
    return list(flat if width >= LARGE_BYTES else flat.view(f"V{width}").ravel().tolist())
