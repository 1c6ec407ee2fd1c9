"""Background windows for rows: where they may lie, and which of them match the rows' GC content."""

from typing import NamedTuple

import numpy as np

from genobeam.arrays import Array, Bools, Ints, run_starts, salted_hash
from genobeam.inputs.contigs import Contigs
from genobeam.inputs.genome import Genome
from genobeam.intervals import Spans, expand
from genobeam.windows.homology.seeds import Bases
from genobeam.windows.windows import Drops, Origin, Windows, window_hashes

_STRETCH = 1 << 22


def gc_shares(genome: Genome, starts: Ints, ends: Ints) -> Array:
    """G and C among the known bases of stretches on the contigs' axis; 0 where none is known."""
    edges = np.concatenate([starts, ends])
    order = np.argsort(edges)
    below = np.empty_like(edges)
    below[order] = _strong_below(Bases.of(genome), edges[order])
    known = ends - starts - genome.unknown.covered(starts, ends)
    return np.asarray((below[len(starts) :] - below[: len(starts)]) / np.maximum(known, 1))


def _strong_below(bases: Bases, positions: Ints) -> Ints:
    """For sorted positions, a count of G and C that is right between any two in one contig."""
    counts, contigs = np.zeros(len(positions), np.int64), bases.contigs
    for contig in np.unique(bases.contig_at(positions)).tolist():
        low = int(contigs.offsets[contig])
        first, last = positions.searchsorted([low, low + contigs.lengths[contig] + 1])
        total, end = 0, int(positions[last - 1])
        for start in range(int(positions[first]), end, _STRETCH):
            stop = min(start + _STRETCH, end)
            letters = np.frombuffer(bases.letters(np.array([start]), np.array([stop])), np.uint8)
            inside = slice(*positions.searchsorted([start, stop], "right"))
            found = _count_below(letters, np.append(positions[inside] - start, len(letters)))
            counts[inside], total = total + found[:-1], total + int(found[-1])
    return counts


def _count_below(letters: Array, places: Ints) -> Ints:
    is_strong = letters & 0xDB == ord("C")  # C and G, in either case
    packed = np.packbits(is_strong, bitorder="little")
    words = np.append(packed, np.zeros(8 - len(packed) % 8, np.uint8)).view("<u8")
    before = np.append(0, np.cumsum(np.bitwise_count(words), dtype=np.int64))
    masks = (np.uint64(1) << (places & 63).astype(np.uint64)) - np.uint64(1)
    return np.asarray(before[places >> 6] + np.bitwise_count(words[places >> 6] & masks))


_GC_STEPS = 100
_ENOUGH = 4_000_000
_CHOICE = 8
"""Candidates are no closer than gives this many for each negative, or `_ENOUGH` in all."""


class Matched(NamedTuple):
    chosen: Ints
    """Places among the candidates."""
    distances: Ints
    """For each, the percentage points of GC between it and the row that it stands for."""


def candidates(contigs: Contigs, free: Spans, length: int, wanted: int, seed: int) -> Windows:
    """Windows that tile the free stretches, overlapping by half at most, from a seeded offset."""
    slack = free.ends - free.starts - length
    firsts, slack = free.starts[slack >= 0], slack[slack >= 0]
    stride = max(length // 2, int(slack.sum()) // max(_ENOUGH, _CHOICE * wanted), 1)
    offsets = salted_hash(f"negatives:{seed}", firsts) % (slack % stride + 1).astype(np.uint64)
    owner, step = expand(0, slack // stride + 1)
    on_axis = (firsts + offsets.astype(np.int64))[owner] + step * stride
    contig = np.searchsorted(contigs.offsets, on_axis, "right") - 1
    start = on_axis - contigs.offsets[contig]
    return Windows.of(Drops(contigs, Origin(contig, start, start + length)), start, start + length)


def nearest_splits(found: Windows, rows: Windows) -> Array:
    """For each candidate, the split of the nearest row on its contig; -1 if that has none."""
    order = np.lexsort((rows.start, rows.contig))
    apart = 4 * (int(rows.contigs.lengths.max()) + int((rows.end - rows.start).max()))
    theirs, ours = (rows.contig * apart + rows.start)[order], found.contig * apart + found.start
    after = theirs.searchsorted(ours).clip(max=len(theirs) - 1)
    before = (after - 1).clip(min=0)
    is_before = np.abs(ours - theirs[before]) <= np.abs(theirs[after] - ours)
    nearest = order[np.where(is_before, before, after)]
    return np.where(rows.contig[nearest] == found.contig, rows.split[nearest], -1)


def touches_another_split(found: Windows, rows: Windows) -> Bools:
    """Whether each candidate shares a base with a row's window, or a candidate, of another split.

    All are of one length, so they end in the order in which they start.
    """
    starts, ends = map(np.append, found.on_axis(), rows.on_axis())
    order = np.lexsort((ends, starts))
    starts, ends, split = starts[order], ends[order], np.append(found.split, rows.split)[order]
    firsts = run_starts(split)
    run = np.repeat(np.arange(len(firsts)), np.diff(firsts, append=len(split)))
    reach_before = np.append(0, ends[firsts[1:] - 1])[run]
    start_after = np.append(starts[firsts[1:]], ends[-1])[run]
    touches = np.empty(len(order), bool)
    touches[order] = (starts < reach_before) | (ends > start_after)
    return touches[: len(found)]


def match(
    found: Windows, found_gc: Array, rows: Windows, rows_gc: Array, ratio: float, seed: int
) -> Matched:
    """Draws from each row's own percentage of GC, and then from the nearest, within its split."""
    shape = len(rows.split_names), _GC_STEPS + 1
    ours, theirs = _kinds(found, found_gc), _kinds(rows, rows_gc)
    stock, counts = (
        np.bincount(k, minlength=np.prod(shape)).reshape(shape) for k in (ours, theirs)
    )
    wanted = np.diff(np.rint(ratio * counts.cumsum(axis=1)), prepend=0).astype(np.int64)
    left, distances = stock.copy(), []
    for step in sorted(range(-_GC_STEPS, _GC_STEPS + 1), key=abs):
        asking = slice(max(-step, 0), shape[1] - max(step, 0))
        giving = slice(max(step, 0), shape[1] - max(-step, 0))
        given = np.minimum(wanted[:, asking], left[:, giving])
        wanted[:, asking] -= given
        left[:, giving] -= given
        distances.append(np.full(given.sum(), abs(step)))
    order = np.lexsort((window_hashes(found, f"negatives:{seed}"), ours))
    _, places = expand(np.cumsum(stock) - stock.ravel(), (stock - left).ravel())
    return Matched(np.sort(order[places]), np.concatenate(distances))


def _kinds(windows: Windows, gc: Array) -> Ints:
    """One number for each window's split and percentage of GC."""
    steps = np.rint(gc * _GC_STEPS).astype(np.int64)
    return np.asarray(windows.split.astype(np.int64) * (_GC_STEPS + 1) + steps)
