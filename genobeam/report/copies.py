"""Where a dataset's near-copies lie, for the genome map and the diagram of arcs."""

from array import array
from contextlib import suppress
from itertools import islice
from typing import NamedTuple, Self

import numpy as np

from genobeam import storage
from genobeam.core import tsv
from genobeam.core.spans import Spans
from genobeam.inputs.contigs import Contigs
from genobeam.windows.homology.audit import HEADER

WIDTH, HEIGHT = 1000, 130
MOST_ARCS = 300
_NAMED_WIDTH = 7
"""The room that each letter of a contig's name needs."""


class End(NamedTuple):
    """One window of a pair, and where in its contig the shared stretch starts."""

    split: str
    chrom: str
    start: int
    end: int
    copy_start: int


class Copy(NamedTuple):
    one: End
    other: End
    strand: str
    shared: int
    identity: float


class Arc(NamedTuple):
    copy: Copy
    path: str
    ends: list[tuple[float, str]]
    """The place and the split of each."""


class Bar(NamedTuple):
    name: str
    """Empty where there is no room for it."""
    left: float
    width: float


class Copies(NamedTuple):
    contigs: Contigs
    spans: Spans
    """Every shared stretch."""
    longest: list[Copy]

    @classmethod
    def read(cls, path: str, contigs: Contigs) -> Self:
        """From a homology.tsv, which lists the longest first. A damaged row is passed over."""
        numbers = {tsv.cell(name): number for number, name in enumerate(contigs.names)}
        places, longest = array("q"), list[Copy]()
        with storage.open_read(path) as file:
            for line in islice(file, 1, None):
                with suppress(KeyError, ValueError, OverflowError):
                    cells = line.decode().rstrip("\r\n").split("\t")
                    stretches = _stretches(cells, numbers)
                    if len(longest) < MOST_ARCS:
                        longest.append(_parse(cells))
                    places.extend(stretches)
        spans = Spans.union(*contigs.on_axis(*np.array(places).reshape(-1, 3).T))
        return cls(contigs, spans, longest)

    def bars(self) -> list[Bar]:
        """The contigs that are wide enough to see."""
        lefts, widths = self.contigs.offsets * self._scale, self.contigs.lengths * self._scale
        bars = []
        for number in np.flatnonzero(widths >= 3).tolist():
            name, width = self.contigs.names[number], round(float(widths[number]) - 1, 1)
            name = name if len(name) * _NAMED_WIDTH <= width + _NAMED_WIDTH else ""
            bars.append(Bar(name, round(float(lefts[number]), 1), width))
        return bars

    def arcs(self) -> list[Arc]:
        offsets = dict(zip(map(tsv.cell, self.contigs.names), self.contigs.offsets, strict=True))
        arcs = []
        for copy in self.longest:
            ends = sorted(
                (round(float(offsets[end.chrom] + end.copy_start) * self._scale, 1), end.split)
                for end in (copy.one, copy.other)
            )
            (left, _), (right, _) = ends
            rise = 10 + (HEIGHT - 14) * ((right - left) / WIDTH) ** 0.5
            radius = max(right - left, 0.1) / 2
            path = f"M{left} {HEIGHT}A{radius:.2f} {rise:.0f} 0 0 1 {right} {HEIGHT}"
            arcs.append(Arc(copy, path, ends))
        return arcs

    @property
    def _scale(self) -> float:
        return WIDTH / int(self.contigs.offsets[-1] + self.contigs.lengths[-1])


def _stretches(cells: list[str], numbers: dict[str, int]) -> "array[int]":
    """The contig's number, the start and the end of each side."""
    if len(cells) != len(HEADER):
        raise ValueError
    one, other, shared = int(cells[4]), int(cells[9]), int(cells[11])
    row = numbers[cells[1]], one, one + shared, numbers[cells[6]], other, other + shared
    return array("q", row)


def _parse(cells: list[str]) -> Copy:
    return Copy(_end(*cells[:5]), _end(*cells[5:10]), cells[10], int(cells[11]), float(cells[12]))


def _end(split: str, chrom: str, start: str, end: str, copy_start: str) -> End:
    return End(split, chrom, int(start), int(end), int(copy_start))
