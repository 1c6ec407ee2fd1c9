"""Finds the column of summits. A wrong choice would move every window, so each is said aloud."""

import re
import statistics
from dataclasses import dataclass

from genobeam.errors import InputError
from genobeam.inputs.numbers import BLANKS, looks_numeric, whole_or_none
from genobeam.inputs.table import Chunk

_LEAST_DEPTH = 0.05
"""Summits lie well inside their peaks. Flags and counts, read as offsets, hug the start."""


@dataclass(frozen=True)
class Summits:
    column: int | None = None
    are_positions: bool = False
    """They count along the contig, as the start does, and not from the row's start."""

    def __str__(self) -> str:
        if self.column is None:
            return "the midpoint"
        counted = "along the contig" if self.are_positions else "from the row's start"
        return f"the summit in column {self.column + 1}, counted {counted}"


def in_column(first: Chunk, column: int, start: int, end: int, absolute: bool) -> Summits:
    """The summits in a column that a header or the user has named."""
    if all(cell.lower() in BLANKS for cell in first.column(column)):
        return Summits()
    return Summits(column, absolute or _are_positions(first, column, start, end))


def is_named_narrow_peak(path: str) -> bool:
    """Whether a file's name says that its tenth column holds summits."""
    return ".narrowpeak" in path.rpartition("/")[2].lower()


def in_tenth_column(path: str, first: Chunk, chrom: int, is_named: bool) -> Summits:
    """A narrowPeak's summits, if a table that begins as BED6 is one. Many have ten columns.

    Args:
        path: The file.
        first: Its first rows.
        chrom: The index of the contig's column.
        is_named: The header calls the tenth column `peak`.
    """
    start, end, signal, p, q, tenth = (chrom + n for n in (1, 2, 6, 7, 8, 9))
    scores = [cell for at in (signal, p, q) for cell in first.sample(at)]
    is_bed9 = first.sample(signal) == first.sample(start) or all(
        _are_positions(first, at, start, end) for at in (signal, p)
    )
    found = in_column(first, tenth, start, end, absolute=False)
    rows = whole_rows(first, tenth, start, end)
    depths = [summit / max(b - a, 1) for summit, a, b in rows if summit != -1]
    are_deep = not depths or statistics.median(depths) >= _LEAST_DEPTH
    if is_named or is_named_narrow_peak(path):
        return found

    are_scores = all(_mostly_numbers(first, at) for at in (signal, p, q)) or all(
        looks_numeric(cell) or cell == "." for cell in scores
    )
    are_whole = 2 * len(rows) > len(first.sample(tenth))
    if is_bed9 or not (are_scores and are_whole) or _count_blocks(first, tenth):
        return Summits()
    # A narrowPeak's summits lie deep in its rows, and its scores are placeholders or fractions.
    has_ten, are_counts = len(first.columns) == tenth + 1, all(map(str.isdecimal, scores))
    are_constant = all(len(set(first.sample(at))) == 1 for at in (signal, p, q))
    if are_deep and (not are_counts or (has_ten and are_constant)):
        return found
    if not are_deep and (are_counts or not has_ten):
        return Summits()
    raise InputError(
        f"{path}: it is not clear whether column {tenth + 1} holds a narrowPeak's summits. If it "
        f"does, give --columns summit={tenth + 1}, and if not, --columns summit=none."
    )


def _count_blocks(first: Chunk, column: int) -> bool:
    """Whether a column counts the items of the next two, as in BED12 and gappedPeak."""
    counts = first.sample(column)
    return all(
        [str(len(re.findall(r"\d+", cell))) for cell in first.sample(at)] == list(counts)
        for at in (column + 1, column + 2)
    )


def _mostly_numbers(first: Chunk, column: int) -> bool:
    cells = first.sample(column)
    return 2 * sum(map(looks_numeric, cells)) > len(cells)


def _are_positions(first: Chunk, column: int, start: int, end: int) -> bool:
    """Whether cells count along the contig: they lie in their rows, and offsets could not."""
    inside = [a <= at <= b and at > b - a for at, a, b in whole_rows(first, column, start, end)]
    return 2 * sum(inside) > len(first.sample(column))


def whole_rows(first: Chunk, *columns: int) -> list[tuple[int, ...]]:
    """Of the first rows, these columns' values, where all are whole numbers."""
    rows = zip(*(map(whole_or_none, first.sample(at)) for at in columns), strict=True)
    return [row for row in rows if None not in row]
