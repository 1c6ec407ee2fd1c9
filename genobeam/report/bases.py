"""What the report measures of a window's bases."""

from functools import lru_cache
from typing import NamedTuple

import numpy as np

from genobeam.core.arrays import Array
from genobeam.records.encodings import Encoding

K = 3
MOST_BASES = 8192
"""A longer window is read in evenly spaced pieces, which hold this many bases together."""

_PIECES = 64
_UNKNOWN = 4
_WEIGHTS = np.array([4, 3, 2, 1], np.float32)
_KNOWN_WORDS = np.flatnonzero((np.indices((5,) * K).reshape(K, -1) != _UNKNOWN).all(axis=0))


class Composition(NamedTuple):
    gc: float
    """Of the known bases; NaN with none."""
    unknown: float
    kmers: Array
    """Each k-mer's share of those with no unknown base, in alphabetical order; NaN with none."""


class Excerpt(NamedTuple):
    """A copy of the bases of a window that are measured, in their stored form."""

    stored: Array
    pieces: int
    bases: int


def excerpt(stored: Array, length: int, codec: Encoding) -> Excerpt:
    if length <= MOST_BASES:
        return Excerpt(stored.copy(), 1, length)
    whole_rows = len(stored) - length % 2  # an odd length may end in a padded row
    rows = _rows(whole_rows, codec.shape(MOST_BASES // _PIECES)[0])
    return Excerpt(stored.take(rows, axis=0), _PIECES, MOST_BASES)


def measure(excerpt: Excerpt, codec: Encoding) -> Composition:
    ranks = (codec.decode(excerpt.stored, excerpt.bases) @ _WEIGHTS).astype(np.uint8)
    codes = (_UNKNOWN - ranks).reshape(excerpt.pieces, -1)  # 0 to 3 for ACGT
    unknown = int(np.count_nonzero(codes == _UNKNOWN))
    strong = int(np.count_nonzero((codes == 1) | (codes == 2)))
    places = max(codes.shape[1] - K + 1, 0)
    words = codes[:, :places]
    for offset in range(1, K):
        words = words * 5 + codes[:, offset : offset + places]
    counts = np.bincount(words.ravel(), minlength=5**K)[_KNOWN_WORDS]
    return Composition(
        gc=strong / ((codes.size - unknown) or np.nan),
        unknown=unknown / max(codes.size, 1),
        kmers=(counts / (counts.sum() or np.nan)).astype(np.float32),
    )


@lru_cache(maxsize=4)
def _rows(count: int, per_piece: int) -> Array:
    firsts = np.arange(_PIECES) * (count - per_piece) // (_PIECES - 1)
    return np.asarray(firsts[:, None] + np.arange(per_piece)).ravel()
