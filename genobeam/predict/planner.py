"""Resolves and plans `predict`, and settles what it scores and how."""

import math
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import chain
from typing import Any

import numpy as np

from genobeam import storage
from genobeam.arrays import TEXT, Array, Columns, Ints
from genobeam.dataset import layout
from genobeam.dataset.manifest import Manifest, read_manifest
from genobeam.dataset.plan_file import PlanTables, read_plan
from genobeam.dataset.stored import StoredDataset
from genobeam.errors import InputError, Notes, ValidationError, counted, quote
from genobeam.jobs import derived
from genobeam.jobs.derived import Originals
from genobeam.jobs.plan import Plan, identify_inputs, make_plan, new_manifest, previous_version
from genobeam.jobs.source import Source
from genobeam.jobs.targets import with_clip_rule
from genobeam.options.build import BuildConfig
from genobeam.predict import tables
from genobeam.predict.calling import Caller
from genobeam.predict.fitting import BINS_NEED_AN_AXIS, choose_outputs, make_caller
from genobeam.predict.models import FromFunction, Model, find_model
from genobeam.predict.options import PredictConfig
from genobeam.predict.scores import LOCAL_WINDOW, Genes, ScoredTrack, Scorer, Untransform
from genobeam.predict.source import PREFIXES, Predictions, deleted, first_build, holds, next_bases
from genobeam.predict.tables import ScoreFiles
from genobeam.records.batches import concatenate
from genobeam.report import gather
from genobeam.tracks.spec import DEFAULT_TRANSFORM, TRANSFORMS, TrackSpec
from genobeam.tracks.strands import joint_name, strands_of
from genobeam.tracks.table import TargetsTable, track_positions
from genobeam.tracks.table_reader import read_targets

Shapes = dict[str, tuple[int, ...]]
_FEW = 256
"""The most values of an output that get a column each in predictions.parquet."""


@dataclass(frozen=True, eq=False)
class PredictJob(derived.DerivedJob[PredictConfig]):
    """A job of `predict`."""

    model: Model


def resolve(config: PredictConfig, notes: Notes) -> PredictJob:
    """Opens the source, and identifies and recognises the model."""
    dataset, inputs, decisions = derived.resolve_source(config)
    model = find_model(config.model, config.device)
    inputs |= model.inputs() | identify_inputs(config, source=None, model=None)
    facts = stated_settings(config, dataset.manifest) if config.scores else {}
    if isinstance(model, FromFunction):
        facts["weights"] = model.loaded.weights
    decisions |= {f"model.{name}": str(value) for name, value in facts.items()}
    return PredictJob(config, inputs, dataset, model, decisions=decisions)


def plan(job: PredictJob, notes: Notes) -> Plan:
    """Tries the model on the first record, and decides every record and shard."""
    dataset, old = job.dataset, job.dataset.manifest
    derived.check_source(dataset, notes)
    chosen = job.config.splits or old.splits
    numbers = np.sort(np.concatenate([np.array(dataset.numbers(split)) for split in chosen]))
    earlier = read_plan(dataset)
    originals = Originals(dataset, numbers)
    predictions, outputs = _predictions(job, originals, earlier.rows, notes)
    rows = originals.rows(earlier.rows)
    features = predictions.features() | originals.carried_features(rows)
    schema = dataset.schema.changed(record="Example", bin=None, features=features)
    with np.errstate(over="ignore"):
        pieces = [values.astype(np.float16).tobytes() for values in outputs]
    fields = originals.manifest_fields()
    leaks = [leak for leak in old.leakage if {leak.split, leak.other} <= fields["splits"].keys()]
    manifest = new_manifest(
        job, schema, previous_version(job.config), notes, leakage=leaks, **fields
    )
    source = Source(
        schema,
        [predictions],
        list(job.named_inputs.values()),
        originals,
        needs_tensorflow=True,
        accumulator=predictions.accumulator if predictions.tables else None,
        later_files=[name for table in predictions.tables for name in table.files],
    )
    return make_plan(
        job,
        manifest,
        PlanTables(rows, earlier.dropped, {}, {}),
        source,
        {layout.DROPPED: lambda: derived.dropped_table(dataset)},
        [(len(piece), [piece]) for piece in pieces],
    )


def source_of(job: PredictJob, manifest: Manifest, rows: Columns) -> Source:
    """Returns a source that derives the records of a finished prediction again."""
    if job.config.scores and manifest.rules is None:
        raise InputError(
            "--deep cannot derive these scores again: an earlier genobeam made them, and they "
            "differ from the published scripts'. Validate without --deep, or score again."
        )
    return plan(job, Notes()).source


def _predictions(
    job: PredictJob, originals: Originals, planned: Columns, notes: Notes
) -> tuple[Predictions, list[Array]]:
    """Fits the model to the dataset, and returns the source and the first record's outputs."""
    config, dataset, numbers = job.config, job.dataset, originals.numbers
    sample = _first_sequence(job, int(numbers[0]))
    caller = make_caller(job.model, config, dataset.schema.length, sample, notes)
    shifts = config.shifts or (0,)
    if max(map(abs, shifts)) >= (caller.length or dataset.schema.length or np.inf):
        raise InputError("--shifts would move the whole sequence out of the model's input.")
    table = read_targets(config.targets, notes, needs_files=False) if config.targets else None
    outputs = choose_outputs(caller, config, table, dataset.manifest, sample, notes)
    shapes = {name: values.shape for name, values in outputs.items()}
    is_wide = config.float32 or any(
        dataset.schema.features[name].dtype == "float32" for name in dataset.schema.targets
    )
    dtypes = {
        name: "float32" if is_wide or not holds("float16", values) else "float16"
        for name, values in outputs.items()
    }
    source = Predictions(originals, caller, shifts, config.top_k or 0, shapes, dtypes)
    if config.scores:
        variants = _variants(dataset, planned, numbers)
        ((name, values),) = outputs.items()
        scorer = make_scorer(
            caller, config, table, dataset.manifest, variants, (name, values), notes
        )
        source.scorer, source.tables = scorer, [ScoreFiles(scorer)]
        source.next_bases = next_bases(scorer, dataset.manifest, variants)
        if (kept := (caller.kept or {}).get(name)) is not None:
            shapes[name] = (*values.shape[:-1], len(kept))
        source.shapes = shapes if config.keep_predictions else {}
    else:
        source.tables = _tables(job, shapes, caller, notes)
    return source, list(outputs.values())


def _variants(dataset: StoredDataset, planned: Columns, numbers: Ints) -> Columns:
    """Returns the variants' places and alleles, from the dataset's plan or else its records."""
    known = dataset.coordinates | planned
    if "position" not in known:
        kinds: dict[str, Any] = {"position": np.int64, "ref": TEXT, "alt": TEXT}
        stored = dataset.batches(range(int(numbers[-1]) + 1), list(kinds))
        known |= concatenate([{n: np.array(batch[n], kinds[n]) for n in kinds} for batch in stored])
    return {name: column[numbers] for name, column in known.items()}


def _first_sequence(job: PredictJob, number: int) -> Array:
    dataset, schema = job.dataset, job.dataset.schema
    if not schema.sequences:
        raise InputError(f"{dataset.folder} holds predictions, and no sequence to predict from.")
    if job.config.scores and not schema.features.keys() >= {"alt_sequence", "position"}:
        raise InputError(
            f"--scores needs variants, and {dataset.folder} has none. Make a dataset of them "
            "with genobeam build --variants."
        )
    (first,) = dataset.records(range(number, number + 1))
    return schema.codec.decode(first["sequence"], schema.length or int(first["length"]))


def _tables(
    job: PredictJob, shapes: Shapes, caller: Caller, notes: Notes
) -> list[tables.OutputTable]:
    """Returns the tables that sum up the predictions."""
    manifest = job.dataset.manifest
    found: list[tables.OutputTable] = []
    schema = job.dataset.schema
    if few := [name for name, s in shapes.items() if math.prod(s) == max(s or (1,)) <= _FEW]:
        stored = [PREFIXES[sequence] + name for sequence in schema.sequences for name in few]
        about = ["chrom", "start", "end", "strand"]  # which Basenji's schema lacks
        about += [n for n, f in schema.features.items() if f.per == "record" and not f.is_array]
        found.append(tables.PredictionTable(stored, about, schema, gather.columns(manifest)))
    if "alt_sequence" in schema.features:
        found.append(tables.VariantEffects({n: (s or (1,))[-1] for n, s in shapes.items()}))
    if pairs := _compared(job, shapes, caller, notes):
        names_of = {t: [track.identifier for track in manifest.tracks_of(t)] for _, t in pairs}
        found.append(tables.Correlations(pairs, names_of))
    if job.config.top_k:
        names = {len(words): words for words in list(manifest.classes.values())[:1]}
        classes = {
            output: names.get(shape[0]) or [str(n) for n in range(shape[0])]
            for output, shape in shapes.items()
            if len(shape) == 1
        }
        if not classes:
            raise InputError("--top-k needs an output of shape (batch, classes).")
        found.append(tables.TopClasses(classes))
    return found


def _compared(
    job: PredictJob, shapes: Shapes, caller: Caller, notes: Notes
) -> list[tuple[str, str]]:
    """Pairs the model's outputs with the features of tracks. Among several, names must agree."""
    targets, pairs = job.dataset.schema.targets, []
    for target in targets:
        names = (target, target.removeprefix("target/"))
        own = {name: shapes[name] for name in shapes if name in names or len(targets) == 1}
        if own:
            pairs += [(name, target) for name in _comparable(job, target, own, caller, notes)]
        else:
            notes.tell(f"{target} has no correlations, since no output is called {names[1]}.")
    return pairs


def _comparable(
    job: PredictJob, target: str, shapes: Shapes, caller: Caller, notes: Notes
) -> list[str]:
    """Names the outputs that have the dataset's tracks, in bins that can be centred on its own."""
    schema, feature = job.dataset.schema, job.dataset.schema.features[target]
    assert feature.axis is not None
    bins, width, tracks = feature.axis.count or 0, feature.axis.step, len(feature.tracks)
    length = caller.length or schema.length or 0

    def has_the_width(name: str, count: int) -> bool:
        if job.config.bin and len(schema.targets) == 1:
            return job.config.bin == width
        is_same = count == bins and length == schema.length
        return is_same or caller.has_bins_of(name, width, length, count)

    outputs = [
        name
        for name, shape in shapes.items()
        if shape[1:] == (tracks,) and (shape[0] - bins) % 2 == 0 and shape[0] * width <= length
        if has_the_width(name, shape[0])
    ]
    for name in outputs:
        if shapes[name][0] != bins:
            notes.tell(
                f"{name} has {shapes[name][0]:,} bins of {width:,} bp, and the targets have "
                f"{bins:,}. The central ones are compared."
            )
    if not outputs:
        notes.tell(
            "There are no correlations, since no output is known to have the tracks and the "
            f"bins of the targets. If one has those tracks and bins, give --bin {width}."
            if len(schema.targets) == 1
            else f"{target} has no correlations, since its output has other tracks or bins."
        )
    return outputs


def stated_settings(config: PredictConfig, dataset: Manifest) -> dict[str, Any]:
    """Returns what is stated of the model's `transform`, `clip` and `bin`.

    A flag comes first, then the dataset whose targets.txt is the model's table, and then the
    options that the variants were built with. A default of `build` states nothing.
    """
    built = first_build(dataset)
    settings = {
        name: value
        for name in ("transform", "bin")
        if (value := built.options.get(name)) and built.command == "build"
        if built.rules or value != BuildConfig.model_fields[name].default  # which older ones record
    }
    trained = None
    if config.targets and config.targets.endswith("/" + layout.TARGETS):
        with suppress(ValidationError):  # another program's manifest.json
            trained = read_manifest(storage.parent(config.targets))
    if trained and trained.transform:
        features = trained.record_schema.features.values()
        widths = {feature.axis.step for feature in features if feature.tracks and feature.axis}
        settings |= {"transform": trained.transform, "clip": trained.options.get("clip")}
        settings["bin"] = widths.pop() if len(widths) == 1 else None
    flags = {"transform": config.transform, "clip": config.clip, "bin": config.bin}
    return {name: value for name in flags if (value := flags[name] or settings.get(name))}


def make_scorer(
    caller: Caller,
    config: PredictConfig,
    table: TargetsTable | None,
    dataset: Manifest,
    variants: Columns,
    sample: tuple[str, Array],
    notes: Notes,
) -> Scorer:
    """Returns the scorer for --scores, and narrows the caller to --tracks.

    `sample` is the output's name and one prediction.
    """
    (output, predicted), settings = sample, stated_settings(config, dataset)
    count = predicted.shape[-1] if predicted.ndim else 1
    bins, transform = predicted.size // count, settings.get("transform")
    if table is None:
        notes.tell("With no --targets, the predictions are scored as they are, and by number.")
        table = _numbered(output, count)
    else:
        transform = transform or _only_transform(table, config)
        _check_statistics(table, transform, config)
        table = with_clip_rule(table, transform, settings.get("clip"), notes)
    if config.tracks and predicted.ndim:
        table = _narrowed(table, config.tracks, caller, output)
    if predicted.ndim == 1 and count > 1 and not config.targets:
        notes.tell(f"{output} has one axis, so each value is scored alone. {BINS_NEED_AN_AXIS}")
    script = config.script or ("borzoi" if transform == "borzoi" else "baskerville")
    indels = config.indels or ("centre" if script == "borzoi" else "average")
    undone = f", after the {transform} transform is undone" if config.targets else ""
    notes.tell(f"The scores are those of {script}'s scripts{undone}.")
    scorer = Scorer(
        config.scores,
        output,
        _columns(table.tracks),
        Untransform(transform, table.tracks) if transform and config.targets else None,
        caller.length or dataset.record_schema.length or 0,
        bins,
        script,
        "average" if indels == "stitch" and bins == 1 else indels,
        dataset.contigs,
    )
    scorer.local = _local(scorer.columns, table, config, notes) if bins > 1 else []
    if (config.bin or 0) * bins > scorer.length:
        raise InputError(
            f"The model's {bins:,} bins of --bin {config.bin} would be longer than its input."
        )
    if config.genes and bins == 1:
        raise InputError(f"--genes needs bins, and {output} has none. {BINS_NEED_AN_AXIS}")
    if config.genes or scorer.local:
        scorer.width = _width(scorer, caller, settings.get("bin"), dataset)
        notes.tell(f"The model has {bins:,} bins of {scorer.width:,} bp, centred in its input.")
    if config.genes:
        scorer.genes = Genes.read(config.genes, dataset.contigs, notes)
        firsts = scorer.first_bin(variants["position"], deleted(variants))
        ends = firsts + bins * scorer.width
        scorer.gene_slots = scorer.genes.most_within(variants["chrom"], firsts, ends)
        if not scorer.gene_slots:
            notes.warn("no-genes", f"No gene of {config.genes} lies in the bins of any variant.")
            scorer.gene_slots = 1
    return scorer


def _numbered(output: str, count: int) -> TargetsTable:
    """Returns a table that only numbers an output's tracks."""
    specs = (
        TrackSpec(identifier=f"{output}:{at}", file="", sum_stat="sum", strand_pair=at)
        for at in range(count)
    )
    return TargetsTable(tuple(specs), ({},) * count)


def _only_transform(table: TargetsTable, config: PredictConfig) -> str:
    """Returns the transform of a table that has nothing to undo, or that fits only one."""
    statistics = {track.sum_stat for track in table.tracks}
    fitting = [name for name, each in TRANSFORMS.items() if statistics <= each.statistics.keys()]
    may_be_soft = config.clip == "soft" or not (config.clip or table.has_column("clip_soft"))
    is_squashed = any(
        track.clip_soft or (track.clip and may_be_soft) or track.sum_stat.endswith("_sqrt")
        for track in table.tracks
    )
    if len(fitting) > 1 and is_squashed:
        raise InputError(
            f"{config.targets} has clips or roots to undo, and does not say whose arithmetic made "
            "them. Give --transform borzoi for the published Borzoi, --transform basenji2 for "
            "Basenji2 and Enformer, or --transform baskerville for later models and for "
            "genobeam's default. Or give --targets the targets.txt of the dataset that the model "
            "was trained on."
        )
    return fitting[0] if len(fitting) == 1 else DEFAULT_TRANSFORM


def _check_statistics(table: TargetsTable, transform: str, config: PredictConfig) -> None:
    for track in table.tracks:
        if track.sum_stat not in TRANSFORMS[transform].statistics:
            raise InputError(
                f"{config.targets}: the sum_stat of {quote(track.identifier)} is "
                f"{quote(track.sum_stat)}, which the {transform} transform lacks. Correct it, or "
                "give --transform."
            )


def _narrowed(
    table: TargetsTable, chosen: Sequence[str], caller: Caller, output: str
) -> TargetsTable:
    """Applies --tracks. A pair is chosen by either strand, or by its joint name."""
    joint = {column.name: column.plus for column in _columns(table.tracks)}
    known = {track.identifier for track in table.tracks}
    named: list[int | str] = [name if name in known else joint.get(name, name) for name in chosen]
    asked = track_positions(table.tracks, named)
    pairs = (sorted((at, table.tracks[at].strand_pair)) for at in asked)  # order may tell strands
    places = list(dict.fromkeys(chain.from_iterable(pairs)))
    table = table.take(places)
    assert caller.kept is not None
    earlier = caller.kept[output]
    caller.kept[output] = np.array(places) if earlier is None else earlier[places]
    if caller.partners is not None:
        caller.partners[output] = np.array([track.strand_pair for track in table.tracks])
    return table


def _columns(tracks: Sequence[TrackSpec]) -> list[ScoredTrack]:
    columns = []
    for at, (track, strand) in enumerate(zip(tracks, strands_of(tracks), strict=True)):
        if strand == ".":
            columns.append(ScoredTrack(track.identifier, track.description, at, at))
        elif strand == "+":
            name = joint_name(track.identifier, tracks[track.strand_pair].identifier)
            columns.append(ScoredTrack(name, track.description, at, track.strand_pair))
    return columns


def _local(
    columns: list[ScoredTrack], table: TargetsTable, config: PredictConfig, notes: Notes
) -> list[int]:
    """Returns the columns whose `window` is `local`."""
    is_local = [
        any((name.lower(), cell.lower()) == ("window", "local") for name, cell in row.items())
        for row in table.cells
    ]
    for column in columns:
        if is_local[column.plus] != is_local[column.minus]:
            raise InputError(
                f"{config.targets}: the window of {quote(column.name)} is local on one strand "
                "only. Give both strands the same cell in the column window."
            )
    if local := [at for at, column in enumerate(columns) if is_local[column.plus]]:
        notes.tell(
            f"{counted(len(local), 'track')} with a local window: only the {LOCAL_WINDOW:,} bp "
            "around each variant are scored."
        )
    return local


def _width(scorer: Scorer, caller: Caller, stated: int | None, dataset: Manifest) -> int:
    """Returns the width of the model's bins: as stated, as it shows, or as a crop implies."""
    schema, bins, length = dataset.record_schema, scorer.bins, scorer.length
    if stated and stated * bins <= length:
        return stated
    spans = [(schema.length or 0) - 2 * schema.crop] if schema.crop else []
    implied = [span // bins for span in spans if span % bins == 0 and span <= length]
    for width in dict.fromkeys([*implied, length // bins]):
        if width and caller.has_bins_of(scorer.output, width, length, bins):
            return width
    if not implied:
        raise InputError(
            f"The width of the model's {bins:,} bins is unknown, and genes and local tracks need "
            "it. Give it with --bin."
        )
    return implied[0]
