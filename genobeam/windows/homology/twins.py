"""Finds windows that are alike as wholes, where seeds cannot: in large families, or if tiny.

A library of variants of one element has too many copies of each seed to pair them all. So each
window is compared, base for base, with the first that has the same bases at some of its places.
"""

import numpy as np

from genobeam.core.arrays import Array, Ints
from genobeam.windows.groups import run_starts
from genobeam.windows.homology.bases import UNKNOWN, Bases
from genobeam.windows.homology.pairs import Pairs
from genobeam.windows.homology.search import SHORTEST, Found, Thresholds
from genobeam.windows.leakage import Intervals

_FAMILY_IDENTITY = 0.97
"""Members of a family must be this alike, or those of a genome's repeats would count too."""
_MOSTLY_REPEATS = 0.3
_COMPARED = 256
"""The bases in the middle of a window that are compared, unless a near-copy must be longer."""
_PROBES = 4
_BATCH_BASES = 1 << 24
_OPPOSITE = np.array([3, 2, 1, 0, UNKNOWN], np.uint8)


def find_twins(
    bases: Bases, found: Found, spans: Intervals, split: Array, thresholds: Thresholds
) -> list[Pairs]:
    """A window that has a twin in another split is paired with at least one."""
    starts, ends = spans
    lengths = ends - starts
    before, through = found.repeat_seeds.searchsorted(
        np.stack(spans).astype(found.repeat_seeds.dtype)
    )
    is_family = (through - before) * found.spacing > _MOSTLY_REPEATS * lengths
    suspects = np.flatnonzero((is_family | (lengths < SHORTEST)) & (lengths > 0))
    needed = thresholds.needed(lengths)
    widths = np.minimum(lengths, np.maximum(needed, _COMPARED))
    suspects = suspects[(needed <= lengths)[suspects]]
    parts = []
    for width in np.unique(widths[suspects]).tolist():
        which = suspects[widths[suspects] == width]
        firsts = starts[which] + (lengths[which] - width) // 2
        least = max(thresholds.identity, _FAMILY_IDENTITY if width >= SHORTEST else 0)
        codes = _codes(bases, firsts, width)
        one, other, reverse, identity = _alike(codes, split[which], least)
        shared = np.full(len(one), width)
        pairs = Pairs(
            which[one], which[other], shared, identity, reverse, firsts[one], firsts[other]
        )
        parts.append(pairs.take(np.abs(firsts[one] - firsts[other]) >= width))
    return parts


def _codes(bases: Bases, starts: Ints, width: int) -> Array:
    batches = np.array_split(starts, -(-len(starts) * width // _BATCH_BASES))
    return np.concatenate([bases.codes(bases.contig_at(b), b, width) for b in batches if len(b)])


def _alike(codes: Array, split: Array, least: float) -> tuple[Ints, Ints, Array, Array]:
    """Pairs of rows, with whether they are on opposite strands, and their identity."""
    count, width = codes.shape
    strands = np.stack([codes, _OPPOSITE[codes[:, ::-1]]], axis=1).reshape(2 * count, width)
    size = max(min(SHORTEST, width // 2), 1)
    places = np.unique(np.linspace(0, width - size, _PROBES).astype(int)).tolist()
    probes = [strands, *(strands[:, at : at + size] for at in places)]
    links = np.concatenate([_links(probe, split.repeat(2)) for probe in probes], axis=1)
    later, earlier = links.max(axis=0), links.min(axis=0)
    # A pair is found on both strands. It is kept with the earlier row on its own strand.
    later, earlier = later ^ (earlier & 1), earlier & ~1
    one, other = np.divmod(np.unique(later * len(strands) + earlier), len(strands))
    is_pair = one // 2 != other // 2
    one, other = one[is_pair], other[is_pair]
    identity, step = np.zeros(len(one)), max(_BATCH_BASES // width, 1)
    for at in range(0, len(one), step):
        ours, theirs = strands[one[at : at + step]], strands[other[at : at + step]]
        identity[at : at + step] = ((ours == theirs) & (ours != UNKNOWN)).mean(axis=1)
    kept = identity >= least
    return one[kept] // 2, other[kept] // 2, one[kept] % 2 == 1, identity[kept]


def _links(rows: Array, split: Array) -> Ints:
    """Joins each row to the first that equals it, and to the first such in another split."""
    keys = np.ascontiguousarray(rows).view(f"V{rows.shape[1]}").ravel()
    _, firsts, kind = np.unique(keys, return_index=True, return_inverse=True)
    elsewhere = np.flatnonzero(split != split[firsts[kind]])
    elsewhere = elsewhere[np.argsort(kind[elsewhere], kind="stable")]
    seconds = firsts.copy()
    if len(elsewhere):
        leaders = elsewhere[run_starts(kind[elsewhere])]
        seconds[kind[leaders]] = leaders
    own = np.arange(len(rows))
    return np.stack([np.tile(own, 2), np.append(firsts[kind], seconds[kind])])
