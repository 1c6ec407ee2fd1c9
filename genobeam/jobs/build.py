"""Resolves and plans `build`."""

import os
import pickle
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from genobeam import storage, user_functions
from genobeam.arrays import Columns, coded
from genobeam.dataset import layout, versions
from genobeam.dataset.containers import CONTAINERS
from genobeam.dataset.manifest import Manifest
from genobeam.dataset.stored import StoredDataset
from genobeam.errors import InputError, Notes, quote
from genobeam.inputs.columns import is_named_narrow_peak
from genobeam.inputs.files import InputFile, identify
from genobeam.inputs.genome import Genome, open_genome, reader
from genobeam.inputs.genome_set import (
    GenomeSet,
    fasta_inputs,
    identify_fasta,
    name_of,
    refuse_for_many,
)
from genobeam.jobs.choose_windows import select_windows
from genobeam.jobs.given_rows import is_fasta, usual_length
from genobeam.jobs.plan import (
    Job,
    Plan,
    SideFiles,
    check_record_size,
    identify_inputs,
    make_plan,
    new_manifest,
    previous_version,
    spread,
)
from genobeam.jobs.source import FeatureSource, Mask, Sample, Sequences, Source, UserFeatures
from genobeam.jobs.targets import (
    Targets,
    WindowStarts,
    make_grid,
    resolve_targets,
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
    has_own_length: bool = False
    """Whether --length was not given, and is that of the sequences of a library."""

    @property
    def fasta(self) -> InputFile:
        """What the bases are read from."""
        return self.inputs["sequences" if self.config.sequences else "fasta"]

    @property
    def bin(self) -> int:
        """The width of the bins of masks, and of any other feature that has none of its own."""
        return self.targets.dataset_bin(self.config.bin) if self.targets else self.config.bin

    def tell_of_finished(self, manifest: Manifest, notes: Notes) -> None:
        """Says that new thresholds for near-copies were not applied, as they change no record."""
        config, searched, length = self.config, manifest.homology, self.config.homology_length
        if searched and searched.identity == config.homology_identity:
            is_other = length not in (None, searched.length)
        else:
            is_other = bool(searched or length or config.is_set("homology_identity"))
        if is_other and config.homology == "warn":
            notes.tell(
                "The dataset is finished, so it was not searched for near-copies at these "
                "thresholds. To search it, write plan in place of build."
            )


def resolve(config: BuildConfig, notes: Notes) -> BuildJob:
    """Identifies and recognises a build's inputs."""
    decisions = {}
    if config.subsample and config.out and versions.root_of(config.out) != config.out:
        raise InputError("--subsample would add a trial to a series. Give --out a plain folder.")
    dataset = _dataset_at(config.splits_from) if config.splits_from else None
    regions = dataset.path(layout.SEQUENCES) if dataset else config.splits_from
    fasta = _identify_bases(config, notes)
    has_length = config.variable_length or "length" in config.model_fields_set
    if has_own_length := config.is_library and not has_length:
        config = config.changed(length=usual_length(fasta))
    if isinstance(fasta, GenomeSet):
        refuse_for_many(config)
    elif CONTAINERS[config.format].names_genome and not config.sequences:
        decisions["genome"] = name_of(fasta.path)
    targets = resolve_targets(config, config.transform, notes) if config.targets else None
    inputs = identify_inputs(config, fasta=None, sequences=None, targets=None, splits_from=regions)
    inputs = ({"sequences": fasta} if config.sequences else fasta_inputs(fasta)) | inputs
    if dataset:
        hashes = {info.file: info.sha256 for info in dataset.manifest.files}
        decisions["splits_from.length"] = str(dataset.schema.length)
        decisions["splits_from.hash"] = str(hashes.get(layout.SPLITS))[:16]
    if is_named_narrow_peak(config.intervals or ""):
        decisions["intervals.kind"] = "narrowPeak"
    if targets:
        if not all(spec.bin for spec in targets.table.tracks):
            config.check_bin()
        inputs |= targets.inputs
        decisions["tracks"] = targets.digest
    for name, feature in (config.features or {}).items():
        inputs |= {f"feature {name} {n}": identify(path) for n, path in enumerate(feature.files)}
        declared = feature.dtype, feature.shape, feature.per, feature.channels
        decisions[f"feature.{name}"] = cache.key(declared, user_functions.digest(feature.make))[:16]
    return BuildJob(config, inputs, targets, dataset, has_own_length, decisions=decisions)


def _identify_bases(config: BuildConfig, notes: Notes) -> InputFile:
    """Identifies --fasta, or else --sequences, which is a table unless it is a FASTA."""
    if config.fasta:
        return identify_fasta(config.fasta, notes, config.text_encoding)
    file = replace(identify(config.rows_path), encoding=config.text_encoding)
    return file if is_fasta(file) else replace(file, columns=config.columns)


def plan(job: BuildJob, notes: Notes) -> Plan:
    """Checks a build's inputs against each other, and decides every record and shard."""
    config, previous, targets = job.config, previous_version(job.config), job.targets
    if targets:
        targets.check_bin_is_used(config)
        if latest := previous_version(config, versions.previous):
            targets = targets.following(latest.manifest.tracks, notes)
            warn_of_moved_tracks(latest.manifest.tracks, targets.table.tracks, notes)
    check_record_size(made := _made_features(job, targets))
    genome, grid = open_inputs(job, notes)
    selection = select_windows(job, genome, grid, previous, notes)
    windows, rows = selection.windows, selection.windows.columns()
    if config.variable_length:
        rows["length"] = windows.end - windows.start
    if name := job.decisions.get("genome"):
        rows["genome"] = coded([name], np.zeros(len(windows), np.uint8))
    schema = Schema(
        record="SequenceExample" if config.variable_length else "Example",
        length=None if config.variable_length else config.length,
        crop=config.crop,
        bin=job.bin if config.has_bins else None,
        mirrored=selection.mirrored,
        encoding=config.encoding,
        features=_joined(made, column_features(rows)),
    )
    side_files: SideFiles = {layout.DROPPED: windows.drops.table}
    fields = selection.manifest_fields()
    if config.is_library:  # it has a contig for each sequence, whose lengths the plan keeps
        fields["contigs"] = {}
    if targets:
        targets.check(bool(windows.minus.any()), notes)
        targets = targets.measured(genome.contigs)
        side_files[layout.TARGETS] = partial(iter, [targets.table.text()])
        fields |= {"tracks": list(targets.table.tracks), "transform": config.transform}
    places = WindowStarts(windows.contig, windows.start, windows.minus)
    source = _source(job, schema, targets, grid, places, notes)
    samples = [_sample_sequence(job.fasta, rows, schema)]
    samples += [each.sample() for each in source.prepared]
    manifest = new_manifest(job, schema, previous, notes, **fields)
    return make_plan(job, manifest, selection.tables(rows), source, side_files, samples)


def source_of(job: BuildJob, manifest: Manifest, rows: Columns) -> Source:
    """Returns a source for the rows of a finished dataset. The user's table is not read again."""
    genome, grid = open_inputs(job, notes := Notes(), is_stored=True)
    contig = genome.contigs.numbers(manifest.contig_names(rows))
    places = WindowStarts(contig, rows["start"], rows["strand"] == "-")
    return _source(job, manifest.record_schema, job.targets, grid, places, notes)


def open_inputs(job: BuildJob, notes: Notes, is_stored: bool = False) -> tuple[Genome, Grid | None]:
    """Opens a build's genome, and makes the grid of its bins if it has any."""
    config, genome = job.config, open_genome(job.fasta, notes, job.inputs.get("aliases"))
    if not config.has_bins:
        return genome, None
    bins = config.span // job.bin
    return genome, make_grid(config, genome.contigs, bins, job.bin, notes, is_stored)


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


def _source(
    job: BuildJob,
    schema: Schema,
    targets: Targets | None,
    grid: Grid | None,
    places: WindowStarts,
    notes: Notes,
) -> Source:
    """Returns the source of the records whose windows lie at these places."""
    config, fasta = job.config, job.fasta
    sources: list[FeatureSource] = [Sequences(fasta, schema)]
    if grid and targets:
        sources += targets.sources(schema, grid, places, config.scratch, notes)
    if grid and config.store_unmappable:
        sources.append(Mask("umap", grid, schema.crop))
    if config.features:
        makers = {name: _pickled(name, feature) for name, feature in config.features.items()}
        sources.append(UserFeatures(schema, makers))
    return Source(schema, sources, [fasta])


def _made_features(job: BuildJob, targets: Targets | None) -> dict[str, StoredFeature]:
    """Returns the features that are made, as against planned."""
    config = job.config
    length, bins = None if config.variable_length else config.length, config.span // job.bin
    arrays = {"sequence": StoredFeature.of_sequence(config.encoding, length)}
    if config.variants:
        arrays["alt_sequence"] = arrays["sequence"]
    if targets:
        arrays |= targets.features(config.bin, config.length, config.crop)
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
        (chrom,) = genome.names_of({name: column[at : at + 1] for name, column in rows.items()})
        bases = genome.fetch(chrom, start, min(end, start + _SAMPLED_BASES))
        pieces.append(schema.codec.encode(bases).tobytes())
    return schema.codec.size(length) * len(schema.sequences), pieces


def _pickled(name: str, feature: Feature) -> bytes:
    try:
        return user_functions.pack(feature.make)
    except (TypeError, pickle.PicklingError) as error:
        raise InputError(
            f"The function of the feature {quote(name)} cannot be sent to workers: {error}. "
            "Open files and connections inside the function."
        ) from None
