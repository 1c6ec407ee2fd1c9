"""Parses tracks that are text with a row for each interval, of which there may be a billion.

Arrow parses a chunk of regular lines. A chunk with any other line is parsed one line at a time,
which can name a faulty one. Validation parses one line at a time too.
"""

import re
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from genobeam.core import limits
from genobeam.core.arrays import Array, Ints
from genobeam.errors import InputError, quote
from genobeam.inputs import numbers
from genobeam.inputs.files import InputFile
from genobeam.inputs.text import TextFile

_CHUNK_BYTES = 16 << 20
_LARGEST_POSITION = 2**32 - 1
_NO_ROW = re.compile(r"\s*(#|(track|browser)\b|[,;\s]*$)")


class Layout(NamedTuple):
    """What a format has after a row's contig, start and end."""

    called: str
    column: int
    """The one other column that is read, counted from 0."""
    dtype: str
    read_cell: Callable[[str], float]
    """Raises ValueError, saying why, for a cell that it cannot read. A missing cell is blank."""


class Chunk(NamedTuple):
    first_line: int
    text: bytes
    """Whole lines, each with its line end."""


class Parsed(NamedTuple):
    names: list[str]
    contigs: Array
    """For each row, a place in `names`."""
    starts: Ints
    ends: Ints
    values: Array
    lines: Ints
    """Each row's line in its chunk, from 0."""


def cells_of(line: str) -> list[str]:
    delimiter = next((mark for mark in "\t;," if mark in line), None)
    return [cell.strip(' "\ufeff') for cell in line.rstrip("\t;, ").split(delimiter)]


def chunks(file: InputFile) -> Iterator[Chunk]:
    """The file from its first row on, without the title, comments and header before that."""
    text, number, has_begun = TextFile(file.path, file.encoding), 1, False
    for whole in _whole_lines(text):
        at = 0
        while not has_begun and at < len(whole):
            end = whole.index(b"\n", at) + 1
            line = whole[at : end - 1].decode()
            is_heading = not any(map(numbers.looks_numeric, cells_of(line)[1:3]))
            has_begun = not (is_heading or _NO_ROW.match(line))
            if not has_begun:
                at, number = end, number + 1
        if rows := whole[at:]:
            yield Chunk(number, rows)
            number += rows.count(b"\n")


def _whole_lines(text: TextFile) -> Iterator[bytes]:
    waiting: list[bytes] = []
    size = unended = 0
    for block in text.blocks():
        cut = block.rfind(b"\n") + 1
        unended = len(block) - cut if cut else unended + len(block)
        if unended > limits.LINE_BYTES:
            raise text.over_limit("1 MiB in a line")
        size += len(block)
        if cut and size >= _CHUNK_BYTES:
            yield b"".join([*waiting, block[:cut]])
            waiting, size, block = [], unended, block[cut:]
        waiting.append(block)
    if rest := b"".join(waiting).rstrip(b"\n\x1a"):
        yield rest + b"\n"


def parse(path: str, chunk: Chunk, line_count: int, layout: Layout) -> Parsed:
    try:
        return _parse_regular(chunk.text, line_count, layout)
    except (ValueError, KeyError):  # Arrow's errors are among these
        return _parse_each(path, chunk, layout)


def read_row(line: str, layout: Layout) -> tuple[str, int, int, str]:
    """The contig, start and end, and the layout's cell. Raises ValueError for a faulty row."""
    cells = cells_of(line)
    if len(cells) < 3:
        raise ValueError(f"{quote(line)} is not a contig, a start and an end")
    start, end = (int(c) if c.isdecimal() else numbers.whole_number(c) for c in cells[1:3])
    if not 0 <= start <= end <= _LARGEST_POSITION:
        raise ValueError(f"no interval starts at {start:,} and ends at {end:,}")
    return cells[0], start, end, cells[layout.column] if layout.column < len(cells) else ""


def _parse_regular(text: bytes, line_count: int, layout: Layout) -> Parsed:
    import pyarrow as pa
    from pyarrow import csv

    words, other = pa.dictionary(pa.int32(), pa.string()), f"f{layout.column}"
    is_number = np.dtype(layout.dtype).kind == "f"
    types = {"f0": words, "f1": pa.uint32(), "f2": pa.uint32()}
    types[other] = pa.float64() if is_number else words
    first = text[: text.index(b"\n")].decode()
    table = csv.read_csv(
        pa.py_buffer(text),
        csv.ReadOptions(autogenerate_column_names=True, use_threads=False, block_size=len(text)),
        csv.ParseOptions(delimiter=next((mark for mark in "\t;," if mark in first), " ")),
        csv.ConvertOptions(column_types=types, include_columns=list(types), null_values=[]),
    )
    contigs, starts, ends, cells = (table[name].combine_chunks() for name in types)
    starts, ends = (column.to_numpy().astype(np.int64) for column in (starts, ends))
    names = contigs.dictionary.to_pylist()
    is_odd = any(_NO_ROW.match(name) or cells_of(name) != [name] for name in names)
    if is_odd or len(table) != line_count or (ends < starts).any():
        raise ValueError("Not every line is a regular row.")
    if is_number:
        values = _typed(cells.to_numpy(), layout)
    else:
        distinct = [layout.read_cell(cell.strip()) for cell in cells.dictionary.to_pylist()]
        values = _typed(distinct, layout)[cells.indices.to_numpy()]
    return Parsed(names, contigs.indices.to_numpy(), starts, ends, values, np.arange(line_count))


def _parse_each(path: str, chunk: Chunk, layout: Layout) -> Parsed:
    names: dict[str, int] = {}
    places, values = [], []
    for at, line in enumerate(chunk.text.decode().split("\n")):
        if _NO_ROW.match(line.removeprefix("\ufeff")):
            continue
        try:
            name, start, end, cell = read_row(line, layout)
            values.append(layout.read_cell(cell))
        except ValueError as error:
            raise InputError(
                f"{path}, line {chunk.first_line + at}: {error}. Correct the row or, if the file "
                f"is not {layout.called}, name its format in a format column of the targets table."
            ) from None
        places.append((names.setdefault(name, len(names)), start, end, at))
    contigs, starts, ends, lines = np.array(places, np.int64).reshape(-1, 4).T
    return Parsed(list(names), contigs, starts, ends, _typed(values, layout), lines)


def _typed(values: Any, layout: Layout) -> Array:
    with np.errstate(over="ignore"):  # too large a number becomes an infinity
        return np.asarray(values, layout.dtype)
