"""Applies --subsample."""

import numpy as np

from genobeam.arrays import salted_hash
from genobeam.windows.windows import Windows, window_hashes


def subsample(windows: Windows, most: int, seed: int) -> Windows:
    """Returns up to `most` windows of each split, chosen by the seed, in the order they had."""
    salt = f"subsample:{seed}"
    # Their rows tell apart the windows that lie in one place, such as the alleles of a site.
    draws = salted_hash(salt, window_hashes(windows, salt), windows.origin)
    chosen = []
    for number in range(len(windows.split_names)):
        own = np.flatnonzero(windows.split == number)
        chosen.append(own[np.argpartition(draws[own], most)[:most]] if len(own) > most else own)
    return windows.take(np.sort(np.concatenate(chosen)))
