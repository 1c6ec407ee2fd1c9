"""Checks a bigWig's two index trees before the reader follows them.

Data blocks carry their own checksums, but the trees do not. Given a damaged tree, the reader can
skip data in silence, loop for ever, or abort the process.
"""

import struct
from collections.abc import Iterator
from functools import lru_cache
from typing import BinaryIO

import numpy as np

from genobeam import storage
from genobeam.arrays import Array
from genobeam.errors import InputError
from genobeam.inputs.files import InputFile

BYTE_ORDERS = {b"\x26\xfc\x8f\x88": "<", b"\x88\x8f\xfc\x26": ">"}

_LARGEST_BLOCK = 1 << 26
_DEEPEST = 32


class _Damaged(Exception):
    pass


@lru_cache(maxsize=8192)
def check(file: InputFile) -> None:
    try:
        with storage.open_read(file.path) as handle:
            _BigWig(handle, file.size).check()
    except _Damaged as damage:
        raise InputError(
            f"The track {file.path} is cut short or damaged: {damage}. Download or make it again."
        ) from None


class _BigWig:
    def __init__(self, handle: BinaryIO, size: int) -> None:
        self._handle, self._size = handle, size
        self._magic = self._read(0, 4)
        self._order = BYTE_ORDERS[self._magic]
        self._visited: set[int] = set()

    def check(self) -> None:
        version, zooms, names, data, index, block_size = self._unpack(4, "HHQQQ20xI")
        if version >= 4 and self._read(self._size - 4, 4) != self._magic:
            raise _Damaged("its end mark is missing")
        if block_size > _LARGEST_BLOCK or zooms > 64:
            raise _Damaged("its header is wrong")
        key_size, value_size, count = self._unpack(names + 8, "IIQ")
        if value_size != 8 or not 0 < key_size < 1 << 16:
            raise _Damaged("its list of contigs is wrong")
        numbers = list(self._contig_numbers(names + 32, key_size, 0))
        if len(set(numbers)) != count or len(numbers) != count:
            raise _Damaged("its list of contigs is wrong")
        blocks = self._blocks(index + 48, 0)
        blocks = blocks[np.argsort(blocks["offset"], kind="stable")]
        starts, ends = blocks["offset"], blocks["offset"] + blocks["size"]
        chain_is_whole = not len(blocks) or (
            starts[0] - np.uint64(data) <= 8
            and (starts[1:] == ends[:-1]).all()
            and blocks["size"].max() <= _LARGEST_BLOCK
            and ends[-1] <= self._size
            and not ends[-1] < index - 65536 - 100 * count
        )
        if not chain_is_whole or not np.isin(blocks["contig"], numbers).all():
            raise _Damaged("its index does not match its data")

    def _contig_numbers(self, offset: int, key_size: int, depth: int) -> Iterator[int]:
        is_leaf, count = self._enter(offset, depth)
        for item in range(count):
            at = offset + 4 + item * (key_size + 8) + key_size
            if is_leaf:
                yield self._unpack(at, "I")[0]
            else:
                yield from self._contig_numbers(self._unpack(at, "Q")[0], key_size, depth + 1)

    def _blocks(self, offset: int, depth: int) -> Array:
        """The leaves below a node of the data index."""
        is_leaf, count = self._enter(offset, depth)
        fields = [(name, "u4") for name in ("contig", "start", "end_contig", "end")]
        fields += [("offset", "u8"), ("size", "u8")]
        kinds = [np.dtype([(n, self._order + t) for n, t in f]) for f in (fields[:-1], fields)]
        items = np.frombuffer(
            self._read(offset + 4, count * kinds[is_leaf].itemsize), kinds[is_leaf]
        )
        firsts, lasts = _bounds(items)
        if (firsts > lasts).any():
            raise _Damaged("its index is out of order")
        if is_leaf:
            return items
        leaves = [np.zeros(0, kinds[1])]
        for child, first, last in zip(items["offset"].tolist(), firsts, lasts, strict=True):
            leaves.append(self._blocks(child, depth + 1))
            inner_firsts, inner_lasts = _bounds(leaves[-1])
            if (inner_firsts < first).any() or (inner_lasts > last).any():
                raise _Damaged("its index is out of order")
        return np.concatenate(leaves)

    def _enter(self, offset: int, depth: int) -> tuple[bool, int]:
        is_leaf, count = self._unpack(offset, "BxH")
        if is_leaf > 1 or depth > _DEEPEST or offset in self._visited:
            raise _Damaged("its index is not a tree")
        self._visited.add(offset)
        return bool(is_leaf), count

    def _unpack(self, offset: int, layout: str) -> tuple[int, ...]:
        layout = self._order + layout
        return struct.unpack(layout, self._read(offset, struct.calcsize(layout)))

    def _read(self, offset: int, size: int) -> bytes:
        if offset + size > self._size:
            raise _Damaged("it points past its own end")
        self._handle.seek(offset)
        return self._handle.read(size)


def _bounds(items: Array) -> tuple[Array, Array]:
    """Each item's first and last position, as one number with the contig in its upper half."""
    return (
        items["contig"].astype(np.uint64) << np.uint64(32) | items["start"],
        items["end_contig"].astype(np.uint64) << np.uint64(32) | items["end"],
    )
