"""Several files as one track, whose bases are a weighted sum of theirs."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from functools import reduce
from typing import NamedTuple, TypeVar

import numpy as np

from genobeam.arrays import Array, Ints, run_starts
from genobeam.intervals import ranges
from genobeam.tracks.formats.base import RunsFile, TrackFile
from genobeam.tracks.formats.plain import Steps
from genobeam.tracks.formats.runs import INFINITY, Runs
from genobeam.tracks.spec import TrackSpec

T = TypeVar("T")


class Member(NamedTuple):
    """An open file of a merged track."""

    file: TrackFile
    weight: float
    blamed: Callable[[], AbstractContextManager[None]]
    """Names the file in any failure to read it."""


class Merged(RunsFile):
    """Replicates. A base is uncovered only if it is in all of them, and otherwise counts as 0."""

    def __init__(self, members: Sequence[Member]) -> None:
        self._members, files = members, [member.file for member in members]
        self.match = replace(files[0].match, held=np.any([f.match.held for f in files], axis=0))
        if any(isinstance(file, RunsFile) and file.between_runs == 0 for file in files):
            self.between_runs = 0.0

    def for_tracks(self, tracks: Sequence[TrackSpec]) -> list[TrackFile]:
        members: list[list[Member]] = [[] for _ in tracks]
        for at, (file, _, blamed) in enumerate(self._members):
            views = file.for_tracks([track.replicate(at) for track in tracks])
            for own, view, track in zip(members, views, tracks, strict=True):
                own.append(Member(view, track.merged[at].weight, blamed))
        return list(map(Merged, members))

    def runs(self, contig: int, starts: Ints, ends: Ints) -> Runs:
        parts = list(self._each(contig, lambda file: file.runs(contig, starts, ends)))
        edges = np.concatenate([side for runs, _ in parts for side in runs[:2]])
        edges.sort(kind="stable")  # quick, since it merges sorted lists
        edges = edges[run_starts(edges)]
        values, is_covered = np.zeros(len(edges)), np.zeros(len(edges), bool)
        for runs, weight in parts:
            firsts = edges.searchsorted(runs.starts)
            counts = np.where(np.isnan(runs.values), 0, edges.searchsorted(runs.ends) - firsts)
            own = runs.values.astype(np.float64).clip(-INFINITY, INFINITY)
            values[pieces := ranges(firsts, counts)] += np.repeat(weight * own, counts)
            is_covered[pieces] = True
        covered = np.flatnonzero(is_covered)
        return Runs(edges[covered], edges[covered + 1], values[covered])

    def bins(self, contig: int, starts: Ints, ends: Ints, width: int, pool: str) -> Array:
        if pool != "sum" or not all(isinstance(each.file, RunsFile) for each in self._members):
            return super().bins(contig, starts, ends, width, pool)
        parts = self._each(contig, lambda file: file.bins(contig, starts, ends, width, pool))
        return np.asarray(sum(weight * np.asarray(bins) for bins, weight in parts))

    def plain_bases(self, contig: int, start: int, end: int) -> Array:
        return _plain_sum(self._each(contig, lambda file: file.plain_bases(contig, start, end)))

    def plain_steps(self, contig: int, starts: Ints, ends: Ints) -> Steps | None:
        found = list(self._each(contig, lambda file: file.plain_steps(contig, starts, ends)))
        if len(parts := [(steps, weight) for steps, weight in found if steps]) < len(found):
            return None
        positions = np.sort(np.concatenate([steps.positions for steps, _ in parts]))
        levels = (
            (steps.levels[steps.positions.searchsorted(positions, "right") - 1], weight)
            for steps, weight in parts
        )
        return Steps(positions, _plain_sum(levels))

    def _each(self, contig: int, read: Callable[[TrackFile], T]) -> Iterator[tuple[T, float]]:
        """Yields what is read from each file that has the contig, with its weight."""
        for file, weight, blamed in self._members:
            if file.match.held[contig]:
                with blamed():
                    found = read(file)
                yield found, weight


def _plain_sum(parts: Iterator[tuple[Array, float]]) -> Array:
    def add(total: Array, more: Array) -> Array:
        return np.where(np.isnan(total), more, total + np.nan_to_num(more))

    return reduce(add, (weight * values.clip(-INFINITY, INFINITY) for values, weight in parts))
