"""Resolves and plans `predict`."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from genobeam.arrays import TEXT, Array, Columns, Ints
from genobeam.dataset import layout
from genobeam.dataset.manifest import Manifest
from genobeam.dataset.plan_file import PlanTables, read_plan
from genobeam.dataset.stored import StoredDataset
from genobeam.errors import InputError, Notes
from genobeam.jobs import derived
from genobeam.jobs.derived import Originals
from genobeam.jobs.plan import Plan, identify_inputs, make_plan, new_manifest, previous_version
from genobeam.jobs.source import Source
from genobeam.predict import tables
from genobeam.predict.calling import Caller
from genobeam.predict.fitting import choose_outputs, make_caller
from genobeam.predict.models import FromFunction, Model, find_model
from genobeam.predict.options import PredictConfig
from genobeam.predict.score_plan import make_scorer, model_facts
from genobeam.predict.source import Predictions, holds, next_bases
from genobeam.predict.tables import ScoreFiles
from genobeam.records.batches import concatenate
from genobeam.tracks.table import read_targets

Shapes = dict[str, tuple[int, ...]]


@dataclass(frozen=True, eq=False)
class PredictJob(derived.DerivedJob[PredictConfig]):
    """A job of `predict`."""

    model: Model


def resolve(config: PredictConfig, notes: Notes) -> PredictJob:
    """Opens the source, and identifies and recognises the model."""
    dataset, inputs, decisions = derived.resolve_source(config)
    model = find_model(config.model, config.device)
    inputs |= model.inputs() | identify_inputs(config, source=None, model=None)
    facts = model_facts(config, dataset.manifest) if config.scores else {}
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
    manifest, target = job.dataset.manifest, job.dataset.schema.target
    found: list[tables.OutputTable] = []
    if "alt_sequence" in job.dataset.schema.features:
        found.append(tables.VariantEffects({n: (s or (1,))[-1] for n, s in shapes.items()}))
    if target and (outputs := _comparable(job, target, shapes, caller, notes)):
        identifiers = [track.identifier for track in manifest.tracks_of(target)]
        found.append(tables.Correlations(outputs, identifiers, target))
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


def _comparable(
    job: PredictJob, target: str, shapes: Shapes, caller: Caller, notes: Notes
) -> list[str]:
    """Names the outputs that have the dataset's tracks, in bins that can be centred on its own."""
    schema, feature = job.dataset.schema, job.dataset.schema.features[target]
    assert feature.axis is not None
    bins, width, tracks = feature.axis.count or 0, feature.axis.step, len(feature.tracks)
    length = caller.length or schema.length or 0

    def has_the_width(name: str, count: int) -> bool:
        if job.config.bin:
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
        )
    return outputs
