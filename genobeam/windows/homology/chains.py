"""Lines hits up into chains.

A hit's diagonal is `b - a`, or `b + a` if the two places are on opposite strands, so the hits of
one copy have nearly the same diagonal.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np

from genobeam.core.arrays import Array, Bools, Ints
from genobeam.windows.groups import connected, expand, run_starts
from genobeam.windows.homology.bases import Bases
from genobeam.windows.homology.hits import Hits

_CHUNK = 1 << 18


@dataclass(frozen=True)
class Chains:
    """Hits, chain after chain, and in order of `a` within each. A chain joins two contigs."""

    a: Ints
    b: Ints
    reverse: Bools
    firsts: Ints

    def __len__(self) -> int:
        return len(self.firsts)

    @cached_property
    def sizes(self) -> Ints:
        return np.diff(self.firsts, append=len(self.a))

    def extent(self, side: Ints) -> tuple[Ints, Ints]:
        """The lowest and highest of each chain's `a` or `b`."""
        return np.minimum.reduceat(side, self.firsts), np.maximum.reduceat(side, self.firsts)

    def take(self, which: Array) -> Self:
        sizes = self.sizes[which]
        _, hits = expand(self.firsts[which], sizes)
        return type(self)(self.a[hits], self.b[hits], self.reverse[hits], np.cumsum(sizes) - sizes)


def line_up(hits: Hits, bases: Bases, drift: int, gap: int, singles: bool) -> Chains:
    """Chains hits that are within `gap` of each other, and about `drift` in their diagonals.

    A hit that is near no other is a chain only with `singles`.
    """
    bits = bases.position_bits + 1
    band_bits = max(drift.bit_length() - 1, 2 * bits + 1 - 62)  # so that a key fits in 64 bits
    a = hits.a.astype(np.int64)
    keys = np.where(hits.reverse, (1 << bits) + a, (1 << bits - 1) - a)
    keys += hits.b
    keys >>= band_bits
    keys <<= bits
    keys += hits.a
    order = np.argsort(keys)
    keys.sort()
    linked, root = _linked(keys, 1 << bits, min(gap, (1 << bits - 1) - 1))
    if singles:
        roots = np.arange(len(keys))
        roots[linked] = linked[root]
        root = roots
    else:
        order = order[linked]
    a, b = a[order], hits.b[order].astype(np.int64)
    by_chain = np.lexsort((b, root << bits | a))
    a, b, reverse = a[by_chain], b[by_chain], hits.reverse[order[by_chain]]
    firsts = run_starts(root[by_chain], bases.contig_at(a), bases.contig_at(b))
    return Chains(a, b, reverse, firsts)


def _linked(keys: Ints, band: int, gap: int) -> tuple[Ints, Ints]:
    """The hits that are near another, in their band of diagonals or the next, and their sets."""
    ones, others = [np.zeros(0, np.int64)], [np.zeros(0, np.int64)]
    for first in range(0, len(keys), _CHUNK):
        own = np.arange(first, min(first + _CHUNK, len(keys)))
        above = np.searchsorted(keys, keys[own] + band)
        for near, step in ((own + 1, 0), (above - 1, band), (above, band)):
            near = np.minimum(near, len(keys) - 1)
            is_near = (np.abs(keys[near] - keys[own] - step) <= gap) & (near != own)
            ones.append(own[is_near])
            others.append(near[is_near])
    one, other, is_linked = np.concatenate(ones), np.concatenate(others), np.zeros(len(keys), bool)
    is_linked[one] = is_linked[other] = True
    number, linked = np.cumsum(is_linked) - 1, np.flatnonzero(is_linked)
    return linked, connected(len(linked), number[one], number[other])
