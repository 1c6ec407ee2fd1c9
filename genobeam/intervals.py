"""Coordinates. Everywhere in genobeam they are 0-based, with the end excluded."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np

from genobeam.arrays import Bools, Ints, search_sorted

_NOWHERE = np.iinfo(np.int64).max


@dataclass(frozen=True)
class Spans:
    """A set of positions on one axis, as sorted intervals that do not touch."""

    starts: Ints
    ends: Ints

    @classmethod
    def union(cls, starts: Ints | Sequence[int] = (), ends: Ints | Sequence[int] = ()) -> Self:
        first, last = np.asarray(starts, np.int64), np.asarray(ends, np.int64)
        filled = last > first
        first, last = first[filled], last[filled]
        if not len(first):
            return cls(first, last)
        first, reach = np.sort(first), np.sort(last)  # which end is whose makes no difference
        apart = first[1:] > reach[:-1]
        return cls(first[np.append(True, apart)], reach[np.append(apart, True)])

    def __len__(self) -> int:
        return len(self.starts)

    def covered(self, starts: Ints, ends: Ints) -> Ints:
        """How many positions of each interval are in the set."""
        return self._below(ends) - self._below(starts)

    def overlaps(self, starts: Ints, ends: Ints) -> Bools:
        following = self._starts_and_nowhere[search_sorted(self.ends, starts, "right")]
        return np.asarray(np.maximum(following, starts) < ends)

    def within(self, start: int, end: int) -> list[tuple[int, int]]:
        """The set's intervals, cut to `start..end` and counted from `start`."""
        hits = slice(np.searchsorted(self.ends, start, "right"), np.searchsorted(self.starts, end))
        return [
            (max(first, start) - start, min(last, end) - start)
            for first, last in zip(
                self.starts[hits].tolist(), self.ends[hits].tolist(), strict=True
            )
        ]

    def without(self, other: "Spans") -> "Spans":
        edges = np.unique(np.concatenate([self.starts, self.ends, other.starts, other.ends]))
        starts, ends = edges[:-1], edges[1:]
        kept = self.overlaps(starts, ends) & ~other.overlaps(starts, ends)
        return Spans.union(starts[kept], ends[kept])

    @cached_property
    def _starts_and_nowhere(self) -> Ints:
        return np.append(self.starts, _NOWHERE)

    @cached_property
    def _totals(self) -> Ints:
        return np.append(0, np.cumsum(self.ends - self.starts))

    def _below(self, positions: Ints) -> Ints:
        if not len(self):
            return np.zeros(len(positions), np.int64)
        begun = search_sorted(self.starts, positions)
        unreached = np.where(begun > 0, np.maximum(self.ends[begun - 1] - positions, 0), 0)
        return self._totals[begun] - unreached
