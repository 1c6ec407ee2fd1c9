"""Where a dataset's windows, its left-out windows and its near-copies lie."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, Self, TypeAlias

import numpy as np

from genobeam.arrays import Array, Columns, Ints, numbered
from genobeam.dataset.manifest import Manifest
from genobeam.inputs.contigs import Contigs
from genobeam.intervals import Intervals, Spans
from genobeam.windows import leakage

Copy: TypeAlias = dict[str, Any]
"""A pair of near-copies, by the names of the columns of homology.tsv."""

SIDES = ("", "other_")
"""What the columns of each window of a pair start with."""
_LISTED_PAIRS = 300
_PART = 1 << 16


@dataclass(frozen=True)
class Places:
    """The stored span of each record of a dataset, and what its plan tells besides."""

    manifest: Manifest
    contigs: Contigs
    """Where the manifest has no lengths, each ends with its last window."""
    contig: Array
    start: Ints
    end: Ints
    dropped: dict[str, Spans]
    """The tiles and rows that were left out, by reason."""
    has_dropped_rows: bool
    """Whether any of those is a line of the user's file, and not a tile."""
    copied: Spans
    """Every stretch that near-copies share."""
    longest_copies: list[Copy]

    @classmethod
    def of(
        cls, manifest: Manifest, parts: Iterable[Columns], dropped: Columns, pairs: Columns
    ) -> Self | None:
        """Takes a plan's rows, in parts, and its other tables. Returns None with no coordinates."""
        numbers, count = {name: n for n, name in enumerate(manifest.contigs)}, 0
        start, end = np.empty((2, sum(manifest.splits.values())), np.int64)
        contig: Array = np.empty(len(start), np.int32)
        for rows in parts:
            if "chrom" not in rows:
                return None
            names, places = numbered(manifest.contig_names(rows))
            found = np.array([numbers.setdefault(name, len(numbers)) for name in names], np.int64)
            own = slice(count, count := count + len(places))
            contig[own], start[own], end[own] = found[places], rows["start"], rows["end"]
        lengths = np.ones(len(numbers), np.int64)
        if len(numbers) > len(manifest.contigs):
            np.maximum.at(lengths, contig, end)
        lengths[: len(manifest.contigs)] = list(manifest.contigs.values())
        names = list(numbers)
        if not manifest.contigs:
            order = np.argsort(-lengths, kind="stable")
            names, lengths = [names[n] for n in order], lengths[order]
            contig = np.argsort(order)[contig]
        contigs = Contigs(tuple(names), lengths)
        drops = _dropped(dropped, contigs), bool(dropped["line"].any())
        copies = _copies(pairs, contigs) if pairs else (Spans.union(), [])
        return cls(manifest, contigs, contig, start, end, *drops, *copies)

    def labelled(self) -> dict[str, Spans]:
        """Returns the labelled bases of each split, on the contigs' common axis."""
        found, first = {}, 0
        for split, count in self.manifest.splits.items():
            edges = np.empty((2, count), np.int64)
            for at in range(0, count, _PART):  # whole columns would take several times the memory
                own = slice(first + at, first + min(at + _PART, count))
                edges[:, at : at + _PART] = self._targets(own)
            found[split], first = Spans.union(*edges), first + count
        return found

    def audit(self) -> list[leakage.Leak]:
        """Counts the windows that share bases across splits."""
        splits = self.manifest.splits
        split = np.repeat(np.arange(len(splits), dtype=np.int16), list(splits.values()))
        inputs = self.contigs.on_axis(self.contig, self.start, self.end)
        return leakage.count(list(splits), split, inputs, self._targets())

    def _targets(self, own: slice = slice(None)) -> Intervals:
        crop = self.manifest.record_schema.crop
        return self.contigs.on_axis(self.contig[own], self.start[own] + crop, self.end[own] - crop)


def _dropped(rows: Columns, contigs: Contigs) -> dict[str, Spans]:
    contig, spans = _numbers(rows["chrom"], contigs), {}
    for reason in dict.fromkeys(rows["reason"][contig >= 0].tolist()):
        own = (rows["reason"] == reason) & (contig >= 0)
        on_axis = contigs.on_axis(contig[own], rows["start"][own], rows["end"][own])
        spans[reason] = Spans.union(*on_axis)
    return spans


def _copies(pairs: Columns, contigs: Contigs) -> tuple[Spans, list[Copy]]:
    contig = np.stack([_numbers(pairs[side + "chrom"], contigs) for side in SIDES])
    starts = np.stack([pairs[side + "copy_start"] for side in SIDES])
    ends, known = starts + pairs["shared_length"], np.flatnonzero((contig >= 0).all(axis=0))
    stretches = contigs.on_axis(*(column[:, known].ravel() for column in (contig, starts, ends)))
    longest = copy_rows(pairs, known[:_LISTED_PAIRS].tolist())
    for copy in longest:
        copy["identity"] = round(copy["identity"], 3)  # as homology.tsv has it
    return Spans.union(*stretches), longest


def copy_rows(pairs: Columns, numbers: Iterable[int]) -> list[Copy]:
    """Returns some rows of a table of near-copies."""
    return [{name: column.item(at) for name, column in pairs.items()} for at in numbers]


def _numbers(names: Array, contigs: Contigs) -> Ints:
    """Returns the contig that has exactly each name, or -1."""
    numbers = {name: number for number, name in enumerate(contigs.names)}
    distinct, which = numbered(names)
    return np.array([numbers.get(name, -1) for name in distinct], np.int64)[which]
