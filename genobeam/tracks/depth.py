"""Piles intervals up, in memory that grows with the bases they span and not with their number."""

import numpy as np

from genobeam.core.arrays import Array, Ints
from genobeam.tracks.runs import Runs

_MOST_WAITING = 1 << 17


class Depth:
    def __init__(self) -> None:
        self._edges: Ints = np.zeros(0, np.int64)
        self._steps: Ints = np.zeros(0, np.int64)
        """How the depth changes at each edge."""
        self._starts: list[Array] = []
        self._ends: list[Array] = []
        self._waiting = 0

    def add(self, starts: Array, ends: Array) -> None:
        """Takes intervals in any order. Empty ones count for nothing."""
        self._starts.append(starts)
        self._ends.append(ends)
        self._waiting += len(starts)
        if self._waiting > max(_MOST_WAITING, len(self._edges)):
            self._merge()

    def runs(self) -> Runs:
        """The depth wherever it is not 0."""
        self._merge()
        depths = np.cumsum(self._steps)
        covered = np.flatnonzero(depths)
        return Runs(self._edges[covered], self._edges[covered + 1], depths[covered].astype(float))

    def _merge(self) -> None:
        if not self._waiting:
            return
        starts, ends = (np.sort(np.concatenate(parts)) for parts in (self._starts, self._ends))
        edges = np.concatenate([self._edges, starts, ends])
        steps = np.concatenate([self._steps, np.repeat([1, -1], len(starts))])
        order = np.argsort(edges, kind="stable")  # quick, since it merges three sorted lists
        edges = edges[order]
        lasts = np.flatnonzero(np.append(edges[1:] != edges[:-1], True))
        self._edges = edges[lasts]
        self._steps = np.diff(np.cumsum(steps[order])[lasts], prepend=0)
        self._starts, self._ends, self._waiting = [], [], 0
