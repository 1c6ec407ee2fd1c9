"""Counts the differences along chains, tile by tile, and keeps the stretches that are alike."""

from dataclasses import dataclass, fields
from typing import Self

import numpy as np

from genobeam.core.arrays import Array, Bools, Ints
from genobeam.windows.groups import expand, run_starts
from genobeam.windows.homology.bases import UNKNOWN, Bases, Excerpt
from genobeam.windows.homology.chains import Chains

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
    chain, step = expand(np.zeros(len(chains), np.int64), -((starts - ends) // tile))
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
