"""Whole-file zlib and gzip streams, as TensorFlow reads them, with a fast block for one-hot bytes.

Sixteen such bytes are four bases, and nearly every four-base word has occurred within deflate's
32 kB window. So each word becomes one match to its last occurrence, under a fixed Huffman code,
and the whole block is a few array operations. Any inflater reads the result (RFC 1951).
docs/explanation/performance.md compares it with general-purpose deflate.
"""

import struct
import zlib
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
from isal import isal_zlib
from zlib_ng import zlib_ng

from genobeam.arrays import Array
from genobeam.records.compression import Compression

WORD = 16
LARGEST = WORD << 15
_WINDOW = 32768 // WORD
_END, _MATCH = 256, 267  # symbol 267 with its extra bit set means a length of 16

Bits = tuple[int, int]
"""A value and its width in bits, least significant first."""

# Code lengths. Those of the distances were fitted to human sequence; both codes are complete.
_LITERAL_LENGTHS = {0: 2, 1: 3, _END: 3, _MATCH: 1}
_DISTANCE_LENGTHS = {7: 5} | dict(
    enumerate((7, 7, 7, 6, 6, 5, 6, 5, 5, 4, 4, 3, 4, 3, 4, 3, 4, 4, 5, 6, 7), start=9)
)


def _huffman(lengths: dict[int, int]) -> dict[int, Bits]:
    codes, code = {}, 0
    for width in range(1, 16):
        for symbol in sorted(symbol for symbol in lengths if lengths[symbol] == width):
            codes[symbol] = (int(f"{code:0{width}b}"[::-1], 2), width)
            code += 1
        code <<= 1
    return codes


def _join(*parts: Bits) -> Bits:
    value = width = 0
    for part, part_width in parts:
        value |= part << width
        width += part_width
    return value, width


_LITERALS, _DISTANCES = _huffman(_LITERAL_LENGTHS), _huffman(_DISTANCE_LENGTHS)


def _block_header() -> Bits:
    length_code = _huffman(dict.fromkeys(range(16), 4))
    lengths = [_LITERAL_LENGTHS.get(symbol, 0) for symbol in range(_MATCH + 1)]
    lengths += [_DISTANCE_LENGTHS.get(symbol, 0) for symbol in range(30)]
    return _join(
        (0, 1),  # not the last block
        (2, 2),  # with its own Huffman codes
        (_MATCH + 1 - 257, 5),
        (30 - 1, 5),
        (19 - 4, 4),
        *[(0, 3)] * 3,  # code lengths are not run-length coded...
        *[(4, 3)] * 16,  # ...and take four bits each
        *[length_code[length] for length in lengths],
    )


def _match(words_back: int) -> Bits:
    distance = words_back * WORD - 1
    extra = distance.bit_length() - 2
    symbol = 2 * extra + (distance >> extra)
    return _join(_LITERALS[_MATCH], (1, 1), _DISTANCES[symbol], (distance % (1 << extra), extra))


def _tables(tokens: list[Bits]) -> tuple[Array, Array]:
    values, widths = zip(*tokens, strict=True)
    return np.array(values, np.uint64), np.array(widths, np.uint64)


_PLACES = np.arange(LARGEST // WORD, dtype=np.uint32)
_HEADER, _HEADER_WIDTH = _block_header()
_MATCH_VALUES, _MATCH_WIDTHS = _tables([(0, 0), *map(_match, range(1, _WINDOW + 1))])
_EIGHT_VALUES, _EIGHT_WIDTHS = _tables(
    [_join(*[_LITERALS[byte >> bit & 1] for bit in range(8)]) for byte in range(256)]
)


def deflate_binary(binary: Array) -> bytes:
    """Deflates whole words of 0/1 bytes, up to `LARGEST`. The result ends on a byte boundary."""
    values, widths = _tokens(np.packbits(binary, bitorder="little").view(np.uint16))
    edges = np.cumsum(np.concatenate([[np.uint64(_HEADER_WIDTH)], widths]))
    slots, shifts = (edges >> 6).view(np.int64), edges[:-1] & 63
    packed = np.zeros(slots[-1] + 1, np.uint64)
    np.add.at(packed, slots[:-1], values << shifts)
    spills = np.flatnonzero(slots[1:] != slots[:-1])
    packed[slots[0] + 1 :] |= values[spills] >> (64 - shifts[spills])

    block = packed.view(np.uint8)
    header = np.frombuffer(_HEADER.to_bytes(_HEADER_WIDTH // 8 + 1, "little"), np.uint8)
    block[: len(header)] |= header
    whole, rest = divmod(int(edges[-1]), 8)
    # An empty stored block after this one pads to a byte boundary.
    tail, width = _join((int(block[whole]), rest), _LITERALS[_END], (0, 3))
    return block[:whole].tobytes() + tail.to_bytes((width + 7) // 8, "little") + b"\0\0\xff\xff"


def _tokens(words: Array) -> tuple[Array, Array]:
    """Returns each word's bits: a match if it has occurred in the window, else 16 literals."""
    # Sorted by word and then place, neighbours differ by their distance, or else by far more.
    keys = np.sort(words.astype(np.uint32) << 16 | _PLACES[: len(words)])
    back = np.full(len(words), _WINDOW + 1, np.intp)
    back[(keys[1:] & 0xFFFF).astype(np.intp)] = keys[1:] - keys[:-1]
    values, widths = _MATCH_VALUES.take(back, mode="clip"), _MATCH_WIDTHS.take(back, mode="clip")
    new = np.flatnonzero(back > _WINDOW)
    low, high = words[new] & 0xFF, words[new] >> 8
    values[new] = _EIGHT_VALUES[low] | _EIGHT_VALUES[high] << _EIGHT_WIDTHS[low]
    widths[new] = _EIGHT_WIDTHS[low] + _EIGHT_WIDTHS[high]
    return values, widths


_BATCH = 1 << 20
_BINARY_PAYS_FROM = 1 << 15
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
    """

    def __init__(self, compression: Compression, level: int | None, is_small: bool = False) -> None:
        self._compression, self._level, self._is_small = compression, level, is_small
        self._update = isal_zlib.adler32 if compression == "zlib" else isal_zlib.crc32
        self._checksum, self._size = self._update(b""), 0

    def head(self) -> bytes:
        """Returns the start of the file."""
        return _HEADERS[self._compression]

    def block(self, pieces: Iterable[bytes]) -> Iterator[bytes]:
        """Yields the next block, which holds these pieces."""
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
        """Returns the end of the file, with the checksum of all its blocks."""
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
    """Yields the file that holds the pieces in one block."""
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
    """Yields blocks that refer to nothing before them and end on a byte boundary."""
    if len(run) >= _BINARY_PAYS_FROM and (array := np.frombuffer(run, np.uint8)).max() <= 1:
        whole = len(run) - len(run) % WORD
        for at in range(0, whole, LARGEST):
            yield deflate_binary(array[at : min(at + LARGEST, whole)])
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
