"""A deflate block for bytes that are all 0 or 1, as one-hot sequence is.

Sixteen such bytes are four bases, and nearly every four-base word has occurred within deflate's
32 kB window. So each word becomes one match to its last occurrence, under a fixed Huffman code,
and the whole block is a few array operations. Any inflater reads the result (RFC 1951).
docs/explanation/performance.md compares it with general-purpose deflate.
"""

import numpy as np

from genobeam.core.arrays import Array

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


def compress(binary: Array) -> bytes:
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


def restarted(data: bytes, spare_bits: int) -> bytes:
    """A deflate stream that starts `spare_bits` into its first byte, made one that starts at 0.

    Python's inflaters cannot skip bits. So empty blocks go in front, as many as end at that bit.
    """
    empty = _join((_HEADER, _HEADER_WIDTH), _LITERALS[_END])  # its width is odd
    copies = next(count for count in range(8) if count * empty[1] % 8 == spare_bits)
    value, width = _join(*[empty] * copies, (data[0] >> spare_bits, 8 - spare_bits))
    return value.to_bytes(width // 8, "little") + data[1:]


def _tokens(words: Array) -> tuple[Array, Array]:
    """Each word's bits: a match where it has occurred in the window, else sixteen literals."""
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
