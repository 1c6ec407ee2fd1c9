"""Recognises and parses tracks that are text with a row for each interval.

Arrow parses a chunk of regular lines. A chunk with any other line is parsed one line at a time,
which can name a faulty one. Validation has NumPy's parser in place of Arrow's.
"""

import re
from collections.abc import Callable, Iterator
from functools import lru_cache
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from genobeam import limits, storage
from genobeam.arrays import Array, Ints
from genobeam.errors import InputError, quote
from genobeam.inputs import numbers
from genobeam.inputs.delimited import arrow_table, delimiter_of, split_alone
from genobeam.inputs.files import InputFile
from genobeam.inputs.text import LineBlock, TextFile

_CHUNK_BYTES = 16 << 20
_LARGEST_POSITION = 2**32 - 1
_LEAST_POSITION = -(2**20)
"""A shift or an extension may move a read's start before its contig's first base."""
_NO_ROW = re.compile(r"\s*(#|(track|browser)\b|[,;\s]*$)")
_NO_ROW_STARTS = np.isin(np.arange(256), list(b"#,;\t\n"))
_ROW = re.compile(rb'(?m)^([^#\s,;]+)(?:[ \t,;"]+\d+){2}')
_TRACK_LINE = re.compile(rb"(?m)^[ \t]*(track\b.*)")

PACKED = r"(\.(gz|bgz|bz2|xz|zst))?$"
_NAMES = {
    "bedgraph": rf"\.(bedgraph|bg|bdg){PACKED}",
    "tagalign": rf"\.tagalign{PACKED}",
    "fragments": rf"fragments\.tsv{PACKED}",
}
_PEAKS_NAME = r"\.(bed|(narrow|broad|gapped)peak)(\.\w{2,3})?$"
_BARCODE = re.compile(r"(.*[^A-Za-z])?[ACGTN]{8,}([^A-Za-z].*)?")
_TAG = re.compile(r"N \d+|[ACGTN]{20,} 1000")
_SAMPLED_LINES = 10_000
_FEWEST_NUMBERED = 10
_FEWEST_JUDGED = 50
_LONGEST_READ = 300
_DEEP = 8
"""Rows on one base. Peaks overlap where a caller lists each summit, but seldom as deeply."""
_VALUES = "a bedGraph"
"""Four columns, of which the last is numbers. Peaks may be named or scored so too."""
_COVERAGE, _READS = "coverage, since its rows abut", "reads, since its rows pile up"
_SITES = "counts or methylation, since its rows are single bases with strands and values"
_DOUBTFUL = {
    _SITES: "Save each strand's values as a bedGraph, or write peaks in a format column of the "
    "targets table.",
    _VALUES: "Name it .bedGraph, or write peaks in a format column of the targets table.",
    _COVERAGE: "Save one column of it as a bedGraph, or write peaks in a format column of the "
    "targets table.",
    _READS: "Write fragments, tagalign or peaks in a format column of the targets table.",
}


class TextLayout(NamedTuple):
    """What a format has after a row's contig, start and end."""

    called: str
    column: int
    """The one other column that is read, counted from 0."""
    dtype: str
    read_cell: Callable[[str], float]
    """Raises ValueError, saying why, for a cell that it cannot read. A missing cell is blank."""
    may_be_empty: bool = True
    """Whether a row may end where it starts."""


class TextChunk(NamedTuple):
    """Many lines of a track, and where each lies."""

    first_line: int
    text: bytes
    """Whole lines, each with its line end."""
    edges: Ints
    """Where each line starts, and where the last ends."""


class Parsed(NamedTuple):
    """The rows of a chunk, as arrays."""

    names: list[str]
    contigs: Array
    """For each row, a place in `names`."""
    starts: Ints
    ends: Ints
    values: Array
    lines: Ints
    """Each row's line in its chunk, from 0."""


def chunks(file: InputFile) -> Iterator[TextChunk]:
    """Yields the file from its first row on, without the title, comments and header before that."""
    text, others, has_begun = TextFile(file.path, file.encoding), 0, False
    for number, _, whole in _of_one_track(text):
        letters = np.frombuffer(whole, np.uint8)
        edges = np.append(0, np.flatnonzero(letters == ord("\n")) + 1)
        lines, skipped = len(edges) - 1, 0
        others += int(_NO_ROW_STARTS[letters[edges[:-1]]].sum())
        is_endless = others > max(limits.COMMENTS, 0.9 * (number + lines))
        while not (has_begun or is_endless) and skipped < lines:
            line = whole[edges[skipped] : edges[skipped + 1] - 1].decode()
            has_begun = not _NO_ROW.match(line) and any(
                map(numbers.looks_numeric, split_alone(line)[1:3])
            )
            skipped += not has_begun
            is_endless = number + skipped > limits.COMMENTS
        if is_endless:
            raise text.over_limit(f"{limits.COMMENTS:,} comments and other lines that are not rows")
        if skipped < lines:
            yield TextChunk(
                number + skipped, whole[edges[skipped] :], edges[skipped:] - edges[skipped]
            )


def check_one_track(file: InputFile) -> None:
    """Refuses a file in which a `track` line begins another track."""
    for _ in _of_one_track(TextFile(file.path, file.encoding)):
        pass


def _of_one_track(text: TextFile) -> Iterator[LineBlock]:
    """Yields whole lines. One track's contigs may have been joined, each with its `track` line."""
    title, has_rows, first_contigs = None, False, set[bytes]()
    for block in text.line_blocks(_CHUNK_BYTES):
        whole = block.text
        for found in _TRACK_LINE.finditer(whole) if b"track" in whole else ():
            own = found[1].strip(b" \t,;")
            if title is None and not (has_rows or _ROW.search(whole, 0, found.start())):
                title = own
            row = _ROW.search(whole, found.end(), found.end() + 1000)
            first_contig = row[1] if row else b""
            if own != title or first_contig in first_contigs:
                raise InputError(
                    f"{text.path} holds several tracks, which would be mixed into one: another "
                    f"begins at {quote(own.decode())}. Save each in a file of its own or, if they "
                    "are pieces of one track, delete the track lines."
                )
            first_contigs.add(first_contig)
        has_rows = has_rows or bool(_ROW.search(whole))
        yield block


def parse(path: str, chunk: TextChunk, layout: TextLayout) -> Parsed:
    """Parses a chunk's rows, and refuses a faulty one by its line."""
    try:
        return _parse_regular(chunk, layout)
    except ValueError:
        return _parse_each(path, chunk, layout)


def read_row(line: str, layout: TextLayout) -> tuple[str, int, int, str]:
    """Returns the contig, start, end and the layout's cell. Raises ValueError if faulty."""
    cells = split_alone(line)
    if len(cells) < 3:
        raise ValueError(f"{quote(line)} is not a contig, a start and an end")
    start, end = (int(c) if c.isdecimal() else numbers.whole_number(c) for c in cells[1:3])
    if not (_LEAST_POSITION <= start <= end and 0 <= end <= _LARGEST_POSITION + min(start, 0)):
        raise ValueError(f"no interval starts at {start:,} and ends at {end:,}")
    if 0 < start == end and not layout.may_be_empty:
        raise ValueError(
            f"the row starts and ends at {start:,}, so it covers no base. If the file counts "
            "from 1, subtract 1 from every start"
        )
    return cells[0], start, end, cells[layout.column] if layout.column < len(cells) else ""


def parse_plainly(lines: list[str], name: str, layout: TextLayout) -> tuple[Ints, Ints, Array]:
    """Returns the starts, ends and cells (numbers or words) of the rows on one contig."""
    is_number = np.dtype(layout.dtype).kind == "f"
    dtype = np.dtype("O,i8,i8,f8" if is_number else "O,i8,i8,O")
    delimiter = next((mark for mark in "\t;," if mark in lines[0]), None)
    try:
        rows = np.loadtxt(lines, dtype, None, delimiter, usecols=(0, 1, 2, layout.column), ndmin=1)
        words = [] if is_number else set(rows["f3"].tolist())
        if (rows["f0"] != name).any() or re.search('[ "]|[,;]\n', "\n".join([*words, ""])):
            raise ValueError("Not every line is a regular row.")
    except ValueError:
        read = layout.read_cell if is_number else str
        found = (read_row(line, layout) for line in lines)
        rows = np.array([(*row[:3], read(row[3])) for row in found if row[0] == name], dtype)
    return rows["f1"], rows["f2"], _typed(rows["f3"], layout) if is_number else rows["f3"]


def _parse_regular(chunk: TextChunk, layout: TextLayout) -> Parsed:
    """Parses a chunk with Arrow. Raises ValueError unless every line is a regular row."""
    text = chunk.text.rstrip(b"\n") + b"\n" if chunk.text.endswith(b"\n\n") else chunk.text
    line_count = len(chunk.edges) - 1 - (len(chunk.text) - len(text))  # less blank last lines
    is_number = np.dtype(layout.dtype).kind == "f"
    types = {0: "category", 1: "int64", 2: "uint32"}
    types[layout.column] = "float64" if is_number else "category"
    delimiter = delimiter_of(text[: text.index(b"\n")].decode())
    table = arrow_table(LineBlock(chunk.first_line, line_count, text), delimiter, types)
    if table is None:
        raise ValueError("Not every line is a regular row.")
    contigs, starts, ends, cells = (column.combine_chunks() for column in table.columns)
    starts, ends = (column.to_numpy().astype(np.int64) for column in (starts, ends))
    names = contigs.dictionary.to_pylist()
    is_odd = any(_NO_ROW.match(name) or split_alone(name) != [name] for name in names)
    sizes, least = ends - starts, 0 if layout.may_be_empty else 1
    fits = starts.min() >= _LEAST_POSITION and least <= sizes.min() <= sizes.max() <= 2**31
    if is_odd or not fits:
        raise ValueError("Not every line is a regular row.")
    if is_number:
        values = _typed(cells.to_numpy(), layout)
    else:
        distinct = [layout.read_cell(cell.strip()) for cell in cells.dictionary.to_pylist()]
        values = _typed(distinct, layout)[cells.indices.to_numpy()]
    return Parsed(names, contigs.indices.to_numpy(), starts, ends, values, np.arange(line_count))


def _parse_each(path: str, chunk: TextChunk, layout: TextLayout) -> Parsed:
    names: dict[str, int] = {}
    places, values = [], []
    for at, line in enumerate(chunk.text.decode().split("\n")):
        if _NO_ROW.match(line):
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


def _typed(values: Any, layout: TextLayout) -> Array:
    with np.errstate(over="ignore"):  # too large a number becomes an infinity
        return np.asarray(values, layout.dtype)


class _Sample(NamedTuple):
    """The ASCII of a file's first lines."""

    rows: list[list[str]]
    others: str
    """The lines that are not rows."""


def kind_of_text(path: str) -> str:
    """Returns `bedgraph`, `tagalign`, `fragments` or `peaks`; nothing for any other file."""
    for kind, pattern in _NAMES.items():
        if re.search(pattern, path.lower()):
            return kind
    by_rows, is_named_peaks = _by_rows(path), re.search(_PEAKS_NAME, path.lower())
    if by_rows in _NAMES:
        return by_rows
    if is_named_peaks:
        return "peaks"
    return "bedgraph" if by_rows == _VALUES else ""


def check_not_coverage(path: str) -> None:
    """Refuses a file that is named as peaks are, but whose values would be lost."""
    if (kind := _by_rows(path)) in _DOUBTFUL:
        raise InputError(
            f"{path} looks like {kind}, and as peaks it would give only 0 and 1. {_DOUBTFUL[kind]}"
        )


def check_plain_bedgraph(path: str) -> None:
    """Refuses a bedGraph that has more than one track's columns, or that seems to count from 1."""
    rows = _sample(path).rows
    for at, cells in enumerate(map(set, zip(*(row[4:] for row in rows), strict=False)), 5):
        if cells >= {"+", "-"} or any(map(_is_value, cells)):
            raise InputError(
                f"{path} has values or strands in column {at}, but a bedGraph has only four "
                "columns. Save each track in a file of its own or, to read column 4 alone, write "
                "bedgraph in a format column of the targets table."
            )
    starts, ends = _edges(rows)
    gaps = starts[1:] - ends[:-1]
    is_one_apart = (gaps == 1) & (ends - starts > 2)[1:]
    if starts.all() and gaps.all() and is_one_apart.sum() > max(1, len(gaps) / 2):
        at = int(is_one_apart.argmax())
        raise InputError(
            f"{path} seems to count from 1, since its rows are one base apart: one ends at "
            f"{ends[at]}, and the next starts at {starts[at + 1]}. Subtract 1 from every start "
            "or, if it counts from 0, write bedgraph in a format column of the targets table."
        )


def check_one_kind_of_read(path: str, kind: str) -> None:
    """Refuses rows that could be either single reads or whole fragments."""
    rows, others = _sample(path)
    if kind == "fragments":  # Cell Ranger gives a pair the strand of its first read
        is_clear = not strands_in(path) or "cellranger" in others
    else:  # aligners write whole pairs with an N, a MAPQ and a strand
        starts, ends = _edges(rows)
        is_usual = all(row[4:5] == ["1000"] for row in rows)
        is_named = re.search(_NAMES[kind], path.lower()) is not None
        is_clear = is_named or (is_usual and bool((ends - starts <= _LONGEST_READ).all()))
    if not is_clear:
        raise InputError(
            f"each row of {path} has a strand, and could be a read with one 5' end or a whole "
            "fragment with two. Write tagalign for reads, or fragments, in a format column of "
            "the targets table."
        )


def strands_in(path: str) -> set[str]:
    """Returns the strands in column 6 of the first rows."""
    return {row[5] for row in _sample(path).rows if len(row) > 5} & {"+", "-"}


def _sample(path: str) -> _Sample:
    return _first_lines(path, storage.stat(path))


@lru_cache(maxsize=4)
def _first_lines(path: str, version: storage.Stat | None) -> _Sample:
    try:
        _, lines = next(TextFile(path, "latin_1").lines(), (1, []))
    except InputError:  # it is not text, or its reader will say what is wrong
        lines = []
    rows, others = [], []
    for line in lines[:_SAMPLED_LINES]:
        if _is_interval(cells := split_alone(line)):
            rows.append(cells)
        else:
            others.append(line)
    return _Sample(rows, "\n".join(others))


def _by_rows(path: str) -> str:
    return _judged(path, storage.stat(path))


@lru_cache(maxsize=64)
def _judged(path: str, version: storage.Stat | None) -> str:
    """Returns what the first lines suggest that a file is, or nothing for peaks."""
    rows, others = _first_lines(path, version)
    if re.search(r"""(?im)^(track\s.*type=["']?bedgraph|#bedgraph)""", others):
        return "bedgraph"
    by_cells = _by_cells(rows) if rows and min(map(len, rows)) > 3 else ""
    return by_cells or _by_shape(rows)


def _edges(rows: list[list[str]]) -> tuple[Ints, Ints]:
    """Returns the starts and ends of the rows on the first contig."""
    own = [row for row in rows if row[0] == rows[0][0] and (row[1] + row[2]).isdecimal()]
    starts, ends = (np.array([int(row[at][:18]) for row in own], np.int64) for at in (1, 2))
    return starts, ends


def _by_cells(rows: list[list[str]]) -> str:
    widest, fourth = max(map(len, rows)), [row[3] for row in rows]
    if widest == 6 and all(_TAG.fullmatch(" ".join(row[3:5])) for row in rows):
        return "tagalign"
    if widest <= 6 and all(map(_BARCODE.fullmatch, fourth)) and not _are_motif_sites(rows):
        return "fragments"
    values = [cell for cell in fourth if cell.lower() not in numbers.BLANKS]
    if widest > 4 or not values or not all(map(_is_value, values)):
        return ""
    return "" if set(values) == {"1"} or _are_row_numbers(fourth) else _VALUES


def _by_shape(rows: list[list[str]]) -> str:
    """Tells reads, which lie deep on one another, and coverage, whose rows abut, from peaks."""
    starts, ends = _edges(rows)
    if len(starts) < _FEWEST_JUDGED:
        return ""
    columns = [set(cells) for cells in zip(*(row[3:] for row in rows), strict=False)]
    varies = [len(cells) > 1 and all(map(_is_value, cells)) for cells in columns]
    is_stranded = columns[2:3] == [{"+", "-"}]
    if is_stranded and (ends - starts == 1).all() and (varies[1] or any(varies[6:])):
        return _SITES
    if max(map(len, rows)) > 6:
        return ""
    depths = np.arange(1, len(starts) + 1) - np.sort(ends).searchsorted(np.sort(starts), "right")
    if np.median(depths) >= _DEEP:
        return _READS
    abut = np.mean(starts[1:] == ends[:-1]) > 0.5
    return _COVERAGE if abut and any(varies) and len(rows[0]) > 4 else ""


def _is_interval(cells: list[str]) -> bool:
    is_comment = bool(cells) and cells[0].startswith("#")
    return len(cells) > 2 and not is_comment and all(map(numbers.looks_numeric, cells[1:3]))


def _is_value(cell: str) -> bool:
    return numbers.looks_numeric(cell) or cell.lower().lstrip("+-") == "inf"


def _are_motif_sites(rows: list[list[str]]) -> bool:
    """Returns whether rows are named by their own bases, which resemble barcodes."""
    if not all(row[1].isdecimal() and row[2].isdecimal() for row in rows):
        return False
    return all(int(row[2]) - int(row[1]) == len(row[3]) for row in rows)


def _are_row_numbers(cells: list[str]) -> bool:
    """Returns whether cells count up by one, as the names of peaks often do."""
    if len(cells) < _FEWEST_NUMBERED or not all(cell.isdecimal() for cell in cells):
        return False
    return all(int(after) == int(before) + 1 for before, after in pairwise(cells))
