"""Writes the rows of a text track in the form that `row_store` reads."""

import io
import os
from collections import deque
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import pairwise
from typing import BinaryIO, NamedTuple

import numpy as np
import zstandard

from genobeam.core.arrays import Array
from genobeam.errors import InputError
from genobeam.inputs.files import InputFile
from genobeam.tracks.formats import text_rows
from genobeam.tracks.formats.text_rows import Chunk, Layout

CONTIG, FIRST, LAST_START, REACH, OFFSET, ARRAYS, LINES = range(7)
"""The columns of the table of blocks. The last two are sizes in bytes."""
_BLOCK_ROWS = 2048
_THREADS = 4
_MOST_DISTINCT = 1 << 23


class _Packed(NamedTuple):
    """One chunk. Its table counts contigs in its own `names`, and has no offsets yet."""

    names: list[str]
    table: Array
    data: bytes
    distinct: Array


def write(file: InputFile, layout: Layout, draft: BinaryIO) -> None:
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
