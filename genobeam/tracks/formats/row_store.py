"""Keeps the rows of a text track in the cache, in a form that any stretch can be read from.

The track needs no order and no index. It is read once, a chunk at a time, and each chunk is sorted
and stored in small blocks. A block holds its rows twice: as arrays for binning, and as the user's
own lines for validation. Each has a checksum. A table of the blocks ends the file.
"""

import io
import os
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import zstandard

from genobeam import storage
from genobeam.core.arrays import Array
from genobeam.core.spans import Spans
from genobeam.errors import GenobeamError, InputError, quote, some
from genobeam.inputs.contigs import Contigs
from genobeam.inputs.files import InputFile
from genobeam.tracks.formats import text_rows
from genobeam.tracks.formats.matching import Match, match_lengths
from genobeam.tracks.formats.memo import remembered
from genobeam.tracks.formats.prepared import prepared
from genobeam.tracks.formats.row_blocks import (
    ARRAYS,
    CONTIG,
    FIRST,
    LAST_START,
    LINES,
    OFFSET,
    REACH,
    write,
)
from genobeam.tracks.formats.text_rows import Layout

_BATCH_BLOCKS = 64
_KEPT_BLOCKS = 16
_OVERHANG = 1000
"""How far past a contig's end the pile-up of its extended reads may go."""


class Rows(NamedTuple):
    starts: Array
    ends: Array
    values: Array


class _Stored:
    """The file in the cache, which is made if it is not there."""

    def __init__(self, file: InputFile, layout: Layout, stack: ExitStack) -> None:
        self._path = prepared(
            file,
            "rows",
            lambda draft: write(file, layout, draft),
            layout.called,
            file.encoding,
            has_checksums=True,
        )
        self._file = stack.enter_context(storage.open_read(self._path))
        self._unpack = zstandard.ZstdDecompressor().decompress

    def read(self, offset: int, size: int) -> bytes:
        try:
            return self._unpack(os.pread(self._file.fileno(), size, offset))
        except (zstandard.ZstdError, MemoryError):
            raise self._damaged() from None

    def contents(self) -> tuple[list[str], Array, Array]:
        """The contigs' names, the table of blocks, and the distinct values."""
        end = self._file.seek(0, io.SEEK_END) - 8
        offset = int.from_bytes(os.pread(self._file.fileno(), 8, max(end, 0)), "little")
        if offset >= end:
            raise self._damaged()
        with np.load(io.BytesIO(self.read(offset, end - offset))) as saved:
            return saved["names"].tolist(), saved["table"], saved["distinct"]

    def _damaged(self) -> GenobeamError:
        storage.remove(self._path)
        return GenobeamError(f"{self._path} was damaged, and is removed. Run the command again.")


def reaches(file: InputFile, layout: Layout) -> dict[str, int]:
    """For each contig, a length that holds all its rows."""
    with ExitStack() as stack:
        names, table, _ = _Stored(file, layout, stack).contents()
    return {name: end + 1 for name, end in _furthest(names, table, REACH).items()}


def _furthest(names: list[str], table: Array, column: int) -> dict[str, int]:
    furthest = np.zeros(len(names), np.int64)
    np.maximum.at(furthest, table[:, CONTIG], table[:, column])
    return dict(zip(names, furthest.tolist(), strict=True))


class RowStore:
    def __init__(self, file: InputFile, layout: Layout, contigs: Contigs, stack: ExitStack) -> None:
        self._layout, self._stored = layout, _Stored(file, layout, stack)
        self._table, self.distinct, self.match = remembered(
            contigs, ("rows", file, layout.called), lambda: self._read_table(file.path, contigs)
        )
        """`distinct` has the sorted values of a column that is not numbers, unless too many."""
        self._latest: dict[int, Rows] = {}

    def rows(self, contig: int, start: int, end: int) -> Iterator[Rows]:
        """In batches, the rows that touch a stretch or its ends, and some others."""
        return self._rows(self._table, contig, start, end)

    def _rows(self, table: Array, contig: int, start: int, end: int) -> Iterator[Rows]:
        low, high = table[CONTIG].searchsorted([contig, contig + 1])
        table = table[:, low:high]
        blocks = table[:, (table[FIRST] <= end) & (table[REACH] >= start)].T.tolist()
        for at in range(0, len(blocks), _BATCH_BLOCKS):
            parts = [self._arrays(block, start, end) for block in blocks[at : at + _BATCH_BLOCKS]]
            yield Rows(*map(np.concatenate, zip(*parts, strict=True)))

    def plain_rows(self, contig: int, start: int, end: int) -> Iterator[Rows]:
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
            yield Rows(*map(np.concatenate, zip(*parts, strict=True)))

    def _parsed(self, offset: int, size: int, own_name: str) -> Rows:
        """Keeps the latest blocks, which the next window is likely to need."""
        if offset not in self._latest:
            if len(self._latest) >= _KEPT_BLOCKS:
                del self._latest[next(iter(self._latest))]
            lines = self._stored.read(offset, size).decode().split("\n")[:-1]
            self._latest[offset] = Rows(*text_rows.parse_plainly(lines, own_name, self._layout))
        return self._latest[offset]

    def _arrays(self, block: list[int], start: int, end: int) -> Rows:
        data, dtype = self._stored.read(block[OFFSET], block[ARRAYS]), np.dtype(self._layout.dtype)
        count = len(data) // (8 + dtype.itemsize)
        steps, lengths = np.frombuffer(data, "<u4", 2 * count).reshape(2, count)
        starts = np.cumsum(steps, dtype=np.int64) + block[FIRST]
        rows = Rows(starts, starts + lengths, np.frombuffer(data, dtype, count, 8 * count))
        if start <= block[FIRST] and block[LAST_START] <= end:
            return rows
        near = (rows.starts <= end) & (rows.ends >= start)
        return Rows(*(column[near] for column in rows))

    def _read_table(self, path: str, contigs: Contigs) -> tuple[Array, Array, Match]:
        """The table comes back as columns, with the contigs numbered and ordered as the FASTA's."""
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
        """Whether any rows that start past a contig's end only carry on from those inside it."""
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
