"""Lines hits up into chains, and chooses the few in each place that are worth aligning.

The hits of one copy have nearly the same diagonal.
"""

from typing import NamedTuple

import numpy as np

from genobeam.arrays import Ints
from genobeam.kernels import kernel

_FAR_FEWER = 4
"""A run is passed over where another has this many times its hits."""


class Chaining(NamedTuple):
    """How hits become chains."""

    drift: int
    """How far the diagonal may move from one hit to the next."""
    gap: int
    """How far a chain may go without a hit, from one piece to a later one."""
    step: int
    """Hits on one diagonal that are nearer than this add nothing."""
    cell_bits: int
    """A piece has at most 32 cells of this size."""
    depth: int
    """How many chains may start in one cell."""


@kernel
def line_up(
    hits: Ints,
    position_bits: int,
    piece_bits: int,
    drift: int,
    gap: int,
    step: int,
    cell_bits: int,
    depth: int,
) -> Ints:
    """Returns a row for some hits of each chosen chain: the chain, `a`, and strand and diagonal.

    `hits` are one shelf, sorted, and `a` counts from its start. The hits of a piece form runs of
    near diagonals. The runs with the most hits are chosen, until each cell has its `depth`. A
    chosen run continues a chain of an earlier piece, if one is in line with it.
    """
    places, lines = (1 << piece_bits) - 1, (1 << position_bits + 2) - 1
    rows, open_chains = [(0, 0, 0)], [(0, 0, 0)][:0]
    runs = np.empty((len(hits), 6), np.int64)
    load, leader = np.zeros(32, np.int64), np.zeros(32, np.int64)
    at, chains = 0, 0
    while at < len(hits):
        piece, count = hits[at] >> position_bits + 2 + piece_bits, 0
        origin = piece << piece_bits
        for number in range(len(open_chains) - 1, -1, -1):
            if open_chains[number][1] + gap < origin:
                open_chains.pop(number)

        while at < len(hits) and hits[at] >> position_bits + 2 + piece_bits == piece:
            first = low = high = at
            at += 1
            while (
                at < len(hits)
                and (hits[at] >> piece_bits) - (hits[at - 1] >> piece_bits) <= drift
                and (hits[at] >> piece_bits) - (hits[first] >> piece_bits) <= 4 * drift
            ):
                low = at if hits[at] & places < hits[low] & places else low
                high = at if hits[at] & places > hits[high] & places else high
                at += 1
            votes, continued = at - first, -1
            for number, (_, last, line) in enumerate(open_chains):
                is_near = origin + (hits[low] & places) - last <= gap
                if is_near and abs((hits[low] >> piece_bits & lines) - line) <= drift:
                    votes, continued = 2 * (at - first) + 1, number
            run = runs[count]
            run[0], run[1], run[2], run[3], run[4], run[5] = votes, first, at, low, high, continued
            count += 1

        load[:], leader[:], full = 0, 0, 0
        while True:
            best, most = -1, 0
            for number in range(count):
                if runs[number, 0] > most:
                    low = (hits[runs[number, 3]] & places) >> cell_bits
                    high = (hits[runs[number, 4]] & places) >> cell_bits
                    if (2 << high) - (1 << low) & ~full:
                        best, most = number, runs[number, 0]
            if best < 0:
                break
            run, is_wanted = runs[best], False
            run[0], low, high = 0, hits[run[3]] & places, hits[run[4]] & places
            for cell in range(low >> cell_bits, (high >> cell_bits) + 1):
                leader[cell] = max(leader[cell], most)
                load[cell] += 1 if _FAR_FEWER * most >= leader[cell] else depth + 1
                is_wanted |= load[cell] <= depth
                full |= (load[cell] >= depth) << cell
            if not is_wanted:
                continue
            chain = chains if run[5] < 0 else open_chains[run[5]][0]
            ending = chain, origin + high, hits[run[4]] >> piece_bits & lines
            if run[5] < 0:
                open_chains.append(ending)
                chains += 1
            else:
                open_chains[run[5]] = ending
            kept = -1
            for hit in range(run[1], run[2]):
                is_end = hit in (run[1], run[4])
                if is_end or hits[hit] - kept >= step or (hits[hit] ^ kept) >> piece_bits:
                    kept = hits[hit]
                    rows.append((chain, origin + (kept & places), kept >> piece_bits & lines))
    return np.array(rows)[1:]
