"""TFRecord framing, and blocks of whole records that can be inflated alone.

Smaller blocks make a record quicker to fetch and the file larger, by how much depends on the
records. So the size is found by trial on each shard's first records.
"""

import struct
from collections.abc import Generator, Iterable, Iterator, Sequence
from contextlib import suppress
from functools import lru_cache, partial
from itertools import chain

import google_crc32c
import numpy as np

from genobeam import limits, storage
from genobeam.arrays import Array
from genobeam.errors import ValidationError
from genobeam.records.compression import Compression, Deflater, inflate
from genobeam.records.example import Pieces

FRAME_BYTES = 16

_MASK = 0xA282EAD8
_SMALL = 1 << 14
_CHUNK = 1 << 18


def framed(pieces: Pieces) -> Pieces:
    """The pieces of a record in a TFRecord stream, from those of the record itself."""
    return [_head(sum(map(len, pieces))), *pieces, _checksum(*pieces)]


def framed_all(records: Sequence[Pieces]) -> list[Pieces]:
    """The same for a batch. Small records become one piece each."""
    if sum(map(len, records[0])) >= _SMALL:
        return list(map(framed, records))
    joined = list(map(b"".join, records))
    checksums = _checksums(joined).view("V4").tolist()
    whole = zip(map(_head, map(len, joined)), joined, checksums, strict=True)
    return list(zip(map(b"".join, whole)))


class Stream:
    """Takes records from the chunks of a TFRecord stream. Raises ValueError at a damaged one."""

    def __init__(self, chunks: Iterator[bytes]) -> None:
        self._chunks, self._chunk, self._at = chunks, b"", 0

    def record(self) -> bytes | None:
        """The next record, checked; None at the end."""
        if not (head := self.read(12)):
            return None
        data = self.read(_size(head))
        checksum = self.read(4)
        if len(checksum) < 4:
            raise ValueError("it is cut short")
        if checksum != _masked(google_crc32c.value(data)):
            raise ValueError("that record fails its checksum")
        return data

    def records(self) -> Iterator[bytes]:
        """All the rest, checked."""
        while (data := self.record()) is not None:
            yield data
            yield from self._rest_of_chunk()

    def skip(self, records: int) -> None:
        for _ in range(records):
            self.read(_size(self.read(12)) + 4)

    def read(self, size: int) -> bytes:
        """`size` bytes, or fewer where the stream ends."""
        start = self._at
        self._at += size
        if self._at <= len(self._chunk):
            return self._chunk[start : self._at]
        parts = [memoryview(self._chunk)[start:]]
        while self._at > len(self._chunk) and (chunk := next(self._chunks, None)) is not None:
            self._at -= len(self._chunk)
            self._chunk = chunk
            parts.append(memoryview(chunk)[: self._at])
        return b"".join(parts)

    def _rest_of_chunk(self) -> list[bytes]:
        """Checks them together, and stops before one that is damaged, for `record` to explain."""
        chunk, at, records, stated = self._chunk, self._at, [], []
        with suppress(ValueError):
            while (after := at + FRAME_BYTES + _size(chunk[at : at + 12])) <= len(chunk):
                records.append(chunk[at + 12 : after - 4])
                stated.append(chunk[after - 4 : after])
                at = after
        is_sound = _checksums(records) == np.frombuffer(b"".join(stated), "<u4")
        if not is_sound.all():
            del records[is_sound.argmin() :]
        self._at += sum(map(len, records)) + FRAME_BYTES * len(records)
        return records


def read(path: str, compression: Compression | None = None) -> Generator[bytes, None, None]:
    """Streams a file's records, checking every checksum.

    Args:
        path: The file.
        compression: Found from the file's first bytes where None.

    Raises:
        ValidationError: Naming the file, if it is missing, damaged or cut short.
    """
    count = 0
    try:
        with storage.open_read(path) as file:
            chunks = iter(partial(file.read, _CHUNK), b"")
            for data in Stream(inflate(chunks, compression or sniff(path))).records():
                yield data
                count += 1
    except FileNotFoundError:
        raise ValidationError(f"{path} is missing.") from None
    except ValueError as error:
        raise unreadable(path, count, error) from None


def unreadable(path: str, place: int, reason: Exception) -> ValidationError:
    return ValidationError(f"{path} cannot be read at record {place}: {reason}.")


def sniff(path: str) -> Compression:
    head = storage.read(path, 0, 12)
    if not head or _checksum(head[:8]) == head[8:]:
        return "none"
    return "gzip" if head.startswith(b"\x1f\x8b") else "zlib"


@lru_cache(maxsize=1024)
def _head(size: int) -> bytes:
    length = struct.pack("<Q", size)
    return length + _checksum(length)


@lru_cache(maxsize=1024)
def _size(head: bytes) -> int:
    """The length that a record's first twelve bytes state. A dataset has few different ones."""
    if len(head) < 12:
        raise ValueError("it is cut short")
    size = int.from_bytes(head[:8], "little")
    if _checksum(head[:8]) != head[8:] or size > 2 * limits.RECORD_BYTES:
        raise ValueError("that record's length is damaged")
    return size


def _checksum(*pieces: bytes) -> bytes:
    crc = 0
    for piece in pieces:
        crc = google_crc32c.extend(crc, piece)
    return _masked(crc)


def _checksums(records: Sequence[bytes]) -> Array:
    crcs = np.fromiter(map(google_crc32c.value, records), "<u4", len(records))
    return np.asarray((crcs >> 15 | crcs << 17) + _MASK)


def _masked(crc: int) -> bytes:
    return struct.pack("<I", ((crc >> 15 | crc << 17) + _MASK) & 0xFFFFFFFF)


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
