"""Binned tracks on their way into records, and their check on the way back."""

from collections.abc import Iterator

import numpy as np

from genobeam.core.arrays import Array
from genobeam.errors import quote
from genobeam.jobs.source import Shard
from genobeam.tracks.formats import open_track
from genobeam.tracks.store import TrackStore
from genobeam.validation import plain_targets
from genobeam.validation.checks import Mismatch
from genobeam.windows.order import salted_hash

_BATCH_BYTES = 32 << 20
_SAMPLED_TRACKS = 3


class ShardTargets:
    def __init__(self, store: TrackStore, shard: Shard) -> None:
        self._pairs = [track.spec.strand_pair for track in store.tracks]
        self._forward = self._read(store, shard)

    def take(self, strand: str) -> Array:
        """The next record's (bins, tracks), turned to its strand."""
        target = next(self._forward)
        return target[::-1].take(self._pairs, axis=1) if strand == "-" else target

    @staticmethod
    def _read(store: TrackStore, shard: Shard) -> Iterator[Array]:
        step = max(1, _BATCH_BYTES // (2 * store.grid.bins * len(store.tracks)))
        for at in range(0, shard.count, step):
            yield from store.read(shard.first + at, min(step, shard.count - at))


def check(store: TrackStore, row: int, target: Array, strand: str, deep: bool) -> None:
    """Compares the (bins, tracks) of the dataset's record number `row` with per-base values."""
    grid, contig, start = store.grid, int(store.contig[row]), int(store.start[row])
    columns = np.argsort(salted_hash(str(row), np.arange(len(store.tracks))))
    for column in columns[: None if deep else _SAMPLED_TRACKS].tolist():
        stored, track = target[:, column], store.tracks[column]
        if strand == "-":
            stored, track = stored[::-1], store.tracks[track.spec.strand_pair]
        with open_track(track.file, grid.contigs) as file:
            low, high = plain_targets.bounds(file, track.spec, grid, store.rules, contig, start)
        if (wrong := ~((low <= stored) & (stored <= high))).any():
            at = int(wrong.argmax())
            raise Mismatch(
                f"track {quote(track.spec.identifier)} is {stored[at]} at "
                f"{grid.contigs.names[contig]}:{start + at * grid.width}, where its "
                f"file gives {low[at]}. If this recurs, run 'genobeam cache --clear'"
            )
