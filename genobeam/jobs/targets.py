"""Puts binned tracks into records, and checks them on their way back."""

import logging
import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Self

import numpy as np

from genobeam import storage
from genobeam.arrays import Array, Columns, Ints, salted_hash
from genobeam.dataset.manifest import Manifest
from genobeam.dataset.output import Output
from genobeam.errors import InputError, Notes, quote, some
from genobeam.jobs.plan import check_record_size
from genobeam.jobs.source import Advance, FeatureSource, Shard, Task
from genobeam.records.batches import Batch
from genobeam.records.feature import place_of
from genobeam.records.schema import Record
from genobeam.storage import cache
from genobeam.tracks import cached
from genobeam.tracks.bin_cache import BinCache
from genobeam.tracks.binning import Binner, Rules
from genobeam.tracks.discovery import measured_contigs, survey
from genobeam.tracks.formats import open_track
from genobeam.tracks.grid import Grid
from genobeam.tracks.spec import Track
from genobeam.tracks.strands import check_reversible
from genobeam.tracks.table import in_order_of
from genobeam.validation import plain_targets
from genobeam.validation.checks import Check, Mismatch
from genobeam.validation.plain_targets import TargetHashes, are_worthwhile

_BATCH_BYTES = 32 << 20
_BOUNDS_BYTES = 128 << 20
_SAMPLED_TRACKS = 3


@dataclass
class Tracks(FeatureSource):
    """Binned tracks, which are the last channels of the feature `name`.

    They are all of its channels, unless `convert` has copied some that come before them.
    """

    name: str
    bins: BinCache

    def make(self, shard: Shard, made: Iterator[Batch]) -> Iterator[Batch]:
        forward, pairs = self._read(shard), [track.spec.strand_pair for track in self.bins.tracks]
        for batch in made:
            targets = [on_strand(next(forward), strand, pairs) for strand in batch["strand"]]
            if self.name in batch:
                targets = list(map(np.hstack, zip(batch[self.name], targets, strict=True)))
            yield batch | {self.name: targets}

    def _read(self, shard: Shard) -> Iterator[Array]:
        bins = self.bins
        bins.catch_up(shard.number)
        step = max(1, _BATCH_BYTES // (bins.itemsize * bins.grid.bins * len(bins.tracks)))
        for at in range(0, shard.count, step):
            yield from bins.read(shard.first + at, min(step, shard.count - at))

    @contextmanager
    def checker(self, shard: Shard, rows: Columns, deep: bool) -> Iterator[Check]:
        check, own = TargetsChecker(self.bins, shard, deep).check, -len(self.bins.tracks)
        yield lambda index, record: check(index, record[self.name][:, own:], record["strand"])

    @property
    def scratch(self) -> str:
        return self.bins.root

    def claimed(self, output: Output, in_output: bool) -> AbstractContextManager[object]:
        bins = self.bins
        if in_output:
            bins.root = output.work("tracks")
        bins.drafts = storage.join(bins.root, "drafts", cache.key(output.folder))
        storage.remove_tree(bins.drafts)
        is_in_cache = bins.root == cache.path("tracks") and not storage.is_remote(bins.root)
        return cached.in_use(bins.folder) if is_in_cache else nullcontext()

    def schedule(self, workers: int) -> None:
        self.bins.schedule(workers)

    def tasks(self) -> list[Task]:
        bins, numbers = self.bins, range(len(self.bins.tasks))
        sizes, row_bytes = map(bins.task_size, numbers), bins.itemsize * bins.grid.bins
        return [
            Task(
                partial(bins.run, number),
                size,
                math.ceil(size * row_bytes * bins.stored_share),
                bins.folder,
                bins.root,
            )
            for number, size in zip(numbers, sizes, strict=True)
        ]

    def settled(self, manifest: Manifest) -> tuple[Manifest, Self]:
        """Makes the feature float32 if float16 would misstate it, and counts its saturated bins."""
        bins, schema = self.bins, manifest.record_schema
        (peaks, saturated), notes = bins.extremes(), Notes(warnings=manifest.coded_warnings)
        if unfit := np.flatnonzero(bins.rules.needs_float32(peaks)).tolist():
            named = [f"{bins.tracks[at].spec.identifier} (up to {peaks[at]:,.7g})" for at in unfit]
            notes.warn("float32-targets", float32_warning(named))
            bins = bins.widened()
        if bins.rules.dtype == "float32":
            schema = schema.widened(self.name)
            check_record_size(sum(feature.size for feature in schema.features.values()))
        counts = manifest.saturated + [0] * (len(manifest.tracks) - len(manifest.saturated))
        counts[self._positions(manifest)] = saturated.tolist()
        channels = schema.features[self.name].tracks
        if hit := [
            f"{manifest.tracks[n].identifier} ({counts[n]:,})" for n in channels if counts[n]
        ]:
            notes.warn(
                "saturated-bins",
                f"Bins beyond float16's range are stored as 65504: {some(hit)}. To keep their "
                "values, build without --target-dtype float16 and --bit-compatible.",
            )
        manifest = manifest.model_copy(update={"record_schema": schema, "saturated": counts})
        return manifest.with_warnings(notes.warnings), replace(self, bins=bins)

    def use_recorded_rules(self, manifest: Manifest) -> None:
        """Takes each track's rule from the manifest. The table says only where its file is now."""
        bins, own = self.bins, self._positions(manifest)
        recorded, dtype = manifest.tracks[own], manifest.record_schema.features[self.name].dtype
        if any(manifest.saturated[own]):
            bins.rules = replace(bins.rules, saturates=True)
        elif dtype == "float32" and not bins.rules.saturates:
            bins.rules = bins.rules.widened()
        places = in_order_of(recorded, [track.spec for track in bins.tracks])
        unmatched = iter(sorted(set(range(len(recorded))).difference(places.values())))
        tracks = []
        for at, spec in enumerate(recorded):
            track = bins.tracks[places[at] if at in places else next(unmatched)]
            paths = {"file": track.spec.file, "reads": track.spec.reads}  # `reads` names barcodes
            pair = {"strand_pair": spec.strand_pair - own.start}
            tracks.append(track._replace(spec=spec.model_copy(update=paths | pair)))
        bins.tracks = tracks

    @property
    def check_ahead_size(self) -> int:
        return len(self.bins.tracks) * len(self.bins.start) if are_worthwhile(self.bins) else 0

    def check_ahead(self, threads: int, advance: Advance) -> None:
        """Reads each track once for all shards."""
        if self.check_ahead_size:
            self.bins.hashes = TargetHashes(self.bins, range(len(self.bins.start)))
            self.bins.hashes.derive(threads, advance)

    def _positions(self, manifest: Manifest) -> slice:
        """Returns where its tracks are among the manifest's."""
        stop = manifest.record_schema.features[self.name].tracks.stop
        return slice(stop - len(self.bins.tracks), stop)


def on_strand(target: Array, strand: object, pairs: list[int]) -> Array:
    """Returns the (bins, tracks) of the plus strand as a window on this strand has them."""
    return target[::-1].take(pairs, axis=1) if strand == "-" else target


def settle_dtype(manifest: Manifest, store: BinCache) -> tuple[Manifest, BinCache]:  # TRANSITION
    manifest, tracks = Tracks("target", store).settled(manifest)
    return manifest, tracks.bins


def float32_warning(unfit: list[str]) -> str:
    return (
        f"The targets are float32, since float16 cannot hold {some(unfit)}. Loaders written for "
        "Basenji's files expect float16. For those, give the tracks a scale or a clip in a targets "
        "table, or give --target-dtype float16, which limits bins to 65,504."
    )


class ShardTargets:
    def __init__(self, store: BinCache, shard: Shard) -> None:
        self._pairs = [track.spec.strand_pair for track in store.tracks]
        self._forward = self._read(store, shard)

    def take(self, strand: str) -> Array:
        """The next record's (bins, tracks), turned to its strand."""
        target = next(self._forward)
        return target[::-1].take(self._pairs, axis=1) if strand == "-" else target

    @staticmethod
    def _read(store: BinCache, shard: Shard) -> Iterator[Array]:
        store.catch_up(shard.number)
        step = max(1, _BATCH_BYTES // (store.itemsize * store.grid.bins * len(store.tracks)))
        for at in range(0, shard.count, step):
            yield from store.read(shard.first + at, min(step, shard.count - at))


class TargetsChecker:
    """Compares a shard's targets with per-base values. Records must come in their order."""

    def __init__(self, store: BinCache, shard: Shard, deep: bool) -> None:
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


_log = logging.getLogger("genobeam")


@dataclass
class WindowBinner:
    grid: Grid
    """With any number of bins: that follows from each window's length."""
    rules: Rules
    tracks: Sequence[Track]
    crop: int
    _surveyed: set[int] = field(default_factory=set)
    _warned: set[str] = field(default_factory=set)

    def targets(self, windows: Sequence[Record]) -> list[Array]:
        """The (bins, tracks) of each window on its strand, in the dtype that it alone needs."""
        if any(window.get("strand") == "-" for window in windows):
            check_reversible([track.spec for track in self.tracks], "A window on the minus strand")
        by_bins = defaultdict(list)
        for at, window in enumerate(windows):
            by_bins[self._bins(window)].append(at)
        found: dict[int, Array] = {}
        for bins, places in by_bins.items():
            found.update(
                zip(places, self._binned([windows[at] for at in places], bins), strict=True)
            )
        pairs = [track.spec.strand_pair for track in self.tracks]
        return [
            found[at][::-1].take(pairs, axis=1) if window.get("strand") == "-" else found[at]
            for at, window in enumerate(windows)
        ]

    def _bins(self, window: Record) -> int:
        span = int(window["end"]) - int(window["start"]) - 2 * self.crop
        if span < 1 or span % self.grid.width:
            raise InputError(
                f"With crop={self.crop}, {place_of(window)} has no labelled span of whole bins of "
                f"{self.grid.width} bp."
            )
        return span // self.grid.width

    def _binned(self, windows: list[Record], bins: int) -> list[Array]:
        contig = np.array([self._contig(window) for window in windows])
        start = np.array([int(window["start"]) + self.crop for window in windows])
        if not self._surveyed.issuperset(contig.tolist()):
            survey(self.tracks, self.grid.contigs, contig, notes := Notes())
            if not (is_measured := measured_contigs(self.tracks, self.grid.contigs)[contig]).all():
                raise InputError(
                    f"No track has the contig of {place_of(windows[int(is_measured.argmin())])}, "
                    "so its targets would be false. Filter such windows out before AddTargets."
                )
            self._surveyed.update(contig.tolist())
            for warning in notes.warnings:
                _log.warning("%s", warning)
        binned, unfit = self._bin(self.rules, bins, contig, start)
        targets = list(binned)
        if len(unfit):
            self._warn_once(float32_warning(["the bins of some windows"]))
            wide, _ = self._bin(self.rules.widened(), bins, contig[unfit], start[unfit])
            for at, target in zip(unfit.tolist(), wide, strict=True):
                targets[at] = target
        return targets

    def _bin(self, rules: Rules, bins: int, contig: Ints, start: Ints) -> tuple[Array, Ints]:
        """The (windows, bins, tracks), and the windows that need float32."""
        order, grid = np.lexsort([start, contig]), replace(self.grid, bins=bins)
        binner = Binner(grid, rules, contig[order], start[order], peak_of_each=True)
        values = np.empty((len(order), bins, len(self.tracks)), rules.dtype)
        is_unfit = np.zeros(len(order), bool)
        for column, track in enumerate(self.tracks):
            with track.file.held_still(), open_track(track, grid.contigs) as file:
                values[order, :, column], extremes = binner.bin(file, track.spec)
            is_unfit[order] |= rules.needs_float32(np.asarray(extremes.peak))
            if extremes.saturated:
                self._warn_once(f"{track.spec.identifier} has bins that are limited to 65,504.")
        return values, np.flatnonzero(is_unfit)

    def _warn_once(self, warning: str) -> None:
        if warning not in self._warned:
            self._warned.add(warning)
            _log.warning("%s", warning)

    def _contig(self, window: Record) -> int:
        if (contig := self.grid.contigs.find(str(window["chrom"]))) is None:
            raise InputError(f"The FASTA has no contig for {place_of(window)}.")
        return contig
