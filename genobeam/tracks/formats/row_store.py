"""Keeps the rows of a text track in the cache, in a form that any region can be read from.

The track needs no order and no index. It is read once, a chunk at a time, and each chunk is sorted
and stored in small blocks. A block holds its rows twice: as arrays for binning, and as the user's
own lines for validation. Each has a checksum. A table of the blocks ends the file.

Parquet does not serve. With row groups as small as these blocks, its footer takes 2 ms for each
million rows whenever it is opened. With larger ones, an unsorted track is read 6 to 19 times
more slowly.
"""

import io
import os
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from itertools import pairwise
from typing import BinaryIO, NamedTuple

import numpy as np
import zstandard

from genobeam import storage
from genobeam.arrays import Array
from genobeam.cores import on_all_cores
from genobeam.errors import InputError, quote, some
from genobeam.inputs.contigs import Contigs
from genobeam.inputs.files import InputFile
from genobeam.intervals import Spans
from genobeam.storage import cache
from genobeam.tracks.formats import text_rows
from genobeam.tracks.formats.base import Match, cached_header, match_lengths
from genobeam.tracks.formats.text_rows import TextChunk, TextLayout

CONTIG, FIRST, LAST_START, REACH, OFFSET, ARRAYS, LINES = range(7)
"""The columns of the table of blocks. The last two are sizes in bytes."""
_VERSION = 1
_BLOCK_ROWS = 2048
_THREADS = 4
_MOST_DISTINCT = 1 << 23

_BATCH_BLOCKS = 64
_KEPT_BLOCKS = 16
_OVERHANG = 1000
"""How far past a contig's end the pile-up of its extended reads may go."""


class StoredRows(NamedTuple):
    """A batch of a text track's rows, on one contig."""

    starts: Array
    ends: Array
    values: Array


class RowStore:
    """The rows of a text track, read by region from its entry in the cache."""

    def __init__(
        self, file: InputFile, layout: TextLayout, contigs: Contigs, stack: ExitStack
    ) -> None:
        self._layout, self._stored = layout, _Stored(file, layout, stack)
        what = "rows", layout.called, self._stored.written
        self._table, self.distinct, self.match = cached_header(
            file, contigs, what, lambda: self._read_table(file.path, contigs)
        )
        """`distinct` has the sorted values of a column that is not numbers, unless too many."""
        self._latest: dict[int, StoredRows] = {}

    def rows(self, contig: int, start: int, end: int) -> Iterator[StoredRows]:
        """Yields batches of the rows that touch a stretch or its ends, and some others."""
        return self._rows(self._table, contig, start, end)

    def _rows(self, table: Array, contig: int, start: int, end: int) -> Iterator[StoredRows]:
        low, high = table[CONTIG].searchsorted([contig, contig + 1])
        table = table[:, low:high]
        blocks = table[:, (table[FIRST] <= end) & (table[REACH] >= start)].T.tolist()
        for at in range(0, len(blocks), _BATCH_BLOCKS):
            parts = [self._arrays(block, start, end) for block in blocks[at : at + _BATCH_BLOCKS]]
            yield StoredRows(*map(np.concatenate, zip(*parts, strict=True)))

    def plain_rows(self, contig: int, start: int, end: int) -> Iterator[StoredRows]:
        """Yields the same rows, parsed again from their lines. Cells that are words stay words."""
        table, own_name = self._table, self.match.name(contig)
        table = table[:, slice(*table[CONTIG].searchsorted([contig, contig + 1]))]
        blocks = table[:, ~((table[FIRST] > end) | (table[REACH] < start))].T.tolist()
        for at in range(0, len(blocks), _BATCH_BLOCKS):
            parts = []
            for block in blocks[at : at + _BATCH_BLOCKS]:
                rows = self._parsed(block[OFFSET] + block[ARRAYS], block[LINES], own_name)
                near = ~((rows.starts > end) | (rows.ends < start))
                parts.append([column[near] for column in rows])
            yield StoredRows(*map(np.concatenate, zip(*parts, strict=True)))

    def _parsed(self, offset: int, size: int, own_name: str) -> StoredRows:
        """Parses a block's lines, and keeps the latest blocks for the next window."""
        if offset not in self._latest:
            if len(self._latest) >= _KEPT_BLOCKS:
                del self._latest[next(iter(self._latest))]
            lines = self._stored.read(offset, size).decode().split("\n")[:-1]
            self._latest[offset] = StoredRows(
                *text_rows.parse_plainly(lines, own_name, self._layout)
            )
        return self._latest[offset]

    def _arrays(self, block: list[int], start: int, end: int) -> StoredRows:
        data, dtype = self._stored.read(block[OFFSET], block[ARRAYS]), np.dtype(self._layout.dtype)
        count = len(data) // (8 + dtype.itemsize)
        steps, lengths = np.frombuffer(data, "<u4", 2 * count).reshape(2, count)
        starts = np.cumsum(steps, dtype=np.int64) + block[FIRST]
        rows = StoredRows(starts, starts + lengths, np.frombuffer(data, dtype, count, 8 * count))
        if start <= block[FIRST] and block[LAST_START] <= end:
            return rows
        near = (rows.starts <= end) & (rows.ends >= start)
        return StoredRows(*(column[near] for column in rows))

    def _read_table(self, path: str, contigs: Contigs) -> tuple[Array, Array, Match]:
        """Returns the table as columns in the FASTA's order, the distinct values and the match."""
        names, table, distinct = self._stored.contents()
        furthest = _furthest(names, table, LAST_START)
        match, numbers = _match(path, names, contigs)
        table[:, CONTIG] = np.array([numbers.get(name, -1) for name in names])[table[:, CONTIG]]
        table = table[np.argsort(table[:, CONTIG], kind="stable")].T.copy()
        conflicts = {
            contig: f"it has a row at {name}:{furthest[name]}, past that contig's end"
            for name, contig in numbers.items()
            if not self._fits(table, contig, furthest[name], int(contigs.lengths[contig]))
        }
        return table, distinct, replace(match, conflicts=conflicts, has_lengths=False)

    def _fits(self, table: Array, contig: int, last_start: int, length: int) -> bool:
        """Returns whether the rows that start past a contig's end only continue those inside."""
        if not length <= last_start < length + _OVERHANG:
            return last_start < length
        batches = self._rows(table, contig, length - 1, last_start)
        starts, ends, _ = map(np.concatenate, zip(*batches, strict=True))
        return bool((Spans.union(starts, ends).starts < length).all())


def _match(path: str, names: list[str], contigs: Contigs) -> tuple[Match, dict[str, int]]:
    """Matches contigs by name alone, and gives the FASTA's number for each name too."""
    found = {name: contigs.find(name) for name in names}
    lengths = {name: 0 if at is None else int(contigs.lengths[at]) for name, at in found.items()}
    match = match_lengths(path, lengths, contigs)
    numbers = {match.name(contig): contig for contig in np.flatnonzero(match.held).tolist()}
    if twice := [name for name, at in found.items() if at is not None and name not in numbers]:
        raise InputError(
            f"{path} spells a contig in two ways, of which {some(twice, 1)} is one. Use one name."
        )
    if unknown := [quote(name) for name, at in found.items() if at is None]:
        match.notes.tell(f"{path}: ignored the rows on {some(unknown, 3)}, which the FASTA lacks.")
    return match, numbers


def reaches(file: InputFile, layout: TextLayout) -> dict[str, int]:
    """Returns, for each contig, a length that holds all its rows."""
    with ExitStack() as stack:
        names, table, _ = _Stored(file, layout, stack).contents()
    return {name: end + 1 for name, end in _furthest(names, table, REACH).items()}


def _furthest(names: list[str], table: Array, column: int) -> dict[str, int]:
    furthest = np.zeros(len(names), np.int64)
    np.maximum.at(furthest, table[:, CONTIG], table[:, column])
    return dict(zip(names, furthest.tolist(), strict=True))


class _Stored:
    """The file in the cache, which is made if it is not there."""

    def __init__(self, file: InputFile, layout: TextLayout, stack: ExitStack) -> None:
        def make(folder: str) -> None:
            with open(storage.join(folder, "rows"), "wb") as draft:
                _write(file, layout, draft)

        folder = file.cached("prepared", (_VERSION, layout.called), make)
        self._path = storage.join(folder, "rows")
        self._file = stack.enter_context(storage.open_read(self._path))
        self.written = os.fstat(self._file.fileno()).st_mtime_ns
        """Tells this file from one that was made again, whose blocks may lie elsewhere."""
        self._unpack = zstandard.ZstdDecompressor().decompress

    def read(self, offset: int, size: int) -> bytes:
        try:
            return self._unpack(os.pread(self._file.fileno(), size, offset))
        except (zstandard.ZstdError, MemoryError):
            raise cache.damaged(self._path) from None

    def contents(self) -> tuple[list[str], Array, Array]:
        """Returns the contigs' names, the table of blocks, and the distinct values."""
        end = self._file.seek(0, io.SEEK_END) - 8
        offset = int.from_bytes(os.pread(self._file.fileno(), 8, max(end, 0)), "little")
        if offset >= end:
            raise cache.damaged(self._path)
        with np.load(io.BytesIO(self.read(offset, end - offset))) as saved:
            return saved["names"].tolist(), saved["table"], saved["distinct"]


class _Packed(NamedTuple):
    """One chunk. Its table counts contigs in its own `names`, and has no offsets yet."""

    names: list[str]
    table: Array
    data: bytes
    distinct: Array


def _write(file: InputFile, layout: TextLayout, draft: BinaryIO) -> None:
    """Reads a text track, and writes its blocks and their table."""
    names: dict[str, int] = {}
    tables, distinct = [], np.zeros(0, layout.dtype)
    for packed in _packed_chunks(file, layout):
        table, numbers = packed.table, [names.setdefault(n, len(names)) for n in packed.names]
        sizes = table[:, ARRAYS] + table[:, LINES]
        table[:, CONTIG] = np.array(numbers, np.int64)[table[:, CONTIG]]
        table[:, OFFSET] = draft.tell() + np.cumsum(sizes) - sizes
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


def _packed_chunks(file: InputFile, layout: TextLayout) -> Iterator[_Packed]:
    """Yields the packed chunks in order. A few are packed at once, while the next is read."""
    pack = partial(_pack, file.path, layout=layout)
    return on_all_cores(pack, text_rows.chunks(file), _THREADS, ahead=1)


def _pack(path: str, chunk: TextChunk, layout: TextLayout) -> _Packed:
    parsed = text_rows.parse(path, chunk, layout)
    order = np.argsort((parsed.contigs.astype(np.int64) << 33) + parsed.starts, kind="stable")
    contigs, starts, ends, values, lines = (column[order] for column in parsed[1:])
    text, line_edges = _take_lines(chunk.text, chunk.edges, lines)
    cuts = np.union1d(np.flatnonzero(np.diff(contigs)) + 1, np.arange(0, len(order), _BLOCK_ROWS))
    steps = np.diff(starts, prepend=0)
    steps[cuts] = 0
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
    """Returns these lines end to end, and their edges there."""
    import pyarrow as pa

    if np.array_equal(lines, np.arange(len(lines))):
        return memoryview(text), edges
    buffers = [None, pa.py_buffer(edges), pa.py_buffer(text)]
    taken = pa.Array.from_buffers(pa.large_binary(), len(edges) - 1, buffers).take(lines)
    return memoryview(taken.buffers()[2]), np.append(0, np.cumsum(np.diff(edges)[lines]))


def _distinct(values: Array) -> Array:
    """Returns the sorted distinct values, several times faster than np.unique, which hashes."""
    ordered = np.sort(values)
    return np.append(ordered[:1], ordered[1:][ordered[1:] != ordered[:-1]])


def _compressor() -> zstandard.ZstdCompressor:
    return zstandard.ZstdCompressor(level=-1, write_checksum=True)
