"""Settles how a model takes a dataset's sequences, and what its outputs are."""

import numpy as np

from genobeam.arrays import Array
from genobeam.dataset.manifest import Manifest
from genobeam.errors import InputError, Notes, counted, quote, some, suggest
from genobeam.predict.calling import Caller, Outputs
from genobeam.predict.models import Model, Tensor
from genobeam.predict.options import PredictConfig
from genobeam.tracks.outputs import ANSWERS, by_feature
from genobeam.tracks.spec import TrackSpec
from genobeam.tracks.strands import check_reversible, strands_of
from genobeam.tracks.table import TargetsTable

_BATCH_BASES = 1 << 16
_LARGEST_BATCH = 64


def make_caller(
    model: Model, config: PredictConfig, stored: int | None, sample: Array, notes: Notes
) -> Caller:
    """Returns a caller that gives the model a dataset's sequences in the shape that it takes.

    `stored` is the dataset's length of window, and `sample` one of its one-hot sequences.
    """
    signature = model.choose(config.signature)
    inputs = model.loaded.functions[signature].inputs
    spec = next(iter(inputs.values()), Tensor("", ()))
    orders = [order for order in _orders(spec) if config.channels in (None, order)]
    if len(inputs) != 1 or not orders:
        takes = ", ".join(f"{name} as {spec}" for name, spec in inputs.items()) or "nothing"
        shapes = {"last": "(batch, length, 4)", "first": "(batch, 4, length)"}
        shape = shapes[config.channels] if config.channels else " or ".join(shapes.values())
        raise InputError(
            f"{signature} takes {takes}, but must take one input of shape {shape}. "
            "--describe lists the model's signatures."
        )
    fixed = (spec.shape or (None,))[0]
    callers = [
        Caller(model, signature, order == "first", _length(spec, order), fixed) for order in orders
    ]
    # A TensorFlow model that leaves the order open has always been given channels last.
    is_stated = len(callers) == 1 or bool(model.loaded.functions[signature].outputs)
    caller = callers[0] if is_stated else _by_trial(callers, sample)
    if caller.channels_first:
        notes.tell("The model takes channels first, as (batch, 4, length).")
    if caller.length not in (None, stored):
        if not config.fit:
            raise _misfit(caller, stored)
        notes.tell(f"Each sequence is centre-cropped, or padded with N, to {caller.length:,} bp.")
    caller.batch_size = _batch_size(caller, config.batch_size, stored)
    caller.weights = model.loaded.weights
    return caller


def _orders(spec: Tensor) -> list[str]:
    """Returns where an input may have its four channels."""
    if spec.shape is None:
        return ["last", "first"]
    if len(spec.shape) != 3 or spec.dtype == "string":
        return []
    axes = {"last": spec.shape[2], "first": spec.shape[1]}
    stated = [order for order, size in axes.items() if size == 4]
    return stated or [order for order, size in axes.items() if size is None]


def _length(spec: Tensor, order: str) -> int | None:
    return spec.shape[1 if order == "last" else 2] if spec.shape else None


def _by_trial(callers: list[Caller], sample: Array) -> Caller:
    """Returns the only caller whose order of axes the model accepts."""
    working, failures = [], []
    for caller in callers:
        try:
            caller.call([caller.placed(sample)])
            working.append(caller)
        except InputError as error:
            failures.append(str(error))
    if not working:
        raise InputError("\n".join([*failures, "Check the length of window that it takes."]))
    if len(working) > 1:
        raise InputError(
            f"{callers[0].model.path} runs on both (batch, length, 4) and (batch, 4, length). Say "
            "which is right, with --channels last or --channels first."
        )
    return working[0]


def _misfit(caller: Caller, stored: int | None) -> InputError:
    fitting = [
        f"--signature {name}"
        for name, function in caller.model.loaded.functions.items()
        for spec in function.inputs.values()
        if len(function.inputs) == 1
        and any(_length(spec, order) in (None, stored) for order in _orders(spec)[:1])
    ]
    ways = [*fitting, "--fit, which centre-crops or pads with N"]
    ways.append(f"a dataset of --length {caller.length}")
    has = f"{stored:,}" if stored else "various lengths"
    return InputError(
        f"{caller.signature} takes {caller.length:,} bp, and the dataset has {has}. "
        f"Use {'; or '.join(ways)}."
    )


def _batch_size(caller: Caller, asked: int | None, stored: int | None) -> int:
    if caller.fixed_batch and asked not in (None, caller.fixed_batch):
        raise InputError(
            f"The model takes batches of {caller.fixed_batch}. Leave --batch-size out."
        )
    if not (length := caller.length or stored):
        return 1  # padding to a common length could change a prediction
    return caller.fixed_batch or asked or min(max(_BATCH_BASES // length, 1), _LARGEST_BATCH)


BINS_NEED_AN_AXIS = "If it is a profile, have the model give it an axis of one track as well."
_REPEATABLE = 1e-5


def choose_outputs(
    caller: Caller,
    config: PredictConfig,
    table: TargetsTable | None,
    dataset: Manifest,
    sample: Array,
    notes: Notes,
) -> Outputs:
    """Completes the caller, and returns the outputs that it now gives for a sample."""
    first, again = (caller.call([caller.placed(sample)])[0] for _ in range(2))
    outputs = _usable(first, caller, config, notes)
    if noisy := _differing(outputs, again):  # which could swamp an effect, unseen by validation
        raise InputError(
            f"The model's output {noisy} differs each time that it is run. Export it for "
            "inference, with no dropout or random shifts."
        )
    if caller.model.is_on_gpu and "alt_sequence" in dataset.record_schema.features:
        copies = caller.call([caller.placed(sample)] * caller.batch_size)
        if any(_differing(outputs, copy) for copy in copies):
            caller.batch_size = 1
            notes.tell("Alleles are run singly, since the GPU rounds a batch's rows differently.")
    specs = _with_outputs(table) if table else list(dataset.tracks)
    rows = _positions(table)
    for name, values in outputs.items():
        if values.ndim == 2 and _has_tracks_first(values, caller, table, rows):
            caller.turned.add(name)
            outputs[name] = values.T
        if values.ndim == 2 and (name in caller.turned) != caller.channels_first:
            side = "first" if name in caller.turned else "last"
            notes.tell(f"{name} has its tracks {side}, since only that axis fits the table.")
    widths = {name: values.shape[-1] for name, values in outputs.items() if values.ndim}
    tracks = {name: specs for name, width in widths.items() if width == len(specs)}
    caller.kept = dict.fromkeys(outputs)
    for name in [name for name in widths if name in tracks or len(widths) == 1]:
        if rows is not None and rows.max() < widths[name]:
            notes.tell(
                f"The first column of {config.targets} gives each track's position "
                f"among the model's {widths[name]:,}."
            )
            caller.kept[name], tracks[name] = rows, specs
            outputs[name] = outputs[name].take(rows, axis=-1)
    if not config.scores:  # which are of the whole table
        tracks |= _named_alike(specs, widths)
    if table and not tracks:
        shapes = [f"{name} {values.shape}" for name, values in outputs.items()]
        raise InputError(
            f"{config.targets} lists {counted(len(specs), 'track')}, and no output has as many: "
            f"the model gives {some(shapes)}. Give its whole table, and choose with --tracks."
        )
    if config.scores:
        outputs = _only_one(outputs, list(tracks if table else outputs), notes)
        caller.kept = {name: caller.kept[name] for name in outputs}
    if config.rc:
        for name, values in outputs.items():
            is_named = table is not None and len(outputs) == 1
            _check_strands_are_known(name, values, tracks.get(name), dataset, is_named)
        caller.partners = {n: np.array([t.strand_pair for t in tracks[n]]) for n in tracks}
        length = caller.length or len(sample)
        caller.between_bases = {
            name
            for name, values in outputs.items()
            if values.ndim == 2 and any(track.between_bases for track in tracks.get(name, ()))
            if 2 * len(values) > length or caller.has_bins_of(name, 1, length, len(values))
        }
    return outputs


def _with_outputs(table: TargetsTable) -> list[TrackSpec]:
    """Returns the tracks of a model's table, with each one's `output` and `between_bases`."""
    return [
        track.model_copy(update={"output": row.get("output", ""), "between_bases": is_between})
        for track, row in zip(table.tracks, table.cells, strict=True)
        for is_between in [ANSWERS.get(row.get("between_bases", "").lower(), False)]
    ]


def _named_alike(specs: list[TrackSpec], widths: dict[str, int]) -> dict[str, list[TrackSpec]]:
    """Returns the tracks of each of the model's outputs that has the name and the size of one."""
    table = TargetsTable(tuple(specs), ({},) * len(specs))
    return {
        name: list(table.take(own).tracks)
        for feature, own in by_feature(specs).items()
        for name in (feature, feature.removeprefix("target/"))
        if feature != "target" and widths.get(name) == len(own) < len(specs)
    }


def _check_strands_are_known(
    name: str, values: Array, tracks: list[TrackSpec] | None, dataset: Manifest, is_named: bool
) -> None:
    """Refuses an output whose values for the other strand cannot be lined up with its own.

    `tracks` are those that it has as many of, and `is_named` says that they are surely its own.
    """
    refusal = f"--rc cannot line up the two strands of the output {quote(name)}"
    ways = "or choose other --outputs, or leave --rc out."
    if values.ndim > 2:
        raise InputError(
            f"{refusal}, whose shape is {values.shape}. Have the model give bins and tracks, {ways}"
        )
    labels = {len(dataset.label_names), *map(len, dataset.classes.values())}
    fits_labels = values.ndim == 1 and len(values) in labels
    if tracks is not None:
        check_reversible(tracks, "--rc")
        if len({track.between_bases for track in tracks}) > 1:
            raise InputError(
                f"{refusal}: only some of its tracks lie between bases. Have the model give "
                f"those as an output of their own, {ways}"
            )
        if fits_labels and not is_named and set(strands_of(tracks)) != {"."}:
            raise InputError(
                f"{refusal}: its {len(values):,} values may be the dataset's labels, or tracks "
                "with pairs of strands. Choose it alone with --outputs and list its values in a "
                f"table for --targets, {ways}"
            )
        return
    if fits_labels or values.shape[-1:] in ((), (1,)):
        return
    if values.ndim == 1:
        raise InputError(
            f"{refusal}: its {len(values):,} values may be bins, or tracks on either strand. "
            f"{BINS_NEED_AN_AXIS} Otherwise list them in a table for --targets, {ways}"
        )
    raise InputError(
        f"{refusal}: some of its {values.shape[1]:,} tracks may be pairs of strands. Give the "
        f"model's table with --targets, {ways}"
    )


def _usable(outputs: Outputs, caller: Caller, config: PredictConfig, notes: Notes) -> Outputs:
    """Returns the outputs that --outputs names, or else all that can be stored."""
    signature = caller.signature
    usable = {n: v for n, v in outputs.items() if v.dtype.kind in "biufV" and v.size}
    if not usable:
        raise InputError(f"{signature} has no numeric output with a row for each record.")
    for name in config.outputs:
        if name not in usable:
            raise InputError(
                f"{signature} has no numeric output {quote(name)} with a row for each record."
                f"{suggest(name, usable)} Give --outputs any of: {some(list(usable), 20)}."
            )
    offered = caller.model.loaded.functions[signature].outputs
    if not config.outputs and (others := sorted(offered.keys() - usable.keys())):
        notes.tell(f"Not stored, since they are not numbers for each record: {some(others)}.")
    return {name: usable[name] for name in config.outputs or usable}


def _differing(first: Outputs, again: Outputs) -> str | None:
    """Returns the quoted name of any output that differs by more than float32's rounding."""
    for name in first:
        one, other = (outputs[name].astype(np.float64) for outputs in (first, again))
        with np.errstate(invalid="ignore"):
            if np.abs(one - other).max() > _REPEATABLE * np.abs(one).max():
                return quote(name)
    return None


def _positions(table: TargetsTable | None) -> Array | None:
    """Returns a table's index column, unless that only counts the rows from 0 or from 1."""
    if table is None or not all(label.isdecimal() for label in table.labels):
        return None
    rows = np.array([int(label[:9]) for label in table.labels])
    only_counts = rows[0] <= 1 and (np.diff(rows) == 1).all()
    return None if only_counts or len(set(rows.tolist())) < len(rows) else rows


def _has_tracks_first(
    values: Array, caller: Caller, table: TargetsTable | None, rows: Array | None
) -> bool:
    """Returns whether an output's tracks come first: as in the input, if the table allows."""
    usual, other = values.shape if caller.channels_first else values.shape[::-1]
    if table is None or len(table.tracks) == usual or (rows is not None and rows.max() < usual):
        return caller.channels_first
    return caller.channels_first != bool(len(table.tracks) == other)


def _only_one(outputs: Outputs, names: list[str], notes: Notes) -> Outputs:
    """Returns the one output to score."""
    if len(names) > 1:
        raise InputError(f"--scores takes one output. Give --outputs one of: {some(names, 20)}.")
    if len(outputs) > 1:
        notes.tell(f"Scoring the output {names[0]}, which has the tracks of the table.")
    if outputs[names[0]].ndim > 2:
        raise InputError(
            f"--scores needs an output of bins and tracks, and {names[0]} has the shape "
            f"{outputs[names[0]].shape} for each record."
        )
    return {names[0]: outputs[names[0]]}
