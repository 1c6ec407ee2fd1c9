"""A bigWig's header and its two trees: of contigs, and of data blocks.

Data blocks carry their own checksums, but the trees do not. Given a damaged tree, a reader can
skip data in silence, loop for ever, or abort the process. So all of a tree is checked before use.

Writers are loose with their indexes: libBigWig overstates where blocks end, and lists empty ones.
So an odd entry is only a reason to read its block, and the file is refused if values would be lost.
"""

import struct
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from genobeam import storage
from genobeam.core.arrays import Array, Ints
from genobeam.errors import InputError
from genobeam.inputs.files import InputFile
from genobeam.tracks.ranged import ReadRanges
from genobeam.tracks.runs import ranges

BYTE_ORDERS = {b"\x26\xfc\x8f\x88": "<", b"\x88\x8f\xfc\x26": ">"}
LARGEST_BLOCK = 1 << 26
FIRST, LAST, OFFSET, SIZE = range(4)
"""The columns of an array of blocks. A position has its contig's number in its upper half."""

_INDEX_MAGIC = 0x2468ACE0
_DEEPEST = 32


def damaged(file: InputFile, reason: str) -> InputError:
    return InputError(
        f"The track {file.path} is cut short or damaged: {reason}. Download or make it again."
    )


@dataclass(frozen=True)
class Header:
    order: str
    """Of bytes, as `struct` writes it."""
    data: range
    """Where in the file the data blocks are."""
    index: int
    block_bytes: int
    """The most that a block inflates to; 0 if blocks are not compressed."""
    is_empty: bool


def read_header(file: InputFile, read: ReadRanges) -> tuple[Header, list[tuple[str, int, int]]]:
    """The header, and each contig's name, number and length. It takes a few small reads."""
    pages = _Pages(file, read)
    zooms, names, data, index, block_bytes = pages.unpack(6, "HQQQ20xI")
    if block_bytes > LARGEST_BLOCK:
        raise damaged(file, "its header is wrong")
    key_size, value_size, count = pages.unpack(names + 8, "IIQ")
    if value_size != 8 or key_size >= 1 << 16:
        raise damaged(file, "its list of contigs is wrong")
    contigs = list(pages.contigs(names + 32, key_size))
    if not len({number for _, number, _ in contigs}) == len(contigs) == count:
        raise damaged(file, "its list of contigs is wrong")
    zoomed = pages.unpack(64, "8xQQ" * zooms)
    data_end = min((at for at in (names, index, *zoomed) if at > data), default=file.size)
    has_end_mark = pages.read(file.size - 4, 4) == pages.magic
    if not has_end_mark:  # not every writer leaves one, so see if the last part is whole
        pages.blocks(max(index, *zoomed[1::2], 0))
    is_empty = has_end_mark and not index and file.size <= data + 12
    return Header(pages.order, range(data, data_end), index, block_bytes, is_empty), contigs


class Index:
    """All the data blocks of a file, in the order of their positions."""

    def __init__(self, file: InputFile, read: ReadRanges, header: Header, numbers: Array) -> None:
        pages = _Pages(file, read)
        blocks, odd = pages.blocks(header.index)
        if not _fill_their_place(blocks, pages.unpack(header.index + 8, "Q")[0], header, file.size):
            raise damaged(file, "its index does not match its data")
        odd |= ~np.isin(blocks[:, FIRST] >> 32, numbers)
        odd[:1] = True  # shows whether the header is right about compression
        self.doubtful = blocks[odd & (blocks[:, SIZE] > 0)]
        """Blocks that must be read before the index can be trusted."""
        blocks = blocks[(blocks[:, FIRST] <= blocks[:, LAST]) & (blocks[:, SIZE] > 0)]
        self.blocks = blocks[np.argsort(blocks[:, FIRST], kind="stable")]
        self._firsts = np.append(self.blocks[:, FIRST], np.uint64(2**64 - 1))
        self._reached = np.append(np.uint64(0), np.maximum.accumulate(self.blocks[:, LAST]))
        """For each block, how far those before it reach."""

    def find(self, contig: int, starts: Ints, ends: Ints) -> Ints:
        """The places in `blocks` of those that some stretches need.

        Where a stretch ends between blocks, the next one out is among them: its bounds may have
        been damaged, and reading it will show that.
        """
        origin = np.uint64(contig << 32)
        lows, highs = origin + starts.astype(np.uint64), origin + ends.astype(np.uint64)
        first = self._reached.searchsorted(lows, "right") - 1
        last = self._firsts.searchsorted(highs)
        first = np.maximum(first - (self._firsts[first] > lows), 0)
        last = np.minimum(last + (self._reached[last] < highs), len(self.blocks))
        if len(starts) == 1:
            return np.arange(first[0], last[0])
        return np.unique(ranges(first, last - first))


def _fill_their_place(blocks: Array, promised: int, header: Header, file_size: int) -> bool:
    starts, sizes = blocks[np.argsort(blocks[:, OFFSET], kind="stable")][:, OFFSET:].T
    return not (
        (sizes > LARGEST_BLOCK).any()
        or (starts < header.data.start).any()
        or (starts > file_size).any()
        or (starts + sizes > np.append(starts[1:], np.uint64(file_size))).any()
        or (len(blocks) < promised and int(sizes.sum()) < header.data.stop - header.data.start - 8)
    )


class _Pages:
    """Reads a file's structures, a page at a time."""

    def __init__(self, file: InputFile, read: ReadRanges) -> None:
        self._file, self._read, self._start, self._page = file, read, 0, b""
        self._page_size = 1 << (20 if storage.is_remote(file.path) else 15)
        self._visited: set[int] = set()
        self.magic = self.read(0, 4)
        self.order = BYTE_ORDERS[self.magic]

    def read(self, offset: int, size: int) -> bytes:
        if offset + size > self._file.size:
            raise damaged(self._file, "it points past its own end")
        if not self._start <= offset <= self._start + len(self._page) - size:
            wanted = min(max(size, self._page_size), self._file.size - offset)
            [page] = self._read(np.array([offset]), np.array([offset + wanted]))
            self._start, self._page = offset, bytes(page)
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
            raise damaged(self._file, "its index is missing")
        leaves = [np.zeros((0, 6), np.uint64), *self._leaves(index + 48, 0, 2**64 - 1, 0)]
        blocks, limits = np.split(np.concatenate(leaves), [4], axis=1)
        odd = (blocks[:, FIRST] < limits[:, 0]) | (blocks[:, LAST] > limits[:, 1])
        blocks[:, FIRST] = np.maximum(blocks[:, FIRST], limits[:, 0])
        blocks[:, LAST] = np.minimum(blocks[:, LAST], limits[:, 1])
        return blocks, odd | (blocks[:, FIRST] > blocks[:, LAST])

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
            raise damaged(self._file, "its index is not a tree")
        self._visited.add(offset)
        return bool(is_leaf), count
