"""Aligns the two sides of each chain, and finds the stretches that are alike enough.

An alignment grows both ways from a hit, a tile at a time, until the sides stop being alike. The
next hit beyond it starts another, and the gap between the two counts once. A path has a point at
the end of each tile: the two positions, and the bases and the differences so far.
"""

import numpy as np

from genobeam.arrays import Array, Ints
from genobeam.kernels import kernel

_A, _B, _BASES, _ERRORS = range(4)
_BREAK_EVEN, _MARGIN = 0.28, 0.11
"""An alignment runs on while less differs than the first, or than was asked for plus the second."""
_TRIMMED = 0.03
"""A match loses the ends that are this much less alike."""
_LONG_GAP = 128
"""A gap counts once more for each so many bases."""
_PART = 16
"""A match is given in parts of so many overlaps, so that its positions keep in proportion."""

_CODES = np.full((3, 256), [[4], [5], [5]], np.uint8)
"""Each letter's code on side `a`, on `b`, and on the other strand of `b`. N matches nothing."""
_CODES[:, list(b"ACGTacgt")] = [[0, 1, 2, 3] * 2, [0, 1, 2, 3] * 2, [3, 2, 1, 0] * 2]


@kernel
def align(
    letters: Array,
    a: Ints,
    b: Ints,
    chains: Ints,
    tile: int,
    identity: float,
    lengths: Ints,
    allowed: Array,
    overlap: int,
) -> Ints:
    """Returns a row for each match, with the columns of `Matches`.

    Args:
        letters: Those of both sides.
        a: The hits' positions on one side, rising within each chain.
        b: Their positions on the other.
        chains: A row for each: the range of its hits, 1 or -1 for its strand, and for each side
            the range that may be read and what to add to a position to find its letter.
        tile: How many bases are aligned at a time; at most 64.
        identity: That which is asked for.
        lengths: A match is made of stretches of one of these lengths, the shortest first.
        allowed: The share of differences that a stretch of each length may have.
        overlap: How far the parts of a long match overlap.
    """
    matches, longest = [(0, 0, 0, 0, 0, 0, 0)], 0
    for chain in chains:
        longest = max(longest, (chain[4] - chain[3]) // tile + 4 * (chain[1] - chain[0]) + 4)
    path, steps = np.zeros((longest, 4), np.int64), np.zeros((longest, 3), np.int64)
    masks = np.zeros(6, np.uint64)
    rates = max(1 - identity + _MARGIN, _BREAK_EVEN), 1 - identity
    for first, end, strand, done, a_end, a_shift, b_start, b_end, b_shift in chains:
        points = 0
        for hit in range(first, end):
            x, y, before = a[hit], b[hit], points
            if x < done:
                continue
            for way in (-1, 1):
                room = x - done if way < 0 else a_end - x
                b_room = y - b_start if way * strand < 0 else b_end - y
                sides = x + a_shift, way, room, y + b_shift, way * strand, b_room
                # Among further hits it must be good, or it may be out of step in a tandem repeat.
                among = (a[min(hit + 1, end - 1)] - x) * way, (a[end - 1] - x) * way
                count = _extend(letters, sides, tile, rates, among, masks, steps)
                for step in range(-count, 1) if way < 0 else range(1, count + 1):
                    along, across = way * steps[abs(step), 0], way * steps[abs(step), 1]
                    path[points, _A], path[points, _B] = x + along, y + strand * across
                    if points:
                        ours = path[points, _A] - path[points - 1, _A]
                        theirs = strand * (path[points, _B] - path[points - 1, _B])
                        bases, errors = ours, steps[step if way > 0 else 1 - step, 2]
                        if points == before:
                            bases = max(min(ours, theirs), 0)
                            errors = (ours != theirs) + bases // 2
                            errors += abs(ours - theirs) // _LONG_GAP
                        path[points, _BASES] = path[points - 1, _BASES] + bases
                        path[points, _ERRORS] = path[points - 1, _ERRORS] + errors
                    points += 1
            if path[points - 1, _A] - path[before, _A] < 2 * tile:  # a chance hit
                points = before
            else:
                done = path[points - 1, _A]
        if points and path[points - 1, _BASES] >= lengths[0]:
            for at in range(len(lengths)):
                _judge(path[:points], strand, lengths[at], allowed[at], overlap, matches)
    return np.array(matches)[1:]


@kernel
def _extend(
    letters: Array,
    sides: tuple[int, int, int, int, int, int],
    tile: int,
    rates: tuple[float, float],
    among: tuple[int, int],
    masks: Array,
    steps: Ints,
) -> int:
    """Aligns two sides for as long as few of their bases differ.

    Each side is a position, a direction and the bases that are left. The share that may differ is
    the first of `rates`, and within the range `among` the second. It returns the number of tiles.
    From its second row on, `steps` gets the bases of each side so far and a tile's errors.
    """
    a, a_way, a_room, b, b_way, b_room = sides
    a, b, theirs = a - (a_way < 0), b - (b_way < 0), 1 if a_way == b_way else 2
    count = kept = along = across = 0
    score, best, rate = 0.0, 0.0, rates[0]
    while along < a_room and across < b_room and score >= best - 0.4 * tile - 1:
        size, x, y = min(tile, a_room - along, b_room - across), along * a_way, across * b_way
        errors, latest, used = 0, 0, size
        for at in range(size):
            ours = _CODES[0, letters[np.uint64(a + x + at * a_way)]]
            differs = ours != _CODES[theirs, letters[np.uint64(b + y + at * b_way)]]
            errors, latest = errors + differs, latest << 1 | differs
        latest &= (16 << size // 16) - 1
        if latest & latest - 1 or errors > 1 + size // 12:  # after a gap, most bases differ
            room = min(size + max(tile // 4, 3), b_room - across)
            errors, used = _edits(letters, (a + x, a_way, size, b + y, b_way, room), masks)
            if errors - abs(used - size) <= size // 6 and abs(used - size) > 1:  # one long gap
                errors -= abs(used - size) - 1
        along, across, count = along + size, across + used, count + 1
        steps[count, 0], steps[count, 1], steps[count, 2] = along, across, errors
        score += (rates[1] if among[0] < along <= among[1] else rate) * size - errors
        if score > best:
            best, kept = score, count

    # The copy ends somewhere in the next tile.
    along, across, errors, best, count = steps[kept, 0], steps[kept, 1], 0, 0.0, kept
    for size in range(1, min(tile, a_room - along, b_room - across) + 1):
        ours = _CODES[0, letters[a + (along + size - 1) * a_way]]
        errors += ours != _CODES[theirs, letters[b + (across + size - 1) * b_way]]
        if rate * size - errors > best:
            best, count = rate * size - errors, kept + 1
            steps[count, 0], steps[count, 1], steps[count, 2] = along + size, across + size, errors
    return count


@kernel
def _edits(
    letters: Array, sides: tuple[int, int, int, int, int, int], masks: Array
) -> tuple[int, int]:
    """Returns the fewest edits that turn side `a` into a start of `b`, and that start's length.

    This is Myers's bit-vector algorithm (1999). Each side is a first letter, a direction and a
    length, which for `a` is at most 64.
    """
    a, a_way, size, b, b_way, room = sides
    one, top, theirs = np.uint64(1), np.uint64(size - 1), 1 if a_way == b_way else 2
    for code in range(len(masks)):
        masks[code] = 0
    for at in range(size):
        masks[_CODES[0, letters[np.uint64(a + at * a_way)]]] |= one << np.uint64(at)
    up, down = ~np.uint64(0), np.uint64(0)
    score, best, used = size, size, 0
    for at in range(room):
        equal = masks[_CODES[theirs, letters[np.uint64(b + at * b_way)]]]
        level = (((equal & up) + up) ^ up) | equal | down
        rises, falls = down | ~(level | up), up & level
        score += int(np.int64(rises >> top & one) - np.int64(falls >> top & one))
        if score < best + (at < size):  # of equals, the nearest to the diagonal
            best, used = score, at + 1
        rises = rises << one | one
        up, down = falls << one | ~(level | rises), rises & level
    return best, used


@kernel
def _judge(
    path: Ints,
    strand: int,
    length: int,
    allowed: float,
    overlap: int,
    matches: list[tuple[int, int, int, int, int, int, int]],
) -> None:
    """Adds a match for each run of stretches of this length that differ little enough."""
    bases, errors, count = path[:, _BASES], path[:, _ERRORS], len(path)
    low, high, end, rate = 0, 0, 0, allowed + _TRIMMED
    for start in range(count):
        while end < count and bases[end] - bases[start] < length:
            end += 1
        if end < count and errors[end] - errors[start] <= allowed * (bases[end] - bases[start]):
            low, high = low if high else start, end
        if not high or start < high:
            continue

        first, last = low, high
        for at in range(low, high):
            is_worse = errors[at] - errors[first] > rate * (bases[at] - bases[first])
            first = at if is_worse and bases[high] - bases[at] >= length else first
        for at in range(high, first, -1):
            is_worse = errors[last] - errors[at] > rate * (bases[last] - bases[at])
            last = at if is_worse and bases[at] - bases[first] >= length else last
        whole, at, high = bases[last] - bases[first], first, 0
        while at < last:
            while at < last and bases[at] - bases[first] < _PART * overlap:
                at += 1
            at = last if bases[last] - bases[at] < overlap else at
            b, b_end = path[first, _B], path[at, _B]
            sizes = bases[at] - bases[first], errors[at] - errors[first]
            match = path[first, _A], path[at, _A], min(b, b_end), max(b, b_end), strand * whole
            if matches[-1] != match + sizes:
                matches.append(match + sizes)
            while bases[at] - bases[first + 1] >= overlap:
                first += 1
