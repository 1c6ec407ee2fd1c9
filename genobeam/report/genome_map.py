"""Lays the genome out in rows, and shades each column by what lies in it."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from genobeam.core.arrays import Array, Ints
from genobeam.core.spans import Spans
from genobeam.errors import some
from genobeam.inputs.contigs import Contigs

COLUMNS = 400
STEPS = 12
"""The height of a lane."""
_FULL_ROWS = 16
_MOST_OWN_ROWS = 40


class Row(NamedTuple):
    name: str
    contigs: str
    bases: int
    columns: int
    lanes: list[list[tuple[str, str]]]
    """For each lane, the names of its layers with their SVG paths, in the order of painting."""


def rows(contigs: Contigs, lanes: list[dict[str, Spans]]) -> list[Row]:
    """A row for each long contig, then the short ones end to end. All share one scale."""
    lengths = contigs.lengths
    width = max(int(lengths.max()), math.ceil(lengths.sum() / _FULL_ROWS))
    longest = np.argsort(-lengths, kind="stable")[:_MOST_OWN_ROWS]
    if len(lengths) > _MOST_OWN_ROWS:
        longest = longest[lengths[longest] * 8 >= width]
    short = np.setdiff1d(np.arange(len(lengths)), longest)
    groups = [*np.sort(longest)[:, None], *_wrapped(short, lengths, width)]
    return [_row(contigs, group, width, lanes) for group in groups]


def _wrapped(numbers: Ints, lengths: Ints, width: int) -> Iterator[Ints]:
    while len(numbers):
        fit = int(np.searchsorted(np.cumsum(lengths[numbers]), width, "right"))
        yield numbers[:fit]
        numbers = numbers[fit:]


def _row(contigs: Contigs, group: Ints, width: int, lanes: list[dict[str, Spans]]) -> Row:
    ends = np.cumsum(contigs.lengths[group])
    bases = int(ends[-1])
    columns = max(round(COLUMNS * bases / width), 1)
    edges = np.arange(columns + 1) * bases // columns
    cuts = np.union1d(edges, ends)
    # Each stretch between cuts lies in one column and one contig.
    member = np.searchsorted(ends, cuts[:-1], "right")
    starts = cuts[:-1] + (contigs.offsets[group] + contigs.lengths[group] - ends)[member]
    stops, column = starts + np.diff(cuts), np.searchsorted(edges, cuts[:-1], "right") - 1
    painted = []
    for lane in lanes:
        covered = {name: spans.covered(starts, stops) for name, spans in lane.items()}
        painted.append(
            _stacked({n: np.bincount(column, c, columns) for n, c in covered.items() if c.any()})
        )
    names = [contigs.names[number] for number in group]
    name = names[0] if len(names) == 1 else f"{len(names):,} contigs"
    return Row(name, some(names), bases, columns, painted)


def _stacked(covered: dict[str, Array]) -> list[tuple[str, str]]:
    """Layers share a column's height by their bases in it, so that sparse windows still show."""
    if not covered:
        return []
    below = np.cumsum(list(covered.values()), axis=0)
    heights = np.rint(STEPS * below / np.maximum(below[-1], 1)).astype(int)
    return [(name, _outline(top)) for name, top in zip(covered, heights, strict=True)][::-1]


def _outline(heights: Ints) -> str:
    changes = np.flatnonzero(np.diff(heights, prepend=0))
    steps = zip(changes.tolist(), heights[changes].tolist(), strict=True)
    return "M0 0" + "".join(f"H{x}V{y}" for x, y in steps) + f"H{len(heights)}V0Z"
