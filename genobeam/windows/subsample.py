"""Applies --subsample.

A large job is first thinned to a pool of windows, so that only those are searched for near-copies.
"""

import numpy as np

from genobeam.arrays import Array, salted_hash
from genobeam.windows.splits import Wanted
from genobeam.windows.windows import Windows, window_hashes

_SPARE = 3
"""The windows in the pool for each record, since some will be dropped."""
_QUICK_BASES = 1 << 22
"""So few bases are searched in about a second, and need no thinning."""


def subsample(windows: Windows, most: int, seed: int) -> Windows:
    """Returns up to `most` windows of each split, chosen by the seed, in the order they had."""
    return _drawn(windows, windows.split, [most] * len(windows.split_names), seed)


def pool(windows: Windows, records: int, seed: int) -> Windows:
    """Returns enough of each split to leave it `records` once near-copies are dropped."""
    return subsample(windows, max(_SPARE * records, _quick_count(windows)), seed)


def pool_to_deal(windows: Windows, wanted: Wanted, records: int, seed: int) -> Windows:
    """Returns enough windows to give `records` to each of the splits that are yet to be made."""
    shares = [each for name, each in wanted.items() if isinstance(each, float) and name != "train"]
    if "train" in wanted:
        shares.append(1 - sum(shares))
    dealt = max(round(_SPARE * records / min(shares)), _quick_count(windows))
    group, most = np.zeros(len(windows), np.int8), [dealt]
    for contigs in (each for each in wanted.values() if isinstance(each, list)):
        group[np.isin(windows.contig, contigs)] = len(most)
        most.append(round(dealt * min(shares)))
    return _drawn(windows, group, most, seed)


def _quick_count(windows: Windows) -> int:
    return int(_QUICK_BASES / np.mean(windows.end - windows.start))


def _drawn(windows: Windows, group: Array, most: list[int], seed: int) -> Windows:
    """Returns up to `most[k]` of the windows whose `group` is k."""
    salt = f"subsample:{seed}"
    # Their rows tell apart the windows that lie in one place, such as the alleles of a site.
    draws = windows.each(lambda part: salted_hash(salt, window_hashes(part, salt), part.origin))
    chosen = []
    for number, count in enumerate(most):
        own = np.flatnonzero(group == number)
        chosen.append(own[np.argpartition(draws[own], count)[:count]] if len(own) > count else own)
    return windows.take(np.sort(np.concatenate(chosen)))
