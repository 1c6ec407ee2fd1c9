"""Writes a TFRecord shard in blocks, and its index.

Smaller blocks make a record quicker to fetch and the file larger, by how much depends on the
records. So the size and the encoder are found by trial on each shard's first records.
"""

import struct
from bisect import bisect_left
from collections.abc import Iterable, Iterator
from functools import lru_cache
from itertools import chain
from typing import Any

import numpy as np

from genobeam.arrays import Ints
from genobeam.records import serializing
from genobeam.records.batches import Batch
from genobeam.records.checksums import checksum, checksums
from genobeam.records.compression import Compression
from genobeam.records.deflating import LONG_BYTES, Deflater
from genobeam.records.schema import Schema
from genobeam.records.sequence_deflate import SequenceDeflater
from genobeam.records.serializing import Serialized

MARGINS = 12, 4
"""The bytes of a record's length and its checksum, and those of the record's own checksum."""

# For choosing the size of a block, and the encoder.
_SAMPLE_BYTES = 1 << 19
_FAST_SIZES = [1 << power for power in range(13, 18)]
_LEVEL_SIZES = [1 << 17]
_UNCOMPRESSED_SIZE = 1 << 12
_ONE_HOT_SIZE = 1 << 14
"""In a smaller block of one-hot bases, reading its code takes longer than inflating it."""
_LARGEST_SIZE = 1 << 20
_SMALL_RECORD = 1 << 12
_FEW_BYTES = 1 << 9
_INDEX_BYTES = 16
_MOST_GROWTH = 1.02
_MOST_GROWTH_FOR_SPEED = 1.035


def write(
    batches: Iterable[Batch], schema: Schema, compression: Compression, level: int | None
) -> Iterator[tuple[int, bytes]]:
    """Yields the shard and its index, as `Container.write` does."""
    chunked = schema.record == "SequenceExample"
    parts = (serializing.lay_out(batch, schema.features, chunked, MARGINS) for batch in batches)
    return compress(map(framed, parts), compression, level)


def framed(records: Serialized) -> Serialized:
    """Fills the `MARGINS` of some records, which makes them a TFRecord stream."""
    data, ends, _ = records
    firsts = np.concatenate([[0], ends[:-1]])
    starts, stops = firsts + MARGINS[0], ends - MARGINS[1]
    heads = b"".join(map(_head, (stops - starts).tolist()))
    examples: Any = [data[a:b] for a, b in zip(starts.tolist(), stops.tolist(), strict=True)]
    serializing.fill(data, np.column_stack([firsts, starts]), heads)
    serializing.fill(data, np.column_stack([stops, ends]), checksums(examples))
    return records


@lru_cache(maxsize=1024)
def _head(size: int) -> bytes:
    length = struct.pack("<Q", size)
    return length + checksum(length)


def compress(
    parts: Iterator[Serialized], compression: Compression, level: int | None
) -> Iterator[tuple[int, bytes]]:
    """Yields the file and the index of some framed records, however they are divided into parts."""
    held = _gathered(_NO_RECORDS, parts, _SAMPLE_BYTES)
    sampled = int(held.ends.searchsorted(_SAMPLE_BYTES)) + 1
    size, deflater = _trial(held.cut(sampled)[0], compression, level)
    yield 0, (head := deflater.head())
    # The index has the first record and the first byte of each block, and of the file's tail.
    index = [np.array([[0, len(head)]])]
    while len((held := _gathered(held, parts, max(size, _SAMPLE_BYTES))).ends):
        lasts = _last_records(held.ends, size)
        if len(held.data) < size:  # nothing is left to fill it with
            lasts = np.array([len(held.ends) - 1])
        whole, held = held.cut(lasts[-1] + 1)
        data, ends = deflater.blocks(whole.data, whole.ends[lasts], whole.sequences)
        yield 0, data
        index.append(np.column_stack([lasts + 1, ends]) + index[-1][-1])
    yield 0, deflater.tail()
    yield 1, np.concatenate(index).astype("<i8").tobytes()


_NO_RECORDS = Serialized(np.zeros(0, np.uint8), np.zeros(0, np.int64), np.zeros((0, 2), np.int64))


def _gathered(first: Serialized, parts: Iterator[Serialized], size: int) -> Serialized:
    """Adds parts to some records until they have this many bytes, or no part is left."""
    held, starts = [], [0]
    for part in chain([first] if len(first.ends) else [], parts):
        held.append(part)
        starts.append(starts[-1] + len(part.data))
        if starts[-1] >= size:
            break
    if len(held) <= 1:
        return held[0] if held else _NO_RECORDS
    moved = [(p.data, p.ends + at, p.sequences + at) for p, at in zip(held, starts, strict=False)]
    return Serialized(*map(np.concatenate, zip(*moved, strict=True)))


def _last_records(ends: Ints, size: int) -> Ints:
    """Returns the last record of each block that can be filled to this many bytes."""
    listed, lasts = ends.tolist(), list[int]()
    while (last := bisect_left(listed, size + (listed[lasts[-1]] if lasts else 0))) < len(listed):
        lasts.append(last)
    return np.array(lasts, np.int64)


def _trial(sample: Serialized, compression: Compression, level: int | None) -> tuple[int, Deflater]:
    """Returns the size of a block, and a new deflater for such blocks.

    The size is the smallest at which the sample is hardly larger than in one block. The encoder
    for sequences is several times as fast as the others, so it need only come close to them.
    """
    data, ends, sequences = sample
    is_small = len(data) < _SMALL_RECORD * len(ends)
    is_one_hot = len(sequences) > 0 and data[slice(*sequences[0])].max(initial=0) <= 1
    sizes = _FAST_SIZES if level is None else _LEVEL_SIZES
    sizes = [size for size in sizes if size >= _ONE_HOT_SIZE or not is_one_hot]

    def block_ends(size: int) -> Ints:
        return np.union1d(ends[_last_records(ends, size)], ends[-1:])

    def cost(size: int, *encoder: Any) -> int:
        blocks, stops = Deflater(compression, level, *encoder).blocks(
            data, block_ends(size), sequences
        )
        return len(blocks) + _INDEX_BYTES * len(stops)

    if compression == "none" or len(ends) <= 1:
        size = _UNCOMPRESSED_SIZE if compression == "none" else sizes[-1]
        return size, Deflater(compression, level, is_small)
    unbroken, bases = cost(len(data)), np.diff(sequences).sum()
    is_mostly_bases = len(data) - bases < max(bases, _FEW_BYTES * len(ends))
    is_worth_fitting = len(data) >= _SAMPLE_BYTES and bases < LONG_BYTES * len(sequences)
    for size in [*sizes, _LARGEST_SIZE]:
        least, fitted = cost(size, is_small), None
        if level is None and is_mostly_bases and is_worth_fitting:
            word = 0 if not is_one_hot else 4 if size < LONG_BYTES else 5
            quick = SequenceDeflater.fitted(word, data, block_ends(size), sequences)
            if (own := cost(size, is_small, quick)) <= _MOST_GROWTH_FOR_SPEED * least:
                least, fitted = min(least, own), quick
        if least <= _MOST_GROWTH * unbroken:
            break
    return size, Deflater(compression, level, is_small, fitted)
