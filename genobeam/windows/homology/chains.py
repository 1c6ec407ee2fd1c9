"""Lines shared seeds up into chains, and counts the differences along them.

A rare seed pairs each of its places with every other. A frequent one pairs each place only with
a typical piece of sequence that has it: one whose seeds have the most copies. In a family, that is
the copy which is nearest to them all.

A hit's diagonal is `b - a`, or `b + a` if the two places are on opposite strands, so the hits of
one copy have nearly the same diagonal.
"""

from collections.abc import Iterator
from dataclasses import dataclass, fields
from functools import cached_property
from itertools import pairwise
from typing import NamedTuple, Self

import numpy as np

from genobeam.arrays import Array, Bools, Ints, connected, run_starts
from genobeam.intervals import Spans, expand
from genobeam.windows.homology.seeds import UNKNOWN, Bases, Excerpt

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
        span, step = expand(0, counts)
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


_LANES = 1 << 14
_MOST_GAPS = 0.1
"""The errors taken back in a chain, for each base in its good tiles. Without a limit, scattered
microsatellites would pass for one copy with many gaps."""
_COMPLEMENT = bytes([3, 2, 1, 0]).ljust(256, bytes([UNKNOWN]))


@dataclass(frozen=True)
class Matches:
    """Stretches that are alike. Positions within one are matched in proportion."""

    a_start: Ints
    a_end: Ints
    b_start: Ints
    b_end: Ints
    reverse: Bools
    tiles: Ints
    errors: Array
    """The differences in each tile, match after match, in the order of `a`."""

    @classmethod
    def joined(cls, parts: list[Self]) -> Self:
        nothing = np.zeros(0, np.uint8)
        columns = ([getattr(part, field.name) for part in parts] for field in fields(cls))
        return cls(*(np.concatenate(column or [nothing]) for column in columns))


def compare(chains: Chains, bases: Bases, tile: int, reach: Ints, break_even: float) -> Matches:
    """Compares the two sides of each chain.

    Args:
        chains: At least one.
        bases: What they were found in.
        tile: How many bases are aligned at a time; at most 64.
        reach: How far past its outermost hits each chain is followed.
        break_even: A match ends where a larger share of the bases than this differs.
    """
    low, high = chains.extent(chains.a)
    ours, theirs = bases.contig_at(low), bases.contig_at(chains.b[chains.firsts])
    offsets, lengths = bases.contigs.offsets[ours], bases.contigs.lengths[ours]
    starts, ends = np.maximum(low - reach, offsets), np.minimum(high + reach, offsets + lengths)
    chain, step = expand(0, -((starts - ends) // tile))
    a = np.minimum(starts[chain] + step * tile, ends[chain] - tile)
    reverse = chains.reverse[chains.firsts][chain]

    # An insertion may lie on either side of a tile, so it is tried in line with both neighbours.
    bits, owner = bases.position_bits + 1, np.repeat(np.arange(len(chains)), chains.sizes)
    keys = (owner << bits) + chains.a
    after = np.searchsorted(keys, (chain << bits) + a + tile // 2)
    first, last = chains.firsts[chain], (chains.firsts + chains.sizes - 1)[chain]
    b, other_b = (
        chains.b[hit] + np.where(reverse, chains.a[hit] - a - tile, a - chains.a[hit])
        for hit in ((after - 1).clip(first, last), after.clip(first, last))
    )

    margin, heads = tile // 4, run_starts(chain)
    lowest = np.minimum.reduceat(np.minimum(b, other_b), heads) - margin
    highest = np.maximum.reduceat(np.maximum(b, other_b), heads) + tile + margin
    patterns = Excerpt(bases, ours, a[heads], ends + tile, tile)
    texts = Excerpt(bases, theirs, lowest, highest, tile + 2 * margin)

    def differences(which: Ints, places: Ints) -> Array:
        errors = np.zeros(len(which), np.uint8)
        for at in range(0, len(which), _LANES):
            part = which[at : at + _LANES]
            pattern = patterns.rows(chain[part], a[part])
            text = texts.rows(chain[part], places[part] - margin)
            opposite = text[reverse[part], ::-1].tobytes().translate(_COMPLEMENT)
            text[reverse[part]] = np.frombuffer(opposite, np.uint8).reshape(-1, text.shape[1])
            errors[at : at + _LANES] = _differences(pattern, text, margin)
        return errors

    errors = differences(np.arange(len(a)), b)
    doubtful = np.flatnonzero((errors > tile // 10) & (other_b != b))
    again = differences(doubtful, other_b)
    better = doubtful[again < errors[doubtful]]
    errors[doubtful], b[better] = np.minimum(again, errors[doubtful]), other_b[better]

    hit = (np.searchsorted(keys, (chain << bits) + a) - 1).clip(first, last)
    diagonals = chains.a[hit] + np.where(reverse, chains.b[hit], -chains.b[hit])
    errors -= _due_to_gaps(errors, diagonals, chain, tile)

    kept = np.flatnonzero(_in_good_stretch(round(100 * break_even * tile), errors, chain))
    firsts = run_starts(kept - np.arange(len(kept)), chain[kept])
    a, b = a[kept], b[kept]
    return Matches(
        a[firsts],
        np.maximum.reduceat(a, firsts) + tile,
        np.minimum.reduceat(b, firsts),
        np.maximum.reduceat(b, firsts) + tile,
        reverse[kept][firsts],
        np.diff(firsts, append=len(kept)),
        errors[kept],
    )


def _due_to_gaps(errors: Array, diagonals: Ints, chain: Ints, tile: int) -> Array:
    """The errors of each tile to take back, so that a gap counts once whatever its length.

    A gap lies in the last tiles before the diagonal changes. Bases that only `a` has are compared
    with unrelated ones, and about half of them differ.
    """
    due = np.zeros(len(errors), np.uint8)
    firsts = run_starts(chain, diagonals)
    gaps = np.flatnonzero(chain[firsts[1:]] == chain[firsts[:-1]])
    size = diagonals[firsts[gaps + 1]] - diagonals[firsts[gaps]]
    allowed = np.minimum(np.abs(size) - 1, tile // 4 + size.clip(0) * 6 // 10)
    counts = firsts[gaps + 1] - firsts[gaps]
    gap, tiles = expand(firsts[gaps], counts)
    excess = (errors[tiles].astype(np.int64) - tile // 16).clip(0)
    totals = np.cumsum(excess)
    later = totals[np.cumsum(counts) - 1][gap] - totals
    due[tiles] = (allowed[gap] - later).clip(0, excess)
    alike = np.bincount(chain, errors <= tile // 10) * tile * _MOST_GAPS
    share: Array = np.minimum(alike / np.bincount(chain, due).clip(1), 1)
    return np.asarray(due * share[chain], np.uint8)


def _in_good_stretch(allowance: int, errors: Array, chain: Ints) -> Bools:
    """The tiles where a running score, which never falls below 0, is positive from both ends."""
    scores = allowance - 100 * errors.astype(np.int64)
    is_good = np.ones(len(scores), bool)
    for way in (slice(None), slice(None, None, -1)):
        own, firsts = scores[way], run_starts(chain[way])
        steps = own.copy()
        steps[firsts[1:]] -= np.add.reduceat(np.abs(own), firsts)[:-1]  # forgets the chain before
        totals = np.cumsum(steps)
        is_good[way] &= totals > np.minimum.accumulate(totals - own)
    return is_good


def _differences(pattern: Array, text: Array, margin: int) -> Array:
    """For each row, the fewest edits that turn the pattern into some part of the text."""
    in_line = text[:, margin : margin + pattern.shape[1]]
    errors = ((pattern != in_line) | (pattern == UNKNOWN)).sum(axis=1, dtype=np.uint8)
    if len(unlike := np.flatnonzero(errors > 1)):
        errors[unlike] = edit_distances(pattern[unlike], text[unlike])
    return np.asarray(errors)


def edit_distances(pattern: Array, text: Array) -> Array:
    """Myers's bit-vector algorithm (1999), on all rows at once. Unknown bases match nothing."""
    count, length = pattern.shape
    word = np.min_scalar_type((1 << length) - 1)
    padded = np.full((count, 8 * word.itemsize), UNKNOWN, np.uint8)
    padded[:, :length] = pattern
    places = np.zeros((UNKNOWN + 1, count), word)
    for code in range(UNKNOWN):
        places[code] = np.packbits(padded == code, bitorder="little").view(word)
    up, down = ~np.zeros(count, word), np.zeros(count, word)
    score, best = np.full((2, count), length, word)
    lanes = np.arange(count)
    for column in np.ascontiguousarray(text.T):
        equal = places.take(column.astype(np.intp) * count + lanes)
        level = (((equal & up) + up) ^ up) | equal | down
        rises, falls = down | ~(level | up), up & level
        score += rises >> length - 1 & 1
        score -= falls >> length - 1 & 1
        np.minimum(best, score, out=best)
        rises += rises
        up, down = (falls + falls) | ~(level | rises), rises & level
    return np.asarray(best)
