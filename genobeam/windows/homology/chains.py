"""Pairs up the places that share a seed, and lines those hits up into chains.

A hit joins a position `a` to a later one, `b`. Its diagonal is `b - a`, or `b + a` if the two are
on opposite strands, so the hits of one copy have nearly the same diagonal.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple, Self

import numpy as np

from genobeam.core.arrays import Array, Bools, Ints
from genobeam.windows.groups import connected, expand, run_starts
from genobeam.windows.homology.bases import Bases

MOST_COPIES = 64
"""A seed that occurs more often is part of a repeat, and gives no hits."""
_FEWEST_COPIES = 3
_CHUNK = 1 << 18


class Hits(NamedTuple):
    a: Array
    b: Array
    reverse: Bools
    repeats: Array
    """The positions of the seeds of repeats, in order."""
    copies: int
    """Seeds that occur more often than this gave no hits."""
    skipped: float
    """The share of the seeds that do."""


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


def find_hits(seeds: Array, position_bits: int, most_hits: int) -> Hits:
    """Where there would be more than `most_hits`, the most frequent seeds are passed over."""
    sizes = np.arange(MOST_COPIES + 2)
    kinds = np.zeros(len(sizes), np.int64)
    for _, _, counts in _runs(seeds, position_bits):
        kinds += np.bincount(np.minimum(counts, MOST_COPIES + 1), minlength=len(sizes))
    totals = np.cumsum(kinds * (sizes * (sizes - 1) // 2))[:-1]
    copies = max(int(np.searchsorted(totals, most_hits, "right")) - 1, _FEWEST_COPIES)

    mask, dtype = (1 << position_bits) - 1, np.min_scalar_type((1 << position_bits) - 1)
    a, b = np.empty((2, totals[copies]), dtype)
    reverse = np.empty(len(a), bool)
    repeats = np.empty(len(seeds) - (kinds * sizes)[:-1].sum(), dtype)
    hits_so_far = repeats_so_far = 0
    for chunk, firsts, counts in _runs(seeds, position_bits):
        found = chunk[np.repeat(counts > MOST_COPIES, counts)]
        repeats[repeats_so_far:][: len(found)] = found >> 1 & mask
        repeats_so_far += len(found)
        is_shared = (counts > 1) & (counts <= copies)
        run, members = expand(firsts[is_shared], counts[is_shared])
        owner, later = expand(members + 1, (firsts + counts)[is_shared][run] - members - 1)
        one, other = chunk[members[owner]], chunk[later]
        part = slice(hits_so_far, hits_so_far := hits_so_far + len(one))
        a[part], b[part], reverse[part] = one >> 1 & mask, other >> 1 & mask, (one ^ other) & 1
    repeats.sort()
    used = int((kinds * sizes)[: copies + 1].sum())
    return Hits(a, b, reverse, repeats, copies, (len(seeds) - used) / max(len(seeds), 1))


def line_up(hits: Hits, bases: Bases, drift: int, gap: int, shortest: int) -> Chains:
    """Chains hits that are within `gap` of each other, and about `drift` in their diagonals.

    A chain whose hits span less than `shortest` is left out.
    """
    bits = bases.position_bits + 1
    band_bits = max(drift.bit_length() - 1, 2 * bits + 1 - 62)  # so that a key fits in 64 bits
    keys = np.where(hits.reverse, hits.a.astype(np.int64) + (1 << bits), -hits.a.astype(np.int64))
    keys += hits.b
    keys >>= band_bits
    keys <<= bits
    keys += hits.a
    order = np.argsort(keys)
    keys.sort()
    linked, root = _linked(keys, 1 << bits, min(gap, (1 << bits - 1) - 1))
    if shortest <= 0:  # a hit that is linked to none is then a chain too
        roots = np.arange(len(keys))
        roots[linked] = linked[root]
        root = roots
    else:
        order = order[linked]
    a, b = hits.a[order].astype(np.int64), hits.b[order].astype(np.int64)
    by_chain = np.lexsort((b, root << bits | a))
    a, b, reverse = a[by_chain], b[by_chain], hits.reverse[order[by_chain]]
    firsts = run_starts(root[by_chain], bases.contig_at(a), bases.contig_at(b))
    chains = Chains(a, b, reverse, firsts)
    low, high = chains.extent(a)
    return chains.take(high - low >= shortest)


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


def _runs(seeds: Array, position_bits: int) -> Iterator[tuple[Array, Ints, Ints]]:
    """Parts of a sketch, each with the starts and lengths of its runs of one k-mer."""
    start, below_hash = 0, np.uint64((2 << position_bits) - 1)
    while start < len(seeds):
        last = seeds[min(start + _CHUNK, len(seeds)) - 1]
        end = int(np.searchsorted(seeds, last | below_hash, "right"))
        firsts = run_starts(seeds[start:end] >> position_bits + 1)
        yield seeds[start:end], firsts, np.diff(firsts, append=end - start)
        start = end
