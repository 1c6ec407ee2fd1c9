"""Order by a salted hash, which owes nothing to a random generator or a library's version."""

from collections.abc import Sequence

import numpy as np
import xxhash

from genobeam.core.arrays import Array, Ints
from genobeam.inputs.contigs import Contigs
from genobeam.windows.windows import Windows


def salted_hash(salt: str, *columns: Array) -> Array:
    """A uint64 for each row of whole numbers."""
    state = np.full(len(columns[0]), _hash_text([salt])[0])
    for column in columns:
        state ^= column.astype(np.uint64)
        for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):  # SplitMix64
            state ^= state >> np.uint64(shift)
            state *= np.uint64(factor)
        state ^= state >> np.uint64(31)
    return state


def window_hashes(windows: Windows, salt: str) -> Array:
    return place_hashes(windows.contigs, windows.contig, windows.start, windows.end, salt)


def place_hashes(contigs: Contigs, contig: Ints, start: Ints, end: Ints, salt: str) -> Array:
    """A uint64 for each interval, from its contig's name and its coordinates."""
    return salted_hash(salt, _hash_text(contigs.names)[contig], start, end)


def in_record_order(windows: Windows, seed: int, shuffle: bool) -> Windows:
    """Grouped by split, and within each either shuffled or as they were."""
    keys = [window_hashes(windows, f"order:{seed}")] if shuffle else []
    return windows.take(np.lexsort([*keys, windows.split]))


def _hash_text(texts: Sequence[str]) -> Array:
    return np.array([xxhash.xxh3_64_intdigest(text.encode()) for text in texts], np.uint64)
