"""Resolves --targets, and makes the features that hold the binned tracks."""

from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple, Self

import numpy as np

from genobeam import storage
from genobeam.arrays import Array, Bools, Ints
from genobeam.dataset.manifest import Manifest
from genobeam.dataset.output import Output
from genobeam.errors import InputError, Notes, some
from genobeam.inputs import bed
from genobeam.inputs.contigs import Contigs
from genobeam.inputs.files import InputFile, identify
from genobeam.intervals import Spans
from genobeam.jobs.plan import check_record_size
from genobeam.jobs.source import Advance, PreparedSource, Reuse, Sample, Shard, Task
from genobeam.jobs.target_checks import TargetChecker, record_bytes
from genobeam.options.groups import BinOptions, JobOptions, TrackOptions
from genobeam.records.batches import Batch
from genobeam.records.schema import Axis, Schema, StoredFeature
from genobeam.storage import cache
from genobeam.tracks import discovery, outputs, totals
from genobeam.tracks.bin_cache import BinCache
from genobeam.tracks.binning import BLACKLIST_MARGIN, Grid, Rules
from genobeam.tracks.cells import by_cluster
from genobeam.tracks.counting import settled_cells, with_countings
from genobeam.tracks.discovery import identify_tracks, recognise_tracks, survey
from genobeam.tracks.merging import merged
from genobeam.tracks.spec import OUTPUT_COLUMNS, PATHS, TOTAL_COLUMNS, TRANSFORMS, Track, TrackSpec
from genobeam.tracks.strands import check_reversible
from genobeam.tracks.table import TargetRow, TargetsTable, in_order_of
from genobeam.tracks.table_reader import check_columns, read_targets
from genobeam.validation.checks import Check
from genobeam.validation.plain_targets import TargetHashes, are_worthwhile

_BATCH_BYTES = 32 << 20
_OPTIONAL = (*OUTPUT_COLUMNS, *TOTAL_COLUMNS, "merged", "barcodes_cluster")


@dataclass(frozen=True)
class Targets:
    """What --targets names: recognised tracks, their table, and the rules for their values."""

    tracks: list[Track]
    table: TargetsTable
    """With every row's settings complete."""
    rules: Rules
    inputs: dict[str, InputFile]
    written: TargetsTable
    """The table as the user gave it."""
    series: str | None = None
    """--out, by which the cache knows the bins of the job's earlier versions."""

    @property
    def digest(self) -> str:
        """A hash of the table's rows, less their paths."""
        rows = [spec.model_dump(mode="json", exclude=PATHS) for spec in self.table.tracks]
        return cache.key(list(map(_without_unused, rows)))[:16]

    @property
    def needs_totals(self) -> bool:
        """Whether the tracks must be read whole, for their depths or their non-zero means."""
        is_asked = self.table.has_column("nonzero_mean") or TRANSFORMS[self.rules.transform].heads
        return bool(is_asked or any(spec.depth for spec in self.table.tracks))

    def measured(self, contigs: Contigs) -> Self:
        """Returns the tracks with their `depth_factor` and `nonzero_mean`, if they need them."""
        if not self.needs_totals:
            return self
        specs = totals.measured(self.tracks, contigs, TRANSFORMS[self.rules.transform].heads)
        tracks = [track._replace(spec=spec) for track, spec in zip(self.tracks, specs, strict=True)]
        table = replace(self.table, tracks=tuple(specs), original=None)
        return replace(self, tracks=tracks, table=table)

    def check(self, has_minus_rows: bool, notes: Notes) -> None:
        """Refuses a table that would not do what it says. A stored dataset is not held to this."""
        specs = self.table.tracks
        if table := self.inputs.get("targets"):
            check_columns(table.path, self.written.cells, any(spec.reads for spec in specs))
        if has_minus_rows:
            check_reversible(specs, "A window on the minus strand")
        discovery.warn_of_lone_strands(specs, notes)

    def following(self, previous: Sequence[TrackSpec], notes: Notes) -> Self:
        """Returns the tracks in the order of an earlier version's, with any new ones after them."""
        kept = list(in_order_of(previous, self.table.tracks).values())
        new = sorted(set(range(len(self.tracks))).difference(kept))
        order = outputs.grouped(self.table.tracks, [*kept, *new])
        if order == sorted(order):
            return self
        ordered = self.take(order)
        notes.tell(
            "The tracks keep the order of the previous version, and any new ones follow: "
            f"{some([spec.full_name for spec in ordered.table.tracks], 12)}."
        )
        return ordered

    def take(self, positions: list[int]) -> Self:
        """Returns these tracks, in this order."""
        if positions == [*range(len(self.tracks))]:
            return self
        table = self.table.take(positions)
        tracks = [
            self.tracks[at]._replace(spec=spec)
            for at, spec in zip(positions, table.tracks, strict=True)
        ]
        return replace(self, table=table, tracks=tracks)

    def by_feature(self) -> dict[str, Self]:
        """Returns the tracks of each output, by the name of its feature."""
        return {name: self.take(own) for name, own in outputs.by_feature(self.table.tracks).items()}

    def dataset_bin(self, asked: int) -> int:
        """Returns the width of a new dataset's `bin`: --bin if an output has it, or the widest."""
        widths = outputs.widths(self.table.tracks, asked).values()
        return asked if asked in widths else max(widths)

    def check_bin_is_used(self, config: BinOptions) -> None:
        """Refuses a --bin that no output has."""
        if config.is_set("bin") and (widest := self.dataset_bin(config.bin)) != config.bin:
            raise InputError(
                f"--bin {config.bin} would apply to no track, since each output has its own bins. "
                f"Change the table's column bin, or give --bin {widest}."
            )

    def features(self, default: int, length: int | None, crop: int) -> dict[str, StoredFeature]:
        """Returns how each output is stored. Without a length, each has one bin."""
        specs, span, features = self.table.tracks, length and length - 2 * crop, {}
        widths = outputs.widths(specs, default, span)
        for name, own in outputs.by_feature(specs).items():
            bins = span // widths[name] if span else 1
            features[name] = StoredFeature.of_tracks(
                bins,
                len(own),
                self.rules.dtype,
                axis=Axis.centred(length, widths[name], bins),
                first_track=own[0],
                between_bases=specs[own[0]].between_bases,
            )
        return features

    def sources(
        self, schema: Schema, grid: Grid, places: "WindowStarts", scratch: str | None, notes: Notes
    ) -> list["Tracks"]:
        """Checks every track, and returns a source for each output. `grid` gives the masks."""
        survey(self.tracks, grid.contigs, places.contig, notes)
        root, caches = scratch or cache.path("tracks"), {}
        for name, own in self.by_feature().items():
            feature = schema.features[name]
            assert feature.axis and feature.axis.count
            is_wide = feature.dtype == "float32" and not self.rules.saturates
            caches[name] = BinCache(
                replace(grid, bins=feature.axis.count, width=feature.axis.step),
                self.rules.widened() if is_wide else self.rules,
                own.tracks,
                places.contig,
                places.first_bin(feature.axis.offset, feature.between_bases),
                root,
                self.series and self.series + name.removeprefix("target"),
            )
        files = {name: {track.reading for track in own.tracks} for name, own in caches.items()}
        uses = Counter(file for own in files.values() for file in own)
        sharing = [name for name, own in files.items() if any(uses[file] > 1 for file in own)]
        company = [(caches[name].grid.bins, len(caches[name].tracks)) for name in sharing]
        caches |= {name: replace(caches[name], company=company) for name in sharing}
        return [Tracks(name, bins) for name, bins in caches.items()]


def _without_unused(fields: dict[str, Any]) -> dict[str, Any]:
    """Leaves out the optional fields that are not set, so that adding one changes no hash."""
    return {
        name: _without_unused(value) if isinstance(value, dict) else value
        for name, value in fields.items()
        if name not in _OPTIONAL or (value and name != "depth_factor")
    }


class WindowStarts(NamedTuple):
    """Where some windows lie."""

    contig: Ints
    start: Ints
    minus: Bools

    def first_bin(self, crop: int, between_bases: bool) -> Ints:
        """Returns where each window's bins start, along its contig.

        On the minus strand, the gap before a base is the one on its right.
        """
        return self.start + crop + (self.minus & between_bases)


def resolve_targets(
    config: TrackOptions, transform: str, notes: Notes, clip: str | None = None
) -> Targets:
    """Finds, identifies and recognises each track. `clip` stands in for a missing --clip."""
    given, encoding, inputs = config.target_paths, config.text_encoding, {}
    listed: list[Track] = []
    if discovery.is_table(given):
        written = read_targets(given[0], notes, transform, encoding)
        inputs["targets"] = replace(identify(given[0]), encoding=encoding)
    else:
        listed = discovery.listed_tracks(given, encoding, notes)
        written = discovery.table_of(discovery.upright(listed), notes)
    written.warn_of_formulas(notes)
    table = outputs.with_outputs(written, transform)
    table = with_clip_rule(table, transform, config.clip or clip, notes)
    specs = [TRANSFORMS[transform].with_sign_first(spec) for spec in table.tracks]
    if listed:
        tracks = [Track(spec, track.file) for spec, track in zip(specs, listed, strict=True)]
    else:
        tracks = recognise_tracks(identify_tracks(specs, encoding))
    flags = {"count": config.count, "shift": config.cut_shift, "min_mapq": config.min_mapq}
    tracks = with_countings(tracks, table.cells, flags, storage.parent(given[0]), notes)
    table = replace(table, tracks=tuple(track.spec for track in tracks))
    if any(flag is not None for flag in flags.values()):
        rows = zip(table.cells, table.tracks, strict=True)
        cells = tuple(row | settled_cells(spec) for row, spec in rows)
        table = replace(table, cells=cells, original=None)
    inputs |= {f"track {number}": track.file for number, track in enumerate(tracks)}
    for number, (spec, *_) in enumerate(tracks):
        if spec.reads and spec.reads.barcodes:
            inputs[f"barcodes {number}"] = identify(spec.reads.barcodes)
    before = list(map(TargetRow, tracks, table.cells))
    after = totals.with_depths(before, config.depth, notes)
    if config.cells:
        inputs["cells"] = replace(identify(config.cells), encoding=encoding)
        after = by_cluster(after, inputs["cells"], notes)
    if (after := merged(after, TRANSFORMS[transform], notes)) != before:
        tracks, specs = [row.track for row in after], [row.spec for row in after]
        table = TargetsTable(tuple(specs), tuple(row.cells for row in after))
    rules = Rules(
        transform,
        config.bit_compatible,
        config.interpolate,
        config.decimals,
        config.unmappable_clip,
        config.target_dtype or "float16",
        saturates=config.target_dtype == "float16" or config.bit_compatible,
    )
    series = config.out if isinstance(config, JobOptions) else None
    return Targets(tracks, table, rules, inputs, written, series).take(outputs.grouped(specs))


def warn_of_moved_tracks(
    previous: Sequence[TrackSpec], tracks: Sequence[TrackSpec], notes: Notes
) -> None:
    """Warns of the previous version's tracks that are gone, or are now in other channels."""
    places, now = in_order_of(previous, tracks), outputs.by_feature(tracks)
    lost = [
        previous[at].full_name
        for name, own in outputs.by_feature(previous).items()
        for channel, at in enumerate(own)
        if at not in places or places[at] != now[name][0] + channel
    ]
    if lost:
        notes.warn(
            "moved-tracks",
            f"These tracks of the previous version are gone, or in other channels: {some(lost)}. "
            "A model that was trained on that version needs its outputs matched by name.",
        )


def with_clip_rule(
    table: TargetsTable, transform: str, rule: str | None, notes: Notes
) -> TargetsTable:
    """Returns the table, with each `clip` moved to `clip_soft` if it is a soft one."""
    if rule is not None:
        return table.softened() if rule == "soft" else table
    if not TRANSFORMS[transform].clip_was_soft or table.has_column("clip_soft"):
        return table
    if any(spec.clip is not None for spec in table.tracks):
        notes.tell(
            "The targets table has no clip_soft column, so clip is a soft threshold, as it was "
            "for the published Basenji2 and Enformer targets. For a hard limit, give --clip hard."
        )
    return table.softened()


def make_grid(
    config: TrackOptions,
    contigs: Contigs,
    bins: int,
    width: int,
    notes: Notes,
    is_stored: bool = False,
) -> Grid:
    """Reads --blacklist and --unmappable, and returns the grid of bins that they mask."""
    read = partial(spans_in, config=config, contigs=contigs, notes=notes, must_apply=not is_stored)
    blacklist = read(config.blacklist, widen=BLACKLIST_MARGIN)
    return Grid(contigs, bins, width, blacklist, read(config.unmappable))


def spans_in(
    path: str | None, config: TrackOptions, contigs: Contigs, notes: Notes, **how: Any
) -> Spans:
    """Reads the regions of an option that may name a BED file. `how` is for `bed.read_spans`."""
    if path is None:
        return Spans.union()
    skip_bad, encoding = config.skip_bad_rows, config.text_encoding
    return bed.read_spans(path, contigs, notes, skip_bad, encoding=encoding, **how)


@dataclass
class Tracks(PreparedSource):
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
            targets = [on_strand(next(forward), strand, pairs) for strand in batch["strand"]]
            if self.name in batch:
                targets = list(map(np.hstack, zip(batch[self.name], targets, strict=True)))
            yield batch | {self.name: targets}

    def _read(self, shard: Shard) -> Iterator[Array]:
        self.bins.catch_up(shard.number)
        step = max(1, _BATCH_BYTES // record_bytes(self.bins))
        for at in range(0, shard.count, step):
            yield from self.bins.read(shard.first + at, min(step, shard.count - at))

    def sample(self) -> Sample:
        """Returns the bytes of one record's targets, and a few tracks of a few windows."""
        return record_bytes(self.bins), [self.bins.sample.swapaxes(1, 2).tobytes()]

    def checker(self, shard: Shard, deep: bool) -> AbstractContextManager[Check]:
        check, own = (
            TargetChecker(self.bins, shard, deep, self.hashes).check,
            -len(self.bins.tracks),
        )
        return nullcontext(
            lambda at, record: check(at, record[self.name][:, own:], record["strand"])
        )

    @property
    def scratch(self) -> str:
        return self.bins.root

    def scheduled(self, workers: int, output: Output | None, in_output: bool) -> Self:
        root = output.work("tracks") if output and in_output else None
        return replace(self, bins=self.bins.placed(workers, output, root))

    def tasks(self, others: Sequence[Self] = ()) -> list[Task]:
        tasks = []
        for group in BinCache.grouped_tasks([source.bins for source in (self, *others)]):
            size = sum(bins.task_size(number) for bins, number in group)
            stored = sum(bins.task_bytes(number) for bins, number in group)
            (bins, number), *beside = group
            run, (block, _) = partial(bins.run, number, beside=beside), bins.tasks[number]
            tasks.append(Task(run, size, stored, block.folder, bins.root))
        return tasks

    def reuse(self, manifest: Manifest) -> Reuse:
        return Reuse(*self.bins.reuse(manifest.record_schema.features[self.name].dtype))

    def settled(self, manifest: Manifest) -> tuple[Manifest, Self]:
        """Makes the feature float32 if float16 would misstate it, and counts its saturated bins."""
        bins, schema = self.bins, manifest.record_schema
        (peaks, saturated), notes = bins.extremes(), Notes(warnings=manifest.coded_warnings)
        if unfit := np.flatnonzero(bins.rules.needs_float32(peaks)).tolist():
            named = [f"{bins.tracks[at].spec.identifier} (up to {peaks[at]:,.7g})" for at in unfit]
            notes.warn("float32-targets", float32_warning(named, self.name))
            bins = bins.widened()
        if bins.rules.dtype == "float32":
            schema = schema.widened(self.name)
            check_record_size(schema.features)
        counts = manifest.saturated + [0] * (len(manifest.tracks) - len(manifest.saturated))
        counts[self._positions(manifest)] = saturated.tolist()
        channels = schema.features[self.name].tracks
        hit = [f"{manifest.tracks[n].full_name} ({counts[n]:,})" for n in channels if counts[n]]
        if hit:
            notes.warn(
                "saturated-bins",
                f"Bins beyond float16's range are stored as 65504: {some(hit)}. To keep their "
                "values, build without --target-dtype float16 and --bit-compatible.",
            )
        manifest = manifest.model_copy(update={"record_schema": schema, "saturated": counts})
        return manifest.with_warnings(notes.warnings), replace(self, bins=bins)

    def as_recorded(self, manifest: Manifest) -> Self:
        """Returns this source with the rules by which a finished dataset was made.

        The targets table then says only where each track's file is now.
        """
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
            paths = {name: getattr(track.spec, name) for name in PATHS}
            pair = {"strand_pair": spec.strand_pair - own.start}
            tracks.append(track._replace(spec=spec.model_copy(update=paths | pair)))
        return replace(self, bins=replace(bins, rules=rules, tracks=tracks))

    @property
    def check_ahead_size(self) -> int:
        """The tracks times records that `check_ahead` derives."""
        return len(self.bins.tracks) * len(self.bins.start) if are_worthwhile(self.bins) else 0

    def check_ahead(self, threads: int, advance: Advance) -> None:
        """Reads each track once for the deep checks of all shards, if one process runs them."""
        if self.check_ahead_size:
            self.hashes = TargetHashes(self.bins, range(len(self.bins.start)))
            self.hashes.derive(threads, advance)

    def _positions(self, manifest: Manifest) -> slice:
        """Returns where its tracks are among the manifest's."""
        stop = manifest.record_schema.features[self.name].tracks.stop
        return slice(stop - len(self.bins.tracks), stop)


def on_strand(target: Array, strand: object, pairs: list[int]) -> Array:
    """Returns the (bins, tracks) of the plus strand as a window on this strand has them."""
    return target[::-1].take(pairs, axis=1) if strand == "-" else target


def float32_warning(unfit: list[str], feature: str) -> str:
    """Returns the warning that these tracks or windows have made a feature float32."""
    if feature != "target":
        return f"{feature} is float32, of twice the size, since float16 cannot hold {some(unfit)}."
    return (
        f"The targets are float32, since float16 cannot hold {some(unfit)}. Loaders written for "
        "Basenji's files expect float16. For those, give the tracks a scale or a clip in a targets "
        "table, or give --target-dtype float16, which limits bins to 65,504."
    )
