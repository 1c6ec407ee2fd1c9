"""What the report measures of a window's bases."""

from typing import NamedTuple

import numpy as np

from genobeam.arrays import Array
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


def measure(stored: Array, length: int, codec: Encoding) -> Composition:
    codes = _pieces(stored, length, codec)
    unknown = int(np.count_nonzero(codes == _UNKNOWN))
    strong = int(np.count_nonzero((codes == 1) | (codes == 2)))
    places = max(codes.shape[1] - K + 1, 0)
    words = np.zeros((len(codes), places), np.uint8)
    for offset in range(K):
        words = words * 5 + codes[:, offset : offset + places]
    counts = np.bincount(words.ravel(), minlength=5**K)[_KNOWN_WORDS]
    return Composition(
        gc=strong / ((codes.size - unknown) or np.nan),
        unknown=unknown / max(codes.size, 1),
        kmers=(counts / (counts.sum() or np.nan)).astype(np.float32),
    )


def _pieces(stored: Array, length: int, codec: Encoding) -> Array:
    """(pieces, bases) of 0 to 3 for ACGT, and 4 for unknown."""
    pieces = 1
    if length > MOST_BASES:
        rows = codec.shape(MOST_BASES // _PIECES)[0]
        whole_rows = len(stored) - length % 2  # an odd length may end in a padded row
        firsts = np.arange(_PIECES) * (whole_rows - rows) // (_PIECES - 1)
        stored = stored.take((firsts[:, None] + np.arange(rows)).ravel(), axis=0)
        pieces, length = _PIECES, MOST_BASES
    ranks = (codec.decode(stored, length) @ _WEIGHTS).astype(np.uint8)
    return np.asarray(_UNKNOWN - ranks).reshape(pieces, length // pieces)
