"""`tf.train.Example` and `SequenceExample` on the wire.

Written out by hand because TensorFlow's classes cost each worker a four-second import, and
because a record's large arrays can then pass through as they are, without being copied.
"""

from collections.abc import Iterator
from functools import lru_cache

import numpy as np

from genobeam.records.schema import Record, Schema, StoredFeature

CHUNK_BYTES = 1 << 18
"""A `SequenceExample` holds its encoded bases in chunks of this size."""

_LIST_FIELD = {"bytes": 1, "float": 2, "int64": 3}
_UINT64 = (1 << 64) - 1


def serialize(
    record: Record, features: dict[str, StoredFeature], chunked: bool = False
) -> list[bytes]:
    """The serialized record, in pieces to be joined. Each array is a piece of its own.

    Args:
        record: The values.
        features: Their types. They are written in order of name.
        chunked: Make a `SequenceExample`, with `sequence` as its feature list.
    """
    pieces: list[bytes] = []
    for name in sorted(features):
        if not (chunked and name == "sequence"):
            feature = features[name]
            payload = _payload(record[name], feature)
            pieces += (_entry_head(name, feature.type, len(payload)), payload)
    pieces = _field(1, pieces)
    if chunked:
        bases = record["sequence"].tobytes()
        chunks = [
            piece
            for at in range(0, len(bases), CHUNK_BYTES)
            for piece in _field(1, _field(1, _field(1, [bases[at : at + CHUNK_BYTES]])))
        ]
        pieces += _field(2, _field(1, _field(1, [b"sequence"]) + _field(2, chunks)))
    return pieces


def parse(data: bytes, schema: Schema) -> Record:
    """The schema's features of a serialized record. Arrays are read-only views of `data`.

    Raises:
        ValueError: If `data` is not such a record.
    """
    found, record = values(data), {}
    for name, feature in schema.features.items():
        if name not in found:
            raise ValueError(f"it has no feature {name!r}")
        parts = found[name]
        try:
            record[name] = _value(parts[0] if len(parts) == 1 else b"".join(parts), feature)
        except (ValueError, IndexError):
            raise ValueError(f"its {name!r} is not {feature.dtype} {feature.shape}") from None
    return record


def values(data: bytes) -> dict[str, list[memoryview]]:
    """The raw values of every feature and feature list."""
    found: dict[str, list[memoryview]] = {}
    try:
        for part, entries in _fields(memoryview(data)):
            for _, entry in _fields(entries):
                fields = dict(_fields(entry))
                features = [fields[2]] if part == 1 else [f for _, f in _fields(fields[2])]
                found[str(fields[1], "utf-8")] = [
                    value
                    for feature in features
                    for _, listed in _fields(feature)
                    for _, value in _fields(listed)
                ]
    except (IndexError, KeyError):
        raise ValueError("it is not a tf.train.Example") from None
    return found


def _payload(value: object, feature: StoredFeature) -> bytes:
    if feature.dtype == "string":
        return str(value).encode()
    if type(value) is int and feature.type == "int64":
        return _varint(value & _UINT64)
    numbers = np.asarray(value, feature.dtype)
    if feature.type == "int64":
        return b"".join([_varint(number & _UINT64) for number in numbers.ravel().tolist()])
    return numbers.tobytes()


def _value(raw: bytes | memoryview, feature: StoredFeature) -> object:
    if feature.dtype == "string":
        return str(raw, "utf-8")
    if feature.type != "int64":
        return feature.view(raw)[()]
    numbers, at = [], 0
    while at < len(raw):
        number, at = _read_varint(raw, at)
        numbers.append(number - ((number >> 63) << 64))
    if not feature.shape:
        (number,) = numbers
        return np.int64(number)
    return feature.view(np.array(numbers, np.int64).data)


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


def _fields(message: memoryview) -> Iterator[tuple[int, memoryview]]:
    """The fields of a message. In these formats every one is length-delimited."""
    at, end = 0, len(message)
    while at < end:
        tag, size = message[at], message[at + 1]
        if size < 0x80:
            at += 2
        else:
            size, at = _read_varint(message, at + 1)
        if tag & 0x87 != 2 or at + size > end:
            raise IndexError
        yield tag >> 3, message[at : at + size]
        at += size
