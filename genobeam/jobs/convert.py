"""Resolves and plans `convert`, which makes a new dataset from an existing one."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import chain, islice
from typing import Any

import numpy as np

from genobeam.arrays import Columns, coded, numbered
from genobeam.dataset import layout
from genobeam.dataset.containers import CONTAINERS
from genobeam.dataset.manifest import Manifest
from genobeam.dataset.plan_file import PlanTables, read_plan
from genobeam.errors import InputError, Notes, quote, some
from genobeam.inputs.contigs import Contigs, with_aliases
from genobeam.inputs.genome import Genome, open_genome
from genobeam.inputs.genome_set import fasta_inputs, identify_fasta, name_of, refuse_for_many
from genobeam.jobs import derived
from genobeam.jobs.convert_sources import ComparedSequences, Copied
from genobeam.jobs.derived import Originals
from genobeam.jobs.plan import (
    Plan,
    SideFiles,
    identify_inputs,
    make_plan,
    new_manifest,
    previous_version,
)
from genobeam.jobs.selection import Selection, separate
from genobeam.jobs.source import FeatureSource, Sample, Shard, Source
from genobeam.jobs.targets import (
    Targets,
    WindowStarts,
    make_grid,
    resolve_targets,
    warn_of_moved_tracks,
    with_clip_rule,
)
from genobeam.options.convert import ConvertConfig
from genobeam.options.kinds import flag
from genobeam.records import batches
from genobeam.records.batches import concatenate
from genobeam.records.schema import Schema, StoredFeature
from genobeam.tracks.discovery import measured_contigs
from genobeam.tracks.spec import DEFAULT_TRANSFORM, TrackSpec
from genobeam.tracks.table import TargetsTable, in_order_of, track_positions
from genobeam.tracks.table_reader import read_targets
from genobeam.windows import leakage
from genobeam.windows.windows import Drops, Origin, Windows

_VALUE_OPTIONS = ("decimals", "interpolate", "bit_compatible", "unmappable_clip")
_TRIED = 3


@dataclass(frozen=True, eq=False)
class ConvertJob(derived.DerivedJob[ConvertConfig]):
    """A job of `convert`."""

    kept: list[int]
    """The source's tracks that are kept."""
    added: Targets | None
    """The tracks that follow them."""
    transform: str | None
    settings: dict[str, Any]
    """What the first build said of bins and values, for tracks that are added later."""


def resolve(config: ConvertConfig, notes: Notes) -> ConvertJob:
    """Opens the source, and identifies and recognises the other inputs."""
    dataset, inputs, decisions = derived.resolve_source(config)
    old, settings, added = dataset.manifest, _settings(dataset.manifest), None
    if old.genomes:
        refuse_for_many(config)
    if config.transform and old.transform and config.transform != old.transform:
        raise InputError(
            f"The dataset's tracks have the {old.transform} transform, and all tracks of a "
            "dataset share one. Leave --transform out."
        )
    transform = config.transform or old.transform
    if config.targets:
        transform = transform or settings.get("transform", DEFAULT_TRANSFORM)
        added = resolve_targets(config, str(transform), notes, settings.get("clip"))
        joined = {spec.feature for spec in added.table.tracks}.intersection(dataset.schema.targets)
        is_wide = any(dataset.schema.features[name].dtype == "float32" for name in joined)
        if is_wide and config.target_dtype == "float16":
            raise InputError(
                "The dataset's targets are float32, and convert never rounds them. Leave "
                "--target-dtype out, or build the dataset again with it."
            )
    elif not old.tracks:
        transform = None
    every = [*range(len(old.tracks))]
    kept = track_positions(old.tracks, config.tracks) if config.tracks else every
    if config.fasta:
        inputs |= fasta_inputs(identify_fasta(config.fasta, notes, config.text_encoding))
    inputs |= identify_inputs(config, source=None, targets=None, fasta=None)
    if added:
        inputs |= added.inputs
        decisions["tracks"] = added.digest
    return ConvertJob(
        config, inputs, dataset, kept, added, transform, settings, decisions=decisions
    )


def plan(job: ConvertJob, notes: Notes, stored: Manifest | None = None) -> Plan:
    """Checks a conversion, and decides every record and shard.

    `stored` is the job's finished dataset, if that is being validated. No rule for new datasets
    then refuses it.
    """
    config, dataset, old = job.config, job.dataset, job.dataset.manifest
    derived.check_source(dataset, notes)
    geometry, previous = _geometry(job), previous_version(config)
    added, table, saturated = _tracks(job, previous.manifest.tracks if previous else [], notes)
    added_features = _added_features(added, geometry) if added else {}
    compression = config.compression or old.compression
    if config.compression_level and compression == "none":
        raise InputError("--compression-level needs --compression, as the dataset has none.")

    earlier, fields = read_plan(dataset), dict[str, Any]()
    side_files: SideFiles = {layout.TARGETS: lambda: [table.text()]} if table else {}
    if dataset.coordinates:
        selection = _select(job, geometry, stored, notes)
        windows, drops = selection.windows, selection.windows.drops
        originals, placed = Originals(dataset, windows.origin), windows.columns()
        moved = ("start", "end") if old.genomes else ("chrom", "start", "end")
        rows = originals.rows(earlier.rows) | {name: placed[name] for name in moved}
        lacks_genome = "fasta" in old.inputs and "genome" not in geometry.features
        if lacks_genome and CONTAINERS[config.format].names_genome:
            names = [name_of(old.inputs["fasta"].path)]
            rows["genome"] = coded(names, np.zeros(len(windows), np.uint8))
        pairs = selection.pairs or (earlier.near_copies if selection.near_copies else {})
        left_out = concatenate([earlier.dropped, drops.columns()])
        tables = PlanTables(rows, left_out, earlier.regions, pairs)
        side_files[layout.DROPPED] = lambda: chain(
            derived.dropped_table(dataset), islice(drops.table(), 1, None)
        )
        dropped = Counter(old.dropped)
        dropped.update(drops.counts())
        fields = {"dropped": dropped, "leakage": selection.leaks, "homology": selection.near_copies}
        if config.fasta:
            fields["contigs"] = windows.contig_lengths()
    else:
        originals = Originals(dataset, np.arange(sum(old.splits.values())))
        rows, tables = {}, earlier._replace(rows={}, near_copies={})
        side_files[layout.DROPPED] = lambda: derived.dropped_table(dataset)

    features = geometry.features | originals.carried_features(rows)
    sequence = StoredFeature.of_sequence(geometry.encoding, geometry.length)
    schema = geometry.changed(features=features | dict.fromkeys(geometry.sequences, sequence))
    schema = schema.with_tracks(job.kept, added_features)
    gains_case = schema.encoding == "letters" != dataset.schema.encoding and bool(schema.sequences)
    fasta = job.inputs.get("fasta")
    reads_anew = bool(fasta) and (gains_case or schema.length != dataset.schema.length)
    sources: list[FeatureSource] = [Copied(originals, schema, job.kept, set(rows), not reads_anew)]
    if fasta:
        sources.append(ComparedSequences(fasta, schema, originals, reads_anew))
    elif gains_case:
        notes.tell(
            f"The {dataset.schema.encoding} encoding keeps no lower case, so the letters are all "
            "A, C, G, T and N. Give --fasta to store the genome's own."
        )
    source = Source(schema, sources, list(job.named_inputs.values()), originals)
    samples = _sample(source, rows, len(originals.numbers))
    if added:  # `_geometry` has seen to it that there are coordinates
        if stored is None:
            _check_masks(config, _new_settings(job))
            added.check(bool((rows["strand"] == "-").any()), notes)
        grid = make_grid(config, windows.contigs, 1, 1, notes, stored is not None)
        places = WindowStarts(windows.contig, windows.start, rows["strand"] == "-")
        tracks = added.sources(schema, grid, places, config.scratch, notes)
        source = replace(source, feature_sources=[*sources, *tracks])
        samples += [each.sample() for each in tracks]

    is_mixed = added and job.kept and not (old.transform or config.transform)
    manifest = new_manifest(
        job,
        schema,
        previous,
        notes,
        compression=compression,
        shuffled=dataset.manifest.shuffled,
        tracks=list(table.tracks) if table else [],
        transform=None if is_mixed else job.transform,
        track_settings=_new_settings(job),
        random_n=old.random_n and not reads_anew,
        saturated=saturated,
        **originals.manifest_fields() | fields,
    )
    return make_plan(job, manifest, tables, source, side_files, samples)


def source_of(job: ConvertJob, manifest: Manifest, rows: Columns) -> Source:
    """Returns a source that derives the records of a finished conversion again."""
    return plan(job, Notes(), manifest).source


def _geometry(job: ConvertJob) -> Schema:
    """Returns the old schema, with the new length, crop, bin and encoding."""
    config, dataset, old = job.config, job.dataset, job.dataset.schema
    for name in ("length", "targets", "fasta"):
        if config.is_set(name) and not (dataset.coordinates and old.length and old.sequences):
            raise InputError(
                f"--{name} needs a dataset with sequences of one length and a sequences.bed."
            )
    if config.targets and len(old.sequences) > 1:
        raise InputError("Tracks cannot be added to a dataset of variants.")
    if config.targets and not (config.fasta or dataset.contig_lengths):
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
    if growth and "sequences" in dataset.manifest.inputs and not config.fasta:
        raise InputError("To pad whole sequences, build the dataset again with that --length.")
    if growth and not config.fasta:
        raise InputError("--length needs --fasta, to take the added bases from.")
    if old.bin and config.bin and config.bin != old.bin:
        raise InputError(f"The dataset has bins of {old.bin} bp. Leave --bin out.")
    width = old.bin or config.bin or job.settings.get("bin", 128)
    if job.added and not old.bin:
        width = job.added.dataset_bin(width)
    if config.bin not in (None, width):
        raise InputError("Each output has its own bins in the targets table. Leave --bin out.")
    if config.targets and (span := (old.length or 0) - 2 * old.crop) % width:
        raise InputError(f"The labelled span, {span:,} bp, is not a multiple of --bin {width}.")
    return old.lengthened(config.length).changed(
        bin=width if config.targets else old.bin, encoding=config.encoding or old.encoding
    )


def _added_features(added: Targets, geometry: Schema) -> dict[str, StoredFeature]:
    """Returns how the added tracks of each output are stored, and refuses those that cannot be."""
    features, old, names = {}, geometry.features, geometry.targets
    for name, own in added.by_feature().items():
        if name in old and name not in names:
            raise InputError(f"Tracks cannot be added to a dataset that has a {name} of your own.")
        if name == "target" and names and name not in names:
            raise InputError(
                f"The dataset's tracks are in {some(names)}. Give --targets a table that says in "
                "a column output where the added ones go."
            )
        axis = old[name].axis if name in old else None
        width = axis.step if axis else geometry.bin or 1
        features[name] = new = own.features(width, geometry.length, geometry.crop)[name]
        if axis and (new.axis, new.between_bases) != (axis, old[name].between_bases):
            between = ", with between_bases" if old[name].between_bases else ""
            raise InputError(
                f"The dataset's {name} has bins of {width} bp{between}. Give the added tracks the "
                "same, or another name in the column output."
            )
    return features


def _select(job: ConvertJob, geometry: Schema, stored: Manifest | None, notes: Notes) -> Selection:
    """Returns the windows to keep: all, unless they are widened or have no tracks."""
    config, dataset, fasta = job.config, job.dataset, job.inputs.get("fasta")
    genome = open_genome(fasta, notes, job.inputs.get("aliases")) if fasta else None
    windows = _windows(job, geometry.crop - dataset.schema.crop, genome, notes)
    # A dataset that records no rules has kept its unmeasured records.
    if job.added and not job.kept and (stored is None or stored.rules is not None):
        is_measured = measured_contigs(job.added.tracks, windows.contigs)[windows.contig]
        windows = windows.drop(~is_measured & is_measured.any(), "contig in no track")
        if empty := [name for name, count in windows.counts().items() if not count]:
            raise InputError(
                f"No track has the contigs of the split {empty[0]}, so it would have false "
                "targets. Add a track that has them."
            )
    is_wider = geometry.length != dataset.schema.length
    if not is_wider and config.leakage is None and leakage.training_side(windows).any():
        config = config.changed(leakage="warn")
    asks = any(map(job.config.is_set, ("homology", "homology_length", "homology_identity")))
    if not (is_wider or (asks and config.homology not in ("warn", "off"))):
        selection = separate(Selection(windows), geometry.crop, None, config, notes)
        return replace(selection, near_copies=dataset.manifest.homology)
    if genome is None:
        raise InputError("--homology needs --fasta, to search it for near-copies.")
    return separate(Selection(windows), geometry.crop, genome, config, notes)


def _windows(job: ConvertJob, margin: int, genome: Genome | None, notes: Notes) -> Windows:
    """Returns the dataset's records, widened by `margin` a side."""
    dataset, known = job.dataset, job.dataset.coordinates
    names, which = numbered(known["chrom"])
    contigs = genome.contigs if genome else _recorded_contigs(job, notes)
    found = {name: contigs.find(name) for name in names}
    if missing := [quote(name) for name, contig in found.items() if contig is None]:
        raise InputError(
            f"{job.inputs['fasta'].path} lacks {some(missing)}, which {dataset.folder} has records "
            f"on. It may be another assembly. {contigs.hint()}"
        )
    numbers = {name: contig or 0 for name, contig in found.items()}
    contigs.tell_of_spellings(dataset.folder, numbers, notes)
    crop, splits = dataset.schema.crop, dataset.manifest.splits
    contig = np.array(list(numbers.values()))[which]
    if (past := known["start"] + crop >= contigs.lengths[contig]).any() and dataset.is_basenji:
        at = int(past.argmax())
        raise InputError(
            f"{dataset.folder} has a record at {names[which[at]]}:{known['start'][at] + crop}, "
            f"past that contig's end in {job.inputs['fasta'].path}. It may be another assembly."
        )
    drops = Drops(contigs, Origin(contig, known["start"] + crop, known["end"] - crop))
    windows = Windows.of(drops, known["start"] - margin, known["end"] + margin)
    split = np.repeat(np.arange(len(splits), dtype=np.int16), list(splits.values()))
    return replace(windows, split=split, split_names=tuple(splits), folds=dataset.manifest.folds)


def _recorded_contigs(job: ConvertJob, notes: Notes) -> Contigs:
    """Returns the contigs as the dataset knows them, where there is no FASTA."""
    known, aliases = job.dataset.coordinates, job.inputs.get("aliases")
    furthest = dict.fromkeys(numbered(known["chrom"])[0], int(known["end"].max()))
    lengths = job.dataset.contig_lengths or furthest
    contigs = Contigs(tuple(lengths), np.array(list(lengths.values())))
    if aliases is None:
        return contigs
    return with_aliases(contigs, aliases.path, aliases.encoding, notes)


def _sample(source: Source, rows: Columns, count: int) -> list[Sample]:
    """Converts the first records: that shows a wrong FASTA now, and how well they compress."""
    shard = Shard("", 0, 0, min(_TRIED, count))
    made = source.batches(shard, shard.part_of(rows))
    records = [record for batch in made for record in batches.rows(batch)]
    arrays = [name for name, feature in source.schema.features.items() if feature.is_array]
    pieces = [[r[name].tobytes() for r in records] for name in arrays if name in records[0]]
    return [(len(sample[0]), sample) for sample in pieces]


def _tracks(
    job: ConvertJob, previous: Sequence[TrackSpec], notes: Notes
) -> tuple[Targets | None, TargetsTable | None, list[int]]:
    """Returns the added tracks, the table of all, and each track's saturated bins so far.

    An added track follows the kept ones of its output, in the order of the previous version's.
    """
    added, counts = job.added, job.dataset.manifest.saturated
    if added and added.needs_totals:
        if "fasta" not in job.inputs:
            raise InputError(
                "The added tracks' depths and means are over the genome. Give --fasta."
            )
        genome = open_genome(job.inputs["fasta"], Notes(), job.inputs.get("aliases"))
        added = added.measured(genome.contigs)
    saturated = [counts[at] if counts else 0 for at in job.kept]
    if added:
        kept = in_order_of(previous, [job.dataset.manifest.tracks[at] for at in job.kept])
        added = added.following([s for at, s in enumerate(previous) if at not in kept], notes)
    table = _kept_table(job, notes) if job.kept else None
    if added and table:
        _warn_of_differences(job, added.table, notes)
    if added:
        table = table.joined(added.table) if table else added.table
        saturated += [0] * len(added.tracks)
        names = [*job.dataset.schema.targets, *added.by_feature()]
        ranks = [names.index(track.feature) for track in table.tracks]
        order = sorted(range(len(ranks)), key=ranks.__getitem__)
        if order != sorted(order):
            table, saturated = table.take(order), [saturated[at] for at in order]
    warn_of_moved_tracks(previous, table.tracks if table else [], notes)
    return added, table, saturated


def _kept_table(job: ConvertJob, notes: Notes) -> TargetsTable:
    """Returns the source's targets table, with only the rows that --tracks keeps."""
    dataset, kept = job.dataset, job.kept
    old, path = dataset.manifest.tracks, dataset.path(layout.TARGETS)
    is_whole = kept == [*range(len(old))]
    original = dataset.side_file(layout.TARGETS)
    if not all(track.sum_stat for track in old):
        if is_whole and job.added is None and original is not None:
            return TargetsTable(tuple(old), (), original=original)
        raise InputError(
            f"Tracks cannot be chosen or added while {path} is missing or faulty. "
            "genobeam inspect says what is wrong with it."
        )
    table = replace(read_targets(path, Notes()), tracks=tuple(old))
    if job.transform and not dataset.manifest.transform:
        table = with_clip_rule(table, job.transform, job.config.clip, notes)
    if is_whole and job.added is None:
        return table
    if len(set(kept)) < len(kept):
        raise InputError("--tracks names one track twice.")
    if alone := [old[at].identifier for at in kept if old[at].strand_pair not in kept]:
        notes.warn(
            "unpaired-strands",
            f"--tracks leaves {some(alone)} without a strand pair, so the targets cannot be "
            "reverse-complemented. For that, keep both strands.",
        )
    notes.tell(f"Keeping the tracks {some([old[at].identifier for at in kept])}.")
    return table.take(kept)


def _warn_of_differences(job: ConvertJob, added: TargetsTable, notes: Notes) -> None:
    old, config = job.dataset.manifest, job.config
    if not (old.transform or config.transform):
        notes.warn(
            "unknown-transform",
            f"The added tracks have the {job.transform} transform, and the old ones' is "
            "not known, so the new dataset records none. --transform gives it for all tracks.",
        )
    values = _values_of(config.resolved(), bool(config.blacklist))
    if other := [flag(n) for n, value in values.items() if job.settings.get(n, value) != value]:
        notes.warn(
            "mixed-track-rules",
            f"The old tracks were made with another setting of {some(other)} than the added "
            "ones. To treat all alike, repeat the first build's flags.",
        )
    names = {(old.tracks[at].output, old.tracks[at].identifier) for at in job.kept}
    if twice := [new.identifier for new in added.tracks if (new.output, new.identifier) in names]:
        notes.warn("repeated-track-names", f"The dataset already has tracks called {some(twice)}.")


def _check_masks(config: ConvertConfig, settings: dict[str, Any]) -> None:
    """Refuses to add tracks that would keep the artefacts which the old ones lost."""
    quantile, lacking = settings.get("unmappable_clip", 1), []
    if settings.get("blacklist") and not config.blacklist:
        lacking.append("--blacklist BED")
    if quantile < 1 and not config.is_set("unmappable_clip"):
        lacking.append(f"--unmappable BED --unmappable-clip {quantile:g}")
    if lacking:
        raise InputError(
            "The dataset's tracks are masked, and the added ones would not be. Add "
            f"{' '.join(lacking)}, as in the first build."
        )


def _new_settings(job: ConvertJob) -> dict[str, Any]:
    """Returns the settings to record. A dataset's first tracks bring their own."""
    config = job.config
    if job.kept or not job.added:
        return job.settings
    values = _values_of(config.resolved(), bool(config.blacklist))
    return job.settings | values | {"clip": config.clip}


def _settings(manifest: Manifest) -> dict[str, Any]:
    """Returns what a dataset's first build said of bins and values."""
    settings = dict(manifest.track_settings)
    if manifest.command != "build":
        return settings
    settings |= {
        n: manifest.options[n] for n in ("bin", "transform", "clip") if n in manifest.options
    }
    return settings | _values_of(manifest.options, "blacklist" in manifest.inputs)


def _values_of(options: dict[str, Any], has_blacklist: bool) -> dict[str, Any]:
    return {name: options[name] for name in _VALUE_OPTIONS} | {"blacklist": has_blacklist}
