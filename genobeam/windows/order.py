"""Order by a salted hash, which owes nothing to a random generator or a library's version."""

from collections.abc import Sequence

import numpy as np
import xxhash

from genobeam.core.arrays import Array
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
    names = _hash_text(windows.contigs.names)
    return salted_hash(salt, names[windows.contig], windows.start, windows.end)


def in_record_order(windows: Windows, seed: int, shuffle: bool) -> Windows:
    """Grouped by split, and within each either shuffled or as they were."""
    keys = [window_hashes(windows, f"order:{seed}")] if shuffle else []
    return windows.take(np.lexsort([*keys, windows.split]))


def _hash_text(texts: Sequence[str]) -> Array:
    return np.array([xxhash.xxh3_64_intdigest(text.encode()) for text in texts], np.uint64)
