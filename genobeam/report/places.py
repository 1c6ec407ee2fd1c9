"""Where a dataset's windows, its left-out windows and its near-copies lie."""

from array import array
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice
from typing import NamedTuple, Self

import numpy as np

from genobeam import storage, tsv
from genobeam.arrays import Columns, Ints, numbered
from genobeam.dataset.manifest import Manifest
from genobeam.inputs.contigs import Contigs
from genobeam.intervals import Spans
from genobeam.windows import leakage
from genobeam.windows.homology.audit import HEADER


@dataclass(frozen=True)
class Places:
    manifest: Manifest
    contigs: Contigs
    """Where the manifest has no lengths, each ends with its last window."""
    contig: Ints
    start: Ints
    end: Ints

    @classmethod
    def of(cls, manifest: Manifest, parts: Iterable[Columns]) -> Self | None:
        """From the stored spans of all records, in order. None if they have no coordinates."""
        numbers, columns = {name: n for n, name in enumerate(manifest.contigs)}, []
        for rows in parts:
            if "chrom" not in rows:
                return None
            names, places = numbered(rows["chrom"])
            found = np.array([numbers.setdefault(name, len(numbers)) for name in names], np.int64)
            columns.append((found[places], rows["start"], rows["end"]))
        contig, start, end = map(np.concatenate, zip(*columns, strict=True))
        lengths = np.ones(len(numbers), np.int64)
        np.maximum.at(lengths, contig, end)
        lengths[: len(manifest.contigs)] = list(manifest.contigs.values())
        names = list(numbers)
        if not manifest.contigs:
            order = np.argsort(-lengths, kind="stable")
            names, lengths = [names[n] for n in order], lengths[order]
            contig = np.argsort(order)[contig]
        return cls(manifest, Contigs(tuple(names), lengths), contig, start, end)

    def labelled(self) -> dict[str, Spans]:
        """The labelled bases of each split, on the contigs' common axis."""
        cuts = np.cumsum(list(self.manifest.splits.values()))[:-1]
        starts, ends = (np.split(edges, cuts) for edges in self._targets())
        return dict(zip(self.manifest.splits, map(Spans.union, starts, ends), strict=True))

    def audit(self) -> list[leakage.Leak]:
        splits = self.manifest.splits
        split = np.repeat(np.arange(len(splits), dtype=np.int16), list(splits.values()))
        inputs = self.contigs.on_axis(self.contig, self.start, self.end)
        return leakage.count(list(splits), split, inputs, self._targets())

    def _targets(self) -> leakage.Intervals:
        crop = self.manifest.record_schema.crop
        return self.contigs.on_axis(self.contig, self.start + crop, self.end - crop)


class Dropped(NamedTuple):
    spans: dict[str, Spans]
    """By reason."""
    has_rows: bool
    """Whether any is a line of the user's file, and not a tile."""

    @classmethod
    def of(cls, rows: Columns, contigs: Contigs) -> "Dropped":
        """From the dropped rows of a kept plan. One on an unknown contig has no span."""
        numbers = {name: number for number, name in enumerate(contigs.names)}
        contig = np.array([numbers.get(name, -1) for name in rows["chrom"].tolist()], np.int64)
        spans = {}
        for reason in dict.fromkeys(rows["reason"][contig >= 0].tolist()):
            own = (rows["reason"] == reason) & (contig >= 0)
            on_axis = contigs.on_axis(contig[own], rows["start"][own], rows["end"][own])
            spans[reason] = Spans.union(*on_axis)
        return cls(spans, bool(rows["line"].any()))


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
