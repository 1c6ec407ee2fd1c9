"""Finds the adapters, promoter and barcodes around a library's elements.

What every sequence shares would join them all as near-copies, so the search leaves it out.
"""

import re
from dataclasses import replace
from itertools import chain

import numpy as np

from genobeam.arrays import Array
from genobeam.errors import Notes
from genobeam.inputs.genome import Genome
from genobeam.windows.windows import SHORTEST_ELEMENT, Windows

_SAMPLED, _FEWEST = 1000, 20
_LONGEST = 10_000
_AGREEMENT = 0.95
_CONSTANT = re.compile(rb"\x01{8,}")
"""A run of places at which nearly all sequences have the same base."""


def with_flanks(windows: Windows, genome: Genome, notes: Notes) -> Windows:
    """Returns a library's windows with their `flanks`, judged by a sample."""
    distinct = np.unique(windows.contig, return_index=True)[1]
    sample = windows.take(distinct[:: 1 + len(distinct) // _SAMPLED])
    starts, ends = sample.on_axis()
    size = min(int(np.quantile(ends - starts, 1 - _AGREEMENT)), _LONGEST)
    starts, ends = (each[ends - starts >= size] for each in (starts, ends))
    if len(starts) < _FEWEST or size < SHORTEST_ELEMENT:
        return windows
    heads, tails = (
        np.frombuffer(genome.letters(at, at + size).upper(), np.uint8).reshape(-1, size)
        for at in (starts, ends - size)
    )
    left, right = _flank(heads), _flank(tails[:, ::-1])
    if left is None or right is None:  # they are all variants of one element
        return windows
    if left or right:
        notes.tell(
            f"The first {left} and the last {right} bases hold what nearly all sequences share, so "
            "near-copies are judged by the bases between them."
        )
    return replace(windows, flanks=(left, right))


def _flank(bases: Array) -> int | None:
    """Returns where the first long stretch that varies starts, in rows that are lined up."""
    agrees = np.max([(bases == base).mean(axis=0) for base in b"ACGT"], axis=0) >= _AGREEMENT
    runs = (run.span() for run in _CONSTANT.finditer(agrees.tobytes()))
    edges = [0, *chain.from_iterable(runs), len(agrees)]
    between = zip(edges[::2], edges[1::2], strict=True)
    return next((start for start, end in between if end - start >= SHORTEST_ELEMENT), None)
