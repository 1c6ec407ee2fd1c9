"""Finds near-copies among windows that are too short for seeds.

Two that differ in few places agree in two of several blocks, so each window is compared, base for
base, with a few that share such a pair of blocks.
"""

from collections.abc import Iterator
from itertools import combinations

import numpy as np

from genobeam.core.arrays import Array, Ints
from genobeam.windows.groups import expand, run_starts
from genobeam.windows.homology.bases import UNKNOWN, Bases, Excerpt
from genobeam.windows.homology.pairs import Pairs
from genobeam.windows.homology.search import SHORTEST, Thresholds
from genobeam.windows.leakage import Intervals

_OPPOSITE = np.array([3, 2, 1, 0, UNKNOWN], np.uint8)


def find_twins(bases: Bases, spans: Intervals, split: Array, thresholds: Thresholds) -> list[Pairs]:
    """Compares short windows as wholes. One with a twin in another split is paired with one."""
    starts, ends = spans
    lengths = ends - starts
    short = np.flatnonzero((lengths < SHORTEST) & (thresholds.needed(lengths).clip(1) <= lengths))
    parts = []
    for width in np.unique(lengths[short]).tolist():
        which = short[lengths[short] == width]
        firsts = starts[which]
        excerpt = Excerpt(bases, bases.contig_at(firsts), firsts, firsts + width, width)
        codes = excerpt.rows(np.arange(len(which)), firsts)
        one, other, reverse, identity = _alike(codes, split[which], thresholds.identity)
        shared = np.full(len(one), width)
        pairs = Pairs(
            which[one], which[other], shared, identity, reverse, firsts[one], firsts[other]
        )
        parts.append(pairs.take(np.abs(firsts[one] - firsts[other]) >= width))
    return parts


def _alike(codes: Array, split: Array, least: float) -> tuple[Ints, Ints, Array, Array]:
    """Pairs of rows, with whether they are on opposite strands, and their identity."""
    count, width = codes.shape
    strands = np.stack([codes, _OPPOSITE[codes[:, ::-1]]], axis=1).reshape(2 * count, width)
    words, unknown = np.zeros((2, len(strands)), np.int64)  # two bits for each base
    for column in strands.T:
        words, unknown = words << 2 | column & 3, unknown << 2 | (column == UNKNOWN)
    low_bits, most_errors = (4**width - 1) // 3, int(width * (1 - least) + 1e-9)
    edges = 4 ** np.linspace(0, width, most_errors + 3).astype(np.int64)

    def errors(one: Ints, other: Ints) -> Array:
        unlike = words[one] ^ words[other]
        unlike = (unlike | unlike >> 1) & low_bits | unknown[one] | unknown[other]
        return np.asarray(np.bitwise_count(unlike))

    found = []
    for first, second in combinations(np.diff(edges).tolist(), 2):
        for one, other in _partners(words & (first | second), split.repeat(2)):
            kept = (errors(one, other) <= most_errors) & (one // 2 != other // 2)
            later, earlier = np.maximum(one, other)[kept], np.minimum(one, other)[kept]
            # A pair is found on both strands. It is kept with the earlier row on its own strand.
            found.append((later ^ earlier & 1) << 32 | earlier & ~1)
    one, other = np.divmod(np.unique(np.concatenate(found)), 1 << 32)
    return one // 2, other // 2, one % 2 == 1, 1 - errors(one, other) / width


def _partners(keys: Ints, split: Array) -> Iterator[tuple[Ints, Ints]]:
    """Pairs each row with the one before that has its key, and the first such in each split."""
    order = np.argsort(keys, kind="stable")
    firsts = run_starts(keys[order])
    counts = np.diff(firsts, append=len(keys))
    run, places = expand(firsts[counts > 1], counts[counts > 1])
    rows, follows = order[places], run[1:] == run[:-1]
    yield rows[1:][follows], rows[:-1][follows]
    for number in np.unique(split[rows]):
        leaders, is_in = np.full(len(firsts), len(keys)), split[rows] == number
        np.minimum.at(leaders, run[is_in], rows[is_in])
        has_leader = leaders[run] < len(keys)
        yield rows[has_leader], leaders[run[has_leader]]
