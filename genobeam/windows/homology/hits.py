"""Pairs up the places that share a seed, at a cost that grows with the seeds and not their square.

A rare seed pairs each of its places with every other. A frequent one pairs each place only with
a typical piece of sequence that has it: one whose seeds have the most copies. In a family, that is
the copy which is nearest to them all.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple, Self

import numpy as np

from genobeam.core.arrays import Array, Bools, Ints
from genobeam.core.spans import Spans
from genobeam.windows.groups import expand, run_starts

_FEWEST_COPIES, _MOST_COPIES = 2, 64
"""A seed is rare up to some number of copies between these, as the budget allows."""
_TYPICAL = 0.9
_CHUNK = 1 << 18


class Pieces(NamedTuple):
    """Sorted intervals of about one size, which may touch."""

    starts: Ints
    ends: Ints

    @classmethod
    def of(cls, spans: Spans, size: int) -> Self:
        lengths = spans.ends - spans.starts
        counts = np.maximum((lengths + size // 2) // size, 1)
        span, step = expand(np.zeros(len(spans), np.int64), counts)
        first, length, count = spans.starts[span], lengths[span], counts[span]
        return cls(first + step * length // count, first + (step + 1) * length // count)


class Hits(NamedTuple):
    """Each joins a query's position `a` to a target's position `b`."""

    a: Array
    b: Array
    reverse: Bools

    def take(self, which: Array) -> Self:
        return type(self)(self.a[which], self.b[which], self.reverse[which])


@dataclass(frozen=True)
class SeedIndex:
    """The seeds that occur more than once, in a run for each k-mer."""

    positions: Array
    strands: Bools
    firsts: Ints
    """Of each run."""
    sorted_positions: Array
    places: Array
    """Each seed's place in `sorted_positions`."""
    weights: Array
    """A running total, along `sorted_positions`, of the logarithm of each seed's copies."""

    @classmethod
    def of(cls, seeds: Array, position_bits: int) -> Self:
        mask = (1 << position_bits) - 1
        parts = [(np.zeros(0, np.min_scalar_type(mask)), np.zeros(0, bool), np.zeros(0, np.int64))]
        for chunk, counts in _runs(seeds, position_bits):
            shared = chunk[np.repeat(counts > 1, counts)]
            positions = (shared >> 1 & mask).astype(parts[0][0].dtype)
            parts.append((positions, (shared & 1).astype(bool), counts[counts > 1]))
        positions, strands, counts = map(np.concatenate, zip(*parts, strict=True))
        del parts, seeds
        keys = positions.astype(np.uint64)  # sorting these is several times faster than argsort
        keys <<= 64 - position_bits
        keys |= np.arange(len(keys), dtype=np.uint32)
        keys.sort()
        keys &= (1 << 64 - position_bits) - 1
        order, places = keys.view(np.int64), np.empty(len(keys), np.uint32)
        places[order] = np.arange(len(order), dtype=np.uint32)
        weights = np.zeros(len(order) + 1, np.uint32)
        weights[1:] = np.repeat((2 * np.log2(counts)).astype(np.uint8), counts)[order]
        np.cumsum(weights, out=weights)
        return cls(
            positions, strands, np.cumsum(counts) - counts, positions[order], places, weights
        )

    def hits(
        self, queries: Pieces, targets: Pieces, focus: Spans | None, most_hits: int
    ) -> tuple[Hits, int]:
        """Returns the hits from queries to targets, and how many query seeds were frequent.

        Args:
            queries: If they are `targets` itself, a pair of places gives one hit and not two.
            targets: Where to look for the queries' seeds.
            focus: Only the k-mers that occur here are used.
            most_hits: The budget for rare seeds.
        """
        theirs = self._piece_of(targets)
        ours = theirs if queries is targets else self._piece_of(queries)
        asking, offered = self._count(ours >= 0), self._count(theirs >= 0)
        if focus is not None:
            asking *= self._count(self._piece_of(Pieces(focus.starts, focus.ends)) >= 0) > 0
        work = asking * offered // (2 if queries is targets else 1)
        totals = np.cumsum(np.bincount(offered.clip(0, _MOST_COPIES + 1), work, _MOST_COPIES + 2))
        copies = max(int(np.searchsorted(totals[:-1], most_hits, "right")) - 1, _FEWEST_COPIES)

        parts = [Hits(self.positions[:0], self.positions[:0], self.strands[:0])]
        for run, seed in self._members((work > 0) & (offered <= copies)):
            query, target = np.flatnonzero(ours[seed] >= 0), seed[theirs[seed] >= 0]
            counts = np.bincount(run[theirs[seed] >= 0])
            owner, at = expand((np.cumsum(counts) - counts)[run[query]], counts[run[query]])
            one, other = seed[query][owner], target[at]
            is_kept = one > other if queries is targets else one != other
            parts.append(self._between(one[is_kept], other[is_kept]))
        is_frequent = (work > 0) & (offered > copies)
        low, high = self._within(targets)
        weights = np.append((self.weights[high] - self.weights[low]).astype(np.int64), -1)
        for run, seed in self._members(is_frequent):
            parts.append(self._to_typical(run, seed, ours[seed], theirs[seed], weights))
        hits = Hits(*map(np.concatenate, zip(*parts, strict=True)))
        return hits, int(asking[is_frequent].sum())

    def _to_typical(
        self, run: Ints, seed: Ints, piece: Array, target: Array, weights: Ints
    ) -> Hits:
        """Pairs each query with the first target in its run that has nearly the highest weight.

        Taking the first keeps to one strain along a genome, so that chains are long. In a tandem
        repeat a piece has a seed many times, and these are paired off in order.
        """
        weight = weights[target]
        fit = np.flatnonzero(weight >= _TYPICAL * np.maximum.reduceat(weight, run_starts(run))[run])
        best = np.flatnonzero(target == target[fit[run_starts(run[fit])]][run])
        counts = np.bincount(run[best])
        firsts = run_starts(run, piece)
        nth = np.arange(len(run)) - np.repeat(firsts, np.diff(firsts, append=len(run)))
        first, count = best[np.cumsum(counts) - counts][run], counts[run]
        nth = np.minimum(nth, count - 1)
        is_opposite = self.strands[seed] != self.strands[seed[first]]
        other = seed[first + np.where(is_opposite, count - 1 - nth, nth)]
        is_kept = (piece >= 0) & (seed != other)
        return self._between(seed[is_kept], other[is_kept])

    def _between(self, one: Ints, other: Ints) -> Hits:
        reverse = self.strands[one] != self.strands[other]
        return Hits(self.positions[one], self.positions[other], reverse)

    def _members(self, is_chosen: Bools) -> Iterator[tuple[Ints, Ints]]:
        """The seeds of the chosen runs, in parts, each with its run's number in the part."""
        firsts = self.firsts[is_chosen]
        counts = np.diff(self.firsts, append=len(self.positions))[is_chosen]
        edges = run_starts((np.cumsum(counts) - counts) // _CHUNK).tolist()
        for low, high in pairwise([*edges, len(counts)]):
            yield expand(firsts[low:high], counts[low:high])

    def _count(self, is_counted: Bools) -> Ints:
        return np.add.reduceat(is_counted, self.firsts, dtype=np.int32).astype(np.int64)

    def _within(self, pieces: Pieces) -> tuple[Ints, Ints]:
        """The range of each piece in `sorted_positions`."""
        low, high = self.sorted_positions.searchsorted(np.array(pieces, self.positions.dtype))
        return low, high

    def _piece_of(self, pieces: Pieces) -> Array:
        """For each seed, its piece, or -1."""
        edges = np.column_stack(self._within(pieces)).ravel()
        numbers = np.full(len(edges) + 1, -1, np.int32)
        numbers[1::2] = np.arange(len(pieces.starts))
        return np.repeat(numbers, np.diff(edges, prepend=0, append=len(self.places)))[self.places]


def _runs(seeds: Array, position_bits: int) -> Iterator[tuple[Array, Ints]]:
    """Parts of a sketch, each with the lengths of its runs of one k-mer."""
    start, below_hash = 0, np.uint64((2 << position_bits) - 1)
    while start < len(seeds):
        last = seeds[min(start + _CHUNK, len(seeds)) - 1]
        end = int(np.searchsorted(seeds, last | below_hash, "right"))
        firsts = run_starts(seeds[start:end] >> position_bits + 1)
        yield seeds[start:end], np.diff(firsts, append=end - start)
        start = end
