"""Plans `build`."""

import pickle
from collections.abc import Mapping
from functools import cached_property

import numpy as np

from genobeam import user_functions
from genobeam.arrays import Columns, Ints
from genobeam.dataset import layout
from genobeam.dataset.manifest import Manifest
from genobeam.errors import InputError, quote
from genobeam.inputs import genome
from genobeam.inputs.columns import is_named_narrow_peak
from genobeam.inputs.files import InputFile, identify
from genobeam.jobs import choose_splits
from genobeam.jobs.choose_splits import SplitPlanner
from genobeam.jobs.choose_windows import WindowPlanner
from genobeam.jobs.genome_source import GenomeSource
from genobeam.jobs.job import Planner
from genobeam.jobs.leakage import LeakPlanner, tell_of_other_search
from genobeam.jobs.plan import Plan, check_record_size
from genobeam.jobs.track_plan import (
    TrackPlanner,
    make_grid,
    sample_targets,
    spread,
    warn_of_moved_tracks,
)
from genobeam.options.build import BuildConfig
from genobeam.records.feature import Feature, declare
from genobeam.records.schema import Schema, StoredFeature
from genobeam.tracks.discovery import measured_contigs
from genobeam.tracks.grid import Grid


def inputs(features: Mapping[str, Feature]) -> dict[str, InputFile]:
    return {
        f"feature {name} {number}": identify(path)
        for name, feature in features.items()
        for number, path in enumerate(feature.files)
    }


def decisions(features: Mapping[str, Feature]) -> dict[str, str]:
    found = {}
    for name, feature in features.items():
        channels = f" of {feature.channels}" if feature.channels else ""
        found[f"the feature {name}"] = (
            f"{feature.dtype} {feature.shape}{channels} per {feature.per}, from a function with "
            f"the hash {user_functions.digest(feature.make)[:16]}"
        )
    return found


def were_made(manifest: Manifest) -> bool:
    return any(subject.startswith("the feature ") for subject in manifest.decisions or ())


def packed(features: Mapping[str, Feature]) -> dict[str, bytes]:
    """Each feature's function, pickled."""
    pickles = {}
    for name, feature in features.items():
        try:
            pickles[name] = user_functions.pack(feature.make)
        except (TypeError, pickle.PicklingError) as error:
            raise InputError(
                f"The function of the feature {quote(name)} cannot be sent to workers: {error}. "
                "Open files and connections inside the function."
            ) from None
    return pickles


_SAMPLED_BASES = 1 << 20


class BuildPlanner(Planner[BuildConfig]):
    @cached_property
    def _tracks(self) -> TrackPlanner | None:
        config = self.config
        if config.targets is None:
            return None
        return TrackPlanner(config, config.transform, self.notes)

    @property
    def _features(self) -> dict[str, Feature]:
        return self.config.features or {}

    def _identify_inputs(self) -> dict[str, InputFile]:
        of_tracks = self._tracks.inputs() if self._tracks else {}
        return super()._identify_inputs() | of_tracks | inputs(self._features)

    def _identify(self, name: str, path: str) -> dict[str, InputFile]:
        file = choose_splits.input_file(path) if name == "splits_from" else path
        return super()._identify(name, file)

    def _decide(self) -> dict[str, str]:
        of_tracks = self._tracks.decisions() if self._tracks else {}
        found = decisions(self._features) | of_tracks | choose_splits.decisions(self.config)
        if is_named_narrow_peak(self.config.intervals or ""):
            found["the kind of --intervals"] = "narrowPeak, by its name"
        return found

    def recognizes(self, found: Manifest) -> bool:
        if is_same := super().recognizes(found):
            tell_of_other_search(self.config, found, self.notes)
        return is_same

    def plan(self) -> Plan:
        config, notes, fasta, tracks = self.config, self.notes, self.inputs["fasta"], self._tracks
        check_record_size(sum(feature.size for feature in self._arrays().values()))
        prepared, grid = self._genome, self._grid
        measured = measured_contigs(tracks.tracks, prepared.contigs) if tracks else None
        chooser = WindowPlanner(config, fasta, prepared, grid, measured, notes)
        splitter = SplitPlanner(config, fasta, prepared.contigs, self.predecessor, notes)
        separator = LeakPlanner(config, prepared, notes)
        windows = chooser.windows(splitter, separator.links)
        if config.negatives:  # any search so far has seen only the rows
            separator = LeakPlanner(config, prepared, notes)
        # A new window gives way to one of the previous version, and a negative to a row.
        seniority = 2 * splitter.were_stored(windows) + windows.features.get("is_peak", 0)
        windows, leaks, near_copies, side_files = separator.separate(
            windows, config.crop, splitter.dealt, seniority
        )
        rows = windows.columns()
        if config.variable_length:
            rows["length"] = windows.end - windows.start
        schema = self._schema(rows)

        if tracks:
            tracks.check(has_minus_rows=bool((rows["strand"] == "-").any()))
        if tracks and self.predecessor:
            tracks.follow(self.predecessor.manifest.tracks)
            warn_of_moved_tracks(self.predecessor.manifest.tracks, tracks.table.tracks, notes)
        source = self._source(schema, windows.contig, windows.start)
        source.makers = packed(self._features)
        side_files[layout.DROPPED] = windows.drops.table
        samples = [sample_sequence(fasta, rows, schema)]
        if tracks and source.store:
            side_files[layout.TARGETS] = lambda: [tracks.table.text()]
            samples.append(sample_targets(source.store))
        return self._finish(
            schema,
            rows,
            source,
            side_files,
            samples,
            windows.drops.columns(),
            splitter.regions(windows),
            splits=windows.counts(),
            folds=windows.folds,
            shuffled=chooser.shuffled,
            classes=chooser.labels.classes if chooser.labels else {},
            label_names=chooser.labels.names if chooser.labels else [],
            tracks=list(tracks.table.tracks) if tracks else [],
            transform=config.transform if tracks else None,
            contigs=windows.contig_lengths(),
            dropped=windows.drops.counts(),
            bad_rows=len(windows.drops.bad_rows),
            leakage=leaks,
            homology=near_copies,
        )

    def source_of(self, manifest: Manifest, rows: Columns) -> GenomeSource:
        contig = np.array([self._genome.contigs.find(name) for name in rows["chrom"].tolist()])
        return self._source(manifest.record_schema, contig, rows["start"])

    @cached_property
    def _genome(self) -> genome.Genome:
        return genome.open_genome(self.inputs["fasta"], self.notes, self.inputs.get("aliases"))

    @cached_property
    def _grid(self) -> Grid | None:
        config, bins = self.config, self.config.span // self.config.bin
        if not config.has_bins:
            return None
        return make_grid(config, self._genome.contigs, bins, config.bin, self.notes, self.is_stored)

    def _source(self, schema: Schema, contig: Ints, start: Ints) -> GenomeSource:
        source, grid = GenomeSource(self.inputs["fasta"], schema), self._grid
        if self.config.store_unmappable:
            source.umap = grid
        if self._tracks and grid:
            source.store = self._tracks.store(grid, contig, start + schema.crop)
        return source

    def _arrays(self) -> dict[str, StoredFeature]:
        config = self.config
        length, bins = None if config.variable_length else config.length, config.span // config.bin
        arrays = {"sequence": StoredFeature.of_sequence(config.encoding, length)}
        if config.variants:
            arrays["alt_sequence"] = arrays["sequence"]
        if self._tracks:
            count, dtype = len(self._tracks.tracks), self._tracks.rules.dtype
            arrays["target"] = StoredFeature.of_tracks(bins, count, dtype)
        if config.store_unmappable:
            arrays["umap"] = StoredFeature.of_mask(bins)
        return _joined(arrays, declare(self._features, length, bins))

    def _schema(self, rows: Columns) -> Schema:
        config = self.config
        columns = {name: StoredFeature.of_column(column) for name, column in rows.items()}
        for name in rows.keys() & {"label", "label_mask", "is_peak"}:
            columns[name] = StoredFeature.of_column(rows[name], role=name)
        return Schema(
            record="SequenceExample" if config.variable_length else "Example",
            length=None if config.variable_length else config.length,
            crop=config.crop,
            bin=config.bin if config.has_bins else None,
            encoding=config.encoding,
            features=_joined(self._arrays(), columns),
        )


def _joined(
    some: dict[str, StoredFeature], others: dict[str, StoredFeature]
) -> dict[str, StoredFeature]:
    if both := some.keys() & others.keys():
        raise InputError(f"This dataset has its own {quote(min(both))}. Rename your feature.")
    return some | others


def sample_sequence(fasta: InputFile, rows: Columns, schema: Schema) -> tuple[float, list[bytes]]:
    """A few windows' encoded bases, weighted by the bytes of one record's."""
    reader, length = genome.reader(fasta), int(np.mean(rows["end"] - rows["start"]))
    pieces = []
    for at in spread(len(rows["start"]), min(200, 1 + _SAMPLED_BASES // length)).tolist():
        start, end = int(rows["start"][at]), int(rows["end"][at])
        bases = reader.fetch(rows["chrom"][at], start, min(end, start + _SAMPLED_BASES))
        pieces.append(schema.codec.encode(bases).tobytes())
    return schema.codec.size(length) * len(schema.sequences), pieces
