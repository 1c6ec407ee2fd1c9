"""Decides whether a column holds the summits of peaks. A wrong guess would move every window."""

import statistics
from collections.abc import Sequence

from genobeam.inputs import numbers

Cells = Sequence[str]

_LEAST_DEPTH = 0.05
"""Summits lie well inside their peaks. Flags and counts, read as offsets, hug the start."""


def are_offsets(cells: Cells, starts: Cells, ends: Cells, is_declared: bool) -> bool:
    """Whether they count from each row's start, with -1 for none.

    Args:
        cells: The column's first rows.
        starts: Those rows' starts.
        ends: Their ends.
        is_declared: A header or the file's name says that these are summits.
    """
    rows = _whole_rows(cells, starts, ends)
    if 2 * len(rows) <= len(cells):
        return False
    depths = [summit / max(end - start, 1) for summit, start, end in rows if summit != -1]
    return is_declared or not depths or statistics.median(depths) >= _LEAST_DEPTH


def are_positions(cells: Cells, starts: Cells, ends: Cells) -> bool:
    """Whether they count along the contig: they lie in their rows, and offsets could not."""
    rows = _whole_rows(cells, starts, ends)
    return 2 * sum(start <= at <= end and at > end - start for at, start, end in rows) > len(cells)


def _whole_rows(*columns: Cells) -> list[tuple[int, ...]]:
    rows = []
    for row in zip(*columns, strict=True):
        try:
            rows.append(tuple(map(numbers.whole_number, row)))
        except ValueError:
            continue
    return rows
