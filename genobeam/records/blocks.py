"""Cuts a TFRecord stream into blocks of whole records, each of which can be inflated alone.

Smaller blocks make a record quicker to fetch and the file larger, by how much depends on the
records. So the size is found by trial on each shard's first records.
"""

from collections.abc import Iterable, Iterator
from itertools import chain

from genobeam.records.compression import Compression, Deflater
from genobeam.records.example import Pieces

_SAMPLE_BYTES = 1 << 19
_FAST_SIZES = [1 << power for power in range(13, 18)]
_LEVEL_SIZES = [1 << 17]
_PLAIN_SIZE = 1 << 12
_LARGEST_SIZE = 1 << 20
_SMALL_RECORD = 1 << 12
_INDEX_BYTES = 16
_MOST_GROWTH = 1.02


def compress(
    records: Iterator[Pieces], compression: Compression, level: int | None
) -> Iterator[tuple[int, bytes]]:
    """The file in parts, each with the number of records of the block that starts with it."""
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
    """The smallest size at which the sample takes hardly more room than in one block."""
    if compression == "none":
        return _PLAIN_SIZE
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
