"""Writes whole-file zlib and gzip streams, as TensorFlow reads them, in blocks."""

import struct
import zlib
from collections.abc import Iterable, Iterator
from itertools import chain, pairwise
from typing import Any

import numpy as np
from isal import isal_zlib
from zlib_ng import zlib_ng

from genobeam.arrays import Array, Ints
from genobeam.records.compression import Compression
from genobeam.records.sequence_deflate import SequenceDeflater, for_long_sequences

LONG_BYTES = 1 << 15
"""From this size, a one-hot sequence is deflated apart from the rest of its record."""

_LONGEST_BYTES = 1 << 21
_LEAST_SAVING = 0.06
"""Bytes beside long sequences are stored as they are, which is far quicker to read, unless
deflating them saves this share of what the sequences take."""
_STORED_BYTES = 0xFFFF
_HISTORY = 8
_RAW = -15
_HEADERS = {"zlib": b"\x78\x01", "gzip": b"\x1f\x8b\x08\0\0\0\0\0\0\xff", "none": b""}
_SMALL_LEVEL = 4
_LAST_BLOCK = b"\x03\0"


class Deflater:
    """Writes a file as blocks that refer to nothing before them and end on a byte boundary.

    Args:
        compression: The kind of file.
        level: zlib's. None picks the fast encoders.
        is_small: Whether the blocks are small. A slower encoder then makes up for what they lose.
        fitted: Deflates whole blocks, in place of any other encoder.
    """

    def __init__(
        self,
        compression: Compression,
        level: int | None,
        is_small: bool = False,
        fitted: SequenceDeflater | None = None,
    ) -> None:
        self._compression, self._level = compression, level
        self._is_small, self._fitted = is_small, fitted
        self._update = zlib_ng.adler32 if compression == "zlib" else zlib_ng.crc32
        self._checksum, self._size = self._update(b""), 0

    def head(self) -> bytes:
        """Returns the start of the file."""
        return _HEADERS[self._compression]

    def blocks(self, data: Array, ends: Ints, sequences: Ints) -> tuple[bytes, Ints]:
        """Returns the next blocks, which end at these bytes of `data`, and where each now ends.

        `sequences` has the start and the end of each sequence, which lies within a block.
        """
        if self._compression == "none":
            return data.tobytes(), ends
        self._checksum, self._size = self._update(data.data, self._checksum), self._size + len(data)
        if self._fitted:
            return self._fitted.blocks(data, ends, sequences)
        long = sequences[sequences[:, 1] - sequences[:, 0] >= LONG_BYTES].tolist()
        blocks = [
            b"".join(self._block(data, start, end, long))
            for start, end in pairwise([0, *ends.tolist()])
        ]
        return b"".join(blocks), np.cumsum(list(map(len, blocks)))

    def tail(self) -> bytes:
        """Returns the end of the file, with the checksum of all its blocks."""
        if self._compression == "zlib":
            return _LAST_BLOCK + struct.pack(">I", self._checksum)
        if self._compression == "gzip":
            return _LAST_BLOCK + struct.pack("<II", self._checksum, self._size & 0xFFFFFFFF)
        return b""

    def _block(self, data: Array, at: int, end: int, long: list[list[int]]) -> Iterator[bytes]:
        if self._level is not None or self._is_small:
            library: Any = zlib_ng if self._level is None else zlib
            stream = library.compressobj(self._level or _SMALL_LEVEL, wbits=_RAW)
            yield stream.compress(data[at:end].data) + stream.flush(zlib.Z_SYNC_FLUSH)
            return
        others, sequences = [], []
        for start, stop in long:
            if at <= start < end and data[start:stop].max() <= 1:
                others.append(data[at:start])
                sequences.append(b"".join(_deflate_bases(data[start:stop])))
                at = stop
        others.append(data[at:end])
        packed = [b"".join(_deflate(other)) for other in others]
        saved = sum(map(len, others)) - sum(map(len, packed))
        if saved < _LEAST_SAVING * sum(map(len, sequences)):
            packed = list(map(_stored, others))
        yield from chain.from_iterable(zip(packed, [*sequences, b""], strict=True))


def compress(
    pieces: Iterable[bytes], compression: Compression, level: int | None = None
) -> Iterator[bytes]:
    """Yields the file that holds the pieces in one block. They may be all one-hot bases."""
    data = np.frombuffer(bytearray().join(pieces), np.uint8)
    deflater, whole = Deflater(compression, level), np.array([[0, len(data)]])
    yield deflater.head()
    yield deflater.blocks(data, whole[0, 1:], whole)[0]
    yield deflater.tail()


def _deflate_bases(data: Array) -> Iterator[bytes]:
    for first in range(0, len(data), _LONGEST_BYTES):
        part = data[first : first + _LONGEST_BYTES]
        whole = np.array([[0, len(part)]])
        yield for_long_sequences().blocks(part, whole[0, 1:], whole)[0]


def _deflate(data: Array) -> Iterator[bytes]:
    """Yields blocks that refer to nothing before them and end on a byte boundary."""
    if len(data) >= 256:
        # Started with no history, ISA-L 2.32 hashes the address of its own state, and now and then
        # writes other bytes for the same input. So the first bytes are stored, as its history.
        stream = isal_zlib.compressobj(1, wbits=_RAW, zdict=data[:_HISTORY].tobytes())
        yield _stored(data[:_HISTORY])
        yield stream.compress(data[_HISTORY:].data)
        yield stream.flush(isal_zlib.Z_SYNC_FLUSH)
    else:
        yield _stored(data)


def _stored(data: Array) -> bytes:
    parts = (data[at : at + _STORED_BYTES].tobytes() for at in range(0, len(data), _STORED_BYTES))
    return b"".join(struct.pack("<BHH", 0, len(part), len(part) ^ 0xFFFF) + part for part in parts)
