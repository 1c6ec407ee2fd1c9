"""Records in batches, which is how they are made, written and read."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain, pairwise, repeat
from typing import Any, TypeAlias

import numpy as np

from genobeam.arrays import Array, Columns, Ints
from genobeam.records.schema import Record, StoredFeature

Batch: TypeAlias = dict[str, Any]
"""One value a record, for each feature: an array with a row for each, or a list.

Arrays that are large or differ in shape need not be copied into one.
"""
Features: TypeAlias = Mapping[str, StoredFeature]
Packed: TypeAlias = bytes | memoryview
"""A record as bytes, or a large one as a view of the buffer that it was inflated into."""

BATCH_BYTES = 1 << 20
"""Enough records to spread the cost of an array operation, and few enough to stay in cache."""
LARGE_BYTES = 1 << 15
"""From this size, a value is viewed where it lies, and not copied."""


@dataclass(frozen=True, eq=False)
class Run(Sequence[bytes]):
    """Packed records that lie in one buffer, and become `bytes` only if they are asked for."""

    PADDING = 128
    """The buffer goes on for this many bytes after its last record."""

    data: Packed
    starts: Ints
    ends: Ints

    @classmethod
    def of(cls, records: Sequence[Packed]) -> "Run":
        """Returns any records as a run."""
        if isinstance(records, Run):
            return records
        sizes = np.fromiter(map(len, records), np.int64, len(records))
        ends = sizes.cumsum()
        return cls(b"".join([*records, bytes(cls.PADDING)]), ends - sizes, ends)

    def __len__(self) -> int:
        return len(self.starts)

    def __getitem__(self, which: Any) -> Any:
        if isinstance(which, slice):
            return Run(self.data, self.starts[which], self.ends[which])
        return bytes(self.data[self.starts[which] : self.ends[which]])

    def __iter__(self) -> Iterator[bytes]:
        data, edges = bytes(self.data), zip(self.starts.tolist(), self.ends.tolist(), strict=True)
        return iter([data[start:end] for start, end in edges])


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


def part(batch: Batch, places: slice) -> Batch:
    """Returns some consecutive records of a batch."""
    return {name: column[places] for name, column in batch.items()}


def regrouped(given: Iterable[Batch], size: int) -> Iterator[Batch]:
    """Yields the same records in batches of `size`, and then any that are left."""
    held, wanted = list[Batch](), size
    for batch in given:
        at, records = 0, count(batch)
        while at + wanted <= records:
            yield _joined([*held, part(batch, slice(at, at + wanted))])
            held, at, wanted = [], at + wanted, size
        if at < records:
            held.append(part(batch, slice(at, None)))
            wanted -= records - at
    if held:
        yield _joined(held)


def _joined(parts: list[Batch]) -> Batch:
    """Joins batches, and does not copy large values."""
    if len(parts) == 1:
        return parts[0]
    joined: Batch = {}
    for name in parts[0]:
        columns = [each[name] for each in parts]
        if all(isinstance(c, np.ndarray) and c.nbytes < LARGE_BYTES * len(c) for c in columns):
            joined[name] = np.concatenate(columns)
        else:
            joined[name] = list(chain.from_iterable(columns))
    return joined


def cut(sizes: Ints, batch_bytes: int = BATCH_BYTES) -> list[slice]:
    """Divides records that have these numbers of bytes into batches."""
    firsts = np.flatnonzero(np.diff(sizes.cumsum() // batch_bytes, prepend=-1))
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


def weight(record: Packed) -> int:
    """Returns the weight that a record was packed with."""
    return int.from_bytes(record[:4], "little")


def unpack(records: Sequence[Packed], features: Features) -> Batch:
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


def unaligned(data: Packed, dtype: str) -> Array:
    """Views a buffer so that item `n` is the one that starts at its byte `n`."""
    return np.ndarray(max(len(data) - np.dtype(dtype).itemsize + 1, 0), dtype, data, strides=(1,))


def bytes_at(data: Packed, starts: Ints, size: int) -> Array:
    """Returns a row of `size` bytes from each start. Raises IndexError if one passes the end."""
    return unaligned(data, f"V{size}")[starts].view(np.uint8).reshape(len(starts), size)


def column_of_bytes(values: Sequence[Packed], feature: StoredFeature) -> Array | list[Array]:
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
