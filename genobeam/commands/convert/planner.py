"""Plans `convert`."""

from collections import Counter
from dataclasses import replace
from functools import cached_property
from itertools import chain, islice

import numpy as np

from genobeam.commands.convert.config import ConvertConfig
from genobeam.commands.convert.source import ConvertSource
from genobeam.commands.convert.tracks import ConvertedTracks
from genobeam.commands.derived.planner import DatasetPlanner
from genobeam.commands.leak_planner import LeakPlanner, Separated
from genobeam.commands.planner import SideFiles
from genobeam.commands.track_planner import make_grid, sample_targets, warn_of_moved_tracks
from genobeam.core.arrays import Columns
from genobeam.dataset import layout, plan_file
from genobeam.dataset.coordinates import concatenate
from genobeam.dataset.manifest import Manifest
from genobeam.errors import InputError, quote, some
from genobeam.inputs import genome
from genobeam.inputs.aliases import with_aliases
from genobeam.inputs.contigs import Contigs
from genobeam.inputs.files import InputFile
from genobeam.jobs.plan import Plan
from genobeam.jobs.source import Shard, Source
from genobeam.records import batches
from genobeam.records.schema import Schema, StoredFeature
from genobeam.tracks.survey import measured_contigs
from genobeam.windows import leakage
from genobeam.windows.homology import audit
from genobeam.windows.windows import Drops, Origin, Windows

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
