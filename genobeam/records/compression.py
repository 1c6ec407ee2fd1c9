"""Inflates whole-file zlib and gzip streams, as TensorFlow writes them, and blocks of them."""

from collections.abc import Iterator
from typing import Literal, TypeAlias

import deflate
from isal import igzip_lib

Compression: TypeAlias = Literal["zlib", "gzip", "none"]

_BATCH = 1 << 20
_FLAGS = {
    "zlib": igzip_lib.DECOMP_ZLIB,
    "gzip": igzip_lib.DECOMP_GZIP,
    "raw": igzip_lib.DECOMP_DEFLATE,
}
_LAST_BLOCK = b"\x03\0"
_EMPTY, _EMPTY_WIDTH = 0x46AFF810000000000081E104, 95
"""A deflate block that holds nothing in an odd number of bits, least significant first."""


def restarted(data: bytes, spare_bits: int) -> bytes:
    """Turns a deflate stream that starts `spare_bits` into a byte into one that starts at 0.

    Python's inflaters cannot skip bits. So empty blocks go in front, as many as end at that bit.
    """
    value, width = data[0] >> spare_bits, 8 - spare_bits
    while width % 8:
        value, width = value << _EMPTY_WIDTH | _EMPTY, width + _EMPTY_WIDTH
    return value.to_bytes(width // 8, "little") + data[1:]


def inflate(
    chunks: Iterator[bytes], compression: Compression | Literal["raw"], history: bytes = b""
) -> Iterator[bytes]:
    """Yields a file's content in bounded memory. Raises ValueError where the file is damaged.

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


def inflate_whole(blocks: bytes, most: int) -> bytearray | None:
    """Returns the content of whole blocks that refer to nothing before them.

    libdeflate does that sooner than `inflate`, but cannot stream. The result is None if the blocks
    are damaged, or hold more than `most` bytes.
    """
    try:
        return deflate.deflate_decompress(blocks + _LAST_BLOCK, most)
    except deflate.DeflateError:
        return None
