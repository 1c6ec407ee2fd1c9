"""Where a dataset's windows lie."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Self

import numpy as np

from genobeam.core.arrays import Columns, Ints, numbered
from genobeam.core.spans import Spans
from genobeam.dataset.manifest import Manifest
from genobeam.inputs.contigs import Contigs
from genobeam.windows import leakage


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
