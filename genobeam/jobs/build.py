"""Resolves and plans `build`."""

import os
import pickle
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial

import numpy as np

from genobeam import storage, user_functions
from genobeam.arrays import Columns
from genobeam.dataset import layout
from genobeam.dataset.manifest import Manifest
from genobeam.dataset.stored import StoredDataset
from genobeam.errors import InputError, Notes, quote
from genobeam.inputs.columns import is_named_narrow_peak
from genobeam.inputs.contigs import Contigs
from genobeam.inputs.files import InputFile, identify
from genobeam.inputs.genome import Genome, open_genome, reader
from genobeam.jobs.choose_windows import Selection, select_windows
from genobeam.jobs.genome_source import Mask, Sequences, UserFeatures
from genobeam.jobs.job import Job, identify_inputs, previous_version
from genobeam.jobs.plan import Plan, Sample, SideFiles, check_record_size, make_plan, new_manifest
from genobeam.jobs.source import FeatureSource, Source
from genobeam.jobs.targets import Tracks
from genobeam.jobs.track_plan import (
    Targets,
    make_grid,
    resolve_targets,
    sample_targets,
    spread,
    warn_of_moved_tracks,
)
from genobeam.options.build import BuildConfig
from genobeam.records.feature import Feature, declare
from genobeam.records.schema import Schema, StoredFeature
from genobeam.storage import cache
from genobeam.tracks.binning import Grid

_SAMPLED_BASES = 1 << 20


@dataclass(frozen=True, eq=False)
class BuildJob(Job[BuildConfig]):
    """A job of `build`."""

    targets: Targets | None
    splits_from: StoredDataset | None
    """The dataset that --splits-from names, unless it names a file."""


def resolve(config: BuildConfig, notes: Notes) -> BuildJob:
    """Identifies and recognises a build's inputs."""
    decisions = {}
    dataset = _dataset_at(config.splits_from) if config.splits_from else None
    regions = dataset.path(layout.SEQUENCES) if dataset else config.splits_from
    targets = resolve_targets(config, config.transform, notes) if config.targets else None
    inputs = identify_inputs(config, targets=None, splits_from=regions)
    if dataset:
        hashes = {info.file: info.sha256 for info in dataset.manifest.files}
        decisions["splits_from.length"] = str(dataset.schema.length)
        decisions["splits_from.hash"] = str(hashes.get(layout.SPLITS))[:16]
    if is_named_narrow_peak(config.intervals or ""):
        decisions["intervals.kind"] = "narrowPeak"
    if targets:
        inputs |= targets.inputs
        decisions["tracks"] = targets.digest
    for name, feature in (config.features or {}).items():
        inputs |= {f"feature {name} {n}": identify(path) for n, path in enumerate(feature.files)}
        declared = feature.dtype, feature.shape, feature.per, feature.channels
        decisions[f"feature.{name}"] = cache.key(declared, user_functions.digest(feature.make))[:16]
    return BuildJob(config, inputs, targets, dataset, decisions=decisions)


def plan(job: BuildJob, notes: Notes) -> Plan:
    """Checks a build's inputs against each other, and decides every record and shard."""
    config, targets, previous = job.config, job.targets, previous_version(job.config)
    check_record_size(sum(feature.size for feature in _arrays(job).values()))
    genome = _open_genome(job, notes)
    grid = _grid(config, genome.contigs, notes)
    selection = select_windows(job, genome, grid, previous, notes)
    windows, rows = selection.windows, selection.windows.columns()
    if config.variable_length:
        rows["length"] = windows.end - windows.start
    schema = _schema(job, rows, selection.mirrored)
    side_files: SideFiles = {layout.DROPPED: windows.drops.table}

    samples, tracks = [_sample_sequence(job.inputs["fasta"], rows, schema)], None
    if targets and grid:
        targets.check(bool(windows.minus.any()), notes)
        if previous:
            targets = targets.following(previous.manifest.tracks, notes)
            warn_of_moved_tracks(previous.manifest.tracks, targets.table.tracks, notes)
        side_files[layout.TARGETS] = partial(iter, [targets.table.text()])
        starts = windows.start + config.crop
        tracks = Tracks(
            "target", targets.bin_cache(grid, windows.contig, starts, config.scratch, notes)
        )
        samples.append(sample_targets(tracks.bins))
    manifest = new_manifest(
        job,
        schema,
        previous,
        notes,
        tracks=list(targets.table.tracks) if targets else [],
        transform=config.transform if targets else None,
        **selection.manifest_fields(),
    )
    source = _source(job, schema, tracks, grid)
    return make_plan(job, manifest, selection.tables(rows), source, side_files, samples)


def plan_windows(job: BuildJob, notes: Notes) -> Selection:
    """Selects the windows that `plan` would, for a pipeline that makes the records itself."""
    genome = _open_genome(job, notes)
    return select_windows(job, genome, _grid(job.config, genome.contigs, notes), None, notes)


def source_of(job: BuildJob, manifest: Manifest, rows: Columns) -> Source:
    """Returns a source for the rows of a finished dataset. The user's table is not read again."""
    notes = Notes()
    contigs = _open_genome(job, notes).contigs
    grid = _grid(job.config, contigs, notes, is_stored=True)
    tracks = None
    if job.targets and grid:
        contig = np.array([contigs.find(name) for name in rows["chrom"].tolist()])
        starts = rows["start"] + job.config.crop
        tracks = Tracks(
            "target", job.targets.bin_cache(grid, contig, starts, job.config.scratch, notes)
        )
    return _source(job, manifest.record_schema, tracks, grid)


def column_features(rows: Columns) -> dict[str, StoredFeature]:
    """Returns how each planned column is stored."""
    roles = ("label", "label_mask", "is_peak")
    return {
        name: StoredFeature.of_column(column, role=name if name in roles else None)
        for name, column in rows.items()
    }


def _dataset_at(path: str) -> StoredDataset | None:
    if not (storage.stat(path) is None if storage.is_remote(path) else os.path.isdir(path)):
        return None
    dataset = StoredDataset.open(path)
    if not storage.exists(dataset.path(layout.SEQUENCES)):
        raise InputError(f"{path} has no {layout.SEQUENCES}, so --splits-from cannot use it.")
    return dataset


def _open_genome(job: BuildJob, notes: Notes) -> Genome:
    return open_genome(job.inputs["fasta"], notes, job.inputs.get("aliases"))


def _grid(
    config: BuildConfig, contigs: Contigs, notes: Notes, is_stored: bool = False
) -> Grid | None:
    if not config.has_bins:
        return None
    return make_grid(config, contigs, config.span // config.bin, config.bin, notes, is_stored)


def _source(job: BuildJob, schema: Schema, tracks: Tracks | None, grid: Grid | None) -> Source:
    config = job.config
    sources: list[FeatureSource] = [Sequences(job.inputs["fasta"], schema)]
    if tracks:
        sources.append(tracks)
    if grid and config.store_unmappable:
        sources.append(Mask("umap", grid, schema.crop))
    if config.features:
        sources.append(UserFeatures(schema, _pickled(config.features)))
    return Source(schema, sources)


def _schema(job: BuildJob, rows: Columns, mirrored: bool) -> Schema:
    config = job.config
    return Schema(
        record="SequenceExample" if config.variable_length else "Example",
        length=None if config.variable_length else config.length,
        crop=config.crop,
        bin=config.bin if config.has_bins else None,
        mirrored=mirrored,
        encoding=config.encoding,
        features=_joined(_arrays(job), column_features(rows)),
    )


def _arrays(job: BuildJob) -> dict[str, StoredFeature]:
    """Returns the features that are made, as against planned."""
    config = job.config
    length, bins = None if config.variable_length else config.length, config.span // config.bin
    arrays = {"sequence": StoredFeature.of_sequence(config.encoding, length)}
    if config.variants:
        arrays["alt_sequence"] = arrays["sequence"]
    if job.targets:
        count, dtype = len(job.targets.tracks), job.targets.rules.dtype
        arrays["target"] = StoredFeature.of_tracks(bins, count, dtype)
    if config.store_unmappable:
        arrays["umap"] = StoredFeature.of_mask(bins)
    return _joined(arrays, declare(config.features or {}, length, bins))


def _joined(
    some: dict[str, StoredFeature], others: dict[str, StoredFeature]
) -> dict[str, StoredFeature]:
    if both := some.keys() & others.keys():
        raise InputError(f"This dataset has its own {quote(min(both))}. Rename your feature.")
    return some | others


def _sample_sequence(fasta: InputFile, rows: Columns, schema: Schema) -> Sample:
    """Encodes the bases of a few windows."""
    genome, length = reader(fasta), int(np.mean(rows["end"] - rows["start"]))
    pieces = []
    for at in spread(len(rows["start"]), min(200, 1 + _SAMPLED_BASES // length)).tolist():
        start, end = int(rows["start"][at]), int(rows["end"][at])
        bases = genome.fetch(rows["chrom"][at], start, min(end, start + _SAMPLED_BASES))
        pieces.append(schema.codec.encode(bases).tobytes())
    return schema.codec.size(length) * len(schema.sequences), pieces


def _pickled(features: Mapping[str, Feature]) -> dict[str, bytes]:
    """Pickles each feature's function."""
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
