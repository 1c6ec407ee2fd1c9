"""Samples a genome's k-mers as seeds, and pairs the places that share one on either strand.

A k-mer is a seed if its middle has purines on the left and pyrimidines on the right. That
pattern is its own reverse complement, and is as frequent in an AT-rich genome as in any other.

A seed is one number: from the top, a hash that both strands share, the position of its middle, and
a bit for its strand. More bits of the hash choose its shelf.

A rare seed pairs each of its places with every other. A frequent one pairs each place only with
a typical one, where the seeds around have the most copies. In a family, that is the copy which is
nearest to them all. So the hits grow with the copies, and not with their square.
"""

import copy
import threading
from collections.abc import Callable
from itertools import pairwise
from typing import NamedTuple, Self

import numpy as np

from genobeam.arrays import Array, Ints, run_starts
from genobeam.cores import on_all_cores
from genobeam.inputs.genome import Genome
from genobeam.intervals import Spans, expand, ranges
from genobeam.kernels import kernel
from genobeam.storage import disk_space
from genobeam.windows.homology.shelves import Shelves

_BATCH_SEEDS, _BATCH_BASES = 1 << 18, 1 << 21
_SHELF_SEEDS, _MOST_SHELF_BITS = 1 << 19, 9
_SEEDS_IN_MEMORY = 1 << 25
_FEWEST_COPIES, _MOST_COPIES = 2, 64
"""A seed is rare up to some number of copies between these, as the budget of hits allows."""
_RARE_HITS = 1 << 21
_TYPICAL, _CLOSE = 0.9, 0.65
"""A typical copy has this much of the highest weight. Where the mean has, nearly any will do."""
_WEIGHT_BITS, _MOST_CELL_BITS = 20, 11
"""A cell of the genome counts its seeds above the sum of their weights, in one uint32."""
_CACHED_BITS = 24
_QUERY, _TARGET, _MIXED = 1, 2, 4
"""The kinds of a cell of the axis. In a mixed one, each seed must be looked up."""
_ODD = np.uint64(0x9E3779B97F4A7C15)
_DE_BRUIJN = np.uint64(0x03F79D71B4CB0A89)
_BIT_OF = np.argsort((_DE_BRUIJN << np.arange(64, dtype=np.uint64)) >> np.uint64(58))
"""Which single bit a number has, by the top of its product with `_DE_BRUIJN`."""


class Seeding(NamedTuple):
    """How seeds are sampled."""

    k: int
    """Even, and at most 24."""
    spacing: int
    """The mean distance between seeds, a power of two."""


class HitLayout(NamedTuple):
    """How a hit from a query's position `a` to a target's `b` is held in one number.

    From the top it has the piece of the axis that holds `a`, counted within its shelf, a bit for
    opposite strands, the diagonal, and the place of `a` in the piece. The diagonal is `b + a` on
    opposite strands, and otherwise `b - a` plus the size of the axis.
    """

    position_bits: int
    piece_bits: int
    shelf_bits: int


class Sketch:
    """The seeds that occur more than once in some spans."""

    def __init__(self, genome: Genome, spans: Spans, seeding: Seeding, length: int) -> None:
        """Samples the seeds, for copies of this length."""
        bits, expected = genome.position_bits, spans.size // seeding.spacing
        self._hash_bits = min((expected // _SHELF_SEEDS).bit_length(), _MOST_SHELF_BITS)
        piece_bits = min(length.bit_length() + 1, 15)
        shelf_bits = max(min(bits - self._hash_bits, 61 - bits), piece_bits)
        self.layout = HitLayout(bits, piece_bits, shelf_bits)
        self._cell_bits = min(length.bit_length() - 1, _MOST_CELL_BITS)
        self._on_disk = expected > _SEEDS_IN_MEMORY
        if self._on_disk:
            disk_space.check([(disk_space.temporary(), 16 * expected)])

        seeds, lock = self._sample(genome, spans, seeding), threading.Lock()
        cells = np.zeros((genome.contigs.spans().ends[-1] >> self._cell_bits) + 1, np.uint32)
        runs = np.zeros(_MOST_COPIES + 2, np.int64)
        self._shared = Shelves(seeds.count, self._on_disk)

        def keep_shared(shelf: int) -> None:
            own = seeds[shelf]
            own.sort()
            shared, weights, own_runs = _shared(own, bits)
            with lock:
                _weigh(own, weights, bits, cells, self._cell_bits)
                runs[:] += own_runs
            self._shared.add(shared, np.full(len(shared), shelf, np.int16))

        list(on_all_cores(keep_shared, range(seeds.count)))
        counts = np.maximum(cells >> _WEIGHT_BITS, 1)
        cells &= (1 << _WEIGHT_BITS) - 1
        cells //= counts
        self._weights = cells.astype(np.uint8)
        """For each cell, the mean of a logarithm of its seeds' copies."""
        copies = np.arange(len(runs))
        hits = np.cumsum(runs * copies * (copies - 1) // 2)[:-1]
        affordable = int(hits.searchsorted(_RARE_HITS + expected // 8, "right")) - 1
        self._rare = max(affordable, _FEWEST_COPIES)
        self.repeats = min(1 - float((runs * copies)[: self._rare + 1].sum() / max(runs[0], 1)), 1)
        """The share of the seeds that are frequent."""

    def _sample(self, genome: Genome, spans: Spans, seeding: Seeding) -> Shelves:
        """Returns the seeds that lie wholly in the spans."""
        size, half = min(_BATCH_SEEDS * seeding.spacing, _BATCH_BASES), seeding.k // 2
        owner, step = expand(0, -((spans.starts - spans.ends) // size))
        starts = spans.starts[owner] + step * size
        ends = np.minimum(starts + size + seeding.k - 1, spans.ends[owner])
        batches = run_starts((np.cumsum(ends - starts) - (ends - starts)) // size)
        bits = np.arange(half)
        mirrored = ((np.arange(1 << half)[:, None] >> bits & 1) << bits[::-1]).sum(axis=1)
        shelves = Shelves(1 << self._hash_bits, self._on_disk)
        conditions = seeding.spacing.bit_length() - 1
        shape = half, conditions, genome.position_bits, self._hash_bits

        def sample(edges: tuple[int, int]) -> None:
            own = starts[slice(*edges)], ends[slice(*edges)]
            letters = np.frombuffer(genome.letters(*own), np.uint8)
            # In ASCII of either case, bit 1 is set in C and G, and bit 2 in G and T.
            planes = np.zeros((2, len(letters) // 64 + 2), "<u8")
            for plane, bit in zip(planes.view(np.uint8), (2, 4), strict=True):
                plane[: -(-len(letters) // 8)] = np.packbits(letters & bit, bitorder="little")
            shelves.add(*_seeds(planes[0], planes[1], *own, mirrored, *shape))

        list(on_all_cores(sample, pairwise([*batches.tolist(), len(starts)])))
        return shelves

    def narrowed(self, spans: Spans) -> Self:
        """Returns the sketch of only those k-mers that occur in these spans."""
        narrow, bits = copy.copy(self), self.layout.position_bits
        narrow._shared, kinds_of = Shelves(self._shared.count, self._on_disk), self._kinds(spans)

        def keep(shelf: int) -> None:
            seeds = self._shared[shelf]
            kmers = seeds >> bits + 1
            wanted = kmers[kinds_of(seeds).view(bool)]
            wanted = wanted[run_starts(wanted)]
            firsts = kmers.searchsorted(wanted)
            seeds = seeds[ranges(firsts, kmers.searchsorted(wanted, "right") - firsts)]
            narrow._shared.add(seeds, np.full(len(seeds), shelf, np.int16))

        list(on_all_cores(keep, range(self._shared.count)))
        return narrow

    def hits(self, queries: Spans, targets: Spans) -> Shelves:
        """Returns the hits from queries to targets, shelved by the query's position.

        If the queries are `targets` itself, a pair of places gives one hit and not two.
        """
        layout, kinds_of = self.layout, self._kinds(queries, targets)
        found = Shelves(1 << max(layout.position_bits - layout.shelf_bits, 0), self._on_disk)
        rules = self._weights, self._cell_bits, self._rare, queries is targets

        def pair(shelf: int) -> None:
            seeds = self._shared[shelf]
            found.add(*_hits(seeds, kinds_of(seeds), *rules, *layout))

        list(on_all_cores(pair, range(self._shared.count)))
        return found

    def _kinds(self, *sets: Spans) -> Callable[[Ints], Array]:
        """Returns a function that gives each seed a bit for each of these sets that holds it."""
        bits, span_bits = self.layout.position_bits, sum(map(len, sets)).bit_length()
        # Few seeds must lie in a cell with an edge, and the cells should fit the processor's cache.
        shift = max(bits - max(min(span_bits + 9, _CACHED_BITS), span_bits + 4), 0)
        cells = np.zeros(1 << bits - shift, np.uint8)
        for number, spans in enumerate(sets):
            edges = np.column_stack([spans.starts, spans.ends]).ravel() >> shift
            runs = np.diff(edges, prepend=0, append=len(cells))
            cells |= (np.arange(len(runs)) % 2 << number).astype(np.uint8).repeat(runs)
            cells[edges] |= _MIXED

        def kinds_of(seeds: Ints) -> Array:
            kinds = cells.take(seeds >> shift + 1 & len(cells) - 1)
            mixed = np.flatnonzero(kinds >= _MIXED)
            at = seeds[mixed] >> 1 & (1 << bits) - 1
            kinds[mixed] = sum(spans.overlaps(at, at + 1) << n for n, spans in enumerate(sets))
            return np.asarray(kinds)

        return kinds_of


@kernel
def _seeds(
    strong: Array,
    keto: Array,
    starts: Ints,
    ends: Ints,
    mirrored: Ints,
    half: int,
    conditions: int,
    position_bits: int,
    shelf_bits: int,
) -> tuple[Ints, Array]:
    """Returns the seeds of some stretches and their shelves, given two bits for each base.

    Each condition on the middle bases halves the seeds, and is tested at 64 places at a time.
    """
    u = np.uint64
    seeds, shelves = np.empty(64 * len(strong), np.int64), np.empty(64 * len(strong), np.int16)
    count, stretch, end, mask = 0, 0, ends[0] - starts[0], (1 << half) - 1
    for word in range(len(strong) - 1):
        low, high = strong[word] ^ keto[word], strong[word + 1] ^ keto[word + 1]  # pyrimidines
        found = ~u(0)
        for step in range((conditions + 1) // 2):
            before = low >> u(half - 1 - step) | high << u(65 - half + step)
            after = low >> u(half + step) | high << u(64 - half - step)
            found &= ~before & after if step < conditions // 2 else before ^ after
        while found:
            bit = _BIT_OF[((found & ~found + u(1)) * _DE_BRUIJN) >> u(58)]
            found &= found - u(1)
            at = 64 * word + bit
            while at >= end and stretch + 1 < len(starts):
                stretch += 1
                end += ends[stretch] - starts[stretch]
            if at + 2 * half > end:
                continue
            one = np.int64(strong[word] >> u(bit) | strong[word + 1] << u(1) << u(63 - bit))
            two = np.int64(keto[word] >> u(bit) | keto[word + 1] << u(1) << u(63 - bit))
            # The left half is reverse-complemented, so on the other strand the halves trade places.
            left = mirrored[one & mask] << half | mirrored[~two & mask]
            right = (one >> half & mask) << half | two >> half & mask
            mixed = u(min(left, right) << 2 * half | max(left, right)) * _ODD
            shelves[count] = mixed >> u(1) >> u(63 - shelf_bits)
            hashed = np.int64(mixed << u(shelf_bits) >> u(position_bits + 2))
            middle = ends[stretch] - end + at + half
            seeds[count] = (hashed << position_bits | middle) << 1 | (left > right)
            count += 1
    return seeds[:count], shelves[:count]


@kernel
def _shared(seeds: Ints, position_bits: int) -> tuple[Ints, Array, Ints]:
    """Returns the sorted seeds that occur more than once, and a weight for each of all the seeds.

    It also counts the k-mers by their copies, and in the first place all the seeds.
    """
    shared, weights = np.empty_like(seeds), np.empty(len(seeds), np.uint8)
    count, first, runs = 0, 0, np.zeros(_MOST_COPIES + 2, np.int64)
    runs[0] = len(seeds)
    while first < len(seeds):
        end = first + 1
        while end < len(seeds) and (seeds[end] ^ seeds[first]) >> position_bits + 1 == 0:
            end += 1
        runs[min(end - first, len(runs) - 1)] += 1
        weight = int(8 * np.log2(end - first)) if end - first > 2 else 8 * (end - first - 1)
        for at in range(first, end):
            shared[count], weights[at] = seeds[at], weight
            count += end - first > 1
        first = end
    return shared[:count], weights, runs


@kernel
def _weigh(seeds: Ints, weights: Array, position_bits: int, cells: Array, cell_bits: int) -> None:
    """Adds seeds to their cells. With no branch in the loop, many cells are fetched at once."""
    for at in range(len(seeds)):
        cell = (seeds[at] >> 1 & (1 << position_bits) - 1) >> cell_bits
        cells[np.uint64(cell)] += (1 << _WEIGHT_BITS) + weights[at]


@kernel
def _hits(
    seeds: Ints,
    kind: Array,
    weights: Array,
    cell_bits: int,
    rare: int,
    is_one_set: bool,
    position_bits: int,
    piece_bits: int,
    shelf_bits: int,
) -> tuple[Ints, Array]:
    """Pairs the queries among each k-mer's seeds with its targets. Returns hits and shelves."""
    hits, shelves, offers = [], [], np.empty(len(seeds), np.int64)
    end, mask = 0, (1 << position_bits) - 1
    while end < len(seeds):
        first, asking, offered, seen = end, 0, 0, 0
        while end < len(seeds) and (seeds[end] ^ seeds[first]) >> position_bits + 1 == 0:
            offers[offered] = seeds[end]
            asking += kind[end] & _QUERY
            offered += (kind[end] & _TARGET) != 0
            seen |= kind[end]
            end += 1
        if seen != _QUERY | _TARGET:
            continue
        is_frequent = offered > 1 and asking * offered > rare * rare
        if is_frequent:
            # Taking the first that is typical enough keeps to one strain along a genome.
            most, total, at = 0, 0, 0
            for seed in offers[:offered]:
                weight = weights[(seed >> 1 & mask) >> cell_bits]
                most, total = max(most, weight), total + weight
            mean = total / offered
            enough = _CLOSE * mean if mean >= _CLOSE * most else _TYPICAL * most
            while weights[(offers[at] >> 1 & mask) >> cell_bits] < enough:
                at += 1
            offers[0], offered = offers[at], 1
        for at in range(first, end):
            a = seeds[at] >> 1 & mask
            for offer in range(offered if kind[at] & _QUERY else 0):
                b, reverse = offers[offer] >> 1 & mask, (offers[offer] ^ seeds[at]) & 1
                if b < a or (b > a and (is_frequent or not is_one_set)):
                    piece = (a & (1 << shelf_bits) - 1) >> piece_bits
                    diagonal = b + a if reverse else b - a + mask + 1
                    line = (piece << 1 | reverse) << position_bits + 1 | diagonal
                    hits.append(line << piece_bits | a & (1 << piece_bits) - 1)
                    shelves.append(np.int16(a >> shelf_bits))
    return np.array(hits), np.array(shelves)
