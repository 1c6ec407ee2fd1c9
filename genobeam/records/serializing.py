"""Writes `tf.train.Example` and `SequenceExample`, a batch at a time."""

from collections.abc import Sequence
from functools import lru_cache
from operator import add
from typing import Any, TypeAlias

import numpy as np

from genobeam.arrays import Array
from genobeam.records import batches
from genobeam.records.batches import Batch, Features
from genobeam.records.schema import Record, StoredFeature

Pieces: TypeAlias = Sequence[bytes]
"""One record, in parts that are still to be joined."""

CHUNK_BYTES = 1 << 18
"""A `SequenceExample` holds its encoded bases in chunks of this size."""

_LIST_FIELD = {"bytes": 1, "float": 2, "int64": 3}
_UINT64 = (1 << 64) - 1


def serialize_all(batch: Batch, features: Features, chunked: bool = False) -> list[Pieces]:
    """Returns the serialized records, each in pieces. Each array is a piece of its own.

    Features are written in order of name. `chunked` makes `SequenceExample`s, with `sequence` as
    their feature list.
    """
    columns: list[list[bytes]] = []
    totals = [0] * batches.count(batch)
    for name in sorted(features):
        if not (chunked and name == "sequence"):
            payloads = _payloads(batch[name], features[name])
            sizes = list(map(len, payloads))
            heads = {size: _entry_head(name, features[name].type, size) for size in set(sizes)}
            whole = {size: size + len(head) for size, head in heads.items()}
            columns += [list(map(heads.__getitem__, sizes)), payloads]
            totals = list(map(add, totals, map(whole.__getitem__, sizes)))
    tags = {total: _tag(1, total) for total in set(totals)}
    records: list[Pieces] = list(zip(map(tags.__getitem__, totals), *columns, strict=True))
    if chunked:
        lists = (_feature_list(bases.tobytes()) for bases in batch["sequence"])
        return [[*context, *more] for context, more in zip(records, lists, strict=True)]
    return records


def serialize(record: Record, features: Features) -> Pieces:
    """Returns one record as an Example, in pieces."""
    return serialize_all(batches.of([record]), features)[0]


def _feature_list(bases: bytes) -> list[bytes]:
    chunks = [
        piece
        for at in range(0, len(bases), CHUNK_BYTES)
        for piece in _field(1, _field(1, _field(1, [bases[at : at + CHUNK_BYTES]])))
    ]
    return _field(2, _field(1, _field(1, [b"sequence"]) + _field(2, chunks)))


def _payloads(column: Array | list[Any], feature: StoredFeature) -> list[bytes]:
    if not isinstance(column, np.ndarray) or not column.size:
        return [_payload(value, feature) for value in column]
    if feature.dtype == "string":
        return list(map(str.encode, column.tolist()))
    numbers = np.ascontiguousarray(column, feature.dtype).reshape(len(column), -1)
    if feature.type == "int64":
        return _varints(numbers.astype(np.uint64))
    return list(numbers.view(f"V{numbers[0].nbytes}").ravel().tolist())


def _varints(numbers: Array) -> list[bytes]:
    """Returns each row as a packed list."""
    widest = len(_varint(int(numbers.max())))
    rests = numbers[..., None] >> np.arange(0, 7 * widest, 7, dtype=np.uint64)
    encoded = rests.astype(np.uint8) | (rests > 0x7F).view(np.uint8) << 7
    is_written = rests > 0
    is_written[..., 0] = True
    return batches.split(encoded[is_written].tobytes(), is_written.sum(axis=(1, 2)))


def _payload(value: object, feature: StoredFeature) -> bytes:
    if feature.dtype == "string":
        return str(value).encode()
    if type(value) is int and feature.type == "int64":
        return _varint(value & _UINT64)
    numbers = np.asarray(value, feature.dtype)
    if feature.type == "int64":
        return b"".join([_varint(number & _UINT64) for number in numbers.ravel().tolist()])
    return numbers.tobytes()


@lru_cache(maxsize=4096)
def _entry_head(name: str, kind: str, size: int) -> bytes:
    """Returns all of a feature-map entry that comes before its payload of `size` bytes."""
    head = b""
    for number in (1, _LIST_FIELD[kind], 2):
        head = _tag(number, len(head) + size) + head
    head = b"".join(_field(1, [name.encode()])) + head
    return _tag(1, len(head) + size) + head


def _field(number: int, pieces: list[bytes]) -> list[bytes]:
    return [_tag(number, sum(map(len, pieces))), *pieces]


def _tag(number: int, size: int) -> bytes:
    return _varint(number << 3 | 2) + _varint(size)


def _varint(number: int) -> bytes:
    encoded = []
    while number > 0x7F:
        encoded.append(number & 0x7F | 0x80)
        number >>= 7
    encoded.append(number)
    return bytes(encoded)
