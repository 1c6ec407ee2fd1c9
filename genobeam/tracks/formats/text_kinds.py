"""Tells the tracks that are text apart, by their names and their first rows."""

import re
from functools import lru_cache
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from genobeam import storage
from genobeam.core.arrays import Ints
from genobeam.errors import InputError
from genobeam.inputs import numbers
from genobeam.inputs.text import TextFile
from genobeam.tracks.formats.text_rows import cells_of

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


class _Sample(NamedTuple):
    """The ASCII of a file's first lines."""

    rows: list[list[str]]
    others: str
    """The lines that are not rows."""


def kind_of_text(path: str) -> str:
    """`bedgraph`, `tagalign`, `fragments` or `peaks`. Nothing for any other file."""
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
        if _is_interval(cells := cells_of(line)):
            rows.append(cells)
        else:
            others.append(line)
    return _Sample(rows, "\n".join(others))


def _by_rows(path: str) -> str:
    return _judged(path, storage.stat(path))


@lru_cache(maxsize=64)
def _judged(path: str, version: storage.Stat | None) -> str:
    """Judges by the first lines. Gives nothing for peaks."""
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
    """Reads lie deep on one another, and coverage has rows that abut and differ in a number."""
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
    """A motif's sites are often named by their bases, which a cell's barcode resembles."""
    if not all(row[1].isdecimal() and row[2].isdecimal() for row in rows):
        return False
    return all(int(row[2]) - int(row[1]) == len(row[3]) for row in rows)


def _are_row_numbers(cells: list[str]) -> bool:
    """Peaks are often named 1, 2, 3 and so on."""
    if len(cells) < _FEWEST_NUMBERED or not all(cell.isdecimal() for cell in cells):
        return False
    return all(int(after) == int(before) + 1 for before, after in pairwise(cells))
