"""The feature source of binned tracks, with its check, and the binning of a pipeline's windows."""

import logging
import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Self

import numpy as np

from genobeam.arrays import Array, Columns, salted_hash
from genobeam.dataset.manifest import Manifest
from genobeam.dataset.output import Output
from genobeam.errors import InputError, Notes, quote, some
from genobeam.jobs.plan import check_record_size
from genobeam.jobs.source import Advance, FeatureSource, Shard, Task
from genobeam.records.batches import Batch
from genobeam.records.feature import place_of
from genobeam.records.schema import Record
from genobeam.tracks.bin_cache import BinCache
from genobeam.tracks.binning import Grid, Rules, TrackWindows, bin_windows
from genobeam.tracks.discovery import measured_contigs, survey
from genobeam.tracks.formats import open_track
from genobeam.tracks.spec import Track
from genobeam.tracks.strands import check_reversible
from genobeam.tracks.table import in_order_of
from genobeam.validation import plain_targets
from genobeam.validation.checks import Check, Mismatch
from genobeam.validation.plain_targets import TargetHashes, are_worthwhile

_BATCH_BYTES = 32 << 20
_BOUNDS_BYTES = 128 << 20
_SAMPLED_TRACKS = 3

_log = logging.getLogger("genobeam")


@dataclass
class Tracks(FeatureSource):
    """Binned tracks, which are the last channels of the feature `name`.

    They are all of its channels, unless `convert` has copied some that come before them.
    """

    name: str
    bins: BinCache
    hashes: TargetHashes | None = None
    """What `check_ahead` has derived for all records."""

    def make(self, shard: Shard, made: Iterator[Batch]) -> Iterator[Batch]:
        forward, pairs = self._read(shard), [track.spec.strand_pair for track in self.bins.tracks]
        for batch in made:
            targets = [_on_strand(next(forward), strand, pairs) for strand in batch["strand"]]
            if self.name in batch:
                targets = list(map(np.hstack, zip(batch[self.name], targets, strict=True)))
            yield batch | {self.name: targets}

    def _read(self, shard: Shard) -> Iterator[Array]:
        bins = self.bins
        bins.catch_up(shard.number)
        step = max(1, _BATCH_BYTES // (bins.itemsize * bins.grid.bins * len(bins.tracks)))
        for at in range(0, shard.count, step):
            yield from bins.read(shard.first + at, min(step, shard.count - at))

    def checker(self, shard: Shard, rows: Columns, deep: bool) -> AbstractContextManager[Check]:
        check, own = _Checker(self.bins, shard, deep, self.hashes).check, -len(self.bins.tracks)
        return nullcontext(
            lambda at, record: check(at, record[self.name][:, own:], record["strand"])
        )

    @property
    def scratch(self) -> str:
        return self.bins.root

    def scheduled(self, workers: int, output: Output | None, in_output: bool) -> Self:
        root = output.work("tracks") if output and in_output else None
        return replace(
            self, bins=self.bins.placed(workers, output.folder if output else None, root)
        )

    def tasks(self) -> list[Task]:
        bins, tasks = self.bins, []
        for number in range(len(bins.tasks)):
            size = bins.task_size(number)
            stored = math.ceil(size * bins.grid.bins * bins.itemsize * bins.stored_share)
            tasks.append(Task(partial(bins.run, number), size, stored, bins.folder, bins.root))
        return tasks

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

    def as_recorded(self, manifest: Manifest) -> Self:
        """Takes each track's rule from the manifest. The table says only where its file is now."""
        bins, own = self.bins, self._positions(manifest)
        recorded, dtype = manifest.tracks[own], manifest.record_schema.features[self.name].dtype
        rules = bins.rules
        if any(manifest.saturated[own]):
            rules = replace(rules, saturates=True)
        elif dtype == "float32" and not rules.saturates:
            rules = rules.widened()
        places = in_order_of(recorded, [track.spec for track in bins.tracks])
        unmatched = iter(sorted(set(range(len(recorded))).difference(places.values())))
        tracks = []
        for at, spec in enumerate(recorded):
            track = bins.tracks[places[at] if at in places else next(unmatched)]
            paths = {"file": track.spec.file, "reads": track.spec.reads}  # `reads` names barcodes
            pair = {"strand_pair": spec.strand_pair - own.start}
            tracks.append(track._replace(spec=spec.model_copy(update=paths | pair)))
        return replace(self, bins=replace(bins, rules=rules, tracks=tracks))

    @property
    def check_ahead_size(self) -> int:
        return len(self.bins.tracks) * len(self.bins.start) if are_worthwhile(self.bins) else 0

    def check_ahead(self, threads: int, advance: Advance) -> None:
        """Reads each track once for all shards."""
        if self.check_ahead_size:
            self.hashes = TargetHashes(self.bins, range(len(self.bins.start)))
            self.hashes.derive(threads, advance)

    def _positions(self, manifest: Manifest) -> slice:
        """Returns where its tracks are among the manifest's."""
        stop = manifest.record_schema.features[self.name].tracks.stop
        return slice(stop - len(self.bins.tracks), stop)


def _on_strand(target: Array, strand: object, pairs: list[int]) -> Array:
    """Returns the (bins, tracks) of the plus strand as a window on this strand has them."""
    return target[::-1].take(pairs, axis=1) if strand == "-" else target


def float32_warning(unfit: list[str]) -> str:
    """Returns the warning that these tracks or windows have made the targets float32."""
    return (
        f"The targets are float32, since float16 cannot hold {some(unfit)}. Loaders written for "
        "Basenji's files expect float16. For those, give the tracks a scale or a clip in a targets "
        "table, or give --target-dtype float16, which limits bins to 65,504."
    )


class _Checker:
    """Compares a shard's targets with per-base values. Records must come in their order."""

    def __init__(
        self, targets: TrackWindows, shard: Shard, deep: bool, hashes: TargetHashes | None
    ) -> None:
        self._targets, self._shard, self._deep = targets, shard, deep
        self._rows = range(0)
        self._bounds: dict[int, Array] = {}
        """For each track that is checked, (rows, 2, bins): the least and the greatest values."""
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
            step = max(
                1, _BOUNDS_BYTES // (2 * targets.itemsize * targets.grid.bins * len(targets.tracks))
            )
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


@dataclass
class WindowBinner:
    """Bins tracks for windows as they come, which is what `AddTargets` does. It has no cache."""

    grid: Grid
    """With any number of bins: that follows from each window's length."""
    rules: Rules
    tracks: Sequence[Track]
    crop: int
    _surveyed: set[int] = field(default_factory=set)
    _warned: set[str] = field(default_factory=set)

    def targets(self, windows: Sequence[Record]) -> list[Array]:
        """Returns each window's (bins, tracks) on its strand, in the dtype that it alone needs."""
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
        return [_on_strand(found[at], each.get("strand"), pairs) for at, each in enumerate(windows)]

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
        wanted = TrackWindows(replace(self.grid, bins=bins), self.rules, self.tracks, contig, start)
        values, peaks, saturated = bin_windows(wanted, peak_of_each=True)
        for track, count in zip(self.tracks, saturated.tolist(), strict=True):
            if count:
                self._warn_once(f"{track.spec.identifier} has bins that are limited to 65,504.")
        targets = [np.ascontiguousarray(target.T) for target in values]
        if len(unfit := np.flatnonzero(self.rules.needs_float32(peaks).any(axis=0))):
            self._warn_once(float32_warning(["the bins of some windows"]))
            again = replace(
                wanted, rules=self.rules.widened(), contig=contig[unfit], start=start[unfit]
            )
            for at, target in zip(unfit.tolist(), bin_windows(again).values, strict=True):
                targets[at] = np.ascontiguousarray(target.T)
        return targets

    def _warn_once(self, warning: str) -> None:
        if warning not in self._warned:
            self._warned.add(warning)
            _log.warning("%s", warning)

    def _contig(self, window: Record) -> int:
        if (contig := self.grid.contigs.find(str(window["chrom"]))) is None:
            raise InputError(f"The FASTA has no contig for {place_of(window)}.")
        return contig
