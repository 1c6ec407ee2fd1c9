"""Writes a TFRecord shard in blocks, and its index.

Smaller blocks make a record quicker to fetch and the file larger, by how much depends on the
records. So the size is found by trial on each shard's first records.
"""

import struct
from collections.abc import Iterable, Iterator, Sequence
from functools import lru_cache
from itertools import chain

import numpy as np

from genobeam.records import serializing
from genobeam.records.batches import Batch
from genobeam.records.checksums import checksum, checksums
from genobeam.records.compression import Compression
from genobeam.records.deflating import Deflater
from genobeam.records.schema import Schema
from genobeam.records.serializing import Pieces

_JOINED_BYTES = 1 << 14

# For choosing the size of a block.
_SAMPLE_BYTES = 1 << 19
_FAST_SIZES = [1 << power for power in range(13, 18)]
_LEVEL_SIZES = [1 << 17]
_UNCOMPRESSED_SIZE = 1 << 12
_LARGEST_SIZE = 1 << 20
_SMALL_RECORD = 1 << 12
_INDEX_BYTES = 16
_MOST_GROWTH = 1.02


def write(
    batches: Iterable[Batch], schema: Schema, compression: Compression, level: int | None
) -> Iterator[tuple[int, bytes]]:
    """Yields the shard and its index, as `Container.write` does."""
    chunked = schema.record == "SequenceExample"
    serialized = (serializing.serialize_all(batch, schema.features, chunked) for batch in batches)
    records = chain.from_iterable(map(framed_all, serialized))
    parts = []
    for count, data in compress(records, compression, level):
        parts.append((count, len(data)))
        yield 0, data
    # The index has the first record and the first byte of each block, and of the file's tail.
    yield 1, np.cumsum(parts[:-1], axis=0).astype("<i8").tobytes()


def framed(pieces: Pieces) -> Pieces:
    """Returns the pieces of a record in a TFRecord stream, from those of the record itself."""
    return [_head(sum(map(len, pieces))), *pieces, checksum(*pieces)]


def framed_all(records: Sequence[Pieces]) -> list[Pieces]:
    """Frames each record of a batch. Small records become one piece each."""
    if sum(map(len, records[0])) >= _JOINED_BYTES:
        return list(map(framed, records))
    joined = list(map(b"".join, records))
    ends = checksums(joined).view("V4").tolist()
    whole = zip(map(_head, map(len, joined)), joined, ends, strict=True)
    return list(zip(map(b"".join, whole)))


@lru_cache(maxsize=1024)
def _head(size: int) -> bytes:
    length = struct.pack("<Q", size)
    return length + checksum(length)


def compress(
    records: Iterator[Pieces], compression: Compression, level: int | None
) -> Iterator[tuple[int, bytes]]:
    """Yields the file's head, blocks and tail, each with the number of records that it holds."""
    sample = next(_blocks(records, _SAMPLE_BYTES), [])
    sizes = [sum(map(len, pieces)) for pieces in sample]
    is_small = sum(sizes) < _SMALL_RECORD * len(sizes)
    size = _block_size(sample, compression, level, is_small)
    deflater = Deflater(compression, level, is_small)
    yield 0, deflater.head()
    for block in _blocks(chain(sample, records), size):
        yield len(block), b"".join(deflater.block(chain.from_iterable(block)))
    yield 0, deflater.tail()


def _blocks(records: Iterable[Pieces], size: int) -> Iterator[list[Pieces]]:
    block, held = [], 0
    for pieces in records:
        block.append(pieces)
        held += sum(map(len, pieces))
        if held >= size:
            yield block
            block, held = [], 0
    if block:
        yield block


def _block_size(
    sample: list[Pieces], compression: Compression, level: int | None, is_small: bool
) -> int:
    """Returns the smallest size at which the sample is hardly larger than in one block."""
    if compression == "none":
        return _UNCOMPRESSED_SIZE
    sizes = _FAST_SIZES if level is None else _LEVEL_SIZES
    if len(sample) <= 1:
        return sizes[-1]
    unbroken = _deflated_size(sample, Deflater(compression, level))
    deflater = Deflater(compression, level, is_small)
    for size in sizes:
        cut = sum(_deflated_size(block, deflater) for block in _blocks(sample, size))
        if cut <= _MOST_GROWTH * unbroken:
            return size
    return _LARGEST_SIZE


def _deflated_size(block: list[Pieces], deflater: Deflater) -> int:
    return _INDEX_BYTES + sum(map(len, deflater.block(chain.from_iterable(block))))
