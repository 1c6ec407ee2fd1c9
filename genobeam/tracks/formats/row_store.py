"""Keeps the rows of a text track in the cache, in a form that any stretch can be read from.

The track needs no order and no index. It is read once, a chunk at a time, and each chunk is sorted
and stored in small blocks. A block holds its rows twice: as arrays for binning, and as the user's
own lines for validation. Each has a checksum. A table of the blocks ends the file.
"""

import io
import os
from collections import deque
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack
from itertools import pairwise
from typing import BinaryIO, NamedTuple

import numpy as np
import zstandard

from genobeam import storage
from genobeam.core.arrays import Array
from genobeam.errors import GenobeamError, InputError, some
from genobeam.inputs.contigs import Contigs
from genobeam.inputs.files import InputFile
from genobeam.tracks.formats import text_rows
from genobeam.tracks.formats.matching import Match, match_lengths
from genobeam.tracks.formats.memo import remembered
from genobeam.tracks.formats.prepared import prepared
from genobeam.tracks.formats.text_rows import Chunk, Layout

_BLOCK_ROWS = 2048
_BATCH_BLOCKS = 64
_THREADS = 4
_MOST_DISTINCT = 1 << 23
_CONTIG, _FIRST, _LAST_START, _REACH, _OFFSET, _ARRAYS, _LINES = range(7)
"""The columns of the table of blocks. The last two are sizes in bytes."""


class Rows(NamedTuple):
    starts: Array
    ends: Array
    values: Array


class _Packed(NamedTuple):
    """One chunk. Its table counts contigs in its own `names`, and has no offsets yet."""

    names: list[str]
    table: Array
    data: bytes
    distinct: Array


class RowStore:
    def __init__(self, file: InputFile, layout: Layout, contigs: Contigs, stack: ExitStack) -> None:
        self._layout, self._unpack = layout, zstandard.ZstdDecompressor().decompress
        self._path = prepared(
            file, "rows", lambda draft: _write(file, layout, draft), layout.called, file.encoding
        )
        self._stored = stack.enter_context(storage.open_read(self._path))
        self._table, self.distinct, self.match = remembered(
            contigs, ("rows", file, layout.called), lambda: self._read_table(file.path, contigs)
        )
        """`distinct` has the sorted values of a column that is not numbers, unless too many."""

    def rows(self, contig: int, start: int, end: int) -> Iterator[Rows]:
        """In batches, the rows that touch a stretch or its ends, and some others."""
        low, high = self._table[_CONTIG].searchsorted([contig, contig + 1])
        table = self._table[:, low:high]
        blocks = table[:, (table[_FIRST] <= end) & (table[_REACH] >= start)].T.tolist()
        for at in range(0, len(blocks), _BATCH_BLOCKS):
            parts = [self._arrays(block, start, end) for block in blocks[at : at + _BATCH_BLOCKS]]
            yield Rows(*map(np.concatenate, zip(*parts, strict=True)))

    def plain_rows(self, contig: int, start: int, end: int) -> Iterator[tuple[int, int, str]]:
        """The start, end and cell of the same rows, parsed again from their lines."""
        table, own_name = self._table, self.match.name(contig)
        is_apart = (table[_CONTIG] != contig) | (table[_FIRST] > end) | (table[_REACH] < start)
        for block in table[:, ~is_apart].T.tolist():
            for line in self._read(block[_OFFSET] + block[_ARRAYS], block[_LINES]).splitlines():
                name, first, last, cell = text_rows.read_row(line.decode(), self._layout)
                if name == own_name and first <= end and last >= start:
                    yield first, last, cell

    def _arrays(self, block: list[int], start: int, end: int) -> Rows:
        data, dtype = self._read(block[_OFFSET], block[_ARRAYS]), np.dtype(self._layout.dtype)
        count = len(data) // (8 + dtype.itemsize)
        steps, lengths = np.frombuffer(data, "<u4", 2 * count).reshape(2, count)
        starts = np.cumsum(steps, dtype=np.int64)
        rows = Rows(starts, starts + lengths, np.frombuffer(data, dtype, count, 8 * count))
        if start <= block[_FIRST] and block[_LAST_START] <= end:
            return rows
        near = (rows.starts <= end) & (rows.ends >= start)
        return Rows(*(column[near] for column in rows))

    def _read(self, offset: int, size: int) -> bytes:
        try:
            return self._unpack(os.pread(self._stored.fileno(), size, offset))
        except (zstandard.ZstdError, MemoryError):
            raise self._damaged() from None

    def _damaged(self) -> GenobeamError:
        storage.remove(self._path)
        return GenobeamError(f"{self._path} was damaged, and is removed. Run the command again.")

    def _read_table(self, path: str, contigs: Contigs) -> tuple[Array, Array, Match]:
        """The table comes back as columns, with the contigs numbered and ordered as the FASTA's."""
        end = self._stored.seek(0, io.SEEK_END) - 8
        offset = int.from_bytes(os.pread(self._stored.fileno(), 8, max(end, 0)), "little")
        if offset >= end:
            raise self._damaged()
        with np.load(io.BytesIO(self._read(offset, end - offset))) as saved:
            names, table, distinct = saved["names"].tolist(), saved["table"], saved["distinct"]
        furthest = np.zeros(len(names), np.int64)
        np.maximum.at(furthest, table[:, _CONTIG], table[:, _LAST_START])
        match, numbers = _match(path, dict(zip(names, furthest.tolist(), strict=True)), contigs)
        table[:, _CONTIG] = np.array([numbers.get(name, -1) for name in names])[table[:, _CONTIG]]
        return table[np.argsort(table[:, _CONTIG], kind="stable")].T.copy(), distinct, match


def _match(path: str, furthest: dict[str, int], contigs: Contigs) -> tuple[Match, dict[str, int]]:
    """With the FASTA's number for each name. Text states no lengths, but no row may start later."""
    found = {name: contigs.find(name) for name in furthest}
    lengths = {name: 0 if at is None else int(contigs.lengths[at]) for name, at in found.items()}
    match = match_lengths(path, lengths, contigs)
    numbers = {match.name(contig): contig for contig in np.flatnonzero(match.held).tolist()}
    for name, contig in numbers.items():
        if furthest[name] >= lengths[name]:
            match.conflicts[contig] = (
                f"it has a row at {name}:{furthest[name]}, past that contig's end"
            )
    if twice := [name for name, at in found.items() if at is not None and name not in numbers]:
        raise InputError(
            f"{path} spells a contig in two ways, of which {some(twice, 1)} is one. Use one name."
        )
    return match, numbers


def _write(file: InputFile, layout: Layout, draft: BinaryIO) -> None:
    names: dict[str, int] = {}
    tables, distinct = [], np.zeros(0, layout.dtype)
    for packed in _packed_chunks(file, layout):
        table, numbers = packed.table, [names.setdefault(n, len(names)) for n in packed.names]
        sizes = table[:, _ARRAYS] + table[:, _LINES]
        table[:, _CONTIG] = np.array(numbers, np.int64)[table[:, _CONTIG]]
        table[:, _OFFSET] = draft.tell() + np.cumsum(sizes) - sizes
        draft.write(packed.data)
        tables.append(table)
        if len(distinct) <= _MOST_DISTINCT:
            distinct = _distinct(np.concatenate([distinct, packed.distinct]))
    if not names:
        raise InputError(f"{file.path} has no rows. Download or make it again.")
    if len(distinct) > _MOST_DISTINCT:
        distinct = distinct[:0]
    saved, offset = io.BytesIO(), draft.tell()
    np.savez(saved, names=list(names), table=np.concatenate(tables), distinct=distinct)
    draft.write(_compressor().compress(saved.getvalue()) + offset.to_bytes(8, "little"))


def _packed_chunks(file: InputFile, layout: Layout) -> Iterator[_Packed]:
    """In order. A few are packed at once, while the next is read."""
    threads = min(_THREADS, os.cpu_count() or 1)
    waiting: deque[Future[_Packed]] = deque()
    with ThreadPoolExecutor(threads) as pool:
        for chunk in text_rows.chunks(file):
            waiting.append(pool.submit(_pack, file.path, chunk, layout))
            if len(waiting) > threads:
                yield waiting.popleft().result()
        while waiting:
            yield waiting.popleft().result()


def _pack(path: str, chunk: Chunk, layout: Layout) -> _Packed:
    line_edges = np.append(0, np.flatnonzero(np.frombuffer(chunk.text, np.uint8) == 10) + 1)
    parsed = text_rows.parse(path, chunk, len(line_edges) - 1, layout)
    order = np.argsort(parsed.contigs.astype(np.int64) << 32 | parsed.starts, kind="stable")
    contigs, starts, ends, values, lines = (column[order] for column in parsed[1:])
    text, line_edges = _take_lines(chunk.text, line_edges, lines)
    cuts = np.union1d(np.flatnonzero(np.diff(contigs)) + 1, np.arange(0, len(order), _BLOCK_ROWS))
    steps = np.diff(starts, prepend=0)
    steps[cuts] = starts[cuts]
    columns = steps.astype("<u4"), (ends - starts).astype("<u4"), values
    compress, table, pieces = _compressor().compress, [], []
    for low, high in pairwise([*cuts.tolist(), len(order)]):
        arrays = compress(b"".join([column[low:high].tobytes() for column in columns]))
        own_lines = compress(text[line_edges[low] : line_edges[high]])
        place = contigs[low], starts[low], starts[high - 1], ends[low:high].max()
        table.append((*place, 0, len(arrays), len(own_lines)))
        pieces += [arrays, own_lines]
    distinct = values[:0] if values.dtype.kind == "f" else _distinct(values)
    return _Packed(
        parsed.names, np.array(table, np.int64).reshape(-1, 7), b"".join(pieces), distinct
    )


def _take_lines(text: bytes, edges: Array, lines: Array) -> tuple[memoryview, Array]:
    """These lines end to end, and their edges there."""
    import pyarrow as pa

    if np.array_equal(lines, np.arange(len(lines))):
        return memoryview(text), edges
    buffers = [None, pa.py_buffer(edges), pa.py_buffer(text)]
    taken = pa.Array.from_buffers(pa.large_binary(), len(edges) - 1, buffers).take(lines)
    return memoryview(taken.buffers()[2]), np.append(0, np.cumsum(np.diff(edges)[lines]))


def _distinct(values: Array) -> Array:
    """Several times faster than np.unique, which hashes."""
    ordered = np.sort(values)
    return np.append(ordered[:1], ordered[1:][ordered[1:] != ordered[:-1]])


def _compressor() -> zstandard.ZstdCompressor:
    return zstandard.ZstdCompressor(level=-1, write_checksum=True)
