"""Finds the adapters, promoter and barcodes around a library's elements.

What every sequence shares would join them all as near-copies, so the search leaves it out.
"""

import re
from dataclasses import replace

import numpy as np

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
    # The sequences are lined up by their two ends, since they may differ in length.
    halves = (starts, starts + size // 2), (ends - (size - size // 2), ends)
    letters = [np.frombuffer(genome.letters(*half).upper(), np.uint8) for half in halves]
    bases = np.hstack([half.reshape(len(starts), -1) for half in letters])
    agrees = np.max([(bases == base).mean(axis=0) for base in b"ACGT"], axis=0) >= _AGREEMENT
    edges = [0, *(at for run in _CONSTANT.finditer(agrees.tobytes()) for at in run.span()), size]
    varying = [
        at for at in range(0, len(edges), 2) if edges[at + 1] - edges[at] >= SHORTEST_ELEMENT
    ]
    if not varying:  # they are all variants of one element
        return windows
    left, right = edges[varying[0]], size - edges[varying[-1] + 1]
    if left or right:
        notes.tell(
            f"The first {left} and the last {right} bases hold what nearly all sequences share, so "
            "near-copies are judged by the bases between them."
        )
    return replace(windows, flanks=(left, right))
