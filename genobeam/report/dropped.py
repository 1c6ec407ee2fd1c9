"""Where the windows that were left out would have lain."""

from typing import NamedTuple

import numpy as np

from genobeam.core.arrays import Columns
from genobeam.core.spans import Spans
from genobeam.inputs.contigs import Contigs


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
