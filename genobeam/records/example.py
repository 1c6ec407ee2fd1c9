"""`tf.train.Example` and `SequenceExample` on the wire.

Written out by hand because TensorFlow's classes cost each worker a four-second import, and
because a record's large arrays can then pass through as they are, without being copied.
"""

from collections.abc import Iterator, Sequence
from functools import lru_cache
from operator import add
from typing import Any, TypeAlias

import numpy as np

from genobeam.core.arrays import Array
from genobeam.records import batches
from genobeam.records.batches import Batch
from genobeam.records.schema import Record, StoredFeature

Pieces: TypeAlias = Sequence[bytes]
"""One record."""

CHUNK_BYTES = 1 << 18
"""A `SequenceExample` holds its encoded bases in chunks of this size."""

_LIST_FIELD = {"bytes": 1, "float": 2, "int64": 3}
_UINT64 = (1 << 64) - 1


def serialize_all(
    batch: Batch, features: dict[str, StoredFeature], chunked: bool = False
) -> list[Pieces]:
    """The serialized records, each in pieces to be joined. Each array is a piece of its own.

    Args:
        batch: The values.
        features: Their types. They are written in order of name.
        chunked: Make `SequenceExample`s, with `sequence` as their feature list.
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


def serialize(record: Record, features: dict[str, StoredFeature]) -> Pieces:
    return serialize_all(batches.of([record]), features)[0]


def spans(data: bytes | memoryview) -> dict[str, list[slice]]:
    """Where the raw values of every feature and feature list lie.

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
    """Each row as a packed list."""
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
    """All of a feature-map entry that comes before its payload of `size` bytes."""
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
    """The fields of a message. In these formats every one is length-delimited."""
    at, end = message.start, message.stop
    while at < end:
        tag = data[at]
        size, at = _read_varint(data, at + 1)
        if tag & 0x87 != 2 or at + size > end:
            raise IndexError
        yield tag >> 3, slice(at, at + size)
        at += size
