"""Works out the targets of many records in the genome's order, and keeps only their hashes.

Records are shuffled, so checking each in turn would read every block of a track many times. A
record whose hash differs may still be right to within rounding, so it is then checked bin by bin.
"""

import itertools
from collections import defaultdict
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import numpy as np

from genobeam.core.arrays import Array, Bools, Ints
from genobeam.tracks.formats import open_track
from genobeam.tracks.formats.base import TrackFile
from genobeam.tracks.store import TrackStore
from genobeam.tracks.transforms import TrackSpec
from genobeam.validation import plain_targets

_MOST_HASHES = 1 << 24
"""Where records times tracks are more than this, tracks share a hash."""
_BATCH_BASES = 1 << 21
_TASK_BATCHES = 32
_FEW_BINS = 128


def are_worthwhile(store: TrackStore) -> bool:
    """Returns whether most right records would have the hash that is worked out for them.

    Under --bit-compatible, float32 now and then changes the last bit of a bin, and basenji2's
    float16 often does.
    """
    rules = store.rules
    return not rules.bit_compatible or (
        store.grid.bins <= _FEW_BINS and rules.transform != "basenji2"
    )


class _Batch(NamedTuple):
    """Windows of one contig."""

    rows: Ints
    contig: int
    starts: Ints
    is_plain: Bools
    """Whether each window's bins depend on their own bases alone."""
    marks: Array | None
    """The unmappable bins, as packed bits, where they are clipped."""


class TargetHashes:
    """The hashes that some consecutive records' targets should have, once `derive` has run."""

    def __init__(self, store: TrackStore, rows: range) -> None:
        self._store, self._rows, tracks = store, rows, len(store.tracks)
        self._pairs = [track.spec.strand_pair for track in store.tracks]
        groups = min(tracks, max(1, _MOST_HASHES // max(len(rows), 1)))
        self._groups = np.arange(tracks) * groups // tracks
        self._group_starts = self._groups.searchsorted(np.arange(groups))
        self._hashes = np.zeros((len(rows), groups), np.uint64)
        # The hash is a weighted sum, so tracks can be added to it in any order.
        weights = np.random.default_rng(0).integers(0, 2**64, store.grid.bins + tracks, np.uint64)
        self._track_weights, self._bin_weights = np.split(weights | np.uint64(1), [tracks])

    def derive(self, threads: int = 1, advance: Callable[[int], None] = lambda done: None) -> None:
        """Reads each file once. `advance` hears of tracks times records."""
        by_file, batches = defaultdict(list), list(self._batches())
        for number, track in enumerate(self._store.tracks):
            by_file[track.reading].append(number)
        parts = [batches[at : at + _TASK_BATCHES] for at in range(0, len(batches), _TASK_BATCHES)]
        pool = ThreadPoolExecutor(threads)
        try:
            tasks = itertools.product(by_file.values(), parts)
            for numbers, rows, hashes in pool.map(lambda task: self._hash(*task), tasks):
                for number, column in zip(numbers, hashes, strict=True):
                    self._hashes[rows - self._rows.start, self._groups[number]] += column
                advance(hashes.size)
        finally:
            pool.shutdown(wait=False, cancel_futures=True)

    def doubtful(self, row: int, target: Array, strand: str) -> list[int]:
        """Returns the tracks in which a record's (bins, tracks) may differ from their files."""
        forward = target[::-1, self._pairs] if strand == "-" else target
        hashes = self._weighted(forward.T) * self._track_weights
        differs = (
            np.add.reduceat(hashes, self._group_starts) != self._hashes[row - self._rows.start]
        )
        return list(np.flatnonzero(differs[self._groups]).tolist())

    def _weighted(self, values: Array) -> Array:
        """Hashes each row of bins. The sign of a zero is ignored."""
        bits = values.view(f"u{values.itemsize}")
        return np.asarray(np.einsum("rb,b->r", bits * (bits << 1 > 0), self._bin_weights))

    def _batches(self) -> Iterator[_Batch]:
        store, grid = self._store, self._store.grid
        rows = np.asarray(self._rows, np.int64)
        rows = rows[np.lexsort((store.start[rows], store.contig[rows]))]
        size = max(1, _BATCH_BASES // grid.span)
        for own in np.split(rows, np.flatnonzero(np.diff(store.contig[rows])) + 1):
            for at in range(0, len(own), size):
                some = own[at : at + size]
                contig, starts, marks = int(store.contig[some[0]]), store.start[some], None
                is_plain = (starts >= 0) & (starts + grid.span <= grid.contigs.lengths[contig])
                lows = grid.contigs.offsets[contig] + starts
                begun = grid.blacklist.starts.searchsorted(lows + grid.span)
                is_plain &= begun == grid.blacklist.ends.searchsorted(lows, "right")
                if store.rules.unmappable_clip < 1:
                    marked = [
                        plain_targets.unmappable_bins(grid, contig, s) for s in starts.tolist()
                    ]
                    marks = np.packbits(marked, axis=1)
                yield _Batch(some, contig, starts, is_plain & (not store.rules.interpolate), marks)

    def _hash(self, numbers: list[int], batches: list[_Batch]) -> tuple[list[int], Ints, Array]:
        """Returns these tracks of one file, the batches' rows, and the (tracks, rows) hashes."""
        store, hashes = self._store, []
        specs = [store.tracks[number].spec for number in numbers]
        with open_track(store.tracks[numbers[0]], store.grid.contigs) as file:
            views = file.for_tracks(specs)
            for batch in batches:
                marked = np.zeros((1, 1), bool)
                if batch.marks is not None:
                    marked = np.unpackbits(batch.marks, axis=1, count=store.grid.bins).view(bool)
                pooled = self._pooled(views, specs, batch)
                hashes.append(
                    [
                        self._weighted(
                            plain_targets.nearest(own, spec, store.grid, store.rules, marked)
                        )
                        for spec, own in zip(specs, pooled, strict=True)
                    ]
                )
        rows = np.concatenate([batch.rows for batch in batches])
        return numbers, rows, np.hstack(hashes) * self._track_weights[numbers, None]

    def _pooled(self, files: list[TrackFile], specs: list[TrackSpec], batch: _Batch) -> list[Array]:
        """Returns each row's (windows, bins). Rows take turns, so that they share what is read."""
        grid, rules = self._store.grid, self._store.rules
        ways = [
            (file, spec.sign_first, plain_targets.pool_of(spec, rules))
            for file, spec in zip(files, specs, strict=True)
        ]
        examples = dict(zip(ways, specs, strict=True))
        pooled = {way: np.zeros((len(batch.rows), grid.bins)) for way in examples}
        if not files[0].match.held[batch.contig]:
            return [pooled[way] for way in ways]
        if batch.is_plain.any():
            starts, ends, places = _stretches(batch.starts[batch.is_plain], grid.bins, grid.width)
            for (file, is_turned, pool), values in pooled.items():
                bins = plain_targets.pooled(
                    file, rules, batch.contig, starts, ends, grid.width, pool, is_turned
                )
                windows = np.lib.stride_tricks.sliding_window_view(bins, grid.bins)
                values[batch.is_plain] = windows[places]
        for at in np.flatnonzero(~batch.is_plain).tolist():
            for way, spec in examples.items():
                start = int(batch.starts[at])
                bases = plain_targets.bases(way[0], spec, grid, rules, batch.contig, start)
                pooled[way][at] = getattr(np, way[2])(bases.reshape(grid.bins, -1), axis=1)
        return [pooled[way] for way in ways]


def _stretches(starts: Ints, bins: int, width: int) -> tuple[Ints, Ints, Ints]:
    """Joins windows that touch and whose bins line up.

    Returns the stretches' starts and ends, and each window's place among all their bins.
    """
    order = np.lexsort((starts, starts % width))
    starts, steps = starts[order], np.diff(starts[order])
    is_first = np.append(True, (steps % width != 0) | (steps > bins * width))
    places = np.empty(len(starts), np.int64)
    places[order] = np.append(0, np.where(is_first[1:], bins, steps // width).cumsum())
    return starts[is_first], starts[np.roll(is_first, -1)] + bins * width, places
