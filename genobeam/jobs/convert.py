"""`convert`: plans and makes a new dataset from an existing one."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from itertools import chain, islice
from typing import Any

import numpy as np

from genobeam.arrays import Columns
from genobeam.dataset import layout, plan_file
from genobeam.dataset.coordinates import concatenate
from genobeam.dataset.manifest import Manifest
from genobeam.dataset.stored import StoredDataset
from genobeam.errors import InputError, Notes, quote, some
from genobeam.inputs import genome
from genobeam.inputs.contigs import Contigs, with_aliases
from genobeam.inputs.files import InputFile
from genobeam.jobs.derived import DatasetPlanner
from genobeam.jobs.job import SideFiles
from genobeam.jobs.leakage import LeakPlanner, Separated
from genobeam.jobs.plan import Plan
from genobeam.jobs.source import Shard, Source
from genobeam.jobs.stored_sources import ConvertSource
from genobeam.jobs.track_plan import (
    TrackPlanner,
    make_grid,
    sample_targets,
    warn_of_moved_tracks,
    with_clip_rule,
)
from genobeam.options.convert import ConvertConfig
from genobeam.options.kinds import flag
from genobeam.records import batches
from genobeam.records.schema import Schema, StoredFeature
from genobeam.tracks.discovery import measured_contigs
from genobeam.tracks.spec import DEFAULT_TRANSFORM, TrackSpec
from genobeam.tracks.table import TargetsTable, in_order_of, read_targets, track_positions
from genobeam.windows import leakage
from genobeam.windows.homology import audit
from genobeam.windows.windows import Drops, Origin, Windows

_VALUE_OPTIONS = ("decimals", "interpolate", "bit_compatible", "unmappable_clip")


class ConvertedTracks:
    def __init__(self, config: ConvertConfig, dataset: StoredDataset, notes: Notes) -> None:
        self._config, self._dataset, self._notes = config, dataset, notes
        old = dataset.manifest
        if config.transform and old.transform and config.transform != old.transform:
            raise InputError(
                f"The dataset's tracks have the {old.transform} transform, and all tracks of a "
                "dataset share one. Leave --transform out."
            )
        self.settings = _settings(old)
        """What the first build said of bins and values, for tracks that are added later."""
        self.transform = config.transform or old.transform
        self.added = None
        if config.targets:
            self.transform = self.transform or self.settings.get("transform", DEFAULT_TRANSFORM)
            clip = self.settings.get("clip")
            self.added = TrackPlanner(config, str(self.transform), notes, clip)
            if dataset.schema.target_dtype == "float32":
                if config.target_dtype == "float16":
                    raise InputError(
                        "The dataset's targets are float32, and convert never rounds them. Leave "
                        "--target-dtype out, or build the dataset again with it."
                    )
                if not self.added.rules.saturates:
                    self.added.rules = self.added.rules.widened()
        elif not old.tracks:
            self.transform = None
        self.kept = [*range(len(old.tracks))]
        if config.tracks:
            self.kept = track_positions(old.tracks, config.tracks)

    def follow(self, previous: Sequence[TrackSpec]) -> None:
        """Puts the added tracks in the order of an earlier version's."""
        if self.added is not None:
            kept = in_order_of(previous, [self._dataset.manifest.tracks[at] for at in self.kept])
            self.added.follow([spec for at, spec in enumerate(previous) if at not in kept])

    def table(self) -> TargetsTable | None:
        table = self._kept_table() if self.kept else None
        if self.added is None:
            return table
        if table is None:
            self.settings |= _values_of(self._config.resolved(), bool(self._config.blacklist))
            self.settings["clip"] = self._config.clip
            return self.added.table
        self._warn_of_differences(self.added.table)
        return table.joined(self.added.table)

    def check_masks(self) -> None:
        """Refuses to add tracks that would keep the artefacts which the old ones lost."""
        config, quantile, lacking = self._config, self.settings.get("unmappable_clip", 1), []
        if self.settings.get("blacklist") and not config.blacklist:
            lacking.append("--blacklist BED")
        if quantile < 1 and not config.is_set("unmappable_clip"):
            lacking.append(f"--unmappable BED --unmappable-clip {quantile:g}")
        if lacking:
            raise InputError(
                "The dataset's tracks are masked, and the added ones would not be. Add "
                f"{' '.join(lacking)}, as in the first build."
            )

    def _kept_table(self) -> TargetsTable:
        old, path = self._dataset.manifest.tracks, self._dataset.path(layout.TARGETS)
        is_whole = self.kept == [*range(len(old))]
        original = self._dataset.side_file(layout.TARGETS)
        if not all(track.sum_stat for track in old):
            if is_whole and self.added is None and original is not None:
                return TargetsTable(tuple(old), (), original=original)
            raise InputError(
                f"Tracks cannot be chosen or added while {path} is missing or faulty. "
                "genobeam inspect says what is wrong with it."
            )
        table = replace(read_targets(path, Notes()), tracks=tuple(old))
        if self.transform and not self._dataset.manifest.transform:
            table = with_clip_rule(table, self.transform, self._config.clip, self._notes)
        if is_whole and self.added is None:
            return table
        if len(set(self.kept)) < len(self.kept):
            raise InputError("--tracks names one track twice.")
        if alone := [
            old[at].identifier for at in self.kept if old[at].strand_pair not in self.kept
        ]:
            self._notes.warn(
                "unpaired-strands",
                f"--tracks leaves {some(alone)} without a strand pair, so the targets cannot be "
                "reverse-complemented. For that, keep both strands.",
            )
        self._notes.tell(f"Keeping the tracks {some([old[at].identifier for at in self.kept])}.")
        return table.take(self.kept)

    def _warn_of_differences(self, added: TargetsTable) -> None:
        old, config = self._dataset.manifest, self._config
        if not (old.transform or config.transform):
            self._notes.warn(
                "unknown-transform",
                f"The added tracks have the {self.transform} transform, and the old ones' is "
                "not known, so the new dataset records none. --transform gives it for all tracks.",
            )
            self.transform = None
        values = _values_of(config.resolved(), bool(config.blacklist))
        if other := [
            flag(n) for n, value in values.items() if self.settings.get(n, value) != value
        ]:
            self._notes.warn(
                "mixed-track-rules",
                f"The old tracks were made with another setting of {some(other)} than the added "
                "ones. To treat all alike, repeat the first build's flags.",
            )
        names = {old.tracks[at].identifier for at in self.kept}
        if twice := [track.identifier for track in added.tracks if track.identifier in names]:
            self._notes.warn(
                "repeated-track-names", f"The dataset already has tracks called {some(twice)}."
            )


def _settings(manifest: Manifest) -> dict[str, Any]:
    # The oldest datasets, which record no decisions, have only hard clips.
    had_hard_clips = manifest.decisions is None and manifest.transform is not None
    settings = {"clip": "hard"} if had_hard_clips else {}
    if manifest.command != "build":
        return settings | manifest.track_settings
    settings |= {
        n: manifest.options[n] for n in ("bin", "transform", "clip") if n in manifest.options
    }
    return settings | _values_of(manifest.options, "blacklist" in manifest.inputs)


def _values_of(options: dict[str, Any], has_blacklist: bool) -> dict[str, Any]:
    return {name: options[name] for name in _VALUE_OPTIONS} | {"blacklist": has_blacklist}


_TRIED = 3


class ConvertPlanner(DatasetPlanner[ConvertConfig]):
    _drops_unmeasured = True

    @cached_property
    def _tracks(self) -> ConvertedTracks:
        return ConvertedTracks(self.config, self.dataset, self.notes)

    def _identify_inputs(self) -> dict[str, InputFile]:
        added = self._tracks.added
        return super()._identify_inputs() | (added.inputs() if added else {})

    def _decide(self) -> dict[str, str]:
        added = self._tracks.added
        return super()._decide() | (added.decisions() if added else {})

    def plan(self) -> Plan:
        self._check_source()
        config, dataset, old = self.config, self.dataset, self.dataset.manifest
        geometry, tracks = self._geometry(), self._tracks
        previous = self.predecessor.manifest.tracks if self.predecessor else []
        tracks.follow(previous)
        table, columns = tracks.table(), tracks.kept
        warn_of_moved_tracks(previous, table.tracks if table else [], self.notes)
        compression = config.compression or old.compression
        if config.compression_level and compression == "none":
            raise InputError("--compression-level needs --compression, as the dataset has none.")
        numbers, rows = np.arange(sum(old.splits.values())), {}
        side_files: SideFiles = {layout.TARGETS: lambda: [table.text()]} if table else {}
        side_files[layout.DROPPED] = lambda: [self._dropped()]
        leaks: list[leakage.Leak] = []
        dropped, windows, near_copies = Counter(old.dropped), None, None
        dropped_places = plan_file.dropped_of(dataset)
        if dataset.coordinates:
            windows = self._windows(geometry.crop - dataset.schema.crop)
            if tracks.added and not columns and self._drops_unmeasured:
                is_measured = measured_contigs(tracks.added.tracks, windows.contigs)[windows.contig]
                windows = windows.drop(~is_measured & is_measured.any(), "contig in no track")
                if empty := [name for name, count in windows.counts().items() if not count]:
                    raise InputError(
                        f"No track has the contigs of the split {empty[0]}, so it would have false "
                        "targets. Add a track that has them."
                    )
            windows, leaks, near_copies, tables = self._separated(windows, geometry)
            side_files |= tables
            numbers, drops = windows.origin, windows.drops
            placed = windows.columns()
            rows = self._rows(numbers) | {name: placed[name] for name in ("chrom", "start", "end")}
            dropped.update(drops.counts())
            dropped_places = concatenate([dropped_places, drops.columns()])
            side_files[layout.DROPPED] = lambda: chain(
                [self._dropped()], islice(drops.table(), 1, None)
            )
        schema = self._schema(geometry, rows, len(table.tracks) if table else 0)
        source = ConvertSource(
            dataset, numbers, self._watched(), schema, columns, self.inputs.get("fasta")
        )
        samples = self._try(source, rows)
        if tracks.added and windows and schema.bin:
            if not self.is_stored:
                tracks.check_masks()
                tracks.added.check(has_minus_rows=bool((rows["strand"] == "-").any()))
            shape = schema.bins or 0, schema.bin
            grid = make_grid(config, windows.contigs, *shape, self.notes, self.is_stored)
            source.store = tracks.added.store(grid, windows.contig, windows.start + schema.crop)
            samples.append(sample_targets(source.store))
        return self._finish(
            schema,
            rows,
            source,
            side_files,
            samples,
            dropped_places,
            plan_file.regions_of(dataset),
            compression=compression,
            splits=self._splits(numbers),
            folds=self._folds(numbers),
            shuffled=dataset.is_shuffled,
            classes=old.classes,
            label_names=old.label_names,
            tracks=list(table.tracks) if table else [],
            transform=tracks.transform,
            track_settings=tracks.settings,
            random_n=old.random_n and schema.length == dataset.schema.length,
            saturated=[old.saturated[at] if old.saturated else 0 for at in columns],
            contigs=windows.contig_lengths() if windows and config.fasta else old.contigs,
            dropped=dict(dropped),
            leakage=leaks,
            homology=near_copies,
        )

    def source_of(self, manifest: Manifest, rows: Columns) -> Source:
        self._drops_unmeasured = manifest.rules is not None  # older datasets keep such records
        return super().source_of(manifest, rows)

    def _separated(self, windows: Windows, geometry: Schema) -> Separated:
        """Keeps the splits of widened windows apart. Any other conversion keeps every record."""
        config, dataset = self.config, self.dataset
        is_wider = geometry.length != dataset.schema.length
        asks = any(map(config.is_set, ("homology", "homology_length", "homology_identity")))
        searches = is_wider or (asks and config.homology not in ("warn", "off"))
        if searches and self._genome is None:
            raise InputError("--homology needs --fasta, to search it for near-copies.")
        if not is_wider and config.leakage is None and leakage.training_side(windows).any():
            config = config.changed(leakage="warn")
        separator = LeakPlanner(config, self._genome if searches else None, self.notes)
        separated, found = separator.separate(windows, geometry.crop), dataset.manifest.homology
        if searches or found is None:
            return separated
        table: SideFiles = {audit.TABLE: lambda: [dataset.side_file(audit.TABLE) or b""]}
        return separated._replace(near_copies=found, side_files=table)

    def _geometry(self) -> Schema:
        """The old schema, with the new length, crop, bin and encoding."""
        config, dataset, old = self.config, self.dataset, self.dataset.schema
        for name in ("length", "targets", "fasta"):
            if config.is_set(name) and not (dataset.coordinates and old.length and old.sequences):
                raise InputError(
                    f"--{name} needs a dataset with sequences of one length and a sequences.bed."
                )
        if config.targets and len(old.sequences) > 1:
            raise InputError("Tracks cannot be added to a dataset of variants.")
        if config.targets and not (config.fasta or dataset.manifest.contigs):
            raise InputError("--targets needs --fasta here, to check the tracks' assembly against.")
        growth = (config.length or old.length or 0) - (old.length or 0)
        if growth < 0 or growth % 2:
            raise InputError(
                f"--length must exceed the stored {old.length:,} bp by an even number. "
                "For shorter windows, give the readers length=."
            )
        per_base = [name for name, feature in old.features.items() if feature.per == "base"]
        if growth and (unknown := [name for name in per_base if name not in old.sequences]):
            raise InputError(
                f"--length cannot widen {some(unknown)}, which has no values for the added bases. "
                "Build the dataset again at that length."
            )
        if config.targets and not old.target and "target" in old.features:
            raise InputError("Tracks cannot be added to a dataset that has a target of your own.")
        if growth and not config.fasta:
            raise InputError("--length needs --fasta, to take the added bases from.")
        if old.bin and config.bin and config.bin != old.bin:
            raise InputError(f"The dataset has bins of {old.bin} bp. Leave --bin out.")
        width = old.bin or config.bin or self._tracks.settings.get("bin", 128)
        if config.targets and (span := (old.length or 0) - 2 * old.crop) % width:
            raise InputError(f"The labelled span, {span:,} bp, is not a multiple of --bin {width}.")
        changes = {"length": config.length or old.length, "crop": old.crop + growth // 2}
        changes["bin"] = width if config.targets else old.bin
        return old.model_copy(update={**changes, "encoding": config.encoding or old.encoding})

    def _schema(self, geometry: Schema, rows: Columns, tracks: int) -> Schema:
        features = dict(geometry.features)
        for name in geometry.sequences:
            features[name] = StoredFeature.of_sequence(geometry.encoding, geometry.length)
        if tracks and geometry.length and geometry.bin:
            bins = (geometry.length - 2 * geometry.crop) // geometry.bin
            target = StoredFeature.of_tracks(bins, tracks, geometry.target_dtype)
            features[geometry.target or "target"] = target
        return geometry.model_copy(update={"features": features | self._carried(rows)})

    def _windows(self, margin: int) -> Windows:
        """The dataset's records, widened by `margin` a side."""
        dataset, known = self.dataset, self.dataset.coordinates
        names = known["chrom"].tolist()
        contigs = self._contigs(known)
        found = {name: contigs.find(name) for name in dict.fromkeys(names)}
        if missing := [quote(name) for name, contig in found.items() if contig is None]:
            raise InputError(
                f"{self.config.fasta} lacks {some(missing)}, which {dataset.folder} has records "
                f"on. It may be another assembly. {contigs.hint()}"
            )
        numbers = {name: contig or 0 for name, contig in found.items()}
        contigs.tell_of_spellings(dataset.folder, numbers, self.notes)
        crop, splits = dataset.schema.crop, dataset.manifest.splits
        contig = np.array([numbers[name] for name in names])
        if (past := known["start"] + crop >= contigs.lengths[contig]).any() and dataset.is_basenji:
            at = int(past.argmax())
            raise InputError(
                f"{dataset.folder} has a record at {names[at]}:{known['start'][at] + crop}, past "
                f"that contig's end in {self.config.fasta}. It may be another assembly."
            )
        drops = Drops(contigs, Origin(contig, known["start"] + crop, known["end"] - crop))
        windows = Windows.of(drops, known["start"] - margin, known["end"] + margin)
        split = np.repeat(np.arange(len(splits), dtype=np.int16), list(splits.values()))
        return replace(
            windows, split=split, split_names=tuple(splits), folds=dataset.manifest.folds
        )

    @cached_property
    def _genome(self) -> genome.Genome | None:
        fasta = self.inputs.get("fasta")
        return genome.open_genome(fasta, self.notes, self.inputs.get("aliases")) if fasta else None

    def _contigs(self, known: Columns) -> Contigs:
        aliases = self.inputs.get("aliases")
        if self._genome is not None:
            return self._genome.contigs
        furthest = dict.fromkeys(known["chrom"].tolist(), int(known["end"].max()))
        lengths = self.dataset.manifest.contigs or furthest
        contigs = Contigs(tuple(lengths), np.array(list(lengths.values())))
        if aliases is None:
            return contigs
        return with_aliases(contigs, aliases.path, aliases.encoding, self.notes)

    def _try(self, source: ConvertSource, rows: Columns) -> list[tuple[float, list[bytes]]]:
        """Converts the first records: that shows a wrong FASTA now, and how well they compress."""
        shard = Shard("", 0, 0, min(_TRIED, len(source.numbers)))
        first = {name: column[: shard.count] for name, column in rows.items()}
        records = list(chain.from_iterable(map(batches.rows, source.batches(shard, first))))
        arrays = [name for name, feature in source.schema.features.items() if feature.is_array]
        pieces = [[r[name].tobytes() for r in records] for name in arrays if name in records[0]]
        return [(len(sample[0]), sample) for sample in pieces]
