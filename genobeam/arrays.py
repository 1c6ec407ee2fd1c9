"""Array types, and arithmetic on whole arrays that NumPy lacks or is slow at."""

from collections.abc import Sequence
from typing import Any, Literal, TypeAlias

import numpy as np
import numpy.typing as npt
import xxhash

Array: TypeAlias = npt.NDArray[Any]
Ints: TypeAlias = npt.NDArray[np.int64]
Bools: TypeAlias = npt.NDArray[np.bool_]
Columns: TypeAlias = dict[str, Array]
"""Equally long arrays keyed by feature name, one row a record."""

TEXT = np.dtypes.StringDType()

_CACHED_ITEMS = 1 << 12


def search_sorted(table: Array, values: Array, side: Literal["left", "right"] = "left") -> Ints:
    """Returns what np.searchsorted does, several times sooner for many values in no order."""
    if min(len(table), len(values)) < _CACHED_ITEMS:
        return table.searchsorted(values, side)
    order, found = np.argsort(values), np.empty(len(values), np.int64)
    found[order] = table.searchsorted(values[order], side)
    return found


def numbered(texts: Array) -> tuple[list[str], Ints]:
    """Returns the distinct texts in order of appearance, and each element's number among them."""
    listed = texts.tolist()
    numbers = {text: number for number, text in enumerate(dict.fromkeys(listed))}
    return list(numbers), np.fromiter(map(numbers.__getitem__, listed), np.int64, len(listed))


def salted_hash(salt: str, *columns: Array) -> Array:
    """Returns a well-mixed uint64 for each row of whole numbers."""
    state = np.full(len(columns[0]), text_hashes([salt])[0])
    for column in columns:
        state ^= column.astype(np.uint64)
        for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):  # SplitMix64
            state ^= state >> np.uint64(shift)
            state *= np.uint64(factor)
        state ^= state >> np.uint64(31)
    return state


def text_hashes(texts: Sequence[str]) -> Array:
    """Returns a uint64 for each text."""
    return np.array([xxhash.xxh3_64_intdigest(text.encode()) for text in texts], np.uint64)


def run_starts(*columns: Array) -> Ints:
    """Returns the first row of each run of equal rows."""
    is_new = np.zeros(len(columns[0]), bool)
    is_new[:1] = True
    for column in columns:
        is_new[1:] |= column[1:] != column[:-1]
    return np.flatnonzero(is_new)


def connected(count: int, one: Array, other: Array) -> Ints:
    """Returns, for each of `count` items, the lowest item that a path of links joins it to."""
    root = np.arange(count)
    while len(one):
        np.minimum.at(root, np.maximum(one, other), np.minimum(one, other))
        while not np.array_equal(above := root[root], root):
            root = above
        one, other = root[one], root[other]
        one, other = one[one != other], other[one != other]
    return root


def breadth_first(count: int, source: Array, target: Array, roots: Ints) -> tuple[Ints, Ints]:
    """Walks one-way links from each root in turn. Returns the items as met, and how far."""
    neighbours = target[np.argsort(source, kind="stable")].tolist()
    edges = [0, *np.cumsum(np.bincount(source, minlength=count)).tolist()]
    distance, met = [-1] * count, []
    for root in roots.tolist():
        distance[root], queue = 0, [root]
        for item in queue:
            for near in neighbours[edges[item] : edges[item + 1]]:
                if distance[near] < 0:
                    distance[near] = distance[item] + 1
                    queue.append(near)
        met += queue
    order = np.array(met, np.int64)
    return order, np.array(distance)[order]
