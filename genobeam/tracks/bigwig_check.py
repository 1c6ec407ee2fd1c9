"""Checks a bigWig's two index trees before the reader follows them.

Data blocks carry their own checksums, but the trees do not. Given a damaged tree, the reader can
skip data in silence, loop for ever, or abort the process.

Writers are loose with their indexes: libBigWig overstates where blocks end, and lists empty ones.
So an odd entry is only a reason to read its block, and the file is refused if values would be lost.
"""

import struct
from collections.abc import Iterator
from functools import cached_property, lru_cache

import numpy as np
from isal import isal_zlib

from genobeam import storage
from genobeam.core.arrays import Array, Ints
from genobeam.errors import InputError
from genobeam.inputs.files import InputFile

BYTE_ORDERS = {b"\x26\xfc\x8f\x88": "<", b"\x88\x8f\xfc\x26": ">"}

_INDEX_MAGIC = 0x2468ACE0
_LARGEST_BLOCK = 1 << 26
_DEEPEST = 32
_ITEM_WORDS = {1: 3, 2: 2, 3: 1}  # bedGraph, variableStep, fixedStep
_FIRST, _LAST, _OFFSET, _SIZE = range(4)
"""The columns of an array of blocks. A position has its contig's number in its upper half."""


class Damaged(Exception):
    def error(self, path: str) -> InputError:
        return InputError(
            f"The track {path} is cut short or damaged: {self}. Download or make it again."
        )


@lru_cache(maxsize=64)  # the tracks of one task
def layout(file: InputFile) -> "Layout":
    return Layout(file)


class Layout:
    """Making one checks the header and the contigs, in a few small reads whatever the size."""

    def __init__(self, file: InputFile) -> None:
        self.file, pages = file, _Pages(file)
        zooms, names, self._data, self._index, self._buffer = pages.unpack(6, "HQQQ20xI")
        if self._buffer > _LARGEST_BLOCK:
            raise Damaged("its header is wrong")
        key_size, value_size, count = pages.unpack(names + 8, "IIQ")
        if value_size != 8 or key_size >= 1 << 16:
            raise Damaged("its list of contigs is wrong")
        contigs = list(pages.contigs(names + 32, key_size))
        self.numbers = {name: number for name, number, _ in contigs}
        self.lengths = {name: length for name, _, length in contigs}
        self._known = set(self.numbers.values())
        if not len(self._known) == len(contigs) == count:
            raise Damaged("its list of contigs is wrong")
        zoomed = pages.unpack(64, "8xQQ" * zooms)
        later = [at for at in (names, self._index, *zoomed) if at > self._data]
        self._data_end = min(later, default=file.size)
        has_end_mark = pages.read(file.size - 4, 4) == pages.magic
        self.is_empty = has_end_mark and not self._index and file.size <= self._data + 12
        if not has_end_mark:  # not every writer leaves one, so see if the last part is whole
            pages.blocks(max(self._index, *zoomed[1::2], 0))

    def check_index(self) -> None:
        """Reads the whole data index, the first time only."""
        _ = self._gaps

    def check_edges(self, contigs: Ints, edges: Ints) -> None:
        """Checks that stretches with these ends miss no block whose bounds were damaged."""
        before, after = self._gaps
        positions = _position(contigs, edges)
        gap = np.searchsorted(before[:, _LAST], positions, "right") - 1
        if len(gap := gap[positions <= after[gap, _FIRST]]):
            blocks = np.concatenate([before[gap], after[gap]])
            _, distinct = np.unique(blocks[:, _OFFSET], return_index=True)
            self._check_blocks(_Pages(self.file), blocks[distinct])

    @cached_property
    def _gaps(self) -> tuple[Array, Array]:
        """The blocks on each side of every stretch that the index says has no values."""
        pages = _Pages(self.file)
        blocks, doubtful = pages.blocks(self._index)
        blocks_promised = pages.unpack(self._index + 8, "Q")[0]
        self._check_places(blocks, blocks_promised)
        doubtful |= ~np.isin(blocks[:, _FIRST] >> 32, [*self._known])
        doubtful[:1] = True  # shows whether the header is right about compression
        self._check_blocks(pages, blocks[doubtful])
        blocks = blocks[blocks[:, _FIRST] <= blocks[:, _LAST]]
        origin, horizon = np.array([[0, 0, 0, 0], [2**64 - 1, 2**64 - 1, 0, 0]], np.uint64)
        blocks = np.vstack([origin, blocks[np.argsort(blocks[:, _FIRST], kind="stable")], horizon])
        reach = np.maximum.accumulate(blocks[:, _LAST])
        furthest = np.searchsorted(reach, reach)
        is_gap = blocks[1:, _FIRST] > reach[:-1]
        is_gap[0] = True
        return np.asfortranarray(blocks[furthest[:-1][is_gap]]), blocks[1:][is_gap]

    def _check_places(self, blocks: Array, promised: int) -> None:
        starts, sizes = blocks[np.argsort(blocks[:, _OFFSET], kind="stable")][:, _OFFSET:].T
        if (
            (sizes > _LARGEST_BLOCK).any()
            or (starts < self._data).any()
            or (starts > self.file.size).any()
            or (starts + sizes > np.append(starts[1:], np.uint64(self.file.size))).any()
            or (len(blocks) < promised and int(sizes.sum()) < self._data_end - self._data - 8)
        ):
            raise Damaged("its index does not match its data")

    def _check_blocks(self, pages: "_Pages", blocks: Array) -> None:
        for first, last, offset, size in blocks[blocks[:, _SIZE] > 0].tolist():
            try:
                data = pages.read(offset, size)
                if self._buffer:
                    data = isal_zlib.decompressobj().decompress(data, _LARGEST_BLOCK)
                extent = _extent(data, pages.order)
            except (isal_zlib.error, struct.error, KeyError):
                raise Damaged("a block of its data is unreadable") from None
            if extent and not (first <= extent[0] and extent[1] <= last):
                raise Damaged("its index does not lead to all of its data")
            if extent and extent[0] >> 32 not in self._known:
                raise Damaged("it has data for a contig that it does not list")


class _Pages:
    """Reads a file's structures, a page at a time."""

    def __init__(self, file: InputFile) -> None:
        self._file, self._start, self._page = file, 0, b""
        self._page_size = 1 << (20 if storage.is_remote(file.path) else 15)
        self._visited: set[int] = set()
        self.magic = self.read(0, 4)
        self.order = BYTE_ORDERS[self.magic]

    def read(self, offset: int, size: int) -> bytes:
        if offset + size > self._file.size:
            raise Damaged("it points past its own end")
        if not self._start <= offset <= self._start + len(self._page) - size:
            wanted = min(max(size, self._page_size), self._file.size - offset)
            self._start, self._page = offset, storage.read(self._file.path, offset, wanted)
        return self._page[offset - self._start : offset - self._start + size]

    def unpack(self, offset: int, fields: str) -> tuple[int, ...]:
        fields = self.order + fields
        return struct.unpack(fields, self.read(offset, struct.calcsize(fields)))

    def contigs(self, offset: int, key_size: int, depth: int = 0) -> Iterator[tuple[str, int, int]]:
        """The name, number and length of each contig below a node of their tree."""
        is_leaf, count = self._enter(offset, depth)
        data = self.read(offset + 4, count * (key_size + 8))
        fields = f"{self.order}{key_size}s{'II' if is_leaf else 'Q'}"
        for key, *values in struct.iter_unpack(fields, data):
            if is_leaf:
                yield key.strip(b"\0").decode(errors="replace"), *values
            else:
                yield from self.contigs(values[0], key_size, depth + 1)

    def blocks(self, index: int) -> tuple[Array, Array]:
        """An index's blocks, cut to the bounds of the nodes above them, and which are odd."""
        if self.unpack(index, "I")[0] != _INDEX_MAGIC:
            raise Damaged("its index is missing")
        leaves = [np.zeros((0, 6), np.uint64), *self._leaves(index + 48, 0, 2**64 - 1, 0)]
        blocks, limits = np.split(np.concatenate(leaves), [4], axis=1)
        odd = (blocks[:, _FIRST] < limits[:, 0]) | (blocks[:, _LAST] > limits[:, 1])
        blocks[:, _FIRST] = np.maximum(blocks[:, _FIRST], limits[:, 0])
        blocks[:, _LAST] = np.minimum(blocks[:, _LAST], limits[:, 1])
        return blocks, odd | (blocks[:, _FIRST] > blocks[:, _LAST])

    def _leaves(self, offset: int, low: int, high: int, depth: int) -> Iterator[Array]:
        """The blocks of each leaf below a node, with two more columns for `low` and `high`."""
        is_leaf, count = self._enter(offset, depth)
        width = 4 if is_leaf else 3
        data = self.read(offset + 4, count * width * 8)
        items = np.empty((count, 6), np.uint64)
        items[:, :width] = np.frombuffer(data, self.order + "u8").reshape(count, width)
        if self.order == "<":  # puts each contig above its base
            items[:, :2] = items[:, :2] << 32 | items[:, :2] >> 32
        items[:, 4], items[:, 5] = low, high
        if is_leaf:
            yield items
        else:
            for first, last, child in items[:, :3].tolist():
                yield from self._leaves(child, max(first, low), min(last, high), depth + 1)

    def _enter(self, offset: int, depth: int) -> tuple[bool, int]:
        is_leaf, count = self.unpack(offset, "BxH")
        if is_leaf > 1 or depth > _DEEPEST or offset in self._visited:
            raise Damaged("its index is not a tree")
        self._visited.add(offset)
        return bool(is_leaf), count


def _position(contigs: Ints, bases: Ints) -> Array:
    return np.asarray(contigs.astype(np.uint64) << np.uint64(32) | bases.astype(np.uint64))


def _extent(block: bytes, order: str) -> tuple[int, int] | None:
    """The positions between which a data block has its values, if it has any."""
    contig, start, step, span, kind, count = struct.unpack_from(order + "II4xIIBxH", block)
    words = _ITEM_WORDS[kind]
    if not count:
        return None
    last = struct.unpack_from(f"{order}{words}I", block, 24 + 4 * words * (count - 1))
    if kind == 3:
        end = start + step * (count - 1) + span
    else:
        start = struct.unpack_from(order + "I", block, 24)[0]
        end = last[1] if kind == 1 else last[0] + span
    return (contig << 32) + start, (contig << 32) + end
