"""Tells the tracks that are text apart, by their names and their first rows."""

import re
from functools import lru_cache
from itertools import pairwise

import numpy as np

from genobeam import storage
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
_FEWEST_NUMBERED = 10
_FEWEST_JUDGED = 50
_DEEP = 8
"""Rows on one base. Peaks overlap where a caller lists each summit, but seldom as deeply."""
_VALUES = "a bedGraph"
"""Four columns, of which the last is numbers. Peaks may be named or scored so too."""
_COVERAGE, _READS = "coverage, since its rows abut", "reads, since its rows pile up"
_DOUBTFUL = {
    _VALUES: "Name it .bedGraph, or write peaks in a format column of the targets table.",
    _COVERAGE: "Save one column of it as a bedGraph, or write peaks in a format column of the "
    "targets table.",
    _READS: "Write fragments, tagalign or peaks in a format column of the targets table.",
}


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


def _by_rows(path: str) -> str:
    return _judged(path, storage.stat(path))


@lru_cache(maxsize=64)
def _judged(path: str, version: storage.Stat | None) -> str:
    """Judges by the ASCII of the first lines. Gives nothing for peaks."""
    try:
        _, lines = next(TextFile(path, "latin_1").lines(), (1, []))
    except InputError:  # it is not text, or its reader will say what is wrong
        return ""
    if any(re.match(r"""(?i)track\s.*type=["']?bedgraph|#bedgraph""", line) for line in lines):
        return "bedgraph"
    rows = [cells for cells in map(cells_of, lines) if _is_interval(cells)]
    return (_by_cells(rows) or _by_shape(rows)) if rows and min(map(len, rows)) > 3 else ""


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
    own = [row for row in rows if row[0] == rows[0][0] and (row[1] + row[2]).isdecimal()]
    if len(own) < _FEWEST_JUDGED or max(map(len, own)) > 6:
        return ""
    starts, ends = (np.array([int(row[at][:18]) for row in own]) for at in (1, 2))
    depths = np.arange(1, len(own) + 1) - np.sort(ends).searchsorted(np.sort(starts), "right")
    if np.median(depths) >= _DEEP:
        return _READS
    columns = [set(cells) for cells in zip(*(row[3:] for row in own), strict=False)]
    has_values = any(len(cells) > 1 and all(map(_is_value, cells)) for cells in columns)
    abut = np.mean(starts[1:] == ends[:-1]) > 0.5
    return _COVERAGE if abut and has_values and len(own[0]) > 4 else ""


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
