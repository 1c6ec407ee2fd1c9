"""Background windows for rows: where they may lie, and which of them match the rows' GC content."""

from itertools import pairwise
from typing import NamedTuple

import numpy as np

from genobeam.arrays import Array, Bools, Ints, run_starts, salted_hash
from genobeam.inputs.contigs import Contigs
from genobeam.inputs.genome import Genome
from genobeam.intervals import IntervalIndex, Spans, SplitOverlaps, expand, ranges
from genobeam.windows.windows import Drops, Origin, Windows, window_hashes

_READ_BASES = 1 << 22
_GC_STEPS = 100
_ENOUGH_CANDIDATES = 4_000_000
_CANDIDATES_EACH = 8
"""Candidates are spaced so as to give this many for each negative, or enough in all."""


class Matched(NamedTuple):
    """The candidates that were chosen as negatives."""

    chosen: Ints
    """Indexes of candidates."""
    distances: Ints
    """For each, the percentage points of GC between it and the row that it stands for."""


def candidates(contigs: Contigs, free: Spans, length: int, wanted: int, seed: int) -> Windows:
    """Returns windows that tile the free stretches from a seeded offset, overlapping by half."""
    slack = free.ends - free.starts - length
    firsts, slack = free.starts[slack >= 0], slack[slack >= 0]
    stride = max(
        length // 2, int(slack.sum()) // max(_ENOUGH_CANDIDATES, _CANDIDATES_EACH * wanted), 1
    )
    offsets = salted_hash(f"negatives:{seed}", firsts) % (slack % stride + 1).astype(np.uint64)
    owner, step = expand(0, slack // stride + 1)
    on_axis = (firsts + offsets.astype(np.int64))[owner] + step * stride
    contig = contigs.contig_at(on_axis)
    start = on_axis - contigs.offsets[contig]
    return Windows.of(Drops(contigs, Origin(contig, start, start + length)), start, start + length)


def nearest_splits(found: Windows, rows: Windows) -> Array:
    """Returns, for each candidate, the split of the nearest row on its contig, or else -1."""
    order = np.lexsort((rows.start, rows.contig))
    apart = 4 * (int(rows.contigs.lengths.max()) + int((rows.end - rows.start).max()))
    theirs, ours = (rows.contig * apart + rows.start)[order], found.contig * apart + found.start
    after = theirs.searchsorted(ours).clip(max=len(theirs) - 1)
    before = (after - 1).clip(min=0)
    is_before = np.abs(ours - theirs[before]) <= np.abs(theirs[after] - ours)
    nearest = order[np.where(is_before, before, after)]
    return np.where(rows.contig[nearest] == found.contig, rows.split[nearest], -1)


def touches_another_split(found: Windows, rows: Windows) -> Bools:
    """Returns which candidates share a base with a row's window or candidate of another split."""
    starts, ends = map(np.append, found.on_axis(), rows.on_axis())
    index = IntervalIndex((starts, ends), np.argsort(starts, kind="stable"))  # most are in order
    return SplitOverlaps(index, np.append(found.split, rows.split)).touches_another()[: len(found)]


def match(
    found: Windows, found_gc: Array, rows: Windows, rows_gc: Array, ratio: float, seed: int
) -> Matched:
    """Draws negatives from each row's split: at its own percentage of GC, then at the nearest."""
    shape = len(rows.split_names), _GC_STEPS + 1
    ours, theirs = _strata(found, found_gc), _strata(rows, rows_gc)
    supply, counts = (
        np.bincount(k, minlength=np.prod(shape)).reshape(shape) for k in (ours, theirs)
    )
    wanted = np.diff(np.rint(ratio * counts.cumsum(axis=1)), prepend=0).astype(np.int64)
    left, distances = supply.copy(), []
    for step in sorted(range(-_GC_STEPS, _GC_STEPS + 1), key=abs):
        asking = slice(max(-step, 0), shape[1] - max(step, 0))
        giving = slice(max(step, 0), shape[1] - max(-step, 0))
        given = np.minimum(wanted[:, asking], left[:, giving])
        wanted[:, asking] -= given
        left[:, giving] -= given
        distances.append(np.full(given.sum(), abs(step)))
    order = np.lexsort((window_hashes(found, f"negatives:{seed}"), ours))
    places = ranges(np.cumsum(supply) - supply.ravel(), (supply - left).ravel())
    return Matched(np.sort(order[places]), np.concatenate(distances))


def _strata(windows: Windows, gc: Array) -> Ints:
    """Returns one number for each window's split and percentage of GC."""
    steps = np.rint(gc * _GC_STEPS).astype(np.int64)
    return np.asarray(windows.split.astype(np.int64) * (_GC_STEPS + 1) + steps)


def gc_shares(genome: Genome, starts: Ints, ends: Ints) -> Array:
    """Returns the share of G and C among the known bases of each interval, or 0 with none."""
    needed = Spans.union(starts, ends)
    edges = np.concatenate([starts, ends])
    order = np.argsort(edges)
    below = np.empty_like(edges)
    below[order] = _gc_below(genome, needed, needed.covered(np.zeros_like(edges), edges[order]))
    known = ends - starts - genome.unknown.covered(starts, ends)
    return np.asarray((below[len(starts) :] - below[: len(starts)]) / np.maximum(known, 1))


def _gc_below(genome: Genome, spans: Spans, places: Ints) -> Ints:
    """Returns a running count of G and C at sorted places, in some spans laid end to end."""
    counts, pieces = np.zeros(len(places), np.int64), spans.cut(_READ_BASES)
    bounds, total = np.append(0, np.cumsum(pieces.ends - pieces.starts)), 0
    for first, last in pairwise([*run_starts(bounds[:-1] // _READ_BASES).tolist(), len(pieces)]):
        letters = genome.letters(pieces.starts[first:last], pieces.ends[first:last])
        inside = slice(*places.searchsorted(bounds[[first, last]], "right"))
        asked = np.append(places[inside] - bounds[first], len(letters))
        found = _count_below(np.frombuffer(letters, np.uint8), asked)
        counts[inside], total = total + found[:-1], total + int(found[-1])
    return counts


def _count_below(letters: Array, places: Ints) -> Ints:
    is_gc = letters & 0xDB == ord("C")  # C and G, in either case
    packed = np.packbits(is_gc, bitorder="little")
    words = np.append(packed, np.zeros(8 - len(packed) % 8, np.uint8)).view("<u8")
    before = np.append(0, np.cumsum(np.bitwise_count(words), dtype=np.int64))
    masks = (np.uint64(1) << (places & 63).astype(np.uint64)) - np.uint64(1)
    return np.asarray(before[places >> 6] + np.bitwise_count(words[places >> 6] & masks))
