"""Whole-file zlib and gzip streams, as TensorFlow's ZLIB and GZIP options read them."""

import struct
import zlib
from collections.abc import Iterable, Iterator
from typing import Literal, TypeAlias

import numpy as np
from isal import igzip_lib, isal_zlib

from genobeam.records import binary_deflate

Compression: TypeAlias = Literal["zlib", "gzip", "none"]

_BATCH = 1 << 20
_BINARY_PAYS_FROM = 1 << 15
_HISTORY = 8
_RAW = -15
_HEADERS = {"zlib": b"\x78\x01", "gzip": b"\x1f\x8b\x08\0\0\0\0\0\0\xff"}
_LAST_BLOCK = b"\x03\0"


def compress(
    pieces: Iterable[bytes], compression: Compression, level: int | None = None
) -> Iterator[bytes]:
    """The file that holds the pieces. `level` is zlib's; None picks the fast encoders."""
    runs = _runs(pieces)
    if compression == "none":
        yield from runs
    elif level is not None:
        stream = zlib.compressobj(level, wbits=15 if compression == "zlib" else 31)
        yield from map(stream.compress, runs)
        yield stream.flush()
    else:
        update = isal_zlib.adler32 if compression == "zlib" else isal_zlib.crc32
        checksum, size = update(b""), 0
        yield _HEADERS[compression]
        for run in runs:
            checksum, size = update(run, checksum), size + len(run)
            yield from _deflate(run)
        yield _LAST_BLOCK
        if compression == "zlib":
            yield struct.pack(">I", checksum)
        else:
            yield struct.pack("<II", checksum, size & 0xFFFFFFFF)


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


def inflate(chunks: Iterator[bytes], compression: Compression) -> Iterator[bytes]:
    """The content of a file, in bounded memory. Raises ValueError where the file is damaged."""
    if compression == "none":
        yield from chunks
        return
    flag = igzip_lib.DECOMP_ZLIB if compression == "zlib" else igzip_lib.DECOMP_GZIP
    stream = igzip_lib.IgzipDecompressor(flag=flag)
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
    if stream.unused_data or next(chunks, b""):
        raise ValueError("other data follows its compressed stream")
