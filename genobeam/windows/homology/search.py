"""Finds the stretches of some windows that are like stretches of others."""

import copy
import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from typing import NamedTuple, Self, TypeVar

import numpy as np

from genobeam.arrays import Array, Bools, Ints, run_starts
from genobeam.cores import on_all_cores
from genobeam.inputs.genome import Genome
from genobeam.intervals import Intervals, Spans, select
from genobeam.windows.homology.align import align
from genobeam.windows.homology.chains import Chaining, line_up
from genobeam.windows.homology.seeds import Seeding, Sketch

R = TypeVar("R")

DEFAULT_LENGTH = 10_000
DEFAULT_IDENTITY = 0.9
LOWEST_IDENTITY = 0.8
SHORTEST = 32
"""No shorter stretch is a near-copy, unless it is a whole window."""
PIECE = 500
"""The shortest stretch that counts towards what a window shares in sum."""

_HITS_WANTED, _HITS_NEEDED = 16, 3.5
"""How many hits a copy at the thresholds should give on average, and with how few most are seen."""
_WIDEST_SPACING = 128
_CHEAP_SEEDS = 1 << 24
_SCALE = 8
"""Windows whose needed lengths differ by this factor are searched with seeds of their own."""
_CHEAP_BASES, _LEAST_DEPTH, _MOST_DEPTH = 1 << 27, 2, 8
_PIECE_REACH = 1000
_CELL_BITS = 18
_BATCH_BASES, _HELD_BASES = 1 << 23, 1 << 27
# A copy that just meets the thresholds is measured a little above or below them.
_IDENTITY_SLACK, _LENGTH_SLACK, _MOST_SLACK = 0.005, 0.02, 0.08
_EDGE_ERRORS = 0.15
"""The share of one tile that may differ because the end tiles overhang the copy."""


@dataclass(frozen=True)
class Thresholds:
    """How long and how alike a shared stretch has to be, to make two windows near-copies."""

    length: int | None = None
    identity: float = DEFAULT_IDENTITY

    def needed(self, window_lengths: Ints) -> Ints:
        """Returns how many bases a window of each length must share."""
        if self.length is not None:
            return np.full(len(window_lengths), self.length)
        half = (window_lengths // 2).clip(SHORTEST, DEFAULT_LENGTH)
        return np.asarray(np.minimum(half, window_lengths))

    def common_length(self, window_lengths: Ints) -> int | None:
        """Returns the bases that nearly all of these windows must share, if they agree."""
        needed = self.needed(window_lengths)
        return int(needed.max()) if np.mean(needed == needed.max()) > 0.8 else None


def measured(needed: Ints, identity: float) -> tuple[Ints, Array]:
    """Returns how short a copy at the thresholds may be measured, and how unlike."""
    tile = _tile(needed) / needed.clip(1)
    shorter = (needed * tile.clip(_LENGTH_SLACK, _MOST_SLACK)).astype(np.int64)
    return needed - shorter, 1 - identity + _IDENTITY_SLACK + _EDGE_ERRORS * tile.clip(0, 0.1)


def _tile(length: Ints | int) -> Ints:
    return np.asarray(np.clip(length // 10, 8, 64))


class Matches(NamedTuple):
    """Stretches that are alike. Positions within one are matched in proportion."""

    a_start: Ints
    a_end: Ints
    b_start: Ints
    b_end: Ints
    whole: Ints
    """The length of the copy that this is a part of. It is negative on opposite strands."""
    bases: Ints
    errors: Ints

    @classmethod
    def joined(cls, parts: Iterable[Iterable[Ints]]) -> Self:
        """Returns the matches of all the parts."""
        nothing = np.zeros((len(cls._fields), 0), np.int64)
        return cls(*map(np.concatenate, zip(nothing, *parts, strict=True)))

    def may_touch(self, spans: Intervals) -> Bools:
        """Returns which intervals lie near a match. It is quick, since it sorts nothing."""
        end = max(edges.max(initial=0) for edges in (self.a_end, self.b_end, spans[1]))
        shift = max(int(end).bit_length() - _CELL_BITS, 0)
        begun, ended = (
            np.bincount((np.append(*edges) >> shift) + late, minlength=(end >> shift) + 2).cumsum()
            for late, edges in enumerate((self[0:4:2], self[1:4:2]))
        )
        return np.asarray(begun[spans[1] >> shift] > ended[spans[0] >> shift])

    def copies_of(self, bases: Spans) -> Spans:
        """Returns what is matched with any of these bases."""
        found = []
        for starts, ends, other_starts, other_ends in (self[:4], self[2:4] + self[:2]):
            match, span = bases.overlap_pairs(starts, ends)
            edges = np.array([bases.starts[span], bases.ends[span]])
            shares = ((edges - starts[match]) / np.maximum(ends - starts, 1)[match]).clip(0, 1)
            shares = np.where(self.whole[match] < 0, 1 - shares[::-1], shares)
            places = other_starts[match] + np.rint(shares * (other_ends - other_starts)[match])
            found.append(Spans.union(*places))
        return Spans.joined(found)


def searches(genome: Genome, windows: Intervals, thresholds: Thresholds) -> Iterator["Search"]:
    """Yields the searches that cover some windows, the one for the shortest copies first.

    There are several only if the windows have very different lengths.
    """
    needed = np.maximum(thresholds.needed(windows[1] - windows[0]), SHORTEST)
    if thresholds.length is None:
        is_long = windows[1] - windows[0] >= needed
        windows, needed = select(windows, is_long), needed[is_long]
    while len(needed):
        is_later = needed >= _SCALE * needed.min()
        focus = Spans.union(*select(windows, ~is_later)) if is_later.any() else None
        lengths = int(needed.min()), int(needed[~is_later].max())
        yield Search(genome, Spans.union(*windows), focus, lengths, thresholds.identity)
        windows, needed = select(windows, is_later), needed[is_later]


class Search:
    """A search for copies of about one length, with seeds sampled finely enough for it."""

    def __init__(
        self,
        genome: Genome,
        covered: Spans,
        focus: Spans | None,
        lengths: tuple[int, int],
        identity: float,
    ) -> None:
        """Samples the seeds.

        Args:
            genome: Has the letters.
            covered: The bases to search.
            focus: Where a copy must have one side, if not anywhere.
            lengths: The least and the most that a window must share.
            identity: That of a near-copy.
        """
        self._genome, self.covered = genome, covered
        (self.length, self._longest), self._identity = lengths, identity
        self._seeding = _seeding(covered.size, self.length, identity)
        self.sketch = Sketch(genome, covered, self._seeding, self.length)
        if focus is not None:
            self.sketch = self.sketch.narrowed(focus)

    def narrowed(self, focus: Spans) -> Self:
        """Returns a search that is quicker, where a copy must have one side in these spans."""
        narrow = copy.copy(self)
        narrow.sketch = self.sketch.narrowed(focus)
        return narrow

    def matches(self, tasks: Iterable[tuple[Spans, Spans]], pieces: bool = False) -> Matches:
        """Returns the matches of each task, which is queries and the targets to search for them."""
        runs = (self.run(*task, self._identity, pieces, lambda part: part) for task in tasks)
        return Matches.joined(part for run in runs for part in run)

    def run(
        self,
        queries: Spans,
        targets: Spans,
        identity: float,
        pieces: bool,
        then: Callable[[Matches], R],
    ) -> Iterator[R]:
        """Finds the copies of queries among targets, and yields what `then` makes of each batch.

        A query is matched with its few best copies. With `pieces`, the copies that are too short
        for a near-copy are found as well.
        """
        length, (k, spacing), layout = self.length, self._seeding, self.sketch.layout
        doublings = (self._longest // length).bit_length()
        lengths, allowed = measured(length << np.arange(doublings), identity)
        shortest = min(length, PIECE) if pieces else length
        if shortest < length:
            lengths, allowed = np.append(PIECE, lengths), np.append(1 - identity, allowed)
            order = np.argsort(lengths)
            lengths, allowed = lengths[order], allowed[order]
        rules = int(_tile(length)), identity, lengths, allowed, self._longest

        between_hits = round(max(spacing, k / 2) / self._identity**k)
        reach = max(min(6 * between_hits, length), min(2 * length, _PIECE_REACH))
        least_span = min(shortest - 6 * between_hits, shortest // 3)
        chaining = Chaining(
            drift=min(length // 4, 1 << layout.piece_bits - 2),
            gap=max(min(reach, length), 2 * between_hits),
            step=max(length // 8, 32),
            cell_bits=max(
                min(shortest.bit_length() - pieces, layout.piece_bits), layout.piece_bits - 5
            ),
            depth=min(max(_CHEAP_BASES // max(queries.size, 1), _LEAST_DEPTH), _MOST_DEPTH),
        )
        hits, held = self.sketch.hits(queries, targets), self._whole_genome

        def of_shelf(shelf: int) -> R:
            if not len(own := hits[shelf]):
                return then(Matches.joined([]))
            own.sort()
            rows = line_up(own, layout.position_bits, layout.piece_bits, *chaining)
            a, b, chains = self._bounded(rows, shelf << layout.shelf_bits, reach, least_span)
            sizes = np.cumsum(chains[:, 4] - chains[:, 3])
            parts = []
            for low, high in pairwise([*run_starts(sizes // _BATCH_BASES).tolist(), len(chains)]):
                some = chains[low:high]
                letters = _excerpt(self._genome, some) if held is None else held
                parts.append(align(letters, a, b, some, *rules).T)
            return then(Matches.joined(parts))

        return on_all_cores(of_shelf, range(hits.count))

    @cached_property
    def _whole_genome(self) -> Array | None:
        """A letter for each position of the axis, if they are few and mostly searched."""
        contigs, spans = self._genome.contigs, self._genome.contigs.spans()
        if spans.size > min(_HELD_BASES, 4 * self.covered.size):
            return None
        letters = np.frombuffer(self._genome.letters(spans.starts, spans.ends), np.uint8)
        if len(contigs.lengths) > 1:
            letters = np.insert(letters, np.cumsum(contigs.lengths), 0)
        letters.flags.writeable = False
        return letters

    def _bounded(
        self, rows: Ints, origin: int, reach: int, least_span: int
    ) -> tuple[Ints, Ints, Ints]:
        """Returns the hits and the chains that `align` takes. A chain joins only two contigs."""
        contigs, bits = self._genome.contigs, self.sketch.layout.position_bits
        chain, a, line = rows[np.argsort(rows[:, 0] << 32 | rows[:, 1], kind="stable")].T
        a, is_reverse, diagonal = a + origin, line >> bits + 1, line & (2 << bits) - 1
        b = np.where(is_reverse, diagonal - a, diagonal + a - (1 << bits))
        ours, theirs = contigs.contig_at(a), contigs.contig_at(b)
        firsts = run_starts(chain, ours, theirs)
        ends = np.append(firsts, len(a))[1:]
        columns = [firsts, ends, 1 - 2 * is_reverse[firsts]]
        for side, contig, margin in ((a, ours[firsts], reach), (b, theirs[firsts], reach * 5 // 4)):
            low, high = np.minimum.reduceat(side, firsts), np.maximum.reduceat(side, firsts)
            offsets = contigs.offsets[contig]
            columns.append(np.maximum(low - margin, offsets))
            columns.append(np.minimum(high + margin, offsets + contigs.lengths[contig]))
            columns.append(np.zeros_like(firsts))
        return a, b, np.column_stack(columns)[a[ends - 1] - a[firsts] >= least_span]


def _excerpt(genome: Genome, chains: Ints) -> Array:
    """Reads the letters of some chains, and notes in their rows where those are."""
    starts, ends = chains[:, 3::3].ravel(), chains[:, 4::3].ravel()
    needed = Spans.union(starts, ends)
    chains[:, 5::3] = (needed.covered(np.zeros_like(starts), starts) - starts).reshape(-1, 2)
    return np.frombuffer(genome.letters(needed.starts, needed.ends), np.uint8)


def _seeding(size: int, length: int, identity: float) -> Seeding:
    """Chooses seeds that are long enough to be rare by chance, and as sparse as may be."""
    k = 2 * math.ceil(math.log(64 * max(size, 1), 16))
    k = min(max(k, 20 if length >= 2000 else 12), 24)
    wanted, needed = (
        2 ** math.floor(math.log2(max(length * identity**k / hits, 1)))
        for hits in (_HITS_WANTED, _HITS_NEEDED)
    )
    cheap = 2 ** math.ceil(math.log2(max(size / _CHEAP_SEEDS, 1)))
    return Seeding(k, min(max(wanted, min(cheap, needed)), _WIDEST_SPACING))
