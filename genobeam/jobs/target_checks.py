"""Checks a shard's stored targets against validation's plain reading of the tracks."""

import numpy as np

from genobeam.arrays import Array, salted_hash
from genobeam.errors import quote
from genobeam.jobs.source import Shard
from genobeam.tracks.binning import TrackWindows
from genobeam.tracks.formats import open_track
from genobeam.tracks.spec import Track
from genobeam.validation import plain_targets, plain_totals
from genobeam.validation.checks import Mismatch
from genobeam.validation.plain_targets import TargetHashes, are_worthwhile

_BOUNDS_BYTES = 128 << 20
_SAMPLED_TRACKS = 3


def record_bytes(targets: TrackWindows) -> int:
    """Returns the size of one record's bins of these tracks."""
    return targets.itemsize * targets.grid.bins * len(targets.tracks)


class TargetChecker:
    """Compares a shard's targets with per-base values. Records must come in their order."""

    def __init__(
        self, targets: TrackWindows, shard: Shard, deep: bool, hashes: TargetHashes | None
    ) -> None:
        self._targets, self._shard, self._deep = targets, shard, deep
        self._rows = range(0)
        self._bounds: dict[int, Array] = {}
        """For each track that is checked, (rows, 2, bins): the least and the greatest values."""
        groups = plain_totals.groups(targets.tracks, deep)
        own, records = range(shard.first, shard.first + shard.count), len(targets.start)
        self._totals = [
            each for at, each in enumerate(groups) if at * records // len(groups) in own
        ]
        """This shard's share of the tracks whose sums over the genome are yet to be checked."""
        self._hashes = hashes
        if deep and hashes is None and are_worthwhile(targets):
            self._hashes = TargetHashes(targets, range(shard.first, shard.first + shard.count))
            self._hashes.derive()

    def check(self, index: int, target: Array, strand: str) -> None:
        """Checks the (bins, tracks) of the record at this place in the shard."""
        targets, row = self._targets, self._shard.first + index
        if self._hashes is not None:
            self._rows, doubtful = range(row, row + 1), self._hashes.doubtful(row, target, strand)
            self._bounds = {number: self._derive(targets.tracks[number]) for number in doubtful}
        elif row not in self._rows:
            self._derive_from(row)
        while self._totals:
            plain_totals.check(targets.tracks, self._totals.pop(), targets.grid.contigs)
        for number, bounds in self._bounds.items():
            spec = targets.tracks[number].spec
            stored = target[::-1, spec.strand_pair] if strand == "-" else target[:, number]
            low, high = bounds[row - self._rows.start]
            if (wrong := ~((low <= stored) & (stored <= high))).any():
                at = int(wrong.argmax())
                name = targets.grid.contigs.names[targets.contig[row]]
                raise Mismatch(
                    f"track {quote(spec.identifier)} is {stored[at]} at "
                    f"{name}:{targets.start[row] + at * targets.grid.width}, where its "
                    f"file gives {low[at]}. If this recurs, run 'genobeam cache --clear'"
                )

    def _derive_from(self, row: int) -> None:
        """Derives the bounds for a row. A deep check works ahead, to open each track less often."""
        targets = self._targets
        numbers = np.argsort(salted_hash(str(row), np.arange(len(targets.tracks))))
        if self._deep:
            step = max(1, _BOUNDS_BYTES // (2 * record_bytes(targets)))
            self._rows = range(row, min(row + step, self._shard.first + self._shard.count))
        else:
            self._rows, numbers = range(row, row + 1), numbers[:_SAMPLED_TRACKS]
        self._bounds.clear()
        for number in sorted(numbers.tolist()):
            self._bounds[number] = self._derive(targets.tracks[number])

    def _derive(self, track: Track) -> Array:
        targets, grid = self._targets, self._targets.grid
        bounds = np.empty((len(self._rows), 2, grid.bins), targets.rules.dtype)
        with open_track(track, grid.contigs) as file:
            for at, row in enumerate(self._rows):
                window = int(targets.contig[row]), int(targets.start[row])
                low, high = plain_targets.bounds(file, track.spec, grid, targets.rules, *window)
                bounds[at, 0], bounds[at, 1] = low, high
        return bounds
