"""Finds nearly identical windows that are too short for the seeds to find."""

from collections.abc import Iterator
from itertools import combinations

import numpy as np

from genobeam.arrays import Array, Ints, distinct, run_starts
from genobeam.inputs.genome import Genome
from genobeam.intervals import Intervals, expand
from genobeam.records.encodings import COMPLEMENT_CODES, ENCODINGS, UNKNOWN_CODE
from genobeam.windows.homology.search import SHORTEST, Matches, Thresholds


def short_copies(genome: Genome, spans: Intervals, split: Array, thresholds: Thresholds) -> Matches:
    """Matches each short window that has a copy in another split with at least one there."""
    starts, ends = spans
    short = np.flatnonzero(ends - starts < SHORTEST)
    lengths, parts = ends[short] - starts[short], []
    for width in np.unique(lengths[thresholds.needed(lengths).clip(1) <= lengths]).tolist():
        which = short[lengths == width]
        letters = genome.letters(starts[which], ends[which])
        codes = ENCODINGS["index"].encode(letters).reshape(-1, width)
        one, other, reverse, errors = _alike(codes, split[which], thresholds.identity)
        a, b, bases = starts[which[one]], starts[which[other]], np.full(len(one), width)
        columns = a, a + width, b, b + width, np.where(reverse, -width, width), bases, errors
        parts.append([column[np.abs(a - b) >= width] for column in columns])
    return Matches.joined(parts)


def _alike(codes: Array, split: Array, least: float) -> tuple[Ints, Ints, Array, Array]:
    """Returns the pairs of rows that are alike, whether on opposite strands, and their differences.

    Two rows that differ in few places agree in two of several blocks. So each is compared, base for
    base, with a few that share such a pair of blocks.
    """
    count, width = codes.shape
    opposite = COMPLEMENT_CODES[codes[:, ::-1]]
    strands = np.stack([codes, opposite], axis=1).reshape(2 * count, width)
    words, unknown = np.zeros((2, len(strands)), np.int64)  # two bits for each base
    for column in strands.T:
        words, unknown = words << 2 | column & 3, unknown << 2 | (column == UNKNOWN_CODE)
    low_bits, most_errors = (4**width - 1) // 3, int(width * (1 - least) + 1e-9)
    edges = 4 ** np.linspace(0, width, most_errors + 3).astype(np.int64)

    def errors(one: Ints, other: Ints) -> Array:
        unlike = words[one] ^ words[other]
        unlike = (unlike | unlike >> 1) & low_bits | unknown[one] | unknown[other]
        return np.asarray(np.bitwise_count(unlike))

    found = []
    for first, second in combinations(np.diff(edges).tolist(), 2):
        for one, other in _same_key(words & (first | second), split.repeat(2)):
            kept = (errors(one, other) <= most_errors) & (one // 2 != other // 2)
            later, earlier = np.maximum(one, other)[kept], np.minimum(one, other)[kept]
            # A pair is found on both strands. It is kept with the earlier row on its own strand.
            found.append((later ^ earlier & 1) << 32 | earlier & ~1)
    one, other = np.divmod(distinct(*found), 1 << 32)
    return one // 2, other // 2, one % 2 == 1, errors(one, other)


def _same_key(keys: Ints, split: Array) -> Iterator[tuple[Ints, Ints]]:
    """Pairs each row with the one before that has its key, and the first such in each split."""
    order = np.argsort(keys)
    firsts = run_starts(keys[order])
    counts = np.diff(firsts, append=len(keys))
    run, places = expand(firsts[counts > 1], counts[counts > 1])
    rows, follows = np.sort(run << 32 | order[places]) % (1 << 32), run[1:] == run[:-1]
    yield rows[1:][follows], rows[:-1][follows]
    for number in np.unique(split[rows]):
        leaders, is_in = np.full(len(firsts), len(keys)), split[rows] == number
        np.minimum.at(leaders, run[is_in], rows[is_in])
        has_leader = leaders[run] < len(keys)
        yield rows[has_leader], leaders[run[has_leader]]
