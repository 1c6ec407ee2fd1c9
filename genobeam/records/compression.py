"""Whole-file zlib and gzip streams, as TensorFlow's ZLIB and GZIP options read them."""

import struct
import zlib
from collections.abc import Iterable, Iterator
from typing import Any, Literal, TypeAlias

import numpy as np
from isal import igzip_lib, isal_zlib
from zlib_ng import zlib_ng

from genobeam.records import binary_deflate

Compression: TypeAlias = Literal["zlib", "gzip", "none"]

_BATCH = 1 << 20
_BINARY_PAYS_FROM = 1 << 15
_HISTORY = 8
_RAW = -15
_HEADERS = {"zlib": b"\x78\x01", "gzip": b"\x1f\x8b\x08\0\0\0\0\0\0\xff", "none": b""}
_FLAGS = {
    "zlib": igzip_lib.DECOMP_ZLIB,
    "gzip": igzip_lib.DECOMP_GZIP,
    "raw": igzip_lib.DECOMP_DEFLATE,
}
_SMALL_LEVEL = 4
_SMALL_BLOCK = 1 << 14
_LAST_BLOCK = b"\x03\0"


class Deflater:
    """Writes a file as blocks that refer to nothing before them and end on a byte boundary.

    Args:
        compression: The kind of file.
        level: zlib's. None picks the fast encoders.
        is_small: Whether the blocks are small. A slower encoder then makes up for what they lose.
    """

    def __init__(self, compression: Compression, level: int | None, is_small: bool = False) -> None:
        self._compression, self._level, self._is_small = compression, level, is_small
        self._update = isal_zlib.adler32 if compression == "zlib" else isal_zlib.crc32
        self._checksum, self._size = self._update(b""), 0

    def head(self) -> bytes:
        return _HEADERS[self._compression]

    def block(self, pieces: Iterable[bytes]) -> Iterator[bytes]:
        if self._compression == "none":
            yield from pieces
            return
        runs = self._counted([b"".join(pieces)] if self._is_small else _runs(pieces))
        if self._level is not None or self._is_small:
            library: Any = zlib_ng if self._level is None else zlib
            stream = library.compressobj(self._level or _SMALL_LEVEL, wbits=_RAW)
            yield from map(stream.compress, runs)
            yield stream.flush(zlib.Z_SYNC_FLUSH)
        else:
            for run in runs:
                yield from _deflate(run)

    def tail(self) -> bytes:
        if self._compression == "zlib":
            return _LAST_BLOCK + struct.pack(">I", self._checksum)
        if self._compression == "gzip":
            return _LAST_BLOCK + struct.pack("<II", self._checksum, self._size & 0xFFFFFFFF)
        return b""

    def _counted(self, runs: Iterable[bytes]) -> Iterator[bytes]:
        for run in runs:
            self._checksum = self._update(run, self._checksum)
            self._size += len(run)
            yield run


def compress(
    pieces: Iterable[bytes], compression: Compression, level: int | None = None
) -> Iterator[bytes]:
    """The file that holds the pieces in one block."""
    deflater = Deflater(compression, level)
    yield deflater.head()
    yield from deflater.block(pieces)
    yield deflater.tail()


def _runs(pieces: Iterable[bytes]) -> Iterator[bytes]:
    """Joins small pieces, and passes large ones on alone."""
    small: list[bytes] = []
    size = 0
    for piece in pieces:
        large = len(piece) >= _BINARY_PAYS_FROM
        if small and (large or size >= _BATCH):
            yield b"".join(small)
            small, size = [], 0
        if large:
            yield piece
        else:
            small.append(piece)
            size += len(piece)
    yield b"".join(small)


def _deflate(run: bytes) -> Iterator[bytes]:
    """Blocks that refer to nothing before them and end on a byte boundary."""
    if len(run) >= _BINARY_PAYS_FROM and (array := np.frombuffer(run, np.uint8)).max() <= 1:
        whole = len(run) - len(run) % binary_deflate.WORD
        for at in range(0, whole, binary_deflate.LARGEST):
            yield binary_deflate.compress(array[at : min(at + binary_deflate.LARGEST, whole)])
        run = run[whole:]
    if len(run) >= 256:
        # Started with no history, ISA-L 2.32 hashes the address of its own state, and now and then
        # writes other bytes for the same input. So the first bytes are stored, as its history.
        history, rest = run[:_HISTORY], memoryview(run)[_HISTORY:]
        stream = isal_zlib.compressobj(1, wbits=_RAW, zdict=history)
        yield _stored(history)
        yield stream.compress(rest) + stream.flush(isal_zlib.Z_SYNC_FLUSH)
    elif run:
        yield _stored(run)


def _stored(data: bytes) -> bytes:
    return struct.pack("<BHH", 0, len(data), len(data) ^ 0xFFFF) + data


def inflate(
    chunks: Iterator[bytes], compression: Compression | Literal["raw"], history: bytes = b""
) -> Iterator[bytes]:
    """The content of a file, in bounded memory. Raises ValueError where the file is damaged.

    Args:
        chunks: The file.
        compression: Its kind. `raw` is the rest of a compressed file, from the start of a block.
        history: What came before that block.
    """
    if compression == "none":
        yield from chunks
        return
    stream = igzip_lib.IgzipDecompressor(flag=_FLAGS[compression], zdict=history)
    while not stream.eof:
        starved = stream.needs_input
        data = next(chunks, b"") if starved else b""
        try:
            # Much at a time, because each call ends in a wait for the interpreter lock.
            inflated = stream.decompress(data, _BATCH)
        except igzip_lib.IsalError as error:
            raise ValueError(f"its compressed data is damaged ({error})") from None
        if starved and not data and not inflated and not stream.eof:
            raise ValueError("it is cut short")
        yield inflated
    if compression != "raw" and (stream.unused_data or next(chunks, b"")):
        raise ValueError("other data follows its compressed stream")


def inflate_block(data: bytes, history: bytes) -> Iterator[bytes]:
    """The content of some whole blocks, only as far as it is asked for."""
    # zlib-ng starts sooner, and ISA-L goes faster.
    library: Any = zlib_ng if len(data) < _SMALL_BLOCK else isal_zlib
    step = len(data) + 1024 if len(data) < _SMALL_BLOCK else max(_BATCH, 4 * len(data))
    stream = library.decompressobj(_RAW, zdict=history)
    try:
        while inflated := stream.decompress(data, step):
            data = stream.unconsumed_tail
            yield inflated
    except library.error as error:
        raise ValueError(f"its compressed data is damaged ({error})") from None
