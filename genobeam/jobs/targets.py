"""Binned tracks on their way into records, and their check on the way back."""

from collections.abc import Iterator

import numpy as np

from genobeam.core.arrays import Array
from genobeam.dataset.manifest import Manifest
from genobeam.errors import quote, some
from genobeam.jobs.plan import check_record_size
from genobeam.jobs.source import Shard
from genobeam.tracks.formats import open_track
from genobeam.tracks.store import TrackStore
from genobeam.tracks.track import Track
from genobeam.validation import plain_targets
from genobeam.validation.checks import Mismatch
from genobeam.validation.target_hashes import TargetHashes, are_worthwhile
from genobeam.windows.order import salted_hash

_BATCH_BYTES = 32 << 20
_BOUNDS_BYTES = 128 << 20
_SAMPLED_TRACKS = 3


def settle_dtype(manifest: Manifest, store: TrackStore) -> tuple[Manifest, TrackStore]:
    """Makes a job's targets float32 if float16 would misstate them. All must have been binned."""
    peaks, saturated = store.extremes()
    schema, warnings = manifest.record_schema, list(manifest.warnings)
    if unfit := np.flatnonzero(store.rules.needs_float32(peaks)).tolist():
        named = [f"{store.tracks[at].spec.identifier} (up to {peaks[at]:,.7g})" for at in unfit]
        warnings.append(float32_warning(named))
        store = store.widened()
    if store.rules.dtype == "float32":
        schema = schema.widened(schema.target or "")
        check_record_size(sum(feature.size for feature in schema.features.values()))
    counts = manifest.saturated + saturated.tolist()  # the tracks that were binned come last
    if hit := [
        f"{t.identifier} ({n:,})" for t, n in zip(manifest.tracks, counts, strict=True) if n
    ]:
        warnings.append(
            f"Bins beyond float16's range are stored as 65504: {some(hit)}. To keep their values, "
            "build without --target-dtype float16 and --bit-compatible."
        )
    settled = {"record_schema": schema, "saturated": counts, "warnings": warnings}
    return manifest.model_copy(update=settled), store


def float32_warning(unfit: list[str]) -> str:
    return (
        f"The targets are float32, since float16 cannot hold {some(unfit)}. Loaders written for "
        "Basenji's files expect float16. For those, give the tracks a scale or a clip in a targets "
        "table, or give --target-dtype float16, which limits bins to 65,504."
    )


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
        store.catch_up(shard.number)
        step = max(1, _BATCH_BYTES // (store.itemsize * store.grid.bins * len(store.tracks)))
        for at in range(0, shard.count, step):
            yield from store.read(shard.first + at, min(step, shard.count - at))


class TargetsChecker:
    """Compares a shard's targets with per-base values. Records must come in their order."""

    def __init__(self, store: TrackStore, shard: Shard, deep: bool) -> None:
        self._store, self._shard, self._deep = store, shard, deep
        self._rows = range(0)
        self._bounds: dict[int, Array] = {}
        """For each track that is checked, (rows, 2, bins): the least and the greatest values."""
        self._hashes = None
        if deep and are_worthwhile(store):
            self._hashes = store.hashes
            if self._hashes is None:
                self._hashes = TargetHashes(store, range(shard.first, shard.first + shard.count))
                self._hashes.derive()

    def check(self, index: int, target: Array, strand: str) -> None:
        """Takes the (bins, tracks) of the record at this place in the shard."""
        store, row = self._store, self._shard.first + index
        if self._hashes is not None:
            self._rows, doubtful = range(row, row + 1), self._hashes.doubtful(row, target, strand)
            self._bounds = {number: self._derive(store.tracks[number]) for number in doubtful}
        elif row not in self._rows:
            self._derive_from(row)
        for number, bounds in self._bounds.items():
            spec = store.tracks[number].spec
            stored = target[::-1, spec.strand_pair] if strand == "-" else target[:, number]
            low, high = bounds[row - self._rows.start]
            if (wrong := ~((low <= stored) & (stored <= high))).any():
                at = int(wrong.argmax())
                name = store.grid.contigs.names[store.contig[row]]
                raise Mismatch(
                    f"track {quote(spec.identifier)} is {stored[at]} at "
                    f"{name}:{store.start[row] + at * store.grid.width}, where its "
                    f"file gives {low[at]}. If this recurs, run 'genobeam cache --clear'"
                )

    def _derive_from(self, row: int) -> None:
        """A deep check works ahead, track by track, so that it opens each for many records."""
        store = self._store
        numbers = np.argsort(salted_hash(str(row), np.arange(len(store.tracks))))
        if self._deep:
            step = max(
                1, _BOUNDS_BYTES // (2 * store.itemsize * store.grid.bins * len(store.tracks))
            )
            self._rows = range(row, min(row + step, self._shard.first + self._shard.count))
        else:
            self._rows, numbers = range(row, row + 1), numbers[:_SAMPLED_TRACKS]
        self._bounds.clear()
        for number in sorted(numbers.tolist()):
            self._bounds[number] = self._derive(store.tracks[number])

    def _derive(self, track: Track) -> Array:
        store, grid = self._store, self._store.grid
        bounds = np.empty((len(self._rows), 2, grid.bins), store.rules.dtype)
        with open_track(track, grid.contigs) as file:
            for at, row in enumerate(self._rows):
                window = int(store.contig[row]), int(store.start[row])
                low, high = plain_targets.bounds(file, track.spec, grid, store.rules, *window)
                bounds[at, 0], bounds[at, 1] = low, high
        return bounds
