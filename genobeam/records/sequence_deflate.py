"""Deflates records that are mostly bases. Any inflater reads the result (RFC 1951).

A one-hot base is four bytes, and nearly every word of four to six bases has occurred lately. So
each word becomes one match to its last occurrence, which a small table gives without any search.
In the denser encodings a match saves nothing, so none is sought. The bytes between the sequences
are matched through a hash table. One Huffman code serves many blocks.
"""

import heapq
from collections.abc import Sequence
from functools import cache
from itertools import groupby
from typing import Self

import numpy as np

from genobeam.arrays import Array, Ints
from genobeam.kernels import kernel

# A token is a byte, or `_END` plus a match's length. A match has its distance above `_TOKEN_BITS`.
_END = 256
_TOKEN_BITS = 10
_LONGEST, _WINDOW = 258, 32768
_HASH_BITS = 11
_MOST_BASES = 6
_HEADER_ORDER = (16, 17, 18, 0, 8, 7, 9, 6, 10, 5, 11, 4, 12, 3, 13, 2, 14, 1, 15)
_REPEAT = 16


class SequenceDeflater:
    """Writes blocks that refer to nothing before them and end on a byte boundary.

    Args:
        word: The one-hot bases in a word, from 4 to 6. With 0, sequences are spelled out.
        counts: How often each symbol for a byte or a length is expected. It cannot write the rest.
        distance_counts: The same for the symbols of distances.
    """

    def __init__(self, word: int, counts: Ints, distance_counts: Ints) -> None:
        self._word = word
        widths, distance_widths = _code_widths(counts, 15), _code_widths(distance_counts, 15)
        self._header = _header(widths, distance_widths)
        self._tokens = _table(widths, *_token_symbols())
        self._distances = _table(distance_widths, *_distance_symbols())
        self._distances[0] = 0

    @classmethod
    def fitted(cls, word: int, data: Array, ends: Ints, sequences: Ints) -> Self:
        """Returns one whose code suits blocks like these, and which can write any others."""
        tokens = _tokens(word, data, ends, sequences)
        distances = tokens[tokens >> _TOKEN_BITS > 0] >> _TOKEN_BITS
        counts = np.bincount(_token_symbols()[0][tokens % (1 << _TOKEN_BITS)], minlength=286)
        distance_counts = np.bincount(_distance_symbols()[0][distances], minlength=30)
        # The header is short if neighbours are alike, and that saves more than a close fit would.
        other = counts[:_END]
        is_usual = other < 3 * np.median(other) + 3
        other[is_usual] = other[is_usual].mean()
        return cls(word, counts + 1, distance_counts + 1)

    def blocks(self, data: Array, ends: Ints, sequences: Ints) -> tuple[bytes, Ints]:
        """Deflates the blocks that end at these bytes. Returns them, and where each now ends.

        `sequences` has the start and the end of each sequence, which lies within a block.
        """
        tokens = _tokens(self._word, data, ends, sequences)
        out = np.empty(6 * len(tokens) + (len(self._header) * 2 + 8) * len(ends) + 8, np.uint8)
        stops = np.empty(len(ends), np.int64)
        _write(out, stops, tokens, self._header, self._tokens, self._distances)
        return out[: stops[-1]].tobytes(), stops


@cache
def for_long_sequences() -> SequenceDeflater:
    """Returns a deflater for blocks that are one long sequence, with no bytes but 0 and 1."""
    counts = np.zeros(286, np.int64)
    counts[[0, 1, _END]] = 6, 2, 1
    counts[_token_symbols()[0][_END + np.array([16, 20, 24])]] = 6, 44, 308
    # The distances are multiples of four. They are weighed as in human sequence, but so that no
    # code has over six bits, which is as many as zlib looks up at once.
    distances = [0, 0, 0, 6, 0, 6, 6, 6, 6, 6, 6, 6, 6, 6, 6, 6, 7, 6, 13, 8, 16, 12, 21, 17, 26]
    return SequenceDeflater(_MOST_BASES, counts, np.array([*distances, 21, 29, 22, 26, 16]))


def _tokens(word: int, data: Array, ends: Ints, sequences: Ints) -> Array:
    tokens = np.empty(len(data) + len(ends), np.uint32)
    tables = (np.full(size, -1, np.int32) for size in (4**word, 1 << _HASH_BITS))
    return tokens[: _match(tokens, data, ends, sequences, word, *tables)]


@kernel
def _match(
    tokens: Array,
    data: Array,
    ends: Ints,
    sequences: Ints,
    word: int,
    last_words: Array,
    last_bytes: Array,
) -> int:
    """Turns each block into tokens, and returns their number."""
    at = count = span = 0
    for end in ends:
        first = at
        while at < end:
            start, stop = end, end
            if span < len(sequences) and sequences[span, 0] < end:
                start, stop, span = sequences[span, 0], sequences[span, 1], span + 1
            count = _match_bytes(tokens, count, data, first, at, start, last_bytes)
            count = _match_words(tokens, count, data, first, start, stop, word, last_words)
            at = stop
        tokens[count] = _END
        count += 1
    return count


@kernel
def _match_bytes(
    tokens: Array, count: int, data: Array, first: int, at: int, stop: int, last: Array
) -> int:
    """Adds the tokens of `at..stop`, in a block that starts at `first`."""
    while at < stop:
        size = earlier = 0
        if at + 4 <= stop:
            slot = _four(data, at) * 0x9E3779B1 >> 32 - _HASH_BITS & (1 << _HASH_BITS) - 1
            earlier, last[slot] = last[slot], at
            if earlier >= max(first, at - _WINDOW):
                most = min(stop - at, _LONGEST)
                while size + 4 <= most and _four(data, earlier + size) == _four(data, at + size):
                    size += 4
                while 0 < size < most and data[earlier + size] == data[at + size]:
                    size += 1
        tokens[count] = (at - earlier) << _TOKEN_BITS | _END + size if size else data[at]
        count, at = count + 1, at + max(size, 1)
    return count


@kernel
def _match_words(
    tokens: Array, count: int, data: Array, first: int, at: int, stop: int, word: int, last: Array
) -> int:
    """Does the same for a sequence. A new word is matched without its last base or two."""
    size, mask, key = 4 * word, len(last) - 1, 0  # the key has two bits for each base of the word
    for ahead in range(at, min(at + size, stop - 3), 4):
        key = key << 2 | _base(data, ahead)
    while word and at + size <= stop:
        earlier, bases, oldest = last[np.uint64(key)], word, max(first, at - _WINDOW)
        while earlier < oldest and bases > word - 2:
            bases -= 1
            for ending in range(1, 1 << 2 * (word - bases)):
                earlier = max(earlier, last[np.uint64(key ^ ending)])
        differences = int(earlier < oldest)
        if not differences:
            for byte in (0, 2 * bases - 4, 4 * bases - 8):  # which cover two to six bases
                differences |= _eight(data, earlier + byte) ^ _eight(data, at + byte)
        if differences:
            for byte in range(4):
                tokens[np.uint64(count + byte)] = data[np.uint64(at + byte)]
            count, bases = count + 4, 1
        else:
            tokens[np.uint64(count)] = (at - earlier) << _TOKEN_BITS | _END + 4 * bases
            count += 1
        for base in range(_MOST_BASES):  # a fixed count lets the compiler unroll this
            if base < bases:
                last[np.uint64(key)] = at
                key = (key << 2 | _base(data, min(at + size, stop - 4))) & mask
                at += 4
    for byte in range(stop - at):
        tokens[np.uint64(count + byte)] = data[np.uint64(at + byte)]
    return count + stop - at


@kernel
def _base(data: Array, at: int) -> int:
    """Returns which of four bytes is 1."""
    return _four(data, at) * 0x00010203 >> 24 & 3


@kernel
def _four(data: Array, at: int) -> int:
    """Returns four bytes as a number. With unsigned indexes, this compiles to one load."""
    number = 0
    for byte in range(4):
        number |= int(data[np.uint64(at + byte)]) << 8 * byte
    return number


@kernel
def _eight(data: Array, at: int) -> int:
    return _four(data, at) | _four(data, at + 4) << 32


@kernel
def _write(
    out: Array, stops: Ints, tokens: Array, header: Ints, codes: Ints, distances: Ints
) -> None:
    """Writes the blocks' bits. Each table has some bits above their number, in the low byte."""
    at = held = width = taken = 0
    for block in range(len(stops)):
        for code in header:
            at, held, width = _put(out, at, held | code >> 8 << width, width + (code & 0xFF))
        token = 0
        while token != _END:
            token, taken = int(tokens[np.uint64(taken)]), taken + 1
            code = codes[np.uint64(token & (1 << _TOKEN_BITS) - 1)]
            distance = distances[np.uint64(token >> _TOKEN_BITS)]
            bits = code >> 8 | distance >> 8 << (code & 0xFF)
            at, held, width = _put(out, at, held | bits << width, width + (code + distance & 0xFF))
        at, held, width = _put(out, at, held, width + 10 & ~7)  # an empty stored block pads
        at, held, width = _put(out, at, 0xFFFF0000, 32)
        stops[block] = at


@kernel
def _put(out: Array, at: int, bits: int, width: int) -> tuple[int, int, int]:
    """Writes the whole bytes of up to 63 bits. Returns the next byte, and the bits left over."""
    for byte in range(8):
        out[np.uint64(at + byte)] = bits >> 8 * byte
    return at + (width >> 3), bits >> (width & ~7), width & 7


@cache
def _token_symbols() -> tuple[Ints, Ints, Ints]:
    """Returns each token's symbol, and the value and the number of its extra bits."""
    symbols, extras, widths = _ranges(np.arange(-2, _LONGEST - 2).clip(0), 2)
    symbols[-1], extras[-1], widths[-1] = 28, 0, 0
    plain = np.zeros(_END + 1, np.int64)
    return np.r_[: _END + 1, symbols + _END + 1], np.r_[plain, extras], np.r_[plain, widths]


@cache
def _distance_symbols() -> tuple[Ints, Ints, Ints]:
    """Returns the same for each distance."""
    return _ranges(np.arange(-1, _WINDOW).clip(0), 1)


def _ranges(values: Ints, bits: int) -> tuple[Ints, Ints, Ints]:
    """Splits numbers as deflate does: a symbol tells the highest set bit and the next `bits`."""
    widths = np.maximum(np.frexp(values)[1].astype(np.int64) - bits - 1, 0)
    return (widths << bits) + (values >> widths), values % (1 << widths), widths


def _code_widths(counts: Ints, most: int) -> list[int]:
    """Returns the widths of a Huffman code for the symbols that occur, none of them over `most`."""
    widths = [0] * len(counts)
    trees = [(count, [symbol]) for symbol, count in enumerate(counts.tolist()) if count]
    heapq.heapify(trees)
    while len(trees) > 1:
        (one, some), (other, others) = heapq.heappop(trees), heapq.heappop(trees)
        for symbol in some + others:
            widths[symbol] += 1
        heapq.heappush(trees, (one + other, some + others))
    return widths if max(widths) <= most else _code_widths((counts + 1) // 2, most)


def _codes(widths: Sequence[int]) -> list[int]:
    """Returns the canonical code that has these widths, least significant bit first."""
    codes, code = [0] * len(widths), 0
    for width, symbol in sorted((width, symbol) for symbol, width in enumerate(widths) if width):
        codes[symbol] = int(f"{code:015b}"[:width][::-1], 2)
        code += 1 << 15 - width
    return codes


def _table(code_widths: list[int], symbols: Ints, extras: Ints, extra_widths: Ints) -> Ints:
    codes, widths = np.array(_codes(code_widths))[symbols], np.array(code_widths)[symbols]
    return np.asarray((codes | extras << widths) << 8 | widths + extra_widths)


def _header(widths: list[int], distance_widths: list[int]) -> Ints:
    """Returns the start of a block that has these codes, as a table for `_write`."""
    items = []  # each has a symbol, and the value and the number of its extra bits
    for width, run in groupby(widths + distance_widths):
        sixes, rest = divmod(len(list(run)) - 1, 6)
        items += [(width, 0, 0), *[(_REPEAT, 3, 2)] * sixes]
        items += [(_REPEAT, rest - 3, 2)] if rest >= 3 else [(width, 0, 0)] * rest
    symbols, extras, extra_widths = np.array(items).T
    own = _code_widths(np.bincount(symbols, minlength=len(_HEADER_ORDER)), 7)
    sizes = (len(widths) - 257, 5), (len(distance_widths) - 1, 5), (len(own) - 4, 4)
    fields = [(0b100, 3), *sizes, *((own[symbol], 3) for symbol in _HEADER_ORDER)]
    return np.append([v << 8 | w for v, w in fields], _table(own, symbols, extras, extra_widths))
