"""Finds near-copies among windows that are too short for seeds.

Each is compared, base for base, with the first that has the same bases at some of its places.
"""

import numpy as np

from genobeam.core.arrays import Array, Ints
from genobeam.windows.groups import run_starts
from genobeam.windows.homology.bases import UNKNOWN, Bases, Excerpt
from genobeam.windows.homology.pairs import Pairs
from genobeam.windows.homology.search import SHORTEST, Thresholds
from genobeam.windows.leakage import Intervals

_PROBES = 4
_BATCH_BASES = 1 << 24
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
    size = max(width // 2, 1)
    places = np.unique(np.linspace(0, width - size, _PROBES).astype(int)).tolist()
    probes = [strands, *(strands[:, at : at + size] for at in places)]
    links = np.zeros(0, np.int64)
    for probe in probes:
        links = np.concatenate([links, *map(_links, _partners(probe, split.repeat(2)))])
        links.sort()
        links = links[run_starts(links)]
    one, other = np.divmod(links, len(strands))
    identity, step = np.zeros(len(one)), max(_BATCH_BASES // width, 1)
    for at in range(0, len(one), step):
        ours, theirs = strands[one[at : at + step]], strands[other[at : at + step]]
        identity[at : at + step] = ((ours == theirs) & (ours != UNKNOWN)).mean(axis=1)
    kept = identity >= least
    return one[kept] // 2, other[kept] // 2, one[kept] % 2 == 1, identity[kept]


def _links(partners: Ints) -> Ints:
    """The pairs of a row and its partner in another window, each as one number."""
    own = np.arange(len(partners))
    later, earlier = np.maximum(own, partners), np.minimum(own, partners)
    # A pair is found on both strands. It is kept with the earlier row on its own strand.
    links: Ints = (later ^ (earlier & 1)) * len(partners) + (earlier & ~1)
    return links[np.flatnonzero(later // 2 != earlier // 2)]


def _partners(rows: Array, split: Array) -> tuple[Ints, Ints]:
    """For each row, the first that equals it, and the first such in another split."""
    keys = np.ascontiguousarray(rows).view(f"V{rows.shape[1]}").ravel()
    _, firsts, kind = np.unique(keys, return_index=True, return_inverse=True)
    elsewhere = np.flatnonzero(split != split[firsts[kind]])
    elsewhere = elsewhere[np.argsort(kind[elsewhere], kind="stable")]
    seconds = firsts.copy()
    if len(elsewhere):
        leaders = elsewhere[run_starts(kind[elsewhere])]
        seconds[kind[leaders]] = leaders
    return firsts[kind], seconds[kind]
