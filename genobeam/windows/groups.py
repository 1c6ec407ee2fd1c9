"""Arithmetic on runs and linked sets, for whole arrays at a time."""

import numpy as np

from genobeam.core.arrays import Array, Ints


def expand(firsts: Array, counts: Array) -> tuple[Ints, Ints]:
    """For ranges laid end to end: the range that each item is from, and its value."""
    owner = np.repeat(np.arange(len(counts)), counts)
    return owner, np.arange(len(owner)) + (firsts - np.cumsum(counts) + counts)[owner]


def run_starts(*columns: Array) -> Ints:
    """The rows that differ from the row before them, and the first."""
    is_new = np.zeros(len(columns[0]), bool)
    is_new[:1] = True
    for column in columns:
        is_new[1:] |= column[1:] != column[:-1]
    return np.flatnonzero(is_new)


def connected(count: int, one: Array, other: Array) -> Ints:
    """For each of `count` items, the lowest item that a path of links joins it to."""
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
